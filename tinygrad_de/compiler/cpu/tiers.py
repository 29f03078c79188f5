"""Two kinds of code for a kernel, which give the same bits.

Tuned code has every size and stride built in. General code reads them from its arguments, so it serves sizes that
have never been seen, without a wait for LLVM. It is somewhat slower, mostly at the ends of rows.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from tinygrad_de.compiler.cpu.machine_code import Code, compile_kernels, find
from tinygrad_de.compiler.cpu.schedule import (
    LARGEST_BUILT_IN,
    LARGEST_PANEL,
    Schedule,
    general_panel,
    general_schedule,
    on_one_thread,
    rounding_of,
    schedule,
    useful_threads,
    without_ends,
)
from tinygrad_de.compiler.plan import Given, Instructions, Kernel
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.machine.target import COMPILING, Target
from tinygrad_de.programs.program import Program

_FEW_STEPS = 400
_MOST_OVERLAP = 1.35
_LEAST_PATIENCE, _MOST_PATIENCE = 3, 500


class Family:
    """Programs that look alike but for their sizes, and how many there have been. It decides nothing but speed."""

    def __init__(self) -> None:
        self.members = 0
        self.steps = 0
        self.layers: set[Hashable] = set()
        self.resized = False

    def is_restless(self) -> bool:
        """Two members may be a batch and an epoch's last one. Tuning more costs little only if they are short."""
        return self.resized or self.members > 4 or (self.members > 2 and self.steps > _FEW_STEPS)

    def patience(self) -> int:
        """How many calls a member must get to be tuned: few among a network's layers, many among a text's lengths."""
        return min(_LEAST_PATIENCE + self.members**3 // 16, _MOST_PATIENCE)


def join_family(program: Program, layer: Hashable = None) -> Family:
    """Members with an equal `layer` are one layer at several sizes."""
    family = _family(frozenset(step.op.name for step in program.steps), len(program.outputs))
    if layer is not None and not family.is_restless():
        family.resized = layer in family.layers
        family.layers.add(layer)
    family.members += 1
    family.steps += len(program.steps)
    return family


@functools.lru_cache(maxsize=1024)
def _family(primitives: frozenset[str], outputs: int) -> Family:
    return Family()


class Call(NamedTuple):
    """How to run a kernel: the code, in so many parts, with these numbers after its operands if it is general."""

    code: Code
    parts: int
    numbers: list[int] | None


def calls_for(
    kernels: Mapping[Kernel, int], target: Target, general: bool, only_general: bool = False
) -> dict[Kernel, Call]:
    """Code for kernels on so many threads each: tuned where that exists, unless `only_general`.

    What is missing is made, `general` or tuned.
    """
    with COMPILING:
        missing: dict[Hashable, tuple[Kernel, Schedule]] = {}
        choices: list[tuple[Kernel, Code | None, Hashable, list[int] | None]] = []
        for kernel, threads in kernels.items():
            key: Hashable = kernel, target, threads
            code, numbers = None if only_general else find(key), None
            if code is None and general:
                shared, form, numbers, own = _general_code_for(kernel, target)
                for key in zip(itertools.count(), itertools.repeat(shared)):
                    if (code := find(key)) is None and key not in missing:
                        missing[key] = form, general_schedule(kernel, target)
                        break
                    if _serves(code.schedule if code else missing[key][1], kernel, own):
                        break
            elif code is None:
                missing[key] = kernel, schedule(kernel, target, threads)
            choices.append((kernel, code, key, numbers))
        made = compile_kernels(missing, target)
    calls = {}
    for kernel, found, key, numbers in choices:
        code = found or made[key]
        plan = code.schedule
        parts = max(1, plan.parts)
        if numbers is not None and plan.split is not None:
            tiles = kernel.sizes[plan.split] // plan.step(plan.split)
            parts = max(1, min(useful_threads(kernel, target, kernels[kernel]), tiles))
        calls[kernel] = Call(code, parts, numbers)
    return calls


def general_code(kernel: Kernel, plan: Schedule, target: Target) -> tuple[Code, list[int]]:
    """For a schedule that the caller has chosen: the code, and the numbers that make it compute `kernel`."""
    form, numbers = _generalised(kernel, plan)
    key: Hashable = form, target, *plan[:2], *plan.tile.items(), plan[3:]
    with COMPILING:
        return find(key) or compile_kernels({key: (form, plan)}, target)[key], numbers


@functools.lru_cache(maxsize=1024)
def _general_code_for(kernel: Kernel, target: Target) -> tuple[Hashable, Kernel, list[int], Schedule]:
    """What all code that gives its bits has in common, its general form and numbers, and the schedule it would like."""
    plan = on_one_thread(kernel, target)[0]
    form, numbers = _generalised(kernel, plan)
    return (form, target, rounding_of(kernel, target)), form, numbers, without_ends(kernel, plan, target)


def _serves(made: Schedule, kernel: Kernel, wanted: Schedule) -> bool:
    """Whether general code that was made for other sizes can run these, and about as fast as their own would."""
    for axis in made.overlapping:
        size, step = kernel.sizes[axis], made.step(axis)
        if size < step or (step != wanted.step(axis) and math.ceil(size / step) * step > _MOST_OVERLAP * size):
            return False
    if made.panel is None:
        fitting = general_panel(wanted) is None
    else:
        row = made.step(made.vector or 0) * kernel.instructions[made.panel[0]].dtype.itemsize
        fitting = kernel.sizes[-1] * row <= LARGEST_PANEL
    return fitting and 2 * math.prod(made.tile.values()) > math.prod(wanted.tile.values())


def _generalised(kernel: Kernel, plan: Schedule) -> tuple[Kernel, list[int]]:
    """The kernel with its numbers taken out, and those numbers. Zeros and ones decide the form of the code."""
    # Where stores collide, tiles at the edges would change the order of adding, unless that loop is the innermost.
    colliding = [axis for axis in plan.order if axis in kernel.colliding]
    tiled = [axis for axis in colliding if plan.step(axis) > 1]
    fixed = [] if tiled == colliding[-1:] else tiled
    inner = {plan.vector, *plan.tile, *plan.summed}
    known = [axis in fixed or (size <= LARGEST_BUILT_IN and axis in inner) for axis, size in enumerate(kernel.sizes)]
    built_in = tuple([size if is_known else None for size, is_known in zip(kernel.sizes, known)])
    form, in_instructions = _form_of(kernel.outline(), built_in)
    sizes = [size for size, known in zip(kernel.sizes, built_in) if known is None]
    strides = [stride for _, own in kernel.operands for stride in own if stride not in (0, 1)]
    return form, sizes + strides + in_instructions


@functools.lru_cache(maxsize=1024)
def _form_of(outline: Kernel, built_in: tuple[int | None, ...]) -> tuple[Kernel, list[int]]:
    """Also returns the numbers from the instructions. They follow the sizes and the operands' strides."""
    numbers: list[int] = []

    def given(number: int) -> Any:
        if number in (0, 1):
            return number
        numbers.append(number)
        return Given(len(numbers) - 1)

    sizes = tuple(given(2) if size is None else size for size in built_in)
    operands = tuple((dtype, tuple(map(given, strides))) for dtype, strides in outline.operands)
    instructions, count = [], len(numbers)
    for x in outline.instructions:
        if x.op in ("load", "store") and x.offset:
            x = x._replace(offset=given(x.offset))
        elif x.op == "index":
            x = x._replace(offset=given(x.offset), strides=tuple(map(given, x.strides)))
        elif x.op == "mix":
            x = x._replace(constant=x.constant._replace(cells=tuple(map(given, x.constant.cells))))
        elif x.op == "check":
            x = x._replace(bounds=tuple(map(given, x.bounds)))
        elif x.op == "literal" and x.dtype == INT64:
            x = x._replace(constant=given(x.constant))
        instructions.append(x)
    return outline._replace(sizes=sizes, operands=operands, instructions=Instructions(instructions)), numbers[count:]
