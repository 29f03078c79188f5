"""The sum of products that underlies dense, convolutional and locally connected layers.

`labels` holds three tuples of integers, which name the axes of the left input, the right input and the result.
A label is in at least two of them, at most once in each, and has one size. Labels that the result lacks are summed.
"""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinygrad_de.backends import Array
from tinygrad_de.ops.large import ON_LARGE, reshaped
from tinygrad_de.ops.primitive import Shape, Spec, define
from tinygrad_de.ops.reduction import LONG

Labels: TypeAlias = tuple[Shape, Shape, Shape]
ONE_THREAD = 1 << 18
"""Up to so many multiply-adds, OpenBLAS leaves its threads asleep."""


def _infer(a: Spec, b: Spec, labels: Labels) -> Spec:
    sizes = dict(zip(labels[0] + labels[1], a.shape + b.shape))
    return Spec(tuple(sizes[label] for label in labels[2]), a.dtype)


class _Product(NamedTuple):
    """How to see a contraction as one, possibly stacked, matrix product. None is a step that changes nothing."""

    swap: bool
    terms: int
    left_axes: Shape | None
    left_shape: Shape | None
    right_axes: Shape | None
    right_shape: Shape | None
    result_shape: Shape | None
    result_axes: Shape | None


@functools.lru_cache(maxsize=4096)
def _as_product(labels: Labels, a: Shape, b: Shape, a_strides: Shape, b_strides: Shape) -> _Product:
    # Axes merge in the memory order of the larger input, which can then often be used without a copy.
    left, right = _outermost_first(labels[0], a, a_strides), _outermost_first(labels[1], b, b_strides)
    order = left + right if math.prod(a) >= math.prod(b) else right + left
    swap, groups, left_axes, right_axes, result_axes = _grouped(labels, tuple(order))
    size_of = dict(zip(labels[0] + labels[1], a + b)).__getitem__
    stacked, rows, summed, columns = groups
    layers, height, terms, width = [math.prod(map(size_of, group)) for group in groups]
    lead: Shape = (layers,) if stacked else ()
    if len(stacked) > 1:  # Such as a batch and its heads. Joining them could take a copy of both inputs.
        outer = size_of(stacked[0])
        lead = (outer, layers // outer) if 1 < outer < layers else lead

    def merges(first: Shape, second: Shape) -> bool:
        return len(stacked) > len(lead) or len(first) != 1 or len(second) != 1

    return _Product(
        swap,
        terms,
        left_axes,
        (*lead, height, terms) if merges(rows, summed) else None,
        right_axes,
        (*lead, terms, width) if merges(summed, columns) else None,
        tuple(map(size_of, stacked + rows + columns)) if merges(rows, columns) else None,
        result_axes,
    )


def _outermost_first(labels: Shape, shape: Shape, strides: Shape) -> list[int]:
    """The stride of an axis of length 1 is arbitrary, and must not decide how a sum rounds."""
    steps = {label: abs(stride) if size > 1 else math.inf for label, size, stride in zip(labels, shape, strides)}
    return sorted(labels, key=steps.__getitem__, reverse=True)


@functools.lru_cache(maxsize=256)
def _grouped(labels: Labels, order: Shape) -> tuple[bool, list[Shape], Shape | None, Shape | None, Shape | None]:
    """What no size affects: the swap, the labels of stack, rows, terms and columns, and three transpositions."""
    (left, right, result), order = labels, tuple(dict.fromkeys(order))
    stacked = tuple([label for label in order if label in left and label in right and label in result])
    summed = tuple([label for label in order if label not in result])
    rows = tuple([label for label in order if label not in right])
    columns = tuple([label for label in order if label not in left])
    swap = bool(rows and columns) and result.index(rows[-1]) > result.index(columns[-1])
    if swap:
        left, right, rows, columns = right, left, columns, rows

    def axes(source: Shape, target: Shape) -> Shape | None:
        return None if source == target else tuple(map(source.index, target))

    moves = axes(left, stacked + rows + summed), axes(right, stacked + summed + columns)
    return swap, [stacked, rows, summed, columns], *moves, axes(stacked + rows + columns, result)


def _product_in_parts(xp: Any, a: Array, b: Array) -> Array:
    """a @ b as a sum of products of `LONG` terms, since BLAS may add all the terms one after another."""
    is_large = xp is np and a.size > 0 and a.shape[-2] * LONG * b.shape[-1] > ONE_THREAD
    if is_large and a.ndim > 2:
        return np.stack([_product_in_parts(xp, *pair) for pair in zip(a, b)])
    product, parts = ON_LARGE.product if is_large else xp.matmul, a.shape[-1] // LONG
    end = parts * LONG
    left = a[..., :end].reshape(*a.shape[:-1], parts, LONG).swapaxes(-3, -2)
    right = b[..., :end, :].reshape(*b.shape[:-2], parts, LONG, b.shape[-1])
    return (product(left, right).sum(-3, np.float64) + product(a[..., end:], b[..., end:, :])).astype(a.dtype)


def _contract(xp: Any, a: Array, b: Array, labels: Labels) -> Array:
    left, right, result = labels
    if len(left) == len(right) == len(result) == 2 and a.size > 1 < b.size and a.size * b.size <= ONE_THREAD:
        if result[0] in right:
            a, b, left, right = b, a, right, left
        if result[0] not in right and result[1] not in left:  # Two small matrices, which need no plan.
            return (a if left[0] == result[0] else a.T).dot(b if right[1] == result[1] else b.T)
    swap, terms, left_axes, left_shape, right_axes, right_shape, shape, axes = _as_product(
        labels, a.shape, b.shape, a.strides, b.strides
    )
    if swap:
        a, b = b, a
    a = a if left_axes is None else a.transpose(left_axes)
    b = b if right_axes is None else b.transpose(right_axes)
    a = a if left_shape is None else reshaped(a, left_shape)
    b = b if right_shape is None else reshaped(b, right_shape)
    if terms == 1 and (a.ndim > 2 or a.size == 1 or b.size == 1):  # `dot` skips a lone 0, and so the NaN of 0 * inf.
        product = a * b
    elif terms > 2 * LONG and (a.dtype == np.float32 or (a.dtype.kind == "f" and a.shape[-2] == b.shape[-1] == 1)):
        product = _product_in_parts(xp, a, b)  # OpenBLAS's threads would share the sum of a long dot product.
    elif xp is np and a.size * b.shape[-1] > ONE_THREAD and a.dtype.kind == "f":
        product = ON_LARGE.product(a, b)
    else:
        product = a.dot(b) if a.ndim == 2 else a @ b
    product = product if shape is None else product.reshape(shape)
    return product if axes is None else product.transpose(axes)


CONTRACT = define(
    "contract",
    "contraction",
    _contract,
    _infer,
    lambda m, g, y, a, b, labels: m.contract(g, b, labels=(labels[2], labels[1], labels[0])),
    lambda m, g, y, a, b, labels: m.contract(a, g, labels=(labels[0], labels[2], labels[1])),
)
