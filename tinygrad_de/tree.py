"""Functions over nested lists, tuples and dicts of tensors, under JAX's names."""

from collections.abc import Callable
from typing import Any

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.programs import trees
from tinygrad_de.programs.leaves import Layout

__all__ = ["leaves", "map"]


def leaves(tree: Any) -> list[Any]:
    """All that the containers hold, in order. None counts as an empty container.

    >>> leaves({"w": 1, "rest": (2, None)})
    [1, 2]
    """
    return [leaf for leaf in trees.flatten(tree)[0] if leaf is not None]


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """The same containers, holding `function(leaf, *leaves in the same place of the others)`.

    >>> map(lambda weight, gradient: weight - gradient, {"w": 3, "b": (2, None)}, {"b": (1, None), "w": 1})
    {'w': 2, 'b': (1, None)}
    """
    found, structure = trees.flatten(tree)
    layout = Layout(structure, tuple([None if leaf is None else Tensor for leaf in found]))
    columns = [
        layout.match(other, f"tree.map: tree {number}, to match the first,") for number, other in enumerate(others, 2)
    ]
    return layout.fill([function(*row) for row in zip(leaves(tree), *columns)])
