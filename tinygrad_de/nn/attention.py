"""Multi-head attention."""

from __future__ import annotations

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.creation import zeros
from tinygrad_de.arrays.joining import split
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.nn import functional as F
from tinygrad_de.nn import init
from tinygrad_de.nn.dense import Linear
from tinygrad_de.nn.functional.arguments import check_fraction, check_shape
from tinygrad_de.nn.functional.attention import attention_weights
from tinygrad_de.nn.module import Module, Parameter

__all__ = ["MultiheadAttention"]

_NAME = "MultiheadAttention"


def _projection(outputs: int, inputs: int) -> Parameter:
    return Parameter(init.xavier_uniform_(zeros((outputs, inputs))))


class MultiheadAttention(Module):
    """Attention with `num_heads` heads on (length, batch, features), on (batch, length, features) if `batch_first`.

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
    ) -> None:
        if as_count(_NAME, "embed_dim", embed_dim) % as_count(_NAME, "num_heads", num_heads):
            raise ValueError(f"{_NAME}: num_heads={num_heads} must divide embed_dim={embed_dim}")
        check_fraction(_NAME, "dropout", dropout)
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first
        self.kdim = embed_dim if kdim is None else as_count(_NAME, "kdim", kdim)
        self.vdim = embed_dim if vdim is None else as_count(_NAME, "vdim", vdim)
        if self.kdim == self.vdim == embed_dim:
            self.in_proj_weight = _projection(3 * embed_dim, embed_dim)
        else:
            self.q_proj_weight = _projection(embed_dim, embed_dim)
            self.k_proj_weight = _projection(embed_dim, self.kdim)
            self.v_proj_weight = _projection(embed_dim, self.vdim)
        self.in_proj_bias = Parameter(np.zeros(3 * embed_dim, np.float32)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def _heads(self, inputs: list[Tensor]) -> list[Tensor]:
        """Project query, key and value, each to (batch, heads, length, features of a head)."""
        packed = self.kdim == self.vdim == self.embed_dim
        weights = (
            split(self.in_proj_weight, 3) if packed else [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        )
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        heads = (self.num_heads, self.embed_dim // self.num_heads)
        return [
            F.linear(x, w, b).reshape(x.shape[:2] + heads).swapaxes(1, 2) for x, w, b in zip(inputs, weights, biases)
        ]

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
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the attention weights (batch, L, S) or, unaveraged, (batch, heads, L, S).

        `key_padding_mask` is (batch, S), and `attn_mask` is (L, S) or (batch x heads, L, S). As in PyTorch's layer,
        True *forbids* attention, and floats are added to the scores. `is_causal` needs no mask.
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
        masks = []
        if key_padding_mask is not None:
            mask = as_tensor(key_padding_mask)
            check_shape(_NAME, "key_padding_mask", mask.shape, (batch,) * batched + source)
            masks.append(mask.reshape((batch, 1, 1, *source)))
        if attn_mask is not None:
            mask = as_tensor(attn_mask)
            check_shape(_NAME, "attn_mask", mask.shape, (batch * self.num_heads,) * (mask.ndim == 3) + length + source)
            masks.append(mask.reshape((batch, self.num_heads, *length, *source)) if mask.ndim == 3 else mask)
        queries, keys, values = self._heads(inputs)
        weights = attention_weights(queries, keys, [~m if m.dtype.kind == "b" else m for m in masks], is_causal, None)
        if self.dropout:
            weights = F.dropout(weights, self.dropout, self.training)
        output = self.out_proj((weights @ values).swapaxes(1, 2).reshape(expected[0]))
        output = (output if self.batch_first else output.swapaxes(0, 1)) if batched else output[0]
        if not need_weights:
            return output, None
        weights = weights.mean(axis=1) if average_attn_weights else weights
        return output, weights if batched else weights[0]
