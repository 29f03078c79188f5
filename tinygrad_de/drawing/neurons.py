"""`draw_network`: units as circles and maps as grids, placed here, so that Graphviz has only to paint them."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import graphviz
import numpy as np

from tinygrad_de.drawing import style
from tinygrad_de.drawing.graphs import refuse_tracing
from tinygrad_de.drawing.layers import Layer, Network
from tinygrad_de.drawing.picture import Drawing
from tinygrad_de.drawing.style import FAINT, FONT, INK, LINE, SHARED, cell, font, table
from tinygrad_de.drawing.wiring import find_network
from tinygrad_de.nn.module import Module

_CELL, _ROW, _TALLEST, _GAP = 13.0, 38.0, 420.0, 105.0
"""In points: the pitch of a grid, the widest pitch and greatest height of a column, and the space between layers."""
_DROPPED, _OUTLINE = "red3", "#4A505A"
_LINES = ("solid", "dashed", "dotted")
_MOST_LINKS, _MOST_LINKS_INTO_MAPS = 1000, 150
"""Of a layer with more links than this, only those of a few units are drawn."""


class _Spot(NamedTuple):
    x: float
    y: float
    size: float
    column: int
    map: int | None


def draw_network(
    module: Module, /, *inputs: Any, batch_axis: int | None = 0, all_links: bool = False, legend: bool = True
) -> Drawing:
    """Draw the units and links of a small model from left to right, for the first example of the batch.

    The links are found in the computation, so any layer works. Links that share a weight have one colour. Units that
    dropout removes are red and have no links. The random state stays as it is, so the next call drops the same units.

    Args:
        batch_axis: The axis of the inputs that counts examples, or None if there is one example. Vectors are one.
        all_links: Draw every link of large layers too. By default they show the receptive fields of a few units.
        legend: Whether to explain the colours.

    >>> import tinygrad_de as td
    >>> from tinygrad_de import nn
    >>> td.draw_network(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), td.zeros((1, 3)))
    input: 3 units
    0: Linear, tanh: 4 units, 12 links, 12 weights
    2: Linear: 1 unit, 4 links, 4 weights
    """
    refuse_tracing("draw_network")
    if not isinstance(module, Module):
        raise TypeError(f"draw_network: got {type(module).__name__}. Pass an nn.Module and its input")
    network = find_network(module, inputs, batch_axis)
    return Drawing(_Painter(network, all_links).paint(legend), _to_text(network), None, "", 144)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _to_text(network: Network) -> str:
    lines = []
    for layer in network.layers:
        units = layer.units[layer.units != 0].tolist()
        facts = [_count(len(units), "unit")]
        if layer.sources:
            facts += [_count(len(layer.links), "link"), _count(len(set(layer.links[:, 2].tolist()) - {0}), "weight")]
        if dropped := [position for position, unit in enumerate(units) if unit in network.dropped]:
            facts.append(f"dropped {dropped}")
        lines.append(f"{', '.join(map(style.printable, [layer.title, *layer.functions]))}: {', '.join(facts)}")
    return "\n".join(lines)


def _maps(layer: Layer) -> np.ndarray | None:
    """A layer's units as (maps, rows, columns), if they are to be drawn as grids."""
    shape = layer.units.shape
    if len(shape) < 2 or min(shape[-2:]) == 1 or (len(shape) == 2 and layer.units.size <= 40):
        return None
    return layer.units.reshape(-1, *shape[-2:])


def _arrange(layer: Layer) -> dict[int, _Spot]:
    """Places for a layer's units, from its top left corner."""
    maps, spots = _maps(layer), {}
    if maps is None:
        rows = layer.units.reshape(-1, layer.units.shape[-1] if layer.units.shape[-1] > 1 else layer.units.size)
        pitch = max(min(_ROW, _TALLEST / rows.size), 5.0)
        for (row, place), unit in np.ndenumerate(rows):
            y = (row * (rows.shape[1] + 0.5) + place + 0.5) * pitch
            spots[int(unit)] = _Spot(pitch * 0.3, y, pitch * 0.6, 0, None)
    else:
        height, width = (maps.shape[1] + 1) * _CELL, (maps.shape[2] + 1) * _CELL
        stacked = math.ceil(len(maps) / math.ceil(len(maps) * height / (_TALLEST + height)))
        for (number, row, place), unit in np.ndenumerate(maps):
            x, y = number // stacked * width + (place + 0.5) * _CELL, number % stacked * height + (row + 0.5) * _CELL
            spots[int(unit)] = _Spot(x, y, _CELL, 0, number)
    spots.pop(0, None)
    return spots


def _extent(spots: list[_Spot]) -> tuple[float, float, float, float]:
    """Left, top, right and bottom."""
    edges = [(spot.x + side * spot.size / 2, spot.y + side * spot.size / 2) for spot in spots for side in (-1, 1)]
    return (*map(min, zip(*edges)), *map(max, zip(*edges)))


def _tint(colour: str, strength: float) -> str:
    channels = [int(colour[start : start + 2], 16) for start in (1, 3, 5)]
    return "#" + "".join(f"{round(255 - (255 - channel) * strength):02X}" for channel in channels)


def _samples(layer: Layer) -> list[int]:
    """A few units whose receptive fields lie far apart."""
    maps = _maps(layer)
    if maps is None:
        linked = np.unique(layer.links[:, 1])
        return sorted({int(linked[0]), int(linked[len(linked) // 2]), int(linked[-1])})
    rows, inset = maps.shape[1], int(min(maps.shape[1:]) > 4)
    if len(layer.links) > 16 * layer.units.size or len(maps) == 1:
        return [int(maps[0, inset, -1 - inset]), int(maps[-1, -1 - inset, inset])]
    places = [(0, inset, inset), (0, rows * 3 // 8, -1 - inset), (-1, rows // 2, inset), (-1, -1 - inset, -1 - inset)]
    return [int(maps[place]) for place in places]


class _Painter:
    def __init__(self, network: Network, all_links: bool) -> None:
        self.network, self.all_links = network, all_links
        self.graph = graphviz.Digraph(
            graph_attr={"layout": "nop2", "outputorder": "nodesfirst", "pad": "0.15", "fontname": FONT},
            node_attr={"fixedsize": "true", "label": "", "style": "filled", "fontname": FONT},
            edge_attr={"dir": "none"},
        )
        self.spots: dict[int, _Spot] = {}
        self.fills: dict[int, str] = {}
        self.caption_lines = 0
        self.names = (f"note{number}" for number in itertools.count())
        self.classes, self.by_weight = self._sharing()

    def _sharing(self) -> tuple[dict[int, int], bool]:
        """A class for each shared weight: its own if there are few, else one for all weights that go together."""
        links = np.concatenate([layer.links for layer in self.network.layers])
        weights, counts = np.unique(links[:, 2], return_counts=True)
        shared = weights[(counts > 1) & (weights > 0)].tolist()
        has_maps = any(_maps(layer) is not None for layer in self.network.layers)
        if len(shared) <= len(SHARED) * (1 if has_maps else len(_LINES)):
            return {weight: number for number, weight in enumerate(shared)}, True
        leaders = {weight: weight for weight in shared}

        def leader(weight: int) -> int:
            while leaders[weight] != weight:
                leaders[weight] = leaders[leaders[weight]]
                weight = leaders[weight]
            return weight

        first_weights: dict[int, int] = {}
        for _, target, weight in links[np.isin(links[:, 2], shared)].tolist():
            leaders[leader(weight)] = leader(first_weights.setdefault(target, weight))
        numbers: dict[int, int] = {}
        return {weight: numbers.setdefault(leader(weight), len(numbers)) for weight in shared}, False

    def _colour(self, weight: int) -> str:
        return SHARED[self.classes[weight] % len(SHARED)] if weight in self.classes else LINE

    def paint(self, legend: bool) -> str:
        depths: dict[Layer, int] = {}
        for layer in self.network.layers:
            depths[layer] = max([depths[source] + 1 for source in layer.sources], default=0)
        drawn = {layer: self._chosen_links(layer) for layer in depths}
        left, captions = 0.0, []
        for column in range(max(depths.values()) + 1):
            blocks = {layer: _arrange(layer) for layer, depth in depths.items() if depth == column}
            sizes = [_extent(list(spots.values()))[2:] for spots in blocks.values()]
            width, top = max(size[0] for size in sizes), -(sum(size[1] + 70 for size in sizes) - 70) / 2
            for (layer, spots), (own_width, height) in zip(blocks.items(), sizes):
                for unit, spot in spots.items():
                    x = left + (width - own_width) / 2 + spot.x
                    self.spots[unit] = spot._replace(x=x, y=top + spot.y, column=column)
                top += height + 70
                captions.append((layer, left + width / 2, top - 70, len(blocks) == 1))
            left += width + _GAP
        bottom = _extent(list(self.spots.values()))[3]
        for layer, x, y, alone in captions:
            self._caption(layer, x, bottom if alone else y, drawn[layer])
            self._colour_units(layer, drawn[layer])
        for unit, spot in self.spots.items():
            self._unit(unit, spot)
        for layer in depths:
            self._links(drawn[layer])
            if len(drawn[layer]) < len(layer.links) and _maps(layer) is not None:
                self._fields(drawn[layer])
        if legend:
            self._note(self._legend(), (left - _GAP) / 2, bottom + 40 + 14 * self.caption_lines)
        return str(self.graph.source)

    def _chosen_links(self, layer: Layer) -> np.ndarray:
        if self.all_links or len(layer.links) <= (_MOST_LINKS if _maps(layer) is None else _MOST_LINKS_INTO_MAPS):
            return layer.links
        return layer.links[np.isin(layer.links[:, 1], _samples(layer))]

    def _colour_units(self, layer: Layer, drawn: np.ndarray) -> None:
        if not self.by_weight:
            for _, target, weight in layer.links.tolist():
                if weight in self.classes:
                    self.fills[target] = _tint(self._colour(weight), 0.18)
        if len(drawn) < len(layer.links):
            for source, target, weight in drawn.tolist():
                self.fills[target] = _OUTLINE if self.by_weight else self._colour(weight)
                if self.by_weight and weight in self.classes:
                    self.fills[source] = _tint(self._colour(weight), 0.6)

    def _unit(self, unit: int, spot: _Spot) -> None:
        in_grid, inches = spot.map is not None, f"{spot.size / 72:.3f}"
        look = {
            "fillcolor": self.fills.get(unit, "#F0F2F5" if in_grid else "white"),
            "color": "#AEB4BD" if in_grid else _OUTLINE,
        }
        if unit in self.network.dropped:
            cross = f"<{font('×', round(spot.size * 0.62, 1), 'white', bold=True)}>"
            look = {
                "fillcolor": _DROPPED,
                "color": _DROPPED,
                "label": cross if spot.size > 20 else "",
                "class": "dropped",
            }
        self.graph.node(
            f"u{unit}", pos=_point(spot.x, spot.y), shape="square" if in_grid else "circle", width=inches,
            height=inches, penwidth="0.5" if in_grid or spot.size < 10 else "1.2", **look,
        )  # fmt: skip

    def _links(self, links: np.ndarray) -> None:
        over_grid = any(self.spots[source].map is not None for source in links[:, 0].tolist())
        crowding = len(links) * (2 if over_grid else 1)
        opacity = "" if crowding <= 80 else "80" if crowding <= 400 else "48" if crowding <= 1000 else "30"
        for source, target, weight in links.tolist():
            start, end, is_shared = self.spots[source], self.spots[target], weight in self.classes
            width = (1.6 if is_shared and self.by_weight else 0.9) * (
                1 if len(links) <= 60 and start.map is None else 0.55
            )
            line = _LINES[self.classes[weight] // len(SHARED)] if is_shared and self.by_weight else "solid"
            self.graph.edge(
                f"u{source}", f"u{target}", pos=_curve(start, end), color=self._colour(weight) + opacity,
                penwidth=f"{width:.2f}", style=line,
            )  # fmt: skip

    def _fields(self, links: np.ndarray) -> None:
        """Outline, in each source map, the units that feed each target."""
        fields: dict[tuple[int, int, int], list[_Spot]] = {}
        for source, target, _ in links.tolist():
            if (spot := self.spots[source]).map is not None:
                fields.setdefault((target, spot.column, spot.map), []).append(spot)
        for (target, _, _), spots in fields.items():
            left, top, right, bottom = _extent(spots)
            self.graph.node(
                next(self.names), pos=_point((left + right) / 2, (top + bottom) / 2), shape="box", style="solid",
                width=f"{(right - left) / 72:.3f}", height=f"{(bottom - top) / 72:.3f}", color=self.fills[target],
                penwidth="1.8",
            )  # fmt: skip

    def _caption(self, layer: Layer, x: float, y: float, drawn: np.ndarray) -> None:
        size = _count(int(np.count_nonzero(layer.units)), "unit")
        lines = [str(layer.units.shape) if layer.units.ndim > 1 else size, ", ".join(layer.functions[:3])]
        if len(drawn) < len(layer.links):
            lines.append(f"links of {_count(len(np.unique(drawn[:, 1])), 'unit')} shown")
        rows = [cell(font(layer.title, 10, INK, bold=True)), *[cell(font(line, 9, FAINT)) for line in lines if line]]
        self.caption_lines = max(self.caption_lines, len(rows))
        self._note(f"<{table(rows)}>", x, y + 16 + 6.5 * len(rows))

    def _note(self, label: str, x: float, y: float) -> None:
        self.graph.node(next(self.names), label, pos=_point(x, y), shape="plain", fixedsize="false", style="solid")

    def _legend(self) -> str:
        def line(*colours: str) -> str:
            return cell("".join(font("—" if len(colours) == 1 else "–", 10, colour, bold=True) for colour in colours))

        entries = [(cell(font("○", 13, _OUTLINE)), "unit")]
        links = np.concatenate([layer.links for layer in self.network.layers])
        if not np.isin(links[:, 2], list(self.classes)).all():
            entries.append((line(LINE), "link, not shared" if self.classes else "link"))
        if self.classes:
            meaning = "one shared weight" if self.by_weight else "one set of shared weights"
            entries.append((line(*SHARED[: min(3, max(self.classes.values()) + 1)]), f"each colour: {meaning}"))
        if self.network.dropped:
            entries.append((cell(font("●", 13, _DROPPED)), "dropped in this pass"))
        return style.legend(entries, len(entries))


def _point(x: float, y: float) -> str:
    return f"{x:.1f},{-y:.1f}"


def _curve(start: _Spot, end: _Spot) -> str:
    """A cubic from rim to rim, or from a cell's centre. It is straight unless it must pass a column on its way."""
    a, b = complex(start.x, start.y), complex(end.x, end.y)
    bend = 1j * (1 if a.imag + b.imag > 0 else -1) * 26 * (end.column - start.column > 1)
    near, far = a + (b - a) / 3 + bend, b - (b - a) / 3 + bend
    a += (near - a) / abs(near - a) * start.size / 2 * (start.map is None)
    b += (far - b) / abs(far - b) * end.size / 2 * (end.map is None)
    return " ".join(_point(point.real, point.imag) for point in (a, near, far, b))
