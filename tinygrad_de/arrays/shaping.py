"""The same elements in another shape or order."""

import math

from tinygrad_de.arrays.arguments import Axes, ShapeLike, as_axes, as_axis, as_integers, as_shape, fits, replaced
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.shortcuts import is_small_on_cpu, moved
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.ops import Shape
from tinygrad_de.ops.movement import BROADCAST, RESHAPE, SLICE, TRANSPOSE
from tinygrad_de.writes.parts import RESHAPED, SLICED, TRANSPOSED, Box
from tinygrad_de.writes.parts import with_shape as with_shape
from tinygrad_de.writes.ties import tied

__all__ = [
    "broadcast_to", "expand_dims", "flip", "matrix_transpose", "moveaxis", "permute_dims", "ravel", "reshape",
    "squeeze", "swapaxes", "transpose",
]  # fmt: skip


def with_axes(x: Tensor, axes: Shape) -> Tensor:
    """`transpose` for library code: no checks, and `x` itself if nothing changes."""
    return x if axes == tuple(range(len(axes))) else apply(TRANSPOSE, x, axes=axes)


def along(x: Tensor, axis: int, part: slice) -> Tensor:
    """A slice of one non-negative axis."""
    rows, rank = range(x.shape[axis])[part], x.ndim
    starts, steps = replaced((0,) * rank, axis, rows.start if rows else 0), replaced((1,) * rank, axis, rows.step)
    return apply(SLICE, x, starts=starts, steps=steps, shape=replaced(x.shape, axis, len(rows)))


def one_axis(x: TensorLike, axis: int | None, operation: str) -> tuple[Tensor, int]:
    """The tensor and its checked axis. As in NumPy, None means the only axis of the flattened tensor."""
    x = as_tensor(x)
    return (with_shape(x, (x.size,)), 0) if axis is None else (x, as_axis(axis, x.ndim, operation))


def reshape(x: TensorLike, shape: ShapeLike) -> Tensor:
    """The elements, in row-major order, in a new shape. One size may be -1, for whatever is left.

    >>> reshape(Tensor([1, 2, 3, 4]), (-1, 2)).shape
    (2, 2)
    """
    x = as_tensor(x)
    sizes = asked = as_integers(shape, "reshape")
    if is_small_on_cpu(x) and min(sizes, default=0) >= -1:
        try:
            output = x._value.reshape(sizes)
            return tied(moved(RESHAPE, x, output, {"shape": output.shape}), x, RESHAPED)
        except ValueError:  # The lines below explain it.
            pass
    known, size = math.prod(sizes), x._value.size
    if known < 0 and -1 in sizes:
        sizes = replaced(sizes, sizes.index(-1), size // -known)
        known = math.prod(sizes)
    if known != size or (sizes and min(sizes) < 0):
        raise ValueError(
            f"reshape: the {size} elements of shape {x.shape} do not fill shape {asked}. "
            "The sizes must multiply to that number, and at most one may be -1"
        )
    return tied(apply(RESHAPE, x, shape=sizes), x, RESHAPED)


def ravel(x: TensorLike) -> Tensor:
    """The elements along one axis."""
    return reshape(x, -1)


def transpose(x: TensorLike, axes: Axes = None) -> Tensor:
    """Reorder the axes: axis i of the result is axis `axes[i]` of x. By default they are reversed."""
    x = as_tensor(x)
    rank = len(x._value.shape)
    order = tuple(range(rank - 1, -1, -1)) if axes is None else as_axes(axes, rank, "transpose")
    if len(order) != rank:
        raise ValueError(
            f"transpose: axes {axes} must list all {rank} axes of shape {x.shape}. To swap two, use swapaxes"
        )
    if is_small_on_cpu(x):
        return tied(moved(TRANSPOSE, x, x._value.transpose(order), {"axes": order}), x, TRANSPOSED, order)
    return tied(apply(TRANSPOSE, x, axes=order), x, TRANSPOSED, order)


permute_dims = transpose


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    x = as_tensor(x)
    first, second = as_axis(axis1, x.ndim, "swapaxes"), as_axis(axis2, x.ndim, "swapaxes")
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def matrix_transpose(x: TensorLike) -> Tensor:
    """Exchange the last two axes."""
    return swapaxes(x, -1, -2)


def moveaxis(x: TensorLike, source: ShapeLike, destination: ShapeLike) -> Tensor:
    """Move axes to new positions. The others keep their order."""
    x = as_tensor(x)
    sources, destinations = as_axes(source, x.ndim, "moveaxis"), as_axes(destination, x.ndim, "moveaxis")
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis: source {source} and destination {destination} must name as many axes")
    moved, others = dict(zip(destinations, sources)), (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved[place] if place in moved else next(others) for place in range(x.ndim)])


def expand_dims(x: TensorLike, axis: ShapeLike) -> Tensor:
    """Insert axes of size 1, at these positions of the result."""
    x = as_tensor(x)
    rank = x.ndim + len(as_integers(axis, "expand_dims"))
    new, sizes = as_axes(axis, rank, "expand_dims"), iter(x.shape)
    return reshape(x, [1 if place in new else next(sizes) for place in range(rank)])


def squeeze(x: TensorLike, axis: Axes = None) -> Tensor:
    """Remove axes of size 1: those named, or all."""
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim, "squeeze")
    if axis is not None and any(x.shape[place] != 1 for place in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have size 1. Index it, or reduce over it")
    return reshape(x, [size for place, size in enumerate(x.shape) if size != 1 or place not in axes])


def broadcast_to(x: TensorLike, shape: ShapeLike) -> Tensor:
    """Repeat x along new leading axes and along its axes of size 1."""
    x, shape = as_tensor(x), as_shape(shape, "broadcast_to")
    if not fits(x.shape, shape):
        raise ValueError(
            f"broadcast_to: shape {x.shape} does not broadcast to {shape}. "
            "Counted from the last axis, each size must be the wanted one or 1"
        )
    return apply(BROADCAST, x, shape=shape)


def flip(x: TensorLike, axis: Axes = None) -> Tensor:
    """Reverse the order of the elements along the axes named, or along all."""
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim, "flip")
    steps = tuple([-1 if place in axes and size else 1 for place, size in enumerate(x.shape)])
    starts = tuple([size - 1 if step < 0 else 0 for size, step in zip(x.shape, steps)])
    return tied(apply(SLICE, x, starts=starts, steps=steps, shape=x.shape), x, SLICED, Box(starts, steps, x.shape))
