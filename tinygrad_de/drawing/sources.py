"""The diagram of the graph behind some tensors, and that of one call of a function."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from tinygrad_de.arrays.gradients import _Retained
from tinygrad_de.arrays.random import STATE
from tinygrad_de.drawing.builder import Builder, place_sums_of_gradients, set_gradient
from tinygrad_de.drawing.diagram import Diagram, Edge, Group, Vertex
from tinygrad_de.drawing.naming import variables
from tinygrad_de.drawing.recording import Recording
from tinygrad_de.drawing.teaching import is_small
from tinygrad_de.engine import autodiff
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.graph import LEAF, Node, ancestors
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.nn.module import Module
from tinygrad_de.nn.restoring import restoring
from tinygrad_de.nn.signatures import argument_names
from tinygrad_de.ops import Spec
from tinygrad_de.ops.elementwise import IDENTITY
from tinygrad_de.programs.trees import flatten, tree_map


def from_tensors(results: Sequence[tuple[str, Tensor]], gradients: bool | None, marks: Mapping[Node, str]) -> Diagram:
    """The graph that gradients flow through. `gradients` None computes them only if the graph is still alive."""
    builder, tensors = Builder(), [tensor for _, tensor in results]
    nodes = ancestors(tensor._node for tensor in tensors)
    builder.name_models([node.scope for node in nodes], variables())
    # A leaf does not hold its value, but the operations that use it do.
    seen = {
        parent: value for node in nodes for parent, value in zip(node.parents, node.values) if type(value) is not Spec
    }
    seen |= {tensor._node: tensor._value for tensor in tensors}
    vertices: dict[Node, Vertex] = {}
    constants: dict[int, Vertex] = {}

    def constant(value: Any) -> Vertex:
        if id(value) not in constants:
            constants[id(value)] = builder.leaf(value)
        return constants[id(value)]

    for node in nodes:
        if node.op is LEAF:
            vertices[node] = builder.leaf(seen.get(node, node.output), node)
            continue
        inputs = [constant(x) if parent is None else vertices[parent] for parent, x in zip(node.parents, node.values)]
        vertex = builder.operation(node.op, node.attributes, inputs, seen.get(node, node.output), node.scope)
        vertices[node], vertex.name, vertex.facts.site = vertex, node.name or "", node.site
    for node, reason in marks.items():
        if node not in vertices:
            raise ValueError("draw: something in highlight= is not part of this tensor's graph")
        vertices[node].mark = reason
        vertices[node].notes = (os.path.basename(str(node.site)),) if node.site else ()
    for tensor in tensors:
        if tensor._node is None:
            constant(tensor._value).notes = ("no graph: nothing in it requires a gradient",)
    diagram = builder.finish([constant(t._value) if t._node is None else vertices[t._node] for t in tensors])
    _complete(diagram, [key for key, _ in results], tensors, vertices, gradients)
    return diagram


def _complete(
    diagram: Diagram, keys: list[str], outputs: list[Tensor], vertices: Mapping[Node, Vertex], gradients: bool | None
) -> None:
    """Add the keys of the results, the gradients, and what a lesson needs."""
    for key, vertex in zip(keys, diagram.outputs):
        if key and not vertex.name:
            vertex.name = key
        elif key and key != vertex.name:
            vertex.notes += (f"returned as {key}",)
    is_freed = any(node.released for node in vertices)
    if gradients and is_freed:
        raise ValueError(
            "draw: gradients=True needs the graph's values, which backward() has freed. Draw before backward(), "
            "or pass it retain_graph=True"
        )
    if gradients and not any(output.requires_grad for output in outputs):
        raise ValueError(
            "draw: there are no gradients to show, as the result depends on nothing that requires one. "
            "Make an input with requires_grad=True, and compute outside td.no_grad()"
        )
    if gradients or (gradients is None and not is_freed):
        _measure(outputs, vertices)
    # A hook may change a gradient, and the chain rule alone would then give other numbers than backward.
    if is_small(diagram) and all(isinstance(hook, _Retained) for node in vertices for hook in node.hooks):
        for node, vertex in vertices.items():
            if node.op is not LEAF:
                vertex.facts.node = copy.copy(node)  # A later `backward` frees the values of the original.


def _measure(outputs: Sequence[Tensor], vertices: Mapping[Node, Vertex]) -> None:
    """Give each vertex the gradient of the sum of `outputs`. Changes no `.grad`."""
    nodes = [node for node in vertices if node.tracked and type(node.output) is not tuple]
    # A hook may write, as that of retain_grad does. Watching for that slows the sweep, so it is done only then.
    with using(recording=False), restoring() if any(node.hooks for node in nodes) else nullcontext():
        seeds = [Tensor(1, dtype=y.dtype, device=y.device).broadcast_to(y.shape) for y in outputs]
        found = autodiff.gradients(outputs, seeds, [wrap(node.output, node) for node in nodes], create_graph=False)
    for node, gradient in zip(nodes, found):
        set_gradient(vertices[node], None if gradient is None else gradient._value)


def _as_inputs(arguments: Sequence[Any], differentiate: bool) -> list[Any]:
    """The numbers of a function of numbers become tensors. To `differentiate`, floating tensors get a gradient."""
    leaves = flatten(list(arguments))[0]
    arrays = [x for x in leaves if isinstance(x, Tensor | np.ndarray)]
    numbers: tuple[type, ...] = (float, np.floating) if all(x.shape == () for x in arrays) else ()
    if differentiate and all(type(x) is int for x in leaves):
        numbers = (int,)

    def convert(x: Any) -> Any:
        if isinstance(x, numbers):
            return Tensor(x if isinstance(x, np.floating) else float(x), requires_grad=True)  # type: ignore[arg-type]
        if not (differentiate and isinstance(x, Tensor | np.ndarray) and x.dtype.kind == "f"):
            return x
        if getattr(x, "requires_grad", False):
            return x
        with using(recording=True):  # The function may write to its argument, which a leaf would refuse.
            result = apply(IDENTITY, Tensor(x, requires_grad=True))
        result.name = getattr(x, "name", None)
        return result

    converted: dict[int, Any] = {id(x): convert(x) for x in arrays}  # A tensor that is passed twice stays one.
    return list(tree_map(lambda x: converted[id(x)] if id(x) in converted else convert(x), list(arguments)))


def from_call(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any], gradients: bool | None
) -> Diagram:
    """Everything that one call computes on the way to its result."""
    names = [*argument_names(function, len(arguments), "input {}"), *keywords]
    visible = variables(function, dict(zip(names, (*arguments, *keywords.values()))))
    given = {id(x._node) for x in flatten(list(arguments))[0] if isinstance(x, Tensor) and x.requires_grad}
    differentiate = bool(gradients) or (gradients is None and not given and not isinstance(function, Module))
    recording = Recording(function, _as_inputs(arguments, differentiate), keywords, "draw")
    builder = Builder(recording.calls)
    if isinstance(function, Module):
        builder.meet(function)
    builder.name_models([value.step.scope for value in recording.values if value.step], visible)
    vertices: list[Vertex] = []
    for position, (tensor, array, node, step) in enumerate(recording.values):
        if step is None:
            vertex = builder.leaf(array, node, tensor)
        else:
            inputs = [vertices[source] for source in step.inputs]
            vertex = builder.operation(step.op, step.attributes, inputs, array, step.scope, step.update)
            vertex.name = (tensor.name if tensor._value is array else node and node.name) or ""
            vertex.tracked, vertex.facts.site, vertex.facts.seconds = node is not None, step.site, step.seconds
            if step.op is IDENTITY and node is None and inputs[0].tracked:
                vertex.title = "detach"
        vertex.serial = position
        vertices.append(vertex)
    for name, positions in zip(names, recording.arguments):
        for number, position in enumerate(positions):
            vertex = vertices[position]
            vertex.role = "variable" if id(recording.values[position].node) in given else "input"
            vertex.name = vertex.name or (name if len(positions) == 1 else f"{name}[{number}]")
    diagram = builder.finish([vertices[position] for position in recording.outputs] + _link_updates(vertices))
    _hide_constant_work(diagram, {vertex for value, vertex in zip(recording.values, vertices) if value.tensor is STATE})
    place_sums_of_gradients(diagram)
    by_node = {value.node: vertex for value, vertex in zip(recording.values, vertices) if value.node is not None}
    outputs = [wrap(*recording.values[position][1:3]) for position in recording.outputs]
    _complete(diagram, recording.keys, outputs, by_node, gradients)
    return diagram


def _link_updates(vertices: list[Vertex]) -> list[Vertex]:
    """Join each backward pass to its loss. Returns the last values of the optimizers' steps."""
    started, ends = set(), dict[Vertex, Group]()
    for vertex in vertices:
        if vertex.group is not None and vertex.is_update:
            box = vertex.group.path[0]
            if box.operands and vertex.is_backward and box not in started:
                vertex.edges += [Edge(vertices[position], note="starts from") for position in box.operands]
                started.add(box)
            if box.title.endswith(".step"):
                ends[vertex] = box
                for source in vertex.inputs:
                    if ends.get(source) is box:
                        del ends[source]
    return list(ends)


def _hide_constant_work(diagram: Diagram, random: set[Vertex]) -> None:
    """Draw masks, zeros and random numbers as constants, and not as the steps that make them from single numbers."""
    fixed: set[Vertex] = set()
    for vertex in diagram.vertices:
        is_seed, inputs = vertex.role == "constant" and not vertex.shape, vertex.inputs
        if fixed.issuperset(inputs) and (is_seed or not (vertex.is_leaf or vertex.is_update)):
            fixed.add(vertex)
            if not random.isdisjoint(inputs):
                random.add(vertex)
    is_all_constant = fixed.issuperset(diagram.outputs)
    for vertex in fixed:
        if not vertex.is_leaf and (vertex in random or not is_all_constant):
            vertex.title = "random" if vertex in random else "mask" if vertex.dtype == "bool" else "constant"
            vertex.role, vertex.edges, vertex.group, vertex.settings = "constant", [], None, ""
            vertex.varying = (vertex.facts.values.item(),) if vertex.value and vertex not in random else ()
    diagram.prune()
