"""Combining elements along axes. `axis` is one axis, several, or None for all; `keepdims` leaves them with size 1."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import Axes, as_axes, replaced
from tinygrad_de.arrays.conversion import as_float, astype, copy, detach
from tinygrad_de.arrays.creation import full_like, positions
from tinygrad_de.arrays.elementwise import absolute, exp, isclose, isfinite, isnan, log, log1p, sqrt, where
from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.arrays.shaping import along, one_axis, with_axes, with_shape
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from tinygrad_de.engine.modes import composite, current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, wrap
from tinygrad_de.native import MANY_OPS, MANY_PASSES, native
from tinygrad_de.native.primitives import apply_planned
from tinygrad_de.ops import Primitive, Shape
from tinygrad_de.ops.large import ONE_PASS
from tinygrad_de.ops.movement import EMBED, SLICE
from tinygrad_de.ops.reduction import CUMSUM, MAX, MIN, SUM, has_short_lines, reduced_shape

__all__ = [
    "all", "allclose", "any", "argmax", "argmin", "count_nonzero", "cumprod", "cumsum", "logsumexp", "max", "mean",
    "min", "prod", "std", "sum", "var",
]  # fmt: skip


_SMALLEST_ROOT = 1e-14
"""Squares that underflow in float32 are lost in the rounding of a total whose root is larger than this."""
_SHORT_ROW = 32


def _axes(x: Tensor, axis: Axes, operation: str) -> Shape:
    rank = len(x._value.shape)
    if axis is None:
        return tuple(range(rank))
    if type(axis) is int:
        if -rank <= axis < rank:
            return (axis % rank,)
        if axis in (0, -1) and operation not in ("mean", "std", "var"):  # NumPy lets shape () pass in all but these.
            return ()
    elif isinstance(axis, bool | Tensor | np.ndarray):  # As in PyTorch's max(a, b) and var(False).
        raise TypeError(f"{operation}: the axis must be an integer or a tuple of them, got a {type(axis).__name__}")
    return tuple(sorted(as_axes(axis, rank, operation)))


def _line(x: Tensor, axis: int | None, operation: str) -> tuple[Tensor, int]:
    """As `one_axis`, but a tensor of shape () is a vector of one element, as in NumPy."""
    return one_axis(x if x.ndim else with_shape(x, (1,)), axis, operation)


def _count(x: Tensor, axes: Shape) -> int:
    shape = x._value.shape
    return math.prod([shape[axis] for axis in axes])


def _accumulator(x: TensorLike, dtype: Any) -> Tensor:
    """x in the dtype that it is added or multiplied in. As in NumPy, bools and integers widen to 64 bits."""
    x = as_tensor(x)
    kind = x._value.dtype.kind
    if dtype is None:
        return x if kind == "f" else astype(x, "uint64" if kind == "u" else INT64)
    if type(dtype) is bool:
        raise TypeError(f"got {dtype} as the dtype of a reduction")
    return astype(x, dtype)


def without_overflow(
    statistic: Callable[[Tensor], Tensor], x: Tensor, axes: Shape, degree: int = 1, squares: bool = True
) -> Tensor:
    """`statistic(x)` as floats, with no overflow or underflow in the sums inside it where the result itself fits.

    The statistic reduces `axes`, and scaling x by s scales it by s ** degree. `squares` says whether it squares x.
    """
    dtype = x._value.dtype
    if dtype.kind == "f" and current_mode().plain and type(x._value) is np.ndarray:  # The usual case shows in the data.
        result = statistic(x)
        if _all_finite_above(_SMALLEST_ROOT**degree if squares else -math.inf, result._value):
            return result
    if dtype != FLOAT64:
        return astype(statistic(astype(x, FLOAT64)), FLOAT32)
    if not x.size:
        return statistic(x)
    largest, shift = max(absolute(detach(x)), axes, keepdims=True), 2.0 ** (600 // degree)  # A power of 2 is exact.
    scale = where(largest > 2.0**400, shift, where(largest < 2.0**-400, 1 / shift, full_like(largest, 1)))
    result = statistic(x * (1 / scale))
    for _ in range(degree):
        result = result * with_shape(scale, result.shape)
    return result


def _all_finite_above(low: float, values: np.ndarray) -> bool:
    if values.size < 2:
        return not values.size or low < values.item() < math.inf
    inside = np.isfinite(values) if low == -math.inf else np.isfinite(values) & (values > low)
    return bool(np.count_nonzero(inside) == values.size)


def sum(x: TensorLike, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The total.

    >>> sum(Tensor([[1, 2], [3, 4]]), axis=1, keepdims=True)
    Tensor([[3],
            [7]])
    """
    x = _accumulator(x, dtype)
    return apply(SUM, x, axes=_axes(x, axis, "sum"), keepdims=keepdims)


@composite
def mean(x: TensorLike, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The average, as floats. That of no elements is NaN."""
    x = as_tensor(x) if dtype is None else _accumulator(x, dtype)
    axes = _axes(x, axis, "mean")
    count = _count(x, axes)
    return without_overflow(lambda x: apply(SUM, x, axes=axes, keepdims=keepdims) / count, x, axes, squares=False)


def _extremum(op: Primitive, x: TensorLike, axis: Axes, keepdims: bool, operation: str) -> Tensor:
    x = as_tensor(x)
    axes = _axes(x, axis, operation)
    if not x._value.size and not _count(x, axes):
        raise ValueError(f"{operation}: shape {x.shape} has no elements along axes {axes}. Test for that case first")
    # NumPy takes 40 ns to start on each row, and five passes for the gradient.
    size = x._value.size
    if size >= MANY_PASSES and (x.shape[-1] <= _SHORT_ROW or (size >= 2 * ONE_PASS and x.requires_grad)):
        return apply_planned(op, x, axes=axes, keepdims=keepdims)
    return apply(op, x, axes=axes, keepdims=keepdims)


def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Tied elements share the gradient equally."""
    return _extremum(MAX, x, axis, keepdims, "max")


def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Tied elements share the gradient equally."""
    return _extremum(MIN, x, axis, keepdims, "min")


def _first_winner(op: Primitive, x: TensorLike, axis: int | None, keepdims: bool, operation: str) -> Tensor:
    rank = as_tensor(x).ndim
    x, place = _line(detach(x), axis, operation)
    first = _first_place(x, op, place, keepdims, operation)
    return with_shape(first, (1,) * rank) if keepdims and (axis is None or not rank) else first


@native(MANY_PASSES, exact=True)
def _first_place(x: Tensor, op: Primitive, axis: int, keepdims: bool, operation: str) -> Tensor:
    if current_mode().plain and type(x._value) is np.ndarray and x.size:
        return wrap(np.asarray(getattr(x._value, operation)(axis, keepdims=keepdims), INT64))
    winners = (x == _extremum(op, x, axis, True, operation)) | isnan(x)
    return min(where(winners, positions(x, axis), x.shape[axis]), axis, keepdims=keepdims)


@composite
def argmax(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element (or first NaN) along an axis, or in the flattened tensor."""
    return _first_winner(MAX, x, axis, keepdims, "argmax")


@composite
def argmin(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element (or first NaN) along an axis, or in the flattened tensor."""
    return _first_winner(MIN, x, axis, keepdims, "argmin")


@composite
def count_nonzero(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The number of elements that are not zero."""
    return _count_true(as_tensor(x), axis, keepdims, "count_nonzero")


@native(MANY_PASSES, exact=True)
def _count_true(x: Tensor, axis: Axes, keepdims: bool, operation: str) -> Tensor:
    return apply(SUM, astype(astype(x, BOOL), INT64), axes=_axes(x, axis, operation), keepdims=keepdims)


@composite
def any(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    x = astype(x, BOOL)
    if x.size and current_mode().plain:  # Counting is slower, but an exported trace may be given an empty batch.
        return _extremum(MAX, x, axis, keepdims, "any")
    return _count_true(x, axis, keepdims, "any") != 0


@composite
def all(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    x = astype(x, BOOL)
    if x.size and current_mode().plain:
        return _extremum(MIN, x, axis, keepdims, "all")
    return _count_true(~x, axis, keepdims, "all") == 0


def allclose(a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `isclose` holds everywhere."""
    return all(isclose(a, b, rtol, atol, equal_nan))


def _variance(x: Tensor, axes: Shape, ddof: int, keepdims: bool) -> Tensor:
    count = _count(x, axes)
    if count:  # Measured from its first element, a constant has a variance of exactly 0 however its mean rounds.
        corner = {"starts": (0,) * x.ndim, "steps": (1,) * x.ndim, "shape": reduced_shape(x.shape, axes, True)}
        x = x - apply(SLICE, detach(x), **corner)
    centred = x - apply(SUM, x, axes=axes, keepdims=True) / count
    return apply(SUM, centred * centred, axes=axes, keepdims=keepdims) / (count - ddof if count > ddof else 0)


@composite
def var(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """sum((x - mean)²) / (n - ddof)."""
    x = as_tensor(x)
    axes = _axes(x, axis, "var")
    return without_overflow(lambda x: _variance(x, axes, ddof, keepdims), x, axes, degree=2)


def root_of_squares(squares: Tensor) -> Tensor:
    """The square root, with gradient 0 at 0."""
    zero = squares == 0
    return where(zero, 0, sqrt(where(zero, 1, squares)))


def length(x: Tensor, axes: Shape, keepdims: bool = False) -> Tensor:
    """√sum(x²), with gradient 0 at 0. It is finite and not 0 wherever the true result is."""
    return without_overflow(lambda x: root_of_squares(sum(x * x, axes, keepdims=keepdims)), x, axes)


@composite
def std(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`, even where `var` is too large or small for the dtype. A constant's gradient is 0."""
    x = as_tensor(x)
    axes = _axes(x, axis, "std")
    return without_overflow(lambda x: root_of_squares(_variance(x, axes, ddof, keepdims)), x, axes)


@composite
@native(MANY_PASSES)
def logsumexp(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow. If all elements are -inf it is -inf, with gradient 0.

    >>> logsumexp(Tensor([1000.0, 1000.0]))
    Tensor(1000.6932)
    """
    x = as_float(x)
    axes = _axes(x, axis, "logsumexp")
    if not x.size:
        return log(sum(x, axes, keepdims=keepdims))
    largest = max(detach(x), axes, keepdims=True)
    shift = where(isfinite(largest), largest, 0)
    # The largest term, 1, stays out of the sum: the others may be too small to show beside it.
    winners = astype(x == shift, x.dtype)
    rest = sum(exp(x - shift) - winners, axes, keepdims=keepdims) + (sum(winners, axes, keepdims=keepdims) - 1)
    return log1p(rest) + with_shape(shift, rest.shape)


def _as_factors(x: Tensor) -> Tensor:
    """The product of some neighbours is a ratio of two running products. If those fit float32, it fits float64."""
    return astype(x, FLOAT64) if x.dtype == FLOAT32 else x


@composite
@native(MANY_OPS)
def prod(x: TensorLike, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product. It is taken in pairs and never divides, so its derivatives are exact at zeros."""
    x = _accumulator(x, dtype)
    axes = _axes(x, axis, "prod")
    count, shape = _count(x, axes), reduced_shape(x.shape, axes, keepdims)
    if count < 2:
        total = sum(x, axes, x.dtype, keepdims=keepdims)
        return total if count else total + full_like(total, 1)
    others = tuple(axis for axis in range(x.ndim) if axis not in axes)
    rows = with_shape(with_axes(_as_factors(x), axes + others), (count, *shape))
    spare = []
    while count > 1:
        count, odd = divmod(count, 2)
        if odd:
            spare.append(along(rows, 0, slice(-1, None)))
        rows = along(rows, 0, slice(0, -1, 2)) * along(rows, 0, slice(1, None, 2))
    return astype(with_shape(math.prod(reversed(spare), start=rows), shape), x.dtype)


def cumsum(x: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running totals along an axis, or of the flattened tensor."""
    x, axis = _line(_accumulator(x, dtype), axis, "cumsum")
    run = apply_planned if has_short_lines(x.shape, axis) else apply
    return run(CUMSUM, x, axis=axis, reverse=False)


@composite
@native(MANY_OPS)
def cumprod(x: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running products along an axis, or of the flattened tensor. Its derivatives are exact at zeros.

    >>> cumprod(Tensor([1, 2, 3, 4, 5]))
    Tensor([  1,   2,   6,  24, 120])
    """
    x, axis = _line(_accumulator(x, dtype), axis, "cumprod")
    return astype(_running_products(_as_factors(x), axis), x.dtype)


def _running_products(x: Tensor, axis: int) -> Tensor:
    """Those of neighbouring pairs give the odd positions, and one more factor the even ones: linear work in all."""
    size = x.shape[axis]
    if size < 2:
        return copy(x)
    odd = _running_products(along(x, axis, slice(0, -1, 2)) * along(x, axis, slice(1, None, 2)), axis)
    even = along(x, axis, slice(1))
    if size > 2:
        even = concatenate([even, along(odd, axis, slice((size - 1) // 2)) * along(x, axis, slice(2, None, 2))], axis)
    origin, steps = (0,) * x.ndim, replaced((1,) * x.ndim, axis, 2)
    even = apply(EMBED, even, starts=origin, steps=steps, shape=x.shape)
    return even + apply(EMBED, odd, starts=replaced(origin, axis, 1), steps=steps, shape=x.shape)
