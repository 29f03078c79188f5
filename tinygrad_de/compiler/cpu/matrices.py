"""Eager matrix products, by the general code of a few kernels. A new shape needs no plan, only its numbers.

NumPy's would start OpenBLAS's threads, which spin for a tenth of a second afterwards and take the cores from ours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tinygrad_de.compiler.cpu.schedule import ANY_PARTS, LARGEST_BUILT_IN, Schedule, general_rows
from tinygrad_de.compiler.cpu.tiers import general_code
from tinygrad_de.compiler.expressions import dense_strides
from tinygrad_de.compiler.memory import empty_maker
from tinygrad_de.compiler.plan import Instruction, Instructions, Kernel
from tinygrad_de.machine.runtime import runtime
from tinygrad_de.machine.target import COMPILING, host, refusal
from tinygrad_de.machine.threads import get_num_threads
from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.large import product_by_numpy

_STACKS, _LAYERS, _ROWS, _COLUMNS, _TERMS = range(5)
_A, _B, _RESULT, _BIAS, _SCRATCH = range(1, 6)
_WORK_PER_PART = 1 << 19  # Multiply-adds.
_READING_COST = 8  # With fewer rows than this, reading b takes longer than multiplying by it.
_FEW_ROWS = 24  # They would not repay a copy of b.
_MANY_LAYERS = 4
_NEAREST_CACHE = 24 * 1024
_TERMS_AT_ONCE = 1024
_FAR_APART = 256  # Bytes. Terms that lie so far apart take a cache line each, so only a quarter as many fit.


class _Matrices(NamedTuple):
    """Stacks of them, at `offset` in one of the arguments. The strides are along the five axes of a product."""

    slot: int
    strides: Shape
    offset: int = 0

    def from_term(self, term: int) -> _Matrices:
        return _Matrices(self.slot, self.strides, self.offset + term * self.strides[_TERMS])


def product(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """As `product_by_numpy`, for floats of one dtype."""
    run = _function_for(a.shape, b.shape, a.strides, b.strides, a.dtype, bias is not None, get_num_threads())
    return run(a, b, bias if bias is None else np.ascontiguousarray(bias))


@functools.lru_cache(maxsize=16384)  # Of 2 kB each. A transformer has some 20 for each length of text.
def _function_for(
    a: Shape, b: Shape, a_strides: Shape, b_strides: Shape, dtype: DType, has_bias: bool, threads: int
) -> Callable[..., np.ndarray]:
    (rows, terms), columns, itemsize = a[-2:], b[-1], dtype.itemsize
    if 0 in a or 0 in b or refusal():
        return product_by_numpy
    lead, lanes = (1, 1, *a[:-2])[-2:], host().vector_bytes // itemsize
    *a_lead, a_row, a_term = _in_elements(a, a_strides, itemsize)
    *b_lead, b_term, b_column = _in_elements(b, b_strides, itemsize)
    as_dots = a_term == b_term == 1 and terms >= 2 * lanes and (rows <= _FEW_ROWS or columns <= LARGEST_BUILT_IN)
    if a_row == 1 and not has_bias and columns < min(rows, lanes):
        return lambda a, b, bias: product(b.mT, a.mT).mT
    transposing = not as_dots and b_column > 1 and b_term == 1 and min(terms, columns) >= lanes
    if not (as_dots or transposing or b_column == 1 or columns == 1):
        return lambda a, b, bias: product(a, b.copy(), bias)
    steps = _Steps((*lead, rows, columns), dtype, threads)
    left, right = _Matrices(_A, (*a_lead, a_row, 0, a_term)), _Matrices(_B, (*b_lead, 0, b_column, b_term))
    right = steps.transposed(right, terms) if transposing else right
    steps.multiply(left, right, terms, _Matrices(_BIAS, (0, 0, 0, 1, 0)) if has_bias else None, as_dots)
    call, parts, wake = steps.entry(), steps.parts, runtime().wake_helpers
    new_result = empty_maker((*a[:-1], columns), dtype)
    new_scratch = empty_maker((steps.scratch,), dtype) if steps.scratch else lambda: None

    def run(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        result, scratch = new_result(), new_scratch()
        if parts > 1:
            wake(parts)
        call((a, b, result, result if bias is None else bias, result if scratch is None else scratch))
        return result

    return run


def _in_elements(shape: Shape, strides: Shape, itemsize: int) -> Shape:
    """The strides of four axes. That of an axis of length 1 is arbitrary, and must not decide how a sum rounds."""
    return (0, 0, *[stride // itemsize if size > 1 else 0 for size, stride in zip(shape, strides)])[-4:]


class _Steps:
    """The table for one product.

    Attributes:
        scratch: The elements of working memory that it needs.
        parts: The most threads that a step can use.
    """

    def __init__(self, sizes: Shape, dtype: DType, threads: int) -> None:
        self.sizes, self.dtype, self.threads = sizes, dtype, threads
        self.layers = sizes[_STACKS] * sizes[_LAYERS]
        self.lanes = host().vector_bytes // dtype.itemsize
        self.words: list[int] = []
        self.kept: list[object] = []
        self.scratch, self.parts = 0, 1

    def _add(self, kernel: Kernel, schedule: Schedule, operands: list[_Matrices], work: int) -> None:
        code, numbers = general_code(kernel, schedule, host())
        split = schedule.split or 0
        parts = max(1, min(self.threads, work // _WORK_PER_PART, kernel.sizes[split] // schedule.step(split)))
        places = [word for x in operands for word in (x.slot, x.offset * self.dtype.itemsize)]
        self.words += code.address, parts, 3 + len(places) + len(numbers), *places, *numbers
        self.kept.append(code)
        self.parts = max(self.parts, parts)

    def _dense(self, matrix: int) -> Shape:
        """The leading strides of matrices of so many elements."""
        return dense_strides((*self.sizes[:_ROWS], matrix))[:_ROWS]

    def _working_memory(self, size: int, strides: Shape) -> _Matrices:
        self.scratch += size
        return _Matrices(_SCRATCH, strides, self.scratch - size)

    def transposed(self, b: _Matrices, terms: int) -> _Matrices:
        """A copy of b with its columns side by side. A gap keeps its rows from evicting each other in the cache."""
        (*lead, _, columns), lanes = self.sizes, self.lanes
        row = (columns // lanes + 1) * lanes
        copy = self._working_memory(self.layers * terms * row, (*self._dense(terms * row), 0, 1, row))
        operands = tuple([(self.dtype, x.strides[:_ROWS] + x.strides[_COLUMNS:]) for x in (b, copy)])
        kernel = Kernel((*lead, columns, terms), 0, operands, _copying(self.dtype), frozenset(), None)
        overlapping = tuple([axis for axis in (2, 3) if kernel.sizes[axis] > LARGEST_BUILT_IN])
        split = next(axis for axis, size in enumerate(kernel.sizes) if size > 1)
        schedule = Schedule(2, lanes, {3: lanes}, (0, 1, 2, 3), (), split, ANY_PARTS, overlapping=overlapping)
        self._add(kernel, schedule, [b, copy], self.layers * terms * columns * _READING_COST * 2)
        return copy

    def multiply(self, a: _Matrices, b: _Matrices, terms: int, addend: _Matrices | None, as_dots: bool) -> None:
        """A long sum goes in stretches. Each adds to the totals so far, and the last puts them in the result."""
        layers, (rows, columns) = self.layers, self.sizes[_ROWS:]
        at_once = _TERMS_AT_ONCE // (4 if abs(a.strides[_TERMS]) * self.dtype.itemsize >= _FAR_APART else 1)
        count = 1 if as_dots else -(-terms // at_once)
        totals = [_Matrices(_RESULT, (*self._dense(rows * columns), columns if rows > 1 else 0, 1, 0))]
        if count > 1:  # Overlapping tiles could not add in place.
            totals.append(self._working_memory(layers * rows * columns, totals[0].strides))
        for stretch in range(count):
            start, end = terms * stretch // count, terms * (stretch + 1) // count
            total = totals[(count - 1 - stretch) % 2]
            operands = [a.from_term(start), b.from_term(start), total, *filter(None, [addend])]
            instructions = _multiplying(self.dtype, addend is not None)
            types = tuple([(self.dtype, x.strides) for x in operands])
            kernel = Kernel((*self.sizes, end - start), 1, types, instructions, frozenset(), None)
            work = layers * max(rows, _READING_COST) * columns * (end - start)
            self._add(kernel, self._schedule(end - start, as_dots), operands, work)
            addend = total

    def _schedule(self, terms: int, as_dots: bool) -> Schedule:
        (rows, columns), lanes, target = self.sizes[_ROWS:], self.lanes, host()
        order, panel = (_ROWS, _COLUMNS), None
        if as_dots:
            tile = {_ROWS: min(rows, 4 if target.registers > 16 else 2), _COLUMNS: min(columns, 4)}
            order = order if rows > columns else (_COLUMNS, _ROWS)
        else:
            tile = {_ROWS: general_rows(rows, target), _COLUMNS: 2 if columns >= 2 * lanes else 1}
            if rows <= LARGEST_BUILT_IN and columns >= 4 * lanes and target.registers > 16:
                tile[_COLUMNS] = 4
            if terms * columns * self.dtype.itemsize > _NEAREST_CACHE and columns > 2 * lanes:
                order, panel = (_COLUMNS, _ROWS), (1, 3) if rows > _FEW_ROWS else None
        split = max(_STACKS, _LAYERS, key=self.sizes.__getitem__)
        if self.sizes[split] < _MANY_LAYERS:
            split = _ROWS if 2 * rows >= columns or rows >= 256 else _COLUMNS
        vector, loops = _TERMS if as_dots else _COLUMNS, (_STACKS, _LAYERS, *order)
        schedule = Schedule(vector, lanes, tile, loops, (_TERMS,), split, ANY_PARTS, panel)
        overlapping = [x for x in (_ROWS, _COLUMNS) if max(schedule.step(x), LARGEST_BUILT_IN + 1) <= self.sizes[x]]
        return schedule._replace(
            overlapping=tuple(overlapping),
            masked=not as_dots and target.vector_bytes >= 32 and _COLUMNS not in overlapping,
            rolled=None if as_dots or rows == 1 else _ROWS,
            prefetching=not as_dots,
        )

    def entry(self) -> Callable[[tuple[np.ndarray, ...]], int]:
        with COMPILING:
            shared = runtime()
        words = np.array([*self.words, 0], np.int64)  # The 0 ends the table, and also stands for the arena.
        table = words.ctypes.data
        return shared.entry((table, table + 8 * len(self.words), _SCRATCH), shared.threaded, (words, self.kept))


@functools.cache
def _copying(dtype: DType) -> Instructions:
    return Instructions([Instruction("load", dtype, (), 0), Instruction("store", dtype, (0,), 1)])


@functools.cache
def _multiplying(dtype: DType, adding: bool) -> Instructions:
    steps = [("load", (), 0), ("load", (), 1), ("multiply", (0, 1), -1), ("sum", (2,), -1)]
    if adding:
        steps += [("load", (), 3), ("add", (3, 4), -1)]
    steps.append(("store", (len(steps) - 1,), 2))
    return Instructions([Instruction(op, dtype, inputs, operand) for op, inputs, operand in steps])
