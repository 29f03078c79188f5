"""ONNX operators spelled with our public functions: `OPS[op_type](*inputs, **attributes)`."""

import functools
import math

import numpy as np
import onnx

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn


class Unsupported(Exception):
    """The case uses an option that our function does not have."""


def need(condition, reason):
    if not condition:
        raise Unsupported(reason)


def ints(x):
    return None if x is None else x.tolist()


def dtype_of(code):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    need(is_supported(dtype), UNSUPPORTED_DTYPE)
    return dtype


def is_supported(dtype):
    return dtype.name in ("float32", "float64", "bool") or dtype.kind in "iu"


UNSUPPORTED_DTYPE = "dtypes other than float32, float64, integers and bool"
OPS = {
    op: getattr(td, name or op.lower())
    for op, _, name in (
        pair.partition("=")
        for pair in """Abs Acos=arccos Acosh=arccosh Add And=logical_and Asin=arcsin Asinh=arcsinh Atan=arctan
        Atanh=arctanh BitwiseAnd=bitwise_and BitwiseNot=invert BitwiseOr=bitwise_or BitwiseXor=bitwise_xor Ceil Clip Cos
        Cosh Equal Erf Exp Expm1 Floor Greater GreaterOrEqual=greater_equal Identity=copy IsNaN Less
        LessOrEqual=less_equal Log Log1p MatMul Mul=multiply Neg=negative Not=logical_not Or=logical_or Reciprocal Relu
        Round Sigmoid Sign Sin Sinh Sqrt Sub=subtract Tan Tanh Where Xor=logical_xor""".split()  # noqa: SIM905
    )
}


def op(*names):
    def register(function):
        OPS.update(dict.fromkeys(names, function))
        return function

    return register


def reduction(function):
    def reduce(x, axes=None, keepdims=1, noop_with_empty_axes=0):
        axis = ints(axes) or (() if noop_with_empty_axes else None)
        need(x.size or function not in (td.max, td.min), "max and min of no elements raise, as in NumPy")
        return function(x, axis=axis, keepdims=bool(keepdims)).astype(x.dtype)

    return reduce


def position(function):
    def find(x, axis=0, keepdims=1, select_last_index=0):
        found = function(td.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return find


def running(function, neutral):
    def accumulate(x, axis, exclusive=0, reverse=0):
        axis = axis.item()
        x = td.flip(x, axis) if reverse else x
        if exclusive:
            x = td.roll(x, 1, axis)
            x[(*[slice(None)] * (axis % x.ndim), 0)] = neutral
        return td.flip(function(x, axis, x.dtype), axis if reverse else ())

    return accumulate


def loss(function):
    def apply(x, target, weight=None, reduction="mean", ignore_index=-100):
        return function(x, target, weight, ignore_index, reduction), F.log_softmax(x, 1)

    return apply


def spatial(x):
    return tuple(range(2, x.ndim))


OPS |= {
    "ArgMax": position(td.argmax),
    "ArgMin": position(td.argmin),
    "BitShift": lambda a, b, direction: a << b if direction == "LEFT" else a >> b,
    "Cast": lambda x, to, **_: x.astype(dtype_of(to)),
    "CastLike": lambda x, like, **_: x.astype(like.dtype),
    "Celu": F.celu,
    "Compress": lambda x, mask, axis=None: td.take(x, td.nonzero(mask)[0], axis),
    "Concat": lambda *xs, axis: td.concatenate(xs, axis),
    "ConstantOfShape": lambda shape, value: td.full(ints(shape), onnx.numpy_helper.to_array(value).reshape(())),
    "CumProd": running(td.cumprod, 1),
    "CumSum": running(td.cumsum, 0),
    "Det": td.linalg.det,
    "Div": lambda a, b: (a / b).astype(a.dtype),
    "Einsum": lambda *xs, equation: td.einsum(equation, *xs),
    "Elu": F.elu,
    "Expand": lambda x, shape: td.broadcast_to(x, np.broadcast_shapes(x.shape, ints(shape))),
    "EyeLike": lambda x, k=0, dtype=None: td.eye(*x.shape, k, dtype_of(dtype) if dtype else x.dtype),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, axis=0: td.take(x, indices, axis),
    "Gelu": F.gelu,
    "GlobalAveragePool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "GlobalMaxPool": lambda x: x.max(spatial(x), keepdims=True),
    "GroupNormalization": lambda x, w, b, num_groups, epsilon=1e-5: F.group_norm(x, num_groups, w, b, epsilon),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: F.hardsigmoid(6 * (alpha * x + beta) - 3),
    "HardSwish": F.hardswish,
    "InstanceNormalization": lambda x, w, b, epsilon=1e-5: F.group_norm(x, x.shape[1], w, b, epsilon),
    "IsInf": lambda x, detect_negative=1, detect_positive=1: (
        td.isinf(x) & td.where(x > 0, bool(detect_positive), bool(detect_negative))
    ),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "LogSoftmax": F.log_softmax,
    "Max": lambda *xs: functools.reduce(td.maximum, xs),
    "Mean": lambda *xs: td.stack(xs).mean(0),
    "Min": lambda *xs: functools.reduce(td.minimum, xs),
    "Mod": lambda a, b, fmod=0: td.fmod(a, b) if fmod else a % b,
    "Mish": F.mish,
    "NegativeLogLikelihoodLoss": loss(F.nll_loss),
    "NonZero": lambda x: td.stack(td.nonzero(x)),
    "PRelu": lambda x, slope: F.prelu(x.reshape(-1, slope.size), slope.ravel()).reshape(x.shape),
    "Pow": lambda a, b: (a**b).astype(a.dtype),
    "RMSNormalization": lambda x, w, axis=-1, epsilon=1e-5: F.rms_norm(x, x.shape[axis:], w, epsilon),
    "Range": lambda start, stop, step: td.arange(start.item(), stop.item(), step.item(), start.dtype),
    "ReduceL1": reduction(lambda x, **keywords: abs(x).sum(**keywords)),
    "ReduceL2": reduction(td.linalg.norm),
    "ReduceLogSum": reduction(lambda x, **keywords: x.sum(**keywords).log()),
    "ReduceLogSumExp": reduction(td.logsumexp),
    "ReduceMax": reduction(td.max),
    "ReduceMean": reduction(td.mean),
    "ReduceMin": reduction(td.min),
    "ReduceProd": reduction(td.prod),
    "ReduceSum": reduction(td.sum),
    "ReduceSumSquare": reduction(lambda x, **keywords: x.square().sum(**keywords)),
    "Softmax": F.softmax,
    "SoftmaxCrossEntropyLoss": loss(F.cross_entropy),
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Squeeze": lambda x, axes=None: td.squeeze(x, ints(axes)),
    "Sum": lambda *xs: sum(xs),
    "Swish": lambda x, alpha=1: F.silu(alpha * x) / alpha,
    "Tile": lambda x, counts: td.tile(x, ints(counts)),
    "TopK": lambda x, k, axis=-1, largest=1, sorted=1: td.topk(x, k.item(), axis, bool(largest)),
    "Transpose": lambda x, perm=None: td.transpose(x, perm),
    "Trilu": lambda x, k=0, upper=1: (td.triu if upper else td.tril)(x, int(k)),
    "Unsqueeze": lambda x, axes: td.expand_dims(x, ints(axes)),
    "Upsample": lambda x, scales, mode: F.interpolate(x, scale_factor=ints(scales)[2:], mode=mode),
}


@op("Selu")
def _selu(x, alpha=None, gamma=None):
    return F.selu(x) if alpha is None else gamma * F.elu(x, alpha)


@op("Gemm")
def _gemm(a, b, c=0, alpha=1, beta=1, transA=0, transB=0):
    return alpha * F.linear(a.mT if transA else a, b if transB else b.T) + beta * c


@op("Reshape")
def _reshape(x, shape, allowzero=0):
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))])


@op("Slice")
def _slice(x, starts, ends, axes=None, steps=None):
    key = [slice(None)] * x.ndim
    for axis, *bounds in zip(ints(axes) or range(x.ndim), ints(starts), ints(ends), ints(steps) or [1] * x.ndim):
        key[axis] = slice(*bounds)
    return x[tuple(key)]


@op("Split")
def _split(x, sizes=None, axis=0, num_outputs=None, *, output_count):
    sizes = ints(sizes) or [-(-x.shape[axis] // output_count)] * output_count
    return td.split(x, np.cumsum(sizes)[:-1], axis)


@op("Pad")
def _pad(x, pads, value=None, axes=None, mode="constant"):
    widths = np.zeros((x.ndim, 2), int)
    widths[ints(axes) or slice(None)] = pads.numpy().reshape(2, -1).T
    need(widths.min() >= 0, "negative padding raises, as in NumPy")
    return td.pad(x, widths, mode, constant_values=0 if value is None else value)


def _coordinates(indices, axis):
    grids = list(td.meshgrid(*map(td.arange, indices.shape), indexing="ij"))
    grids[axis] = indices
    return tuple(grids)


@op("GatherElements")
def _gather_elements(x, indices, axis=0):
    return td.take_along_axis(x, indices, axis)


@op("GatherND")
def _gather_nd(x, indices, batch_dims=0):
    return x[(*[grid[..., 0] for grid in _coordinates(indices, -1)[:batch_dims]], *td.unstack(indices, -1))]


def _stored(x, key, values, reduction):
    need(reduction in ("none", "add"), "scatters that multiply, or keep a maximum or minimum")
    if reduction == "add":
        return x + td.segment_sum(values, td.arange(x.size).reshape(x.shape)[key], x.size).reshape(x.shape)
    x[key] = values
    return x


OPS["Scatter"] = OPS["ScatterElements"] = lambda x, indices, values, axis=0, reduction="none": _stored(
    x, _coordinates(indices, axis), values, reduction
)
OPS["ScatterND"] = lambda x, indices, values, reduction="none": _stored(x, td.unstack(indices, -1), values, reduction)


@op("OneHot")
def _one_hot(indices, depth, values, axis=-1):
    indices, depth = indices.astype("int64"), int(depth.item())
    need(((indices >= -depth) & (indices < depth)).all(), "an index out of range raises")
    return values[td.moveaxis(F.one_hot(indices % depth, depth), -1, axis).astype("int64")]


@op("LpNormalization")
def _lp_normalization(x, axis=-1, p=2):
    length = td.linalg.norm(x, p, axis, keepdims=True)
    return td.where(length == 0, 0, x / length)


def _padding(x, pads, auto_pad):
    """Our padding argument, and the axes to flip before and after so that "same" puts its extra cell first."""
    if auto_pad.startswith("SAME"):
        return "same", spatial(x) if auto_pad == "SAME_LOWER" else ()
    return tuple(zip(pads[: x.ndim - 2], pads[x.ndim - 2 :])) if pads else 0, ()


@op("Conv")
def _conv(x, w, b=None, *, strides=1, pads=None, dilations=1, group=1, auto_pad="", kernel_shape=None):
    padding, axes = _padding(x, pads, auto_pad)
    conv = getattr(F, f"conv{x.ndim - 2}d")
    return td.flip(conv(td.flip(x, axes), td.flip(w, axes), b, strides, padding, dilations, group), axes)


@op("ConvTranspose")
def _conv_transpose(
    x, w, b=None, *, strides=1, pads=None, dilations=1, group=1, auto_pad="", output_padding=0, output_shape=None, **_
):
    conv = functools.partial(
        getattr(F, f"conv_transpose{x.ndim - 2}d"), x, w, b, strides, groups=group, dilation=dilations
    )
    if output_shape:
        output_padding = tuple(wanted - size for wanted, size in zip(output_shape, conv().shape[2:]))
    return conv(padding=_padding(x, pads, auto_pad)[0], output_padding=output_padding)


def pool(kind):
    def apply(x, kernel_shape, strides=1, pads=None, dilations=None, auto_pad="", ceil_mode=0, *, output_count, **rest):
        need(output_count == 1, "ONNX numbers the indices of max pooling across the whole batch")
        padding, axes = _padding(x, pads, auto_pad)
        options = {"count_include_pad": bool(rest.get("count_include_pad"))} if kind == "avg" else {}
        need(kind == "max" or not dilations, "average pooling has no dilation, as in PyTorch")
        options |= {"dilation": dilations} if dilations else {}
        function = getattr(F, f"{kind}_pool{x.ndim - 2}d")
        result = function(td.flip(x, axes), kernel_shape, strides, padding, ceil_mode=bool(ceil_mode), **options)
        return td.flip(result, axes).astype(x.dtype)

    return apply


OPS["MaxPool"], OPS["AveragePool"] = pool("max"), pool("avg")


@op("Col2Im")
def _col2im(x, image, block, strides=1, dilations=1, pads=None):
    rank = len(image)
    before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
    extents = image.numpy() + before + after
    counts = (extents - np.multiply(dilations, block.numpy() - 1) - 1) // strides + 1
    patches = x.reshape(len(x), -1, block.prod().item(), x.shape[-1]).mT.reshape(len(x), -1, *counts, *ints(block))
    return td.overlap_add(patches, extents, strides, dilations)[(..., *map(slice, before, extents - after))]


@op("Resize")
def _resize(x, roi=None, scales=None, sizes=None, *, mode="nearest", axes=(0, 1, 2, 3), **options):
    grid = options.pop("coordinate_transformation_mode", "half_pixel")
    rounding = options.pop("nearest_mode", "round_prefer_floor") if mode == "nearest" else None
    ours = {
        ("nearest", "asymmetric", "floor"): "nearest",
        ("nearest", "half_pixel", "round_prefer_ceil"): "nearest-exact",
        ("nearest", "half_pixel", "round_prefer_floor"): "nearest-exact",
        **{
            (name, known, None): f"bi{name}"
            for name in ("linear", "cubic")
            for known in ("half_pixel", "align_corners")
        },
    }.get((mode, grid, rounding))
    need(ours and not options, "resizing options that PyTorch's interpolate lacks")
    wanted = [dict(zip(axes, ints(scales if sizes is None else sizes)))[axis] for axis in (2, 3)]
    exact = sizes is not None or all((n * scale).is_integer() for n, scale in zip(x.shape[2:], wanted))
    need(exact or grid != "align_corners", "ONNX places corners by the size before rounding, PyTorch after")
    mirrored = (2, 3) if rounding == "round_prefer_floor" and exact else ()
    how = {"scale_factor" if sizes is None else "size": wanted, "align_corners": grid == "align_corners" or None}
    return td.flip(F.interpolate(td.flip(x, mirrored), mode=ours, **how), mirrored)


@op("BatchNormalization")
def _batch_norm(x, w, b, mean, var, epsilon=1e-5, training_mode=0):
    old, count = var.copy(), x.size // x.shape[1]
    y = F.batch_norm(x, mean, var, w, b, bool(training_mode), 0.1, epsilon)
    return y, mean, 0.9 * old + (var - 0.9 * old) * (count - 1) / count  # ONNX keeps the biased variance.


@op("LayerNormalization")
def _layer_norm(x, w, b=None, axis=-1, epsilon=1e-5):
    over = {"axis": tuple(range(x.ndim)[axis:]), "keepdims": True}
    return F.layer_norm(x, x.shape[axis:], w, b, epsilon), x.mean(**over), (x.var(**over) + epsilon) ** -0.5


@op("Dropout")
def _dropout(x, ratio=0.5, training=False, seed=None):
    need(not (training and ratio), "the expected values come from NumPy's random numbers")
    return F.dropout(x, float(ratio), bool(training)), td.ones_like(x, bool)


def recurrent(layer, gate_order):
    def apply(x, w, r, b=None, lengths=None, *state, hidden_size, direction="forward", layout=0):
        need(lengths is None and not state, "LSTM peepholes and sequence lengths")
        alike = (w == w[:, :1]).all() and (r == r[:, :1]).all() and (b is None or not b[:, b.shape[1] // 2 :].any())
        need(layer is not nn.GRU or alike, "ONNX's GRU resets the state before its product, PyTorch's and ours after")
        model = layer(x.shape[-1], hidden_size, bidirectional=direction == "bidirectional")
        b = td.zeros((len(w), 2 * w.shape[1])) if b is None else b
        weights = {"weight_ih": w, "weight_hh": r, **dict(zip(("bias_ih", "bias_hh"), td.split(b, 2, 1)))}
        model.load_state_dict({
            f"{name}_l0{suffix}": td.concatenate([td.split(value, len(gate_order))[gate] for gate in gate_order])
            for name, values in weights.items()
            for suffix, value in zip(("", "_reverse"), values)
        })  # fmt: skip
        time = (0,) if direction == "reverse" else ()
        y, finals = model(td.flip(x.swapaxes(0, layout), time))
        y = td.flip(y, time).reshape(*y.shape[:2], len(w), hidden_size)
        finals = finals if layer is nn.LSTM else (finals,)
        return y.swapaxes(0, 1) if layout else y.swapaxes(1, 2), *[final.swapaxes(0, layout) for final in finals]

    return apply


OPS |= {"RNN": recurrent(nn.RNN, [0]), "GRU": recurrent(nn.GRU, [1, 0, 2]), "LSTM": recurrent(nn.LSTM, [0, 2, 3, 1])}


@op("Attention")
def _attention(q, k, v, mask=None, past_k=None, past_v=None, lengths=None, *, output_count, is_causal=0, **options):
    heads = options.pop("q_num_heads", None), options.pop("kv_num_heads", None)
    scale, flat = options.pop("scale", None), q.ndim == 3
    need(
        not options and lengths is None and output_count < 4, "attention soft caps, windows, lengths and score outputs"
    )
    if flat:
        q, k, v = (x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2) for x, n in zip((q, k, v), (*heads, heads[1])))
    if past_k is not None:
        need(not is_causal, "causal attention after cached keys")
        k, v = td.concatenate([past_k, k], 2), td.concatenate([past_v, v], 2)
    keys, values = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    y = F.scaled_dot_product_attention(q, keys, values, mask, is_causal=bool(is_causal), scale=scale)
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if flat else y, k, v
