"""Building a loop in which only the recurrence runs row by row. The rest runs around it, for all rows at once."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tinygrad_de.engine.dispatch import apply, pick
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.contraction import CONTRACT
from tinygrad_de.ops.elementwise import ADD, IDENTITY
from tinygrad_de.ops.indexing import SCATTER
from tinygrad_de.ops.movement import BROADCAST, CONCATENATE, PICK, RESHAPE, TRANSPOSE, WINDOWS
from tinygrad_de.ops.reduction import SUM
from tinygrad_de.programs.capture import dependents
from tinygrad_de.programs.leaves import zeros
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import apply_step, replay
from tinygrad_de.programs.saving import is_linear
from tinygrad_de.transforms.batching import repeated, replay_batched, with_new_label

MAX_STACKED_BYTES = 1 << 26
"""Work stays inside the loop if moving it out would make an array larger than this. Long loops then stay small."""

_VIEWS = (IDENTITY, RESHAPE, TRANSPOSE, BROADCAST, WINDOWS)


def rows_of(x: Tensor) -> Iterator[Tensor]:
    """`iter(x)`, by quarters: each row's gradient is as large as what it was cut from, so direct cuts cost length²."""
    if len(x) <= 8 or not x.requires_grad:
        return iter(x)
    quarter = -(-len(x) // 4)
    return (row for start in range(0, len(x), quarter) for row in rows_of(x[start : start + quarter]))


def each_row(sequences: Sequence[Tensor], length: int, reverse: bool) -> list[Sequence[Tensor]]:
    """The sequences' rows, in the order in which a loop takes them."""
    rows: list[Sequence[Tensor]] = list(zip(*map(rows_of, sequences))) if sequences else [()] * length
    return rows[::-1] if reverse else rows


def unroll(
    inputs: Sequence[Tensor],
    wanted: Sequence[Symbol],
    body: Program,
    carried: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> list[Tensor]:
    """What the loop primitive means, as a Python loop: the final carried values, then the `wanted` ones stacked."""
    program, carry = Program(body.inputs, body.steps, [*body.outputs, *wanted]), inputs[:carried]
    collected = []
    for row in each_row(inputs[carried : carried + scanned], length, reverse):
        outputs = replay(program, [*carry, *row, *inputs[carried + scanned :]])
        carry = outputs[:carried]
        collected.append([apply(RESHAPE, y, shape=(1, *y.shape)) for y in outputs[carried:]])
    columns = zip(*(collected[::-1] if reverse else collected))
    return [*carry, *[apply(CONCATENATE, *column, axis=0) for column in columns]]


def reached(
    body: Program, carried: int, flags: Sequence[bool], through: Callable[[Symbol], bool] | None = None
) -> set[Symbol]:
    """The `dependents` of a body's flagged inputs, over any number of rows."""
    sources = {x for x, flag in zip(body.inputs, flags) if flag}
    while True:
        found = dependents(body, sources, through)
        more = {x for x, y in zip(body.inputs[:carried], body.outputs) if y in found} - sources
        if not more:
            return found
        sources |= more


def _standalone(program: Program) -> Program:
    """A copy whose inputs are placeholders. The original's may be steps of a larger program, and keep it alive."""
    copies = {x: x.trace.placeholder(x, x.device) for x in program.inputs}
    for step in program.steps:
        copies[step] = copy.copy(step)
        copies[step].inputs = tuple([copies[x] for x in step.inputs])
    return Program(*[[copies[x] for x in group] for group in (program.inputs, program.steps, program.outputs)])


class _Splitter:
    """Decides where each step of a body runs, and runs those that are outside the loop.

    Attributes:
        known: The values that exist outside: stacked by row if their symbol is in `varying`, else the one value.
        inside: The steps that stay in the loop.
    """

    def __init__(self, body: Program, carried: int, scanned: int, others: Sequence[Tensor], length: int) -> None:
        self.body, self.length = body, length
        self.state, self.updates = body.inputs[:carried], body.outputs[:carried]
        self.known = dict(zip(body.inputs[carried:], others, strict=True))
        self.varying = dependents(body, body.inputs[: carried + scanned])
        self.inside: set[Symbol] = set()
        self.picks: dict[Symbol, list[Symbol]] = {}
        for step in body.steps:
            if step.op is PICK:
                self.picks.setdefault(step.inputs[0], []).append(step)

    def steps_for(self, targets: Iterable[Symbol], given: Iterable[Symbol] = ()) -> list[Symbol]:
        """What is still to compute for the targets. A step with several results goes with all its picks."""
        steps = Program.between([*self.known, *self.state, *given], targets).steps
        return sorted({*steps, *[x for step in steps for x in self.picks.get(step, ())]}, key=lambda step: step.order)

    def evaluate(self, targets: Iterable[Symbol]) -> None:
        """Compute the targets from known values, for all rows at once."""
        steps = self.steps_for([y for y in targets if not y.parts])
        inputs, outputs = list(self.known), [step for step in steps if not step.parts]
        flags = [x in self.varying for x in inputs]
        values, batched = replay_batched(Program(inputs, steps, outputs), [*self.known.values()], flags, self.length)
        for symbol, value, flag in zip(outputs, values, batched):
            self.known[symbol] = value if flag or symbol not in self.varying else repeated(value, self.length)

    def fits(self, symbol: Symbol) -> bool:
        size = self.length * symbol.size * symbol.dtype.itemsize
        return size <= MAX_STACKED_BYTES or symbol in self.known or (symbol.op in _VIEWS and symbol not in self.state)

    def run_before(self) -> None:
        """Run the steps that are the same for all rows, and the contractions that do not depend on the carry."""
        steps, checks = self.body.steps, [step for step in self.body.steps if step.op.family == "check"]
        self.evaluate(step for step in steps if step not in self.varying)
        too_large = [step for step in steps if step in self.varying and not self.fits(step)]
        held_back = dependents(self.body, self.state + too_large)
        self.evaluate(step for step in steps if step.op is CONTRACT and step not in held_back)
        self.keep_inside(self.updates + checks)

    def keep_inside(self, targets: Iterable[Symbol]) -> None:
        self.inside.update(self.steps_for(targets, self.inside))

    def after(self, targets: Sequence[Symbol]) -> tuple[list[Symbol], list[Symbol]]:
        """The values that the loop must stack for the targets, and the steps that follow. Views are made anew."""
        stops = {step for step in self.inside if step.op not in _VIEWS}.union(self.state)
        steps = self.steps_for(targets, stops)
        used = dict.fromkeys([*targets, *[x for step in steps for x in step.inputs]])
        return [x for x in used if x in stops], steps

    def fits_after(self, targets: Sequence[Symbol]) -> bool:
        return all(self.fits(symbol) for group in self.after(targets) for symbol in group)

    def _sums_rows(self, step: Symbol) -> bool:
        return step.op in (CONTRACT, SCATTER) and self.varying.issuperset(step.inputs)

    def plan_sum(self, total: Symbol) -> tuple[Program, list[Symbol]]:
        """Push a sum over rows back through linear steps, and into the contractions and scatters before them.

        Returns those steps as a program whose inputs are summed plainly, and all the values that it needs stacked.
        """
        steps = [step for step in self.steps_for([total], self.inside) if step.recorded]
        movable = {step for step in steps if is_linear(step) or self._sums_rows(step)}
        plain: dict[Symbol, None] = {}
        pushed, waiting = set(), [total]
        while waiting:
            symbol = waiting.pop()
            if symbol not in movable:
                plain[symbol] = None
            elif symbol not in pushed:
                pushed.add(symbol)
                waiting.extend(symbol.inputs if is_linear(symbol) else ())
        program = Program(list(plain), [step for step in steps if step in pushed], [total])
        return program, [*plain, *[x for step in program.steps if self._sums_rows(step) for x in step.inputs]]

    def stacked(self, symbol: Symbol) -> Tensor:
        return self.known[symbol] if symbol in self.varying else repeated(self.known[symbol], self.length)

    def run_sum(self, plan: Program) -> Tensor:
        totals = {x: apply(SUM, self.stacked(x), axes=(0,), keepdims=False) for x in plan.inputs}
        for step in plan.steps:
            if is_linear(step):
                totals[step] = apply_step(step, [totals[x] for x in step.inputs])
            elif step.op is SCATTER:
                totals[step] = apply_step(step, [self.known[x] for x in step.inputs])
            else:
                labels = with_new_label(step.attributes["labels"], (True, True, False))
                totals[step] = apply(CONTRACT, *[self.known[x] for x in step.inputs], labels=labels)
        return totals[plan.outputs[0]]

    def accumulate(self, total: Symbol) -> int:
        """Sum over the rows in one more carried value, and return its position."""
        with using(recording=True):
            running = total.trace.placeholder(total, total.device)
            update = Symbol(total.trace, ADD, (running, total), {}, total, total.device)
        self.state.append(running)
        self.updates.append(update)
        self.keep_inside([update])
        return len(self.state) - 1

    def run_loop(self, op: Primitive, carry: Sequence[Tensor], wanted: Sequence[Symbol], reverse: bool) -> list[Tensor]:
        """Run the recurrence, note the `wanted` values, and return the final carry."""
        steps, carried = sorted(self.inside, key=lambda step: step.order), len(self.state)
        if not steps and not carried:
            return []
        used = {x for step in steps for x in step.inputs}.union(self.updates)
        rows = [x for x in self.known if x in used and x in self.varying]
        others = rows + [x for x in self.known if x in used and x not in self.varying]
        inputs = [*carry, *map(zeros, self.state[len(carry) :]), *[self.known[x] for x in others]]
        body = Program(self.state + others, steps, self.updates)
        attributes: dict[str, Any] = {
            "carried": carried,
            "scanned": len(rows),
            "length": self.length,
            "reverse": reverse,
        }
        # The primitive stacks every value unless it is compiled, and cannot span devices.
        if current_mode().trace is None or len({x.device for x in body.inputs + steps}) > 1:
            results = unroll(inputs, wanted, body, **attributes)
        else:
            loop = apply(op, *inputs, body=_standalone(body), **attributes)
            positions = {symbol: position for position, symbol in enumerate(self.state + steps, carried)}
            results = [pick(loop, position) for position in [*range(carried), *map(positions.__getitem__, wanted)]]
        self.known.update(zip(wanted, results[carried:]))
        return results[:carried]


def split_loop(
    op: Primitive,
    body: Program,
    carry: Sequence[Tensor],
    sequences: Sequence[Tensor],
    constants: Sequence[Tensor],
    length: int,
    reverse: bool,
    summed: int = 0,
) -> list[Tensor]:
    """Run `body` on `length` rows, at least one, by the loop primitive `op`.

    The body takes a carry, a row of each sequence and the constants.
    Its first outputs are the next carry, and the result has the final one in their place. Its last `summed` outputs
    come back summed over the rows, and those in between stacked.
    """
    splitter = _Splitter(body, len(carry), len(sequences), [*sequences, *constants], length)
    splitter.run_before()
    first_sum = len(body.outputs) - summed
    stacked, totals = body.outputs[len(carry) : first_sum], body.outputs[first_sum:]
    for y in stacked:
        if not splitter.fits_after([y]):
            splitter.keep_inside([y])
    running = {y: splitter.accumulate(y) for y in totals if not splitter.fits_after(splitter.plan_sum(y)[1])}
    plans = {y: splitter.plan_sum(y) for y in totals if y not in running}
    targets = [*stacked, *[x for _, needs in plans.values() for x in needs]]
    finals = splitter.run_loop(op, carry, splitter.after(targets)[0], reverse)
    splitter.evaluate(targets)
    sums = [finals[running[y]] if y in running else splitter.run_sum(plans[y][0]) for y in totals]
    return [*finals[: len(carry)], *map(splitter.stacked, stacked), *sums]
