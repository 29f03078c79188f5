"""The triangular solver of the OpenBLAS inside NumPy's wheels, which NumPy itself does not offer.

SciPy offers one, but brings a second BLAS whose threads compete with NumPy's.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED, _UPPER, _LOWER, _NOT_UNIT, _LEFT = 101, 111, 112, 121, 122, 131, 141  # cblas.h


@functools.cache
def _routines(dtype: np.dtype[Any]) -> tuple[Any, Any] | None:
    """trsv and trsm. Their names say that sizes have 64 bits, so no other build's can be taken for them."""
    letter, number = ("s", ctypes.c_float) if dtype == np.float32 else ("d", ctypes.c_double)
    try:
        library = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
        vector, matrix = (library[f"scipy_cblas_{letter}{name}64_"] for name in ("trsv", "trsm"))
    except (AttributeError, KeyError, OSError):
        return None
    flag, size, address = ctypes.c_int, ctypes.c_int64, ctypes.c_void_p
    vector.argtypes = (flag, flag, flag, flag, size, address, size, address, size)
    matrix.argtypes = (flag, flag, flag, flag, flag, size, size, number, address, size, address, size)
    vector.restype = matrix.restype = None
    return vector, matrix


def substitute(a: np.ndarray, x: np.ndarray, lower: bool) -> bool:
    """Overwrite the C-ordered matrix `x` with the solution for one triangle. False if this NumPy cannot."""
    routines = _routines(x.dtype)
    if routines is None:
        return False
    transposed = a.flags.f_contiguous
    stored = np.ascontiguousarray(a.T if transposed else a, x.dtype)
    flags = (_LOWER if lower != transposed else _UPPER, _TRANSPOSED if transposed else _AS_IT_IS, _NOT_UNIT)
    size, columns = x.shape
    if columns == 1:
        routines[0](_ROW_MAJOR, *flags, size, stored.ctypes.data, size, x.ctypes.data, 1)
    else:
        routines[1](_ROW_MAJOR, _LEFT, *flags, size, columns, 1, stored.ctypes.data, size, x.ctypes.data, columns)
    return True
