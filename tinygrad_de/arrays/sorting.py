"""Sorting and searching. Equal elements keep their order, and NaN counts as the largest value."""

from typing import NamedTuple

import numpy as np

from tinygrad_de.arrays.arguments import as_integers
from tinygrad_de.arrays.conversion import detach
from tinygrad_de.arrays.creation import zeros_like
from tinygrad_de.arrays.elementwise import isnan, minimum, where
from tinygrad_de.arrays.indexing import take_along_axis
from tinygrad_de.arrays.shaping import one_axis
from tinygrad_de.engine.dispatch import apply, promote
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.engine.modes import composite, current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike, wrap
from tinygrad_de.native import MANY_PASSES, native
from tinygrad_de.native.primitives import apply_planned
from tinygrad_de.ops.indexing import GATHER
from tinygrad_de.ops.reduction import has_short_lines
from tinygrad_de.ops.sorting import ARGSORT

__all__ = ["argsort", "searchsorted", "sort", "topk"]


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _order(x: Tensor, axis: int, count: int | None, descending: bool) -> Tensor:
    run = apply_planned if has_short_lines(x.shape, axis) else apply
    return run(ARGSORT, x, axis=axis, count=count, descending=bool(descending))


@composite
def argsort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The positions that would sort x along an axis."""
    return _order(*one_axis(x, axis, "argsort"), None, descending)


@composite
def sort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The values in order along an axis. Each gradient goes back to where its value came from."""
    x, axis = one_axis(x, axis, "sort")
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


@composite
def topk(x: TensorLike, k: int, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` largest (or smallest) values along an axis, best first, and their positions.

    >>> topk(Tensor([1, 5, 3]), 2)
    TopK(values=Tensor([5, 3]), indices=Tensor([1, 2]))
    """
    (x, axis), (k,) = one_axis(x, axis, "topk"), as_integers(k, "topk")
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"topk: k must be from 0 to {x.shape[axis]}, the size of axis {axis}, got {k}")
    indices = _order(x, axis, k, largest)
    return TopK(take_along_axis(x, indices, axis), indices)


@composite
def searchsorted(a: TensorLike, v: TensorLike, side: str = "left") -> Tensor:
    """For each of `v`, how many elements of the sorted vector `a` are below it or, for "right", not above it."""
    a, v = map(detach, promote(a, v))
    if a.ndim != 1 or side not in ("left", "right"):
        raise ValueError(f"searchsorted: needs a vector and side 'left' or 'right', got shape {a.shape} and {side!r}")
    if current_mode().plain and a.device == "cpu" and v.size < MANY_PASSES:
        return wrap(np.asarray(a._value.searchsorted(v._value, side), INT64))
    return _bisect(v, a, side)


@native(MANY_PASSES)
def _bisect(v: Tensor, a: Tensor, side: str) -> Tensor:
    count, size = zeros_like(v, INT64), len(a)
    for bit in reversed(range(size.bit_length())):
        trial = minimum(count + (1 << bit), size)
        last = apply(GATHER, a, trial - 1)
        count = where((last <= v) | isnan(v) if side == "right" else ~((last >= v) | isnan(last)), trial, count)
    return count
