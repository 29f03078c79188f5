"""Linear primitives that only move elements. Each one's derivative is its adjoint, which is also here."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_de.backends import Array, device_of, move
from tinygrad_de.ops.large import copy_to_part, reshaped
from tinygrad_de.ops.primitive import Shape, Spec, define, define_write, like_first

LARGE = 1 << 14
"""From this many elements on, copying a tensor to change a part of it takes longer than avoiding the copy."""
_LONG_ROW = 16


def _to_shape(x: Spec, shape: Shape, **_: Any) -> Spec:
    return Spec(shape, x.dtype)


RESHAPE = define(
    "reshape",
    "movement",
    lambda xp, x, shape: reshaped(x, shape),
    _to_shape,
    lambda m, g, y, x, shape: m.reshape(g, shape=x.shape),
)
TRANSPOSE = define(
    "transpose",
    "movement",
    lambda xp, x, axes: x.transpose(axes),
    lambda x, axes: Spec(tuple(x.shape[axis] for axis in axes), x.dtype),
    lambda m, g, y, x, axes: m.transpose(g, axes=tuple(map(axes.index, range(len(axes))))),
)


def _broadcast(xp: Any, x: Array, shape: Shape) -> Array:
    if x.size > 256 or len(shape) > 2 or (shape and shape[0] * shape[-1] > 4096):
        return xp.broadcast_to(x, shape)
    small = xp.empty(shape, x.dtype)  # Filling a small array takes less time than making the view.
    small[...] = x
    return small


BROADCAST = define("broadcast", "movement", _broadcast, _to_shape, lambda m, g, y, x, shape: g)


@functools.lru_cache(maxsize=1024)
def slice_key(starts: Shape, steps: Shape, counts: Shape) -> tuple[slice, ...]:
    key = []
    for start, step, count in zip(starts, steps, counts):
        stop = start + step * count
        key.append(slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0))
    return tuple(key)


def _slice(xp: Any, x: Array, starts: Shape, steps: Shape, shape: Shape) -> Array:
    part = x[slice_key(starts, steps, shape)]
    # A view would let a small part see the whole, which could then not be written in place.
    return part.copy(order="K") if x.size >= LARGE and part.size * 16 <= x.size else part


def _update(xp: Any, x: Array, part: Array, starts: Shape, steps: Shape) -> None:
    copy_to_part(x, slice_key(starts, steps, part.shape), part)


def zeros_like(m: Any, g: Array, shape: Shape) -> Array:
    """For rules: zeros of a shape, with the dtype and device of `g`."""
    return m.broadcast(m.literal(value=0, dtype=g.dtype, device=device_of(g)), shape=shape)


def _margins(starts: Shape, steps: Shape, inner: Shape, shape: Shape) -> list[tuple[slice, ...]] | None:
    """The slabs around a box that fills most of an array. None for any other part, around which all is cleared."""
    if set(steps) != {1} or 2 * math.prod(inner) < math.prod(shape) or inner[-1] < min(shape[-1], _LONG_ROW):
        return None
    margins = []
    for axis, (start, size, whole) in enumerate(zip(starts, inner, shape)):
        spans = [(low, high) for low, high in ((0, start), (start + size, whole)) if low < high]
        margins += [(*[slice(None)] * axis, slice(*span)) for span in spans]
    return margins


def _embed(xp: Any, x: Array, starts: Shape, steps: Shape, shape: Shape) -> Array:
    if x.shape == shape:  # At most it is reversed.
        return x[slice_key(starts, steps, shape)]
    order = range(x.ndim) if x.flags.c_contiguous else sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    margins = _margins(starts, steps, x.shape, shape) if xp is np and x.size >= LARGE else None
    result = (xp.empty if margins else xp.zeros)([shape[axis] for axis in order], x.dtype)
    result = result if x.flags.c_contiguous else result.transpose([order.index(axis) for axis in range(x.ndim)])
    _update(xp, result, x, starts, steps)
    for margin in margins or ():
        copy_to_part(result, margin, np.zeros((), x.dtype))
    return result


# slice: result[i] = x[starts + i * steps]. embed: result[starts + i * steps] = x[i], and zero elsewhere.
SLICE = define(
    "slice",
    "movement",
    _slice,
    _to_shape,
    lambda m, g, y, x, starts, steps, shape: m.embed(g, starts=starts, steps=steps, shape=x.shape),
)
EMBED = define(
    "embed",
    "movement",
    _embed,
    _to_shape,
    lambda m, g, y, x, starts, steps, shape: m.slice(g, starts=starts, steps=steps, shape=x.shape),
)
# update: x, with `part` in the place of x[starts + i * steps].
UPDATE = define_write(
    "update",
    "movement",
    _update,
    lambda m, g, y, x, part, **place: m.update(g, zeros_like(m, g, part.shape), **place),
    lambda m, g, y, x, part, **place: m.slice(g, shape=part.shape, **place),
)


def _windows_spec(x: Spec, sizes: Shape, strides: Shape, dilations: Shape) -> Spec:
    lead = len(x.shape) - len(sizes)
    counts = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(x.shape[lead:], sizes, strides, dilations)]
    return Spec((*x.shape[:lead], *counts, *sizes), x.dtype)


def window_strides(outer: Sequence[int], strides: Shape, dilations: Shape) -> Shape:
    """The memory strides of the windows of an array whose own strides are `outer`."""
    lead = len(outer) - len(strides)
    return (*outer[:lead], *[step * unit for steps in (strides, dilations) for step, unit in zip(steps, outer[lead:])])


def _windows(xp: Any, x: Array, sizes: Shape, strides: Shape, dilations: Shape) -> Array:
    shape = _windows_spec(x, sizes, strides, dilations).shape
    steps = window_strides(x.strides, strides, dilations)
    if xp is np and x.flags.c_contiguous and x.size:  # In a tenth of the time.
        return np.ndarray(shape, x.dtype, x, 0, steps)
    return xp.lib.stride_tricks.as_strided(x, shape, steps)


def _overlap_add(xp: Any, x: Array, extents: Shape, strides: Shape, dilations: Shape) -> Array:
    rank = len(extents)
    counts, sizes = x.shape[-2 * rank : -rank], x.shape[-rank:]
    result = xp.zeros_like(x[(..., *[0] * rank)], shape=x.shape[: -2 * rank] + extents)
    for tap in itertools.product(*map(range, sizes)):
        starts = tuple(i * dilation for i, dilation in zip(tap, dilations))
        result[(..., *slice_key(starts, strides, counts))] += x[(..., *tap)]
    return result


# windows: result[..., p, k] = x[..., p * strides + k * dilations], over the last len(sizes) axes.
WINDOWS = define(
    "windows",
    "movement",
    _windows,
    _windows_spec,
    lambda m, g, y, x, sizes, **steps: m.overlap_add(g, extents=x.shape[-len(sizes) :], **steps),
)
OVERLAP_ADD = define(
    "overlap_add",
    "movement",
    _overlap_add,
    lambda x, extents, **_: Spec(x.shape[: -2 * len(extents)] + extents, x.dtype),
    lambda m, g, y, x, extents, **steps: m.windows(g, sizes=x.shape[-len(extents) :], **steps),
)


def _joined(*inputs: Spec, axis: int) -> Spec:
    shape = inputs[0].shape
    return Spec((*shape[:axis], sum(x.shape[axis] for x in inputs), *shape[axis + 1 :]), inputs[0].dtype)


def _split(grad: Any, output: Any, inputs: Sequence[Any], needed: Sequence[bool], axis: int) -> list[Any]:
    ends = itertools.accumulate(x.shape[axis] for x in inputs)
    return [
        grad[(*[slice(None)] * axis, slice(end - x.shape[axis], end))] if wanted else None
        for x, end, wanted in zip(inputs, ends, needed)
    ]


CONCATENATE = define(
    "concatenate", "movement", lambda xp, *xs, axis: xp.concatenate(xs, axis), _joined, joint_rule=_split
)
TRANSFER = define(
    "transfer",
    "transfer",
    lambda xp, x, device: move(x, device),
    like_first,
    lambda m, g, y, x, device: m.transfer(g, device=device_of(x)),
)

# Values made from nothing: a scalar that generated code may hold as an immediate, and 0, 1, ..., size - 1.
LITERAL = define(
    "literal", "source", lambda xp, value, dtype, device: xp.full((), value, dtype), lambda dtype, **_: Spec((), dtype)
)
IOTA = define(
    "iota",
    "source",
    lambda xp, size, dtype, device: xp.arange(size, dtype=dtype),
    lambda size, dtype, device: Spec((size,), dtype),
)

# One result of a primitive that has several.
PICK = define("pick", "pick", lambda xp, results, index: results[index], lambda results, index: results.parts[index])
