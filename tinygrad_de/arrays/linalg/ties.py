"""Repeated eigenvalues and singular values: the basis that they are given, and the gradient's limit there.

Within the subspace of a repeated value, the gradients of the results show only the diagonal of the wanted gradient.
In LAPACK's basis, often the axes, a diagonal says little about the rest. So the basis is turned to a direction that no
loss is aligned with. There, a formula that gives the right diagonal is the right formula.
"""

import math
from typing import Any

import numpy as np

from tinygrad_de.arrays.conversion import detach
from tinygrad_de.arrays.creation import eye
from tinygrad_de.arrays.elementwise import absolute, isnan, maximum, sqrt, where
from tinygrad_de.arrays.matrices import diagonal
from tinygrad_de.backends import Array
from tinygrad_de.engine.tensor import Tensor

_SAME = 8
"""Values this many of their own roundings apart are one value."""
_CLOSE = 64
"""Values this many roundings of the largest apart may be."""


def epsilon(x: Tensor) -> float:
    return float(np.finfo(x.dtype).eps)


def pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    return values[..., :, None], values[..., None, :]


def turned(xp: Any, values: Array, *bases: Array) -> list[Array]:
    """The bases, with the columns of each repeated value turned alike by a fixed, irregular rotation.

    With two bases, the values are singular values, and the columns for 0 are free to turn by themselves.
    """
    fraction, exponent = xp.frexp(values.astype("float64"))
    step = _SAME * float(np.finfo(values.dtype).eps)
    rounded = xp.ldexp(xp.rint(fraction / step) * step, exponent)
    zero = (values == 0) & (len(bases) == 2)
    affected = (rounded[..., 1:] == rounded[..., :-1]).any(-1) | zero.any(-1)
    if not affected.any():
        return list(bases)
    # With this seed a pair is turned by 56 degrees, well away from the axes and the diagonals.
    count, generator, results = values.shape[-1], np.random.default_rng(25), []
    mixing = generator.normal(size=(count, count))
    np.fill_diagonal(mixing, abs(mixing.diagonal()))  # A column that is mixed with no other keeps its sign.
    mixing = xp.asarray(mixing) * (rounded[..., :, None] == rounded[..., None, :])
    for basis in bases:
        free = xp.asarray(generator.normal(size=(basis.shape[-2], count)))
        mixed = xp.where(zero[..., None, :], free, basis[..., :count] @ mixing)
        q, r = xp.linalg.qr(xp.concatenate([mixed, basis[..., count:]], -1))
        q = xp.where(r.diagonal(0, -2, -1)[..., None, :] < 0, -q, q).astype(basis.dtype)
        results.append(xp.where(affected[..., None, None], q, basis))
    return results


def without_derivative(*grads: Tensor) -> Tensor:
    """A 0 for each column of the gradients, whose own derivative by that column is not finite.

    Added to a limit that holds only for these very gradients, it keeps forward mode and second derivatives from
    treating the limit as a constant.
    """
    columns: Any = sum(grad.sum(-2, keepdims=True) for grad in grads)
    return sqrt(columns - detach(columns))


def in_own_basis(values: Tensor, slopes: Tensor | None, coupling: Tensor, zero: Tensor, irregular: bool) -> Tensor:
    """The gradient of a symmetric matrix in the basis V of its eigenvectors.

    Off the diagonal it is (C - Cᵀ) / 2 over the gap between two values. Where both are only rounding, it is `_limit`.

    Args:
        slopes: The gradient of the values, if they were used.
        coupling: C, which is Vᵀ times the gradient of V.
        zero: `without_derivative` of the gradient of V.
        irregular: Whether V was `turned`.
    """
    (own, other), rounding = pairs(values), epsilon(values)
    gap, turn = other - own, (coupling - coupling.mT) / 2
    distance, magnitude = absolute(detach(gap)), absolute(detach(own))
    size = maximum(*pairs(absolute(detach(coupling)).max(-2)))
    close = distance <= _CLOSE * rounding * magnitude.max(-2, keepdims=True)
    tied = close & (absolute(turn) <= math.sqrt(rounding) * size)
    quotient = where(distance <= _SAME * rounding * magnitude, math.nan, turn / gap)
    on_diagonal = eye(values.shape[-1], dtype=bool, device=values.device)
    if slopes is None:  # The loss depends on the subspace alone, which a change within it does not move.
        return where(on_diagonal | (tied & (size > 0)), 0, where(tied, zero, quotient))
    # Small values can be close beside the largest, and yet far enough apart for the function that is taken of them.
    steepest = where(close, absolute(detach(slopes))[..., None, :], 0).max(-1)
    drift = where(size > 0, distance * maximum(*pairs(steepest)) / size, 0)
    tied = tied & (drift <= rounding ** (2 / 3))
    limit = _limit(detach(slopes), detach(coupling), tied, size, drift) if irregular else distance * math.nan
    tied = tied & ~(isnan(limit) & (drift > _CLOSE * rounding))
    return where(on_diagonal, pairs(slopes)[0], where(tied, limit + zero, quotient))


def _limit(slopes: Tensor, coupling: Tensor, tied: Tensor, size: Tensor, drift: Tensor) -> Tensor:
    """The gradient between `tied` values, by whichever of two formulas gives their slopes, or else NaN.

    A loss that treats the values and their subspace apart has a multiple of the identity. A function of one
    V f(w) Vᵀ has f'/2f times (C + Cᵀ) / 2. `drift` is by what fraction f may differ between two tied values.
    """

    def over_ties(x: Tensor) -> Tensor:
        return where(tied, x, 0).sum(-1, keepdims=True)

    tolerance = epsilon(slopes) ** (2 / 3) + 16 * where(tied, drift, 0).max(-1, keepdims=True)
    first, second = pairs(slopes)
    uniform = over_ties(absolute(first - second)) <= tolerance * over_ties(absolute(second))
    scale = where(tied, size, 0).max(-1, keepdims=True)
    shown = diagonal(coupling, 0, -2, -1)[..., None, :] / scale
    factor = over_ties(second * shown) / over_ties(shown * shown)
    # Two slopes that are opposite in every basis fit some factor whatever the loss is, so they confirm nothing.
    evidence = where(tied.sum(-1, keepdims=True) > 2, over_ties(absolute(shown)), absolute(over_ties(shown)))
    misfit = over_ties(absolute(second - factor * shown))
    fits = (misfit <= tolerance * evidence * absolute(factor)) & (evidence > sqrt(tolerance))
    return where(uniform, 0, where(fits, factor * ((coupling + coupling.mT) / 2 / scale), math.nan))
