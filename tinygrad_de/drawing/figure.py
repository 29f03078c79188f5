"""From the DOT of a graph to a finished figure: laid out by Graphviz, then wrapped and lettered here."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass

from tinygrad_de.drawing import wrapping
from tinygrad_de.drawing.geometry import Geometry, Look, Node, Rectangle
from tinygrad_de.drawing.lettering import place_numerals, place_titles
from tinygrad_de.drawing.painting import run_graphviz
from tinygrad_de.drawing.style import FONT

PADDING = 9.0
_LONGEST_STRIP, _SLENDER = 1500.0, 3.0
"""A picture that is longer than this many points, and this many times its width, is wrapped."""
_ANY_PAGE = complex(4, 3)
_MOST_LAYOUTS = 4


@dataclass
class Figure:
    """A graph to lay out.

    Attributes:
        source: All of it in DOT, and `strip` the same without title, legend and `skips`.
        title: An HTML label or "", as `legend` is.
        bottom: The node at the bottom of a U, if it is one, and `skips` the edges between its arms.
        page: The width and height to fill, in points.
    """

    source: str
    strip: str
    runs_right: bool
    title: str
    legend: str
    bottom: str | None
    skips: list[tuple[str, str, Look]]
    page: complex | None

    @functools.cached_property
    def geometry(self) -> Geometry:
        widths: dict[str, float] = {}
        titles: dict[str, tuple[complex, Look]] = {}
        for attempt in range(_MOST_LAYOUTS):
            strip = self.strip
            for name, width in widths.items():  # A wider label makes Graphviz widen the box.
                strip = strip.replace(f'id="{name}"', f'width="{width:.0f}"')
            geometry = Geometry.read(run_graphviz(strip, "json0", placed=False), self.runs_right)
            sizes = {box.name: geometry.turned(box.area.size).real for box in geometry.boxes}
            for box in geometry.boxes:
                box.title_size, box.look = titles.setdefault(box.name, (box.title_size, box.look))
            geometry = self._shaped(geometry)
            # A wider box makes room between edges that run down through its top, but not beside one that runs along it.
            crowded = place_titles(geometry, anywhere=self.runs_right or attempt == _MOST_LAYOUTS - 1)
            if not crowded:
                break
            widths |= {name: sizes[name] + geometry.turned(titles[name][0]).real for name in crowded}
        place_numerals(geometry)
        self._add_captions(geometry)
        return geometry

    def _shaped(self, geometry: Geometry) -> Geometry:
        size = geometry.extent().size
        if self.bottom is not None:
            wrapping.bend(geometry, self.bottom, [skip[:2] for skip in self.skips])
            geometry.arrows += [geometry.straight(*skip) for skip in self.skips]
        elif self.page is not None:
            # Columns are cut where few edges cross, so they differ in length, and one more may fit better.
            columns, wrapped = wrapping.best_columns(size, geometry.turned(self.page)), [geometry]
            for count in (columns, columns + 1):
                wrapped.append(copy.deepcopy(geometry))
                wrapping.wrap(wrapped[-1], count)
            return max(wrapped, key=self._scale)
        elif size.imag > max(_LONGEST_STRIP, _SLENDER * size.real):
            wrapping.wrap(geometry, wrapping.best_columns(size, geometry.turned(_ANY_PAGE)))
        return geometry

    def _add_captions(self, geometry: Geometry) -> None:
        area = Rectangle.around(*map(geometry.turned, geometry.extent().corners))
        for name, label, y, side in (("title", self.title, area.top, -1), ("legend", self.legend, area.bottom, 1)):
            if label:
                size = label_size(label)
                centre = complex((area.left + area.right) / 2, y + side * (size.imag / 2 + 8))
                look = {"label": label, "shape": "plain"}
                geometry.nodes[name] = Node(geometry.turned(centre), geometry.turned(size), look)

    def placed(self) -> str:
        """DOT in which everything has its place."""
        size = {} if self.page is None else {"size": f"{self.page.real / 72},{self.page.imag / 72}"}
        return self.geometry.source(pad=str(PADDING / 72), **size)

    def scale(self) -> float:
        """By how much the arranged picture must shrink to fit its page."""
        return self._scale(self.geometry)

    def _scale(self, geometry: Geometry) -> float:
        size = geometry.turned(geometry.extent().size) + complex(2, 2) * PADDING
        return 1.0 if self.page is None else min(1.0, self.page.real / size.real, self.page.imag / size.imag)


def label_size(label: str) -> complex:
    source = f'digraph {{ a [shape=plain, fontname="{FONT}", label={label}] }}'
    return Geometry.read(run_graphviz(source, "json0", placed=False), False).nodes["a"].size
