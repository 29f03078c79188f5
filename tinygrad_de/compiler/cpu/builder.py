"""Writing one LLVM function as text, which is several times faster than building llvmlite's objects."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.compiler.scalars import Register, Scalars
from tinygrad_de.engine.dtypes import BOOL, BYTE, INT64
from tinygrad_de.ops import DType
from tinygrad_de.ops.elementwise import COMPARISONS

# For floats, signed integers and the rest.
_OPCODES = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "fmod": ("frem", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {"power": "pow", "arctan2": "atan2"}


def type_of(dtype: DType, width: int = 1) -> str:
    bits = 8 * dtype.itemsize
    element = "i1" if dtype.kind == "b" else f"i{bits}" if dtype.kind != "f" else "float" if bits == 32 else "double"
    return element if width == 1 else f"<{width} x {element}>"


def typed(x: Register) -> str:
    return f"{type_of(x.dtype, x.width)} {x.text}"


def _mangled(dtype: DType, width: int) -> str:
    element = f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return element if width == 1 else f"v{width}{element}"


class Builder(Scalars):
    """Arithmetic is exactly IEEE, like NumPy's, except while `contracting` allows fused multiply-adds."""

    def __init__(self, shows_counters: bool = True) -> None:
        self.shows_counters = shows_counters
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.declarations: set[str] = set()
        self.block = "entry"
        self.contracting = False
        self._known: dict[str, str] = {}

    def emit(self, text: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def pure(self, text: str) -> str:
        """Emit an instruction without effects, unless an equal one is already in reach."""
        if text not in self._known:
            self._known[text] = self.emit(text)
        return self._known[text]

    def literal(self, number: Any, dtype: DType) -> Register:
        if dtype.kind == "f":
            return Register(self, "0x" + struct.pack(">d", dtype.type(number)).hex(), dtype)
        return Register(self, str(int(number)), dtype)

    def spread(self, x: Register, width: int) -> Register:
        if x.width == width:
            return x
        if not x.text.startswith("%"):
            return Register(self, f"splat ({typed(x)})", x.dtype, width)
        kind = type_of(x.dtype, width)
        first = self.pure(f"insertelement {kind} poison, {typed(x)}, i32 0")
        text = self.pure(f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer")
        return Register(self, text, x.dtype, width)

    def shuffle(self, a: Register, b: Register, lanes: Sequence[int]) -> Register:
        """Pick lanes from `a` followed by `b`."""
        if a.width == 1:
            return self.from_lanes([(a, b)[lane] for lane in lanes])
        if len(lanes) == 1:
            source = (a, b)[lanes[0] // a.width]
            return Register(self, self.pure(f"extractelement {typed(source)}, i32 {lanes[0] % a.width}"), a.dtype)
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return Register(self, self.pure(f"shufflevector {typed(a)}, {typed(b)}, {mask}"), a.dtype, len(lanes))

    def transposed(self, rows: list[Register]) -> list[Register]:
        """Transpose a square by interleaving the rows of its upper half with those of the lower, log2(size) times.

        Written out, LLVM would spend ten milliseconds on trying to combine the shuffles.
        """
        size, half = len(rows), len(rows) // 2
        halves = [[first + lane // 2 + lane % 2 * size for lane in range(size)] for first in (0, half)]

        def interleaved(_: Register, rows: list[Register]) -> list[Register]:
            return [self.shuffle(upper, lower, lanes) for upper, lower in zip(rows, rows[half:]) for lanes in halves]

        return self.loop(self.literal(0, INT64), self.literal(half.bit_length(), INT64), rows, interleaved)

    def lane(self, x: Register, lane: int) -> Register:
        return x if x.width == 1 else self.shuffle(x, x, [lane])

    def from_lanes(self, lanes: Sequence[Register]) -> Register:
        if len(lanes) == 1:
            return lanes[0]
        vector = Register(self, "poison", lanes[0].dtype, len(lanes))
        for position, x in enumerate(lanes):
            vector = Register(
                self, self.pure(f"insertelement {typed(vector)}, {typed(x)}, i32 {position}"), x.dtype, len(lanes)
            )
        return vector

    def convert(self, opcode: str, x: Register, dtype: DType) -> Register:
        return Register(self, self.pure(f"{opcode} {typed(x)} to {type_of(dtype, x.width)}"), dtype, x.width)

    def cast(self, x: Register, dtype: DType) -> Register:
        source, growth = x.dtype.kind, dtype.itemsize - x.dtype.itemsize
        if dtype.kind == "b":
            return x != 0
        if source == "b":
            return self.where(x, self.literal(1, dtype), 0)
        if dtype.kind == "f":
            opcode = {"f": "fpext" if growth > 0 else "fptrunc", "i": "sitofp", "u": "uitofp"}[source]
            return self.convert(opcode, x, dtype)
        if source == "f":  # Out of range, LLVM's result is poison until it is frozen into some number.
            via = np.dtype(np.int32) if dtype.itemsize < 4 else INT64 if dtype == np.uint32 else dtype
            whole = self.convert("fptosi" if via.kind == "i" else "fptoui", x, via)
            return Register(self, self.pure(f"freeze {typed(whole)}"), via, x.width).astype(dtype)
        if growth == 0:
            return Register(self, x.text, dtype, x.width)
        return self.convert("trunc" if growth < 0 else "sext" if source == "i" else "zext", x, dtype)

    def instruction(self, name: str, *inputs: Register) -> Register:
        width, dtype = max(x.width for x in inputs), inputs[-1].dtype
        inputs = tuple(self.spread(x, width) for x in inputs)
        if name in _OPCODES:
            opcode = _OPCODES[name]["fi".find(dtype.kind)]
            opcode += " contract" * (self.contracting and opcode in ("fadd", "fsub", "fmul"))
            text, dtype = f"{opcode} {typed(inputs[0])}, {inputs[1].text}", BOOL if name in COMPARISONS else dtype
        elif name == "where":
            text = f"select {', '.join(map(typed, inputs))}"
        elif name == "negative":
            if dtype.kind != "f":
                return 0 - inputs[0]
            text = f"fneg {typed(inputs[0])}"
        else:
            kind = type_of(dtype, width)
            function = f"{kind} @llvm.{_INTRINSICS.get(name, name)}.{_mangled(inputs[0].dtype, width)}"
            self.declarations.add(f"declare {function}({', '.join([kind] * len(inputs))})")
            text = f"call {function}({', '.join(map(typed, inputs))})"
        return Register(self, self.pure(text), dtype, width)

    def stack(self, size: int) -> str:
        """A pointer to so many bytes, which last until the function returns."""
        name = f"%stack{len(self.allocations)}"
        self.allocations.append(f"{name} = alloca i8, i64 {size}, align 64")
        return name

    def offset(self, pointer: str, dtype: DType, elements: Register | int) -> str:
        text = elements.text if isinstance(elements, Register) else str(elements)
        return pointer if text == "0" else self.pure(f"getelementptr i{8 * dtype.itemsize}, ptr {pointer}, i64 {text}")

    def load(self, pointer: str, dtype: DType, width: int = 1, mask: Register | None = None) -> Register:
        """Lanes outside a `mask` touch no memory, and hold zeros."""
        stored = BYTE if dtype.kind == "b" else dtype
        kind = type_of(stored, width)
        if mask is None or width == 1:
            text = self.emit(f"load {kind}, ptr {pointer}, align {dtype.itemsize}")
        else:
            function = f"{kind} @llvm.masked.load.{_mangled(stored, width)}.p0"
            self.declarations.add(f"declare {function}(ptr, i32, {type_of(BOOL, width)}, {kind})")
            text = self.emit(f"call {function}(ptr {pointer}, i32 1, {typed(mask)}, {kind} zeroinitializer)")
        return Register(self, text, stored, width).astype(dtype)

    def store(self, pointer: str, x: Register, mask: Register | None = None) -> None:
        x = x.astype(BYTE) if x.dtype.kind == "b" else x
        if mask is None or x.width == 1:
            self.lines.append(f"store {typed(x)}, ptr {pointer}, align {x.dtype.itemsize}")
        else:
            function = f"void @llvm.masked.store.{_mangled(x.dtype, x.width)}.p0"
            self.declarations.add(
                f"declare {function}({type_of(x.dtype, x.width)}, ptr, i32, {type_of(BOOL, x.width)})"
            )
            self.lines.append(f"call {function}({typed(x)}, ptr {pointer}, i32 1, {typed(mask)})")

    def prefetch(self, pointer: str, to_write: bool) -> None:
        """Ask for a cache line ahead of its use. Any address will do."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 {int(to_write)}, i32 3, i32 1)")

    def stepped(self, counter: Register, step: Register) -> Register:
        """A loop's next count. Unless it `shows_counters`, LLVM cannot analyse it, and takes a third less time."""
        total = self.emit(f"add nsw {typed(counter)}, {step.text}")
        return Register(self, total if self.shows_counters else self.emit(f"freeze i64 {total}"), INT64)

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def when(self, condition: Register, body: Callable[[], object]) -> None:
        label, known = f"when{len(self.lines)}", dict(self._known)
        self.lines.append(f"br {typed(condition)}, label %{label}, label %{label}.end")
        self._start(label)
        body()
        self.lines.append(f"br label %{label}.end")
        self._start(f"{label}.end")
        self._known = known

    def loop(
        self,
        start: Register,
        stop: Register,
        carried: Sequence[Register],
        body: Callable[[Register, list[Register]], list[Register]],
        maybe: bool = False,
        step: int = 1,
    ) -> list[Register]:
        """Run `carried = body(i, carried)` for i in range(start, stop, step).

        The steps must land on `stop`, which must be greater than `start` unless `maybe`.
        """
        label, before = f"loop{len(self.lines)}", self.block
        entered = typed(start < stop) if maybe else ""
        known = dict(self._known)
        self.lines.append(f"br {entered}, label %{label}, label %{label}.end" if maybe else f"br label %{label}")
        self._start(label)
        first = len(self.lines)
        counter, *inside = (Register(self, self.emit("phi"), x.dtype, x.width) for x in (start, *carried))
        results = body(counter, inside)
        following = self.stepped(counter, self.literal(step, INT64))
        merges = [
            f" {type_of(initial.dtype, initial.width)} [{initial.text}, %{before}], [{later.text}, %{self.block}]"
            for initial, later in zip((start, *carried), (following, *results))
        ]
        for line, merge in enumerate(merges, first):
            self.lines[line] += merge
        self.lines.append(f"br {typed(following != stop)}, label %{label}, label %{label}.end")
        self._start(f"{label}.end")
        if maybe:
            self._known = known
            return [Register(self, self.emit("phi" + merge), x.dtype, x.width) for x, merge in zip(carried, merges[1:])]
        return results
