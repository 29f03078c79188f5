"""Large copies that keep coming, on all cores. NumPy would use one, and is slow on short rows and across rows."""

import functools
import math
from collections.abc import Callable

import numpy as np

from tinygrad_de.native import choice
from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.large import ONE_PASS, copy_by_numpy

_WORTH_A_PLAN = 1 << 20  # Elements, over all calls.
_LONG_ROW = 64


class _Copier:
    """For one pair of layouts. NumPy serves until it has been called for `waiting` times."""

    __slots__ = ("calls", "run", "waiting")

    def __init__(self, waiting: float) -> None:
        self.calls, self.waiting = 0, waiting
        self.run: Callable[[np.ndarray, np.ndarray, bool], object] = copy_by_numpy


@functools.lru_cache(maxsize=1024)
def _copier(shape: Shape, target_strides: Shape, source_strides: Shape, dtype: DType, adding: bool) -> _Copier:
    size, row = math.prod(shape), 1
    for step, length, source_step in sorted(zip(target_strides, shape, source_strides or (0,) * len(shape))):
        if step == row * dtype.itemsize and source_step in (0, step):
            row *= length
    is_slow = size >= ONE_PASS or row < _LONG_ROW
    return _Copier(max(choice.PATIENCE, _WORTH_A_PLAN // size) if is_slow else math.inf)


def copy(target: np.ndarray, source: np.ndarray, adding: bool) -> None:
    """As `copy_by_numpy`, with the same bits."""
    if source.dtype is not target.dtype or np.may_share_memory(target, source):
        return copy_by_numpy(target, source, adding)
    copier = _copier(target.shape, target.strides, source.strides, target.dtype, adding)
    copier.calls += 1
    if copier.calls > copier.waiting:
        from tinygrad_de.compiler.cpu.strided import compile_copy

        copier.run, copier.waiting = compile_copy(target, source, adding), math.inf
    copier.run(target, source, adding)
