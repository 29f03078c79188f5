"""What rewrites share: making the steps of a new program from those of an old one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

from tinygrad_de.compiler.simplify import can_fail, copy_of
from tinygrad_de.engine.graph import next_order
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Primitive, Shape
from tinygrad_de.ops.movement import EMBED, SLICE, TRANSPOSE
from tinygrad_de.programs.program import Program

Rule: TypeAlias = Callable[["Rewriter", Symbol], "Symbol | None"]
"""Given a step of the old program, it makes a new one with the same value, or declines with None."""


class Rewriter:
    """Makes the steps of a new program.

    Attributes:
        new: For each symbol of the old program so far, the one that takes its place.
        uses: How often the old program uses each symbol.
        step: The old step that is being rewritten.
    """

    step: Symbol

    def __init__(self, program: Program, originals: dict[Symbol, Symbol]) -> None:
        self.program, self.originals, self.new = program, originals, {x: x for x in program.inputs}
        self.uses = Counter([*[x for step in program.steps for x in step.inputs], *program.outputs])

    def apply(self, rule: Rule) -> Program:
        for step in self.program.steps:
            self.step = step
            if made := rule(self, step):
                self.new[step] = made
            else:
                self.keep(step)
        return self.result()

    def keep(self, step: Symbol) -> None:
        self.step = step
        self.new[step] = self.like(step, *[self.new[x] for x in step.inputs])

    def result(self) -> Program:
        checks = [self.new[step] for step in self.program.steps if can_fail(step)]
        return Program.between(self.program.inputs, [self.new[y] for y in self.program.outputs], checks)

    def like(self, step: Symbol, *inputs: Symbol) -> Symbol:
        """An old step, on new inputs of the same shapes."""
        made = copy_of(step)
        made.inputs, made.order = inputs, next_order()
        self.originals[made] = self.originals[step]
        return made

    def make(self, op: Primitive, *inputs: Symbol, **attributes: Any) -> Symbol:
        """A new step, which profiles and drawings count as a part of the one that is being rewritten."""
        made = self.like(self.step, *inputs)
        made.op, made.attributes = op, attributes
        made.shape, made.dtype = op.infer(*inputs, **attributes)
        return made

    def arranged(self, x: Symbol, labels: Shape, wanted: Shape) -> Symbol:
        return x if labels == wanted else self.make(TRANSPOSE, x, axes=tuple(map(labels.index, wanted)))

    def framed(self, x: Symbol, starts: Shape, sizes: Shape) -> Symbol:
        """The box of `sizes` that begins at `starts` on the last axes of x. Where it lies outside x, it holds zeros."""
        lead, ones = len(x.shape) - len(sizes), (1,) * len(x.shape)
        starts, sizes = (0,) * lead + starts, x.shape[:lead] + sizes
        if sizes == x.shape and not any(starts):
            return x
        if x.op is EMBED and x.attributes["steps"] == ones and _covers(x.shape, starts, sizes):  # Pad only once.
            x, starts = x.inputs[0], tuple(start - own for start, own in zip(starts, x.attributes["starts"]))
        firsts = tuple(max(start, 0) for start in starts)
        kept = tuple(min(n, start + size) - first for n, start, size, first in zip(x.shape, starts, sizes, firsts))
        if kept != x.shape:
            x = self.make(SLICE, x, starts=firsts, steps=ones, shape=kept)
        if kept != sizes:
            x = self.make(EMBED, x, starts=tuple(max(-start, 0) for start in starts), steps=ones, shape=sizes)
        return x


def _covers(shape: Shape, starts: Shape, sizes: Shape) -> bool:
    return all(start <= 0 and start + size >= n for n, start, size in zip(shape, starts, sizes))
