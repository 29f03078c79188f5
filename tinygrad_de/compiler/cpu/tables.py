"""A plan as the table of steps that the native runtime walks."""

from __future__ import annotations

import copy
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_de.backends import get_backend
from tinygrad_de.compiler.cpu import arenas
from tinygrad_de.compiler.cpu.tiers import Call
from tinygrad_de.compiler.expressions import Buffer, View
from tinygrad_de.compiler.memory import aligned_empty
from tinygrad_de.compiler.plan import HostCall, Kernel, Launch, Loop, Plan
from tinygrad_de.engine.dtypes import BYTE
from tinygrad_de.engine.modes import using
from tinygrad_de.machine.runtime import runtime
from tinygrad_de.machine.target import COMPILING
from tinygrad_de.ops import PRIMITIVES, DType, Shape
from tinygrad_de.ops.indexing import range_error

Entry: TypeAlias = Callable[[tuple[Any, ...]], int]

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class Table:
    """Its entries keep alive all that native code has addresses of.

    Attributes:
        plain, threaded, alone: Entries for a program that is never shared out, and for one with and without helpers.
        borrowed: The bytes of the arena that must follow the arguments, if it needs one.
        parts: The most threads that any step can use.
    """

    def __init__(self, plan: Plan, calls: Mapping[Kernel, Call], threads: int) -> None:
        with COMPILING:
            self.runtime = runtime()
        self._calls, self._threads = calls, threads
        self.parts = max((call.parts for call in calls.values()), default=1)
        self._kept: list[Any] = [calls]
        self._raised: list[BaseException] = []
        self._checks: list[tuple[ctypes.c_int64, dict[str, Any]]] = []
        self.borrowed = arenas.need(self, plan.arena_sizes.get("cpu", 0))
        self._steps, bases, self.starts = self._table(plan, bool(self.borrowed))
        self._header = bases, len(plan.arguments) + bool(self.borrowed)
        self._enter()

    def _entry(self, steps: np.ndarray, way: int) -> Entry:
        return self.runtime.entry((steps.ctypes.data, *self._header), way, (steps, self._kept))

    def _enter(self) -> None:
        self.plain = self.threaded = self.alone = self._entry(self._steps, self.runtime.plain)
        if self.parts > 1:
            self.threaded = self._entry(self._steps, self.runtime.threaded)
            self.alone = self._entry(self._steps, self.runtime.alone)

    def at_length(self, plan: Plan, length: int, parts: int) -> Table:
        """If `plan` is general code for elementwise work on vectors: the same for another length."""
        other = copy.copy(self)
        other.parts, other._steps = parts, self._steps.copy()
        for step, start in zip(plan.steps, self.starts):
            if isinstance(step, Launch) and start is not None and step.kernel.sizes:
                other._steps[start + 1] = parts
                other._steps[start + 3 + 2 * len(step.arguments)] = length  # The first number after the operands.
        other._enter()
        return other

    def one_step(self, start: int | None) -> Entry:
        """The entry for only the step that is at one of the `starts`."""
        words = self._steps[:0] if start is None else self._steps[start : start + self._steps[start + 2]]
        return self._entry(np.append(words, 0), self.runtime.threaded)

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
                function, parts = self.runtime.loop, 1
                body, bases, _ = self._table(step.body, step.lends_arena)
                arguments = [body.ctypes.data, bases, step.length, len(step.bindings)]
                for buffer, offset, stride in step.bindings:
                    arguments += [*place(buffer, offset), stride * buffer.dtype.itemsize]
                if step.alongside:  # One more part of the step before.
                    words[last + 1 : last + 3] = words[last + 1] + 1, words[last + 2] + len(arguments)
                    words += arguments
                    self.parts = max(self.parts, min(words[last + 1], self._threads))
                    continue
            else:
                self._kept.append(callback := _CALLBACK(functools.partial(_call_back, step, place, self._raised)))
                function, parts, arguments = ctypes.cast(callback, ctypes.c_void_p).value or 0, 1, []
            starts[-1] = last = len(words)
            words += [function, parts, 3 + len(arguments), *arguments]
        own_bases = self._words([arena.ctypes.data, *[0] * (len(plan.arguments) + 1)])
        return self._words([*words, 0]), own_bases.ctypes.data, starts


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
