"""Telling whether arrays lie alike, so that elementwise code can walk them as plain vectors."""

import functools
from collections.abc import Iterable

from numpy import ndarray

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.ops import Shape


def dense_layout(x: ndarray) -> tuple[Shape, Shape] | None:
    """The shape, and the order of the axes in memory. None if the array has gaps, repeats itself or runs backwards."""
    return _dense_layout(x.shape, x.strides, x.itemsize)


@functools.lru_cache(maxsize=1024)
def _dense_layout(shape: Shape, strides: Shape, step: int) -> tuple[Shape, Shape] | None:
    order = sorted([axis for axis, size in enumerate(shape) if size > 1], key=strides.__getitem__)
    for axis in order:
        if strides[axis] != step:
            return None
        step *= shape[axis]
    return shape, tuple(order)


def lie_alike(tensors: Iterable[Tensor]) -> bool:
    """Whether all have one dense layout on the CPU, but for scalars that need no gradient."""
    common = None
    for x in tensors:
        value = x._value
        if type(value) is not ndarray:
            return False
        if value.ndim:
            layout = _dense_layout(value.shape, value.strides, value.itemsize)
            if layout is None or (common is not None and layout != common):
                return False
            common = layout
        elif x._node is not None and x._node.tracked:
            return False
    return common is not None
