"""Windows followed by a contraction or a reduction, seen as the single ONNX node that runtimes have tuned."""

from typing import Any

from tinygrad_de.engine.dtypes import FLOAT32
from tinygrad_de.ops import Shape
from tinygrad_de.programs.merging import Step, varies

_MAX_RANK = 3


def recognise(step: Step) -> None:
    """Turn a step into a "convolution" or a "pool" that reads past its windows, if it is one."""
    if step.dtype != FLOAT32 or not step.inputs:  # Runtimes lack these nodes for other dtypes.
        return
    first = step.inputs[0]
    if step.op == "contract" and first.op == "windows":
        _convolution(step, "Conv", first, step.attributes["labels"], first.inputs[0], step.inputs[1])
    elif step.op == "overlap_add" and first.op == "contract" and _fills_extents(step):
        _convolution(step, "ConvTranspose", step, first.attributes["labels"][::-1], *first.inputs)
    elif step.op in ("max", "sum") and first.op == "windows":
        _pool(step, first)


def _convolution(step: Step, node: str, windows: Step, labels: tuple[Shape, ...], x: Step, weight: Step) -> None:
    seen, kernel, units = labels
    rank = len(windows.attributes["strides"])
    lead, positions, taps = seen[: -2 * rank], seen[-2 * rank : -rank], seen[-rank:]
    if rank > _MAX_RANK or len(lead) not in (2, 3) or len(kernel) != len(lead) + rank or varies(*weight.shape):
        return
    batch, *group, field = lead
    unit = kernel[len(group)]
    if kernel != (*group, unit, field, *taps) or units != (batch, *group, unit, *positions):
        return
    options = _geometry(windows) | {"kernel_shape": weight.shape[-rank:], "group": weight.shape[0] if group else 1}
    if node == "Conv" and x.op == "embed" and set(x.attributes["steps"]) == {1}:
        before = x.attributes["starts"]
        after = [padded - size - start for padded, size, start in zip(x.shape, x.inputs[0].shape, before)]
        if not varies(*before, *after[-rank:]) and not any(map(_nonzero, [*before[:-rank], *after[:-rank]])):
            x, options["pads"] = x.inputs[0], [*before[-rank:], *after[-rank:]]
    step.op, step.inputs = "convolution", [x, weight]
    step.attributes = {"node": node, "grouped": bool(group), **options}


def _pool(step: Step, windows: Step) -> None:
    sizes, x = windows.attributes["sizes"], windows.inputs[0]
    rank, options = len(sizes), _geometry(windows)
    over_taps = step.attributes["axes"] == tuple(range(len(x.shape), len(windows.shape)))
    if rank > _MAX_RANK or len(x.shape) != rank + 2 or not over_taps or step.attributes["keepdims"]:
        return
    if step.op == "sum" and set(options.pop("dilations")) != {1}:
        return
    step.attributes = {"node": "MaxPool" if step.op == "max" else "AveragePool", "kernel_shape": sizes, **options}
    step.op, step.inputs = "pool", [x]


def _geometry(windows: Step) -> dict[str, Any]:
    return {name: windows.attributes[name] for name in ("strides", "dilations")}


def _nonzero(size: Any) -> bool:
    return bool(size.any() if varies(size) else size)


def _fills_extents(step: Step) -> bool:
    """Whether the last window of an overlap_add ends at the last cell, as that of a ConvTranspose does."""
    extents, rank, given = step.attributes["extents"], len(step.attributes["extents"]), step.inputs[0].shape
    axes = zip(extents, given[-2 * rank :], given[-rank:], *_geometry(step).values())
    return not any(_nonzero((n - 1) * stride + (k - 1) * dilation + 1 - end) for end, n, k, stride, dilation in axes)
