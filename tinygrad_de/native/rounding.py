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
from tinygrad_de.ops import Shape
from tinygrad_de.ops.movement import EMBED, RESHAPE, SLICE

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
    step = 1 << max(length.bit_length() - 3, 0)
    return math.ceil(length / step) * step


def with_sides(x: Tensor, sides: Shape) -> Tensor:
    """With zeros added at the ends of its last axes, or with those ends cut off."""
    shape = x.shape[: x.ndim - len(sides)] + sides
    if shape == x.shape:
        return x
    return apply(EMBED if shape > x.shape else SLICE, x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)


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
