"""An image as a list of its patches, and back: the two halves of a convolution and of its transpose."""

import math

from tinygrad_de.arrays.conversion import copy
from tinygrad_de.arrays.padding import overlap_add, windows
from tinygrad_de.arrays.shaping import moveaxis
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.nn.functional.arguments import Padding, Sizes, check_spatial, per_axis
from tinygrad_de.nn.functional.connections import geometry
from tinygrad_de.nn.functional.padding import pad_last

__all__ = ["fold", "unfold"]


@composite
@native(MANY_OPS)
def unfold(x: TensorLike, kernel_size: Sizes, dilation: Sizes = 1, padding: Padding = 0, stride: Sizes = 1) -> Tensor:
    """The patches of (batch, channels, height, width) or unbatched, as (batch, channels x taps, positions).

    >>> unfold([[[1, 2, 3]]], (1, 2))
    Tensor([[1, 2],
            [2, 3]])
    """
    x = as_tensor(x)
    check_spatial("unfold", x.shape, 2)
    taps = per_axis("unfold", "kernel_size", kernel_size, 2)
    found = geometry("unfold", x.shape[-2:], taps, stride, padding, dilation)
    patches = moveaxis(windows(pad_last(x, found.widths), taps, found.strides, found.dilations), (-2, -1), (-4, -3))
    return copy(patches.reshape((*x.shape[:-3], x.shape[-3] * math.prod(taps), math.prod(found.positions))))


@composite
@native(MANY_OPS)
def fold(
    x: TensorLike, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Padding = 0, stride: Sizes = 1
) -> Tensor:
    """The adjoint of `unfold`: add each patch into its place in an image of `output_size`.

    >>> fold([[1, 2], [2, 3]], (1, 3), (1, 2))
    Tensor([[[1, 4, 3]]])
    """
    x, taps = as_tensor(x), per_axis("fold", "kernel_size", kernel_size, 2)
    found = geometry("fold", per_axis("fold", "output_size", output_size, 2), taps, stride, padding, dilation)
    if x.ndim not in (2, 3) or x.shape[-2] % math.prod(taps) or x.shape[-1] != math.prod(found.positions):
        raise ValueError(
            f"fold: the input has shape {x.shape}, but with these options must be "
            f"(batch, channels x {math.prod(taps)}, {math.prod(found.positions)}) or unbatched"
        )
    patches = x.reshape((*x.shape[:-2], x.shape[-2] // math.prod(taps), *taps, *found.positions))
    padded = overlap_add(moveaxis(patches, (-4, -3), (-2, -1)), found.extents, found.strides, found.dilations)
    return pad_last(padded, tuple((-before, -after) for before, after in found.widths))
