"""What lowering hands to a device: kernels, the steps that launch them, and where each buffer lives."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tinygrad_de.compiler.expressions import Buffer, View, remembered
from tinygrad_de.compiler.placing import Arena, Place
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import DType, Shape

REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}
"""Each reducing instruction, with the elementwise primitive that combines two terms."""


class Given(NamedTuple):
    """In general code, a size, stride or offset that is read at run time: the kernel's number at this position."""

    position: int


class Mix(NamedTuple):
    """See `mixing.py`. The load and the store are the first of two squares, whose strides are `cells`."""

    matrices: tuple[tuple[tuple[float, ...], ...], ...]
    cells: Shape


class Instruction(NamedTuple):
    """One scalar operation. `inputs` are positions of earlier instructions.

    ===============  =========================  =================================================================
    op               fields                     meaning
    ===============  =========================  =================================================================
    a primitive                                 that elementwise primitive
    literal          constant
    index            offset, strides            offset + sum(position * strides)
    load             operand, offset            an input, if any, is added to the offset
    sum, max, min                               its input, combined over the reduced axes; a GPU's kernel has one
    store            operand, offset, combine   the first input is the value, a second is added to the offset;
                                                `combine` is None, or the primitive that joins it to what is there
    mix              constant                   a `Mix`. It stands between one load and one store
    check            operand, bounds            unless low <= input < high, put the input in the operand and fail
    ===============  =========================  =================================================================

    Stores come last, so that a kernel may overwrite the element that it has just loaded.
    """

    op: str
    dtype: DType
    inputs: tuple[int, ...]
    operand: int = -1
    offset: int = 0
    combine: str | None = None
    constant: Any = None
    strides: Shape = ()
    bounds: Shape = ()


class Instructions(tuple[Instruction, ...]):
    """They remember their hash. Kernels are looked up often, and many share their instructions."""

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


class Kernel(NamedTuple):
    """A loop nest, free of addresses, so that equal work is compiled once.

    Attributes:
        sizes: Of the axes. The last `reduced` of them are reduced; the others are in memory order, outermost first.
        operands: The dtype of each pointer argument, and its stride along each axis.
        colliding: Axes along which two positions may store to one address.
        vector: The axis that the layouts were chosen for, if any.
    """

    sizes: Shape
    reduced: int
    operands: tuple[tuple[DType, Shape], ...]
    instructions: tuple[Instruction, ...]
    colliding: frozenset[int]
    vector: int | None

    def strides_of(self, x: Instruction) -> Shape:
        """Of a load, a store or an index. Other instructions have none."""
        return self.operands[x.operand][1] if x.op in ("load", "store") else x.strides

    def outline(self) -> Kernel:
        """What all sizes of a kernel share: a size or an operand's stride is 0, 1, or 2 for any other number."""
        operands = tuple([(dtype, _outlined(strides)) for dtype, strides in self.operands])
        return Kernel(_outlined(self.sizes), self.reduced, operands, *self[3:])

    def axes_of(self) -> list[frozenset[int]]:
        """For each instruction, the axes along which its value varies."""
        found: list[frozenset[int]] = []
        for x in self.instructions:
            axes = frozenset([axis for axis, stride in enumerate(self.strides_of(x)) if stride])
            axes = axes.union(*[found[source] for source in x.inputs])
            found.append(frozenset(range(len(self.sizes) - self.reduced)) if x.op in REDUCTIONS else axes)
        return found

    def reduction(self) -> int | None:
        return next((number for number, x in enumerate(self.instructions) if x.op in REDUCTIONS), None)

    def factors(self, position: int | None = None) -> tuple[int, ...]:
        """The two loads whose product a reduction sums, if they are floats. By default it is the first reduction."""
        position = self.reduction() if position is None else position
        if position is None or self.instructions[position].op != "sum":
            return ()
        term = self.instructions[self.instructions[position].inputs[0]]
        plain = all(self.instructions[x].op == "load" and not self.instructions[x].inputs for x in term.inputs)
        return term.inputs if term.op == "multiply" and plain and term.dtype.kind == "f" else ()


@remembered
def _outlined(numbers: Shape) -> Shape:
    return tuple([number if number in (0, 1) else 2 for number in numbers])


@dataclass(eq=False, slots=True)
class Launch:
    """Run a kernel. `arguments` give each operand's buffer and offset, and `sources` what was fused into it."""

    kernel: Kernel
    arguments: list[tuple[Buffer, int]]
    device: str
    sources: Sequence[Symbol | None]

    @property
    def origins(self) -> list[Symbol]:
        """The traced steps among its sources, in order."""
        return sorted({x for x in self.sources if x is not None}, key=lambda symbol: symbol.order)

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.arguments]

    def written(self) -> set[Buffer]:
        return {self.arguments[x.operand][0] for x in self.kernel.instructions if x.op == "store"}

    def rehoused(self, homes: dict[Buffer, Buffer]) -> Launch:
        arguments = [(homes.get(buffer, buffer), offset) for buffer, offset in self.arguments]
        return Launch(self.kernel, arguments, self.device, self.sources)

    def can_reuse(self, old: Buffer, new: Buffer) -> bool:
        """Whether this writes all of `new`, each element just where it has read `old`."""
        kernel, accesses = self.kernel, set()
        if kernel.reduced or not old.size == new.size == math.prod(kernel.sizes):
            return False
        for x in kernel.instructions:
            buffer, offset = self.arguments[x.operand] if x.op in ("load", "store") else (None, 0)
            if buffer is old or buffer is new:
                if (x.op, len(x.inputs)) != (("load", 0) if buffer is old else ("store", 1)):
                    return False
                accesses.add((offset + x.offset, kernel.operands[x.operand]))
        return len(accesses) == 1


@dataclass(eq=False)
class HostCall:
    """Run a traced step's own array kernel, and copy its results into `outputs`."""

    step: Symbol
    inputs: list[tuple[View, Shape]]
    outputs: list[tuple[View, Shape]]

    def buffers(self) -> list[Buffer]:
        return [view.buffer for view, _ in self.inputs + self.outputs if view.buffer is not None]

    def rehoused(self, homes: dict[Any, Buffer]) -> HostCall:
        inputs, outputs = (
            [(view._replace(buffer=homes.get(view.buffer, view.buffer)), shape) for view, shape in views]
            for views in (self.inputs, self.outputs)
        )
        return HostCall(self.step, inputs, outputs)


@dataclass(eq=False)
class Loop:
    """Run `body` `length` times. In round t, its i-th argument is `bindings[i]`: (buffer, offset + t * stride).

    If `alongside`, it touches other parts of the same buffers as the loop before it, and may run at the same time.
    `step` is the traced loop. A chain of kernels has none, and `lends_arena`: its last binding is the body's arena.
    """

    step: Any
    body: Plan
    length: int
    bindings: list[tuple[Buffer, int, int]]
    alongside: bool = False
    lends_arena: bool = False

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer, _, _ in self.bindings]

    def rehoused(self, homes: dict[Buffer, Buffer]) -> Loop:
        bindings = [(homes.get(buffer, buffer), offset, stride) for buffer, offset, stride in self.bindings]
        return Loop(self.step, self.body, self.length, bindings, self.alongside)


Step: TypeAlias = Launch | HostCall | Loop


@dataclass(eq=False)
class Plan:
    """Steps to run in order. No step that can fail comes after one that overwrites an argument.

    Attributes:
        arguments: The buffers that the caller supplies.
        fallible: Whether some step can fail.
        offsets: For every other buffer, its place in bytes in its device's arena.
        arena_sizes: In bytes, by device.
    """

    steps: list[Step]
    arguments: list[Buffer]
    fallible: bool
    offsets: dict[Buffer, int] = field(default_factory=dict)
    arena_sizes: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Give each buffer a place, and take it back after its last use."""
        given, places = set(self.arguments), dict[Buffer, Place]()
        uses = [[buffer for buffer in dict.fromkeys(step.buffers()) if buffer not in given] for step in self.steps]
        last_use = {buffer: step for step, used in zip(self.steps, uses) for buffer in used}
        arenas: defaultdict[str, Arena] = defaultdict(Arena)
        for step, used in zip(self.steps, uses):
            spent = [buffer for buffer in used if last_use[buffer] is step]
            for buffer in used:
                if buffer in places:
                    continue
                for old in spent:
                    if old in places and isinstance(step, Launch) and step.can_reuse(old, buffer):
                        places[buffer] = places[old]
                        spent.remove(old)
                        break
                else:
                    places[buffer] = arenas[buffer.device].take(buffer.bytes)
            for buffer in spent:
                arenas[buffer.device].give_back(places[buffer])
        self.arena_sizes |= {device: arena.finish() for device, arena in arenas.items()}
        self.offsets |= {buffer: place.start for buffer, place in places.items()}

    def total(self, cost: Callable[[Kernel], float]) -> float:
        """The sum of `cost` over every kernel that one run launches."""
        loops = sum(step.length * step.body.total(cost) for step in self.steps if isinstance(step, Loop))
        return loops + sum(cost(step.kernel) for step in self.steps if isinstance(step, Launch))

    def all_steps(self) -> list[Step]:
        """The steps, each loop followed by those of its body."""
        return [x for step in self.steps for x in [step, *(step.body.all_steps() if isinstance(step, Loop) else ())]]
