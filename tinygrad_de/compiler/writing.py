"""Lowering writes to part of a tensor. Where nothing needs the old values any more, they happen in the same buffer."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from tinygrad_de.compiler.drafts import Draft, Store
from tinygrad_de.compiler.expressions import Value, View, dense_strides, sliced
from tinygrad_de.compiler.scattering import scaled
from tinygrad_de.compiler.simplify import can_fail
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Shape
from tinygrad_de.ops.indexing import GATHER
from tinygrad_de.ops.movement import SLICE
from tinygrad_de.programs.program import Program

if TYPE_CHECKING:
    from tinygrad_de.compiler.workspace import Workspace


def overwritable(program: Program, state: Collection[Symbol]) -> set[Symbol]:
    """The values whose last use is a write, and whose other uses take parts that can be copied out before it.

    `state` holds the inputs that the program replaces. They may change only once nothing can fail any more.
    """
    found: set[Symbol] = set()
    if not any(step.op.overwrite for step in program.steps):
        return found
    needed_whole, needed_later, may_fail = set(program.outputs), set[Symbol](), False
    for step in reversed(program.steps):
        first, others = step.inputs[:1], step.inputs[1:]
        needed_whole.update(others)
        if step.op.overwrite is None:
            needed_whole.update(() if step.op in (SLICE, GATHER) else first)
        elif first[0] in needed_later:
            needed_whole.update(first)
        elif first[0].op.overwrite is not None or (first[0] in state and not may_fail):
            found.update(first)
        needed_later.update(first)
        may_fail = may_fail or step.op.family in ("host", "transfer", "loop") or can_fail(step)
    return found - needed_whole


def lower_write(work: Workspace, step: Symbol, x: Symbol, part: Symbol, *positions: Symbol, **place: Shape) -> Value:
    value, whole = work.value(part), work.value(x).view
    if x not in work.overwritable or whole is None or whole.strides != dense_strides(x.shape):
        whole = work.timeline.store(work.value(x), step.device, range(len(x.shape))).view
        assert whole is not None
    if positions:
        shift = scaled(work.value(positions[0]).expression, x.size, 1)
        store = Store(View(whole.buffer, whole.offset, (0,) * len(part.shape)), value.expression, None, shift)
    else:
        store = Store(sliced(whole, place["starts"], place["steps"], part.shape), value.expression)
    colliding = frozenset(range(len(part.shape)) if positions else ())
    work.timeline.add(Draft(part.shape, [store], step.device, colliding=colliding, origins=[step]))
    return Value.of(whole, step.shape)
