"""Cutting a long picture into columns that stand side by side, or into the two arms of a U."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tinygrad_de.drawing.geometry import Arrow, Box, Geometry, Rectangle, cubics, point_at

_GUTTER, _LANE, _RADIUS = 34.0, 7.0, 9.0
"""In points: between columns, between the edges that run from one to the next, and of their bends."""
_TITLE_ROOM = 8.0


class _Gap(NamedTuple):
    """A height at which a picture can be cut, and how much that would disturb."""

    y: float
    cost: float


def _gaps(geometry: Geometry) -> list[_Gap]:
    taken = [(node.area.top, node.area.bottom) for node in geometry.nodes.values()]
    for box in geometry.boxes:
        half = box.title_size.imag / 2
        taken += [(box.area.top, box.area.top), (box.area.bottom, box.area.bottom)]
        taken.append((box.title.imag - half - 4, box.title.imag + half + 4))
    spans: list[tuple[float, float, float]] = [(box.area.top, box.area.bottom, 1.5) for box in geometry.boxes]
    tails = set()
    for arrow in geometry.arrows:
        ends = arrow.curve[-1].imag, arrow.tip.imag
        taken.append((min(ends), max(ends)))
        if arrow.label is not None:
            taken.append((arrow.label.imag - 8, arrow.label.imag + 8))
        area = Rectangle.around(*arrow.curve)
        runs_back = arrow.tip.imag < arrow.curve[0].imag
        spans.append((area.top, area.bottom, 4 if runs_back else 0.3 if arrow.tail in tails else 1))
        tails.add(arrow.tail)
    taken.sort()
    heights, reached = [], taken[0][1]
    for top, bottom in taken:
        if top > reached + 1:
            heights.append((top + reached) / 2)
        reached = max(reached, bottom)
    changes = [0.0 for _ in range(len(heights) + 1)]
    for top, bottom, cost in spans:
        changes[bisect_left(heights, top)] += cost
        changes[bisect_left(heights, bottom)] -= cost
    # A cut between a box's border and its first or last node would leave an empty piece of the box.
    limits = [(box.area, [geometry.nodes[name].centre.imag for name in box.members]) for box in geometry.boxes]
    for area, ys in limits:
        for top, bottom in ((area.top, min(ys)), (max(ys), area.bottom)):
            changes[bisect_left(heights, top)] += 3
            changes[bisect_left(heights, bottom)] -= 3
    return list(map(_Gap, heights, itertools.accumulate(changes)))


def best_columns(size: complex, page: complex) -> int:
    """With how many columns a strip fills most of a page."""
    return max(
        range(1, 200),
        key=lambda n: min(
            page.real / (n * (size.real + _GUTTER) - _GUTTER), page.imag / (size.imag / n + 40 * (n > 1))
        ),
    )


def wrap(geometry: Geometry, columns: int) -> None:
    gaps, extent = _gaps(geometry), geometry.extent()
    cuts, start = [], extent.top
    for remaining in range(columns, 1, -1):
        length = (extent.bottom - start) / remaining
        near = [gap for gap in gaps if start + length / 2 < gap.y < start + length * 1.5]
        if near:
            start = min(near, key=lambda gap: gap.cost + 8 * abs(gap.y - start - length) / length).y
            cuts.append(start)
    _cut(geometry, cuts, turn=False)


def bend(geometry: Geometry, bottom: str, pairs: Sequence[tuple[str, str]]) -> None:
    """Let the picture run up again after the node `bottom`, with the nodes of each pair side by side."""
    gaps, nodes = _gaps(geometry), geometry.nodes
    below = min([node.area.top for node in nodes.values() if node.area.top > nodes[bottom].area.bottom], default=0)
    options = [gap for gap in gaps if nodes[bottom].area.bottom < gap.y < below]
    if not options:
        return
    cut = min(options, key=lambda gap: gap.cost).y
    # From the bottom of the U outward, the arm that is shorter between two pairs is stretched.
    stretches, reached = [], [cut, cut]
    for pair in sorted(pairs, key=lambda pair: -nodes[pair[0]].centre.imag):
        ys = [nodes[name].centre.imag for name in pair]
        lengths = [reached[0] - ys[0], ys[1] - reached[1]]
        arm = int(lengths[1] < lengths[0])
        low, high = sorted((ys[arm], reached[arm]))
        if min(lengths) > 0 and (between := [gap for gap in gaps if low <= gap.y <= high]):
            y = min(between, key=lambda gap: gap.cost).y
            stretches.append((y + (0.1 if arm else -0.1), abs(lengths[0] - lengths[1])))
            reached = ys

    # A box on both arms should start as high as it ends, so that the inputs stay outside it.
    around = [box for box in geometry.boxes if box.area.top < reached[0] and reached[1] < box.area.bottom]
    if around:
        inner, outer = around[-1], around[0].area
        lack = (outer.bottom - reached[1]) - (reached[0] - outer.top) + 20
        if lack > 0 and (between := [gap for gap in gaps if inner.title.imag < gap.y < reached[0]]):
            stretches.append((between[0].y, lack))

    def stretch(point: complex) -> complex:
        return point + 1j * sum(extra for y, extra in stretches if y < point.imag)

    geometry.move(stretch)
    _cut(geometry, [stretch(1j * cut).imag], turn=True)


def _split(cubic: list[complex], cuts: list[float]) -> list[list[complex]]:
    """A cubic in pieces that each lie between two cuts."""
    first, last = bisect_right(cuts, cubic[0].imag), bisect_right(cuts, cubic[3].imag)
    if first == last:
        return [cubic]
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if bisect_right(cuts, point_at(cubic, middle).imag) == first else (low, middle)
    rows = [cubic]  # De Casteljau's triangle has both halves on its sides.
    while len(rows[-1]) > 1:
        rows.append([a + (b - a) * high for a, b in itertools.pairwise(rows[-1])])
    return [[row[0] for row in rows], *_split([row[-1] for row in reversed(rows)], cuts)]


def _rounded(corners: list[complex]) -> list[complex]:
    """The control points of a line through `corners`, with round bends."""
    curve = [corners[0]]
    for before, corner, after in zip(corners, corners[1:], corners[2:]):
        ends = [corner + (x - corner) * min(0.5, _RADIUS / (abs(x - corner) or 1)) for x in (before, after)]
        curve += [curve[-1], ends[0], ends[0], corner, corner, ends[1]]
    return [*curve, curve[-1], corners[-1], corners[-1]]


def _cut(geometry: Geometry, cuts: list[float], turn: bool) -> None:
    """Set the pieces side by side, and join the edges that were cut. With `turn`, the second is upside down."""
    columns = [Geometry(geometry.transposed) for _ in range(len(cuts) + 1)]
    for name, node in geometry.nodes.items():
        columns[bisect_right(cuts, node.centre.imag)].nodes[name] = node
    pieces: dict[Arrow, list[tuple[int, Arrow]]] = {}
    for arrow in geometry.arrows:
        found = pieces.setdefault(arrow, [])
        for cubic in [part for whole in cubics(arrow.curve) for part in _split(whole, cuts)]:
            number = bisect_right(cuts, point_at(cubic, 0.5).imag)
            if not found or found[-1][0] != number:
                has_label = arrow.label is not None and bisect_right(cuts, arrow.label.imag) == number
                found.append((number, replace(arrow, curve=cubic[:1], label=arrow.label if has_label else None)))
                columns[number].arrows.append(found[-1][1])
            found[-1][1].curve += cubic[1:]
        for _, piece in found[:-1]:
            piece.tip = piece.curve[-1]
    parts = {box: _cut_box(box, cuts, columns, turn) for box in geometry.boxes}
    crossings: list[list[tuple[Arrow, Arrow, bool]]] = [[] for _ in cuts]
    for found in pieces.values():
        for (a, earlier), (b, later) in itertools.pairwise(found):
            crossings[min(a, b)].append((earlier, later, True) if a < b else (later, earlier, False))

    extents, left = list[Rectangle](), 0.0
    for number, column in enumerate(columns):
        extent = column.extent()
        if turn and number:
            between = max(2 * _GUTTER, extent.size.imag / 8)  # Tall arms close together would look like one strip.
            offset = complex(left + extent.right + between, extents[0].bottom + extent.top)
            column.move(lambda point, offset=offset: offset - point)  # type: ignore[misc]
        else:
            offset = complex(left - extent.left, -extent.top)
            column.move(lambda point, offset=offset: offset + point)  # type: ignore[misc]
        extents.append(column.extent())
        left = extents[-1].right + _GUTTER + (_LANE * (len(crossings[number]) - 1) if number < len(cuts) else 0)

    joins: dict[Arrow, list[complex]] = {}
    for number, crossing in enumerate(crossings):
        ends = [
            (a.curve[-1 if forward else 0], b.curve[0 if forward else -1], a, b, forward) for a, b, forward in crossing
        ]
        for lane, (start, end, upper, lower, forward) in enumerate(sorted(ends, key=lambda item: -item[0].real)):
            below = extents[number].bottom + 14 + lane * _LANE
            corners = [start, complex(start.real, below), complex(end.real, below), end]
            if not turn:
                gutter, above = extents[number].right + _GUTTER / 2 + lane * _LANE, -14 - (len(ends) - 1 - lane) * _LANE
                corners[2:3] = [complex(gutter, below), complex(gutter, above), complex(end.real, above)]
            joins[upper if forward else lower] = _rounded(corners if forward else corners[::-1])
    for arrow, found in pieces.items():
        arrow.curve = found[0][1].curve[:1]
        for _, piece in found:
            arrow.curve += piece.curve[1:] + joins.get(piece, [])[1:]
            arrow.tip, arrow.label = piece.tip, arrow.label if piece.label is None else piece.label
    geometry.boxes = [part for box, found in parts.items() for part in _rejoin(box, found, geometry, turn)]
    geometry.boxes.sort(key=lambda box: -box.area.size.real * box.area.size.imag)


def _cut_box(box: Box, cuts: list[float], columns: list[Geometry], turn: bool) -> list[Box]:
    """A piece of the box in each column that has some of its nodes."""
    first, last = bisect_right(cuts, box.area.top), bisect_right(cuts, box.area.bottom)
    parts = []
    for number in range(first, last + 1):
        column = columns[number]
        if members := box.members & column.nodes.keys():
            area = box.area
            # The pieces of the boxes around this one start higher and end lower, so that all the titles have room.
            nested = [other for other in column.boxes if other.members >= members]
            if number > first:
                area = area._replace(top=cuts[number - 1])
            if number < last:
                area = area._replace(bottom=cuts[number])
            part = replace(box, area=area, members=members)
            for other in [*nested, part] if first < last else ():
                room = 6.0 if column.transposed or turn else box.title_size.imag + _TITLE_ROOM
                top = other.area.top - room if number > first and other.area.top <= cuts[number - 1] else other.area.top
                is_cut = number < last and other.area.bottom >= cuts[number]
                other.area = other.area._replace(top=top, bottom=other.area.bottom + (5 if is_cut else 0))
            column.boxes.append(part)
            parts.append(part)
    return parts


def _rejoin(box: Box, parts: list[Box], geometry: Geometry, turn: bool) -> list[Box]:
    """In a U, a box on both arms is one box if no other node is in the way."""
    if not (turn and len(parts) == 2):
        return parts
    area = Rectangle.around(*parts[0].area.corners, *parts[1].area.corners)
    area = area._replace(bottom=area.bottom + 24)  # Room for the edges that join the arms.
    if any(area.meets(node.area) for name, node in geometry.nodes.items() if name not in box.members):
        return [parts[0], replace(parts[1], look=parts[1].look | {"label": ""})]  # That arm has no room for a title.
    return [replace(parts[0], area=area, members=box.members)]
