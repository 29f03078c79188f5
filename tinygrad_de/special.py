"""`td.special`: the special functions of statistics, under SciPy's names. They work element by element."""

import math

from tinygrad_de.arrays.conversion import as_float
from tinygrad_de.arrays.elementwise import absolute, clip, erf, exp, isfinite, isnan, log, log1p, rint, where
from tinygrad_de.arrays.elementwise import sigmoid as expit
from tinygrad_de.arrays.numerical import sinc_near_zero
from tinygrad_de.arrays.operands import together
from tinygrad_de.arrays.reductions import logsumexp
from tinygrad_de.arrays.transcendental import one_sided_abs
from tinygrad_de.engine.modes import composite, current_mode
from tinygrad_de.engine.shortcuts import unary
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.ops import special as kernels
from tinygrad_de.ops.elementwise import elementwise

__all__ = [
    "digamma", "erf", "erfc", "erfinv", "expit", "gammaln", "log_ndtr", "logit", "logsumexp", "ndtr", "xlogy",
]  # fmt: skip

# These are primitives so that their derivatives are the exact ones, not those of an approximation. All but `erfinv`
# take no negative input.
_gammaln = unary(elementwise("gammaln", lambda m, g, y, x: m.chain(g, m.digamma(x)), kernel=kernels.gammaln))
_digamma = unary(elementwise("digamma", lambda m, g, y, x: m.chain(g, kernels.trigamma(x)), kernel=kernels.digamma))
_erfcx = unary(elementwise("erfcx", lambda m, g, y, x: m.chain(g, 2 * x * y - kernels.ERF_SLOPE), kernel=kernels.erfcx))
_erfinv = unary(
    elementwise("erfinv", lambda m, g, y, x: m.chain(g, m.exp(y * y) / kernels.ERF_SLOPE), kernel=kernels.erfinv)
)


def _seen_positive(x: Tensor) -> bool:
    return current_mode().trace is None and bool((x._value > 0).all())


@composite
@native(MANY_OPS, pointwise=True)
def gammaln(x: TensorLike) -> Tensor:
    """log |Γ(x)|, which is log (x - 1)! for a whole number. PyTorch calls it `lgamma`.

    >>> gammaln(Tensor([1.0, 4.0])).exp().round()
    Tensor([1., 6.])
    """
    x = as_float(x)
    if _seen_positive(x):
        return _gammaln(x)
    rest, value = x - rint(x), _gammaln(where(x < 0, 1 - x, x))
    return where(x < 0, -log(absolute(rest) * sinc_near_zero(rest)) - value, value)  # Γ(x) Γ(1 - x) = π / sin(πx)


@composite
@native(MANY_OPS, pointwise=True)
def digamma(x: TensorLike) -> Tensor:
    """The derivative of `gammaln`. It is -inf at 0, and NaN at the negative integers."""
    x = as_float(x)
    if _seen_positive(x):
        return _digamma(x)
    rest, value = x - rint(x), _digamma(where(x < 0, 1 - x, x))
    complement = 0.5 - absolute(rest)
    cotangent = complement * sinc_near_zero(complement) / where(rest == 0, math.nan, rest * sinc_near_zero(rest))
    return where(x < 0, value - math.pi * cotangent, value)


@composite
@native(MANY_OPS, pointwise=True)
def erfc(x: TensorLike) -> Tensor:
    """1 - erf(x), accurate where that is tiny."""
    x = as_float(x)
    tail = _erfcx(one_sided_abs(x)) * exp(-x * x)
    return where(x < 0, 2 - tail, tail)


@composite
@native(MANY_OPS, pointwise=True)
def erfinv(x: TensorLike) -> Tensor:
    """The inverse of `erf`: ±inf at ±1, and NaN beyond."""
    return _erfinv(as_float(x))


@composite
@native(MANY_OPS, pointwise=True)
def ndtr(x: TensorLike) -> Tensor:
    """The probability that a standard normal value is below x."""
    x = as_float(x)
    tail = _erfcx(one_sided_abs(x) * math.sqrt(0.5)) * exp(x * x / -2) / 2
    return where(x < 0, tail, 1 - tail)


@composite
@native(MANY_OPS, pointwise=True)
def log_ndtr(x: TensorLike) -> Tensor:
    """log(ndtr(x)), accurate in both tails.

    >>> log_ndtr(Tensor(-100.0)).round()
    Tensor(-5006.)
    """
    x = as_float(x)
    scaled, exponent = _erfcx(one_sided_abs(x) * math.sqrt(0.5)) / 2, x * (x / -2)
    return where(x < 0, log(scaled) + exponent, log1p(-scaled * exp(exponent)))


@composite
@native(MANY_OPS, pointwise=True)
def xlogy(x: TensorLike, y: TensorLike) -> Tensor:
    """x log(y), but 0 where x is 0, unless y is NaN. Where log(y) is not finite there, both gradients are 0."""
    x, y = together(x, y, floating=True)
    logarithm = log(y)
    return x * where((x != 0) | isfinite(logarithm) | isnan(y), logarithm, 0)


@composite
@native(MANY_OPS, pointwise=True)
def logit(x: TensorLike, eps: float | None = None) -> Tensor:
    """log(x / (1 - x)), the inverse of `sigmoid`. With `eps`, x is first held between eps and 1 - eps."""
    x = as_float(x) if eps is None else clip(as_float(x), eps, 1 - eps)
    rest = 1 - x
    return where(x < 0.25, log(x / rest), log1p((x + x - 1) / rest))
