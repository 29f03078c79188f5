"""Dense, convolutional, locally connected and tiled layers: windows and one contraction.

They differ only in the axes of the weight:

    dense               (units, inputs)
    convolution         (unit channels, input channels, *taps)
    locally connected   (*positions, unit channels, input channels, *taps)
    tiled               (*period, unit channels, input channels, *taps), repeated along the positions

A transposed layer runs the same links the other way: the contraction, then the adjoint of the windows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.joining import tile
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.shortcuts import affine, contracted
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import WINDOWED, native
from tinygrad_de.native.rounding import cut_to, round_sides, with_sides
from tinygrad_de.nn.functional.arguments import (
    RANKS,
    Padding,
    Sizes,
    check_shape,
    check_spatial,
    floats,
    named,
    one_of,
    per_axis,
    planner,
)
from tinygrad_de.nn.functional.padding import NUMPY_MODES, Widths, pad_last, padding_widths, spans, window_counts
from tinygrad_de.ops import Shape
from tinygrad_de.ops.contraction import CONTRACT, Labels
from tinygrad_de.ops.movement import OVERLAP_ADD, RESHAPE, WINDOWS

__all__ = [
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear",
    "linear_transpose", "locally_connected1d", "locally_connected2d", "locally_connected3d",
    "locally_connected_transpose1d", "locally_connected_transpose2d", "locally_connected_transpose3d", "tiled_conv1d",
    "tiled_conv2d", "tiled_conv3d",
]  # fmt: skip

# The labels of the contraction. A unit sees a field of inputs, through taps.
BATCH, GROUP, UNIT, FIELD = range(4)
POSITIONS, TAPS = (4, 5, 6), (7, 8, 9)


@functools.lru_cache(maxsize=512)
def _dense_labels(name: str, x: Shape, weight: Shape, bias: Shape | None, transposed: bool) -> Labels:
    if len(weight) != 2:
        raise ValueError(f"{name}: the weight has shape {weight}, but must be a matrix")
    inputs, outputs = weight if transposed else weight[::-1]
    if x[-1:] != (inputs,):
        raise ValueError(
            f"{name}: the input has shape {x}, but the weight {weight} needs {inputs} features on its last axis. "
            "Flatten the input, or change in_features"
        )
    check_shape(name, "the bias", bias, (outputs,))
    lead = tuple(range(2, len(x) + 1))
    return (*lead, 0), (0, 1) if transposed else (1, 0), (*lead, 1)


def _dense(name: str, x: Any, weight: Any, bias: Any, transposed: bool) -> Tensor:
    x, weight = floats(x, weight)
    if bias is None:
        return contracted(x, weight, _dense_labels(name, x._value.shape, weight._value.shape, None, transposed))
    bias = as_tensor(bias)
    labels = _dense_labels(name, x._value.shape, weight._value.shape, bias._value.shape, transposed)
    return affine(x, weight, bias, labels)


@composite
def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """x Wᵀ + b, for x (..., in), weight (out, in) and bias (out,).

    >>> linear([1.0, 2.0], [[3.0, 4.0]], [0.5])
    Tensor([11.5])
    """
    return _dense("linear", x, weight, bias, False)


@composite
def linear_transpose(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """x W + b, for x (..., in), weight (in, out) and bias (out,): `linear` with the same weight, run backwards."""
    return _dense("linear_transpose", x, weight, bias, True)


class Geometry(NamedTuple):
    """Where a layer's windows lie. `extents` is the size of the side that they slide over, with its padding."""

    widths: Widths
    extents: Shape
    strides: Shape
    dilations: Shape
    positions: Shape
    output_size: Shape


def geometry(
    name: str, size: Shape, taps: Shape, stride: Any, padding: Any, dilation: Any, output_padding: Any = None
) -> Geometry:
    """The geometry for an input of `size`. The layer is transposed if it has an `output_padding`."""
    rank = len(size)
    strides, dilations = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
    span = spans(per_axis(name, "kernel_size", taps, rank), dilations)
    if output_padding is None:
        widths = padding_widths(name, padding, size, span, strides)
        positions = window_counts(name, size, widths, span, strides)
        return Geometry(
            widths, tuple(n + sum(w) for n, w in zip(size, widths)), strides, dilations, positions, positions
        )
    extra = per_axis(name, "output_padding", output_padding, rank, 0)
    if any(cells >= max(limits) for cells, *limits in zip(extra, strides, dilations)):
        raise ValueError(f"{name}: output_padding {extra} must be less than stride {strides} or dilation {dilations}")
    extents = tuple((n - 1) * s + k for n, s, k in zip(size, strides, span))
    same_size = tuple(n * s for n, s in zip(size, strides))
    crops = padding_widths(name, padding, same_size, span, strides)
    output_size = same_size if padding == "same" else tuple(n - sum(crop) for n, crop in zip(extents, crops))
    output_size = tuple(n + cells for n, cells in zip(output_size, extra))
    if min(output_size + size) < 1:
        raise ValueError(f"{name}: an input of size {size} with padding {padding} leaves no output. Use less padding")
    widths = tuple((-before, n + before - extent) for (before, _), n, extent in zip(crops, output_size, extents))
    return Geometry(widths, extents, strides, dilations, size, output_size)


class _Plan(NamedTuple):
    geometry: Geometry
    taps: Shape
    labels: Labels
    grouped: tuple[Shape, Shape, Shape] | None
    """The shapes of the input and the weight with the groups split off, and of the result with them merged."""
    bias_shape: Shape


@planner
def _plan(name: str, rank: int, sharing: str, x: Shape, weight: Shape, bias: Any, groups: int, *options: Any) -> _Plan:
    check_spatial(name, x, rank)
    own_axes, transposed = rank * (sharing != "all"), options[-1] is not None
    if len(weight) != own_axes + 2 + rank:
        axes = ["*positions" if sharing == "none" else "*period"] * bool(own_axes)
        axes += ["in_channels, out_channels" if transposed else "out_channels, in_channels", "*kernel_size"]
        raise ValueError(
            f"{name}: the weight has shape {weight}, but needs {own_axes + 2 + rank} axes: {', '.join(axes)}"
        )
    batch, channels, size = x[: -rank - 1], x[-rank - 1], x[-rank:]
    (units, field), taps = weight[own_axes:-rank], weight[-rank:]
    if units % as_count(name, "groups", groups):
        raise ValueError(f"{name}: the weight's {units} channels do not divide into {groups} groups")
    inputs, outputs = (units, field * groups) if transposed else (field * groups, units)
    if channels != inputs:
        raise ValueError(f"{name}: the input {x} has {channels} channels, but the weight {weight} needs {inputs}")
    found = geometry(name, size, taps, *options)
    if sharing == "none" and weight[:rank] != found.positions:
        raise ValueError(
            f"{name}: the weight is for {weight[:rank]} positions, but an input of size {size} has {found.positions}. "
            "A locally connected layer takes only the input_size that it was built for"
        )
    if sharing == "period":
        per_axis(name, "period", weight[:rank], rank)
    per_unit = (outputs, *found.output_size)
    if sharing == "none" or bias != (outputs,):
        check_shape(name, "the bias", bias, (outputs,) if sharing == "all" else per_unit)
    group = (GROUP,) * (groups > 1)
    lead = (BATCH,) * len(batch) + group
    window_labels, unit_labels = (*lead, FIELD, *POSITIONS[:rank], *TAPS[:rank]), (*lead, UNIT, *POSITIONS[:rank])
    labels = (window_labels, (*POSITIONS[:own_axes], *group, UNIT, FIELD, *TAPS[:rank]), unit_labels)
    grouped = (*batch, groups, inputs // groups, *size), (groups, units // groups, field, *taps), batch + per_unit
    bias_shape = (outputs,) + (1,) * rank if bias == (outputs,) else per_unit
    return _Plan(found, taps, labels[::-1] if transposed else labels, grouped if group else None, bias_shape)


def _connect(
    name: str,
    rank: int,
    sharing: str,
    operands: tuple[Any, Any, Any],
    options: tuple[Any, ...],
    groups: int = 1,
    padding_mode: str = "zeros",
    padding_value: float = 0,
) -> Tensor:
    """`sharing` is "all", "period" or "none". `options` are stride, padding, dilation and output padding or None."""
    x, weight = floats(*operands[:2])
    bias = None if operands[2] is None else as_tensor(operands[2])
    plan: _Plan = _plan(
        name, rank, sharing, x.shape, weight.shape, None if bias is None else bias.shape, groups, *options
    )
    widths, extents, strides, dilations, positions, _ = plan.geometry
    if plan.grouped:
        x, weight = apply(RESHAPE, x, shape=plan.grouped[0]), apply(RESHAPE, weight, shape=plan.grouped[1])
    if sharing == "period":
        repeats = [-(-count // period) for count, period in zip(positions, weight.shape)]
        weight = tile(weight, (*repeats, *[1] * (rank + 2)))[tuple(map(slice, positions))]
    if options[-1] is None:
        one_of(name, "padding_mode", padding_mode, NUMPY_MODES)
        x = pad_last(x, widths, padding_mode, padding_value)
        x = apply(WINDOWS, x, sizes=plan.taps, strides=strides, dilations=dilations)
        y = apply(CONTRACT, x, weight, labels=plan.labels)
    else:
        y = apply(CONTRACT, x, weight, labels=plan.labels)
        y = pad_last(apply(OVERLAP_ADD, y, extents=extents, strides=strides, dilations=dilations), widths)
    if plan.grouped:
        y = apply(RESHAPE, y, shape=plan.grouped[2])
    if bias is None:
        return y
    return y + (bias if bias.shape == plan.bias_shape else apply(RESHAPE, bias, shape=plan.bias_shape))


def _convolve(x: Any, weight: Any, bias: Any, name: str, rank: int, *settings: Any) -> Tensor:
    return _connect(name, rank, "all", (x, weight, bias), *settings)


_convolve_if_large, _convolve_natively = native(WINDOWED)(_convolve), native()(_convolve)


def _has_many_windows(x: Any, weight: Any) -> bool:
    """NumPy would copy each element once for every tap."""
    both = isinstance(x, Tensor) and isinstance(weight, Tensor)
    return both and x._value.size * math.prod(weight._value.shape[2:]) >= 4 * WINDOWED


def _convolution(rank: int) -> Callable[..., Tensor]:
    name = f"conv{rank}d"

    def conv(
        x: TensorLike,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
        padding_value: float = 0,
    ) -> Tensor:
        """y[n, o, p] = bias[o] + Σ weight[o, c, k] x[n, c, p stride + k dilation], summed over channels c and taps k.

        x is (batch, in_channels, *size) or unbatched, and weight (out_channels, in_channels / groups, *kernel_size).

        >>> conv1d([[1.0, 2.0, 4.0]], [[[-1.0, 1.0]]])
        Tensor([[1., 2.]])
        """
        options, sides = (stride, padding, dilation, None), round_sides(x, rank, WINDOWED)
        if sides is None or padding_mode != "zeros" or type(padding_value) is not int or padding_value:
            run = _convolve_natively if _has_many_windows(x, weight) else _convolve_if_large
            return run(x, weight, bias, name, rank, options, groups, padding_mode, padding_value)
        x, weight = floats(x, weight)
        found = _plan(name, rank, "all", x.shape, weight.shape, None, groups, *options).geometry
        options = (stride, found.widths, dilation, None)
        y = _convolve_natively(with_sides(x, sides), weight, bias, name, rank, options, groups)
        return cut_to(y, found.positions)

    return named(name, conv)


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{rank}d"

    def conv_transpose(
        x: TensorLike,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """The adjoint of convolution with the same weight, (in_channels, out_channels / groups, *kernel_size).

        The output's size is (size - 1) stride + dilation (kernel_size - 1) + 1 - 2 padding + output_padding.

        >>> conv_transpose1d([[1.0, 2.0]], [[[1.0, 10.0]]], stride=2)
        Tensor([[ 1., 10.,  2., 20.]])
        """
        return _connect(name, rank, "all", (x, weight, bias), (stride, padding, dilation, output_padding or 0), groups)

    return named(name, native(WINDOWED)(conv_transpose))


def _local(name: str, rank: int, sharing: str, description: str) -> Callable[..., Tensor]:
    def local(
        x: TensorLike,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        *,
        padding_mode: str = "zeros",
        padding_value: float = 0,
    ) -> Tensor:
        options = (stride, padding, dilation, None)
        return _connect(name, rank, sharing, (x, weight, bias), options, 1, padding_mode, padding_value)

    local.__doc__ = description
    return named(name, native(WINDOWED)(local))


_LOCAL = """Convolution with its own kernel at each position.

y[n, o, p] = bias[o, p] + Σ weight[p, o, c, k] x[n, c, p stride + k dilation], summed over channels c and taps k.
The weight is (*output_size, out_channels, in_channels, *kernel_size), and the bias (out_channels, *output_size).

>>> locally_connected1d([[1.0, 2.0, 4.0]], [[[[1.0, 1.0]]], [[[-1.0, 1.0]]]])
Tensor([[3., 2.]])
"""
_TILED = """Convolution whose kernels repeat with a period: position p uses weight[p % period].

The weight is (*period, out_channels, in_channels, *kernel_size). The bias is (out_channels,), or one for each unit.

>>> tiled_conv1d([[1.0, 2.0, 3.0]], [[[[1.0]]], [[[-1.0]]]])
Tensor([[ 1., -2.,  3.]])
"""


def _transposed_local(rank: int) -> Callable[..., Tensor]:
    name = f"locally_connected_transpose{rank}d"

    def local_transpose(
        x: TensorLike,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
    ) -> Tensor:
        """The adjoint of the locally connected layer with the same weight.

        The weight is (*input_size, in_channels, out_channels, *kernel_size), and the bias (out_channels, *output_size).
        """
        return _connect(name, rank, "none", (x, weight, bias), (stride, padding, dilation, output_padding or 0))

    return named(name, native(WINDOWED)(local_transpose))


conv1d, conv2d, conv3d = map(_convolution, RANKS)
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, RANKS)
locally_connected1d, locally_connected2d, locally_connected3d = (
    _local(f"locally_connected{rank}d", rank, "none", _LOCAL) for rank in RANKS
)
locally_connected_transpose1d, locally_connected_transpose2d, locally_connected_transpose3d = map(
    _transposed_local, RANKS
)
tiled_conv1d, tiled_conv2d, tiled_conv3d = (_local(f"tiled_conv{rank}d", rank, "period", _TILED) for rank in RANKS)
