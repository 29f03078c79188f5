"""Functions that treat NaN as a missing value. It gets a gradient of 0, and does not spread to the others'."""

import math
from typing import Any

from tinygrad_de.arrays import reductions
from tinygrad_de.arrays.arguments import Axes, as_axes
from tinygrad_de.arrays.conversion import astype, detach
from tinygrad_de.arrays.elementwise import isnan, maximum, minimum, where
from tinygrad_de.arrays.operands import require
from tinygrad_de.arrays.reductions import without_overflow
from tinygrad_de.arrays.shaping import with_shape
from tinygrad_de.engine.dispatch import promote
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, MANY_PASSES, native
from tinygrad_de.ops.reduction import reduced_shape

__all__ = [
    "fmax", "fmin", "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod",
    "nanstd", "nansum", "nanvar",
]  # fmt: skip


@native(MANY_PASSES, pointwise=True)
def _filled(x: TensorLike, value: TensorLike) -> Tensor:
    x = as_tensor(x)
    return where(isnan(x), value, x) if x.dtype.kind == "f" else x


def _present(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return reductions.sum(x == x, axis, keepdims=keepdims)


@composite
@native(MANY_OPS, pointwise=True)
def fmax(a: TensorLike, b: TensorLike) -> Tensor:
    """`maximum`, but where one side is NaN the other is taken."""
    a, b = promote(a, b)
    return maximum(_filled(a, b), _filled(b, a))


@composite
@native(MANY_OPS, pointwise=True)
def fmin(a: TensorLike, b: TensorLike) -> Tensor:
    """`minimum`, but where one side is NaN the other is taken."""
    a, b = promote(a, b)
    return minimum(_filled(a, b), _filled(b, a))


@composite
def nansum(x: TensorLike, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """`sum`, with NaN as 0."""
    return reductions.sum(_filled(x, 0), axis, dtype, keepdims=keepdims)


@composite
def nanprod(x: TensorLike, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """`prod`, with NaN as 1."""
    return reductions.prod(_filled(x, 1), axis, dtype, keepdims=keepdims)


@composite
def nancumsum(x: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumsum`, with NaN as 0."""
    return reductions.cumsum(_filled(x, 0), axis, dtype)


@composite
def nancumprod(x: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumprod`, with NaN as 1."""
    return reductions.cumprod(_filled(x, 1), axis, dtype)


@composite
def nanmean(x: TensorLike, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean of the elements that are not NaN, or NaN if there are none.

    >>> nanmean(Tensor([1.0, math.nan, 2.0]))
    Tensor(1.5)
    """
    x = as_tensor(x if dtype is None else astype(x, dtype))
    axes = as_axes(axis, x.ndim, "nanmean")
    count = _present(x, axes, keepdims)
    return without_overflow(lambda y: y.sum(axes, keepdims=keepdims) / count, _filled(x, 0), axes, squares=False)


def _spread(x: TensorLike, axis: Axes, ddof: int, keepdims: bool, root: bool) -> Tensor:
    x = as_tensor(x)
    axes, missing = as_axes(axis, x.ndim, "nanstd" if root else "nanvar"), isnan(x)
    count = _present(x, axes, True)

    def statistic(y: Tensor) -> Tensor:
        if y.size:  # Measured from one of its elements, a constant has a variance of exactly 0.
            y = where(missing, 0, y - where(missing, math.inf, detach(y)).min(axes, keepdims=True))
        centred = where(missing, 0, y - y.sum(axes, keepdims=True) / count)
        variance = where(count > ddof, (centred * centred).sum(axes, keepdims=True) / (count - ddof), math.nan)
        variance = with_shape(variance, reduced_shape(x.shape, axes, keepdims))
        return reductions.root_of_squares(variance) if root else variance

    return without_overflow(statistic, _filled(x, 0), axes, degree=1 if root else 2)


@composite
def nanvar(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """`var` of the elements that are not NaN, or NaN if there are no more than `ddof`."""
    return _spread(x, axis, ddof, keepdims, root=False)


@composite
def nanstd(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The square root of `nanvar`. Its gradient for a constant is 0."""
    return _spread(x, axis, ddof, keepdims, root=True)


def _unless_all_missing(result: Tensor, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return where(_present(x, axis, keepdims) > 0, result, math.nan) if x.dtype.kind == "f" else result


@composite
def nanmax(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element that is not NaN, or NaN if there is none."""
    x = as_tensor(x)
    return _unless_all_missing(reductions.max(_filled(x, -math.inf), axis, keepdims=keepdims), x, axis, keepdims)


@composite
def nanmin(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element that is not NaN, or NaN if there is none."""
    x = as_tensor(x)
    return _unless_all_missing(reductions.min(_filled(x, math.inf), axis, keepdims=keepdims), x, axis, keepdims)


def _first_equal(x: TensorLike, best: Tensor, axis: int | None, keepdims: bool, operation: str) -> Tensor:
    require(best == best, f"{operation}: a slice holds only NaN, so no position is right. Drop it, or use nan_to_num")
    return reductions.argmax(best == x, axis, keepdims=keepdims)


@composite
def nanargmax(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of `nanmax`. A slice that is all NaN raises ValueError."""
    return _first_equal(x, nanmax(detach(x), axis, keepdims=True), axis, keepdims, "nanargmax")


@composite
def nanargmin(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of `nanmin`. A slice that is all NaN raises ValueError."""
    return _first_equal(x, nanmin(detach(x), axis, keepdims=True), axis, keepdims, "nanargmin")
