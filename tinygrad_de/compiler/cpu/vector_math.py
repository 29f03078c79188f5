"""exp, log and their relatives as vector code: within a few ulp of NumPy, and equal to it at NaN and infinity."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.compiler.cpu.builder import Builder
from tinygrad_de.compiler.scalars import Register
from tinygrad_de.ops import DType, special
from tinygrad_de.ops.special import horner

_LN2_HIGH = 0.693359375  # Few bits, so that its product with an exponent is exact.
_LN2_LOW = -2.1219444005469058e-4
_ERF_IS_ONE = 4.0  # In float32.


def _contracted(function: Callable[[Any, Register], Register]) -> Callable[[Any, Register], Register]:
    @functools.wraps(function)
    def with_fused_products(code: Builder, x: Register) -> Register:
        before, code.contracting = code.contracting, True
        result = function(code, x)
        code.contracting = before
        return result

    return with_fused_products


@functools.cache
def _erf_polynomials() -> tuple[list[float], list[float]]:
    """erf(x) / x - 1 by x² up to 1, and from there log(erfc(x)) by x - 1, which matters less as erfc shrinks."""
    nodes = (1 - np.cos(np.linspace(0.01, np.pi, 200))) / 2
    beyond = nodes * (_ERF_IS_ONE - 1)
    tail = np.array([math.erfc(1 + x) for x in beyond])
    near = np.polynomial.polynomial.polyfit(nodes, [math.erf(x) / x - 1 for x in np.sqrt(nodes)], 6)
    return near.tolist(), np.polynomial.polynomial.polyfit(beyond, np.log(tail), 6, w=tail + 1e-6).tolist()


class VectorMath(Builder):
    def apply(self, name: str, dtype: DType, *inputs: Register) -> Register:
        return self.erf(*inputs) if name == "erf" else super().apply(name, dtype, *inputs)

    @_contracted
    def erf(self, x: Register) -> Register:
        """In float32, one polynomial near 0, and 1 - exp of another beyond. It needs no division."""
        if x.dtype.itemsize > 4:
            return special.erf(self, x)  # type: ignore[no-any-return]
        size = self.minimum(self.fabs(x), _ERF_IS_ONE)
        near, far = _erf_polynomials()
        exponent, fraction = self._split_exponential(horner(size - 1, far))
        scale = self._power_of_two(exponent)
        return self.where(size < 1, x * horner(x * x, near) + x, self.copysign(1 - (fraction * scale + scale), x))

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
