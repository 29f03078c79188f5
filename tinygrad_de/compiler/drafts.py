"""A kernel while it is being put together, and its translation into the form that devices compile."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tinygrad_de.compiler.expressions import Buffer, Expression, View, walk
from tinygrad_de.compiler.plan import Instruction, Kernel, Launch
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.ops import Shape


class Store(NamedTuple):
    """Put `value` at `view`, moved by `shift` if given, and joined to what is there by the primitive `combine`."""

    view: View
    value: Expression
    combine: str | None = None
    shift: Expression | None = None

    def roots(self) -> list[Expression]:
        return [self.value] if self.shift is None else [self.value, self.shift]


@dataclass(eq=False)
class Draft:
    """Stores for every position of `shape`. Views under a reduction have the axes `reduced` after those.

    Attributes:
        open: Whether each store fills a whole buffer once, so that later work can use the value in its place.
        contraction: Its code is repeated for every register of a tile, so only light work may join it.
        check: In a range check, its bounds. The one store then receives the offending value.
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
    origins: list[Any] = field(default_factory=list)

    def expressions(self) -> list[Expression]:
        return walk(root for store in self.stores for root in store.roots())

    def views(self) -> list[View]:
        """Those that it reads."""
        return [view for store in self.stores for root in store.roots() for view in root.views]

    def loads(self) -> list[Expression]:
        return [x for x in self.expressions() if x.op == "load"]

    def launch(self, homes: dict[Buffer, Buffer]) -> Launch:
        """Number the operands and instructions. `homes` maps buffers to the arguments that they overwrite."""
        expressions = self.expressions()
        groups = self._merged_axes([store.view for store in self.stores] + self.views())
        innermost = [group[-1] for group in groups]
        sizes = self.shape + self.reduced
        operands: dict[tuple[Buffer, Shape], tuple[int, int]] = {}
        numbers: dict[Instruction, int] = {}
        positions: dict[Expression, int] = {}

        def strides_of(view: View) -> Shape:
            strides = view.strides + (0,) * len(self.reduced)
            return tuple([strides[axis] for axis in innermost])

        def place(view: View) -> tuple[int, int]:
            assert view.buffer is not None
            key = homes.get(view.buffer, view.buffer), strides_of(view)
            number, base = operands.setdefault(key, (len(operands), view.offset))
            return number, view.offset - base

        for x in expressions:
            inputs = tuple([positions[y] for y in x.inputs])
            if x.op == "load":
                instruction = Instruction(x.op, x.dtype, inputs, *place(x.detail))
            elif x.op == "index":
                instruction = Instruction(x.op, x.dtype, inputs, offset=x.detail.offset, strides=strides_of(x.detail))
            elif x.op == "mix":
                instruction = Instruction(x.op, x.dtype, inputs, matrices=x.detail[0], cells=x.detail[1])
            else:
                instruction = Instruction(x.op, x.dtype, inputs, number=x.detail)
            positions[x] = numbers.setdefault(instruction, len(numbers))
        instructions = list(numbers)
        for store in self.stores:
            inputs = tuple(positions[root] for root in store.roots())
            if self.check is None:
                instructions.append(Instruction("store", store.value.dtype, inputs, *place(store.view), store.combine))
            else:
                instructions.append(Instruction("check", INT64, inputs, place(store.view)[0], bounds=self.check))
        kernel = Kernel(
            tuple(math.prod(sizes[axis] for axis in group) for group in groups),
            sum(group[0] >= len(self.shape) for group in groups),
            tuple((buffer.dtype, strides) for buffer, strides in operands),
            _shared(tuple(instructions)),
            frozenset(number for number, group in enumerate(groups) if group[0] in self.colliding),
            next((number for number, group in enumerate(groups) if self.vector in group), None),
        )
        origins = dict.fromkeys([x.origin for x in expressions if x.origin is not None] + self.origins)
        arguments = [(buffer, base) for (buffer, _), (_, base) in operands.items()]
        return Launch(kernel, arguments, self.device, sorted(origins, key=lambda symbol: symbol.order))

    def _merged_axes(self, views: list[View]) -> list[list[int]]:
        """The axes in memory order, in groups that every view walks as one axis."""
        sizes, rank = self.shape + self.reduced, len(self.shape)
        if len(sizes) < 2:
            return [[axis] for axis, size in enumerate(sizes) if size > 1]
        largest_first = (
            sorted(views, key=lambda view: -(view.buffer.size if view.buffer else 0)) if self.reduced else []
        )
        groups: list[list[int]] = []
        for axes, guides in ((range(rank), views), (range(rank, len(sizes)), largest_first)):
            padded = dict.fromkeys([view.strides + (0,) * (len(sizes) - len(view.strides)) for view in guides])
            columns = list(zip(*padded))
            steps = {axis: abs(next(filter(None, columns[axis]), 0)) for axis in axes if sizes[axis] > 1}
            previous = None
            for axis in sorted(steps, key=lambda axis: -steps[axis]):
                if (
                    previous is not None
                    and previous != self.vector
                    and (previous in self.colliding) == (axis in self.colliding)
                    and columns[previous] == tuple([stride * sizes[axis] for stride in columns[axis]])
                ):
                    groups[-1].append(axis)
                else:
                    groups.append([axis])
                previous = axis
        return groups


@functools.lru_cache(maxsize=1024)
def _shared(instructions: tuple[Instruction, ...]) -> tuple[Instruction, ...]:
    """One copy for all sizes of a kernel. The garbage collector would visit each copy again and again."""
    return instructions
