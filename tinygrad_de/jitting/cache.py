"""The specialisations of one function, and what happens when the last one does not fit a call."""

from __future__ import annotations

import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from tinygrad_de.cpython import fork_safe_lock, without_collector
from tinygrad_de.engine.modes import current_mode, user_site, using
from tinygrad_de.jitting.source import Miss
from tinygrad_de.programs.trees import flatten

if TYPE_CHECKING:
    from tinygrad_de.jitting.specialisation import Specialisation, Writer

CAPACITY = 256
"""How many specialisations a function keeps, and `ALIKE` how many of them for the same shapes of arguments."""
ALIKE = 32
RESTLESS_TRACES, RESTLESS_CALLS = 10, 200
"""So many traces for known shapes within so many calls earn a warning."""

_NO_PROGRAM = Miss("")


def _no_program(args: Any, kwargs: Any, recording: bool) -> Miss:
    return _NO_PROGRAM


def entry_point(cache: Cache) -> Callable[..., Any]:
    """The hot path: one frame, then the specialisation that was used last."""
    function, lock = cache.function, cache.lock

    def call(*args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        if not mode.plain:
            return function(*args, **kwargs)
        with lock:
            cache.calls += 1
            result = cache.latest(args, kwargs, mode.recording)
            return cache.after_miss(result, args, kwargs) if type(result) is Miss else result

    return call


class Cache:
    """Native code has its own working memory, so calls hold `lock`.

    Attributes:
        by_shapes: The specialisations for each set of shapes of arguments, with the most recently used last.
        latest: The generated function of the specialisation that was used last. It is not tried while `shapes`, those
            of the last miss, keep switching: its guards come to the shapes only at their end.
        seen: By path, the floats and captured tensors of earlier traces, and `varying` the paths where they changed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.lock = function, fork_safe_lock()
        self.by_shapes: dict[Hashable, list[Specialisation]] = {}
        self.latest: Callable[..., Any] = _no_program
        self.shapes: Hashable = None
        self.seen: dict[str, Any] = {}
        self.varying: set[str] = set()
        self.calls, self.traces, self.warned = 0, 0, False
        self.causes: deque[tuple[int, str]] = deque(maxlen=RESTLESS_TRACES)

    @property
    def entries(self) -> list[Specialisation]:
        return [entry for entries in self.by_shapes.values() for entry in entries]

    def after_miss(self, miss: Miss, args: Any, kwargs: Any) -> Any:
        recording = current_mode().recording
        shapes = tuple([getattr(type(x), "shape", None) and x.shape for x in flatten([*args, *kwargs.values()])[0]])
        entries = self.by_shapes.pop(shapes, [])
        is_switch, self.shapes = shapes != self.shapes, shapes
        self.by_shapes[shapes], causes = entries, []
        for entry in reversed(entries):
            result = miss if entry.run is self.latest else entry.run(args, kwargs, recording)
            if type(result) is not Miss:
                entries.remove(entry)
                entries.append(entry)
                self.latest = _no_program if is_switch else entry.run
                return result
            causes.append(result)
        if causes:
            self._warn_if_restless(causes[0])
        try:
            return self._compile_and_run(entries, args, kwargs)
        finally:
            self._evict(entries)

    def _compile_and_run(self, entries: list[Specialisation], args: Any, kwargs: Any) -> Any:
        from tinygrad_de.watching.session import can_watch

        if not can_watch():
            warnings.warn(
                "td.jit cannot follow this Python's bytecode, so it runs eagerly", RuntimeWarning, stacklevel=4
            )
            return self.function(*args, **kwargs)
        for _ in range(2):  # Another thread may change what the first trace has read.
            with without_collector():
                result = self._trace_and_run(entries, args, kwargs)
            if type(result) is not Miss:
                return result
        warnings.warn(f"td.jit: {result} changed during the trace, so this call runs eagerly", RuntimeWarning, 4)
        return self.function(*args, **kwargs)

    def _trace_and_run(self, entries: list[Specialisation], args: Any, kwargs: Any) -> Any:
        writer = self.write(args, kwargs)
        try:
            entry = writer.build(entries, lambda function: entry_point(Cache(function)))
            self.traces += 1
            if not writer.recording.once:
                entries.append(entry)
                self.latest = entry.run
            result = entry.run(args, kwargs, current_mode().recording)
        except BaseException:
            writer.recording.abandon()
            raise
        if type(result) is Miss:
            writer.recording.abandon()
        return result

    def _evict(self, latest: list[Specialisation]) -> None:
        latest[:] = [entry for entry in latest if not entry.is_dead()][-ALIKE:]
        room = CAPACITY
        for shapes, entries in reversed(list(self.by_shapes.items())):
            del entries[: max(len(entries) - room, 0)]
            room -= len(entries)
            if not entries:
                del self.by_shapes[shapes]

    def write(self, args: Any, kwargs: Any) -> Writer:
        from tinygrad_de.jitting.specialisation import Writer
        from tinygrad_de.jitting.tracer import record

        return Writer(record(self.function, args, kwargs, self.seen, self.varying))

    def preview(self, args: Any, kwargs: Any) -> Writer:
        with self.lock, using(trace=None, observers=()):
            writer = self.write(args, kwargs)
        writer.recording.abandon()
        return writer

    def _warn_if_restless(self, cause: str) -> None:
        self.causes.append((self.calls, cause))
        calls = self.calls - self.causes[0][0] + 1
        if len(self.causes) == RESTLESS_TRACES and calls <= RESTLESS_CALLS and not self.warned:
            self.warned, site = True, user_site()
            culprit = Counter(cause for _, cause in self.causes).most_common(1)[0][0]
            warnings.warn_explicit(
                f"td.jit: {getattr(self.function, '__name__', type(self.function).__name__)} was traced "
                f"{RESTLESS_TRACES} times in {calls} calls, because {culprit} keeps changing. Pass a changing number "
                "as a float or a tensor",
                RuntimeWarning,
                site.file,
                site.line,
            )
