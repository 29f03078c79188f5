"""A kernel while it is being put together, and its translation into the form that devices compile."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

from tinygrad_de.compiler.expressions import Buffer, Expression, View, remembered, walk
from tinygrad_de.compiler.plan import Instruction, Instructions, Kernel, Launch
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.ops import Shape


class Store:
    """Put `value` at `view`, moved by `shift` if given, and joined to what is there by the primitive `combine`."""

    __slots__ = ("combine", "roots", "value", "view", "views")

    def __init__(
        self, view: View, value: Expression, combine: str | None = None, shift: Expression | None = None
    ) -> None:
        self.view = view
        self.value = value
        self.combine = combine
        self.roots = (value,) if shift is None else (value, shift)
        self.views = value.views if shift is None else value.views + shift.views


@dataclass(eq=False, slots=True)
class Draft:
    """Stores for every position of `shape`. Views under a reduction have the axes `reduced` after those.

    Attributes:
        open: Whether each store fills a whole buffer once. Later stores may then read it, and get the value from a
            register.
        contraction: Its code is repeated for every register of a tile, so only light work may join it.
        check: In a range check, its bounds. The one store then receives the offending value.
        unwritten: The buffers that only its own stores read, which therefore never reach memory.
    """

    shape: Shape
    stores: list[Store]
    device: str
    reduced: Shape = ()
    colliding: frozenset[int] = frozenset()
    vector: int | None = None
    open: bool = False
    contraction: bool = False
    check: tuple[int, int] | None = None
    weight: int = 0
    reductions: int = 1
    origins: list[Any] = field(default_factory=list)
    unwritten: tuple[Buffer | None, ...] = ()

    def views(self) -> list[View]:
        """Those that it reads."""
        return [view for store in self.stores for view in store.views]

    def prune(self, needed: set[Buffer | None]) -> None:
        """Keep what it takes to fill the `needed` buffers, and add those that are read for that."""
        kept, read = [], set[Buffer | None]()
        for store in reversed(self.stores):
            buffer = store.view.buffer
            if buffer not in needed and self.check is None:
                if not self.open or buffer not in read:
                    continue
                self.unwritten += (buffer,)
            kept.append(store)
            read.update([view.buffer for view in store.views])
        self.stores = kept[::-1]
        needed |= read

    def launch(self, homes: dict[Buffer, Buffer]) -> Launch:
        """Number the operands and instructions. `homes` maps buffers to the arguments that they overwrite."""
        views = [store.view for store in self.stores] + self.views()
        if self.reduced:  # The result's layout orders the free axes, and the largest array's the reduced ones.
            views[1:] = sorted(views[1:], key=lambda view: -view.buffer.size if view.buffer else 0)
        layouts = tuple(dict.fromkeys([view.strides for view in views]))
        axes, strides_of = _merged_axes(self.shape, self.reduced, layouts, self.vector, self.colliding)
        expressions = walk([root for store in self.stores for root in store.roots])
        in_registers = {store.view: store.value for store in self.stores} if self.open else {}
        operands: dict[tuple[Buffer, Shape], tuple[int, int]] = {}
        numbers: dict[tuple[Any, ...], int] = {}
        positions: dict[Expression, int] = {}

        def place(view: View) -> tuple[int, int]:
            buffer, offset, strides = view
            assert buffer is not None
            number, base = operands.setdefault(
                (homes.get(buffer, buffer), strides_of[strides]), (len(operands), offset)
            )
            return number, offset - base

        # An instruction starts as the plain tuple of its first fields, which is quicker to make and to hash.
        for x in expressions:
            view = x.view
            fields: tuple[Any, ...] = x.op, x.dtype, tuple(map(positions.__getitem__, x.inputs)) if x.inputs else ()
            if view is None:
                fields += () if x.constant is None else (-1, 0, None, x.constant)
            elif view in in_registers:
                positions[x] = positions[in_registers[view]]
                continue
            elif view.buffer is None:
                fields += (-1, view.offset, None, None, strides_of[view.strides])
            else:
                fields += place(view)
            positions[x] = numbers.setdefault(fields, len(numbers))
        instructions = list(numbers)
        for store in self.stores:
            inputs = tuple(map(positions.__getitem__, store.roots))
            if self.check is not None:
                instructions.append(Instruction("check", INT64, inputs, place(store.view)[0], bounds=self.check))
            elif store.view.buffer not in self.unwritten:
                instructions.append(("store", store.value.dtype, inputs, *place(store.view), store.combine))
        sizes, reduced, colliding, vector = axes
        types = tuple([(buffer.dtype, strides) for buffer, strides in operands])
        kernel = Kernel(sizes, reduced, types, _shared(tuple(instructions)), colliding, vector)
        arguments = [(buffer, base) for (buffer, _), (_, base) in operands.items()]
        return Launch(kernel, arguments, self.device, [x.origin for x in expressions] + self.origins)


@remembered
def _merged_axes(
    shape: Shape, reduced: Shape, layouts: tuple[Shape, ...], vector: int | None, colliding: frozenset[int]
) -> tuple[tuple[Shape, int, frozenset[int], int | None], dict[Shape, Shape]]:
    """Put the axes in memory order, and merge those that all the strides in `layouts` walk as one.

    Returns the kernel's sizes, reduced, colliding and vector; and what becomes of each layout.
    """
    sizes, rank = shape + reduced, len(shape)
    padded = [strides + (0,) * (len(sizes) - len(strides)) for strides in layouts]
    columns = list(zip(*padded))
    steps = [-abs(next(filter(None, column), 0)) for column in columns]
    merged: list[int] = []
    innermost: list[int] = []
    for axis in (*sorted(range(rank), key=steps.__getitem__), *sorted(range(rank, len(sizes)), key=steps.__getitem__)):
        size, previous = sizes[axis], innermost[-1] if innermost else None
        if size == 1:
            continue
        if (
            previous is not None
            and previous != vector
            and (previous < rank, previous in colliding) == (axis < rank, axis in colliding)
            and columns[previous] == tuple([stride * size for stride in columns[axis]])
        ):
            size *= merged.pop()
            innermost.pop()
        merged.append(size)
        innermost.append(axis)
    axes = (
        tuple(merged),
        len([axis for axis in innermost if axis >= rank]),
        frozenset([number for number, axis in enumerate(innermost) if axis in colliding]),
        innermost.index(vector) if vector in innermost else None,
    )
    return axes, {old: tuple(map(strides.__getitem__, innermost)) for old, strides in zip(layouts, padded)}


@functools.lru_cache(maxsize=1024)
def _shared(instructions: tuple[tuple[Any, ...], ...]) -> Instructions:
    """One copy for all sizes of a kernel. The garbage collector would visit each copy again and again."""
    return Instructions(Instruction(*fields) for fields in instructions)
