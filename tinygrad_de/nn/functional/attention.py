"""Scaled dot-product attention."""

from __future__ import annotations

import math

import numpy as np

from tinygrad_de.arrays.arguments import fits
from tinygrad_de.arrays.creation import arange, iota
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import WINDOWED, as_input, native
from tinygrad_de.native.rounding import resized, rounded
from tinygrad_de.nn.functional.activations import softmax, softmax_parts
from tinygrad_de.nn.functional.arguments import floats
from tinygrad_de.nn.functional.dropouts import dropout
from tinygrad_de.ops import Shape
from tinygrad_de.programs.sizes import is_for_any_size
from tinygrad_de.transforms import checkpoint

__all__ = ["scaled_dot_product_attention"]

_ROWS = 64
"""A block of queries is a multiple of this, which fills whole vectors on every processor."""
_STAIRS = 8
"""Causal blocks see up to this many different numbers of keys."""
_LARGEST_BLOCK = 1 << 22
_MOST_KEPT = 1 << 23
"""With more scores than this, the backward pass computes them again, and memory grows only with the length."""


def _product(a: Tensor, b: Tensor, grouped: bool) -> Tensor:
    """a @ b. If `grouped`, each head of b (axis -3) serves several neighbouring heads of a, and is not repeated."""
    if not grouped or a.shape[-3] == b.shape[-3]:
        return a @ b
    heads, rows, groups = a.shape[-3], a.shape[-2], b.shape[-3]
    product = a.reshape((*a.shape[:-3], groups, heads // groups * rows, a.shape[-1])) @ b
    return product.reshape((*product.shape[:-3], heads, rows, b.shape[-1]))


def _scores(scaled: Tensor, key: Tensor, masks: list[Tensor], grouped: bool) -> Tensor:
    scores = _product(scaled, key.swapaxes(-1, -2), grouped)
    for mask in masks:
        scores = where(mask, scores, -math.inf) if mask.dtype.kind == "b" else scores + mask.astype(scores.dtype)
    return scores


def _check_masks(query: Tensor, key: Tensor, masks: list[Tensor], grouped: bool) -> Shape:
    """Returns the shape of the scores."""
    lead = (*key.shape[:-3], 1) if grouped else key.shape[:-2]
    try:
        shape = (*np.broadcast_shapes(query.shape[:-2], lead), query.shape[-2], key.shape[-2])
    except ValueError:
        raise ValueError(
            f"attention: the first axes of query {query.shape} and key {key.shape} do not broadcast"
        ) from None
    for mask in masks:
        if mask.dtype.kind not in "bf" or not fits(mask.shape, shape):
            raise ValueError(
                f"attention: a mask is {mask.dtype} of shape {mask.shape}, but must be bool or floating, "
                f"and broadcast to the scores' shape {shape}"
            )
    return shape


def _block(
    scaled: Tensor, key: Tensor, value: Tensor, masks: list[Tensor], steps: Tensor | None, drop: float, grouped: bool
) -> Tensor:
    """The output for some queries. If they are causal, `steps` are their positions."""
    if steps is not None:
        masks = [*masks, iota(key.shape[-2], steps.device, steps.dtype) <= steps[:, None]]
    exponentials, total = softmax_parts("attention", _scores(scaled, key, masks, grouped), -1)
    return _product(dropout(exponentials, drop), value, grouped) / total


def _part(mask: Tensor, rows: slice, columns: slice) -> Tensor:
    mask = mask.reshape((1,) * (2 - mask.ndim) + mask.shape)
    return mask[..., rows if mask.shape[-2] > 1 else slice(None), columns]


@native(WINDOWED)
def _in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    dropout_p: float,
    is_causal: bool,
    scale: float | Tensor,
    grouped: bool,
) -> Tensor:
    """Long sequences go in blocks of queries, and a causal block skips the keys that none of its queries sees."""
    *lead, length, keys = _check_masks(query, key, masks, grouped)
    scaled, scores = query * scale, math.prod(lead) * length * keys
    steps = Tensor(np.arange(length, dtype=np.int32), device=query.device) if is_causal else None
    wanted = max(scores // _LARGEST_BLOCK, _STAIRS if is_causal else 1)
    rows = _ROWS * math.ceil(length / wanted / _ROWS)
    if rows >= length or length < 6 * _ROWS or is_for_any_size():
        return _block(scaled, key, value, masks, steps, dropout_p, grouped)
    block = checkpoint(_block) if scores > _MOST_KEPT else _block
    stair = rows * math.ceil(length / _STAIRS / rows)  # Few distinct lengths make few kernels to compile.
    outputs = []
    for start in range(0, length, rows):
        own, seen = slice(start, start + rows), slice((start // stair + 1) * stair if is_causal else None)
        inputs = scaled[..., own, :], key[..., seen, :], value[..., seen, :], [_part(x, own, seen) for x in masks]
        outputs.append(block(*inputs, None if steps is None else steps[own], dropout_p, grouped))
    return concatenate(outputs, axis=-2)


def _at_round_lengths(
    query: Tensor, key: Tensor, value: Tensor, masks: list[Tensor], is_causal: bool
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """More queries and keys, which no real query sees."""
    length, keys = query.shape[-2], key.shape[-2]
    more_queries, more_keys = rounded(length, query, WINDOWED), rounded(keys, query, WINDOWED)
    for axis, count in ((-2, more_queries), (-1, more_keys)):
        masks = [resized(x, axis, count) if x.ndim >= -axis and x.shape[axis] != 1 else x for x in masks]
    if more_keys > keys and not (is_causal and length <= keys):
        masks.append(arange(more_keys) < keys)
    return resized(query, -2, more_queries), resized(key, -2, more_keys), resized(value, -2, more_keys), masks


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the weights if needed. A bool mask is True where attention is allowed; another is added."""
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else as_input(scale, query)
    if not need_weights:
        length = query.shape[-2]
        if not dropout_p:
            _check_masks(query, key, masks, grouped)
            query, key, value, masks = _at_round_lengths(query, key, value, masks, is_causal)
        return resized(_in_blocks(query, key, value, masks, dropout_p, is_causal, factor, grouped), -2, length), None
    rows, columns = (arange(size, device=query.device) for size in _check_masks(query, key, masks, grouped)[-2:])
    masks = [*masks, columns <= rows[:, None]] if is_causal else masks
    weights = dropout(softmax(_scores(query * factor, key, masks, grouped)), dropout_p)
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
