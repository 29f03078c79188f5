"""Choosing the axis along which a contraction is vectorised. Its result is laid out that way, and later work follows.

Costs are in cycles, roughly: two vector multiply-adds fit in one, and a transposed element takes most of one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tinygrad_de.compiler.expressions import Value, extent, order_of, walk
from tinygrad_de.ops import Shape

_TRANSPOSE = 0.6
_ADD_LANES = 4.0
_STREAMING = 1.08  # Along a summed axis both factors are loaded as vectors, which strains the caches.
_ONE_REGISTER = 1.8  # A tile that is one register wide loads a scalar for each multiply-add.
_SUMMED_AT_ONCE = 1024
_WHOLE_VECTOR = 16
_FEW_REPEATS = 8
_LARGEST_PARTIAL = 1 << 18


def clashes(stride: int) -> bool:
    """Rows that lie a multiple of 4 KB apart compete for one set of the cache."""
    return stride > 0 and stride % 1024 == 0


class Habits:
    """The layout last seen for each shape. A gradient has its value's shape, so by this it gets its layout too."""

    def __init__(self, attempt: int) -> None:
        self.orders: dict[Shape, Shape] = {}
        self.attempt, self.alternatives = attempt, 0

    def choose(self, choices: list["Choice"], doubtful: bool) -> "Choice":
        """The cheapest, except that in its n-th attempt at a program a `doubtful` first contraction takes the n-th."""
        if self.alternatives:
            return choices[0]
        self.alternatives = sum(choice.cost <= 3 * choices[0].cost for choice in choices) if doubtful else 1
        return choices[self.attempt]

    def notice(self, value: Value) -> None:
        if value.view is not None and len(value.shape) > 1 and value.large_views():
            self.orders[value.shape] = order_of(value.shape, value.view)

    def order_for(self, value: Value) -> Shape:
        """The layout of what a value reads, or the usual one where that leaves a choice."""
        shape = value.shape
        usual = self.orders.get(shape) or tuple(range(len(shape)))
        layouts = [order_of(shape, view) for view in value.large_views()] if len(shape) > 1 else []
        if not layouts and len(shape) > 2 and shape not in self.orders:
            # What is gathered or repeated a few times, as in resizing an image, keeps its innermost axis.
            sources = [view.buffer.size for view in value.expression.views if view.buffer]
            if max(sources, default=0) * _FEW_REPEATS >= math.prod(shape) and shape[innermost(value)] >= _WHOLE_VECTOR:
                return self.with_innermost(shape, (innermost(value),))
        return usual if not layouts or usual in layouts else layouts[0]

    def with_innermost(self, shape: Shape, inner: Shape) -> Shape:
        usual = self.orders.get(shape, range(len(shape)))
        return (*[axis for axis in usual if axis not in inner], *inner)


def innermost(value: Value) -> int:
    """The axis along which the largest array that a value reads is contiguous."""
    views = [view for view in value.expression.views if view.buffer is not None and 1 in view.strides]
    rows = [x.view for x in walk([value.expression]) if x.op == "load" and x.inputs] if len(views) > 1 else []
    # A gather's view shows only one row of its table, and so looks smaller than its indices.
    largest = max(views, key=lambda view: (view in rows, extent(value.shape, view.strides)), default=None)
    return len(value.shape) - 1 if largest is None else largest.strides.index(1)


class Choice(NamedTuple):
    """`axes` run together as the vector, innermost last. `repack` says which factors must first be copied."""

    cost: float
    axes: Shape
    repack: tuple[bool, ...]


def rank_vectors(
    sizes: Shape,
    rank: int,
    strides: tuple[Shape, Shape],
    lanes: int,
    repack_size: Callable[[int, Shape], int],
    wanted: int | None,
    unsuited: frozenset[int],
) -> list[Choice]:
    """The possible vector axes, cheapest first. The first `rank` axes are the result's; the others are summed.

    `repack_size(side, axes)` counts the elements to copy to make `axes` innermost in a factor. If later work
    would like the result with one axis innermost, that is `wanted`.
    """
    work, results = math.prod(sizes), math.prod(sizes[:rank])
    reuses = [work / extent(sizes, side) for side in strides]
    # Each axis under its strides in both factors, to find the one that continues another.
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    left, right = strides
    by_strides = {(axis < rank, left[axis], right[axis]): axis for axis in reversed(axes) if axis not in unsuited}
    choices = []
    for axis in [axis for axis in axes if axis not in unsuited] or axes:
        run: Shape = (axis,)
        length = sizes[axis]
        while (outer := by_strides.get((axis < rank, left[axis] * length, right[axis] * length), axis)) not in run:
            run, length = (outer, *run), length * sizes[outer]
        repack = left[axis] not in (0, 1), right[axis] not in (0, 1)
        reuse = min([uses for uses, side in zip(reuses, strides) if side[axis]] or reuses)
        cost = work / length * math.ceil(length / lanes) / 2
        cost *= 1 + 1 / reuse**2  # With a single result for each loaded vector, loads set the pace.
        if length <= lanes:
            cost *= _ONE_REGISTER
        for side in (0, 1):
            if repack[side]:
                cost += _TRANSPOSE * repack_size(side, run)
        if axis >= rank:
            cost = cost * _STREAMING + results * _ADD_LANES
        elif wanted is not None and axis != wanted:
            cost += results * 2 * _TRANSPOSE
        choices.append(Choice(cost, run, repack))
    return sorted(choices, key=lambda choice: (choice.cost, -choice.axes[-1]))


def split_count(outer: int, summed: int, results: int, far_apart: bool) -> int:
    """Into how many partial sums to cut a long sum whose outermost axis has size `outer`.

    Each part then fits the caches, parts can run in parallel, and rounding errors grow more slowly. Terms that lie
    `far_apart` take a cache line each, so fewer of them fit.
    """
    at_once = _SUMMED_AT_ONCE // (4 if far_apart else 1)
    if summed <= 2 * at_once:
        return 1
    wanted = min(outer, summed // at_once, max(_LARGEST_PARTIAL // max(results, 1), summed // _SUMMED_AT_ONCE, 1))
    # A count that divides the axis leaves no tail, and an even one divides among threads.
    nearby = range(wanted, min(outer, 2 * wanted, wanted + 64) + 1)
    return min(nearby, key=lambda count: (outer % count > 0, count % 2)) if wanted > 1 else 1
