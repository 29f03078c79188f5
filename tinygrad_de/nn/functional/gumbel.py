"""Random choices that gradients pass through."""

import numpy as np

from tinygrad_de.arrays.arguments import as_axis
from tinygrad_de.arrays.conversion import as_float, detach
from tinygrad_de.arrays.creation import positions
from tinygrad_de.arrays.elementwise import log, maximum
from tinygrad_de.arrays.random import rand
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.nn.functional.activations import softmax

__all__ = ["gumbel_softmax"]


@composite
def gumbel_softmax(logits: TensorLike, tau: TensorLike = 1, hard: bool = False, *, axis: int = -1) -> Tensor:
    """softmax((logits + Gumbel noise) / tau): a draw from softmax(logits) that is nearly one-hot for a small `tau`.

    With `hard` the value is exactly one-hot, and the gradient is still that of the soft draw.

    >>> gumbel_softmax([0.0, 99.0], hard=True)
    Tensor([0., 1.])
    """
    logits = as_float(logits)
    axis = as_axis(axis, logits.ndim, "gumbel_softmax")
    if isinstance(tau, int | float) and not tau > 0:
        raise ValueError(f"gumbel_softmax: the temperature tau must be positive, got {tau}")
    unit = maximum(rand(logits.shape, dtype=logits.dtype, device=logits.device), np.finfo(logits.dtype).eps / 4)
    noisy = logits - log(-log(unit))
    soft = softmax(noisy / tau, axis)
    return (positions(soft, axis) == noisy.argmax(axis, keepdims=True)) + (soft - detach(soft)) if hard else soft
