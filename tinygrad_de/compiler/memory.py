"""Arrays for compiled code."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.compiler.placing import ALIGNMENT
from tinygrad_de.engine.dtypes import BYTE
from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.primitive import Block

_WORTH_ALIGNING = 1 << 15

# glibc returns freed memory to the system, to fault it in again on the next step, until it has seen a block this large.
np.empty(31 << 20, np.uint8)


def aligned_empty(shape: Shape, dtype: DType, strides: Shape | None = None) -> np.ndarray:
    """An array that starts on a cache line, so that no vector load straddles two. Its strides must leave no gaps."""
    memory: Any = Block(math.prod(shape) * dtype.itemsize + ALIGNMENT, BYTE)
    return np.ndarray(shape, dtype, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % ALIGNMENT, strides)


def empty_maker(shape: Shape, dtype: DType, steps: Shape | None = None) -> Callable[[], np.ndarray]:
    """A function that gives new arrays, whose strides are `steps` elements. Small ones do not repay aligning."""
    strides = steps and tuple([step * dtype.itemsize for step in steps])
    if math.prod(shape) < _WORTH_ALIGNING:
        return lambda: np.ndarray(shape, dtype, None, 0, strides)
    return functools.partial(aligned_empty, shape, dtype, strides)
