"""`summary`: a model's layers, with the links and weights that a forward pass really uses."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.engine.modes import current_mode, no_grad, observing
from tinygrad_de.engine.tensor import Tensor, as_tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.nn import Module
from tinygrad_de.nn.restoring import restoring
from tinygrad_de.ops import Primitive, Shape
from tinygrad_de.ops.contraction import CONTRACT
from tinygrad_de.ops.elementwise import ADD, DIVIDE, MULTIPLY, SUBTRACT
from tinygrad_de.ops.indexing import GATHER
from tinygrad_de.programs.trees import flatten, tree_map

# What a value depends on: nothing, parameters alone, or the input. A result has the highest kind among its inputs.
CONSTANT, WEIGHT, SIGNAL = range(3)
_ONE_LINK_AN_ELEMENT = (ADD, SUBTRACT, MULTIPLY, DIVIDE, GATHER)


class Row(NamedTuple):
    """One layer. A tied weight counts in the first layer that holds it."""

    name: str
    layer: str
    output_shape: Shape | None
    links: int
    weights: int


@dataclass(frozen=True, repr=False)
class Summary:
    """`links` for one example, distinct `weights`, how many of those are `trainable`, and `rows` by layer."""

    rows: tuple[Row, ...]
    links: int
    weights: int
    trainable: int

    def __repr__(self) -> str:
        table = [("Name", "Layer", "Output", "Links", "Weights")]
        for name, layer, shape, links, weights in self.rows:
            table.append((name, layer, "-" if shape is None else str(shape), str(links), str(weights)))
        table.append(("Total", "", "", str(self.links), str(self.weights)))
        if self.trainable != self.weights:
            table.append(("Trainable", "", "", "", str(self.trainable)))
        widths = [max(map(len, column)) for column in zip(*table)]
        return "\n".join("  ".join(f"{c:{side}{w}}" for c, side, w in zip(row, "<<<>>", widths)) for row in table)


class _LinkCounter:
    """Watches primitives run, and counts each meeting of a weight with a signal, for the module that it occurs in."""

    def __init__(self) -> None:
        self.kinds: dict[int, tuple[int, Any]] = {}  # Holding each value keeps its id from being used again.
        self.links: Counter[int] = Counter()
        self.shapes: dict[int, Shape | None] = {}

    def after_scope(self, result: Any) -> None:
        if (scope := current_mode().scope) and scope[1] == "module":
            self.shapes[id(scope[2])] = _first_shape(result)

    def mark(self, tensor: Tensor, kind: int) -> None:
        self.kinds[id(tensor._value)] = (kind, tensor._value)

    def __call__(
        self, op: Primitive, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Callable[..., Tensor]
    ) -> Tensor:
        output = proceed(*inputs)
        kinds = [self.kinds.get(id(x._value), (CONSTANT,))[0] for x in inputs]
        if op is CONTRACT and set(kinds) == {CONSTANT, WEIGHT} and not inputs[kinds.index(CONSTANT)].numpy().any():
            kinds = [SIGNAL, WEIGHT]  # Zeros that meet a weight are the first state of a recurrence.
        self.mark(output, max(kinds, default=CONSTANT))
        if set(kinds) == {SIGNAL, WEIGHT}:
            scope = current_mode().scope
            while scope is not None and scope[1] != "module":
                scope = scope[0]
            owner = id(scope and scope[2])
            if op is CONTRACT:
                left, right, _ = attributes["labels"]
                self.links[owner] += math.prod(dict(zip(left + right, inputs[0].shape + inputs[1].shape)).values())
            elif op in _ONE_LINK_AN_ELEMENT:
                self.links[owner] += output.size
        return output


def _parts(module: Module) -> list[tuple[str, Module]]:
    """The named modules, without the wrappers of jitted ones."""
    return [(name, getattr(part, "__wrapped__", part)) for name, part in module.named_modules()]


def _first_shape(tree: Any) -> Shape | None:
    return next((leaf.shape for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)), None)


def _examples(module: Module, shape: Shape, batch_axis: int | str | None) -> int:
    if isinstance(batch_axis, str):
        flags = [getattr(part, "batch_first", None) for part in (module, *list(module.children())[:1])]
        length_first = next((not flag for flag in flags if flag is not None), False)
        batch_axis = int(length_first) if len(shape) > 1 + length_first else None
    if batch_axis is not None and not (-len(shape) <= batch_axis < len(shape) and shape[batch_axis]):
        raise ValueError(f"summary: an input of shape {shape} has no examples on axis {batch_axis}. Give at least one")
    return 1 if batch_axis is None else shape[batch_axis]


def summary(module: Module, *inputs: Any, batch_axis: int | str | None = "auto") -> Summary:
    """Run `module(*inputs)` in evaluation mode, leaving it unchanged, and count its links and weights.

    A link is one use of a weight on one example, so biases and taps that fall on padding count. They are counted from
    the operations that run, so layers of your own count too.

    Args:
        batch_axis: The axis of the first input that holds the examples, or None for a single example. By default it
            is 0, or 1 if the model or its first layer has `batch_first=False`.

    >>> import tinygrad_de as td
    >>> summary(td.models.lecun_net(2), td.zeros((1, 1, 16, 16)))
    Name   Layer    Output    Links  Weights
    0      Flatten  (1, 256)      0        0
    1      Linear   (1, 12)    3084     3084
    2      Tanh     (1, 12)       0        0
    3      Linear   (1, 10)     130      130
    Total                      3214     3214
    """
    if (trace := current_mode().trace) is not None:
        raise TraceError(f"summary: call it outside {trace.purpose}")
    inputs = tree_map(lambda x: as_tensor(x) if isinstance(x, np.ndarray) else x, inputs)
    if not isinstance(module, Module) or (shape := _first_shape(inputs)) is None:
        raise TypeError("summary: needs a Module and a tensor or array to run it on, as in td.summary(model, x)")
    examples, counter, parameters = _examples(module, shape, batch_axis), _LinkCounter(), list(module.parameters())
    for parameter in parameters:
        counter.mark(parameter, WEIGHT)
    for x in flatten(inputs)[0]:
        if isinstance(x, Tensor):
            counter.mark(x, SIGNAL)
    with restoring(module.modules()), no_grad(), observing(counter):
        module.eval()(*inputs)
    total = counter.links.total()
    if total % examples:
        raise ValueError(f"summary: {total} links do not divide among {examples} examples. Check batch_axis")
    uncounted, rows = {id(parameter): parameter.size for parameter in parameters}, []
    for name, part in _parts(module):
        weights = sum(uncounted.pop(id(parameter), 0) for parameter in part.parameters(recurse=False))
        links = counter.links[id(part)] // examples
        if links or weights or not list(part.children()):
            rows.append(Row(name or "(model)", type(part).__name__, counter.shapes.get(id(part)), links, weights))
    trainable = sum(parameter.size for parameter in parameters if parameter.requires_grad)
    return Summary(tuple(rows), total // examples, sum(row.weights for row in rows), trainable)
