"""The user's own names: of the variables that hold models and tensors, and the keys of results."""

from __future__ import annotations

import inspect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn.module import Module
from tinygrad_de.programs.trees import flatten

_DEEPEST, _MOST_ITEMS = 2, 2000
"""How far a variable is searched."""
_CALLERS = 2
"""The call may stand in a comprehension or a small helper, whose own caller has the variables."""


class Path(NamedTuple):
    """A variable, what it holds, and the rest of the way to something inside that, as in ".layers.0"."""

    variable: str
    holder: Any
    rest: str


def keyed_tensors(tree: Any) -> list[tuple[str, Tensor]]:
    """The tensors of a tree. Those that lie in a dict or a named tuple come with their path, as in "losses.real"."""

    def walk(item: Any, path: tuple[str, ...], is_keyed: bool) -> Iterator[tuple[str, Tensor]]:
        if isinstance(item, Tensor):
            yield ".".join(path) if is_keyed else "", item
        elif isinstance(item, dict | list | tuple):
            keys = list(item) if isinstance(item, dict) else getattr(item, "_fields", None)
            places = range(len(item)) if keys is None else keys
            for key, child in zip(places, item.values() if isinstance(item, dict) else item):
                is_outer_list = keys is None and not is_keyed and len(item) == 1
                yield from walk(child, path if is_outer_list else (*path, str(key)), is_keyed or keys is not None)

    flatten(tree)  # It refuses a tree that contains itself.
    return list(walk(tree, (), False))


def variables(function: Any = None, arguments: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The variables that a function sees, and then those of the code that asks for the drawing."""
    spaces: list[Mapping[str, Any]] = [arguments or {}]
    if inspect.ismethod(function):
        owner = function.__self__
        spaces.append({"self": owner} if isinstance(owner, Module) else getattr(owner, "__dict__", {}))
    with suppress(TypeError, ValueError):  # It is no Python function, or a variable of its closure is not yet set.
        seen = inspect.getclosurevars(inspect.unwrap(function))
        spaces += [seen.nonlocals, seen.globals]
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tinygrad_de."):
        frame = frame.f_back
    for _ in range(_CALLERS):
        if frame is not None:
            spaces += [frame.f_locals, frame.f_globals]
            frame = frame.f_back
    found: dict[str, Any] = {}
    for space in spaces:
        for name, value in list(space.items()):
            if name.isidentifier() and not name.startswith("_") and name != "Out":  # A notebook's past results.
                found.setdefault(name, value)
    return found


def _reach(value: Any, rest: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    kind = type(value)  # Unlike isinstance, this runs no code of the user's.
    if issubclass(kind, Tensor):
        yield rest, value
    elif issubclass(kind, Module):
        for name, member in itertools.chain(value.named_modules(), value.named_parameters()):
            yield f"{rest}.{name}" if name else rest, getattr(member, "__wrapped__", member)
    elif depth < _DEEPEST and not issubclass(kind, type | ModuleType | FunctionType):
        items: Any = ()
        if issubclass(kind, list | tuple):
            items = enumerate(value)
        elif issubclass(kind, dict):
            items = value.items()
        elif not depth and kind.__dictoffset__ and not kind.__module__.startswith("tinygrad_de."):
            items = object.__getattribute__(value, "__dict__").items()
        for key, item in list(itertools.islice(items, _MOST_ITEMS)):
            yield from _reach(item, f"{rest}.{key}", depth + 1)


def find_paths(wanted: Sequence[object], among: Mapping[str, Any]) -> list[Path | None]:
    """How the user would write each module, or the tensor of each node."""
    options: dict[int, list[Path]] = {id(item): [] for item in wanted}
    for variable, holder in among.items():
        with suppress(TypeError, ValueError, AttributeError):  # An unrelated object may be half built.
            for rest, item in _reach(holder):
                options.get(id(item._node if isinstance(item, Tensor) else item), []).append(
                    Path(variable, holder, rest)
                )
    # A list of layers is a better name than the variable of a loop over it, which is left holding the last one.
    all_direct = all(any(not path.rest for path in paths) for paths in options.values() if paths)
    counts = Counter(variable for paths in options.values() for variable in {path.variable for path in paths})

    def cost(path: Path) -> tuple[int, int]:
        return 0 if all_direct else -counts[path.variable], path.rest.count(".")

    return [min(options[id(item)], key=cost, default=None) for item in wanted]
