"""Upsampling and downsampling: one axis at a time, or by trading channels for cells."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.conversion import copy
from tinygrad_de.arrays.indexing import take
from tinygrad_de.arrays.joining import repeat
from tinygrad_de.arrays.shaping import moveaxis
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.native.rounding import cut_to, round_sides, rounded, with_sides
from tinygrad_de.nn.functional.arguments import Sizes, floats, one_of, per_axis, spread
from tinygrad_de.nn.functional.pooling import adaptive_pool
from tinygrad_de.ops.reduction import SUM

__all__ = ["interpolate", "pixel_shuffle", "pixel_unshuffle"]

_MODE_RANKS = {"nearest": 0, "nearest-exact": 0, "area": 0, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def cubic_pieces(distance: Any) -> tuple[Any, Any]:
    """Keys' cubic convolution kernel, as it is for distances up to 1 and from 1 to 2."""
    a = -0.75
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, a * (((distance - 5) * distance + 8) * distance - 4)


@functools.lru_cache(maxsize=256)
def _sources(
    extent: int, size: int, padded: int, scale: float | None, mode: str, align_corners: bool
) -> int | list[np.ndarray]:
    """How often each cell is repeated; or else the cells that each new one is made of, and their shares if several.

    Those tables have `padded` rows. The ones beyond `size` repeat the last.
    """
    is_multiple = mode.startswith("nearest") and size % extent == 0 and scale in (None, size // extent)
    if size == extent or is_multiple:
        return size // extent
    cells = np.minimum(np.arange(padded), size - 1)
    if mode.startswith("nearest"):
        centres = cells + 0.5 * (mode == "nearest-exact")
        source = centres * extent // size if scale is None else np.floor(centres / scale + 1e-9)
        return [np.minimum(source.astype(np.int64), extent - 1)]
    if align_corners:
        source = cells * (extent - 1) / max(size - 1, 1)
    else:
        source = (cells + 0.5) / (size / extent if scale is None else scale) - 0.5
    taps = np.floor(source)[:, None] + (np.arange(-1, 3) if mode == "bicubic" else np.arange(2))
    distance = abs(taps - source[:, None])
    shares = np.where(distance <= 1, *cubic_pieces(distance)) if mode == "bicubic" else 1 - distance
    return [np.clip(taps, 0, extent - 1).astype(np.int64), shares]


def _as_inputs(sources: int | list[np.ndarray], x: Tensor) -> int | list[Tensor]:
    if isinstance(sources, int):
        return sources
    return [Tensor(table, dtype=dtype, device=x.device) for table, dtype in zip(sources, (None, x.dtype))]


@native(MANY_OPS)
def _resample(x: Tensor, sources: list[int | list[Tensor]]) -> Tensor:
    for axis, own in enumerate(sources, 2):
        if isinstance(own, int):
            x = repeat(x, own, axis) if own > 1 else x
            continue
        trailing, x = (1,) * (x.ndim - axis - 1), take(x, own[0], axis)
        if len(own) > 1:
            x = (x * own[1].reshape(own[1].shape + trailing)).sum(axis=axis + 1)
    return x


@composite
def interpolate(
    x: TensorLike,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resize (batch, channels, *size) to `size`, or by `scale_factor`.

    The modes are "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" and "trilinear".

    >>> interpolate([[[0.0, 3.0]]], size=4, mode="linear", align_corners=True)
    Tensor([[[0., 1., 2., 3.]]])
    """
    one_of("interpolate", "mode", mode, _MODE_RANKS)
    x = as_tensor(x) if mode.startswith("nearest") else floats(x)[0]
    rank = x.ndim - 2
    if rank < 1 or _MODE_RANKS[mode] not in (0, rank) or 0 in x.shape[2:]:
        raise ValueError(
            f"interpolate: the input has shape {x.shape}, but mode {mode!r} needs batch, channels and "
            f"{_MODE_RANKS[mode] or 'one or more'} spatial axes that are not empty"
        )
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if align_corners and not _MODE_RANKS[mode]:
        raise ValueError(f"interpolate: align_corners has no meaning in mode {mode!r}. Leave it out")
    scales = [None if s is None else float(s) for s in spread("interpolate", "scale_factor", scale_factor, rank)]
    scaled = [int(extent * (scale or 0)) for extent, scale in zip(x.shape[2:], scales)]
    sizes = per_axis("interpolate", "the output size", scaled if size is None else size, rank)
    if mode == "area":
        return adaptive_pool("interpolate", SUM, x, sizes)
    if sizes == x.shape[2:]:
        return copy(x)
    sources = [
        _as_inputs(_sources(extent, count, rounded(count, x, MANY_OPS), scale, mode, bool(align_corners)), x)
        for extent, count, scale in zip(x.shape[2:], sizes, scales)
    ]
    return cut_to(_resample(with_sides(x, round_sides(x, rank, MANY_OPS) or ()), sources), sizes)


@composite
@native(MANY_OPS)
def pixel_shuffle(x: TensorLike, upscale_factor: int) -> Tensor:
    """Spread groups of r² channels over r x r cells: (..., C r², H, W) becomes (..., C, H r, W r).

    >>> pixel_shuffle([[[1]], [[2]], [[3]], [[4]]], 2)
    Tensor([[[1, 2],
             [3, 4]]])
    """
    x, factor = as_tensor(x), as_count("pixel_shuffle", "upscale_factor", upscale_factor)
    if x.ndim < 3 or x.shape[-3] % factor**2:
        raise ValueError(
            f"pixel_shuffle: the input has shape {x.shape}, but must be (..., channels, height, width) "
            f"with a multiple of {factor**2} channels"
        )
    lead, (height, width) = (*x.shape[:-3], x.shape[-3] // factor**2), x.shape[-2:]
    blocks = moveaxis(x.reshape((*lead, factor, factor, height, width)), (-4, -3), (-3, -1))
    return copy(blocks.reshape((*lead, height * factor, width * factor)))


@composite
@native(MANY_OPS)
def pixel_unshuffle(x: TensorLike, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`: (..., C, H r, W r) becomes (..., C r², H, W)."""
    x, factor = as_tensor(x), as_count("pixel_unshuffle", "downscale_factor", downscale_factor)
    if x.ndim < 3 or x.shape[-2] % factor or x.shape[-1] % factor:
        raise ValueError(
            f"pixel_unshuffle: the input has shape {x.shape}, but must be (..., channels, height, width) "
            f"with a height and a width that are multiples of {factor}"
        )
    height, width = x.shape[-2] // factor, x.shape[-1] // factor
    blocks = moveaxis(x.reshape((*x.shape[:-2], height, factor, width, factor)), (-3, -1), (-4, -3))
    return copy(blocks.reshape((*x.shape[:-3], x.shape[-3] * factor**2, height, width)))
