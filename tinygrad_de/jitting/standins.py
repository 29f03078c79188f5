"""Objects that take the place of a float or an array for one trace, to find out how it is used.

If it only reaches tensor operations, perhaps through arithmetic, the compiled step can read it afresh on each call.
Any other use *pins* it: the step is then valid for this one value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import StandIn
from tinygrad_de.watching.values import FLOATS, is_atom

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_UNARY = ("neg", "pos", "abs", "invert")
_CONVERSIONS = (
    "float", "int", "index", "round", "trunc", "floor", "ceil", "divmod", "rdivmod", "hash", "repr", "str", "format",
    "iter", "reversed", "contains", "getitem", "setitem", "reduce_ex",
)  # fmt: skip


class Operation(NamedTuple):
    """One piece of Python arithmetic. A `result` that is no stand-in steered the code, and so becomes a guard."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    result: Any


class AnyStandIn:
    """Behaves as `value` does, and notes in `pinned` when that gives the value away."""

    value: Any
    pinned = False
    conversions = 0
    __array_priority__ = 1.0

    def __init__(self, value: Any) -> None:
        self.value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def pin(self) -> Any:
        self.pinned = True
        return self.value

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        return function(*map(_pinned, operands))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.value, name)
        if name not in ("shape", "ndim", "dtype", "size"):
            self.pin()
        return found

    def __bool__(self) -> bool:
        return bool(self.compute(bool, self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pin(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if any(isinstance(operand, Tensor) for operand in operands):
            return NotImplemented
        if method == "__call__" and not options:
            return self.compute(ufunc, *operands)
        options = {key: tuple(map(_pinned, x)) if type(x) is tuple else _pinned(x) for key, x in options.items()}
        return getattr(ufunc, method)(*map(_pinned, operands), **options)


def _pinned(value: Any) -> Any:
    return value.pin() if isinstance(value, AnyStandIn) else value


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: AnyStandIn, *other: Any) -> Any:
        if other and isinstance(other[0], Tensor):
            return NotImplemented
        return self.compute(function, *other, self) if reflected else self.compute(function, self, *other)

    return method


def _conversion(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.pin(), name)(*map(_pinned, arguments))


for _name in (*_BINARY, *_COMPARISONS, *_UNARY):
    setattr(AnyStandIn, f"__{_name}__", _operator(_name))
for _name in _BINARY:
    setattr(AnyStandIn, f"__r{_name}__", _operator(_name, reflected=True))
for _name in _CONVERSIONS:
    setattr(AnyStandIn, f"__{_name}__", _conversion(f"__{_name}__"))


class FloatStandIn(AnyStandIn, StandIn):
    """A float. Arithmetic on it goes on `tape`, to be done again on each call."""

    def __init__(self, value: Any, tape: list[Operation], roots: tuple[FloatStandIn, ...] = ()) -> None:
        self.value, self.tape, self.roots = value, tape, roots

    def pin(self) -> Any:
        for root in self.roots:
            root.pin()
        return super().pin()

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(type(operand) is FloatStandIn or is_atom(operand) for operand in operands):
            return super().compute(function, *operands)
        try:
            result = function(*[operand.value if type(operand) is FloatStandIn else operand for operand in operands])
        except ArithmeticError:  # The step may catch it, and that holds only for these values.
            return super().compute(function, *operands)
        if type(result) in FLOATS:
            roots = {id(root): root for x in operands if type(x) is FloatStandIn for root in x.roots or (x,)}
            result = FloatStandIn(result, self.tape, tuple(roots.values()))
        self.tape.append(Operation(function, operands, result))
        return result


class ArrayStandIn(AnyStandIn):
    """A NumPy array. Making a Tensor of it converts it once, so any conversion beyond those is another use."""

    def __len__(self) -> int:
        return len(self.value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.conversions += 1
        return np.array(self.value, dtype)
