"""The loops of one kernel, and the addresses and values at each place in them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinygrad_de.compiler.cpu.schedule import ANY_PARTS, Schedule
from tinygrad_de.compiler.cpu.vector_math import VectorMath
from tinygrad_de.compiler.plan import REDUCTIONS, Given, Instruction, Kernel
from tinygrad_de.compiler.scalars import Register
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.ops import DType, Shape

Point: TypeAlias = dict[int, int]
"""A register's place in the tile: its distance from the tile's corner along some axes."""
Body: TypeAlias = Callable[["Corner", list[Register]], list[Register]]


class Operand(NamedTuple):
    pointer: str
    dtype: DType
    strides: Shape


class Corner(NamedTuple):
    """Where the loops that are open so far have got to, and the values that are known there.

    At the end of a vector axis of given size, `mask` holds the lanes that lie within it.
    """

    operands: list[Operand]
    positions: dict[int, Register]
    extents: dict[int, int]
    values: dict[Any, Register]
    mask: Register | None = None


class Nest:
    def __init__(self, kernel: Kernel, schedule: Schedule) -> None:
        self.kernel, self.schedule, self.general = kernel, schedule, schedule.parts == ANY_PARTS
        # Only the loops of a tuned product are tight enough to gain from LLVM's analysis.
        self.code = VectorMath(shows_counters=not self.general and bool(kernel.factors()))
        self.axes_of = kernel.axes_of()
        self.after_reduction: set[int] = set()
        for number, x in enumerate(kernel.instructions):
            if x.op in (*REDUCTIONS, "store", "check", "mix") or not self.after_reduction.isdisjoint(x.inputs):
                self.after_reduction.add(number)
        operands = [Operand(self._argument(number), *operand) for number, operand in enumerate(kernel.operands)]
        self.origin = Corner(operands, {}, {}, {})

    def _argument(self, number: int) -> str:
        code = self.code
        slot, offset = (code.load(code.offset("%arguments", INT64, 2 * number + i), INT64) for i in (0, 1))
        base = code.emit(f"load ptr, ptr {code.offset('%bases', INT64, slot)}")
        return code.emit(f"getelementptr i8, ptr {base}, i64 {offset.text}")

    def _number(self, number: int | Given) -> Register:
        if not isinstance(number, Given):
            return self.code.literal(number, INT64)
        return self._word(2 * len(self.kernel.operands) + number.position)

    def _word(self, position: int) -> Register:
        address = self.code.offset("%arguments", INT64, position)
        return Register(self.code, self.code.pure(f"load i64, ptr {address}, !invariant.load !{{}}"), INT64)

    def _distance(self, start: int | Given, steps: Iterable[tuple[int | Given, int]]) -> Register:
        """`start` plus each stride times its count. It is a literal if no number is given."""
        terms = [(stride, count) for stride, count in [(start, 1), *steps] if count]
        total = self._number(sum(stride * count for stride, count in terms if not isinstance(stride, Given)))
        for stride, count in terms:
            if isinstance(stride, Given):
                total = total + self._number(stride) * count
        return total

    def _nest(self, axes: Sequence[int], corner: Corner, carried: list[Register], body: Body) -> list[Register]:
        """Loop over `axes` tile by tile. A shorter tile at the end of an axis gets code of its own."""
        if not axes:
            return body(corner, carried)
        self._hoist(corner)
        code, axis = self.code, axes[0]
        step = self.schedule.step(axis)

        def inner(at: Corner, carried: list[Register]) -> list[Register]:
            return self._nest(axes[1:], at, carried, body)

        if isinstance(self.kernel.sizes[axis], Given) or (self.general and axis == self.schedule.split):
            return self._any_length(axis, corner, carried, inner)
        full, rest = divmod(self.kernel.sizes[axis], step)
        start, stop = code.literal(0, INT64), code.literal(full * step, INT64)
        if axis == self.schedule.split:
            part, parts = Register(code, "%part", INT64), self.schedule.parts
            start, stop = (code.quotient(bound * full, parts) * step for bound in (part, part + 1))
        if full == 1:
            carried = inner(self._advance(corner, axis, start, step), carried)
        elif full:
            carried = self._walk(axis, start, stop, step, corner, carried, inner)
        last = code.literal(full * step, INT64)
        if rest and axis == self.schedule.split:
            code.when(stop == last, lambda: inner(self._advance(corner, axis, last, rest), []))
        elif rest:
            carried = inner(self._advance(corner, axis, last, rest), carried)
        return carried

    def _any_length(self, axis: int, corner: Corner, carried: list[Register], inner: Body) -> list[Register]:
        """Loop over an axis whose size is given: in whole tiles, the last of which may overlap the one before.

        Otherwise the rest goes in single registers, and then masked or one by one.
        """
        code, size, step = self.code, self._number(self.kernel.sizes[axis]), self.schedule.step(axis)
        start, stop = self._number(0), size
        if axis == self.schedule.split:
            part, parts, tiles = Register(code, "%part", INT64), self._word(-2), code.quotient(size, step)
            start, stop = (code.quotient(bound * tiles, parts) * step for bound in (part, part + 1))
            stop = code.where(part + 1 == parts, size, stop)
        if axis in self.schedule.overlapping:

            def whole(position: Register, _: list[Register]) -> list[Register]:
                return inner(self._advance(corner, axis, code.minimum(position, size - step), step), [])

            beyond = code.quotient(stop + (step - 1), step) * step
            return code.loop(start, beyond, [], whole, maybe=axis == self.schedule.split, step=step)
        lanes = self.schedule.lanes if axis == self.schedule.vector else 1
        masked = lanes > 1 and self.schedule.masked
        for extent in dict.fromkeys([step, lanes] if masked else [step, lanes, 1]):
            last = stop if extent == 1 else code.quotient(stop, extent) * extent
            carried = self._walk(axis, start, last, extent, corner, carried, inner, maybe=True)
            start = last
        if masked:
            left = (stop - start).astype(np.int32)
            end = corner._replace(mask=self._lane_numbers(lanes, left.dtype) < left)
            code.when(left > 0, lambda: inner(self._advance(end, axis, start, lanes), []))
        return carried

    def _walk(
        self,
        axis: int,
        start: Register,
        stop: Register,
        extent: int,
        corner: Corner,
        carried: list[Register],
        inner: Body,
        maybe: bool = False,
    ) -> list[Register]:
        """One loop over tiles of `extent`. It counts an offset for each stride, in place of multiplying."""
        strides = list({x.strides[axis]: None for x in corner.operands if x.strides[axis] not in (0, 1)})
        steps = [self._distance(0, [(stride, extent)]) for stride in strides]
        firsts = [self._times(start, stride) for stride in strides]

        def body(position: Register, values: list[Register]) -> list[Register]:
            offsets, rest = values[: len(strides)], values[len(strides) :]
            results = inner(self._advance(corner, axis, position, extent, dict(zip(strides, offsets))), rest)
            return [*map(self.code.stepped, offsets, steps), *results]

        return self.code.loop(start, stop, firsts + carried, body, maybe, extent)[len(strides) :]

    def _times(self, position: Register, stride: int | Given) -> Register:
        if position.text.isdigit():
            return self._distance(0, [(stride, int(position.text))])
        return position if stride == 1 else position * self._number(stride)

    def _advance(
        self, corner: Corner, axis: int, position: Register, extent: int, offsets: dict[Any, Register] | None = None
    ) -> Corner:
        operands = []
        for pointer, dtype, strides in corner.operands:
            if stride := strides[axis]:
                offset = offsets[stride] if offsets and stride in offsets else self._times(position, stride)
                pointer = self.code.offset(pointer, dtype, offset)
            operands.append(Operand(pointer, dtype, strides))
        if axis in corner.positions:  # A loop within a tile.
            position = corner.positions[axis] + position
        positions, extents = corner.positions | {axis: position}, corner.extents | {axis: extent}
        return Corner(operands, positions, extents, dict(corner.values), corner.mask)

    def _hoist(self, corner: Corner) -> None:
        """Compute now the scalars that the loops still to come do not change."""
        settled = {axis for axis in corner.positions if self.schedule.step(axis) == 1}
        for number, axes in enumerate(self.axes_of):
            if axes <= settled and number not in self.after_reduction:
                self._value(number, corner, {})

    def _points(self, corner: Corner, axes: Sequence[int]) -> list[Point]:
        """The registers of the tile. The axis with fewest varies fastest, so its loads are the ones kept."""
        units = {axis: self.schedule.lanes if axis == self.schedule.vector else 1 for axis in axes}
        ranges = {axis: range(0, corner.extents[axis], units[axis]) for axis in axes if corner.extents[axis] > 1}
        tiled = sorted(ranges, key=lambda axis: -len(ranges[axis]))
        return [dict(zip(tiled, distances)) for distances in itertools.product(*[ranges[axis] for axis in tiled])]

    def _width(self, corner: Corner, point: Point) -> int:
        vector = self.schedule.vector
        if vector is None or vector not in corner.extents:
            return 1
        return min(self.schedule.lanes, corner.extents[vector] - point.get(vector, 0))

    def _key(self, number: int, point: Point) -> Any:
        return number, *[item for item in point.items() if item[1] and item[0] in self.axes_of[number]]

    def _value(self, number: int, corner: Corner, point: Point) -> Register:
        """Emit an instruction after its inputs. A kernel can be a chain of hundreds, so this does not recurse."""
        values, waiting = corner.values, [number]
        while waiting:
            current = waiting.pop()
            if (key := self._key(current, point)) in values:
                continue
            x = self.kernel.instructions[current]
            keys = [self._key(source, point) for source in x.inputs]
            if missing := [source for source, known in zip(x.inputs, keys) if known not in values]:
                waiting += [current, *reversed(missing)]
            elif isinstance(x.constant, Given):
                values[key] = self._number(x.constant)
            elif x.op == "literal":
                values[key] = self.code.literal(x.constant, x.dtype)
            elif x.op == "index":
                values[key] = self._index(x, corner, point)
            elif x.op != "load":
                values[key] = self.code.apply(x.op, x.dtype, *[values[known] for known in keys])
            elif not self._load_block(current, corner, point):
                values[key] = self._load(
                    self._addresses(x, [values[known] for known in keys], corner, point), x, corner
                )
        return values[key]

    def _index(self, x: Instruction, corner: Corner, point: Point) -> Register:
        strides, vector = x.strides, self.schedule.vector
        total = self._distance(x.offset, [(strides[axis], distance) for axis, distance in point.items()])
        for axis, position in corner.positions.items():
            total = total + position * self._number(strides[axis]) if strides[axis] else total
        dtype = INT64 if x.dtype.kind == "f" else x.dtype
        total = total.astype(dtype)
        if vector is not None and strides[vector]:
            total += self._lane_numbers(self._width(corner, point), dtype) * self._number(strides[vector]).astype(dtype)
        return total.astype(x.dtype)

    def _lane_numbers(self, width: int, dtype: DType) -> Register:
        return self.code.from_lanes([self.code.literal(lane, dtype) for lane in range(width)])

    def _addresses(self, x: Instruction, shifts: list[Register], corner: Corner, point: Point) -> list[tuple[str, int]]:
        """Where a register's elements lie: pairs of a pointer and a number of adjacent elements."""
        code, vector = self.code, self.schedule.vector
        pointer, _, strides = corner.operands[x.operand]
        steps = [(strides[axis], distance) for axis, distance in point.items()]
        stride, width = 0 if vector is None else strides[vector], self._width(corner, point)

        def address(lane: int) -> str:
            base = code.offset(pointer, x.dtype, code.lane(shifts[0], lane)) if shifts else pointer
            return code.offset(base, x.dtype, self._distance(x.offset, [*steps, (stride, lane)]))

        if stride in (0, 1) and not (shifts and shifts[0].width > 1):
            return [(address(0), width if stride else 1)]
        return [(address(lane), 1) for lane in range(width)]

    def _load_block(self, number: int, corner: Corner, point: Point) -> bool:
        """If the tile's registers are the columns of a square in memory, load its rows and transpose them."""
        x, vector, lanes = self.kernel.instructions[number], self.schedule.vector, self.schedule.lanes
        strides = corner.operands[x.operand].strides
        if vector is None or x.inputs or strides[vector] in (0, 1) or self._width(corner, point) != lanes:
            return False
        other = next((axis for axis in point if strides[axis] == 1 and corner.extents[axis] == lanes), None)
        if other is None:
            return False
        rows = [self.code.load(row, x.dtype, lanes) for row, _ in self._addresses(x, [], corner, point | {other: 0})]
        for column, register in enumerate(self.code.transposed(rows)):
            corner.values[self._key(number, point | {other: column})] = register
        return True

    def _load(self, addresses: list[tuple[str, int]], x: Instruction, corner: Corner) -> Register:
        return self.code.from_lanes(
            [self.code.load(pointer, x.dtype, width, corner.mask) for pointer, width in addresses]
        )
