"""Losses. `reduction` is "mean", "sum" or "none". Shapes must match exactly: a loss never broadcasts its target."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from tinygrad_de.arrays.arguments import as_count, fits, replaced
from tinygrad_de.arrays.elementwise import ceil, clip, exp, floor, log, log1p, maximum, where
from tinygrad_de.arrays.shaping import with_shape
from tinygrad_de.engine.dispatch import apply, scalar
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_PASSES, MANY_STEPS, as_input, native
from tinygrad_de.native.primitives import apply_to_any
from tinygrad_de.native.rounding import cells_in_line, resized
from tinygrad_de.nn.functional.activations import softplus_pair
from tinygrad_de.nn.functional.arguments import check_fraction, check_shape, floats, one_of
from tinygrad_de.nn.functional.reducing import REDUCTIONS, reduced, total, with_target
from tinygrad_de.ops.elementwise import CAST, CHAIN, EQUAL, NOT_EQUAL, WHERE
from tinygrad_de.ops.indexing import CHECK_RANGE
from tinygrad_de.ops.movement import IOTA, RESHAPE
from tinygrad_de.ops.reduction import MAX, SUM

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "huber_loss", "kl_div", "l1_loss",
    "mse_loss", "nll_loss", "smooth_l1_loss",
]  # fmt: skip

Smoothing: TypeAlias = float | Tensor | None

# A product in which 0 x inf is 0: an outcome of probability 0 costs nothing.
_times = functools.partial(apply_to_any, CHAIN)


def _weighted(operation: str, losses: Tensor, weight: TensorLike | None) -> Tensor:
    if weight is None:
        return losses
    weight = as_tensor(weight).astype(losses.dtype)
    if not fits(weight.shape, losses.shape):
        raise ValueError(f"{operation}: a weight of shape {weight.shape} does not broadcast to shape {losses.shape}")
    return _times(losses, weight)


@composite
@native(MANY_PASSES)
def mse_loss(x: TensorLike, target: TensorLike, reduction: str = "mean") -> Tensor:
    """(x - target)².

    >>> mse_loss([1.0, 2.0], [1.0, 4.0])
    Tensor(2.)
    """
    x, target = with_target("mse_loss", x, target)
    error = x - target
    return reduced("mse_loss", error * error, reduction)


@composite
@native(MANY_PASSES)
def l1_loss(x: TensorLike, target: TensorLike, reduction: str = "mean") -> Tensor:
    """|x - target|."""
    x, target = with_target("l1_loss", x, target)
    return reduced("l1_loss", abs(x - target), reduction)


def _huber(operation: str, x: TensorLike, target: TensorLike, delta: float) -> Tensor:
    x, target = with_target(operation, x, target)
    if not delta > 0:
        raise ValueError(f"{operation}: the width of the quadratic part must be positive, got {delta}")
    return _huber_costs(x, target, delta)


@native(MANY_STEPS, pointwise=True)
def _huber_costs(x: Tensor, target: Tensor, delta: float) -> Tensor:
    error = x - target
    size = abs(error)
    return where(size < delta, error * error / 2, (size - delta / 2) * delta)


@composite
@native(MANY_PASSES)
def huber_loss(x: TensorLike, target: TensorLike, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """e² / 2 where the error |e| < delta, and delta (|e| - delta / 2) beyond."""
    return reduced("huber_loss", _huber("huber_loss", x, target, delta), reduction)


@composite
@native(MANY_PASSES)
def smooth_l1_loss(x: TensorLike, target: TensorLike, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The Huber loss of width beta, divided by beta. With beta 0 it is `l1_loss`."""
    if beta == 0:
        return l1_loss(x, target, reduction)
    return reduced("smooth_l1_loss", _huber("smooth_l1_loss", x, target, beta) / beta, reduction)


@composite
@native(MANY_PASSES)
def binary_cross_entropy(
    x: TensorLike, target: TensorLike, weight: TensorLike | None = None, reduction: str = "mean"
) -> Tensor:
    """-t log x - (1 - t) log(1 - x) for probabilities x, with each logarithm held above -100."""
    name = "binary_cross_entropy"
    x, target = with_target(name, x, target)
    losses, outside = _probability_costs(x, target)
    what = f"{name} takes probabilities (for logits use {name}_with_logits). An input that rounds outwards to"
    apply(CHECK_RANGE, outside, low=0, high=2, what=what)
    return reduced(name, _weighted(name, losses, weight), reduction)


@native(MANY_STEPS, pointwise=True)
def _probability_costs(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns x rounded outwards where it is no probability, and 0 elsewhere."""
    plain = clip(x.detach(), -1e9, 1e9)
    outside = where(plain > 1, ceil(plain), where(plain < 0, floor(plain), 0)).astype(INT64)
    log_yes, log_no = maximum(log(x), -100), maximum(log1p(-x), -100)
    return (target - 1) * log_no - target * log_yes, outside


@composite
@native(MANY_PASSES)
def binary_cross_entropy_with_logits(
    x: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """pos_weight t softplus(-x) + (1 - t) softplus(x): `binary_cross_entropy` of sigmoid(x), exact for any logit.

    >>> binary_cross_entropy_with_logits([-100.0, 100.0], [1.0, 0.0])
    Tensor(100.)
    """
    name = "binary_cross_entropy_with_logits"
    x, target = with_target(name, x, target)
    if_yes, if_no = _logit_costs(x, target)
    return reduced(name, _weighted(name, _weighted(name, if_yes, pos_weight) + if_no, weight), reduction)


@native(MANY_STEPS, pointwise=True)
def _logit_costs(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    cost_if_no, cost_if_yes = softplus_pair(x)
    return _times(target, cost_if_yes), _times(1 - target, cost_if_no)


@composite
@native(MANY_PASSES)
def kl_div(x: TensorLike, target: TensorLike, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """t (log t - x) for log-probabilities x. The reduction "batchmean" gives the divergence for each example."""
    one_of("kl_div", "reduction", reduction, (*REDUCTIONS, "batchmean"))
    x, target = with_target("kl_div", x, target)
    probabilities, logarithms = (exp(target), target) if log_target else (target, log(where(target == 0, 1, target)))
    losses = _times(probabilities, logarithms - x)
    if reduction == "batchmean":
        return total(losses) / (x.shape[0] if x.ndim else 1)
    return reduced("kl_div", losses, reduction)


def _class_axis(operation: str, x: Tensor) -> int:
    if x.ndim == 0 or x.shape[min(x.ndim - 1, 1)] == 0:
        raise ValueError(f"{operation}: the input has shape {x.shape}, but must be (batch, classes, ...) or (classes,)")
    return min(x.ndim - 1, 1)


def _class_weights(operation: str, weight: TensorLike, x: Tensor, axis: int) -> Tensor:
    """The weights, shaped to broadcast along the class axis."""
    weight = as_tensor(weight).astype(x.dtype)
    check_shape(operation, "the class weight", weight.shape, (x.shape[axis],))
    return weight.reshape((-1,) + (1,) * (x.ndim - axis - 1))


def _label_loss(
    operation: str,
    costs: Tensor,
    labels: Tensor,
    weight: TensorLike | None,
    ignore_index: int,
    reduction: str,
    smoothing: Smoothing = None,
) -> Tensor:
    """The cost of each example's labelled class. `costs` are negative log-probabilities."""
    one_of(operation, "reduction", reduction, REDUCTIONS)
    shape, axis = costs.shape, _class_axis(operation, costs)
    expected = replaced(shape, axis)
    if labels.shape != expected or labels.dtype.kind not in "iu":
        wanted = f"integer labels of shape {expected}"
        if operation == "cross_entropy":
            wanted += f" or floating probabilities of shape {shape}"
        raise ValueError(
            f"{operation}: for an input of shape {shape} the target must be {wanted}, "
            f"but it is {labels.dtype} of shape {labels.shape}"
        )
    # Primitives are applied directly: on a small batch, the array functions' checks would take longer than the work.
    count, device = shape[axis], costs.device
    labels = apply(RESHAPE, labels.astype(INT64), shape=replaced(shape, axis, 1))
    counted = apply(
        NOT_EQUAL, labels, scalar(as_count(operation, "ignore_index", ignore_index, -(2**63)), INT64, device)
    )
    kept = apply(WHERE, counted, labels, scalar(0, INT64, device))
    apply(CHECK_RANGE, kept, low=0, high=count, what=f"{operation}: label")
    classes = apply(IOTA, size=count, dtype=INT64, device=device)
    if axis + 1 < len(shape):
        classes = apply(RESHAPE, classes, shape=(count,) + (1,) * (len(shape) - axis - 1))
    chosen = apply(EQUAL, classes, labels)
    if 0 <= ignore_index < count:
        chosen = chosen & counted
    if weight is not None:
        weight = _class_weights(operation, weight, costs, axis)
        costs = _times(costs, weight)
    terms = apply(WHERE, chosen, costs, scalar(0, costs.dtype, device))
    if smoothing is not None:
        terms = _times(terms, 1 - smoothing) + where(counted, costs, 0) * (smoothing / count)
    if reduction == "none":
        return apply(SUM, terms, axes=(axis,), keepdims=False)
    if reduction == "sum":
        return total(terms)
    divisor = total(apply(CAST, counted, dtype=costs.dtype) if weight is None else where(chosen, weight, 0))
    return total(terms) / where(divisor == 0, 1, divisor)


def _surprisals(x: Tensor, axis: int) -> Tensor:
    """-log softmax(x). The largest term, 1, stays out of the sum, where it would swallow a small loss."""
    shifted = x - apply(MAX, x.detach(), axes=(axis,), keepdims=True)
    largest = apply(CAST, shifted == 0, dtype=x.dtype)
    others = apply(SUM, exp(shifted) - largest, axes=(axis,), keepdims=True)
    return log1p(others + (apply(SUM, largest, axes=(axis,), keepdims=True) - 1)) - shifted


def _at_round_size(
    loss: Callable[..., Tensor], size: int, x: Tensor, target: Tensor, weight: Any, ignore_index: Any, *options: Any
) -> Tensor:
    """A loss that is native from `size` on. With integer labels, it gets more cells, which are ignored."""
    weight = None if weight is None else as_tensor(weight)
    has_labels = target.dtype == INT64 and type(ignore_index) is int and target.shape == x.shape[:1] + x.shape[2:]
    line = cells_in_line(x, size, across_batch=True) if has_labels else None
    if line is None:
        return loss(x, target, weight, ignore_index, *options)
    x, count = line
    *lead, padded = replaced(x.shape, 1)
    labels = resized(with_shape(target, (*lead, count)) - ignore_index, -1, padded) + ignore_index
    losses = loss(x, labels, weight, ignore_index, *options)
    return with_shape(resized(losses, -1, count), target.shape) if losses.ndim else losses


@composite
def nll_loss(
    x: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """-weight[target] x[target] for log-probabilities x of shape (batch, classes, ...). See `cross_entropy`."""
    return _at_round_size(_nll_loss, MANY_STEPS, floats(x)[0], as_tensor(target), weight, ignore_index, reduction)


@native(MANY_STEPS)
def _nll_loss(x: Tensor, target: Tensor, weight: TensorLike | None, ignore_index: int, reduction: str) -> Tensor:
    return _label_loss("nll_loss", -x, target, weight, ignore_index, reduction)


@native(MANY_STEPS)
def _cross_entropy(
    x: Tensor, target: Tensor, weight: TensorLike | None, ignore_index: int, reduction: str, smoothing: Smoothing
) -> Tensor:
    name = "cross_entropy"
    axis = _class_axis(name, x)
    if target.dtype.kind != "f" or target.shape != x.shape:
        return _label_loss(name, _surprisals(x, axis), target, weight, ignore_index, reduction, smoothing)
    if ignore_index >= 0:
        raise ValueError(f"{name}: ignore_index needs integer labels, but the target holds probabilities")
    if smoothing is not None:
        target = target * (1 - smoothing) + smoothing / x.shape[axis]
    if weight is not None:
        target = target * _class_weights(name, weight, x, axis)
    return reduced(name, _times(target, _surprisals(x, axis)).sum(axis=axis), reduction)


@composite
def cross_entropy(
    x: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
) -> Tensor:
    """-log softmax(x)[target] for logits x of shape (batch, classes, ...) or (classes,).

    The target is integer labels in the shape of x without the class axis, or probabilities in the shape of x. With
    labels, the mean divides by the total class weight of the examples whose label is not `ignore_index`, and
    is 0 if there are none.

    >>> cross_entropy([[0.0, 0.0]], [1])
    Tensor(0.6931472)
    """
    (x,), target = floats(x), as_tensor(target)
    check_fraction("cross_entropy", "label_smoothing", label_smoothing)
    smoothing = as_input(label_smoothing, x) if label_smoothing else None
    return _at_round_size(_cross_entropy, MANY_STEPS, x, target, weight, ignore_index, reduction, smoothing)
