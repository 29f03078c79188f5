"""Primitives that combine elements along `axes`, a sorted tuple. The dtype stays as it is."""

import itertools
import math
from typing import Any

import numpy as np

from tinygrad_de.backends import Array
from tinygrad_de.ops.large import ON_LARGE, ONE_PASS
from tinygrad_de.ops.primitive import Shape, Spec, define, like_first

LONG = 4096
"""The most float32 terms that are added one after another. Two million of them would lose a hundredth of their sum."""
SHORT_LINE = 8
_WORTH_COMPILING = 1 << 15
_PAIRWISE = 1024
"""Beyond this many terms, adding in pairs is noticeably more accurate than adding in the lanes of a vector."""
_RUN, _SLAB, _FEW_TERMS = 256, 64, 4
_WIDE_SLAB = 256
"""NumPy's running totals take one line at a time. From this many lines on, it is quicker to add them side by side."""


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    if keepdims:
        return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def has_short_lines(shape: Shape, axis: int) -> bool:
    """Whether it pays to compile sorting and running totals element by element, for all lines at once."""
    return 1 < shape[axis] <= SHORT_LINE and math.prod(shape) >= _WORTH_COMPILING


def _infer(x: Spec, axes: Shape, keepdims: bool) -> Spec:
    return Spec(reduced_shape(x.shape, axes, keepdims), x.dtype)


def _with_kept_axes(m: Any, reduced: Array, x: Array, axes: Shape) -> Array:
    if len(reduced.shape) in (0, len(x.shape)):
        return reduced
    return m.reshape(reduced, shape=reduced_shape(x.shape, axes, True))


def _sum_rule(m: Any, g: Array, y: Array, x: Array, axes: Shape, keepdims: bool) -> Array:
    return m.broadcast(_with_kept_axes(m, g, x, axes), shape=x.shape)


def _extremum_rule(m: Any, g: Array, y: Array, x: Array, axes: Shape, keepdims: bool) -> Array:
    """Tied winners share the gradient equally."""
    winners = m.cast(x == _with_kept_axes(m, y, x, axes), dtype=x.dtype)
    share = m.chain(_with_kept_axes(m, g, x, axes), 1 / m.sum(winners, axes=axes, keepdims=True))
    return m.chain(share, winners)


def _sum(xp: Any, x: Array, axes: Shape, keepdims: bool) -> Array:
    if xp is not np:
        return x.sum(axes, x.dtype, None, keepdims)
    if x.size <= LONG or not axes:
        return np.add.reduce(x, axes, x.dtype, None, keepdims)  # type: ignore[call-overload]
    count = math.prod([x.shape[axis] for axis in axes])
    if x.size >= 2 * ONE_PASS and count > _FEW_TERMS and x.dtype.kind == "f" and x.flags.c_contiguous:
        before, after = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
        if before * count * after == x.size and after > 1 and (before == 1 or count <= LONG):
            return _sum_of_rows(x.reshape(before, count, after)).reshape(reduced_shape(x.shape, axes, keepdims))
    adjacent = x.flags.forc if len(axes) == x.ndim else x.flags.c_contiguous and axes[0] + len(axes) == x.ndim
    if count > (_PAIRWISE if adjacent else LONG) and x.dtype.kind == "f":
        if adjacent and count >= _WORTH_COMPILING:
            return _sum_of_runs(x.reshape(-1, count, order="A")).reshape(reduced_shape(x.shape, axes, keepdims))
        if adjacent or x.dtype != np.float32:  # NumPy adds pairwise only what is adjacent in memory.
            return x.sum(axes, x.dtype, None, keepdims)
        return _sum_in_stages(x, axes, keepdims)
    if 1 < count <= _FEW_TERMS and len(axes) == 1:
        first, second, *others = [x[(slice(None),) * axes[0] + (slice(term, term + 1),)] for term in range(count)]
        total = first + second
        for other in others:
            total += other
        return total if keepdims else total.squeeze(axes)
    # This adds with vectors, and starts each line in a fifth of the time that `sum` takes.
    total = np.einsum(x, range(x.ndim), [axis for axis in range(x.ndim) if axis not in axes])
    return total.reshape(reduced_shape(x.shape, axes, keepdims))


def _sum_of_rows(matrices: Array) -> Array:
    """Of each matrix, as its product with ones, which uses all cores. A tall one goes in slabs that they can share."""
    layers, height, width = matrices.shape
    if layers > 1 or height < 4 * _SLAB:
        return ON_LARGE.product(np.broadcast_to(np.ones(height, matrices.dtype), (layers, 1, height)), matrices)
    end = height // _SLAB * _SLAB
    totals = _sum_of_rows(matrices[0, :end].reshape(-1, _SLAB, width))
    return (totals.sum((0, 1), np.float64) + matrices[0, end:].sum(0)).astype(matrices.dtype)


def _sum_of_runs(rows: Array) -> Array:
    """Of each long row: short runs with vectors, which is thrice as fast, and then their totals in pairs."""
    end = rows.shape[1] // _RUN * _RUN
    return np.einsum("ijk->ij", rows[:, :end].reshape(len(rows), -1, _RUN)).sum(1) + rows[:, end:].sum(1)


def _sum_in_stages(x: Array, axes: Shape, keepdims: bool) -> Array:
    """Add up to 256 slabs of the outermost axis, and then what is left."""
    axis = max(axes, key=lambda axis: (x.shape[axis] > 1, abs(x.strides[axis])))
    slabs = min(x.shape[axis], 256)
    width, before = x.shape[axis] // slabs, (slice(None),) * axis
    head, tail = x[(*before, slice(slabs * width))], x[(*before, slice(slabs * width, None))]
    stacked = head.reshape(*x.shape[:axis], slabs, width, *x.shape[axis + 1 :])
    total = _sum(np, _sum(np, stacked, (axis,), False), axes, keepdims)
    return total + _sum(np, tail, axes, keepdims) if tail.size else total


SUM = define("sum", "reduction", _sum, _infer, _sum_rule)
MAX = define("max", "reduction", lambda xp, x, axes, keepdims: x.max(axes, None, keepdims), _infer, _extremum_rule)
MIN = define("min", "reduction", lambda xp, x, axes, keepdims: x.min(axes, None, keepdims), _infer, _extremum_rule)


def _cumsum(xp: Any, x: Array, axis: int, reverse: bool) -> Array:
    """Each way adds in the same order."""
    dtype = np.dtype(np.float64) if x.shape[axis] > LONG and x.dtype == np.float32 else x.dtype
    is_large = xp is np and x.size >= _WORTH_COMPILING
    is_wide = is_large and axis < x.ndim - 1 and x.size >= _WIDE_SLAB * x.shape[axis] and dtype == x.dtype
    if is_large and not is_wide and dtype.kind == "f":
        from tinygrad_de.machine.totals import running_totals  # It loads LLVM.

        if (totals := running_totals(x.swapaxes(axis, -1), dtype, reverse)) is not None:
            return totals.swapaxes(axis, -1)
    if reverse:
        return xp.flip(_cumsum(xp, xp.flip(x, axis), axis, False), axis)
    if not is_wide:
        return x.cumsum(axis, dtype).astype(x.dtype, copy=False)
    slabs = x.swapaxes(0, axis).copy()
    for before, slab in itertools.pairwise(slabs):
        slab += before
    return slabs.swapaxes(0, axis)


CUMSUM = define(
    "cumsum", "host", _cumsum, like_first, lambda m, g, y, x, axis, reverse: m.cumsum(g, axis=axis, reverse=not reverse)
)
