"""The Tensor's operators and methods, which are the array functions.

Importing this module copies them onto `Tensor`. For editors and type checkers, `Tensor` inherits them instead.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.arrays import (
    assignment,
    conversion,
    elementwise,
    gradients,
    indexing,
    interop,
    joining,
    matrices,
    products,
    protocols,
    reductions,
    shaping,
    sorting,
)
from tinygrad_de.arrays.arguments import ShapeLike, as_axis, unpacked
from tinygrad_de.arrays.assignment import in_place
from tinygrad_de.arrays.spellings import Missing, Size, add_hints, hinted
from tinygrad_de.engine import autodiff
from tinygrad_de.engine.dispatch import SCALARS
from tinygrad_de.engine.tensor import Tensor, TensorLike

_COMPARABLE: Any = (Tensor, np.ndarray, list, tuple, *SCALARS)


def _reflected(function: Callable[[TensorLike, TensorLike], Tensor]) -> Callable[[Tensor, TensorLike], Tensor]:
    return lambda x, other: function(other, x)


@functools.cache
def _load_staple(name: str) -> Any:
    return hinted(importlib.import_module("tinygrad_de.arrays.staples").FUNCTIONS[name], "x", name)


def _staple(name: str) -> Callable[..., Any]:
    """A method whose function loads on first use."""

    def method(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _load_staple(name)(x, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"`td.{name}` of this tensor."
    return method


class TensorMethods:
    __slots__ = ()

    __add__, __radd__, __iadd__ = elementwise.add, _reflected(elementwise.add), in_place(elementwise.add, "+=")
    __sub__ = elementwise.subtract
    __rsub__, __isub__ = _reflected(elementwise.subtract), in_place(elementwise.subtract, "-=")
    __mul__ = elementwise.multiply
    __rmul__, __imul__ = _reflected(elementwise.multiply), in_place(elementwise.multiply, "*=")
    __truediv__ = elementwise.divide
    __rtruediv__, __itruediv__ = _reflected(elementwise.divide), in_place(elementwise.divide, "/=")
    __floordiv__ = elementwise.floor_divide
    __rfloordiv__, __ifloordiv__ = _reflected(elementwise.floor_divide), in_place(elementwise.floor_divide, "//=")
    __mod__ = elementwise.remainder
    __rmod__, __imod__ = _reflected(elementwise.remainder), in_place(elementwise.remainder, "%=")
    __pow__ = elementwise.power
    __rpow__, __ipow__ = _reflected(elementwise.power), in_place(elementwise.power, "**=")
    __matmul__ = products.matmul
    __rmatmul__, __imatmul__ = _reflected(products.matmul), in_place(products.matmul, "@=")
    __and__ = __rand__ = elementwise.bitwise_and
    __iand__ = in_place(elementwise.bitwise_and, "&=")
    __or__ = __ror__ = elementwise.bitwise_or
    __ior__ = in_place(elementwise.bitwise_or, "|=")
    __xor__ = __rxor__ = elementwise.bitwise_xor
    __ixor__ = in_place(elementwise.bitwise_xor, "^=")
    __lshift__ = elementwise.left_shift
    __rlshift__, __ilshift__ = _reflected(elementwise.left_shift), in_place(elementwise.left_shift, "<<=")
    __rshift__ = elementwise.right_shift
    __rrshift__, __irshift__ = _reflected(elementwise.right_shift), in_place(elementwise.right_shift, ">>=")

    __neg__ = elementwise.negative
    __pos__ = elementwise.positive
    __abs__ = elementwise.absolute
    __invert__ = elementwise.invert
    __lt__ = elementwise.less
    __le__ = elementwise.less_equal
    __gt__ = elementwise.greater
    __ge__ = elementwise.greater_equal
    __getitem__ = indexing.getitem
    __setitem__ = assignment.setitem
    __array_ufunc__ = protocols.array_ufunc
    __array_function__ = protocols.array_function
    __dlpack__ = interop.dlpack
    __dlpack_device__ = interop.dlpack_device

    def __eq__(self: Any, other: Any) -> Tensor:  # type: ignore[override]
        return elementwise.equal(self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self: Any, other: Any) -> Tensor:  # type: ignore[override]
        return elementwise.not_equal(self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    __hash__ = object.__hash__

    def __contains__(self: Any, value: TensorLike) -> bool:
        return bool(reductions.any(self == value))

    def __dir__(self) -> list[str]:
        return [name for name in object.__dir__(self) if not isinstance(vars(Tensor).get(name), Missing)]

    assign = assignment.assign
    grad = property(gradients.get_grad, gradients.set_grad)
    register_hook = gradients.register_hook
    retain_grad = gradients.retain_grad
    backward = autodiff.backward
    astype = conversion.astype
    copy = conversion.copy
    data = property(assignment.get_data, assignment.set_data)
    detach = conversion.detach
    to = conversion.to

    abs = elementwise.absolute
    ceil = elementwise.ceil
    clip = elementwise.clip
    cos = elementwise.cos
    erf = elementwise.erf
    exp = elementwise.exp
    expm1 = elementwise.expm1
    floor = elementwise.floor
    isfinite = elementwise.isfinite
    isinf = elementwise.isinf
    isnan = elementwise.isnan
    log = elementwise.log
    log1p = elementwise.log1p
    reciprocal = elementwise.reciprocal
    relu = elementwise.relu
    round = elementwise.round
    sigmoid = elementwise.sigmoid
    sign = elementwise.sign
    sin = elementwise.sin
    sqrt = elementwise.sqrt
    square = elementwise.square
    tanh = elementwise.tanh

    all = reductions.all
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    argsort = sorting.argsort
    cumprod = reductions.cumprod
    cumsum = reductions.cumsum
    logsumexp = reductions.logsumexp
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    nanmean = _staple("nanmean")
    nansum = _staple("nansum")
    prod = reductions.prod
    quantile = _staple("quantile")
    std = reductions.std
    sum = reductions.sum
    topk = sorting.topk
    var = reductions.var

    broadcast_to = shaping.broadcast_to
    diagonal = matrices.diagonal
    dot = products.dot
    flip = shaping.flip
    nonzero = indexing.nonzero
    ravel = shaping.ravel
    repeat = joining.repeat
    squeeze = shaping.squeeze
    swapaxes = shaping.swapaxes
    take = indexing.take
    trace = matrices.trace
    tril = matrices.tril
    triu = matrices.triu
    unique = _staple("unique")

    def reshape(self: Any, *sizes: ShapeLike, shape: ShapeLike | None = None) -> Tensor:
        """`td.reshape`, as `x.reshape(2, 3)` or `x.reshape((2, 3))`."""
        return shaping.reshape(self, unpacked(sizes) if shape is None else shape)

    def transpose(self: Any, *axes: ShapeLike | None) -> Tensor:
        """`td.transpose`, as `x.transpose(1, 0)` or `x.transpose((1, 0))`."""
        if len(axes) == 2 and (self.ndim != 2 or axes in ((0, 1), (-2, -1), (0, -1), (-2, 1))):
            raise ValueError(
                f"transpose: it takes the new order of all the axes, as in NumPy, so {axes} swaps nothing in shape "
                f"{self.shape}. To swap two, use swapaxes: x.swapaxes{axes}"
            )
        return shaping.transpose(self, unpacked(axes) if axes else None)

    def flatten(self: Any, start_axis: int = 0) -> Tensor:
        """A copy with the axes from `start_axis` on joined into one."""
        kept = self.shape[: as_axis(start_axis, max(self.ndim, 1), "flatten")]
        return conversion.copy(shaping.with_shape(self, (*kept, math.prod(self.shape[len(kept) :]))))

    @property
    def T(self: Any) -> Tensor:
        """The tensor with its axes reversed."""
        return shaping.transpose(self)

    @property
    def mT(self: Any) -> Tensor:
        """The tensor with its last two axes exchanged."""
        return shaping.matrix_transpose(self)


for _name, _member in vars(TensorMethods).items():
    if callable(_member) or isinstance(_member, property):
        setattr(Tensor, _name, _member)
Tensor.size = property(lambda x: Size(x._value.size), doc="The number of elements.")  # type: ignore[assignment, method-assign]
add_hints({"Tensor": Tensor}, "torch")
