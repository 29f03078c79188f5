"""What export cannot do."""

from tinygrad_de.engine.tracing import Symbol

FIX_THE_BATCH = "Pass batch_axis=None to export for the example's size only, or name the right axis with batch_axis"


class ExportError(ValueError):
    """A model does something that its ONNX file could not repeat."""


def refusal(symbol: Symbol, reason: str) -> ExportError:
    """An error that names a primitive, the calls that it lies in, and the user's line."""
    places, scope = [symbol.op.name], symbol.scope
    while scope is not None:
        scope, kind, subject = scope
        if kind != "backward":
            places.append(type(subject).__name__ if kind == "module" else str(subject))
    return ExportError(f"export_onnx: cannot export {' in '.join(places)} (at {symbol.site}): {reason}")
