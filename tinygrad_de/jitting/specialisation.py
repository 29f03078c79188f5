"""From a capture to one flat function that checks the guards, calls native code and hands back the results."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.compiler.executable import Executable, compile_program
from tinygrad_de.cpython import UNSHARED, Uninterrupted, count_references
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.shared import SHARED_STATE
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Constant, Symbol, TraceError
from tinygrad_de.jitting.effects import Effects, tuple_of
from tinygrad_de.jitting.guards import Guards, any_alike
from tinygrad_de.jitting.recording import Recording
from tinygrad_de.jitting.slots import SMALL, Slot
from tinygrad_de.jitting.source import Source
from tinygrad_de.jitting.standins import ArrayStandIn
from tinygrad_de.programs.capture import shares_state
from tinygrad_de.programs.program import Program
from tinygrad_de.watching.places import Contents
from tinygrad_de.writes.ties import sources_of


class Specialisation(NamedTuple):
    """`run(args, kwargs, recording)` gives the function's result, or a `Miss` before it has changed anything."""

    run: Callable[..., Any]
    references: list[weakref.ref[Any]]
    key: Hashable
    executable: Executable

    def is_dead(self) -> bool:
        return any(reference() is None for reference in self.references)


def _holds_data(x: Tensor, data: np.ndarray) -> bool:
    return bool(np.array_equal(x._data("td.jit"), data, equal_nan=data.dtype.kind == "f"))


def _nothing() -> None:
    """In the place of a weak reference to an array that has not been seen yet."""


class Writer:
    """Lays out the program's inputs and outputs while it writes the code that fetches and stores them.

    Attributes:
        program, in_place: What `compile_program` is given.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording, self.source = recording, Source()
        self.source.miss_if(f"recording is not {current_mode().recording}", "td.no_grad")
        self.guards = Guards(self.source, recording)
        self.cells: dict[int, tuple[str, str]] = dict(self.guards.found)
        self.inputs: dict[Symbol, str] = {}
        self.outputs: list[Symbol] = []
        self.in_place: dict[int, int] = {}
        self.fresh: list[tuple[str, Symbol]] = []
        self.stores: list[str] = []
        self.kept = set(recording.live.body.inputs if recording.live else ())
        """The values that a result's graph will hold, and that must therefore never be overwritten."""
        steps = recording.program.steps
        self.used = {x for step in steps for x in step.inputs}.union(recording.program.outputs)
        self._guard_tensors()
        self.effects = Effects(self.source, recording, self.cells)
        self._fetch_cells()
        for key, replaced in self.guards.postponed.items():
            self.source.miss_if(replaced, self.cells[key][1])
        wanted = [x._value for x in recording.tensors] + [x._value for x in recording.leaves if x._value is not None]
        wanted += [x for x in (recording.live.body.inputs if recording.live else ()) if x not in self.inputs]
        self.results = {symbol: self._output(symbol) for symbol in dict.fromkeys(wanted)}
        self.program = Program(list(self.inputs), steps, self.outputs)

    def _guard_tensors(self) -> None:
        source, recording = self.source, self.recording
        touched = {key: cell for key, (cell, _) in (recording.reads | recording.writes | recording.nodes).items()}
        touched |= {key: cell for key, (cell, _) in recording.rewritten.items()}
        tensors = list(self.guards.tensors)
        for key, cell in touched.items():
            if isinstance(cell, Tensor) and key not in self.cells:  # This package's own, such as the random state.
                self.cells[key] = source.constant(cell), "a captured tensor"
                tensors.append((cell, False))
        alike: dict[Any, list[tuple[str, bool]]] = {}
        for tensor, is_input in tensors:
            (variable, path), is_array = self.cells[id(tensor)], id(tensor) in recording.arrays
            has_gradient = not is_array and self._guard_node(tensor, is_input, touched)
            if id(tensor) not in recording.reads and type(tensor._value) is not Symbol:
                self._guard_layout(variable if is_array else f"{variable}._value", tensor._value, path)
            if is_input and not is_array and id(tensor) in recording.writes:
                source.miss_if(
                    f"{variable}._origin and {source.call(sources_of, variable)}", f"whether {path} is a view"
                )
            if is_input or id(tensor) in touched or has_gradient:
                alike.setdefault((is_array, *Slot.of(tensor._value)), []).append((variable, is_input))
        for group in alike.values():
            names = [variable for variable, _ in group]
            if len(names) > 1 and any(is_input for _, is_input in group):
                source.miss_if(any_alike(names), "which arguments are the same tensor")
        for key, cell in touched.items():
            if type(cell) is Leaf and key not in self.cells:
                self.cells[key] = source.constant(cell), "a gradient"
        for key, (cell, data, _) in recording.fixed.items():
            if type(cell) is not Constant:
                variable, path = self.cells[key]
                source.miss_if(
                    f"not {source.call(_holds_data, variable, source.constant(data))}", f"the data of {path}"
                )

    def _guard_node(self, tensor: Tensor, is_input: bool, touched: dict[int, Any]) -> bool:
        """Guard a tensor's place in the graph, and name its nodes. Returns whether the trace touched its gradient."""
        source, (variable, path), node = self.source, self.cells[id(tensor)], tensor._node
        subject = f"requires_grad of {path}"
        if node is None:
            source.miss_if(f"{variable}._node is not None", subject)
            return False
        held = source.let(f"{variable}._node", subject)
        source.miss_if(f"not {held}.tracked" if node.tracked else f"{held}.tracked", subject)
        if is_input or type(node) is not Leaf:
            source.miss_if(f"type({held}) is not {source.constant(type(node))}", subject)
        if type(node) is Leaf and node.thawed is not None:
            node, held = node.thawed, f"{held}.thawed"
        if id(node) in self.cells:
            source.miss_if(f"{held} is not {self.cells[id(node)][0]}", subject)
        self.cells.setdefault(id(node), (held, f"{path}.grad"))
        if id(node) in touched:
            differs = f" is not {source.constant(node.hooks)}" if node.hooks else ""
            source.miss_if(f"{held}.hooks{differs}", f"the hooks of {path}")
        return id(node) in touched

    def _guard_layout(self, expression: str, value: Any, path: str) -> None:
        """The function may have looked at the shape of a value that it did not compute with."""
        source, slot = self.source, Slot.of(value)
        quick = f"{expression}.shape == {source.constant(slot.shape)} and {expression}.dtype is "
        quick += f"{source.constant(slot.dtype)} and type({expression}) is {source.constant(np.ndarray)}"
        matches = source.call(Slot.matches, source.constant(slot), expression)
        source.miss_if(f"not ({matches})" if slot.device != "cpu" else f"not ({quick} or {matches})", _layout_of(path))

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
            elif key in self.recording.arrays:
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
            elif key in self.recording.arrays:
                self._guard_writable(key)
                self.stores.append(f"{variable}[...] = {self._output(new)}")
            elif new.device != "cpu" or (old is not None and not self._can_update(old, new)):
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
        (variable, path), array = self.cells[key], self.recording.arrays[key]
        if not array.flags.writeable:
            raise ValueError(f"td.jit: the function writes to {path}, which is read-only. Pass a copy")
        self.source.miss_if(f"not {variable}.flags.writeable", f"whether {path} is read-only")
        captured = [x.owner for x in self.recording.watcher.places.values() if type(x) is Contents]
        others = self.recording.arrays | {id(x): x for x in captured if isinstance(x, np.ndarray)}
        for other_key, other in others.items():
            if other_key == key or other_key not in self.cells:
                continue
            other_variable, other_path = self.cells[other_key]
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
        source, slot, subject = self.source, Slot.of(symbol), _layout_of(path)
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
        subject = _layout_of(path)
        array, last = source.let(f"{cell}._value", subject), source.memory(_nothing)
        needed, arguments = f"{array} is not {last}()", [cell]
        if method != "settle":
            count = source.call(count_references, f"{cell}._value")
            needed += f" or {count} != {UNSHARED + 1}"
            arguments.append(f"{count} == {UNSHARED + 1}")
        slow = source.call(getattr(Slot, method), source.constant(Slot.of(symbol)), *arguments)
        source.add(f"if {needed}:", subject)
        if method == "claim" and key in self.guards.postponed:
            source.miss_if(self.guards.postponed.pop(key), path, indent=" ")
        source.add(f" {array} = {slow}; {last} = {source.call(weakref.ref, array)}", subject)
        return array

    def _constant(self, cell: Constant, symbol: Symbol) -> str:
        source, slot, stand_in = self.source, Slot.of(symbol), self.recording.sources.get(id(cell))
        if stand_in is None or stand_in.pinned:
            return source.constant(slot.fit(cell._value))
        variable, path = self.cells[id(stand_in)]
        if type(stand_in) is ArrayStandIn and Slot.of(stand_in.value) == slot:
            return self._fit(variable, path, symbol, copied=symbol in self.kept)
        return source.let(source.call(Slot.convert, source.constant(slot), variable), path)

    def _output(self, symbol: Symbol) -> str:
        self.outputs.append(symbol)
        self.fresh.append((self.source.variable(), symbol))
        return self.fresh[-1][0]

    def build(self, others: Iterable[Specialisation], jit: Callable[..., Any]) -> Specialisation:
        """Compile, unless one of the `others`, which share a lock with the result, has the same program."""
        source, recording = self.source, self.recording
        self.program.forget_origins()
        key = self.program.fingerprint(), tuple(self.in_place.items())
        executable = next((other.executable for other in others if other.key == key), None)
        executable, native = executable or compile_program(self.program, self.in_place), Uninterrupted()
        native.__getitem__ = executable.call
        source.end_guards()
        for variable, symbol in self.fresh:
            slot = Slot.of(symbol)
            quick = slot.device == "cpu" and math.prod(slot.shape) < SMALL
            made = source.call(np.empty, *map(source.constant, slot[:2])) if quick else source.call(slot.empty)
            source.add(f"{variable} = {made}")
        self.effects.check_writes()
        arrays = tuple_of([*self.inputs.values(), *(variable for variable, _ in self.fresh)])
        source.add(f"if {source.constant(native)}[{arrays}]: raise {source.call(executable.error)}")
        for store in self.stores:
            source.add(store)
        self.effects.finish(self.results, self.inputs, jit)
        run = source.build()
        written = [cell for cell, symbol in recording.writes.values() if symbol is not None]
        if shares_state(written, [cell for cell, _ in recording.reads.values()]):
            run = _taking_turns(run)
        return Specialisation(run, self.guards.references, key, executable)


def _taking_turns(run: Callable[..., Any]) -> Callable[..., Any]:
    def exclusive(args: Any, kwargs: Any, recording: bool) -> Any:
        with SHARED_STATE:
            return run(args, kwargs, recording)

    return exclusive


def _layout_of(path: str) -> str:
    return f"the shape, dtype or device of {path}"
