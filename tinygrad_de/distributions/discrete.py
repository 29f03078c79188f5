"""The families over whole numbers. Their draws carry no gradient."""

import math

from tinygrad_de.arrays.conversion import astype
from tinygrad_de.arrays.creation import asarray, iota
from tinygrad_de.arrays.elementwise import exp, floor, isfinite, log, log1p, minimum, sigmoid, where
from tinygrad_de.arrays.indexing import checked_index, take
from tinygrad_de.arrays.operands import require
from tinygrad_de.arrays.random import categorical, rand
from tinygrad_de.arrays.shaping import broadcast_to, with_shape
from tinygrad_de.arrays.sorting import searchsorted
from tinygrad_de.distributions.base import Distribution, Parameter, spread, weighted, wide
from tinygrad_de.distributions.draws import poisson
from tinygrad_de.engine.dtypes import FLOAT64, INT64
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native import MANY_PASSES, native
from tinygrad_de.nn.functional.activations import log_softmax, softmax, softplus_pair
from tinygrad_de.ops import Shape
from tinygrad_de.ops.special import horner
from tinygrad_de.special import gammaln, logit

_LARGE_RATE, _COUNTS = 50, 128
"""A Poisson entropy is a sum over so many counts up to this rate, and beyond it the series in 1 / rate."""
_ENTROPY_SERIES = (0, 1 / 12, 1 / 24, 19 / 360, 9 / 80, 863 / 2520, 1375 / 1008)


def _exactly_one(name: str, probs: Parameter, logits: Parameter) -> TensorLike:
    if probs is None and logits is not None:
        return logits
    if logits is None and probs is not None:
        return probs
    raise ValueError(f"{name}: give exactly one of probs and logits")


def _log_chances(given: Tensor, from_logits: bool) -> tuple[Tensor, Tensor]:
    """The logarithms of the probabilities of 1 and of 0."""
    if not from_logits:
        return log(given), log1p(-given)
    against_zero, against_one = softplus_pair(given)
    return -against_one, -against_zero


@native(MANY_PASSES)
def _bernoulli_log_prob(value: Tensor, given: Tensor, from_logits: bool) -> Tensor:
    one, zero = _log_chances(given, from_logits)
    return where((value < 0) | (value > 1), -math.inf, weighted(value, one) + weighted(1 - value, zero))


class Bernoulli(Distribution):
    """1.0 with probability `probs`, or sigmoid(logits), and else 0.0.

    `log_prob` of a value between 0 and 1, such as a grey pixel, is minus its binary cross-entropy.
    """

    has_rsample = False

    def __init__(self, probs: Parameter = None, logits: Parameter = None, validate_args: bool | None = None) -> None:
        given, self._from_logits = _exactly_one("Bernoulli", probs, logits), probs is None
        (self._given,) = self._accept(validate_args, 0, **{"logits" if self._from_logits else "probs": given})
        if validate_args is not False and self._from_logits:
            require(self._given == self._given, "Bernoulli: logits cannot be NaN")

    @property
    def probs(self) -> Tensor:
        """The probability of 1."""
        return sigmoid(self._given) if self._from_logits else self._given

    @property
    def logits(self) -> Tensor:
        """The logarithm of the odds of 1."""
        return self._given if self._from_logits else logit(self._given)

    @property
    def mode(self) -> Tensor:
        """The more probable value, or 0 at even odds."""
        return spread(astype(self.logits > 0, self._dtype), self.batch_shape)

    def _draw(self, shape: Shape) -> Tensor:
        return astype(self._uniform(shape) < self.probs, self._dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        return _bernoulli_log_prob(value, self._given, self._from_logits)

    def _outcomes(self) -> list[tuple[Tensor, Tensor]]:
        """For 1 and for 0, the probability and its logarithm."""
        chances = (self.probs, sigmoid(-self._given) if self._from_logits else 1 - self._given)
        return list(zip(chances, _log_chances(self._given, self._from_logits)))

    def _entropy(self) -> Tensor:
        one, zero = self._outcomes()
        return -weighted(*one) - weighted(*zero)

    def _moments(self) -> tuple[Tensor, Tensor]:
        (one, _), (zero, _) = self._outcomes()
        return one, one * zero


class Categorical(Distribution):
    """A position along the last axis, drawn in proportion to `probs`, or with probabilities softmax(logits).

    A logit of -inf rules a position out. `log_prob` of a position out of range raises IndexError.

    >>> Categorical([0.0, 3.0]).sample((2,))
    Tensor([1, 1])
    """

    has_rsample = False

    def __init__(self, probs: Parameter = None, logits: Parameter = None, validate_args: bool | None = None) -> None:
        given, self._from_logits = _exactly_one("Categorical", probs, logits), probs is None
        (self._given,) = self._accept(False, 1, **{"logits" if self._from_logits else "probs": given})
        self.event_shape = ()
        if validate_args is not False and self._from_logits:
            require(isfinite(self._given.max(-1)), "Categorical: each row of logits needs a finite maximum, and no NaN")
        elif validate_args is not False:
            total = self._given.sum(-1, keepdims=True)
            fault = "Categorical: probs must be finite, not negative, and not all 0. Pass other scores as logits="
            require((self._given >= 0) & (total > 0) & isfinite(total), fault)

    @property
    def probs(self) -> Tensor:
        """The probabilities, which sum to 1."""
        return softmax(self._given) if self._from_logits else self._given / self._given.sum(-1, keepdims=True)

    @property
    def logits(self) -> Tensor:
        """The logarithms of the probabilities."""
        return log_softmax(self._given) if self._from_logits else log(self.probs)

    @property
    def mode(self) -> Tensor:
        """The first of the most probable positions."""
        return spread(self._given.argmax(-1), self.batch_shape)

    def _rows(self) -> Tensor:
        lead = self._given.shape[:-1]
        return with_shape(iota(math.prod(lead), self._device), lead)

    def _draw(self, shape: Shape) -> Tensor:
        rows, count = self._rows(), self._given.shape[-1]
        if math.prod(shape) <= rows.size:
            return categorical(broadcast_to(self._given if self._from_logits else self.logits, (*shape, count)))
        # Many draws from a row search its running totals. The totals of row r are moved to lie from r to r + 1.
        totals = wide(self.probs).cumsum(-1)
        bounds = with_shape(totals / totals[..., -1:] + rows[..., None], (totals.size,))
        found = searchsorted(bounds, rand(shape, dtype=FLOAT64, device=self._device) + rows, "right")
        return minimum(found - rows * count, count - 1)

    def _as_value(self, value: TensorLike) -> Tensor:
        value = asarray(value, device=self._device)
        if value.dtype.kind == "f":
            require(floor(value) == value, "Categorical.log_prob: a value must be a position, and so a whole number")
        return astype(value, INT64)

    def _log_prob(self, value: Tensor) -> Tensor:
        count = self._given.shape[-1]
        index = checked_index(value, count, "Categorical.log_prob: position", negative=False)
        return take(self.logits, self._rows() * count + index)

    def _entropy(self) -> Tensor:
        return -weighted(self.probs, self.logits).sum(-1)


class Poisson(Distribution):
    """The count k, as a float, with probability rate^k exp(-rate) / k!.

    `log_prob` of a value between whole numbers, such as a scaled count, takes Γ(k + 1) for k!.
    """

    has_rsample = False
    _lowest = 0

    def __init__(self, rate: TensorLike, validate_args: bool | None = None) -> None:
        (self.rate,) = self._accept(False, rate=rate)
        if validate_args is not False:
            require((self.rate >= 0) & isfinite(self.rate), "Poisson: rate must be finite and not negative")

    def _draw(self, shape: Shape) -> Tensor:
        return astype(poisson(self.rate, shape), self._dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        return _poisson_log_prob(wide(value), wide(self.rate))

    def _entropy(self) -> Tensor:
        rate = wide(self.rate)
        logarithms = _poisson_log_prob(iota(_COUNTS, self._device, FLOAT64), rate[..., None])
        series = log(rate * (math.tau * math.e)) / 2 - horner(1 / rate, _ENTROPY_SERIES)
        return where(rate < _LARGE_RATE, -weighted(exp(logarithms), logarithms).sum(-1), series)

    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.rate, self.rate


@native(MANY_PASSES)
def _poisson_log_prob(count: Tensor, rate: Tensor) -> Tensor:
    return weighted(count, log(rate)) - rate - gammaln(count + 1)
