"""The object that `draw` and `draw_network` return."""

from __future__ import annotations

import base64
import html
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tinygrad_de.drawing.figure import Figure
from tinygrad_de.drawing.page import picture_page
from tinygrad_de.drawing.painting import run_graphviz

_MOST_PIXELS, _LONGEST_SIDE = 64e6, 32000
"""A larger PNG is scaled down: the first bounds its memory, and the second is nearly the most that Cairo draws."""
_NOTEBOOK_HEIGHT = 520


def check_common_options(operation: str, title: object, dpi: object) -> None:
    if not isinstance(title, str | None):
        raise TypeError(f"{operation}: title is a {type(title).__name__}. Use a string")
    if isinstance(dpi, bool) or not (isinstance(dpi, int | float) and 10 <= dpi <= 4800):
        raise ValueError(f"{operation}: dpi is {dpi!r}. Use a number from 10 to 4800, such as 300")


class Drawing:
    """A picture. Save it, show it as the last line of a notebook cell, or `print` it as text.

    Attributes:
        source: The picture in Graphviz's DOT language.
    """

    def __init__(self, figure: Figure | str, text: str, page: Callable[[], str] | None, title: str, dpi: float) -> None:
        """`figure` is a graph to lay out, or DOT in which all is placed. `page` makes the HTML of a graph."""
        self.source = figure if isinstance(figure, str) else figure.source
        self._figure, self._text, self._page, self._title, self._dpi = figure, text, page, title, dpi
        self._contents: dict[str, bytes] = {}

    def render(self, format: str = "svg", *, dpi: float | None = None) -> bytes:
        """The contents of a file of this format: "html", "svg", "png", "pdf", "dot" (or "gv") or "txt"."""
        dpi = self._dpi if dpi is None else dpi
        check_common_options("Drawing", None, dpi)
        if format == "png":
            return self._png(dpi)
        if format not in self._contents:
            self._contents[format] = self._make(format)
        return self._contents[format]

    def _make(self, format: str) -> bytes:
        if format in ("dot", "gv"):
            return self.source.encode()
        if format == "txt":
            return f"{self._text}\n".encode()
        if format == "html":
            return (self._page() if self._page else picture_page(self.render("svg"), self._title, self._text)).encode()
        if format in ("svg", "pdf"):
            return run_graphviz(self._placed(), format, placed=True)
        raise ValueError(f"Drawing: cannot write the format {format!r}. Use html, svg, png, pdf, dot or txt")

    def _placed(self) -> str:
        return self._figure if isinstance(self._figure, str) else self._figure.placed()

    def _png(self, dpi: float) -> bytes:
        sides = re.findall(rb'(?:width|height)="([\d.]+)pt"', self.render("svg"))[:2]
        width, height = (float(side) / 72 for side in sides)
        dpi = min(dpi, math.sqrt(_MOST_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height))
        return run_graphviz(self._placed(), "png", placed=True, dpi=dpi)

    def save(self, path: str | os.PathLike[str], *, dpi: float | None = None) -> Path:
        """Write the format that the suffix names: .html, .svg, .png, .pdf, .dot or .txt. Returns the path."""
        path = Path(path)
        contents = self.render(path.suffix[1:].lower(), dpi=dpi)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
        return path

    def _repr_svg_(self) -> str | None:
        with suppress(ImportError):  # Without Graphviz a notebook still shows the page.
            svg = self.render("svg").decode()
            return re.sub(r"<svg\b", '<svg style="max-width: 100%; height: auto"', svg[svg.index("<svg") :], count=1)
        return None

    def _repr_html_(self) -> str:
        """The page in a frame, over the still picture, which shows where frames are removed."""
        svg = self._repr_svg_() if self._page else self.render("svg").decode()
        data = base64.b64encode((svg or "").encode()).decode()
        limit = f"max-height: {_NOTEBOOK_HEIGHT}px" if self._page else "height: auto"
        image = f'<img alt="graph" style="max-width: 100%; {limit}" src="data:image/svg+xml;base64,{data}">'
        if self._page is None:
            return image
        return (
            f'<div style="position: relative; height: {_NOTEBOOK_HEIGHT}px">{image if svg else ""}'
            '<iframe title="graph" sandbox="allow-scripts" '
            'style="position: absolute; inset: 0; width: 100%; height: 100%; border: 1px solid #8884" '
            f'srcdoc="{html.escape(self.render("html").decode())}"></iframe></div>'
        )

    def __getstate__(self) -> dict[str, Any]:
        """The page is made before pickling, so that the model and the graph stay behind."""
        return vars(self) | {"_page": self._page and self.render("html").decode}

    def __repr__(self) -> str:
        return self._text
