"""`export_onnx`: tracing a model, and writing its file."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.backends import move
from tinygrad_de.engine.modes import no_grad
from tinygrad_de.engine.tensor import Tensor, as_tensor, read, wrap
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.files.atomic import FilePath, write_atomically
from tinygrad_de.files.exporting.steps import ExportError, merge
from tinygrad_de.nn.module import Module
from tinygrad_de.nn.restoring import Restorer
from tinygrad_de.ops import Spec
from tinygrad_de.ops.movement import LITERAL
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import tracing
from tinygrad_de.programs.trees import flatten, unflatten

_BATCHES = (2, 5, 12)  # Two fix a line through any size, and the rest check it.
_LARGE_BATCH = 10_007  # It shows up a limit such as x[:100]. Traces hold no data, so it costs nothing.


def export_onnx(
    module: Callable[..., Any], *inputs: Any, path: FilePath, batch_axis: int | Sequence[int | None] | None = 0
) -> None:
    """Write a module, in evaluation mode, or a function of tensors, as an ONNX file with a free batch size.

    The file's inputs are named "input", or "input_0", "input_1" and so on, and its outputs likewise. Lists, tuples and
    dicts are flattened in order. Arguments that are not arrays, and all other sizes, are fixed at the example's.

    Args:
        batch_axis: The free axis: one for all the input arrays, one for each, or None to fix every size.
            With one for all, an array whose size along it differs from the first array's is fixed.

    Raises:
        ExportError: The model does something that the file could not repeat. The message names it.

    >>> import tempfile, tinygrad_de as td
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     td.export_onnx(td.models.lecun_net(5), td.zeros((1, 1, 16, 16)), path=f"{folder}/net5.onnx")
    """
    try:
        from tinygrad_de.files.exporting.emit import serialize
    except ImportError as error:
        raise ImportError("export_onnx needs the onnx package: install the extra 'onnx'") from error

    tracer = _Tracer(module, inputs, batch_axis)
    # Even a fixed batch is traced twice, so that Python's random numbers are not frozen in.
    batches = sorted({*_BATCHES, max(tracer.batch, _BATCHES[0])}) if tracer.free else [0, 0]
    programs = [tracer.trace(batch) for batch in batches]
    merged = merge(programs, tracer.constant)
    if tracer.free and batches[-1] < _LARGE_BATCH:  # Only now: a Python loop over the batch has been refused.
        batches.append(_LARGE_BATCH)
        merged = merge([*programs, tracer.trace(_LARGE_BATCH)], tracer.constant)
    write_atomically(path, serialize(merged, batches, tracer.free, type(module).__name__))


class _Tracer:
    """Traces one call at any batch size, and keeps what each trace read from outside."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], batch_axis: Any) -> None:
        self.function = function
        self.leaves, self.structure = flatten(arguments)
        self.examples = {i: as_tensor(x) for i, x in enumerate(self.leaves) if isinstance(x, Tensor | np.ndarray)}
        if not callable(function) or not self.examples:
            raise TypeError("export_onnx: pass a module and example arrays, as in export_onnx(model, x, path=...)")
        self.free, self.batch = _free_axes([x.shape for x in self.examples.values()], batch_axis)
        self.modules = list(function.modules()) if isinstance(function, Module) else []
        state = function.state_dict(keep_vars=True) if isinstance(function, Module) else {}
        self.names = {id(random.STATE): "the random state", **{id(tensor): name for name, tensor in state.items()}}
        self.cells: dict[Symbol | None, Any] = {}

    def trace(self, batch: int) -> Program:
        # A forward pass may store traced tensors on its module, so all attributes are put back, not only the mode.
        restorer = Restorer(self.modules)
        try:
            if self.modules:
                self.modules[0].eval()
            with no_grad(), tracing("td.export_onnx") as trace:
                leaves, inputs = list(self.leaves), []
                for position, (place, x) in enumerate(self.examples.items()):
                    shape = tuple(batch if axis == self.free.get(position) else n for axis, n in enumerate(x.shape))
                    inputs.append(trace.placeholder(Spec(shape, x.dtype), x.device))
                    leaves[place] = wrap(inputs[-1])
                results = flatten(self.function(*unflatten(self.structure, leaves)))[0]
                outputs = [read(as_tensor(result)) for result in results if result is not None]
        except ValueError as error:
            if self.free:
                error.add_note(f"export_onnx was tracing with batch size {batch}. Is batch_axis right?")
            raise
        finally:
            restorer.restore()
        if trace.writes:
            changed = ", ".join(sorted({self.names.get(key, "a tensor from outside") for key in trace.writes}))
            raise ExportError(
                f"export_onnx: the model changes {changed}, and an ONNX file keeps no state. "
                "Turn off dropout and updates in evaluation mode, and pass noise in as an input"
            )
        if not outputs:
            raise ExportError("export_onnx: the model returned no tensor")
        cells = {symbol: cell for cell, symbol in trace.reads.values()}
        self.cells |= cells
        return Program(inputs, Program.between([*inputs, *filter(None, cells)], outputs).steps, outputs)

    def constant(self, symbols: Sequence[Symbol]) -> dict[str, Any] | None:
        if not all(symbol.op is LITERAL or symbol in self.cells for symbol in symbols):
            return None
        values = [
            np.array(x.attributes["value"], x.dtype) if x.op is LITERAL else move(self.cells[x]._value, "cpu")
            for x in symbols
        ]
        return {"values": values, "name": self.names.get(id(self.cells.get(symbols[0])))}


def _free_axes(shapes: Sequence[tuple[int, ...]], batch_axis: Any) -> tuple[dict[int, int], int]:
    """The free axis of each array that has one, by position, and the example's batch size."""
    shared = not isinstance(batch_axis, Sequence)
    axes = [batch_axis if shape else None for shape in shapes] if shared else batch_axis
    fits = [axis is None or (type(axis) is int and -len(s) <= axis < len(s)) for axis, s in zip(axes, shapes)]
    free = {i: axis % len(shapes[i]) for i, (axis, fit) in enumerate(zip(axes, fits)) if fit and axis is not None}
    sizes = [shapes[position][axis] for position, axis in free.items()]
    if not (fits[0] if shared else len(axes) == len(shapes) and all(fits) and len(set(sizes)) <= 1):
        raise ValueError(
            f"export_onnx: batch_axis={batch_axis!r} does not fit inputs of shapes {', '.join(map(str, shapes))}. "
            "Give an axis or None for each array, such that the axes have one size"
        )
    return {i: axis for i, axis in free.items() if shapes[i][axis] == sizes[0]}, sizes[0] if sizes else 0
