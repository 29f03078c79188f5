"""Results that can still be differentiated, as those of a jitted forward pass can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tinygrad_de.engine.graph import Node, ancestors
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import INPUT, Symbol, Trace, TraceError
from tinygrad_de.programs.program import Program


@dataclass
class Live:
    """The part of a trace that leads to such results, which are the outputs of `body`.

    Attributes:
        owners: For each input of `body`, the tensor from outside that its gradient goes to, or None.
    """

    body: Program
    owners: list[Tensor | None]


def find_live(trace: Trace, results: Sequence[Tensor]) -> Live | None:
    nodes = ancestors((result._node for result in results), since=trace.start)
    freed: set[Node] = set()
    linked: set[Node] = set()

    def is_outside(node: Node | None) -> bool:
        return node is not None and node.tracked and node.order < trace.start

    for node in nodes:
        if node.released or not freed.isdisjoint(node.parents):
            freed.add(node)
        elif any(parent in linked or is_outside(parent) for parent in node.parents):
            linked.add(node)
    live = [result for result in results if result._node in linked or is_outside(result._node)]
    if not live:
        return None
    uses = [(result._value, result._node) for result in live]
    for node in ancestors((result._node for result in live), since=trace.start):
        uses += zip(node.values, node.parents)
    cells = [*trace.writes.values(), *trace.reads.values()]
    tensors = {id(cell._node): cell for cell, _ in cells if isinstance(cell, Tensor)}
    readers = {symbol: cell for cell, symbol in trace.reads.values() if isinstance(cell, Tensor)}
    owners: dict[Symbol, Tensor] = {}
    for symbol, parent in uses:
        if is_outside(parent):
            reader = readers.get(symbol)
            if not trace.owns(symbol) or id(parent) not in tensors:
                raise TraceError("td.jit: a result's graph begins outside the function. Compute it inside")
            owners[symbol] = reader if reader is not None and reader._node is parent else tensors[id(parent)]
    for symbol, parent in uses:
        if symbol in owners and id(owners[symbol]) in trace.writes and parent is not owners[symbol]._node:
            raise TraceError(
                f"td.jit: the value made at {symbol.site} is used both as itself and as a parameter that it was "
                "assigned to, so their gradients would be mixed. Assign a .copy() of it, or return a .detach()"
            )
    # A parameter that the function has assigned to is cut off from how its new value was computed.
    outputs = list(dict.fromkeys(result._value for result in live))
    inputs = [*owners, *(step for step in Program.between(owners, outputs).steps if step.op is INPUT)]
    return Live(Program.between(inputs, outputs), [owners.get(symbol) for symbol in inputs])
