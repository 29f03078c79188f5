"""Recording one call: first on its real state, and then, if floats or arrays should be read afresh, on stand-ins."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.cpython import reachable
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.jitting.copies import Copier
from tinygrad_de.jitting.recording import Recording
from tinygrad_de.jitting.slots import host_array
from tinygrad_de.jitting.standins import AnyStandIn, ArrayStandIn, FloatStandIn
from tinygrad_de.programs.trees import MAX_DEPTH
from tinygrad_de.watching.places import MAX_COPIED_BYTES, Contents, Field, Item, Member, Place, Root
from tinygrad_de.watching.values import FLOATS, LONG, all_atoms, built_in_base, is_record, parts_of, same

_MOST_REMEMBERED = 10_000


def record(function: Callable[..., Any], args: Any, kwargs: Any, seen: dict[str, Any], varying: set[str]) -> Recording:
    """Trace a call, leaving all state as it was. `seen` and `varying` are those of the function's `Cache`."""
    arrays: dict[int, np.ndarray] = {}
    args, kwargs = _with_tensors(function, args, kwargs, arrays)
    recording = Recording(function, args, kwargs, arrays)
    places = [place for place in recording.watcher.places.values() if place.read]
    recording.varying = _find_varying(places, recording.varying, seen, varying)
    if not recording.once:
        _try_stand_ins(recording, places)
    fresh = {id(x.value) for x in recording.stand_ins.values() if not x.pinned}
    for place in places:
        if type(place) is Contents and place.value is None and id(place.owner) not in fresh:
            recording.abandon()
            raise TraceError(
                f"td.jit: the function computes with {place.path} in NumPy, so each call would have to compare all of "
                f"it, and it is larger than {MAX_COPIED_BYTES >> 20} MiB. Make it a td.Tensor, or pass the part that "
                "is needed as an argument"
            )
    return recording


def _with_tensors(function: Any, args: Any, kwargs: Any, arrays: dict[int, np.ndarray]) -> tuple[Any, Any]:
    """The arguments with Tensors for their NumPy arrays. `arrays` receives those, by the id of each Tensor."""
    links: list[tuple[Any, Any]] = []
    tensors: dict[int, Any] = {}
    names = getattr(getattr(function, "__code__", None), "co_varnames", ())[hasattr(function, "__self__") :]
    given = [(names[position] if position < len(names) else position, args, x) for position, x in enumerate(args)]
    waiting = [(name, owner, x, 0) for name, owner, x in [*given, *[(key, kwargs, x) for key, x in kwargs.items()]]]
    while waiting:
        name, owner, value, depth = waiting.pop()
        links.append((owner, value))
        if id(value) in tensors:
            continue
        if depth > MAX_DEPTH:
            raise ValueError(f"td.jit: the arguments are nested more than {MAX_DEPTH} deep. Flatten them")
        if issubclass(type(value), np.ndarray) and value.dtype.kind in "biufc":
            tensors[id(value)] = tensor = wrap(host_array(value, f"argument {name}"))
            arrays[id(tensor)] = value
        elif is_record(value) and not callable(value):
            tensors[id(value)] = None
            parts = parts_of(value) if built_in_base(value) else _fields(value)
            if len(parts) <= LONG or not all_atoms(parts):
                waiting += [(name, value, part, depth + 1) for part in parts]
    copier = Copier(links, {}, {key: tensor for key, tensor in tensors.items() if tensor is not None})
    return copier(args), copier(kwargs)


def _fields(record: Any) -> list[Any]:
    return [Field.get(record, name) for name in getattr(record, "__dataclass_fields__", None) or vars(record)]


def _find_varying(places: list[Place], replaced: set[Place], seen: dict[str, Any], varying: set[str]) -> set[Place]:
    """The places whose floats and captured tensors have been seen to change, in this call or since an earlier one."""
    if len(seen) > _MOST_REMEMBERED:
        seen.clear()
    found, now = set(), {}
    for place in places:
        value = place.value
        is_data = type(value) is Tensor and type(value._node) is not Leaf
        if (type(value) in FLOATS or is_data) and not isinstance(place, Root):
            path = place.path
            last = seen.get(path, value)
            if not same(value, last() if type(last) is weakref.ref else last) or place in replaced:
                varying.add(path)
            now[path] = weakref.ref(value) if is_data else value
            if path in varying:
                found.add(place)
    seen |= now
    return found


def _try_stand_ins(recording: Recording, places: list[Place]) -> None:
    """Trace once more with stand-ins for floats that vary and for arrays, and keep them if nothing else differs."""
    watcher, stand_ins = recording.watcher, dict[Place, AnyStandIn]()
    changed = {place for place, _ in recording.effects}
    converted = {id(constant.source) for constant in recording.constants}
    for place in places:
        if place in recording.varying and type(place.value) in FLOATS and type(place) in (Item, Field, Member):
            stand_ins[place] = FloatStandIn(place.value, recording.tape)
        elif type(place) is Contents and type(place.owner) is np.ndarray and id(place.owner) in converted:
            stand_ins[place] = ArrayStandIn(place.owner)
    stand_ins = {place: stand_in for place, stand_in in stand_ins.items() if place not in changed}
    if not stand_ins:
        return
    links = [(place.owner, place.value) for place in places if not isinstance(place, Root)]
    links += [(function, function.__globals__) for function in watcher.has_run]
    by_place = {(id(x.owner), x.key): stand_in for x, stand_in in stand_ins.items() if type(x) is not Contents}
    by_id = {id(x.owner): stand_in for x, stand_in in stand_ins.items() if type(x) is Contents}
    added: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for owner, member in watcher.inherited.values():
        added[id(owner)][member.key] = member.value
        links.append((owner, type(owner) if member in stand_ins else member.value))
    try:
        copier = Copier(links, by_place, by_id, [id(place.owner) for place in changed], added)
        function, args, kwargs = map(copier, recording.call)
        other = Recording(function, args, kwargs, recording.arrays, on_trial=True)
    except Exception:  # The real values have been through this code, so the fault lies with the stand-ins.
        other = None
    if other is None or other.once or not recording.matches(other):
        recording.tape.clear()
        return
    for place in other.watcher.places.values():  # Where no copy could be made, the real value has been read.
        found = by_id.get(id(place.value), by_place.get((id(place.owner), place.key)))
        if place.read and found is not None:
            found.pin()
    for constant, twin in zip(recording.constants, other.constants):
        if issubclass(type(twin.source), AnyStandIn):
            recording.sources[id(constant)] = source = twin.source
            source.conversions -= 1  # type: ignore[attr-defined]
    kept = [other.deferred(), [value for _, value in other.effects], [x[0] for x in other.fixed.values()]]
    for value in reachable(kept, lambda x: issubclass(type(x), AnyStandIn | Tensor)):
        if issubclass(type(value), AnyStandIn):
            value.pin()
    for stand_in in by_id.values():
        if stand_in.conversions:
            stand_in.pin()
    recording.stand_ins = stand_ins
    recording.adopt_results(other)
