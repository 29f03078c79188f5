"""Running a plan on the CPU: on general code at first if its sizes keep changing, and on threads if they pay."""

from __future__ import annotations

import copy
import functools
import math
import time
from collections.abc import Mapping
from typing import Any

from tinygrad_de.compiler.cpu import arenas
from tinygrad_de.compiler.cpu.chains import chained
from tinygrad_de.compiler.cpu.pacing import Pacer
from tinygrad_de.compiler.cpu.recomputing import with_recomputing
from tinygrad_de.compiler.cpu.schedule import estimate
from tinygrad_de.compiler.cpu.tables import Entry, Table
from tinygrad_de.compiler.cpu.tiers import Family, calls_for
from tinygrad_de.compiler.lowering import lower
from tinygrad_de.compiler.plan import Kernel, Launch, Loop, Plan
from tinygrad_de.machine.target import Target
from tinygrad_de.programs.program import Program

_WORTH_THREADS = 150_000  # Cycles. A shorter program loses more by moving its data between cores than it gains.
_CYCLES_PER_PART = 20_000
_ALWAYS_THREADS = 4_000_000
_CYCLES_TO_TUNE = 100_000_000  # Of general code, for each kernel: about thrice what LLVM would take.


def plan_for(program: Program, in_place: Mapping[int, int], target: Target) -> Plan:
    return lower(program, in_place, target.vector_bytes, lambda kernel: estimate(kernel, target))


def _threads_of_kernels(plan: Plan, threads: int) -> dict[Kernel, int]:
    """In a chain, the blocks are shared out and the kernels are not."""
    found: dict[Kernel, int] = {}
    for step in plan.steps:
        if isinstance(step, Launch):
            found[step.kernel] = threads
        elif isinstance(step, Loop):
            for kernel, count in _threads_of_kernels(step.body, 1 if step.lends_arena else threads).items():
                found.setdefault(kernel, count)
    return found


class Launcher:
    """`call` and `error` are those of `Executable`.

    If its `family` comes in many sizes, it starts on general code. Tuned code takes over sooner if the calls are long.
    Without a family it runs the plan's steps just as they are.

    Args:
        paced: Find out from time to time whether threads pay. That needs calls that follow each other evenly.
        general: Stay on general code, as `at_length` needs.
    """

    def __init__(
        self,
        plan: Plan,
        target: Target,
        threads: int,
        family: Family | None = None,
        paced: bool = True,
        general: bool = False,
    ) -> None:
        self._cycles = cycles = plan.total(lambda kernel: estimate(kernel, target))
        is_long = cycles >= min(_WORTH_THREADS, 2 * _CYCLES_PER_PART * len(plan.steps))
        self._target, self._threads = target, threads if is_long else 1
        self._pacer = Pacer() if paced and not general and cycles < _ALWAYS_THREADS else None
        self._family: Family | None = None
        if not (general or (family is not None and family.is_restless())):
            self._table = self._tuned(plan, rearranged=family is not None)
            return
        calls = calls_for(_threads_of_kernels(plan, self._threads), target, general=True, only_general=general)
        self._table, self._plan, self._runs = Table(plan, calls, self._threads), plan, 0
        untuned = sum(call.numbers is not None or cycles >= _WORTH_THREADS for call in calls.values())
        self._family, self._runs_to_tune = family if untuned else None, untuned * _CYCLES_TO_TUNE / (cycles + 1)
        for step in plan.all_steps():
            if isinstance(step, Launch) and step.kernel.instructions[-1].op != "check":
                step.sources = ()  # They would keep the whole trace alive.

    def _tuned(self, plan: Plan, rearranged: bool = True) -> Table:
        if rearranged and self._cycles >= _WORTH_THREADS:
            plan = chained(with_recomputing(plan), self._target, self._threads)
        calls = calls_for(_threads_of_kernels(plan, self._threads), self._target, general=False)
        return Table(plan, calls, self._threads)

    @property
    def call(self) -> Entry:
        table = self._table
        return (
            functools.partial(Launcher.run, self) if table.parts > 1 or table.borrowed or self._family else table.plain
        )

    def error(self) -> BaseException:
        return self._table.error()

    def run(self, arrays: tuple[Any, ...]) -> int:
        """As `call`, which is quicker for a tiny program."""
        if self._family:
            self._runs += 1
            if self._runs > min(self._family.patience(), self._runs_to_tune):
                self._table, self._family = self._tuned(self._plan), None
                del self._plan
        table = self._table
        if table.parts == 1:
            entry = table.plain
        elif self._pacer is None or self._pacer.wants_threads():
            table.runtime.wake_helpers(table.parts)
            entry = table.threaded
        else:
            entry = table.alone
        # After a plain call Python would raise a pending Ctrl-C here, before the caller has stored the results.
        if not table.borrowed:
            (status,) = map(entry, (arrays,))
        else:
            key, arena = arenas.borrow(table.borrowed)
            (status,) = map(entry, ((*arrays, arena),))
            arenas.IDLE[key] = arena
        return status

    def at_length(self, length: int) -> Launcher:
        """For a plan of elementwise work on vectors of one length, a launcher for shorter ones, in the same memory."""
        longest = max([math.prod(kernel.sizes) for kernel in _threads_of_kernels(self._plan, 1)])
        parts = max(1, min(self._threads, int(length / longest * self._cycles / _CYCLES_PER_PART)))
        other = copy.copy(self)
        other._table = self._table.at_length(self._plan, length, parts)
        return other

    def time_steps(self, arrays: tuple[Any, ...]) -> list[float]:
        """Run once, and give the seconds of each step of the plan. Loops that run side by side count as the first."""
        table, seconds = self._table, []
        key, arena = arenas.borrow(table.borrowed)
        arrays = *arrays, arena
        for entry in map(table.one_step, table.starts):
            table.runtime.wake_helpers(table.parts)
            begun = time.perf_counter()
            entry(arrays)
            seconds.append(time.perf_counter() - begun)
        arenas.IDLE[key] = arena  # In a new one, each first write to a page would count.
        return seconds
