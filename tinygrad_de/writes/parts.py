"""Some elements of a tensor, and the same elements in the tensor that a view was taken from."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.ops import Shape
from tinygrad_de.ops.movement import IOTA, RESHAPE, SLICE, TRANSPOSE


class Box(NamedTuple):
    """The elements `starts + i * steps`, for every i below `counts`."""

    starts: Shape
    steps: Shape
    counts: Shape

    @staticmethod
    def whole(shape: Shape) -> Box:
        return Box((0,) * len(shape), (1,) * len(shape), shape)

    def is_whole(self, shape: Shape) -> bool:
        return self.counts == shape and min(self.steps, default=1) > 0


Part: TypeAlias = Any
"""A `Box`, or positions in row-major order: a Tensor of them, or a NumPy array where they serve only to keep track."""


def row_major(shape: Shape) -> list[int]:
    """How far the position moves with one step along each axis."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def with_shape(x: Tensor, shape: Shape) -> Tensor:
    """`reshape` for library code: no checks, no tie to `x`, and `x` itself if nothing changes."""
    return x if x._value.shape == shape else apply(RESHAPE, x, shape=shape)


def positions_of(part: Part, shape: Shape, device: str | None) -> Any:
    """A part as positions: on a device, or else in NumPy."""
    if type(part) is not Box:
        return part
    positions: Any = np.zeros((), INT64) if device is None else Tensor(0, device=device)
    for axis, (start, step, count, stride) in enumerate(zip(*part, row_major(shape))):
        steps = np.arange(count) if device is None else apply(IOTA, size=count, dtype=INT64, device=device)
        positions = positions + (steps * (step * stride) + start * stride).reshape(
            count, *[1] * (len(shape) - axis - 1)
        )
    return positions


def _moved(positions: Any, shape: Shape, strides: Sequence[int], offset: int) -> Any:
    """Positions in a tensor of `shape` whose axes have these strides in another."""
    moved = positions * 0 + offset
    for size, own, stride in zip(shape, row_major(shape), strides):
        if size > 1:
            moved = moved + positions // own % size * stride
    return moved


class Move(ABC):
    """A way to take a view. `argument` is what the view's tie remembers, and `shape` is always the view's."""

    cuts_gradient = False

    @abstractmethod
    def take(self, source: Tensor, argument: Any, shape: Shape) -> Tensor:
        """The view, with no tie."""

    @abstractmethod
    def lift(self, part: Part, argument: Any, shape: Shape, source: Shape, device: str | None) -> Part:
        """A part of the view as a part of its source."""

    def arrange(self, value: Tensor, part: Part, lifted: Part, argument: Any) -> Tensor:
        """The values for a part, in the shape of the lifted part."""
        return with_shape(value, lifted.counts if type(lifted) is Box else lifted.shape)


class Reshape(Move):
    """Also the move that changes nothing."""

    def take(self, source: Tensor, argument: Any, shape: Shape) -> Tensor:
        return with_shape(source, shape)

    def lift(self, part: Part, argument: Any, shape: Shape, source: Shape, device: str | None) -> Part:
        if type(part) is not Box or shape == source:
            return part
        if part.is_whole(shape):
            return Box.whole(source)
        if [size for size in shape if size != 1] != [size for size in source if size != 1]:
            return positions_of(part, shape, device)
        long_axes = (axis for axis, size in zip(zip(*part), shape) if size != 1)
        return Box(*zip(*[(0, 1, 1) if size == 1 else next(long_axes) for size in source]))


class Detach(Reshape):
    cuts_gradient = True


class Transpose(Move):
    """The argument is the order of the axes."""

    def take(self, source: Tensor, argument: Any, shape: Shape) -> Tensor:
        return apply(TRANSPOSE, source, axes=argument)

    def lift(self, part: Part, argument: Any, shape: Shape, source: Shape, device: str | None) -> Part:
        if type(part) is Box:
            return Box(*[tuple([numbers[axis] for axis in _inverse(argument)]) for numbers in part])
        strides = row_major(source)
        return _moved(part, shape, [strides[axis] for axis in argument], 0)

    def arrange(self, value: Tensor, part: Part, lifted: Part, argument: Any) -> Tensor:
        return apply(TRANSPOSE, value, axes=_inverse(argument)) if type(part) is Box else value


def _inverse(axes: Shape) -> Shape:
    return tuple(map(axes.index, range(len(axes))))


class Slice(Reshape):
    """The argument is a `Box` of the source. The view has its elements, perhaps in another shape."""

    def take(self, source: Tensor, argument: Any, shape: Shape) -> Tensor:
        starts, steps, counts = argument
        return with_shape(apply(SLICE, source, starts=starts, steps=steps, shape=counts), shape)

    def lift(self, part: Part, argument: Any, shape: Shape, source: Shape, device: str | None) -> Part:
        starts, steps, counts = argument
        part = super().lift(part, None, shape, counts, device)
        if argument.is_whole(source):
            return part
        if type(part) is Box:
            return Box(
                tuple([start + step * own for start, step, own in zip(starts, steps, part.starts)]),
                tuple([step * own for step, own in zip(steps, part.steps)]),
                part.counts,
            )
        strides = row_major(source)
        offset = sum(start * stride for start, stride in zip(starts, strides))
        return _moved(part, counts, [step * stride for step, stride in zip(steps, strides)], offset)


class ShiftedSlice(Slice):
    """A slice that starts where a traced tensor says. The argument is a `Box`, and a shift in row-major positions."""

    def take(self, source: Tensor, argument: Any, shape: Shape) -> Tensor:
        positions = self.lift(Box.whole(shape), argument, shape, source.shape, source.device)
        return with_shape(source.reshape(-1)[positions], shape)

    def lift(self, part: Part, argument: Any, shape: Shape, source: Shape, device: str | None) -> Part:
        if device is None:
            return Box.whole(source)  # The write could be anywhere.
        box, shift = argument
        return positions_of(super().lift(part, box, shape, source, device), source, device) + shift


RESHAPED, DETACHED, TRANSPOSED, SLICED, SHIFTED = Reshape(), Detach(), Transpose(), Slice(), ShiftedSlice()
