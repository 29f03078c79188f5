"""Activations that silence small values."""

from tinygrad_de.arrays.elementwise import tanh, where
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native import MANY_OPS, MANY_PASSES, native
from tinygrad_de.nn.functional.arguments import floats

__all__ = ["hardshrink", "softshrink", "tanhshrink", "threshold"]


@composite
@native(MANY_PASSES, pointwise=True)
def threshold(x: TensorLike, threshold: float, value: float) -> Tensor:
    """x if x > threshold, else `value`."""
    (x,) = floats(x)
    return where(x <= threshold, value, x)


@composite
@native(MANY_PASSES, pointwise=True)
def hardshrink(x: TensorLike, lambd: float = 0.5) -> Tensor:
    """x if |x| > lambd, else 0."""
    (x,) = floats(x)
    return where(abs(x) <= lambd, 0, x)


@composite
def softshrink(x: TensorLike, lambd: float = 0.5) -> Tensor:
    """x moved towards 0 by lambd, and no further: the proximal step of the L1 norm.

    >>> softshrink([-2.0, 0.25, 1.0])
    Tensor([-1.5,  0. ,  0.5])
    """
    if lambd < 0:
        raise ValueError(f"softshrink: lambd must be at least 0, got {lambd}")
    return _softshrink(floats(x)[0], lambd)


@native(MANY_OPS, pointwise=True)
def _softshrink(x: Tensor, lambd: float) -> Tensor:
    return where(abs(x) <= lambd, 0, where(x > 0, x - lambd, x + lambd))


@composite
@native(MANY_PASSES, pointwise=True)
def tanhshrink(x: TensorLike) -> Tensor:
    """x - tanh(x)."""
    (x,) = floats(x)
    return x - tanh(x)
