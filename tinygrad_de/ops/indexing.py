"""Primitives whose positions come from data. Indices are int64 and select along the first axis."""

import math
from typing import Any

import numpy as np

from tinygrad_de.backends import Array
from tinygrad_de.ops.movement import zeros_like
from tinygrad_de.ops.primitive import DType, Spec, define, define_write, like_first
from tinygrad_de.ops.reduction import LONG

MANY_TERMS = 4 * LONG
"""Compiled code adds a scatter of more rows than this in float64."""


def range_error(index: int, low: int, high: int, what: str) -> Exception:
    """The error of a failed `check_range`, on every backend and in generated code."""
    if what.endswith("."):  # A whole sentence: a condition on data has failed.
        return ValueError(what)
    allowed = f"use a value from {low} to {high - 1}" if high > low else "the axis is empty"
    return IndexError(f"{what} {index} is out of range: {allowed}")


def _check_range(xp: Any, index: Array, low: int, high: int, what: str) -> Array:
    if index.size:
        for extreme in (int(index.min()), int(index.max())):
            if not low <= extreme < high:
                raise range_error(extreme, low, high, what)
    return index


# The identity, if low <= index < high. CuPy would wrap a bad index silently, so all indices pass through here first.
CHECK_RANGE = define("check_range", "check", _check_range, like_first)


def scatter_start(combine: str, dtype: DType) -> float:
    """What the rows of a scatter's result hold before any value arrives."""
    return -math.inf if combine == "maximum" and dtype.kind == "f" else 0


def _ordered(xp: Any, bits: Array) -> Array:
    """From the bits of floats to integers in the same order, and back."""
    return xp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def piles_up(xp: Any, values: Array, index: Array, combine: str) -> bool:
    """Whether so many terms land on one row that their sum would drift in float32."""
    long = combine == "add" and values.dtype == np.float32 and index.size > LONG
    return bool(long and xp.bincount(index.reshape(-1)).max() > LONG)


def may_pile_up(terms: int, size: int) -> bool:
    """As `piles_up`, for compiled code, which does not know the indices yet. It then adds in float64.

    Few rows cost little in float64, and are the likeliest to get many terms, so they change over sooner.
    """
    return terms > MANY_TERMS or (terms > LONG and terms > 16 * size)


def _scatter(xp: Any, values: Array, index: Array, size: int, combine: str) -> Array:
    if piles_up(xp, values, index, combine):
        return _scatter(xp, values.astype(np.float64), index, size, combine).astype(values.dtype)
    row = values.shape[index.ndim :]
    result, width = xp.zeros((size, *row), values.dtype), math.prod(row)
    if start := scatter_start(combine, values.dtype):
        result.fill(start)
    # NumPy's `at` is several times faster on flat arrays.
    flat = (index.reshape(-1, 1) * width + xp.arange(width)).reshape(-1)
    if combine == "maximum" and values.dtype.kind == "f" and xp is not np:
        # CuPy's atomic maximum of floats rounds to float32 and skips NaN. That of integers is exact.
        integers = np.dtype(f"i{values.dtype.itemsize}")
        keys = _ordered(xp, result.view(integers))
        values = xp.where(xp.isnan(values), values.dtype.type(math.nan), values)  # This NaN is positive, so it wins.
        xp.maximum.at(keys.reshape(-1), flat, _ordered(xp, values.view(integers)).reshape(-1))
        return _ordered(xp, keys).view(values.dtype)
    getattr(xp, combine).at(result.reshape(-1), flat, values.reshape(-1))
    return result


def _scatter_rule(m: Any, g: Array, y: Array, values: Array, index: Array, size: int, combine: str) -> Array:
    """Tied winners of a maximum share the gradient equally."""
    if combine == "add":
        return m.gather(g, index)
    winners = m.cast(values == m.gather(y, index), dtype=values.dtype)
    share = m.chain(g, 1 / m.scatter(winners, index, size=size, combine="add"))
    return m.chain(m.gather(share, index), winners)


# gather: result[i] = x[index[i]]. scatter: result[index[i]] = combine(result[index[i]], values[i]), where `combine`
# is "add" or "maximum".
GATHER = define(
    "gather",
    "indexing",
    lambda xp, x, index: x.take(index, 0),
    lambda x, index: Spec(index.shape + x.shape[1:], x.dtype),
    lambda m, g, y, x, index: m.scatter(g, index, size=x.shape[0], combine="add"),
    None,
)
SCATTER = define(
    "scatter",
    "indexing",
    _scatter,
    lambda values, index, size, combine: Spec((size, *values.shape[len(index.shape) :]), values.dtype),
    _scatter_rule,
    None,
)


def _put(xp: Any, x: Array, values: Array, positions: Array) -> None:
    x.reshape(-1)[positions] = values


# put: x, with `values` at `positions` in row-major order. Equal positions must be given equal values.
PUT = define_write(
    "put",
    "indexing",
    _put,
    lambda m, g, y, x, values, positions: m.put(g, zeros_like(m, g, values.shape), positions),
    lambda m, g, y, x, values, positions: m.gather(m.reshape(g, shape=(g.size,)), positions),
    None,
)
# x + scatter(values, index). Only eager sweeps use it, so it is never traced.
SCATTER_ONTO = define_write(
    "scatter_onto",
    "indexing",
    lambda xp, x, values, index: xp.add.at(x, index, values),
    lambda m, g, y, x, values, index: g,
    lambda m, g, y, x, values, index: m.gather(g, index),
    None,
)
