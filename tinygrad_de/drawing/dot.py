"""A diagram in Graphviz's DOT language. Ids are generated, so users' names appear only inside labels."""

from __future__ import annotations

import itertools
import re
from typing import Any

import graphviz

from tinygrad_de.drawing import style
from tinygrad_de.drawing.diagram import (
    EXPLODING,
    VANISHING,
    Diagram,
    Edge,
    Group,
    Sizes,
    Vertex,
    contents,
    describe_edge,
    describe_gradient,
    describe_value,
    heading,
    verdict,
)
from tinygrad_de.drawing.figure import Figure
from tinygrad_de.drawing.style import BLUE, FAINT, FONT, INK, LINE, ROLES, VERMILION, cell, font, swatch, table
from tinygrad_de.drawing.ushape import find_u

_ALARMS = {"vanishing": ("▼", BLUE), "exploding": ("▲", VERMILION)}
_MARKED_FILL = "#FDE6D6"
_LONGEST_ROW = 7
"""The longest path that is drawn from left to right unless asked for."""
_LONG_PICTURE, _SETTINGS_WIDTH = 30, 32
_CAREFUL_LAYOUT = 1500
"""Past this `edge_length`, Graphviz is told to hurry."""


def edge_length(diagram: Diagram) -> int:
    """How many ranks all the edges pass over. The time of a layout depends on this more than on the vertices."""
    ranks, total = diagram.ranks(), 0
    for source, users in diagram.users().items():
        start = ranks[source] if source.inputs else min([ranks[user] for user in users], default=0)
        total += sum(max(abs(ranks[user] - start) - 1, 0) for user in users)
    return total


def to_figure(diagram: Diagram, direction: str | None, legend: bool, title: str, page: complex | None) -> Figure:
    ranks, u = diagram.ranks(), None if direction == "right" else find_u(diagram)
    if direction is None:
        direction = "right" if max(ranks.values()) <= _LONGEST_ROW and u is None else "down"
    graph = graphviz.Digraph(
        graph_attr={
            "rankdir": "LR" if direction == "right" else "TB",
            "fontname": FONT,
            "nodesep": "0.22",
            "ranksep": "0.34" if direction == "right" else "0.25",
            "pad": "0.12",
            "newrank": "true",
        },
        node_attr={"fontname": FONT, "shape": "box", "margin": "0.08,0.035", "width": "0.3", "height": "0.2"},
        edge_attr={"color": LINE, "arrowsize": "0.6", "fontname": FONT},
    )
    if edge_length(diagram) > _CAREFUL_LAYOUT:
        graph.attr(nslimit="1", nslimit1="1", mclimit="0.1", splines="line")
    ids = {vertex: f"n{number}" for number, vertex in enumerate(diagram.vertices)}
    numbers, outputs = itertools.count(), diagram.results()

    def fill(target: Any, vertices: list[Vertex], box: Group | None) -> None:
        for item, inside in contents(vertices, box).items():
            if isinstance(item, Vertex):
                target.node(ids[item], **_node_attributes(item, item in outputs))
            else:
                name = f"cluster{next(numbers)}"
                cluster = graphviz.Digraph(name, graph_attr=_box_attributes(item, name))
                if u is not None and u.rising.issuperset(inside):
                    cluster.graph_attr["labelloc"] = "b"  # This arm is turned upside down.
                fill(cluster, inside, item)
                target.subgraph(cluster)

    fill(graph, diagram.vertices, None)
    has_boxed_leaves = direction == "down" and any(
        vertex.is_leaf and vertex.group and ranks[vertex] == 0 for vertex in diagram.vertices
    )
    skips, users = [], diagram.users()
    for vertex in diagram.vertices:
        for edge in vertex.edges:
            source, look = edge.source, _edge_attributes(edge, vertex)
            if u is not None and (source, vertex) in u.skips:
                skips.append((ids[source], ids[vertex], look | {"color": LINE, "arrowsize": "0.6"}))
                continue
            if has_boxed_leaves and ranks[vertex] == 1 and vertex.group and not source.group:
                look["minlen"] = "2"  # The input then lies before the box, and not beside its parameters.
            if not (source.is_leaf or edge.lag) and len(users[source]) == 1 and ranks[vertex] == ranks[source] + 1:
                look["weight"] = "4"  # A chain stays straight.
            graph.edge(ids[source], ids[vertex], **look)
    strip = str(graph.source)
    for tail, head, look in skips:
        graph.edge(tail, head, **look)
    entries = _legend(diagram) if legend else []
    is_wide = direction == "right" or u is not None or page is not None or len(ranks) > _LONG_PICTURE
    key = style.legend(entries, (5 if len(entries) == 5 else 4) if is_wide else 2, diagram.remarks) if legend else ""
    caption = style.caption(title)
    if labels := [cell(label[1:-1]) for label in (caption, key) if label]:
        graph.attr(label=f"<{table(labels)}>", labelloc="b")
    return Figure(str(graph.source), strip, direction == "right", caption, key, u and ids[u.bottom], skips, page)


def _edge_attributes(edge: Edge, vertex: Vertex) -> dict[str, str]:
    tie = edge.source.tie if edge.source.tie is not None else vertex.tie
    look = {} if tie is None else {"color": _tie(tie), "penwidth": "1.8"}
    if edge.lag:
        look = {"style": "dashed", "color": BLUE, "constraint": "false"}
    if text := describe_edge(edge):
        look["label"] = f"<{font(f' {text} ', 9, BLUE)}>"
    if _shows_order(vertex) and edge.slot:
        look["headlabel"] = f"<{font(edge.slot, 8, INK, bold=True)}>"
    return look


def _shows_order(vertex: Vertex) -> bool:
    return len({edge.slot for edge in vertex.edges} - {""}) > 1


def _tie(number: int) -> str:
    return style.SHARED[number % len(style.SHARED)]


def _box_attributes(box: Group, name: str) -> dict[str, str]:
    fill, outline, line = "#FFFFFF" if len(box.path) % 2 == 0 else "#F6F7F9", "#B4BAC2", "solid"
    if box.kind == "kernel":
        fill, outline, _ = ROLES["kernel"]
    elif box.kind == "repeat":
        fill, outline, line = "#F3F9FD", BLUE, "dashed"
    elif box.kind != "module":
        line = "dashed"
    # On two lines the label is narrow, and less often in the way of an edge.
    lines = [font(box.name, 10, FAINT, bold=True)] if box.name else []
    lines.append(font(box.title, 9 if box.name else 10, BLUE if box.kind == "repeat" else FAINT, bold=not box.name))
    lines += [font(line, 9, FAINT) for line in _settings(box.settings)]
    label = table([cell(line, align="left") for line in lines], padding=0).replace("<table", f'<table id="{name}"', 1)
    return {
        "label": f"<{label}>", "labeljust": "l", "labelloc": "t", "style": f"rounded,filled,{line}", "fillcolor": fill,
        "color": outline, "margin": "9",
    }  # fmt: skip


def _gradient_cell(sizes: Sizes, align: str = "center") -> str:
    if not (word := verdict(sizes)):
        return cell(font(f" {describe_gradient(sizes)} ", 9, FAINT), align=align)
    symbol, colour = _ALARMS[word]
    return cell(font(f" {symbol} {describe_gradient(sizes)} ", 9, "white", bold=True), bgcolor=colour, align=align)


def _settings(text: str) -> list[str]:
    """The lines for some settings, broken between them."""
    lines: list[str] = []
    for part in re.split(r", (?=\w+=)", text) if text else ():
        if lines and len(lines[-1]) + len(part) < _SETTINGS_WIDTH:
            lines[-1] += f", {part}"
        else:
            lines.append(part)
    return lines


def _parameter_rows(rows: tuple[Vertex, ...]) -> str:
    lines = []
    for row in rows:
        fill = ROLES[row.role][0]
        name = f"{row.name} (frozen)" if row.role == "parameter" and not row.tracked else row.name
        line = cell(font(f" {name} ", 9), align="left", bgcolor=fill)
        line += cell(font(f" {describe_value(row)} ", 9, FAINT), align="left", bgcolor=fill)
        lines.append(line + (_gradient_cell(row.gradient, "left") if row.gradient else ""))
    return cell(table(lines))


def _node_attributes(vertex: Vertex, is_output: bool) -> dict[str, str]:
    fill, outline, _ = ROLES[vertex.role]
    value, width = describe_value(vertex), 2.0 if is_output else 0.9
    if vertex.role == "constant" and vertex.value and not (vertex.name or vertex.shape or is_output):
        return {"label": f"<{font(value, 10, FAINT)}>", "shape": "plaintext", "margin": "0.03"}
    notes = [*vertex.notes, "frozen"] if vertex.role == "parameter" and not vertex.tracked else list(vertex.notes)
    if vertex.is_leaf:
        rows = [cell(font(heading(vertex) or vertex.role, 10, INK, bold=bool(vertex.name)))]
    else:
        title = font(vertex.title, 10.5, INK, bold=vertex.role != "operation")
        rows = [cell(font(f"{vertex.name} = ", 10.5, INK, bold=True) + title if vertex.name else title)]
    rows += [cell(font(line, 9, INK)) for line in _settings(vertex.settings)]
    if vertex.origin and not vertex.is_leaf:
        notes.append(vertex.origin)
    if vertex.role == "module" and len(notes) == 1 and value:
        notes, value = [], f"{notes[0]} {value}" if value[0] == "=" else f"{notes[0]} → {value}"
    if not (vertex.is_leaf or vertex.mark):
        rows, notes = rows + [cell(font(note, 9, FAINT)) for note in notes], []
    rows += [cell(font(value, 9, FAINT))] if value else []
    rows += [cell(font(vertex.gradient_sum, 9, BLUE))] if vertex.gradient_sum else []
    if vertex.tie is not None:
        outline, width = _tie(vertex.tie), 2.2
    if vertex.mark:
        fill, outline, width = _MARKED_FILL, VERMILION, 2.6
        rows.append(cell(font(vertex.mark, 9, VERMILION, bold=True)))
    rows += [cell(font(note, 9, FAINT if vertex.tie is None else outline)) for note in notes]
    rows += [_gradient_cell(vertex.gradient)] if vertex.gradient else []
    rows += [_parameter_rows(vertex.rows)] if vertex.rows else []
    return {
        "label": f"<{table(rows)}>", "style": "filled" if vertex.is_leaf else "rounded,filled", "fillcolor": fill,
        "color": outline, "penwidth": str(width),
    }  # fmt: skip


def _legend(diagram: Diagram) -> list[tuple[str, str]]:
    """An entry for each thing that the picture has."""
    shown = [part for vertex in diagram.vertices for part in (vertex, *vertex.rows)]
    roles = {part.role for part in shown if part.role != "constant" or part.shape != ()}
    roles |= {box.kind for box in diagram.boxes()} & {"kernel"}
    entries = [(swatch(fill, outline), words) for role, (fill, outline, words) in ROLES.items() if role in roles]
    if diagram.results():
        entries.append((swatch("#FFFFFF", ROLES["operation"][1], 2), "result"))
    if any(part.tie is not None for part in shown):
        entries.append((swatch(ROLES["parameter"][0], _tie(0), 2), "tied: one tensor"))
    if any(map(_shows_order, shown)):
        entries.append((cell(font("1, 2", 8, INK, bold=True)), "order of operands"))
    if any(edge.lag for part in shown for edge in part.edges):
        entries.append((cell(font("- - -", 9, BLUE, bold=True)), "to the next step"))
    if any(part.gradient and part.gradient.number is None for part in shown):
        entries.append((cell(font("|grad|", 9, FAINT)), "root mean square"))
    verdicts = {verdict(part.gradient) for part in shown}
    for word, limit in (("vanishing", f"below {VANISHING:g}"), ("exploding", f"above {EXPLODING:g}")):
        if word in verdicts:
            entries.append((cell(font(_ALARMS[word][0], 9, "white"), bgcolor=_ALARMS[word][1]), f"{word}: {limit}"))
    return entries
