"""Activation layers. The formulas are with the functions in `nn.functional`."""

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.nn import functional as F
from tinygrad_de.nn.module import Module, Parameter

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "LogSigmoid",
    "LogSoftmax", "Mish", "PReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softmax", "Softplus", "Softsign", "Tanh",
]  # fmt: skip


class ReLU(Module):
    """`F.relu` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.relu(x)


class Sigmoid(Module):
    """`F.sigmoid` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.sigmoid(x)


class Tanh(Module):
    """`F.tanh` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.tanh(x)


class ReLU6(Module):
    """`F.relu6` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.relu6(x)


class SELU(Module):
    """`F.selu` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.selu(x)


class SiLU(Module):
    """`F.silu` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.silu(x)


class Mish(Module):
    """`F.mish` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.mish(x)


class LogSigmoid(Module):
    """`F.logsigmoid` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.logsigmoid(x)


class Softsign(Module):
    """`F.softsign` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.softsign(x)


class Hardsigmoid(Module):
    """`F.hardsigmoid` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.hardsigmoid(x)


class Hardswish(Module):
    """`F.hardswish` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.hardswish(x)


class LeakyReLU(Module):
    """`F.leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: TensorLike) -> Tensor:
        return F.leaky_relu(x, self.negative_slope)


class ELU(Module):
    """`F.elu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, x: TensorLike) -> Tensor:
        return F.elu(x, self.alpha)


class CELU(Module):
    """`F.celu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, x: TensorLike) -> Tensor:
        return F.celu(x, self.alpha)


class GELU(Module):
    """`F.gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: TensorLike) -> Tensor:
        return F.gelu(x, self.approximate)


class Softplus(Module):
    """`F.softplus` as a layer."""

    def __init__(self, beta: float = 1, threshold: float | None = None) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: TensorLike) -> Tensor:
        return F.softplus(x, self.beta, self.threshold)


class Hardtanh(Module):
    """`F.hardtanh` as a layer."""

    def __init__(self, min_val: float = -1, max_val: float = 1) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: TensorLike) -> Tensor:
        return F.hardtanh(x, self.min_val, self.max_val)


class GLU(Module):
    """`F.glu` as a layer."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: TensorLike) -> Tensor:
        return F.glu(x, self.axis)


class Softmax(Module):
    """`F.softmax` as a layer."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: TensorLike) -> Tensor:
        return F.softmax(x, self.axis)


class LogSoftmax(Module):
    """`F.log_softmax` as a layer."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: TensorLike) -> Tensor:
        return F.log_softmax(x, self.axis)


class PReLU(Module):
    """`F.prelu`, with one learned slope or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.weight = Parameter(np.full(as_count("PReLU", "num_parameters", num_parameters), init, np.float32))

    def forward(self, x: TensorLike) -> Tensor:
        return F.prelu(x, self.weight)
