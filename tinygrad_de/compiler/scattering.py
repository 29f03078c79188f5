"""Arrays that are made by writing pieces into zeros: padding, joining, and the gradients of slices and windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tinygrad_de.compiler.drafts import Draft, Store
from tinygrad_de.compiler.expressions import Expression, Value, View, literal, sliced
from tinygrad_de.compiler.fusion import Timeline, new_view
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.indexing import may_pile_up, scatter_start
from tinygrad_de.ops.movement import EMBED

_SIDE_BY_SIDE = 4
WORTH_A_BORDER = 1 << 18


class Piece(NamedTuple):
    """`value` goes to `place(view of the whole)`. The other fields are those of `Draft` and `Store`.

    `box` holds the range that it covers on each axis, if it writes each element there exactly once.
    """

    value: Value
    place: Callable[[View], View]
    origin: Symbol
    box: tuple[range, ...] | None = None
    colliding: frozenset[int] = frozenset()
    row: Expression | None = None
    combine: str = "add"
    reduced: Shape = ()
    vector: int | None = None


class Scattered(NamedTuple):
    """The sum of some pieces, not yet stored. Adding two of these only joins their lists.

    With a `background`, there is one piece, and that scalar lies around it in place of zeros.
    """

    shape: Shape
    pieces: list[Piece]
    order: Shape
    background: Value | None = None

    def is_sum(self) -> bool:
        return self.pieces[0].combine == "add" and self.background is None

    def is_permutation(self) -> bool:
        """Whether one piece of elementwise work writes every element exactly once."""
        piece = self.pieces[0]
        whole = piece.box is not None and math.prod(piece.value.shape) == math.prod(self.shape)
        return len(self.pieces) == 1 and whole and not piece.reduced

    def _is_framed(self) -> bool:
        """Whether it is one large, solid box, so that filling only the border repays the kernels that takes."""
        piece = self.pieces[0]
        solid = piece.box is not None and piece.origin.op is EMBED and all(span.step == 1 for span in piece.box)
        return solid and len(self.pieces) == 1 and math.prod(piece.value.shape) >= WORTH_A_BORDER

    def _may_pile_up(self) -> bool:
        adding = [piece for piece in self.pieces if piece.row is not None and piece.combine == "add"]
        terms = sum(math.prod([piece.value.shape[axis] for axis in piece.colliding]) for piece in adding)
        return bool(adding) and may_pile_up(terms, self.shape[0])

    def store(self, timeline: Timeline, device: str, order: Sequence[int] | None = None) -> Value:
        dtype = self.pieces[0].value.expression.dtype
        if dtype == FLOAT32 and self._may_pile_up():
            wide = [piece._replace(value=_cast(piece.value, FLOAT64)) for piece in self.pieces]
            return _cast(self._replace(pieces=wide).store(timeline, device, order), dtype)
        start = literal(scatter_start(self.pieces[0].combine, dtype), dtype)
        if self.background is not None:
            start = self.background.broadcast(self.shape).expression
        whole = new_view(Value(self.shape, start), device, self.order if order is None else order)
        apart = _disjoint([piece.box for piece in self.pieces])
        if device == "cpu" and self._is_framed():
            for draft in _border(whole, self.shape, self.pieces[0], start):
                timeline.add(draft)
        elif not apart or sum(math.prod(piece.value.shape) for piece in self.pieces) < math.prod(self.shape):
            timeline.add(Draft(self.shape, [Store(whole, start)], device))
        drafts: list[Draft] = []
        for piece in self.pieces:
            shift = piece.row and scaled(piece.row, self.shape[0], whole.strides[0])
            store = Store(piece.place(whole), piece.value.expression, None if apart else piece.combine, shift)
            if apart and drafts and drafts[-1].shape == piece.value.shape and len(drafts[-1].stores) < _SIDE_BY_SIDE:
                drafts[-1].stores.append(store)  # Such as the gradients of a cell's gates, which share their loads.
            else:
                drafts.append(Draft(piece.value.shape, [store], device, piece.reduced, piece.colliding, piece.vector))
            drafts[-1].origins.append(piece.origin)
        for draft in drafts:
            timeline.add(draft)
        return Value.of(whole, self.shape)


def _border(whole: View, shape: Shape, piece: Piece, background: Expression) -> Iterator[Draft]:
    """The background around a piece's box: before and after it on each axis, within the box on the earlier axes."""
    box = piece.box or ()
    for axis, span in enumerate(box):
        sides: dict[Shape, list[Store]] = {}
        for start, stop in ((0, span.start), (span.stop, shape[axis])):
            starts = (*[earlier.start for earlier in box[:axis]], start, *[0] * (len(shape) - axis - 1))
            side = (*map(len, box[:axis]), stop - start, *shape[axis + 1 :])
            sides.setdefault(side, []).append(Store(sliced(whole, starts, (1,) * len(shape), side), background))
        yield from (Draft(side, stores, "cpu", origins=[piece.origin]) for side, stores in sides.items())


def _cast(value: Value, dtype: DType) -> Value:
    return Value(value.shape, Expression("cast", dtype, [value.expression]))


def scaled(row: Expression, count: int, stride: int) -> Expression:
    """The offset of a row. Indices have been checked, but clamping makes a stray address impossible."""
    for op, number in (("maximum", 0), ("minimum", count - 1), ("multiply", stride)):
        row = Expression(op, row.dtype, [row, literal(number, row.dtype)])
    return row


def _disjoint(boxes: Sequence[tuple[range, ...] | None]) -> bool:
    """Whether some axis keeps all the boxes apart."""
    known = [box for box in boxes if box is not None]
    if len(known) < len(boxes):
        return False
    for ranges in zip(*known):
        ends = sorted((min(r[0], r[-1]), max(r[0], r[-1])) for r in ranges if r)
        if all(before[1] < after[0] for before, after in zip(ends, ends[1:])):  # noqa: RUF007
            return True
    return len(known) == 1
