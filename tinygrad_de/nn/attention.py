"""Multi-head attention, and the cache that lets it generate one step at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.creation import arange, zeros
from tinygrad_de.arrays.joining import split
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.nn import functional as F
from tinygrad_de.nn import init
from tinygrad_de.nn.dense import Linear
from tinygrad_de.nn.functional.arguments import check_fraction, check_shape
from tinygrad_de.nn.functional.attention import attend
from tinygrad_de.nn.module import Module, Parameter
from tinygrad_de.ops.indexing import CHECK_RANGE

__all__ = ["KVCache", "MultiheadAttention"]

_NAME = "MultiheadAttention"


def _projection(outputs: int, inputs: int) -> Parameter:
    return Parameter(init.xavier_uniform_(zeros((outputs, inputs))))


class KVCache(Module):
    """Room for the keys and values of `max_length` steps, each (batch_size, num_heads, max_length, head_dim).

    Its shapes never change and `length`, the number of steps so far, is a tensor. So one compiled program serves every
    position, and writes in place. It is no part of a `state_dict`.

    >>> cache, step = KVCache(1, 2, 4, 8), np.ones((1, 2, 1, 8), "float32")
    >>> for _ in range(2):
    ...     keys, values, visible = cache.append(step, step)
    >>> keys.shape, visible.tolist()
    ((1, 2, 4, 8), [[True, True, False, False]])
    """

    _unsaved = frozenset({"keys", "values", "length"})

    def __init__(
        self,
        batch_size: int,
        num_heads: int,
        max_length: int,
        head_dim: int,
        *,
        dtype: Any = "float32",
        device: str = "cpu",
    ) -> None:
        sizes = {"batch_size": batch_size, "num_heads": num_heads, "max_length": max_length, "head_dim": head_dim}
        shape = tuple(as_count("KVCache", name, size) for name, size in sizes.items())
        self.max_length = shape[2]
        self.keys, self.values = zeros(shape, dtype=dtype, device=device), zeros(shape, dtype=dtype, device=device)
        self.length = Tensor(0, device=device)

    def append(self, key: TensorLike, value: TensorLike, is_causal: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """Store n more steps. Returns all the keys, all the values, and a mask for `scaled_dot_product_attention`.

        The mask (n, max_length) lets each new step see those up to itself or, without `is_causal`, all that are stored.
        """
        key, value, shape = as_tensor(key), as_tensor(value), self.keys.shape
        if key.ndim != 4 or key.shape != value.shape or key.shape[:2] + key.shape[3:] != shape[:2] + shape[3:]:
            raise ValueError(
                f"KVCache: key and value have shapes {key.shape} and {value.shape}, but this cache takes "
                f"(batch, heads, steps, head_dim) = ({shape[0]}, {shape[1]}, steps, {shape[3]})"
            )
        if key.dtype != self.keys.dtype:
            raise TypeError(f"KVCache: got {key.dtype} keys for a {self.keys.dtype} cache. Convert it with .to(dtype)")
        steps, device = key.shape[2], self.length.device
        what = "KVCache: it is full. Call .reset(), or make one with a larger max_length. The length"
        length = apply(CHECK_RANGE, self.length + steps, low=0, high=self.max_length + 1, what=what)
        start = length - steps
        new = slice(start, start + steps)
        self.keys[:, :, new], self.values[:, :, new] = key, value
        self.length.assign(length)
        last = start + arange(steps, device=device)[:, None] if is_causal else (length - 1).broadcast_to((steps, 1))
        return self.keys, self.values, arange(self.max_length, device=device) <= last

    def reset(self) -> None:
        """Forget every step, to begin another sequence."""
        for tensor in (self.keys, self.values, self.length):
            tensor.assign(0)


@contextmanager
def rewinding(*caches: KVCache | None) -> Iterator[None]:
    """If the block fails, take back the steps that it stored, so that the call can be made again."""
    lengths = [(cache.length, cache.length.copy()) for cache in caches if cache is not None]
    try:
        yield
    except BaseException:
        for length, earlier in lengths:
            length.assign(earlier)
        raise


class MultiheadAttention(Module):
    """Attention with `num_heads` heads on (length, batch, features), on (batch, length, features) if `batch_first`.

    With `num_kv_heads` it is grouped-query attention: keys and values have only that many heads, each shared by a group
    of the query's, and their projections and the cache shrink to match.

    >>> x = np.zeros((5, 2, 8), "float32")
    >>> output, weights = MultiheadAttention(8, num_heads=2)(x, x, x, is_causal=True)
    >>> output.shape, weights.shape
    ((5, 2, 8), (2, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        num_kv_heads: int | None = None,
    ) -> None:
        if as_count(_NAME, "embed_dim", embed_dim) % as_count(_NAME, "num_heads", num_heads):
            raise ValueError(f"{_NAME}: num_heads={num_heads} must divide embed_dim={embed_dim}")
        check_fraction(_NAME, "dropout", dropout)
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first
        self.kdim = embed_dim if kdim is None else as_count(_NAME, "kdim", kdim)
        self.vdim = embed_dim if vdim is None else as_count(_NAME, "vdim", vdim)
        self.num_kv_heads = num_heads if num_kv_heads is None else as_count(_NAME, "num_kv_heads", num_kv_heads)
        if num_heads % self.num_kv_heads:
            raise ValueError(f"{_NAME}: num_kv_heads={num_kv_heads} must divide num_heads={num_heads}")
        shared = embed_dim // num_heads * self.num_kv_heads
        if self.kdim == self.vdim == embed_dim:
            self.in_proj_weight = _projection(embed_dim + 2 * shared, embed_dim)
        else:
            self.q_proj_weight = _projection(embed_dim, embed_dim)
            self.k_proj_weight = _projection(shared, self.kdim)
            self.v_proj_weight = _projection(shared, self.vdim)
        self.in_proj_bias = Parameter(np.zeros(embed_dim + 2 * shared, np.float32)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def make_cache(self, batch_size: int, max_length: int) -> KVCache:
        """An empty cache for `forward`, with this layer's dtype and device."""
        weight, head_dim = self.out_proj.weight, self.embed_dim // self.num_heads
        return KVCache(batch_size, self.num_kv_heads, max_length, head_dim, dtype=weight.dtype, device=weight.device)

    def _heads(self, inputs: list[Tensor], same: bool) -> list[Tensor]:
        """Project query, key and value, each to (batch, heads, length, features of a head)."""
        head_dim, bias = self.embed_dim // self.num_heads, self.in_proj_bias
        cuts = [self.embed_dim, self.embed_dim + self.num_kv_heads * head_dim]
        if same:
            projected = split(F.linear(inputs[0], self.in_proj_weight, bias), cuts, axis=-1)
        else:
            if self.kdim == self.vdim == self.embed_dim:
                weights = split(self.in_proj_weight, cuts)
            else:
                weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
            projected = list(map(F.linear, inputs, weights, [None] * 3 if bias is None else split(bias, cuts)))
        return [x.reshape((*x.shape[:2], x.shape[2] // head_dim, head_dim)).swapaxes(1, 2) for x in projected]

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        cache: KVCache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the attention weights (batch, L, S) or, unaveraged, (batch, heads, L, S).

        `key_padding_mask` is (batch, S), and `attn_mask` is (L, S) or (batch x heads, L, S). As in PyTorch's layer,
        True *forbids* attention, and floats are added to the scores. `is_causal` needs no mask.

        With a `cache`, the inputs are only the new steps, which also attend to those stored by earlier calls. S is then
        the cache's `max_length`.
        """
        given = [as_tensor(x) for x in (query, key, value)]
        batched = given[0].ndim == 3
        inputs = [(x if self.batch_first else x.swapaxes(0, 1)) if x.ndim == 3 else x[None] for x in given]
        batch, length, source = inputs[0].shape[0], inputs[0].shape[1:2], inputs[1].shape[1:2]
        expected = [(batch, *length, self.embed_dim), (batch, *source, self.kdim), (batch, *source, self.vdim)]
        if [x.shape for x in inputs] != expected or {x.ndim for x in given} not in ({2}, {3}):
            raise ValueError(
                f"{_NAME}: query, key and value have shapes {', '.join(str(x.shape) for x in given)}. They must be "
                f"{'(batch, length, features)' if self.batch_first else '(length, batch, features)'} with one batch, "
                f"one length for key and value, and {self.embed_dim}, {self.kdim} and {self.vdim} features"
            )
        if cache is not None:
            if length != source:
                raise ValueError(f"{_NAME}: with a cache, query and key need one length, got {length} and {source}")
            source = (cache.max_length,)
        masks = []
        if key_padding_mask is not None:
            mask = as_tensor(key_padding_mask)
            check_shape(_NAME, "key_padding_mask", mask.shape, (batch, *source) if batched else source)
            masks.append(mask.reshape((batch, 1, 1, *source)))
        if attn_mask is not None:
            mask = as_tensor(attn_mask)
            every_head = (batch * self.num_heads,) if mask.ndim == 3 else ()
            check_shape(_NAME, "attn_mask", mask.shape, every_head + length + source)
            masks.append(mask.reshape((batch, self.num_heads, *length, *source)) if every_head else mask)
        for mask in masks:  # `attend` checks this too, but only after the cache has changed.
            if mask.dtype.kind not in "bf":
                raise TypeError(f"{_NAME}: a mask is {mask.dtype}, but must be bool (True forbids) or floating")
        masks = [~mask if mask.dtype.kind == "b" else mask for mask in masks]
        queries, keys, values = self._heads(inputs, query is key is value)
        if cache is not None:
            keys, values, visible = cache.append(keys, values, is_causal)
            masks, is_causal = [*masks, visible], False
        dropout = self.dropout if self.training else 0
        mixed, weights = attend(queries, keys, values, masks, dropout, is_causal, None, True, need_weights)
        output = self.out_proj(mixed.swapaxes(1, 2).reshape(expected[0]))
        output = (output if self.batch_first else output.swapaxes(0, 1)) if batched else output[0]
        if weights is None:
            return output, None
        weights = weights.mean(axis=1) if average_attn_weights else weights
        return output, weights if batched else weights[0]
