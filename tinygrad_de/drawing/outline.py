"""Boxes that divide a long graph without leaving anything out: around loops and their steps, and around parts."""

from __future__ import annotations

import math
import re

from tinygrad_de.drawing.diagram import Diagram, Group, Vertex, contents, enclose, from_to
from tinygrad_de.drawing.rolling import loop_box
from tinygrad_de.drawing.runs import Leeway, RunFinder


def box_loops(diagram: Diagram) -> None:
    """Put each run of steps into a box, and each of its steps too, unless that is one already."""
    finder = RunFinder(diagram, Leeway.SIZES)

    def search(vertices: list[Vertex], box: Group | None) -> None:
        for steps, inner in finder.runs(vertices, box):
            if inner is not None:
                search(steps[0], inner)
                continue
            repeat, ends = loop_box(steps, box), [list(contents(step, box)) for step in (steps[0], steps[-1])]
            repeat.kind, repeat.name = "steps", _names(ends[0][0], ends[1][-1])
            for number, step in enumerate(steps, 1):
                enclose(step, around := repeat)
                if len(ends[0]) > 1:
                    items = list(contents(step, repeat))
                    enclose(step, around := Group(repeat, "part", f"step {number}", _names(items[0], items[-1])))
                search(step, around)
            finder.merged |= {vertex: first for step in steps[1:] for vertex, first in zip(step, steps[0])}

    search([vertex for vertex in diagram.vertices if not vertex.is_leaf], None)


def box_parts(diagram: Diagram, most: int, parts: int) -> None:
    """Divide each box that holds more than `most` things into at most so many `parts` of consecutive ones."""

    def divide(vertices: list[Vertex], box: Group | None, steps_before: int | None) -> None:
        """`steps_before` is None unless the things are the steps of a loop."""
        items = contents(vertices, box)
        keys = list(items)
        size = 1 if len(keys) <= most else min(n for n in _round_sizes(len(keys)) if len(keys) <= n * parts)
        for start in range(0, len(keys), size):
            chosen = keys[start : start + size]
            inside = [vertex for item in chosen for vertex in items[item]]
            if len(chosen) > 1:
                names, before = _names(chosen[0], chosen[-1]), None if steps_before is None else steps_before + start
                title = f"{_count(inside, box)} {'layers' if names else 'operations'}"
                title = title if before is None else f"steps {before + 1} to {before + len(chosen)}"
                enclose(inside, part := Group(box, "part", title, names))
                divide(inside, part, before)
            elif isinstance(inner := chosen[0], Group):
                divide(inside, inner, 0 if inner.kind == "steps" else None)

    divide([vertex for vertex in diagram.vertices if not vertex.is_leaf], None, None)


def _count(vertices: list[Vertex], box: Group | None) -> int:
    """How many things a box holds, with each of a loop's steps."""
    return sum(
        _count(inside, item) if isinstance(item, Group) and item.kind in ("steps", "part") else 1
        for item, inside in contents(vertices, box).items()
    )


def _round_sizes(count: int) -> list[int]:
    return [digit * 10**power for power in range(1, 2 + int(math.log10(count))) for digit in (1, 2, 5)]


def _names(first: Group | Vertex, last: Group | Vertex) -> str:
    """As in "blocks.0…11", if both are modules."""
    names = [item.name if isinstance(item, Group) else item.title.rpartition(": ")[0] for item in (first, last)]
    ends = re.sub(r"…\d+| … .*", "", names[0]), re.sub(r"\d+…|.* … ", "", names[1])
    return from_to(*ends) if all(names) else ""
