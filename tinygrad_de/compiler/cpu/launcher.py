"""A plan as something to call: its kernels compiled, its arena allocated and its steps written into a table."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.backends import get_backend
from tinygrad_de.compiler.cpu.emitter import emit
from tinygrad_de.compiler.cpu.pacing import Pacer
from tinygrad_de.compiler.cpu.runtime import runtime
from tinygrad_de.compiler.cpu.schedule import estimate, schedule
from tinygrad_de.compiler.cpu.target import Target, load
from tinygrad_de.compiler.expressions import Buffer, View
from tinygrad_de.compiler.lowering import lower
from tinygrad_de.compiler.memory import aligned_empty
from tinygrad_de.compiler.plan import HostCall, Kernel, Launch, Loop, Plan
from tinygrad_de.engine.dtypes import BYTE
from tinygrad_de.engine.modes import using
from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.indexing import range_error
from tinygrad_de.programs.program import Program

_WORTH_THREADS = 150_000  # Cycles. A shorter program loses more by moving its data between cores than it gains.
_ALWAYS_THREADS = 4_000_000
_CACHED_KERNELS = 4096
_COMPILING = threading.RLock()
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

if hasattr(
    os, "register_at_fork"
):  # A child must not inherit LLVM, and its lock, in the middle of another thread's work.
    os.register_at_fork(
        before=_COMPILING.acquire, after_in_parent=_COMPILING.release, after_in_child=_COMPILING.release
    )


class Code(NamedTuple):
    address: int
    parts: int
    engine: Any


_compiled: OrderedDict[tuple[Kernel, Target, int], Code] = OrderedDict()


def plan_for(program: Program, in_place: Mapping[int, int], target: Target) -> Plan:
    return lower(program, in_place, target.vector_bytes, lambda kernel: estimate(kernel, target))


def source_of(kernels: Sequence[Kernel], target: Target, threads: int) -> tuple[str, list[int]]:
    """One LLVM module with the functions k0, k1, ..., and the number of parts of each."""
    schedules = [schedule(kernel, target, threads) for kernel in kernels]
    functions = [emit(f"k{number}", *pair) for number, pair in enumerate(zip(kernels, schedules))]
    declarations = sorted(set().union(*[needed for _, needed in functions]))
    return "\n".join([*declarations, *[text for text, _ in functions]]), [plan.parts for plan in schedules]


def _compile(kernels: Iterable[Kernel], target: Target, threads: int) -> dict[Kernel, Code]:
    found = {kernel: _compiled.pop((kernel, target, threads), None) for kernel in dict.fromkeys(kernels)}
    missing = [kernel for kernel, code in found.items() if code is None]
    if missing:
        source, parts = source_of(missing, target, threads)
        engine, _ = load(source, target)
        for number, kernel in enumerate(missing):
            found[kernel] = Code(engine.get_function_address(f"k{number}"), parts[number], engine)
    codes = {kernel: code for kernel, code in found.items() if code is not None}
    _compiled.update({(kernel, target, threads): code for kernel, code in codes.items()})
    while len(_compiled) > _CACHED_KERNELS:
        _compiled.popitem(last=False)
    return codes


class Launcher:
    """`call` and `error` are those of `Executable`. `call` keeps alive all that native code has addresses of."""

    def __init__(self, plan: Plan, target: Target, threads: int) -> None:
        cycles = plan.total(lambda kernel: estimate(kernel, target))
        threads = threads if cycles >= _WORTH_THREADS else 1
        launches = [step for step in plan.all_steps() if isinstance(step, Launch)]
        with _COMPILING:
            self._codes = _compile([launch.kernel for launch in launches], target, threads)
            runtime()
        self._parts, self._threads = max((code.parts for code in self._codes.values()), default=1), threads
        self._kept: list[Any] = []
        self._raised: list[BaseException] = []
        self._checks: list[tuple[ctypes.c_int64, dict[str, Any]]] = []
        program = ctypes.c_void_p(self._words([*self._table(plan), len(plan.arguments)]))
        self.call: Callable[[tuple[Any, ...]], int] = functools.partial(runtime().enter, program)
        if self._parts > 1:
            self.call = functools.partial(Pacer.call, Pacer(self._parts, program, cycles < _ALWAYS_THREADS))
        vars(self.call)["memory"] = self._codes, self._kept

    def error(self) -> BaseException:
        if self._raised:
            return self._raised.pop()
        culprit, bounds = next((c, b) for c, b in self._checks if c.value != b["low"] or b["low"] >= b["high"])
        index, culprit.value = culprit.value, bounds["low"]
        return range_error(index, **bounds)

    def _words(self, words: Sequence[int]) -> int:
        self._kept.append(np.array(words, np.int64))
        return int(self._kept[-1].ctypes.data)

    def _table(self, plan: Plan) -> tuple[int, int]:
        """The addresses of a plan's steps and of its bases."""
        self._kept.append(arena := aligned_empty((plan.arena_sizes.get("cpu", 0),), BYTE))
        slots = {buffer: slot for slot, buffer in enumerate(plan.arguments, 1)}

        def place(buffer: Buffer | None, offset: int) -> tuple[int, int]:
            assert buffer is not None
            return slots.get(buffer, plan.arena_slot), plan.offsets.get(buffer, 0) + offset * buffer.dtype.itemsize

        words: list[int] = []
        last = 0
        for step in plan.steps:
            if isinstance(step, Launch):
                function, parts, _ = self._codes[step.kernel]
                arguments = [word for argument in step.arguments for word in place(*argument)]
                if step.kernel.instructions[-1].op == "check":
                    # The offending index goes to a word of its own, which holds a valid one until then.
                    bounds = next(x.attributes for x in step.origins if x.op.family == "check")
                    self._checks.append((culprit := ctypes.c_int64(bounds["low"]), bounds))
                    self._kept.append(culprit)
                    operand = step.kernel.instructions[-1].detail[0]
                    arguments[2 * operand : 2 * operand + 2] = 0, ctypes.addressof(culprit) - arena.ctypes.data
            elif isinstance(step, Loop):
                if not step.length or not step.bindings:
                    continue
                function, parts = runtime().loop, 1
                arguments = [*self._table(step.body), step.length, len(step.bindings)]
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
            last = len(words)
            words += [function, parts, 3 + len(arguments), *arguments]
        return self._words([*words, 0]), self._words([arena.ctypes.data, *[0] * len(plan.arguments)])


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
        # The kernel may be the user's: it gets copies, so that nothing it keeps points into the arena.
        inputs = [array(*x).copy() for x in step.inputs]
        with using(trace=None):
            results = get_backend("cpu").run(step.step.op.kernel, *inputs, **step.step.attributes)
        for output, result in zip(step.outputs, results if step.step.parts else [results], strict=True):
            array(*output)[...] = result
    except BaseException as error:  # ctypes would print it and carry on.
        raised.append(error)
        return 1
    return 0
