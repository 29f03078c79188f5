"""One kernel as an LLVM function: `i64 f(ptr bases, ptr arguments, i64 part)`.

Operand i is at `bases[arguments[2 i]] + arguments[2 i + 1]`. The `Given` numbers follow the operands, and the number of
parts is at `arguments[-2]`. The result is 0, or the address `arguments` if a check failed. Elementwise work, reductions
and contractions are all this one loop nest around a tile of registers.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinygrad_de.compiler.cpu.schedule import ANY_PARTS, LARGEST_PANEL, Schedule
from tinygrad_de.compiler.cpu.vector_math import VectorMath
from tinygrad_de.compiler.expressions import dense_strides
from tinygrad_de.compiler.plan import ALIGNMENT, REDUCTIONS, Given, Instruction, Kernel
from tinygrad_de.compiler.scalars import Register, identity_of
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64, INT64
from tinygrad_de.ops import DType, Shape

Point: TypeAlias = dict[int, int]
"""A register's place in the tile: its distance from the tile's corner along some axes."""
Body: TypeAlias = Callable[["Corner", list[Register]], list[Register]]

_BYTES_AHEAD = 512


class Corner(NamedTuple):
    """Where the loops that are open so far have got to, and the values that are known there.

    At the end of a vector axis of given size, `mask` holds the lanes that lie within it.
    """

    operands: list[tuple[str, Shape]]
    positions: dict[int, Register]
    extents: dict[int, int]
    values: dict[Any, Register]
    mask: Register | None = None


def emit(name: str, kernel: Kernel, schedule: Schedule) -> tuple[str, set[str]]:
    """The function's text, and the declarations that it needs."""
    code = _Emitter(kernel, schedule).code
    head = f'define i64 @{name}(ptr %bases, ptr %arguments, i64 %part) nounwind "probe-stack"="inline-asm" {{'
    return "\n".join([head, "entry:", *code.lines, "ret i64 0", "}"]), code.declarations


def _is_exact_product(kernel: Kernel, number: int) -> bool:
    """Whether it multiplies two float32 numbers in float64, so that fusing it with an addition changes no bit."""
    x = kernel.instructions[number]
    if x.op != "multiply" or x.dtype != FLOAT64:
        return False
    factors = [kernel.instructions[source] for source in x.inputs]
    return all(y.op == "cast" and kernel.instructions[y.inputs[0]].dtype == FLOAT32 for y in factors)


class _Sum:
    """The arithmetic of the reduction at instruction `number`. `sources` give its term, or the term's two factors."""

    def __init__(self, code: VectorMath, kernel: Kernel, number: int) -> None:
        op, dtype, term = kernel.instructions[number][:3]
        self.code, self.number, self.sources = code, number, kernel.factors(number) or term
        if op == "sum" and _is_exact_product(kernel, term[0]):
            self.sources = kernel.instructions[term[0]].inputs
        self.identity = code.literal(identity_of(op, dtype), dtype)
        self.combine = functools.partial(code.apply, REDUCTIONS[op], dtype)

    def added(self, total: Register, values: list[Register]) -> Register:
        # Left to LLVM, whether a product is rounded before it is added would depend on the code around it.
        return self.code.fmuladd(*values, total) if len(values) == 2 else self.combine(total, *values)

    def padded(self, value: Register, width: int, lanes: int) -> Register:
        """The lanes beyond the end of the axis hold the identity."""
        parts = [self.code.spread(x, width) for x in (value, self.identity)]
        return self.code.shuffle(parts[0], parts[1], [min(lane, width) for lane in range(lanes)])


class _Emitter:
    def __init__(self, kernel: Kernel, schedule: Schedule) -> None:
        self.kernel, self.schedule = kernel, schedule
        # Only the loops of a tuned product are tight enough to gain from LLVM's analysis.
        self.code = VectorMath(shows_counters=schedule.parts != ANY_PARTS and bool(kernel.factors()))
        self.axes_of = kernel.axes_of()
        self.reductions = [number for number, x in enumerate(kernel.instructions) if x.op in REDUCTIONS]
        self.summed, self.general = schedule.summed, schedule.parts == ANY_PARTS
        self.after_reduction: set[int] = set()
        for number, x in enumerate(kernel.instructions):
            if x.op in (*REDUCTIONS, "store", "check", "mix") or not self.after_reduction.isdisjoint(x.inputs):
                self.after_reduction.add(number)
        operands = [(self._argument(number), strides) for number, (_, strides) in enumerate(kernel.operands)]
        corner, order = Corner(operands, {}, {}, {}), schedule.order
        if schedule.panel is None:
            self._nest(order, corner, [], self._tile)
            return
        load, depth = schedule.panel
        size = LARGEST_PANEL
        if not self.general:
            terms = math.prod(kernel.sizes[axis] for axis in self.summed)
            size = terms * schedule.step(schedule.vector or 0) * kernel.instructions[load].dtype.itemsize
        panel = self.code.emit(f"alloca i8, i64 {size}, align 64")
        self._nest(
            order[:depth],
            corner,
            [],
            lambda at, _: self._nest(order[depth:], self._pack(at, load, panel), [], self._tile),
        )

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
        """Loop over an axis whose size is given: in whole tiles, in single registers, then masked or one by one."""
        code, size, step = self.code, self._number(self.kernel.sizes[axis]), self.schedule.step(axis)
        start, stop = self._number(0), size
        if axis == self.schedule.split:
            part, parts, tiles = Register(code, "%part", INT64), self._word(-2), code.quotient(size, step)
            start, stop = (code.quotient(bound * tiles, parts) * step for bound in (part, part + 1))
            stop = code.where(part + 1 == parts, size, stop)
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
        strides = list({own[axis]: None for _, own in corner.operands if own[axis] not in (0, 1)})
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
        for (pointer, strides), (dtype, _) in zip(corner.operands, self.kernel.operands):
            if stride := strides[axis]:
                offset = offsets[stride] if offsets and stride in offsets else self._times(position, stride)
                pointer = self.code.offset(pointer, dtype, offset)
            operands.append((pointer, strides))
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
        pointer, strides = corner.operands[x.operand]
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
        strides = corner.operands[x.operand][1]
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

    def _tile(self, corner: Corner, _: list[Register]) -> list[Register]:
        points = self._points(corner, self.schedule.order)
        if self.reductions:
            if self.schedule.prefetching:
                self._prefetch(corner, points)
            self._reduce(corner, points)
        if any(x.op == "mix" for x in self.kernel.instructions):
            for point in points:
                self._mix(corner, point)
            return []
        endings = [x for x in self.kernel.instructions if x.op in ("store", "check")]
        for point in points:
            inputs = [[self._value(source, corner, point) for source in x.inputs] for x in endings]
            for x, (value, *shifts) in zip(endings, inputs):
                if x.op == "check":
                    self._check(x, value, corner)
                else:
                    self._store(x, value, self._addresses(x, shifts, corner, point), corner)
        return []

    def _prefetch(self, corner: Corner, points: list[Point]) -> None:
        """Fetch what the tile will read and write after its sums, while it adds them up."""
        vector, factors = self.schedule.vector or 0, self.kernel.factors()
        for number, x in enumerate(self.kernel.instructions):
            is_plain = (x.op, len(x.inputs)) in (("load", 0), ("store", 1))
            if is_plain and number not in factors and self.kernel.strides_of(x)[vector] == 1:
                lines = [point for point in points if point.get(vector, 0) * x.dtype.itemsize % ALIGNMENT == 0]
                for pointer in dict.fromkeys(self._addresses(x, [], corner, point)[0][0] for point in lines):
                    self.code.prefetch(pointer, to_write=x.op == "store")

    def _mix(self, corner: Corner, point: Point) -> None:
        load, mix, store = self.kernel.instructions
        matrices, cells = mix.constant

        def cell(x: Instruction, strides: Shape, *place: int) -> list[tuple[str, int]]:
            return self._addresses(x, [self._distance(0, zip(strides, place))], corner, point)

        def mixed(terms: Sequence[Register]) -> Sequence[Register]:
            for matrix in matrices:
                terms = [self.code.combination(row, terms) for row in matrix]
            return terms

        span = range(len(matrices[0][0]))
        columns = [mixed([self._load(cell(load, cells[:2], i, j), load, corner) for i in span]) for j in span]
        for a, row in enumerate(zip(*columns)):
            for b, value in enumerate(mixed(row)):
                self._store(store, value, cell(store, cells[2:], a, b), corner)

    def _store(self, x: Instruction, value: Register, addresses: list[tuple[str, int]], corner: Corner) -> None:
        code = self.code
        if self.schedule.prefetching and not self.reductions and len(x.inputs) == 1 and addresses[0][1] > 1:
            (pointer, width), size = addresses[0], x.dtype.itemsize
            for lane in range(0, width, ALIGNMENT // size):
                code.prefetch(code.offset(pointer, x.dtype, _BYTES_AHEAD // size + lane), to_write=True)
        if x.combine is not None:
            value = code.apply(x.combine, x.dtype, self._load(addresses, x, corner), value)
        for lane, (pointer, width) in enumerate(addresses):
            code.store(
                pointer, code.spread(value, width) if len(addresses) == 1 else code.lane(value, lane), corner.mask
            )

    def _check(self, x: Instruction, index: Register, corner: Corner) -> None:
        low, high = map(self._number, x.bounds)

        def fail() -> None:
            self.code.store(corner.operands[x.operand][0], index)
            self.code.lines.append(f"ret i64 {self.code.emit('ptrtoint ptr %arguments to i64')}")
            self.code.lines.append(f"unreached{len(self.code.lines)}:")

        self.code.when((index < low) | (index >= high), fail)

    def _reduce(self, corner: Corner, points: list[Point]) -> None:
        """Give each reduction its value at each point. Along a summed vector, each has `copies` running totals."""
        code, vector, lanes = self.code, self.schedule.vector, self.schedule.lanes
        along_sum = vector in self.summed
        copies = self.schedule.tile.get(vector, 1) if vector is not None and along_sum else 1
        sums = [(point, _Sum(code, self.kernel, number)) for point in points for number in self.reductions]
        widths = [lanes if along_sum else self._width(corner, point) for point, _ in sums]
        starts = [code.spread(x.identity, width) for (_, x), width in zip(sums, widths) for _ in range(copies)]

        def accumulate(inside: Corner, totals: list[Register]) -> list[Register]:
            totals, masks = list(totals), self._lanes_at_the_end(inside)
            for copy, further in enumerate(self._points(inside, self.summed)):
                width = self._width(inside, further) if along_sum else lanes
                for first, (point, x) in zip(range(0, len(totals), copies), sums):
                    values = [self._value(source, inside, point | further) for source in x.sources]
                    for place, mask in enumerate(masks, first):
                        totals[place] = code.where(mask, x.added(totals[place], values), totals[place])
                    if not masks:
                        values = [x.padded(value, width, lanes) for value in values] if width < lanes else values
                        totals[first + copy] = x.added(totals[first + copy], values)
            return totals

        totals = self._nest(self.summed, corner, starts, accumulate)
        for first, (point, x) in zip(range(0, len(totals), copies), sums):
            total = functools.reduce(x.combine, totals[first : first + copies])
            while along_sum and total.width > 1:
                half = total.width // 2
                total = x.combine(*(code.shuffle(total, total, range(start, start + half)) for start in (0, half)))
            corner.values[self._key(x.number, point)] = total

    def _lanes_at_the_end(self, corner: Corner) -> list[Register]:
        """Past the last whole tile of a summed vector of given size: the lanes to which tuned code would add."""
        vector, lanes = self.schedule.vector, self.schedule.lanes
        if vector is None or vector not in self.summed or not isinstance(self.kernel.sizes[vector], Given):
            return []
        extent, step, position = corner.extents[vector], self.schedule.step(vector), corner.positions[vector]
        if extent == step:
            return []
        place = (position - self.code.quotient(position, step) * step).astype(np.int32)
        numbers = [self._lane_numbers(lanes, place.dtype) + first - place for first in range(0, step, lanes)]
        return [(number >= 0) & (number < extent) for number in numbers]

    def _pack(self, corner: Corner, number: int, panel: str) -> Corner:
        """Copy what one tile reads of a factor to `panel`. Rows that lie far apart would evict each other."""
        x, vector = self.kernel.instructions[number], self.schedule.vector or 0
        # The length of the outermost axis affects no stride, and general code does not know it.
        shape = (2, *[self.kernel.sizes[axis] for axis in self.summed[1:]], self.schedule.step(vector))
        by_axis = dict(zip((*self.summed, vector), dense_strides(shape)))
        strides = tuple(by_axis.get(axis, 0) for axis in range(len(self.kernel.sizes)))

        def copy(inside: Corner, _: list[Register]) -> list[Register]:
            row = panel
            for axis in self.summed:
                row = self.code.offset(row, x.dtype, inside.positions[axis] * strides[axis])
            for point in self._points(inside, [vector]):
                value = self._value(number, inside, point)
                self.code.store(self.code.offset(row, x.dtype, point.get(vector, 0)), value)
            return []

        self._nest(self.summed, corner, [], copy)
        operands = list(corner.operands)
        operands[x.operand] = panel, strides
        return corner._replace(operands=operands)
