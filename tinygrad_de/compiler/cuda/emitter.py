"""Kernels as CUDA C. Each is a device function, and a wave of them is one `__global__` that shares out its blocks.

Threads never talk to each other: there is no shared memory, shuffle or atomic operation.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import ExitStack

from tinygrad_de.compiler.cuda.builder import Builder, type_of
from tinygrad_de.compiler.cuda.mapping import mapping_of
from tinygrad_de.compiler.cuda.waves import BY_VALUE, Wave
from tinygrad_de.compiler.plan import REDUCTIONS, Instruction, Kernel
from tinygrad_de.compiler.scalars import Register, identity_of
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.ops import Shape

BLOCK = 128
"""Threads in a block."""
OPTIONS = ("--fmad=false",)
_MOST_BLOCKS = 1 << 13
_LARGEST_INT = 1 << 30  # Leaves room for the last step of a loop.


class Module:
    """The source of one program. Equal kernels, and equal waves, are written once."""

    def __init__(self) -> None:
        self._functions: dict[Kernel, str] = {}
        self._entries: dict[str, str] = {}

    def add(self, wave: Wave) -> tuple[str, int]:
        """The name of the wave's entry point, and the number of blocks to launch it with."""
        parameters, lines, names, first = [], [], {}, 0
        for number, (buffer, offset) in enumerate(wave.operands):
            kind, by_value = type_of(buffer.dtype), buffer.device == BY_VALUE
            parameters.append(f"long long a{number}" if by_value else f"{kind}* a{number}")
            names[buffer, offset] = f"&s{number}" if by_value else f"a{number}"
            if by_value:
                lines.append(f"  {kind} s{number}; memcpy(&s{number}, &a{number}, sizeof s{number});")
        for launch in wave.launches:
            function = self._functions.setdefault(launch.kernel, f"f{len(self._functions)}")
            blocks = min(-(-mapping_of(launch.kernel).threads // BLOCK), _MOST_BLOCKS)
            arguments = [f"(blockIdx.x - {first}) * {BLOCK} + threadIdx.x", str(blocks * BLOCK)]
            arguments += [names[argument] for argument in launch.arguments]
            first += blocks
            lines.append(f"  if (blockIdx.x < {first}) return {function}({', '.join(arguments)});")
        text = "\n".join([f"({', '.join(parameters)}) {{", *lines, "}"])
        return self._entries.setdefault(text, f"k{len(self._entries)}"), first

    def source(self) -> str:
        functions = [_Emitter(kernel).function(name) for kernel, name in self._functions.items()]
        head = f'extern "C" __global__ void __launch_bounds__({BLOCK})'
        return "\n\n".join(functions + [f"{head} {name}{text}" for text, name in self._entries.items()]) + "\n"


class _Emitter:
    """Position `i3` is that along axis 3, and `p0` is operand 0."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.mapping, self.code = kernel, mapping_of(kernel), Builder()
        self.values: dict[int, Register] = {}
        self.summed = range(len(kernel.sizes) - kernel.reduced, len(kernel.sizes))
        self.terms = [number for number, axes in enumerate(kernel.axes_of()) if not axes.isdisjoint(self.summed)]
        views = [self._view(x) for x in kernel.instructions if x.op in ("index", "load", "store")]
        reach = [abs(offset) + sum(n * abs(s) for n, s in zip(kernel.sizes, strides)) for offset, strides in views]
        # A GPU divides and multiplies 32-bit integers several times faster.
        self.integer = "int" if max(self.mapping.threads, *kernel.sizes, *reach, 0) < _LARGEST_INT else "long long"

    def function(self, name: str) -> str:
        code, instructions = self.code, self.kernel.instructions
        with ExitStack() as scopes:
            scopes.enter_context(code.block(f"for ({self.integer} t = first; t < {self.mapping.threads}; t += step)"))
            self._find_positions(scopes)
            for number in sorted(set(range(len(instructions))).difference(self.terms)):
                self._emit(number)
        pointers = [f"{type_of(dtype)}* p{number}" for number, (dtype, _) in enumerate(self.kernel.operands)]
        head = f"static __device__ __forceinline__ void {name}(int first, int step, {', '.join(pointers)}) {{"
        return "\n".join([head, *code.lines, "}"])

    def _loops(self, axes: Iterable[int], scopes: ExitStack) -> None:
        for axis in axes:
            head = f"for ({self.integer} i{axis} = 0; i{axis} < {self.kernel.sizes[axis]}; ++i{axis})"
            scopes.enter_context(self.code.block(head))

    def _find_positions(self, scopes: ExitStack) -> None:
        code, lines, integer = self.code, self.mapping.lines, self.integer
        for number, line in enumerate(lines):
            inner = math.prod(x.size for x in lines[number + 1 :])
            name = f"place{number}" if len(line.steps) > 1 else f"i{next(iter(line.steps))}"
            code.line(f"{integer} {name} = (unsigned {integer})t / {inner} % {line.size};")
        self._loops(self.mapping.serial, scopes)
        for number, line in enumerate(lines):
            (axis, step), *others = line.steps.items()
            if others:
                rest = f"rest{number}"
                code.line(f"{integer} {rest} = place{number}{''.join(f' - i{a} * {s}' for a, s in others)};")
                code.line(f"{integer} i{axis} = {rest} / {step};")
                code.line(f"if ({rest} < 0 || {rest} % {step} || i{axis} >= {self.kernel.sizes[axis]}) continue;")

    def _view(self, x: Instruction) -> tuple[int, Shape]:
        return x.offset, self.kernel.strides_of(x)

    def _offset(self, x: Instruction) -> str:
        offset, strides = self._view(x)
        terms = [f"i{axis}" + f" * {stride}" * (stride != 1) for axis, stride in enumerate(strides) if stride]
        return " + ".join(terms + [str(offset)] * (offset != 0 or not terms))

    def _element(self, x: Instruction, shifts: list[Register]) -> str:
        return f"p{x.operand}[{' + '.join([self._offset(x), *[shift.text for shift in shifts]])}]"

    def _emit(self, number: int) -> None:
        code, x = self.code, self.kernel.instructions[number]
        if x.op in REDUCTIONS:
            self.values[number] = self._reduce(x)
            return
        inputs = [self.values[source] for source in x.inputs]
        if x.op == "store":
            self._store(x, *inputs)
        elif x.op == "check":
            operand, (low, high), index = x.operand, x.bounds, inputs[0]
            with code.block(f"if ({((index < low) | (index >= high)).text})"):
                code.line(f"p{operand}[0] = 1; p{operand}[1] = {index.text};")
        elif x.op == "literal":
            self.values[number] = code.literal(x.constant, x.dtype)
        elif x.op == "index":
            self.values[number] = code.let(self._offset(x), INT64).astype(x.dtype)
        elif x.op == "load":
            self.values[number] = code.let(self._element(x, inputs), x.dtype)
        else:
            self.values[number] = code.apply(x.op, x.dtype, *inputs)

    def _store(self, x: Instruction, value: Register, *shifts: Register) -> None:
        code, element, owners = self.code, self._element(x, list(shifts)), self.mapping.owners
        if owners > 1:
            code.line(f"if ({shifts[0].text} % {owners} != t / {self.mapping.threads // owners}) continue;")
        if x.combine is not None:
            value = code.apply(x.combine, x.dtype, code.let(element, x.dtype), value)
        code.line(f"{element} = {value.text};")

    def _reduce(self, x: Instruction) -> Register:
        code, factors = self.code, self.kernel.factors()
        total = code.let(code.literal(identity_of(x.op, x.dtype), x.dtype).text, x.dtype)
        with ExitStack() as scopes:
            self._loops(self.summed, scopes)
            for number in self.terms:
                if not factors or number != x.inputs[0]:
                    self._emit(number)
            if factors:
                result = code.instruction("fma", *[self.values[factor] for factor in factors], total)
            else:
                result = code.apply(REDUCTIONS[x.op], x.dtype, total, self.values[x.inputs[0]])
            code.line(f"{total.text} = {result.text};")
        return total
