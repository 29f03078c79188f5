"""Cutting a kernel in two at its reduction, where one thread for each result would leave the GPU idle.

A large matrix product goes to cuBLAS, and a long sum with few results is made in parts. A second kernel does the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tinygrad_de.compiler.cuda.mapping import ENOUGH_THREADS
from tinygrad_de.compiler.expressions import Buffer, View, dense_strides
from tinygrad_de.compiler.plan import Instruction, Kernel, Launch
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Shape

_LARGE_PRODUCT = 1 << 22
_NARROWEST_MATRIX = 8
_LONGEST_SERIAL_SUM = 512


@dataclass(eq=False)
class Product:
    """`matmul(left, right, out=result)`, on the three `matrices`. The result is in C order."""

    matrices: list[tuple[View, Shape]]
    origins: list[Symbol]

    def buffers(self) -> list[Buffer]:
        return [view.buffer for view, _ in self.matrices if view.buffer is not None]


class _Axis(NamedTuple):
    """An axis of a new kernel. One step along it is `step` steps along the old kernel's axis `source`."""

    size: int
    source: int
    step: int = 1


def split(launch: Launch) -> Sequence[Launch | Product]:
    """Steps that do the launch's work."""
    if launch.kernel.reduction() is None or launch.kernel.colliding:
        return [launch]
    return _as_product(launch) or _in_parts(launch) or [launch]


def _free_axes(kernel: Kernel) -> list[_Axis]:
    return [_Axis(size, axis) for axis, size in enumerate(kernel.sizes[: len(kernel.sizes) - kernel.reduced])]


def _reducing(launch: Launch) -> list[Symbol]:
    return [x for x in launch.origins if x.op.family in ("contraction", "reduction")][:1]


def _as_product(launch: Launch) -> list[Launch | Product] | None:
    kernel, free = launch.kernel, _free_axes(launch.kernel)
    loads = [kernel.instructions[factor] for factor in kernel.factors()]
    if not loads or math.prod(kernel.sizes) < _LARGE_PRODUCT or not free:
        return None
    if not kernel.strides_of(loads[1])[len(free) - 1]:  # The innermost axis should make the columns.
        loads.reverse()
    left, right = (kernel.strides_of(x) for x in loads)
    batch, rows, columns = (
        [axis for axis in range(len(free)) if (bool(left[axis]), bool(right[axis])) == pattern]
        for pattern in ((True, True), (True, False), (False, True))
    )
    summed = list(range(len(free), len(kernel.sizes)))
    for group, strides in ((rows, left), (columns, right), (summed, left)):
        group.sort(key=strides.__getitem__, reverse=True)
    order, lead = batch + rows + columns, [[axis] for axis in batch]
    if len(order) < len(free):
        return None
    total = Buffer(loads[0].dtype, math.prod(axis.size for axis in free), launch.device)
    layout = dense_strides(kernel.sizes[: len(free)], tuple(order)) + (0,) * kernel.reduced
    stores = [x for x in kernel.instructions if x.op == "store"]
    direct = (
        [(x.inputs, x.combine) for x in stores] == [((kernel.reduction(),), None)]
        and _view(launch, stores[0]).strides == layout
        and launch.arguments[stores[0].operand][0].size == total.size
    )
    matrices = [
        _matrix(_view(launch, loads[0]), kernel.sizes, [*lead, rows, summed]),
        _matrix(_view(launch, loads[1]), kernel.sizes, [*lead, summed, columns]),
        _matrix(_view(launch, stores[0]) if direct else View(total, 0, layout), kernel.sizes, [*lead, rows, columns]),
    ]
    if None in matrices:
        return None
    product = Product([x for x in matrices if x is not None], launch.origins if direct else _reducing(launch))
    return [product] if direct else [product, _finishing(launch, total, layout[: len(free)], ())]


def _view(launch: Launch, x: Instruction) -> View:
    buffer, offset = launch.arguments[x.operand]
    return View(buffer, offset + x.offset, launch.kernel.strides_of(x))


def _matrix(view: View, sizes: Shape, groups: list[list[int]]) -> tuple[View, Shape] | None:
    """The view with each group of axes as one. None for thin matrices, and for windows, which CuPy would copy out."""
    assert view.buffer is not None
    shape, strides = tuple(math.prod(sizes[axis] for axis in group) for group in groups), view.strides
    adjacent = all(strides[a] == strides[b] * sizes[b] for group in groups for a, b in zip(group, group[1:]))  # noqa: RUF007
    if not adjacent or min(shape[-2:]) < _NARROWEST_MATRIX or math.prod(shape) > view.buffer.size:
        return None
    merged = tuple(strides[group[-1]] for group in groups)
    return (view._replace(strides=merged), shape) if min(merged) > 0 else None


def _in_parts(launch: Launch) -> list[Launch] | None:
    kernel, free, reduction = launch.kernel, _free_axes(launch.kernel), launch.kernel.reduction()
    results, terms = math.prod(kernel.sizes[: len(free)]), math.prod(kernel.sizes[len(free) :])
    if reduction is None or terms <= _LONGEST_SERIAL_SUM:
        return None
    # Parts interleave, from the innermost axis outwards, so that neighbouring threads read neighbouring terms.
    wanted, parts, rests = min(2 * math.isqrt(terms), ENOUGH_THREADS // results), list[_Axis](), list[_Axis]()
    for axis in reversed(range(len(free), len(kernel.sizes))):
        size = kernel.sizes[axis]
        count = next((count for count in range(min(wanted, size), 1, -1) if size % count == 0), 1)
        wanted //= count
        parts[:0] = [_Axis(count, axis)] * (count > 1)
        rests[:0] = [_Axis(size // count, axis, count)] * (count < size)
    if not parts:
        return None
    contiguous = any(abs(strides[parts[-1].source]) == 1 for _, strides in kernel.operands)
    axes = free + parts if contiguous and kernel.vector not in range(len(free)) else parts + free
    shape, dtype = tuple(axis.size for axis in axes), kernel.instructions[reduction].dtype
    partial, layout = Buffer(dtype, math.prod(shape), launch.device), dense_strides(shape)
    store = Instruction("store", dtype, (reduction,), operand=len(kernel.operands))
    first = _rebuilt(
        launch, [*kernel.instructions[: reduction + 1], store], axes, rests, partial, layout + (0,) * len(rests)
    )
    strides = tuple(layout[axes.index(axis)] for axis in free + parts)
    return [replace(first, sources=_reducing(launch)), _finishing(launch, partial, strides, parts)]


def _finishing(launch: Launch, totals: Buffer, strides: Shape, parts: Sequence[_Axis]) -> Launch:
    """The launch with its reduction's terms, or with no `parts` its result, read from `totals`."""
    kernel, reduction = launch.kernel, launch.kernel.reduction()
    instructions = [Instruction("load", totals.dtype, (), operand=len(kernel.operands))]
    for number, x in enumerate(kernel.instructions):
        if number == reduction:
            instructions.append(x._replace(op=x.op if parts else "identity", inputs=(0,)))
        else:
            instructions.append(x._replace(inputs=tuple(source + 1 for source in x.inputs)))
    return _rebuilt(launch, instructions, _free_axes(kernel), parts, totals, strides)


def _rebuilt(
    launch: Launch,
    instructions: Sequence[Instruction],
    free: Sequence[_Axis],
    summed: Sequence[_Axis],
    added: Buffer,
    added_strides: Shape,
) -> Launch:
    """A launch over new axes, with one more operand, and without what its stores do not need."""
    axes = [*free, *summed]

    def moved(strides: Shape) -> Shape:
        return tuple(strides[axis.source] * axis.step for axis in axes)

    operands = [(dtype, moved(strides)) for dtype, strides in launch.kernel.operands] + [(added.dtype, added_strides)]
    arguments = [*launch.arguments, (added, 0)]
    needed = {number for number, x in enumerate(instructions) if x.op == "store"}
    for number in reversed(range(len(instructions))):
        needed.update(instructions[number].inputs if number in needed else ())
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    used: dict[int, int] = {}
    kept = []
    for x in (instructions[number] for number in numbers):
        if x.op in ("load", "store"):
            x = x._replace(operand=used.setdefault(x.operand, len(used)))
        elif x.op == "index":
            x = x._replace(strides=moved(x.strides))
        kept.append(x._replace(inputs=tuple(numbers[source] for source in x.inputs)))
    sizes = tuple(axis.size for axis in axes)
    kernel = Kernel(sizes, len(summed), tuple(operands[old] for old in used), tuple(kept), frozenset(), None)
    return replace(launch, kernel=kernel, arguments=[arguments[old] for old in used])
