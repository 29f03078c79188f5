"""Numbers to watch in training. A metric is any function `(output, target)` that gives one number."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_de.arrays.creation import arange, full_like, zeros_like
from tinygrad_de.arrays.elementwise import maximum
from tinygrad_de.arrays.shaping import moveaxis
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.engine.modes import current_mode, observing
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.elementwise import NOT_EQUAL
from tinygrad_de.ops.indexing import CHECK_RANGE


def accuracy(
    logits: TensorLike, target: TensorLike, *, threshold: float | None = None, ignore_index: int = -100, axis: int = 1
) -> Tensor:
    """The fraction of right answers among the targets that are not `ignore_index`, and 0 if there are none.

    Scores `(N, classes, ...)` go with labels `(N, ...)` or with one-hot targets of their own shape: the largest wins.
    Scores `(N,)` or `(N, 1)` say yes above `threshold`, and go with targets 0 and 1, or -1 and 1. With a `threshold`,
    so does each of several labels of an example. `fit` and `evaluate` find the three options from the loss.

    Args:
        threshold: 0 for logits and 0.5 for probabilities. Without it, scores are logits, and are refused if they could
            be probabilities that give other answers.
        axis: That of the classes.

    >>> accuracy([[2.0, 1.0], [3.0, 0.0]], [0, 1]).item(), accuracy([-1.0, 2.0], [0, 1]).item()
    (0.5, 1.0)
    >>> accuracy([0.1, 0.8, 0.3], [0, 1, -100], threshold=0.5).item()
    1.0
    """
    scores, labels = as_tensor(logits).detach(), as_tensor(target).detach()
    if axis != 1:
        labels = moveaxis(labels, axis, 1) if labels.shape == scores.shape else labels
        scores = moveaxis(scores, axis, 1)
    counted = labels.astype("float64") != ignore_index
    if labels.size == scores.size and (_is_binary(scores) or (threshold is not None and labels.shape == scores.shape)):
        right = _right_sides(scores.reshape(-1), labels.reshape(-1), counted.reshape(-1), threshold)
        counted = counted.reshape(-1)
    elif _is_binary(scores) or labels.shape not in (scores.shape, scores.shape[:1] + scores.shape[2:]):
        raise ValueError(
            f"accuracy: logits {scores.shape} do not fit targets {labels.shape}. "
            "Give each row one label, or a one-hot row. If the classes come last, pass axis=-1"
        )
    else:
        if labels.shape == scores.shape:
            counted = counted.any(axis=1)
            _refuse(
                counted & (abs(labels.astype("float32").sum(axis=1) - 1) > 0.01),
                "a row of targets does not add up to 1. For several labels an example, pass threshold=0 with logits or "
                "threshold=0.5 with probabilities",
            )
            labels = labels.argmax(axis=1)
        _refuse(
            counted & ((labels < 0) | (labels >= scores.shape[1]) | (labels != labels.astype(INT64))),
            f"a label is not one of the {scores.shape[1]} classes, counted from 0. For a gap, pass ignore_index",
        )
        right = (scores.argmax(axis=1) == labels) & (scores == scores).all(axis=1)  # NaN is no answer.
    return ((right & counted).sum() / maximum(counted.sum(), 1)).astype("float32")


def _is_binary(scores: Tensor) -> bool:
    return scores.ndim < 2 or scores.shape[1] == 1


def _right_sides(scores: Tensor, labels: Tensor, counted: Tensor, threshold: float | None) -> Tensor:
    _refuse(
        counted & ((labels > 1) | ((labels < 0) & (labels != -1))),
        "one score for each answer tells two classes apart, but a target is not 0, 1 or -1",
    )
    if threshold is None:
        threshold = 0
        _refuse(
            ((scores >= 0) & (scores <= 1)).all() & ((scores > 0) & (scores <= 0.5) & counted).any(),
            "all scores lie between 0 and 1, so they may be probabilities or logits. "
            "Pass threshold=0.5 for probabilities, or threshold=0 for logits",
        )
    return ((scores > threshold) == (labels > 0.5)) & (scores == scores)


def _refuse(faults: Tensor, cause: str) -> None:
    """Raise if any is true, in compiled code too."""
    try:
        apply(CHECK_RANGE, faults.astype(INT64).sum(), low=0, high=1, what=f"accuracy: {cause}. The count of faults")
    except IndexError:
        raise ValueError(f"accuracy: {cause}") from None


def accuracy_under(
    loss: Callable[[Any, Any], Any], output: Any, target: Any, all_targets: Any
) -> Callable[..., Tensor]:
    """`accuracy` that leaves out the label that the loss ignores, and reads the scores as the loss does."""
    options: dict[str, Any] = {}

    def find_ignored(op: Primitive, inputs: Sequence[Tensor], _: Any, proceed: Callable[..., Tensor]) -> Tensor:
        scope = current_mode().scope
        if op is NOT_EQUAL and scope is not None and scope[2] in ("cross_entropy", "nll_loss") and not inputs[1].ndim:
            options.setdefault("ignore_index", inputs[1].item())
        return proceed(*inputs)

    with observing(find_ignored):  # The loss may be any function around these two.
        loss(output, target)
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return accuracy
    if output.ndim > 2 and _has_classes_last(loss, output, target, label=int(options.get("ignore_index") == 0)):
        options["axis"] = -1
    elif _is_binary(output) or (output.shape == target.shape and (all_targets.sum(axis=1) > 1.01).any()):
        signed = (all_targets == -1).any() and not (all_targets == 0).any()
        options["threshold"] = 0.0 if signed or _takes_logits(loss, output, target) else 0.5
    return functools.partial(accuracy, **options)


def _has_classes_last(loss: Callable[[Any, Any], Any], output: Tensor, target: Tensor, label: int) -> bool:
    """Where the shapes allow both, the loss is lower if the scores favour the label along the right axis."""
    if target.shape != output.shape[:-1] or output.shape[-1] == 1:
        return False
    if target.shape != output.shape[:1] + output.shape[2:]:
        return True
    last = zeros_like(output) + (arange(output.shape[-1], device=output.device) == label)
    labels = full_like(target, label)
    return float(loss(last, labels)) < float(loss(moveaxis(last, -1, 1), labels))


def _takes_logits(loss: Callable[[Any, Any], Any], output: Tensor, target: Tensor) -> bool:
    """For the answer no, a logit does better below 0. A score that is compared with the target itself is best at 0."""
    try:
        below, at_zero = (float(loss(full_like(output, value), zeros_like(target))) for value in (-0.25, 0))
    except (IndexError, ValueError):  # It takes only probabilities.
        return False
    return below < at_zero
