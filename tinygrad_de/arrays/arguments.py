"""Checking the axes and shapes that users pass."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_de.ops import Shape

Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]


def as_integers(values: Any, operation: str) -> Shape:
    """One integer or a sequence of them, as a tuple of Python ints."""
    try:
        if isinstance(values, (tuple, list, range)) or getattr(values, "shape", None):
            return tuple(map(operator.index, values))
        return (operator.index(values),)
    except TypeError:
        raise TypeError(f"{operation}: expected an integer or a sequence of integers, got {values!r}") from None


def as_count(operation: str, name: str, value: Any, least: int = 1) -> int:
    """An integer of at least `least`."""
    if not hasattr(value, "__index__") or isinstance(value, bool):
        raise TypeError(f"{operation}: {name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{operation}: {name} must be at least {least}, got {value}")
    return operator.index(value)


def as_shape(shape: Any, operation: str) -> Shape:
    sizes = as_integers(shape, operation)
    if sizes and min(sizes) < 0:
        raise ValueError(f"{operation}: sizes cannot be negative, got {sizes}")
    return sizes


def unpacked(arguments: tuple[Any, ...]) -> Any:
    """Let `f(2, 3)` mean `f((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


def as_axis(axis: Any, ndim: int, operation: str) -> int:
    """An axis counted from 0."""
    if type(axis) is not int:
        if not isinstance(axis, np.integer):
            raise TypeError(f"{operation}: the axis must be one integer, got {axis!r}")
        axis = int(axis)
    if not -ndim <= axis < ndim:
        allowed = f"use one from {-ndim} to {ndim - 1}" if ndim else "a tensor of shape () has none"
        raise np.exceptions.AxisError(f"{operation}: axis {axis} is out of range: {allowed}")
    return axis % ndim  # type: ignore[no-any-return]


def as_axes(axes: Axes, ndim: int, operation: str) -> Shape:
    """Distinct axes counted from 0, in the order given. None means all."""
    if axes is None:
        return tuple(range(ndim))
    if type(axes) is int:
        return (as_axis(axes, ndim, operation),)
    found = tuple([as_axis(axis, ndim, operation) for axis in as_integers(axes, operation)])
    if len(set(found)) < len(found):
        raise ValueError(f"{operation}: axes {axes} repeat an axis. Name each once")
    return found


def replaced(values: Shape, axis: int, *new: int) -> Shape:
    """The tuple with `new` in place of its item at `axis`."""
    return (*values[:axis], *new, *values[axis + 1 :])


def fits(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target`."""
    return len(shape) <= len(target) and all(size in (1, goal) for size, goal in zip(shape[::-1], target[::-1]))
