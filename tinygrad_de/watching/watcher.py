"""What one run of Python code has read and changed outside itself.

An object is *outside* if it was found at a place that the code read. The code can do three things with one: take an
attribute or an item, which is another place; keep it in a variable; or hand it to something that cannot be watched.
That last is to *use* it, and counts as reading all that C code could see in it.
"""

from __future__ import annotations

import builtins
import functools
import io
import math
import operator
import sys
import weakref
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tinygrad_de.cpython import is_immutable_class, reachable
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.watching import purity
from tinygrad_de.watching.ledger import IGNORED, UNKNOWN, is_opened, referent
from tinygrad_de.watching.lookup import Lookup
from tinygrad_de.watching.places import Attributes, Cached, Contents, Field, Member, Query
from tinygrad_de.watching.purity import PACKAGE, Trust, trust_of
from tinygrad_de.watching.values import PLAIN, built_in_base, parts_of

_INERT = IGNORED | {Tensor}
_CACHED_FUNCTION = type(functools.cache(len))
_PROTOCOLS = ("__len__", "__getitem__", "__float__", "__index__", "__iter__", "__bool__")


class Watcher(Lookup):
    """Knows what it means to use each kind of object."""

    def use(self, value: Any) -> None:
        """Hand a value to code that cannot be watched."""
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if type(value) not in _INERT and id(value) not in self._used:
                if id(value) in self.found:
                    self._used[id(value)] = value
                waiting += self._seen_in(value)
        for name in self._later_names:
            self.any_attribute(name, "read")

    def look_through(self, value: Any) -> Any:
        """As `used`, for code that only takes the items out of a container, as a loop does."""
        if type(value) in (dict, list, set) and id(value) in self.found:
            return self.used(*self.read_whole(value, may_change=False))
        return self.used(value)

    def _seen_in(self, value: Any) -> list[Any]:
        """Note the use of one object, and return those that are used along with it."""
        kind = type(value)
        if kind is MethodType:
            function, owner = self.read(Field, value, "__func__"), self.read(Field, value, "__self__")
            if id(owner) in self.found and not purity.is_watched(function):
                self.check_pure(function, owner if id(value) not in self.found else value)
            return [owner] if id(owner) not in self.found and type(function) is not FunctionType else [function, owner]
        if kind is super:
            return [value.__self__, *value.__self_class__.__mro__]
        if issubclass(kind, type | ModuleType):
            if issubclass(kind, ModuleType):
                self.root(value, value.__name__)
            else:
                self.know_class(value)
            if id(value) in self.found and (issubclass(kind, ModuleType) or not is_immutable_class(value)):
                self._used[id(value)] = value
                self._exposed.append(value)
            return []
        if callable(value) and type(Member.get(kind, "__call__")) is not FunctionType:
            parts = self._seen_in_function(value)
            if parts is not None:
                return parts
        if id(value) not in self.found:
            return [] if issubclass(kind, Tensor) else [kind]
        return self._seen_in_object(value)

    def _seen_in_function(self, function: Any) -> list[Any] | None:
        kind, owner = type(function), purity.bound_object(function)
        if owner is not None:
            if id(function) in self.found:
                self.read(Field, function, "__self__")
            if id(owner) in self.found and function.__name__ in ("append", "extend") and built_in_base(owner):
                self.may_append(owner, 1 if function.__name__ == "append" else math.inf)
                return []
            if id(owner) in self.found or issubclass(type(owner), type):
                is_named = id(function) in self.found or issubclass(type(owner), type)
                self.check_pure(function, function if is_named else owner)
            return [] if function.__name__ in purity.ONLY_OUTPUT else [owner]
        if hasattr(function, "__objclass__"):  # A method of no object yet. It is judged when it gets one.
            return []
        if any(function is reader for reader in (getattr, hasattr, setattr, vars)):
            self.reads_later([UNKNOWN])
        if kind is operator.attrgetter or kind is operator.methodcaller:
            self.reads_later([name for name in reachable([function], lambda _: False) if type(name) is str])
        if issubclass(kind, functools.partial):
            return [self.read(Field, function, name) for name in ("func", "args", "keywords")]
        if issubclass(kind, weakref.ref) or kind in weakref.ProxyTypes:
            return [self.read(Query, function, referent)]
        if purity.is_watched(function):
            if id(function) in self.found and vars(function):
                self._exposed.append(function)
            return []
        results = self.read_cache(function) if kind is _CACHED_FUNCTION else []
        if not str(getattr(function, "__module__", "")).startswith(PACKAGE) and not hasattr(function, "__wrapped__"):
            self.check_pure(function)
            return []
        # A wrapper from this package, such as `td.grad(f)`, keeps nothing that changes but the function it wraps.
        inner = function
        while hasattr(inner, "__wrapped__") and not purity.is_watched(inner):
            inner = inner.__wrapped__
        if inner is function or (type(inner) is FunctionType and not purity.is_watched(inner)):
            self.check_pure(inner)
            return []
        return [*results, self.attribute(function, "__wrapped__")]

    def read_cache(self, function: Any) -> list[Any]:
        if id(function) not in self.found:
            return []
        place = self._place(Cached, function, None)
        place.read = True
        results = [result for result in place.value if is_opened(result)]
        for result in results:
            self.root(result, f"{place.path}(...)")
        return results

    def check_pure(self, function: Any, culprit: Any = None, is_seeded: bool = False) -> None:
        if reason := purity.impurity(function, is_seeded):
            self.refuse(reason, function if culprit is None else culprit)

    def _seen_in_object(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        if (issubclass(kind, Tensor) and not kind.__dictoffset__) or value is vars(builtins):
            return []
        if kind in weakref.ProxyTypes:
            return [self.read(Query, value, referent)]
        parts: list[Any] = [kind]
        is_array = issubclass(kind, np.ndarray)
        if built_in_base(value) or (is_array and value.dtype == object):
            parts += self.read_whole(value)
        elif is_array or purity.is_foreign_array(kind) or _has_buffer(value):
            self._place(Contents, value, None).read = True
        elif not issubclass(kind, io.IOBase):
            native = [base for base in kind.__mro__ if is_immutable_class(base) and base is not object]
            if any(hasattr(base, "__next__") for base in native):
                self.refuse("iterator", value)
            can_change = native and not any(vars(base).get("__hash__") for base in native)
            if can_change and any(hasattr(native[0], name) for name in _PROTOCOLS):
                self.refuse("unknown", value)
        elif value not in (sys.stdout, sys.stderr) and not value.closed and value.readable():
            self.refuse("iterator", value)
        if built_in_base(value) is not kind and kind is not np.ndarray:
            self._exposed.append(value)
            module = str(kind.__module__)
            if trust_of(module) is Trust.TRUSTED and module.startswith("numpy"):
                parts.append(self.read(Attributes, value))  # NumPy's code is not watched as it reads them.
        return parts


def _has_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except (TypeError, ValueError):
        return False
    return True


class QuickWatcher(Watcher):
    """For a transform that guards nothing and undoes nothing: it only has to find unknown sources.

    This package's layers have none, so they are not followed. The user's layers and functions that they hold are
    counted as outside beforehand.
    """

    follows_own_code = False

    def _seen_in_object(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        found = [] if _is_own_layer(kind) else super()._seen_in_object(value)
        if not _is_layer(kind):
            return found
        for part in reachable([value], lambda x: x is not value and not _is_passed_through(x)):
            kind = type(part)
            if part is not value and kind not in _INERT and (_is_layer(kind) or _runs_python(part)):
                self.root(part, kind.__name__)
                if not _is_own_layer(kind):
                    found.append(part)
        return found


@functools.lru_cache(maxsize=512)
def _is_layer(kind: Any) -> bool:
    return not issubclass(kind, Tensor) and any(trust_of(base.__module__) is Trust.OWN for base in kind.__mro__)


def _is_own_layer(kind: Any) -> bool:
    return _is_layer(kind) and trust_of(kind.__module__) is Trust.OWN


def _is_passed_through(value: Any) -> bool:
    """Whether a part of a layer is one of this package's layers too, or a container that may hold some."""
    if type(value) in (list, tuple, dict):
        return not PLAIN.issuperset(map(type, parts_of(value)))
    return _is_own_layer(type(value))


def _runs_python(value: Any) -> bool:
    if not callable(value):
        return False
    is_wrapper = type(value) in (MethodType, functools.partial) or hasattr(value, "__wrapped__")
    return is_wrapper or purity.is_watched(value) or purity.is_watched(Member.get(type(value), "__call__"))
