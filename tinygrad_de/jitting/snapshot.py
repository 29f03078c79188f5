"""Finding the Python state that a function can see.

The walk starts at the arguments and the function. It follows closures, globals, containers, and those attributes whose
names appear in code that it has reached, until no new name turns up.
"""

from __future__ import annotations

import array
import builtins
import ctypes
import functools
import io
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, MappingView
from contextvars import ContextVar
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.jitting.holders import (
    ABSENT,
    Attributes,
    Box,
    Cell,
    Contents,
    Entries,
    Fields,
    Globals,
    Holder,
    Items,
    Keys,
    Place,
    Whole,
    referent,
)
from tinygrad_de.jitting.origins import (
    PACKAGE,
    functions_in,
    mentions,
    names_in,
    names_of_methods,
    origin,
    origin_of_class,
)
from tinygrad_de.jitting.randomness import generator_at
from tinygrad_de.jitting.values import FLOATS, Opaque, all_atoms, is_atom
from tinygrad_de.ops import Primitive
from tinygrad_de.programs.trees import MAX_DEPTH

MAX_PLACES = 100_000
LONG = 64
CONTAINERS = (list, tuple, deque, dict, MappingProxyType, set, frozenset, bytearray, array.array)

# Code that uses one of these can read attributes that it does not name.
_REFLECTION = {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "asdict", "astuple"}
_NOT_IN_A_STEP = {"__init__", "__new__", "__post_init__", "__init_subclass__", "__repr__", "__del__", "__setstate__"}
_LOOKUPS = ("__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__contains__")
_BOXES: dict[Any, Callable[[Any], Any]] = {
    ContextVar: lambda variable: variable.get(ABSENT),
    threading.Event: threading.Event.is_set,
    ctypes._SimpleCData: lambda number: number.value,
    MappingView: tuple,
}


def is_record(value: Any) -> bool:
    """Whether an object stands for its contents, so that another with equal contents will do."""
    kind: Any = type(value)
    if hasattr(kind, "__dataclass_params__"):
        return kind.__dataclass_params__.eq and not callable(value)
    return issubclass(kind, (*CONTAINERS, SimpleNamespace, MethodType))


class Roots(Holder):
    """What the walk starts from. Its entries are the parameters of the generated function, or constants."""

    def __init__(self, **entries: Any) -> None:
        self.target, self.saved = entries, dict(entries)

    def fetch(self, source: Any, opened: Any, key: Any) -> str:
        return str(key if key in ("args", "kwargs") else source.constant(self.saved[key]))


class Snapshot:
    """All that a call can see, as it is now.

    Attributes:
        entries: Holders and places, each after the one that leads to it.
        names: The attributes that reached code mentions, and `variables` its globals.
    """

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, pure: bool, ignored: Collection[int] = ()
    ) -> None:
        """A `pure` function is not looked into, only its arguments. Nor are objects whose ids are `ignored`."""
        self.roots = Roots(args=args, kwargs=kwargs, function=function)
        self.entries: list[Holder | Place] = []
        self.names: set[str] = {"__wrapped__"}
        self.variables: set[str] = set()
        self._ignored = ignored
        self._seen: dict[tuple[int, bool], Place] = {}
        self._waiting: deque[Place] = deque()
        self._unfinished: dict[int, Attributes] = {}
        self._globals: set[tuple[int, str]] = set()
        self._reflective = False
        home = str(getattr(function, "__module__", "")).partition(".")[0]
        self._home = "" if home in sys.stdlib_module_names else home
        for key in ("args", "kwargs") if pure else ("args", "kwargs", "function"):
            path = key if key != "function" else str(getattr(function, "__name__", type(function).__name__))
            self._add(Place(self.roots, key, self.roots.saved[key], path, key != "function", 0, 0))
            while self._waiting:
                while self._waiting:
                    self._visit(self._waiting.popleft())
                for holder in list(self._unfinished.values()):
                    self._follow_attributes(holder)

    @property
    def places(self) -> list[Place]:
        return [entry for entry in self.entries if type(entry) is Place]

    @property
    def holders(self) -> list[Holder]:
        return [entry for entry in self.entries if isinstance(entry, Holder)]

    def changed(self) -> list[Holder]:
        return [holder for holder in self.holders if holder.changes()]

    def restore(self) -> None:
        for holder in reversed(self.holders):
            holder.restore()

    def _add(self, place: Place) -> None:
        if len(self.entries) > MAX_PLACES:
            raise TraceError(
                f"td.jit: the function can reach more than {MAX_PLACES} Python values, such as {place.path}, and "
                "would check them all on each call. Keep a data set in one tensor, or pass the part that is needed"
            )
        self.entries.append(place)
        self._waiting.append(place)

    def _hold(self, holder: Holder, keys: Iterable[Any] | None = None) -> None:
        self.entries.append(holder)
        self._add_places(holder, holder.saved if keys is None else keys)

    def _add_places(self, holder: Holder, keys: Iterable[Any]) -> None:
        above = holder.place
        plain = is_record(above.value) and holder.target is above.value and type(above.value) is not MethodType
        passed, owner = (
            above.passed and plain and not isinstance(holder, Keys),
            above.owner if plain else id(above.value),
        )
        if plain and above.passed and above.depth > MAX_DEPTH:
            raise ValueError(f"td.jit: the arguments are nested more than {MAX_DEPTH} deep. Flatten them")
        for key in keys:
            path = self._argument_name(above, key) if above.depth == 0 and passed else holder.path(key)
            path = path if len(path) < 200 else "..." + path[-150:]
            self._add(Place(holder, key, holder.saved[key], path, passed, owner, above.depth + 1))

    def _argument_name(self, above: Place, key: Any) -> str:
        function = self.roots.saved["function"]
        if above.key == "args":
            code = getattr(function, "__code__", None)
            names = code.co_varnames[isinstance(function, MethodType) : code.co_argcount] if code else ()
            key = names[key] if key < len(names) else key
        return f"argument {key}"

    def _visit(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if value is ABSENT or kind is CodeType or id(value) in self._ignored:
            return
        if is_atom(value) and not (kind is tuple and len(value) <= LONG and FLOATS.intersection(map(type, value))):
            return
        if kind is weakref.ref or kind in weakref.ProxyTypes:
            self._hold(Box(value, place, referent))
            return
        is_data = isinstance(value, Tensor | np.ndarray)
        if kind is not tuple:
            first = self._seen.setdefault((id(value), is_data and place.passed), place)
            if first is not place:
                place.first = first
                if isinstance(value, type):
                    self._visit_class(value, place, _NOT_IN_A_STEP)
                return
        if isinstance(value, Tensor) or (is_data and place.passed and value.dtype.kind in "biufc"):
            return
        if is_data:
            self._hold(Contents(value, place), ())
            if value.dtype == object and not all_atoms(value.ravel()):
                self._hold(Box(value, place, lambda objects: tuple(objects.flat)))
            if kind is not np.ndarray and isinstance(value, np.ma.MaskedArray):
                self._hold(Box(value, place, np.ma.getmask))
        elif isinstance(value, CONTAINERS):
            self._visit_container(value, place)
        elif take := next((take for box, take in _BOXES.items() if issubclass(kind, box)), None):
            self._hold(Box(value, place, take))
        else:
            self._visit_object(value, place)

    def _visit_container(self, value: Any, place: Place) -> None:
        is_dict = isinstance(value, dict | MappingProxyType)
        if not (is_dict or isinstance(value, list | tuple | deque)) or (
            len(value) > LONG and all_atoms(value) and (not is_dict or all_atoms(value.values()))
        ):
            self._hold(Whole(value, place), ())
        elif is_dict:
            self._hold(Keys(value, place))
            self._hold(Entries(value, place))
        else:
            self._hold(Items(value, place))
        if type(value) not in CONTAINERS:
            self._visit_instance(value, place)

    def _visit_object(self, value: Any, place: Place) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._visit_function(value, place)
        elif kind is MethodType:
            self._hold(Fields(value, place, ["__func__", "__self__"]))
        elif kind is BuiltinFunctionType:
            if not isinstance(value.__self__, ModuleType | type | None):
                self._hold(Fields(value, place, ["__self__"]))
        elif issubclass(kind, functools.partial):
            self._hold(Fields(value, place, ["func", "args", "keywords"]))
        elif issubclass(kind, Opaque):
            self._hold(Fields(value, place, ["__wrapped__"]))
        elif issubclass(kind, staticmethod | classmethod | property | functools.cached_property):
            self._hold_constants(place, functions_in(value))
        elif issubclass(kind, ModuleType):
            self.variables.add(value.__name__.rpartition(".")[2])
            if origin(vars(value), self._home) == "user":
                self._hold_attributes(value, place, ())
        elif issubclass(kind, type):
            self._visit_class(value, place, _NOT_IN_A_STEP)
        elif generator := generator_at(place):
            self._hold(generator, ())
        elif kind is not Primitive:
            self._visit_instance(value, place)

    def _visit_function(self, function: FunctionType, place: Place) -> None:
        code, written_by = function.__code__, origin(function.__globals__, self._home)
        found = mentions(code)
        self.names |= found.attributes
        parts = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
        self._hold(Fields(function, place, ["__code__"] * (written_by == "user") + parts))
        for index, name in enumerate(code.co_freevars):
            if name != "__class__":
                self._hold(Cell(place, index))
        if vars(function):
            self._hold_attributes(function, place, ())
        if written_by != "user":
            return
        self.variables.update(found.variables)
        words, table = {*found.variables, *found.attributes}, function.__globals__
        self._reflective |= bool(_REFLECTION & words)
        if words & {"environ", "getenv"}:
            self._hold(
                Globals(os.environ, place, sorted(x for x in found.attributes if x.isupper() or x in os.environ))
            )
        variables = sorted(words) if "globals" in found.variables else found.variables
        names = [name for name in variables if (id(table), name) not in self._globals]
        self._globals.update((id(table), name) for name in names)
        self._hold(Globals(table, place, [n for n in names if n in table or not hasattr(builtins, n)]))
        self._hold_constants(place, filter(None, map(sys.modules.get, found.imports)))

    def _hold_constants(self, place: Place, values: Iterable[Any]) -> None:
        for value in values:
            self._add(Place(Roots(constant=value), "constant", value, value.__name__, False, 0, place.depth + 1))

    def _visit_class(self, kind: type, place: Place, names: Collection[str]) -> None:
        for base in kind.__mro__:
            if origin_of_class(base, self._home) == "user":
                special = [name for name, member in vars(base).items() if name[:2] == "__" and callable(member)]
                self._hold_attributes(base, place, {*special} - _NOT_IN_A_STEP | {*names})

    def _visit_instance(self, value: Any, place: Place) -> None:
        kind = type(value)
        bases = {base: origin_of_class(base, self._home) for base in kind.__mro__}
        may_have_dict = kind.__dictoffset__ or issubclass(kind, threading.local)
        has_dict = type(getattr(value, "__dict__", None) if may_have_dict else None) is dict
        attributes = vars(value) if has_dict else {}
        names: set[str] = set()
        for base, written_by in bases.items():
            if written_by == "package":
                names |= names_of_methods(base)
            elif written_by == "library":
                members = vars(base)
                names |= names_in(members.get(name) for name in _LOOKUPS)
                names |= names_in(member for member in members.values() if type(member) is property)
        self._visit_class(kind, place, names - _NOT_IN_A_STEP)
        if bases[kind] == "library" and hasattr(kind, "__array__") and _converts(value):
            self._hold(Contents(value, place), ())
            return
        if bases[kind] == "package" or (bases[kind] == "library" and hasattr(kind, "__getattr__")):
            names.update(attributes)
        elif "package" in bases.values():  # `parameters()` finds these without naming them.
            names.update(name for name, member in attributes.items() if _holds_layers(member))
        if has_dict:
            self._hold_attributes(value, place, names)
        slots = [
            name
            for base in bases
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member) is MemberDescriptorType and getattr(kind, name) is member
        ]
        if slots:
            self._hold(Fields(value, place, slots))

    def _hold_attributes(self, target: Any, place: Place, names: Iterable[str]) -> None:
        if id(target) not in self._unfinished:
            self._unfinished[id(target)] = holder = Attributes(target, place)
            self.entries.append(holder)
        self._unfinished[id(target)].names.update(names)

    def _follow_attributes(self, holder: Attributes) -> None:
        found = [
            name
            for name in holder.saved
            if name not in holder.watched
            and (
                name in holder.names
                or (name in self.names and (name not in _NOT_IN_A_STEP or name == "__init__"))
                or (self._reflective and not str(name).startswith("__") and name != "_abc_impl")
            )
        ]
        holder.watched.update(found)
        self._add_places(holder, found)

    def iterators(self) -> Iterator[Place]:
        """The places of iterators whose position cannot be seen, if reachable code calls `next`."""
        for place in self.places if "next" in self.variables or "__next__" in self.names else ():
            kind = type(place.value)
            hidden = hasattr(kind, "__next__") and type(kind.__next__) is not FunctionType
            if hidden and not issubclass(kind, io.IOBase):
                yield place


def _holds_layers(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Tensor):
        return type(value) is not Tensor
    if isinstance(value, list | tuple | deque | dict):
        items = value.values() if isinstance(value, dict) else value
        return depth < 8 and not all_atoms(items) and any(_holds_layers(item, depth + 1) for item in items)
    return callable(value) and any(str(base.__module__).startswith(PACKAGE + ".") for base in type(value).__mro__)


def _converts(value: Any) -> bool:
    try:
        np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # Another library's array, on a device or in a graph.
        return False
    return True
