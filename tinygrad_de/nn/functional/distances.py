"""How far apart, or how alike, vectors are. Where a distance is 0, so is its gradient."""

from __future__ import annotations

import math

import numpy as np

from tinygrad_de.arrays.arguments import as_axis, replaced
from tinygrad_de.arrays.elementwise import sqrt, where
from tinygrad_de.arrays.linalg import norm
from tinygrad_de.arrays.products import einsum
from tinygrad_de.arrays.shaping import broadcast_to, moveaxis
from tinygrad_de.engine.dispatch import check_broadcast
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64
from tinygrad_de.engine.modes import composite, current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_PASSES, MANY_STEPS, native
from tinygrad_de.nn.functional.arguments import check_shape, floats
from tinygrad_de.nn.functional.connections import linear
from tinygrad_de.nn.functional.normalization import normalize
from tinygrad_de.nn.functional.padding import pad_last
from tinygrad_de.transforms import checkpoint, scan

__all__ = ["bilinear", "cdist", "cosine_similarity", "pairwise_distance"]

_BLOCK = 2**19
"""The most differences that `cdist` holds at once, unless one row has more."""
_FEW_FEATURES = 8
"""Up to this many, differences are as fast as a matrix product."""


@composite
@native(MANY_STEPS)
def cosine_similarity(x1: TensorLike, x2: TensorLike, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """x1 · x2 / (max(|x1|, eps) max(|x2|, eps)) along `axis`. The inputs broadcast.

    >>> cosine_similarity([[2.0, 0.0], [0.0, 3.0]], [[1.0, 0.0]])
    Tensor([1., 0.])
    """
    pair = floats(x1, x2)
    check_broadcast("cosine_similarity", *pair)
    shape = np.broadcast_shapes(*[x.shape for x in pair])
    axis = as_axis(axis, len(shape), "cosine_similarity")
    units = []
    for x in pair:
        if x.shape != shape:
            x = broadcast_to(x, replaced((1,) * (len(shape) - x.ndim) + x.shape, axis, shape[axis]))
        units.append(normalize(x, 2, axis, eps))
    if units[0].shape == units[1].shape:
        return (units[0] * units[1]).sum(axis=axis)
    # Comparing all pairs is a matrix product, which never holds the broadcast shape.
    return einsum("...i,...i->...", *[moveaxis(unit, axis, -1) for unit in units])


@composite
@native(MANY_PASSES)
def pairwise_distance(
    x1: TensorLike, x2: TensorLike, p: float = 2.0, eps: float = 1e-6, keepdims: bool = False
) -> Tensor:
    """The p-norm of x1 - x2 + eps along the last axis. The inputs broadcast.

    >>> pairwise_distance([[3.0, 4.0]], [[0.0, 0.0]], eps=0)
    Tensor([5.])
    """
    x1, x2 = floats(x1, x2)
    check_broadcast("pairwise_distance", x1, x2)
    return norm(x1 - x2 + eps, p, -1, keepdims)


@native(MANY_STEPS)
def _by_differences(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    """Blocks of rows take turns, so that the differences of all pairs are never held at once."""

    def distances(block: Tensor) -> Tensor:
        return norm(block[..., :, None, :] - x2[..., None, :, :], p, -1)

    rows, features = x1.shape[-2:]
    for_each_row = math.prod(np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])) * x2.shape[-2] * features
    # Compiled code stores no differences that it reads only once. Without blocks, an exported model suits any batch.
    mode, one_pass = current_mode(), p in (0, 1, math.inf) or (p == 2 and x1.dtype == FLOAT32)
    if rows * for_each_row <= _BLOCK or (one_pass and mode.trace is not None and not mode.recording):
        return distances(x1)
    height = max(_BLOCK // for_each_row, 1)
    blocks = pad_last(x1, ((0, -rows % height), (0, 0))).reshape((*x1.shape[:-2], -1, height, features))
    # A traced loop computes its body again for the gradient by itself. A Python loop would keep every block.
    body = checkpoint(distances) if mode.trace is None else distances
    _, found = scan(lambda _, block: (None, body(block)), None, moveaxis(blocks, -3, 0))
    return moveaxis(found, 0, -3).reshape((*found.shape[1:-2], -1, x2.shape[-2]))[..., :rows, :]


@native(MANY_STEPS)
def _by_product(x1: Tensor, x2: Tensor) -> Tensor:
    """|a|² + |b|² - 2 a · b cancels for close points, so float32 points go through it in float64."""
    a, b = x1.astype(FLOAT64), x2.astype(FLOAT64)
    sizes = (a * a).sum(axis=-1)[..., :, None] + (b * b).sum(axis=-1)[..., None, :]
    squares = sizes - (2 * a) @ b.swapaxes(-1, -2)
    equal = squares < sizes * 1e-15
    return where(equal | (sizes == 0), 0, sqrt(where(equal, 1, squares))).astype(FLOAT32)


@composite
def cdist(x1: TensorLike, x2: TensorLike, p: float = 2.0) -> Tensor:
    """The p-norm distance from each row of x1 (..., P, D) to each row of x2 (..., R, D), as (..., P, R).

    >>> cdist([[0.0, 0.0], [3.0, 4.0]], [[3.0, 4.0]])
    Tensor([[5.],
            [0.]])
    """
    x1, x2 = floats(x1, x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"cdist: the inputs have shapes {x1.shape} and {x2.shape}, not (..., P, D) and (..., R, D)")
    if any(m != n and 1 not in (m, n) for m, n in zip(x1.shape[-3::-1], x2.shape[-3::-1])):
        raise ValueError(f"cdist: the leading axes of shapes {x1.shape} and {x2.shape} do not broadcast")
    if not p >= 0:
        raise ValueError(f"cdist: p must be from 0 to {math.inf}, got {p}")
    if p == 2 and x1.dtype == FLOAT32 and x1.shape[-1] > _FEW_FEATURES:
        return _by_product(x1, x2)
    return _by_differences(x1, x2, p)


@composite
def bilinear(x1: TensorLike, x2: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """y[..., o] = Σ x1[..., i] weight[o, i, j] x2[..., j] + bias[o]: a learned similarity for each output o.

    >>> bilinear([1.0, 2.0], [3.0], [[[1.0], [10.0]]])
    Tensor([63.])
    """
    x1, x2, weight = floats(x1, x2, weight)
    if weight.ndim != 3 or x1.shape[:-1] != x2.shape[:-1] or x1.shape[-1:] + x2.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"bilinear: x1, x2 and the weight have shapes {x1.shape}, {x2.shape} and {weight.shape}, "
            "but must be (..., in1), (..., in2) and (out, in1, in2), with equal leading axes"
        )
    outputs, first, second = weight.shape
    partial = linear(x2, weight.reshape((outputs * first, second))).reshape((*x1.shape[:-1], outputs, first))
    y = (partial * x1[..., None, :]).sum(axis=-1)
    if bias is None:
        return y
    bias = as_tensor(bias)
    check_shape("bilinear", "the bias", bias.shape, (outputs,))
    return y + bias
