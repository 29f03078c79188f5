"""What is known while a program is being lowered: the value of each step, and which ones are in memory."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tinygrad_de.compiler.expressions import (
    Expression,
    Value,
    View,
    cost_of,
    dense_strides,
    order_of,
    sliced,
    walk,
)
from tinygrad_de.compiler.factoring import UNCACHED
from tinygrad_de.compiler.fusion import Timeline
from tinygrad_de.compiler.layout import Habits, innermost
from tinygrad_de.compiler.plan import Plan
from tinygrad_de.compiler.scattering import Scattered
from tinygrad_de.compiler.writing import overwritable
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Shape
from tinygrad_de.ops.contraction import CONTRACT
from tinygrad_de.ops.elementwise import ADD, CHAIN
from tinygrad_de.ops.movement import EMBED, WINDOWS
from tinygrad_de.programs.program import Program

HEAVIEST_EXPRESSION = 100
LARGE = 1 << 15  # Elements. Smaller arrays stay in the nearest caches.
_CHEAP = 8
_MOST_READS = 5
_FEW_USES, _MANY_USES = 4, 256
_MASKS = frozenset({"cast", "equal", "not_equal", "less", "less_equal"})

Sources: TypeAlias = Sequence[int | None]


class Workspace(ABC):
    """`inputs` say how the program's inputs lie in memory. `orders` fix the layouts of some outputs.

    The `invariant` inputs can be laid out anew at no cost, since an enclosing loop would do that only once.
    """

    def __init__(
        self,
        program: Program,
        inputs: list[View],
        in_place: Mapping[int, int],
        vector_bytes: int,
        orders: Mapping[int, Shape],
        invariant: Sequence[Symbol],
        habits: Habits,
    ) -> None:
        self.program = program
        self.inputs, self.in_place, self.vector_bytes = inputs, in_place, vector_bytes
        self.timeline, self.habits, self.invariant = Timeline(), habits, set(invariant)
        self.values: dict[Symbol, Any] = {x: Value.of(view, x.shape) for x, view in zip(program.inputs, inputs)}
        self.repacked: dict[tuple[Symbol, int], Value] = {}
        self.padded: dict[Symbol, Scattered] = {}
        for value in self.values.values():
            self.habits.notice(value)
        self.users: dict[Symbol, list[Symbol]] = {x: [] for x in program.inputs + program.steps}
        for step in program.steps:
            for x in step.inputs:
                if not (users := self.users[x]) or users[-1] is not step:
                    users.append(step)
        self.output_counts = Counter(program.outputs)
        self.overwrites = {program.outputs[i]: inputs[j] for i, j in in_place.items()}
        self.orders = {program.outputs[position]: order for position, order in orders.items()}
        self.output_orders = orders
        self.orders |= {x: order_of(x.shape, view) for x, view in self.overwrites.items()}
        self.overwritable = overwritable(program, {program.inputs[position] for position in in_place.values()})
        for step in program.steps:
            if step not in self.values:
                self.values[step] = self.lower(step)
            self._settle(step)

    @abstractmethod
    def lower(self, step: Symbol) -> Any:
        """A `Value`, something that can become one, or several of those."""

    def _settle(self, step: Symbol) -> None:
        value = self.values[step]
        if self.overwritable and not self.overwritable.isdisjoint(step.inputs) and not step.op.overwrite and step.size:
            part = self.value(step)  # Its source is about to change.
            value = self.values[step] = self.timeline.store(part, step.device, self.habits.order_for(part))
        elif type(value) is Value and self._worth_storing(step, value):
            value = self.values[step] if self._stored_padded(step) else self.stored(step)
        if type(value) is Value and value.view is not None:
            if step.op.family == "contraction" and step in self.orders and not _lies(value, self.orders[step]):
                value = self.values[step] = self.timeline.store(value, step.device, self.orders[step])
            self.habits.notice(value)

    def _worth_storing(self, step: Symbol, value: Value) -> bool:
        expression, users = value.expression, self.users[step]
        if expression.weight == 0:
            return False
        if step in self.output_counts or expression.weight > HEAVIEST_EXPRESSION:
            return True
        if not step.shape:
            return len(users) > 1 or bool(users[0].shape)
        if step.size * _MANY_USES <= users[0].size and users[0].op.family == "elementwise":
            return True  # Stored later, it would keep its user from joining the kernels in between.
        large = step.size >= LARGE
        if large and len(expression.views) > _MOST_READS and _large_reads(value) > _MOST_READS:
            return True  # All of those would stay in memory until then.
        if large and step.op is ADD and (self._ends_a_product(step, value) or self._is_slope(step, value)):
            return True
        if len(users) == 1:
            return False
        operations = [x.op for x in walk([expression]) if x.inputs]
        if large and sum(map(cost_of, operations)) <= _CHEAP and "load" not in operations and _large_reads(value) <= 1:
            return False  # Computing it again costs no more reading, and saves the writing.
        # A mask is cheaper to compute again than to write and read back.
        return not _MASKS.issuperset(operations)

    def _ends_a_product(self, step: Symbol, value: Value) -> bool:
        """Whether a sum, such as a product plus its bias, can be stored in place of that product, and at no cost."""
        user = self.only_user(step)
        if value.expression.weight > 1 or (user is not None and user.op.family == "elementwise"):
            return False
        return any(x.op is CONTRACT and x.shape == step.shape and self.only_user(x) is step for x in step.inputs)

    def _is_slope(self, step: Symbol, value: Value) -> bool:
        """Whether a gradient is multiplied by it, and it can be computed long before, in place of several arrays."""
        user = self.only_user(step)
        if step.size < UNCACHED or user is None or user.op is not CHAIN or user.inputs[1] is not step:
            return False
        return _large_reads(value) > 1 and self.timeline.can_join_earlier(value)

    def _stored_padded(self, step: Symbol) -> bool:
        """Store a value that is going to be padded straight into its frame, where its other users read it too."""
        if step.size < LARGE:
            return False
        frame = next((x for x in self.users[step] if x.op is EMBED and set(x.attributes["steps"]) == {1}), None)
        if frame is None or step in self.output_counts or frame.size > 2 * step.size:
            return False
        if frame in self.output_counts or any(x.op is not WINDOWS for x in self.users[frame]):
            return False
        self.values[frame] = self.lower(frame)
        starts, steps = frame.attributes["starts"], frame.attributes["steps"]
        self.values[step] = self.value(frame).moved(step.shape, lambda view: sliced(view, starts, steps, step.shape))
        return True

    def only_user(self, symbol: Symbol) -> Symbol | None:
        return self.users[symbol][0] if len(self.users[symbol]) == 1 and symbol not in self.output_counts else None

    def value(self, symbol: Symbol) -> Value:
        found = self.values[symbol]
        if type(found) is Scattered:
            if symbol.op is EMBED or found.background is not None:
                self.padded[symbol] = found
            # Products add whole vectors only in their own layout. A copy afterwards costs far less than single lanes.
            order = None if any(piece.reduced for piece in found.pieces) else self.orders.get(symbol)
            found = self.values[symbol] = found.store(self.timeline, symbol.device, order)
        return found  # type: ignore[no-any-return]

    def stored(self, symbol: Symbol) -> Value:
        """The value as a plain view of memory."""
        value = self.value(symbol)
        if value.view is None:
            old = self.overwrites.get(symbol)
            order = self.orders.get(symbol) or self.habits.order_for(value)
            value = self.timeline.store(value, symbol.device, order, old and old.buffer)
            self.values[symbol] = value
        return value

    def view(self, symbol: Symbol) -> View:
        view = self.stored(symbol).view
        assert view is not None
        return view

    def repeated(self, symbol: Symbol, shape: Shape) -> Value:
        """The value, stored first if spreading it over `shape` would repeat its work."""
        value = self.value(symbol)
        if not value.expression.weight or math.prod(shape) <= symbol.size:
            return value
        # One comparison of a row with a column is no dearer than reading its result.
        return (
            value
            if value.expression.weight == 1 and symbol.size > 64 and not _large_reads(value)
            else self.stored(symbol)
        )

    def copy_along(self, symbol: Symbol, axes: Shape) -> Value:
        """A copy with `axes` innermost."""
        if (symbol, axes[-1]) not in self.repacked:
            order = (*[axis for axis in range(len(symbol.shape)) if axis not in axes], *axes)
            if symbol in self.padded:  # Pad again, straight into the new layout. The first copy may then be dead.
                copy = self.padded[symbol].store(self.timeline, symbol.device, order)
            else:
                copy = self.timeline.store(self.value(symbol), symbol.device, order)
            self.repacked[symbol, axes[-1]] = copy
        return self.repacked[symbol, axes[-1]]

    def combined(self, symbols: Sequence[Symbol], shape: Shape, sources: Sequence[Sources]) -> list[Expression]:
        """The operands of elementwise work, whose axes in `shape` are `sources` as for `Value.arranged`.

        A small one that lies across the largest, as a mask may, is copied first. It would be read lane by lane.
        """
        values = [self.repeated(x, shape).arranged(shape, axes) for x, axes in zip(symbols, sources)]
        size, sizes = math.prod(shape), [x.size for x in symbols]
        if size >= LARGE and symbols[0].device == "cpu":
            inner = innermost(values[sizes.index(max(sizes))])
            for place, (x, axes) in enumerate(zip(symbols, sources)):
                crossing = any(abs(view.strides[inner]) > 1 for view in values[place].expression.views)
                if crossing and sizes[place] * _FEW_USES <= size and sizes[place] < max(sizes):
                    values[place] = self.copy_along(x, (axes[inner] or 0,)).arranged(shape, axes)
        return [value.expression for value in values]

    def finish(self) -> tuple[Plan, list[View]]:
        """Put each output in a buffer of its own. Returns the plan, and the outputs that are not in place."""
        taken = {view.buffer for view in self.inputs}
        outputs: list[View] = []
        for position, symbol in enumerate(self.program.outputs):
            value, old = self.value(symbol), self.inputs[self.in_place[position]] if position in self.in_place else None
            order = (
                order_of(symbol.shape, old) if old else self.output_orders.get(position) or self.habits.order_for(value)
            )
            view = value.view
            if view is None or not _lies(value, order) or (view.buffer in taken and view != old):
                (view,) = self.timeline.store(value, symbol.device, order).expression.views
            taken.add(view.buffer)
            outputs.append(view)
        self.timeline.prune({view.buffer for view in outputs if view.buffer})
        homes: dict[Any, Any] = {}
        for position, target in self.in_place.items():
            old, new = self.inputs[target], outputs[position]
            if new.buffer is not old.buffer:
                self.timeline.overwrite(old, new, homes)
        fresh = [view for position, view in enumerate(outputs) if position not in self.in_place]
        return self.timeline.plan([view.buffer for view in self.inputs + fresh if view.buffer], homes), fresh


def _large_reads(value: Value) -> int:
    """How many arrays of its own size a value reads."""
    return len(set(value.large_views()))


def _lies(value: Value, order: Shape) -> bool:
    """Whether a value is the whole of a buffer, with its axes in `order`."""
    view = value.view
    if view is None or view.buffer is None or view.offset or view.buffer.size != math.prod(value.shape):
        return False
    dense = dense_strides(value.shape, order)
    return view.strides == dense or all(a == b for size, a, b in zip(value.shape, view.strides, dense) if size > 1)
