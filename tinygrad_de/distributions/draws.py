"""Draws that need a rejection loop. NumPy makes them on the host, as a pure function of a seed from our generator."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.arrays.conversion import astype, detach
from tinygrad_de.arrays.creation import iota
from tinygrad_de.arrays.elementwise import exp, expm1, log1p, sqrt, where
from tinygrad_de.arrays.random import randint
from tinygrad_de.arrays.shaping import broadcast_to
from tinygrad_de.backends import Array, device_of, move
from tinygrad_de.distributions.base import wide
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import FLOAT64
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.native import MANY_STEPS, native
from tinygrad_de.ops import Primitive, Shape, Spec
from tinygrad_de.special import digamma

_TERMS = {4: 14, 8: 24}
"""By the size of a float, the number of terms that the gradient of a gamma draw is a sum of."""
_QUADRATURES = {terms: np.polynomial.legendre.leggauss(terms) for terms in _TERMS.values()}
_SERIES = np.array([(-1) ** n / math.factorial(n) for n in range(_TERMS[8])])


def _sampler(
    name: str, draw: Callable[..., Array], rule: Any = None, **options: Any
) -> Callable[[Tensor, Shape], Tensor]:
    """The function that gives float64 draws of a shape, from `draw(generator, parameter, **options)`."""

    def kernel(xp: Any, parameter: Array, seed: Array, **options: Any) -> Array:
        values, seeds = move(parameter, "cpu").astype(FLOAT64), move(seed, "cpu")
        result = np.empty(parameter.shape)
        for example in np.ndindex(seeds.shape):  # Under `vmap` each example has a seed.
            result[example] = draw(np.random.default_rng(seeds[example]), values[example], **options)
        return move(result, device_of(parameter))

    op = Primitive(name, "host", kernel, lambda x, seed, **_: Spec(x.shape, FLOAT64), joint_rule=rule)
    return lambda x, shape: apply(op, broadcast_to(x, shape), randint(2**48, device=x.device), **options)


def _log_gamma(generator: Any, alpha: Array, smooth: bool) -> Array:
    """Gamma(α) is Gamma(α + 1) U^(1/α). For a small α only the logarithm of that fits a float.

    The gradient holds the draw's quantile fixed, which a fixed seed does not. `gradcheck` asks for a `smooth` draw,
    which is slower and does.
    """
    if smooth:
        return np.vectorize(_log_quantile, otypes=[float])(alpha, np.log(generator.uniform(0.001, 0.999, alpha.shape)))
    return np.log(generator.standard_gamma(alpha + 1)) - generator.standard_exponential(alpha.shape) / alpha


def _log_quantile(alpha: float, log_share: float) -> float:
    """Newton's method on log P(α, exp(y)), which is concave. P(α, x) is x^α exp(-x) / Γ(α + 1) times a series."""
    if not 0 < alpha < math.inf:
        return math.nan
    y, orders = math.log(alpha), np.arange(1, 60 + 15 * math.sqrt(alpha))
    for _ in range(100):
        series = 1 + np.cumprod(math.exp(y) / (alpha + orders)).sum()
        excess = alpha * y - math.exp(y) - math.lgamma(alpha + 1) + math.log(series) - log_share
        y -= (step := excess * series / alpha)
        if abs(step) <= 1e-12 * max(abs(y), 1):
            break
    return y


@native(MANY_STEPS)
def _slope(alpha: Tensor, y: Tensor) -> Tensor:
    """How y, the logarithm of a gamma draw x, moves with α while its quantile stays fixed.

    That is the integral of (u + y - ψ(α)) exp(αu - x (exp(u) - 1)) from 0 to either infinity, and we go the way in
    which it keeps its sign. Below x = 2 it is a power series, and above a Gauss-Legendre sum.
    """
    count, alpha = _TERMS[alpha.dtype.itemsize], wide(alpha)
    nodes, weights, signs = (Tensor(row, device=y.device) for row in (*_QUADRATURES[count], _SERIES[:count]))
    orders, decay = iota(count, y.device, FLOAT64), count + 4  # The integral ends where exp(-decay) is left.
    x, centred = exp(y), y - digamma(alpha)
    up, down = decay / detach(x), decay / detach(alpha)
    half = where(centred > 0, log1p(up + sqrt(2 * up)), -down - sqrt(2 * down)) / 2
    u, inverse = half[..., None] * (nodes + 1), 1 / (alpha[..., None] + orders)
    integrand = (u + centred[..., None]) * exp(alpha[..., None] * u - x[..., None] * expm1(u))
    terms = signs * exp(orders * y[..., None]) * (inverse - centred[..., None]) * inverse
    return where(x < 2, exp(x) * terms.sum(-1), half * (integrand * weights).sum(-1))


def _log_gamma_rule(grad: Tensor, y: Tensor, inputs: Sequence[Tensor], *_: Any, **__: Any) -> list[Tensor | None]:
    return [astype(grad * _slope(inputs[0], y), inputs[0].dtype), None]


log_gamma = _sampler("log_gamma", _log_gamma, _log_gamma_rule, smooth=False)
poisson = _sampler("poisson", lambda generator, rate: generator.poisson(rate))
