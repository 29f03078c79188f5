"""Layers without parameters. Each keeps the options of a function in `nn.functional`, and passes them on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_de.arrays.arguments import as_axis, replaced
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.nn import functional as F
from tinygrad_de.nn.families import layer
from tinygrad_de.nn.functional.arguments import RANKS, Sizes, check_fraction, spread
from tinygrad_de.nn.module import Module

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "CircularPad1d", "CircularPad2d", "CircularPad3d",
    "ConstantPad1d", "ConstantPad2d", "ConstantPad3d", "CosineSimilarity", "Dropout", "Dropout1d", "Dropout2d",
    "Dropout3d", "Flatten", "Fold", "Identity", "LocalResponseNorm", "MaxPool1d", "MaxPool2d", "MaxPool3d",
    "MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d", "PairwiseDistance", "PixelShuffle", "PixelUnshuffle",
    "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d", "ReplicationPad1d", "ReplicationPad2d",
    "ReplicationPad3d", "Unflatten", "Unfold", "Upsample", "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
]  # fmt: skip


class Identity(Module):
    """Returns its input."""

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Module):
    """Merges the axes from `start_axis` to `end_axis`: by default, all but the batch."""

    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis, self.end_axis = start_axis, end_axis

    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        shape, start, end = x.shape, self.start_axis, self.end_axis
        start, end = start + len(shape) * (start < 0), end + len(shape) * (end < 0) + 1
        if not 0 <= start < end <= len(shape):
            raise ValueError(f"Flatten: shape {shape} has no axes from {self.start_axis} to {self.end_axis}")
        return x.reshape((*shape[:start], math.prod(shape[start:end]), *shape[end:]))


class Unflatten(Module):
    """Splits one axis into several."""

    def __init__(self, axis: int, sizes: Sequence[int]) -> None:
        self.axis, self.sizes = axis, tuple(sizes)

    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        return x.reshape(replaced(x.shape, as_axis(self.axis, x.ndim, "Unflatten"), *self.sizes))


class Dropout(Module):
    """`F.dropout` in training, and the identity after `.eval()`."""

    _function = staticmethod(F.dropout)

    def __init__(self, p: float = 0.5) -> None:
        check_fraction(type(self).__name__, "p", p)
        self.p = p

    def forward(self, x: TensorLike) -> Tensor:
        return self._function(x, self.p, self.training)


class Dropout1d(Dropout):
    """`F.dropout1d` on (batch, channels, length): drops whole channels."""

    _function = staticmethod(F.dropout1d)


class Dropout2d(Dropout):
    """`F.dropout2d` on (batch, channels, height, width): drops whole channels."""

    _function = staticmethod(F.dropout2d)


class Dropout3d(Dropout):
    """`F.dropout3d` on (batch, channels, depth, height, width): drops whole channels."""

    _function = staticmethod(F.dropout3d)


class _MaxUnpool(Module):
    _function: Callable[..., Tensor]

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding

    def forward(self, x: TensorLike, indices: TensorLike, output_size: Sequence[int] | None = None) -> Tensor:
        return self._function(x, indices, self.kernel_size, self.stride, self.padding, output_size)


class MaxUnpool1d(_MaxUnpool):
    """`F.max_unpool1d` on (batch, channels, length)."""

    _function = staticmethod(F.max_unpool1d)


class MaxUnpool2d(_MaxUnpool):
    """`F.max_unpool2d` on (batch, channels, height, width)."""

    _function = staticmethod(F.max_unpool2d)


class MaxUnpool3d(_MaxUnpool):
    """`F.max_unpool3d` on (batch, channels, depth, height, width)."""

    _function = staticmethod(F.max_unpool3d)


def _pools(kind: str, function: str, first: tuple[str, ...] = ()) -> list[Any]:
    return [layer(f"{kind}{rank}d", getattr(F, f"{function}{rank}d"), first=first) for rank in RANKS]


def _padding(kind: str, rank: int, mode: str) -> Any:
    name = f"{kind}Pad{rank}d"

    @native(MANY_OPS)
    def with_value(x: TensorLike, padding: Sizes, value: float) -> Tensor:
        return F.pad(x, spread(name, "padding", padding, 2 * rank), mode, value)

    def plain(x: TensorLike, padding: Sizes) -> Tensor:
        return with_value(x, padding, 0)

    made = layer(name, with_value if kind == "Constant" else plain)
    made.__doc__ = f"`F.pad` in mode {mode!r}. `padding` is one width for all sides, or {2 * rank}: left, right, ..."
    return made


_BEFORE_CEIL_MODE = ("kernel_size", "stride", "padding", "dilation", "return_indices")
MaxPool1d, MaxPool2d, MaxPool3d = _pools("MaxPool", "max_pool", _BEFORE_CEIL_MODE)
AvgPool1d, AvgPool2d, AvgPool3d = _pools("AvgPool", "avg_pool")
AdaptiveMaxPool1d, AdaptiveMaxPool2d, AdaptiveMaxPool3d = _pools("AdaptiveMaxPool", "adaptive_max_pool")
AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d = _pools("AdaptiveAvgPool", "adaptive_avg_pool")

ZeroPad1d, ZeroPad2d, ZeroPad3d = (_padding("Zero", rank, "constant") for rank in RANKS)
ConstantPad1d, ConstantPad2d, ConstantPad3d = (_padding("Constant", rank, "constant") for rank in RANKS)
ReflectionPad1d, ReflectionPad2d, ReflectionPad3d = (_padding("Reflection", rank, "reflect") for rank in RANKS)
ReplicationPad1d, ReplicationPad2d, ReplicationPad3d = (_padding("Replication", rank, "replicate") for rank in RANKS)
CircularPad1d, CircularPad2d, CircularPad3d = (_padding("Circular", rank, "circular") for rank in RANKS)

Upsample = layer("Upsample", F.interpolate)
PixelShuffle = layer("PixelShuffle", F.pixel_shuffle)
PixelUnshuffle = layer("PixelUnshuffle", F.pixel_unshuffle)
Unfold = layer("Unfold", F.unfold)
Fold = layer("Fold", F.fold)
LocalResponseNorm = layer("LocalResponseNorm", F.local_response_norm)
CosineSimilarity = layer("CosineSimilarity", F.cosine_similarity, inputs=2)
PairwiseDistance = layer("PairwiseDistance", F.pairwise_distance, inputs=2)
