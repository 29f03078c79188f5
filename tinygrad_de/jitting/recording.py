"""One watched trace of a call: what it read, what it changed and what it returned."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_de.cpython import is_immutable_class, reachable
from tinygrad_de.engine.graph import Leaf, Node
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor, snapshot, wrap
from tinygrad_de.engine.tracing import Constant, Symbol, Trace, TraceError
from tinygrad_de.jitting.lending import Lender
from tinygrad_de.jitting.live import Live, find_live
from tinygrad_de.jitting.standins import AnyStandIn, FloatStandIn, Operation
from tinygrad_de.ops import Primitive
from tinygrad_de.programs.capture import trace_call
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.trees import MAX_DEPTH
from tinygrad_de.watching.ledger import is_opened
from tinygrad_de.watching.places import Cached, Field, Place
from tinygrad_de.watching.session import is_log, refuse_counters, run_watched
from tinygrad_de.watching.values import ABSENT, all_atoms, built_in_base, is_atom, parts_of, refill, same, same_contents
from tinygrad_de.watching.watcher import Watcher
from tinygrad_de.writes.parts import SHIFTED
from tinygrad_de.writes.ties import sources_of


@dataclass(eq=False)
class Made:
    """An object that the function made, and that each call must make again: `build(*parts)`.

    If `build` is tuple, list or dict, the parts are its `parts_of`.
    """

    build: Callable[..., Any]
    parts: list[Any]


def _instance(kind: Any, count: int, *parts: Any) -> Any:
    """An object with `count` items, and then its attributes' names and values in turn."""
    base: Any = next(base for base in kind.__mro__ if is_immutable_class(base))
    made = base.__new__(kind, parts[:count]) if base in (tuple, frozenset) else base.__new__(kind)
    if count and base not in (tuple, frozenset):
        refill(made, parts[:count])
    for name, value in zip(parts[count::2], parts[count + 1 :: 2]):
        object.__setattr__(made, name, value)
    return made


class _NotRepeatableError(Exception):
    """An object cannot be made again."""


class Recording:
    """The trace of one call. Afterwards all Python state is as it was, but for lists that are only logged to.

    Attributes:
        arrays: The NumPy arguments, by the id of the Tensor that the function saw in each one's place.
        result: The returned value: a Tensor, an outside object, a plain value, a stand-in, or a `Made` of those.
        effects: Each place that the function changed, with its new value in the same form.
        tensors: The tensors in those two that were made in the trace.
        ties: For each of them that is a view: its source, the steps from there, and whether it is still current.
        once: Whether the call made objects that cannot be made again, such as a layer or an entry of a cache. Its
            `tensors` are then given their data, and the next call is traced anew.
        rewritten: The outside tensors that are views or join a graph, each with its final value and node.
        reads, writes, nodes, fixed: As in `Trace`.
        varying: The places whose tensors are inputs like arguments, or whose floats may get `stand_ins`.
        sources: By id, the constants that come from stand-ins, and `tape` the arithmetic in between.
    """

    def __init__(
        self, function: Any, args: Any, kwargs: Any, arrays: dict[int, np.ndarray], on_trial: bool = False
    ) -> None:
        self.call, self.arrays, self.watcher = (function, args, kwargs), arrays, Watcher("td.jit")
        self.tensors: list[Tensor] = []
        self.ties: list[tuple[Tensor, Any, list[Any], bool]] = []
        self.varying: set[Place] = set()
        self.stand_ins: dict[Place, AnyStandIn] = {}
        self.sources: dict[int, Any] = {}
        self.tape: list[Operation] = []
        self.once, self._made = False, dict[int, Any]()
        self._logged: dict[Place, int] = {}
        try:
            with using(scope=None):
                self.trace = trace = trace_call("td.jit", functools.partial(self._run, on_trial), ()).trace
        except BaseException:
            self.abandon()
            self.watcher.restore()
            raise
        self._made.clear()
        self._restore(on_trial)
        self.reads, self.nodes, self.fixed, checks = trace.reads, trace.nodes, trace.fixed, trace.checks
        self.writes = {key: entry for key, entry in trace.writes.items() if key not in self.rewritten}
        trace.forget()
        for key, (_, _, refusal) in self.fixed.items():
            if key in self.watcher.found and self.watcher.found[key].is_passed:
                raise refusal
        outputs = [x._value for x in self.tensors] + [leaf._value for leaf in self.leaves]
        outputs += [symbol for _, symbol in self.writes.values()]
        inputs = [symbol for _, symbol in self.reads.values()]
        self.program = Program.between(filter(None, inputs), filter(None, outputs), checks)
        self.constants: list[Constant] = [cell for cell, _ in self.reads.values() if type(cell) is Constant]

    def _run(self, on_trial: bool) -> list[Tensor]:
        trace, watcher = current_mode().trace, self.watcher
        self._lender = Lender(trace)
        value = run_watched(watcher, *self.call)
        try:
            self.result = self._outline(value, trace, 0)
        except _NotRepeatableError as error:
            raise TraceError(
                f"td.jit: the function returned a new {error}, which later calls could not make again. Return tensors "
                "and numbers, in tuples, lists, dicts or dataclasses"
            ) from None
        changes = self._changes()
        self._lender.outlive(self._traced_in([*watcher.replaced, *[new for _, new in changes]]), self.arrays)
        self.varying = {x for x in watcher.places.values() if type(x.value) is Tensor and x.now() is not x.value}
        self.once = any(is_opened(x) for place in self._caches() for x in place.added())
        self.once |= any(is_log(place) and watcher.has_other_writers(place, len(new)) for place, new in changes)
        try:
            self.effects = [(place, self._outline(new, trace, 0, stored=True)) for place, new in changes]
        except _NotRepeatableError:
            self.once = True
        if self.once:
            self.result, self.effects = value, changes
            self.tensors = self._traced_in([value, *[new for _, new in changes], *map(Cached.added, self._caches())])
            for x in self.tensors:
                trace.read(x)  # It raises for one that has escaped from a transform.
        else:
            self._note_views(trace)
        self.leaves = [x._node.thawed or x._node for x in self.tensors if type(x._node) is Leaf and self.once]
        self.rewritten = self._find_rewritten(trace)
        self.tensors += [result for _, result in self.rewritten.values()]
        self.live: Live | None = find_live(trace, self.tensors, set(self.leaves))
        if not (self.once or on_trial):
            refuse_counters(watcher, *self.call)
        return self.tensors

    def _restore(self, logs_too: bool) -> None:
        for place in reversed(self.watcher.changes()):
            if place in self._logged and type(place.owner) is list:  # Another thread may have appended since.
                del place.owner[len(place.value) : len(place.value) + self._logged[place]]
            elif logs_too or place in self._logged or not is_log(place):
                place.restore()

    def _caches(self) -> list[Cached]:
        return [place for place in self.watcher.places.values() if type(place) is Cached]

    def _changes(self) -> list[tuple[Place, Any]]:
        """What each call must do to Python state. To a log it adds only what was appended, if that is not plain."""
        changes = []
        for place in self.watcher.changes():
            new = place.now()
            if is_log(place):
                if same(new[: len(place.value)], place.value):
                    new = new[len(place.value) :]
                else:  # A deque has lost its oldest items.
                    kept = next(n for n in range(len(new) - 1, -1, -1) if same(new[:n], place.value[-n:] if n else ()))
                    new = new[kept:]
                if all_atoms(new):
                    continue
                self._logged[place] = len(new)
            changes.append((place, new))
        return changes

    def _traced_in(self, objects: list[Any]) -> list[Tensor]:
        def is_known(value: Any) -> bool:
            return issubclass(type(value), Tensor | Node) or id(value) in self.watcher.found

        tensors = [x for x in reachable(objects, is_known) if issubclass(type(x), Tensor)]
        return [x for x in tensors if type(x._value) is Symbol]

    def abandon(self) -> None:
        """Empty the caches that hold tensors of this trace, if those will never get data."""
        for place in self._caches():
            if self._traced_in(place.added()):
                place.owner.cache_clear()

    def _outline(self, value: Any, trace: Trace, depth: int, stored: bool = False) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor):
            if stored and type(value._node) is Leaf and trace.owns(value._value):
                raise _NotRepeatableError(kind.__name__)
            if trace.read(value) is value._value and id(value) not in self._made:
                self._made[id(value)] = value
                self.tensors.append(value)
            return value
        if value is ABSENT or is_atom(value) or issubclass(kind, AnyStandIn | type | ModuleType):
            return value
        if id(value) in self.watcher.found:
            return value
        if id(value) not in self._made:
            self._made[id(value)] = self._rebuilt(value, trace, depth + 1, stored), value
        return self._made[id(value)][0]

    def _rebuilt(self, value: Any, trace: Trace, depth: int, stored: bool) -> Made:
        kind = type(value)
        if kind is np.ndarray and value.dtype != object:
            return Made(copy.copy, [value.copy()])
        base = next(base for base in kind.__mro__ if is_immutable_class(base))
        is_plain = base in (object, SimpleNamespace) or (base is built_in_base(value) and base.__name__ != "deque")
        if depth > MAX_DEPTH or not is_plain or hasattr(kind, "__del__"):
            raise _NotRepeatableError(kind.__name__)
        items = parts_of(value) if built_in_base(value) else ()
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
        fields = [(name, Field.get(value, name)) for name in slots] + list(getattr(value, "__dict__", {}).items())
        named = [x for name, field in fields if field is not ABSENT for x in (name, field)]
        parts = [self._outline(x, trace, depth, stored) for x in (*items, *named)]
        return Made(kind, parts) if kind in (tuple, list, dict) else Made(_instance, [kind, len(items), *parts])

    def _note_views(self, trace: Trace) -> None:
        """A result that is a view of something which outlives the call must still write through to it."""
        for x in self.tensors:
            steps, shape, current = [], x.shape, True
            for tie, source in sources_of(x):
                steps.append((tie.move, tie.argument, shape))
                shape, current = tie.history.shape, current and tie.is_current(source) and tie.move is not SHIFTED
                if source is not None and (not trace.owns_cell(source) or id(source) in self._made):
                    self.ties.append((x, source, steps[::-1], current))
                    break

    def _find_rewritten(self, trace: Trace) -> dict[int, tuple[Tensor, Tensor]]:
        relinked = {key: x for key, (x, node) in trace.nodes.items() if type(node) is not Leaf}
        with using(trace=None):
            views = {key: x for key, (x, _) in trace.writes.items() if isinstance(x, Tensor) and sources_of(x)}
        found = {key: (x, snapshot(x)) for key, x in (relinked | views).items()}
        for key, (_, result) in found.items():
            if key in self.arrays:
                raise TraceError("td.jit: a NumPy argument cannot hold a gradient's graph. Write to a .copy() of it")
            if key not in relinked:
                result._node = None
        return found

    def deferred(self) -> list[Any]:
        """What holds user code that runs after the trace: NumPy kernels, and the rules of results that are live."""
        steps = [step for step in self.program.all_steps() if step.op.family == "host"]
        steps += [step for step in self.live.body.all_steps() if step.op.family == "attach"] if self.live else []
        return [(step.op, step.attributes) for step in steps]

    def matches(self, other: Recording) -> bool:
        """Whether a recording on stand-ins does the same as this one."""
        mine, theirs = self.program, other.program
        if mine.fingerprint(_described) != theirs.fingerprint(_described):
            return False
        for ours, others in ((self.reads, other.reads), (self.writes, other.writes)):
            if len(ours) != len(others):
                return False
            for (cell, _), (twin, _) in zip(ours.values(), others.values()):
                if cell is not twin and not (type(cell) is Constant is type(twin) and _same_constant(cell, twin)):
                    return False
        pairs = dict(zip(mine.inputs + mine.steps, theirs.inputs + theirs.steps))
        values, twins = ([x.result, *[value for _, value in x.effects]] for x in (self, other))
        return _same_outline(Made(tuple, values), Made(tuple, twins), pairs)

    def adopt_results(self, other: Recording) -> None:
        """Where the trace on stand-ins returned one, the compiled step must return that call's value."""

        def adopted(mine: Any, theirs: Any) -> Any:
            if type(theirs) is Made:
                mine = mine if type(mine) is Made else Made(tuple, list(mine))
                mine.parts = list(map(adopted, mine.parts, theirs.parts))
            return theirs if issubclass(type(theirs), AnyStandIn) else mine

        self.result = adopted(self.result, other.result)


def _described(value: Any) -> object:
    """A step's primitive or attribute. Rules and kernels may be closures made in the step, so their types must do."""
    if issubclass(type(value), AnyStandIn):
        value = value.pin()
    if type(value) is tuple:
        return tuple(map(_described, value))
    return repr(value) if is_atom(value) or type(value) is Primitive else type(value)


def _same_constant(a: Constant, b: Constant) -> bool:
    source = b.source.value if type(b.source) is FloatStandIn else b.source
    if is_atom(a.source) and not same(a.source, source):  # They may be equal once rounded to float32.
        return False
    with using(trace=None):
        return same_contents(wrap(a._value)._data("td.jit"), [wrap(b._value).numpy()])


def _same_outline(a: Any, b: Any, pairs: Mapping[Symbol, Symbol]) -> bool:
    if type(b) is Made:
        a = Made(tuple, list(a)) if type(a) is tuple else a  # A tuple of floats is plain, but not one of stand-ins.
        alike = type(a) is Made and a.build is b.build and len(a.parts) == len(b.parts)
        return alike and all(_same_outline(x, y, pairs) for x, y in zip(a.parts, b.parts))
    b = b.value if issubclass(type(b), AnyStandIn) else b
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a is not b:
        return type(a._value) is Symbol and pairs[a._value] is b._value
    return same_contents(a, [b]) if type(a) is np.ndarray is type(b) else same(a, b)
