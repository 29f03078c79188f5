"""A laid-out picture as plain geometry, and the same as DOT that Graphviz has only to paint.

Points are complex numbers, in points from the top left. A graph that runs to the right is transposed on the way in and
out, so the code in between sees every graph run down.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import graphviz

from tinygrad_de.drawing.style import FONT

Look = dict[str, str]
_LOOKS = ("color", "fillcolor", "style", "penwidth", "shape", "margin", "arrowsize", "class", "labelloc")
_LABELS = ("label", "headlabel")


class Rectangle(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @staticmethod
    def around(*points: complex) -> Rectangle:
        xs, ys = [point.real for point in points], [point.imag for point in points]
        return Rectangle(min(xs), min(ys), max(xs), max(ys))

    @staticmethod
    def at(centre: complex, size: complex) -> Rectangle:
        return Rectangle.around(centre - size / 2, centre + size / 2)

    @property
    def corners(self) -> tuple[complex, complex]:
        return complex(self.left, self.top), complex(self.right, self.bottom)

    @property
    def size(self) -> complex:
        return complex(self.right - self.left, self.bottom - self.top)

    def holds(self, point: complex) -> bool:
        return self.left <= point.real <= self.right and self.top <= point.imag <= self.bottom

    def meets(self, other: Rectangle) -> bool:
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )


@dataclass(eq=False)
class Node:
    centre: complex
    size: complex
    look: Look

    @property
    def area(self) -> Rectangle:
        return Rectangle.at(self.centre, self.size)


@dataclass(eq=False)
class Box:
    """A cluster. `title` is the centre of its label, and `members` names the nodes in it."""

    name: str
    area: Rectangle
    title: complex
    title_size: complex
    look: Look
    members: set[str]


@dataclass(eq=False)
class Arrow:
    """`curve` holds the 3n + 1 control points of n cubics. It ends short of `tip`, to leave room for the head."""

    tail: str
    head: str
    curve: list[complex]
    tip: complex
    look: Look
    label: complex | None = None
    numeral: complex | None = None

    def label_size(self) -> complex:
        """About right: Graphviz does not tell it."""
        return complex(5 * len(re.sub("<[^<>]*>", "", self.look["label"][1:-1])), 12)

    def points(self) -> Iterator[complex]:
        """Points along it, a few points of type apart."""
        for cubic in cubics([*self.curve, self.curve[-1], self.tip, self.tip]):
            count = int(sum(abs(b - a) for a, b in itertools.pairwise(cubic)) / 3) + 1
            yield from (point_at(cubic, step / count) for step in range(count + 1))


def cubics(curve: list[complex]) -> list[list[complex]]:
    return [curve[start : start + 4] for start in range(0, len(curve) - 1, 3)]


def point_at(cubic: list[complex], t: float) -> complex:
    s = 1 - t
    return s * s * (s * cubic[0] + 3 * t * cubic[1]) + t * t * (3 * s * cubic[2] + t * cubic[3])


@dataclass
class Geometry:
    """`boxes` lists outer boxes before inner ones."""

    transposed: bool
    nodes: dict[str, Node] = field(default_factory=dict)
    boxes: list[Box] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)

    def turned(self, size: complex) -> complex:
        """Between a size on the page and one in this geometry."""
        return complex(size.imag, size.real) if self.transposed else size

    def extent(self) -> Rectangle:
        areas = [node.area for node in self.nodes.values()] + [box.area for box in self.boxes]
        curves = [cubic for arrow in self.arrows for cubic in cubics(arrow.curve)]
        points = [point_at(cubic, step / 6) for cubic in curves for step in range(7)]
        points += [
            corner
            for arrow in self.arrows
            if arrow.label is not None
            for corner in Rectangle.at(arrow.label, self.turned(arrow.label_size())).corners
        ]
        return Rectangle.around(*points, *[corner for area in areas for corner in area.corners])

    def move(self, function: Callable[[complex], complex]) -> None:
        for node in self.nodes.values():
            node.centre = function(node.centre)
        for box in self.boxes:
            box.area, box.title = Rectangle.around(*map(function, box.area.corners)), function(box.title)
        for arrow in self.arrows:
            arrow.curve, arrow.tip = list(map(function, arrow.curve)), function(arrow.tip)
            arrow.label = None if arrow.label is None else function(arrow.label)

    @staticmethod
    def read(layout: bytes, transposed: bool) -> Geometry:
        """From Graphviz's json0 format."""
        geometry, graph = Geometry(transposed), json.loads(layout, strict=False)

        def point(text: str) -> complex:
            x, y = map(float, text.split(",")[-2:])
            return geometry.turned(complex(x, -y))

        def size(width: str, height: str) -> complex:
            return geometry.turned(complex(float(width), float(height)) * 72)

        objects = graph.get("objects", [])
        for item in objects:
            if "pos" in item:
                geometry.nodes[item["name"]] = Node(
                    point(item["pos"]), size(item["width"], item["height"]), _look(item)
                )
            else:
                corners = item["bb"].split(",")
                area = Rectangle.around(point(",".join(corners[:2])), point(",".join(corners[2:])))
                members = {objects[number]["name"] for number in item["nodes"]}
                title = point(item["lp"]), size(item["lwidth"], item["lheight"])
                geometry.boxes.append(Box(item["name"], area, *title, _look(item), members))
        geometry.boxes.sort(key=lambda box: -box.area.size.real * box.area.size.imag)
        for item in graph.get("edges", []):
            tail, head = objects[item["tail"]]["name"], objects[item["head"]]["name"]
            if "pos" in item:
                tip, *curve = map(point, item["pos"].split())
                label = point(item["lp"]) if "lp" in item else None
                geometry.arrows.append(Arrow(tail, head, curve, tip, _look(item), label))
            else:  # Graphviz found no way for it.
                geometry.arrows.append(geometry.straight(tail, head, _look(item)))
        return geometry

    def straight(self, tail: str, head: str, look: Look) -> Arrow:
        """An arrow between the sides that two nodes turn to each other."""
        a, b = self.nodes[tail], self.nodes[head]
        side = 1 if a.centre.real < b.centre.real else -1
        start, tip = a.centre + side * a.size.real / 2, b.centre - side * b.size.real / 2
        end = tip - side * 7
        reach = (end.real - start.real) / 2
        label = (start + end) / 2 - 8j if "label" in look else None
        return Arrow(tail, head, [start, start + reach, end - reach, end], tip, look, label)

    def source(self, **attributes: str) -> str:
        def point(place: complex) -> str:
            place = self.turned(place)
            return f"{place.real:.2f},{-place.imag:.2f}"

        def bounds(area: Rectangle) -> str:
            area = Rectangle.around(*map(self.turned, area.corners))
            return f"{area.left:.2f},{-area.bottom:.2f},{area.right:.2f},{-area.top:.2f}"

        fonts = {"fontname": FONT}
        graph = graphviz.Digraph(graph_attr={"layout": "nop2", "bb": bounds(self.extent()), **fonts, **attributes})
        graph.node_attr.update(fonts)
        graph.edge_attr.update(fonts)
        for number, box in enumerate(self.boxes):
            look = box.look | {"bb": bounds(box.area), "lp": point(box.title)}
            graph.subgraph(graphviz.Digraph(f"cluster{number}", graph_attr=look))
        for name, node in self.nodes.items():
            size = self.turned(node.size) / 72
            graph.node(name, pos=point(node.centre), width=f"{size.real:.4f}", height=f"{size.imag:.4f}", **node.look)
        for arrow in self.arrows:
            places = {"lp": arrow.label, "head_lp": arrow.numeral}
            look = arrow.look | {key: point(place) for key, place in places.items() if place is not None}
            graph.edge(arrow.tail, arrow.head, pos=f"e,{' '.join(map(point, [arrow.tip, *arrow.curve]))}", **look)
        return str(graph.source)


def _look(item: dict[str, Any]) -> Look:
    """All our labels are HTML, whose outer brackets Graphviz has taken off."""
    labels = {key: f"<{item[key]}>" for key in _LABELS if item.get(key)}
    return {key: item[key] for key in _LOOKS if key in item} | labels
