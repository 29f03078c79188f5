"""The specialisations of one function, and what happens when the last one does not fit a call."""

from __future__ import annotations

import os
import sys
import threading
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from tinygrad_de.engine.modes import current_mode, user_site, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.jitting.source import Miss
from tinygrad_de.jitting.values import FLOATS, History
from tinygrad_de.programs.trees import flatten

if TYPE_CHECKING:
    from tinygrad_de.jitting.specialisation import Specialisation, Writer

CAPACITY = 32
RESTLESS_TRACES, RESTLESS_CALLS = 10, 200
"""So many traces within so many calls earn a warning."""
PATIENCE = 8
"""How often `accelerated` sees a call before it compiles it."""

_FIRST_CALL = Miss("")
_TRACING = threading.RLock()  # Tracing puts stand-ins into shared objects, which another trace must not take for real.
_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet([_TRACING])


def _release_locks() -> None:
    """The threads that held them do not exist in a forked child."""
    for lock in _LOCKS:
        lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_locks)


class Cache:
    """Specialisations, the most recently used first. Native code has its own working memory, so calls hold `lock`.

    Attributes:
        pure: Whether the function is known to depend on nothing but its arguments.
        latest: The generated function of the first specialisation.
    """

    __slots__ = ("calls", "causes", "entries", "function", "history", "latest", "lock", "pure", "traces", "warned")

    def __init__(self, function: Callable[..., Any], pure: bool) -> None:
        self.function, self.pure = function, pure
        self.entries: list[Specialisation] = []
        self.latest: Callable[..., Any] = lambda args, kwargs, recording: _FIRST_CALL
        self.lock, self.history = threading.RLock(), History()
        self.calls, self.traces, self.warned = 0, 0, False
        self.causes: deque[tuple[int, str]] = deque(maxlen=RESTLESS_TRACES)
        _LOCKS.add(self.lock)

    def after_miss(self, cause: Miss, args: Any, kwargs: Any) -> Any:
        recording, entries = current_mode().recording, self.entries
        for position, entry in enumerate(entries):
            if entry.run is not self.latest and type(result := entry.run(args, kwargs, recording)) is not Miss:
                entries.insert(0, entries.pop(position))
                self.latest = entry.run
                return result
        return self.unknown_call(cause, args, kwargs)

    def unknown_call(self, cause: Miss, args: Any, kwargs: Any) -> Any:
        self._warn_if_restless(cause)
        return self.compile_and_run(self.write(args, kwargs), args, kwargs)

    def compile_and_run(self, writer: Writer, args: Any, kwargs: Any) -> Any:
        entry = writer.build(self.entries)
        self.entries = [other for other in self.entries if not other.is_dead()][: CAPACITY - 1]
        self.traces += 1
        self.entries.insert(0, entry)
        self.latest = entry.run
        result = entry.run(args, kwargs, current_mode().recording)
        if type(result) is Miss:
            raise TraceError(
                f"td.jit: {result} changed between tracing the function and running it. If another thread changes it, "
                "pass it as an argument"
            )
        return result

    def write(self, args: Any, kwargs: Any) -> Writer:
        from tinygrad_de.jitting.capture import Tracer
        from tinygrad_de.jitting.specialisation import Writer

        with _TRACING:
            return Writer(Tracer(self.function, args, kwargs, self.history, self.pure).capture())

    def preview(self, args: Any, kwargs: Any) -> Writer:
        with self.lock, using(trace=None, observers=()):
            return self.write(args, kwargs)

    def _warn_if_restless(self, cause: str) -> None:
        self.causes.append((self.calls, cause))
        calls = self.calls - self.causes[0][0] + 1
        if len(self.causes) == RESTLESS_TRACES and calls <= RESTLESS_CALLS and not (self.warned or self.pure):
            self.warned, site = True, user_site()
            culprit = Counter(cause for _, cause in self.causes).most_common(1)[0][0]
            warnings.warn_explicit(
                f"td.jit: {getattr(self.function, '__name__', type(self.function).__name__)} was traced "
                f"{RESTLESS_TRACES} times in {calls} calls, because {culprit} keeps changing. Pass a changing number "
                "as a float or a tensor, and pad batches to a few fixed shapes",
                RuntimeWarning,
                site.file,
                site.line,
            )


class PatientCache(Cache):
    """Compiles only calls on the CPU that keep coming, and until then runs the function itself."""

    __slots__ = ("counts",)

    def __init__(self, function: Callable[..., Any], pure: bool) -> None:
        super().__init__(function, pure)
        self.counts: Counter[Hashable] = Counter()

    def unknown_call(self, cause: Miss, args: Any, kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        key = structure, *map(_outline, leaves)
        if len(self.counts) > 8 * CAPACITY:
            self.counts.clear()
        self.counts[key] += 1
        # Once the cache has overflowed, each further program must have earned twice as much as the last.
        if self.counts[key] > PATIENCE << max(0, self.traces - CAPACITY):
            writer = self.write(args, kwargs)
            if all(symbol.device == "cpu" for symbol in writer.program.steps):
                del self.counts[key]
                return self.compile_and_run(writer, args, kwargs)
            self.counts[key] = -sys.maxsize
        return self.function(*args, **kwargs)


def _outline(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf._value.shape, leaf._value.dtype
    return leaf if type(leaf) in (int, bool, str) else type(leaf) if type(leaf) in FLOATS else id(leaf)
