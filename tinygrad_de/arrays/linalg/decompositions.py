"""Orthogonal decompositions, left to LAPACK and cuSOLVER, and what is computed from them."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from tinygrad_de.arrays.conversion import as_float, astype, detach
from tinygrad_de.arrays.elementwise import absolute, isfinite, maximum
from tinygrad_de.arrays.linalg import gram, rules, ties
from tinygrad_de.arrays.linalg.solving import as_columns, square_matrices
from tinygrad_de.arrays.matrices import tril
from tinygrad_de.arrays.operands import require, together
from tinygrad_de.arrays.shaping import with_shape
from tinygrad_de.arrays.sorting import sort
from tinygrad_de.backends import Array, linalg_errors
from tinygrad_de.engine.dispatch import apply, pick, promote
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64
from tinygrad_de.engine.modes import composite, current_mode, no_grad
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.ops import DType, Primitive, Shape, Spec, blas
from tinygrad_de.ops.primitive import define

_WIDE = 32


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _by_reflections(name: str, a: Array, options: dict[str, Any]) -> Any:
    """QR, and the SVD of a tall matrix, which LAPACK too begins with it. None for all else."""
    if name == "qr":
        found = blas.qr(a, **options)
    elif name == "svd" and options["compute_uv"] and not options["full_matrices"] and len(a) >= 2 * a.shape[1]:
        q, r = blas.qr(a)
        u, values, rows = np.linalg.svd(r)
        found = q @ u, values, rows
    else:
        return None
    return tuple([x.astype(a.dtype, "C") for x in found]) if type(found) is tuple else found.astype(a.dtype, "C")


def _lapack(name: str, shapes: Callable[..., list[Shape]], *own_rules: Any, joint_rule: Any = None) -> Primitive:
    """The primitive for a function of `xp.linalg`, whose results for one m x n matrix have `shapes(m, n, ...)`.

    With `irregular`, the vectors of repeated values are `ties.turned`, which the gradient needs. With `by_gram`,
    float32's accuracy is enough and the vectors' signs do not matter, so the function of that name in `gram` may serve.
    """

    def infer(a: Spec, irregular: bool = False, by_gram: bool = False, **options: Any) -> Any:
        specs = [Spec(a.shape[:-2] + shape, a.dtype) for shape in shapes(*a.shape[-2:], **options)]
        return specs if len(specs) > 1 else specs[0]

    def kernel(xp: Any, a: Array, irregular: bool = False, by_gram: bool = False, **options: Any) -> Any:
        # On NaN or infinity LAPACK may raise, return numbers or never return. Here that matrix's results are NaN.
        finite = xp.isfinite(a).all((-2, -1))
        clean = bool(finite.all())
        found = getattr(gram, name)(a, **options) if by_gram and clean and gram.suits(xp, a) else None
        if found is None and xp is np and clean and a.ndim == 2 and min(a.shape) >= _WIDE and blas.is_available():
            found = _by_reflections(name, a, options)
        if found is None:
            with linalg_errors(xp):
                found = getattr(xp.linalg, name)(a if clean else xp.where(finite[..., None, None], a, 0), **options)
        parts = tuple(found) if isinstance(found, tuple) else (found,)
        if irregular and name == "eigh":
            parts = (parts[0], *ties.turned(xp, *parts))
        elif irregular:
            u, v = ties.turned(xp, parts[1], parts[0], parts[2].swapaxes(-1, -2))
            parts = (u, parts[1], v.swapaxes(-1, -2))
        if not clean:
            parts = tuple(xp.where(finite[(..., *[None] * (x.ndim - finite.ndim))], x, math.nan) for x in parts)
        return parts if len(parts) > 1 else parts[0]

    return define(name, "host", kernel, infer, *own_rules, joint_rule=joint_rule)


def _qr_shapes(m: int, n: int, mode: str) -> list[Shape]:
    inner = m if mode == "complete" else min(m, n)
    return [(inner, n)] if mode == "r" else [(m, inner), (inner, n)]


def _svd_shapes(m: int, n: int, full_matrices: bool, compute_uv: bool) -> list[Shape]:
    count = min(m, n)
    if not compute_uv:
        return [(count,)]
    return [(m, m if full_matrices else count), (count,), (n if full_matrices else count, n)]


EIGH = _lapack("eigh", lambda m, n: [(n,), (n, n)], joint_rule=rules.eigh_rule)
EIGVALSH = _lapack("eigvalsh", lambda m, n: [(n,)])
QR = _lapack("qr", _qr_shapes, joint_rule=rules.qr_rule)
SVD = _lapack("svd", _svd_shapes, joint_rule=rules.svd_rule)
PINV = _lapack("pinv", lambda m, n, rcond: [(n, m)], rules.pinv_rule)


def _may_need_gradient(a: Tensor) -> bool:
    """The values-only routines have no derivative: it takes the vectors. A trace may be differentiated later."""
    mode = current_mode()
    return mode.recording and (a.requires_grad or mode.trace is not None)


def _matrices(a: TensorLike, operation: str) -> Tensor:
    a = as_float(a)
    if a.ndim < 2:
        raise LinAlgError(f"linalg.{operation}: expected matrices, of shape (..., m, n), got {a.shape}")
    return a


def _symmetric(a: TensorLike, triangle: str | None, operation: str) -> Tensor:
    a = square_matrices(a, operation)
    if triangle is None:
        return (a + a.mT) / 2
    if triangle not in ("L", "U"):
        raise ValueError(f"linalg.{operation}: UPLO must be 'L', 'U' or None, got {triangle!r}")
    a = a if triangle == "L" else a.mT
    return tril(a) + tril(a, -1).mT


@composite
def eigh(a: TensorLike, UPLO: str | None = None) -> EighResult:
    """The eigenvalues, ascending, and the eigenvectors, as columns, of the symmetric part of `a`.

    With `UPLO` "L" or "U", only that triangle is read. Each vector's sign is LAPACK's choice. A repeated value's
    vectors are any basis of its subspace, and another one if `a` requires a gradient.

    >>> eigh(Tensor([[2.0, 1.0], [1.0, 2.0]])).eigenvalues
    Tensor([1., 3.])
    """
    a = _symmetric(a, UPLO, "eigh")
    both = apply(EIGH, a, irregular=a.requires_grad)
    return EighResult(pick(both, 0), pick(both, 1))


@composite
def eigvalsh(a: TensorLike, UPLO: str | None = None) -> Tensor:
    """The eigenvalues of `eigh` alone."""
    a = _symmetric(a, UPLO, "eigvalsh")
    return pick(apply(EIGH, a, irregular=a.requires_grad), 0) if _may_need_gradient(a) else apply(EIGVALSH, a)


@composite
def qr(a: TensorLike, mode: str = "reduced") -> Any:
    """(Q, R) with orthonormal columns in Q, an upper triangular R, and Q @ R = a.

    Q has min(m, n) columns, or m in mode "complete". Mode "r" returns R alone. The gradient needs that many of a's
    first columns to be independent, and raises LinAlgError if R has a 0 on its diagonal.
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"linalg.qr: mode must be 'reduced', 'complete' or 'r', got {mode!r}")
    a = _matrices(a, "qr")
    if mode == "r":
        return pick(apply(QR, a, mode="reduced"), 1) if _may_need_gradient(a) else apply(QR, a, mode="r")
    both = apply(QR, a, mode=mode)
    return QRResult(pick(both, 0), pick(both, 1))


@composite
def svd(a: TensorLike, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """(U, S, Vh) with orthonormal columns in U and rows in Vh, and the singular values S in descending order.

    U and Vh are square or, without `full_matrices`, cut to S's size, so that (U * S) @ Vh = a.

    >>> svd(Tensor([[0.0, -3.0], [2.0, 0.0]])).S
    Tensor([3., 2.])
    """
    if not compute_uv:
        return svdvals(a)
    a = _matrices(a, "svd")
    parts = apply(SVD, a, full_matrices=bool(full_matrices), compute_uv=True, irregular=a.requires_grad)
    return SVDResult(*[pick(parts, index) for index in range(3)])


@composite
def svdvals(x: TensorLike) -> Tensor:
    """The singular values of `svd` alone."""
    x = _matrices(x, "svdvals")
    options = {"full_matrices": False, "by_gram": x.dtype == FLOAT32}
    if _may_need_gradient(x):
        return pick(apply(SVD, x, compute_uv=True, irregular=x.requires_grad, **options), 1)
    return apply(SVD, x, compute_uv=False, **options)


def _rounding_level(a: Tensor) -> float:
    """Singular values below this fraction of the largest come from rounding the elements, or from LAPACK's float64.

    The usual max(m, n) epsilon would cut off a hundredth for 100,000 rows of float32, and with it real columns.
    """
    return max(4 * math.sqrt(min(a.shape[-2:])) * ties.epsilon(a), max(a.shape[-2:]) * sys.float_info.epsilon)


def _pseudo_inverse(given: Tensor, rcond: float | None, dtype: DType) -> tuple[Tensor, float]:
    """The pseudo-inverse in a dtype, and the cutoff that was used."""
    a, level = astype(given, dtype), _rounding_level(given)
    cutoff = level if rcond is None or rcond < 0 else float(rcond)
    if cutoff > level and _may_need_gradient(a):  # The primitive's rule takes what is cut off to be 0.
        _, values, rows = svd(a, full_matrices=False)
        kept = rows * (values > cutoff * values[..., :1])[..., None]
        a = (a @ kept.mT) @ kept
    return apply(PINV, a, rcond=cutoff, by_gram=given.dtype == FLOAT32), cutoff


@composite
def pinv(a: TensorLike, rcond: float | None = None, *, rtol: float | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rcond` (or `rtol`) times the largest count as 0.

    By default those are the ones that rounding can explain. The gradient is that among matrices of the same rank.
    """
    a = _matrices(a, "pinv")
    return _pseudo_inverse(a, rtol if rcond is None else rcond, a.dtype)[0]


@composite
def lstsq(a: TensorLike, b: TensorLike, rcond: float | None = None) -> LstsqResult:
    """The shortest x that makes a @ x - b smallest, the sum of squares left in each column, and a's rank and values.

    `b` is one vector (m,) or matrices (..., m, k), and `rcond` is as for `pinv`. The residuals are always given.

    >>> lstsq(Tensor([[1.0], [1.0]]), Tensor([1.0, 3.0])).solution
    Tensor([2.])
    """
    a, b = together(a, b, floating=True)
    columns, wide = as_columns(_matrices(a, "lstsq"), b, "lstsq"), astype(a, FLOAT64)
    (inverse, cutoff), values = _pseudo_inverse(a, rcond, FLOAT64), svdvals(a)
    x = inverse @ columns
    x = x + inverse @ (columns - wide @ x)  # The product alone leaves a residual that grows with the condition number.
    residuals = astype(((wide @ x - columns) ** 2).sum(-2), a.dtype)
    x = astype(with_shape(x, x.shape[:-1]) if b.ndim == 1 else x, a.dtype)
    return LstsqResult(x, residuals, (values > cutoff * values[..., :1]).sum(-1), values)


@composite
def matrix_rank(
    a: TensorLike, tol: "TensorLike | None" = None, hermitian: bool = False, *, rtol: "TensorLike | None" = None
) -> Tensor:
    """The number of singular values above `tol`, and above `rtol` times the largest: by default max(m, n) epsilon."""
    a = as_float(detach(a))
    if a.ndim < 2:
        return a.any().astype("int64")
    require(isfinite(a), "linalg.matrix_rank: a matrix with NaN or infinity has no rank")
    with no_grad():
        values = sort(absolute(eigvalsh(a)), descending=True) if hermitian else svdvals(a)
    if rtol is None:
        rtol = max(a.shape[-2:]) * ties.epsilon(a) if tol is None else 0
    values, relative, least = promote(values, rtol, 0 if tol is None else tol)
    return (values > maximum(relative[..., None] * values[..., :1], least[..., None])).sum(-1)
