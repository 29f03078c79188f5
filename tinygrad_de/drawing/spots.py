"""Where `draw_network` puts its units, which of them it leaves out, and the ways that links take between them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tinygrad_de.drawing.geometry import Rectangle
from tinygrad_de.drawing.layers import Layer

_CELL, _ROW, _TALLEST, _GAP, _BETWEEN = 13.0, 38.0, 420.0, 105.0, 80.0
"""In points: the pitch of a grid, the widest pitch and greatest height of a column, the least space between columns,
and that between layers in one column."""
_MOST_UNITS, _FIRST_UNITS, _LAST_UNITS = 40, 7, 4
_MOST_MAPS, _TALLEST_STACK, _WIDEST_MAP = 8, 560.0, 170.0
"""A layer with more shows only its first and its last units or maps."""


class Spot(NamedTuple):
    """A unit's centre and diameter. `map` is the number of its grid, if it is a cell of one."""

    centre: complex
    size: float
    column: int
    map: int | None


class Block(NamedTuple):
    """The units that a layer shows, the space that they take, and where dots stand for the others."""

    spots: dict[int, Spot]
    area: Rectangle
    dots: complex | None
    column: int = 0

    def moved(self, offset: complex, column: int) -> Block:
        spots = {unit: spot._replace(centre=spot.centre + offset, column=column) for unit, spot in self.spots.items()}
        area = Rectangle.around(*[corner + offset for corner in self.area.corners])
        return Block(spots, area, None if self.dots is None else self.dots + offset, column)


def maps_of(layer: Layer) -> np.ndarray | None:
    """A layer's units as (maps, rows, columns), if they are to be drawn as grids."""
    shape = layer.units.shape
    if len(shape) < 2 or min(shape[-2:]) == 1 or (len(shape) == 2 and layer.units.size <= _MOST_UNITS):
        return None
    return layer.units.reshape(-1, *shape[-2:])


def area_of(spots: list[Spot]) -> Rectangle:
    return Rectangle.around(*[spot.centre + side * spot.size * (0.5 + 0.5j) for spot in spots for side in (-1, 1)])


def _column(units: np.ndarray, elide: bool) -> tuple[dict[int, Spot], complex | None]:
    rows = units.reshape(-1, units.shape[-1] if units.shape[-1] > 1 else units.size)
    places = {int(unit): row * (rows.shape[1] + 0.5) + place for (row, place), unit in np.ndenumerate(rows) if unit}
    is_long = elide and len(places) > _MOST_UNITS
    if is_long:
        shown = [*list(places)[:_FIRST_UNITS], 0, *list(places)[-_LAST_UNITS:]]
        places = {unit: place for place, unit in enumerate(shown) if unit}
    pitch = max(min(_ROW, _TALLEST / (max(places.values()) + 1)), 5.0)
    spots = {unit: Spot(place * pitch * 1j, pitch * 0.6, 0, None) for unit, place in places.items()}
    return spots, _FIRST_UNITS * pitch * 1j if is_long else None


def _grids(maps: np.ndarray, elide: bool) -> tuple[dict[int, Spot], complex | None]:
    cell = max(min(_CELL, _WIDEST_MAP / max(maps.shape[1:])), 2.0)
    height, width = maps.shape[1] * cell + _CELL, maps.shape[2] * cell + _CELL
    corners, dots = [], None
    if elide and len(maps) > 3 and (len(maps) > _MOST_MAPS or len(maps) * height > _TALLEST_STACK):
        count = min(max(int(_TALLEST_STACK / height), 3), 5)
        maps = np.concatenate([maps[: count - 1], maps[-1:]])
        corners = [1j * (number * height + (26 if number == count - 1 else 0)) for number in range(count)]
        dots = corners[-1] + complex((maps.shape[2] - 1) * cell / 2, -(26 + _CELL + cell) / 2)
    else:
        stacked = math.ceil(len(maps) / math.ceil(len(maps) * height / _TALLEST_STACK))
        corners = [complex(number // stacked * width, number % stacked * height) for number in range(len(maps))]
    return {
        int(unit): Spot(corners[number] + complex(place, row) * cell, cell, 0, number)
        for (number, row, place), unit in np.ndenumerate(maps)
        if unit
    }, dots


def arrange(layers: list[Layer], elide: bool) -> dict[Layer, Block]:
    """Each layer stands one column to the right of its last source."""
    columns: dict[int, dict[Layer, Block]] = {}
    depths: dict[Layer, int] = {}
    for layer in layers:
        depths[layer] = max([depths[source] + 1 for source in layer.sources], default=0)
        maps = maps_of(layer)
        spots, dots = _column(layer.units, elide) if maps is None else _grids(maps, elide)
        columns.setdefault(depths[layer], {})[layer] = Block(spots, area_of(list(spots.values())), dots)
    heights = [sum(x.area.size.imag + _BETWEEN for x in blocks.values()) - _BETWEEN for blocks in columns.values()]
    gap, left, placed = min(max(_GAP, 0.42 * max(heights)), 3 * _GAP), 0.0, {}
    for (number, blocks), height in zip(columns.items(), heights):
        width, top = max(block.area.size.real for block in blocks.values()), -height / 2
        for layer, block in blocks.items():
            corner = complex(left + (width - block.area.size.real) / 2, top)
            placed[layer] = block.moved(corner - block.area.corners[0], number)
            top += block.area.size.imag + _BETWEEN
        left += width + gap
    return placed


def straight(start: complex, end: complex) -> list[complex]:
    return [start, start + (end - start) / 3, end - (end - start) / 3, end]


def detours(pairs: list[tuple[Spot, Spot]], columns: list[Rectangle]) -> list[list[complex]]:
    """The curves of links that pass columns: over them from the upper units, and under them from the lower ones.

    The passed `columns` grow by the room that this takes, so that later detours go around these.
    """
    if not pairs:
        return []
    passed = range(min(start.column for start, _ in pairs) + 1, max(end.column for _, end in pairs))
    top, bottom = min(columns[n].top for n in passed), max(columns[n].bottom for n in passed)
    heights = sorted({start.centre.imag for start, _ in pairs})
    half = (len(heights) + 1) // 2
    pitch = min(7.0, 36 / half)
    lanes = {y: top - 14 - (half - 1 - place) * pitch for place, y in enumerate(heights[:half])}
    lanes |= {y: bottom + 14 + place * pitch for place, y in enumerate(heights[half:])}
    curves = []
    for start, end in pairs:
        a, b = start.centre + start.size / 2, end.centre - end.size / 2
        near = complex(columns[start.column + 1].left - 8, lanes[start.centre.imag])
        far = complex(columns[end.column - 1].right + 8, near.imag)
        out, back = (near.real - a.real) / 2, (b.real - far.real) / 2
        curves.append([a, a + out, near - out, *straight(near, far), far + back, b - back, b])
    for n in passed:
        columns[n] = columns[n]._replace(top=min(lanes.values()) - 2, bottom=max(bottom, *lanes.values()))
    return curves
