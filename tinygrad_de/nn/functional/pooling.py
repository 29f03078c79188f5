"""Pooling: windows, then a maximum or a mean."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.creation import ones
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.arrays.shaping import along
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.native.rounding import cut_to, round_sides, with_sides
from tinygrad_de.nn.functional.arguments import (
    RANKS,
    Padding,
    Sizes,
    check_spatial,
    floats,
    named,
    per_axis,
    planner,
    spread,
)
from tinygrad_de.nn.functional.padding import Widths, adaptive_spans, pad_last, padding_widths, spans, window_counts
from tinygrad_de.nn.functional.winners import adaptive_indices, window_indices, with_values
from tinygrad_de.ops import Primitive, Shape
from tinygrad_de.ops.movement import WINDOWS
from tinygrad_de.ops.reduction import MAX, SUM

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d",
]  # fmt: skip

_FEW_SPANS = 8


@planner
def _plan(
    name: str, rank: int, shape: Shape, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[dict[str, Shape], Widths, Widths]:
    """The windows, the padding that was asked for, and that padding with the cells that `ceil_mode` adds."""
    check_spatial(name, shape, rank)
    sizes, dilations = per_axis(name, "kernel_size", kernel_size, rank), per_axis(name, "dilation", dilation, rank)
    strides = sizes if stride is None else per_axis(name, "stride", stride, rank)
    span, extents = spans(sizes, dilations), shape[-rank:]
    widths = padding_widths(name, padding, extents, span, strides)
    if any(max(pair) >= size for pair, size in zip(widths, span)):
        raise ValueError(f"{name}: with padding {padding}, a window of {span} cells would hold only padding. Use less")
    grown = []
    for extent, (before, after), size, step in zip(extents, widths, span, strides):
        last_start = -((size - extent - before - after) // step) * step
        overhangs = ceil_mode and 0 <= last_start < extent + before
        grown.append((before, last_start + size - extent - before if overhangs else after))
    window_counts(name, extents, tuple(grown), span, strides)
    return {"sizes": sizes, "strides": strides, "dilations": dilations}, widths, tuple(grown)


def _reduce_windows(op: Primitive, x: Tensor, windows: dict[str, Shape]) -> Tensor:
    axes = tuple(range(x.ndim, x.ndim + len(windows["sizes"])))
    return apply(op, apply(WINDOWS, x, **windows), axes=axes, keepdims=False)


@native(MANY_OPS)
def _largest(x: Tensor, widths: Widths, windows: dict[str, Shape]) -> Tensor:
    return _reduce_windows(MAX, pad_last(x, widths, value=-math.inf), windows)


def _max_pool(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    def max_pool(
        x: TensorLike,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The largest value in each window. The stride defaults to the kernel's size. Ties share the gradient.

        With `return_indices` it also gives where each value lay, and the first of tied cells wins.

        >>> max_pool1d([[1.0, 3.0, 2.0, 0.0]], 2, return_indices=True)
        (Tensor([[3., 2.]]), Tensor([[1, 2]]))
        """
        (x,) = floats(x)
        windows, _, widths = _plan(name, rank, x.shape, kernel_size, stride, padding, dilation, ceil_mode)
        if return_indices:
            return with_values(x, window_indices(x.detach(), widths, windows), rank)
        sides = round_sides(x, rank, MANY_OPS)
        if sides is None or any(after for _, after in widths):  # Added zeros would take the place of that padding.
            return _largest(x, widths, windows)
        span = spans(windows["sizes"], windows["dilations"])
        counts = window_counts(name, x.shape[-rank:], widths, span, windows["strides"])
        return cut_to(_largest(with_sides(x, sides), widths, windows), counts)

    return named(name, max_pool)


def _average_pool(rank: int) -> Callable[..., Tensor]:
    name = f"avg_pool{rank}d"

    def avg_pool(
        x: TensorLike,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window. The stride defaults to the kernel's size.

        >>> avg_pool1d([[1.0, 3.0, 2.0, 0.0]], 2)
        Tensor([[2., 1.]])
        """
        (x,) = floats(x)
        windows, asked, widths = _plan(name, rank, x.shape, kernel_size, stride, padding, 1, ceil_mode)
        total = _reduce_windows(SUM, pad_last(x, widths), windows)
        if divisor_override is not None:
            return total / as_count(name, "divisor_override", divisor_override)
        counted = asked if count_include_pad else ((0, 0),) * rank
        if counted == widths:
            return total / math.prod(windows["sizes"])
        cells = ones([n + sum(pair) for n, pair in zip(x.shape[-rank:], counted)], dtype=x.dtype, device=x.device)
        uncounted = tuple((pair[0] - inner[0], pair[1] - inner[1]) for pair, inner in zip(widths, counted))
        return total / _reduce_windows(SUM, pad_last(cells, uncounted), windows)

    return named(name, native(MANY_OPS)(avg_pool))


@native(MANY_OPS)
def adaptive_pool(name: str, op: Primitive, x: Tensor, output_size: Shape) -> Tensor:
    """The maximum (MAX) or mean (SUM) of each of the `adaptive_spans`."""
    rank, extents = len(output_size), x.shape[-len(output_size) :]
    if 0 in extents:
        raise ValueError(f"{name}: the input has shape {x.shape}, with no cells to pool")
    sizes = tuple(n // m if n % m == 0 else 1 for n, m in zip(extents, output_size))
    x = _reduce_windows(op, x, {"sizes": sizes, "strides": sizes, "dilations": (1,) * rank})
    for axis, count in enumerate(output_size, x.ndim - rank):
        if x.shape[axis] != count:
            x = _reduce_spans(op, x, axis, *adaptive_spans(x.shape[axis], count))
    return x if op is MAX else x / math.prod(sizes)


def _reduce_spans(op: Primitive, x: Tensor, axis: int, starts: np.ndarray, ends: np.ndarray) -> Tensor:
    trailing = (..., *[None] * (x.ndim - axis - 1))
    if len(starts) <= _FEW_SPANS:  # Slices are read with vectors, and their gradients need no scatter.
        parts = [along(x, axis, slice(start, end)) for start, end in np.hstack([starts, ends]).tolist()]
        x = concatenate([apply(op, part, axes=(axis,), keepdims=True) for part in parts], axis)
    else:
        cells = starts + np.arange((ends - starts).max())
        taken = x[(*[slice(None)] * axis, np.minimum(cells, ends - 1))]
        taken = where(Tensor((cells < ends)[trailing], device=x.device), taken, -math.inf if op is MAX else 0)
        x = apply(op, taken, axes=(axis + 1,), keepdims=False)
    return x if op is MAX else x / Tensor((ends - starts)[:, 0][trailing], dtype=x.dtype, device=x.device)


def _output_size(name: str, rank: int, shape: Shape, given: Any) -> Shape:
    check_spatial(name, shape, rank)
    wanted = [n if m is None else m for n, m in zip(shape[-rank:], spread(name, "output_size", given, rank))]
    return per_axis(name, "output_size", wanted, rank)


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{rank}d"

    def pool(x: TensorLike, output_size: Any, return_indices: bool = False) -> Any:
        """Max pooling to a given size, whatever the input's. None keeps an axis as it is.

        >>> adaptive_max_pool1d([[1.0, 3.0, 7.0]], 2, return_indices=True)
        (Tensor([[3., 7.]]), Tensor([[1, 2]]))
        """
        (x,) = floats(x)
        y = adaptive_pool(name, MAX, x, _output_size(name, rank, x.shape, output_size))
        return with_values(x, adaptive_indices(x.detach(), y.shape[-rank:]), rank) if return_indices else y

    return named(name, pool)


def _adaptive_average_pool(rank: int) -> Callable[..., Tensor]:
    name = f"adaptive_avg_pool{rank}d"

    def pool(x: TensorLike, output_size: Any) -> Tensor:
        """Average pooling to a given size, whatever the input's. None keeps an axis as it is.

        >>> adaptive_avg_pool1d([[1.0, 3.0, 7.0]], 2)
        Tensor([[2., 5.]])
        """
        (x,) = floats(x)
        sizes, cells = _output_size(name, rank, x.shape, output_size), math.prod(x.shape[-rank:])
        if cells and max(sizes) == 1:  # One pass, which NumPy makes without a plan for each size.
            return apply(SUM, x, axes=tuple(range(x.ndim - rank, x.ndim)), keepdims=True) / cells
        return adaptive_pool(name, SUM, x, sizes)

    return named(name, pool)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = map(_average_pool, RANKS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, RANKS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_average_pool, RANKS)
