"""Putting pooled values back where max pooling found them. An index counts the cells of one channel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tinygrad_de.arrays.arguments import as_shape
from tinygrad_de.arrays.creation import arange, zeros
from tinygrad_de.arrays.indexing import checked_index
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.nn.functional.arguments import (
    RANKS,
    Sizes,
    check_shape,
    check_spatial,
    named,
    per_axis,
)
from tinygrad_de.ops import Shape

__all__ = ["max_unpool1d", "max_unpool2d", "max_unpool3d"]


@native(MANY_OPS)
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


max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, RANKS)
