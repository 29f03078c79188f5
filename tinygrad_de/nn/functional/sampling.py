"""Reading an image or a volume between its cells, at coordinates that can be learned."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tinygrad_de.arrays.arguments import as_shape, replaced
from tinygrad_de.arrays.creation import arange
from tinygrad_de.arrays.elementwise import floor, minimum, where
from tinygrad_de.arrays.shaping import moveaxis
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.native import MANY_STEPS, native
from tinygrad_de.nn.functional.activations import hardtanh
from tinygrad_de.nn.functional.arguments import floats, one_of
from tinygrad_de.nn.functional.resizing import cubic_pieces
from tinygrad_de.ops.elementwise import RINT
from tinygrad_de.ops.indexing import GATHER

__all__ = ["affine_grid", "grid_sample"]

_TAPS = {"nearest": (0, 1), "bilinear": (0, 2), "bicubic": (-1, 3)}
"""The range of the cells that each mode reads, counted from the one before the point."""


def _bounded(place: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    """Bring a place that lies outside the axis back onto it."""
    if padding_mode == "zeros":
        return place
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding_mode == "reflection" and span:
        phase = abs(place - low) % (2 * span)
        place = low + where(phase < span, phase, 2 * span - phase)
    return hardtanh(place, 0, size - 1)


def _taps(coordinate: Tensor, size: int, mode: str, padding_mode: str, align_corners: bool) -> tuple[Tensor, Tensor]:
    """The cells to read along one axis, as floats, and their shares. Both have a new first axis."""
    place = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    if padding_mode != "reflection":
        place = hardtanh(place, -3, size + 2)  # Nothing changes further out, and infinity would give NaN.
    if mode != "bicubic":
        place = _bounded(place, size, padding_mode, align_corners)
    if mode == "nearest":
        return apply(RINT, place.detach())[None], (place * 0 + 1)[None]
    offsets = arange(*_TAPS[mode], dtype=place.dtype, device=place.device)[:, None, None]
    cells = floor(place.detach()) + offsets
    distance = where(offsets > 0, cells - place, place - cells)
    if mode == "bilinear":
        return cells, 1 - distance
    shares = where((offsets == 0) | (offsets == 1), *cubic_pieces(distance))
    return _bounded(cells, size, padding_mode, align_corners), shares


@composite
@native(MANY_STEPS)
def grid_sample(
    x: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """The values of x (N, C, H, W) at the points grid (N, H_out, W_out, 2), as (N, C, H_out, W_out); or of a volume.

    A point is (x, y) or (x, y, z), last axis first. -1 and 1 are the outer edges of the first and last cells or, with
    `align_corners`, their centres. `mode` is "bilinear", "nearest" or "bicubic". Outside lie "zeros", the "border"
    or its "reflection".

    >>> grid_sample([[[[0.0, 4.0]]]], [[[[-0.5, 0.0], [1.0, 0.0]]]], align_corners=True)
    Tensor([[[[1., 4.]]]])
    """
    one_of("grid_sample", "mode", mode, _TAPS)
    one_of("grid_sample", "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    x, grid = floats(x, grid)
    rank = x.ndim - 2
    if rank not in (2, 3) or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), rank) or 0 in x.shape[2:]:
        raise ValueError(
            f"grid_sample: the input and the grid have shapes {x.shape} and {grid.shape}, but must be "
            "(N, C, H, W) and (N, H_out, W_out, 2), or (N, C, D, H, W) and (N, D_out, H_out, W_out, 3)"
        )
    batch, channels, points = len(x), x.shape[1], math.prod(grid.shape[1:-1])
    coordinates = grid.reshape((batch, points, rank))
    # Each axis of x gives these an axis of taps, before (batch, points).
    rows, inside, weights = arange(batch, device=x.device)[:, None], [], []
    for axis, size in enumerate(x.shape[2:]):
        cells, shares = _taps(coordinates[..., rank - 1 - axis], size, mode, padding_mode, bool(align_corners))
        shape = (*replaced((1,) * rank, axis, len(cells)), batch, points)
        cells = cells.reshape(shape)
        rows = rows * size + where(cells > 0, minimum(cells, size - 1), 0).astype(INT64)
        inside.append((cells >= 0) & (cells < size))
        weights.append(shares.reshape(shape))
    table = moveaxis(x, 1, -1).reshape((batch * math.prod(x.shape[2:]), channels))
    values = where(math.prod(inside[1:], start=inside[0])[..., None], apply(GATHER, table, rows), 0)
    mixed = (values * math.prod(weights[1:], start=weights[0])[..., None]).sum(axis=tuple(range(rank)))
    return mixed.swapaxes(1, 2).reshape((batch, channels, *grid.shape[1:-1]))


@composite
def affine_grid(theta: TensorLike, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that maps each cell of an output of `size` through the matrices `theta`.

    theta is (N, 2, 3) for a size (N, C, H, W), and (N, 3, 4) for (N, C, D, H, W).

    >>> affine_grid([[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]], (1, 1, 1, 2)).tolist()
    [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    (theta,), size = floats(theta), as_shape(size, "affine_grid")
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise ValueError(
            f"affine_grid: theta has shape {theta.shape} and size is {size}, but they must be "
            "(N, 2, 3) and (N, C, H, W), or (N, 3, 4) and (N, C, D, H, W)"
        )
    centres = [(2 * np.arange(n) + 1 - n) / (max(n - 1, 1) if align_corners else n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*centres, indexing="ij")[::-1], np.ones(size[2:])], axis=-1)
    cells = Tensor(points.reshape(-1, rank + 1), dtype=theta.dtype, device=theta.device)
    return (cells @ theta.swapaxes(1, 2)).reshape((size[0], *size[2:], rank))
