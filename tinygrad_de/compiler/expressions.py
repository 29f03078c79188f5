"""Array values as scalar expressions over strided memory, so that moving elements costs nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.elementwise import TRANSCENDENTAL

_COSTS = dict.fromkeys(TRANSCENDENTAL, 20) | {"divide": 4, "sqrt": 4, "mix": 200}


@dataclass(eq=False)
class Buffer:
    """A block of `size` elements. `Plan` says where it lives."""

    dtype: DType
    size: int
    device: str


class View(NamedTuple):
    """Element i is at `offset + sum(i * strides)` of `buffer`. With no buffer, that number is itself the element."""

    buffer: Buffer | None
    offset: int
    strides: Shape


class Expression:
    """One element, as a function of its position.

    `op` is an elementwise primitive's name, or one of: "literal" (`detail` is the number), "index" and "load"
    (`detail` is a View; a load's one input, if any, is added to the offset), and "sum", "max" and "min".
    `weight` estimates the instructions in it, `views` are all those in it, and `origin` is the traced step
    that it came from.
    """

    __slots__ = ("detail", "dtype", "inputs", "op", "origin", "views", "weight")

    def __init__(
        self, op: str, dtype: DType, inputs: Sequence[Expression] = (), detail: Any = None, origin: Any = None
    ) -> None:
        self.op, self.dtype, self.inputs, self.detail, self.origin = op, dtype, tuple(inputs), detail, origin
        weight = _COSTS.get(op, 1) if inputs else 0
        views: tuple[View, ...] = ()
        for x in inputs:
            weight, views = weight + x.weight, views + x.views
        if type(detail) is View:
            views += (detail,)
        self.weight: int = weight
        self.views: tuple[View, ...] = views if len(views) <= 8 else tuple(dict.fromkeys(views))

    def with_inputs(self, inputs: Sequence[Expression], detail: Any) -> Expression:
        return Expression(self.op, self.dtype, inputs, detail, self.origin)


def cost_of(op: str) -> int:
    return _COSTS.get(op, 1)


def walk(roots: Iterable[Expression]) -> list[Expression]:
    """Each distinct expression under `roots`, inputs first."""
    found: dict[Expression, None] = {}
    for root in roots:
        path = [root]
        while path:
            for x in path[-1].inputs:
                if x not in found:
                    if x.inputs:
                        path.append(x)
                        break
                    found[x] = None
            else:
                found[path.pop()] = None
    return list(found)


def rewrite(root: Expression, change: Callable[[Expression], Expression]) -> Expression:
    """Rebuild an expression, passing each part that has a view through `change`."""
    if not root.inputs or not root.views:
        return change(root) if root.views else root
    rebuilt: dict[Expression, Expression] = {}
    for old in walk([root]):
        new = old.with_inputs([rebuilt[x] for x in old.inputs], old.detail) if old.inputs and old.views else old
        rebuilt[old] = change(new) if type(new.detail) is View else new
    return rebuilt[root]


class Value(NamedTuple):
    """An array that has not necessarily been stored."""

    shape: Shape
    expression: Expression

    @staticmethod
    def of(view: View, shape: Shape) -> Value:
        assert view.buffer is not None
        return Value(shape, Expression("load", view.buffer.dtype, (), view))

    @property
    def view(self) -> View | None:
        """Where the elements lie, if they are in memory as they are."""
        return self.expression.detail if self.expression.op == "load" and not self.expression.inputs else None

    def moved(self, shape: Shape, move: Callable[[View], View]) -> Value:
        return Value(shape, rewrite(self.expression, lambda x: x.with_inputs(x.inputs, move(x.detail))))

    def arranged(self, shape: Shape, sources: Sequence[int | None]) -> Value:
        """Axis i of the result is axis `sources[i]` of this value, or repeats it where that is None."""
        kept = [None if axis is None or self.shape[axis] == 1 else axis for axis in sources]
        return self.moved(
            shape, lambda v: View(v.buffer, v.offset, tuple([0 if axis is None else v.strides[axis] for axis in kept]))
        )

    def broadcast(self, shape: Shape) -> Value:
        if shape == self.shape:
            return self
        return self.arranged(shape, [*[None] * (len(shape) - len(self.shape)), *range(len(self.shape))])

    def reshaped(self, shape: Shape) -> Value | None:
        """None if some view's axes would have to merge and are not adjacent in memory."""
        strides = {v.strides: _reshaped_strides(self.shape, v.strides, shape) for v in self.expression.views}
        if None in strides.values():
            return None
        return self.moved(shape, lambda v: View(v.buffer, v.offset, strides[v.strides] or ()))

    def layouts(self) -> list[Shape]:
        """The order of the axes, outermost first, in each array of full size that this value reads."""
        views = [v for v in self.expression.views if v.buffer is not None]
        return [order_of(self.shape, v) for v in views if extent(self.shape, v.strides) == math.prod(self.shape)]


def extent(shape: Shape, strides: Shape) -> int:
    """How many positions a view distinguishes."""
    return math.prod([size for size, stride in zip(shape, strides) if stride])


def order_of(shape: Shape, view: View) -> Shape:
    """The axes by falling stride, after those of size 1."""
    return tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(view.strides[axis]))))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps for axes that lie in `order`, outermost first. Axes of size 1 get stride 0."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] > 1 else 0
        step *= shape[axis]
    return tuple(strides)


def sliced(view: View, starts: Shape, steps: Shape, shape: Shape) -> View:
    offset = view.offset + sum(start * stride for start, stride in zip(starts, view.strides))
    return View(view.buffer, offset, tuple(s * step * (n > 1) for s, step, n in zip(view.strides, steps, shape)))


def _reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    axes = [(size, stride) for size, stride in zip(old, strides) if size > 1]
    result, left, step = [], 1, 0
    for size in reversed(new):
        while left % size:
            outer_size, outer_stride = axes.pop()
            if left == 1:
                step = outer_stride
            elif outer_stride != step * left:
                return None
            left *= outer_size
        result.append(step if size > 1 else 0)
        left, step = left // size, step * size
    return tuple(reversed(result))
