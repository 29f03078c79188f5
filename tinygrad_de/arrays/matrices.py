"""Diagonals and triangles."""

from typing import Any

from tinygrad_de.arrays.arguments import as_axes, as_integers
from tinygrad_de.arrays.creation import positions
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.reductions import sum
from tinygrad_de.arrays.shaping import with_shape
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_PASSES, native
from tinygrad_de.ops.movement import EMBED

__all__ = ["diag", "diagonal", "trace", "tril", "triu"]


@composite
def diagonal(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements x[i, i + offset] of two axes, along a new last axis.

    >>> diagonal(Tensor([[1, 2], [3, 4]]))
    Tensor([1, 4])
    """
    x, (offset,) = as_tensor(x), as_integers(offset, "diagonal")
    pair = as_axes((axis1, axis2), x.ndim, "diagonal")
    matrices = x.transpose((*[axis for axis in range(x.ndim) if axis not in pair], *pair))
    *lead, rows, columns = matrices.shape
    top, left = max(-offset, 0), max(offset, 0)
    start, count, step = top * columns + left, max(min(rows - top, columns - left), 0), columns + 1
    return matrices.reshape(*lead, rows * columns)[..., start : start + count * step : step]


@composite
def trace(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of a diagonal."""
    return sum(diagonal(x, offset, axis1, axis2), -1)


@composite
def diag(x: TensorLike, k: int = 0) -> Tensor:
    """The matrix with a vector on its diagonal `k`, or that diagonal of a matrix."""
    x, (k,) = as_tensor(x), as_integers(k, "diag")
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag: expected a vector or a matrix, got shape {x.shape}. For a stack of them use diagonal")
    side = len(x) + abs(k)
    flat = apply(EMBED, x, starts=(max(k, -k * side),), steps=(side + 1,), shape=(side * side,))
    return with_shape(flat, (side, side))


@native(MANY_PASSES, exact=True)
def _triangle(x: Tensor, k: Any, operation: str) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"{operation}: expected a matrix or a stack of them, got shape {x.shape}")
    diagonal_columns, columns = positions(x, x.ndim - 2) + k, positions(x, x.ndim - 1)
    return where(columns <= diagonal_columns if operation == "tril" else columns >= diagonal_columns, x, False)


@composite
def tril(x: TensorLike, k: int = 0) -> Tensor:
    """x with zeros above diagonal `k` of its last two axes."""
    return _triangle(as_tensor(x), k, "tril")


@composite
def triu(x: TensorLike, k: int = 0) -> Tensor:
    """x with zeros below diagonal `k` of its last two axes."""
    return _triangle(as_tensor(x), k, "triu")
