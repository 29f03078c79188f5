"""Padding and sliding windows, from which convolution and pooling are built."""

from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import ShapeLike, as_shape
from tinygrad_de.arrays.creation import full, full_like
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.indexing import take
from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.arrays.shaping import along
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.ops import Shape
from tinygrad_de.ops.movement import EMBED, OVERLAP_ADD, WINDOWS

__all__ = ["overlap_add", "pad", "windows"]

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_FEW_COPIES = 8


@composite
def pad(x: TensorLike, pad_width: Any, mode: str = "constant", *, constant_values: TensorLike = 0) -> Tensor:
    """Add cells around x. `pad_width` is a (before, after) pair for each axis, one pair for all, or one number.

    Around `1 2 3`, two cells are `1 1` and `3 3` in mode "edge", `3 2` and `2 1` in "reflect", `2 1` and `3 2` in
    "symmetric", and `2 3` and `1 2` in "wrap". Mode "constant" fills with the one number `constant_values`.

    >>> pad(Tensor([1, 2, 3]), (2, 1), "reflect")
    Tensor([3, 2, 1, 2, 3, 2])
    """
    x = as_tensor(x)
    if mode not in _MODES:
        raise ValueError(f"pad: unknown mode {mode!r}. Use one of {', '.join(_MODES)}")
    widths = _widths(pad_width, x)
    if mode == "constant" or not any(map(any, widths)):
        shape = tuple([size + before + after for size, (before, after) in zip(x.shape, widths)])
        place = {"starts": tuple([before for before, _ in widths]), "steps": (1,) * x.ndim, "shape": shape}
        padded = apply(EMBED, x, **place)
        if type(constant_values) is int and constant_values == 0:
            return padded
        if isinstance(constant_values, tuple | list) or getattr(constant_values, "shape", None):
            raise ValueError("pad: constant_values must be one number. For several, pad once for each")
        inside = apply(EMBED, full_like(x, True, dtype=bool), **place)
        return where(inside, padded, full((), constant_values, dtype=x.dtype, device=x.device))
    for axis, pair in enumerate(widths):
        if any(pair) and not x.shape[axis]:
            raise ValueError(f"pad: axis {axis} of shape {x.shape} is empty, so only mode 'constant' can extend it")
    return _continued(x, widths, mode)


def _widths(pad_width: Any, x: Tensor) -> list[Shape]:
    try:
        table = np.reshape(pad_width, (0, 2)) if x.ndim == 0 == np.size(pad_width) else np.array(pad_width)
        pairs = table if table.shape == (x.ndim, 2) else np.broadcast_to(table, (x.ndim, 2))
    except ValueError:
        raise ValueError(
            f"pad: pad_width {pad_width} does not suit shape {x.shape}. "
            "Give a (before, after) pair for each axis, one pair for all, or one number"
        ) from None
    return [as_shape(pair, "pad") for pair in pairs.tolist()]


@native(MANY_OPS)
def _continued(x: Tensor, widths: list[Shape], mode: Any) -> Tensor:
    for axis, (before, after) in enumerate(widths):
        size = x.shape[axis]
        if max(before, after) > (_FEW_COPIES if mode == "edge" else size - 1):
            x = take(x, np.pad(np.arange(size), (before, after), mode), axis)
        elif before or after:
            parts = [along(x, axis, part) for part in _pieces(size, before, after, mode)]
            x = concatenate([part for part in parts if part.shape[axis]], axis)
    return x


def _pieces(size: int, before: int, after: int, mode: str) -> list[slice]:
    """The slices of an axis that make up the padded one, if no border goes round it more than once."""
    if mode == "edge":
        return [*[slice(1)] * before, slice(None), *[slice(-1, None)] * after]
    if mode == "wrap":
        return [slice(size - before, None), slice(None), slice(after)]
    skipped = int(mode == "reflect")  # Counted from the end, so that a backward slice can reach the first cell.
    first, last = skipped - size - 1, -1 - skipped
    return [slice(first + before, first, -1), slice(None), slice(last, last - after, -1)]


def _steps(operation: str, rank: int, **given: ShapeLike) -> dict[str, Shape]:
    """Each argument as `rank` positive integers."""
    found = {}
    for name, value in given.items():
        numbers = as_shape(value, operation)
        found[name] = numbers = numbers * rank if len(numbers) == 1 else numbers
        if len(numbers) != rank or min(numbers, default=0) < 1:
            raise ValueError(
                f"{operation}: {name} must be positive, one for each windowed axis or one for all: {value}"
            )
    return found


def windows(x: TensorLike, sizes: ShapeLike, strides: ShapeLike = 1, dilations: ShapeLike = 1) -> Tensor:
    """Sliding windows over the last `len(sizes)` axes: result[..., p, k] = x[..., p * strides + k * dilations].

    The shape is (*leading axes, *window positions, *sizes). Nothing is copied.

    >>> windows(Tensor([1, 2, 3, 4, 5]), 3, strides=2)
    Tensor([[1, 2, 3],
            [3, 4, 5]])
    """
    x, rank = as_tensor(x), len(as_shape(sizes, "windows"))
    steps = _steps("windows", rank, sizes=sizes, strides=strides, dilations=dilations)
    spans = tuple([dilation * (size - 1) + 1 for size, dilation in zip(steps["sizes"], steps["dilations"])])
    if rank > x.ndim or any(span > extent for span, extent in zip(spans, x.shape[-rank:])):
        raise ValueError(
            f"windows: a window that spans {spans} does not fit in the last axes of shape {x.shape}. "
            "Pad the input, or use a smaller window"
        )
    return apply(WINDOWS, x, **steps)


def overlap_add(x: TensorLike, extents: ShapeLike, strides: ShapeLike = 1, dilations: ShapeLike = 1) -> Tensor:
    """The adjoint of `windows`: add each window into its place, in axes of sizes `extents`.

    >>> overlap_add(Tensor([[1, 2, 3], [3, 4, 5]]), 5, strides=2)
    Tensor([1, 2, 6, 4, 5])
    """
    x, rank = as_tensor(x), len(as_shape(extents, "overlap_add"))
    steps = _steps("overlap_add", rank, extents=extents, strides=strides, dilations=dilations)
    counts, sizes = x.shape[-2 * rank : -rank], x.shape[-rank:]
    expected = tuple((n - d * (k - 1) - 1) // s + 1 for k, n, s, d in zip(sizes, *steps.values()))
    if counts != expected or len(counts) != rank or 0 in counts + sizes:
        raise ValueError(
            f"overlap_add: shape {x.shape} is not that of the windows of extents {steps['extents']}. "
            f"It must end in the window positions {expected}, then the window sizes"
        )
    return apply(OVERLAP_ADD, x, **steps)
