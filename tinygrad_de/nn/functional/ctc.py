"""Connectionist temporal classification (Graves, Fernández, Gomez and Schmidhuber, 2006).

A path gives each step a label or the blank. It spells a target if merging its repeats and then dropping its blanks
leaves that target. One pass over time sums the probabilities of all such paths; autodiff supplies the pass back.
"""

import math

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.creation import arange, full
from tinygrad_de.arrays.elementwise import maximum, minimum, where
from tinygrad_de.arrays.indexing import checked_index, take_along_axis
from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.arrays.operands import require
from tinygrad_de.arrays.transcendental import logaddexp
from tinygrad_de.engine.modes import composite, current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_STEPS, native
from tinygrad_de.nn.functional.arguments import checked_lengths, floats, one_of
from tinygrad_de.nn.functional.padding import pad_last
from tinygrad_de.nn.functional.reducing import REDUCTIONS, reduced
from tinygrad_de.transforms import scan

__all__ = ["ctc_loss"]

_NAME = "ctc_loss"


def _rows(joined: Tensor, lengths: Tensor, steps: int) -> Tensor:
    """Targets that lie end to end, as padded rows."""
    require(lengths.sum() == len(joined), f"{_NAME}: target_lengths do not add up to the {len(joined)} labels")
    # A trace cannot see the lengths, but no path spells more labels than it has steps.
    longest = int(lengths.max()) if current_mode().trace is None and lengths.size else len(joined)
    places = (lengths.cumsum() - lengths)[:, None] + arange(min(longest, steps), device=joined.device)
    return joined[minimum(places, len(joined) - 1)]


def _spare(size: int) -> int:
    """Padding up to a multiple of 8, or of at most a quarter of the size."""
    return -size % max(1 << size.bit_length() >> 3, 8)


@native(MANY_STEPS)
def _log_likelihoods(log_probs: Tensor, labels: Tensor, steps: Tensor, counts: Tensor, blank: int) -> Tensor:
    """`labels` is (batch, places). Place s has two states: in the blank before label s, and in that label."""
    (length, batch, _), device = log_probs.shape, log_probs.device
    places = arange(labels.shape[1], device=device)[:, None]
    nothing = full((1, batch), -math.inf, dtype=log_probs.dtype, device=device)
    repeats = (labels == pad_last(labels[:, :-1], ((1, 0),))).T

    def leaving(blanks: Tensor, emitted: Tensor) -> Tensor:
        """The paths that have spelled the first s labels."""
        return logaddexp(blanks, concatenate([nothing, emitted[:-1]]))

    def advance(state: tuple[Tensor, Tensor], row: tuple[Tensor, ...]) -> tuple[tuple[Tensor, Tensor], None]:
        (blanks, emitted), (of_blank, of_labels, active) = state, row
        spelled = leaving(blanks, emitted)
        entering = where(repeats, blanks, spelled)  # A repeated label needs a blank before it.
        following = logaddexp(emitted, entering) + of_labels
        return (where(active, spelled + of_blank, blanks), where(active, following, emitted)), None

    of_labels = take_along_axis(log_probs, labels[None], axis=2).swapaxes(1, 2)
    active = arange(length, device=device)[:, None] < steps
    start = where(places == 0, 0, nothing), nothing.broadcast_to(repeats.shape)
    final, _ = scan(advance, start, (log_probs[:, :, blank], of_labels, active))
    return where(places == counts, leaving(*final), -math.inf).max(axis=0)


@composite
def ctc_loss(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike,
    target_lengths: TensorLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """-log of the total probability of the paths that spell each target.

    Args:
        log_probs: (steps, batch, classes), as from `log_softmax`, or (steps, classes) for one sequence.
        targets: Labels (batch, longest) with any padding, or all the targets end to end. None is the blank.
        input_lengths: Each sequence's number of steps.
        target_lengths: Each target's number of labels.
        reduction: "mean" first divides each loss by its target's length.
        zero_infinity: Count a target that no path spells as 0, not inf. Either way its gradient is 0.

    >>> uniform = [[[math.log(0.5)] * 2]] * 2  # Of the four paths of two steps, three spell the label 1.
    >>> round(math.exp(-ctc_loss(uniform, [[1]], [2], [1]).item()), 4)
    0.75
    """
    one_of(_NAME, "reduction", reduction, REDUCTIONS)
    (x,), targets = floats(log_probs), as_tensor(targets)
    batched = x.ndim == 3
    if x.ndim == 2:
        x, targets = x[:, None], targets.reshape((1, targets.size))
        input_lengths, target_lengths = (as_tensor(lengths).reshape(-1) for lengths in (input_lengths, target_lengths))
    if x.ndim != 3 or not targets.ndim or targets.shape[:-1] not in ((), x.shape[1:2]):
        raise ValueError(
            f"{_NAME}: log_probs and targets have shapes {x.shape} and {targets.shape}, but must be "
            "(steps, batch, classes) and (batch, longest). Time comes first: swap the axes of a batch-first output"
        )
    length, batch, classes = x.shape
    if as_count(_NAME, "blank", blank, 0) >= classes:
        raise ValueError(f"{_NAME}: blank must be one of the {classes} classes, got {blank}")
    steps = checked_lengths(_NAME, "input_lengths", input_lengths, (batch,), length, x.device)
    counts = checked_lengths(_NAME, "target_lengths", target_lengths, (batch,), targets.shape[-1], x.device)
    targets = targets.to(x.device)
    labels = pad_last(targets if targets.ndim == 2 else _rows(targets, counts, length), ((0, 1),))
    counted = arange(labels.shape[1], device=x.device) < minimum(counts, labels.shape[1] - 1)[:, None]
    labels = where(counted, labels, 0) if targets.size else labels.astype(counts.dtype)
    labels = checked_index(labels, classes, f"{_NAME}: label", negative=False)
    require(~counted | (labels != blank), f"{_NAME}: a label is the blank, {blank}. Give it a class of its own")
    if current_mode().trace is None:  # Eager code is compiled for each shape, so make shapes repeat.
        x, labels = (
            pad_last(x, ((0, _spare(length)), (0, 0), (0, 0))),
            pad_last(labels, ((0, _spare(labels.shape[1])),)),
        )
    losses = -_log_likelihoods(x, labels, steps, counts, blank)
    losses = where(losses == math.inf, 0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        losses = losses / maximum(counts, 1).astype(x.dtype)
    return reduced(_NAME, losses if batched else losses[0], reduction)
