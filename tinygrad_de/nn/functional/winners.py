"""Where max pooling finds its values. An index counts the cells of one channel."""

import math
from collections.abc import Sequence

import numpy as np

from tinygrad_de.arrays.arguments import replaced
from tinygrad_de.arrays.creation import arange
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.indexing import take_along_axis
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.nn.functional.padding import Widths, adaptive_spans, pad_last
from tinygrad_de.ops import Shape
from tinygrad_de.ops.movement import WINDOWS

_NO_CELL = 2**62


def _flat(x: Tensor, rank: int) -> Tensor:
    return x.reshape((*x.shape[:-rank], math.prod(x.shape[-rank:])))


def _first_largest(values: Tensor, cells: Tensor, rank: int) -> Tensor:
    """Of windows on the last `rank` axes, the least cell number among those that hold the maximum or NaN."""
    taps = tuple(range(-rank, 0))
    winners = (values == values.max(axis=taps, keepdims=True)) | (values != values)
    return where(winners, cells, _NO_CELL).min(axis=taps)


@native(MANY_OPS)
def window_indices(x: Tensor, widths: Widths, windows: dict[str, Shape]) -> Tensor:
    rank = len(widths)
    numbers = arange(math.prod(x.shape[-rank:]), device=x.device).reshape(x.shape[-rank:])
    values = apply(WINDOWS, pad_last(x, widths, value=-math.inf), **windows)
    return _first_largest(values, apply(WINDOWS, pad_last(numbers, widths, value=_NO_CELL), **windows), rank)


def adaptive_indices(x: Tensor, output_size: Sequence[int]) -> Tensor:
    rank, cells = len(output_size), np.zeros((), np.int64)
    for axis, (extent, count) in enumerate(zip(x.shape[-rank:], output_size)):
        starts, ends = adaptive_spans(extent, count)
        taps = np.minimum(starts + np.arange((ends - starts).max()), ends - 1)  # A short window repeats its last cell.
        shape = replaced((1,) * rank, axis, count) + replaced((1,) * rank, axis, -1)
        cells = cells * extent + taps.reshape(shape)
    numbers = Tensor(cells, device=x.device)
    return _first_largest(_flat(x, rank)[..., numbers], numbers, rank)


@native(MANY_OPS)
def with_values(x: Tensor, indices: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Read through the indices, so that at a tie the gradient goes to the cell that they name."""
    return take_along_axis(_flat(x, rank), _flat(indices, rank), -1).reshape(indices.shape), indices
