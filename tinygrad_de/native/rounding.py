"""Padding sequences and images up to a few round sizes, so that a new size needs no new plan.

It pays for an array whose copying takes less time than planning would. Shapes alone decide, as for `native`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numpy import ndarray

from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.native.choice import WORTH_A_PLAN
from tinygrad_de.native.layouts import dense_layout
from tinygrad_de.ops import Shape
from tinygrad_de.ops.large import without_gaps
from tinygrad_de.ops.movement import EMBED, RESHAPE, SLICE, TRANSPOSE

_LARGEST, _SHORT = 1 << 20, 16


def rounded(length: int, x: Any, size: int, largest: float = _LARGEST) -> int:
    """The length to pad to, for a function of `x` that is native from `size` elements on. There are four an octave."""
    value = getattr(x, "_value", None)
    if type(value) is not ndarray or length <= _SHORT or not current_mode().plain:
        return length
    if not max(size, WORTH_A_PLAN) <= value.size <= largest:
        return length
    if length % 10 ** int(math.log10(length)) == 0:  # Such as 50 or 300: somebody chose it, so it will stay.
        return length
    return _next_round(length)


def _next_round(length: int) -> int:
    step = 1 << max(length.bit_length() - 3, 0)
    return math.ceil(length / step) * step


def with_sides(x: Tensor, sides: Shape) -> Tensor:
    """With zeros added at the ends of its last axes, or with those ends cut off."""
    shape = x.shape[: x.ndim - len(sides)] + sides
    if shape == x.shape:
        return x
    return apply(EMBED if shape > x.shape else SLICE, x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)


def cut_to(x: Tensor, sides: Shape) -> Tensor:
    """`with_sides`, for a result. It has no gaps in memory, so the elementwise code that follows needs no plan."""
    y = with_sides(x, sides)
    if y is not x and dense_layout(y._value) is None:
        y._value = without_gaps(y._value)
    return y


def resized(x: Tensor, axis: int, length: int) -> Tensor:
    """`with_sides`, for one axis."""
    return with_sides(x, (length, *x.shape[axis % x.ndim + 1 :]))


def round_sides(x: Any, rank: int, size: int) -> Shape | None:
    """The sizes to pad the last axes to. None if they stay."""
    sides = x.shape[-rank:] if isinstance(x, Tensor) else ()
    if max(sides, default=0) <= _SHORT:
        return None
    padded = tuple([rounded(side, x, size) for side in sides])
    return None if padded == sides else padded


def by_rows(function: Callable[..., Tensor], size: int, x: Tensor, row: Shape, *others: Any) -> Tensor:
    """`function(x, *others)`, which is native from `size` on, and treats each row of the shape `row` by itself."""
    count = x.size // max(math.prod(row), 1)
    padded = rounded(count, x, size)
    if padded == count or not x._value.flags.c_contiguous:
        return function(x, *others)
    if x.ndim == len(row) + 1:
        return resized(function(resized(x, 0, padded), *others), 0, count)
    return apply(RESHAPE, by_rows(function, size, apply(RESHAPE, x, shape=(count, *row)), row, *others), shape=x.shape)


def cells_in_line(x: Tensor, size: int, across_batch: bool, largest: int = _LARGEST) -> tuple[Tensor, int] | None:
    """For a function of (batch, channels, *sides) that does not mind where a cell lies. None if the sides are round.

    Returns x as (batch, channels, cells), padded, and how many of the cells are real. If the function may be taken
    `across_batch` and the channels lie innermost, it is (cells, channels), which leaves no gaps when it is cut back.
    """
    sides = x.shape[:1] if across_batch and x.ndim == 2 else x.shape[2:]
    if all(rounded(side, x, size, largest) == side for side in sides):
        return None
    if x.ndim > 2 and not (across_batch and x._value.strides[1] == x.dtype.itemsize):
        count = math.prod(sides)
        return with_sides(apply(RESHAPE, x, shape=(*x.shape[:2], count)), (_next_round(count),)), count
    count = x.size // x.shape[1]
    if x.ndim > 2:
        x = apply(RESHAPE, apply(TRANSPOSE, x, axes=(0, *range(2, x.ndim), 1)), shape=(count, x.shape[1]))
    return resized(x, 0, _next_round(count)), count


def cells_in_place(y: Tensor, shape: Shape) -> Tensor:
    """Undo `cells_in_line`, for a tensor that had this shape."""
    if y.ndim > 2:
        return apply(RESHAPE, cut_to(y, (math.prod(shape[2:]),)), shape=shape)
    rows, rank = cut_to(y, (math.prod(shape) // shape[1], shape[1])), len(shape)
    if rank == 2:
        return rows
    channels_last = apply(RESHAPE, rows, shape=(shape[0], *shape[2:], shape[1]))
    return apply(TRANSPOSE, channels_last, axes=(0, rank - 1, *range(1, rank - 1)))
