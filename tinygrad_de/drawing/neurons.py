"""`draw_network`: units as circles and maps as grids, all placed here, so that Graphviz has only to paint them."""

from __future__ import annotations

import itertools
from typing import Any

import graphviz
import numpy as np

from tinygrad_de.drawing import style
from tinygrad_de.drawing.geometry import Rectangle
from tinygrad_de.drawing.graphs import refuse_tracing
from tinygrad_de.drawing.layers import Layer, Network
from tinygrad_de.drawing.picture import Drawing, check_common_options
from tinygrad_de.drawing.spots import Spot, area_of, arrange, detours, maps_of, straight
from tinygrad_de.drawing.style import BLUE, FAINT, FONT, INK, LINE, SHARED, cell, font, swatch, table
from tinygrad_de.drawing.wiring import find_network
from tinygrad_de.nn.module import Module

_DROPPED, _OUTLINE, _POSITIVE, _NEGATIVE = "red3", "#4A505A", BLUE, "#E07B00"
_LINES = ("solid", "dashed", "dotted")
_MOST_LINKS, _MOST_LINKS_INTO_MAPS = 1000, 40
"""Of a layer with more links than this, only those of a few units are drawn."""
_MOST_LINKS_AT_ALL = 200_000


def draw_network(
    module: Module,
    /,
    *inputs: Any,
    batch_axis: int | None = 0,
    weights: bool = False,
    activations: bool = False,
    all_links: bool = False,
    title: str | None = None,
    dpi: float = 144,
    legend: bool = True,
    **keywords: Any,
) -> Drawing:
    """Draw the units and links of a model from left to right, for the first example of the batch.

    The links are found in the computation, so any layer works. Links that share a weight have one colour. Units that
    dropout removes are red and have no links. The random state stays as it is, so the next call drops the same units.

    Args:
        batch_axis: The axis of the inputs that counts examples, or None if there is one example. Vectors are one.
        weights: Show each weight's size by the width of its link, and its sign by colour and dashes.
        activations: Fill each unit by its value.
        all_links: Draw every unit and link. By default a large layer shows its ends, or a few receptive fields.
        title: A heading for the picture.
        dpi: The resolution of a PNG.
        legend: Whether to explain the colours.
        keywords: Passed to the module.

    >>> import tinygrad_de as td
    >>> from tinygrad_de import nn
    >>> td.draw_network(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), td.zeros((1, 3)))
    input: 3 units
    0: Linear, tanh: 4 units, 12 links, 12 weights
    2: Linear: 1 unit, 4 links, 4 weights
    """
    refuse_tracing("draw_network")
    check_common_options("draw_network", title, dpi)
    if not isinstance(module, Module):
        raise TypeError(f"draw_network: got {type(module).__name__}. Pass an nn.Module and its input")
    network = find_network(module, inputs, batch_axis, keywords)
    if all_links and sum(len(layer.links) for layer in network.layers) > _MOST_LINKS_AT_ALL:
        raise ValueError(f"draw_network: all_links=True draws at most {_MOST_LINKS_AT_ALL:,} links. Leave it out")
    source = _Painter(network, all_links, weights, activations).paint(title or "", legend)
    return Drawing(source, _to_text(network), None, title or "", dpi)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _to_text(network: Network) -> str:
    lines = []
    for layer in network.layers:
        units = layer.units[layer.units != 0].tolist()
        facts = [_count(len(units), "unit")]
        if layer.sources:
            weights = int(np.count_nonzero(np.bincount(layer.links[:, 2])[1:]))
            facts += [_count(len(layer.links), "link"), _count(weights, "weight")]
        if dropped := [position for position, unit in enumerate(units) if unit in network.dropped]:
            facts.append(f"dropped {dropped}")
        lines.append(f"{', '.join(map(style.printable, [layer.title, *layer.functions]))}: {', '.join(facts)}")
    return "\n".join(lines)


def _tint(colour: str, strength: float) -> str:
    channels = [int(colour[start : start + 2], 16) for start in (1, 3, 5)]
    return "#" + "".join(f"{round(255 - (255 - channel) * strength):02X}" for channel in channels)


def _relative(values: np.ndarray) -> np.ndarray:
    """Divided by the largest finite size among them. What is not finite becomes NaN."""
    values = np.where(np.isfinite(values), values, np.nan)
    return values / (np.abs(np.nan_to_num(values)).max(initial=0) or 1)  # type: ignore[no-any-return]


def _sharing(network: Network) -> tuple[dict[int, int], bool]:
    """A class for each shared weight: its own if there are few, else one for all weights that go together."""
    links = np.concatenate([layer.links for layer in network.layers])
    counts = np.bincount(links[:, 2], minlength=1)
    counts[0] = 0
    shared = np.flatnonzero(counts > 1).tolist()
    has_maps = any(maps_of(layer) is not None for layer in network.layers)
    if len(shared) <= len(SHARED) * (1 if has_maps else len(_LINES)):
        return {weight: number for number, weight in enumerate(shared)}, True
    leaders = {weight: weight for weight in shared}

    def leader(weight: int) -> int:
        while leaders[weight] != weight:
            leaders[weight] = leaders[leaders[weight]]
            weight = leaders[weight]
        return weight

    _, targets, weights = links[counts[links[:, 2]] > 1].T
    first_weights = np.full(targets.max() + 1, len(counts))
    np.minimum.at(first_weights, targets, weights)
    for pair in np.unique(first_weights[targets] * len(counts) + weights).tolist():
        leaders[leader(pair % len(counts))] = leader(pair // len(counts))
    numbers: dict[int, int] = {}
    return {weight: numbers.setdefault(leader(weight), len(numbers)) for weight in shared}, False


class _Painter:
    def __init__(self, network: Network, all_links: bool, weights: bool, activations: bool) -> None:
        self.network, self.all_links, self.weights, self.activations = network, all_links, weights, activations
        self.graph = graphviz.Digraph(
            graph_attr={"layout": "nop2", "outputorder": "nodesfirst", "pad": "0.15", "fontname": FONT},
            node_attr={"fixedsize": "true", "label": "", "style": "filled", "fontname": FONT},
            edge_attr={"dir": "none"},
        )
        self.blocks = arrange(network.layers, elide=not all_links)
        self.spots = {unit: spot for block in self.blocks.values() for unit, spot in block.spots.items()}
        self.fills: dict[int, str] = {}
        self.names = (f"note{number}" for number in itertools.count())
        self.classes, self.by_weight = ({}, False) if weights else _sharing(network)

    def _colour(self, weight: int) -> str:
        return SHARED[self.classes[weight] % len(SHARED)] if weight in self.classes else LINE

    def paint(self, title: str, legend: bool) -> str:
        chosen = {layer: self._chosen_links(layer) for layer in self.blocks}
        for layer, (rows, is_sampled) in chosen.items():
            self._colour_units(layer, layer.links[rows], is_sampled)
        for layer in self.blocks:
            self._units(layer)
        stacks = [[x.area for x in self.blocks.values() if x.column == n] for n in range(self._column_count())]
        columns = [Rectangle.around(*[corner for area in stack for corner in area.corners]) for stack in stacks]
        for layer, (rows, is_sampled) in chosen.items():
            self._links(layer, rows, is_sampled, columns)
        whole, lines = Rectangle.around(*[corner for area in columns for corner in area.corners]), 0
        for layer, block in self.blocks.items():
            is_lowest = block.area.bottom == max(area.bottom for area in stacks[block.column])
            place = complex(sum(block.area.corners).real / 2, whole.bottom if is_lowest else block.area.bottom)
            lines = max(lines, self._caption(layer, place, *chosen[layer]))
        middle = (whole.left + whole.right) / 2
        if title:
            self._note(style.caption(title), complex(middle, whole.top - 24))
        if legend:
            self._note(self._legend(), complex(middle, whole.bottom + 36 + 13 * lines))
        return str(self.graph.source)

    def _column_count(self) -> int:
        return max(block.column for block in self.blocks.values()) + 1

    def _chosen_links(self, layer: Layer) -> tuple[np.ndarray, bool]:
        """The rows of the links to draw, and whether they are those of only a few of the units that show."""
        shown = list(self.spots)
        rows = np.flatnonzero(np.isin(layer.links[:, 0], shown) & np.isin(layer.links[:, 1], shown))
        maps, targets = maps_of(layer), layer.links[rows, 1]
        if self.all_links or len(rows) <= (_MOST_LINKS if maps is None else _MOST_LINKS_INTO_MAPS):
            return rows, False
        if maps is None:
            if self._from_grids(layer.links[rows]) and not self.weights:
                return rows, False  # They are drawn by the row.
            linked = np.unique(targets)
            samples = linked[[0, len(linked) // 2, -1]]
        else:
            height, inset = maps.shape[1], int(min(maps.shape[1:]) > 4)
            samples = maps[[0, -1], [inset, -1 - inset], [-1 - inset, inset]]
            if len(layer.links) <= 16 * layer.units.size and len(maps) > 1 and height >= 8:
                samples = np.append(samples, maps[[0, -1], [height * 3 // 8, -1 - inset], [inset, -1 - inset]])
        return rows[np.isin(targets, samples)], True

    def _from_grids(self, links: np.ndarray) -> bool:
        return all(self.spots[source].map is not None for source in np.unique(links[:, 0]).tolist())

    def _colour_units(self, layer: Layer, drawn: np.ndarray, is_sampled: bool) -> None:
        if not self.by_weight and self.classes:
            for _, target, weight in layer.links[np.unique(layer.links[:, 1], return_index=True)[1]].tolist():
                if weight in self.classes:
                    self.fills[target] = _tint(self._colour(weight), 0.18)
        for source, target, weight in drawn.tolist() if is_sampled else ():
            self.fills[target] = self._colour(weight) if weight in self.classes and not self.by_weight else _OUTLINE
            if self.by_weight and weight in self.classes:
                self.fills[source] = _tint(self._colour(weight), 0.6)

    def _units(self, layer: Layer) -> None:
        block, values = self.blocks[layer], self.network.activations
        units = layer.units[layer.units != 0]
        levels = dict(zip(units.tolist(), _relative(values[units]).tolist()))
        for unit, spot in block.spots.items():
            in_grid, inches, level = spot.map is not None, f"{spot.size / 72:.3f}", levels[unit]
            look = {"fillcolor": self.fills.get(unit, "#F0F2F5" if in_grid else "white")}
            look["color"] = "#AEB4BD" if in_grid else _OUTLINE
            if self.activations:
                hue = _POSITIVE if level > 0 else _NEGATIVE
                look["fillcolor"] = LINE if np.isnan(level) else _tint(hue, 0.7 * abs(level))
                if spot.size > 18:
                    number = (
                        f"{values[unit] + 0.0:.2f}".replace("0.", ".")
                        if abs(values[unit]) < 1
                        else f"{values[unit]:.2g}"
                    )
                    look["label"] = f"<{font(number, 7)}>"
            if unit in self.network.dropped:
                cross = f"<{font('×', round(spot.size * 0.62, 1), 'white', bold=True)}>" if spot.size > 20 else ""
                look = {"fillcolor": _DROPPED, "color": _DROPPED, "label": cross, "class": "dropped"}
            self.graph.node(
                f"u{unit}", pos=_point(spot.centre), shape="square" if in_grid else "circle", width=inches, margin="0",
                height=inches, penwidth="0.5" if in_grid or spot.size < 10 else "1.2", **look,
            )  # fmt: skip
        for shift in (-6j, 0, 6j) if block.dots is not None else ():
            self.graph.node(next(self.names), pos=_point((block.dots or 0) + shift), shape="point", width="0.035")

    def _links(self, layer: Layer, rows: np.ndarray, is_sampled: bool, columns: list[Rectangle]) -> None:
        links, strengths = layer.links[rows].tolist(), _relative(layer.strengths)[rows].tolist()
        is_alike = not (self.all_links or self.weights or (self.by_weight and any(x[2] in self.classes for x in links)))
        lines: list[tuple[list[int], float, Spot]] = []
        fields: dict[tuple[int, int, int], list[tuple[list[int], Spot]]] = {}
        for link, strength in zip(links, strengths):
            start = self.spots[link[0]]
            if start.map is not None and (is_sampled or maps_of(layer) is None):
                fields.setdefault((link[1], start.column, start.map), []).append((link, start))
                if is_alike:
                    continue
            lines.append((link, strength, start))
        for (target, _, _), field in fields.items():
            area = area_of([spot for _, spot in field])
            if is_sampled and maps_of(layer) is not None:
                self._frame(area, self.fills[target])
                heights = [area.top, area.bottom]
            else:
                heights = sorted({spot.centre.imag for _, spot in field})
                heights = heights[:: len(heights) // 6 + 1]
            link, spot = field[0]
            if is_alike:  # Lines from every cell would hide the grid. A few from the side of the field tell as much.
                lines += [(link, np.nan, spot._replace(centre=complex(area.right, y), size=0)) for y in heights]
        far = [(start, self.spots[x[1]]) for x, _, start in lines if self.spots[x[1]].column > start.column + 1]
        curves = iter(detours(far, columns))
        for (source, target, weight), strength, start in lines:
            end = self.spots[target]
            sides = [spot.size / 2 if spot.map is None else 0 for spot in (start, end)]
            is_far = end.column > start.column + 1
            curve = next(curves) if is_far else straight(start.centre + sides[0], end.centre - sides[1])
            look = self._line(weight, strength, len(lines), start.map is not None and start.size > 0)
            self.graph.edge(f"u{source}", f"u{target}", pos=" ".join(map(_point, curve)), **look)

    def _line(self, weight: int, strength: float, count: int, over_grid: bool) -> dict[str, str]:
        crowding = count * (2 if over_grid else 1)
        opacity = "" if crowding <= 80 else "80" if crowding <= 400 else "48" if crowding <= 1000 else "30"
        thinning = 1 if count <= 60 and not over_grid else 0.55
        if self.weights and not np.isnan(strength):
            colour = (_NEGATIVE if strength < 0 else _POSITIVE) + ("B0" if opacity else "")
            width = (0.2 + 3 * abs(strength)) * thinning
            return {"color": colour, "penwidth": f"{width:.2f}", "style": "dashed" if strength < 0 else "solid"}
        stands_out = self.by_weight and weight in self.classes
        return {
            "color": self._colour(weight) + opacity,
            "penwidth": f"{(1.6 if stands_out else 0.9) * thinning:.2f}",
            "style": _LINES[self.classes[weight] // len(SHARED)] if stands_out else "solid",
        }

    def _frame(self, area: Rectangle, colour: str) -> None:
        self.graph.node(
            next(self.names), pos=_point(sum(area.corners) / 2), shape="box", style="solid", color=colour,
            width=f"{area.size.real / 72:.3f}", height=f"{area.size.imag / 72:.3f}", penwidth="1.8",
        )  # fmt: skip

    def _caption(self, layer: Layer, place: complex, rows: np.ndarray, is_sampled: bool) -> int:
        """Returns the number of its lines."""
        block, units = self.blocks[layer], layer.units[layer.units != 0]
        lines = [str(layer.units.shape) if layer.units.ndim > 1 else _count(len(units), "unit")]
        if block.dots is not None:
            maps = {spot.map for spot in block.spots.values()} - {None}
            lines[0] += f", {_count(len(maps), 'map') if maps else len(block.spots)} shown"
        lines.append(", ".join(layer.functions[:3]))
        if is_sampled:
            lines.append(f"links of {_count(len(np.unique(layer.links[rows, 1])), 'unit')} shown")
        if self.weights and np.isfinite(layer.strengths).any():
            lines.append(f"|weight| up to {np.abs(layer.strengths[np.isfinite(layer.strengths)]).max():.2g}")
        if self.activations:
            values = self.network.activations[units]
            lines.append(f"values {values.min():.2g} to {values.max():.2g}")
        cells = [cell(font(layer.title, 10, INK, bold=True)), *[cell(font(line, 9, FAINT)) for line in lines if line]]
        self._note(f"<{table(cells)}>", place + 1j * (14 + 6.2 * len(cells)))
        return len(cells)

    def _note(self, label: str, place: complex) -> None:
        self.graph.node(next(self.names), label, pos=_point(place), shape="plain", fixedsize="false", style="solid")

    def _legend(self) -> str:
        def line(*colours: str) -> str:
            return cell("".join(font("—" if len(colours) == 1 else "–", 10, colour, bold=True) for colour in colours))

        entries = [(cell(font("○", 13, _OUTLINE)), "unit")]
        if self.activations:
            entries = [(swatch(_tint(_POSITIVE, 0.7), _OUTLINE), "value above 0")]
            entries.append((swatch(_tint(_NEGATIVE, 0.7), _OUTLINE), "below 0"))
        links = np.concatenate([layer.links for layer in self.network.layers])
        if self.weights:
            entries += [(line(_POSITIVE), "weight above 0"), (cell(font("- -", 10, _NEGATIVE, bold=True)), "below 0")]
        elif not np.isin(links[:, 2], list(self.classes)).all():
            entries.append((line(LINE), "link, not shared" if self.classes else "link"))
        if self.classes:
            meaning = "one shared weight" if self.by_weight else "one set of shared weights"
            entries.append((line(*SHARED[: min(3, max(self.classes.values()) + 1)]), f"each colour: {meaning}"))
        if self.network.dropped:
            entries.append((cell(font("●", 13, _DROPPED)), "dropped in this pass"))
        return style.legend(entries, len(entries))


def _point(place: complex) -> str:
    return f"{place.real:.1f},{-place.imag:.1f}"
