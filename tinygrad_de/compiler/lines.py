"""Sorting and running totals of many short lines at once. A call back to NumPy would take one line at a time."""

import functools
import itertools

import numpy as np

from tinygrad_de.compiler.rewriting import Rewriter
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops.elementwise import ADD, BITWISE_OR, CAST, EQUAL, LESS_EQUAL, NOT_EQUAL, SUBTRACT, WHERE
from tinygrad_de.ops.movement import CONCATENATE, LITERAL
from tinygrad_de.ops.reduction import CUMSUM, has_short_lines
from tinygrad_de.ops.sorting import ARGSORT

_INT32 = np.dtype(np.int32)


def _number(r: Rewriter, value: int) -> Symbol:
    return r.make(LITERAL, value=value, dtype=_INT32, device="cpu")


def _items(r: Rewriter, x: Symbol, axis: int) -> list[Symbol]:
    later = x.shape[axis + 1 :]
    return [r.framed(x, (place, *[0] * len(later)), (1, *later)) for place in range(x.shape[axis])]


def by_ranks(r: Rewriter, step: Symbol) -> Symbol | None:
    """Comparing all pairs takes no branch."""
    if step.op is not ARGSORT or not step.size or not has_short_lines(step.inputs[0].shape, step.attributes["axis"]):
        return None
    axis = step.attributes["axis"]
    items, descending = _items(r, r.new[step.inputs[0]], axis), step.attributes.get("descending")
    ranks = [_number(r, rank) for rank in reversed(range(len(items)))]
    for early, late in itertools.combinations(range(len(items)), 2):
        low, high = (items[late], items[early]) if descending else (items[early], items[late])
        in_order = r.make(BITWISE_OR, r.make(LESS_EQUAL, low, high), r.make(NOT_EQUAL, high, high))
        change = r.make(CAST, in_order, dtype=_INT32)
        ranks[early], ranks[late] = r.make(SUBTRACT, ranks[early], change), r.make(ADD, ranks[late], change)
    order = []
    for wanted in range(step.shape[axis]):
        found = _number(r, 0)
        for place, rank in enumerate(ranks):
            found = r.make(WHERE, r.make(EQUAL, rank, _number(r, wanted)), _number(r, place), found)
        order.append(r.make(CAST, found, dtype=INT64))
    return r.make(CONCATENATE, *order, axis=axis)


def running_totals(r: Rewriter, step: Symbol) -> Symbol | None:
    if step.op is not CUMSUM or not has_short_lines(step.shape, axis := step.attributes["axis"]):
        return None
    x, order = r.new[step.inputs[0]], slice(None, None, -1 if step.attributes["reverse"] else 1)
    totals = list(itertools.accumulate(_items(r, x, axis)[order], functools.partial(r.make, ADD)))
    return r.make(CONCATENATE, *totals[order], axis=axis)
