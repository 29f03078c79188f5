"""The places that one run of Python code has read and written, and the outside objects that it found there."""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NoReturn

import numpy as np

from tinygrad_de.cpython import is_immutable_class
from tinygrad_de.engine.modes import Site, user_site
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.watching.places import (
    Attributes,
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
from tinygrad_de.watching.purity import Trust, trust_in, trust_of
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

IGNORED = PLAIN | {type(UNKNOWN), type(TENSOR), type(ABSENT), CodeType}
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
    return type(value) not in IGNORED and not is_atom(value)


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


class Ledger(ABC):
    """The places that code has touched, in order. `purpose`, such as "td.jit", appears in errors.

    Attributes:
        found: By id, the place at which each outside object was first read.
        inherited: Each outside object that took an attribute from its class, with that attribute's place.
        has_run: The outside functions whose code has run.
        replaced: What the code stored outside, and then replaced again.
        reads_requires_grad: Whether the code has asked any tensor for that.
        error: The first refusal. It is raised again at the end, in case the code has caught it.
    """

    follows_own_code = True

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self.places: dict[tuple[int, type, Any], Place] = {}
        self.found: dict[int, Place] = {}
        self.inherited: dict[tuple[int, str], tuple[Any, Place]] = {}
        self.has_run: dict[FunctionType, None] = {}
        self.replaced: list[Any] = []
        self.reads_requires_grad = False
        self.error: TraceError | None = None
        self._appends: defaultdict[int, float] = defaultdict(float)  # By the id of a list, at most so many were made.
        self._used: dict[int, Any] = {}
        self._written: dict[int, list[Place]] = {}  # By the id of a container, its items that were written.
        self._later_names: list[str] = []
        self._exposed: list[Any] = []
        self._names: dict[tuple[str, str], int] = {}  # How many of the exposed objects each name has been tried on.
        self._functions: defaultdict[CodeType, list[FunctionType]] = defaultdict(list)
        self._methods: defaultdict[CodeType, list[tuple[type, str]]] = defaultdict(list)
        self._cells: defaultdict[str, list[tuple[FunctionType, int]]] = defaultdict(list)
        self._classes: set[type] = set()

    @abstractmethod
    def use(self, value: Any) -> None:
        """Hand a value to code that cannot be watched."""

    def used(self, *values: Any) -> Any:
        """Use some values, and stand for what is computed from them."""
        for value in values:
            self.use(value)
        return UNKNOWN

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
            self.read_whole(owner, may_change=False)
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
            if place.written:
                self.replaced.append(place.now())
            elif kind is Item:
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

    def whole(self, container: Any, may_change: bool = True) -> Place:
        """The place of all of a container's parts. Unless the code `may_change` them, only another thread can."""
        whole = self._place(Whole, container, None)
        if not whole.written and id(container) in self._written:
            whole.value, whole.written = Whole.get(self._earlier_items(container), None), True
        whole.written |= may_change
        return whole

    def read_whole(self, container: Any, may_change: bool = True) -> tuple[Any, ...]:
        """Read all the parts that a container had at the start."""
        whole: Any = self.whole(container, may_change)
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

    def may_append(self, container: Any, count: float) -> None:
        """Note a list that is about to gain at most `count` items."""
        self.whole(container)
        self._appends[id(container)] += count

    def has_other_writers(self, log: Place, gained: int) -> bool:
        """Whether a list that the code appends to may also have gained items from another thread."""
        return gained > self._appends[id(log.owner)] and threading.active_count() > 1

    def length(self, container: Any) -> int:
        if (id(container), Whole, None) in self.places or id(container) in self._written:
            self.read_whole(container, may_change=False)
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

    def enter(self, code: CodeType, is_own: bool) -> None:
        """Note that some code starts to run. All the functions and methods that have it are read."""
        for kind, name in self._methods.pop(code, ()):
            self.read(Member, kind, name)
        for function in self._functions.get(code, ()):
            if function not in self.has_run:
                self.has_run[function] = None
                if not is_own:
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

    def member(self, kind: type, name: str) -> Any:
        if is_immutable_class(kind):
            return Member.get(kind, name)
        self.know_class(kind)
        return self.read(Member, kind, name)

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
