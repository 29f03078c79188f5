"""One kernel as an LLVM function: `i64 f(ptr bases, ptr arguments, i64 part)`.

Operand i is at `bases[arguments[2 i]] + arguments[2 i + 1]`. The `Given` numbers follow the operands, and the number of
parts is at `arguments[-2]`. The result is 0, or the address `arguments` if a check failed. Elementwise work, reductions
and contractions are all this one loop nest around a tile of registers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from tinygrad_de.compiler.cpu.nest import Corner, Nest, Operand, Point
from tinygrad_de.compiler.cpu.schedule import LARGEST_PANEL, Schedule
from tinygrad_de.compiler.cpu.vector_math import VectorMath
from tinygrad_de.compiler.expressions import dense_strides
from tinygrad_de.compiler.placing import ALIGNMENT
from tinygrad_de.compiler.plan import REDUCTIONS, Given, Instruction, Kernel
from tinygrad_de.compiler.scalars import Register, identity_of
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64

_BYTES_AHEAD = 512


def emit(name: str, kernel: Kernel, schedule: Schedule) -> tuple[str, set[str]]:
    """The function's text, and the declarations that it needs."""
    code = _Emitter(kernel, schedule).code
    head = f'define i64 @{name}(ptr %bases, ptr %arguments, i64 %part) nounwind "probe-stack"="inline-asm" {{'
    return "\n".join([head, "entry:", *code.allocations, *code.lines, "ret i64 0", "}"]), code.declarations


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


class _Emitter(Nest):
    def __init__(self, kernel: Kernel, schedule: Schedule) -> None:
        super().__init__(kernel, schedule)
        self.reductions = [number for number, x in enumerate(kernel.instructions) if x.op in REDUCTIONS]
        self.summed, corner, order = schedule.summed, self.origin, schedule.order
        if schedule.panel is None:
            self._nest(order, corner, [], self._tile)
            return
        load, depth = schedule.panel
        size = LARGEST_PANEL
        if not self.general:
            terms = math.prod(kernel.sizes[axis] for axis in self.summed)
            size = terms * schedule.step(schedule.vector or 0) * kernel.instructions[load].dtype.itemsize
        panel = self.code.stack(size)
        self._nest(
            order[:depth],
            corner,
            [],
            lambda at, _: self._nest(order[depth:], self._pack(at, load, panel), [], self._tile),
        )

    def _tile(self, corner: Corner, _: list[Register]) -> list[Register]:
        points = self._points(corner, self.schedule.order)
        if self.reductions:
            if self.schedule.prefetching and self.schedule.rolled is None:
                self._prefetch(corner, points)
            self._reduce(corner, points)
        if any(x.op == "mix" for x in self.kernel.instructions):
            for point in points:
                self._mix(corner, point)
        elif self.schedule.rolled is not None:
            self._finish_by_rows(corner, points, self.schedule.rolled)
        else:
            self._finish(corner, points)
        return []

    def _finish_by_rows(self, corner: Corner, points: list[Point], rows: int) -> None:
        """Put the tile's sums on the stack, so that the work which follows them is written for one row only."""
        code, vector, (number,) = self.code, self.schedule.vector or 0, self.reductions
        dtype, width = self.kernel.instructions[number].dtype, self.schedule.step(vector)
        sums = code.stack(self.schedule.step(rows) * width * dtype.itemsize)
        for point in points:
            place = code.offset(sums, dtype, point.get(rows, 0) * width + point.get(vector, 0))
            code.store(place, corner.values[self._key(number, point)])

        def row(at: Corner, _: list[Register]) -> list[Register]:
            own = self._points(at, [vector])
            for point in own:
                place = code.offset(at.operands[-1].pointer, dtype, point.get(vector, 0))
                at.values[self._key(number, point)] = code.load(place, dtype, self._width(at, point))
            if self.schedule.prefetching:
                following = next(axis for axis in reversed(self.schedule.order) if axis in (rows, vector))
                step = self.schedule.step(following)
                self._prefetch(at, [point | {following: point.get(following, 0) + step} for point in own])
            self._finish(at, own)
            return []

        strides = tuple([width if axis == rows else 0 for axis in range(len(self.kernel.sizes))])
        start = corner._replace(operands=[*corner.operands, Operand(sums, dtype, strides)])
        self._walk(rows, self._number(0), self._number(corner.extents[rows]), 1, start, [], row)

    def _finish(self, corner: Corner, points: list[Point]) -> None:
        endings = [x for x in self.kernel.instructions if x.op in ("store", "check")]
        for point in points:
            inputs = [[self._value(source, corner, point) for source in x.inputs] for x in endings]
            for x, (value, *shifts) in zip(endings, inputs):
                if x.op == "check":
                    self._check(x, value, corner)
                else:
                    self._store(x, value, self._addresses(x, shifts, corner, point), corner)

    def _prefetch(self, corner: Corner, points: list[Point]) -> None:
        """Ask for what will be read and written at these points after their sums, so that it comes meanwhile."""
        vector, factors = self.schedule.vector or 0, self.kernel.factors()
        for number, x in enumerate(self.kernel.instructions):
            is_plain = (x.op, len(x.inputs)) in (("load", 0), ("store", 1))
            if is_plain and number not in factors and self.kernel.strides_of(x)[vector] == 1:
                lines = [point for point in points if point.get(vector, 0) * x.dtype.itemsize % ALIGNMENT == 0]
                pointer, dtype, strides = corner.operands[x.operand]
                steps = [[(strides[axis], distance) for axis, distance in point.items()] for point in lines]
                for line in dict.fromkeys(self.code.offset(pointer, dtype, self._distance(x.offset, y)) for y in steps):
                    self.code.prefetch(line, to_write=x.op == "store")

    def _mix(self, corner: Corner, point: Point) -> None:
        """Mix each column of the square, and then each row. In between it lies on the stack, for lack of registers."""
        load, mix, store = self.kernel.instructions
        matrices, cells = mix.constant
        code, width, lanes = self.code, self._width(corner, point), self.schedule.lanes
        span, count = len(matrices[0][0]), len(matrices[-1])
        between = code.stack(count * span * lanes * mix.dtype.itemsize)

        def line(x: Instruction, start: Register, stride: int, length: int) -> list[list[tuple[str, int]]]:
            first = self._addresses(x, [start], corner, point)
            distances = [self._distance(0, [(stride, place)]) for place in range(length)]
            return [[(code.offset(pointer, x.dtype, distance), n) for pointer, n in first] for distance in distances]

        def mixed(terms: Sequence[Register]) -> Sequence[Register]:
            for matrix in matrices:
                terms = [code.combination(row, terms) for row in matrix]
            return terms

        def column(j: Register, _: list[Register]) -> list[Register]:
            first = code.offset(between, mix.dtype, self._times(j, lanes))
            terms = [self._load(cell, load, corner) for cell in line(load, self._times(j, cells[1]), cells[0], span)]
            for a, value in enumerate(mixed(terms)):
                code.store(code.offset(first, mix.dtype, a * span * lanes), code.spread(value, width))
            return []

        def row(a: Register, _: list[Register]) -> list[Register]:
            first = code.offset(between, mix.dtype, self._times(a, span * lanes))
            terms = [code.load(code.offset(first, mix.dtype, j * lanes), mix.dtype, width) for j in range(span)]
            for value, cell in zip(mixed(terms), line(store, self._times(a, cells[2]), cells[3], count)):
                self._store(store, value, cell, corner)
            return []

        for length, body in ((span, column), (count, row)):
            if self.general:  # A loop is a little slower, and a sixth of the code.
                code.loop(self._number(0), self._number(length), [], body)
            else:
                for position in range(length):
                    body(self._number(position), [])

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
            self.code.store(corner.operands[x.operand].pointer, index)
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
                        totals[first + copy % copies] = x.added(totals[first + copy % copies], values)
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
        operands[x.operand] = Operand(panel, x.dtype, strides)
        return corner._replace(operands=operands)
