"""The tensors in nested arguments and results, and small operations that several transforms apply to them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.engine.dispatch import SCALARS, apply, promote, scalar
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, as_tensor, node_of, read, wrap
from tinygrad_de.engine.tracing import StandIn
from tinygrad_de.ops import Shape
from tinygrad_de.ops.elementwise import IDENTITY
from tinygrad_de.ops.movement import BROADCAST, TRANSPOSE
from tinygrad_de.programs.trees import Structure, flatten, unflatten

ARRAYS = (Tensor, np.ndarray)
NUMERIC = (*ARRAYS, *SCALARS)


class Layout(NamedTuple):
    """A nested container with its tensors taken out. `leaves` holds the class `Tensor` in each one's place."""

    structure: Structure
    leaves: tuple[Any, ...]

    def fill(self, tensors: Iterable[Any]) -> Any:
        remaining = iter(tensors)
        return unflatten(self.structure, [next(remaining) if leaf is Tensor else leaf for leaf in self.leaves])

    def match(self, tree: Any, what: str, spread: Any = ()) -> list[Any]:
        """What another container of this structure holds in the tensors' places.

        A value whose type is in `spread` may stand for a whole container. `what` names `tree` in the error.
        """
        found = _match(tree, self.structure, what, spread)
        return [item for item, leaf in zip(found, self.leaves) if leaf is Tensor]


def _match(tree: Any, structure: Structure, what: str, spread: Any) -> list[Any]:
    if structure is None:
        return [tree]
    kind, keys, children = structure
    if isinstance(tree, spread):
        items = [tree] * len(children)
    elif issubclass(kind, dict) and isinstance(tree, dict) and set(tree) == set(keys):
        items = [tree[key] for key in keys]
    elif not issubclass(kind, dict) and isinstance(tree, list | tuple) and len(tree) == len(children):
        items = list(tree)
    else:
        expected = f"a dict with keys {list(keys)}" if keys else f"a {kind.__name__} of {len(children)}"
        size = f" of {len(tree)}" if isinstance(tree, list | tuple) else ""
        got = f"a dict with keys {list(tree)}" if isinstance(tree, dict) else f"a {type(tree).__name__}{size}"
        raise ValueError(f"{what} should be {expected}, got {got}")
    return [leaf for item, child in zip(items, children) for leaf in _match(item, child, what, spread)]


def split(tree: Any, kinds: Any = NUMERIC) -> tuple[list[Tensor], Layout]:
    """Take the leaves of the given types out of a nested container, as Tensors."""
    leaves, structure = flatten(tree)
    layout = Layout(structure, tuple([Tensor if isinstance(leaf, kinds) else leaf for leaf in leaves]))
    return [operand(leaf) for leaf in leaves if isinstance(leaf, kinds)], layout


def split_numeric(tree: Any, what: str) -> tuple[list[Tensor], Layout]:
    """As `split`, for a container that may hold only tensors, arrays, numbers and None."""
    tensors, layout = split(tree)
    for leaf in layout.leaves:
        if leaf is not Tensor and leaf is not None:
            raise TypeError(f"{what} must be tensors, or lists, tuples and dicts of them, got a {type(leaf).__name__}")
    return tensors, layout


def operand(value: Any) -> Tensor:
    return promote(value)[0] if isinstance(value, StandIn) else as_tensor(value)  # type: ignore[arg-type]


def untracked(x: Tensor) -> Tensor:
    """`x` without its graph. Unlike `detach`, this lets gradients through if a trace is replayed on tracked inputs."""
    return wrap(read(x))


def assignable(x: Tensor) -> Tensor:
    """`x` for a user's function, which may assign to its items: another Tensor, and no leaf. It adds no step."""
    value, node = read(x), node_of(x)
    if node is None or not node.tracked:
        return wrap(value)
    return wrap(value, Node(IDENTITY, (node,), (value,), value, {}, current_mode().scope))


def zeros(like: Any, shape: Shape | None = None) -> Tensor:
    """Zeros with the dtype and device of a Tensor or symbol."""
    return apply(BROADCAST, scalar(0, like.dtype, like.device), shape=like.shape if shape is None else shape)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return x if source == destination else apply(TRANSPOSE, x, axes=tuple(axes))
