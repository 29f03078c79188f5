"""Run a module or a function once, note every primitive, and put back whatever the run changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import Scope, current_mode, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn.restoring import restoring
from tinygrad_de.ops import Primitive
from tinygrad_de.programs.trees import flatten, tree_map


class Value(NamedTuple):
    """A tensor as it was at one moment of the run. `step` made it, or is None if it came from outside."""

    tensor: Tensor
    array: Any
    node: Node | None
    step: Step | None = None


class Step(NamedTuple):
    """One applied primitive. Its inputs are positions in `Recording.values`."""

    op: Primitive
    attributes: dict[str, Any]
    inputs: list[int]
    scope: Scope | None


class Recording:
    """Every value of one call, in order, whether gradients flow through it or not.

    Attributes:
        arguments: For each argument, the positions in `values` of the tensors in it.
        outputs: The positions of the tensors that were returned.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], operation: str) -> None:
        self.values: list[Value] = []
        self._positions: dict[tuple[int, int], int] = {}
        self._busy = False
        arguments = [tree_map(lambda x: Tensor(x) if isinstance(x, np.ndarray) else x, tree) for tree in arguments]
        self.arguments = [self._find_all(tree) for tree in arguments]
        with using(observers=(self,), recording=True, scope=None), restoring():
            result = function(*arguments)
            self.outputs = self._find_all(result)
        if not self.outputs:
            raise TypeError(f"{operation}: the call returned {type(result).__name__}, with no Tensor. Return one")

    def _find_all(self, tree: Any) -> list[int]:
        return [self._find(leaf) for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)]

    def _find(self, tensor: Tensor) -> int:
        """A detached tensor has no node, but is known by its array."""
        array = id(tensor._value)
        position = self._positions.get((array, id(tensor._node)), self._positions.get((array, 0)))
        return self._append(Value(tensor, tensor._value, tensor._node)) if position is None else position

    def _append(self, value: Value) -> int:
        position = self._positions[id(value.array), id(value.node)] = len(self.values)
        self._positions.setdefault((id(value.array), 0), position)
        self.values.append(value)
        return position

    def __call__(self, op: Primitive, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Any) -> Any:
        if self._busy:  # A loop's kernel, or a user's own, may apply primitives. They are not part of the graph.
            return proceed(*inputs)
        step = Step(op, attributes, [self._find(tensor) for tensor in inputs], current_mode().scope)
        self._busy = True
        try:
            result = proceed(*inputs)
        finally:
            self._busy = False
        self._append(Value(result, result._value, result._node, step))
        return result
