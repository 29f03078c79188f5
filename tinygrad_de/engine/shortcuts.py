"""Short cuts for the usual dtypes on the CPU while nothing traces or observes. Each gives what the plain path does."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Container, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_de.backends.cpu import has_nan, quiet_context
from tinygrad_de.engine.dispatch import apply, apply_elementwise, recorded
from tinygrad_de.engine.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from tinygrad_de.engine.graph import LEAF, Node
from tinygrad_de.engine.in_place import gradients_in_place, suits_in_place
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.sweep import Namespace, Pending, input_gradients, needed_inputs, unbroadcast
from tinygrad_de.engine.tensor import Tensor, TensorLike, wrap
from tinygrad_de.ops import DType, Primitive, Spec
from tinygrad_de.ops.contraction import CONTRACT, ONE_THREAD, Labels
from tinygrad_de.ops.elementwise import ADD, FLOAT_ONLY, IDENTITY, INTEGER_ONLY, NOT_FOR_BOOL, WHERE, broadcast_shapes
from tinygrad_de.ops.indexing import GATHER, PUT
from tinygrad_de.ops.large import ON_LARGE, ONE_PASS, copy_to_part, without_gaps
from tinygrad_de.ops.movement import (
    BROADCAST,
    EMBED,
    LARGE,
    PICK,
    RESHAPE,
    SLICE,
    TRANSFER,
    TRANSPOSE,
    UPDATE,
    slice_key,
)
from tinygrad_de.ops.reduction import LONG, SUM

_NO_ATTRIBUTES: dict[str, Any] = {}
_NUMBERS, _FLOATS = (float, int), (FLOAT32, FLOAT64)
_LARGEST_NUMBER = 1e38  # Beyond this, making a float32 of a number could warn of overflow.
_LARGEST_INTEGER = 1 << 63
_FEW_PRODUCTS = 16
_new = object.__new__


def _usual_dtypes(op: Primitive) -> tuple[DType, ...]:
    """Those that an elementwise primitive takes as they are."""
    floats = () if op in INTEGER_ONLY else _FLOATS
    if op in FLOAT_ONLY:
        return floats
    return (*floats, INT64) if op in NOT_FOR_BOOL else (*floats, INT64, BOOL)


def _number_like(number: Any, other: Any) -> ndarray | None:
    """A Python number as an array, if it takes the dtype of the `other` operand without a check."""
    if type(number) not in _NUMBERS or type(other) is not ndarray:
        return None
    dtype = other.dtype
    if dtype.kind == "f":
        fits = not _LARGEST_NUMBER <= abs(number) < math.inf  # Infinities and NaN fit any float.
    else:
        fits = dtype is INT64 and type(number) is int and abs(number) < _LARGEST_INTEGER
    return np.array(number, dtype) if fits else None


def unary(
    op: Primitive, general: Callable[..., Tensor] = apply_elementwise, limit: int = sys.maxsize
) -> Callable[[TensorLike], Tensor]:
    """`general(op, x)`, which is as `apply_elementwise`, with a short cut for fewer than `limit` elements."""
    kernel, differentiable, dtypes = op.ufunc or functools.partial(op.kernel, np), bool(op.rules), _usual_dtypes(op)

    def function(x: Any) -> Tensor:
        mode = current_mode()
        if not (mode.plain and isinstance(x, Tensor)):
            return general(op, x)
        value, parent = x._value, x._node
        if type(value) is not ndarray or value.dtype not in dtypes or value.size >= limit:
            return general(op, x)
        output = quiet_context().run(kernel, value)
        result = _new(Tensor)
        result._value = output = output if type(output) is ndarray else np.asarray(output)
        result._node = result._origin = result._history = None
        if parent is not None and parent.tracked and mode.recording and differentiable:
            result._node = Node(op, (parent,), (value,), output, _NO_ATTRIBUTES, mode.scope)
        return result

    return function


def binary(
    op: Primitive, general: Callable[..., Tensor] = apply_elementwise, limit: int = sys.maxsize
) -> Callable[[TensorLike, TensorLike], Tensor]:
    """As `unary`, for two inputs of which one may be a Python number."""
    kernel, differentiable, dtypes = op.ufunc or functools.partial(op.kernel, np), bool(op.rules), _usual_dtypes(op)

    def function(a: Any, b: Any) -> Tensor:
        mode = current_mode()
        x, left = (a._value, a._node) if isinstance(a, Tensor) else (None, None)
        y, right = (b._value, b._node) if isinstance(b, Tensor) else (_number_like(b, x), None)
        x = _number_like(a, y) if x is None else x
        if not (mode.plain and type(x) is ndarray is type(y)):
            return general(op, a, b)
        dtype = x.dtype
        if dtype is not y.dtype or dtype not in dtypes:
            return general(op, a, b)
        try:
            if x.size * y.size >= limit and math.prod(broadcast_shapes(x.shape, y.shape)) >= limit:
                return general(op, a, b)
            output = quiet_context().run(kernel, x, y)
        except ValueError:
            return general(op, a, b)  # It explains the shapes.
        result = _new(Tensor)
        result._value = output = output if type(output) is ndarray else np.asarray(output)
        result._node = result._origin = result._history = None
        tracked = (left is not None and left.tracked) or (right is not None and right.tracked)
        if tracked and mode.recording and differentiable:
            result._node = Node(op, (left, right), (x, y), output, _NO_ATTRIBUTES, mode.scope)
        return result

    return function


def chosen(condition: Tensor, a: Any, b: Any, limit: int) -> Tensor | None:
    """`where`, for a condition of bools and at most one Python number. None if the short cut does not apply."""
    mode, mask = current_mode(), condition._value
    x, left = (a._value, a._node) if isinstance(a, Tensor) else (None, None)
    y, right = (b._value, b._node) if isinstance(b, Tensor) else (_number_like(b, x), None)
    x = _number_like(a, y) if x is None else x
    if not (mode.plain and type(x) is ndarray is type(y) is type(mask)) or x.dtype is not y.dtype:
        return None
    try:
        if np.broadcast(mask, x, y).size >= limit:
            return None
    except ValueError:
        return None
    return recorded(WHERE, (condition._node, left, right), (mask, x, y), np.where(mask, x, y), _NO_ATTRIBUTES, mode)


def contracted(a: Tensor, b: Tensor, labels: Labels) -> Tensor:
    """`apply(CONTRACT, a, b, labels=labels)`, for floats."""
    mode, x, y = current_mode(), a._value, b._value
    if not (mode.plain and type(x) is ndarray is type(y) and labels[2]):
        return apply(CONTRACT, a, b, labels=labels)
    result, left, right = _new(Tensor), a._node, b._node
    result._value = output = quiet_context().run(CONTRACT.kernel, np, x, y, labels)
    result._node = result._origin = result._history = None
    if mode.recording and ((left is not None and left.tracked) or (right is not None and right.tracked)):
        result._node = Node(CONTRACT, (left, right), (x, y), output, {"labels": labels}, mode.scope)
    return result


def affine(x: Tensor, weight: Tensor, bias: Tensor, labels: Labels) -> Tensor:
    """`contracted(x, weight, labels) + bias`, for a matrix `weight` that meets the last axis of `x`, and one row."""
    mode, rows, matrix, row = current_mode(), x._value, weight._value, bias._value
    if rows.size * row.size <= ONE_THREAD or not (mode.plain and type(rows) is type(matrix) is type(row) is ndarray):
        return contracted(x, weight, labels) + bias
    if row.dtype is not rows.dtype or not rows.flags.c_contiguous or rows.shape[-1] > 2 * LONG:
        return contracted(x, weight, labels) + bias
    # The product adds onto the bias, so it never exists alone. No rule needs it.
    spec, right = Spec((*rows.shape[:-1], row.size), row.dtype), matrix if labels[1][0] == labels[0][-1] else matrix.T
    product = recorded(CONTRACT, (x._node, weight._node), (rows, matrix), spec, {"labels": labels}, mode)
    result = recorded(ADD, (product._node, bias._node), (spec, row), spec, _NO_ATTRIBUTES, mode)
    output = quiet_context().run(ON_LARGE.product, rows.reshape(-1, len(right)), right, row)
    result._value = output.reshape(spec.shape)
    return result


def is_small_on_cpu(x: Any) -> bool:
    """Whether `moved` applies."""
    return type(x._value) is ndarray and x._value.size < LARGE and current_mode().plain


def moved(op: Primitive, x: Tensor, output: ndarray, attributes: dict[str, Any]) -> Tensor:
    """`apply` for a movement primitive whose result the caller has had from NumPy directly."""
    result, parent = _new(Tensor), x._node
    result._value = output
    result._node = result._origin = result._history = None
    if parent is not None and parent.tracked and (mode := current_mode()).recording:
        result._node = Node(op, (parent,), (x._value,), output, attributes, mode.scope)
    return result


_ON_ARRAYS = Namespace(lambda op: op.ufunc or functools.partial(op.kernel, np))
# `chain` differs from a plain product only where that gives NaN, and a NaN in a result calls the short cut off.
vars(_ON_ARRAYS)["chain"] = np.multiply
_LINEAR = frozenset({ADD, BROADCAST, CONTRACT, EMBED, IDENTITY, RESHAPE, SLICE, SUM, TRANSPOSE})  # They use no `chain`.
_NOT_BY_RULES = frozenset({GATHER, PICK, PUT, TRANSFER, UPDATE})


def sweep_arrays(seeds: Sequence[tuple[Node, Any]], wanted: Container[Node] | None, ends: Container[Node]) -> Any:
    """`sweep` on bare arrays, in a quiet context. It gives None if it meets a hook, another device or a NaN."""
    pending = Pending()
    totals, queue = pending.totals, pending.queue
    found, passed = {}, []
    checks = _FEW_PRODUCTS  # So many results of rules that use `chain` are searched for NaN. With more, the leaves are.
    owned: set[Node] = set()  # Their totals have gone nowhere else.
    for seed in seeds:
        pending.add(*seed)
    while queue:
        node = heappop(queue)[1]
        op = node.op
        if node.hooks:
            return None
        if op is LEAF:
            continue
        if ends and node in ends:
            found[node] = totals[node]
        passed.append(node)
        if node.shortcut is not None:
            _pass_on_natively(node, pending, needed_inputs(node, wanted))
            continue
        rules = op.rules
        # The rules of linear algebra use `@`, which on bare arrays would be NumPy's.
        if not rules or node.released or op in _NOT_BY_RULES or (op.family == "host" and node.values[0].size >= LARGE):
            if op is TRANSFER:
                return None
            _pass_on_tensors(node, pending, owned, needed_inputs(node, wanted))
            continue
        grad, values, attributes, position = totals.pop(node), node.values, node.attributes, -1
        for parent in node.parents:
            position += 1
            if parent is None or not parent.tracked or (wanted is not None and parent not in wanted):
                continue
            rule, total = rules[position], totals.get(parent)
            if rule is None:
                continue
            if op is SLICE and total is not None and grad.ndim:
                if parent not in owned:
                    total = totals[parent] = without_gaps(total)
                    owned.add(parent)
                copy_to_part(total, slice_key(attributes["starts"], attributes["steps"], grad.shape), grad, adding=True)
                continue
            # Unpacking arguments costs as much as a tiny op, so the common cases spell them out.
            if attributes or len(values) > 2:
                piece = rule(_ON_ARRAYS, grad, node.output, *values, **attributes)
            elif len(values) == 2:
                piece = rule(_ON_ARRAYS, grad, node.output, values[0], values[1])
            else:
                piece = rule(_ON_ARRAYS, grad, node.output, values[0])
            if piece.shape != values[position].shape:
                piece = unbroadcast(_ON_ARRAYS, piece, values[position].shape)
            if checks and op not in _LINEAR:
                checks -= 1
                if has_nan(piece):
                    return None
            if total is not None:
                totals[parent] = total + piece if piece.size < ONE_PASS else ON_LARGE.add(total, piece)
                continue
            totals[parent] = piece
            if parent.op is not LEAF:
                heappush(queue, (-parent.order, parent))
            if op is SLICE and piece.size != grad.size:  # That of a whole slice is a view of `grad`.
                owned.add(parent)
    found.update(totals)  # Only those of leaves are left.
    for node in found:
        if node.hooks:
            return None
    return None if not checks and any(map(has_nan, found.values())) else (found, passed)


def _pass_on_natively(node: Node, pending: Pending, needed: list[bool]) -> None:
    for parent, piece in zip(node.parents, node.shortcut.gradients(node, pending.totals.pop(node), needed)):
        if parent is not None and piece is not None:
            _hand_over(pending, parent, piece)


def _hand_over(pending: Pending, parent: Node, piece: ndarray) -> None:
    if piece.size >= ONE_PASS and (total := pending.totals.get(parent)) is not None:
        pending.totals[parent] = ON_LARGE.add(total, piece)
    else:
        pending.add(parent, piece)


def _pass_on_tensors(node: Node, pending: Pending, owned: set[Node], needed: list[bool]) -> None:
    """Take one node as the plain sweep does."""
    totals, source = pending.totals, node.parents[0]
    if node.op is PICK and source is not None and needed[0]:
        pending.add(source, {node.attributes["index"]: totals.pop(node)})
        return
    grad = _as_tensors(totals.pop(node))
    with using(recording=False):
        if source is not None and suits_in_place(node, pending.totals, needed):
            boxed = {}
            if node.op is GATHER:
                boxed[source], totals[source] = _as_tensors(totals[source]), None
            pieces = gradients_in_place(node, grad, boxed, needed)
            owned.add(source)
        else:
            pieces = input_gradients(node, grad, needed) if any(needed) else ()
    for parent, piece, is_needed in zip(node.parents, pieces, needed):
        if parent is not None and piece is not None and is_needed:
            _hand_over(pending, parent, piece._value)


def _as_tensors(grad: Any) -> Any:
    if type(grad) is dict:
        return {index: _as_tensors(part) for index, part in grad.items()}
    return wrap(np.asarray(grad))
