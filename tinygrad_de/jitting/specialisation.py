"""From a capture to one flat function that checks the guards, calls native code and hands back the results."""

from __future__ import annotations

import copy
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.compiler.executable import Executable, compile_program, fingerprint
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Constant, Symbol, TraceError
from tinygrad_de.jitting.capture import Capture
from tinygrad_de.jitting.guards import Guards
from tinygrad_de.jitting.holders import Cell, Globals, Holder
from tinygrad_de.jitting.linking import linker
from tinygrad_de.jitting.slots import SMALL, Slot
from tinygrad_de.jitting.source import Source
from tinygrad_de.jitting.standins import Data
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.trees import Structure


class Specialisation(NamedTuple):
    """`run(args, kwargs, recording)` gives the function's result, or a `Miss` before it has changed anything."""

    run: Callable[..., Any]
    references: list[weakref.ref[Any]]
    key: Hashable
    executable: Executable

    def is_dead(self) -> bool:
        return any(reference() is None for reference in self.references)


class _Uninterrupted:
    """`native[arrays]` is `call(arrays)`. Python delivers Ctrl-C after a call but not after a subscript, so this way
    the stores that follow native code cannot be skipped."""

    __slots__ = ("__getitem__",)
    __getitem__: Callable[[Any], int]


def _count_of_unshared() -> int:
    """What `sys.getrefcount` says of an object that only its cell and one local variable hold."""
    cell = Constant(object(), None)
    value = cell._value
    return sys.getrefcount(value)


_UNSHARED = _count_of_unshared()


def _nothing() -> None:
    """In the place of a weak reference to an array that has not been seen yet."""


class Writer:
    """Lays out the program's inputs and outputs while it writes the code that fetches and stores them.

    Attributes:
        program, in_place: What `compile_program` is given.
    """

    def __init__(self, capture: Capture) -> None:
        self.capture, self.recording, self.source = capture, capture.recording, Source()
        self.source.miss_if(f"recording is not {current_mode().recording}", "td.no_grad")
        self.guards = Guards(self.source, capture)
        self.cells: dict[int, tuple[str, str]] = dict(self.guards.found)
        self.inputs: dict[Symbol, str] = {}
        self.outputs: list[Symbol] = []
        self.in_place: dict[int, int] = {}
        self.fresh: list[tuple[str, Symbol]] = []
        self.stores: list[str] = []
        live = self.recording.live
        self.kept = set(live.body.inputs if live else ())
        """The values that a result's graph will hold, and that must therefore never be overwritten."""
        steps = self.recording.program.steps
        self.used = {x for step in steps for x in step.inputs}.union(self.recording.program.outputs)
        self._guard_tensors()
        self._fetch_cells()
        wanted = [*self.recording.returned, *(x for x in (live.body.inputs if live else ()) if x not in self.inputs)]
        self.results = {symbol: self._output(symbol) for symbol in dict.fromkeys(wanted)}
        self.program = Program(list(self.inputs), steps, self.outputs)

    def _guard_tensors(self) -> None:
        source, recording = self.source, self.recording
        touched = {key: cell for key, (cell, _) in (recording.reads | recording.writes).items()}
        tensors = list(self.guards.tensors)
        for key, cell in touched.items():
            if isinstance(cell, Tensor) and key not in self.cells:  # Such as the random state: no walk finds it.
                self.cells[key] = source.constant(cell), "a captured tensor"
                tensors.append((cell, False))
        alike: dict[Any, list[tuple[str, bool]]] = {}
        for tensor, is_input in tensors:
            (variable, path), node = self.cells[id(tensor)], tensor._node
            subject = f"requires_grad of {path}"
            if node is None:
                source.miss_if(f"{variable}._node is not None", subject)
            else:
                held = source.let(f"{variable}._node", subject) if id(node) in touched else f"{variable}._node"
                source.miss_if(f"{held}.tracked is not {node.tracked}", subject)
                if is_input or type(node) is not Leaf:
                    source.miss_if(f"type({held}) is not {source.constant(type(node))}", subject)
                if id(node) in touched:
                    self.cells.setdefault(id(node), (held, f"{path}.grad"))
            if id(tensor) not in touched and type(tensor._value) is not Symbol:
                self._guard_outline(f"{variable}._value", tensor._value, path)
            if is_input or id(tensor) in touched or id(node) in touched:
                alike.setdefault((Tensor, *Slot.of(tensor._value)), []).append((variable, is_input))
        for key, array in self.guards.arrays.items():
            variable, path = self.cells[key]
            alike.setdefault((np.ndarray, *Slot.of(array)), []).append((variable, True))
            if key not in touched:
                self._guard_outline(variable, array, path)
        for group in alike.values():
            names = [variable for variable, _ in group]
            if len(names) > 1 and any(is_input for _, is_input in group):
                count = f"len({{{', '.join(f'id({name})' for name in names)}}}) != {len(names)}"
                source.miss_if(" is ".join(names) if len(names) == 2 else count, "which arguments are the same tensor")
        for key, cell in touched.items():
            if type(cell) is Leaf and key not in self.cells:
                self.cells[key] = source.constant(cell), "a gradient"

    def _guard_outline(self, expression: str, value: Any, path: str) -> None:
        """The function may have looked at the shape of a value that it did not compute with."""
        source, slot = self.source, Slot.of(value)
        quick = f"{expression}.shape == {source.constant(slot.shape)} and {expression}.dtype is "
        quick += f"{source.constant(slot.dtype)} and type({expression}) is {source.constant(np.ndarray)}"
        matches = source.call(Slot.matches, source.constant(slot), expression)
        source.miss_if(f"not ({matches})" if slot.device != "cpu" else f"not ({quick} or {matches})", _outline_of(path))

    def _fetch_cells(self) -> None:
        reads, writes = self.recording.reads, self.recording.writes
        is_input = {id(tensor) for tensor, passed in self.guards.tensors if passed}
        changed = {key: entry for key, entry in writes.items() if key not in reads or reads[key][1] is not entry[1]}
        for key, (cell, symbol) in reads.items():
            if symbol is None:
                variable, path = self.cells[key]
                self.source.miss_if(f"{variable}._value is not None", f"whether {path} is None")
            elif type(cell) is Constant:
                if symbol in self.used:
                    self.inputs[symbol] = self._constant(cell, symbol)
            elif key in self.guards.arrays:
                self.inputs[symbol] = self._fit(*self.cells[key], symbol, copied=symbol in self.kept)
            elif key in changed and self._can_update(symbol, changed[key][1]):
                continue
            elif key in is_input or type(cell) is Leaf:
                variable, path = self.cells[key]
                self.inputs[symbol] = self._fit(f"{variable}._value", path, symbol)
            else:
                self.inputs[symbol] = self._remembered(key, symbol, "settle")
        for key, (cell, new) in changed.items():
            (variable, path), old = self.cells[key], reads.get(key, (None, None))[1]
            if new is None:
                self.stores.append(f"{variable}._value = None")
            elif key in self.guards.arrays:
                self._guard_writable(key)
                if old is None:
                    self._guard_outline(variable, cell._value, path)
                self.stores.append(f"{variable}[...] = {self._output(new)}")
            elif new.device != "cpu" or (old is not None and not self._can_update(old, new)):
                if old is None and isinstance(cell, Tensor):
                    self._guard_outline(f"{variable}._value", cell._value, path)
                self.stores.append(f"{variable}._value = {self._output(new)}")
            else:
                reused = old is None and type(cell) is Leaf
                old = old or self.recording.trace.placeholder(new, new.device)
                self.inputs[old] = array = self._remembered(key, old, "reuse" if reused else "claim")
                self.in_place[len(self.outputs)] = len(self.inputs) - 1
                self.outputs.append(new)
                if reused:
                    self.stores.append(f"{variable}._value = {array}")

    def _guard_writable(self, key: int) -> None:
        """A NumPy argument is written only at the end, so no other array may be a view of it."""
        (variable, path), array = self.cells[key], self.guards.arrays[key]
        if not array.flags.writeable:
            raise ValueError(f"td.jit: the function writes to {path}, which is read-only. Pass a copy")
        self.source.miss_if(f"not {variable}.flags.writeable", f"whether {path} is read-only")
        for other_key, other in (self.guards.arrays | self.guards.captured_arrays).items():
            other_variable, other_path = self.cells[other_key]
            if other_key != key:
                if np.shares_memory(array, other):
                    raise TraceError(
                        f"td.jit: the function writes to {path}, which shares memory with {other_path}. "
                        "Pass a copy of one of them"
                    )
                self.source.miss_if(self.source.call(np.shares_memory, variable, other_variable), path)

    def _can_update(self, old: Symbol, new: Symbol | None) -> bool:
        # On a GPU, reference counts do not tell who can see an array: CuPy's strided views hold only its memory.
        return new is not None and new.device == "cpu" and old not in self.kept and Slot.of(old) == Slot.of(new)

    def _fit(self, expression: str, path: str, symbol: Symbol, copied: bool = False) -> str:
        """Fetch an array that is another one on each call."""
        source, slot, subject = self.source, Slot.of(symbol), _outline_of(path)
        array, known = source.let(expression, subject), source.constant(slot)
        fit = f"{array} = {source.call(Slot.fit, known, array)}"
        if slot.device == "cpu":
            quick = f"type({array}) is {source.constant(np.ndarray)} and {array}.shape == {source.constant(slot.shape)}"
            fit = f"if not ({quick} and {array}.dtype is {source.constant(slot.dtype)} and {array}.flags.carray): {fit}"
        source.add(fit, subject)
        return source.let(source.call(Slot.copy, known, array), subject) if copied else array

    def _remembered(self, key: int, symbol: Symbol, method: str) -> str:
        """Fetch an array that is usually the one of the last call, and then needs no check but of who else holds it."""
        source, (cell, path) = self.source, self.cells[key]
        subject = _outline_of(path)
        array, last = source.let(f"{cell}._value", subject), source.memory(_nothing)
        count = source.call(sys.getrefcount, array)
        arguments = [cell] + [f"{count} == {_UNSHARED}"] * (method != "settle")
        slow = source.call(getattr(Slot, method), source.constant(Slot.of(symbol)), *arguments)
        needed = f"{array} is not {last}()" + f" or {count} != {_UNSHARED}" * (method != "settle")
        source.add(f"if {needed}: {array} = {slow}; {last} = {source.call(weakref.ref, array)}", subject)
        return array

    def _constant(self, cell: Constant, symbol: Symbol) -> str:
        source, slot, impostor = self.source, Slot.of(symbol), self.capture.sources.get(id(cell))
        if impostor is None or impostor.pinned:
            return source.constant(slot.fit(cell._value))
        variable, path = self.cells[id(impostor)]
        if type(impostor) is Data and Slot.of(impostor.value) == slot:
            return self._fit(variable, path, symbol, copied=symbol in self.kept)
        return source.let(source.call(Slot.convert, source.constant(slot), variable), path)

    def _output(self, symbol: Symbol) -> str:
        self.outputs.append(symbol)
        self.fresh.append((self.source.variable(), symbol))
        return self.fresh[-1][0]

    def build(self, others: Iterable[Specialisation]) -> Specialisation:
        """Compile, unless one of the `others`, which share a lock with the result, has the same program."""
        source, live = self.source, self.recording.live
        _forget_scopes(self.program)
        key = fingerprint(self.program), tuple(self.in_place.items())
        executable = next((other.executable for other in others if other.key == key), None)
        executable, native = executable or compile_program(self.program, self.in_place), _Uninterrupted()
        native.__getitem__ = executable.call
        source.end_guards()
        for variable, symbol in self.fresh:
            slot = Slot.of(symbol)
            quick = slot.device == "cpu" and math.prod(slot.shape) < SMALL
            made = source.call(np.empty, *map(source.constant, slot[:2])) if quick else source.call(slot.empty)
            source.add(f"{variable} = {made}")
        parents = [f"{self.cells[id(x)][0]}._node" if x is not None else "None" for x in live.owners] if live else []
        arrays = _tuple([*self.inputs.values(), *(variable for variable, _ in self.fresh)])
        source.add(f"if {source.constant(native)}[{arrays}]: raise {source.call(executable.error)}")
        for store in self.stores:
            source.add(store)
        for holder, key, value in self.capture.effects:
            source.add(self._setting(holder, key, value))
        tensors = {symbol: source.variable() for symbol in self.recording.returned}
        if live:
            values = _tuple([self.inputs.get(symbol) or self.results[symbol] for symbol in live.body.inputs])
            outputs = _tuple([self.results[symbol] for symbol in live.body.outputs])
            linked = source.call(linker(live.body), _tuple(parents), values, outputs)
            source.add(f"{_tuple([tensors[symbol] for symbol in live.body.outputs])} = {linked}")
        for symbol, tensor in tensors.items():
            if not live or symbol not in live.body.outputs:
                made = source.call(object.__new__, source.constant(Tensor))
                source.add(f"{tensor} = {made}; {tensor}._value = {self.results[symbol]}; {tensor}._node = None")
        source.add(f"return {self._result(self.recording.result, tensors)}")
        return Specialisation(source.build(), self.guards.references, key, executable)

    def _setting(self, holder: Holder, key: Any, value: Any) -> str:
        source = self.source
        target = self.guards.expression(holder.target)
        if isinstance(holder, Cell | Globals):
            target = source.constant(holder.target)
        return source.call(_put, source.constant(type(holder)), target, source.constant(key), source.constant(value))

    def _result(self, result: tuple[Structure, list[Any]], tensors: dict[Symbol, str]) -> str:
        source = self.source

        def leaf(value: Any) -> str:
            if type(value) is Symbol:
                return tensors[value]
            if type(value) is list:
                return source.call(value[0], "*" + self._result(value[1], tensors))
            if id(value) in self.cells:
                return self.cells[id(value)][0]
            known = source.constant(value)
            return source.call(copy.copy, known) if isinstance(value, np.ndarray | set) else known

        return _container(source, result[0], map(leaf, result[1]))


def _container(source: Source, structure: Structure, leaves: Iterator[str]) -> str:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_container(source, child, leaves) for child in children]
    if issubclass(kind, dict):
        made = f"{{{', '.join(f'{source.constant(key)}: {item}' for key, item in zip(keys, items))}}}"
        return made if kind is dict else source.call(kind, made)
    return _tuple(items) if kind is tuple else f"[{', '.join(items)}]" if kind is list else source.call(kind, *items)


def _tuple(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _outline_of(path: str) -> str:
    return f"the shape, dtype or device of {path}"


def _put(kind: type[Holder], target: Any, key: Any, value: Any) -> None:
    holder = object.__new__(kind)
    holder.target = target
    holder.put(key, value)


def _forget_scopes(program: Program) -> None:
    """Scopes refer to modules, which a cached program must not keep alive."""
    for symbol in program.inputs + program.steps:
        symbol.scope = None
        for value in symbol.attributes.values():
            if type(value) is Program:
                _forget_scopes(value)
