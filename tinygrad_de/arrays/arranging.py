"""NumPy's shorthands for reshaping, joining, splitting and flipping, and the products that only rearrange."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import ShapeLike, as_axes, as_axis, as_integers
from tinygrad_de.arrays.joining import concatenate, split, stack, unstack
from tinygrad_de.arrays.operands import together
from tinygrad_de.arrays.shaping import broadcast_to, flip, reshape, swapaxes, with_shape
from tinygrad_de.engine.dispatch import check_broadcast, promote
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.native.primitives import apply_to_any
from tinygrad_de.ops import Shape
from tinygrad_de.ops.elementwise import MULTIPLY

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "column_stack", "cross", "dsplit", "dstack",
    "fliplr", "flipud", "hsplit", "kron", "rot90", "vsplit",
]  # fmt: skip


def _with_rank(tensors: Iterable[TensorLike], rank: int, widened: Callable[[Shape], Shape]) -> Any:
    results = tuple(x if x.ndim >= rank else reshape(x, widened(x.shape or (1,))) for x in map(as_tensor, tensors))
    return results[0] if len(results) == 1 else results


def atleast_1d(*tensors: TensorLike) -> Any:
    """The tensor with at least one axis, or a tuple if given several."""
    return _with_rank(tensors, 1, lambda shape: shape)


def atleast_2d(*tensors: TensorLike) -> Any:
    """As `atleast_1d`, with two axes: (n,) becomes (1, n)."""
    return _with_rank(tensors, 2, lambda shape: (1, *shape))


def atleast_3d(*tensors: TensorLike) -> Any:
    """As `atleast_1d`, with three axes: (n,) becomes (1, n, 1), and (m, n) becomes (m, n, 1)."""
    return _with_rank(tensors, 3, lambda shape: (1, *shape, 1)[-3:])


def broadcast_arrays(*tensors: TensorLike) -> tuple[Tensor, ...]:
    """Each tensor in the shape that they broadcast to together."""
    parts = list(map(as_tensor, tensors))
    if parts:
        check_broadcast("broadcast_arrays", *parts)
    shape = np.broadcast_shapes(*[x.shape for x in parts])
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in parts)


def dstack(tensors: Iterable[TensorLike]) -> Tensor:
    """Join along the third axis, after `atleast_3d`."""
    return concatenate([atleast_3d(x) for x in promote(*tensors)], 2)


def column_stack(tensors: Iterable[TensorLike]) -> Tensor:
    """Join along the second axis, taking each vector as a column."""
    return concatenate([x if x.ndim > 1 else with_shape(x, (x.size, 1)) for x in promote(*tensors)], 1)


def _having_axes(x: TensorLike, rank: int, operation: str) -> Tensor:
    x = as_tensor(x)
    if x.ndim < rank:
        raise ValueError(f"{operation}: needs {rank} or more axes, got shape {x.shape}. See atleast_{rank}d")
    return x


def hsplit(x: TensorLike, indices_or_sections: ShapeLike) -> list[Tensor]:
    """`split` along the second axis, or a vector along its only one."""
    x = _having_axes(x, 1, "hsplit")
    return split(x, indices_or_sections, min(x.ndim - 1, 1))


def vsplit(x: TensorLike, indices_or_sections: ShapeLike) -> list[Tensor]:
    """`split` along the first of two or more axes."""
    return split(_having_axes(x, 2, "vsplit"), indices_or_sections, 0)


def dsplit(x: TensorLike, indices_or_sections: ShapeLike) -> list[Tensor]:
    """`split` along the third axis."""
    return split(_having_axes(x, 3, "dsplit"), indices_or_sections, 2)


def flipud(x: TensorLike) -> Tensor:
    """Reverse the first axis."""
    return flip(_having_axes(x, 1, "flipud"), 0)


def fliplr(x: TensorLike) -> Tensor:
    """Reverse the second axis."""
    return flip(_having_axes(x, 2, "fliplr"), 1)


def rot90(x: TensorLike, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tensor:
    """Make `k` quarter turns, from the first of two axes towards the second.

    >>> rot90(Tensor([[1, 2], [3, 4]]))
    Tensor([[2, 4],
            [1, 3]])
    """
    x, (k,) = _having_axes(x, 2, "rot90"), as_integers(k, "rot90")
    plane = as_axes(axes, x.ndim, "rot90")
    if len(plane) != 2:
        raise ValueError(f"rot90: axes must name the two axes of a plane, got {axes}")
    flipped = flip(x, [(), plane[1:], plane, plane[:1]][k % 4])
    return swapaxes(flipped, *plane) if k % 2 else flipped


@composite
def kron(a: TensorLike, b: TensorLike) -> Tensor:
    """The Kronecker product: each element of `a` is replaced by itself times the whole of `b`.

    >>> kron(Tensor([1, 10]), Tensor([1, 2, 3]))
    Tensor([ 1,  2,  3, 10, 20, 30])
    """
    a, b = together(a, b)
    outer, inner = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b))
    blocks = with_shape(a, tuple(n for size in outer for n in (size, 1)))
    within = with_shape(b, tuple(n for size in inner for n in (1, size)))
    return with_shape(apply_to_any(MULTIPLY, blocks, within), tuple(m * n for m, n in zip(outer, inner)))


@composite
@native(MANY_OPS)
def cross(a: TensorLike, b: TensorLike, *, axis: int = -1) -> Tensor:
    """The cross product of the vectors of size 3 along an axis. The other axes broadcast.

    >>> cross(Tensor([1, 0, 0]), Tensor([0, 1, 0]))
    Tensor([0, 0, 1])
    """
    a, b = together(a, b)
    if any(x.shape[as_axis(axis, x.ndim, "cross")] != 3 for x in (a, b)):
        raise ValueError(f"cross: axis {axis} must have size 3, got shapes {a.shape} and {b.shape}. Pad 2D with a 0")
    u, v = unstack(a, axis), unstack(b, axis)
    check_broadcast("cross", u[0], v[0])
    return stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)
