"""Square systems: solutions, inverses, determinants and Cholesky's factor."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from tinygrad_de.arrays.arguments import as_integers
from tinygrad_de.arrays.conversion import as_float, copy, detach
from tinygrad_de.arrays.creation import eye
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.operands import together
from tinygrad_de.arrays.shaping import broadcast_to, matrix_transpose, with_axes, with_shape
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.ops import Spec, blas, linalg
from tinygrad_de.ops.linalg import CHOLESKY, DET, FACTOR, INVERSE, LARGE_ORDER, SLOGDET, SOLVE_TRIANGULAR
from tinygrad_de.ops.primitive import define


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _solve_rule(
    grad: Tensor, x: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool], transposed: bool
) -> list[Tensor | None]:
    a, _, *factors = inputs
    pull = apply(SOLVE, a, grad, *factors, transposed=not transposed)
    left, right = (x, pull) if transposed else (pull, x)
    return [-left @ right.mT if needed[0] else None, pull, *[None for _ in factors]]


SOLVE = define("solve", "host", linalg.solve, lambda a, b, *_, **__: Spec(b.shape, b.dtype), joint_rule=_solve_rule)


def _factors(a: Tensor) -> list[Tensor]:
    """Those of a large matrix, to serve both a result and its gradient."""
    can_factor = a.shape[-1] >= LARGE_ORDER and a.device == "cpu" and blas.is_available()
    return [apply(FACTOR, a)] if can_factor else []


def _solve_square(a: Tensor, b: Tensor) -> Tensor:
    return apply(SOLVE, a, b, *_factors(a), transposed=False)


def square_matrices(a: TensorLike, operation: str) -> Tensor:
    a = as_float(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"linalg.{operation}: expected square matrices, of shape (..., n, n), got {a.shape}")
    return a


def as_columns(a: Tensor, b: Tensor, operation: str) -> Tensor:
    """The checked right-hand sides of a @ x = b, as matrices."""
    columns, size = with_shape(b, (b.size, 1)) if b.ndim == 1 else b, a.shape[-2]
    if columns.shape[-2:-1] != (size,) or any(
        m != n and 1 not in (m, n) for m, n in zip(a.shape[-3::-1], b.shape[-3::-1])
    ):
        raise ValueError(
            f"linalg.{operation}: with a of shape {a.shape}, b must be ({size},) or (..., {size}, k): {b.shape}"
        )
    return columns


def _solved(solver: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Right-hand sides that share a matrix are laid side by side, so that it is neither copied nor factored again."""
    if a.shape[:-2] == b.shape[:-2]:
        return solver(a, b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rank, sizes = len(batch), (1,) * (b.ndim - a.ndim) + a.shape[:-2]
    own = [axis for axis in range(rank) if sizes[axis] != 1]
    order = (*own, rank, *[axis for axis in range(rank) if axis not in own], rank + 1)
    b = with_axes(broadcast_to(b, batch + b.shape[-2:]), order)
    rows = b.shape[: len(own) + 1]
    wide = with_shape(b, (*rows, math.prod(b.shape[len(rows) :])))
    x = solver(with_shape(a, (*rows, rows[-1])), wide)
    return with_axes(with_shape(x, b.shape), tuple(map(order.index, range(rank + 2))))


@composite
def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """The x for which a @ x = b. `b` is one vector (n,) or matrices (..., n, k). A singular `a` raises LinAlgError.

    >>> solve(Tensor([[2.0, 0.0], [0.0, 4.0]]), Tensor([1.0, 1.0]))
    Tensor([0.5 , 0.25])
    """
    a, b = together(a, b, floating=True)
    x = _solved(_solve_square, square_matrices(a, "solve"), as_columns(a, b, "solve"))
    return with_shape(x, x.shape[:-1]) if b.ndim == 1 else x


@composite
def solve_triangular(
    a: TensorLike, b: TensorLike, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """`solve` in n² steps a column. As in SciPy it reads only the upper triangle of `a`, or the `lower` one.

    With `trans` 1 or "T" it solves a.mT @ x = b, and with `unit_diagonal` it takes the diagonal to be 1.

    >>> solve_triangular(Tensor([[2.0, 0.0], [1.0, 1.0]]), Tensor([2.0, 3.0]), lower=True)
    Tensor([1., 2.])
    """
    if isinstance(trans, bool) or trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"linalg.solve_triangular: trans must be 0, 1, 'N' or 'T', got {trans!r}. See also lower=")
    a, b = together(a, b, floating=True)
    columns = as_columns(square_matrices(a, "solve_triangular"), b, "solve_triangular")
    if unit_diagonal:
        a = where(eye(a.shape[-1], dtype=bool, device=a.device), 1, a)
    if trans not in (0, "N"):
        a, lower = matrix_transpose(a), not lower
    x = _solved(functools.partial(apply, SOLVE_TRIANGULAR, lower=bool(lower)), a, columns)
    return with_shape(x, x.shape[:-1]) if b.ndim == 1 else x


@composite
def cho_solve(c_and_lower: tuple[TensorLike, bool], b: TensorLike) -> Tensor:
    """The x for which a @ x = b, given a Cholesky factor of `a` and whether that is the lower one.

    >>> cho_solve((cholesky(Tensor([[4.0, 2.0], [2.0, 2.0]])), True), Tensor([8.0, 6.0]))
    Tensor([1., 2.])
    """
    if not (isinstance(c_and_lower, tuple | list) and len(c_and_lower) == 2 and np.isscalar(c_and_lower[1])):
        raise TypeError("linalg.cho_solve: the first argument is a pair, as in cho_solve((cholesky(a), True), b)")
    (factor, b), lower = together(c_and_lower[0], b, floating=True), c_and_lower[1]
    columns = as_columns(square_matrices(factor, "cho_solve"), b, "cho_solve")
    factor = factor if lower else matrix_transpose(factor)
    x = solve_triangular(factor, solve_triangular(factor, columns, lower=True), "T", lower=True)
    return with_shape(x, x.shape[:-1]) if b.ndim == 1 else x


@composite
def inv(a: TensorLike) -> Tensor:
    """The inverse. A singular matrix raises LinAlgError."""
    return apply(INVERSE, square_matrices(a, "inv"))


@composite
def slogdet(a: TensorLike) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its size: 0 and -inf if singular, where there is no gradient."""
    a = square_matrices(a, "slogdet")
    both = apply(SLOGDET, a, *_factors(a))
    return SlogdetResult(detach(both[..., 0]), both[..., 1])


@composite
def det(a: TensorLike) -> Tensor:
    """The determinant. At a singular matrix it has its gradient, but a second derivative raises LinAlgError."""
    a = square_matrices(a, "det")
    return apply(DET, a, *_factors(a))


@composite
def cholesky(a: TensorLike, *, upper: bool = False) -> Tensor:
    """The lower triangular L for which L @ L.T is the symmetric part of `a`, which must be positive definite."""
    a = square_matrices(a, "cholesky")
    lower = apply(CHOLESKY, (a + matrix_transpose(a)) / 2)
    return matrix_transpose(lower) if upper else lower


def cho_factor(a: TensorLike, lower: bool = False) -> tuple[Tensor, bool]:
    """The pair that `cho_solve` takes."""
    return cholesky(a, upper=not lower), lower


@composite
def matrix_power(a: TensorLike, n: int) -> Tensor:
    """The product of n copies of a matrix, or of -n copies of its inverse, by repeated squaring."""
    a, (n,) = as_tensor(a), as_integers(n, "linalg.matrix_power")
    square_matrices(a, "matrix_power")
    if n == 0:
        return broadcast_to(eye(a.shape[-1], dtype=a.dtype, device=a.device), a.shape)
    result = base = inv(a) if n < 0 else copy(a)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        if bit == "1":
            result = result @ base
    return result
