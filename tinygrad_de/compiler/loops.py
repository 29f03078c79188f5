"""Lowering `scan`. The body is planned once: it overwrites the carried values, and writes picked results row by row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from tinygrad_de.compiler.batches import batch_axes, with_batch
from tinygrad_de.compiler.drafts import Draft, Store
from tinygrad_de.compiler.expressions import Buffer, Value, View, dense_strides, order_of
from tinygrad_de.compiler.plan import Loop, Plan
from tinygrad_de.compiler.simplify import simplify
from tinygrad_de.compiler.workspace import Workspace
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Shape
from tinygrad_de.programs.program import Program

_WIDEST_CPU_VECTOR = 64
_CACHED_BYTES = 512 * 1024
_CLASHING_ROW, _GAP = 128, 16
_WORTH_SHARING = 200_000


def lower_loop(
    work: Workspace,
    step: Symbol,
    *inputs: Symbol,
    body: Program,
    carried: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> dict[int, Value]:
    picked = sorted({user.attributes["index"] for user in work.users[step]} - set(range(carried)))
    each_step = body.inputs[:carried] + body.steps
    program = simplify(Program(body.inputs, body.steps, body.outputs + [each_step[i - carried] for i in picked]))[0]
    outer = [work.view(x) for x in inputs[carried:]]
    axes = _shared_batch(work, program, carried, scanned, length)
    cuts = _cuts(program.inputs[0].shape[0]) if axes else [0, 0]
    # Each thread's rows must be one block of memory.
    fixed = {
        i: (axes[x], *[a for a in range(len(x.shape)) if a != axes[x]]) for i, x in enumerate(program.outputs) if axes
    }

    def lower_body(size: int, orders: Sequence[Shape], in_place: Mapping[int, int], trial: bool) -> Workspace:
        part = with_batch(program, axes, size)
        views = [_dense(x, order) for x, order in zip(part.inputs, orders)]
        views += [View(_like(v), 0, v.strides[1:] if i < scanned else v.strides) for i, v in enumerate(outer)]
        invariant = part.inputs[carried + scanned :] if trial else ()
        return type(work)(part, views, in_place, work.vector_bytes, fixed, invariant, work.habits)

    # A trial shows how the body would like to lay out what it carries, and its constants.
    starts = [fixed.get(i) or work.habits.order_for(work.value(x)) for i, x in enumerate(inputs[:carried])]
    trial = lower_body(cuts[1], starts, {}, trial=True)
    orders = [
        fixed.get(i) or work.habits.order_for(trial.value(x)) for i, x in enumerate(trial.program.outputs[:carried])
    ]
    for (symbol, _), copy in trial.repacked.items():
        if symbol in trial.invariant:
            position = trial.program.inputs.index(symbol)
            outer[position - carried] = _spaced_copy(
                work, inputs[position], order_of(copy.shape, copy.large_views()[0])
            )
    plans: dict[int, tuple[Plan, list[View]]] = {
        size: lower_body(size, orders, {i: i for i in range(carried)}, trial=False).finish()
        for size in dict.fromkeys(stop - start for start, stop in itertools.pairwise(cuts))
    }

    state = [_copy(work, x, order) for x, order in zip(inputs, orders)]
    stacks = []
    for position, (x, row) in enumerate(zip(program.outputs[carried:], plans[cuts[1]][1]), carried):
        strides = dense_strides(x.shape, fixed.get(position) or order_of(x.shape, row))
        stacks.append(View(Buffer(x.dtype, x.size * length, x.device), 0, (x.size, *strides)))
    symbols = program.inputs + program.outputs[carried:]
    by_row = [False] * carried + [i < scanned for i in range(len(outer))] + [True] * len(stacks)
    for start, stop in itertools.pairwise(cuts):
        bindings = []
        for symbol, (buffer, offset, strides), has_rows in zip(symbols, state + outer + stacks, by_row):
            assert buffer is not None
            offset += start * strides[axes[symbol] + has_rows] if symbol in axes else 0
            stride = strides[0] if has_rows else 0
            bindings.append((buffer, offset + (length - 1) * stride, -stride) if reverse else (buffer, offset, stride))
        loop = Loop(step, plans[stop - start][0], length, bindings, alongside=start > 0)
        work.timeline.add_call(loop, [view.buffer for view in state + stacks if view.buffer])
    indices = [*range(carried), *picked]
    return {index: Value.of(view, step.parts[index].shape) for index, view in zip(indices, state + stacks)}


def _shared_batch(work: Workspace, program: Program, carried: int, scanned: int, length: int) -> dict[Symbol, int]:
    """The batch axes, if threads should each run the whole loop on some of the batch, and never wait for each other.

    That pays while the weights fit in each core's cache. It depends on shapes alone, so results do not vary with the
    number of threads.
    """
    first = program.inputs[0] if carried else None
    if work.vector_bytes > _WIDEST_CPU_VECTOR or first is None or not first.shape or first.shape[0] < 16:
        return {}
    axes = batch_axes(program, first) or {}
    weights = sum(x.size * x.dtype.itemsize for x in program.inputs[carried + scanned :] if x not in axes)
    everywhere = all(x in axes and x.size for x in program.inputs[:carried] + program.outputs)
    if not everywhere or any(axes[x] != axes[y] for x, y in zip(program.inputs[:carried], program.outputs)):
        return {}
    return axes if weights <= _CACHED_BYTES and length * sum(x.size for x in program.steps) >= _WORTH_SHARING else {}


def _cuts(batch: int) -> list[int]:
    parts = 2 if batch < 128 else 4 if batch < 256 else 8
    return [batch * part // parts for part in range(parts + 1)]


def _dense(symbol: Symbol, order: Shape) -> View:
    return View(Buffer(symbol.dtype, symbol.size, symbol.device), 0, dense_strides(symbol.shape, order))


def _like(view: View) -> Buffer:
    assert view.buffer is not None
    return Buffer(view.buffer.dtype, view.buffer.size, view.buffer.device)


def _copy(work: Workspace, symbol: Symbol, order: Shape) -> View:
    view = work.timeline.store(work.value(symbol), symbol.device, order).view
    assert view is not None
    return view


def _spaced_copy(work: Workspace, symbol: Symbol, order: Shape) -> View:
    """For a matrix that each round reads down its columns. Without gaps, its rows could evict each other."""
    if len(order) != 2 or symbol.shape[order[1]] % _CLASHING_ROW:
        return _copy(work, symbol, order)
    shape = tuple(size + _GAP if axis == order[1] else size for axis, size in enumerate(symbol.shape))
    view = View(Buffer(symbol.dtype, math.prod(shape), symbol.device), 0, dense_strides(shape, order))
    work.timeline.add(Draft(symbol.shape, [Store(view, work.value(symbol).expression)], symbol.device))
    return view
