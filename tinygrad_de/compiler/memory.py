"""Arrays for compiled code."""

import ctypes
import math

import numpy as np

from tinygrad_de.compiler.plan import ALIGNMENT
from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.primitive import Block


def aligned_empty(shape: Shape, dtype: DType) -> np.ndarray:
    """An array that starts on a cache line, so that no vector load straddles two."""
    return _aligned_in(Block(math.prod(shape) * dtype.itemsize + ALIGNMENT), shape, dtype, None)


def aligned_scratch(shape: Shape, dtype: DType, strides: Shape) -> np.ndarray:
    """As `aligned_empty`, with any strides. It is quicker, since a `Block` is zeroed, but cannot become `jit` state."""
    return _aligned_in(np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8).data, shape, dtype, strides)


def _aligned_in(memory: Block | memoryview, shape: Shape, dtype: DType, strides: Shape | None) -> np.ndarray:
    return np.ndarray(shape, dtype, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % ALIGNMENT, strides)
