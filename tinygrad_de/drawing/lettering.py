"""Placing the titles of boxes where no edge crosses them, and the numbers of operands beside their arrowheads."""

from __future__ import annotations

from tinygrad_de.drawing.geometry import Geometry, Rectangle

_INSET, _CLEARANCE = 8.0, 2.5


def place_titles(geometry: Geometry) -> set[str]:
    """Slide each title along the top of its box to a free place. Returns the names of the boxes that have none."""
    turned, crowded = geometry.turned, set()
    arrows = [(Rectangle.around(*map(turned, [*arrow.curve, arrow.tip])), arrow) for arrow in geometry.arrows]
    for box in geometry.boxes:
        area, size = Rectangle.around(*map(turned, box.area.corners)), turned(box.title_size)
        band = Rectangle(area.left, area.top + 4 - _CLEARANCE, area.right, area.top + 4 + size.imag + _CLEARANCE)
        near = [arrow for bounds, arrow in arrows if _widened(bounds).meets(band)]
        xs = [point.real for arrow in near for point in map(turned, arrow.points()) if band.holds(point)]
        left = area.left + _INSET
        for x in sorted(xs):
            if left - 2 * _CLEARANCE < x < left + size.real + _CLEARANCE:
                left = x + 2 * _CLEARANCE
        if left + size.real > area.right - _CLEARANCE:
            crowded.add(box.name)
            left = area.left + _INSET
        box.title = turned(complex(left, area.top + 4) + size / 2)
    return crowded


def _widened(area: Rectangle) -> Rectangle:
    return Rectangle(area.left - 1, area.top - 1, area.right + 1, area.bottom + 1)


def place_numerals(geometry: Geometry) -> None:
    """Each stands on the side of its arrowhead that is farther from the node and from the node's other arrows."""
    tips: dict[str, list[complex]] = {}
    for arrow in geometry.arrows:
        tips.setdefault(arrow.head, []).append(arrow.curve[-1])
    for arrow in geometry.arrows:
        if "headlabel" in arrow.look:
            area = geometry.nodes[arrow.head].area
            way = (arrow.tip - arrow.curve[-1]) / (abs(arrow.tip - arrow.curve[-1]) or 1)

            def room(place: complex, area: Rectangle = area, others: list[complex] = tips[arrow.head]) -> float:
                outside = max(
                    area.left - place.real, place.real - area.right, area.top - place.imag, place.imag - area.bottom
                )
                return min(outside, 5) + min(sorted(abs(place - other) for other in others)[1:2] or [20.0])

            arrow.numeral = max([arrow.tip - way * (8 + side) for side in (6.5j, -6.5j)], key=room)
