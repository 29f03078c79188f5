"""Running a function while the interpreter reports each of its frames and instructions."""

from __future__ import annotations

import functools
import gc
import reprlib
import sys
from collections.abc import Callable
from types import CellType, FrameType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from tinygrad_de.cpython import Pausable, cached_results, reachable, stop_reporting, tracing_frames, variables_of
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Symbol, TraceError
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import tracing
from tinygrad_de.programs.trees import flatten
from tinygrad_de.watching import purity
from tinygrad_de.watching.frames import Follower
from tinygrad_de.watching.ledger import is_opened
from tinygrad_de.watching.places import Argument, Contents, Field, Place, Whole
from tinygrad_de.watching.purity import Trust
from tinygrad_de.watching.values import ABSENT, all_atoms, is_atom, same
from tinygrad_de.watching.watcher import Watcher

_WRAPPERS = tuple(f"{purity.PACKAGE}.{name}" for name in ("transforms", "programs", "engine.modes"))
_HOLDERS = frozenset({CellType, MethodType, tuple, dict, list})
_OUR_DATA = (Tensor, Node, Symbol, Program)


class _Session(Pausable):
    """The trace function. A session inside another passes the events on, so that both watchers see them."""

    def __init__(self, watcher: Watcher) -> None:
        outer = getattr(sys.gettrace(), "__self__", None)
        self.watchers: list[Watcher] = [*(outer.watchers if type(outer) is _Session else ()), watcher]
        self.muted = 0
        self.follows_own_code = any(x.follows_own_code for x in self.watchers)
        self.skipped: set[str | None] = set()  # Modules' names. Most calls come to no more than a look at these.

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if (module := frame.f_globals.get("__name__")) in self.skipped or self.muted:
            return None
        code, caller = frame.f_code, frame.f_back and frame.f_back.f_trace
        trust = purity.trust_of(module)
        if trust is Trust.TRUSTED or (trust is Trust.OWN and not self.follows_own_code):
            self.skipped.add(module)
            return None
        if current_mode().trace is None:  # It is run time.
            return None
        if code.co_name == "__del__" or (module, code.co_name) == ("copyreg", "_slotnames"):  # It only fills a cache.
            trust = Trust.MUTED
        if trust is Trust.STANDARD and type(caller) is not _Frame and not any(x.knows(code) for x in self.watchers):
            return None
        frame.f_trace_lines = False
        if trust is Trust.MUTED:
            self.muted += 1
            return self._until_return
        is_own = trust is Trust.OWN
        for watcher in self.watchers:
            if is_own and code.co_argcount:
                watcher.enter_own(code, variables_of(frame).get(code.co_varnames[0]))
            watcher.enter(code, is_own)
        followers = [Follower(watcher, frame, is_own) for watcher in self.watchers]
        callers = [x for x in caller.followers if x.callee is code] if type(caller) is _Frame else []
        frame.f_trace = local = _Frame(followers, callers)
        frame.f_trace_opcodes = True
        return local

    def _until_return(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self.muted -= 1
        return self._until_return

    def before_collection(self, phase: str, _: Any) -> None:
        """Finalisers, and other libraries' callbacks, may run at any moment and are no part of the function."""
        self.muted += phase == "start" and getattr(sys.gettrace(), "__self__", None) is self

    def after_collection(self, phase: str, _: Any) -> None:
        self.muted -= phase == "stop" and getattr(sys.gettrace(), "__self__", None) is self


class _Frame:
    """The trace function of one frame. `callers` follow the frame that called it directly."""

    __slots__ = ("callers", "followers")

    def __init__(self, followers: list[Follower], callers: list[Follower]) -> None:
        self.followers, self.callers = followers, callers

    def __call__(self, frame: FrameType, event: str, value: Any) -> _Frame:
        try:
            for follower in self.followers:
                if event == "opcode":
                    follower.callee = None
                    for action, argument in follower.actions.get(frame.f_lasti, ()):
                        action(follower, argument)
                elif event == "exception":
                    follower.stack.clear()
                    follower.watcher.caught(value[1])
                elif event == "return":
                    self._hand_back(follower.watcher, value)
                    stop_reporting(frame)
                    del follower.frame  # The frame holds the follower.
        except BaseException:  # An error from a trace function switches it off.
            stop_reporting(frame, callers_too=True)
            raise
        return self

    def _hand_back(self, watcher: Watcher, result: Any) -> None:
        caller = next((x for x in self.callers if x.watcher is watcher and x.stack), None)
        if caller is None:
            watcher.use(result)
        else:
            caller.stack[-1] = result


def run_watched(watcher: Watcher, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, inside a trace. After an error, what it has changed in Python is put back."""
    inner = function.__func__ if type(function) is MethodType else function
    code = inner.__code__ if type(inner) is FunctionType else None
    names = code.co_varnames[inner is not function : code.co_argcount] if code else ()
    session = _Session(watcher)
    trace_function = session.on_call
    gc.callbacks.insert(0, session.before_collection)
    gc.callbacks.append(session.after_collection)
    try:
        watcher.root(function, getattr(function, "__name__", type(function).__name__))
        watcher.root(args, ("args", *names), Argument)
        watcher.root(kwargs, ("kwargs",), Argument)
        given = [*watcher.read_whole(args), *watcher.read_whole(kwargs)]
        watcher.use(function)
        if not (purity.is_watched(inner) and purity.names_its_arguments(inner)):
            watcher.used(*given)
        with tracing_frames(trace_function):
            result = function(*args, **kwargs)
            was_followed = sys.gettrace() is trace_function
        if watcher.error is not None:
            raise watcher.error
        if not was_followed:
            raise TraceError(f"{watcher.purpose}: a debugger has started inside the function. Debug it eagerly")
        watcher.finish()
        return result
    except BaseException:
        watcher.restore()
        raise
    finally:
        gc.callbacks.remove(session.before_collection)
        gc.callbacks.remove(session.after_collection)


def count_as_outside(watcher: Watcher, function: Callable[..., Any]) -> None:
    """Prepare to watch one of this package's functions that holds the user's function and objects."""

    def is_theirs(value: Any) -> bool:
        kind = type(value)
        if kind in _HOLDERS:
            return False
        module = value.__globals__.get("__name__") if kind is FunctionType else kind.__module__
        return kind is Program or not _wraps(module)

    for value in reachable([function], is_theirs):
        if not issubclass(type(value), _OUR_DATA) and is_theirs(value) and is_opened(value):
            watcher.root(value, getattr(value, "__name__", type(value).__name__) if callable(value) else "an argument")
            watcher.use(value)


@functools.lru_cache(maxsize=1024)
def _wraps(module: str | None) -> bool:
    """Whether a module is one of ours whose functions and objects hold the user's."""
    return str(module).startswith(_WRAPPERS) and purity.trust_of(module) is Trust.TRUSTED


def is_log(place: Place) -> bool:
    """Whether a changed place is a list that was only appended to."""
    return type(place) is Whole and not place.read


def leaves_a_mark(watcher: Watcher) -> bool:
    """Whether a run has changed what it read, or has stored more than plain values."""

    def is_plain(place: Place) -> bool:
        return all_atoms(place.now()[len(place.value) :]) if is_log(place) else is_atom(place.now())

    return any(place.read or not is_plain(place) for place in watcher.changes())


def _differs_beyond_tensors(place: Place) -> bool:
    if type(place) is Contents:
        return True
    (old, old_structure), (new, new_structure) = flatten(place.value), flatten(place.now())
    alike = (same(a, b) or (type(a) is type(b) and not is_atom(a)) for a, b in zip(old, new))
    return old_structure != new_structure or not all(alike)


def refuse_counters(watcher: Watcher, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """If a run has changed plain values that it also read, run it again to see whether they have now settled."""
    if not any(place.read and _differs_beyond_tensors(place) for place in watcher.changes()):
        return
    again = Watcher(watcher.purpose)
    try:
        with tracing(watcher.purpose):
            run_watched(again, function, args, kwargs)
    except Exception:  # It is for the next call to raise that, as it would eagerly.
        return
    try:
        for place in again.changes():
            if place.read and _differs_beyond_tensors(place):
                old, new = place.value, place.now()
                shown = type(place) is not Whole and all(is_atom(x) or x is ABSENT for x in (old, new))
                detail = f" (from {reprlib.repr(old)} to {reprlib.repr(new)})" if shown else ""
                raise TraceError(
                    f"{watcher.purpose}: the function changes {place.path} each time it runs{detail}, but its Python "
                    "code runs only while tracing. Keep a counter or other state in a tensor, or change it outside"
                )
    finally:
        again.restore()


@functools.cache
def can_watch() -> bool:
    """Whether this interpreter reports what it runs in the way that `cpython` expects."""
    settings, marker = SimpleNamespace(unread=1, table={"key": 2, "unread": 3}), Tensor.__new__(Tensor)
    caches = [functools.lru_cache(size)(lambda key: marker) for size in (None, 2)]
    source = "import operator\ndef sample(x): x.written = operator.neg(getattr(x, 'table')['key'])"
    namespace: dict[str, Any] = {"__name__": "sample"}
    exec(source, namespace)
    watcher = Watcher("a self-test")
    with tracing(watcher.purpose):
        run_watched(watcher, namespace["sample"], (settings,), {})
    keys = {(x.key, x.written) for x in watcher.places.values() if type(x) is not Field and type(x.key) is str}
    seen = {("key", False), ("neg", False), ("written", True)} <= keys and ("unread", False) not in keys
    return seen and all([cache(0), cache(1)] == cached_results(cache) for cache in caches)
