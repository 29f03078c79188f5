"""Turning sums, extrema and contractions into kernels."""

import functools
import itertools
import math
from collections.abc import Sequence

from tinygrad_de.compiler.drafts import Draft, Store
from tinygrad_de.compiler.expressions import Expression, Value, View, extent, literal, sliced
from tinygrad_de.compiler.fusion import Timeline, new_view
from tinygrad_de.compiler.layout import split_count
from tinygrad_de.compiler.plan import REDUCTIONS
from tinygrad_de.engine.tracing import Symbol

_UNROLLED_TERMS = 9
_UNROLLED_WEIGHT = 40
_WORTH_HALVING = 24_000
_LONGEST_PART = 8192


def unrolled(op: str, terms: Value, rank: int, origin: Symbol) -> Value | None:
    """A reduction of a few terms, such as a pooling window, as elementwise work that fuses with its neighbours."""
    shape, sizes = terms.shape[:rank], terms.shape[rank:]
    count = math.prod(sizes)
    if count > 1 and (count > _UNROLLED_TERMS or count * terms.expression.weight > _UNROLLED_WEIGHT):
        return None

    def term(position: tuple[int, ...]) -> Expression:
        def fix(view: View) -> View:
            offset = sliced(view, (0,) * rank + position, (), ()).offset
            return View(view.buffer, offset, view.strides[:rank])

        return terms.moved(shape, fix).expression

    dtype = terms.expression.dtype
    parts = [term(position) for position in itertools.product(*map(range, sizes))] or [literal(0, dtype)]
    return Value(shape, functools.reduce(lambda a, b: Expression(REDUCTIONS[op], dtype, (a, b), origin), parts))


def reduce(
    timeline: Timeline,
    op: str,
    terms: Value,
    rank: int,
    order: Sequence[int],
    origin: Symbol,
    vector: int | None = None,
) -> Value:
    """Combine `terms` over its axes after the first `rank`, into a buffer whose axes lie in `order`.

    `vector` is given for a contraction: the axis of `terms` that its layouts were chosen for.
    """
    shape, sizes = terms.shape[:rank], terms.shape[rank:]
    views = terms.expression.views
    outer = max(
        range(rank, len(terms.shape)),
        key=lambda axis: (terms.shape[axis] > 1, axis != vector, max((abs(v.strides[axis]) for v in views), default=0)),
    )
    repeated = [v for v in views if vector is not None and not v.strides[vector]]
    far_apart = any(min((abs(s) for s in v.strides[rank:] if s), default=0) >= 64 for v in repeated)
    count = split_count(terms.shape[outer], math.prod(sizes), math.prod(shape), far_apart and origin.device == "cpu")
    if count == 1 and origin.device == "cpu" and _spans_threads(terms, rank, outer):
        count = next((count for count in (4, 2) if terms.shape[outer] % count == 0), 1)
    if count == 1:
        return _reduce_once(timeline, op, terms, rank, order, origin, vector)
    size = terms.shape[outer] // count
    parts = terms.moved(
        (count, *terms.shape[:outer], size, *terms.shape[outer + 1 :]),
        lambda view: View(view.buffer, view.offset, (view.strides[outer] * size, *view.strides)),
    )
    partial_order = [0, *[axis + 1 for axis in order]]
    # A short outermost axis leaves parts so long that rounding errors pile up. Those are cut again.
    reduce_parts = reduce if math.prod(parts.shape[rank + 1 :]) > _LONGEST_PART else _reduce_once
    partial = reduce_parts(timeline, op, parts, rank + 1, partial_order, origin, None if vector is None else vector + 1)
    partial = partial.arranged((*shape, count), [*range(1, rank + 1), 0])
    few = unrolled(op, partial, rank, origin) if count <= 4 else None
    total = few or reduce(timeline, op, partial, rank, order, origin)
    if terms.shape[outer] == count * size:
        return total
    tail = terms.moved(
        (*terms.shape[:outer], terms.shape[outer] - count * size, *terms.shape[outer + 1 :]),
        lambda view: view._replace(offset=view.offset + count * size * view.strides[outer]),
    )
    both = [total.expression, reduce(timeline, op, tail, rank, order, origin, vector).expression]
    return Value(shape, Expression(REDUCTIONS[op], origin.dtype, both, origin))


def _spans_threads(terms: Value, rank: int, outer: int) -> bool:
    """Whether a few results come from many rows. Each thread should then add up the rows that it has in its cache."""
    views = [view for view in terms.expression.views if view.strides[outer]]
    elements = sum(min(extent(terms.shape, view.strides), view.buffer.size) for view in views if view.buffer)
    if elements < max(_WORTH_HALVING, 8 * math.prod(terms.shape[:rank])):
        return False
    return all(abs(view.strides[outer]) == max(map(abs, view.strides)) for view in views)


def _reduce_once(
    timeline: Timeline,
    op: str,
    terms: Value,
    rank: int,
    order: Sequence[int],
    origin: Symbol,
    vector: int | None = None,
) -> Value:
    shape, dtype = terms.shape[:rank], terms.expression.dtype
    kept = [axis for axis, size in enumerate(terms.shape) if size != 1]
    free = [axis for axis in kept if axis < rank]
    sizes = tuple(terms.shape[axis] for axis in kept)
    term = terms.arranged(sizes, kept).expression
    total = Expression(op, dtype, [term], origin) if len(free) < len(kept) else term
    view = new_view(Value(shape, total), origin.device, order)
    store = Store(View(view.buffer, 0, tuple(view.strides[axis] for axis in free)), total)
    tiled = vector is not None and origin.device == "cpu"  # A GPU's thread has one result, and takes any epilogue.
    timeline.add_reduction(
        Draft(
            sizes[: len(free)],
            [store],
            origin.device,
            sizes[len(free) :],
            vector=kept.index(vector) if vector in kept else None,
            open=not tiled or vector in range(rank),  # Along a summed axis, results come out one by one.
            contraction=tiled,
        )
    )
    return Value.of(view, shape)
