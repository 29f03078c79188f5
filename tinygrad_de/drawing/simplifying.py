"""How much of a diagram a still picture shows: what was asked for, or less if that would not fit."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tinygrad_de.drawing.arranging import hide_parameters, place_leaves, reverse, state_dtype_once
from tinygrad_de.drawing.diagram import Diagram
from tinygrad_de.drawing.dot import edge_length, to_figure
from tinygrad_de.drawing.figure import Figure
from tinygrad_de.drawing.folding import collapse, fold, module_level
from tinygrad_de.drawing.outline import box_parts
from tinygrad_de.drawing.rolling import CROWDED, roll_up
from tinygrad_de.drawing.teaching import show_derivatives

_PAGES = {"page": (6.5, 9.0), "slide": (13.33, 7.5)}
"""In inches: the text area of A4 or letter paper, and a 16:9 slide."""
_SMALLEST_SCALE = 0.62
"""At this scale the smallest type has about 6 points."""
_SMALLEST_NODE = 70 * 40
"""The least area that a node takes, in square points."""
_MOST_NODES, _EDGE_LENGTH_PER_NODE = 1000, 10


class Options(NamedTuple):
    """Those of `draw`. `page` is in points. The last two are only for fitting a page."""

    depth: int | None
    expand: bool | Collection[str]
    derivatives: bool
    backward: bool
    roll: bool
    parameters: bool
    title: str
    direction: str | None
    page: complex | None
    legend: bool
    max_nodes: int | None
    crowded: int = CROWDED
    parts: int | None = None


def page_size(fit: Any) -> complex | None:
    if fit is None:
        return None
    size = _PAGES.get(fit, ()) if isinstance(fit, str) else fit
    if not (isinstance(size, tuple | list) and len(size) == 2) or not all(
        isinstance(side, int | float) and 1 <= side < math.inf for side in size
    ):
        raise ValueError(f"draw: fit is {fit!r}. Use 'page', 'slide', or a width and a height of at least 1 inch")
    return complex(*size) * 72


def simplify(whole: Diagram, options: Options) -> tuple[Diagram, Figure]:
    levels = max([module_level(box) + 1 for box in whole.boxes() if box.kind == "module"], default=0)
    best: tuple[float, Diagram, Figure] | None = None
    for attempt in _attempts(options, levels):
        diagram = _reduce(whole.copy(), attempt)
        if problem := _excess(diagram, options.max_nodes or _MOST_NODES):
            continue
        if attempt.depth != options.depth:
            diagram.remarks += (f"drawn with depth={attempt.depth}, to fit",)
        page = options.page
        direction = options.direction or (None if page is None or page.real > page.imag else "down")
        figure = to_figure(diagram, direction, options.legend, options.title, page)
        if page is None:
            return diagram, figure
        scale = math.sqrt(page.real * page.imag / (_SMALLEST_NODE * len(diagram.vertices)))
        if scale >= _SMALLEST_SCALE:  # Otherwise a layout would be in vain.
            scale = figure.scale()
        if best is None or scale > best[0]:
            best = scale, diagram, figure
        if scale >= _SMALLEST_SCALE:
            break
    if best is not None:
        return best[1:]
    levels = levels if options.depth is None else min(levels, options.depth)
    advice = [
        f"collapse modules with depth={min(levels - 1, 2)}" if levels else "put parts into modules and pass depth="
    ]
    advice += ["expand less"] if options.expand else []
    advice += [] if options.roll else ["pass roll=True"]
    raise ValueError(
        f"draw: the picture would have {problem}. To shrink it, {', or '.join(advice)}, or pass fit='page'. "
        "Or raise max_nodes: an .html file takes any size, and other formats wait for the layout"
    )


def _attempts(options: Options, levels: int) -> Iterator[Options]:
    """The options as given, and then ones that show less and less."""
    yield options
    if options.derivatives:
        return
    if options.page is not None:
        yield (options := options._replace(crowded=0))
        yield (options := options._replace(parameters=False))
    if options.depth is None and not options.expand and (options.page is not None or options.max_nodes is None):
        for depth in range(levels - 1, 0, -1):
            yield (options := options._replace(depth=depth))
    if options.page is not None:
        yield from (options._replace(parts=most) for most in (40, 20, 10))


def _reduce(diagram: Diagram, options: Options) -> Diagram:
    if options.derivatives:
        show_derivatives(diagram)
    else:
        collapse(diagram, options.depth, options.expand)
        if options.roll:
            roll_up(diagram, options.crowded)
    if not options.parameters:
        hide_parameters(diagram)
    if options.parts is not None:
        box_parts(diagram, options.parts, options.parts)
        marked = {box for vertex in diagram.vertices if vertex.mark and vertex.group for box in vertex.group.path}
        fold(diagram, lambda box: box.kind == "part" and box not in marked)
    state_dtype_once(diagram)
    place_leaves(diagram)
    if options.backward:
        reverse(diagram)
    diagram.title = options.title or diagram.title
    return diagram


def _excess(diagram: Diagram, max_nodes: int) -> str:
    if (count := len(diagram.vertices)) > max_nodes:
        return f"{count:,} nodes, and the limit is {max_nodes:,}"
    if (length := edge_length(diagram)) > _EDGE_LENGTH_PER_NODE * max_nodes:
        return f"edges that pass over {length:,} rows in all, and the limit is {_EDGE_LENGTH_PER_NODE * max_nodes:,}"
    return ""
