"""Batches of sequences whose lengths differ. There are no packed sequences: pad, and give the layer `lengths=`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tinygrad_de.arrays.joining import stack
from tinygrad_de.arrays.padding import pad
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.nn.functional.arguments import one_of

__all__ = ["pad_sequence"]


def pad_sequence(
    sequences: Iterable[TensorLike], batch_first: bool = False, padding_value: float = 0, padding_side: str = "right"
) -> Tensor:
    """Sequences (length, ...) padded to the longest, as (longest, batch, ...) or (batch, longest, ...).

    >>> pad_sequence([[1, 2], [3]], batch_first=True)
    Tensor([[1, 2],
            [3, 0]])
    """
    one_of("pad_sequence", "padding_side", padding_side, ("right", "left"))
    tensors = [as_tensor(sequence) for sequence in sequences]
    if not all(x.ndim for x in tensors) or len({x.shape[1:] for x in tensors}) != 1:
        shapes = sorted({x.shape for x in tensors})
        raise ValueError(f"pad_sequence: needs sequences that differ only in their first axis, got shapes {shapes}")
    longest, rows = max(map(len, tensors)), []
    for x in tensors:
        widths = (0, longest - len(x)) if padding_side == "right" else (longest - len(x), 0)
        rows.append(pad(x, [widths, *[(0, 0)] * (x.ndim - 1)], constant_values=padding_value))
    return stack(rows, axis=0 if batch_first else 1)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        hint = ". Give the padded batch to the layer, as in lstm(x, lengths=lengths)" if "pack" in name.lower() else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
