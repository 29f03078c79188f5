"""`jit`, and its small relative for eager library code."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from tinygrad_de.engine.modes import current_mode
from tinygrad_de.jitting.cache import Cache, PatientCache
from tinygrad_de.jitting.source import Miss
from tinygrad_de.jitting.values import Opaque
from tinygrad_de.programs.program import Program

if TYPE_CHECKING:
    from tinygrad_de.jitting.specialisation import Writer

P = ParamSpec("P")
R = TypeVar("R")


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


class Jitted(Opaque, Generic[P, R]):
    """What `jit` returns. `__call__` is a slot, so that calling goes straight to the entry point."""

    __slots__ = ("__call__", "__dict__", "__weakref__", "__wrapped__", "_cache")
    __wrapped__: Callable[P, R]
    _cache: Cache

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __init__(self, function: Callable[P, R]) -> None:
        cache = Cache(function, pure=False)
        for name, value in {"_cache": cache, "__call__": entry_point(cache), "__wrapped__": function}.items():
            object.__setattr__(self, name, value)
        for name in functools.WRAPPER_ASSIGNMENTS:
            if hasattr(function, name):
                vars(self)[name] = getattr(function, name)

    def program(self, *args: Any, **kwargs: Any) -> tuple[Program, dict[int, int]]:
        """Trace a call without running it. Returns the program, and which output overwrites which input."""
        writer = preview(self, args, kwargs)
        return writer.program, writer.in_place

    @property
    def traces(self) -> int:
        """How many calls have had to trace the function."""
        return self._cache.traces

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None or type(self.__wrapped__) is not FunctionType else MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles start with an empty cache. A decorated function goes by its name, as any function does."""
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (jit, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"td.jit({self.__wrapped__!r})"


class JittedObject(Jitted[P, R]):
    """A jitted module, or other callable object. In all but calls it is that object, so it can be a layer."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]  # type: ignore[index]


def preview(function: Jitted[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Writer:
    """All that a call would compile, with the cells that it reads and writes. Nothing is compiled, run or cached."""
    return function._cache.preview(args, kwargs)


def jit(function: Callable[P, R]) -> Jitted[P, R]:
    """Compile a function, a method or a module to native code. It gives the eager result, or says why it cannot.

    The function may be a whole training step, with `backward` and an optimizer. Its Python code runs only while it is
    traced, which happens again when shapes change or any Python value that it can see does.

    >>> import tinygrad_de as td
    >>> w = td.Tensor([1.0, 2.0], requires_grad=True)
    >>> optimizer = td.optim.SGD([w], lr=0.25)
    >>> @td.jit
    ... def step(target):
    ...     optimizer.zero_grad()
    ...     loss = ((w - target) ** 2).sum()
    ...     loss.backward()
    ...     optimizer.step()
    ...     return loss
    >>> [step(td.zeros(2)).item() for _ in range(3)]
    [5.0, 1.25, 0.3125]
    """
    if issubclass(type(function), Jitted):
        return function  # type: ignore[return-value]
    if not callable(function):
        raise TypeError(f"td.jit: expected a function or a module, got {type(function).__name__}")
    is_function = isinstance(function, FunctionType | MethodType | functools.partial | type)
    return Jitted(function) if is_function else JittedObject(function)


def accelerated(function: Callable[P, R]) -> Callable[P, R]:
    """Let eager library code switch to a compiled `function` on the CPU, once the same shapes have come a few times.

    Only what can be reached from its arguments is guarded, not its globals or closure. It may assign to tensors, and
    read those that are never replaced, such as the random state. It must use only operations whose native results are
    NumPy's to the bit (arithmetic, square roots, comparisons, integer operations and movement), so that nobody can
    tell when the switch happens.
    """
    return functools.wraps(function)(entry_point(PatientCache(function, pure=True)))
