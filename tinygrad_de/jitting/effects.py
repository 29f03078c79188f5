"""Writing what follows the native call: Tensors for its arrays, changes to outside objects, and the result."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any

from tinygrad_de.engine.graph import Leaf, Node
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Symbol, TraceError
from tinygrad_de.jitting.live import linker
from tinygrad_de.jitting.recording import Made, Recording
from tinygrad_de.jitting.source import Source
from tinygrad_de.watching.session import is_log
from tinygrad_de.watching.values import built_in_base
from tinygrad_de.writes.storing import ASSIGN, check_writable, store
from tinygrad_de.writes.ties import sources_of, tie_again


def tuple_of(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _has_source_among(x: Tensor, cells: Container[int]) -> bool:
    return any(id(source) in cells for _, source in sources_of(x))


def _check(x: Tensor, recorded: bool, operation: str) -> None:
    with using(recording=recorded):
        check_writable(x, operation)


def _store(x: Tensor, recorded: bool, operation: str, result: Tensor) -> None:
    with using(recording=recorded):
        store(x, result, operation)


class Effects:
    """`names` holds, by id, the expression and path of each outside object, tensor and node."""

    def __init__(self, source: Source, recording: Recording, names: Mapping[int, tuple[str, str]]) -> None:
        self.source, self.recording, self.names = source, recording, names
        self._made: dict[int, str] = {}
        touched = [names[key][0] for key in recording.reads | recording.writes if key in names]
        for key in recording.rewritten:
            variable, path = names[key]
            cells = f"{{{', '.join(f'id({name})' for name in [variable, *touched])}}}"
            source.miss_if(source.call(_has_source_among, variable, cells), f"what {path} is a view of")
        for node in recording.live.parents if recording.live else ():
            if node is not None and id(node) not in names and node not in recording.leaves:
                raise TraceError("td.jit: a result's graph begins outside the function. Compute it inside")

    def _write(self, key: int) -> list[str]:
        """The tensor, whether the write to it was recorded, and the kind of write."""
        relinked = key in self.recording.nodes
        left_graph = relinked and self.recording.nodes[key][1] is None
        return [self.names[key][0], str(relinked), self.source.constant(ASSIGN if left_graph else "td.jit")]

    def check_writes(self) -> None:
        """A write through a view may be refused, and must be so before anything has changed."""
        for key in self.recording.rewritten:
            self.source.add(self.source.call(_check, *self._write(key)))

    def finish(self, outputs: Mapping[Symbol, str], inputs: Mapping[Symbol, str], jit: Callable[..., Any]) -> None:
        """`outputs` and `inputs` name the arrays of the native call."""
        source, recording = self.source, self.recording
        self._make_tensors(outputs, inputs, jit)
        for key, (x, node) in recording.nodes.items():
            if type(node) is Leaf and node.tracked != x.requires_grad:
                source.add(f"{self.names[key][0]}.requires_grad = {node.tracked}")
        for key, (_, result) in recording.rewritten.items():
            source.add(source.call(_store, *self._write(key), self._made[id(result)]))
        for view, owner, steps, current in sorted(recording.ties, key=lambda tie: tie[0]._origin.time):
            if id(owner) not in recording.arrays:
                known = source.constant(steps if current else None)
                source.add(source.call(tie_again, self._value(view), self._value(owner), known))
        changes = [(place, self._value(value)) for place, value in recording.effects]
        for place, value in changes:
            owner = self._value(place.owner)
            if is_log(place):
                source.add(source.call(built_in_base(place.owner).extend, owner, value))
            else:
                source.add(source.call(place.put, owner, source.constant(place.key), value))
        source.add(f"return {self._value(recording.result)}")

    def _make_tensors(self, outputs: Mapping[Symbol, str], inputs: Mapping[Symbol, str], jit: Any) -> None:
        source, recording, live = self.source, self.recording, self.recording.live
        nodes: dict[int, str] = {}
        if live:
            parents = tuple_of([self._node(node) for node in live.parents])
            values = tuple_of([inputs.get(symbol) or outputs[symbol] for symbol in live.body.inputs])
            results = tuple_of([outputs[symbol] for symbol in live.body.outputs])
            nodes = {id(x): source.variable() for x in live.tensors}
            source.add(
                f"{tuple_of(list(nodes.values()))} = {source.call(linker(live.body, jit), parents, values, results)}"
            )
        for x in recording.tensors:
            made = source.constant(x) if recording.once else source.call(object.__new__, source.constant(Tensor))
            stays = recording.once and type(x._node) is Leaf
            node = source.constant(x._node) if stays else nodes.get(id(x), "None")
            name = self._made[id(x)] = source.let(made)
            source.add(
                f"{name}._value = {outputs[x._value]}; {name}._node = {node}; {name}._origin = {name}._history = None"
            )
        for leaf in recording.leaves:
            if leaf._value is not None:
                source.add(f"{source.constant(leaf)}._value = {outputs[leaf._value]}")

    def _node(self, node: Node | None) -> str:
        return self.names[id(node)][0] if id(node) in self.names else self.source.constant(node)

    def _value(self, value: Any) -> str:
        source = self.source
        if type(value) is Made and id(value) not in self._made:
            parts = [self._value(part) for part in value.parts]
            pairs = [f"{key}: {item}" for key, item in zip(parts, parts[len(parts) // 2 :])]
            literals: dict[Any, str] = {
                tuple: tuple_of(parts),
                list: f"[{', '.join(parts)}]",
                dict: f"{{{', '.join(pairs)}}}",
            }
            self._made[id(value)] = source.let(literals.get(value.build) or source.call(value.build, *parts))
        if id(value) in self._made:
            return self._made[id(value)]
        return self.names[id(value)][0] if id(value) in self.names else source.constant(value)
