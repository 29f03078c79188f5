"""The same values with another dtype, device or place in the graph."""

from typing import Any

from tinygrad_de.backends import get_backend
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import FLOAT32, as_dtype
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, wrap
from tinygrad_de.native.primitives import apply_pointwise
from tinygrad_de.ops.elementwise import CAST, IDENTITY
from tinygrad_de.ops.movement import TRANSFER
from tinygrad_de.writes.parts import DETACHED
from tinygrad_de.writes.ties import tied

__all__ = ["astype", "copy", "detach"]


def astype(x: TensorLike, dtype: Any) -> Tensor:
    """The values as `dtype`, or the tensor itself if it has that dtype. Gradients flow between float types."""
    x = as_tensor(x)
    if dtype is x._value.dtype:
        return x
    dtype = as_dtype(dtype, "astype")
    return x if dtype == x.dtype else apply_pointwise(CAST, x, dtype=dtype)


def to(x: Tensor, device: str) -> Tensor:
    """The values on "cpu", "cuda" or "cuda:N", or the tensor itself if it is there. Gradients flow back."""
    if not isinstance(device, str):
        raise TypeError(f"to: expected a device such as 'cpu' or 'cuda', got {device!r}. For a dtype use .astype()")
    device = get_backend(device).device
    return x if device == x.device else apply(TRANSFER, x, device=device)


def copy(x: TensorLike) -> Tensor:
    """A tensor with the same values that can be changed on its own. Gradients flow back to `x`."""
    return apply(IDENTITY, as_tensor(x))


def detach(x: TensorLike) -> Tensor:
    """The same values, through which no gradient flows."""
    x = as_tensor(x)
    if current_mode().plain:
        result = wrap(x._value)
    else:
        with using(recording=False):  # A step of its own, so that a replay of the trace also stops the gradient here.
            result = apply(IDENTITY, x)
    return tied(result, x, DETACHED)


def as_float(x: TensorLike) -> Tensor:
    """A float tensor as it is, and anything else as float32."""
    x = as_tensor(x)
    return x if x._value.dtype.kind == "f" else apply_pointwise(CAST, x, dtype=FLOAT32)
