"""Activation layers. The formulas are with the functions in `nn.functional`."""

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.nn import functional as F
from tinygrad_de.nn.families import layer
from tinygrad_de.nn.module import Module, Parameter

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU",
    "LogSigmoid", "LogSoftmax", "Mish", "PReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softmax", "Softplus",
    "Softshrink", "Softsign", "Tanh", "Tanhshrink", "Threshold",
]  # fmt: skip

CELU = layer("CELU", F.celu)
ELU = layer("ELU", F.elu)
GELU = layer("GELU", F.gelu)
GLU = layer("GLU", F.glu)
Hardshrink = layer("Hardshrink", F.hardshrink)
Hardsigmoid = layer("Hardsigmoid", F.hardsigmoid)
Hardswish = layer("Hardswish", F.hardswish)
Hardtanh = layer("Hardtanh", F.hardtanh)
LeakyReLU = layer("LeakyReLU", F.leaky_relu)
LogSigmoid = layer("LogSigmoid", F.logsigmoid)
LogSoftmax = layer("LogSoftmax", F.log_softmax)
Mish = layer("Mish", F.mish)
ReLU = layer("ReLU", F.relu)
ReLU6 = layer("ReLU6", F.relu6)
SELU = layer("SELU", F.selu)
Sigmoid = layer("Sigmoid", F.sigmoid)
SiLU = layer("SiLU", F.silu)
Softmax = layer("Softmax", F.softmax)
Softplus = layer("Softplus", F.softplus)
Softshrink = layer("Softshrink", F.softshrink)
Softsign = layer("Softsign", F.softsign)
Tanh = layer("Tanh", F.tanh)
Tanhshrink = layer("Tanhshrink", F.tanhshrink)
Threshold = layer("Threshold", F.threshold)


class PReLU(Module):
    """`F.prelu`, with one learned slope or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.weight = Parameter(np.full(as_count("PReLU", "num_parameters", num_parameters), init, np.float32))

    def forward(self, x: TensorLike) -> Tensor:
        return F.prelu(x, self.weight)
