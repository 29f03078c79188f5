"""Each row of the tests' op table, and the layers' functions, forward and backward, at a small and a large size.

The large size repeats the inputs along their first axis. A row is compared only if PyTorch runs the same line, and
gives the same values.
"""

import functools
import timeit
import warnings

import numpy as np

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from benchmarks.timing import EAGER, JIT, TORCH

LARGE, SECONDS = 500_000, 0.03

_ONE_INPUT = "celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish normalize relu6 selu silu"
_ONE_INPUT += " softplus softsign softshrink hardshrink tanhshrink"
_TWO_INPUTS = "mse_loss l1_loss huber_loss smooth_l1_loss binary_cross_entropy_with_logits cosine_similarity"
_TWO_INPUTS += " pairwise_distance soft_margin_loss"
_ROWS, _IMAGES = (4, 200), (2, 16, 12, 12)
_LAYERS = {
    **{name: (lambda F, x, name=name: getattr(F, name)(x), _ROWS) for name in _ONE_INPUT.split()},
    **{name: (lambda F, x, y, name=name: getattr(F, name)(x, y), _ROWS, _ROWS) for name in _TWO_INPUTS.split()},
    "softmax": (lambda F, x: F.softmax(x, -1), _ROWS),
    "log_softmax": (lambda F, x: F.log_softmax(x, -1), _ROWS),
    "layer_norm": (lambda F, x: F.layer_norm(x, (200,)), _ROWS),
    "rms_norm": (lambda F, x: F.rms_norm(x, (200,)), _ROWS),
    "batch_norm": (lambda F, x: F.batch_norm(x, None, None, training=True), _IMAGES),
    "group_norm": (lambda F, x: F.group_norm(x, 4), _IMAGES),
    "instance_norm": (lambda F, x: F.instance_norm(x), _IMAGES),
    "local_response_norm": (lambda F, x: F.local_response_norm(x, 3), _IMAGES),
    "max_pool2d": (lambda F, x: F.max_pool2d(x, 3, 2, 1), _IMAGES),
    "avg_pool2d": (lambda F, x: F.avg_pool2d(x, 2), _IMAGES),
    "adaptive_avg_pool2d": (lambda F, x: F.adaptive_avg_pool2d(x, 5), _IMAGES),
    "interpolate": (lambda F, x: F.interpolate(x, scale_factor=2, mode="bilinear"), _IMAGES),
    "pad, reflected": (lambda F, x: F.pad(x, (2, 2, 2, 2), "reflect"), _IMAGES),
    "pixel_shuffle": (lambda F, x: F.pixel_shuffle(x, 2), _IMAGES),
    "unfold": (lambda F, x: F.unfold(x, 3), _IMAGES),
    "conv_transpose2d": (lambda F, x, w: F.conv_transpose2d(x, w[:16], stride=2), _IMAGES, (16, 8, 4, 4)),
    "depthwise conv2d": (lambda F, x, w: F.conv2d(x, w[:16], groups=16), _IMAGES, (16, 1, 3, 3)),
    "attention": (lambda F, *x: F.scaled_dot_product_attention(*x), *[(1, 4, 64, 16)] * 3),
}


def _cases():
    """Each one's name, function of a namespace, our namespace, PyTorch's, and arrays."""
    import torch

    from tests.op_table import CASES

    for case in CASES:
        yield case.name, case.function, td, torch, case.arrays("float32")
    generator = np.random.default_rng(0)
    for name, (function, *shapes) in _LAYERS.items():
        arrays = [generator.standard_normal(shape, np.float32) for shape in shapes]
        yield f"F.{name}", function, F, torch.nn.functional, arrays


def _enlarged(arrays):
    """Ways to make the inputs large: all that have the first one's length, or that one alone."""
    if not arrays or not arrays[0].ndim or not arrays[0].size:
        return
    first, generator = arrays[0], np.random.default_rng(0)

    def repeated(x):
        x = np.tile(x, (LARGE // first.size, *[1] * (x.ndim - 1)))
        return x * generator.uniform(0.99, 1, x.shape).astype(x.dtype) if x.dtype.kind == "f" else x

    yield [repeated(x) if x.ndim == first.ndim and len(x) == len(first) else x for x in arrays]
    yield [repeated(first), *arrays[1:]]


def _step(function, namespace, tensors):
    def step():
        for x in tensors:
            x.grad = None
        y = function(namespace, *tensors)
        if y.requires_grad:
            (y * y).sum().backward()
        return y.detach()

    return step


def _seconds(step):
    once = min(timeit.repeat(step, number=1, repeat=2))
    calls = max(1, int(SECONDS / 3 / once))
    return min(timeit.repeat(step, number=calls, repeat=3)) / calls


def _measure(function, own, theirs, arrays, names):
    """None if PyTorch spells it differently, or it does not take this size."""
    import torch

    leaves = [td.Tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    peers = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    steps = {EAGER: _step(function, own, leaves), TORCH: _step(function, theirs, peers)}
    try:
        planned = td.jit(lambda: function(own, *leaves)).program()[0]
        if max((x.size for x in planned.steps), default=0) > 50 * LARGE:
            return None
        np.testing.assert_allclose(steps[TORCH]().numpy(), steps[EAGER]().numpy(), rtol=1e-2, atol=1e-2)
    except Exception:
        return None
    steps[JIT] = td.jit(steps[EAGER])
    return {name: {"seconds": _seconds(step)} for name, step in steps.items() if name in (*names, TORCH)}


def results(names):
    with warnings.catch_warnings(action="ignore"):
        for name, *case, arrays in _cases():
            measure = functools.partial(_measure, *case, names=names)
            if small := measure(arrays):
                yield {"name": f"{name}, small", "group": "operations", "timings": small}
                if large := next(filter(None, map(measure, _enlarged(arrays))), None):
                    yield {"name": f"{name}, large", "group": "operations", "timings": large}
