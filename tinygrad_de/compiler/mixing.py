"""A step that only rewrites make: small constant matrices, applied along the last two axes, in registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

from tinygrad_de.compiler.drafts import Draft, Store
from tinygrad_de.compiler.expressions import Buffer, Expression, Value, View, sliced
from tinygrad_de.compiler.fusion import new_view
from tinygrad_de.compiler.workspace import Workspace
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Primitive, Shape, Spec

Factors: TypeAlias = tuple[tuple[tuple[float, ...], ...], ...]
"""Sparse matrices, in the order in which they are applied."""

_GAP = 16

# result[..., a, b] = sum(M[a, i] M[b, j] x[..., i, j]), where M is the product of `factors`. Its axes lie in `order`.
MIX = Primitive(
    "mix", "mix", NotImplemented, lambda x, factors, order: Spec(x.shape[:-2] + (len(factors[-1]),) * 2, x.dtype)
)


def transposed(factors: Factors) -> Factors:
    return tuple(tuple(zip(*matrix)) for matrix in reversed(factors))


def lower_mix(work: Workspace, step: Symbol, x: Symbol, factors: Factors, order: Shape) -> Value:
    source, lead = work.view(x), x.shape[:-2]

    def literal(number: float) -> Expression:
        return Expression("literal", step.dtype, (), number)

    def cell(view: View, row: int, column: int) -> View:
        return View(view.buffer, sliced(view, (0,) * len(lead) + (row, column), (), ()).offset, view.strides[:-2])

    def operation(op: str, *inputs: Expression) -> Expression:
        return Expression(op, step.dtype, inputs, None, step)

    def combination(weights: Sequence[float], terms: Sequence[Expression]) -> Expression:
        def joined(total: Expression, pair: tuple[float, Expression]) -> Expression:
            weight, term = pair
            if abs(weight) == 1:
                return operation("add" if weight > 0 else "subtract", total, term)
            return operation("multiply_add", term, literal(weight), total)

        pairs = sorted((pair for pair in zip(weights, terms) if pair[0]), key=lambda pair: pair[0] != 1)
        weight, first = pairs[0]
        return functools.reduce(
            joined, pairs[1:], first if weight == 1 else operation("multiply", first, literal(weight))
        )

    def mixed(terms: Sequence[Expression]) -> Sequence[Expression]:
        for matrix in factors:
            terms = [combination(row, terms) for row in matrix]
        return terms

    span, result = range(x.shape[-1]), new_view(Value(step.shape, literal(0)), step.device, order)
    if order[:2] == (len(lead), len(lead) + 1):  # Planes a power of two apart would evict each other as they fill.
        plane, count = math.prod(lead) + _GAP, step.shape[-1]
        result = View(
            Buffer(step.dtype, count * count * plane, step.device), 0, (*result.strides[:-2], count * plane, plane)
        )
    columns = [mixed([Value.of(cell(source, i, j), lead).expression for i in span]) for j in span]
    rows = [mixed(row) for row in zip(*columns)]
    stores = [Store(cell(result, a, b), value) for a, row in enumerate(rows) for b, value in enumerate(row)]
    work.timeline.add(Draft(lead, stores, step.device))
    return Value.of(result, step.shape)
