"""The last steps before rendering: where the leaves go, which weights are tied, and the backward direction."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tinygrad_de.drawing.diagram import STATE_ROLES, Diagram, Edge, Vertex, common_box, heading, path_of, span, verdict
from tinygrad_de.drawing.facts import format_numbers

_MOST_EDGES_FROM_A_LEAF = 6
"""A leaf with more users is drawn beside each, because long edges are what makes a layout slow."""
_MOST_ROWS = 6


def state_dtype_once(diagram: Diagram) -> None:
    """If all the floats are float64, say so in one place."""
    if {vertex.dtype for vertex in diagram.vertices if vertex.shape} & {"float32", "float64"} == {"float64"}:
        diagram.remarks += ("all floats are float64",)
        for vertex in diagram.vertices:
            vertex.dtype = vertex.dtype.removeprefix("float64")


def hide_parameters(diagram: Diagram) -> None:
    """Leave out parameters and buffers, and what is computed from them alone, unless it is marked or a result."""
    hidden: set[Vertex] = set()
    for vertex in diagram.vertices:
        sources = [source for source in vertex.inputs if not source.is_number]
        is_derived = vertex.role == "operation" and bool(sources) and hidden.issuperset(sources)
        if (vertex.role in STATE_ROLES or is_derived) and not vertex.mark:
            hidden.add(vertex)
    hidden.difference_update(diagram.outputs)
    for vertex in diagram.vertices:
        if any(x.role == "parameter" and not x.tracked for x in vertex.inputs):
            vertex.notes += ("frozen",)
        vertex.edges = [edge for edge in vertex.edges if edge.source not in hidden]
    diagram.prune()


def place_leaves(diagram: Diagram) -> None:
    """Put each leaf next to its users. A parameter that only one closed module uses is listed inside that."""
    users, ties = diagram.users(), itertools.count()
    outputs = set(diagram.outputs)
    kernels = {box.path for box in diagram.boxes() if box.kind == "kernel"}
    vertices: list[Vertex] = []
    for leaf in diagram.vertices:
        using = users[leaf]
        if not leaf.is_leaf or not using:
            vertices.append(leaf)
            continue
        if leaf.role == "constant" and leaf.shape != () and not heading(leaf):
            leaf.title = "data"
        is_state = leaf.role in STATE_ROLES
        is_compiled = any(user.role == "kernel" or path_of(user.group)[:1] in kernels for user in using)
        uses = [user for user in using if not (user.is_backward or user.is_update)]
        is_split = all(user.title.startswith("slice") for user in uses)  # As packed attention weights are.
        # A module that is called twice shows that by its name, and its weights are not tied to anything.
        in_one_module = all(user.role == "module" and user.subject is using[0].subject for user in using)
        in_one_module = in_one_module and (len(using) == 1 or using[0].subject is not None)
        is_shared = len(uses) > 1 and not is_split and not in_one_module
        if leaf.role == "parameter" and not is_compiled and (is_shared or leaf.notes):
            leaf.tie = next(ties)
            leaf.notes += (f"tied, {len(uses)} uses" if len(uses) > 1 else "tied",)
        is_listed = in_one_module or all(user.role == "kernel" for user in using)
        if is_state and is_listed and leaf.tie is None and not leaf.mark and leaf not in outputs:
            for user in using:
                user.rows += (leaf,)
                user.edges = [edge for edge in user.edges if edge.source is not leaf]
        elif (
            len(using) > _MOST_EDGES_FROM_A_LEAF
            or (is_state and is_compiled)
            or (leaf.role == "constant" and leaf.shape == ())
        ):
            for user in using:
                vertices.append(copy := replace(leaf, group=user.group))
                user.redirect({leaf: copy})
            if leaf in outputs:
                vertices.append(leaf)
        else:
            leaf.group = common_box(using) if is_state or leaf.title not in ("", "data") else None
            while not is_state and leaf.group is not None and any(box.kind == "repeat" for box in leaf.group.path):
                leaf.group = leaf.group.parent
            vertices.append(leaf)
    diagram.vertices = vertices
    for vertex in vertices:
        vertex.rows = tuple({(row.name, row.shape): row for row in vertex.rows}.values())
        if len(vertex.rows) > _MOST_ROWS:
            vertex.rows = _totals(vertex.rows)


def _totals(rows: tuple[Vertex, ...]) -> tuple[Vertex, ...]:
    weights, totals = [row for row in rows if row.role == "parameter"], []
    if weights:
        count = sum(math.prod(row.shape or ()) for row in weights)
        amount = "" if any(row.sizes for row in weights) else f"{count:,} weights in "
        totals.append(Vertex("parameter", name=f"{amount}{len(weights)} tensors"))
        totals[0].gradient, totals[0].tracked = span(x.gradient for x in weights), any(x.tracked for x in weights)
    if len(weights) < len(rows):
        totals.append(Vertex("buffer", name=f"{len(rows) - len(weights)} buffers"))
    return tuple(totals)


def reverse(diagram: Diagram) -> None:
    """Turn the graph into that of the backward pass: only what gradients reach, from the outputs to the leaves."""
    vertices = [vertex for vertex in reversed(diagram.vertices) if vertex.tracked]
    if not vertices:
        raise ValueError(
            "draw: there is no backward graph, as nothing here requires a gradient. Set requires_grad=True"
        )
    edges: dict[Vertex, list[Edge]] = {vertex: [] for vertex in diagram.vertices}
    seeds = []
    for output in diagram.outputs:
        if output.tracked:
            seeds.append(Vertex("input", name="seed", shape=output.shape, value="1"))
            edges[output].append(Edge(seeds[-1]))
    for vertex in vertices:
        for source, slot, lag, note in vertex.edges:
            edges[source].append(Edge(vertex, "", lag, note or (slot and f"operand {slot}")))
    for vertex in vertices:
        vertex.edges = sorted(edges[vertex], key=lambda edge: edge.lag > 0)
        vertex.rows = tuple(replace(row) for row in vertex.rows if row.tracked)
        for part in (vertex, *vertex.rows):
            part.value, part.shape = "", part.shape or None
            if not part.is_leaf:
                part.notes += (f"gets {part.name}.grad",) if part.name else ()
                part.title, part.name = f"{part.title} backward", ""
            elif part is vertex or part.shape is not None:
                part.name = f"{part.name}.grad" if part.name else "grad"
                if part.gradient and part.gradient.number is not None and not verdict(part.gradient):
                    part.value, part.gradient = format_numbers(part.gradient.number), None
    diagram.vertices, diagram.outputs, diagram.title = seeds + vertices, [], "Backward pass"
