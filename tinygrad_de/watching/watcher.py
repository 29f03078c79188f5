"""What one run of Python code has read and changed outside itself.

An object is *outside* if it was found at a place that the code read. The code can do three things with one: take an
attribute or an item, which is another place; keep it in a variable; or hand it to something that cannot be watched.
That last is to *use* it, and counts as reading all that C code could see in it.
"""

from __future__ import annotations

import builtins
import functools
import io
import operator
import re
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from tinygrad_de.cpython import is_immutable_class, reachable
from tinygrad_de.engine.modes import Site, user_site
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.watching import purity
from tinygrad_de.watching.places import (
    Attributes,
    Cached,
    Closure,
    Contents,
    Field,
    Item,
    Member,
    Part,
    Place,
    Query,
    Root,
    Sifted,
    Whole,
)
from tinygrad_de.watching.purity import PACKAGE, Trust, trust_in, trust_of
from tinygrad_de.watching.values import (
    ABSENT,
    FLOATS,
    LONG,
    MAPPINGS,
    PLAIN,
    SEQUENCES,
    all_atoms,
    built_in_base,
    is_atom,
    same,
)

MAX_PLACES = 100_000
UNKNOWN: Any = type("Unknown", (), {})()
"""A value that the watcher cannot name. If it is an outside object, then it is one that has been used."""
TENSOR: Any = type("SomeTensor", (), {})()
"""As UNKNOWN, for what tensors' methods and operators give, which is never an outside object."""

_IGNORED = PLAIN | {type(UNKNOWN), type(TENSOR), type(ABSENT), CodeType}
_CACHED_FUNCTION = type(functools.cache(len))
_FIELDS = re.compile(r"\{([\w.]*)")
_SHAPE = ("shape", "ndim", "dtype", "size")
_PROTOCOLS = ("__len__", "__getitem__", "__float__", "__index__", "__iter__", "__bool__")
_FIXES = {
    "random": "draws from {what}, and {purpose} would repeat the same numbers. Use td.random, or draw outside and pass "
    "the numbers as an argument",
    "iterator": "takes items from the iterator {what}, which would advance only while {purpose} traces. Take them "
    "outside, and pass them as an argument",
    "unknown": "uses {what}, and {purpose} cannot tell when that would give another result, as a clock or a file does. "
    "Compute it outside and pass it as an argument, or wrap it in td.primitive",
    "large": "reads more than {limit} Python values, such as {what}, and {purpose} would check them all on each call. "
    "Keep a data set in one tensor, or pass the part that is needed",
}


def is_opened(value: Any) -> bool:
    """Whether a value has places of its own. A short tuple with floats does, so that they can be followed."""
    if type(value) is tuple and len(value) <= LONG and not FLOATS.isdisjoint(map(type, value)):
        return True
    return type(value) not in _IGNORED and not is_atom(value)


def referent(reference: Any) -> Any:
    """The object behind a weak reference or proxy, or None."""
    try:
        return reference.__reduce_ex__.__self__ if type(reference) in weakref.ProxyTypes else reference()
    except ReferenceError:
        return None


def _functions_in(member: Any) -> list[Any]:
    """The functions behind an attribute of a class."""
    kind = type(member)
    if issubclass(kind, staticmethod | classmethod):
        return _functions_in(member.__func__)
    if issubclass(kind, property):
        return [*_functions_in(member.fget), *_functions_in(member.fset)]
    return [member] if kind is FunctionType else []


class Watcher:
    """The places that code has touched, in order. `purpose`, such as "td.jit", appears in errors.

    Attributes:
        found: By id, the place at which each outside object was first read.
        inherited: Each outside object that took an attribute from its class, with that attribute's place.
        has_run: The outside functions whose code has run.
        error: The first refusal. It is raised again at the end, in case the code has caught it.
    """

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self.places: dict[tuple[int, type, Any], Place] = {}
        self.found: dict[int, Place] = {}
        self.inherited: dict[tuple[int, str], tuple[Any, Place]] = {}
        self.has_run: dict[FunctionType, None] = {}
        self.error: TraceError | None = None
        self._used: dict[int, Any] = {}
        self._written: dict[int, list[Place]] = {}  # By the id of a container, its items that were written.
        self._later_names: list[str] = []
        self._exposed: list[Any] = []
        self._names: dict[tuple[str, str], int] = {}  # How many of the exposed objects each name has been tried on.
        self._functions: defaultdict[CodeType, list[FunctionType]] = defaultdict(list)
        self._methods: defaultdict[CodeType, list[tuple[type, str]]] = defaultdict(list)
        self._cells: defaultdict[str, list[tuple[FunctionType, int]]] = defaultdict(list)
        self._classes: set[type] = set()

    def refuse(self, reason: str, culprit: Any) -> NoReturn:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_trace_opcodes]
        frames = [frame for frame in frames if trust_in(frame.f_globals) is Trust.WATCHED]
        sites = dict.fromkeys(str(Site(x.f_code.co_filename, x.f_lineno)) for x in frames[:3] + frames[-1:])
        place = culprit if isinstance(culprit, Place) else self.found.get(id(culprit))
        what = place.path if place is not None else getattr(culprit, "__qualname__", type(culprit).__name__)
        problem = _FIXES[reason].format(what=what, purpose=self.purpose, limit=MAX_PLACES)
        self.error = TraceError(f"{', called from '.join(sites) or user_site()}: the function {problem}")
        raise self.error

    # Places

    def _place(self, kind: type[Place], owner: Any, key: Any) -> Place:
        place = self.places.get((id(owner), kind, key))
        if place is None:
            place = self.places[id(owner), kind, key] = kind(owner, key, self.found[id(owner)])
            if len(self.places) > MAX_PLACES:
                self.refuse("large", place)
        return place

    def root(self, value: Any, name: Any, kind: type[Root] = Root) -> None:
        """Count an object as outside."""
        if (id(value), kind, None) not in self.places:
            self.places[id(value), kind, None] = place = kind(value, name, None)
            self._depend_on(place)
            if kind is not Root:  # The arguments may all be plain.
                self.found[id(value)] = place

    def _depend_on(self, place: Place) -> None:
        place.read, value = True, place.value
        if id(value) in self.found or not is_opened(value):
            return
        self.found[id(value)] = place
        for function in _functions_in(value):
            if function is not value:
                self.root(function, function.__qualname__)
            else:
                self._functions[value.__code__].append(value)
                for index, name in enumerate(value.__code__.co_freevars):
                    self._cells[name].append((value, index))
        if issubclass(type(value), Tensor) and (node := value._node) is not None:
            for hook in (getattr(node, "thawed", None) or node).hooks:
                self.root(function := getattr(hook, "function", None), "a gradient hook")
                self.use(function)

    def read(self, kind: type[Place], owner: Any, key: Any = None) -> Any:
        """The present value of a place. It counts as read unless the code has replaced it."""
        if id(owner) not in self.found:
            return kind.get(owner, key)
        if kind is Item and (id(owner), Whole, None) in self.places:
            self.read_whole(owner)
            return kind.get(owner, key)
        place = self._place(kind, owner, key)
        value = place.now() if place.written else place.value
        if not place.read and same(value, place.value):
            self._depend_on(place)
        return value

    def write(self, kind: type[Place], owner: Any, key: Any = None) -> None:
        """Note a place that is about to change."""
        if id(owner) in self.found and not (kind is Item and (id(owner), Whole, None) in self.places):
            place = self._place(kind, owner, key)
            if kind is Item and not place.written:
                self._written.setdefault(id(owner), []).append(place)
            place.written = True
        elif id(owner) in self.found:
            self.read_whole(owner)

    def _earlier_items(self, table: Any) -> Any:
        """A copy of a container as it was before the code wrote to its items."""
        base = built_in_base(table)
        earlier = dict(base.items(table)) if base in MAPPINGS else list(base.__iter__(table))
        for place in self._written.get(id(table), ()):
            Item.put(earlier, place.key, place.value)
        return earlier

    def whole(self, container: Any) -> Place:
        """The place of all of a container's parts, any of which may now change."""
        whole = self._place(Whole, container, None)
        if not whole.written:
            whole.written = True
            if id(container) in self._written:
                whole.value = Whole.get(self._earlier_items(container), None)
        return whole

    def read_whole(self, container: Any) -> tuple[Any, ...]:
        """Read all the parts that a container had at the start."""
        whole: Any = self.whole(container)
        parts, base = whole.value, built_in_base(container)
        if whole.read:
            return parts  # type: ignore[no-any-return]
        whole.read = True
        if len(parts) > LONG and all_atoms(parts):
            return ()
        half = len(parts) // 2
        for position, value in enumerate(parts):
            by_key = base in MAPPINGS and position >= half and is_atom(parts[position - half])
            if by_key or base in SEQUENCES:
                place = self._place(Item, container, parts[position - half] if by_key else position)
                place.value = value
            else:
                place = self.places[id(container), Part, position] = Part(whole, position)
            self._depend_on(place)
        return parts  # type: ignore[no-any-return]

    def length(self, container: Any) -> int:
        if (id(container), Whole, None) in self.places or id(container) in self._written:
            self.read_whole(container)
        elif type(container) is np.ndarray:
            return (self.read(Field, container, "shape") or (0,))[0]
        else:
            self.read(Query, container, len)
        return len(container)

    def sift(self, owner: Any, test: Callable[[Any], bool]) -> None:
        """Read the attributes of an object that pass a test, and of the others only that they do not."""
        table = self.read(Attributes, owner)
        if id(table) in self.found:
            place = self._place(Sifted, table, test)
            if not place.read:
                place.value, place.read = Sifted.get(self._earlier_items(table), test), True
            for name in Sifted.get(table, test):
                self.use(self.read(Item, table, name))

    def changes(self) -> list[Place]:
        """The places that hold something else now. The changes to a container that was used whole count as one."""
        places = [x for x in self.places.values() if x.written or type(x) is Contents]
        places = [x for x in places if not (type(x) is Item and (id(x.owner), Whole, None) in self.places)]
        return [place for place in places if place.has_changed()]

    def finish(self) -> None:
        """A write that changed nothing would have changed any other value, so it depends on the one that was there."""
        for place in list(self.places.values()):
            if place.written and not place.read and type(place) is not Whole and not place.has_changed():
                self._depend_on(place)

    def restore(self) -> None:
        for place in reversed(self.changes()):
            place.restore()

    # Functions and their variables

    def knows(self, code: CodeType) -> bool:
        return code in self._functions or code in self._methods

    def enter(self, code: CodeType) -> None:
        """Note that some code starts to run. All the functions and methods that have it are read."""
        for kind, name in self._methods.pop(code, ()):
            self.read(Member, kind, name)
        for function in self._functions.get(code, ()):
            if function not in self.has_run:
                self.has_run[function] = None
                if trust_in(function.__globals__) is not Trust.OWN:
                    self.read(Field, function, "__code__")
                    for name in ("__defaults__", "__kwdefaults__"):
                        if getattr(function, name) and is_opened(defaults := self.read(Field, function, name)):
                            self.read_whole(defaults)

    def enter_own(self, code: CodeType, first_argument: Any) -> None:
        """As `enter`, for this package's methods, which go by their names."""
        kind = type(first_argument)
        if id(first_argument) in self.found and getattr(Member.get(kind, code.co_name), "__code__", None) is code:
            self.member(kind, code.co_name)

    def cells_named(self, name: str, value: Any) -> list[Any]:
        """The outside cells that a frame's variable may be. A frame shows only their contents."""
        pairs = [(f, i) for f, i in self._cells.get(name, ()) if Field.get(Closure.get(f, i), "cell_contents") is value]
        return [self.read(Closure, function, index) for function, index in pairs]

    def know_class(self, kind: type) -> None:
        """Python calls some methods by itself, as it does `__call__`. They are recognised by their code."""
        if kind in self._classes or is_immutable_class(kind):
            return
        self._classes.add(kind)
        if id(kind) not in self.found:
            self.root(kind, kind.__name__)
        for base in kind.__mro__:
            if trust_of(base.__module__) not in (Trust.OWN, Trust.TRUSTED) and not is_immutable_class(base):
                for name, member in vars(base).items():
                    for function in _functions_in(member):
                        self._methods[function.__code__].append((kind, name))

    # Attributes and items

    def member(self, kind: type, name: str) -> Any:
        if is_immutable_class(kind):
            return Member.get(kind, name)
        self.know_class(kind)
        return self.read(Member, kind, name)

    def attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`. If that runs Python code, the result is UNKNOWN and the code is watched in its turn."""
        kind = type(owner)
        if owner is UNKNOWN:
            return self.any_attribute("" if name == "__dict__" else name, "read")
        if kind is str and name.startswith("format"):  # A field such as "{0.rate}" reads an attribute.
            self.reads_later([x for field in _FIELDS.findall(owner) for x in field.split(".")[1:]])
        if kind is str:
            return getattr(owner, name, UNKNOWN)
        if kind in _IGNORED:
            return TENSOR if owner is TENSOR else UNKNOWN
        if kind in weakref.ProxyTypes:
            return self.attribute(self.read(Query, owner, referent), name)
        if kind is super:
            order = owner.__self_class__.__mro__
            base = next((x for x in order[order.index(owner.__thisclass__) + 1 :] if name in vars(x)), object)
            return self._bound(self.member(base, name), owner.__self__, owner.__self_class__)
        if issubclass(kind, type) and (member := self.member(owner, name)) is not ABSENT and name[:2] != "__":
            return self._bound(member, None, owner)
        if issubclass(kind, np.ndarray) and name in _SHAPE:
            return self.read(Field, owner, name)
        if issubclass(kind, Tensor) and name == "name":
            return self.read(Query, owner, Tensor.name.fget)  # type: ignore[attr-defined]
        if purity.is_foreign_array(kind) or (issubclass(kind, np.ndarray) and not callable(Member.get(kind, name))):
            if name in purity.DRAWING_METHODS:
                self.refuse("random", owner)
            return self.used(owner)
        if issubclass(kind, type):
            return self._class_special(owner, name)
        return self._instance_attribute(owner, name)

    def _class_special(self, kind: type, name: str) -> Any:
        if name == "__dict__":
            self.open(kind)
        if hasattr(type(Member.get(type(kind), name)), "__set__") or Member.get(kind, name) is ABSENT:
            self.know_class(type(kind))
            return self.used(kind)
        return self._bound(Member.get(kind, name), None, kind)

    def _instance_attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if name == "__dict__":
            return self.read(Attributes, owner) if issubclass(type(Attributes.get(owner, None)), dict) else UNKNOWN
        if issubclass(kind, ModuleType):
            self._meet_module(owner, name)
        member = Member.get(kind, name)
        self.know_class(kind)
        if hasattr(type(member), "__set__") and hasattr(type(member), "__get__"):
            if issubclass(type(member), property) or not is_immutable_class(type(member)):
                return self._bound(self.member(kind, name), owner, kind)
            if name == "__class__":
                return kind
            # C code may make a new object each time, which then says nothing about when the owner has changed.
            is_kept = same(Field.get(owner, name), Field.get(owner, name))
            return self.read(Field, owner, name) if is_kept else self.used(owner)
        if type(Member.get(kind, "__getattribute__")) is FunctionType:
            self.use(owner)  # Its code runs, and asks `object` for what it needs.
        has_table = kind.__dictoffset__ or issubclass(kind, threading.local)
        value = self.read(Item, self.read(Attributes, owner), name) if has_table else ABSENT
        if value is ABSENT:
            value = self.member(kind, name)
            if id(owner) in self.found and (place := self.places.get((id(kind), Member, name))):
                self.inherited[id(owner), name] = owner, place
            value = self._bound(value, owner, kind)
        return self.used(value) if type(Member.get(kind, "__getattribute__")) is FunctionType else value

    def _meet_module(self, module: ModuleType, name: str) -> None:
        if id(module) not in self.found:
            self.root(module, module.__name__)
        if name not in vars(module) and trust_of(module.__name__) in (Trust.TRUSTED, Trust.OWN):
            getattr(module, name, None)  # NumPy and this package load some names on first use.

    def _bound(self, member: Any, owner: Any, kind: type) -> Any:
        """An attribute of a class, as an instance or the class itself gives it."""
        descriptor = type(member)
        if member is ABSENT:
            return self.used(kind if owner is None else owner)  # `__getattr__` may know it.
        if not hasattr(descriptor, "__get__"):
            return member
        if issubclass(descriptor, property) and owner is not None:
            return TENSOR if issubclass(kind, Tensor) and not purity.is_watched(member.fget) else self.used(owner)
        if is_immutable_class(descriptor):
            return member.__get__(owner, kind)
        return self.used(member, owner)

    def store_attribute(self, owner: Any, name: str) -> None:
        kind = type(owner)
        if owner is UNKNOWN:
            self.any_attribute(name, "write")
        elif kind in weakref.ProxyTypes:
            self.store_attribute(self.read(Query, owner, referent), name)
        elif issubclass(kind, type):
            self.know_class(owner)
            self.write(Member, owner, name)
        elif id(owner) in self.found and not (issubclass(kind, Tensor) and hasattr(Tensor, name)):
            self.know_class(kind)
            descriptor = type(Member.get(kind, name))
            if not hasattr(descriptor, "__set__"):
                if issubclass(type(table := self.read(Attributes, owner)), dict):
                    self.write(Item, table, name)
            elif is_immutable_class(descriptor) and descriptor is not property:
                self.write(Field, owner, name)
            else:
                self.use(self.member(kind, name))

    def any_attribute(self, name: str, action: str) -> Any:
        """An attribute of an UNKNOWN object, which may be any that has been used.

        `action` is "read", "write", or "probe" for a read that allows the attribute to be missing.
        """
        while (done := self._names.get((name, action), 0)) < len(self._exposed):
            self._names[name, action], owner = done + 1, self._exposed[done]
            table = Attributes.get(owner, None)
            has_name = table is not ABSENT and name in table
            if action == "write":
                if has_name or not issubclass(type(owner), type | ModuleType):
                    self.store_attribute(owner, name)
            elif not name:
                self.open(owner)
            elif (
                has_name
                or action == "probe"
                or Member.get(owner if type(owner) is type else type(owner), name) is not ABSENT
            ):
                self.use(self.attribute(owner, name))
            elif purity.is_foreign_array(type(owner)):
                self.attribute(owner, name)
        return UNKNOWN

    def reads_later(self, names: list[Any]) -> None:
        """Note the names that `attrgetter` or `getattr` will read, unseen, from whatever is handed to them."""
        for name in names:
            self._later_names += name.split(".") if type(name) is str else [""]

    def open(self, owner: Any) -> None:
        """Use every attribute of an object, for code that reaches them without naming them."""
        if owner is UNKNOWN:
            self.any_attribute("", "read")
        elif issubclass(type(owner), type):
            names = {name for base in owner.__mro__ for name in vars(base) if name[:2] != "__"}
            for name in sorted(names):
                self.use(self.member(owner, name))
        elif id(owner) in self.found:
            self.use(owner)
            self.use(self.read(Attributes, owner))
            for base in type(owner).__mro__:
                for name in vars(base) if "__slots__" in vars(base) else ():
                    if name[:2] != "__" and hasattr(vars(base)[name], "__objclass__"):
                        self.use(self.read(Field, owner, name))
                        self.write(Field, owner, name)

    def item_key(self, container: Any, key: Any, method: str) -> Any:
        """The key under which `method` finds one `Item`, or UNKNOWN if it does anything else."""
        base = built_in_base(container)
        if (
            base is None
            or not (is_atom(key) or type(key) is type)
            or Member.get(type(container), method) is not Member.get(base, method)
        ):
            return UNKNOWN
        if base in MAPPINGS:
            return key
        if base not in SEQUENCES or type(key) is not int or (key < 0 and (id(container), Whole, None) in self.places):
            return UNKNOWN
        position = key if key >= 0 else key + self.read(Query, container, len)
        return position if position >= 0 else UNKNOWN

    # Using

    def used(self, *values: Any) -> Any:
        for value in values:
            self.use(value)
        return UNKNOWN

    def use(self, value: Any) -> None:
        """Hand a value to code that cannot be watched."""
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if type(value) not in _IGNORED and id(value) not in self._used:
                if id(value) in self.found:
                    self._used[id(value)] = value
                waiting += self._seen_in(value)
        for name in self._later_names:
            self.any_attribute(name, "read")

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
                self.whole(owner)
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
        kind = type(value)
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
