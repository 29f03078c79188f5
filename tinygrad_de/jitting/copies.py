"""Private copies of the objects that lead to some values, with others in those values' place.

A function can then be traced on stand-ins, while its real state stays as other threads expect it.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from tinygrad_de.cpython import is_immutable_class
from tinygrad_de.watching.ledger import referent
from tinygrad_de.watching.places import Attributes, Field
from tinygrad_de.watching.values import ABSENT, MAPPINGS, SEQUENCES, built_in_base, parts_of, refill

_COPYABLE = (object, SimpleNamespace, ModuleType, *MAPPINGS[:2], *SEQUENCES, defaultdict)


class Copier:
    """`copier(value)` is the value itself, or its copy if it leads to something that is replaced.

    Args:
        links: Pairs of an object and one that it holds.
        by_place: By the id of an owner and a key, what goes there.
        by_id: By the id of an object, what goes wherever it is.
        changed: The ids of objects to copy in any case.
        added: By the id of an object, attributes that its class holds, and that its copy must hold itself.
    """

    def __init__(
        self,
        links: Iterable[tuple[Any, Any]],
        by_place: Mapping[tuple[int, Any], Any],
        by_id: Mapping[int, Any],
        changed: Iterable[int] = (),
        added: Mapping[int, Mapping[str, Any]] | None = None,
    ) -> None:
        holders = defaultdict(list)
        for owner, value in links:
            holders[id(value)].append(id(owner))
        self._by_place, self._added, self._copies = by_place, added or {}, dict(by_id)
        self._affected: set[int] = set()
        waiting = [*by_id, *changed, *[owner for owner, _ in by_place]]
        while waiting:
            if (key := waiting.pop()) not in self._affected:
                self._affected.add(key)
                waiting += holders[key]

    def __call__(self, value: Any) -> Any:
        if id(value) in self._affected and id(value) not in self._copies:
            self._copies.setdefault(id(value), self._copy(value))
        return self._copies.get(id(value), value)

    def _at(self, owner: Any, key: Any, value: Any) -> Any:
        found = self._by_place.get((id(owner), key), ABSENT) if type(value) is not dict else ABSENT
        return self(value) if found is ABSENT else found

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is CellType:
            cell = self._copies[id(value)] = CellType()
            cell.cell_contents = self._at(value, "cell_contents", value.cell_contents)
            return cell
        if kind is MethodType:
            return MethodType(self(value.__func__), self(value.__self__))
        if kind is functools.partial:
            return functools.partial(self(value.func), *self(value.args), **self(value.keywords))
        if kind is weakref.ref or kind in weakref.ProxyTypes:
            return (weakref.ref if kind is weakref.ref else weakref.proxy)(self(referent(value)))
        if hasattr(kind, "rewrapped"):
            return value.rewrapped(self(value.__wrapped__))
        base: Any = next(base for base in kind.__mro__ if is_immutable_class(base))
        return self._instance(value, base) if base in _COPYABLE and not hasattr(kind, "__del__") else value

    def _function(self, function: FunctionType) -> FunctionType:
        cells = function.__closure__ or ()
        self._affected.update(id(x) for x in cells if id(Field.get(x, "cell_contents")) in self._affected)
        copy = FunctionType(function.__code__, self(function.__globals__), closure=tuple(map(self, cells)))
        copy = self._copies.setdefault(id(function), copy)  # Its globals may have led back to it.
        copy.__defaults__, copy.__kwdefaults__ = self(function.__defaults__), self(function.__kwdefaults__)
        copy.__name__, copy.__module__, copy.__dict__ = function.__name__, function.__module__, self(vars(function))
        return copy  # type: ignore[no-any-return]

    def _instance(self, value: Any, base: Any) -> Any:
        kind = type(value)
        if base is tuple:
            return tuple.__new__(kind, self._parts(value))
        copy = self._copies[id(value)] = base.__new__(kind)
        if built_in_base(value):
            refill(copy, self._parts(value))
        slots = [x for base in kind.__mro__ for x in vars(base).values() if type(x) is MemberDescriptorType]
        for slot in slots:
            if slot.__name__[:2] != "__" and (held := Field.get(value, slot.__name__)) is not ABSENT:
                slot.__set__(copy, self._at(value, slot.__name__, held))
        if type(table := Attributes.get(value, None)) is dict:
            own = self._copies[id(table)] = Attributes.get(copy, None)
            own.update({name: self._at(table, name, held) for name, held in table.items()})
            for name, held in self._added.get(id(value), {}).items():
                if (new := self._at(kind, name, held)) is not held:
                    own[name] = MethodType(new, copy) if type(new) is FunctionType else new
        return copy

    def _parts(self, container: Any) -> list[Any]:
        parts = parts_of(container)
        if built_in_base(container) not in MAPPINGS:
            return [self._at(container, position, part) for position, part in enumerate(parts)]
        keys, values = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        return [*map(self, keys), *[self._at(container, key, value) for key, value in zip(keys, values)]]
