"""Placing the titles of boxes where no edge crosses them, and the numbers of operands beside their arrowheads."""

from __future__ import annotations

from tinygrad_de.drawing.geometry import Geometry, Rectangle

_INSET, _CLEARANCE = 8.0, 2.5


def place_titles(geometry: Geometry, anywhere: bool) -> set[str]:
    """Slide each title along the top of its box to a free place, or failing that to one `anywhere` in it.

    Returns the names of the boxes that have none.
    """
    turned, crowded = geometry.turned, set()

    def on_page(*points: complex) -> Rectangle:
        return Rectangle.around(*map(turned, points))

    arrows = [(on_page(*arrow.curve, arrow.tip + 1 + 1j), arrow) for arrow in geometry.arrows]
    for box in geometry.boxes:
        area, size = on_page(*box.area.corners), turned(box.title_size)
        tops = range(4, int(area.size.imag - size.imag), 4) if anywhere else [4]
        corner = None
        for top in (area.top + offset for offset in tops):
            band = Rectangle(area.left, top - _CLEARANCE, area.right, top + size.imag + _CLEARANCE)
            points = [turned(point) for bounds, arrow in arrows if bounds.meets(band) for point in arrow.points()]
            taken = [(point.real, point.real) for point in points if band.holds(point)]
            if top > area.top + 4:  # Only the top is kept clear of nodes and boxes.
                others = [geometry.nodes[name].area for name in box.members]
                others += [x.area for x in geometry.boxes[geometry.boxes.index(box) + 1 :]]
                taken += [(x.left, x.right) for x in (on_page(*other.corners) for other in others) if x.meets(band)]
            left = area.left + _INSET
            for start, end in sorted(taken):
                if left - 2 * _CLEARANCE < end and start < left + size.real + _CLEARANCE:
                    left = end + 2 * _CLEARANCE
            if left + size.real <= area.right - _CLEARANCE:
                corner = complex(left, top)
                break
        if corner is None:
            crowded.add(box.name)
            corner = complex(area.left + _INSET, area.top + 4)
        box.title = turned(corner + size / 2)
    return crowded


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
                return 3 * min(outside, 5) + min(sorted(abs(place - other) for other in others)[1:2] or [20.0])

            arrow.numeral = max([arrow.tip - way * (8 + side) for side in (6.5j, -6.5j)], key=room)
