"""Normalisation: (x - mean) / sqrt(variance + eps) x weight + bias. The kinds differ in the axes of the statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.creation import positions
from tinygrad_de.arrays.elementwise import maximum, sqrt, where
from tinygrad_de.arrays.linalg import norm
from tinygrad_de.cpython import resumed
from tinygrad_de.engine.dispatch import apply, scalar
from tinygrad_de.engine.dtypes import FLOAT64, INT64
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, MANY_PASSES, as_input, native
from tinygrad_de.native.rounding import by_rows, cells_in_line, cells_in_place
from tinygrad_de.nn.functional.arguments import Sizes, check_shape, floats
from tinygrad_de.nn.joined import ALONE, joined, unchanged
from tinygrad_de.ops import Shape
from tinygrad_de.ops.reduction import SUM
from tinygrad_de.transforms.attaching import attach

__all__ = ["batch_norm", "group_norm", "layer_norm", "normalize", "rms_norm"]

_TINY = 1e-60
_LARGEST_PADDED = 1 << 22  # Batch and group norms take several times as long to plan as other functions.


def _mean(x: Tensor, axes: Shape) -> Tensor:
    return apply(SUM, x, axes=axes, keepdims=True) / math.prod([x.shape[axis] for axis in axes])


def _square_gradient(grad: Tensor, x: Tensor, mean_square: Tensor, eps: float) -> Tensor:
    """That of x in its mean square. Only `grad` needs float64: both factors here are scaled to fit float32."""
    unit = (1 / sqrt(mean_square.detach() + eps + _TINY)).astype(x.dtype)
    return x * unit * (grad * (2 * mean_square.size / x.size) / unit).astype(x.dtype)


def _mean_square(x: Tensor, axes: Shape, eps: float) -> Tensor:
    """In float64, so that it does not overflow where its root fits."""
    if x.dtype == FLOAT64 or not x.size:
        return _mean(x * x, axes).astype(FLOAT64)
    wide = x.detach().astype(FLOAT64)

    def rule(grads: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        return [_square_gradient(grads[0], inputs[0], outputs[0], eps)]

    return attach("mean_square", [_mean(wide * wide, axes)], [x], rule)[0]


def _moments(x: Tensor, axes: Shape, eps: float, length: Tensor | None) -> list[Tensor]:
    """The mean and the biased variance, in float64. Beyond `length`, the last of the axes is padded with zeros."""
    # Each mean is then too small by one factor.
    factors = [] if length is None else [x.shape[axes[-1]] / length.astype(FLOAT64)]

    def unpadded(deviations: Tensor) -> Tensor:
        return deviations if length is None else where(positions(x, axes[-1]) < length, deviations, 0)

    if x.dtype == FLOAT64 or not x.size:
        mean = math.prod(factors, start=x.mean(axis=axes, keepdims=True))
        return [mean.astype(FLOAT64), math.prod(factors, start=_mean_square(unpadded(x - mean), axes, eps))]
    # One pass gives both. Measured from one of the elements, they cancel far fewer bits than float64 has to spare.
    data = x.detach()
    first = data[tuple([slice(1) if axis in axes else slice(None) for axis in range(x.ndim)])]
    origin = apply(SUM, first, axes=axes, keepdims=True)  # As a sum, it is drawn like the other statistics.
    wide = unpadded(data * 0.5 - origin * 0.5).astype(FLOAT64)  # Halves, since a whole difference could overflow.
    shift = 2 * math.prod(factors, start=_mean(wide, axes))

    def of_mean(grads: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> list[Any]:
        (grad,), (x, *factors) = grads, inputs
        share = math.prod(factors, start=grad * (grad.size / x.size))
        return [share.astype(x.dtype).broadcast_to(x.shape), *[None for _ in factors]]

    def of_variance(grads: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> list[Any]:
        (grad,), (x, mean, *factors) = grads, inputs
        rounded = mean.astype(x.dtype)  # The mean's share makes up for this rounding.
        own = _square_gradient(math.prod(factors, start=grad), x - rounded, outputs[0], eps)
        return [own, 2 * grad * (rounded - mean), *[None for _ in factors]]

    (mean,) = attach("mean", [origin + shift], [x, *factors], of_mean)
    variance = 4 * math.prod(factors, start=_mean(wide * wide, axes)) - shift * shift
    return [mean, *attach("variance", [variance], [x, mean, *factors], of_variance)]


def _standardize(
    x: Tensor, average: Callable[[Tensor], Tensor], axes: Shape, eps: float, length: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`centred, drift, scale`, such that the result is (centred - drift) scale; then the mean and the biased variance.

    Statistics are taken over `axes`, and then passed through `average`. The drift is what rounding takes from the mean,
    and carries its gradient. Through `centred`, that gradient would take one more pass over the data.
    """
    mean, variance = _moments(x, axes, eps, length)
    if average is not unchanged:
        own, mean = mean, average(mean)
        variance = average(variance + (own - mean) * (own - mean))
    rounded, scale = mean.detach().astype(x.dtype), (1 / sqrt(variance + eps)).astype(x.dtype)
    return x - rounded, (mean - rounded).astype(x.dtype), scale, rounded, variance.detach().astype(x.dtype)


def _per_channel(centred: Tensor, drift: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """The result with its weight and bias, in one multiplication and one addition for each element."""
    return centred * _affine(scale, weight, None) + _affine(-drift * scale, weight, bias)


def _aligned(operation: str, shape: Shape, trailing: int, **tensors: Any) -> list[Any]:
    """Tensors of `shape`, or Nones, with `trailing` axes of size 1 added."""
    found = []
    for name, tensor in tensors.items():
        if tensor is not None:
            tensor = as_tensor(tensor)
            check_shape(operation, name, tensor.shape, shape)
            tensor = tensor.reshape(shape + (1,) * trailing) if trailing else tensor
        found.append(tensor)
    return found


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _batch_norm(
    x: Tensor, length: Any, statistics: list[Any], weight: Any, bias: Any, training: bool, momentum: Any, eps: float
) -> tuple[Tensor, list[Tensor]]:
    """The result and, in training, the next value of each of the running `statistics` that is not None."""
    mean, variance, weight, bias = _aligned(
        "batch_norm",
        _channels("batch_norm", x),
        x.ndim - 2,
        running_mean=statistics[0],
        running_var=statistics[1],
        weight=weight,
        bias=bias,
    )
    if not training:
        if mean is None or variance is None:
            raise ValueError("batch_norm: outside training it needs running_mean and running_var. Pass training=True")
        scale = 1 / sqrt(variance + eps)
        return _affine(x - mean, scale if weight is None else scale * weight, bias), []
    join, shares = resumed(joined)
    count = round(x.size // max(x.shape[1], 1) * shares)
    if count < 2:
        raise ValueError(
            f"batch_norm: training needs more than one value per channel, but the input has shape {x.shape}. "
            "Use a larger batch, or call .eval()"
        )
    if any(running is not None and not isinstance(running, Tensor) for running in statistics):
        raise TypeError("batch_norm: training updates the running statistics, so make them with td.Tensor")
    axes = (0, *range(2, x.ndim))
    centred, drift, scale, mean, variance = _standardize(x, join, axes, eps, length)
    if length is not None:
        count = (length * (count // x.shape[axes[-1]])).astype(x.dtype)
    pairs = zip(statistics, (mean, variance * (count / (count - 1))))
    updates = [old * (1 - momentum) + latest.reshape(-1) * momentum for old, latest in pairs if old is not None]
    return _per_channel(centred, drift, scale, weight, bias), [update.detach() for update in updates]


_batch_norm_alone = native(MANY_OPS)(_batch_norm)


def _in_line(x: Tensor, across_batch: bool) -> tuple[Tensor, Tensor | None]:
    """x at a round size with its real length, or else as it is."""
    line = cells_in_line(x, MANY_OPS, across_batch, _LARGEST_PADDED)
    return (x, None) if line is None else (line[0], scalar(line[1], INT64))


def _channels(operation: str, x: Tensor) -> Shape:
    if x.ndim < 2:
        raise ValueError(f"{operation}: the input has shape {x.shape}, but must be (batch, channels, ...)")
    return x.shape[1:2]


def _row_shape(operation: str, x: Tensor, normalized_shape: Any) -> Shape:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list | tuple) else (normalized_shape,)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{operation}: the input has shape {x.shape}, but must end in normalized_shape {shape}")
    return x.shape[-len(shape) :]


@composite
def batch_norm(
    x: TensorLike,
    running_mean: TensorLike | None,
    running_var: TensorLike | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of (batch, channels, ...) by the running statistics or, in training, by the batch's own.

    Training also moves the running statistics, if given, by `momentum` towards the mean and the unbiased variance.
    """
    (x,) = floats(x)
    statistics, is_alone = [running_mean, running_var], resumed(joined) is ALONE
    cells, length = _in_line(x, across_batch=True) if is_alone else (x, None)
    compute, momentum = _batch_norm_alone if is_alone else _batch_norm, as_input(momentum, x) if training else 0
    y, updates = compute(cells, length, statistics, weight, bias, training, momentum, eps)
    for running, update in zip([running for running in statistics if isinstance(running, Tensor)], updates):
        running.assign(update)
    return y if length is None else cells_in_place(y, x.shape)


@native(MANY_OPS)
def _layer_norm(x: Tensor, rank: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    centred, drift, scale, _, _ = _standardize(x, unchanged, tuple(range(x.ndim - rank, x.ndim)), eps)
    return _affine((centred - drift) * scale, weight, bias)


@native(MANY_OPS)
def _rms_norm(x: Tensor, rank: int, weight: Tensor | None, eps: float) -> Tensor:
    scale = 1 / sqrt(_mean_square(x, tuple(range(x.ndim - rank, x.ndim)), eps) + eps)
    return _affine(x * scale.astype(x.dtype), weight, None)


@composite
def layer_norm(
    x: TensorLike,
    normalized_shape: Sizes,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise over the last axes, which have `normalized_shape`, as the weight and the bias do.

    >>> layer_norm([1.0, 3.0], 2, eps=0)
    Tensor([-1.,  1.])
    """
    (x,) = floats(x)
    shape = _row_shape("layer_norm", x, normalized_shape)
    return by_rows(
        _layer_norm, MANY_OPS, x, shape, len(shape), *_aligned("layer_norm", shape, 0, weight=weight, bias=bias), eps
    )


@composite
def rms_norm(
    x: TensorLike, normalized_shape: Sizes, weight: TensorLike | None = None, eps: float | None = None
) -> Tensor:
    """x / sqrt(mean(x²) + eps) x weight over the last axes. `eps` defaults to the dtype's resolution."""
    (x,) = floats(x)
    shape, eps = _row_shape("rms_norm", x, normalized_shape), float(np.finfo(x.dtype).eps) if eps is None else eps
    return by_rows(_rms_norm, MANY_OPS, x, shape, len(shape), *_aligned("rms_norm", shape, 0, weight=weight), eps)


@composite
def group_norm(
    x: TensorLike, num_groups: int, weight: TensorLike | None = None, bias: TensorLike | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each example of (batch, channels, ...) over each group of channels. Weight and bias are (channels,)."""
    (x,) = floats(x)
    (channels,) = _channels("group_norm", x)
    if channels % as_count("group_norm", "num_groups", num_groups):
        raise ValueError(f"group_norm: the {channels} channels of {x.shape} do not divide into {num_groups} groups")
    cells, length = _in_line(x, across_batch=False)
    y = _group_norm(cells, length, num_groups, weight, bias, eps)
    return y if length is None else cells_in_place(y, x.shape)


@native(MANY_OPS)
def _group_norm(x: Tensor, length: Tensor | None, num_groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    channels = x.shape[1]

    def over_groups(means: Tensor) -> Tensor:
        """Only the channels' means are regrouped, so the data may have its channels innermost."""
        grouped = means.reshape((len(x), num_groups, channels // num_groups))
        return grouped.mean(axis=2, keepdims=True).broadcast_to(grouped.shape).reshape(means.shape)

    centred, drift, scale, _, _ = _standardize(x, over_groups, tuple(range(2, x.ndim)), eps, length)
    return _per_channel(
        centred, drift, scale, *_aligned("group_norm", (channels,), x.ndim - 2, weight=weight, bias=bias)
    )


@composite
@native(MANY_PASSES)
def normalize(x: TensorLike, p: float = 2, axis: int = 1, eps: float = 1e-12) -> Tensor:
    """x / max(its p-norm along `axis`, eps)."""
    (x,) = floats(x)
    return x / maximum(norm(x, ord=p, axis=axis, keepdims=True), eps)
