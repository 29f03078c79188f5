"""A diagram as plain text, a line to a vertex, indented by box."""

from __future__ import annotations

import itertools

from tinygrad_de.drawing.diagram import (
    Diagram,
    Edge,
    Group,
    Vertex,
    describe_edge,
    describe_gradient,
    describe_value,
    heading,
    path_of,
    verdict,
)
from tinygrad_de.drawing.style import printable


def to_text(diagram: Diagram) -> str:
    numbers, references, order = itertools.count(1), {}, _in_reading_order(diagram)
    for vertex in order:
        is_number = vertex.role == "constant" and vertex.shape == () and vertex not in diagram.outputs
        references[vertex] = printable(vertex.name or (is_number and vertex.value) or f"%{next(numbers)}")
    lines: list[tuple[str, str]] = [(printable(diagram.title), "")] if diagram.title else []
    lines += [(remark[0].upper() + remark[1:], "") for remark in diagram.remarks]
    open_boxes: tuple[Group, ...] = ()
    for vertex in order:
        if vertex.role == "constant" and references[vertex] == vertex.value:
            continue
        path = path_of(vertex.group)
        for level, box in enumerate(path):
            if box not in open_boxes:
                lines.append(("  " * level + printable(heading(box)), printable(box.settings)))
        open_boxes, indent = path, "  " * len(path)
        arguments = [_argument(edge, references) for edge in vertex.edges]
        if vertex.is_leaf:
            role = "data" if vertex.title == "data" else vertex.role
            source = f" = {' + '.join(arguments)}" if arguments else f": {role}"
        else:
            source = f" = {printable(vertex.title)}({', '.join(arguments)})"
        lines.append((indent + references[vertex] + source, _details(vertex, _replacements(vertex, references))))
        lines += [(f"{indent}    {printable(row.name)}: {row.role}", _details(row)) for row in vertex.rows]
    width = min(max(len(left) for left, right in lines), 60)
    return "\n".join(f"{left:{width}}  {right}".rstrip() for left, right in lines)


def _in_reading_order(diagram: Diagram) -> list[Vertex]:
    """Each leaf comes first in its box, so that no box is interrupted."""
    leaves: dict[Group | None, list[Vertex]] = {}
    for vertex in diagram.vertices:
        if vertex.is_leaf and not vertex.inputs:
            leaves.setdefault(vertex.group, []).append(vertex)
    order = leaves.pop(None, [])
    for vertex in diagram.vertices:
        if not vertex.is_leaf or vertex.inputs:
            order += [*[leaf for box in path_of(vertex.group) for leaf in leaves.pop(box, [])], vertex]
    return order


def _argument(edge: Edge, references: dict[Vertex, str]) -> str:
    text = f"previous {references[edge.source]}" if edge.lag == 1 else references[edge.source]
    return f"{text} {{{describe_edge(edge)}}}" if describe_edge(edge) else text


def _replacements(vertex: Vertex, references: dict[Vertex, str]) -> tuple[str, ...]:
    """Which operand a value from an earlier step is."""
    return tuple(f"{references[edge.source]} is operand {edge.slot}" for edge in vertex.edges if edge.lag and edge.slot)


def _details(vertex: Vertex, more_notes: tuple[str, ...] = ()) -> str:
    parts = [describe_value(vertex), printable(vertex.settings), vertex.gradient_sum]
    if vertex.gradient:
        parts += [describe_gradient(vertex.gradient), verdict(vertex.gradient).upper()]
    if vertex.role == "parameter" and not vertex.tracked:
        parts.append("frozen")
    if notes := vertex.notes + more_notes:
        parts.append(f"[{'; '.join(map(printable, notes))}]")
    return "  ".join(filter(None, [*parts, vertex.mark and f"<-- {printable(vertex.mark)}"]))
