"""The routines of the OpenBLAS inside NumPy's wheels, which NumPy itself offers only in part.

SciPy offers them, but brings a second BLAS with threads of its own.
"""

import contextlib
import ctypes
import sys
from typing import Any

ROW_MAJOR, AS_IT_IS, TRANSPOSED = 101, 111, 112  # cblas.h


def routine(name: str) -> Any:
    """None with any other BLAS. The full names say that sizes have 64 bits, so no other build's can be mistaken."""
    with contextlib.suppress(AttributeError, KeyError, OSError):
        return ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)[f"scipy_{name}64_"]
    return None
