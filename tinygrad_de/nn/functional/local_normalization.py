"""Normalisation within one example: of each channel over its cells, or of each cell over nearby channels."""

from __future__ import annotations

import math

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.nn.functional.arguments import check_shape, floats
from tinygrad_de.nn.functional.normalization import batch_norm, group_norm
from tinygrad_de.nn.functional.pooling import avg_pool2d

__all__ = ["instance_norm", "local_response_norm"]


@composite
def instance_norm(
    x: TensorLike,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each example of (batch, channels, ...) over its own cells.

    Running statistics, if given, move by `momentum` towards the batch's average mean and unbiased variance. Without
    `use_input_stats` they are used instead.

    >>> instance_norm([[[1.0, 3.0], [0.0, 10.0]]], eps=0)
    Tensor([[[-1.,  1.],
             [-1.,  1.]]])
    """
    (x,) = floats(x)
    if not use_input_stats:
        if running_mean is None or running_var is None:
            raise ValueError("instance_norm: without use_input_stats it needs running_mean and running_var")
        return batch_norm(x, running_mean, running_var, weight, bias, False, eps=eps)
    if math.prod(x.shape[2:]) < 2:
        raise ValueError(f"instance_norm: the input has shape {x.shape}, but needs more than one cell in each channel")
    for running in (running_mean, running_var):
        if running is not None:
            if not isinstance(running, Tensor):
                raise TypeError("instance_norm: it updates the running statistics, so make them with td.Tensor")
            check_shape("instance_norm", "a running statistic", running.shape, x.shape[1:2])
    y, cells = group_norm(x, x.shape[1], weight, bias, eps), tuple(range(2, x.ndim))
    if running_mean is not None and len(x):
        running_mean.assign(running_mean * (1 - momentum) + x.detach().mean(axis=(0, *cells)) * momentum)
    if running_var is not None and len(x):
        running_var.assign(running_var * (1 - momentum) + x.detach().var(axis=cells, ddof=1).mean(axis=0) * momentum)
    return y


@composite
@native(MANY_OPS)
def local_response_norm(x: TensorLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """x / (k + alpha m)^beta for x (batch, channels, ...), where m is the mean of x² over `size` nearby channels.

    >>> local_response_norm([[[2.0]]], size=1, alpha=1, beta=1, k=0)
    Tensor([[[0.5]]])
    """
    (x,), size = floats(x), as_count("local_response_norm", "size", size)
    if x.ndim < 3:
        raise ValueError(f"local_response_norm: the input has shape {x.shape}, but must be (batch, channels, ...)")
    squares = (x * x).reshape((*x.shape[:2], math.prod(x.shape[2:])))
    means = avg_pool2d(squares, (size, 1), 1, ((size // 2, (size - 1) // 2), 0))
    return x * (k + alpha * means.reshape(x.shape)) ** -beta
