"""Layers with local connections, whose weights are shared everywhere, with a period, or not at all.

Options common to them: `stride`, `dilation` and `kernel_size` are one number or one for each axis. `padding` may also
give an axis a pair (before, after), or be "same" or "valid". `padding_mode` is "zeros", "reflect", "replicate" or
"circular", and `padding_value` replaces the zeros.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.nn import functional as F
from tinygrad_de.nn.functional.arguments import Padding, Sizes, one_of, per_axis
from tinygrad_de.nn.functional.connections import geometry
from tinygrad_de.nn.functional.padding import NUMPY_MODES, padding_widths
from tinygrad_de.nn.init import uniform_parameter
from tinygrad_de.nn.module import Module, Parameter
from tinygrad_de.ops import Shape

__all__ = [
    "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "LocallyConnected1d",
    "LocallyConnected2d", "LocallyConnected3d", "LocallyConnectedTranspose1d", "LocallyConnectedTranspose2d",
    "LocallyConnectedTranspose3d", "TiledConv1d", "TiledConv2d", "TiledConv3d",
]  # fmt: skip


class _Windowed(Module):
    _rank: int
    _function: Callable[..., Tensor]
    groups = 1
    padding_mode = "zeros"
    padding_value: float = 0

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes
    ) -> None:
        name = type(self).__name__
        self.in_channels = as_count(name, "in_channels", in_channels)
        self.out_channels = as_count(name, "out_channels", out_channels)
        self.kernel_size, self.stride = self._sizes("kernel_size", kernel_size), self._sizes("stride", stride)
        self.padding: Any = padding
        widths = padding_widths(name, padding, self.kernel_size, self.kernel_size, self.stride)
        if not isinstance(padding, str):
            self.padding = tuple(before if before == after else (before, after) for before, after in widths)
        self.dilation = self._sizes("dilation", dilation)

    def _sizes(self, name: str, value: Sizes, least: int = 1) -> Shape:
        return per_axis(type(self).__name__, name, value, self._rank, least)

    def _set_padding(self, mode: str, value: float) -> None:
        one_of(type(self).__name__, "padding_mode", mode, NUMPY_MODES)
        if value and NUMPY_MODES[mode] != "constant":
            raise ValueError(f"{type(self).__name__}: padding_value has no effect with padding_mode {mode!r}. Drop one")
        if mode != "zeros" or value:
            self.padding_mode, self.padding_value = mode, value

    def _set_groups(self, groups: int) -> None:
        name = type(self).__name__
        if math.gcd(self.in_channels, self.out_channels) % as_count(name, "groups", groups):
            raise ValueError(
                f"{name}: groups={groups} must divide in_channels={self.in_channels} and "
                f"out_channels={self.out_channels}"
            )
        if groups != 1:
            self.groups = groups

    def _set_sizes(self, input_size: Sizes, output_padding: Shape | None) -> None:
        self.input_size = self._sizes("input_size", input_size)
        options = (self.kernel_size, self.stride, self.padding, self.dilation, output_padding)
        self.output_size = geometry(type(self).__name__, self.input_size, *options).output_size

    def _initialize(self, positions: Shape, units: int, field: int, bias: bool, bias_positions: Shape = ()) -> None:
        fan_in = field * math.prod(self.kernel_size)
        self.weight = uniform_parameter((*positions, units, field, *self.kernel_size), fan_in)
        self.bias = uniform_parameter((self.out_channels, *bias_positions), fan_in) if bias else None

    def _slide(self, x: TensorLike, *options: Any) -> Tensor:
        padding = {"padding_mode": self.padding_mode, "padding_value": self.padding_value}
        return self._function(x, self.weight, self.bias, self.stride, self.padding, self.dilation, *options, **padding)


class _Conv(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        padding_value: float = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation)
        self._set_groups(groups)
        self._set_padding(padding_mode, padding_value)
        self._initialize((), self.out_channels, self.in_channels // groups, bias)

    def forward(self, x: TensorLike) -> Tensor:
        return self._slide(x, self.groups)


class _TiledConv(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        period: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        padding_value: float = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation)
        self.period = self._sizes("period", period)
        self._set_padding(padding_mode, padding_value)
        self._initialize(self.period, self.out_channels, self.in_channels, bias)

    def forward(self, x: TensorLike) -> Tensor:
        return self._slide(x)


class _LocallyConnected(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: Sizes,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        padding_value: float = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation)
        self._set_padding(padding_mode, padding_value)
        self._set_sizes(input_size, None)
        self._initialize(self.output_size, self.out_channels, self.in_channels, bias, self.output_size)

    @classmethod
    def from_conv(cls, conv: _Conv, input_size: Sizes) -> Self:
        """A layer that computes what `conv` does on inputs of this size, with a copy of the kernel at each position.

        Links between different groups start at zero.
        """
        if not isinstance(conv, _Conv) or conv._rank != cls._rank:
            raise TypeError(f"{cls.__name__}.from_conv: needs a Conv{cls._rank}d, got {type(conv).__name__}")
        window = (conv.kernel_size, conv.stride, conv.padding, conv.dilation)
        layer = cls(
            conv.in_channels, conv.out_channels, input_size, *window, False, conv.padding_mode, conv.padding_value
        )
        kernels = np.zeros((conv.out_channels, conv.in_channels, *conv.kernel_size), conv.weight.dtype)
        units, field = conv.out_channels // conv.groups, conv.in_channels // conv.groups
        for group, block in enumerate(np.split(conv.weight.numpy(), conv.groups)):
            kernels[group * units : (group + 1) * units, group * field : (group + 1) * field] = block
        layer.weight = Parameter(np.broadcast_to(kernels, layer.weight.shape), device=conv.weight.device)
        if conv.bias is not None:
            per_unit = np.multiply.outer(conv.bias.numpy(), np.ones(layer.output_size, conv.bias.dtype))
            layer.bias = Parameter(per_unit, device=conv.bias.device)
        return layer

    def forward(self, x: TensorLike) -> Tensor:
        return self._slide(x)


class _ConvTranspose(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation)
        self.output_padding = self._sizes("output_padding", output_padding, 0)
        self._set_groups(groups)
        self._initialize((), self.in_channels, self.out_channels // groups, bias)

    def forward(self, x: TensorLike) -> Tensor:
        options = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
        return self._function(x, self.weight, self.bias, *options)


class _LocallyConnectedTranspose(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: Sizes,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation)
        self.output_padding = self._sizes("output_padding", output_padding, 0)
        self._set_sizes(input_size, self.output_padding)
        self._initialize(self.input_size, self.in_channels, self.out_channels, bias, self.output_size)

    def forward(self, x: TensorLike) -> Tensor:
        return self._function(x, self.weight, self.bias, self.stride, self.padding, self.output_padding, self.dilation)


class Conv1d(_Conv):
    """`F.conv1d` on (batch, channels, length): one kernel for all positions."""

    _rank, _function = 1, staticmethod(F.conv1d)


class Conv2d(_Conv):
    """`F.conv2d` on (batch, channels, height, width): one kernel for all positions."""

    _rank, _function = 2, staticmethod(F.conv2d)


class Conv3d(_Conv):
    """`F.conv3d` on (batch, channels, depth, height, width): one kernel for all positions."""

    _rank, _function = 3, staticmethod(F.conv3d)


class TiledConv1d(_TiledConv):
    """`F.tiled_conv1d` on (batch, channels, length): kernels repeat every `period` positions."""

    _rank, _function = 1, staticmethod(F.tiled_conv1d)


class TiledConv2d(_TiledConv):
    """`F.tiled_conv2d` on (batch, channels, height, width): kernels repeat every `period` positions."""

    _rank, _function = 2, staticmethod(F.tiled_conv2d)


class TiledConv3d(_TiledConv):
    """`F.tiled_conv3d` on (batch, channels, depth, height, width): kernels repeat every `period` positions."""

    _rank, _function = 3, staticmethod(F.tiled_conv3d)


class LocallyConnected1d(_LocallyConnected):
    """`F.locally_connected1d` on (batch, channels, length): each unit has its own weights and bias."""

    _rank, _function = 1, staticmethod(F.locally_connected1d)


class LocallyConnected2d(_LocallyConnected):
    """`F.locally_connected2d` on (batch, channels, height, width): each unit has its own weights and bias."""

    _rank, _function = 2, staticmethod(F.locally_connected2d)


class LocallyConnected3d(_LocallyConnected):
    """`F.locally_connected3d` on (batch, channels, depth, height, width): each unit has its own weights and bias."""

    _rank, _function = 3, staticmethod(F.locally_connected3d)


class ConvTranspose1d(_ConvTranspose):
    """`F.conv_transpose1d` on (batch, channels, length)."""

    _rank, _function = 1, staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_ConvTranspose):
    """`F.conv_transpose2d` on (batch, channels, height, width)."""

    _rank, _function = 2, staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_ConvTranspose):
    """`F.conv_transpose3d` on (batch, channels, depth, height, width)."""

    _rank, _function = 3, staticmethod(F.conv_transpose3d)


class LocallyConnectedTranspose1d(_LocallyConnectedTranspose):
    """`F.locally_connected_transpose1d` on (batch, channels, length)."""

    _rank, _function = 1, staticmethod(F.locally_connected_transpose1d)


class LocallyConnectedTranspose2d(_LocallyConnectedTranspose):
    """`F.locally_connected_transpose2d` on (batch, channels, height, width)."""

    _rank, _function = 2, staticmethod(F.locally_connected_transpose2d)


class LocallyConnectedTranspose3d(_LocallyConnectedTranspose):
    """`F.locally_connected_transpose3d` on (batch, channels, depth, height, width)."""

    _rank, _function = 3, staticmethod(F.locally_connected_transpose3d)
