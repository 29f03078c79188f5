"""What all distributions share: shapes, the checking of parameters, and the public methods."""

import copy
import math
from collections.abc import Callable
from typing import ClassVar, Self, TypeAlias

import numpy as np

from tinygrad_de.arrays.arguments import ShapeLike, as_shape, fits
from tinygrad_de.arrays.conversion import astype
from tinygrad_de.arrays.creation import asarray
from tinygrad_de.arrays.elementwise import sqrt, where
from tinygrad_de.arrays.operands import require, together
from tinygrad_de.arrays.random import rand, randn
from tinygrad_de.arrays.shaping import broadcast_to
from tinygrad_de.engine.dispatch import check_broadcast
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64
from tinygrad_de.engine.modes import composite, no_grad
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.ops import DType, Shape

Parameter: TypeAlias = "TensorLike | None"

_POSITIVE = (lambda x: x > 0, "positive. Pass the exp or softplus of an unconstrained value")
# By a parameter's name, the test that it must pass, and the words for it.
_CONSTRAINTS: dict[str, tuple[Callable[[Tensor], Tensor], str]] = {
    **dict.fromkeys(("scale", "rate", "df", "concentration", "concentration0", "concentration1"), _POSITIVE),
    "probs": (lambda x: (x >= 0) & (x <= 1), "from 0 to 1. Pass unconstrained values as logits="),
}


def wide(x: Tensor) -> Tensor:
    """x as float64, for formulas whose terms are far larger than their sum."""
    return astype(x, FLOAT64)


def weighted(weight: Tensor, logarithm: Tensor) -> Tensor:
    """The product, in which a weight of 0 cancels the logarithm of 0."""
    return weight * where((weight == 0) & (logarithm == -math.inf), 0, logarithm)


class Distribution:
    """A batch of distributions of one family. A draw has the shape `sample_shape + batch_shape + event_shape`.

    Parameters broadcast against each other. One out of its range raises ValueError, also under `jit`, unless
    `validate_args=False`. For a family of your own, subclass this and override the methods that you need.
    """

    has_rsample: bool = True
    """Whether draws can carry gradients."""
    _parameters: tuple[str, ...] = ()
    _dtype: DType = FLOAT32
    _device = "cpu"
    _lowest: ClassVar[float | None] = None
    _highest: ClassVar[float | None] = None
    """The ends of the support, where they are fixed."""

    def __init__(self, batch_shape: ShapeLike = (), event_shape: ShapeLike = (), validate_args: bool | None = None):
        self.batch_shape, self.event_shape = as_shape(batch_shape, self._name), as_shape(event_shape, self._name)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _accept(self, validate_args: bool | None, /, event_axes: int = 0, **given: TensorLike) -> list[Tensor]:
        """The parameters as checked tensors of one dtype. They decide the shapes, and are kept unbroadcast."""
        tensors = together(*given.values(), floating=True)
        check_broadcast(self._name, *tensors)
        shapes = {x.shape for x in tensors}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        if event_axes and not (shape and shape[-1]):
            raise ValueError(f"{self._name}: {next(iter(given))} needs a last axis that is not empty, got {shape}")
        for name, x in zip(given, tensors):
            if validate_args is not False and name in _CONSTRAINTS:
                test, words = _CONSTRAINTS[name]
                require(test(x), f"{self._name}: {name} must be {words}")
        self.batch_shape, self.event_shape = shape[: len(shape) - event_axes], shape[len(shape) - event_axes :]
        self._parameters, self._dtype, self._device = tuple(given), tensors[0].dtype, tensors[0].device
        return tensors

    def __repr__(self) -> str:
        parameters = [f"{name}: {getattr(self, name).shape}" for name in self._parameters]
        return f"{self._name}({', '.join(parameters)})"

    def expand(self, batch_shape: ShapeLike) -> Self:
        """The same distributions, broadcast to a larger batch whose members are drawn independently."""
        shape, expanded = as_shape(batch_shape, f"{self._name}.expand"), copy.copy(self)
        if not fits(self.batch_shape, shape):
            raise ValueError(f"{self._name}.expand: the batch shape {self.batch_shape} does not broadcast to {shape}")
        expanded.batch_shape = shape
        return expanded

    @composite
    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """Random draws that carry no gradient."""
        with no_grad():
            return self.rsample(sample_shape) if self.has_rsample else self._draw(self._shape_of(sample_shape))

    @composite
    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """Random draws through which gradients flow to the parameters."""
        if not self.has_rsample:
            raise NotImplementedError(
                f"{self._name}.rsample: a discrete choice has no gradient. Use sample and weight its log_prob by the "
                "reward, or F.gumbel_softmax"
            )
        return self._narrowed(self._draw(self._shape_of(sample_shape)))

    @composite
    def log_prob(self, value: TensorLike) -> Tensor:
        """The logarithm of the density or probability, or -inf outside the support. `value` broadcasts."""
        value = self._as_value(value)
        events = len(self.event_shape)
        lead = value.shape[: value.ndim - events]
        if not broadcastable(lead, self.batch_shape) or value.shape[len(lead) :] != self.event_shape:
            raise ValueError(
                f"{self._name}.log_prob: a value of shape {value.shape} must end in the event shape "
                f"{self.event_shape}, and before that broadcast with the batch shape {self.batch_shape}"
            )
        result = self._log_prob(value)
        if self._lowest is not None:
            result = where(value < self._lowest, -math.inf, result)
        if self._highest is not None:
            result = where(value > self._highest, -math.inf, result)
        return spread(self._narrowed(result, value.dtype), self.batch_shape)

    @composite
    def entropy(self) -> Tensor:
        """The expectation of -log_prob, in nats, for each member of the batch."""
        return spread(self._narrowed(self._entropy()), self.batch_shape)

    @property
    def mean(self) -> Tensor:
        """The expectation of a draw."""
        return spread(self._moments()[0], self._shape_of(()))

    @property
    def variance(self) -> Tensor:
        """The variance of each element of a draw."""
        return spread(self._moments()[1], self._shape_of(()))

    @property
    def stddev(self) -> Tensor:
        """The square root of `variance`."""
        return sqrt(self.variance)

    @property
    def mode(self) -> Tensor:
        """The most probable value, for Bernoulli, Categorical and the families that have a `loc`."""
        if "loc" not in self._parameters:
            raise NotImplementedError(f"{self._name} has no mode here. See its mean")
        return spread(vars(self)["loc"], self._shape_of(()))

    def _shape_of(self, sample_shape: ShapeLike) -> Shape:
        return as_shape(sample_shape, f"{self._name}.sample") + self.batch_shape + self.event_shape

    def _narrowed(self, result: Tensor, other: DType = FLOAT32) -> Tensor:
        """The result in the parameters' dtype, unless another operand's was wider."""
        return astype(result, FLOAT64 if other == FLOAT64 else self._dtype) if self._parameters else result

    def _as_value(self, value: TensorLike) -> Tensor:
        if isinstance(value, Tensor | np.ndarray) and value.dtype.kind == "f":
            return as_tensor(value)
        return asarray(value, self._dtype, device=None if isinstance(value, Tensor) else self._device)

    def _uniform(self, shape: Shape) -> Tensor:
        return rand(shape, dtype=self._dtype, device=self._device)

    def _gaussian(self, shape: Shape) -> Tensor:
        return randn(shape, dtype=self._dtype, device=self._device)

    def _draw(self, shape: Shape) -> Tensor:
        raise NotImplementedError(f"{self._name} cannot be sampled")

    def _log_prob(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{self._name} has no log_prob")

    def _entropy(self) -> Tensor:
        raise NotImplementedError(f"{self._name} has no formula for its entropy. Average -log_prob over samples")

    def _moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance."""
        raise NotImplementedError(f"{self._name} has no mean or variance")


def broadcastable(one: Shape, other: Shape) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(one[::-1], other[::-1]))


def spread(x: Tensor, shape: Shape) -> Tensor:
    """x broadcast against a shape."""
    return x if fits(shape, x.shape) else broadcast_to(x, np.broadcast_shapes(x.shape, shape))
