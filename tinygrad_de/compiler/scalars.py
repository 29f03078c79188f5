"""A NumPy-like namespace whose functions write code instead of computing.

Running a primitive's own kernel on it gives that primitive's generated code. A device supplies `instruction`; what is
written here in terms of other functions is shared by all devices.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.ops import PRIMITIVES, DType
from tinygrad_de.ops.elementwise import CAST


def _operator(name: str, swapped: bool = False) -> Callable[[Register, Any], Register]:
    return lambda self, other: getattr(self.code, name)(*((other, self) if swapped else (self, other)))


class Register:
    """A value in generated code: `width` elements, written `text`."""

    __slots__ = ("code", "dtype", "text", "width")

    def __init__(self, code: Scalars, text: str, dtype: DType, width: int = 1) -> None:
        self.code, self.text, self.dtype, self.width = code, text, dtype, width

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")

    def __neg__(self) -> Register:
        return self.code.negative(self)

    def astype(self, dtype: Any) -> Register:
        return self if self.dtype == dtype else self.code.cast(self, np.dtype(dtype))


class Scalars(ABC):
    @abstractmethod
    def literal(self, number: Any, dtype: DType) -> Register: ...

    @abstractmethod
    def cast(self, x: Register, dtype: DType) -> Register: ...

    @abstractmethod
    def instruction(self, name: str, *inputs: Register) -> Register:
        """One machine operation or library call, named as in NumPy, on inputs of one dtype (but a `where`'s first).

        Three names are not NumPy's, and are never given an input on which C leaves them undefined: "quotient"
        (integer division towards zero), "shift_left" and "shift_right".
        """

    def __getattr__(self, name: str) -> Callable[..., Register]:
        def function(*operands: Any) -> Register:
            values = operands[1:] if name == "where" else operands
            dtype = next(x.dtype for x in values if isinstance(x, Register))
            return self.instruction(name, *[x if isinstance(x, Register) else self.literal(x, dtype) for x in operands])

        return function

    def apply(self, name: str, dtype: DType, *inputs: Register) -> Register:
        """The code of an elementwise primitive whose result has `dtype`."""
        if name == "cast":
            return CAST.kernel(self, inputs[0], dtype)  # type: ignore[no-any-return]
        if dtype.kind == "b" and name in _ON_BOOL:
            name = _ON_BOOL[name]
        return PRIMITIVES[name].kernel(self, *inputs)  # type: ignore[no-any-return]

    def maximum(self, a: Register, b: Any) -> Register:
        return self._extreme(a, b, a < b)

    def minimum(self, a: Register, b: Any) -> Register:
        return self._extreme(a, b, a > b)

    def _extreme(self, a: Register, b: Any, b_wins: Register) -> Register:
        """A NaN on either side wins, as in NumPy."""
        chosen = self.where(b_wins, b, a)
        return self.where(b != b, b, chosen) if a.dtype.kind == "f" and isinstance(b, Register) else chosen

    def absolute(self, x: Register) -> Register:
        return self.fabs(x) if x.dtype.kind == "f" else self.where(x < 0, -x, x) if x.dtype.kind == "i" else x

    def sign(self, x: Register) -> Register:
        return self.where(x > 0, 1, self.where(x < 0, -1, x) if x.dtype.kind != "u" else x)

    def invert(self, x: Register) -> Register:
        return self.bitwise_xor(x, np.invert(x.dtype.type(0)))

    def left_shift(self, x: Register, count: Register) -> Register:
        bits = 8 * x.dtype.itemsize
        return self.where((count >= 0) & (count < bits), self.shift_left(x, count & (bits - 1)), 0)

    def right_shift(self, x: Register, count: Register) -> Register:
        bits = 8 * x.dtype.itemsize
        beyond = self.shift_right(x, bits - 1) if x.dtype.kind == "i" else 0
        return self.where((count >= 0) & (count < bits), self.shift_right(x, count & (bits - 1)), beyond)

    def floor_divide(self, a: Register, b: Register) -> Register:
        return self._divide_down(a, b)[0]

    def remainder(self, a: Register, b: Register) -> Register:
        return self._divide_down(a, b)[1]

    def _divide_down(self, a: Register, b: Register) -> tuple[Register, Register]:
        """Python's divmod of integers. Division by 0 gives zeros, and by -1 wraps: either would stop the processor."""
        negating = b == -1 if a.dtype.kind == "i" else b != b
        divisor = self.where((b == 0) | negating, 1, b)
        quotient = self.quotient(a, divisor)
        rest = a - quotient * divisor
        quotient = self.where(b == 0, 0, self.where(negating, -a, quotient))
        wrong_side = (rest != 0) & ((rest < 0) != (b < 0))
        return self.where(wrong_side, quotient - 1, quotient), self.where(wrong_side, rest + b, rest)


_ON_BOOL = {"add": "bitwise_or", "maximum": "bitwise_or", "multiply": "bitwise_and", "minimum": "bitwise_and"}


def identity_of(reduction: str, dtype: DType) -> Any:
    """The value that a reduction starts from."""
    if reduction == "sum" or dtype.kind == "b":
        return reduction == "min"
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if reduction == "max" else high
