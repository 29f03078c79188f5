"""`draw`: choose the source, simplify its diagram, and render it."""

from __future__ import annotations

import functools
from collections.abc import Collection
from types import MethodType
from typing import Any

from tinygrad_de.cpython import without_collector
from tinygrad_de.drawing.diagram import Diagram
from tinygrad_de.drawing.kernels import from_jitted
from tinygrad_de.drawing.naming import keyed_tensors
from tinygrad_de.drawing.page import graph_page
from tinygrad_de.drawing.picture import Drawing, check_common_options
from tinygrad_de.drawing.simplifying import Options, page_size, simplify
from tinygrad_de.drawing.sources import from_call, from_tensors
from tinygrad_de.drawing.text import to_text
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.jitting.function import Jitted
from tinygrad_de.programs.trees import flatten


def draw(
    subject: Any,
    /,
    *inputs: Any,
    depth: int | None = None,
    expand: bool | str | Collection[str] = False,
    gradients: bool = False,
    derivatives: bool = False,
    backward: bool = False,
    highlight: Tensor | Node | Collection[Tensor | Node] = (),
    roll: bool = True,
    parameters: bool = True,
    title: str | None = None,
    direction: str | None = None,
    fit: str | tuple[float, float] | None = None,
    dpi: float = 144,
    legend: bool = True,
    max_nodes: int | None = None,
    **keywords: Any,
) -> Drawing:
    """Draw a computation. Parameters, buffers, gradients and the random state stay as they are.

    Args:
        subject: A tensor (or a list, tuple or dict of them), for the graph that its gradients flow through; a module
            or function, for all that it computes from `inputs`; or a `td.jit` function, for its fused kernels.
        depth: How many levels of modules are open boxes. Deeper ones are one node each.
        expand: Opens composites such as softmax, layers and kernels: True for all, or their names.
        gradients: Compute and show the gradient's size at every node. Otherwise only `.grad` is shown.
        derivatives: On a small graph, show each edge's local derivative and the chain rule's products and sums.
        backward: Draw the backward pass.
        highlight: Tensors of the graph to mark. The boxes around them are opened.
        roll: Draw a run of equal steps once.
        parameters: Whether to show parameters and buffers.
        title: A heading for the picture.
        direction: "down" or "right". By default short graphs run to the right.
        fit: "page", "slide", or a width and a height in inches. A long graph is wrapped or collapsed to fit.
        dpi: The resolution of a PNG.
        legend: Whether to explain the colours.
        max_nodes: A larger picture is refused. By default, modules are closed until there are at most 1000.
        keywords: Passed to the module or function. Bind one that has an option's name with `functools.partial`.

    >>> import tinygrad_de as td
    >>> x = td.Tensor(0.5, requires_grad=True, name="x")
    >>> td.draw(td.tanh(x * 3))
    x: variable          = 0.5
    %1 = multiply(x, 3)  = 1.5
    %2 = tanh(%1)        = 0.9051
    """
    refuse_tracing("draw")
    check_common_options("draw", title, dpi)
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise ValueError(f"draw: depth is {depth!r}. Use None or a whole number from 0")
    if direction not in (None, "down", "right"):
        raise ValueError(f"draw: direction is {direction!r}. Use 'down' or 'right'")
    if derivatives and backward:
        raise ValueError("draw: derivatives=True shows the backward pass on the forward graph. Leave out backward=True")
    options = Options(
        depth, [expand] if isinstance(expand, str) else expand, derivatives, backward, roll, parameters, title or "",
        direction, page_size(fit), legend, max_nodes,
    )  # fmt: skip
    with without_collector():
        measured = gradients or (None if backward or derivatives else False)
        diagram = _convert(subject, inputs, keywords, measured, _marks(highlight))
        shown, figure = simplify(diagram, options)
    return Drawing(figure, to_text(shown), functools.partial(graph_page, diagram, options), title or "", dpi)


def refuse_tracing(operation: str) -> None:
    if (trace := current_mode().trace) is not None:
        raise TraceError(f"{operation}: nothing can be drawn inside {trace.purpose}. Call it outside, on the function")


def _marks(highlight: Any) -> dict[Node, str]:
    """A node, which only `gradcheck` passes, is marked as having a wrong rule."""
    marks = {}
    for item in [highlight] if isinstance(highlight, Tensor | Node) else highlight:
        node = item._node if isinstance(item, Tensor) else item
        if not isinstance(node, Node):
            raise TypeError(f"draw: highlight= got a {type(item).__name__} with no graph. Pass tensors of this graph")
        marks[node] = "wrong derivative rule" if node is item else "highlighted"
    return marks


def _convert(
    subject: Any, inputs: tuple[Any, ...], keywords: dict[str, Any], gradients: bool | None, marks: dict[Node, str]
) -> Diagram:
    while type(subject) is functools.partial:
        subject, inputs, keywords = subject.func, subject.args + inputs, subject.keywords | keywords
    if callable(subject):
        if marks:
            raise ValueError("draw: highlight= needs a tensor's graph. Call the function, and draw its result")
        if type(subject) is MethodType and isinstance(subject.__func__, Jitted):
            subject, inputs = subject.__func__, (subject.__self__, *inputs)
        if issubclass(type(subject), Jitted):
            if gradients is not False:
                raise ValueError("draw: a compiled program has no gradients to show. Draw its .__wrapped__ function")
            return from_jitted(subject, inputs, keywords)
        return from_call(subject, inputs, keywords, gradients)
    if keywords:
        raise TypeError(f"draw: there is no option {next(iter(keywords))!r}, and a tensor takes no keyword arguments")
    leaves = flatten((subject, inputs))[0]
    strangers = [type(leaf).__name__ for leaf in leaves if not isinstance(leaf, Tensor)]
    if strangers or not leaves:
        raise TypeError(
            f"draw: got {(strangers or ['nothing'])[0]}. Pass a Tensor, or a module or function and its inputs"
        )
    return from_tensors([pair for tree in (subject, *inputs) for pair in keyed_tensors(tree)], gradients, marks)
