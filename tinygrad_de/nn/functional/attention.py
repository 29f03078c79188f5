"""Scaled dot-product attention."""

from __future__ import annotations

import math

from tinygrad_de.arrays.arguments import fits
from tinygrad_de.arrays.creation import arange
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.nn.functional.activations import softmax
from tinygrad_de.nn.functional.arguments import floats
from tinygrad_de.nn.functional.dropouts import dropout

__all__ = ["scaled_dot_product_attention"]


def _product(a: Tensor, b: Tensor, grouped: bool) -> Tensor:
    """a @ b. If `grouped`, each head of b (axis -3) serves several neighbouring heads of a, and is not repeated."""
    if not grouped or a.shape[-3] == b.shape[-3]:
        return a @ b
    heads, rows, groups = a.shape[-3], a.shape[-2], b.shape[-3]
    product = a.reshape((*a.shape[:-3], groups, heads // groups * rows, a.shape[-1])) @ b
    return product.reshape((*product.shape[:-3], heads, rows, b.shape[-1]))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the weights. A bool mask is True where attention is allowed, and a floating one is added."""
    scaled = query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    scores = _product(scaled, key.swapaxes(-1, -2), grouped)
    if is_causal:
        rows, columns = (arange(size, device=scores.device) for size in scores.shape[-2:])
        masks = [*masks, columns <= rows[:, None]]
    for mask in masks:
        if mask.dtype.kind not in "bf" or not fits(mask.shape, scores.shape):
            raise ValueError(
                f"attention: a mask is {mask.dtype} of shape {mask.shape}, but must be bool or floating, "
                f"and broadcast to the scores' shape {scores.shape}"
            )
        scores = where(mask, scores, -math.inf) if mask.dtype.kind == "b" else scores + mask.astype(scores.dtype)
    weights = dropout(softmax(scores), dropout_p) if dropout_p else softmax(scores)
    return _product(weights, value, grouped), weights


@composite
def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query keyᵀ / sqrt(E) + mask) value, for query (..., L, E), key (..., S, E) and value (..., S, V).

    A bool mask is True where attention is allowed. A query that may attend to nothing gives zeros. With `enable_gqa`,
    key and value may have fewer heads (axis -3) than query, and each serves a group of its heads.

    >>> scaled_dot_product_attention([[0.0], [0.0]], [[0.0], [0.0]], [[2.0], [4.0]], is_causal=True)
    Tensor([[2.],
            [3.]])
    """
    query, key, value = floats(query, key, value)
    if min(query.ndim, key.ndim, value.ndim) < 2 or (query.shape[-1], value.shape[-2]) != key.shape[:-3:-1]:
        raise ValueError(
            f"scaled_dot_product_attention: query, key and value have shapes {query.shape}, {key.shape} and "
            f"{value.shape}, but must be (..., L, E), (..., S, E) and (..., S, V)"
        )
    grouped = enable_gqa and min(query.ndim, key.ndim, value.ndim) > 2
    if min(query.ndim, key.ndim) > 2 and (heads := query.shape[-3]) > 1:
        shared = [x.shape[-3] for x in (key, value) if x.ndim > 2 and x.shape[-3] not in (1, heads)]
        if any(not (grouped and count and heads % count == 0) for count in shared):
            raise ValueError(
                f"scaled_dot_product_attention: query has {heads} heads on axis -3, but key or value has {shared[0]}. "
                "They must be equal or, with enable_gqa=True, divide the query's"
            )
    masks = [] if attn_mask is None else [as_tensor(attn_mask)]
    return attend(query, key, value, masks, dropout_p, is_causal, scale, grouped and query.shape[-3] > 1)[0]
