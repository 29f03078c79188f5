"""Which eager calls run as native code. No result depends on time, or on what has run before."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np
from numpy import ndarray

from tinygrad_de.engine.dispatch import scalar
from tinygrad_de.engine.modes import call_own_code, current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.native.layouts import lie_alike
from tinygrad_de.ops import Primitive

if TYPE_CHECKING:
    from tinygrad_de.native.fused import Fused

P = ParamSpec("P")
R = TypeVar("R")

WINDOWED = 4096
"""From this many elements on, native code repays its planning for a function of sliding windows."""
MANY_PASSES = 32768
"""The same for one that only makes several passes over its input."""
MANY_OPS = 256
"""The same for one made of dozens of operations, whose time goes to Python."""
MANY_STEPS = 64
"""The same for a loss, whose shape changes less often."""
WORTH_A_PLAN = 2048
"""On fewer elements, a function that usually needs no plan gets none, and none is padded to share one."""
PATIENCE = 8
"""How often an exact function runs on NumPy for the same shapes before it is compiled."""

_ATOMS = frozenset({int, float, bool, str, type(None)})
_INTEGERS = frozenset({int})


def native(
    size: int = 0, *, exact: bool = False, pointwise: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Run a pure function and its derivative as native code, if its first tensor has at least `size` elements.

    Its arguments are CPU tensors, plain values and functions, and its results tensors; both may be in tuples, lists
    and dicts. Any other call runs the function as it is.

    Native sums and exponentials round differently from NumPy's, so shapes alone decide which runs. An `exact` function
    uses only arithmetic, square roots, comparisons and movement, which give the same bits either way. It is compiled
    only for shapes that keep coming, or at once if an input needs a gradient, since that is a sum. A `pointwise`
    function works element by element and never looks at a shape, so it is planned once for all shapes. Its floats may
    arrive as scalar tensors, so that new values need no plan either: check them before calling it.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def choose(*args: P.args, **kwargs: P.kwargs) -> R:
            if not current_mode().plain or (size and _first_size(args or kwargs.values()) < size):
                return call_own_code(function, args, kwargs)
            if pointwise and float in map(type, (*args, *kwargs.values())):
                args, kwargs = _with_scalars(args, kwargs)
            key: list[Any] = [function, *kwargs]
            tensors: list[Tensor] = []
            if not _describe((*args, *kwargs.values()) if kwargs else args, key, tensors):
                return function(*args, **kwargs)
            any_shape = pointwise and lie_alike(tensors)
            if pointwise and not any_shape and _first_size(tensors) < WORTH_A_PLAN:
                return function(*args, **kwargs)
            for x in tensors:
                value = x._value
                key += (value.dtype, not value.ndim) if any_shape else (value.shape, value.strides, value.dtype)
            if exact and not keeps_coming(*key) and not _needs_gradient(tensors):
                return function(*args, **kwargs)
            entry = _entry(tuple(key))
            if not entry.is_planned:
                from tinygrad_de.native.fused import fuse

                entry.fused = fuse(function, args, kwargs, exact, any_shape)
                entry.is_planned = True
            return function(*args, **kwargs) if entry.fused is None else entry.fused(tensors)

        return choose

    return decorate


def as_input(number: Any, x: Tensor) -> Any:
    """A float that users may anneal, in x's dtype. As a plain argument, each of its values would be planned anew."""
    if type(number) is float and type(x._value) is ndarray and current_mode().plain:
        return scalar(number, x._value.dtype)
    return number


def keeps_coming(*key: Hashable) -> bool:
    """Count a call. It may only choose between ways that give the same bits."""
    return next(_counter(key)) > PATIENCE


@functools.lru_cache(maxsize=1024)
def _counter(key: tuple[Any, ...]) -> Iterator[int]:
    """These are kept apart from the plans, which shapes that never come again would otherwise push out."""
    return itertools.count(1)


def _needs_gradient(tensors: list[Tensor]) -> bool:
    return current_mode().recording and any(x.requires_grad for x in tensors)


def _first_size(arguments: Iterable[Any]) -> int:
    for argument in arguments:
        if isinstance(argument, Tensor):
            return argument._value.size  # type: ignore[no-any-return]
    return 0


def _with_scalars(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments with their floats as tensors, if they could only be promoted to one dtype."""
    arguments = (*args, *kwargs.values())
    operands = [x for x in arguments if type(x) not in _ATOMS]
    if not all(isinstance(x, Tensor) and type(x._value) is ndarray for x in operands):
        return args, kwargs
    if len({x._value.dtype for x in operands}) != 1 or operands[0]._value.dtype.kind != "f":
        return args, kwargs
    converted = [as_input(x, operands[0]) for x in arguments]
    return converted[: len(args)], dict(zip(kwargs, converted[len(args) :]))


def _describe(items: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> bool:
    """Collect the tensors, and add all else that a trace could depend on to `key`. False if that cannot be done."""
    for item in items:
        kind = type(item)
        if isinstance(item, Tensor):
            if type(item._value) is not ndarray:
                return False
            key.append(Tensor)
            tensors.append(item)
        elif kind in _ATOMS:
            key += kind, item or repr(item)  # Equality alone would confuse 1, 1.0 and True, or 0.0 and -0.0.
        elif kind is tuple and _INTEGERS.issuperset(map(type, item)):  # Such as a shape.
            key.append(item)
        elif kind is tuple or kind is list or kind is dict:
            key += kind, tuple(item) if kind is dict else len(item)
            if not _describe(item.values() if kind is dict else item, key, tensors):
                return False
        elif kind is FunctionType or kind is Primitive or isinstance(item, np.dtype):
            key.append(item)
        else:
            return False
    return True


class _Entry:
    """Once it `is_planned`, it has no `fused` only if the function cannot run as native code."""

    __slots__ = ("fused", "is_planned")

    def __init__(self) -> None:
        self.fused: Fused | None = None
        self.is_planned = False


@functools.lru_cache(maxsize=1536)
def _entry(key: tuple[Any, ...]) -> _Entry:
    return _Entry()
