"""Reverse mode: one sweep over the graph, newest node first."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Sequence
from heapq import heappop, heappush
from typing import Any, TypeAlias

from tinygrad_de.engine.dispatch import apply, apply_elementwise, promote
from tinygrad_de.engine.graph import LEAF, Node
from tinygrad_de.engine.in_place import gradients_in_place, suits_in_place
from tinygrad_de.engine.modes import MODE, Mode, current_mode, notify
from tinygrad_de.engine.tensor import Tensor, snapshot, wrap
from tinygrad_de.ops import PRIMITIVES, Primitive, Shape
from tinygrad_de.ops.elementwise import CAST, WHERE
from tinygrad_de.ops.large import ON_LARGE
from tinygrad_de.ops.movement import PICK

Swept: TypeAlias = tuple[dict[Node, Any], list[Node]]
"""The gradients that were asked for, and the nodes that were passed on the way."""


def sweep(seeds: Sequence[tuple[Node, Tensor]], wanted: Container[Node] | None, ends: Container[Node]) -> Swept:
    """Send gradients from `seeds` through the `wanted` nodes (None: all), and find those of the leaves and `ends`."""
    pending, found, passed = Pending(), {}, []
    for node, seed in seeds:
        pending.add(node, snapshot(seed))
    while pending.queue:
        node, grad = pending.pop_newest()  # Every node that uses it is newer, so its gradient is complete.
        for hook in node.hooks:
            grad = snapshot(hook(grad))
        if node.op is LEAF or node in ends:
            found[node] = snapshot(grad)
        if node.op is LEAF:
            continue
        passed.append(node)
        needed = needed_inputs(node, wanted)
        if suits_in_place(node, pending.totals, needed):
            pieces = gradients_in_place(node, grad, pending.totals, needed)
        else:
            pieces = input_gradients(node, grad, needed) if any(needed) else ()
        for parent, piece, is_needed in zip(node.parents, pieces, needed):
            if parent is not None and piece is not None and is_needed:
                pending.add(parent, piece if type(piece) is dict else snapshot(piece))
        pieces, piece = (), None  # Nothing else may hold a gradient that the next node could change in place.
    return found, passed


class Pending:
    """The gradients that have reached nodes so far. That of a node with several results is a dict by position."""

    __slots__ = ("queue", "totals")

    def __init__(self) -> None:
        self.totals: dict[Node, Any] = {}
        self.queue: list[tuple[int, Node]] = []

    def add(self, node: Node, piece: Any) -> None:
        if node not in self.totals:
            heappush(self.queue, (-node.order, node))
        total = self.totals.get(node)
        if total is None:
            self.totals[node] = piece
        elif type(piece) is dict:
            for index, part in piece.items():
                total[index] = total[index] + part if index in total else part
        else:
            self.totals[node] = total + piece

    def pop_newest(self) -> tuple[Node, Any]:
        node = heappop(self.queue)[1]
        return node, self.totals.pop(node)


def needed_inputs(node: Node, wanted: Container[Node] | None) -> list[bool]:
    """Which of a node's inputs the sweep goes on to."""
    if node.released:
        raise RuntimeError(
            f"backward: the graph was freed at {node.op.name} by an earlier backward. Pass retain_graph=True to that "
            "call, or .detach() values that are carried from one step to the next"
        )
    return [parent is not None and parent.tracked and (wanted is None or parent in wanted) for parent in node.parents]


def input_gradients(node: Node, grad: Any, needed: Sequence[bool]) -> Sequence[Any]:
    """Run one node's rules on Tensors: the gradient of each `needed` input, in that input's shape."""
    op = node.op
    if op is PICK:
        return [{node.attributes["index"]: grad}]
    output, inputs = wrap(node.output, node), list(map(wrap, node.values, node.parents))
    mode = current_mode()
    token = MODE.set(Mode(mode.recording, mode.trace, mode.observers, (mode.scope, "backward", node)))
    try:
        if op.joint_rule is not None:
            pieces = list(op.joint_rule(grad, output, inputs, needed, **node.attributes))
        else:
            pieces = []
            for rule, is_needed in zip(op.rules, needed):
                if rule is not None and node.shortcut is not None:
                    rule = ON_LARGE.rule(op, rule)
                pieces.append(
                    rule(ON_TENSORS, grad, output, *inputs, **node.attributes) if rule and is_needed else None
                )
        if mode.observers:
            notify("after_scope", pieces)
        for position, (piece, value) in enumerate(zip(pieces, node.values)):
            if piece is not None and piece._value.shape != value.shape:
                pieces[position] = unbroadcast(ON_TENSORS, piece, value.shape)
        return pieces
    finally:
        MODE.reset(token)


def unbroadcast(m: Any, grad: Any, shape: Shape) -> Any:
    """Sum a gradient over the axes along which a value of `shape` was broadcast."""
    if grad.size == math.prod(shape) > 0:
        return m.reshape(grad, shape=shape)
    extra = len(grad.shape) - len(shape)
    stretched = [axis for axis, size in enumerate(shape, extra) if size != grad.shape[axis]]
    total = m.sum(grad, axes=(*range(extra), *stretched), keepdims=False)
    return m.reshape(total, shape=shape) if stretched else total


class Namespace:
    """The `m` of derivative rules: each built-in primitive as a function."""

    def __init__(self, bind: Callable[[Primitive], Callable[..., Any]]) -> None:
        self._bind = bind

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in PRIMITIVES:
            raise AttributeError(name)
        function = self.__dict__[name] = self._bind(PRIMITIVES[name])
        return function


def _on_tensors(op: Primitive) -> Callable[..., Tensor]:
    if op is WHERE:
        return lambda condition, a, b: apply(WHERE, condition, *promote(a, b))
    return functools.partial(apply_elementwise if op.family == "elementwise" and op is not CAST else apply, op)


ON_TENSORS = Namespace(_on_tensors)
