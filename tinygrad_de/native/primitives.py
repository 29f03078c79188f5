"""Single primitives on large arrays. NumPy would use one core, and make several passes for a gradient."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_de.backends.cpu import has_nan
from tinygrad_de.engine.dispatch import apply, apply_elementwise, promote, recorded, suited
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import call_own_code, current_mode
from tinygrad_de.engine.sweep import ON_TENSORS, Namespace, unbroadcast
from tinygrad_de.engine.tensor import Tensor, TensorLike, wrap
from tinygrad_de.native.choice import keeps_coming, native
from tinygrad_de.native.copies import copy
from tinygrad_de.native.layouts import lie_alike
from tinygrad_de.native.rounding import resized, rounded
from tinygrad_de.ops import DType, Primitive
from tinygrad_de.ops import elementwise as ops
from tinygrad_de.ops.indexing import GATHER, MANY_TERMS, SCATTER, may_pile_up, piles_up
from tinygrad_de.ops.large import ON_LARGE, ONE_PASS, SLOW_PASS, without_gaps
from tinygrad_de.ops.movement import CONCATENATE
from tinygrad_de.ops.primitive import Rule

_FEWEST = ONE_PASS // 8
_MANY_ROWS = 1 << 16  # In elements. NumPy would take as long to scatter them as it takes to plan.
_MOST_PARTS, _MOST_SHAPES = 64, 8  # Each shape is a kernel to compile.

# IEEE arithmetic defines these to the last bit.
_EXACT = frozenset({ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE, ops.WHERE})
_EXACT |= {ops.LESS, ops.LESS_EQUAL, ops.EQUAL, ops.NOT_EQUAL}
_SLOW_IN_NUMPY = frozenset({ops.RELU, ops.MAXIMUM, ops.MINIMUM, ops.WHERE, ops.REMAINDER, ops.FLOOR_DIVIDE})
_SLOWER_THAN_PLANNING = frozenset({ops.REMAINDER, ops.FLOOR_DIVIDE, ops.POWER, ops.ARCTAN2})

_pointwise, _recurring, apply_planned = native(pointwise=True)(apply), native(exact=True)(apply), native()(apply)


def _first_product(*arrays: ndarray) -> ndarray:
    """The compiler is imported only now."""
    from tinygrad_de.compiler.cpu.matrices import product

    ON_LARGE.product = product
    return product(*arrays)


ON_LARGE.product = _first_product
ON_LARGE.add = lambda a, b: apply_pointwise(ops.ADD, wrap(a), wrap(b))._value if a.dtype is b.dtype else a + b
ON_LARGE.copy = copy


@functools.cache
def _as_one_step(op: Primitive, rule: Rule) -> Rule:
    """The rule of a function such as tanh as one kernel and one node, where its gradient is to be differentiated."""

    def gradient(*tensors: Tensor) -> Tensor:
        return rule(ON_TENSORS, *tensors)  # type: ignore[no-any-return]

    def chosen(m: Namespace, *tensors: Tensor) -> Tensor:
        return (fused if current_mode().recording and lie_alike(tensors) else gradient)(*tensors)

    gradient.__name__ = f"{op.name} backward"
    fused = native(pointwise=True)(gradient)
    return chosen


ON_LARGE.rule = lambda op, rule: _as_one_step(op, rule) if op.name in ops.TRANSCENDENTAL else rule


def native_size(op: Primitive) -> int:
    """The number of elements from which an elementwise primitive is native."""
    if op.name in ops.TRANSCENDENTAL:
        return _FEWEST
    return SLOW_PASS if op in _SLOW_IN_NUMPY else ONE_PASS


def apply_pointwise(op: Primitive, *inputs: Tensor, **attributes: Any) -> Tensor:
    """`apply`, for an elementwise primitive."""
    if not current_mode().plain or _weight([x._value for x in inputs], **attributes) < native_size(op):
        return apply(op, *inputs, **attributes)
    if lie_alike(inputs):
        return _pointwise(op, *inputs, **attributes)
    if op in _EXACT or (op is not ops.CAST and inputs[0].dtype.kind != "f"):
        return _by(_recurring, op, *inputs)
    if len(inputs) == 1 and op.name in ops.TRANSCENDENTAL and type(inputs[0]._value) is ndarray:
        # NumPy takes several times as long for the function as for closing the gaps.
        return _pointwise(op, wrap(without_gaps(inputs[0]._value), inputs[0]._node))
    if op in _SLOWER_THAN_PLANNING and _weight([x._value for x in inputs]) >= ONE_PASS:
        return apply_planned(op, *inputs)
    return apply(op, *inputs, **attributes)


def _weight(values: Sequence[Any], dtype: DType | None = None) -> int:
    """The size of an elementwise result. Bytes count for less, since NumPy takes many of them at once."""
    size, shapes = max([x.size for x in values]), {x.shape for x in values} - {()}
    if len(shapes) > 1 and size * size >= _FEWEST:
        size = math.prod(ops.broadcast_shapes(*shapes))
    return int(size // 8 if values[-1].dtype.itemsize == 1 == (dtype or values[-1].dtype).itemsize else size)


def apply_to_any(op: Primitive, *operands: TensorLike) -> Tensor:
    """`apply_pointwise`, with promotion and broadcasting."""
    if current_mode().trace is not None:
        return call_own_code(functools.partial(apply_elementwise, op), operands, {})
    return apply_pointwise(op, *suited(op, operands))


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`apply(CONCATENATE, ...)`."""
    is_large = current_mode().plain and len(parts) <= _MOST_PARTS and sum([x._value.size for x in parts]) >= ONE_PASS
    if is_large and len({x._value.shape for x in parts}) <= _MOST_SHAPES:
        return _by(_recurring, CONCATENATE, *parts, axis=axis)
    return apply(CONCATENATE, *parts, axis=axis)


def gather(x: Tensor, index: Tensor) -> Tensor:
    """`apply(GATHER, ...)`. The gradient of a small part is best added in place, by NumPy."""
    count, table = index._value.size * math.prod(x.shape[1:]), math.prod(x.shape)
    if max(count, table) >= _MANY_ROWS and count * 8 >= table and current_mode().plain:
        return _by(_recurring, GATHER, x, index)
    return apply(GATHER, x, index)


def scatter(values: Tensor, index: Tensor, size: int, combine: str) -> Tensor:
    """`apply(SCATTER, ...)`."""
    rows, table = values._value, size * math.prod(values.shape[index.ndim :])
    is_large = max(rows.size, table) >= _MANY_ROWS and rows.size * 8 >= table and current_mode().plain
    is_large = is_large and type(rows) is ndarray is type(index._value)
    # Compiled code adds the most terms in float64 by itself.
    if is_large and (index._value.size > MANY_TERMS or not piles_up(np, rows, index._value, combine)):
        return _by(_at_round_sizes, SCATTER, values, index, size=size, combine=combine)
    return apply(SCATTER, values, index, size=size, combine=combine)


def _at_round_sizes(op: Primitive, values: Tensor, index: Tensor, size: int, combine: str) -> Tensor:
    """Until its sizes keep coming, a scatter has more rows and adds more zeros. That changes no bit of a sum."""
    count, row = index.size, values.shape[index.ndim :]
    values, index = wrap(values._value.reshape(count, *row)), wrap(index._value.reshape(count))
    if not keeps_coming(op, count, size, row):
        terms = rounded(count, values, 0) if combine == "add" else count
        rows = rounded(size, values, 0, math.inf)
        if may_pile_up(terms, rows) == may_pile_up(count, size):  # Or the two would add in different dtypes.
            result = apply_planned(op, resized(values, 0, terms), resized(index, 0, terms), size=rows, combine=combine)
            return resized(result, 0, size)
    return apply_planned(op, values, index, size=size, combine=combine)


def _by(natively: Callable[..., Tensor], op: Primitive, *inputs: Tensor, **attributes: Any) -> Tensor:
    """Only the values come from `natively`. The gradients come from the primitive's own rules."""
    values = [x._value for x in inputs]
    output = natively(op, *map(wrap, values), **attributes)._value
    result = recorded(op, [x._node for x in inputs], values, output, attributes, current_mode())
    if result._node is not None and op in _BY_NATIVE_RULES and type(output) is ndarray:
        result._node.shortcut = _Rules
    return result


def _chain(grad: Tensor, slope: Tensor) -> Tensor:
    """With the signs of zeros that a plain product gives, whether NumPy or native code runs it."""
    product = apply(ops.MULTIPLY, *promote(grad, slope))
    if current_mode().plain and not has_nan(product._value):
        return product
    return apply(ops.WHERE, product != product, ON_TENSORS.chain(grad, slope), product)


_IN_RULES: dict[Primitive, Callable[..., Tensor]] = {ops.CHAIN: _chain, GATHER: gather, SCATTER: scatter}
_BY_NATIVE_RULES = frozenset({GATHER, SCATTER, ops.WHERE, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE})
_NATIVELY = Namespace(lambda op: _IN_RULES.get(op) or getattr(ON_TENSORS, op.name))


def _by_rule(op: Primitive, position: int, *tensors: Tensor, **attributes: Any) -> Tensor:
    return op.rules[position](_NATIVELY, *tensors, **attributes)  # type: ignore[misc, no-any-return]


_by_exact_rule = native(exact=True)(_by_rule)


class _Rules:
    """The `shortcut` of a node whose rules are worth native code. An elementwise rule becomes one kernel."""

    @staticmethod
    def gradients(node: Node, grad: ndarray, needed: Sequence[bool]) -> list[ndarray | None]:
        op, tensors = node.op, list(map(wrap, (grad, node.output, *node.values)))
        pieces: list[ndarray | None] = [None] * len(needed)
        for position, (rule, x) in enumerate(zip(op.rules, node.values)):
            if rule is not None and needed[position]:
                is_exact = op in _EXACT and rule is not ops.unchanged
                piece = (_by_exact_rule if is_exact else _by_rule)(op, position, *tensors, **node.attributes)
                pieces[position] = unbroadcast(ON_TENSORS, piece, x.shape)._value
        return pieces
