"""Two kinds of code for a kernel, which give the same bits.

Tuned code has every size and stride built in. General code reads them from its arguments, so it serves sizes that
have never been seen, without a wait for LLVM. It is somewhat slower, mostly at the ends of rows.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from tinygrad_de.compiler.cpu.machine_code import COMPILING, Code, compile_kernels, find
from tinygrad_de.compiler.cpu.schedule import Schedule, general_schedule, schedule, useful_threads
from tinygrad_de.compiler.plan import Given, Kernel
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.machine.target import Target
from tinygrad_de.programs.program import Program

_TUNED_AT_ONCE, _MOST_PATIENCE = 4, 500
_LARGEST_BUILT_IN = 4
"""Such short axes are mostly a window's taps or an image's colours, which do not change."""


class Family:
    """Programs that look alike but for their sizes, and how many there have been. It decides nothing but speed."""

    def __init__(self) -> None:
        self.members = 0

    def is_restless(self) -> bool:
        return self.members > _TUNED_AT_ONCE

    def patience(self) -> int:
        """How many calls a member must get to be tuned: few among a network's layers, many among a text's lengths."""
        return min(self.members**2 // 8, _MOST_PATIENCE)


def join_family(program: Program) -> Family:
    family = _family(frozenset(step.op.name for step in program.steps), len(program.outputs))
    family.members += 1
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
    kernels: Iterable[Kernel], target: Target, threads: int, general: bool, only_general: bool = False
) -> dict[Kernel, Call]:
    """Tuned code where it exists, unless `only_general`. What is missing is made, `general` or tuned."""
    with COMPILING:
        codes: dict[Hashable, Code] = {}
        missing: dict[Hashable, tuple[Kernel, Schedule]] = {}
        choices: dict[Kernel, tuple[Hashable, list[int] | None]] = {}
        for kernel in dict.fromkeys(kernels):
            key: Hashable = kernel, target, threads
            form, numbers = kernel, None
            if only_general or (general and find(key) is None):
                plan = general_schedule(kernel, target)
                form, numbers = _generalised(kernel, plan)
                key = form, target, _what_rounding_depends_on(kernel, plan)
            if code := find(key):
                codes[key] = code
            else:
                missing.setdefault(key, (form, schedule(kernel, target, threads) if numbers is None else plan))
            choices[kernel] = key, numbers
        codes |= compile_kernels(missing, target)
    calls = {}
    for kernel, (key, numbers) in choices.items():
        plan = codes[key].schedule
        parts = max(1, plan.parts)
        if numbers is not None and plan.split is not None:
            tiles = kernel.sizes[plan.split] // plan.step(plan.split)
            parts = max(1, min(useful_threads(kernel, target, threads), tiles))
        calls[kernel] = Call(codes[key], parts, numbers)
    return calls


def _what_rounding_depends_on(kernel: Kernel, plan: Schedule) -> Hashable:
    """The order in which terms are added. General code may keep the rest of its first schedule for all sizes."""
    if kernel.colliding:
        return plan.vector, plan.summed, plan.order, *plan.tile.items()
    return plan.vector, plan.summed, *[plan.step(axis) for axis in plan.summed]


def _generalised(kernel: Kernel, plan: Schedule) -> tuple[Kernel, list[int]]:
    """The kernel with its numbers taken out, and those numbers. Zeros and ones decide the form of the code."""
    numbers: list[int] = []

    def given(number: int) -> Any:
        if number in (0, 1):
            return number
        numbers.append(number)
        return Given(len(numbers) - 1)

    # Where stores collide, tiles at the edges would change the order of adding, unless that loop is the innermost.
    colliding = [axis for axis in plan.order if axis in kernel.colliding]
    tiled = [axis for axis in colliding if plan.step(axis) > 1]
    fixed = [] if tiled == colliding[-1:] else tiled
    sizes = [n if n <= _LARGEST_BUILT_IN or axis in fixed else given(n) for axis, n in enumerate(kernel.sizes)]
    operands = [(dtype, tuple(map(given, strides))) for dtype, strides in kernel.operands]
    instructions = []
    for x in kernel.instructions:
        if x.op in ("load", "store") and x.offset:
            x = x._replace(offset=given(x.offset))
        elif x.op == "index":
            x = x._replace(offset=given(x.offset), strides=tuple(map(given, x.strides)))
        elif x.op == "mix":
            x = x._replace(cells=tuple(map(given, x.cells)))
        elif x.op == "check":
            x = x._replace(bounds=tuple(map(given, x.bounds)))
        elif x.op == "literal" and x.dtype == INT64:
            x = x._replace(number=given(x.number))
        instructions.append(x)
    return kernel._replace(sizes=tuple(sizes), operands=tuple(operands), instructions=tuple(instructions)), numbers
