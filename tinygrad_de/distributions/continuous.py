"""The families whose draws are a simple function of uniform or normal noise."""

import math

import numpy as np

from tinygrad_de.arrays.conversion import astype, detach
from tinygrad_de.arrays.creation import eye
from tinygrad_de.arrays.elementwise import absolute, isnan, log, log1p, sign, where
from tinygrad_de.arrays.linalg import cho_solve, cholesky, solve_triangular
from tinygrad_de.arrays.matrices import diagonal, tril, triu
from tinygrad_de.arrays.operands import require, together
from tinygrad_de.arrays.products import einsum
from tinygrad_de.arrays.shaping import flip
from tinygrad_de.distributions.base import Distribution, Parameter, spread, wide
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native import MANY_PASSES, native
from tinygrad_de.ops import Shape
from tinygrad_de.special import erfinv, ndtr

_LOG_ROOT_TAU = math.log(math.tau) / 2


@native(MANY_PASSES)
def _normal_log_density(value: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    z = (value - loc) / scale
    return z * z / -2 - (log(scale) + _LOG_ROOT_TAU)


class Normal(Distribution):
    """The Gaussian with mean `loc` and standard deviation `scale`.

    >>> Normal(0.0, 1.0).log_prob([0.0, 1.0]).round(4)
    Tensor([-0.9189, -1.4189])
    """

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool | None = None) -> None:
        self.loc, self.scale = self._accept(validate_args, loc=loc, scale=scale)

    @property
    def stddev(self) -> Tensor:
        """`scale`, in the batch's shape."""
        return spread(self.scale, self.batch_shape)

    def cdf(self, value: TensorLike) -> Tensor:
        """The probability of a draw below `value`."""
        return spread(ndtr((self._as_value(value) - self.loc) / self.scale), self.batch_shape)

    def icdf(self, value: TensorLike) -> Tensor:
        """The inverse of `cdf`."""
        value = self._as_value(value)
        z = astype(erfinv(2 * wide(value) - 1), value.dtype) * math.sqrt(2)
        return spread(self.loc + self.scale * z, self.batch_shape)

    def _draw(self, shape: Shape) -> Tensor:
        return self.loc + self.scale * self._gaussian(shape)

    def _log_prob(self, value: Tensor) -> Tensor:
        return _normal_log_density(value, self.loc, self.scale)

    def _entropy(self) -> Tensor:
        return log(self.scale) + (0.5 + _LOG_ROOT_TAU)

    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.loc, self.scale**2


class Laplace(Distribution):
    """The density exp(-|x - loc| / scale) / (2 scale)."""

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool | None = None) -> None:
        self.loc, self.scale = self._accept(validate_args, loc=loc, scale=scale)

    def _draw(self, shape: Shape) -> Tensor:
        signed = 2 * self._uniform(shape) - 1 + np.finfo(self._dtype).eps / 2  # Half a step keeps it off -1.
        return self.loc - self.scale * (sign(signed) * log1p(-absolute(signed)))

    def _log_prob(self, value: Tensor) -> Tensor:
        return -log(2 * self.scale) - absolute(value - self.loc) / self.scale

    def _entropy(self) -> Tensor:
        return 1 + log(2 * self.scale)

    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.loc, 2 * self.scale**2


class Uniform(Distribution):
    """Equal density from `low` up to, but without, `high`."""

    def __init__(self, low: TensorLike, high: TensorLike, validate_args: bool | None = None) -> None:
        self.low, self.high = self._accept(validate_args, low=low, high=high)
        if validate_args is not False:
            require(self.low < self.high, "Uniform: low must be below high")

    def _draw(self, shape: Shape) -> Tensor:
        draw = self.low + self._uniform(shape) * (self.high - self.low)
        return where(draw < self.high, draw, self.low)  # Rounding can reach the end.

    def _log_prob(self, value: Tensor) -> Tensor:
        density = where(isnan(value), math.nan, -self._entropy())
        return where((value < self.low) | (value >= self.high), -math.inf, density)

    def _entropy(self) -> Tensor:
        return log(self.high - self.low)

    def _moments(self) -> tuple[Tensor, Tensor]:
        return (self.low + self.high) / 2, (self.high - self.low) ** 2 / 12


class Exponential(Distribution):
    """The density rate exp(-rate x) for x >= 0."""

    _lowest = 0

    def __init__(self, rate: TensorLike, validate_args: bool | None = None) -> None:
        (self.rate,) = self._accept(validate_args, rate=rate)

    def _draw(self, shape: Shape) -> Tensor:
        unit = self._uniform(shape)
        return -log1p(-where(unit > 0, unit, np.finfo(self._dtype).eps / 4)) / self.rate  # People take its logarithm.

    def _log_prob(self, value: Tensor) -> Tensor:
        return log(self.rate) - self.rate * value

    def _entropy(self) -> Tensor:
        return 1 - log(self.rate)

    def _moments(self) -> tuple[Tensor, Tensor]:
        return 1 / self.rate, self.rate**-2


class MultivariateNormal(Distribution):
    """The Gaussian over vectors, with mean `loc` (..., n) and one of three matrices (..., n, n).

    They are the covariance, its inverse, and its lower Cholesky factor, which is the cheapest and is what is kept.
    One that is not positive definite raises LinAlgError, which is a ValueError.
    """

    def __init__(
        self,
        loc: TensorLike,
        covariance_matrix: Parameter = None,
        precision_matrix: Parameter = None,
        scale_tril: Parameter = None,
        validate_args: bool | None = None,
    ) -> None:
        given = [x for x in (covariance_matrix, precision_matrix, scale_tril) if x is not None]
        if len(given) != 1:
            raise ValueError("MultivariateNormal: give exactly one of covariance_matrix, precision_matrix, scale_tril")
        self.loc, matrix = together(loc, *given, floating=True)
        if not self.loc.ndim or matrix.shape[-2:] != self.loc.shape[-1:] * 2:
            raise ValueError(
                f"MultivariateNormal: needs loc (..., n) and a matrix (..., n, n), got {self.loc.shape} and "
                f"{matrix.shape}. For standard deviations, use Independent(Normal(loc, scale), 1)"
            )
        values = detach(matrix)
        spreads = self._accept(False, event_axes=1, loc=self.loc, scale_tril=diagonal(values, 0, -2, -1))[1]
        if validate_args is not False and scale_tril is not None:
            fault = "MultivariateNormal: scale_tril must be lower triangular, with a positive diagonal"
            require((triu(values, 1) == 0) & (spreads > 0)[..., None], fault)
        elif validate_args is not False:
            skew = (values - values.mT) ** 2 > 1e-4 * absolute(spreads[..., None] * spreads[..., None, :])
            require(~skew, "MultivariateNormal: the matrix must be symmetric. Pass a Cholesky factor as scale_tril=")
        if precision_matrix is not None:  # Factoring in reverse order gives P = U Uᵀ with U upper triangular.
            upper = flip(cholesky(flip(matrix, (-2, -1))), (-2, -1))
            matrix = solve_triangular(upper, self._identity(), "T")
        self.scale_tril = matrix if covariance_matrix is None else cholesky(matrix)

    def _identity(self) -> Tensor:
        return eye(self.event_shape[0], dtype=self._dtype, device=self._device)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance, (..., n, n)."""
        lower = tril(self.scale_tril)
        return spread(lower @ lower.mT, self.batch_shape + self.event_shape * 2)

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        return spread(cho_solve((self.scale_tril, True), self._identity()), self.batch_shape + self.event_shape * 2)

    def _draw(self, shape: Shape) -> Tensor:
        return self.loc + einsum("...ij,...j->...i", tril(self.scale_tril), self._gaussian(shape))

    def _whitened_squares(self, columns: Tensor) -> Tensor:
        return (solve_triangular(self.scale_tril, columns, lower=True) ** 2).sum((-2, -1))

    def _log_scale(self) -> Tensor:
        return log(diagonal(self.scale_tril, 0, -2, -1)).sum(-1)

    def _log_prob(self, value: Tensor) -> Tensor:
        squares = self._whitened_squares((value - self.loc)[..., None])
        return squares / -2 - (self._log_scale() + self.event_shape[0] * _LOG_ROOT_TAU)

    def _entropy(self) -> Tensor:
        return self._log_scale() + self.event_shape[0] * (0.5 + _LOG_ROOT_TAU)

    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.loc, (tril(self.scale_tril) ** 2).sum(-1)
