"""A short cut: writing into part of a large array that nothing else can see, so that a write costs its own size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_de.backends.cpu import quiet_context
from tinygrad_de.cpython import extra_references
from tinygrad_de.engine.dispatch import apply, recorded
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.indexing import GATHER, PUT, SCATTER_ONTO
from tinygrad_de.ops.movement import LARGE, RESHAPE, SLICE, UPDATE
from tinygrad_de.ops.primitive import Block


def apply_over(op: Primitive, x: Tensor, *others: Tensor, known_holders: int = 0, **attributes: Any) -> Tensor:
    """`apply(op, x, *others)` for a caller that is about to replace `x` by the result, which may take its memory.

    `known_holders` counts the caller's own references to the array, apart from that of `x`.
    """
    mode = current_mode()
    if not (mode.plain and type(x._value) is np.ndarray and x._value.size >= LARGE and _is_private(x, known_holders)):
        return apply(op, x, *others, **attributes)
    assert op.overwrite is not None
    values = [x._value, *[other._value for other in others]]
    quiet_context().run(op.overwrite, np, *values, **attributes)
    return recorded(op, [x._node, *[other._node for other in others]], values, x._value, attributes, mode)


def _is_private(x: Tensor, known_holders: int) -> bool:
    """NumPy's views refer to the array that owns the memory, so its reference count tells who can see it."""
    if extra_references(x) != known_holders or not x._value.flags.carray:
        return False
    return x._value.flags.owndata or type(x._value.base) is Block


def suits_in_place(node: Node, totals: dict[Node, Any], needed: Sequence[bool]) -> bool:
    """Whether a node reads or writes part of a large tensor. Its plain rule would make a loop of them quadratic."""
    if node.op not in (SLICE, GATHER, UPDATE, PUT) or not needed[0]:
        return False
    if node.op in (SLICE, GATHER) and node.parents[0] not in totals:
        return False
    if not current_mode().plain:  # The compiler adds up the slices of other tensors by itself.
        is_written = node.op is UPDATE or (node.op is SLICE and node.parents[0].op.overwrite is not None)  # type: ignore[union-attr]
        return is_written and current_mode().trace is not None and math.prod(node.values[0].shape) >= LARGE
    size = math.prod(node.values[0].shape)
    return size >= LARGE and (node.op in (UPDATE, PUT) or math.prod(node.output.shape) * 4 <= size)


def gradients_in_place(node: Node, grad: Tensor, totals: dict[Node, Any], needed: Sequence[bool]) -> Sequence[Any]:
    """As `input_gradients`, in the memory of `grad` for a write, and of the input's total so far for a read.

    That total is taken out of `totals`, and comes back as part of the result.
    """
    op, source, place = node.op, node.parents[0], node.attributes
    assert source is not None
    if op in (UPDATE, PUT):
        index = [wrap(value) for value in node.values[2:]]
        if op is UPDATE:
            part = apply(SLICE, grad, shape=node.values[1].shape, **place)
        else:
            part = apply(GATHER, apply(RESHAPE, grad, shape=(grad.size,)), *index)
        nothing = Tensor(0, dtype=grad.dtype, device=grad.device).broadcast_to(part.shape)
        return [apply_over(op, grad, nothing, *index, **place), part, None]
    total, totals[source] = totals[source], None
    if op is GATHER:
        return [apply_over(SCATTER_ONTO, total, grad, wrap(node.values[1])), None]
    part = apply(SLICE, total, **place) + grad
    return [apply_over(UPDATE, total, part, starts=place["starts"], steps=place["steps"])]
