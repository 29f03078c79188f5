"""Linear algebra, left to LAPACK and cuSOLVER. The last two axes hold square matrices, and any before them a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tinygrad_de.backends import Array, device_of, linalg_errors
from tinygrad_de.ops import blas
from tinygrad_de.ops.primitive import Spec, define, like_first

_BLOCK = 48
"""The largest triangle that is left whole to the general solver."""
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
        x = b.copy()
        return x if xp is np and a.ndim == 2 and blas.substitute(a, x, lower) else _substitute(xp, a, x, lower)

    return _attempt(xp, solved, _SINGULAR, a, b)


def _is_lower(xp: Any, a: Array) -> bool:
    half = a.shape[-1] // 2
    if half <= _BLOCK:
        return not xp.triu(a, 1).any()
    corners = (a[..., :half, :half], a[..., half:, half:])
    return not (a[..., 0, 1:].any() or a[..., :half, half:].any()) and all(_is_lower(xp, part) for part in corners)


def _solve(xp: Any, a: Array, b: Array) -> Array:
    """Looking for a triangle costs next to nothing, and finding one, such as a Cholesky factor, saves n³ work."""
    if a.shape[-1] > 2 * _BLOCK:
        for lower in (True, False):
            if _is_lower(xp, a if lower else a.mT):
                return _solve_triangular(xp, a, b, lower)
    return _attempt(xp, xp.linalg.solve, _SINGULAR, a, b)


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


def _slogdet_rule(m: Any, g: Array, y: Array, a: Array) -> Array:
    rows, columns = _places(m, a)
    return m.solve(a.mT, g[..., 1:, None] * m.cast(rows == columns, dtype=a.dtype))


# The x for which a @ x = b. Both inputs have the same batch axes.
SOLVE = define(
    "solve",
    "host",
    _solve,
    lambda a, b: Spec(b.shape, b.dtype),
    lambda m, g, y, a, b: -m.solve(a.mT, g) @ y.mT,
    lambda m, g, y, a, b: m.solve(a.mT, g),
)
# The same, reading only one triangle of `a`.
SOLVE_TRIANGULAR = define(
    "solve_triangular",
    "host",
    _solve_triangular,
    lambda a, b, lower: Spec(b.shape, b.dtype),
    _triangle_rule,
    lambda m, g, y, a, b, lower: m.solve_triangular(a.mT, g, lower=not lower),
)
CHOLESKY = define(
    "cholesky",
    "host",
    lambda xp, a: _attempt(xp, xp.linalg.cholesky, "linalg.cholesky: the matrix is not positive definite", a),
    like_first,
    _cholesky_rule,
)
# The determinant's sign and the logarithm of its size, along a new last axis.
SLOGDET = define(
    "slogdet",
    "host",
    lambda xp, a: xp.stack(tuple(xp.linalg.slogdet(a)), -1),
    lambda a: Spec((*a.shape[:-2], 2), a.dtype),
    _slogdet_rule,
)


def _cofactors(xp: Any, a: Array) -> Array:
    """det(a) a⁻ᵀ, and its limit where det(a) is 0: with a = U S Vᵀ, each singular value gives way to the others."""
    determinant = xp.linalg.det(a)
    singular = (determinant == 0)[..., None, None]
    if not singular.any():
        return determinant[..., None, None] * xp.linalg.inv(a).mT
    identity = xp.eye(a.shape[-1], dtype=a.dtype)
    u, values, vh = xp.linalg.svd(xp.where(singular & xp.isfinite(a), a, identity))
    others = xp.where(identity == 1, 1, values[..., None, :]).prod(-1) * xp.linalg.det(u @ vh)[..., None]
    return xp.where(singular, (u * others[..., None, :]) @ vh, _cofactors(xp, xp.where(singular, identity, a)))


def _cofactors_rule(m: Any, g: Array, y: Array, a: Array) -> Array:
    rows, columns = _places(m, a)
    trace = m.sum(y * g, axes=(a.ndim - 2, a.ndim - 1), keepdims=True)
    return m.solve(a.mT, m.where(rows == columns, trace, 0) - g.mT @ y)


DET = define(
    "det",
    "host",
    lambda xp, a: xp.linalg.det(a),
    lambda a: Spec(a.shape[:-2], a.dtype),
    lambda m, g, y, a: g[..., None, None] * m.cofactors(a),
)
COFACTORS = define("cofactors", "host", _cofactors, like_first, _cofactors_rule)
