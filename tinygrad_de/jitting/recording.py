"""One run of a function without data: what it read, what it wrote and what it returned."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.engine.tracing import Constant, Symbol, Trace, TraceError
from tinygrad_de.jitting.holders import Holder, Items, Place
from tinygrad_de.jitting.live import Live, find_live
from tinygrad_de.jitting.slots import host_array
from tinygrad_de.jitting.snapshot import Snapshot
from tinygrad_de.jitting.standins import Impostor, Number
from tinygrad_de.jitting.values import is_atom, same, same_contents
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import tracing
from tinygrad_de.programs.trees import Structure, flatten


def proxy_for(value: Any, path: str) -> Tensor:
    """A Tensor like an argument, by which the trace tells the argument from any other way to the same object."""
    if isinstance(value, np.ndarray):
        return wrap(host_array(value, path))
    if type(value._value) is Symbol:
        raise value._value.misuse("a jitted function")
    proxy = object.__new__(type(value))
    proxy._value, proxy._node = value._value, value._node
    if type(value._node) is Leaf:
        proxy._node = Leaf(value._node.output, value._node.tracked, value._node.name)
        proxy._node._value = value._node._value
    if isinstance(getattr(value, "_origin", None), str):
        proxy._origin = value._origin
    getattr(proxy, "__dict__", {}).update(getattr(value, "__dict__", {}))
    return proxy  # type: ignore[no-any-return]


def can_replace(place: Place) -> bool:
    holder = place.holder
    if isinstance(holder, Items) and isinstance(holder.target, tuple):
        return can_replace(holder.place)
    try:
        holder.put(place.key, place.value)
    except (AttributeError, TypeError):
        return False
    return True


@contextmanager
def replaced(replacements: Mapping[Place, Any]) -> Iterator[list[Holder]]:
    """Put other objects in some places for a block. Afterwards the list has the holders that it overwrote."""
    edits: dict[Holder, dict[Any, Any]] = {}
    for place, value in replacements.items():
        edits.setdefault(place.holder, {})[place.key] = value
    # A tuple cannot change, so a new one goes in its place. Inner ones come first.
    while tuples := [holder for holder in edits if isinstance(holder, Items) and isinstance(holder.target, tuple)]:
        deepest = max(holder.place.depth for holder in tuples)
        for inner in tuples:
            if inner.place.depth == deepest:
                rebuilt = tuple.__new__(type(inner.target), (inner.saved | edits.pop(inner)).values())
                edits.setdefault(inner.place.holder, {})[inner.place.key] = rebuilt
    overwritten: list[Holder] = []
    try:
        for holder, entries in edits.items():
            for key, value in entries.items():
                holder.put(key, value)
        yield overwritten
    finally:
        for holder, entries in edits.items():
            now = holder.read()
            for key, value in entries.items():
                if now.get(key) is value:
                    holder.put(key, holder.saved[key])
                else:
                    overwritten.append(holder)


class Record:
    """A returned dataclass or namespace, as a class and its fields."""

    def __init__(self, value: Any) -> None:
        self.kind = type(value)
        self.names = tuple(vars(value) if hasattr(value, "__dict__") else value.__dataclass_fields__)

    def __call__(self, *values: Any) -> Any:
        made = self.kind() if self.kind is SimpleNamespace else object.__new__(self.kind)
        for name, value in zip(self.names, values):
            object.__setattr__(made, name, value)
        return made


class Recording:
    """The trace of one call.

    Attributes:
        reads, writes: As in `Trace`.
        result: The returned value's structure and leaves. A leaf is a Symbol, an object from outside, a constant,
            or for a dataclass a `Record` and again such a pair.
        live: The returned symbols through which gradients can still flow out of the function, if any.
        overwritten: Whether the function assigned to a place that held a replacement.
    """

    def __init__(self, function: Callable[..., Any], snapshot: Snapshot, replacements: Mapping[Place, Any]) -> None:
        self._outside = {id(value) for value in replacements.values()} | {id(p.value) for p in snapshot.places}
        self._tensors: list[Tensor] = []
        with replaced(replacements) as overwritten, using(scope=None), tracing("td.jit") as trace:
            try:
                value = function(*snapshot.roots.target["args"], **snapshot.roots.target["kwargs"])
                self.result = self._outline(value, trace)
                self.live: Live | None = find_live(trace, self._tensors)
            finally:
                self.reads, self.writes, checks = trace.reads, trace.writes, trace.checks
                trace.forget()
        self.trace, self.overwritten = trace, bool(overwritten)
        self.returned: list[Symbol] = list(dict.fromkeys(tensor._value for tensor in self._tensors))
        written = [symbol for _, symbol in self.writes.values() if symbol is not None]
        inputs = [symbol for _, symbol in self.reads.values() if symbol is not None]
        self.program = Program.between(inputs, self.returned + written, checks)
        self.constants: list[Constant] = [cell for cell, _ in self.reads.values() if type(cell) is Constant]

    def _outline(self, value: Any, trace: Trace) -> tuple[Structure, list[Any]]:
        leaves, structure = flatten(value)
        return structure, [self._leaf(leaf, trace) for leaf in leaves]

    def _leaf(self, leaf: Any, trace: Trace) -> Any:
        if isinstance(leaf, Tensor):
            if trace.owns(leaf._value):
                self._tensors.append(leaf)
                return leaf._value
            trace.read(leaf)
            return leaf
        if isinstance(leaf, Impostor):
            return leaf
        if is_atom(leaf) or id(leaf) in self._outside:
            return leaf
        if isinstance(leaf, np.ndarray | set):
            return copy.copy(leaf)
        if type(leaf) is SimpleNamespace or hasattr(type(leaf), "__dataclass_fields__"):
            record = Record(leaf)
            return [record, self._outline([getattr(leaf, name) for name in record.names], trace)]
        raise TraceError(
            f"td.jit: the function returned a new {type(leaf).__name__}, which later calls could not make again. "
            "Return tensors and numbers, in tuples, lists, dicts or dataclasses"
        )

    def touches(self, tensor: Any) -> bool:
        """Whether the trace used a tensor or its gradient."""
        cells = (tensor, tensor._node) if isinstance(tensor, Tensor) else ()
        return any(id(cell) in self.reads or id(cell) in self.writes for cell in cells)

    def deferred(self) -> list[Any]:
        """What holds user code that runs after the trace: NumPy kernels, and the rules of results that are live."""
        steps = [step for step in _all_steps(self.program) if step.op.family == "host"]
        steps += [step for step in _all_steps(self.live.body) if step.op.family == "attach"] if self.live else []
        return [(step.op, step.attributes) for step in steps]

    def difference(self, other: Recording) -> str | None:
        """Say how two recordings differ, or return None if they do the same."""
        mine, theirs = self.program, other.program
        if found := _first_difference(mine, theirs):
            return f"the operations differ from {found.site} on"
        pairs = dict(zip(mine.inputs + mine.steps, theirs.inputs + theirs.steps))
        for ours, others in ((self.reads, other.reads), (self.writes, other.writes)):
            if len(ours) != len(others):
                return "they use different tensors"
            for (cell, symbol), (other_cell, other_symbol) in zip(ours.values(), others.values()):
                if type(cell) is Constant is type(other_cell):
                    if symbol is not None and not _same_constant(cell, other_cell):
                        return f"a number or array that is used at {symbol.site} differs"
                elif cell is not other_cell or (symbol and pairs[symbol]) is not other_symbol:
                    return "they use different tensors"
        return None if _same_result(self.result, other.result, pairs) else "they return different values"


def _all_steps(program: Program) -> Iterator[Symbol]:
    for step in program.steps:
        yield step
        for value in step.attributes.values():
            yield from _all_steps(value) if type(value) is Program else ()


def _first_difference(program: Program, other: Program) -> Symbol | None:
    symbols, others = program.inputs + program.steps, other.inputs + other.steps
    pairs = dict(zip(symbols, others))
    for a, b in zip(program.steps, other.steps):
        if (a.op.name, list(a.attributes), [pairs.get(x) for x in a.inputs]) != (
            b.op.name,
            list(b.attributes),
            list(b.inputs),
        ) or not all(map(_same_attribute, a.attributes.values(), b.attributes.values())):
            return a
    for a, b in zip(program.inputs, other.inputs):
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return a
    if len(symbols) != len(others):
        return max(symbols, others, key=len)[-1]
    return next((a for a, b in zip(program.outputs, other.outputs) if pairs[a] is not b), None)


def _same_attribute(a: Any, b: Any) -> bool:
    if isinstance(b, Impostor):
        b = b.pin()
    if type(a) is Program is type(b):
        return _first_difference(a, b) is None
    if type(a) is tuple is type(b):
        return len(a) == len(b) and all(map(_same_attribute, a, b))
    return same(a, b) if is_atom(a) else type(a) is type(b)  # Rules and kernels may be closures made in the step.


def _same_constant(a: Constant, b: Constant) -> bool:
    source = b.source.value if type(b.source) is Number else b.source
    if is_atom(a.source) and not same(a.source, source):  # They may be equal once rounded to float32.
        return False
    with using(trace=None):
        return same_contents(wrap(a._value)._data("td.jit"), wrap(b._value).numpy())


def _same_result(result: Any, other: Any, pairs: Mapping[Symbol, Symbol]) -> bool:
    def same_leaf(a: Any, b: Any) -> bool:
        if type(a) is Symbol:
            return pairs[a] is b
        if type(a) is list:
            return type(b) is list and vars(a[0]) == vars(b[0]) and _same_result(a[1], b[1], pairs)
        b = b.value if isinstance(b, Impostor) else b
        if type(a) is np.ndarray is type(b):
            return same_contents(a, b)
        return bool(a == b) if type(a) is set else same(a, b)

    return bool(result[0] == other[0]) and all(map(same_leaf, result[1], other[1]))
