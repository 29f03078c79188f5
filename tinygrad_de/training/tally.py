"""From the batches of a pass to its loss and metrics: each function's value on all outputs and targets at once.

A mean of the batches' values is that only for a plain mean. Ignored labels, class weights, masks, roots and ratios all
make it depend on the batch size. There are three ways around that, each for what the one before cannot do:

1. If each function is a sum over examples divided by another, the step adds up both.
2. Outputs and targets are kept, and each function is called again on their join.
3. If they are too many to keep, or do not join, the function's own totals are combined: see `pooling.py`. Outputs are
   kept after all for a function that has none.

A function that is not one of the examples alone has only its values on the batches: it reads what `forward` left on the
model, draws random numbers, or is a loss on the pairs in a batch. They are weighted by the function's own divisor.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.arrays.joining import concatenate, stack
from tinygrad_de.engine.dtypes import FLOAT64
from tinygrad_de.engine.modes import no_grad
from tinygrad_de.engine.shared import RANDOM_STATE
from tinygrad_de.engine.tensor import Tensor, as_tensor, wrap
from tinygrad_de.programs.trees import flatten
from tinygrad_de.training.means import (
    PRIME,
    SUMMED,
    UNFIT,
    adds_means,
    as_ratio,
    compares_pairs,
    divisors,
    keeps_state,
    map_tensors,
    tensors_in,
    traced,
    weight_of,
)
from tinygrad_de.training.pooling import Totals, totals_of
from tinygrad_de.training.tasks import Loss, Measured, rows_in

MOST_KEPT = 2**24
"""From this many numbers of outputs and targets on, a pass is taken in parts."""
_MOST_HELD = 2**28  # The most that are kept for a function that needs them all at once.
_MOST_PAIRED = 2**14  # The most rows on which a metric may compare all pairs.


class Record(NamedTuple):
    """What is kept of a batch. `Tally` takes those of one or more batches, stacked along a new first axis.

    Attributes:
        numbers: The loss and the metrics, then the loss's `weight_of` if there is no pair, then the count of rows.
        pair: The output and the target, or None if the output is not made of tensors.
    """

    numbers: Tensor
    pair: Any


def summary(measures: dict[str, Loss], measured: Measured) -> Tensor | Record:
    """What a step hands on: each function's sum and divisor if all have them, or else a record."""
    numbers, output, target = measured

    def vector(items: Sequence[Tensor]) -> Tensor:
        return stack([x.detach().astype(FLOAT64).reshape(()).to(numbers[0].device) for x in items])

    with no_grad():
        counted = [*numbers, Tensor(rows_in(target))]
        if not all(isinstance(leaf, Tensor | None) for leaf in flatten(output)[0]):
            return Record(vector([*numbers, weight_of(measures["loss"], output, target), counted[-1]]), None)
        ratios: list[Tensor] = []
        for measure, number in zip(measures.values(), numbers):
            if (ratio := as_ratio(measure, number, (output, target))) is None:
                return Record(vector(counted), map_tensors(lambda x: x.detach().copy(), (output, target)))
            ratios += ratio
        return vector(ratios)


class Tally:
    """Takes a pass's records, part by part. A step adds its sums and divisors to `totals` itself."""

    def __init__(self, measures: dict[str, Loss], device: str) -> None:
        self.tallies = [_MeasureTally(name, measure) for name, measure in measures.items()]
        self.totals = Tensor(np.zeros(2 * len(measures)), device=device)

    def begin(self) -> None:
        self.totals.assign(wrap(np.zeros(self.totals.shape)))
        for tally in self.tallies:
            tally.begin()

    def add(self, records: Sequence[Record], *, last: bool = False) -> None:
        alone = last and not self.tallies[0].pieces and not any(self.totals.tolist())
        with no_grad():
            part = _Part(records)
            for column, tally in enumerate(self.tallies):
                tally.add(part, part.numbers[:, column], alone=alone)

    def results(self) -> dict[str, float]:
        totals = self.totals.tolist()
        with no_grad():
            return {x.name: x.result(*ratio) for x, *ratio in zip(self.tallies, totals[::2], totals[1::2])}


class _Part:
    """Records, with runs of one shape merged into `stacks`. `whole` is all rows as one batch, if they join."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self.numbers = concatenate([record.numbers for record in records]).numpy()
        self.rows = self.numbers[:, -1]
        self.stacks: list[Any] = []
        self.first: Any = None
        self.whole: Any = None
        if any(record.pair is None for record in records):
            return
        for _, run in itertools.groupby([record.pair for record in records], _outline):
            self.stacks.append(map_tensors(lambda *pieces: concatenate(pieces), *run))
        self.first = map_tensors(lambda x: x[0], self.stacks[0])
        if len(self.rows) > 1 and len({_outline(stack, skip=2) for stack in self.stacks}) == 1:
            self.whole = map_tensors(self._joined, *self.stacks)

    def _joined(self, *stacks: Tensor) -> Tensor:
        if stacks[0].ndim > 1:
            return concatenate(list(map(_unstacked, stacks)))
        values = concatenate(stacks)  # One number for each batch, such as an extra cost that the model returns.
        return (values * Tensor(self.rows / self.rows.sum(), device=values.device)).sum().astype(values.dtype)


def _outline(pair: Any, skip: int = 1) -> Any:
    leaves, structure = flatten(pair)
    return structure, tuple([None if x is None else (x.ndim, x.shape[skip:]) for x in leaves])


class _MeasureTally:
    """One function's values on parts or batches, with their weights."""

    def __init__(self, name: str, measure: Loss) -> None:
        self.name, self.measure = name, measure
        self.most_rows: float | None = None
        self.pooling = "mean"
        self.begin()

    def begin(self) -> None:
        self.pieces: list[tuple[np.ndarray, np.ndarray]] = []
        self.totals: Totals | None = None
        self.has_totals = True
        self.proofs: dict[Any, Any] = {}
        self.held: list[Record] = []
        self.held_size = self.rows = 0.0
        self.needs_all = self.is_mean_of_rows = False

    def add(self, part: _Part, values: np.ndarray, *, alone: bool) -> None:
        self.rows += part.rows.sum()
        whole = self._on_whole(part, values[0]) if alone else None
        if whole is None and part.first is not None and not (alone and len(values) == 1):
            self._prepare_to_combine(part, values)
        if whole is not None:
            values = np.array([whole])
        elif not (self.needs_all or self.pieces or self.name == "loss" or (alone and len(values) == 1)):
            self._warn_unless_mean(part)
        if part.first is None and self.name == "loss":
            weights = abs(part.numbers[:, -2])
            self.pooling = "sum" if part.numbers[0, -2] == SUMMED else "mean"
        elif part.first is None or (alone and (len(values) == 1 or self.totals is not None)):
            weights = part.rows
        else:
            weights = np.concatenate([divisors(self.measure, stack) for stack in part.stacks])
            if not any(earlier.any() for earlier, _ in self.pieces):  # Zeros show nothing of how values combine.
                self.pooling = self._pooling(part)
        self.pieces.append((values, weights if whole is None else weights.sum(keepdims=True)))

    def _prepare_to_combine(self, part: _Part, values: np.ndarray) -> None:
        """Take a part's totals or, if the function has none, hold on to the part."""
        if not self.pieces:
            self.needs_all = self._is_of_examples(part, values[0])
        if not self.needs_all:
            return
        for pairs in part.stacks:
            found = totals_of(self.measure, map_tensors(_unstacked, pairs), self.proofs) if self.has_totals else None
            self.totals = self.totals.joined(found) if self.totals and found else found
            self.has_totals = self.totals is not None
        if not self.has_totals:
            self.is_mean_of_rows = self.is_mean_of_rows or self._averages_rows(part)
            self.held_size += sum(x.size for x in tensors_in(part.stacks))
            self.held = [*self.held, *part.records] if self.held_size <= _MOST_HELD else []

    def _is_of_examples(self, part: _Part, first_value: float) -> bool:
        """Whether the function gives the first batch's value again, and is no loss on pairs."""
        probe = traced(self.measure, part.first, PRIME)
        if probe is not None and keeps_state(probe):
            if self.name != "loss" and any(cell is not RANDOM_STATE for cell in probe.written):
                raise self._refusal("changes a tensor that its value depends on")
            return False
        if probe is not None and (probe.written or (self.name == "loss" and compares_pairs(probe.program))):
            return False
        once = self._value(part.first)
        if self.name != "loss" and probe is None and not _close(once, self._value(part.first)):
            raise self._refusal("gives another value when it is called again on the same batch")
        return _close(once, first_value)

    def _warn_unless_mean(self, part: _Part) -> None:
        probe = None if part.first is None else traced(self.measure, part.first)
        if probe is None or not (adds_means(probe, len(tensors_in(part.first))) or self._pooling(part) != "mean"):
            warnings.warn(
                f"fit, evaluate: the metric {self.name} is reported as the mean of its values on the batches. For its "
                "value on all examples, make it a function of its two arguments alone, and return the output as "
                "tensors in tuples or dicts",
                stacklevel=2,
            )

    def _averages_rows(self, part: _Part) -> bool:
        """Whether the value on each of some batches is the mean of those on its rows, as an edit distance's is."""
        tried = 0
        for pair in itertools.islice(_batches(part.stacks), 4):
            count = rows_in(pair[1])
            if count > 1:
                rows = [map_tensors(lambda x: x[row : row + 1] if x.ndim else x, pair) for row in range(count)]  # noqa: B023
                tried += 1
                if not _close(self._value(pair), float(np.mean(list(map(self._value, rows))))):
                    return False
        return bool(tried) or not (part.rows > 1).any()

    def _exact(self) -> float | None:
        """The value on all rows, from the totals or from the parts that were held."""
        if self.totals is not None:
            return self.totals.value()
        if self.held and (part := _Part(self.held)).rows.sum() == self.rows:
            return self._on_whole(part, self._value(part.first))
        return None

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"fit, evaluate: the metric {self.name} {reason}, so it has no value for the whole pass. Write it as a "
            "function of sums or extremes over the examples, or compute it in a callback"
        )

    def _value(self, pair: Any) -> float:
        try:
            return float(as_tensor(self.measure(*pair)))
        except UNFIT:
            return math.nan

    def _on_whole(self, part: _Part, first_value: float) -> float | None:
        """The value on the joined rows, if the function gives the first batch's value again from its rows alone."""
        if part.whole is None:
            return None
        if self.most_rows is None:
            self.most_rows = self._most_rows(part.whole)
        if part.rows.sum() > self.most_rows:
            return None
        rows = part.rows[0]
        try:
            if all(
                x.shape[:1] in ((), (rows,)) and (x.shape[1:2] != (rows,) or rows == 1) for x in tensors_in(part.first)
            ):
                again = [float(as_tensor(self.measure(*part.first)))]
            else:  # The examples may not lie along the first axis. If they do, repeating them changes no mean.
                doubled = float(as_tensor(self.measure(*_doubled(part.first))))
                again = [doubled, doubled / 2]
            if any(_close(value, first_value) for value in again):
                return float(as_tensor(self.measure(*part.whole)))
        except UNFIT:
            pass
        return None

    def _most_rows(self, whole: Any) -> float:
        probe = traced(self.measure, whole, PRIME)
        if probe is not None and probe.written:
            return 0
        if probe is not None and compares_pairs(probe.program):
            return 0 if self.name == "loss" else _MOST_PAIRED  # A contrastive loss means its batch.
        return math.inf

    def _pooling(self, part: _Part) -> str:
        """How the values of parts combine: by "sum", "max", "min", the "sqrt" of their mean square, or "mean"."""
        if (captured := traced(self.measure, part.first)) is not None:
            if captured.written:
                return "mean"
            if (last := captured.program.outputs[0].op.name) in ("max", "min", "sqrt"):
                return last
        for pair in itertools.islice(_batches(part.stacks), 8):
            if (once := self._value(pair)) and math.isfinite(once):
                return "sum" if _close(self._value(_doubled(pair)) / once, 2) else "mean"
        return "mean"

    def result(self, total: float, divisor: float) -> float:
        """With the `total` and the `divisor` of the batches that gave no record."""
        mean = total / divisor if divisor else total
        if not self.pieces:
            return mean
        if self.needs_all and not divisor:
            if (exact := self._exact()) is not None:
                return exact
            if self.name != "loss" and not self.is_mean_of_rows and self.pooling != "sum":
                raise self._refusal("needs all outputs at once, which are too many or differ in shape")
        pieces = [*self.pieces, (np.array([mean]), np.array([divisor]))] if divisor else self.pieces
        values, weights = map(np.concatenate, zip(*pieces))
        if len(values) == 1:
            return float(values[0])
        if self.pooling in ("sum", "max", "min"):
            return float(getattr(values, self.pooling)())
        if weights.any():  # Where nothing counts, a masked mean is 0 / 0.
            values, weights = values[weights > 0], weights[weights > 0]
        else:
            weights = np.ones(len(values))
        with np.errstate(all="ignore"):
            if self.pooling == "sqrt":
                return math.sqrt(np.average(values * values, weights=weights))
            return float(np.average(values, weights=weights))


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=2e-5, abs_tol=1e-7) or (math.isnan(a) and math.isnan(b))


def _unstacked(x: Tensor) -> Tensor:
    """Batches as one. One number for each batch gives no rows, and stays a number."""
    return x.reshape((x.shape[0] * x.shape[1], *x.shape[2:])) if x.ndim > 1 else x[0]


def _doubled(pair: Any) -> Any:
    return map_tensors(lambda x: concatenate([x, x]) if x.ndim else x, pair)


def _batches(stacks: list[Any]) -> Iterator[Any]:
    for pairs in stacks:
        for number in range(len(tensors_in(pairs)[0])):
            yield map_tensors(lambda x: x[number], pairs)  # noqa: B023 (it is called at once)
