"""Watching Python code run, to learn which outside state it reads and changes, and to refuse what cannot be repeated.

`session` receives the interpreter's events, and `frames` follows each instruction. They report to a `Watcher`, which
is a `ledger` of `places` that can do a `lookup`. `purity` says which code may be trusted. They load on first use.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

_CONTAINERS = (list, tuple, dict, deque, set, frozenset)


def sift(owner: object, test: Callable[[Any], bool]) -> dict[str, Any]:
    """The attributes of an object that pass a test. Of the others, a watcher notes only that they do not."""
    return {name: value for name, value in vars(owner).items() if test(value)}


def holds(kind: type, value: Any) -> bool:
    """A test for `sift`: whether a value is of a kind, or is a container with one at any depth."""
    if not isinstance(value, _CONTAINERS):
        return isinstance(value, kind)
    if not value:
        return False
    waiting, seen = [value], {id(value)}
    while waiting:
        container = waiting.pop()
        items = container.values() if isinstance(container, dict) else container
        for item in () if {int, float, str}.issuperset(map(type, items)) else items:
            if isinstance(item, kind):
                return True
            if isinstance(item, _CONTAINERS) and id(item) not in seen:
                seen.add(id(item))
                waiting.append(item)
    return False
