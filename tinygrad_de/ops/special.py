"""The special functions that NumPy lacks. Written on a namespace `xp`, they serve arrays and generated code alike."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.backends import Array

ERF_SLOPE = 2 / math.sqrt(math.pi)
_SATURATION = 6.0  # erf(6) rounds to 1 in float64.


def horner(x: Array, coefficients: Sequence[float]) -> Array:
    """Evaluate a polynomial whose coefficients start with the constant one."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def _fit(function: Callable[[float], float], degree: int) -> list[float]:
    """The polynomial through a function's values at the Chebyshev points of -1..1."""
    chebyshev = np.polynomial.chebyshev
    return [float(c) for c in chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(function), degree))]


@functools.cache
def _erf_polynomials(itemsize: int) -> tuple[list[float], list[float]]:
    def scaled_tail(t: float) -> float:
        x = 12 / (7 + 5 * t)
        return math.erfc(x) * math.exp(x * x)

    terms, degree = (10, 9) if itemsize == 4 else (19, 22)
    return [ERF_SLOPE * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)], _fit(scaled_tail, degree)


def erf(xp: Any, x: Array) -> Array:
    """Taylor's series for |x| < 1, and beyond that 1 - exp(-x²) P(1 / |x|)."""
    series, tail = _erf_polynomials(x.dtype.itemsize)
    size = xp.minimum(xp.absolute(x), _SATURATION)
    square = size * size
    far = 1 - xp.exp(-square) * horner(2.4 / size - 1.4, tail)
    return xp.where(size < 1, x * horner(square, series), xp.copysign(far, x))


@functools.cache
def _erfcx_polynomial(itemsize: int) -> list[float]:
    def scaled(t: float) -> float:
        x = fraction = 3 * (1 + t) / (1 - t)
        if x < 3:
            return (x + 3) * math.erfc(x) * math.exp(x * x)
        for n in range(60, 0, -1):  # Laplace's continued fraction.
            fraction = x + n / 2 / fraction
        return (x + 3) / fraction / math.sqrt(math.pi)

    return _fit(scaled, 10 if itemsize == 4 else 20)


def erfcx(xp: Any, x: Array) -> Array:
    """exp(x²) erfc(x) for x >= 0, as P((x - 3) / (x + 3)) / (x + 3)."""
    inverse = 1 / (x + 3)
    return horner(1 - 6 * inverse, _erfcx_polynomial(x.dtype.itemsize)) * inverse


_ERFINV_SPLIT, _ERFINV_END = 3.5, 6.6  # The second lies beyond the last float64 below 1.


@functools.cache
def _erfinv_polynomial(itemsize: int, low: float, high: float) -> list[float]:
    from statistics import NormalDist  # It takes milliseconds to import.

    def ratio(t: float) -> float:
        w = (low + (high - low) * (t + 1) / 2) ** 2 - 6
        x = math.sqrt(-math.expm1(-w))
        return -NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) / math.sqrt(2) / x

    return _fit(ratio, 9 if itemsize == 4 else 22)


def erfinv(xp: Any, x: Array) -> Array:
    """x P(√(6 - log(1 - x²))), with one polynomial for the middle and one for the tails."""
    root = xp.sqrt(6 - xp.log((1 - x) * (1 + x)))
    middle, tail = (
        horner((root - (low + high) / 2) * (2 / (high - low)), _erfinv_polynomial(x.dtype.itemsize, low, high))
        for low, high in ((math.sqrt(6), _ERFINV_SPLIT), (_ERFINV_SPLIT, _ERFINV_END))
    )
    return x * xp.where(root < _ERFINV_SPLIT, middle, xp.where(root == math.inf, root, tail))


_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}


def _stirling(x: Array) -> tuple[int, list[tuple[int, float]]]:
    """From where on Stirling's series is as accurate as x's dtype, and the Bernoulli numbers that it then needs."""
    return (5, list(_BERNOULLI.items())[:4]) if x.dtype.itemsize == 4 else (9, list(_BERNOULLI.items()))


def gammaln(xp: Any, x: Array) -> Array:
    """log Γ(x) for x >= 0. Γ(x) = Γ(x + 1) / x reaches the series, in float64 because the terms cancel."""
    (shift, numbers), z = _stirling(x), x.astype(np.float64)
    small, product = z < shift, math.prod([z + k for k in range(1, shift)], start=z)
    y = xp.where(small, z + shift, z)
    inverse = 1 / y
    series = horner(inverse * inverse, [b / (n * (n - 1)) for n, b in numbers]) * inverse
    whole = (y - 0.5) * (xp.log(y) - 1) + (math.log(math.tau) - 1) / 2 + series - xp.log(xp.where(small, product, 1))
    return xp.where((z == 1) | (z == 2), 0, whole).astype(x.dtype)


def digamma(xp: Any, x: Array) -> Array:
    """The derivative of `gammaln`, term by term."""
    (shift, numbers), z = _stirling(x), x.astype(np.float64)
    inverse = 1 / (z + shift)
    square = inverse * inverse
    series = horner(square, [b / n for n, b in numbers]) * square + inverse / 2
    return (xp.log(z + shift) - sum([1 / (z + k) for k in range(shift)], start=series)).astype(x.dtype)


def trigamma(x: Array) -> Array:
    """The derivative of `digamma`. It is all operators, so on Tensors it gives the higher derivatives too."""
    shift, numbers = _stirling(x)
    *passed, inverse = [1 / (x + k) for k in range(shift + 1)]
    square = inverse * inverse
    series = (horner(square, [b for _, b in numbers]) * inverse + 0.5) * square + inverse
    return sum([term * term for term in passed], start=series)
