"""The triangular solver, the LU factors and the recursive QR of NumPy's OpenBLAS, which NumPy itself does not offer.

SciPy offers them, but brings a second BLAS with threads of its own.
"""

import contextlib
import ctypes
import functools
import sys
from typing import Any

import numpy as np

_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112
_COLUMN_MAJOR, _UPPER, _LOWER, _NOT_UNIT, _LEFT = 102, 121, 122, 131, 141  # cblas.h
_REFLECTIONS_AT_ONCE = 32


def routine(name: str) -> Any:
    """None with any other BLAS. The full names say that sizes have 64 bits, so no other build's can be mistaken."""
    with contextlib.suppress(AttributeError, KeyError, OSError):
        return ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)[f"scipy_{name}64_"]
    return None


@functools.cache
def _routines() -> dict[str, Any]:
    """All that we call, or none."""
    flag, letter, size, address = ctypes.c_int, ctypes.c_char, ctypes.c_int64, ctypes.c_void_p
    strided = address, size
    signatures: dict[str, tuple[Any, ...]] = {
        "LAPACKE_dgetrf_work": (flag, size, size, *strided, address),
        "LAPACKE_dgetrs_work": (flag, letter, size, size, *strided, address, *strided),
        "LAPACKE_dgeqrt_work": (flag, size, size, size, *strided, *strided, address),
        "LAPACKE_dgemqrt_work": (flag, letter, letter, size, size, size, size, *strided * 3, address),
    }
    for kind, number in (("s", ctypes.c_float), ("d", ctypes.c_double)):
        signatures[f"cblas_{kind}trsv"] = (*[flag] * 4, size, *strided, *strided)
        signatures[f"cblas_{kind}trsm"] = (*[flag] * 5, size, size, number, *strided, *strided)
    found = {name: routine(name) for name in signatures}
    if None in found.values():
        return {}
    for name, function in found.items():
        function.argtypes, function.restype = signatures[name], None
    return found


def is_available() -> bool:
    return bool(_routines())


def substitute(a: np.ndarray, x: np.ndarray, lower: bool) -> np.ndarray:
    """Overwrite the C-ordered matrix `x` with the solution for one triangle."""
    transposed, kind = a.flags.f_contiguous, "s" if x.dtype == np.float32 else "d"
    stored = np.ascontiguousarray(a.T if transposed else a, x.dtype)
    flags = (_LOWER if lower != transposed else _UPPER, _TRANSPOSED if transposed else _AS_IT_IS, _NOT_UNIT)
    size, columns = x.shape
    if columns == 1:
        _routines()[f"cblas_{kind}trsv"](_ROW_MAJOR, *flags, size, stored.ctypes.data, size, x.ctypes.data, 1)
    else:
        arrays = stored.ctypes.data, size, x.ctypes.data, columns
        _routines()[f"cblas_{kind}trsm"](_ROW_MAJOR, _LEFT, *flags, size, columns, 1, *arrays)
    return x


def factor(a: np.ndarray, factors: np.ndarray) -> None:
    """Fill a C-ordered float64 matrix with the columns of a's LU factors, and its one further row with the pivots."""
    size = len(a)
    factors[:size], pivots = a.T, np.empty(size, np.int64)
    _routines()["LAPACKE_dgetrf_work"](_COLUMN_MAJOR, size, size, factors.ctypes.data, size, pivots.ctypes.data)
    factors[size] = pivots


def solve_factored(factors: np.ndarray, b: np.ndarray, transposed: bool) -> np.ndarray:
    """The solution for the matrix that `factor` was given, or for its transpose."""
    (size, columns), x = b.shape, np.array(b, np.float64, order="F")
    factors = np.ascontiguousarray(factors, np.float64)
    pivots = factors[size].astype(np.int64).clip(1, size)  # A profile runs on made-up data.
    arrays = factors.ctypes.data, size, pivots.ctypes.data, x.ctypes.data, size
    _routines()["LAPACKE_dgetrs_work"](_COLUMN_MAJOR, b"T" if transposed else b"N", size, columns, *arrays)
    return x


def qr(a: np.ndarray, mode: str = "reduced") -> Any:
    """`np.linalg.qr` of one matrix, in float64. It makes the same reflections, but with matrix products."""
    (rows, columns), count = a.shape, min(a.shape)
    block, width = min(count, _REFLECTIONS_AT_ONCE), rows if mode == "complete" else count
    factors, scales, work = np.array(a, np.float64, order="F"), np.empty(block * count), np.empty(block * max(a.shape))
    reflections = block, factors.ctypes.data, rows, scales.ctypes.data, block
    _routines()["LAPACKE_dgeqrt_work"](_COLUMN_MAJOR, rows, columns, *reflections, work.ctypes.data)
    r = np.triu(factors[:width])
    if mode == "r":
        return r
    q = np.eye(rows, width, order="F")
    arrays = q.ctypes.data, rows, work.ctypes.data
    _routines()["LAPACKE_dgemqrt_work"](_COLUMN_MAJOR, b"L", b"N", rows, width, count, *reflections, *arrays)
    return q, r
