"""A step that only rewrites make: small constant matrices, applied along the last two axes, in registers."""

from __future__ import annotations

import math
from typing import TypeAlias

from tinygrad_de.compiler.contractions import repack
from tinygrad_de.compiler.drafts import Draft, Store
from tinygrad_de.compiler.expressions import Buffer, Expression, Value, View, dense_strides
from tinygrad_de.compiler.plan import Mix
from tinygrad_de.compiler.workspace import Workspace
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Primitive, Shape, Spec
from tinygrad_de.ops.movement import WINDOWS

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
    source, lead, count = work.view(x), x.shape[:-2], step.shape[-1]
    if x.op is WINDOWS and source.strides[order[-1]] != 1:  # Each element would be fetched by itself, several times.
        (source,) = repack(work, x, order[-1:]).expression.views
    size, strides = step.size, dense_strides(step.shape, order)
    if order[:2] == (len(lead), len(lead) + 1):  # Planes a power of two apart would evict each other as they fill.
        plane = math.prod(lead) + _GAP
        size, strides = count * count * plane, (*strides[:-2], count * plane, plane)
    buffer = Buffer(step.dtype, size, step.device)
    first = Value.of(source._replace(strides=source.strides[:-2]), lead).expression
    mixed = Expression("mix", step.dtype, [first], step, constant=Mix(factors, source.strides[-2:] + strides[-2:]))
    work.timeline.add(Draft(lead, [Store(View(buffer, 0, strides[:-2]), mixed)], step.device))
    return Value.of(View(buffer, 0, strides), step.shape)
