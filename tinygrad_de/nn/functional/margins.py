"""Losses that ask for a margin between scores or distances. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from collections.abc import Callable

from tinygrad_de.arrays.arguments import fits
from tinygrad_de.arrays.creation import arange
from tinygrad_de.arrays.elementwise import minimum, where
from tinygrad_de.arrays.indexing import checked_index
from tinygrad_de.arrays.operands import require
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_STEPS, native
from tinygrad_de.nn.functional.activations import softplus
from tinygrad_de.nn.functional.arguments import check_shape, floats, one_of
from tinygrad_de.nn.functional.distances import cosine_similarity, pairwise_distance
from tinygrad_de.nn.functional.losses import binary_cross_entropy_with_logits
from tinygrad_de.nn.functional.reducing import reduced, with_target

__all__ = [
    "cosine_embedding_loss", "hinge_embedding_loss", "margin_ranking_loss", "multi_margin_loss",
    "multilabel_soft_margin_loss", "soft_margin_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss",
]  # fmt: skip


def _hinge(x: Tensor) -> Tensor:
    """max(x, 0), with slope 1 at 0, so that scores which start out equal are pulled apart."""
    return where(x < 0, 0, x)


def _signs(operation: str, target: TensorLike, scores: Tensor) -> Tensor:
    """The target in the scores' dtype. It may be shared along an axis, but never adds scores by broadcasting."""
    target = as_tensor(target)
    if not fits(target.shape, scores.shape) or (target.ndim < scores.ndim and target.size != 1):
        check_shape(operation, "the target", target.shape, scores.shape)
    return target.astype(scores.dtype)


def _alike(operation: str, target: TensorLike, scores: Tensor) -> Tensor:
    signs = _signs(operation, target, scores)
    require(abs(signs) == 1, f"{operation}: a target is neither 1 nor -1. For labels 1 and 0, pass 2 * y - 1")
    return signs == 1


@composite
@native(MANY_STEPS)
def margin_ranking_loss(
    x1: TensorLike, x2: TensorLike, target: TensorLike, margin: float = 0.0, reduction: str = "mean"
) -> Tensor:
    """max(margin - target (x1 - x2), 0). The target is 1 where x1 should be the larger, and -1 where x2 should.

    >>> margin_ranking_loss([1.0, 1.0], [3.0, 3.0], [1, -1], reduction="none")
    Tensor([2., 0.])
    """
    name = "margin_ranking_loss"
    x1, x2 = floats(x1, x2)
    if x1.ndim != x2.ndim and 0 not in (x1.ndim, x2.ndim):
        raise ValueError(f"{name}: x1 and x2 have shapes {x1.shape} and {x2.shape}, but must have equally many axes")
    lead = x1 - x2
    return reduced(name, _hinge(margin - _signs(name, target, lead) * lead), reduction)


@composite
@native(MANY_STEPS)
def hinge_embedding_loss(x: TensorLike, target: TensorLike, margin: float = 1.0, reduction: str = "mean") -> Tensor:
    """For distances x: x where the target is 1, and max(margin - x, 0) where it is -1."""
    name = "hinge_embedding_loss"
    (x,) = floats(x)
    return reduced(name, where(_alike(name, target, x), x, _hinge(margin - x)), reduction)


@composite
@native(MANY_STEPS)
def cosine_embedding_loss(
    x1: TensorLike, x2: TensorLike, target: TensorLike, margin: float = 0.0, reduction: str = "mean"
) -> Tensor:
    """For the cosine c of vectors along the last axis: 1 - c where the target is 1, and max(c - margin, 0) for -1."""
    name = "cosine_embedding_loss"
    cosine = cosine_similarity(x1, x2, -1, 1e-6)
    return reduced(name, where(_alike(name, target, cosine), 1 - cosine, _hinge(cosine - margin)), reduction)


def _triplet(
    operation: str, inputs: list[TensorLike], distance: Callable[..., Tensor], margin: float, swap: bool, reduction: str
) -> Tensor:
    anchor, positive, negative = floats(*inputs)
    if not anchor.ndim == positive.ndim == negative.ndim:
        raise ValueError(
            f"{operation}: anchor, positive and negative have shapes {anchor.shape}, {positive.shape} and "
            f"{negative.shape}, but must have equally many axes"
        )
    if margin < 0:
        raise ValueError(f"{operation}: margin must be at least 0, got {margin}")
    apart = distance(anchor, negative)
    if swap:
        apart = minimum(apart, distance(positive, negative))
    return reduced(operation, _hinge(margin + distance(anchor, positive) - apart), reduction)


@composite
@native(MANY_STEPS)
def triplet_margin_loss(
    anchor: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """max(margin + d(anchor, positive) - d(anchor, negative), 0), where d is `pairwise_distance`.

    With `swap`, the negative's distance is to the anchor or the positive, whichever is nearer.

    >>> triplet_margin_loss([[0.0]], [[2.0]], [[1.0]], eps=0)
    Tensor(2.)
    """

    def distance(a: Tensor, b: Tensor) -> Tensor:
        return pairwise_distance(a, b, p, eps)

    return _triplet("triplet_margin_loss", [anchor, positive, negative], distance, margin, swap, reduction)


@composite
def triplet_margin_with_distance_loss(
    anchor: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    *,
    distance_function: Callable[..., Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_loss` with a distance of your own, which is a function of two tensors."""
    name, distance = "triplet_margin_with_distance_loss", distance_function or pairwise_distance
    return _triplet(name, [anchor, positive, negative], distance, margin, swap, reduction)


@composite
@native(MANY_STEPS)
def soft_margin_loss(x: TensorLike, target: TensorLike, reduction: str = "mean") -> Tensor:
    """log(1 + exp(-target x)) for targets 1 and -1, without overflow."""
    x, target = with_target("soft_margin_loss", x, target)
    return reduced("soft_margin_loss", softplus(-target * x), reduction)


@composite
def multilabel_soft_margin_loss(
    x: TensorLike, target: TensorLike, weight: TensorLike | None = None, reduction: str = "mean"
) -> Tensor:
    """The mean over the last axis of `binary_cross_entropy_with_logits`."""
    name = "multilabel_soft_margin_loss"
    x, target = with_target(name, x, target)
    return reduced(name, binary_cross_entropy_with_logits(x, target, weight, "none").mean(axis=-1), reduction)


@composite
@native(MANY_STEPS)
def multi_margin_loss(
    x: TensorLike,
    target: TensorLike,
    p: int = 1,
    margin: float = 1.0,
    weight: TensorLike | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The multi-class hinge loss of scores (batch, classes) or (classes,), for integer labels y.

    It is weight[y] Σ max(margin - x[y] + x[c], 0)^p / classes, summed over the other classes c. `p` is 1 or 2.

    >>> multi_margin_loss([[0.0, 2.0]], [0])
    Tensor(1.5)
    """
    name = "multi_margin_loss"
    one_of(name, "p", p, (1, 2))
    (x,) = floats(x)
    if x.ndim not in (1, 2):
        raise ValueError(f"{name}: the input has shape {x.shape}, but must be (batch, classes) or (classes,)")
    classes = x.shape[-1]
    labels = checked_index(target, classes, f"{name}: label", negative=False)
    check_shape(name, "the target", labels.shape, x.shape[:-1])
    chosen = arange(classes, device=x.device) == labels[..., None]
    shortfall = margin - where(chosen, x, 0).sum(axis=-1, keepdims=True) + x
    losses = where(chosen | (shortfall <= 0), 0, shortfall if p == 1 else shortfall * shortfall).mean(axis=-1)
    if weight is not None:
        weight = as_tensor(weight).astype(x.dtype)
        check_shape(name, "the class weight", weight.shape, (classes,))
        losses = losses * weight[labels]
    return reduced(name, losses, reduction)
