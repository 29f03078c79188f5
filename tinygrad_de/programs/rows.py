"""Following the rows of a batch through a program, to prove that each is computed from itself alone.

The program is merged from traces of the whole batch and of a share, so a size that differs between them is an axis
along which rows lie.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.programs.merging import Merged, Step, varies

_ON_MATRICES = {
    "solve", "solve_triangular", "cholesky", "slogdet", "det", "cofactors", "eigh", "eigvalsh", "qr", "svd", "pinv",
    "inverse", "factor",
}  # fmt: skip
_SAME_PLACES = ("elementwise", "transfer", "check")


class Unproven(Exception):
    """A step whose treatment of rows is not known."""


class Index(NamedTuple):
    """Integers that are `slope` times their row's number, plus `low` to `high`, plus a multiple of `period` batches."""

    slope: int
    low: int
    high: int
    period: int = 0


@dataclass(frozen=True)
class Rows:
    """What is known of a value.

    Attributes:
        run: How many neighbours along the axis of rows belong to one row: T, if shape (rows, T) was flattened. It is
            None if there is no such axis, or if the rows are interchangeable, as those of zeros or of noise are.
        mixed: The step at which rows met, if they have.
        placed: The step from which it depends on the rows' numbers or their count, if it does.
    """

    run: int | None = None
    mixed: Step | None = None
    placed: Step | None = None
    random: bool = False
    index: Index | None = None


def axes_of_rows(step: Step) -> list[int]:
    return [axis for axis, size in enumerate(step.shape) if varies(size)]


def _whole(size: Any) -> int:
    return int(np.ravel(size)[0])


class RowFollower:
    """`count` is the rows of the whole batch, which is the first trace."""

    def __init__(self, count: int) -> None:
        self.count = count

    def follow(self, program: Merged, inputs: Sequence[Rows]) -> Callable[[Step], Any]:
        """A function that gives what is known of each step, or a list of that for a step with several results."""
        known: dict[Step, Any] = dict(zip(program.inputs, inputs))

        def of(step: Step) -> Any:
            if step not in known:
                known[step] = self._step(step, [of(x) for x in step.inputs])
            return known[step]

        for step in program.steps:  # In order, so that the recursion stays shallow.
            of(step)
        return of

    def _step(self, step: Step, inputs: list[Any]) -> Any:
        family = step.symbol.op.family
        if step.op in ("constant", "iota"):
            return self._source(step)
        if step.op == "pick":
            return inputs[0][step.attributes["index"]] if isinstance(inputs[0], list) else inputs[0]
        if step.op == "join":
            return Rows()
        if step.op == "loop":
            return self._loop(step, inputs, **step.attributes)
        if step.op == "attach":
            return inputs if step.symbol.parts else inputs[0]
        result = _combined(inputs)
        carriers = [(x, rows) for x, rows in zip(step.inputs, inputs) if axes_of_rows(x)]
        if family in _SAME_PLACES and step.dtype.kind in "iu":
            if result.random and all(rows.run is None or rows.placed for _, rows in carriers):
                return Rows(mixed=result.mixed, random=True)  # Noise is a hash of places and the generator's state.
            result = replace(result, index=self._index(step, inputs))
        elif step.op in ("reshape", "transpose", "broadcast"):
            result = replace(result, index=inputs[0].index)
        if result.mixed or not (carriers or axes_of_rows(step)):
            return result
        if step.op == "gather" and axes_of_rows(step.inputs[0]) == [0]:
            return self._gather_rows(step, *inputs)
        if step.op == "reshape" and result.run is not None:
            return self._reshaped(step, result)
        runs = {rows.run for _, rows in carriers} - {None}
        if len(axes_of_rows(step)) != 1 or len(runs) > 1 or not _keeps_rows_apart(step):
            return replace(result, mixed=step)
        return result

    def _source(self, step: Step) -> Rows:
        values = [np.arange(size) for size in np.ravel(step.shape[0])] if step.op == "iota" else None
        values = values or step.attributes["values"]
        if not values:  # A tensor from outside.
            return Rows(random=step.attributes["random"])
        first = values[0]
        bounds = Index(0, int(first.min()), int(first.max())) if first.dtype.kind in "iu" and first.size else None
        if axes_of_rows(step) and first.ndim == 1 and all(np.array_equal(x, np.arange(len(x))) for x in values):
            run, rest = divmod(len(first), self.count)
            return Rows(placed=step) if rest else Rows(run, placed=step, index=Index(run, 0, run - 1))
        example = first.ravel()[:1] if axes_of_rows(step) else first
        if all(np.allclose(x, example, rtol=1e-6 * (bounds is None), atol=0, equal_nan=True) for x in values):
            return Rows(index=bounds)
        is_count = bounds is not None and not first.ndim and first % self.count == 0
        return Rows(placed=step, index=Index(0, 0, 0, int(first) // self.count) if is_count else None)

    def _index(self, step: Step, inputs: list[Rows]) -> Index | None:
        """Indexing flattens its operand, and computes each position from the rows' numbers and checked indices."""
        a, b = inputs[0].index, inputs[-1].index
        if step.op == "check_range" and not inputs[0].placed:
            return Index(0, _whole(step.attributes["low"]), _whole(step.attributes["high"]) - 1)
        if step.op in ("check_range", "identity") or (step.op == "remainder" and (a, b) == _ROW_MODULO_COUNT):
            return a
        if b is None:
            return None
        is_number = b.low == b.high and not (b.slope or b.period)
        if step.op == "remainder" and is_number and b.low > 0 and not inputs[0].placed:
            return Index(0, 0, b.low - 1)
        if step.op == "multiply" and b[:3] == (0, 0, 0) and not inputs[0].placed:
            return b
        if step.op == "multiply" and a is not None and is_number and b.low > 0:
            return Index(*[number * b.low for number in a])
        if step.op == "add" and a is not None:
            return Index(a.slope + b.slope, a.low + b.low, a.high + b.high, math.gcd(a.period, b.period))
        return None

    def _gather_rows(self, step: Step, table: Rows, positions: Rows) -> Rows:
        index, run = positions.index, table.run
        if not (index and index.slope == run and index.low >= 0 and index.high < run and index.period % run == 0):
            raise Unproven(step)
        return replace(table, run=positions.run, random=table.random or positions.random, index=None)

    def _reshaped(self, step: Step, rows: Rows) -> Rows:
        """The elements of a row lie in runs of one length before and after."""
        (source,), axes = step.inputs, axes_of_rows(step)
        if len(axes) == 1:
            length = (rows.run or 1) * math.prod(source.shape[axes_of_rows(source)[0] + 1 :])
            run, rest = divmod(length, math.prod(step.shape[axes[0] + 1 :]) or 1)
            if run and not rest and _whole(step.shape[axes[0]]) % (run * self.count) == 0:
                return replace(rows, run=run)
        return Rows(placed=rows.placed) if rows.placed else replace(rows, mixed=step)

    def _loop(self, step: Step, inputs: list[Rows], body: Merged, carried: int, length: Any, **_: Any) -> Any:
        if varies(length):
            return Rows(mixed=step)
        given = [replace(rows, index=None) for rows in inputs]
        while True:
            of = self.follow(body, given)
            following = [_combined([rows, of(y)]) for rows, y in zip(given, body.outputs)]
            if any(of(y).run not in (None, rows.run) for rows, y in zip(following, body.outputs)):
                raise Unproven(step)
            if following == given[:carried]:
                return [*following, *map(of, body.inputs[:carried] + body.steps)]
            given[:carried] = following


_ROW_MODULO_COUNT = Index(1, 0, 0), Index(0, 0, 0, 1)


def _combined(inputs: Sequence[Rows]) -> Rows:
    return Rows(
        next((x.run for x in inputs if x.run is not None), None),
        next((x.mixed for x in inputs if x.mixed), None),
        next((x.placed for x in inputs if x.placed), None),
        any(x.random for x in inputs),
    )


def _keeps_rows_apart(step: Step) -> bool:
    """For a step whose result has one axis of rows: whether it leaves that axis of its inputs as it is."""
    (axis,), attributes, first = axes_of_rows(step), step.attributes, step.inputs[0]
    if step.symbol.op.family in _SAME_PLACES or step.op in ("reshape", "transpose", "broadcast", "gather"):
        return True
    if step.symbol.op.family == "reduction":
        return not set(axes_of_rows(first)) & set(attributes["axes"])
    if step.op == "contract":
        labels = attributes["labels"]
        return all(own[place] == labels[2][axis] for x, own in zip(step.inputs, labels) for place in axes_of_rows(x))
    if step.op in ("slice", "embed", "update"):
        starts, whole = attributes["starts"], all(np.all(x.shape[axis] == step.shape[axis]) for x in step.inputs)
        return whole and not varies(*starts) and (starts[axis], attributes["steps"][axis]) == (0, 1)
    if step.op in ("concatenate", "cumsum", "argsort"):
        return bool(axis != attributes["axis"] % len(step.shape))
    if step.op == "ranked":
        return axis < len(step.shape) - 1
    if step.op in ("windows", "overlap_add"):
        return axis < min(len(first.shape), len(step.shape)) - len(attributes["strides"])
    if step.op in _ON_MATRICES:
        return all(place < len(x.shape) - 2 for x in step.inputs for place in axes_of_rows(x))
    raise Unproven(step)
