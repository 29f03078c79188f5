"""Arithmetic, comparisons and logic, element by element. Inputs broadcast."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np

from tinygrad_de.arrays.conversion import as_float, astype, copy, detach, to
from tinygrad_de.engine.dispatch import SCALARS, apply, check_broadcast, promote, scalar
from tinygrad_de.engine.dtypes import BOOL, INT64
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.shortcuts import binary, chosen, unary
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, MANY_PASSES, native
from tinygrad_de.native.primitives import apply_pointwise, apply_to_any, native_size
from tinygrad_de.ops import Primitive
from tinygrad_de.ops import elementwise as ops
from tinygrad_de.ops.indexing import CHECK_RANGE

__all__ = [
    "abs", "absolute", "add", "arctan2", "bitwise_and", "bitwise_or", "bitwise_xor", "ceil", "clip", "cos", "divide",
    "equal", "erf", "exp", "expm1", "floor", "floor_divide", "fmod", "greater", "greater_equal", "invert", "isclose",
    "isfinite", "isinf", "isnan", "left_shift", "less", "less_equal", "log", "log1p", "logical_and", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "mod", "multiply", "nan_to_num", "negative", "not_equal",
    "positive", "power", "reciprocal", "relu", "remainder", "right_shift", "rint", "round", "sigmoid", "sign", "sin",
    "sqrt", "square", "subtract", "tanh", "trunc", "where",
]  # fmt: skip

Function = TypeVar("Function", bound=Callable[..., Tensor])
Bound: TypeAlias = "TensorLike | None"
_LARGEST_UNROLLED_POWER = 16
_EXPONENT_BITS = 6
_NATIVE_WHERE = native_size(ops.WHERE)


def _public(make: Callable[..., Function], op: Primitive, description: str = "") -> Function:
    """The dispatcher's own function under a public name: a wrapper would add a tenth to the cost of a tiny op."""
    function = make(op, apply_to_any, native_size(op))
    function.__name__ = function.__qualname__ = op.name
    function.__doc__, function.__module__ = description, __name__
    return function


add = _public(binary, ops.ADD, "a + b.")
subtract = _public(binary, ops.SUBTRACT, "a - b.")
multiply = _public(binary, ops.MULTIPLY, "a * b.")
divide = _public(binary, ops.DIVIDE, "a / b, always as floats.")
floor_divide = _public(binary, ops.FLOOR_DIVIDE, "a // b, rounded towards minus infinity.")
mod = remainder = _public(binary, ops.REMAINDER, "a % b, with the sign of b.")
maximum = _public(binary, ops.MAXIMUM, "The larger of a and b. At a tie each gets half of the gradient.")
minimum = _public(binary, ops.MINIMUM, "The smaller of a and b. At a tie each gets half of the gradient.")
arctan2 = _public(binary, ops.ARCTAN2, "The angle of the point (b, a), from -π to π.")
less = _public(binary, ops.LESS, "a < b.")
less_equal = _public(binary, ops.LESS_EQUAL, "a <= b.")
equal = _public(binary, ops.EQUAL, "a == b.")
not_equal = _public(binary, ops.NOT_EQUAL, "a != b.")
bitwise_and = _public(binary, ops.BITWISE_AND, "a & b, for integers and bools.")
bitwise_or = _public(binary, ops.BITWISE_OR, "a | b, for integers and bools.")
bitwise_xor = _public(binary, ops.BITWISE_XOR, "a ^ b, for integers and bools.")
left_shift = _public(binary, ops.LEFT_SHIFT, "a << b, for integers.")
right_shift = _public(binary, ops.RIGHT_SHIFT, "a >> b, for integers.")

negative = _public(unary, ops.NEGATIVE, "-x.")
abs = absolute = _public(unary, ops.ABSOLUTE, "|x|. The gradient at 0 is 0.")
sign = _public(unary, ops.SIGN, "-1, 0 or 1.")
rint = _public(unary, ops.RINT, "The nearest whole number, as a float. Halves go to the even one.")
exp = _public(unary, ops.EXP, "e ** x.")
expm1 = _public(unary, ops.EXPM1, "exp(x) - 1, accurate near 0.")
log = _public(unary, ops.LOG, "The natural logarithm.")
log1p = _public(unary, ops.LOG1P, "log(1 + x), accurate near 0.")
sqrt = _public(unary, ops.SQRT, "The square root.")
sin = _public(unary, ops.SIN, "The sine of an angle in radians.")
cos = _public(unary, ops.COS, "The cosine of an angle in radians.")
tanh = _public(unary, ops.TANH, "The hyperbolic tangent.")
sigmoid = _public(unary, ops.SIGMOID, "1 / (1 + exp(-x)).")
relu = _public(unary, ops.RELU, "max(x, 0). The gradient at 0 is 0.")
erf = _public(unary, ops.ERF, "The error function: 2 / √π times the integral of exp(-t²) from 0 to x.")
_invert, _floor, _float_power = _public(unary, ops.INVERT), _public(unary, ops.FLOOR), _public(binary, ops.POWER)


def invert(x: TensorLike) -> Tensor:
    """~x, for integers and bools."""
    return _invert(x)


def positive(x: TensorLike) -> Tensor:
    """+x."""
    return copy(x)


def greater(a: TensorLike, b: TensorLike) -> Tensor:
    """a > b."""
    return less(b, a)


def greater_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """a >= b."""
    return less_equal(b, a)


def square(x: TensorLike) -> Tensor:
    """x * x."""
    return multiply(x, x)


def reciprocal(x: TensorLike) -> Tensor:
    """1 / x, always as floats."""
    return divide(1, x)


def power(base: TensorLike, exponent: TensorLike) -> Tensor:
    """base ** exponent. Small Python integers multiply, which is faster. Integer inputs give exact integers.

    >>> power(Tensor([2.0, -3.0]), 3), power(3, Tensor([0, 20]))
    (Tensor([  8., -27.]), Tensor([         1, 3486784401]))
    """
    if isinstance(base, Tensor) and isinstance(exponent, int | np.integer):
        if exponent == 2 and base._value.dtype != BOOL:
            return multiply(base, base)
        if 0 < exponent <= _LARGEST_UNROLLED_POWER and base._value.dtype != BOOL:
            return _repeated_product(base, int(exponent)) if exponent > 1 else copy(base)
        if -_LARGEST_UNROLLED_POWER <= exponent < 0 and base.dtype.kind == "f":
            return _repeated_product(divide(1, base), -int(exponent))
    if not (isinstance(base, Tensor) and base._value.dtype.kind == "f"):
        base, exponent = promote(base, exponent)
        if base.dtype.kind != "f":
            return _integer_power(base, exponent)
    return _float_power(base, exponent)


@native(MANY_PASSES, pointwise=True)
def _repeated_product(x: Tensor, count: int) -> Tensor:
    if count == 1:
        return x
    even = _repeated_product(multiply(x, x), count // 2)
    return multiply(even, x) if count % 2 else even


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    check_broadcast("power", base, exponent)
    what = "power: the integer exponent (convert the base to float for others)"
    bits = apply(CHECK_RANGE, astype(exponent, INT64), low=0, high=1 << _EXPONENT_BITS, what=what)
    result = where(bits & 1, base, 1)
    for place in range(1, _EXPONENT_BITS):
        base = base * base
        result = where(bits & (1 << place), result * base, result)
    return result


def _truth(x: TensorLike) -> Tensor:
    x = as_tensor(x)
    return x if x._value.dtype == BOOL else not_equal(x, 0)


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where the condition holds, else `b`. The side not taken adds nothing to the gradient, not even NaN.

    >>> where(Tensor([True, False]), Tensor([1.0, 2.0]), 0)
    Tensor([1., 0.])
    """
    condition = _truth(condition)
    if (result := chosen(condition, a, b, _NATIVE_WHERE)) is not None:
        return result
    device = condition.device
    if device != "cpu" and isinstance(a, SCALARS) and isinstance(b, SCALARS):
        a = scalar(a, promote(a, b)[0].dtype, device)
    a, b = promote(a, b)
    if device != a.device:
        device = a.device if device == "cpu" else device
        condition, a, b = [x if x.shape else to(x, device) for x in (condition, a, b)]
    check_broadcast("where", condition, a, b)
    return apply_pointwise(ops.WHERE, condition, a, b)


def logical_and(a: TensorLike, b: TensorLike) -> Tensor:
    """Whether both are non-zero."""
    return bitwise_and(_truth(a), _truth(b))


def logical_or(a: TensorLike, b: TensorLike) -> Tensor:
    """Whether either is non-zero."""
    return bitwise_or(_truth(a), _truth(b))


def logical_xor(a: TensorLike, b: TensorLike) -> Tensor:
    """Whether exactly one is non-zero."""
    return bitwise_xor(_truth(a), _truth(b))


def logical_not(x: TensorLike) -> Tensor:
    """Whether x is zero."""
    return invert(_truth(x))


def isnan(x: TensorLike) -> Tensor:
    """Whether x is NaN."""
    return not_equal(x, x)


@native(MANY_PASSES, pointwise=True)
def isinf(x: TensorLike) -> Tensor:
    """Whether x is plus or minus infinity."""
    return equal(absolute(as_float(x)), np.inf)


@native(MANY_PASSES, pointwise=True)
def isfinite(x: TensorLike) -> Tensor:
    """Whether x is neither infinite nor NaN."""
    return less(absolute(as_float(x)), np.inf)


@native(MANY_PASSES, pointwise=True)
def isclose(a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether |a - b| <= atol + rtol * |b|. An infinity is close only to itself."""
    a, b = promote(a, b, floating=True)
    close = ((absolute(a - b) <= absolute(b) * rtol + atol) & isfinite(b)) | (a == b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@composite
@native(MANY_OPS, pointwise=True)
def nan_to_num(x: TensorLike, *, nan: float = 0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """x with NaN and the infinities replaced, by default by 0 and the dtype's extremes."""
    x = as_tensor(x)
    if x.dtype.kind != "f":
        return copy(x)
    largest = float(np.finfo(x.dtype).max)
    above = where(x == np.inf, largest if posinf is None else posinf, where(isnan(x), nan, x))
    return where(x == -np.inf, -largest if neginf is None else neginf, above)


@composite
def clip(x: TensorLike, a_min: Bound = None, a_max: Bound = None, *, min: Bound = None, max: Bound = None) -> Tensor:
    """x limited to min..max, either of which may be None. On a bound, the whole gradient goes to x.

    >>> clip(Tensor([-2.0, 0.5, 2.0]), 0, 1)
    Tensor([0. , 0.5, 1. ])
    """
    min, max = min if a_min is None else a_min, max if a_max is None else a_max
    x = copy(x) if min is None and max is None else as_tensor(x)
    if min is not None:
        x = where(_or_nan(less(x, min), min), min, x)
    return x if max is None else where(_or_nan(less(max, x), max), max, x)


def _or_nan(beyond: Tensor, bound: TensorLike) -> Tensor:
    """A computed bound that is NaN must show in the result."""
    return beyond if isinstance(bound, SCALARS) else beyond | isnan(bound)


def floor(x: TensorLike) -> Tensor:
    """The largest whole number that is not above x."""
    x = as_tensor(x)
    return _floor(x) if x.dtype.kind == "f" else copy(x)


@native(MANY_PASSES, pointwise=True)
def ceil(x: TensorLike) -> Tensor:
    """The smallest whole number that is not below x."""
    x = as_tensor(x)
    return -_floor(-x) if x.dtype.kind == "f" else copy(x)


@native(MANY_PASSES, pointwise=True)
def trunc(x: TensorLike) -> Tensor:
    """x without its fraction."""
    return where(less(x, 0), ceil(x), floor(x))


@composite
@native(MANY_OPS, pointwise=True)
def fmod(a: TensorLike, b: TensorLike) -> Tensor:
    """The remainder of a / b, with the sign of a."""
    a, b = promote(a, b)
    return remainder(a, where(a < 0, -absolute(b), absolute(b)))


@native(MANY_PASSES, pointwise=True)
def round(x: TensorLike, decimals: int = 0) -> Tensor:
    """x rounded to `decimals` places. Halves go to the even neighbour."""
    x = as_tensor(x)
    if x.dtype.kind != "f":
        return copy(x) if decimals >= 0 else astype(round(astype(x, "float64"), decimals), x.dtype)
    if decimals < 0:
        return rint(x / 10.0**-decimals) * 10.0**-decimals
    if not decimals:
        return rint(x)
    shifted = x * 10.0**decimals
    return where(isfinite(shifted), rint(shifted) / 10.0**decimals, detach(x))  # What overflows has no such places.
