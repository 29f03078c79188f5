"""Where the values outside the graph come from. A cut shows at the operation that uses one, often many lines later."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.checking.sandbox import on_host
from tinygrad_de.engine.graph import Node, ancestors
from tinygrad_de.engine.modes import Scope, Site, current_mode, user_site
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.elementwise import EQUAL, NOT_EQUAL


class Origin(NamedTuple):
    """How a value without a gradient was made: by `op`, or from data if that is None.

    `dropped` holds the inputs' nodes if gradients were off.
    """

    number: int
    value: Any
    op: Primitive | None
    inputs: Sequence[Any]
    dropped: Sequence[Node | None]
    site: Site
    scope: Scope | None


def dependent_on(source: Node, nodes: Iterable[Node]) -> set[Node | None]:
    """The source, and those of the nodes, oldest first, that it leads to."""
    found: set[Node | None] = {source}
    for node in nodes:
        if not found.isdisjoint(node.parents):
            found.add(node)
    return found


class Provenance:
    """An observer that notes the origin of each value that has no gradient."""

    def __init__(self) -> None:
        self._origins: dict[int, Origin] = {}
        self._from_data: list[Origin] = []

    def __call__(self, op: Primitive, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Any) -> Tensor:
        result: Tensor = proceed(*inputs)
        if not result.requires_grad:
            values = [x._value for x in inputs]
            if any(result._value is value for value in values):
                result = wrap(result._value.view())  # Values are told apart by identity.
            self._note(result._value, op, values, () if current_mode().recording else [x._node for x in inputs])
        return result

    def after_new(self, tensor: Tensor) -> None:
        if id(tensor._value) not in self._origins and current_mode().trace is None:
            self._from_data.append(self._note(tensor._value, None, (), ()))

    def _note(self, value: Any, op: Primitive | None, inputs: Sequence[Any], dropped: Sequence[Node | None]) -> Origin:
        origin = Origin(len(self._origins), value, op, inputs, dropped, user_site(), current_mode().scope)
        self._origins[id(value)] = origin
        return origin

    def _history(self, values: Iterable[Any], kinds: str) -> Iterator[Origin]:
        """The origins of the values and, as long as the dtype is of one of the `kinds`, of what they were made from."""
        waiting, seen = list(values), set()
        while waiting:
            value = waiting.pop()
            if id(value) in self._origins and id(value) not in seen:
                seen.add(id(value))
                if type(value) is tuple or value.dtype.kind in kinds:
                    yield self._origins[id(value)]
                    waiting.extend(self._origins[id(value)].inputs)

    def cut_before(self, values: Iterable[Any], source: Node, moved: Provenance) -> Origin | None:
        """Where the values left the graph of `source`, or else came back as data that differs in the `moved` run."""
        history = sorted(self._history(values, "f"), key=lambda origin: origin.number)
        changed = {
            own.number
            for own, other in zip(self._from_data, moved._from_data)
            if not np.array_equal(on_host(own.value), on_host(other.value), equal_nan=True)
        }
        connected = dependent_on(source, ancestors((x for origin in history for x in origin.dropped), source.order))
        cuts = [origin for origin in history if any(node in connected for node in origin.dropped)]
        return next(iter(cuts + [origin for origin in history if origin.number in changed]), None)

    def tests_equality(self, conditions: Iterable[Any]) -> bool:
        return any(origin.op in (EQUAL, NOT_EQUAL) for origin in self._history(conditions, "b"))
