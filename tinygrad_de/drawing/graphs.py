"""`draw`: choose the source, simplify its diagram, and render it."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from tinygrad_de.drawing.arranging import place_leaves, reverse, state_dtype_once
from tinygrad_de.drawing.diagram import Diagram
from tinygrad_de.drawing.dot import edge_length, to_dot
from tinygrad_de.drawing.folding import collapse
from tinygrad_de.drawing.kernels import from_jitted
from tinygrad_de.drawing.picture import Drawing
from tinygrad_de.drawing.rolling import roll_up
from tinygrad_de.drawing.sources import from_call, from_tensors
from tinygrad_de.drawing.text import to_text
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.jitting.function import Jitted
from tinygrad_de.programs.trees import flatten

_EDGE_LENGTH_PER_NODE = 10


def draw(
    subject: Any,
    /,
    *inputs: Any,
    depth: int | None = None,
    expand: bool | str | Collection[str] = False,
    gradients: bool = False,
    backward: bool = False,
    highlight: Tensor | Node | Collection[Tensor | Node] = (),
    roll: bool = True,
    direction: str | None = None,
    legend: bool = True,
    max_nodes: int = 1000,
) -> Drawing:
    """Draw a computation. Parameters, buffers, gradients and the random state stay as they are.

    Args:
        subject: A tensor (or a list, tuple or dict of them), for the graph that its gradients flow through; a module
            or function, for all that it computes from `inputs`; or a `td.jit` function, for its fused kernels.
        depth: How many levels of modules are open boxes. Deeper ones are one node each.
        expand: Opens composites such as softmax, layers and kernels: True for all, or their names.
        gradients: Compute and show the gradient's size at every node. Otherwise only `.grad` is shown.
        backward: Draw the backward pass.
        highlight: Tensors of the graph to mark. The boxes around them are opened.
        roll: Draw a run of equal steps once.
        direction: "down" or "right". By default short graphs run to the right.
        legend: Whether to explain the colours.
        max_nodes: A larger picture is refused, with advice on how to collapse it.

    >>> import tinygrad_de as td
    >>> x = td.Tensor(0.5, requires_grad=True, name="x")
    >>> td.draw(td.tanh(x * 3))
    x: variable          = 0.5
    %1 = multiply(x, 3)  = 1.5
    %2 = tanh(%1)        = 0.9051
    """
    refuse_tracing("draw")
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise ValueError(f"draw: depth is {depth!r}. Use None or a whole number from 0")
    if direction not in (None, "down", "right"):
        raise ValueError(f"draw: direction is {direction!r}. Use 'down' or 'right'")
    expand = [expand] if isinstance(expand, str) else expand
    with _without_collector():
        diagram = _convert(subject, inputs, gradients or (None if backward else False), _marks(highlight))
        levels = max([sum(outer.kind == "module" for outer in box.path) for box in diagram.boxes()], default=0)
        collapse(diagram, depth, expand)
        if roll:
            roll_up(diagram)
    state_dtype_once(diagram)
    place_leaves(diagram)
    if backward:
        reverse(diagram)
    _check_size(diagram, max_nodes, levels if depth is None else min(levels, depth), bool(expand), roll)
    return Drawing(to_dot(diagram, direction, legend), to_text(diagram))


@contextmanager
def _without_collector() -> Iterator[None]:
    """A long graph is many objects that all stay alive. Searching them for cycles would add a third to the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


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


def _convert(subject: Any, inputs: tuple[Any, ...], gradients: bool | None, marks: dict[Node, str]) -> Diagram:
    if callable(subject):
        if marks:
            raise ValueError("draw: highlight= needs a tensor's graph. Call the function, and draw its result")
        if type(subject) is MethodType and isinstance(subject.__func__, Jitted):
            subject, inputs = subject.__func__, (subject.__self__, *inputs)
        if issubclass(type(subject), Jitted):
            if gradients is not False:
                raise ValueError("draw: a compiled program has no gradients to show. Draw its .__wrapped__ function")
            return from_jitted(subject, inputs)
        return from_call(subject, inputs, gradients)
    tensors = flatten((subject, inputs))[0]
    strangers = [type(leaf).__name__ for leaf in tensors if not isinstance(leaf, Tensor)]
    if strangers or not tensors:
        raise TypeError(
            f"draw: got {(strangers or ['nothing'])[0]}. Pass a Tensor, or a module or function and its inputs"
        )
    return from_tensors(tensors, gradients, marks)


def _check_size(diagram: Diagram, max_nodes: int, levels: int, expanded: bool, rolled: bool) -> None:
    count, length = len(diagram.vertices), edge_length(diagram)
    if count > max_nodes:
        problem = f"{count:,} nodes, and the limit is {max_nodes:,}"
    elif length > _EDGE_LENGTH_PER_NODE * max_nodes:
        problem = f"edges that pass over {length:,} rows in all, and the limit is {_EDGE_LENGTH_PER_NODE * max_nodes:,}"
    else:
        return
    advice = [
        f"collapse modules with depth={min(levels - 1, 2)}" if levels else "put parts into modules and pass depth="
    ]
    advice += ["expand less"] * expanded + ["pass roll=True"] * (not rolled)
    raise ValueError(
        f"draw: the picture would have {problem}. To shrink it, {', or '.join(advice)}, or draw only a part. "
        "Or raise max_nodes and wait for the layout"
    )
