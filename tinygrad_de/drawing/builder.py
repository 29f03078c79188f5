"""Turns applied primitives and their scopes into vertices and groups, whatever they were recorded by."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_de.backends import move
from tinygrad_de.drawing import settings
from tinygrad_de.drawing.diagram import NATIVE, Diagram, Edge, Group, Sizes, Vertex, common_box, edge_from
from tinygrad_de.drawing.facts import format_numbers, has_data, keep
from tinygrad_de.drawing.naming import find_paths
from tinygrad_de.engine.graph import Leaf, Node
from tinygrad_de.engine.modes import Scope
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.nn.module import Module
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.contraction import CONTRACT
from tinygrad_de.ops.movement import LITERAL, PICK

_COMMUTATIVE = (
    "add", "multiply", "chain", "maximum", "minimum", "equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor",
)  # fmt: skip
_SAME_STATISTICS = ("reshape", "transpose", "broadcast", "identity")


def set_gradient(vertex: Vertex, gradient: Any) -> None:
    """Note a gradient's statistics and its root mean square, if there is a gradient."""
    vertex.facts.gradient, vertex.gradient = keep(gradient), None
    if vertex.facts.gradient is None:
        return
    sizes = np.abs(move(gradient, "cpu"), dtype=np.float64).ravel()
    size = float(sizes[sizes.argmax()])
    if not math.isfinite(size):
        size = math.inf
    elif size:
        sizes /= size  # So that the squares neither overflow nor underflow.
        size *= math.sqrt(sizes.dot(sizes) / sizes.size)
    vertex.gradient = Sizes(size, size, gradient.item() if gradient.size == 1 else None)


def operation_title(op: Primitive, attributes: dict[str, Any]) -> str:
    """A primitive's name. A contraction that is a matrix product goes by the name that the user knows."""
    if op is CONTRACT:
        left, right, result = attributes["labels"]
        summed = {*left, *right} - {*result}
        is_plain = {*left} & {*right} == summed and min(len(left), len(right)) <= 2
        if len(summed) == 1 and (is_plain or summed == {left[-1]} == {right[-2:][0]}):
            return "matmul"
    return "copy" if op.name == "identity" else op.name


def _chain(scope: Scope | None) -> list[Scope]:
    chain = []
    while scope is not None:
        chain.append(scope)
        scope = scope[0]
    return chain[::-1]


class Builder:
    """Collects one diagram.

    Attributes:
        state: By the id of each parameter and buffer of the modules met so far, and of its node: its role and names.
        calls: By the id of a scope, the settings and the operands of its call, if they are known.
    """

    def __init__(self, calls: Mapping[int, tuple[str, tuple[int, ...]]] | None = None) -> None:
        self.vertices: list[Vertex] = []
        self.state: dict[int, tuple[str, list[str]]] = {}
        self.calls = calls or {}
        self._module_names: dict[int, str] = {}
        self._variables: Mapping[str, Any] = {}
        self._groups: dict[tuple[int, Group | None, bool], tuple[Scope, Group | None]] = {}
        self._leaves: list[tuple[Vertex, Node | None, Tensor | None]] = []
        self._loop_results: dict[Vertex, list[Vertex]] = {}
        self._dtype_names: dict[Any, str] = {}
        self._module_settings: dict[int, str] = {}

    def meet(self, module: Any, prefix: str = "") -> str:
        """A module's path. The first module that is met names everything inside it."""
        if id(module) not in self._module_names:
            found: dict[int, tuple[str, list[str]]] = {}
            parameters = module.named_parameters(prefix, remove_duplicate=False)
            for role, tensors in (("parameter", parameters), ("buffer", module.named_buffers(prefix))):
                for name, tensor in tensors:
                    found.setdefault(id(tensor), (role, []))[1].append(name)
                    if tensor._node is not None:
                        found[id(tensor._node)] = found[id(tensor)]
            for identity, entry in found.items():
                self.state.setdefault(identity, entry)
            for name, inner in module.named_modules(prefix):
                self._module_names.setdefault(id(inner), name)
        return self._module_names[id(module)]

    def name_models(self, scopes: Iterable[Scope | None], variables: Mapping[str, Any]) -> None:
        """Meet the outermost modules of `scopes` under the names of the user's variables.

        The parameters of a single model keep the names that `named_parameters` gives them. Several get a prefix each.
        """
        self._variables = variables
        roots, inside = [], set(self._module_names)
        for scope in {id(scope): scope for scope in scopes}.values():
            for _, kind, module in _chain(scope):
                if kind == "module" and id(module) not in inside:
                    roots.append(module)
                    inside.update(map(id, module.modules()))
        paths = find_paths(roots, variables) if roots else []
        models = [(root, path) for root, path in zip(roots, paths) if path or next(root.parameters(), None) is not None]
        holders = [path.holder if path and isinstance(path.holder, Module) else root for root, path in models]
        is_single = len(set(map(id, holders))) == 1 and not self._module_names
        for number, ((root, path), holder) in enumerate(zip(models, holders), 1):
            if path is None:
                self.meet(root, "" if is_single else f"{type(root).__name__}#{number}")
            else:
                name = path.variable if holder is path.holder else path.variable + path.rest
                self.meet(holder, "" if is_single else name)
                self._module_names[id(holder)] = name

    def group(self, scope: Scope | None, base: Group | None = None, backward: bool = False) -> Group | None:
        """The box of a scope, inside `base`. The boxes of a backward pass mirror those of the forward pass."""
        if scope is None:
            return base
        known = self._groups.get((id(scope), base, backward))
        if known is None:
            outer, kind, subject = scope
            suffix = " backward" if backward else ""
            if kind == "backward":
                parent = self.group(subject.scope, base, backward=True)
                group = Group(
                    parent, "composite", f"{operation_title(subject.op, subject.attributes)} backward{suffix}"
                )
            else:
                group = Group(self.group(outer, base, backward), kind, "")
                if not backward:
                    group.settings, group.operands = self.calls.get(id(scope), ("", ()))
                if kind == "module":
                    if id(subject) not in self._module_settings:
                        self._module_settings[id(subject)] = settings.of_module(subject)
                    group.name, group.subject = self.meet(subject), subject
                    group.settings, subject = self._module_settings[id(subject)], type(subject).__name__
                group.title = f"{subject}{suffix}"
            known = self._groups[id(scope), base, backward] = (scope, group)  # The scope is held to keep its id unique.
        return known[1]

    def _add(self, role: str, title: str, value: Any) -> Vertex:
        vertex = Vertex(role, title, serial=len(self.vertices))
        if type(value) is not tuple and not getattr(value, "parts", ()):
            vertex.shape = value.shape
            if value.dtype not in self._dtype_names:
                self._dtype_names[value.dtype] = value.dtype.name  # NumPy works this out anew each time, slowly.
            vertex.dtype = self._dtype_names[value.dtype]
            if math.prod(value.shape) == 1 and has_data(value):
                vertex.value = format_numbers(value.item())
        self.vertices.append(vertex)
        return vertex

    def leaf(self, value: Any, node: Node | None = None, owner: Tensor | None = None) -> Vertex:
        """A value from outside. `finish` finds out whether it belongs to a module."""
        vertex = self._add("constant", "", value)
        vertex.facts.values = keep(value)
        if node is not None:
            vertex.role = "variable" if node.tracked else "input"
            vertex.name, vertex.tracked = node.name or "", node.tracked
            set_gradient(vertex, node._value if type(node) is Leaf else None)
        elif vertex.value:
            vertex.varying = (value.item(),)
        self._leaves.append((vertex, node, owner))
        return vertex

    def operation(
        self,
        op: Primitive,
        attributes: dict[str, Any],
        inputs: list[Vertex],
        result: Any,
        scope: Scope | None,
        base: Group | None = None,
    ) -> Vertex:
        """The result of one primitive."""
        if op is LITERAL:
            vertex = self.leaf(result)
            vertex.value, vertex.varying = format_numbers(attributes["value"]), (attributes["value"],)
            return vertex
        title, group = operation_title(op, attributes), self.group(scope, base)
        if op.family == "attach":  # A function with a rule of its own: what it computes inside is not in the graph.
            inputs = inputs[attributes["count"] :]
        if op.family == "loop":
            results = self._loop(attributes, inputs, scope, group)
            self._loop_results[handle := self._add("operation", title, ())] = results
            return handle
        if op is PICK and inputs[0] in self._loop_results:
            inputs = [self._loop_results[inputs[0]][attributes["index"]]]
            title = "last step" if inputs[0].shape == result.shape else "all steps"
        vertex = self._add("operation", title, result)
        is_ordered = len(inputs) > 1 and op.name not in _COMMUTATIVE
        for slot, source in enumerate(inputs, 1):
            vertex.edges.append(edge_from((source, str(slot) if is_ordered else "", 0, "")))
            vertex.tracked = vertex.tracked or (source.tracked and vertex.dtype[:1] in ("f", ""))
        vertex.group, vertex.key = group, settings.key_of(op, attributes)
        if attributes:
            vertex.settings = settings.of_primitive(op, attributes, [x.shape or () for x in (*inputs, vertex)])
            vertex.varying = attributes.get("starts", ())
        if op.name in _SAME_STATISTICS and inputs and not isinstance(inputs[0].facts.values, np.ndarray):
            vertex.facts.values = inputs[0].facts.values
        elif op.name != "windows":  # They hold each element many times, and summarizing them would copy it so often.
            vertex.facts.values = keep(result)
        if op.family == "heavy":
            vertex.title, vertex.notes = NATIVE, ("draw the function to open it",)
        return vertex

    def step(self, step: Symbol, inputs: list[Vertex], scope: Scope | None, base: Group | None) -> Vertex:
        """The result of one step of a program."""
        vertex = self.operation(step.op, step.attributes, inputs, step, scope, base)
        vertex.facts.site = step.site
        return vertex

    def _loop(
        self, attributes: dict[str, Any], inputs: Sequence[Vertex], scope: Scope | None, group: Group | None
    ) -> list[Vertex]:
        """Draw a loop's body once. Returns the vertex behind each of the loop's results."""
        body, carried = attributes["body"], attributes["carried"]
        box = Group(group, "repeat", f"scan, {attributes['length']} steps")
        values: dict[Symbol, Vertex] = dict(zip(body.inputs, inputs))
        around = [link[1:] for link in _chain(scope)]
        inner_scopes: dict[int, Scope | None] = {}
        for step in body.steps:
            inner: Scope | None = None  # The step's scope without the calls that surround the whole loop.
            for depth, link in enumerate(_chain(step.scope)):
                if inner is not None or around[depth : depth + 1] != [link[1:]]:
                    inner = inner_scopes.setdefault(id(link), (inner, *link[1:]))
            values[step] = self.step(step, [values[x] for x in step.inputs], inner, box)
        finals = [values[symbol] for symbol in body.outputs[:carried]]
        previous = dict(zip(body.inputs, finals))
        for step in body.steps:
            edges = values[step].edges
            operands = zip(step.inputs[len(step.inputs) - len(edges) :], edges)
            edges += [Edge(previous[x], edge.slot, lag=1) for x, edge in operands if x in previous]
        return finals + finals + [values[step] for step in body.steps]

    def finish(self, outputs: Sequence[Vertex], title: str = "") -> Diagram:
        """The diagram of what `outputs` depend on."""
        for vertex, *identities in self._leaves:
            for identity in identities:
                if identity is not None and id(identity) in self.state:
                    vertex.role, names = self.state[id(identity)]
                    vertex.name = vertex.name or names[0]
                    vertex.notes = tuple(f"also {name}" for name in names[1:4])
        unnamed = {vertex: node for vertex, node, _ in self._leaves if node is not None and not vertex.name}
        for vertex, path in zip(unnamed, find_paths(list(unnamed.values()), self._variables) if unnamed else ()):
            vertex.name = path.variable + path.rest if path else ""
        diagram = Diagram(self.vertices, list(outputs), title)
        diagram.prune()
        return diagram


def place_sums_of_gradients(diagram: Diagram) -> None:
    """The sweep adds gradients up outside any scope. Put each sum into the box that its terms come from."""
    for vertex in diagram.vertices:
        if vertex.title == "add" and not vertex.is_backward and all(source.is_backward for source in vertex.inputs):
            vertex.group = common_box(vertex.inputs) or vertex.group
