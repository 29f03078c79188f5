"""Computing a huge intermediate a block of rows at a time, and again when it is needed again, so it is never stored.

Such are the scores of attention that is written out as products and a softmax, and the distances between all pairs
of points. They grow out of small arrays, and are reduced to small arrays again, which are called sinks here.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from tinygrad_de.compiler.batches import links, spread
from tinygrad_de.compiler.plan import REDUCTIONS
from tinygrad_de.compiler.rewriting import Rewriter
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import PRIMITIVES
from tinygrad_de.ops.contraction import CONTRACT
from tinygrad_de.ops.elementwise import EQUAL
from tinygrad_de.ops.movement import BROADCAST, CONCATENATE, RESHAPE, TRANSPOSE
from tinygrad_de.ops.reduction import MAX, MIN
from tinygrad_de.programs.program import Program

HUGE = 1 << 23
_GROWTH = 8
_MOST_TERMS = 128  # A product of more terms is too dear to compute twice.
_MOST_SINKS = 8
_BLOCK, _MOST_BLOCKS = 1 << 20, 64

Cut = tuple[list[int | None], int | None]
"""The axis along which each input of a step is cut, and that of its result. None means that it has no such axis."""


def grows(step: Symbol) -> bool:
    if step.size < HUGE or any(x.size * _GROWTH > step.size for x in step.inputs):
        return False
    if step.op is not CONTRACT:
        return step.op is BROADCAST or step.op.family == "elementwise"
    own, _, result = step.attributes["labels"]
    return math.prod(size for label, size in zip(own, step.inputs[0].shape) if label not in result) <= _MOST_TERMS


def _regions(program: Program, users: dict[Symbol, list[Symbol]]) -> Iterator[set[Symbol]]:
    """Connected huge steps, with the small ones, such as a row's maximum, that lie between them and serve no others."""
    members: set[Symbol] = set()
    near: set[Symbol] = set()
    for step in program.steps:
        follows = not (members.isdisjoint(step.inputs) and near.isdisjoint(step.inputs))
        if grows(step) or (step.size >= HUGE and not members.isdisjoint(step.inputs)):
            members.add(step)
        elif follows and (step.op.family in ("elementwise", "reduction") or step.op in (RESHAPE, BROADCAST)):
            near.add(step)
    for step in reversed(program.steps):
        if step in near and step.size > 1 and step not in program.outputs and members.issuperset(users[step]):
            members.add(step)
    for first in program.steps:
        region, waiting = set[Symbol](), [first]
        while waiting:
            if (step := waiting.pop()) in members:
                members.remove(step)
                region.add(step)
                waiting += [*step.inputs, *[x for user in users[step] for x in (user, *user.inputs)]]
        if region and region.isdisjoint(program.outputs):
            yield region


def _cut(step: Symbol, axes: dict[Symbol, int]) -> Cut | None:
    """How a step runs on a block, given the axes of the region's members. None if it mixes the blocks."""
    position = next((position for position, x in enumerate(step.inputs) if x in axes), None)
    if step.op is CONTRACT:
        labels = step.attributes["labels"]
        label = labels[2][axes[step]] if position is None else labels[position][axes[step.inputs[position]]]
        *inputs, result = (own.index(label) if label in own else None for own in labels)
    elif step.op.family in ("elementwise", "reduction") or step.op in (RESHAPE, BROADCAST, TRANSPOSE):
        pairs = {source: target for source, (_, target) in links(step)}
        first = None if position is None else step.inputs[position]
        result = axes[step] if first is None else pairs.get((first, axes[first]))
        if result is None and step.op.family != "reduction":
            return None
        sources = {x: axis for (x, axis), target in pairs.items() if target == result}
        inputs = [axes[x] if result is None else sources.get(x) for x in step.inputs]
    else:
        return None
    if step.op is not BROADCAST and set(inputs) == {None}:
        return None
    agree = all(axes.get(x, axis) == axis for x, axis in zip((*step.inputs, step), (*inputs, result)))
    return (inputs, result) if agree else None


def _may_repeat(region: set[Symbol], sinks: set[Symbol], users: dict[Symbol, list[Symbol]]) -> bool:
    """Whether computing the region again for each sink is cheap enough, and safe."""
    # A maximum's gradient goes to the terms that equal it, and a product may round differently the second time.
    if any(sink.op in (MAX, MIN) for sink in sinks) and any(x.op is EQUAL and x.size >= HUGE for x in region):
        return False
    served = {sink: {sink} for sink in sinks}
    for step in sorted(region, key=lambda step: -step.order):
        served[step] = set().union(*[served[user] for user in users[step]])
    return all(len(served[x]) <= _MOST_SINKS for x in region if x.dtype.kind == "f" and x.op is not BROADCAST)


class Blocking:
    """Sinks wait until one of them is needed, so that they share their blocks."""

    def __init__(self, program: Program) -> None:
        users: defaultdict[Symbol, list[Symbol]] = defaultdict(list)
        for step in program.steps:
            for x in step.inputs:
                users[x].append(step)
        self.cuts: dict[Symbol, Cut] = {}
        self.blocks: dict[Symbol, list[range]] = {}
        self.members: set[Symbol] = set()
        self.waiting: list[Symbol] = []
        for region in _regions(program, users):
            sinks = {user for step in region for user in users[step]} - region
            if _may_repeat(region, sinks, users):
                self._plan(region, sinks)

    def _plan(self, region: set[Symbol], sinks: set[Symbol]) -> None:
        first = min(region, key=lambda step: (-step.size, step.order))
        pairs = [pair for step in region for pair in links(step) if pair[0][0] in region]
        for axis, size in sorted(enumerate(first.shape), key=lambda pair: -pair[1]):
            axes = spread(pairs, first, axis)
            if size > 1 and axes is not None and len(axes) == len(region):
                cuts = {step: cut for step in region | sinks if (cut := _cut(step, axes))}
                if len(cuts) == len(region) + len(sinks):
                    rows = math.ceil(size / min(first.size // _BLOCK, _MOST_BLOCKS))
                    blocks = [range(start, min(start + rows, size)) for start in range(0, size, rows)]
                    self.cuts |= cuts
                    self.blocks |= dict.fromkeys(cuts, blocks)
                    self.members |= region
                    return

    def apply(self, new: Rewriter) -> Program:
        for step in new.program.steps:
            if any(x in self.waiting for x in step.inputs):
                self._compute_sinks(new)
            if step not in self.cuts:
                new.keep(step)
            elif step not in self.members:
                self.waiting.append(step)
        self._compute_sinks(new)
        return new.result()

    def _compute_sinks(self, new: Rewriter) -> None:
        while self.waiting:
            blocks = self.blocks[self.waiting[0]]
            sinks = [sink for sink in self.waiting if self.blocks[sink] is blocks]
            self.waiting = [sink for sink in self.waiting if sink not in sinks]
            steps = Program.between(new.new, sinks).steps
            pieces: dict[Symbol, list[Symbol]] = {sink: [] for sink in sinks}
            for rows in blocks:
                made = self._block(new, steps, rows)
                for sink, own in pieces.items():
                    new.step, combine = sink, PRIMITIVES[REDUCTIONS.get(sink.op.name, "add")]
                    summed = own and self.cuts[sink][1] is None
                    own.append(new.make(combine, own.pop(), made[sink]) if summed else made[sink])
            for sink, own in pieces.items():
                new.step, axis = sink, self.cuts[sink][1]
                new.new[sink] = own[0] if axis is None else new.make(CONCATENATE, *own, axis=axis)

    def _block(self, new: Rewriter, steps: list[Symbol], rows: range) -> dict[Symbol, Symbol]:
        made: dict[Symbol, Symbol] = {}
        for step in steps:
            new.step, (axes, axis), attributes = step, self.cuts[step], dict(step.attributes)
            inputs = [made.get(x) or _rows_of(new, new.new[x], own, rows) for x, own in zip(step.inputs, axes)]
            if "shape" in attributes and axis is not None:
                attributes["shape"] = (*step.shape[:axis], len(rows), *step.shape[axis + 1 :])
            made[step] = new.make(step.op, *inputs, **attributes)
        return made


def _rows_of(new: Rewriter, x: Symbol, axis: int | None, rows: range) -> Symbol:
    if axis is None:
        return x
    after = x.shape[axis + 1 :]
    return new.framed(x, (rows.start, *[0] * len(after)), (len(rows), *after))
