"""Array values as scalar expressions over strided memory, so that moving elements costs nothing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.elementwise import TRANSCENDENTAL

_COSTS = dict.fromkeys(TRANSCENDENTAL, 20) | {"divide": 4, "sqrt": 4, "mix": 200}


remembered = functools.lru_cache(maxsize=2048)
"""For functions of shapes and strides. A program asks about the same few again and again."""


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of `size` elements. `Plan` says where it lives."""

    dtype: DType
    size: int
    device: str

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class View(NamedTuple):
    """Element i is at `offset + sum(i * strides)` of `buffer`. With no buffer, that number is itself the element."""

    buffer: Buffer | None
    offset: int
    strides: Shape


class Expression:
    """One element, as a function of its position.

    Attributes:
        op: An elementwise primitive's name, "literal", "index", "load", "mix", "sum", "max" or "min".
        inputs: A load's one input, if any, is added to its offset.
        origin: The traced step that it came from.
        view: Of an index or a load.
        constant: A literal's number, or the matrices and cells of a mix.
        views: All those in it.
        weight: Roughly the number of instructions in it.
    """

    __slots__ = ("constant", "dtype", "inputs", "op", "origin", "view", "views", "weight")

    def __init__(
        self,
        op: str,
        dtype: DType,
        inputs: Sequence[Expression] = (),
        origin: Any = None,
        view: View | None = None,
        constant: Any = None,
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.inputs = inputs
        self.origin = origin
        self.view = view
        self.constant = constant
        weight = _COSTS.get(op, 1) if inputs else 0
        views: tuple[View, ...] = ()
        for x in inputs:
            weight += x.weight
            views += x.views
        if view is not None:
            views += (view,)
        self.weight: int = weight
        self.views: tuple[View, ...] = views if len(views) <= 8 else tuple(dict.fromkeys(views))


def literal(number: Any, dtype: DType) -> Expression:
    return Expression("literal", dtype, constant=number)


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


def rewrite(root: Expression, change: Callable[[Expression, View, Sequence[Expression]], Expression]) -> Expression:
    """Rebuild an expression. Each part that has a view becomes `change(part, view, its new inputs)`."""
    rebuilt: dict[Expression, Expression] = {}
    for x in walk([root]):
        inputs = [rebuilt[y] for y in x.inputs] if x.inputs else ()
        if x.view is not None:
            rebuilt[x] = change(x, x.view, inputs)
        else:
            rebuilt[x] = Expression(x.op, x.dtype, inputs, x.origin, None, x.constant) if x.views else x
    return rebuilt[root]


class Value:
    """An array that has not necessarily been stored. `view` is where its elements lie, if they are in memory."""

    __slots__ = ("expression", "shape", "view")

    def __init__(self, shape: Shape, expression: Expression) -> None:
        self.shape = shape
        self.expression = expression
        self.view = expression.view if expression.op == "load" and not expression.inputs else None

    @staticmethod
    def of(view: View, shape: Shape) -> Value:
        assert view.buffer is not None
        return Value(shape, Expression("load", view.buffer.dtype, (), None, view))

    def moved(self, shape: Shape, move: Callable[[View], View]) -> Value:
        root = self.expression
        if self.view is not None:
            root = Expression("load", root.dtype, (), None, move(self.view))
        elif root.views:
            root = rewrite(root, lambda x, view, inputs: Expression(x.op, x.dtype, inputs, x.origin, move(view)))
        return Value(shape, root)

    def arranged(self, shape: Shape, sources: Sequence[int | None]) -> Value:
        """Axis i of the result is axis `sources[i]` of this value, or repeats it where that is None."""
        old, wanted = self.shape, tuple(sources)
        if shape == old and wanted == tuple(range(len(old))):
            return self
        return self.moved(shape, lambda v: View(v.buffer, v.offset, _arranged_strides(old, v.strides, wanted)))

    def broadcast(self, shape: Shape) -> Value:
        old = self.shape
        if shape == old:
            return self
        sources = (None,) * (len(shape) - len(old)) + tuple(range(len(old)))
        return self.moved(shape, lambda v: View(v.buffer, v.offset, _arranged_strides(old, v.strides, sources)))

    def reshaped(self, shape: Shape) -> Value | None:
        """None if some view's axes would have to merge and are not adjacent in memory."""
        strides = {v.strides: _reshaped_strides(self.shape, v.strides, shape) for v in self.expression.views}
        if None in strides.values():
            return None
        return self.moved(shape, lambda v: View(v.buffer, v.offset, strides[v.strides] or ()))

    def large_views(self) -> list[View]:
        """Those of arrays of its own size."""
        return full_views(self.shape, self.expression.views)


def full_views(shape: Shape, views: Iterable[View]) -> list[View]:
    """Those that read another element at each position."""
    return [view for view in views if _is_full(shape, view.strides) and view.buffer is not None]


@remembered
def _is_full(shape: Shape, strides: Shape) -> bool:
    return extent(shape, strides) == math.prod(shape)


def extent(shape: Shape, strides: Shape) -> int:
    """How many positions a view distinguishes."""
    return math.prod(itertools.compress(shape, strides))


def order_of(shape: Shape, view: View) -> Shape:
    """The axes by falling stride, after those of size 1."""
    return _order_of(shape, view.strides)


@remembered
def _order_of(shape: Shape, strides: Shape) -> Shape:
    return tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(strides[axis]))))


@remembered
def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    """Strides without gaps for axes that lie in `order`, outermost first. Axes of size 1 get stride 0."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] > 1 else 0
        step *= shape[axis]
    return tuple(strides)


@remembered
def _arranged_strides(shape: Shape, strides: Shape, sources: tuple[int | None, ...]) -> Shape:
    return tuple([0 if axis is None or shape[axis] == 1 else strides[axis] for axis in sources])


def sliced(view: View, starts: Shape, steps: Shape, shape: Shape) -> View:
    offset = view.offset + sum(start * stride for start, stride in zip(starts, view.strides))
    return View(view.buffer, offset, tuple(s * step * (n > 1) for s, step, n in zip(view.strides, steps, shape)))


@remembered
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
