"""A plan as something to call: its kernels compiled, and its steps written into a table."""

from __future__ import annotations

import copy
import ctypes
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_de.backends import get_backend
from tinygrad_de.compiler.cpu import arenas
from tinygrad_de.compiler.cpu.pacing import Pacer
from tinygrad_de.compiler.cpu.schedule import estimate
from tinygrad_de.compiler.cpu.tiers import Family, calls_for
from tinygrad_de.compiler.expressions import Buffer, View
from tinygrad_de.compiler.lowering import lower
from tinygrad_de.compiler.memory import aligned_empty
from tinygrad_de.compiler.plan import HostCall, Kernel, Launch, Loop, Plan
from tinygrad_de.engine.dtypes import BYTE
from tinygrad_de.engine.modes import using
from tinygrad_de.machine.runtime import runtime
from tinygrad_de.machine.target import COMPILING, Target
from tinygrad_de.ops import PRIMITIVES, DType, Shape
from tinygrad_de.ops.indexing import range_error
from tinygrad_de.programs.program import Program

_WORTH_THREADS = 150_000  # Cycles. A shorter program loses more by moving its data between cores than it gains.
_CYCLES_PER_PART = 20_000
_ALWAYS_THREADS = 4_000_000
_CYCLES_TO_TUNE = 100_000_000  # Of general code, for each kernel: about thrice what LLVM would take.
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def plan_for(program: Program, in_place: Mapping[int, int], target: Target) -> Plan:
    return lower(program, in_place, target.vector_bytes, lambda kernel: estimate(kernel, target))


class Launcher:
    """`call` and `error` are those of `Executable`. `call` keeps alive all that native code has addresses of.

    If its `family` comes in many sizes, it starts on general code. Tuned code takes over sooner if the calls are long.

    Args:
        paced: Find out from time to time whether threads pay. That needs calls that follow each other evenly.
        stretched: The plan is elementwise work on vectors of one length, for `at_length`.
    """

    def __init__(
        self,
        plan: Plan,
        target: Target,
        threads: int,
        family: Family | None = None,
        paced: bool = True,
        stretched: bool = False,
    ) -> None:
        cycles = plan.total(lambda kernel: estimate(kernel, target))
        self._target, self._threads = target, threads if cycles >= _WORTH_THREADS else 1
        kernels = [step.kernel for step in plan.all_steps() if isinstance(step, Launch)]
        general = stretched or (family is not None and family.is_restless())
        self._calls = calls_for(kernels, target, self._threads, general, only_general=stretched)
        self._cycles_each = cycles / max(math.prod(kernel.sizes) for kernel in kernels) if stretched else 0
        with COMPILING:
            self._runtime = runtime()
        untuned = sum(call.numbers is not None for call in self._calls.values())
        self._family, self._runs = family if untuned else None, 0
        self._runs_to_tune = untuned * _CYCLES_TO_TUNE / (cycles + 1)
        self._parts = max((call.parts for call in self._calls.values()), default=1)
        self._kept: list[Any] = []
        self._raised: list[BaseException] = []
        self._checks: list[tuple[ctypes.c_int64, dict[str, Any]]] = []
        self._launches: list[tuple[np.ndarray, int, Kernel]] = []
        size = plan.arena_sizes.get("cpu", 0)
        self._borrowed = arenas.need(self, size)
        self._steps, bases, self._starts = self._table(plan, bool(self._borrowed))
        self._header = self._steps.ctypes.data, bases, len(plan.arguments) + bool(self._borrowed)
        self._pacer = Pacer() if paced and not stretched and cycles < _ALWAYS_THREADS else None
        self._plain = self._entry(self._runtime.plain)
        if self._threads > 1 or self._parts > 1:
            self._threaded = self._entry(self._runtime.threaded)
            self._alone = self._pacer and self._entry(self._runtime.alone)

    def _entry(self, way: int) -> Callable[[tuple[Any, ...]], int]:
        return self._runtime.entry(self._header, way, (self._calls, self._kept))

    @property
    def call(self) -> Callable[[tuple[Any, ...]], int]:
        return (
            functools.partial(Launcher.run, self) if self._parts > 1 or self._borrowed or self._family else self._plain
        )

    def run(self, arrays: tuple[Any, ...]) -> int:
        """As `call`, which is quicker for a tiny program."""
        if self._family:
            self._runs += 1
            if self._runs > min(self._family.patience(), self._runs_to_tune):
                self._tune()
        if self._parts == 1:
            entry: Any = self._plain
        elif self._pacer is None or self._pacer.wants_threads():
            self._runtime.wake_helpers(self._parts)
            entry = self._threaded
        else:
            entry = self._alone
        # After a plain call Python would raise a pending Ctrl-C here, before the caller has stored the results.
        if not self._borrowed:
            (status,) = map(entry, (arrays,))
        else:
            key, arena = arenas.borrow(self._borrowed)
            (status,) = map(entry, ((*arrays, arena),))
            arenas.IDLE[key] = arena
        return status  # type: ignore[no-any-return]

    def at_length(self, length: int) -> Launcher:
        """A launcher for vectors of this length, which is at most that of the plan. It shares this one's memory."""
        other, table = copy.copy(self), self._steps.copy()
        other._parts = max(1, min(self._threads, int(length * self._cycles_each / _CYCLES_PER_PART)))
        for _, start, kernel in self._launches:
            if kernel.sizes:  # Its first number, the length, follows the operands.
                table[start + 1], table[start + 3 + 2 * len(kernel.operands)] = other._parts, length
        other._header, other._kept = (table.ctypes.data, *self._header[1:]), [table, self]
        other._plain, other._threaded = other._entry(self._runtime.plain), other._entry(self._runtime.threaded)
        return other

    def _tune(self) -> None:
        calls = calls_for(self._calls, self._target, self._threads, general=False)
        self._kept.append(calls)
        for words, start, kernel in self._launches:
            words[start : start + 2] = calls[kernel].code.address, calls[kernel].parts
            self._parts = max(self._parts, calls[kernel].parts)
        self._family = None

    def time_steps(self, arrays: tuple[Any, ...]) -> list[float]:
        """Run once, and give the seconds of each step of the plan. Loops that run side by side count as the first."""
        key, arena = arenas.borrow(self._borrowed)
        steps, arrays, seconds = self._steps, (*arrays, arena), []
        for start in self._starts:
            alone = np.append(steps[start : start + steps[start + 2]] if start is not None else steps[:0], 0)
            entry = self._runtime.entry((alone.ctypes.data, *self._header[1:]), self._runtime.threaded, alone)
            self._runtime.wake_helpers(self._parts)
            begun = time.perf_counter()
            entry(arrays)
            seconds.append(time.perf_counter() - begun)
        arenas.IDLE[key] = arena  # In a new one, each first write to a page would count.
        return seconds

    def error(self) -> BaseException:
        if self._raised:
            return self._raised.pop()
        culprit, bounds = next((c, b) for c, b in self._checks if c.value != b["low"] or b["low"] >= b["high"])
        index, culprit.value = culprit.value, bounds["low"]
        return range_error(index, **bounds)

    def _words(self, words: Sequence[int]) -> np.ndarray:
        self._kept.append(array := np.array(words, np.int64))
        return array

    def _table(self, plan: Plan, borrowed: bool = False) -> tuple[np.ndarray, int, list[int | None]]:
        """A plan's steps, the address of its bases, and where each step starts. A borrowed arena is the last base."""
        self._kept.append(arena := aligned_empty((0 if borrowed else plan.arena_sizes.get("cpu", 0),), BYTE))
        slots = {buffer: slot for slot, buffer in enumerate(plan.arguments, 1)}
        arena_slot, offsets = len(plan.arguments) + 1 if borrowed else 0, plan.offsets

        def place(buffer: Buffer | None, offset: int) -> tuple[int, int]:
            assert buffer is not None
            return slots.get(buffer, arena_slot), offsets.get(buffer, 0) + offset * buffer.dtype.itemsize

        words: list[int] = []
        starts: list[int | None] = []
        last = 0
        for step in plan.steps:
            starts.append(None)
            if isinstance(step, Launch):
                (function, _, _), parts, numbers = self._calls[step.kernel]
                arguments = [word for argument in step.arguments for word in place(*argument)] + (numbers or [])
                if step.kernel.instructions[-1].op == "check":
                    # The offending index goes to a word of its own, which holds a valid one until then.
                    bounds = next(x.attributes for x in step.origins if x.op.family == "check")
                    self._checks.append((culprit := ctypes.c_int64(bounds["low"]), bounds))
                    self._kept.append(culprit)
                    operand = step.kernel.instructions[-1].operand
                    arguments[2 * operand : 2 * operand + 2] = 0, ctypes.addressof(culprit) - arena.ctypes.data
            elif isinstance(step, Loop):
                if not step.length or not step.bindings:
                    continue
                function, parts = self._runtime.loop, 1
                body, bases, _ = self._table(step.body)
                arguments = [body.ctypes.data, bases, step.length, len(step.bindings)]
                for buffer, offset, stride in step.bindings:
                    arguments += [*place(buffer, offset), stride * buffer.dtype.itemsize]
                if step.alongside:  # One more part of the step before.
                    words[last + 1 : last + 3] = words[last + 1] + 1, words[last + 2] + len(arguments)
                    words += arguments
                    self._parts = max(self._parts, min(words[last + 1], self._threads))
                    continue
            else:
                self._kept.append(callback := _CALLBACK(functools.partial(_call_back, step, place, self._raised)))
                function, parts, arguments = ctypes.cast(callback, ctypes.c_void_p).value or 0, 1, []
            starts[-1] = last = len(words)
            words += [function, parts, 3 + len(arguments), *arguments]
        table = self._words([*words, 0])
        for step, start in zip(plan.steps, starts):
            if (self._family or self._cycles_each) and isinstance(step, Launch) and start is not None:
                self._launches.append((table, start, step.kernel))
        return table, self._words([arena.ctypes.data, *[0] * len(plan.arguments)]).ctypes.data, starts


@functools.lru_cache(maxsize=256)
def _array_at(address: int, dtype: DType, shape: Shape, strides: Shape) -> np.ndarray:
    """A view that owns no memory, so an entry that has gone stale is harmless."""
    first = np.frombuffer(memoryview((ctypes.c_char * dtype.itemsize).from_address(address)), dtype)
    return np.lib.stride_tricks.as_strided(first, shape, [stride * dtype.itemsize for stride in strides])


def _call_back(step: HostCall, place: Any, raised: list[BaseException], bases: int, *_: Any) -> int:
    def array(view: View, shape: Shape) -> np.ndarray:
        assert view.buffer is not None
        slot, offset = place(view.buffer, view.offset)
        address = ctypes.c_int64.from_address(bases + 8 * slot).value + offset
        return _array_at(address, view.buffer.dtype, shape, view.strides)

    try:
        op, inputs = step.step.op, [array(*x) for x in step.inputs]
        if PRIMITIVES.get(op.name) is not op:  # A user's kernel gets copies, so nothing it keeps points into the arena.
            inputs = [x.copy() for x in inputs]
        with using(trace=None):
            results = get_backend("cpu").run(op.kernel, *inputs, **step.step.attributes)
        for output, result in zip(step.outputs, results if step.step.parts else [results], strict=True):
            array(*output)[...] = result
    except BaseException as error:  # ctypes would print it and carry on.
        raised.append(error)
        return 1
    return 0
