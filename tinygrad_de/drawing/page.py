"""A drawing as one HTML file. The graph goes in whole, as data, and the scripts in viewer/ lay out what is open."""

from __future__ import annotations

import base64
import html
import json
import linecache
import math
import os
import re
from dataclasses import replace
from importlib import resources
from typing import Any

import numpy as np

from tinygrad_de.drawing import facts
from tinygrad_de.drawing.arranging import hide_parameters, reverse
from tinygrad_de.drawing.builder import set_gradient
from tinygrad_de.drawing.diagram import (
    STATE_ROLES,
    Diagram,
    Group,
    Vertex,
    common_box,
    describe_edge,
    describe_gradient,
    describe_value,
    path_of,
    verdict,
)
from tinygrad_de.drawing.facts import format_numbers
from tinygrad_de.drawing.folding import library_layers, module_level, named_boxes, tidy
from tinygrad_de.drawing.outline import box_loops, box_parts
from tinygrad_de.drawing.rolling import roll_up
from tinygrad_de.drawing.simplifying import Options
from tinygrad_de.drawing.style import printable
from tinygrad_de.drawing.teaching import MOST_ELEMENTS, can_teach, teach

_SCRIPTS = ("graph.js", "layout.js", "scene.js", "camera.js", "details.js", "lesson.js", "main.js")
_MOST_IN_A_BOX, _MOST_PARTS = 30, 15
_MOST_VERTICES = 12_000
"""In a larger graph, one step stands for all those of a loop."""


def _page(title: str, data: dict[str, Any]) -> str:
    folder = resources.files("tinygrad_de.drawing") / "viewer"
    parts = {
        "title": html.escape(printable(title or "Graph")),
        "style": (folder / "viewer.css").read_text("utf-8"),
        "script": "\n".join((folder / name).read_text("utf-8") for name in _SCRIPTS),
        # With "<" spelled as an escape, no text of the user's can end the element.
        "data": json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], (folder / "page.html").read_text("utf-8"))


def picture_page(svg: bytes, title: str, text: str) -> str:
    """A page that only pans and zooms a finished picture."""
    picture = {"address": f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", "text": text}
    picture["width"], picture["height"] = re.findall(r'(?:width|height)="([\d.]+)pt"', svg.decode())[:2]
    return _page(title, {"title": printable(title), "picture": picture, "boxes": [], "nodes": []})


def graph_page(whole: Diagram, options: Options) -> str:
    diagram = whole.copy()
    lesson = None if options.backward or not options.parameters else _lesson(diagram)
    _mark_first_trouble(diagram)
    if not options.parameters:
        hide_parameters(diagram)
    if lesson is None:
        tidy(diagram)
    if len(diagram.vertices) > _MOST_VERTICES:
        roll_up(diagram, _MOST_VERTICES)
    elif options.roll and lesson is None:
        box_loops(diagram)
    box_parts(diagram, _MOST_IN_A_BOX, _MOST_PARTS)
    _place_leaves(diagram)
    if options.backward:
        reverse(diagram)
    numbers = {vertex: number for number, vertex in enumerate(diagram.vertices)}
    boxes = list({box: None for vertex in diagram.vertices for box in path_of(vertex.group)})
    box_numbers: dict[Group | None, int] = {box: number for number, box in enumerate(boxes)}
    layers, outputs, sites = library_layers(diagram), diagram.results(), dict[Any, int]()
    names = () if isinstance(options.expand, bool) else options.expand
    opened = set(boxes) if options.expand is True and options.depth is None else named_boxes(diagram, names, False)

    def starts(box: Group) -> str:
        """Whether a box starts "open", "closed", or open if there is "room"."""
        if box in opened:
            return "open"
        if options.depth is not None and box.kind == "module":
            return "open" if module_level(box) < options.depth and box not in layers else "closed"
        return "closed" if box in layers or box.kind in ("composite", "kernel", "update") else "room"

    nodes = []
    for vertex in diagram.vertices:
        node = _describe(vertex) | {"box": box_numbers.get(vertex.group), "result": vertex in outputs}
        node["edges"] = [[numbers[edge.source], edge.slot, edge.lag, describe_edge(edge)] for edge in vertex.edges]
        node["site"] = vertex.facts.site and sites.setdefault(vertex.facts.site, len(sites))
        nodes.append({key: value for key, value in node.items() if value is not False and value not in (None, "", [])})
    data = {
        "title": printable(options.title or diagram.title),
        "direction": options.direction,
        "backward": options.backward,
        "nodes": nodes,
        "boxes": [
            {"parent": box_numbers.get(box.parent), "kind": box.kind, "starts": starts(box)}
            | {key: printable(getattr(box, key)) for key in ("name", "title", "settings")}
            for box in boxes
        ],
        "sites": [
            [printable(os.path.basename(str(site))), printable(linecache.getline(*site).strip())] for site in sites
        ],
        "lesson": lesson and [term | {"node": numbers[term["node"]]} for term in lesson],
    }
    return _page(data["title"], data)  # type: ignore[arg-type]


def _place_leaves(diagram: Diagram) -> None:
    """A number goes beside each use, and a parameter into each call of its layer. Inputs stay outside all boxes."""
    users, vertices, outputs = diagram.users(), [], set(diagram.outputs)
    for leaf in diagram.vertices:
        if not leaf.is_leaf or not users[leaf] or leaf in outputs:
            vertices.append(leaf)
            continue
        shares: dict[object, list[Vertex]] = {}
        for user in users[leaf]:
            calls = [box for box in path_of(user.group) if box.kind in ("module", "update", "kernel")]
            call = calls[0] if calls and calls[0].kind == "update" else calls[-1] if calls else None
            shares.setdefault(user if leaf.is_number else call if leaf.role in STATE_ROLES else None, []).append(user)
        for number, (place, using) in enumerate(shares.items()):
            vertices.append(copy := replace(leaf) if number else leaf)
            if isinstance(place, Group):
                copy.group = place
            elif leaf.role == "constant" or leaf.role in STATE_ROLES:
                copy.group = common_box(using)
            for user in using if number else ():
                user.redirect({leaf: copy})
    diagram.vertices = vertices


def _statistics(values: Any) -> list[str] | None:
    """The fields of `facts.Statistics` as text, since JSON has no NaN, and then the elements if they are few."""
    if values is None:
        return None
    elements = format_numbers(values) if isinstance(values, np.ndarray) and values.size <= MOST_ELEMENTS else ""
    return [*map(format_numbers, facts.statistics(values)), elements]


def _describe(vertex: Vertex) -> dict[str, Any]:
    size, gradient = math.prod(vertex.shape or ()), vertex.gradient
    notes = [*vertex.notes, vertex.origin, "frozen" if vertex.role == "parameter" and not vertex.tracked else ""]
    if vertex.facts.values is not None and any(box.kind == "repeat" for box in path_of(vertex.group)):
        notes.append(f"the numbers are those of the {'marked' if vertex.mark else 'first'} step")
    return {
        "id": vertex.serial,
        "kind": "number" if vertex.is_number and vertex.value else vertex.role,
        "name": printable(vertex.name),
        "title": printable(vertex.title),
        "settings": printable(vertex.settings),
        "brief": describe_value(vertex),
        "shape": None if vertex.shape is None else vertex.sizes or str(vertex.shape),
        "dtype": vertex.dtype,
        "size": size,
        "bytes": size * np.dtype(vertex.dtype).itemsize if vertex.dtype else None,
        "seconds": vertex.facts.seconds and float(f"{vertex.facts.seconds:.3g}"),
        "notes": [printable(note) for note in notes if note],
        "mark": vertex.mark,
        "values": _statistics(vertex.facts.values),
        "gradients": _statistics(vertex.facts.gradient),
        "gradient": gradient and [min(gradient.high, 1e300), describe_gradient(gradient), verdict(gradient)],
    }


def _mark_first_trouble(diagram: Diagram) -> None:
    """Mark where NaN first appears, in the forward and then the backward pass. Failing that, where infinity does.

    Infinities that never reach a result or a gradient, as those of an attention mask, are no trouble.
    """
    forward = [(vertex, "", vertex.facts.values) for vertex in diagram.vertices]
    backward = [(vertex, " in a gradient", vertex.facts.gradient) for vertex in reversed(diagram.vertices)]
    known = [
        (vertex, where, facts.statistics(kept))
        for vertex, where, kept in forward + backward
        if kept is not None and not (isinstance(kept, np.ndarray) and np.isfinite(kept).all())
    ]
    found = [(vertex, f"first NaN{where}") for vertex, where, statistics in known if statistics.nan]
    infinite = [(vertex, where) for vertex, where, statistics in known if statistics.infinite]
    if any(where or vertex in diagram.outputs for vertex, where in infinite):
        found += [(vertex, f"first infinity{where}") for vertex, where in infinite]
    for vertex, mark in found[:1]:
        vertex.mark = "; ".join(filter(None, (vertex.mark, mark)))


def _lesson(diagram: Diagram) -> list[dict[str, Any]] | None:
    if not can_teach(diagram):
        return None
    try:
        terms, gradients = teach(diagram)
    except Exception:  # A rule of the user's is missing or fails. The forward pass can still be explored.
        return None
    for vertex, gradient in gradients.items():
        vertex.facts = replace(vertex.facts)
        set_gradient(vertex, gradient)
    return [
        {"node": term.vertex, "edge": term.position, "jacobian": term.is_jacobian}
        | {key: format_numbers(getattr(term, key)) for key in ("slope", "product", "total")}
        for term in terms
    ]
