"""The primitives of sorting give positions. Values are a gather by those, and get their derivatives from that."""

import math
from typing import Any

import numpy as np

from tinygrad_de.backends import Array
from tinygrad_de.ops.primitive import Spec, define

_INT64 = np.dtype(np.int64)
_MANY = 2000
"""With fewer elements, nothing is quicker than NumPy's stable argsort."""
_LONG_ROW, _FEW_PLACES = 64, 8


def _argsort(xp: Any, x: Array, axis: int, count: int | None = None, descending: bool = False) -> Array:
    if count and xp is np and x.size >= _MANY and x.shape[axis] >= max(4 * count, _LONG_ROW):
        rows = np.moveaxis(x, axis, -1)
        best = _select(rows.reshape(-1, x.shape[axis]), count, descending)
        return np.moveaxis(best.reshape(*rows.shape[:-1], count), -1, axis)
    if descending:  # Reversing both the input and the result keeps equal elements in their order.
        order = x.shape[axis] - 1 - xp.flip(_argsort(xp, xp.flip(x, axis), axis), axis)
    elif xp is np and x.size >= _MANY and x.dtype.itemsize >= 4:
        order = _packed_argsort(np.ascontiguousarray(x.swapaxes(axis, -1))).swapaxes(axis, -1)
    else:
        order = xp.argsort(x, axis, kind="stable").astype(_INT64, copy=False)
    return order[(*[slice(None)] * axis, slice(count))]


def _keys(x: Array) -> Array:
    """New uint64s in the same order as the elements, of which the least is 0."""
    if x.dtype.kind == "f":
        x = x + 0  # This makes 0.0 of -0.0.
        np.copyto(x, abs(x.dtype.type(np.nan)), where=x != x)
        x = x.view(f"i{x.itemsize}")
        x ^= (x >> (8 * x.itemsize - 1)) & np.iinfo(x.dtype).max  # The bits of negative floats run backwards.
    return np.subtract(x, x.min(), dtype=np.uint64, casting="unsafe")


def _packed_argsort(x: Array) -> Array:
    """Sort integers that hold a value above its position. NumPy sorts with vectors, but has no such stable argsort."""
    keys, position_bits = _keys(x), x.shape[-1].bit_length()
    lost_bits = max(int(keys.max()).bit_length() + position_bits - 64, 0)
    if lost_bits:
        keys >>= lost_bits
    keys <<= position_bits
    keys |= np.arange(x.shape[-1], dtype=np.uint64)
    keys.sort()
    mask = (1 << position_bits) - 1
    are_close = lost_bits and ((keys[..., 1:] ^ keys[..., :-1]) <= mask).any()
    order = np.bitwise_and(keys, mask, keys).view(_INT64)
    if are_close:  # Only the lost bits can tell them apart. Sorting what is nearly in order is quick.
        return np.take_along_axis(order, np.take_along_axis(x, order, -1).argsort(kind="stable"), -1)
    return order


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
    by_value = _argsort(np, rows[row, column], 0)
    order = by_value[_argsort(np, row[by_value], 0)]
    sizes = np.bincount(row, minlength=len(rows))[:, None]
    ends = sizes.cumsum(0)
    wanted = ends - 1 - np.arange(count) if descending else ends - sizes + np.arange(count)
    return column[order[wanted]].astype(_INT64, copy=False)


def _infer(x: Spec, axis: int, count: int | None = None, descending: bool = False) -> Spec:
    return Spec(x.shape if count is None else (*x.shape[:axis], count, *x.shape[axis + 1 :]), _INT64)


# The positions in order along a non-negative axis, or the first `count` of them. Equal elements keep their order,
# and NaN is the largest value.
ARGSORT = define("argsort", "host", _argsort, _infer)


def _ranked(xp: Any, x: Array, places: Array) -> Array:
    """Sorting values is quicker than sorting positions, and a few of those can be looked up afterwards."""
    length = x.shape[-1]
    if xp is not np or length < _LONG_ROW or places.shape[-1] > _FEW_PLACES:
        return xp.take_along_axis(_argsort(xp, x, x.ndim - 1), places, -1)
    rows, wanted = x.reshape(-1, length), places.reshape(x.size // length, places.shape[-1])
    ordered, starts, found = np.sort(rows), np.arange(len(rows)) * length, np.empty_like(wanted)
    for column, value in enumerate(np.take_along_axis(ordered, wanted, 1).T[..., None]):
        first_place = _equal(ordered, value).argmax(1)
        hits = np.flatnonzero(_equal(rows, value))
        found[:, column] = hits[hits.searchsorted(starts) + wanted[:, column] - first_place] - starts
    return found.reshape(places.shape)


def _equal(x: np.ndarray, value: np.ndarray) -> Array:
    """NaN equals NaN."""
    missing = value != value
    return (x == value) | ((x != x) & missing) if missing.any() else x == value


# Of the result of `argsort` along the last axis, only the given places in each row.
RANKED = define("ranked", "host", _ranked, lambda x, places: Spec(places.shape, _INT64))
