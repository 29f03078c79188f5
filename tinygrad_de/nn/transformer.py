"""The transformer of Vaswani and others (2017), with PyTorch's arguments and parameter names.

Inputs are (length, batch, d_model), or (batch, length, d_model) if `batch_first`. Masks are those of
`MultiheadAttention`: True forbids, and floats are added. Each `is_causal` applies the causal mask, with or without
another.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.creation import full
from tinygrad_de.arrays.matrices import triu
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.nn import functional as F
from tinygrad_de.nn import init
from tinygrad_de.nn.attention import KVCache, MultiheadAttention, rewinding
from tinygrad_de.nn.containers import ModuleList
from tinygrad_de.nn.dense import Linear
from tinygrad_de.nn.functional.arguments import one_of
from tinygrad_de.nn.module import Module
from tinygrad_de.nn.normalization import LayerNorm
from tinygrad_de.nn.stateless import Dropout

__all__ = [
    "Transformer", "TransformerDecoder", "TransformerDecoderLayer", "TransformerEncoder", "TransformerEncoderLayer",
]  # fmt: skip

Mask: TypeAlias = "TensorLike | None"
Activation: TypeAlias = str | Callable[[Tensor], Tensor]


class _Layer(Module):
    _reads_memory = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        num_kv_heads: int | None = None,
    ) -> None:
        if not callable(activation):
            one_of(type(self).__name__, "activation, unless it is a function,", activation, ("relu", "gelu"))
        options: dict[str, Any] = {"batch_first": batch_first, "num_kv_heads": num_kv_heads}
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, **options)
        if self._reads_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, bias, **options)
        self.linear1, self.dropout = Linear(d_model, dim_feedforward, bias), Dropout(dropout)
        self.linear2, self.norm_first = Linear(dim_feedforward, d_model, bias), norm_first
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._reads_memory:
            self.norm3, self.dropout3 = LayerNorm(d_model, layer_norm_eps, bias=bias), Dropout(dropout)
        self.activation = activation if callable(activation) else getattr(F, activation)

    def make_cache(self, batch_size: int, max_length: int) -> KVCache:
        """An empty cache for the self-attention."""
        return self.self_attn.make_cache(batch_size, max_length)

    def _residual(self, x: Tensor, norm: Module, dropout: Module, block: Callable[[Tensor], Tensor]) -> Tensor:
        y: Tensor = x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))
        return y

    def _attend_to_self(
        self, x: TensorLike, mask: Mask, padding: Mask, is_causal: bool | None, cache: KVCache | None
    ) -> Tensor:
        def block(y: Tensor) -> Any:
            return self.self_attn(y, y, y, padding, False, mask, is_causal=bool(is_causal), cache=cache)[0]

        return self._residual(as_tensor(x), self.norm1, self.dropout1, block)

    def _feed_forward(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a two-layer network. Each is added to its input, and normalised after or, with
    `norm_first`, before.

    >>> import tinygrad_de as td
    >>> TransformerEncoderLayer(8, nhead=2, dim_feedforward=16)(td.zeros((5, 3, 8))).shape
    (5, 3, 8)
    """

    def forward(
        self,
        src: TensorLike,
        src_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool | None = False,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        x = self._attend_to_self(src, src_mask, src_key_padding_mask, is_causal, cache)
        return self._residual(x, self.norm2, self.dropout2, self._feed_forward)


class TransformerDecoderLayer(_Layer):
    """As `TransformerEncoderLayer`, with attention to the encoder's output, `memory`, between its two parts."""

    _reads_memory = True

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = False,
        memory_is_causal: bool = False,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        if cache is not None and memory_is_causal:
            raise ValueError("TransformerDecoderLayer: with a cache, give the new steps' memory_mask instead")

        def attend_to_memory(y: Tensor) -> Any:
            masks = {"key_padding_mask": memory_key_padding_mask, "attn_mask": memory_mask}
            return self.multihead_attn(y, memory, memory, need_weights=False, is_causal=memory_is_causal, **masks)[0]

        with rewinding(cache):
            x = self._attend_to_self(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal, cache)
            x = self._residual(x, self.norm2, self.dropout2, attend_to_memory)
        return self._residual(x, self.norm3, self.dropout3, self._feed_forward)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.num_layers = as_count(type(self).__name__, "num_layers", num_layers)
        self.layers, self.norm = ModuleList(copy.deepcopy(layer) for _ in range(num_layers)), norm

    def make_cache(self, batch_size: int, max_length: int) -> list[KVCache]:
        """An empty cache for each layer. Pass the list to `forward`, with only the new steps as the input."""
        return [layer.make_cache(batch_size, max_length) for layer in self.layers]

    def _run(self, x: Any, cache: Sequence[KVCache] | None, *args: Any, **kwargs: Any) -> Any:
        if cache is not None and (isinstance(cache, KVCache) or len(cache) != len(self.layers)):
            raise ValueError(f"{type(self).__name__}: each of its layers needs a cache. Use its own .make_cache()")
        with rewinding(*cache or ()):
            for number, layer in enumerate(self.layers):
                x = layer(x, *args, **kwargs) if cache is None else layer(x, *args, **kwargs, cache=cache[number])
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`num_layers` copies of a layer, which start with equal weights, and then `norm`.

    With `is_causal` it is a language model's stack. `enable_nested_tensor` and `mask_check` choose among PyTorch's
    code paths, and have no effect here.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: TensorLike,
        mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool | None = None,
        *,
        cache: Sequence[KVCache] | None = None,
    ) -> Any:
        masks = {"src_mask": mask, "src_key_padding_mask": src_key_padding_mask}
        return self._run(src, cache, is_causal=bool(is_causal), **masks)


class TransformerDecoder(_Stack):
    """`num_layers` copies of a decoder layer, which start with equal weights, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
        *,
        cache: Sequence[KVCache] | None = None,
    ) -> Any:
        return self._run(
            tgt,
            cache,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder, each ending in a `LayerNorm`. Embeddings and positions are left to you.

    >>> import tinygrad_de as td
    >>> model = Transformer(8, 2, num_encoder_layers=1, num_decoder_layers=1, dim_feedforward=16)
    >>> model(td.zeros((5, 3, 8)), td.zeros((4, 3, 8)), tgt_is_causal=True).shape
    (4, 3, 8)
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        options = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias)
        norms = [LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2)]
        if custom_encoder is None:
            custom_encoder = TransformerEncoder(TransformerEncoderLayer(*options), num_encoder_layers, norms[0])
        if custom_decoder is None:
            custom_decoder = TransformerDecoder(TransformerDecoderLayer(*options), num_decoder_layers, norms[1])
        self.encoder, self.decoder = custom_encoder, custom_decoder
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: TensorLike,
        tgt: TensorLike,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: str = "cpu", dtype: Any = "float32") -> Tensor:
        """The causal mask as floats: -inf above the diagonal, and 0 elsewhere."""
        return triu(full((sz, sz), -math.inf, dtype=dtype, device=device), 1)
