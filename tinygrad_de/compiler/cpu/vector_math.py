"""exp, log, sin and their relatives as vector code: within a few ulp of NumPy, and equal to it at NaN and infinity."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.compiler.cpu.builder import Builder, typed
from tinygrad_de.compiler.scalars import Register
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64, INT64
from tinygrad_de.ops import DType, special
from tinygrad_de.ops.special import horner

_LN2_HIGH = 0.693359375  # Few bits, so that its product with an exponent is exact.
_LN2_LOW = -2.1219444005469058e-4
_HALF_PI_HIGH = round(math.pi / 2 * 2**32) / 2**32  # The same, for up to a million quarter turns in float64.
_HALF_PI_LOW = (math.pi / 2 - _HALF_PI_HIGH) + math.cos(math.pi / 2)
_ERF_IS_ONE = 4.0  # In float32.
_ERF_SQUARINGS, _ERF_DEGREE = 3, 8


def _contracted(function: Callable[..., Register]) -> Callable[..., Register]:
    @functools.wraps(function)
    def with_fused_products(code: Builder, *inputs: Any) -> Register:
        before, code.contracting = code.contracting, True
        result = function(code, *inputs)
        code.contracting = before
        return result

    return with_fused_products


@functools.cache
def _arctan_polynomial() -> list[float]:
    """(arctan(x) / x - 1) / x² by x², up to 1."""
    nodes = (1 - np.cos(np.linspace(0.05, np.pi, 200))) / 2
    roots = np.sqrt(nodes)
    return list(np.polynomial.polynomial.polyfit(nodes, (np.arctan(roots) / roots - 1) / nodes, 8).tolist())


@functools.cache
def _erf_polynomial() -> list[float]:
    """k q / x - 1 by x, where (1 + q)^k = 1 / erfc(x) and k is 2 to the `_ERF_SQUARINGS`."""
    nodes, power = (1 - np.cos(np.linspace(0.01, np.pi, 200))) / 2 * _ERF_IS_ONE, 2**_ERF_SQUARINGS
    tail = np.array([math.erfc(x) for x in nodes])
    values = power * np.expm1(-np.log(tail) / power) / nodes - 1
    effect = nodes * tail ** (1 + 1 / power) / (1 - tail)  # Of an error here on erf's relative error.
    return list(np.polynomial.polynomial.polyfit(nodes, values, _ERF_DEGREE, w=effect).tolist())


class VectorMath(Builder):
    def apply(self, name: str, dtype: DType, *inputs: Register) -> Register:
        return self.erf(*inputs) if name == "erf" else super().apply(name, dtype, *inputs)

    @_contracted
    def erf(self, x: Register) -> Register:
        """In float32, e / (e + 1), where e + 1 is a power of a polynomial. Squaring e keeps it accurate near 0."""
        if x.dtype.itemsize > 4:
            return special.erf(self, x)  # type: ignore[no-any-return]
        size = self.minimum(self.fabs(x), _ERF_IS_ONE)
        excess = size * horner(size, _erf_polynomial()) + size
        for remaining in range(_ERF_SQUARINGS, 0, -1):
            excess = excess * 0.5 ** (remaining + 1) * excess + excess
        return self.copysign(excess / (excess + 1), x)

    def combination(self, weights: Sequence[float], terms: Sequence[Register]) -> Register:
        """The weighted sum, with no work for weights of 0 and no product for those of 1."""
        (weight, total), *rest = sorted(
            (pair for pair in zip(weights, terms) if pair[0]), key=lambda pair: pair[0] != 1
        )
        total = total if weight == 1 else total * weight
        for weight, term in rest:
            total = total + term if weight == 1 else total - term if weight == -1 else self.fmuladd(term, weight, total)
        return total

    def _bits(self, x: Register) -> Register:
        return self.convert("bitcast", x, np.dtype(f"i{x.dtype.itemsize}"))

    def _power_of_two(self, exponent: Register) -> Register:
        info = np.finfo(f"f{exponent.dtype.itemsize}")
        return self.convert("bitcast", self.shift_left(exponent + (info.maxexp - 1), info.nmant), info.dtype)

    def _split_exponential(self, x: Register) -> tuple[Register, Register]:
        """n and q such that exp(x) = 2^n (1 + q)."""
        shifter = 1.5 * 2.0 ** np.finfo(x.dtype).nmant  # Adding this rounds to an integer, left in the low bits.
        shifted = x * (1 / math.log(2)) + shifter
        whole = shifted - shifter
        rest = whole * -_LN2_LOW + (whole * -_LN2_HIGH + x)
        series = [1 / math.factorial(n) for n in range(2, 8 if x.dtype.itemsize == 4 else 14)]
        exponent = self._bits(shifted) - self._bits(self.literal(shifter, x.dtype))
        return exponent, horner(rest, series) * (rest * rest) + rest

    @_contracted
    def exp(self, x: Register) -> Register:
        limit = 110 if x.dtype.itemsize == 4 else 750
        exponent, fraction = self._split_exponential(self.minimum(self.maximum(x, -limit), limit))
        half = self.shift_right(exponent, 1)  # Two factors reach subnormal numbers and infinity.
        scale = self._power_of_two(half)
        return (fraction * scale + scale) * self._power_of_two(exponent - half)

    def _moderate_expm1(self, x: Register) -> Register:
        exponent, fraction = self._split_exponential(x)
        scale = self._power_of_two(exponent)
        return fraction * scale + (scale - 1)

    @_contracted
    def expm1(self, x: Register) -> Register:
        return self.where(self.fabs(x) < 40, self.copysign(self._moderate_expm1(x), x), self.exp(x) - 1)

    @_contracted
    def tanh(self, x: Register) -> Register:
        grown = self._moderate_expm1(self.minimum(self.fabs(x), 20) * 2)
        return self.copysign(grown / (grown + 2), x)

    @_contracted
    def log(self, x: Register) -> Register:
        """With x = 2^n m and m near 1, log m = 2 atanh((m - 1) / (m + 1))."""
        info = np.finfo(x.dtype)
        subnormal = x < float(info.smallest_normal)
        bits = self._bits(self.where(subnormal, x * 2.0**info.nmant, x))
        exponent = self.shift_right(bits - self._bits(self.literal(math.sqrt(0.5), x.dtype)), info.nmant)
        excess = self.convert("bitcast", bits - self.shift_left(exponent, info.nmant), x.dtype) - 1
        ratio = excess / (excess + 2)
        square = ratio * ratio
        tail = square * horner(square, [2 / n for n in range(3, 11 if x.dtype.itemsize == 4 else 23, 2)])
        whole = self.where(subnormal, exponent - info.nmant, exponent).astype(np.int32).astype(x.dtype)
        result = whole * _LN2_HIGH + (whole * _LN2_LOW + (excess - ratio * (excess - tail)))
        special = self.where(x == 0, -math.inf, self.where(x < 0, math.nan, x))
        return self.where((x > 0) & (x < math.inf), result, special)

    def log1p(self, x: Register) -> Register:
        rounded = x + 1
        correction = (x - (rounded - 1)) / rounded
        return self.log(rounded) + self.where(correction == correction, correction, 0)

    def _or_library(self, name: str, usual: Register, result: Register, *inputs: Register) -> Register:
        """`result` where the inputs are `usual`. The C library, lane by lane, runs only if some are not."""
        width = result.width
        lanes = self.spread(usual, width)
        bits = self.pure(f"bitcast {typed(lanes)} to i{width}")
        rare = Register(self, self.pure(f"icmp ne i{width} {bits}, -1"), usual.dtype)

        def mended(_: Register, carried: list[Register]) -> list[Register]:
            return [self.where(usual, result, self.instruction(name, *inputs))]

        return self.loop(self.literal(0, INT64), rare.astype(INT64), [result], mended, maybe=True)[0]

    def sin(self, x: Register) -> Register:
        return self._wave("sin", x, 0) if x.dtype == FLOAT32 else self.instruction("sin", x)

    def cos(self, x: Register) -> Register:
        return self._wave("cos", x, 1) if x.dtype == FLOAT32 else self.instruction("cos", x)

    @_contracted
    def _wave(self, name: str, x: Register, lead: int) -> Register:
        """The sine, `lead` quarter turns ahead. Whole quarter turns are taken off in float64."""
        shifter = 1.5 * 2.0**23
        shifted = x * (2 / math.pi) + shifter
        turns, quarter = (shifted - shifter).astype(FLOAT64), self._bits(shifted) + lead
        rest = (turns * -_HALF_PI_LOW + (turns * -_HALF_PI_HIGH + x.astype(FLOAT64))).astype(FLOAT32)
        square = rest * rest
        sine = horner(square, [(-1) ** (n // 2) / math.factorial(n) for n in (3, 5, 7, 9)]) * square * rest + rest
        cosine = horner(square, [(-1) ** (n // 2) / math.factorial(n) for n in range(0, 12, 2)])
        value = self.where((quarter & 1) == 0, self.copysign(sine, self.where(x == 0, x, rest)), cosine)
        return self._or_library(name, self.fabs(x) < 1e5, self.where((quarter & 2) == 0, value, -value), x)

    @_contracted
    def arctan2(self, a: Register, b: Register) -> Register:
        if a.dtype != FLOAT32:
            return self.instruction("arctan2", a, b)
        rise, run = self.fabs(a), self.fabs(b)
        steep = rise > run
        ratio = self.where(steep, run, rise) / self.where(steep, rise, run)
        square = ratio * ratio
        angle = horner(square, _arctan_polynomial()) * square * ratio + ratio
        angle = self.where(steep, math.pi / 2 - angle, angle)
        angle = self.copysign(self.where(b < 0, math.pi - angle, angle), a)
        return self._or_library("arctan2", ratio == ratio, angle, a, b)

    def fmod(self, a: Register, b: Register) -> Register:
        if a.dtype != FLOAT32:
            return self.instruction("fmod", a, b)
        # While the quotient is short, float64 holds its product with b, and what that leaves of a, exactly.
        wide_a, wide_b = a.astype(FLOAT64), b.astype(FLOAT64)
        quotient = self.trunc(wide_a / wide_b)
        rest = self.copysign((wide_a - quotient * wide_b).astype(FLOAT32), a)
        return self._or_library("fmod", (self.fabs(quotient) < 2.0**24) & (rest == rest), rest, a, b)

    def power(self, a: Register, b: Register) -> Register:
        if a.dtype != FLOAT32:
            return self.instruction("power", a, b)
        size = self.exp(self.log(self.fabs(a).astype(FLOAT64)) * b.astype(FLOAT64)).astype(FLOAT32)
        whole, odd = self.rint(b) == b, self.rint(b * 0.5) != b * 0.5
        usual = (size == size) & ((a > 0) | whole)
        return self._or_library("power", usual, self.where(whole & odd, self.copysign(size, a), size), a, b)
