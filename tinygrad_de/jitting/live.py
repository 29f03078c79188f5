"""Results that can still be differentiated, as those of a jitted forward pass can. One node stands for the call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tinygrad_de.engine.graph import Node, ancestors
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import INPUT, Trace, TraceError
from tinygrad_de.ops.movement import PICK
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import vjp_program
from tinygrad_de.transforms.call import CALL


@dataclass
class Live:
    """The part of a trace that leads to such `tensors`, whose values are the outputs of `body`.

    Attributes:
        parents: For each input of `body`, the node that its gradient goes to, or None.
    """

    tensors: list[Tensor]
    body: Program
    parents: list[Node | None]


def find_live(trace: Trace, results: Sequence[Tensor], lasting: Container[Node | None]) -> Live | None:
    """`lasting` are the leaves that were made in the trace and outlive it."""
    freed: set[Node] = set()
    linked: set[Node] = set()

    def is_outside(node: Node | None) -> bool:
        return node is not None and node.tracked and (node.order < trace.start or node in lasting)

    for node in ancestors((result._node for result in results), since=trace.start):
        if node.released or not freed.isdisjoint(node.parents):
            freed.add(node)
        elif any(parent in linked or is_outside(parent) for parent in node.parents):
            linked.add(node)
    live = [y for y in results if y._node in linked or (is_outside(y._node) and y._node not in lasting)]
    if not live:
        return None
    uses = [(result._value, result._node) for result in live]
    for node in ancestors((result._node for result in live), since=trace.start):
        uses += zip(node.values, node.parents)
    parents = {symbol: parent for symbol, parent in uses if is_outside(parent)}
    if not all(map(trace.owns, parents)):
        raise TraceError("td.jit: a result's graph begins outside the function. Compute it inside")
    for symbol, parent in uses:
        if symbol in parents and symbol.op is not INPUT and parent is not parents[symbol]:
            raise TraceError(
                f"td.jit: the value made at {symbol.site} is used both as itself and as a parameter that it was "
                "assigned to, so their gradients would be mixed. Assign a .copy() of it, or return a .detach()"
            )
    # A parameter that the function has assigned to is cut off from how its new value was computed.
    outputs = [result._value for result in live]
    inputs = [*parents, *(step for step in Program.between(parents, outputs).steps if step.op is INPUT)]
    return Live(live, Program.between(inputs, outputs), [parents.get(symbol) for symbol in inputs])


def linker(body: Program, jit: Callable[..., Any]) -> Callable[..., list[Node]]:
    """`link(parents, inputs, outputs)` makes nodes for the arrays that `body` has computed. `jit` compiles its rule."""
    vjp: Callable[..., Any] = functools.partial(vjp_program, body)
    if not body.foreign_steps():  # A user's rule may read Python values, which nothing here would guard.
        vjp = jit(vjp)

    def rule(grad: dict[int, Tensor], output: Tensor, inputs: Any, needed: Any, program: Program) -> Any:
        return vjp(tuple(needed), inputs, dict(sorted(grad.items())))

    op, attributes = replace(CALL, name="jit", joint_rule=rule), {"program": body}
    picks = [{"index": index} for index in range(len(body.outputs))]

    def link(parents: Any, inputs: Any, outputs: Any) -> list[Node]:
        scope = current_mode().scope
        call = Node(op, parents, inputs, outputs, attributes, scope)
        return [Node(PICK, (call,), (outputs,), y, pick, scope) for y, pick in zip(outputs, picks)]

    return link
