"""The switches that change what applying a primitive does. They live in one context variable, so threads are apart."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import FrameType, FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar, overload

from tinygrad_de.cpython import paused

P = ParamSpec("P")
R = TypeVar("R")

_PLAIN = frozenset({int, float, bool, str, type(None)})

Scope: TypeAlias = "tuple[Scope | None, str, Any]"
"""One call in progress: (enclosing scope, kind, subject). Each call has its own tuple, so compare with `is`.

The kinds are "module" (subject: the module), "composite" (its name) and "backward" (the node whose rule is running).
"""

Observer: TypeAlias = Callable[..., Any]
"""`observer(primitive, inputs, attributes, proceed)` wraps each application, and returns `proceed(*inputs)`."""


class Mode:
    """Never changed once made. `plain` says that nothing traces or observes, so the fast paths apply."""

    __slots__ = ("observers", "plain", "recording", "scope", "site", "trace")

    def __init__(
        self,
        recording: bool,
        trace: Any,
        observers: tuple[Observer, ...],
        scope: Scope | None,
        site: Site | None = None,
    ) -> None:
        self.recording = recording
        self.trace = trace
        self.observers = observers
        self.scope = scope
        self.site = site  # Of the step that is being replayed, whose own line is no longer on the call stack.
        self.plain = trace is None and not observers


MODE = ContextVar("tinygrad_de_mode", default=Mode(True, None, (), None))  # noqa: B039 (a Mode is never changed)
current_mode = MODE.get


class using:
    """Change some of `recording`, `trace`, `observers` and `scope` for a block, or for each call of a function."""

    __slots__ = ("_changes", "_token")

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        mode, changed = current_mode(), self._changes.get
        self._token = MODE.set(
            Mode(
                changed("recording", mode.recording),
                changed("trace", mode.trace),
                changed("observers", mode.observers),
                changed("scope", mode.scope),
            )
        )

    def __exit__(self, *_: object) -> None:
        MODE.reset(self._token)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def changed(*args: P.args, **kwargs: P.kwargs) -> R:
            with using(**self._changes):
                return function(*args, **kwargs)

        return changed


@overload
def no_grad() -> using: ...
@overload
def no_grad(function: Callable[P, R], /) -> Callable[P, R]: ...
def no_grad(function: Any = None, /) -> Any:
    """Record no graph inside this block or decorated function.

    >>> import tinygrad_de as td
    >>> with td.no_grad():
    ...     (td.Tensor(2.0, requires_grad=True) * 3).requires_grad
    False
    """
    return using(recording=False) if function is None else using(recording=False)(function)


@overload
def enable_grad() -> using: ...
@overload
def enable_grad(function: Callable[P, R], /) -> Callable[P, R]: ...
def enable_grad(function: Any = None, /) -> Any:
    """Record the graph inside this block or decorated function, even under `no_grad`.

    >>> import tinygrad_de as td
    >>> with td.no_grad(), td.enable_grad():
    ...     (td.Tensor(2.0, requires_grad=True) * 3).requires_grad
    True
    """
    return using(recording=True) if function is None else using(recording=True)(function)


def observing(observer: Observer) -> using:
    """Pass every primitive that runs in this block, forward or backward, through `observer`."""
    return using(observers=(*current_mode().observers, observer))


def notify(event: str, subject: Any) -> None:
    """Call the observers that have a method named `event`.

    The events are `after_new(tensor)` for one made from data, `before_write(cell)`, and around a call
    `before_scope(scope)`, `before_call((function, args, kwargs))` and, still inside it, `after_scope(result)`.
    """
    for observer in current_mode().observers:
        if hasattr(observer, event):
            getattr(observer, event)(subject)


def call_in_scope(kind: str, subject: Any, function: Callable[..., R], args: Any, kwargs: Any) -> R:
    """Call a function so that the nodes it makes know where they come from."""
    mode = current_mode()
    if mode.plain and not mode.recording:  # It will make none.
        return function(*args, **kwargs)
    token = MODE.set(Mode(mode.recording, mode.trace, mode.observers, (mode.scope, kind, subject)))
    try:
        if not mode.observers:
            return function(*args, **kwargs)
        notify("before_scope", current_mode().scope)
        notify("before_call", (function, args, kwargs))
        result = function(*args, **kwargs)
        notify("after_scope", result)
        return result
    finally:
        MODE.reset(token)


def unwatched(function: Callable[..., R], *args: Any) -> R:
    """Call a function that runs users' code only by `cpython.resumed`. In a trace, that is several times quicker."""
    trace = current_mode().trace
    return function(*args) if trace is None else paused(_at_one_site, trace, function, args, {})


def _at_one_site(trace: Any, function: Callable[..., R], args: Any, kwargs: Any) -> R:
    outer, trace.site = trace.site, trace.site or user_site()
    try:
        return function(*args, **kwargs)
    finally:
        trace.site = outer


def call_own_code(function: Callable[..., R], args: Any, kwargs: Any) -> R:
    """Call one of this package's functions. A trace watches it only if an argument could run users' code."""
    trace = current_mode().trace
    if trace is None or trace.site is not None or not _runs_no_user_code((*args, *kwargs.values())):
        return function(*args, **kwargs)
    result: R = paused(_at_one_site, trace, function, args, kwargs)
    return result


def _runs_no_user_code(arguments: Iterable[Any]) -> bool:
    for argument in arguments:
        kind = type(argument)
        if kind is tuple or kind is list or kind is dict:
            if not _runs_no_user_code(argument.values() if kind is dict else argument):
                return False
        elif kind is FunctionType:
            if argument.__closure__ is not None or not argument.__code__.co_filename.startswith(_OWN_CODE):
                return False
        elif kind not in _PLAIN and kind.__name__ not in ("Tensor", "Parameter", "FloatStandIn"):
            return False
    return True


def composite(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function built from primitives, so that drawings and reports can show it as one operation."""
    name = function.__name__

    def in_scope(*args: Any, **kwargs: Any) -> R:
        return call_in_scope("composite", name, function, args, kwargs)

    @functools.wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
        if current_mode().trace is None:
            return call_in_scope("composite", name, function, args, kwargs)
        return call_own_code(in_scope, args, kwargs)

    return scoped


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        # A notebook keeps each cell's code under a made-up file name, and knows the cell's number.
        shell = getattr(sys.modules.get("IPython"), "get_ipython", type(None))()
        label = shell and shell.compile.format_code_name(self.file)
        return f"{' '.join(label)}, line {self.line}" if label else f"{self.file}:{self.line}"


_OWN_CODE = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__, "<tinygrad_de")


def user_site() -> Site:
    """The innermost line on the call stack that is outside this package."""
    if (site := current_mode().site) is not None:
        return site
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_CODE):
        frame = frame.f_back
    return tuple.__new__(Site, (frame.f_code.co_filename, frame.f_lineno))  # Site(...) at half the cost.
