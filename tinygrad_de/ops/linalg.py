"""Linear algebra, left to LAPACK and cuSOLVER. The last two axes hold square matrices, and any before them a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tinygrad_de.backends import Array, device_of, linalg_errors
from tinygrad_de.ops import blas, stacks
from tinygrad_de.ops.primitive import Spec, define, like_first

_BLOCK = 48
"""The largest triangle that is left whole to the general solver."""
LARGE_ORDER = 2 * _BLOCK + 1
_SINGULAR = "linalg: a matrix that must be inverted is singular"


def _attempt(xp: Any, routine: Callable[..., Array], problem: str, *inputs: Array) -> Array:
    """Raise where a matrix has no answer, also if finite inputs only overflow."""
    if not inputs[-1].size:
        return inputs[-1]
    try:
        with linalg_errors(xp):
            result = routine(*inputs)
        if xp.isfinite(result).all() or not all(xp.isfinite(x).all() for x in inputs):
            return result
    except LinAlgError:
        pass
    raise LinAlgError(f"{problem}. Check the data, or add a small multiple of td.eye(n)")


def _substitute(xp: Any, a: Array, x: Array, lower: bool) -> Array:
    """Overwrite the right-hand sides `x` with the solution.

    It serves stacks of matrices and any array library. Halving the triangle leaves most work to matrix products.
    """
    size = a.shape[-1]
    if size > _BLOCK:
        head, tail = slice(size // 2), slice(size // 2, None)
        first, second = (head, tail) if lower else (tail, head)
        known = _substitute(xp, a[..., first, first], x[..., first, :], lower)
        x[..., second, :] -= a[..., second, first] @ known
        _substitute(xp, a[..., second, second], x[..., second, :], lower)
        return x
    # The general solver exchanges no rows of an upper triangle, and so does plain back substitution.
    order = slice(None, None, -1 if lower else 1)
    upper = xp.triu(a[..., order, order])
    if x.shape[-1] > size:
        x[...] = xp.ascontiguousarray(xp.linalg.inv(upper)[..., order, order]) @ x
    else:
        x[..., order, :] = xp.linalg.solve(upper, x[..., order, :])
    return x


def _solve_triangular(xp: Any, a: Array, b: Array, lower: bool) -> Array:
    def solved(a: Array, b: Array) -> Array:
        if not a.diagonal(0, -2, -1).all():
            raise LinAlgError
        if stacks.suits(xp, a):
            return stacks.solve_triangular(a, b, lower)
        if xp is np and a.ndim == 2 and blas.is_available():
            return blas.substitute(a, b.copy(), lower)
        return _substitute(xp, a, b.copy(), lower)

    return _attempt(xp, solved, _SINGULAR, a, b)


def _is_lower(xp: Any, a: Array) -> bool:
    half = a.shape[-1] // 2
    if half <= _BLOCK:
        return not xp.triu(a, 1).any()
    corners = (a[..., :half, :half], a[..., half:, half:])
    return not (a[..., 0, 1:].any() or a[..., :half, half:].any()) and all(_is_lower(xp, part) for part in corners)


def _triangle(xp: Any, a: Array) -> bool | None:
    """Whether a large matrix is a lower triangle or an upper one. None if it is neither.

    Looking costs next to nothing, and finding one, such as a Cholesky factor, saves n³ work.
    """
    if a.shape[-1] < LARGE_ORDER:
        return None
    return next((lower for lower in (True, False) if _is_lower(xp, a if lower else a.mT)), None)


def _factor(xp: Any, a: Array) -> Array:
    factors = np.zeros((*a.shape[:-2], a.shape[-1] + 1, a.shape[-1]))
    if _triangle(xp, a) is None:
        for index in np.ndindex(a.shape[:-2]):
            blas.factor(a[index], factors[index])
    return factors


def solve(xp: Any, a: Array, b: Array, factors: Array | None = None, transposed: bool = False) -> Array:
    """The x for which a @ x = b, or a.mT @ x = b. `factors` are the result of FACTOR for `a`."""

    def by_factors(a: Array, b: Array) -> Array:
        assert factors is not None
        if not factors.diagonal(0, -2, -1).all():
            raise LinAlgError
        x = np.empty(b.shape, b.dtype)
        for index in np.ndindex(a.shape[:-2]):
            x[index] = blas.solve_factored(factors[index], b[index], transposed)
        return x

    lower, a = _triangle(xp, a), a.mT if transposed else a
    if lower is not None:
        return _solve_triangular(xp, a, b, lower != transposed)
    general = stacks.solve if stacks.suits(xp, a) else xp.linalg.solve
    return _attempt(xp, general if factors is None else by_factors, _SINGULAR, a, b)


def _inverse(xp: Any, a: Array, factors: Array | None = None) -> Array:
    return solve(xp, a, xp.broadcast_to(xp.eye(a.shape[-1], dtype=a.dtype), a.shape), factors)


def _cholesky(xp: Any, a: Array) -> Array:
    routine = stacks.cholesky if stacks.suits(xp, a) else xp.linalg.cholesky
    return _attempt(xp, routine, "linalg.cholesky: the matrix is not positive definite", a)


def _sign_and_logarithm(xp: Any, a: Array, factors: Array | None) -> tuple[Array, Array]:
    if factors is None:
        return stacks.slogdet(a) if stacks.suits(xp, a) else tuple(xp.linalg.slogdet(a))
    pivots = (factors if _triangle(xp, a) is None else a).diagonal(0, -2, -1).astype(np.float64)
    exchanges = (factors[..., -1, :] > np.arange(1, a.shape[-1] + 1)).sum(-1)
    return np.sign(pivots).prod(-1) * (-1) ** exchanges, np.log(abs(pivots)).sum(-1)


def _slogdet(xp: Any, a: Array, factors: Array | None = None) -> Array:
    return xp.stack(_sign_and_logarithm(xp, a, factors), -1).astype(a.dtype, copy=False)


def _det(xp: Any, a: Array, factors: Array | None = None) -> Array:
    if factors is None and not stacks.suits(xp, a):
        return xp.linalg.det(a)
    sign, logarithm = _sign_and_logarithm(xp, a, factors)
    return (sign * np.exp(logarithm)).astype(a.dtype)


def _places(m: Any, a: Array) -> tuple[Array, Array]:
    """The numbers of the rows and of the columns, ready to broadcast."""
    count = m.iota(size=a.shape[-1], dtype=a.dtype, device=device_of(a))
    return count[:, None], count


def _triangle_rule(m: Any, g: Array, y: Array, a: Array, b: Array, lower: bool) -> Array:
    rows, columns = _places(m, a)
    whole = -m.solve_triangular(a.mT, g, lower=not lower) @ y.mT
    return m.where(rows >= columns if lower else rows <= columns, whole, 0)


def _cholesky_rule(m: Any, g: Array, lower: Array, a: Array) -> Array:
    """L⁻ᵀ P L⁻¹, where P is the lower triangle of Lᵀ G with its diagonal halved. It holds for symmetric changes."""
    rows, columns = _places(m, a)
    triangle = (lower.mT @ g) * (1 + m.sign(rows - columns)) / 2
    return m.solve_triangular(lower.mT, m.solve_triangular(lower.mT, triangle, lower=False).mT, lower=False).mT


# What the primitives that take `factors` can use again for their gradients, whose rules for `a` are the whole
# derivative. Only for large matrices on the CPU, and if `blas.is_available()`.
FACTOR = define("factor", "host", _factor, lambda a: Spec((*a.shape[:-2], a.shape[-1] + 1, a.shape[-1]), np.dtype("d")))
INVERSE = define("inverse", "host", _inverse, like_first, lambda m, g, y, *_: -(y.mT @ g @ y.mT), None)
# The x for which a @ x = b, reading only one triangle of `a`. Both inputs have the same batch axes.
SOLVE_TRIANGULAR = define(
    "solve_triangular",
    "host",
    _solve_triangular,
    lambda a, b, lower: Spec(b.shape, b.dtype),
    _triangle_rule,
    lambda m, g, y, a, b, lower: m.solve_triangular(a.mT, g, lower=not lower),
)
CHOLESKY = define("cholesky", "host", _cholesky, like_first, _cholesky_rule)
# The determinant's sign and the logarithm of its size, along a new last axis.
SLOGDET = define(
    "slogdet",
    "host",
    _slogdet,
    lambda a, *_: Spec((*a.shape[:-2], 2), a.dtype),
    lambda m, g, y, a, *factors: g[..., 1:, None] * m.inverse(a, *factors).mT,
    None,
)


def _cofactors(xp: Any, a: Array, determinant: Array, factors: Array | None = None) -> Array:
    """det(a) a⁻ᵀ, and its limit where det(a) is 0: with a = U S Vᵀ, each singular value gives way to the others."""
    singular = (determinant == 0)[..., None, None]
    if not singular.any():
        is_plain = factors is None and not stacks.suits(xp, a)
        return determinant[..., None, None] * (xp.linalg.inv(a) if is_plain else _inverse(xp, a, factors)).mT
    identity = xp.eye(a.shape[-1], dtype=a.dtype)
    u, values, vh = xp.linalg.svd(xp.where(singular & xp.isfinite(a), a, identity))
    others = xp.where(identity == 1, 1, values[..., None, :]).prod(-1) * xp.linalg.det(u @ vh)[..., None]
    regular = _cofactors(xp, xp.where(singular, identity, a), xp.where(determinant == 0, 1, determinant))
    return xp.where(singular, (u * others[..., None, :]) @ vh, regular)


def _cofactors_rule(m: Any, g: Array, y: Array, a: Array, determinant: Array, *factors: Array) -> Array:
    rows, columns = _places(m, a)
    trace = m.sum(y * g, axes=(a.ndim - 2, a.ndim - 1), keepdims=True)
    return m.inverse(a, *factors).mT @ (m.where(rows == columns, trace, 0) - g.mT @ y)


DET = define(
    "det",
    "host",
    _det,
    lambda a, *_: Spec(a.shape[:-2], a.dtype),
    lambda m, g, y, a, *factors: g[..., None, None] * m.cofactors(a, y, *factors),
    None,
)
# As the factors are, the determinant is given only to save computing it again.
COFACTORS = define("cofactors", "host", _cofactors, like_first, _cofactors_rule, None, None)
