"""Integrating, interpolating and filtering sampled functions, and the small formulas that go with them."""

import math

from tinygrad_de.arrays.conversion import as_float, astype
from tinygrad_de.arrays.elementwise import absolute, isnan, rint, where
from tinygrad_de.arrays.joining import diff
from tinygrad_de.arrays.operands import exactly_as_floats, require, together
from tinygrad_de.arrays.padding import overlap_add, pad, windows
from tinygrad_de.arrays.shaping import along, flip, one_axis, with_shape
from tinygrad_de.arrays.sorting import searchsorted
from tinygrad_de.engine.dispatch import apply, promote
from tinygrad_de.engine.dtypes import BOOL, INT64
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.ops.indexing import GATHER
from tinygrad_de.ops.large import ONE_PASS
from tinygrad_de.ops.special import horner

__all__ = ["convolve", "copysign", "interp", "sinc", "trapezoid"]

_SINC_SERIES = [(-(math.pi**2)) ** n / math.factorial(2 * n + 1) for n in range(12)]
_SHORT_FILTER = 16


def sinc_near_zero(x: Tensor) -> Tensor:
    """`sinc` for |x| <= 1/2, by Taylor's series. Unlike the quotient, it has accurate derivatives around 0."""
    return horner(x * x, _SINC_SERIES[: 8 if x.dtype.itemsize == 4 else None])  # type: ignore[no-any-return]


@composite
@native(MANY_OPS, pointwise=True)
def sinc(x: TensorLike) -> Tensor:
    """sin(πx) / (πx), and 1 at 0."""
    x = as_float(x)
    whole = rint(x)
    rest = x - whole
    ratio = where(rint(whole / 2) * 2 == whole, rest, -rest) / x
    return where(whole == 0, 1, ratio) * sinc_near_zero(rest)


@composite
@native(MANY_OPS, pointwise=True)
def copysign(a: TensorLike, b: TensorLike) -> Tensor:
    """The size of `a` with the sign of `b`, where -0.0 counts as negative and NaN as positive."""
    a, b = promote(a, b, floating=True)
    size = absolute(a)
    return where((b < 0) | (1 / b < 0), -size, size)


@composite
@native(ONE_PASS)
def trapezoid(y: TensorLike, x: "TensorLike | None" = None, dx: TensorLike = 1, axis: int = -1) -> Tensor:
    """The integral, by the trapezoid rule, of samples `y` taken at the points `x`, or `dx` apart.

    >>> trapezoid(Tensor([0.0, 2.0, 2.0]), [0, 1, 3])
    Tensor(5.)
    """
    y, place = one_axis(as_float(y), axis, "trapezoid")
    if x is not None:
        points = together(y, x)[1] if isinstance(x, list | tuple) else promote(x)[0]  # Integers subtract exactly.
        if points.ndim == 1:
            points, axis = with_shape(points, points.shape + (1,) * (y.ndim - 1 - place)), 0
        if not points.ndim or points.shape[axis] != y.shape[place]:
            raise ValueError(f"trapezoid: x needs a point for each of the {y.shape[place]} samples of y, {y.shape}")
        dx = diff(astype(points, INT64) if points.dtype.kind == "u" else points, axis=axis)
    return ((along(y, place, slice(1, None)) + along(y, place, slice(-1))) * dx).sum(place - y.ndim) / 2


@composite
def interp(
    x: TensorLike, xp: TensorLike, fp: TensorLike, left: "TensorLike | None" = None, right: "TensorLike | None" = None
) -> Tensor:
    """The values at `x` of the straight lines through the points (xp, fp). Gradients flow to all three.

    `xp` must increase. Beyond its ends the value is `left` or `right`, by default the nearest of `fp`.

    >>> interp(Tensor([0.5, 9.0]), [0, 1, 2], [0, 10, 30])
    Tensor([ 5., 30.])
    """
    (x, xp, fp), dtype = exactly_as_floats(x, xp, fp)
    if xp.ndim != 1 or fp.shape != xp.shape or not xp.size:
        raise ValueError(f"interp: xp and fp must be vectors of one length, at least 1. Got {xp.shape} and {fp.shape}")
    require(xp[1:] >= xp[:-1], "interp: xp must be in increasing order. Sort it, and fp with it")
    value = where(isnan(x), x, fp[-1])
    if len(xp) > 1:
        piece = searchsorted(xp[1:-1], x, "right")
        start, end, first, last = (apply(GATHER, part, piece) for part in (xp[:-1], xp[1:], fp[:-1], fp[1:]))
        line = first + (x - start) / (end - start) * (last - first)
        # On a point, the value is that point's, even if its neighbour's is not finite.
        value = where(isnan(line), where(x == end, last, where(x == start, first, line)), line)
    value = where(x > xp[-1], fp[-1] if right is None else right, value)
    return astype(where(x < xp[0], fp[0] if left is None else left, value), dtype)


@composite
def convolve(a: TensorLike, v: TensorLike, mode: str = "full") -> Tensor:
    """result[n] = sum(a[m] v[n - m]) for two vectors.

    "full" gives every place where they overlap, "same" as many as the longer has, and "valid" those of whole overlap.

    >>> convolve(Tensor([1, 2, 3]), Tensor([1, 10]))
    Tensor([ 1, 12, 23, 30])
    """
    short, long = sorted(together(a, v), key=lambda x: x.size)
    if max(short.ndim, long.ndim) > 1 or not short.size:
        raise ValueError(f"convolve: needs two vectors, not empty, got {long.shape} and {short.shape}. See F.conv1d")
    taps, size = short.size, long.size
    spans = {"full": (0, size + taps - 1), "same": ((taps - 1) // 2, size), "valid": (taps - 1, size - taps + 1)}
    if mode not in spans:
        raise ValueError(f"convolve: unknown mode {mode!r}. Use 'full', 'same' or 'valid'")
    dtype = INT64 if long.dtype == BOOL else long.dtype
    start, count = spans[mode]
    result = _convolved(with_shape(astype(long, dtype), (size,)), with_shape(astype(short, dtype), (taps,)))
    return astype(along(result, 0, slice(start, start + count)), long.dtype)


def _convolved(signal: Tensor, taps: Tensor) -> Tensor:
    """A filter of k taps is cut into √k pieces for one matrix product, so memory grows with √k, not with k."""
    width = len(taps) if len(taps) <= _SHORT_FILTER else math.isqrt(len(taps))
    pieces, rest = divmod(len(taps), width)
    covered = pieces * width
    products = flip(with_shape(taps[:covered], (pieces, width)), 1) @ windows(pad(signal, width - 1), width).T
    result = overlap_add(products.T, len(signal) + covered - 1, 1, width) if pieces > 1 else products[0]
    return pad(result, (0, rest)) + pad(_convolved(signal, taps[covered:]), (covered, 0)) if rest else result
