"""The families built on gamma draws. Their formulas are differences of large terms, and so run in float64."""

import math

import numpy as np

from tinygrad_de.arrays.conversion import detach
from tinygrad_de.arrays.elementwise import absolute, clip, exp, log, log1p, sigmoid, where
from tinygrad_de.arrays.reductions import logsumexp
from tinygrad_de.distributions.base import Distribution, weighted, wide
from tinygrad_de.distributions.draws import log_gamma
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.ops import DType, Shape
from tinygrad_de.special import digamma, gammaln


def _inside(draw: Tensor, dtype: DType, unit: bool = True) -> Tensor:
    """A draw moved off 0, and off 1 if it is a `unit`, where rounding would put it and its density may be infinite."""
    limits = np.finfo(dtype)
    return clip(draw, float(limits.tiny), 1 - float(limits.epsneg) if unit else None)


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    return gammaln(a) + gammaln(b) - gammaln(a + b)


class Gamma(Distribution):
    """The density ∝ x^(concentration - 1) exp(-rate x) for x > 0."""

    _lowest = 0

    def __init__(self, concentration: TensorLike, rate: TensorLike, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = self._accept(validate_args, concentration=concentration, rate=rate)

    def _draw(self, shape: Shape) -> Tensor:
        return _inside(exp(log_gamma(self.concentration, shape)) / self.rate, self._dtype, unit=False)

    def _log_prob(self, value: Tensor) -> Tensor:
        alpha, rate, x = wide(self.concentration), wide(self.rate), wide(value)
        return weighted(alpha - 1, log(x)) - rate * x + (alpha * log(rate) - gammaln(alpha))

    def _entropy(self) -> Tensor:
        alpha = wide(self.concentration)
        return alpha + gammaln(alpha) + (1 - alpha) * digamma(alpha) - log(self.rate)

    def _moments(self) -> tuple[Tensor, Tensor]:
        mean = self.concentration / self.rate
        return mean, mean / self.rate


class Beta(Distribution):
    """The density ∝ x^(concentration1 - 1) (1 - x)^(concentration0 - 1) from 0 to 1."""

    _lowest, _highest = 0, 1

    def __init__(self, concentration1: TensorLike, concentration0: TensorLike, validate_args: bool | None = None):
        both = self._accept(validate_args, concentration1=concentration1, concentration0=concentration0)
        self.concentration1, self.concentration0 = both

    def _draw(self, shape: Shape) -> Tensor:
        odds = log_gamma(self.concentration1, shape) - log_gamma(self.concentration0, shape)
        return _inside(sigmoid(odds), self._dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        a, b, x = wide(self.concentration1), wide(self.concentration0), wide(value)
        return weighted(a - 1, log(x)) + weighted(b - 1, log1p(-x)) - log_beta(a, b)

    def _entropy(self) -> Tensor:
        a, b = wide(self.concentration1), wide(self.concentration0)
        return log_beta(a, b) - (a - 1) * digamma(a) - (b - 1) * digamma(b) + (a + b - 2) * digamma(a + b)

    def _moments(self) -> tuple[Tensor, Tensor]:
        total = self.concentration1 + self.concentration0
        mean = self.concentration1 / total
        return mean, mean * (self.concentration0 / total) / (total + 1)


class Dirichlet(Distribution):
    """The density ∝ prod(x^(concentration - 1)) over the vectors that are not negative and sum to 1."""

    def __init__(self, concentration: TensorLike, validate_args: bool | None = None) -> None:
        (self.concentration,) = self._accept(validate_args, event_axes=1, concentration=concentration)

    def _draw(self, shape: Shape) -> Tensor:
        logarithms = log_gamma(self.concentration, shape)
        return _inside(exp(logarithms - logsumexp(logarithms, -1, keepdims=True)), self._dtype)

    def _log_normaliser(self) -> Tensor:
        alpha = wide(self.concentration)
        return gammaln(alpha).sum(-1) - gammaln(alpha.sum(-1))

    def _expected_logs(self) -> Tensor:
        alpha = wide(self.concentration)
        return digamma(alpha) - digamma(alpha.sum(-1, keepdims=True))

    def _log_prob(self, value: Tensor) -> Tensor:
        x = wide(value)
        outside = (x < 0).any(-1) | (absolute(detach(x).sum(-1) - 1) > 1e-3)  # Room for data that was rounded.
        density = weighted(wide(self.concentration) - 1, log(x)).sum(-1) - self._log_normaliser()
        return where(outside, -math.inf, density)

    def _entropy(self) -> Tensor:
        return self._log_normaliser() - ((wide(self.concentration) - 1) * self._expected_logs()).sum(-1)

    def _moments(self) -> tuple[Tensor, Tensor]:
        total = self.concentration.sum(-1, keepdims=True)
        mean = self.concentration / total
        return mean, mean * (1 - mean) / (total + 1)


class StudentT(Distribution):
    """The density ∝ (1 + z² / df)^(-(df + 1) / 2), where z = (x - loc) / scale."""

    def __init__(self, df: TensorLike, loc: TensorLike = 0, scale: TensorLike = 1, validate_args: bool | None = None):
        self.df, self.loc, self.scale = self._accept(validate_args, df=df, loc=loc, scale=scale)

    def _draw(self, shape: Shape) -> Tensor:
        half = self.df / 2
        return self.loc + self.scale * (self._gaussian(shape) * exp((log(half) - log_gamma(half, shape)) / 2))

    def _log_normaliser(self) -> Tensor:
        half = wide(self.df) / 2
        return log(self.scale) + (log(half * math.tau) / 2 + gammaln(half) - gammaln(half + 0.5))

    def _log_prob(self, value: Tensor) -> Tensor:
        z = wide((value - self.loc) / self.scale)
        return (self.df + 1) / -2 * log1p(z * z / self.df) - self._log_normaliser()

    def _entropy(self) -> Tensor:
        half = wide(self.df) / 2
        return (half + 0.5) * (digamma(half + 0.5) - digamma(half)) + self._log_normaliser()

    def _moments(self) -> tuple[Tensor, Tensor]:
        variance = where(self.df > 2, self.scale**2 * self.df / (self.df - 2), math.inf)
        return where(self.df > 1, self.loc, math.nan), where(self.df > 1, variance, math.nan)
