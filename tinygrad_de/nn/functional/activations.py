"""Activation functions. A branch not taken adds nothing to a gradient, even where it overflows."""

import math

from tinygrad_de.arrays.arguments import as_axis
from tinygrad_de.arrays.elementwise import erf, exp, expm1, log1p, sigmoid, tanh, where
from tinygrad_de.arrays.joining import split
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, MANY_PASSES, MANY_STEPS, native
from tinygrad_de.native.rounding import by_rows
from tinygrad_de.nn.functional.arguments import floats, one_of
from tinygrad_de.ops import Shape
from tinygrad_de.ops.reduction import MAX, SUM

__all__ = [
    "celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_softmax", "logsigmoid",
    "mish", "prelu", "relu6", "selu", "silu", "softmax", "softplus", "softsign",
]  # fmt: skip


@composite
@native(MANY_PASSES, pointwise=True)
def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """x if x > 0, else negative_slope x."""
    (x,) = floats(x)
    return where(x > 0, x, x * negative_slope)


@composite
@native(MANY_PASSES)
def prelu(x: TensorLike, weight: TensorLike) -> Tensor:
    """`leaky_relu` with learned slopes: one, or one for each channel (axis 1)."""
    x, weight = floats(x, weight)
    if weight.size != 1 and weight.shape != x.shape[1:2]:
        raise ValueError(
            f"prelu: the weight has shape {weight.shape}, but needs one slope, or one for each channel of {x.shape}"
        )
    return where(x > 0, x, x * weight.reshape(() if weight.size == 1 else (-1,) + (1,) * (x.ndim - 2)))


@composite
@native(MANY_OPS, pointwise=True)
def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """x if x > 0, else alpha (exp(x) - 1)."""
    (x,) = floats(x)
    return where(x > 0, x, expm1(x) * alpha)


@composite
def celu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """x if x > 0, else alpha (exp(x / alpha) - 1)."""
    if alpha == 0:
        raise ValueError("celu: alpha must not be 0")
    return _celu(floats(x)[0], alpha)


@native(MANY_OPS, pointwise=True)
def _celu(x: Tensor, alpha: float) -> Tensor:
    return where(x > 0, x, expm1(x / alpha) * alpha)


@composite
@native(MANY_OPS, pointwise=True)
def selu(x: TensorLike) -> Tensor:
    """`elu`, with the constants that keep mean 0 and variance 1 from layer to layer."""
    return elu(x, 1.6732632423543772) * 1.0507009873554805


@composite
@native(MANY_OPS, pointwise=True)
def gelu(x: TensorLike, approximate: str = "none") -> Tensor:
    """x Φ(x), where Φ is the normal distribution function or, with `approximate="tanh"`, its usual approximation."""
    one_of("gelu", "approximate", approximate, ("none", "tanh"))
    (x,) = floats(x)
    if approximate == "tanh":
        return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x / 2 * (1 + erf(x * math.sqrt(0.5)))


@composite
@native(MANY_PASSES, pointwise=True)
def silu(x: TensorLike) -> Tensor:
    """x sigmoid(x)."""
    (x,) = floats(x)
    return x * sigmoid(x)


def softplus_pair(x: Tensor) -> tuple[Tensor, Tensor]:
    """softplus(x) and softplus(-x). One comparison, in place of `abs` and `relu`, keeps derivatives right at 0."""
    positive, negated = x > 0, -x
    tail = log1p(exp(where(positive, negated, x)))
    return where(positive, x, 0) + tail, where(positive, 0, negated) + tail


@composite
@native(MANY_OPS, pointwise=True)
def softplus(x: TensorLike, beta: float = 1, threshold: float | None = None) -> Tensor:
    """log(1 + exp(beta x)) / beta. It never overflows, so it is cut over to x only if you give a `threshold`.

    >>> softplus([100.0])
    Tensor([100.])
    """
    (x,) = floats(x)
    y = softplus_pair(x)[0] if type(beta) is int and beta == 1 else softplus_pair(x * beta)[0] / beta
    return y if threshold is None else where(x * beta > threshold, x, y)


@composite
@native(MANY_OPS, pointwise=True)
def logsigmoid(x: TensorLike) -> Tensor:
    """log(sigmoid(x)), without overflow."""
    return -softplus_pair(*floats(x))[1]


@composite
@native(MANY_OPS, pointwise=True)
def mish(x: TensorLike) -> Tensor:
    """x tanh(softplus(x))."""
    (x,) = floats(x)
    return x * tanh(softplus(x))


@composite
@native(MANY_PASSES, pointwise=True)
def softsign(x: TensorLike) -> Tensor:
    """x / (1 + |x|)."""
    (x,) = floats(x)
    return x / (1 + abs(x))


@composite
def hardtanh(x: TensorLike, min_val: float = -1, max_val: float = 1) -> Tensor:
    """x held between two bounds, with gradient 0 at them."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is above max_val {max_val}. Swap them")
    return _hardtanh(floats(x)[0], min_val, max_val)


@native(MANY_OPS, pointwise=True)
def _hardtanh(x: Tensor, min_val: float, max_val: float) -> Tensor:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@composite
def relu6(x: TensorLike) -> Tensor:
    """x held between 0 and 6."""
    return hardtanh(x, 0, 6)


@composite
@native(MANY_OPS, pointwise=True)
def hardsigmoid(x: TensorLike) -> Tensor:
    """relu6(x + 3) / 6."""
    return (hardtanh(x, -3, 3) + 3) / 6


@composite
@native(MANY_OPS, pointwise=True)
def hardswish(x: TensorLike) -> Tensor:
    """x hardsigmoid(x)."""
    (x,) = floats(x)
    return x * hardsigmoid(x)


@composite
@native(MANY_PASSES)
def glu(x: TensorLike, axis: int = -1) -> Tensor:
    """a sigmoid(b), where a and b are the halves of x along `axis`."""
    (x,) = floats(x)
    if x.shape[as_axis(axis, x.ndim, "glu")] % 2:
        raise ValueError(f"glu: axis {axis} of shape {x.shape} must have an even size, to be halved")
    a, b = split(x, 2, axis=axis)
    return a * sigmoid(b)


def _shifted(operation: str, x: TensorLike, axis: int) -> tuple[Tensor, Tensor, Shape]:
    """x less its maximum along the axis, whether that row is all -inf, and the axis as a tuple."""
    (x,) = floats(x)
    axes = (as_axis(axis, x.ndim, operation),) if x.ndim or axis not in (0, -1) else ()
    largest = apply(MAX if x.size else SUM, x.detach(), axes=axes, keepdims=True)
    empty = largest == -math.inf
    return x - where(empty, 0, largest), empty, axes


def softmax_parts(operation: str, x: TensorLike, axis: int) -> tuple[Tensor, Tensor]:
    """Softmax as numerators and their denominator. A row that is all -inf has zeros over 1."""
    shifted, empty, axes = _shifted(operation, x, axis)
    exponentials = exp(shifted)
    return exponentials, where(empty, 1, apply(SUM, exponentials, axes=axes, keepdims=True))


@composite
@native(MANY_PASSES)
def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along `axis`. A row that is all -inf gives zeros.

    >>> softmax([[0.0, 0.0], [-math.inf, -math.inf]])
    Tensor([[0.5, 0.5],
            [0. , 0. ]])
    """
    exponentials, total = softmax_parts("softmax", x, axis)
    return exponentials / total


@composite
def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """x - logsumexp(x) along `axis`."""
    x = as_tensor(x)
    if x.ndim > 1 and type(axis) is int and axis in (-1, x.ndim - 1):
        return by_rows(_log_softmax, MANY_STEPS, x, x.shape[-1:], -1)
    return _log_softmax(x, axis)


@native(MANY_STEPS)
def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted, empty, axes = _shifted("log_softmax", x, axis)
    # The largest term, 1, stays out of the sum, where it would swallow a result near 0.
    largest = (shifted == 0).astype(shifted.dtype)
    others = apply(SUM, exp(shifted) - largest, axes=axes, keepdims=True)
    ties = apply(SUM, largest, axes=axes, keepdims=True) - 1
    return shifted - log1p(where(empty, 0, others + ties))
