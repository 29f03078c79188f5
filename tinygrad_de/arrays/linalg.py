"""`td.linalg`: norms and dense linear algebra. Matrices are the last two axes, and any axes before them are a batch."""

import math
from typing import NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from tinygrad_de.arrays import reductions
from tinygrad_de.arrays.arguments import Axes, as_axes
from tinygrad_de.arrays.conversion import as_float, astype, detach
from tinygrad_de.arrays.creation import eye
from tinygrad_de.arrays.elementwise import absolute, exp, where
from tinygrad_de.arrays.shaping import broadcast_to, matrix_transpose, with_shape
from tinygrad_de.engine.dispatch import apply, promote
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.ops import Shape
from tinygrad_de.ops.linalg import CHOLESKY, SLOGDET, SOLVE
from tinygrad_de.ops.reduction import reduced_shape

__all__ = ["LinAlgError", "cholesky", "det", "inv", "norm", "slogdet", "solve"]


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@composite
def norm(x: TensorLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The length of vectors along one axis, or of matrices along two; by default √sum(x²). The gradient at 0 is 0.

    Vectors take any order p, for sum(|x|^p)^(1/p), and 0 and ±inf. Matrices take "fro", ±1 and ±inf.

    >>> norm(Tensor([3.0, -4.0])), norm(Tensor([3.0, -4.0]), 1)
    (Tensor(5.), Tensor(7.))
    """
    x = as_float(x)
    axes = as_axes(axis, x.ndim, "linalg.norm")
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return reductions.length(x, axes, keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(x, ord, axes, keepdims)
    if len(axes) == 2 and not isinstance(ord, str) and abs(ord) in (1, math.inf):
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        totals = reductions.sum(absolute(x), summed, keepdims=True)
        extreme = _vector_norm(totals, math.copysign(math.inf, ord), (compared,), True)
        return with_shape(extreme, reduced_shape(x.shape, axes, keepdims))
    raise ValueError(
        f"linalg.norm: no order {ord!r} over {len(axes)} axes of shape {x.shape}. One axis takes any number, and two "
        "take 'fro', ±1 or ±inf. For the length of all the elements, leave ord out"
    )


def _vector_norm(x: Tensor, order: float, axes: Shape, keepdims: bool) -> Tensor:
    if order == 0:
        return astype(reductions.count_nonzero(x, axes, keepdims=keepdims), x.dtype)
    size = absolute(x)
    if order == 1 or (order > 0 and not x.size):
        return reductions.sum(size, axes, keepdims=keepdims)
    extreme = (reductions.max if order > 0 else reductions.min)(size, axes, keepdims=True)
    if abs(order) != math.inf:  # Dividing by the extreme first keeps a high power from overflowing.
        usual = (extreme > 0) & (extreme < math.inf)
        scale = where(usual, detach(extreme), 1)
        total = reductions.sum((size / scale) ** order, axes, keepdims=True)
        extreme = where(usual, scale * total ** (1 / order), extreme)
    return with_shape(extreme, reduced_shape(x.shape, axes, keepdims))


def _square(a: TensorLike, operation: str) -> Tensor:
    a = as_float(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"linalg.{operation}: expected square matrices, of shape (..., n, n), got {a.shape}")
    return a


@composite
def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """The x for which a @ x = b. `b` is one vector (n,) or matrices (..., n, k). A singular `a` raises LinAlgError.

    >>> solve(Tensor([[2.0, 0.0], [0.0, 4.0]]), Tensor([1.0, 1.0]))
    Tensor([0.5 , 0.25])
    """
    a, b = promote(a, b, floating=True)
    columns, size = with_shape(b, (b.size, 1)) if b.ndim == 1 else b, _square(a, "solve").shape[-1]
    if columns.shape[-2:-1] != (size,) or any(
        m != n and 1 not in (m, n) for m, n in zip(a.shape[-3::-1], b.shape[-3::-1])
    ):
        raise ValueError(f"linalg.solve: with a of shape {a.shape}, b must be ({size},) or (..., {size}, k): {b.shape}")
    batch = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    x = apply(SOLVE, *[m if m.shape[:-2] == batch else broadcast_to(m, batch + m.shape[-2:]) for m in (a, columns)])
    return with_shape(x, x.shape[:-1]) if b.ndim == 1 else x


@composite
def inv(a: TensorLike) -> Tensor:
    """The inverse. A singular matrix raises LinAlgError."""
    a = _square(a, "inv")
    return solve(a, eye(a.shape[-1], dtype=a.dtype, device=a.device))


@composite
def slogdet(a: TensorLike) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its size: 0 and -inf if singular, where there is no gradient."""
    both = apply(SLOGDET, _square(a, "slogdet"))
    return SlogdetResult(detach(both[..., 0]), both[..., 1])


@composite
def det(a: TensorLike) -> Tensor:
    """The determinant. Its gradient goes through the inverse, so at a singular matrix it raises LinAlgError."""
    sign, logarithm = slogdet(_square(a, "det"))
    return sign * exp(logarithm)


@composite
def cholesky(a: TensorLike, *, upper: bool = False) -> Tensor:
    """The lower triangular L for which L @ L.T is the symmetric part of `a`, which must be positive definite."""
    a = _square(a, "cholesky")
    lower = apply(CHOLESKY, (a + matrix_transpose(a)) / 2)
    return matrix_transpose(lower) if upper else lower
