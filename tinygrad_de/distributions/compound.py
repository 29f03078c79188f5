"""Distributions that are made of others."""

from typing import Self

import numpy as np

from tinygrad_de.arrays.arguments import ShapeLike, as_count
from tinygrad_de.arrays.indexing import take_along_axis
from tinygrad_de.arrays.reductions import logsumexp
from tinygrad_de.arrays.shaping import expand_dims, squeeze, with_shape
from tinygrad_de.distributions.base import Distribution, broadcastable
from tinygrad_de.distributions.discrete import Categorical
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.ops import Shape


class Independent(Distribution):
    """A distribution with its last batch axes taken as one event, so that `log_prob` and `entropy` sum over them.

    >>> from tinygrad_de.distributions import Normal
    >>> Independent(Normal([[0.0, 1.0, 2.0]], 1.0), 1).entropy().shape
    (1,)
    """

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        base = self.base_dist = base_distribution
        count = as_count("Independent", "reinterpreted_batch_ndims", reinterpreted_batch_ndims, least=0)
        kept = len(base.batch_shape) - count
        if kept < 0:
            raise ValueError(f"Independent: cannot take {count} axes from the batch shape {base.batch_shape}")
        super().__init__(base.batch_shape[:kept], base.batch_shape[kept:] + base.event_shape)
        self.reinterpreted_batch_ndims, self.has_rsample = count, base.has_rsample

    def __repr__(self) -> str:
        return f"Independent({self.base_dist}, {self.reinterpreted_batch_ndims})"

    def expand(self, batch_shape: ShapeLike) -> Self:
        """As `Distribution.expand`."""
        expanded = super().expand(batch_shape)
        inner = self.event_shape[: self.reinterpreted_batch_ndims]
        expanded.base_dist = self.base_dist.expand(expanded.batch_shape + inner)
        return expanded

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """That of the base distribution."""
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """That of the base distribution."""
        return self.base_dist.rsample(sample_shape)

    @property
    def mode(self) -> Tensor:
        """That of the base distribution."""
        return self.base_dist.mode

    def _total(self, x: Tensor) -> Tensor:
        return x.sum(tuple(range(x.ndim - self.reinterpreted_batch_ndims, x.ndim)))

    def _as_value(self, value: TensorLike) -> Tensor:
        return self.base_dist._as_value(value)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._total(self.base_dist.log_prob(value))

    def _entropy(self) -> Tensor:
        return self._total(self.base_dist.entropy())

    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.base_dist.mean, self.base_dist.variance


class MixtureSameFamily(Distribution):
    """A Categorical chooses one member along the last batch axis of `component_distribution`, and that is drawn."""

    has_rsample = False

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        choice, parts = mixture_distribution, component_distribution
        if not isinstance(choice, Categorical):
            raise TypeError(f"MixtureSameFamily: the first argument must be a Categorical, got {type(choice).__name__}")
        shape = choice.batch_shape + choice._given.shape[-1:]
        if not broadcastable(shape, parts.batch_shape) or shape[-1:] != parts.batch_shape[-1:]:
            raise ValueError(
                f"MixtureSameFamily: weights of shape {shape} do not match the components' batch shape "
                f"{parts.batch_shape}. Both must end in the number of components: for vectors, use Independent"
            )
        super().__init__(np.broadcast_shapes(shape, parts.batch_shape)[:-1], parts.event_shape)
        self.mixture_distribution, self.component_distribution = choice, parts

    def __repr__(self) -> str:
        return f"MixtureSameFamily({self.mixture_distribution}, {self.component_distribution})"

    @property
    def _axis(self) -> int:
        """Where the components lie in their draws."""
        return -1 - len(self.event_shape)

    def _per_event(self, x: Tensor) -> Tensor:
        return with_shape(x, x.shape + (1,) * len(self.event_shape))

    def _as_value(self, value: TensorLike) -> Tensor:
        return self.component_distribution._as_value(value)

    def _draw(self, shape: Shape) -> Tensor:
        lead, parts = shape[: len(shape) - len(self.event_shape)], self.component_distribution
        chosen = self.mixture_distribution.expand(lead).sample()
        if parts.batch_shape[:-1] != self.batch_shape:
            parts = parts.expand(self.batch_shape + parts.batch_shape[-1:])
        every = parts.sample(lead[: len(lead) - len(self.batch_shape)])
        return squeeze(take_along_axis(every, self._per_event(chosen[..., None]), self._axis), self._axis)

    def _log_prob(self, value: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(expand_dims(value, self._axis))
        return logsumexp(each + self.mixture_distribution.logits, -1)

    def _moments(self) -> tuple[Tensor, Tensor]:
        weights, parts = self._per_event(self.mixture_distribution.probs), self.component_distribution
        mean = (weights * parts.mean).sum(self._axis, keepdims=True)
        return squeeze(mean, self._axis), (weights * (parts.variance + (parts.mean - mean) ** 2)).sum(self._axis)
