"""Sums of products. Each becomes one or more applications of the `contract` primitive."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tinygrad_de.arrays.arguments import as_axes, as_shape
from tinygrad_de.arrays.conversion import astype, copy
from tinygrad_de.arrays.matrices import diagonal
from tinygrad_de.arrays.shaping import with_axes, with_shape
from tinygrad_de.engine.dispatch import apply, promote
from tinygrad_de.engine.dtypes import BOOL, INT64
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.shortcuts import contracted
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native.primitives import apply_planned, apply_to_any
from tinygrad_de.ops import Shape
from tinygrad_de.ops.contraction import CONTRACT, Labels
from tinygrad_de.ops.elementwise import MULTIPLY
from tinygrad_de.ops.large import ONE_PASS
from tinygrad_de.ops.reduction import SUM

__all__ = ["dot", "einsum", "inner", "matmul", "outer", "tensordot"]

MAX_OPERANDS = 64
_TINY_PRODUCT = 128


def _contract(a: Tensor, b: Tensor, labels: Labels) -> Tensor:
    if a._value.dtype.kind == "b":
        return astype(_contract(astype(a, INT64), astype(b, INT64), labels), BOOL)
    return (apply_planned if _is_many_tiny(a, b, labels) else apply)(CONTRACT, a, b, labels=labels)


def _is_many_tiny(a: Tensor, b: Tensor, labels: Labels) -> bool:
    """Whether it is a long stack of tiny products, for each of which NumPy would call BLAS."""
    if a._value.size < ONE_PASS:
        return False
    sizes = dict(zip(labels[0] + labels[1], a.shape + b.shape))
    stacked = set(labels[0]).intersection(*labels[1:])
    return bool(stacked) and math.prod([size for label, size in sizes.items() if label not in stacked]) <= _TINY_PRODUCT


def _without_stretched(shape: Shape, labels: Shape, sizes: dict[int, int]) -> tuple[Shape, Shape]:
    """The shape and labels of an operand, less the axes of size 1 that broadcast."""
    kept = [axis for axis, label in enumerate(labels) if shape[axis] == sizes[label]]
    return tuple(shape[axis] for axis in kept), tuple(labels[axis] for axis in kept)


def _label_sizes(shapes: Sequence[Shape], labels: Sequence[Shape]) -> dict[int, int] | None:
    """The size of each label, or None if its axes do not broadcast."""
    sizes: dict[int, int] = {}
    for label, size in zip(itertools.chain(*labels), itertools.chain(*shapes)):
        if sizes.get(label, 1) == 1:
            sizes[label] = size
        elif size not in (1, sizes[label]):
            return None
    return sizes


@functools.lru_cache(maxsize=1024)
def _matmul_plan(a: Shape, b: Shape) -> tuple[Shape, Shape, Labels]:
    rank = max(len(a), len(b), 2) - 2
    stacked, rows, summed, columns = tuple(range(rank)), (rank,) * (len(a) > 1), rank + 1, (rank + 2,) * (len(b) > 1)
    left, right = (*stacked, *rows, summed)[-len(a) :], (*stacked, summed, *columns)[-len(b) :]
    sizes = _label_sizes((a, b), (left, right))
    if not a or not b or sizes is None or a[-1] != b[right.index(summed)]:
        raise ValueError(
            f"matmul: shapes {a} and {b} do not multiply. They must be (..., n, k) and (..., k, m), with leading axes "
            "that broadcast, or vectors of size k"
        )
    (a, left), (b, right) = _without_stretched(a, left, sizes), _without_stretched(b, right, sizes)
    return a, b, (left, right, stacked + rows + columns)


def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """a @ b: (..., n, k) and (..., k, m) give (..., n, m). Leading axes broadcast, and either side may be a vector.

    >>> matmul(Tensor([[1, 2], [3, 4]]), Tensor([1, 1]))
    Tensor([3, 7])
    """
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a._value.dtype is b._value.dtype):
        a, b = promote(a, b)
    left, right, labels = _matmul_plan(a._value.shape, b._value.shape)
    if len(labels[2]) > 2:
        a, b = with_shape(a, left), with_shape(b, right)
    elif a._value.dtype.kind == "f":
        return contracted(a, b, labels)
    return _contract(a, b, labels)


def _paired(a: Tensor, b: Tensor, left_axes: Any, right_axes: Any, operation: str) -> Tensor:
    mine, theirs = as_axes(left_axes, a.ndim, operation), as_axes(right_axes, b.ndim, operation)
    if [a.shape[axis] for axis in mine] != [b.shape[axis] for axis in theirs]:
        raise ValueError(
            f"{operation}: axes {mine} of shape {a.shape} and axes {theirs} of shape {b.shape} must have equal sizes"
        )
    partner = dict(zip(theirs, mine))
    left, right = tuple(range(a.ndim)), tuple(partner.get(axis, a.ndim + axis) for axis in range(b.ndim))
    return _contract(a, b, (left, right, tuple(label for label in left + right if label not in mine)))


def tensordot(a: TensorLike, b: TensorLike, axes: Any = 2) -> Tensor:
    """Sum products over the last `axes` axes of a and the first of b, or over a pair of lists of axes."""
    if isinstance(axes, Sequence):
        if len(axes) != 2:
            raise ValueError(f"tensordot: axes must be a number, or one list of axes for each input, got {axes}")
        left, right = axes
    else:
        (count,) = as_shape(axes, "tensordot")
        left, right = range(-count, 0), range(count)
    a, b = promote(a, b)
    return _paired(a, b, left, right, "tensordot")


def dot(a: TensorLike, b: TensorLike) -> Tensor:
    """Sum products over the last axis of a and the last but one (or only) axis of b."""
    a, b = promote(a, b)
    return _paired(a, b, -1, max(b.ndim - 2, 0), "dot") if a.ndim and b.ndim else a * b


def inner(a: TensorLike, b: TensorLike) -> Tensor:
    """Sum products over the last axes of both."""
    a, b = promote(a, b)
    return _paired(a, b, -1, -1, "inner") if a.ndim and b.ndim else a * b


def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """result[i, j] = a[i] * b[j], of the flattened inputs."""
    a, b = promote(a, b)
    return apply_to_any(MULTIPLY, with_shape(a, (a.size, 1)), with_shape(b, (b.size,)))


@functools.lru_cache(maxsize=1024)
def _parse(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[Shape], Shape, dict[int, int]]:
    """The labels of each operand and of the result, and their sizes. Those of an ellipsis count back from -1."""

    def refuse(problem: str) -> ValueError:
        return ValueError(f"einsum: {subscripts!r} with shapes {', '.join(map(str, shapes))}: {problem}")

    def labels_of(term: str, hidden: int) -> Shape:
        if not re.fullmatch(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?", term):
            raise refuse(f"the term {term!r} may hold only letters and one '...'")
        before, dots, after = term.partition("...")
        return (*map(ord, before), *range(-hidden if dots else 0, 0), *map(ord, after))

    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(shapes) or len(terms) > MAX_OPERANDS:
        raise refuse(f"give one term for each operand, and at most {MAX_OPERANDS}")
    operands = [labels_of(term, len(shape) - len(term) + 3) for term, shape in zip(terms, shapes)]
    if any(len(labels) != len(shape) for labels, shape in zip(operands, shapes)):
        raise refuse("each term needs one letter for each axis of its operand")
    sizes = _label_sizes(shapes, operands)
    if sizes is None or any(len(set(zip(labels, shape))) > len(set(labels)) for labels, shape in zip(operands, shapes)):
        raise refuse("axes with the same letter must have the same size")
    counts = Counter(itertools.chain(*operands))
    hidden = sum(label < 0 for label in counts)
    result = labels_of(wanted, hidden) if arrow else tuple(sorted(x for x in counts if x < 0 or counts[x] == 1))
    if len(set(result)) < len(result) or not set(range(-hidden, 0)) <= set(result) <= set(counts):
        raise refuse("the result may name each of the inputs' letters once, and needs '...' if they have such axes")
    return operands, result, sizes


def _summed_down(x: Tensor, labels: Shape, needed: set[int]) -> tuple[Tensor, Shape]:
    """Take the diagonals of repeated labels, and sum over the labels that nothing else needs."""
    while len(set(labels)) < len(labels):
        label = max(labels, key=labels.count)
        first = labels.index(label)
        second = labels.index(label, first + 1)
        x = diagonal(x, 0, first, second)
        labels = (*labels[:first], *labels[first + 1 : second], *labels[second + 1 :], label)
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    return apply(SUM, x, axes=axes, keepdims=False) if axes else x, tuple(filter(needed.__contains__, labels))


@composite
def einsum(subscripts: str, *operands: TensorLike, optimize: Any = True) -> Tensor:
    """Sum products as the subscripts say, with NumPy's grammar: repeated letters, '...' and an optional '->'.

    Operands are always joined in pairs, the pair with the smallest result first, so `optimize` changes nothing.

    >>> einsum("ij,j->i", Tensor([[1, 2], [3, 4]]), Tensor([1, 1])), einsum("ii", Tensor([[1, 2], [3, 4]]))
    (Tensor([3, 7]), Tensor(5))
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum: the first argument must be a string such as 'ij,jk->ik', got {type(subscripts)}")
    tensors = promote(*operands)
    all_labels, result, sizes = _parse(subscripts, tuple([x._value.shape for x in tensors]))
    trimmed = [_without_stretched(x.shape, labels, sizes) for x, labels in zip(tensors, all_labels)]
    users = Counter(itertools.chain(result, *[set(labels) for _, labels in trimmed]))
    shared = {label for label, count in users.items() if count > 1}
    terms = [_summed_down(with_shape(x, shape), labels, shared) for x, (shape, labels) in zip(tensors, trimmed)]

    def remaining(pair: tuple[int, int]) -> Shape:
        both = terms[pair[0]][1] + terms[pair[1]][1]
        return tuple(label for label in dict.fromkeys(both) if users[label] > both.count(label))

    while len(terms) > 2:
        pair = min(
            itertools.combinations(range(len(terms)), 2), key=lambda p: math.prod(sizes[x] for x in remaining(p))
        )
        kept, (b, right), (a, left) = remaining(pair), terms.pop(pair[1]), terms.pop(pair[0])
        terms.append((_contract(a, b, (left, right, kept)), kept))
        users.subtract(left + right)
        users.update(kept)
    a, left = terms[0]
    if len(terms) == 2:
        return _contract(a, terms[1][0], (left, terms[1][1], result))
    return with_axes(copy(a) if a is operands[0] else a, tuple(map(left.index, result)))
