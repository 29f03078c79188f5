"""Lowering contractions: choosing their vector axis, and copying factors that do not suit it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinygrad_de.compiler import reductions
from tinygrad_de.compiler.expressions import Expression, Value
from tinygrad_de.compiler.layout import clashes, rank_vectors
from tinygrad_de.compiler.scattering import Piece
from tinygrad_de.compiler.workspace import Workspace
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Shape, movement

_MANY_USES = 256
_FAR_APART = 64
_WAYS = 16  # So many rows that clash no longer fit the nearest cache.
_MANY_CHANNELS = 16


def lower_contraction(
    work: Workspace, step: Symbol, *factors: Symbol, labels: tuple[Shape, ...]
) -> Value | Piece | None:
    rank = len(step.shape)
    names = labels[2] + tuple(label for label in labels[0] if label not in labels[2])
    sizes = step.shape + tuple(factors[0].shape[labels[0].index(label)] for label in names[rank:])
    sources = [[own.index(label) if label in own else None for label in names] for own in labels[:2]]

    def product(values: Sequence[Value]) -> Value:
        parts = [value.arranged(sizes, axes).expression for value, axes in zip(values, sources)]
        return Value(sizes, Expression("multiply", step.dtype, parts, step))

    def own_axes(side: int, axes: Shape) -> Shape:
        return tuple(own for axis in axes if (own := sources[side][axis]) is not None)

    if math.prod(sizes[rank:]) <= 1:
        term = Expression("multiply", step.dtype, work.combined(factors, sizes, sources), step)
        return reductions.unrolled("sum", Value(sizes, term), rank, step)
    values = [work.stored(x) for x in factors]
    terms = product(values)
    left, right = (x.views[0].strides for x in terms.expression.inputs)
    user, lanes = work.only_user(step), work.vector_bytes // step.dtype.itemsize
    folded = user is not None and user.op is movement.OVERLAP_ADD
    unsuited = _unsuited(factors, labels, dict(zip(names, sizes)), user if folded else None, lanes)
    choices = rank_vectors(
        sizes,
        rank,
        (left, right),
        lanes,
        lambda side, axes: _repack_size(work, factors[side], own_axes(side, axes)),
        _wanted_axis(work, step, factors, (left, right)),
        frozenset(map(names.index, unsuited)),
    )
    choice = work.habits.choose(choices, doubtful=not unsuited and any(x.op is movement.WINDOWS for x in factors))
    values = [
        repack(work, factors[side], own_axes(side, choice.axes)) if choice.repack[side] else values[side]
        for side in (0, 1)
    ]
    vector, summed = choice.axes[-1], range(rank, len(sizes))
    for side, strides in enumerate((left, right)):
        # A factor that is read scalar by scalar would use a cache line for each. Copy it, if it is read often.
        uses = math.prod(sizes) // _source_of(factors[side]).size
        if vector < rank and not strides[vector] and uses >= _MANY_USES:
            nearest = min(abs(strides[axis]) for axis in summed if sizes[axis] > 1)
            along = max(summed, key=lambda axis: (sizes[axis], axis))
            is_long = sizes[along] >= lanes and math.prod(sizes[rank:]) >= (_WAYS if clashes(nearest) else _MANY_USES)
            if nearest >= _FAR_APART and is_long:
                values[side] = repack(work, factors[side], own_axes(side, (along,)), unit_stride=False)
    if any(value.view is not work.values[x].view for value, x in zip(values, factors)):
        terms = product(values)
    if folded:  # Each tile is added straight into the overlapping windows, which are never stored.
        total = Expression("sum", step.dtype, [terms.expression], step)
        return Piece(Value(step.shape, total), lambda view: view, step, reduced=sizes[rank:], vector=vector)
    inner = choice.axes if vector < rank else ()
    if inner and user is not None and user.op is movement.RESHAPE:  # Such as groups of channels, which will merge.
        inner = _with_merging(step.shape, user.shape, inner)
    order = work.habits.with_innermost(step.shape, inner)
    return reductions.reduce(work.timeline, "sum", terms, rank, order, step, vector)


def _with_merging(old: Shape, new: Shape, inner: Shape) -> Shape:
    """The `inner` axes, after those that a reshape joins to them."""
    starts, first = {math.prod(new[:axis]) for axis in range(len(new))}, inner[0]
    while math.prod(old[:first]) not in starts and first > 0 and first - 1 not in inner:
        first -= 1
    return (*range(first, inner[0]), *inner)


def _wanted_axis(work: Workspace, step: Symbol, factors: Sequence[Symbol], strides: Sequence[Shape]) -> int | None:
    """The axis that should be innermost in a contraction's result: as is usual for it, or as in what flows in."""
    order = work.orders.get(step) or work.habits.orders.get(step.shape)
    if order:
        return max(order, key=lambda axis: (step.shape[axis] > 1, order.index(axis)))
    flowing = [side for x, side in zip(factors, strides) if x.inputs]
    return next((axis for side in flowing for axis in range(len(step.shape)) if side[axis] == 1), None)


def _unsuited(
    factors: Sequence[Symbol], labels: tuple[Shape, ...], sizes: dict[int, int], folder: Symbol | None, lanes: int
) -> set[int]:
    """The labels that should not be the vector's. `folder` is the step that adds the result into windows, if any.

    A vector along an image straddles cache lines, and its channels lie far apart and evict each other. So where the
    result has enough channels, they are the vector, and a whole network keeps its channels last.
    """
    side = next((side for side, x in enumerate(factors) if x.op is movement.WINDOWS), None)
    if folder is not None:
        rank = len(folder.attributes["extents"])
        sliding, taps = labels[2][-2 * rank :], labels[2][-rank:]
    elif side is not None:
        sliding, taps = labels[side][-2 * len(factors[side].attributes["sizes"]) :], ()
    else:
        return set()
    weight = next((own for own in labels if sliding[0] not in own), ())
    channels = max((sizes[label] for label in labels[2] if label in weight and label not in sliding), default=0)
    others = {label for label in sizes if label not in weight}
    if channels % lanes and all(sizes[label] == 1 for label in sliding[len(sliding) // 2 :]):
        return set()  # Windows of one cell straddle nothing, and these channels would leave lanes empty.
    return {*sliding, *others} if channels >= _MANY_CHANNELS else set(taps)


def _source_of(symbol: Symbol) -> Symbol:
    return symbol.inputs[0] if symbol.op is movement.WINDOWS else symbol


def _window_source(symbol: Symbol, axes: Shape, unit_stride: bool = True) -> Symbol | None:
    """The array under these windows, if copying that is enough to bring `axes` innermost."""
    spatial = len(symbol.attributes["sizes"]) if symbol.op is movement.WINDOWS else 0
    return symbol.inputs[0] if spatial and axes[-1] < len(symbol.shape) - (1 + unit_stride) * spatial else None


def _repack_size(work: Workspace, symbol: Symbol, axes: Shape) -> int:
    source = _window_source(symbol, axes) or symbol
    return 0 if (source, axes[-1]) in work.repacked or source in work.invariant else source.size


def repack(work: Workspace, symbol: Symbol, axes: Shape, unit_stride: bool = True) -> Value:
    """A copy with `axes` innermost. Of windows, the array under them is copied if that is enough."""
    source = _window_source(symbol, axes, unit_stride)
    if source is not None:
        return as_windows(repack(work, source, axes[-1:]), symbol)
    return work.copy_along(symbol, axes)


def as_windows(value: Value, step: Symbol) -> Value:
    strides, dilations = step.attributes["strides"], step.attributes["dilations"]
    return value.moved(step.shape, lambda v: v._replace(strides=movement.window_strides(v.strides, strides, dilations)))
