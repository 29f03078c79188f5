"""Making arrays fit for native code. Generated functions come here only when their quick checks fail."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.backends import Array, device_of, get_backend, move
from tinygrad_de.backends.cpu import quiet_context
from tinygrad_de.compiler.executable import allocate
from tinygrad_de.engine.dtypes import as_dtype
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.primitive import Block
from tinygrad_de.writes.ties import cut_views, history_of

SMALL = 256
"""Arrays with fewer elements gain nothing from aligned memory, which takes longer to get."""


class MismatchError(Exception):
    """A value is not of the kind that the program was compiled for."""


def host_array(array: np.ndarray, path: str) -> np.ndarray:
    """A NumPy argument as a Tensor would hold it, but without a copy if it needs none."""
    return np.asarray(array, as_dtype(array.dtype, f"td.jit: {path}"))


class Slot(NamedTuple):
    """The shape, dtype and device of one input or output of a program."""

    shape: Shape
    dtype: DType
    device: str

    @staticmethod
    def of(value: Any) -> Slot:
        return Slot(value.shape, value.dtype, device_of(value))

    def matches(self, value: Any) -> bool:
        if value is None or type(value) is Symbol or value.shape != self.shape:
            return False
        dtype = value.dtype
        return (
            dtype.kind == self.dtype.kind and dtype.itemsize == self.dtype.itemsize and device_of(value) == self.device
        )

    def empty(self) -> Array:
        return allocate(self.shape, self.dtype, self.device)

    def copy(self, value: Array) -> Array:
        if type(value) is np.ndarray and value.size < SMALL:
            return value.astype(self.dtype, "C")
        array = self.empty()
        get_backend(self.device).run(lambda xp: _fill(array, value))
        return array

    def is_ready(self, value: Array) -> bool:
        return bool(value.flags.c_contiguous and getattr(value.flags, "aligned", True) and value.dtype == self.dtype)

    def fit(self, value: Any) -> Array:
        """The value in C order, aligned and in native byte order."""
        value = value.lent("td.jit") if type(value) is Symbol else value
        if not self.matches(value):
            raise MismatchError
        return (
            value if self.is_ready(value) and (type(value) is np.ndarray or self.device != "cpu") else self.copy(value)
        )

    def settle(self, cell: Any) -> Array:
        """`fit` for a captured tensor, which keeps the result so that the next call need not copy again."""
        value, history = self.fit(cell._value), history_of(cell)
        if history is not None and history.value is cell._value:
            history.value = value  # To its views, the tensor has not changed.
        cell._value = value
        return value

    def may_overwrite(self, value: Any, unshared: bool) -> bool:
        """Whether nothing else can see an array's memory, and the array is as good as one from `allocate`."""
        if not (unshared and self.matches(value) and self.is_ready(value)):
            return False
        if value.base is None:
            return bool(value.size < SMALL and value.flags.writeable)
        return type(value.base) is Block

    def claim(self, cell: Any, unshared: bool) -> Array:
        """A cell's array, which is first replaced by a copy if anything else can see it."""
        value = cell._value
        if self.may_overwrite(value, unshared):
            return value
        if not self.matches(value):
            raise MismatchError
        cell._value = self.copy(value)
        return cell._value

    def reuse(self, cell: Any, unshared: bool) -> Array:
        """An array to write a gradient into: the last one, if nothing else can see it."""
        cut_views(cell)
        return cell._value if self.may_overwrite(cell._value, unshared) else self.empty()

    def convert(self, value: Any) -> Array:
        """A number or NumPy array as the constant that an operation would make of it."""
        array = quiet_context().run(np.array, value, self.dtype, order="C")
        return array if self.device == "cpu" else move(array, self.device)


def _fill(array: Array, value: Array) -> Array:
    array[...] = value
    return array
