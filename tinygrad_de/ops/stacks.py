"""Elimination on many small matrices at once, in float64. LAPACK would spend most of its time starting on each.

A table has the axes (row, column, matrix), so that each step is a few operations on long vectors.
"""

import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

_LARGEST_ORDER, _FEWEST = 8, 256


def suits(xp: Any, a: Any) -> bool:
    return xp is np and 0 < a.shape[-1] <= _LARGEST_ORDER and math.prod(a.shape[:-2]) >= _FEWEST


def _table(*parts: np.ndarray) -> np.ndarray:
    """The matrices side by side."""
    tables = [part.reshape(-1, *part.shape[-2:]).transpose(1, 2, 0) for part in parts]
    rows, _, count = tables[0].shape
    return np.concatenate(tables, 1, np.empty((rows, sum(part.shape[-1] for part in parts), count)))


def _matrices(table: np.ndarray, like: np.ndarray) -> np.ndarray:
    return table.transpose(2, 0, 1).astype(like.dtype, "C").reshape(like.shape)


def _eliminate(table: np.ndarray) -> np.ndarray:
    """Gauss's method with partial pivoting, but for clearing below the diagonal. Gives the exchanges' sign."""
    order, width, count = table.shape
    signs, flat = np.ones(count), table.reshape(-1)
    for step in range(order - 1):
        rest = table[step:, step:]
        sizes = abs(rest[:, 0])
        chosen = np.flatnonzero(sizes[1:].max(0) > sizes[0])
        here = (step * width + np.arange(step, width)[:, None]) * count + chosen
        there = here + sizes.take(chosen, 1).argmax(0) * width * count
        flat[here], flat[there] = flat.take(there), flat.take(here)
        signs[chosen] *= -1
        factors = rest[1:, 0] / (rest[0, 0] + (rest[0, 0] == 0))  # Below a pivot of 0 there is nothing to clear.
        for row, factor in zip(rest[1:, 1:], factors):
            row -= factor * rest[0, 1:]
    return signs


def _substitute(table: np.ndarray, lower: bool) -> np.ndarray:
    order = len(table)
    if not table.diagonal().all():
        raise LinAlgError
    x = table[:, order:]
    for row in range(order) if lower else reversed(range(order)):
        for known in range(row) if lower else range(row + 1, order):
            x[row] -= table[row, known] * x[known]
        x[row] /= table[row, row]
    return x


def solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    table = _table(a, b)
    _eliminate(table)
    return _matrices(_substitute(table, lower=False), b)


def solve_triangular(a: np.ndarray, b: np.ndarray, lower: bool) -> np.ndarray:
    return _matrices(_substitute(_table(a, b), lower), b)


def slogdet(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    table = _table(a)
    signs, pivots = _eliminate(table), table.diagonal().T
    return (signs * np.sign(pivots).prod(0)).reshape(a.shape[:-2]), np.log(abs(pivots)).sum(0).reshape(a.shape[:-2])


def cholesky(a: np.ndarray) -> np.ndarray:
    table = _table(a)
    for step in range(len(table)):
        column = table[step:, step]
        for known in range(step):
            column -= table[step:, known] * table[step, known]
        if (column[0] <= 0).any():
            raise LinAlgError
        column /= np.sqrt(column[0])
        table[:step, step] = 0
    return _matrices(table, a)
