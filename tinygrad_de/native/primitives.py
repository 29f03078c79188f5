"""Single primitives on large arrays. NumPy would use one core, and make several passes for a gradient."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from tinygrad_de.engine.dispatch import apply, recorded, suited
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike, wrap
from tinygrad_de.native.choice import native
from tinygrad_de.native.layouts import lie_alike
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.elementwise import TRANSCENDENTAL
from tinygrad_de.ops.indexing import GATHER, SCATTER

ONE_PASS = 1 << 17
"""From this many elements on, a second core repays the call of native code for one cheap pass."""
_ONE_FUNCTION = 1 << 14  # The same for an exponential and its kin.
_MANY_ROWS = 1 << 16  # In elements. NumPy would take as long to scatter them as it takes to plan.


def native_size(op: Primitive) -> int:
    """The number of elements from which an elementwise primitive is native."""
    return _ONE_FUNCTION if op.name in TRANSCENDENTAL else ONE_PASS


def apply_pointwise(op: Primitive, *inputs: Tensor, **attributes: Any) -> Tensor:
    """`apply`, for an elementwise primitive."""
    if current_mode().plain and max([x._value.size for x in inputs]) >= native_size(op) and lie_alike(inputs):
        return _pointwise(op, *inputs, **attributes)
    return apply(op, *inputs, **attributes)


def apply_to_any(op: Primitive, *operands: TensorLike) -> Tensor:
    """`apply_pointwise`, with promotion and broadcasting."""
    return apply_pointwise(op, *suited(op, operands))


def gather(x: Tensor, index: Tensor) -> Tensor:
    """`apply(GATHER, ...)`. NumPy's own is quick enough, but its gradient is a scatter."""
    result = apply(GATHER, x, index)
    node, rows = result._node, result._value
    # The gradient of a small part is best added in place.
    if node is not None and type(rows) is ndarray and rows.size >= max(_MANY_ROWS, x.size // 4):
        node.shortcut = _GatherBackward
    return result


def scatter(values: Tensor, index: Tensor, size: int, combine: str) -> Tensor:
    """`apply(SCATTER, ...)`."""
    mode, attributes = current_mode(), {"size": size, "combine": combine}
    if not mode.plain or values.size < _MANY_ROWS:
        return apply(SCATTER, values, index, **attributes)
    output = apply_planned(SCATTER, wrap(values._value), index, **attributes)._value
    return recorded(SCATTER, [values._node, index._node], [values._value, index._value], output, attributes, mode)


class _GatherBackward:
    add = operator.add

    @staticmethod
    def gradients(node: Node, grad: ndarray, needed: Sequence[bool]) -> list[ndarray | None]:
        if not needed[0]:
            return [None, None]
        return [scatter(wrap(grad), wrap(node.values[1]), node.values[0].shape[0], "add")._value, None]


_pointwise, apply_planned = native(pointwise=True)(apply), native()(apply)
