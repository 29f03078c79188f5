"""Negative log-likelihoods of measurements and of counts. `reduction` is "mean", "sum" or "none"."""

import math

from tinygrad_de.arrays.arguments import fits
from tinygrad_de.arrays.elementwise import exp, log, where
from tinygrad_de.arrays.operands import require
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native import MANY_STEPS, native
from tinygrad_de.nn.functional.arguments import floats
from tinygrad_de.nn.functional.reducing import reduced, with_target

__all__ = ["gaussian_nll_loss", "poisson_nll_loss"]

_LOG_TWO_PI = math.log(2 * math.pi)


@composite
@native(MANY_STEPS)
def gaussian_nll_loss(
    x: TensorLike, target: TensorLike, var: TensorLike, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """(log var + (x - target)² / var) / 2, for predicted means x. `full` adds the constant log(2π) / 2.

    `var` is a number, or has the shape of x, with axes of size 1 where it is shared, or without the last axis.
    A variance below `eps` counts as `eps`, and still gets that point's gradient, so that it can grow again.

    >>> gaussian_nll_loss([0.0], [2.0], [1.0])
    Tensor(2.)
    """
    name = "gaussian_nll_loss"
    x, target, var = floats(*with_target(name, x, target), var)
    if var.ndim and var.shape == x.shape[:-1]:
        var = var[..., None]
    if var.ndim not in (0, x.ndim) or not fits(var.shape, x.shape):
        raise ValueError(
            f"{name}: var has shape {var.shape}, but must have the input's shape {x.shape}, "
            "with 1 for an axis that shares it"
        )
    require(~(var < 0), f"{name}: a variance is negative. Pass the network's output through F.softplus or td.exp")
    var = where(var < eps, var - var.detach() + eps, var)
    error = x - target
    losses = (log(var) + error * error / var) / 2
    return reduced(name, losses + _LOG_TWO_PI / 2 if full else losses, reduction)


@composite
@native(MANY_STEPS)
def poisson_nll_loss(
    x: TensorLike,
    target: TensorLike,
    log_input: bool = True,
    full: bool = False,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """exp(x) - target x for log-rates x or, without `log_input`, x - target log(x + eps) for rates.

    `full` adds Stirling's approximation of log(target!) where the target is above 1.

    >>> poisson_nll_loss([0.0], [3.0])
    Tensor(1.)
    """
    x, target = with_target("poisson_nll_loss", x, target)
    rate, log_rate = (exp(x), x) if log_input else (x, log(x + eps))
    losses = rate - target * where((target == 0) & (log_rate == -math.inf), 0, log_rate)
    if full:
        losses = losses + where(target > 1, (target + 0.5) * log(target) - target + _LOG_TWO_PI / 2, 0)
    return reduced("poisson_nll_loss", losses, reduction)
