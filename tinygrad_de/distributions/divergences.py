"""The Kullback-Leibler divergences that have a closed form."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from tinygrad_de.arrays.elementwise import expm1, log, where
from tinygrad_de.arrays.matrices import tril
from tinygrad_de.distributions.base import Distribution, broadcastable, spread, wide
from tinygrad_de.distributions.compound import Independent
from tinygrad_de.distributions.continuous import Exponential, Laplace, MultivariateNormal, Normal, Uniform
from tinygrad_de.distributions.discrete import Bernoulli, Categorical, Poisson
from tinygrad_de.distributions.gamma import Beta, Dirichlet, Gamma, StudentT, log_beta
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.special import digamma, gammaln

Formula = TypeVar("Formula", bound=Callable[[Any, Any], Tensor])
_FORMULAS: dict[tuple[type, type], Callable[[Any, Any], Tensor]] = {}


def register_kl(type_p: type[Distribution], type_q: type[Distribution]) -> Callable[[Formula], Formula]:
    """Make the decorated `function(p, q)` the formula of `kl_divergence` for two classes and their subclasses."""

    def register(formula: Formula) -> Formula:
        _FORMULAS[type_p, type_q] = formula
        return formula

    return register


@composite
def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The expectation of p.log_prob - q.log_prob over draws from `p`, in nats. The batch shapes broadcast.

    >>> kl_divergence(Normal(1.0, 1.0), Normal([1.0, 3.0], 1.0))
    Tensor([0., 2.])
    """
    names = f"{type(p).__name__} and {type(q).__name__}"
    pairs = [(one, other) for one in type(p).__mro__ for other in type(q).__mro__ if (one, other) in _FORMULAS]
    if not pairs:
        raise NotImplementedError(
            f"kl_divergence: no formula for {names}. Average p.log_prob(x) - q.log_prob(x) over x = p.rsample(n), "
            "or add one with register_kl"
        )
    if not broadcastable(p.batch_shape, q.batch_shape) or p.event_shape != q.event_shape:
        raise ValueError(
            f"kl_divergence: {names} need equal event shapes and batch shapes that broadcast, got events "
            f"{p.event_shape} and {q.event_shape} in batches {p.batch_shape} and {q.batch_shape}"
        )
    result = p._narrowed(_FORMULAS[pairs[0]](p, q), q._dtype)
    return spread(spread(result, p.batch_shape), q.batch_shape)


@register_kl(Normal, Normal)
def _normal(p: Normal, q: Normal) -> Tensor:
    ratio, distance = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return ((ratio - 1) * (ratio + 1) + distance * distance) / 2 - log(ratio)


def _from_normal(p: Distribution, q: Normal) -> Tensor:
    """A normal log-density is quadratic, so its expectation needs only a mean and a variance."""
    infinite = ~(p.variance < math.inf) & (p.entropy() < math.inf)
    return where(infinite, math.inf, p.variance / q.scale**2 / 2 - q.log_prob(p.mean) - p.entropy())


for _family in (Beta, Exponential, Gamma, Laplace, StudentT, Uniform):
    register_kl(_family, Normal)(_from_normal)


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normal(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    squares = q._whitened_squares(tril(p.scale_tril)) + q._whitened_squares((p.loc - q.loc)[..., None])
    return (squares - p.event_shape[0]) / 2 + q._log_scale() - p._log_scale()


@register_kl(Laplace, Laplace)
def _laplace(p: Laplace, q: Laplace) -> Tensor:
    ratio, shift = p.scale / q.scale, p.loc - q.loc
    distance = where(shift < 0, -shift, shift)  # With abs, the second derivative at equal centres would be 0.
    return distance / q.scale + ratio * expm1(-distance / p.scale) + (ratio - 1) - log(ratio)


@register_kl(Uniform, Uniform)
def _uniform(p: Uniform, q: Uniform) -> Tensor:
    return where((p.low < q.low) | (p.high > q.high), math.inf, log((q.high - q.low) / (p.high - p.low)))


@register_kl(Gamma, Gamma)
@register_kl(Gamma, Exponential)
@register_kl(Exponential, Gamma)
def _gamma(p: Gamma | Exponential, q: Gamma | Exponential) -> Tensor:
    a, b = (wide(x.concentration if isinstance(x, Gamma) else x.rate**0) for x in (p, q))
    ratio = wide(q.rate) / p.rate
    return (a - b) * digamma(a) - gammaln(a) + gammaln(b) - b * log(ratio) + a * (ratio - 1)


@register_kl(Exponential, Exponential)
def _exponential(p: Exponential, q: Exponential) -> Tensor:
    ratio = q.rate / p.rate
    return ratio - 1 - log(ratio)


@register_kl(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    a, b, c, d = map(wide, (p.concentration1, p.concentration0, q.concentration1, q.concentration0))
    total = digamma(a + b)
    return log_beta(c, d) - log_beta(a, b) + (a - c) * (digamma(a) - total) + (b - d) * (digamma(b) - total)


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    excess = wide(p.concentration) - q.concentration
    return q._log_normaliser() - p._log_normaliser() + (excess * p._expected_logs()).sum(-1)


def _surprise(chance: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """One outcome's term, from its probability under p and its logarithms under both. An impossible one adds 0."""
    return where(own == -math.inf, 0, where(other == -math.inf, math.inf, chance * (own - other)))


@register_kl(Bernoulli, Bernoulli)
def _bernoulli(p: Bernoulli, q: Bernoulli) -> Tensor:
    one, zero = (_surprise(*own, other[1]) for own, other in zip(p._outcomes(), q._outcomes()))
    return one + zero


@register_kl(Categorical, Categorical)
def _categorical(p: Categorical, q: Categorical) -> Tensor:
    own, other = p.logits, q.logits
    if own.shape[-1] != other.shape[-1]:
        raise ValueError(f"kl_divergence: the Categoricals differ in size: {own.shape[-1]} and {other.shape[-1]}")
    return _surprise(p.probs, own, other).sum(-1)


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    own, other = wide(p.rate), wide(q.rate)
    return _surprise(own, log(own), log(other)) + other - own


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    return p._total(kl_divergence(p.base_dist, q.base_dist))
