"""From a program to a plan, in one pass over its steps.

Elementwise work and movement build up expressions. A value is stored when it is used twice, or when a contraction or
the caller needs it in memory. Layouts are decided at contractions, and everything else follows its inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from tinygrad_de.compiler import reductions
from tinygrad_de.compiler.contractions import as_windows, lower_contraction
from tinygrad_de.compiler.drafts import Draft, Store
from tinygrad_de.compiler.expressions import Buffer, Expression, Value, View, dense_strides, literal, sliced
from tinygrad_de.compiler.layout import Habits, innermost
from tinygrad_de.compiler.loops import lower_loop
from tinygrad_de.compiler.mixing import lower_mix
from tinygrad_de.compiler.plan import HostCall, Kernel, Plan
from tinygrad_de.compiler.scattering import Piece, Scattered, scaled
from tinygrad_de.compiler.workspace import HEAVIEST_EXPRESSION, LARGE, Workspace
from tinygrad_de.compiler.writing import lower_write
from tinygrad_de.engine.dtypes import BOOL, INT64
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Shape, Spec, movement
from tinygrad_de.ops.elementwise import ADD, CHAIN, REMAINDER, WHERE
from tinygrad_de.programs.program import Program

_ATTEMPTS = 2
_MOST_PIECES = 6
_MANY_INDICES = 8192
_MOST_STEPS_TO_RETRY = 1500


def lower(program: Program, in_place: Mapping[int, int], vector_bytes: int, cost: Callable[[Kernel], float]) -> Plan:
    """Plan a simplified program. Its arguments are the inputs, then the outputs that overwrite none, all in C order."""
    inputs = [View(Buffer(x.dtype, x.size, x.device), 0, dense_strides(x.shape)) for x in program.inputs]
    orders = {position: tuple(range(len(x.shape))) for position, x in enumerate(program.outputs)}
    return lower_views(program, inputs, in_place, orders, vector_bytes, cost)[0]


def lower_views(
    program: Program,
    inputs: list[View],
    in_place: Mapping[int, int],
    orders: Mapping[int, Shape],
    vector_bytes: int,
    cost: Callable[[Kernel], float],
) -> tuple[Plan, list[View]]:
    """As `lower`, with any layouts. Also returns those of the outputs.

    The first contraction's layout spreads through the whole program. For images with few channels no layout is always
    best, so two are tried, and the plan whose kernels `cost` least is kept.
    """
    results = []
    for attempt in range(_ATTEMPTS if len(program.steps) < _MOST_STEPS_TO_RETRY else 1):
        habits = Habits(attempt)
        results.append(Lowering(program, inputs, in_place, vector_bytes, orders, (), habits).finish())
        if habits.alternatives <= attempt + 1:
            break
    return min(results, key=lambda result: result[0].total(cost)) if len(results) > 1 else results[0]


class Lowering(Workspace):
    """The method `_name` lowers the primitive, or the family, of that name."""

    def lower(self, step: Symbol) -> Any:
        family = step.op.family
        if 0 in step.shape and not step.parts and family != "pick":
            return Value(step.shape, literal(0, step.dtype))
        if family == "elementwise":
            return self._elementwise(step)
        method = getattr(self, f"_{step.op.name if family in ('movement', 'source', 'indexing') else family}")
        return method(step, *step.inputs, **step.attributes)

    def _elementwise(self, step: Symbol) -> Value | Scattered:
        shape, rank = step.shape, len(step.shape)
        for x in step.inputs:
            if type(self.values[x]) is Scattered and (pieces := self._on_pieces(step)):
                return pieces
        if all(x.shape in (shape, ()) for x in step.inputs):
            parts = [
                (self.value(x) if x.shape else self.repeated(x, shape).broadcast(shape)).expression for x in step.inputs
            ]
        else:
            sources = [[None] * (rank - len(x.shape)) + [*range(len(x.shape))] for x in step.inputs]
            parts = self.combined(step.inputs, shape, sources)
        if step.op is CHAIN and parts[1].op == "cast" and parts[1].inputs[0].dtype.kind == "b":  # As after a ReLU.
            parts = [parts[1].inputs[0], parts[0], literal(0, step.dtype)]
            return Value(shape, Expression("where", step.dtype, parts, step))
        if step.op is REMAINDER and _wraps_an_index(*step.inputs):
            negative = Expression("less", BOOL, [parts[0], literal(0, INT64)], step)
            parts = [negative, Expression("add", INT64, parts, step), parts[0]]
            return Value(shape, Expression("where", INT64, parts, step))
        return Value(shape, Expression(step.op.name, step.dtype, parts, step))

    def _on_pieces(self, step: Symbol) -> Value | Scattered | None:
        """An elementwise step on arrays that are made of pieces, if those need not be stored first."""
        inputs = step.inputs
        if step.op is ADD and all(self._is_open_sum(x, step) for x in inputs) and inputs[0] is not inputs[1]:
            left: Scattered = self.values[inputs[0]]
            left.pieces.extend(self.values[inputs[1]].pieces)
            # What the pieces read stays in memory until they are stored.
            sizes = [math.prod(piece.value.shape) for piece in left.pieces[-_MOST_PIECES:]]
            many = len(sizes) == _MOST_PIECES and min(sizes) >= max(LARGE, step.size // 4)
            return left.store(self.timeline, step.device) if many else left
        if step.op is WHERE and _is_frame(*inputs) and isinstance(padded := self.values[inputs[1]], Scattered):
            return padded._replace(background=self.repeated(inputs[2], step.shape))
        tiling = next((x for x in inputs if self._is_open_sum(x, step) and self.values[x].is_permutation()), None)
        if tiling is None:
            return None
        # Every element is written once, so this step can be done on the way.
        scattered: Scattered = self.values[tiling]
        piece = scattered.pieces[0]
        values = [
            piece.value
            if x is tiling
            else self.repeated(x, step.shape).broadcast(step.shape).moved(piece.value.shape, piece.place)
            for x in inputs
        ]
        result = Expression(step.op.name, step.dtype, [value.expression for value in values], step)
        if result.weight >= HEAVIEST_EXPRESSION:
            return None
        return scattered._replace(pieces=[piece._replace(value=Value(piece.value.shape, result))])

    def _is_open_sum(self, symbol: Symbol, user: Symbol) -> bool:
        value = self.values[symbol]
        alone = self.only_user(symbol) is user and symbol.shape == user.shape
        return alone and isinstance(value, Scattered) and value.is_sum()

    def _literal(self, step: Symbol, value: Any, **_: Any) -> Value:
        return Value((), literal(value, step.dtype))

    def _iota(self, step: Symbol, **_: Any) -> Value:
        return Value(step.shape, Expression("index", step.dtype, view=View(None, 0, dense_strides(step.shape))))

    def _pick(self, step: Symbol, results: Symbol, index: int) -> Any:
        return self.values[results][index]

    def _reshape(self, step: Symbol, x: Symbol, shape: Shape) -> Value | None:
        value = self.value(x)
        result = value.reshaped(shape) or self._dense_for(value, step).reshaped(shape)
        assert result is not None
        usual = self.habits.orders.get(shape)
        crossed = usual and step.size >= LARGE and result.view and result.view.strides[usual[-1]] > 1
        if usual and crossed and all(user.op.family == "elementwise" for user in self.users[step]):
            return self.timeline.store(result, step.device, usual)  # Such as the gradient of a flattened image.
        return result

    def _dense_for(self, value: Value, step: Symbol) -> Value:
        """A copy that can take `step`'s shape, keeping the innermost axis if it stays whole."""
        inner, everything = self.habits.order_for(value)[-1], range(len(value.shape))
        order = (*[axis for axis in everything if axis != inner], inner)
        trial = Value.of(View(Buffer(step.dtype, 0, ""), 0, dense_strides(value.shape, order)), value.shape)
        return self.timeline.store(value, step.device, order if trial.reshaped(step.shape) else everything)

    def _transpose(self, step: Symbol, x: Symbol, axes: Shape) -> Value:
        return self.value(x).arranged(step.shape, axes)

    def _broadcast(self, step: Symbol, x: Symbol, shape: Shape) -> Value:
        return self.repeated(x, shape).broadcast(shape)

    def _slice(self, step: Symbol, x: Symbol, starts: Shape, steps: Shape, shape: Shape) -> Value:
        return self.value(x).moved(shape, lambda view: sliced(view, starts, steps, shape))

    def _windows(self, step: Symbol, x: Symbol, **_: Any) -> Value:
        return as_windows(self.repeated(x, step.shape), step)

    def _embed(self, step: Symbol, x: Symbol, starts: Shape, steps: Shape, shape: Shape) -> Scattered:
        value = self.value(x)
        return Scattered(shape, [_box(value, starts, steps, step)], self.habits.order_for(value))

    def _concatenate(self, step: Symbol, *inputs: Symbol, axis: int) -> Scattered:
        pieces, starts = [], [0] * len(step.shape)
        for x in inputs:
            pieces.append(_box(self.value(x), tuple(starts), (1,) * len(starts), step))
            starts[axis] += x.shape[axis]
        order = self.habits.order_for(max(pieces, key=lambda piece: math.prod(piece.value.shape)).value)
        if all(x.shape[axis] == 1 for x in inputs):  # Stacked values are written, and mostly read, one at a time.
            order = (axis, *[other for other in order if other != axis])
        return Scattered(step.shape, pieces, order)

    def _overlap_add(self, step: Symbol, x: Symbol, extents: Shape, strides: Shape, dilations: Shape) -> Scattered:
        rank, lead = len(extents), len(step.shape) - len(extents)
        spans = [d * (k - 1) + 1 for d, k in zip(dilations, x.shape[-rank:])]
        overlapping = [i for i in range(rank) if spans[i] > strides[i] and x.shape[lead + i] > 1]
        piece = self.values[x] if isinstance(self.values[x], Piece) else Piece(self.value(x), lambda view: view, step)
        piece = piece._replace(
            place=lambda view: view._replace(strides=movement.window_strides(view.strides, strides, dilations)),
            box=None if overlapping else tuple(map(range, step.shape)),
            colliding=frozenset(lead + i + shift for i in overlapping for shift in (0, rank)),
        )
        inner = innermost(piece.value) if piece.vector is None else piece.vector
        inner -= rank * (lead + rank <= inner < len(x.shape))
        return Scattered(step.shape, [piece], self.habits.with_innermost(step.shape, (inner,) * (inner < lead + rank)))

    def _gather(self, step: Symbol, x: Symbol, index: Symbol) -> Value:
        if x.size == 0:  # Only reached after a failed check.
            return Value(step.shape, literal(0, step.dtype))
        buffer, offset, strides = self.view(x)
        shift = scaled(self._rows(index, step.shape), x.shape[0], strides[0])
        view = View(buffer, offset, (0,) * len(index.shape) + strides[1:])
        return Value(step.shape, Expression("load", step.dtype, [shift], step, view))

    def _rows(self, index: Symbol, shape: Shape) -> Expression:
        rank = len(index.shape)
        return self.repeated(index, shape).arranged(shape, [*range(rank), *[None] * (len(shape) - rank)]).expression

    def _scatter(self, step: Symbol, values: Symbol, index: Symbol, size: int, combine: str) -> Scattered:
        rank, value = len(index.shape), self.value(values)
        piece = Piece(
            value,
            lambda view: View(view.buffer, 0, (0,) * rank + view.strides[1:]),
            step,
            colliding=frozenset(range(rank)),
            row=self._rows(index, values.shape),
            combine=combine,
        )
        return Scattered(step.shape, [piece], tuple(range(len(step.shape))))

    def _check(self, step: Symbol, index: Symbol, low: int, high: int, what: str) -> Value:
        value = self.stored(index)
        suspects = [value]
        if step.device == "cpu" and step.size >= _MANY_INDICES:  # A check takes them one by one, on one thread.
            suspects = [reductions.reduce(self.timeline, op, value, 0, (), step) for op in ("min", "max")]
        for x in suspects:
            culprit = Store(View(Buffer(INT64, 1, step.device), 0, (0,) * len(x.shape)), x.expression)
            self.timeline.add(Draft(x.shape, [culprit], step.device, check=(low, high), origins=[step]))
        return value

    def _reduction(self, step: Symbol, x: Symbol, axes: Shape, keepdims: bool) -> Value | None:
        free = [axis for axis in range(len(x.shape)) if axis not in axes]
        value = self.value(x)
        terms = value.arranged(tuple(x.shape[axis] for axis in (*free, *axes)), (*free, *axes))
        result = reductions.unrolled(step.op.name, terms, len(free), step)
        if result is None:
            order = [free.index(axis) for axis in self.habits.order_for(value) if axis in free]
            result = reductions.reduce(self.timeline, step.op.name, terms, len(free), order, step)
        return result.reshaped(step.shape)

    _contraction = lower_contraction

    def _host(self, step: Symbol, /, *inputs: Symbol, **_: Any) -> Value | list[Value]:
        views = [(self.view(x), x.shape) for x in inputs]
        specs = step.parts or (Spec(step.shape, step.dtype),)
        buffers = [Buffer(spec.dtype, math.prod(spec.shape), step.device) for spec in specs]
        outputs = [(View(buffer, 0, dense_strides(spec.shape)), spec.shape) for buffer, spec in zip(buffers, specs)]
        self.timeline.add_call(HostCall(step, views, outputs), buffers)
        results = [Value.of(*output) for output in outputs]
        return results if step.parts else results[0]

    _transfer = _host

    _update = _put = lower_write

    _loop = lower_loop

    _mix = lower_mix


def _wraps_an_index(index: Symbol, size: Symbol) -> bool:
    """Whether a remainder only makes negative indices count from the end, which takes no division."""
    if index.op.family != "check" or size.op is not movement.LITERAL:
        return False
    return bool(-index.attributes["low"] == index.attributes["high"] == size.attributes["value"])


def _is_frame(inside: Symbol, padded: Symbol, background: Symbol) -> bool:
    """Whether a `where` puts one number around a box, as padding with a constant does."""
    if not inside.op is padded.op is movement.EMBED or background.shape:
        return False
    mask, lead = inside.inputs[0], padded.shape[: max(len(padded.shape) - len(inside.shape), 0)]
    whole = {"starts": (0,) * len(lead), "steps": (1,) * len(lead), "shape": lead}  # The mask repeats along these axes.
    if any(whole[name] + inside.attributes[name] != padded.attributes[name] for name in whole):
        return False
    truth = mask.inputs[0] if mask.op is movement.BROADCAST else mask
    is_full = truth.op is movement.LITERAL and bool(truth.attributes["value"])
    return is_full and lead + mask.shape == padded.inputs[0].shape


def _box(value: Value, starts: Shape, steps: Shape, origin: Symbol) -> Piece:
    box = tuple(range(start, start + step * size, step) for start, step, size in zip(starts, steps, value.shape))
    return Piece(value, lambda view: sliced(view, starts, steps, value.shape), origin, box)
