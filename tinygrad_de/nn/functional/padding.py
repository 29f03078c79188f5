"""Padding, and the geometry of windows that slide over a padded input."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_de.arrays.padding import pad as pad_array
from tinygrad_de.engine.dispatch import apply, scalar
from tinygrad_de.engine.dtypes import BOOL
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.nn.functional.arguments import one_of, per_axis, spread
from tinygrad_de.ops import Shape
from tinygrad_de.ops.elementwise import WHERE
from tinygrad_de.ops.movement import BROADCAST, EMBED

__all__ = ["pad"]

Widths: TypeAlias = tuple[tuple[int, int], ...]
"""Cells (before, after) for each of the last axes."""

NUMPY_MODES = {
    "zeros": "constant",
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def spans(sizes: Shape, dilations: Shape) -> Shape:
    """How many cells a window covers, from its first tap to its last."""
    return tuple(dilation * (size - 1) + 1 for size, dilation in zip(sizes, dilations))


def adaptive_spans(extent: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Columns of the starts, floor(i n / m), and the ends, ceil((i + 1) n / m), of m windows that share n cells."""
    edges = np.arange(count + 1)[:, None] * extent
    return edges[:-1] // count, -(-edges[1:] // count)


def padding_widths(operation: str, padding: Any, extents: Shape, span: Shape, strides: Shape) -> Widths:
    """Spell out a `Padding`. "same" gives ceil(extent / stride) windows, and puts an odd cell after."""
    if isinstance(padding, str):
        one_of(operation, "padding", padding, ("same", "valid"))
        totals = [max((n - 1) // s * s + k - n, 0) * (padding == "same") for n, k, s in zip(extents, span, strides)]
        return tuple((total // 2, total - total // 2) for total in totals)
    pairs = [per_axis(operation, "padding", item, 2, 0) for item in spread(operation, "padding", padding, len(span))]
    return tuple((before, after) for before, after in pairs)


def window_counts(operation: str, extents: Shape, widths: Widths, span: Shape, strides: Shape) -> Shape:
    padded = tuple(extent + sum(pair) for extent, pair in zip(extents, widths))
    if any(extent < size for extent, size in zip(padded, span)):
        raise ValueError(
            f"{operation}: the window covers {span} cells, but the input has only {padded} with its padding. "
            "Use a smaller kernel or more padding"
        )
    return tuple((extent - size) // stride + 1 for extent, size, stride in zip(padded, span, strides))


def pad_last(x: Tensor, widths: Widths, mode: str = "zeros", value: Any = 0) -> Tensor:
    """Pad the last axes. A negative width removes cells."""
    if not any(map(any, widths)):
        return x
    every_axis = ((0, 0),) * (x.ndim - len(widths)) + widths
    if min(map(min, widths)) < 0:
        added = tuple((max(before, 0), max(after, 0)) for before, after in widths)
        if mode == "circular":  # As in PyTorch, what wraps around is what remains. A mirror also shows removed cells.
            return pad_last(_cropped(x, every_axis), added, mode)
        return _cropped(pad_last(x, added, mode, value), every_axis)
    if NUMPY_MODES[mode] != "constant":
        return pad_array(x, every_axis, mode=NUMPY_MODES[mode])
    if type(value) is int and not value:
        return _embed(x, every_axis)
    inside = apply(BROADCAST, scalar(True, BOOL, x.device), shape=x.shape[-len(widths) :])
    return apply(WHERE, _embed(inside, widths), _embed(x, every_axis), scalar(value, x.dtype, x.device))


def _cropped(x: Tensor, widths: Widths) -> Tensor:
    return x[tuple([slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(x.shape, widths)])]


def _embed(x: Tensor, widths: Widths) -> Tensor:
    shape = tuple([size + before + after for size, (before, after) in zip(x.shape, widths)])
    return apply(EMBED, x, starts=tuple([before for before, _ in widths]), steps=(1,) * len(shape), shape=shape)


def pad(x: TensorLike, pad: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    """Pad in PyTorch's order, last axis first: (left, right, top, bottom, ...). A negative width removes cells.

    >>> pad([[1, 2, 3]], (2, -1), mode="reflect")
    Tensor([[3, 2, 1, 2]])
    """
    x = as_tensor(x)
    one_of("pad", "mode", mode, NUMPY_MODES)
    widths = tuple(zip(pad[::2], pad[1::2]))[::-1]
    if len(pad) % 2 or len(widths) > x.ndim or any(n + sum(w) < 0 for n, w in zip(x.shape[::-1], widths[::-1])):
        raise ValueError(f"pad: {tuple(pad)} does not fit shape {x.shape}. Give a pair for each of the last axes")
    padded = pad_last(x, widths, mode, value)
    return padded if min(pad, default=0) >= 0 and any(pad) else padded.copy()
