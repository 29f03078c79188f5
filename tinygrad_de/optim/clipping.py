"""Limits on the size of gradients. They read no data, so they work inside a jitted step."""

import functools
import math
from collections.abc import Iterable

from tinygrad_de.arrays.elementwise import add, clip, maximum, minimum, sqrt, where
from tinygrad_de.arrays.gradients import assign_grad, gradient_cell
from tinygrad_de.engine.dispatch import scalar
from tinygrad_de.engine.dtypes import FLOAT64
from tinygrad_de.engine.tensor import Tensor, read, wrap
from tinygrad_de.engine.tracing import StandIn
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.optim.groups import checked_number, distinct_tensors


def _gradients(
    operation: str, parameters: Tensor | Iterable[Tensor], name: str, limit: float
) -> tuple[list[Tensor], list[Tensor], bool]:
    """The parameters that have gradients, those, and whether none lacks one that could have it."""
    if not isinstance(limit, Tensor | StandIn) and limit != math.inf:
        checked_number(operation, name, limit)
    owners, grads, is_complete = [], [], True
    for tensor in distinct_tensors(operation, parameters):
        cell = gradient_cell(tensor)
        value = None if cell is None else read(cell)
        if value is None:
            is_complete = is_complete and not tensor.requires_grad
        elif value.size:
            owners.append(tensor)
            grads.append(wrap(value))
    return owners, grads, is_complete


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
    """Scale all gradients by min(1, max_norm / (norm + 1e-6)), and return the norm that they had together.

    >>> w = Tensor([0.0, 0.0], requires_grad=True)
    >>> w.grad = [30.0, 40.0]
    >>> clip_grad_norm_([w], 5.0).item(), w.grad.tolist()
    (50.0, [3.0, 4.0])
    """
    owners, grads, is_complete = _gradients("clip_grad_norm_", parameters, "max_norm", max_norm)
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm_: norm_type must be above 0, such as 2 or math.inf, got {norm_type!r}")
    if not grads:
        return Tensor(0.0)
    # Where some are missing, as in a mixture of experts, each step may have others, and would need a new plan.
    clipped = _clipped_natively if is_complete and sum(grad.size for grad in grads) >= MANY_OPS else _clipped
    norm, results = clipped(grads, max_norm if isinstance(max_norm, Tensor) else scalar(max_norm, FLOAT64), norm_type)
    for owner, result in zip(owners, results):
        assign_grad(owner, result)
    return norm.astype(grads[0].dtype)


def _clipped(given: list[Tensor], max_norm: Tensor, norm_type: float) -> tuple[Tensor, list[Tensor]]:
    # In float64, because the gradients that most need clipping are those whose squares overflow float32.
    grads, device, unit = [grad.astype(FLOAT64) for grad in given], given[0].device, None
    if norm_type != 2 or any(grad.dtype == FLOAT64 for grad in given):  # Their powers may overflow float64 too.
        largest = functools.reduce(maximum, [abs(grad).max().to(device) for grad in grads])
        unit = where((largest > 0) & (largest < math.inf), largest, 1)
        grads = [grad / unit.to(grad.device) for grad in grads]
    if norm_type == math.inf:
        norm = largest
    else:
        sums = [(grad * grad if norm_type == 2 else abs(grad) ** norm_type).sum().to(device) for grad in grads]
        total = functools.reduce(add, sums)
        norm = sqrt(total) if norm_type == 2 else total ** (1 / norm_type)
        norm = norm if unit is None else norm * unit
    factor = minimum(max_norm / (norm + 1e-6), 1)
    return norm, [grad * factor.astype(grad.dtype).to(grad.device) for grad in given]


_clipped_natively = native()(_clipped)


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Bring each element of each gradient into -clip_value..clip_value.

    >>> w = Tensor([0.0, 0.0], requires_grad=True)
    >>> w.grad = [-3.0, 0.5]
    >>> clip_grad_value_([w], 1.0)
    >>> w.grad.tolist()
    [-1.0, 0.5]
    """
    owners, grads, _ = _gradients("clip_grad_value_", parameters, "clip_value", clip_value)
    for owner, grad in zip(owners, grads):
        assign_grad(owner, clip(grad, -clip_value, clip_value))
