"""Padding the lengths of sequences up to a few round sizes, so that a new length needs no new plan.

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
from tinygrad_de.ops import Shape
from tinygrad_de.ops.movement import EMBED, RESHAPE, SLICE

_LARGEST = 1 << 20


def rounded(length: int, x: Any, size: int) -> int:
    """The length to pad to, for a function of `x` that is native from `size` elements on. There are four an octave."""
    value = getattr(x, "_value", None)
    if type(value) is not ndarray or not size <= value.size <= _LARGEST or not current_mode().plain:
        return length
    step = 1 << max(length.bit_length() - 3, 0)
    return math.ceil(length / step) * step


def resized(x: Tensor, axis: int, length: int) -> Tensor:
    """With zeros added at the end of an axis, or with that end cut off."""
    shape = list(x.shape)
    if shape[axis] == length:
        return x
    op, shape[axis] = EMBED if length > shape[axis] else SLICE, length
    return apply(op, x, starts=(0,) * len(shape), steps=(1,) * len(shape), shape=tuple(shape))


def by_rows(function: Callable[..., Tensor], size: int, x: Tensor, row: Shape, *others: Any) -> Tensor:
    """`function(x, *others)`, which is native from `size` on, and treats each row of the shape `row` by itself."""
    count = x.size // max(math.prod(row), 1)
    padded = rounded(count, x, size)
    if padded == count or not x._value.flags.c_contiguous:
        return function(x, *others)
    rows = resized(apply(RESHAPE, x, shape=(count, *row)), 0, padded)
    return apply(RESHAPE, resized(function(rows, *others), 0, count), shape=x.shape)
