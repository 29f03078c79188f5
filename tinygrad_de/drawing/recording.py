"""Run a module or a function once, note every primitive, and put back whatever the run changed."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.drawing import settings
from tinygrad_de.drawing.diagram import Group
from tinygrad_de.drawing.naming import keyed_tensors
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import Scope, Site, current_mode, user_site, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn.restoring import restoring
from tinygrad_de.ops import Primitive
from tinygrad_de.optim import Optimizer
from tinygrad_de.programs.trees import flatten, tree_map

_UPDATES = frozenset({"backward", "step", "clip_grad_norm_", "clip_grad_value_"})


class Value(NamedTuple):
    """A tensor as it was at one moment of the run. `step` made it, or is None if it came from outside."""

    tensor: Tensor
    array: Any
    node: Node | None
    step: Step | None = None


class Step(NamedTuple):
    """One applied primitive. Its inputs are positions in `Recording.values`.

    `update` is the box of the `backward` or the optimizer's step that it belongs to, if any.
    """

    op: Primitive
    attributes: dict[str, Any]
    inputs: list[int]
    scope: Scope | None
    update: Group | None
    site: Site
    seconds: float


class Recording:
    """Every value of one call, in order, whether gradients flow through it or not.

    Attributes:
        arguments: For each argument, and then each keyword, the positions in `values` of the tensors in it.
        outputs: The positions of the tensors that were returned, and `keys` their keys in a dict of results.
        calls: By the id of each scope, the settings of its call and the positions of the tensors that it was given.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any], operation: str
    ) -> None:
        self.values: list[Value] = []
        self.calls: dict[int, tuple[str, tuple[int, ...]]] = {}
        self._positions: dict[tuple[int, int], int] = {}
        self._scopes: list[Scope] = []  # Holding them keeps their ids unique.
        self._updates: dict[FrameType, Group | None] = {}
        self._busy = False
        arguments, keywords = tree_map(
            lambda x: Tensor(x) if isinstance(x, np.ndarray) else x, (list(arguments), dict(keywords))
        )
        self.arguments = [self._find_all(tree) for tree in (*arguments, *keywords.values())]
        with using(observers=(self,), recording=True, scope=None), restoring():
            result = function(*arguments, **keywords)
            results = keyed_tensors(result)
            self.keys, self.outputs = [key for key, _ in results], [self._find(tensor) for _, tensor in results]
        self._updates.clear()
        if not self.outputs:
            raise TypeError(f"{operation}: the call returned {type(result).__name__}, with no Tensor. Return one")

    def _find_all(self, tree: Any) -> list[int]:
        return [self._find(leaf) for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)]

    def _known(self, tensor: Tensor) -> int | None:
        """A detached tensor has no node, but is known by its array."""
        array = id(tensor._value)
        return self._positions.get((array, id(tensor._node)), self._positions.get((array, 0)))

    def _find(self, tensor: Tensor) -> int:
        position = self._known(tensor)
        return self._append(Value(tensor, tensor._value, tensor._node)) if position is None else position

    def _append(self, value: Value) -> int:
        position = self._positions[id(value.array), id(value.node)] = len(self.values)
        self._positions.setdefault((id(value.array), 0), position)
        self.values.append(value)
        return position

    def before_call(self, call: tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]) -> None:
        mode, (function, args, kwargs) = current_mode(), call
        if mode.scope is not None and mode.trace is None and not self._busy:
            items = [item for x in (*args, *kwargs.values()) for item in (x if type(x) in (list, tuple) else [x])]
            operands = tuple([self._find(item) for item in items if isinstance(item, Tensor)])
            self._scopes.append(mode.scope)
            shown = settings.of_call(function, args, kwargs) if mode.scope[1] == "composite" else ""
            self.calls[id(mode.scope)] = shown, operands

    def _update(self, scope: Scope | None) -> Group | None:
        """These calls open no scope, so they are looked for on the stack."""
        while scope is not None and scope[0] is not None:
            scope = scope[0]
        if scope is not None and scope[1] == "module":
            return None
        frame, found = inspect.currentframe(), None
        while frame is not None and frame.f_code is not Recording.__init__.__code__:
            if frame.f_code.co_name in _UPDATES:
                if frame not in self._updates:
                    box = self._updates[frame] = _update_box(frame)
                    if box is not None and box.title == "backward":
                        box.operands = tuple(self._find_all(frame.f_locals.get(frame.f_code.co_varnames[0])))
                found = self._updates[frame] or found
            frame = frame.f_back
        return found

    def __call__(self, op: Primitive, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Any) -> Any:
        if self._busy:  # A loop's kernel, or a user's own, may apply primitives. They are not part of the graph.
            return proceed(*inputs)
        positions, scope = [self._find(tensor) for tensor in inputs], current_mode().scope
        self._busy, start = True, time.perf_counter()
        try:
            result = proceed(*inputs)
        finally:
            self._busy = False
        seconds = time.perf_counter() - start
        site = getattr(result._node, "site", None) or user_site()
        step = Step(op, attributes, positions, scope, self._update(scope), site, seconds)
        self._append(Value(result, result._value, result._node, step))
        return result


def _update_box(frame: FrameType) -> Group | None:
    code = frame.f_code
    if code.co_name == "step":
        owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        return Group(None, "update", f"{type(owner).__name__}.step") if isinstance(owner, Optimizer) else None
    is_ours = frame.f_globals.get("__name__", "").startswith("tinygrad_de.")
    return Group(None, "update", code.co_name) if is_ours else None
