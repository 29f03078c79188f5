"""A function's value on all examples, from parts that are not kept.

Most losses and metrics reduce each example's own numbers by sums and extremes, and then work on those few totals, as
perplexity, a masked mean and F1 do. The totals of parts combine exactly, and the rest is computed once at the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.programs.capture import Captured
from tinygrad_de.programs.merging import Merged, OtherSteps, Step, merge_captured
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import replay
from tinygrad_de.programs.rows import RowFollower, Rows, Unproven, axes_of_rows
from tinygrad_de.programs.sizes import for_any_size
from tinygrad_de.training.means import keeps_state, tensors_in, traced
from tinygrad_de.training.tasks import Loss

_COMBINATIONS: dict[str, Any] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class Totals(NamedTuple):
    """`rest` computes the value from the totals and `closure`. `kinds` says how each total combines."""

    kinds: list[str]
    values: list[np.ndarray]
    rest: Program
    closure: list[Tensor]

    def _outline(self) -> Any:
        steps = [(step.op, step.shape, step.attributes) for step in self.rest.steps]
        return self.kinds, [x.shape for x in self.values], steps, [x.tolist() for x in self.closure]

    def joined(self, other: Totals) -> Totals | None:
        if self._outline() != other._outline():
            return None
        values = [_COMBINATIONS[kind](*pair) for kind, *pair in zip(self.kinds, self.values, other.values)]
        return self._replace(values=values)

    def value(self) -> float:
        totals = [Tensor(value, dtype=x.dtype, device=x.device) for value, x in zip(self.values, self.rest.inputs)]
        return float(replay(self.rest, [*totals, *self.closure])[0])


def totals_of(measure: Loss, pair: Any, known: dict[Any, Any]) -> Totals | None:
    """The totals of `(output, target)`, if the function's trace proves that it works from such.

    `known` remembers the proofs by shape.
    """
    arguments = tensors_in(pair)
    counts, kind = {x.shape[:1] for x in arguments}, tuple([(x.shape, x.dtype) for x in arguments])
    if len(counts) != 1 or counts == {()}:
        return None
    # A lone row takes short cuts, so it is traced as two copies of itself.
    copies = 2 if len(arguments[0]) == 1 else 1
    if kind not in known:
        known[kind] = _proof(measure, pair, copies * len(arguments[0]))
    if known[kind] is None:
        return None
    captured, ends = known[kind]
    return _split(captured, ends, [x[[0, 0]] for x in arguments] if copies > 1 else arguments, copies)


def _proof(measure: Loss, pair: Any, count: int) -> tuple[Captured, list[Step]] | None:
    with for_any_size():
        first, second = (traced(measure, pair, rows) for rows in (count, 2 * count))
    if first is not None and second is not None and not keeps_state(first):
        with suppress(OtherSteps, Unproven):
            ends = _ends(merge_captured([first, second], len(tensors_in(pair))), count)
            return None if ends is None else (first, ends)
    return None


def _ends(merged: Merged, count: int) -> list[Step] | None:
    """The reductions over rows, and the counts of rows, from which the result is computed with no rows left."""
    of = RowFollower(count).follow(merged, [Rows(1)] * len(merged.inputs))
    ends, seen, waiting = [], set(), merged.outputs[:1]
    while waiting:
        if (step := waiting.pop()) in seen:
            continue
        seen.add(step)
        if step.op in _COMBINATIONS and axes_of_rows(step.inputs[0]) and not axes_of_rows(step):
            rows = of(step.inputs[0])
            if rows.mixed or rows.placed or rows.random:
                return None
            ends.append(step)
        elif step.op == "constant" and of(step).placed:
            once, twice = step.attributes["values"]
            if once.ndim or not np.isclose(2 * once, twice, rtol=1e-6, atol=0):
                return None
            ends.append(step)
        elif axes_of_rows(step):
            return None
        else:
            waiting += step.inputs
    return ends


def _split(captured: Captured, ends: Sequence[Step], arguments: list[Tensor], copies: int) -> Totals:
    program, symbols = captured.program, [step.symbol for step in ends]
    outside: dict[Symbol, Tensor] = dict(zip(program.inputs[len(arguments) :], captured.closure))
    found = replay(Program.between(program.inputs, symbols), [*arguments, *captured.closure])
    kinds = [step.op if step.op in _COMBINATIONS else "sum" for step in ends]
    values = [x.numpy().astype(float) / (copies if kind == "sum" else 1) for x, kind in zip(found, kinds)]
    rest = Program.between([*symbols, *outside], program.outputs[:1])
    used = {x for step in rest.steps for x in step.inputs} | set(rest.outputs)
    outside = {symbol: x for symbol, x in outside.items() if symbol in used and symbol not in symbols}
    return Totals(kinds, values, Program([*symbols, *outside], rest.steps, rest.outputs), list(outside.values()))
