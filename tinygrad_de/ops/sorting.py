"""The one primitive of sorting. Sorted values are a gather by its result, and get their derivatives from that."""

import math
from typing import Any

import numpy as np

from tinygrad_de.backends import Array
from tinygrad_de.ops.primitive import Spec, define

_INT64 = np.dtype(np.int64)


def _argsort(xp: Any, x: Array, axis: int, count: int | None = None, descending: bool = False) -> Array:
    if count is not None and xp is np:
        rows = np.moveaxis(x, axis, -1)
        best = _select(rows.reshape(-1, x.shape[axis]), count, descending)
        return np.moveaxis(best.reshape(*rows.shape[:-1], count), -1, axis)
    if descending:  # Reversing both the input and the result keeps equal elements in their order.
        order = x.shape[axis] - 1 - xp.flip(_argsort(xp, xp.flip(x, axis), axis), axis)
    else:
        order = xp.argsort(x, axis, kind="stable").astype(_INT64, copy=False)
    return order[(*[slice(None)] * axis, slice(count))]


def _select(rows: np.ndarray, count: int, descending: bool) -> Array:
    """Sort only what passes a bar. It is the `count`-th best of the winners of some groups, so enough will pass."""
    length = rows.shape[1]
    groups = min(length, max(8 * count, math.isqrt(length)))
    grouped = rows[:, : length - length % groups].reshape(len(rows), length // groups, groups)
    place = groups - count if descending else count - 1
    winners = grouped.max(1) if descending else np.fmin.reduce(grouped, 1)  # Either way, NaN counts as the largest.
    bar = np.partition(winners, place, 1)[:, place, None]
    passed = np.flatnonzero(~(rows < bar if descending else rows > bar))
    row, column = np.divmod(passed[::-1] if descending else passed, length)
    order = np.lexsort((rows[row, column], row))
    sizes = np.bincount(row, minlength=len(rows))[:, None]
    ends = sizes.cumsum(0)
    wanted = ends - 1 - np.arange(count) if descending else ends - sizes + np.arange(count)
    return column[order[wanted]].astype(_INT64, copy=False)


def _infer(x: Spec, axis: int, count: int | None = None, descending: bool = False) -> Spec:
    return Spec(x.shape if count is None else (*x.shape[:axis], count, *x.shape[axis + 1 :]), _INT64)


# The positions in order along a non-negative axis, or the first `count` of them, at least one. Equal elements keep
# their order, and NaN is the largest value.
ARGSORT = define("argsort", "host", _argsort, _infer)
