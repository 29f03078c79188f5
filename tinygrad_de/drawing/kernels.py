"""A compiled program as a diagram, with a box for each kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tinygrad_de.arrays.random import STATE
from tinygrad_de.compiler.executable import fused_groups
from tinygrad_de.drawing.builder import Builder
from tinygrad_de.drawing.diagram import Diagram, Group, Vertex, heading, path_of
from tinygrad_de.drawing.naming import variables
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Constant, Symbol
from tinygrad_de.jitting.function import Jitted, preview
from tinygrad_de.ops.movement import LITERAL, PICK


def from_jitted(function: Jitted[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Diagram:
    """The kernels of one call, in the order of their launch. The call is traced, but neither compiled nor run."""
    writer = preview(function, tuple(arguments), dict(keywords))
    program, recording, builder = writer.program, writer.recording, Builder()
    builder.name_models([step.scope for step in program.steps], variables(function))
    origins = {step: builder.group(step.scope) for step in program.steps}
    passed = {key for key, place in recording.watcher.found.items() if place.is_passed}

    def name_of(cell: Any) -> str:
        if id(cell) in builder.state:
            return builder.state[id(cell)][1][0] + ".grad" * (type(cell) is Leaf)
        if cell is STATE:
            return "random state"
        path = writer.cells[id(cell)][1].removeprefix("argument ") if id(cell) in writer.cells else ""
        if path.isdigit():
            return f"input {path}"
        return f"{path.partition('.')[0]} state" if ".param_groups[" in path else path

    # A step that is in no kernel, such as a reshape, has no vertex: its users get its inputs.
    values: dict[Symbol, list[Vertex]] = {}
    for cell, symbol in recording.reads.values():
        if symbol is not None:
            is_tensor = isinstance(cell, Tensor)
            leaf = builder.leaf(cell._value if type(cell) is Constant else symbol, None, cell if is_tensor else None)
            if type(cell) is not Constant:
                leaf.role, leaf.name = "input" if id(cell) in passed else "buffer", name_of(cell)
                leaf.tracked = is_tensor and cell.requires_grad
            values[symbol] = [leaf]
    groups = fused_groups(program, writer.in_place)
    boxes = [Group(None, "kernel", f"kernel {number}") for number in range(1, len(groups) + 1)]
    kernels = {step: box for box, steps in zip(boxes, groups) for step in steps}
    for step in program.steps:
        box = kernels.get(step.inputs[0] if step.op is PICK else step)
        if step.op.family == "loop":
            inputs = [(values[x] or [builder.leaf(x)])[0] for x in step.inputs]
        else:
            inputs = [vertex for x in step.inputs for vertex in values[x]]
        if box is None and step.op is not LITERAL:
            values[step] = list(dict.fromkeys(inputs))
        else:
            values[step] = [vertex := builder.step(step, inputs, None, box)]
            vertex.origin = _origin(origins[step])
    for cell, symbol in recording.writes.values():
        for vertex in values[symbol][:1] if symbol is not None else ():
            if not vertex.is_leaf:
                vertex.name = ", ".join(filter(None, (vertex.name, name_of(cell))))
    outputs = [vertex for symbol in program.outputs for vertex in values[symbol]]
    if not outputs:
        raise ValueError("draw: the jitted function computes nothing. Return a Tensor from it")
    diagram = builder.finish(outputs, "Compiled program")
    launch = {box: number for number, box in enumerate(boxes)}
    diagram.vertices.sort(key=lambda vertex: launch[vertex.group.path[0]] if vertex.group else -1)
    return diagram


def _origin(group: Group | None) -> str:
    """The layer, or else the composite, that a step belongs to."""
    path = path_of(group)
    modules = [box for box in path if box.kind == "module"]
    box = modules[-1] if modules else path[0] if path else None
    return "" if box is None else heading(box)
