"""The derivatives of the decompositions. `grad` maps the position of each result that was used to its gradient."""

import math
from collections.abc import Sequence
from typing import Any

from tinygrad_de.arrays.conversion import detach
from tinygrad_de.arrays.creation import eye, zeros_like
from tinygrad_de.arrays.elementwise import absolute, where
from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.arrays.linalg.solving import solve_triangular
from tinygrad_de.arrays.linalg.ties import epsilon, in_own_basis, pairs, without_derivative
from tinygrad_de.arrays.matrices import tril
from tinygrad_de.engine.dispatch import pick
from tinygrad_de.engine.tensor import Tensor


def _largest(x: Tensor) -> Tensor:
    return absolute(detach(x)).max((-2, -1), keepdims=True)


def _leading(basis: Tensor, grad: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """The first columns of an orthogonal matrix, and their gradient with that of the other columns added.

    The others follow the first only as a subspace. A function that also depends on the basis that LAPACK chose for
    that subspace has no derivative, and gets NaN.
    """
    kept = basis[..., :count]
    if grad is None:
        return kept, zeros_like(kept)
    if basis.shape[-1] == count:
        return basis, grad
    spare, pull = basis[..., count:], grad[..., count:]
    coupling = spare.mT @ pull
    arbitrary = _largest(coupling - coupling.mT) > math.sqrt(epsilon(basis)) * _largest(pull)
    return kept, (grad[..., :count] - spare @ (pull.mT @ kept)) * where(arbitrary, math.nan, 1)


def eigh_rule(
    grad: dict[int, Tensor], output: Tensor, inputs: Sequence[Tensor], *_: Any, irregular: bool, **__: Any
) -> list[Tensor]:
    """It holds for symmetric changes."""
    values, vectors = pick(output, 0), pick(output, 1)
    if not vectors.size:
        return [zeros_like(inputs[0])]
    if 1 not in grad:
        return [(vectors * grad[0][..., None, :]) @ vectors.mT]
    middle = in_own_basis(values, grad.get(0), vectors.mT @ grad[1], without_derivative(grad[1]), irregular)
    return [vectors @ middle @ vectors.mT]


def svd_rule(
    grad: dict[int, Tensor], output: Tensor, inputs: Sequence[Tensor], *_: Any, irregular: bool, **__: Any
) -> list[Tensor]:
    values, slopes = pick(output, 1), grad.get(1)
    if not values.size:
        return [zeros_like(inputs[0])]
    if grad.keys() == {1}:
        count = values.shape[-1]
        return [(pick(output, 0)[..., :count] * grad[1][..., None, :]) @ pick(output, 2)[..., :count, :]]
    u, u_grad = _leading(pick(output, 0), grad.get(0), values.shape[-1])
    v, v_grad = _leading(pick(output, 2).mT, grad[2].mT if 2 in grad else None, values.shape[-1])
    left, right, zero = u.mT @ u_grad, v.mT @ v_grad, without_derivative(u_grad, v_grad)
    # A value of exactly 0 that nothing depends on adds nothing, where the quotients would be 0/0.
    unused = values == 0 if slopes is None else (values == 0) & (slopes == 0) & irregular
    (own, other), (first, second), opposed = pairs(values), pairs(unused), left - right
    twist, on_diagonal = (opposed - opposed.mT) / 2, eye(values.shape[-1], dtype=bool, device=values.device)
    twist = where(on_diagonal, 0, where(first & second & (twist == 0), zero, twist / (own + other)))
    result = u @ (in_own_basis(values, slopes, left + right, zero, irregular) + twist)
    if u.shape[-2] > v.shape[-2]:
        outside = u_grad - u @ left
        result = result + where(second & (outside == 0), zero, outside / other)
    result = result @ v.mT
    if u.shape[-2] < v.shape[-2]:
        outside = v_grad - v @ right
        result = result + u @ where(second & (outside == 0), zero, outside / other).mT
    return [result]


def qr_rule(grad: dict[int, Tensor], output: Tensor, inputs: Sequence[Tensor], *_: Any, **__: Any) -> list[Tensor]:
    """A wide matrix is a square one, which decides Q, and further columns B, which give further columns QᵀB of R."""
    a, count = inputs[0], min(inputs[0].shape[-2:])
    if not a.size:
        return [zeros_like(a)]
    q, q_grad = _leading(pick(output, 0), grad.get(0), count)
    r = pick(output, 1)[..., :count, :]
    r_grad = grad[1][..., :count, :] if 1 in grad else zeros_like(r)
    further = []
    if a.shape[-1] > count:
        q_grad, further = q_grad + a[..., count:] @ r_grad[..., count:].mT, [q @ r_grad[..., count:]]
        r, r_grad = r[..., :count], r_grad[..., :count]
    middle = r @ r_grad.mT - q_grad.mT @ q
    square = solve_triangular(r, (q_grad + q @ (tril(middle) + tril(middle, -1).mT)).mT).mT
    return [concatenate([square, *further], -1) if further else square]


def pinv_rule(m: Any, g: Any, p: Any, a: Any, **_: Any) -> Any:
    """Golub and Pereyra's formula at a constant rank, in an order that forms no square of the longer side."""
    if a.shape[-2] < a.shape[-1]:
        return pinv_rule(m, g.mT, p.mT, a.mT).mT
    inner, rows = g @ p.mT, p.mT @ (p @ g.mT)
    columns = g.mT @ (p @ p.mT)
    return columns - a @ (p @ columns) + rows - rows @ (p @ a) - p.mT @ inner
