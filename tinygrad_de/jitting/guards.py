"""Writing the checks that each place which a trace read still holds the same."""

from __future__ import annotations

import weakref
from collections import defaultdict
from types import BuiltinFunctionType, CellType, FunctionType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from tinygrad_de.cpython import cached_results, is_immutable_class, reachable
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.jitting.recording import Recording
from tinygrad_de.jitting.slots import Slot
from tinygrad_de.jitting.source import Source
from tinygrad_de.jitting.standins import FloatStandIn
from tinygrad_de.watching import places
from tinygrad_de.watching.ledger import is_opened
from tinygrad_de.watching.places import Place
from tinygrad_de.watching.purity import Trust, trust_of
from tinygrad_de.watching.values import (
    ABSENT,
    LONG,
    MAPPINGS,
    all_atoms,
    built_in_base,
    is_atom,
    is_record,
    parts_of,
    same,
    same_contents,
)

_EMPTY = ()


def any_alike(names: list[str]) -> str:
    """The condition that two of some objects are one."""
    if len(names) == 2:
        return " is ".join(names)
    return f"len({{{', '.join(f'id({name})' for name in names)}}}) != {len(names)}"


def _still_cached(function: Any, earlier: list[Any], plain: list[Any]) -> bool:
    now = set(map(id, cached_results(function)))
    return now.issuperset(earlier) and now.issuperset(map(id, plain))


class Guards:
    """Goes to the same places again in generated code, and so has a variable for each object that was found there.

    Objects are remembered weakly where they can be, so that a cached step keeps no model alive.

    Attributes:
        found: By the id of an object or of a stand-in, its expression and its path.
        tensors: Each tensor that was found, with whether another may take its place, as for an argument.
        postponed: By id, the condition that a written tensor has been replaced. It need not be tested while the
            tensor's array is the one of the last call.
        references: The weak references. Once one is dead, the guards can never pass again.
    """

    def __init__(self, source: Source, recording: Recording) -> None:
        self.source, self.recording = source, recording
        self.found: dict[int, tuple[str, str]] = {}
        self.tensors: list[tuple[Tensor, bool]] = []
        self.references: list[weakref.ref[Any]] = []
        self.postponed: dict[int, str] = {}
        self._fixed: set[int] = set()  # Their expressions are constants.
        self._unpacked: dict[tuple[int, type, Any], str] = {}
        self._doubts: dict[int, str] = {}  # By the id of a `__dict__`, whether its names or their types have changed.
        outside = recording.watcher.found
        # Code that runs after the trace holds the very objects that it saw.
        self._held = {id(x) for x in reachable(recording.deferred(), lambda x: id(x) in outside)}
        for place in recording.watcher.places.values():
            if place.read:
                getattr(self, f"_{type(place).__name__.lower()}")(place, self.expression(place.owner))
        self._keep_apart()
        for function, operands, result in recording.tape:
            subject = " or ".join(dict.fromkeys(self.found[id(x)][1] for x in operands if type(x) is FloatStandIn))
            variable = source.let(
                source.call(function, *[self.expression(x) or source.constant(x) for x in operands]), subject
            )
            if type(result) is FloatStandIn:
                self.found[id(result)] = variable, subject
                source.miss_if(f"type({variable}) is not {source.constant(type(result.value))}", subject)
            else:
                self._equals(variable, result, subject)

    def _keep_apart(self) -> None:
        """Objects that were two must stay two, if one of them is an argument or is changed."""
        edited = [place for place, _ in self.recording.effects]
        changed = {id(x.above.owner if type(x.above) is places.Attributes else x.owner) for x in edited}
        alike: defaultdict[type, list[Place]] = defaultdict(list)
        for key, place in self.recording.watcher.found.items():
            is_object = type(place) not in (places.Argument, places.Attributes) and key in self.found
            if is_object and not issubclass(type(place.value), Tensor | tuple | CellType | type | ModuleType):
                alike[type(place.value)].append(place)
        for group in alike.values():
            is_open = any(id(x.value) in changed or (x.is_passed and not built_in_base(x.value)) for x in group)
            if is_open and len(group) > 1:
                names = [self.expression(place.value) for place in group]
                self.source.miss_if(any_alike(names), f"which objects are the same as {group[0].path}")

    def expression(self, value: Any) -> str:
        return self.found[id(value)][0] if id(value) in self.found else ""

    # One method for each kind of place

    def _argument(self, place: Place, _: str) -> None:
        self.found[id(place.value)] = place.key[0], "the arguments"

    def _root(self, place: Place, owner: str) -> None:
        value, source = place.value, self.source
        if not is_opened(value) and type(value) is not dict:
            return
        if owner and id(value) not in self._fixed:
            self._is(owner, value, place.path)
        elif not owner and isinstance(value, Tensor):
            self._holds(place, self._weakly(value))
        elif not owner:
            self.found[id(value)] = source.constant(value), place.path
            self._fixed.add(id(value))
            if issubclass(type(value), type):
                if trust_of(value.__module__) is Trust.WATCHED and not is_immutable_class(value):
                    # Python calls a special method by itself, so no read would have shown that one is missing.
                    source.miss_if(f"len({source.constant(vars(value))}) != {len(vars(value))}", place.path)
            elif not is_immutable_class(type(value)):
                source.miss_if(f"type({source.constant(value)}) is not {source.constant(type(value))}", place.path)

    def _attributes(self, place: Place, owner: str) -> None:
        if place.value is ABSENT:
            return
        runs_code = type(type(place.owner).__getattribute__) is FunctionType
        table = self.source.call(places.Attributes.get, owner, "None") if runs_code else f"{owner}.__dict__"
        if id(place.value) in self.found:
            if not (id(place.value) in self._fixed and id(place.owner) in self._fixed):
                self.source.miss_if(f"{table} is not {self.expression(place.value)}", place.path)
        elif type(place.owner) is ModuleType:
            self._root(place, "")
        else:
            self.found[id(place.value)] = table, place.path

    def _item(self, place: Place, owner: str) -> None:
        source, above, key = self.source, place.above, place.key
        known = source.constant(key)
        if (id(place.owner), places.Item, key) in self._unpacked:
            expression = self._unpacked[id(place.owner), places.Item, key]
        elif type(place.owner) not in (dict, list, tuple) or (place.value is ABSENT and type(place.owner) is not dict):
            expression = source.call(places.Item.get, owner, known)
        elif place.value is ABSENT:
            return source.miss_if(f"{known} in {self._table(place.owner)}", place.path)
        elif type(above) is places.Attributes and type(key) is str and _is_plain_lookup(above.owner, key):
            expression = source.attribute(self.expression(above.owner), key)
        else:
            expression = f"{self._table(place.owner)}[{known}]"
        self._holds(place, expression)

    def _table(self, table: Any) -> str:
        """A variable for a dict, which until now may have been the expression `owner.__dict__`."""
        expression, path = self.found[id(table)]
        if not expression.isidentifier():
            self.found[id(table)] = self.source.let(expression, path), path
        return self.found[id(table)][0]

    def _part(self, place: Place, owner: str) -> None:
        if (id(place.owner), places.Part, place.key) in self._unpacked:  # Or it is a word among a dict's keys.
            self._holds(place, self._unpacked[id(place.owner), places.Part, place.key])

    def _field(self, place: Place, owner: str) -> None:
        source = self.source
        is_plain = place.value is not ABSENT and type(type(place.owner).__getattribute__) is not FunctionType
        general = source.call(places.Field.get, owner, source.constant(place.key))
        self._holds(place, source.attribute(owner, place.key) if is_plain else general)

    def _closure(self, place: Place, owner: str) -> None:
        # Holding the cell is quicker, but would keep alive a function that may go, with all that it captures.
        if id(place.owner) in self._fixed:
            self._root(place, self.expression(place.value))
        else:
            self._holds(place, f"{owner}.__closure__[{place.key}]")

    def _member(self, place: Place, owner: str) -> None:
        source = self.source
        value = place.value
        given = value.__func__ if type(value) is staticmethod else value
        is_plain = type(given) is FunctionType or not hasattr(type(value), "__get__")
        if value is ABSENT or not is_plain or getattr(place.owner, place.key, ABSENT) is not given:
            self._holds(place, source.call(places.Member.get, owner, source.constant(place.key)))
        elif given is value:
            self._holds(place, source.attribute(owner, place.key))
        else:
            self._is(source.attribute(owner, place.key), given, place.path)
            self._root(place, "")

    def _query(self, place: Place, owner: str) -> None:
        self._holds(place, self.source.call(place.key, owner))

    def _sifted(self, place: Place, owner: str) -> None:
        """The test is slow, and is needed only where an attribute is new, has another type, or is a container."""
        source, table, known = self.source, place.owner, self.recording.watcher.places
        owner = self._table(table)
        if id(table) not in self._doubts:
            doubts = [f"(*{owner},) != {source.constant(tuple(table))}"]
            for name, value in table.items():
                held, item = f"{owner}[{source.constant(name)}]", known.get((id(table), places.Item, name))
                if item is not None and item.read:  # It has a guard of its own.
                    continue
                if built_in_base(value) is None:
                    doubts.append(f"type({held}) is not {source.constant(type(value))}")
                elif is_atom(value):
                    doubts.append(f"{held} is not {source.constant(value)}")
            self._doubts[id(table)] = source.let(" or ".join(doubts), place.path)
        containers = [name for name, x in table.items() if built_in_base(x) and not is_atom(x)]
        tests = [source.call(place.key, f"{owner}[{source.constant(x)}]") for x in containers if x not in place.value]
        names = source.call(places.Sifted.get, owner, source.constant(place.key))
        doubt = " or ".join([self._doubts[id(table)], *tests])
        source.miss_if(f"({doubt}) and {names} != {source.constant(place.value)}", place.path)

    def _cached(self, place: Place, owner: str) -> None:
        plain = [result for result in place.value if not is_opened(result)]
        others = [id(result) for result in place.value if is_opened(result)]
        still = self.source.call(_still_cached, owner, *map(self.source.constant, (others, plain)))
        self.source.miss_if(f"not {still}", f"the cache of {place.path}")

    def _contents(self, place: Place, owner: str) -> None:
        source, stand_in = self.source, self.recording.stand_ins.get(place)
        if stand_in is not None:
            self.found[id(stand_in)] = owner, place.path
        if stand_in is None or stand_in.pinned:
            equal = source.call(same_contents, owner, source.constant(place.value))
            source.miss_if(f"not {equal}", f"the contents of {place.path}")
        else:
            matches = source.call(Slot.matches, source.constant(Slot.of(place.owner)), owner)
            source.miss_if(f"not {matches}", f"the shape or dtype of {place.path}")

    def _whole(self, place: Place, owner: str) -> None:
        source, parts, kind, path = self.source, place.value, type(place.owner), place.path
        if len(parts) > LONG and all_atoms(parts):
            return source.miss_if(
                f"not {source.call(same, source.call(parts_of, owner), source.constant(parts))}", path
            )
        if kind is dict and parts and {str}.issuperset(map(type, parts[: len(parts) // 2])):
            owner, keys = self._table(place.owner), parts[: len(parts) // 2]
            is_quick = _is_private(place) or len(keys) == 1  # Its items are guarded one by one.
            return source.miss_if(
                f"len({owner}) != {len(keys)}" if is_quick else f"(*{owner},) != {source.constant(keys)}", path
            )
        everything = owner if kind in (list, tuple) else source.call(parts_of, owner)
        if not parts:
            return source.miss_if(owner if kind is dict else everything, path)
        names = [source.variable() for _ in parts]
        half = len(parts) // 2 if built_in_base(place.owner) in MAPPINGS else 0
        if kind is dict:
            source.add(f"{', '.join(names[:half])}, = {owner}; {', '.join(names[half:])}, = {owner}.values()", path)
        else:
            source.add(f"{', '.join(names)}, = {everything}", path)
        for position, name in enumerate(names):
            self._unpacked[id(place.owner), places.Part, position] = name
            if position >= half and (not half or is_atom(parts[position - half])):
                self._unpacked[id(place.owner), places.Item, parts[position - half] if half else position] = name

    # What a place must hold

    def _holds(self, place: Place, expression: str) -> None:
        source, value, path = self.source, place.value, place.path
        stand_in = self.recording.stand_ins.get(place)
        if stand_in is None and not is_opened(value):
            return self._equals(expression, value, path)
        if stand_in is None and id(value) in self.found:
            return self._aliases(expression, value, path)
        if stand_in is None and _lasts(value):
            self._is(expression, value, path)
            return self._root(place, "")
        variable = expression if expression.isidentifier() else source.let(expression, path)
        self.found[id(value if stand_in is None else stand_in)] = variable, path
        if stand_in is not None and stand_in.pinned:
            return self._equals(variable, value, path)
        kind: type = type(self.recording.arrays.get(id(value), value))
        by_contents = stand_in is not None or self._goes_by_contents(place)
        if isinstance(value, Tensor):
            self.tensors.append((value, by_contents))
        if by_contents:
            checks_type = kind is not CellType and not (kind in (list, dict) and _is_private(place))
        elif id(value) in self.recording.writes:
            self.postponed[id(value)], checks_type = f"{variable} is not {self._weakly(value)}", False
        else:
            self._is(variable, value, path)
            checks_type = not (is_immutable_class(kind) or issubclass(kind, Tensor))  # `__class__` can be assigned.
        if checks_type:
            source.miss_if(f"type({variable}) is not {source.constant(kind)}", f"the type of {path}")

    def _goes_by_contents(self, place: Place) -> bool:
        """Whether another object will do, as long as all that was read from it is the same."""
        value = place.value
        if isinstance(value, Tensor):
            return id(value) in self.recording.arrays or place in self.recording.varying or place.is_passed
        if id(value) in self._held:
            return False
        trust = trust_of(type(value).__module__)
        is_in_python = not any(map(is_immutable_class, type(value).__mro__[:-1])) and type(value) is not object
        if trust is Trust.OWN or (trust is Trust.WATCHED and is_in_python and place.is_passed):
            return True
        return is_record(value) or type(value) in (CellType, np.ndarray, *weakref.ProxyTypes)

    def _aliases(self, expression: str, value: Any, path: str) -> None:
        first = self.expression(value)
        if type(value) is tuple:
            self.source.miss_if(
                f"{expression} is not {first} and not {self.source.call(same, expression, first)}", path
            )
        else:
            self.source.miss_if(f"{expression} {'!=' if _is_c_method(value) else 'is not'} {first}", path)

    def _equals(self, expression: str, value: Any, subject: str) -> None:
        known = self.source.constant(value)
        differs = f"{expression} is not {known}"
        if is_atom(value) and value is not None and type(value) is not bool and value is not _EMPTY:
            differs += f" and not {self.source.call(same, expression, known)}"
        self.source.miss_if(differs, subject)

    def _weakly(self, value: Any) -> str:
        self.references.append(weakref.ref(value))
        return self.source.call(self.references[-1])

    def _is(self, expression: str, value: Any, path: str) -> None:
        source = self.source
        if _is_c_method(value):
            source.miss_if(f"{expression} != {source.constant(value)}", path)
        elif _lasts(value) or not type(value).__weakrefoffset__:
            source.miss_if(f"{expression} is not {source.constant(value)}", path)
        else:  # A dead reference gives None. Guards on the type, or on a tensor's parts, would stumble over that.
            dead = f" or {expression} is None" if is_immutable_class(type(value)) else ""
            source.miss_if(f"{expression} is not {self._weakly(value)}{dead}", path)


def _is_private(place: Place) -> bool:
    """Whether a place is in a slot of one of this package's objects, whose code minds no order or container type."""
    while place.above is not None and built_in_base(place.owner):
        place = place.above
    return type(place) is places.Field and trust_of(type(place.owner).__module__) is Trust.OWN


def _is_c_method(value: Any) -> bool:
    """Each lookup of one makes a new object."""
    return type(value) in (BuiltinFunctionType, MethodWrapperType) and not issubclass(type(value.__self__), ModuleType)


def _lasts(value: Any) -> bool:
    """Whether an object is part of the program's code, so that holding it keeps no data alive."""
    if type(value) is FunctionType:
        return "<locals>" not in value.__qualname__ or set(value.__code__.co_freevars) <= {"__class__"}
    return issubclass(type(value), type | ModuleType) or (
        type(value) is BuiltinFunctionType and not _is_c_method(value)
    )


def _is_plain_lookup(owner: Any, name: str) -> bool:
    """Whether `owner.name` gives the entry of its `__dict__`, and runs no code."""
    kind = type(owner)
    is_hidden = hasattr(type(places.Member.get(kind, name)), "__set__")
    return name.isidentifier() and not is_hidden and type(kind.__getattribute__) is not FunctionType
