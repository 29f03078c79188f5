"""Where max pooling found its values, and putting them back there. An index counts the cells of one channel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import as_shape, replaced
from tinygrad_de.arrays.creation import arange, zeros
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.indexing import checked_index, take_along_axis
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import WINDOWED, native
from tinygrad_de.nn.functional import pooling
from tinygrad_de.nn.functional.arguments import (
    RANKS,
    Padding,
    Sizes,
    check_shape,
    check_spatial,
    floats,
    named,
    per_axis,
)
from tinygrad_de.nn.functional.padding import pad_last
from tinygrad_de.ops import Shape
from tinygrad_de.ops.movement import WINDOWS

__all__ = [
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d", "max_pool1d", "max_pool2d", "max_pool3d",
    "max_unpool1d", "max_unpool2d", "max_unpool3d",
]  # fmt: skip

_NO_CELL = 2**62


def _flat(x: Tensor, rank: int) -> Tensor:
    return x.reshape((*x.shape[:-rank], math.prod(x.shape[-rank:])))


def _first_largest(values: Tensor, cells: Tensor, rank: int) -> Tensor:
    """Of windows on the last `rank` axes, the least cell number among those that hold the maximum or NaN."""
    taps = tuple(range(-rank, 0))
    winners = (values == values.max(axis=taps, keepdims=True)) | (values != values)
    return where(winners, cells, _NO_CELL).min(axis=taps)


@native(WINDOWED)
def _window_indices(x: Tensor, name: str, rank: int, *options: Any) -> Tensor:
    windows, _, widths = pooling._plan(name, rank, x.shape, *options)
    numbers = arange(math.prod(x.shape[-rank:]), device=x.device).reshape(x.shape[-rank:])
    values = apply(WINDOWS, pad_last(x, widths, value=-math.inf), **windows)
    return _first_largest(values, apply(WINDOWS, pad_last(numbers, widths, value=_NO_CELL), **windows), rank)


def _adaptive_indices(x: Tensor, output_size: Sequence[int]) -> Tensor:
    rank, cells = len(output_size), np.zeros((), np.int64)
    for axis, (extent, count) in enumerate(zip(x.shape[-rank:], output_size)):
        edges = np.arange(count + 1)[:, None] * extent
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        taps = np.minimum(starts + np.arange((ends - starts).max()), ends - 1)  # A short window repeats its last cell.
        shape = replaced((1,) * rank, axis, count) + replaced((1,) * rank, axis, -1)
        cells = cells * extent + taps.reshape(shape)
    numbers = Tensor(cells, device=x.device)
    return _first_largest(_flat(x, rank)[..., numbers], numbers, rank)


@native(WINDOWED)
def _with_values(x: Tensor, indices: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Read through the indices, so that at a tie the gradient goes to the cell that they name."""
    return take_along_axis(_flat(x, rank), _flat(indices, rank), -1).reshape(indices.shape), indices


def _max_pool(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"
    plain = getattr(pooling, name)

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
        if not return_indices:
            return plain(x, kernel_size, stride, padding, dilation, ceil_mode)
        (x,) = floats(x)
        indices = _window_indices(x.detach(), name, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return _with_values(x, indices, rank)

    max_pool.__name__ = max_pool.__qualname__ = name
    return max_pool


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{rank}d"
    plain = getattr(pooling, name)

    def pool(x: TensorLike, output_size: Any, return_indices: bool = False) -> Any:
        """Max pooling to a given size, whatever the input's. None keeps an axis as it is.

        >>> adaptive_max_pool1d([[1.0, 3.0, 7.0]], 2, return_indices=True)
        (Tensor([[3., 7.]]), Tensor([[1, 2]]))
        """
        y = plain(x, output_size)
        if not return_indices:
            return y
        (x,) = floats(x)
        return _with_values(x, _adaptive_indices(x.detach(), y.shape[-rank:]), rank)

    pool.__name__ = pool.__qualname__ = name
    return pool


@native(WINDOWED)
def _placed(x: Tensor, indices: Tensor, size: Shape) -> Tensor:
    lead, cells = x.shape[: -len(size)], math.prod(size)
    starts = arange(math.prod(lead), device=x.device).reshape(lead + (1,) * len(size)) * cells
    y = zeros(math.prod(lead) * cells, dtype=x.dtype, device=x.device)
    y[starts + indices] = x
    return y.reshape(lead + size)


def _max_unpool(rank: int) -> Callable[..., Tensor]:
    name = f"max_unpool{rank}d"

    def max_unpool(
        x: TensorLike,
        indices: TensorLike,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Zeros, with each value of x at its index from max pooling. Where indices repeat, the last value wins.

        Give the pooled input's shape as `output_size` if the stride did not divide it.

        >>> max_unpool1d([[3.0, 2.0]], [[1, 2]], 2)
        Tensor([[0., 3., 2., 0.]])
        """
        x = as_tensor(x)
        check_spatial(name, x.shape, rank)
        taps, widths = per_axis(name, "kernel_size", kernel_size, rank), per_axis(name, "padding", padding, rank, 0)
        strides = taps if stride is None else per_axis(name, "stride", stride, rank)
        least = tuple((n - 1) * s + k - 2 * p for n, s, k, p in zip(x.shape[-rank:], strides, taps, widths))
        size = per_axis(name, "the output size", least, rank)
        if output_size is not None:
            size = as_shape(output_size, name)[-rank:]
            if len(size) != rank or any(abs(n - m) >= s for n, m, s in zip(size, least, strides)):
                raise ValueError(f"{name}: output_size {size} must be less than a stride {strides} away from {least}")
        what = f"{name}: for an output of size {size} (pass the pooled input's shape as output_size), index"
        indices = checked_index(indices, math.prod(size), what, negative=False).to(x.device)
        check_shape(name, "indices", indices.shape, x.shape)
        return _placed(x, indices, size)

    return named(name, max_unpool)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, RANKS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, RANKS)
max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, RANKS)
