"""`jit`, and the object that it returns."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from tinygrad_de.jitting.cache import Cache, entry_point
from tinygrad_de.jitting.jitted import Forwarding
from tinygrad_de.programs.program import Program

if TYPE_CHECKING:
    from tinygrad_de.jitting.specialisation import Writer

P = ParamSpec("P")
R = TypeVar("R")


class Jitted(Generic[P, R]):
    """What `jit` returns. `__call__` is a slot, so that calling goes straight to the entry point."""

    __slots__ = ("__call__", "__dict__", "__weakref__", "__wrapped__", "_cache")
    __wrapped__: Callable[P, R]
    _cache: Cache

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __init__(self, function: Callable[P, R]) -> None:
        cache = Cache(function)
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

    def rewrapped(self, function: Callable[P, R]) -> Jitted[P, R]:
        return jit(function)

    def __repr__(self) -> str:
        return f"td.jit({self.__wrapped__!r})"


class JittedObject(Forwarding, Jitted[P, R]):
    """A jitted module, or other callable object."""

    __slots__ = ()


def preview(function: Jitted[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Writer:
    """All that a call would compile, with the cells that it reads and writes. Nothing is compiled, run or cached."""
    return function._cache.preview(args, kwargs)


def jit(function: Callable[P, R]) -> Jitted[P, R]:
    """Compile a function, a method or a module to native code. It gives the eager result, or says why it cannot.

    The function may be a whole training step, with `backward` and an optimizer. Its Python code runs only while it is
    traced, which happens again when shapes change or any Python value that it has read does.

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
