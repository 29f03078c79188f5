"""Elementwise functions that are formulas in the primitive ones, arranged to stay accurate and not to overflow."""

import math

from tinygrad_de.arrays.conversion import as_float
from tinygrad_de.arrays.elementwise import (
    absolute,
    arctan2,
    cos,
    exp,
    expm1,
    isinf,
    log,
    log1p,
    power,
    sin,
    sqrt,
    where,
)
from tinygrad_de.engine.dispatch import promote
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native import MANY_OPS, MANY_PASSES, native

__all__ = [
    "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "cosh", "deg2rad", "exp2", "hypot", "log2", "log10",
    "logaddexp", "rad2deg", "sinh", "tan",
]  # fmt: skip

_LN2 = math.log(2)
_HUGE = 1e8  # From here on 1 is lost beside x², even in float64.


def exp2(x: TensorLike) -> Tensor:
    """2 ** x."""
    return power(2, as_float(x))


@composite
@native(MANY_PASSES, pointwise=True)
def log2(x: TensorLike) -> Tensor:
    """The logarithm to base 2."""
    return log(x) / _LN2


@composite
@native(MANY_PASSES, pointwise=True)
def log10(x: TensorLike) -> Tensor:
    """The logarithm to base 10."""
    return log(x) / math.log(10)


@composite
@native(MANY_OPS, pointwise=True)
def logaddexp(a: TensorLike, b: TensorLike) -> Tensor:
    """log(exp(a) + exp(b)), without overflow.

    >>> logaddexp(Tensor(1000.0), 0)
    Tensor(1000.)
    """
    a, b = promote(a, b, floating=True)
    first = a >= b
    high, low = where(first, a, b), where(first, b, a)
    return high + log1p(exp(where(isinf(high) & (a == b), 0, low - high)))


@composite
@native(MANY_OPS, pointwise=True)
def hypot(a: TensorLike, b: TensorLike) -> Tensor:
    """√(a² + b²), without overflow. The gradient at the origin is 0."""
    a, b = promote(a, b, floating=True)
    first = (absolute(a) >= absolute(b)) | isinf(a)
    high, low = where(first, a, b), where(first, b, a)
    ratio = where(((high == 0) & (low == 0)) | isinf(high), 0, low / high)
    return absolute(high) * sqrt(1 + ratio * ratio)


def deg2rad(x: TensorLike) -> Tensor:
    """Degrees as radians."""
    return as_float(x) * (math.pi / 180)


def rad2deg(x: TensorLike) -> Tensor:
    """Radians as degrees."""
    return as_float(x) * (180 / math.pi)


@composite
@native(MANY_PASSES, pointwise=True)
def tan(x: TensorLike) -> Tensor:
    """The tangent of an angle in radians."""
    return sin(x) / cos(x)


def _other_side(x: Tensor) -> Tensor:
    return sqrt((1 - x) * (1 + x))


@composite
@native(MANY_OPS, pointwise=True)
def arcsin(x: TensorLike) -> Tensor:
    """The inverse of sin, from -π/2 to π/2."""
    return arctan2(x, _other_side(as_float(x)))


@composite
@native(MANY_OPS, pointwise=True)
def arccos(x: TensorLike) -> Tensor:
    """The inverse of cos, from 0 to π."""
    return arctan2(_other_side(as_float(x)), x)


@composite
@native(MANY_PASSES, pointwise=True)
def arctan(x: TensorLike) -> Tensor:
    """The inverse of tan, from -π/2 to π/2."""
    return arctan2(x, 1)


def one_sided_abs(x: Tensor) -> Tensor:
    """|x|, but with slope 1 at 0, so that an even or odd function of it has the right derivatives there."""
    return where(x < 0, -x, x)


def _half_exp(x: Tensor) -> Tensor:
    """exp(x) / 2, which is still finite where exp(x) just overflows."""
    return exp(x - 1) * (math.e / 2)


@composite
@native(MANY_OPS, pointwise=True)
def sinh(x: TensorLike) -> Tensor:
    """(exp(x) - exp(-x)) / 2."""
    x = as_float(x)
    size = one_sided_abs(x)
    near, far = expm1(size), _half_exp(size)
    result = where(size < 1, (near + near / (near + 1)) / 2, far - 0.25 / far)
    return where(x < 0, -result, result)


@composite
@native(MANY_OPS, pointwise=True)
def cosh(x: TensorLike) -> Tensor:
    """(exp(x) + exp(-x)) / 2."""
    size = one_sided_abs(as_float(x))
    near, far = expm1(size), _half_exp(size)
    return where(size < 1, 1 + near * near / (near + 1) / 2, far + 0.25 / far)


@composite
@native(MANY_OPS, pointwise=True)
def arcsinh(x: TensorLike) -> Tensor:
    """The inverse of sinh."""
    x = as_float(x)
    size = one_sided_abs(x)
    result = where(size > _HUGE, log(size) + _LN2, log1p(size + size * size / (1 + sqrt(1 + size * size))))
    return where(x < 0, -result, result)


@composite
@native(MANY_OPS, pointwise=True)
def arccosh(x: TensorLike) -> Tensor:
    """The inverse of cosh, for x >= 1."""
    x = as_float(x)
    return where(x > _HUGE, log(x) + _LN2, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@composite
@native(MANY_PASSES, pointwise=True)
def arctanh(x: TensorLike) -> Tensor:
    """The inverse of tanh."""
    x = as_float(x)
    return (log1p(x) - log1p(-x)) / 2
