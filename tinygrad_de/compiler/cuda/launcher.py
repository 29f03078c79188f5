"""A program on one GPU as something to call: its kernels compiled, its arena allocated and its launches laid out.

No input is ever overwritten, so a failed check need not stop anything: it leaves a note, which is read at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from tinygrad_de.backends import Array, get_backend
from tinygrad_de.compiler.cuda.emitter import BLOCK, OPTIONS, Module
from tinygrad_de.compiler.cuda.mapping import estimate
from tinygrad_de.compiler.cuda.splitting import Product
from tinygrad_de.compiler.cuda.waves import BY_VALUE, Wave, in_waves
from tinygrad_de.compiler.expressions import Buffer, View
from tinygrad_de.compiler.lowering import lower
from tinygrad_de.compiler.plan import HostCall, Instruction, Kernel, Launch, Loop, Plan
from tinygrad_de.engine.dtypes import BYTE, INT64
from tinygrad_de.engine.modes import using
from tinygrad_de.ops import Shape
from tinygrad_de.ops.indexing import range_error
from tinygrad_de.ops.movement import TRANSFER
from tinygrad_de.programs.program import Program

_WARP_BYTES = 128
_NEVER_WAITING = ("cumsum", "argsort")

Action: TypeAlias = Callable[[list[Any], list[int]], None]
"""Given CuPy's pointers to a plan's arguments and then its arena, and the same as addresses, followed by a 0."""


def plan_for(program: Program, device: str, by_value: Collection[int] = ()) -> Plan:
    """Plan a simplified program. The inputs at `by_value` are single numbers, which a first launch puts in memory."""
    plan = lower(program, {}, _WARP_BYTES, estimate)
    arguments, stores = list(plan.arguments), []
    for position in by_value:
        home = arguments[position]
        arguments[position] = Buffer(dtype := home.dtype, 1, BY_VALUE)
        instructions = Instruction("load", dtype, (), operand=0), Instruction("store", dtype, (0,), operand=1)
        kernel = Kernel((), 0, ((dtype, ()),) * 2, instructions, frozenset(), None)
        stores.append(Launch(kernel, [(arguments[position], 0), (home, 0)], device, []))
    return in_waves([*stores, *plan.steps], arguments, device)


def _waves(plan: Plan) -> list[Wave]:
    steps: list[Any] = plan.all_steps()
    return [step for step in steps if isinstance(step, Wave)]


class Launcher:
    """Call it with the plan's arguments: arrays on the device, but NumPy ones for those passed by value."""

    def __init__(self, plan: Plan, device: str) -> None:
        self._backend = get_backend(device)
        self._by_value = [buffer.device == BY_VALUE for buffer in plan.arguments]
        self._backend.run(self._prepare, plan)

    def _prepare(self, cupy: Any, plan: Plan) -> None:
        module, waves = Module(), _waves(plan)
        entries = {wave: module.add(wave) for wave in waves}
        compiled = cupy.RawModule(code=module.source(), options=OPTIONS)
        kernels = {wave: (compiled.get_function(name), blocks) for wave, (name, blocks) in entries.items()}
        checks = [x for wave in waves for x in wave.launches if x.kernel.instructions[-1].op == "check"]
        self._arena = cupy.empty(plan.arena_sizes.get(self._backend.device, 0), BYTE)
        self._notes = _Notes(cupy, checks)
        self._actions = _Actions(cupy, plan, kernels, self._notes).actions

    def __call__(self, arrays: Sequence[Array]) -> None:
        self._backend.run(self._run, arrays)

    def _run(self, _: Any, arrays: Sequence[Array]) -> None:
        pointers = [x if by_value else x.data for x, by_value in zip(arrays, self._by_value, strict=True)]
        # CuPy passes a Python int as eight bytes, which serves for an address and for the bits of any number.
        addresses = [
            int.from_bytes(x.tobytes(), "little", signed=True) if by_value else x.ptr
            for x, by_value in zip(pointers, self._by_value)
        ]
        pointers.append(self._arena.data)
        addresses += pointers[-1].ptr, 0
        self._notes.begin()
        for action in self._actions:
            action(pointers, addresses)
        self._notes.end()


class _Notes:
    """Two words on the device for each check: whether it has failed, and an index that made it fail."""

    def __init__(self, cupy: Any, checks: list[Launch]) -> None:
        found = [(next(x for x in check.origins if x.op.family == "check"), check) for check in checks]
        found.sort(key=lambda pair: pair[0].order)
        self._bounds = [step.attributes for step, _ in found]
        self._words, self._clean = cupy.zeros((len(checks), 2), INT64), True
        self.addresses = {
            check.arguments[check.kernel.instructions[-1].operand][0]: self._words.data.ptr + 16 * number
            for number, (_, check) in enumerate(found)
        }

    def begin(self) -> None:
        if not self._clean:
            self._words.fill(0)
        self._clean = not self._bounds

    def inspect(self) -> None:
        """Wait for the device, if there are checks, and raise the error of the first that has failed."""
        for (failed, index), bounds in zip(self._words.get().tolist() if self._bounds else (), self._bounds):
            if failed:
                raise range_error(index, **bounds)

    def end(self) -> None:
        self.inspect()
        self._clean = True


class _Actions:
    """The steps of one plan as functions, with all that is the same on every call worked out."""

    def __init__(self, cupy: Any, plan: Plan, kernels: dict[Wave, tuple[Any, int]], notes: _Notes) -> None:
        self.cupy, self.plan, self.kernels, self.notes = cupy, plan, kernels, notes
        self.slots = {buffer: slot for slot, buffer in enumerate(plan.arguments)}
        makers: dict[type, Any] = {Wave: self._wave, Product: self._product, Loop: self._loop, HostCall: self._host}
        self.actions: list[Action] = [makers[type(step)](step) for step in plan.steps]

    def _place(self, buffer: Buffer, offset: int) -> tuple[int, int]:
        """Which pointer an element is counted from, and how many bytes after it it lies."""
        if buffer in self.notes.addresses:
            return -1, self.notes.addresses[buffer]
        start = self.plan.offsets.get(buffer, 0)
        return self.slots.get(buffer, len(self.plan.arguments)), start + offset * buffer.dtype.itemsize

    def _arrays(self, views: list[tuple[View, Shape]]) -> Callable[[list[Any]], list[Array]]:
        layouts, ndarray = [], self.cupy.ndarray
        for (buffer, offset, strides), shape in views:
            assert buffer is not None
            steps = tuple(stride * buffer.dtype.itemsize for stride in strides)
            layouts.append((shape, buffer.dtype, *self._place(buffer, offset), steps))
        return lambda pointers: [
            ndarray(shape, dtype, pointers[slot] + start, steps) for shape, dtype, slot, start, steps in layouts
        ]

    def _wave(self, wave: Wave) -> Action:
        (kernel, blocks), places = self.kernels[wave], [self._place(*operand) for operand in wave.operands]
        launch = functools.partial(kernel, (blocks,), (BLOCK,))
        return lambda _, addresses: launch(tuple([addresses[slot] + start for slot, start in places]))

    def _product(self, product: Product) -> Action:
        matrices, matmul = self._arrays(product.matrices), self.cupy.matmul

        def multiply(pointers: list[Any], _: list[int]) -> None:
            left, right, result = matrices(pointers)
            matmul(left, right, out=result)

        return multiply

    def _loop(self, loop: Loop) -> Action:
        body, length = _Actions(self.cupy, loop.body, self.kernels, self.notes).actions, loop.length
        bindings = [(*self._place(b, offset), stride * b.dtype.itemsize) for b, offset, stride in loop.bindings]

        def repeat(outer: list[Any], _: list[int]) -> None:
            for row in range(length):
                pointers = [outer[slot] + (start + row * stride) for slot, start, stride in bindings]
                addresses = [*[pointer.ptr for pointer in pointers], 0]
                for action in body:
                    action(pointers, addresses)

        return repeat

    def _host(self, call: HostCall) -> Action:
        inputs, outputs = self._arrays(call.inputs), self._arrays(call.outputs)
        cupy, step, notes = self.cupy, call.step, self.notes

        def run(pointers: list[Any], _: list[int]) -> None:
            if step.op.name not in _NEVER_WAITING:  # It waits anyway, and must not see what a bad index has led to.
                notes.inspect()
            # The kernel may be the user's: it gets copies, so that nothing it keeps points into the arena.
            copies = [array.copy() for array in inputs(pointers)]
            with using(trace=None):
                results = copies[0] if step.op is TRANSFER else step.op.kernel(cupy, *copies, **step.attributes)
            for output, result in zip(outputs(pointers), results if step.parts else [results], strict=True):
                output[...] = result

        return run
