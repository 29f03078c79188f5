"""The graph that gradients flow through."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tinygrad_de.engine.modes import Scope, Site
from tinygrad_de.ops import Primitive, Spec

next_order = itertools.count().__next__
LEAF = Primitive("leaf", "leaf", NotImplemented, NotImplemented)
_KEPT_SIZE = 64
_new_tuple = tuple.__new__


class Node:
    """The record of one applied primitive.

    It holds the values themselves, not the Tensors that named them. A value that is held never changes, so a gradient
    is always the gradient at the forward values, with no version counters.

    Attributes:
        parents: For each input its node, or None for an unnamed constant.
        values: The inputs' values, and `output` the result's. One that no rule needs may be only a `Spec`.
        order: Grows with time, so sorting by it is a topological sort.
        tracked: Whether gradients flow into this node.
        hooks: Functions that the sweep passes this node's gradient through.
        shortcut: If native code made the output: what gives the inputs' `gradients` as bare arrays.
        site: The user's line. Finding it takes time, so it is set only while tracing or observing.
    """

    __slots__ = (
        "attributes", "hooks", "name", "op", "order", "output", "parents", "released", "scope", "shortcut", "site",
        "tracked", "values",
    )  # fmt: skip

    def __init__(
        self,
        op: Primitive,
        parents: Sequence[Node | None],
        values: Sequence[Any],
        output: Any,
        attributes: dict[str, Any],
        scope: Scope | None,
    ) -> None:
        self.op = op
        self.parents = parents
        self.values = values
        self.output = output
        self.attributes = attributes
        self.scope = scope
        self.order = next_order()
        self.tracked = True
        self.released = False
        self.hooks: tuple[Callable[[Any], Any], ...] = ()
        self.name: str | None = None
        self.site: Site | None = None
        self.shortcut: Any = None

    def release(self) -> None:
        """Free the memory that only the backward pass needed. Structure and tiny values stay, for drawings."""
        self.released, self.shortcut = True, None
        if self.op.family != "elementwise" or type(self.output) is Spec or self.output.size > _KEPT_SIZE:
            self.drop_values()

    def drop_values(self) -> None:
        self.values = list(map(_spec_unless_tiny, self.values))
        self.output = _spec_unless_tiny(self.output)


def _spec_unless_tiny(value: Any) -> Any:
    kind = type(value)
    if kind is tuple:
        return tuple(map(_spec_unless_tiny, value))
    if kind is Spec or (value.size <= _KEPT_SIZE and getattr(value, "base", None) is None):
        return value
    return _new_tuple(Spec, (value.shape, value.dtype))  # Spec(...) at half the cost.


class Leaf(Node):
    """Where a graph starts: a parameter, or any tensor that was made with `requires_grad` or a name.

    Freezing gives the tensor another leaf, so each graph keeps the one that its forward pass saw.

    Attributes:
        _value: The accumulated gradient, or None.
        output: The tensor's `Spec`.
        thawed: Of a frozen leaf, the tracked one that holds the gradient and takes its place again.
    """

    __slots__ = ("__weakref__", "_history", "_value", "thawed")

    def __init__(self, spec: Spec, tracked: bool, name: str | None = None, thawed: Leaf | None = None) -> None:
        super().__init__(LEAF, (), (), spec, {}, None)
        self.tracked, self.name = tracked, name
        self.thawed: Leaf | None = None if tracked else thawed or Leaf(spec, True, name)
        self._value: Any = None
        self._history: Any = None


def ancestors(roots: Iterable[Node | None], since: int = 0) -> list[Node]:
    """The roots and every node that they come from, oldest first, leaving out those older than order `since`."""
    found: set[Node] = set()
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node.order >= since:
            found.add(node)
            waiting.extend(node.parents)
    return sorted(found, key=lambda node: node.order)
