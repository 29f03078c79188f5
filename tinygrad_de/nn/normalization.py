"""Normalisation layers. The formulas are with the functions in `nn.functional`."""

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.nn import functional as F
from tinygrad_de.nn.functional.arguments import Sizes, per_axis
from tinygrad_de.nn.module import Module, Parameter
from tinygrad_de.ops import Shape

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d",
    "LayerNorm", "RMSNorm",
]  # fmt: skip


def _filled(shape: Shape | int, value: float, wanted: bool) -> Parameter | None:
    return Parameter(np.full(shape, value, np.float32)) if wanted else None


def _shape(layer: Module, sizes: Sizes) -> Shape:
    return per_axis(type(layer).__name__, "normalized_shape", sizes, np.size(sizes))


class _ChannelNorm(Module):
    _input_ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features = as_count(type(self).__name__, "num_features", num_features)
        self.eps, self.momentum = eps, momentum
        self.weight, self.bias = _filled(num_features, 1, affine), _filled(num_features, 0, affine)
        self.running_mean = Tensor(np.zeros(num_features, np.float32)) if track_running_stats else None
        self.running_var = Tensor(np.ones(num_features, np.float32)) if track_running_stats else None
        self.num_batches_tracked = Tensor(0) if track_running_stats else None

    def _check(self, x: Tensor, channel_axis: int) -> None:
        if x.ndim not in self._input_ranks or x.shape[channel_axis] != self.num_features:
            raise ValueError(
                f"{type(self).__name__}: the input has shape {x.shape}, but must have "
                f"{' or '.join(map(str, self._input_ranks))} axes, "
                f"with {self.num_features} channels on axis {channel_axis}"
            )


class _BatchNorm(_ChannelNorm):
    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        self._check(x, 1)
        tensors = (x, self.running_mean, self.running_var, self.weight, self.bias)
        if not self.training or self.num_batches_tracked is None:
            return F.batch_norm(*tensors, self.running_mean is None, 0, self.eps)
        count = self.num_batches_tracked + 1
        y = F.batch_norm(
            *tensors, True, 1 / count.astype(x.dtype) if self.momentum is None else self.momentum, self.eps
        )
        self.num_batches_tracked.assign(count)
        return y


class BatchNorm1d(_BatchNorm):
    """`F.batch_norm` on (batch, channels) or (batch, channels, length). `momentum=None` weighs batches alike."""

    _input_ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`F.batch_norm` on (batch, channels, height, width)."""

    _input_ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`F.batch_norm` on (batch, channels, depth, height, width)."""

    _input_ranks = (5,)


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        unbatched = x.ndim == self._input_ranks[0]
        self._check(x, 0 if unbatched else 1)
        tensors = (x[None] if unbatched else x, self.running_mean, self.running_var, self.weight, self.bias)
        y = F.instance_norm(*tensors, self.training or self.running_mean is None, self.momentum or 0.0, self.eps)
        return y[0] if unbatched else y


class InstanceNorm1d(_InstanceNorm):
    """`F.instance_norm` on (batch, channels, length) or unbatched."""

    _input_ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """`F.instance_norm` on (batch, channels, height, width) or unbatched."""

    _input_ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """`F.instance_norm` on (batch, channels, depth, height, width) or unbatched."""

    _input_ranks = (4, 5)


class LayerNorm(Module):
    """`F.layer_norm` over the last axes."""

    def __init__(
        self, normalized_shape: Sizes, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True
    ) -> None:
        self.normalized_shape, self.eps = _shape(self, normalized_shape), eps
        self.weight = _filled(self.normalized_shape, 1, elementwise_affine)
        self.bias = _filled(self.normalized_shape, 0, elementwise_affine and bias)

    def forward(self, x: TensorLike) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`F.rms_norm` over the last axes."""

    def __init__(self, normalized_shape: Sizes, eps: float | None = None, elementwise_affine: bool = True) -> None:
        self.normalized_shape, self.eps = _shape(self, normalized_shape), eps
        self.weight = _filled(self.normalized_shape, 1, elementwise_affine)

    def forward(self, x: TensorLike) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """`F.group_norm` on (batch, channels, ...)."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if as_count("GroupNorm", "num_channels", num_channels) % as_count("GroupNorm", "num_groups", num_groups):
            raise ValueError(f"GroupNorm: num_groups={num_groups} must divide num_channels={num_channels}")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = _filled(num_channels, 1, affine), _filled(num_channels, 0, affine)

    def forward(self, x: TensorLike) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
