"""Single primitives on large arrays. NumPy would use one core, and make several passes for a gradient."""

from __future__ import annotations

import math
from typing import Any

from tinygrad_de.engine.dispatch import apply, suited
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native.choice import MANY_PASSES, native
from tinygrad_de.native.layouts import lie_alike
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.elementwise import TRANSCENDENTAL
from tinygrad_de.ops.indexing import SCATTER

ONE_PASS = 1 << 17
"""From this many elements on, a second core repays the call of native code for one cheap pass."""
_MANY_ROWS = 1 << 16  # In elements. NumPy would take as long to scatter them as it takes to plan.


def native_size(op: Primitive) -> int:
    """The number of elements from which an elementwise primitive is native."""
    return MANY_PASSES if op.name in TRANSCENDENTAL else ONE_PASS


def apply_pointwise(op: Primitive, *inputs: Tensor, **attributes: Any) -> Tensor:
    """`apply`, for an elementwise primitive."""
    if current_mode().plain and max([x._value.size for x in inputs]) >= native_size(op) and lie_alike(inputs):
        return _pointwise(op, *inputs, **attributes)
    return apply(op, *inputs, **attributes)


def apply_to_any(op: Primitive, *operands: TensorLike) -> Tensor:
    """`apply_pointwise`, with promotion and broadcasting."""
    return apply_pointwise(op, *suited(op, operands))


def apply_indexing(op: Primitive, x: Tensor, index: Tensor, **attributes: Any) -> Tensor:
    """`apply`, for a gather or a scatter. The gradient of a small part is best added in place, by NumPy."""
    if current_mode().plain:
        moved = x.size if op is SCATTER else index.size * math.prod(x.shape[1:])
        if moved >= max(_MANY_ROWS, x.size // 4):
            return _planned(op, x, index, **attributes)
    return apply(op, x, index, **attributes)


_pointwise, _planned = native(pointwise=True)(apply), native()(apply)
