"""Nested lists, tuples and dicts of values, taken apart and put together again."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

MAX_DEPTH = 100

Structure: TypeAlias = "tuple[type, tuple[Any, ...], tuple[Structure, ...]] | None"
"""A container's type, its keys and its children's structures, or None for a leaf. It can be hashed and compared."""


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Split into leaves and structure. Anything but a list, tuple, named tuple or dict is a leaf, None included.

    >>> leaves, structure = flatten({"a": 1, "b": (2, 3)})
    >>> unflatten(structure, [10 * leaf for leaf in leaves])
    {'a': 10, 'b': (20, 30)}
    """
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves, 0)


def _collect(tree: Any, leaves: list[Any], depth: int) -> Structure:
    kind = type(tree)
    is_dict = kind is dict or (isinstance(tree, dict) and kind.__name__ == "OrderedDict")
    if not (is_dict or kind is list or kind is tuple or (isinstance(tree, tuple) and hasattr(tree, "_fields"))):
        leaves.append(tree)
        return None
    if depth >= MAX_DEPTH:
        raise ValueError(f"containers are nested more than {MAX_DEPTH} deep, or contain themselves. Flatten them")
    children = tuple([_collect(child, leaves, depth + 1) for child in (tree.values() if is_dict else tree)])
    return kind, tuple(tree) if is_dict else (), children


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_build(child, leaves) for child in children]
    if issubclass(kind, dict):
        return kind(zip(keys, items))
    return kind(items) if kind is list or kind is tuple else kind(*items)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))
