"""Primitives that work element by element. Their inputs broadcast, and have one dtype."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.backends import Array
from tinygrad_de.backends.cpu import has_nan
from tinygrad_de.ops import special
from tinygrad_de.ops.primitive import DType, Primitive, Rule, Spec, define

BOOL = np.dtype(bool)
broadcast_shapes = functools.lru_cache(maxsize=4096)(np.broadcast_shapes)


def _broadcast(*inputs: Spec) -> Spec:
    shape = inputs[-1].shape
    for x in inputs:
        if x.shape and x.shape != shape:
            shape = broadcast_shapes(shape, x.shape)
    return Spec(shape, inputs[-1].dtype)


def elementwise(name: str, *rules: Rule | None, kernel: Callable[..., Array] | None = None) -> Primitive:
    """Declare a primitive whose kernel is, unless given, the NumPy function of that name."""
    primitive = define(name, "elementwise", kernel or (lambda xp, *xs: getattr(xp, name)(*xs)), _broadcast, *rules)
    primitive.ufunc = None if kernel else getattr(np, name)
    return primitive


def _comparison(name: str) -> Primitive:
    primitive = elementwise(name)
    primitive.infer = lambda a, b: Spec(_broadcast(a, b).shape, BOOL)
    return primitive


def _chain(xp: Any, grad: Array, slope: Array) -> Array:
    product = grad * slope
    if xp is np and not has_nan(product):
        return product
    return xp.where((grad == 0) | (slope == 0), product.dtype.type(0), product)


def _sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def _divide_down(xp: Any, a: Array, b: Array) -> tuple[Array, Array]:
    """Python's divmod of floats, to the last bit. floor(a / b), which CuPy uses, gives 10 for 1 // 0.1."""
    zero, ratio, rest = a.dtype.type(0), a / b, xp.fmod(a, b)
    wrong_side = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    nearly = (a - rest) / b - wrong_side.astype(a.dtype)
    whole = xp.floor(nearly)
    whole = xp.where(nearly - whole > 0.5, whole + 1, whole)
    quotient = xp.where(b == 0, ratio, xp.where(nearly == 0, xp.copysign(zero, ratio), whole))
    return quotient, xp.where(rest == 0, xp.copysign(zero, b), xp.where(wrong_side, rest + b, rest))


def _division(name: str, position: int, *rules: Rule) -> Primitive:
    """One of the two results of divmod."""

    def kernel(xp: Any, a: Array, b: Array) -> Array:
        return getattr(xp, name)(a, b) if xp is np or a.dtype.kind != "f" else _divide_down(xp, a, b)[position]

    primitive = elementwise(name, *rules, kernel=kernel)
    primitive.ufunc = getattr(np, name)
    return primitive


def _cast(xp: Any, x: Array, dtype: DType) -> Array:
    """C leaves a float undefined in an integer that cannot hold it, and processors differ. This is x86's choice.

    The float becomes an int32 or an int64, the lowest one if it is NaN or too large, and that wraps into `dtype`.
    """
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    signed = np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    limit = 2.0 ** (8 * signed.itemsize - 1)
    if dtype == np.uint64:  # Its upper half has the bits of the negative int64s.
        x = xp.where(x >= limit, x - 2 * limit, x)
    return xp.where(xp.absolute(x) < limit, x, x.dtype.type(-limit)).astype(signed).astype(dtype)


def _over_squares(m: Any, top: Array, other: Array) -> Array:
    """top / (top² + other²), without squaring either. It is 0 at the origin and at infinity."""
    size = m.maximum(m.absolute(top), m.absolute(other))
    vanishes = (size == 0) | (size == np.inf)
    top, other = top / size, other / size
    return m.where(vanishes, 0, top / (top * top + other * other) / size)


def _share(m: Any, winner: Array, other: Array) -> Array:
    """1 where `winner` is the larger, and a half each at a tie."""
    return (m.cast(winner > other, dtype=winner.dtype) + (winner >= other)) / 2


def unchanged(m: Any, g: Array, *_: Array) -> Array:
    return g


def _negated(m: Any, g: Array, *_: Array) -> Array:
    return -g


_PRODUCT_RULES = (lambda m, g, y, a, b: m.chain(g, b), lambda m, g, y, a, b: m.chain(g, a))

# The product of the chain rule: zero if either factor is, even when the other is infinite or NaN. It keeps the side
# of a `where` that was not taken out of the gradient.
CHAIN = elementwise("chain", *_PRODUCT_RULES, kernel=_chain)

IDENTITY = elementwise("identity", unchanged, kernel=lambda xp, x: x)
# The second input's value, in the first one's place in the graph: a write that is not recorded.
REVALUE = elementwise("revalue", unchanged, None, kernel=lambda xp, old, new: new)
ADD = elementwise("add", unchanged, unchanged)
SUBTRACT = elementwise("subtract", unchanged, _negated)
NEGATIVE = elementwise("negative", _negated)
MULTIPLY = elementwise("multiply", *_PRODUCT_RULES)
DIVIDE = elementwise("divide", lambda m, g, y, a, b: m.chain(g, 1 / b), lambda m, g, y, a, b: m.chain(g, -y / b))
POWER = elementwise(
    "power",
    lambda m, g, y, a, b: m.chain(g, m.chain(b, m.power(a, b - 1))),
    lambda m, g, y, a, b: m.chain(g, m.chain(y, m.log(m.where(a == 0, 1, a)))),
)
FLOOR_DIVIDE = _division("floor_divide", 0)
REMAINDER = _division("remainder", 1, unchanged, lambda m, g, y, a, b: m.chain(g, -m.floor_divide(a, b)))
MAXIMUM = elementwise(
    "maximum", lambda m, g, y, a, b: m.chain(g, _share(m, a, b)), lambda m, g, y, a, b: m.chain(g, _share(m, b, a))
)
MINIMUM = elementwise(
    "minimum", lambda m, g, y, a, b: m.chain(g, _share(m, b, a)), lambda m, g, y, a, b: m.chain(g, _share(m, a, b))
)
ARCTAN2 = elementwise(
    "arctan2",
    lambda m, g, y, a, b: m.chain(g, _over_squares(m, b, a)),
    lambda m, g, y, a, b: m.chain(g, -_over_squares(m, a, b)),
)

EXP = elementwise("exp", lambda m, g, y, x: m.chain(g, y))
EXPM1 = elementwise("expm1", lambda m, g, y, x: m.chain(g, m.exp(x)))
LOG = elementwise("log", lambda m, g, y, x: m.chain(g, 1 / x))
LOG1P = elementwise("log1p", lambda m, g, y, x: m.chain(g, 1 / (1 + x)))
SQRT = elementwise("sqrt", lambda m, g, y, x: m.chain(g, 1 / (y + y)))
SIN = elementwise("sin", lambda m, g, y, x: m.chain(g, m.cos(x)))
COS = elementwise("cos", lambda m, g, y, x: m.chain(g, -m.sin(x)))
TANH = elementwise("tanh", lambda m, g, y, x: m.chain(g, 1 - y * y))
SIGMOID = elementwise("sigmoid", lambda m, g, y, x: m.chain(g, y * (1 - y)), kernel=_sigmoid)
ERF = elementwise("erf", lambda m, g, y, x: m.chain(g, special.ERF_SLOPE * m.exp(-x * x)), kernel=special.erf)
RELU = elementwise("relu", lambda m, g, y, x: m.chain(g, y > 0), kernel=lambda xp, x: xp.maximum(x, x.dtype.type(0)))
ABSOLUTE = elementwise("absolute", lambda m, g, y, x: m.chain(g, m.sign(x)))
SIGN = elementwise("sign")
FLOOR = elementwise("floor")
RINT = elementwise("rint")

LESS, LESS_EQUAL, EQUAL, NOT_EQUAL = map(_comparison, ("less", "less_equal", "equal", "not_equal"))
BITWISE_AND, BITWISE_OR, BITWISE_XOR = map(elementwise, ("bitwise_and", "bitwise_or", "bitwise_xor"))
INVERT, LEFT_SHIFT, RIGHT_SHIFT = map(elementwise, ("invert", "left_shift", "right_shift"))

WHERE = elementwise("where", None, lambda m, g, y, c, a, b: m.where(c, g, 0), lambda m, g, y, c, a, b: m.where(c, 0, g))
CAST = define(
    "cast",
    "elementwise",
    _cast,
    lambda x, dtype: Spec(x.shape, dtype),
    lambda m, g, y, x, dtype: m.cast(g, dtype=x.dtype),
)

FLOAT_ONLY = frozenset({CHAIN, DIVIDE, POWER, ARCTAN2, EXP, EXPM1, LOG, LOG1P, SQRT, SIN, COS, TANH, SIGMOID, ERF})
"""Integer inputs of these become float32."""
FLOAT_ONLY |= {FLOOR, RINT}
COMPARISONS = frozenset(op.name for op in (LESS, LESS_EQUAL, EQUAL, NOT_EQUAL))
TRANSCENDENTAL = frozenset(op.name for op in (POWER, ARCTAN2, EXP, EXPM1, LOG, LOG1P, SIN, COS, TANH, SIGMOID, ERF))
TRANSCENDENTAL |= {"gammaln", "digamma", "erfcx", "erfinv", "ndtri"}
"""These two hold names, which is how generated code and exporters know a primitive."""
INTEGER_ONLY = frozenset({BITWISE_AND, BITWISE_OR, BITWISE_XOR, INVERT, LEFT_SHIFT, RIGHT_SHIFT})
NOT_FOR_BOOL = frozenset({SUBTRACT, NEGATIVE, SIGN, FLOOR_DIVIDE, REMAINDER, LEFT_SHIFT, RIGHT_SHIFT})
