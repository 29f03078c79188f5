"""A function or layer with nothing to do still returns a tensor of its own, unless PyTorch returns the input."""

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn

ONE = np.ones((1, 1, 1, 1), "float32")
# Each takes (1, 1, 2, 2), and at most moves its values about.
IDLE = {
    "interpolate": lambda x: [
        F.interpolate(x, (2, 2), mode=mode) for mode in ("nearest", "nearest-exact", "area", "bilinear", "bicubic")
    ],
    "pad": lambda x: [
        F.pad(x, widths, mode) for widths in [(), (0, 0), (0, -1)] for mode in ("constant", "reflect", "circular")
    ],
    "pooling": lambda x: [F.max_pool2d(x, 1), F.avg_pool2d(x, 1), F.max_pool2d(x, 1, return_indices=True)[0]],
    "adaptive pooling": lambda x: [F.adaptive_max_pool2d(x, None), F.adaptive_avg_pool2d(x, 2)],
    "unpooling": lambda x: [F.max_unpool2d(x, np.arange(4).reshape(x.shape), 1)],
    "shuffles": lambda x: [function(x, n) for function, n in [(F.pixel_shuffle, 1), (F.pixel_unshuffle, 1)]],
    "patches": lambda x: [F.unfold(x, 1), F.unfold(x, 2), F.fold(x[0], (1, 2), 1), F.pixel_unshuffle(x, 2)],
    "sampling": lambda x: [F.grid_sample(x, F.affine_grid(td.eye(2, 3)[None], x.shape), "nearest")],
    "connections": lambda x: [
        F.linear(x, td.eye(2)), F.conv2d(x, ONE), F.conv_transpose2d(x, ONE), F.embedding([0, 1], x[0, 0]),
    ],
    "activations": lambda x: [
        F.relu(x), F.leaky_relu(x, 1), F.hardtanh(x, -np.inf, np.inf), F.softshrink(x, 0), F.hardshrink(x, 0),
        F.threshold(x, -np.inf, 0), F.prelu(x, [1.0]),
    ],
    "norms": lambda x: [F.local_response_norm(x, 1, 0, 0), F.batch_norm(x, td.zeros(1), td.ones(1), eps=0)],
    "attention": lambda x: [F.scaled_dot_product_attention(x[:, :, :1], x[:, :, :1], x[:, :, :1])],
    "losses": lambda x: [F.hinge_embedding_loss(x, 1, reduction="none")],
    "layers": lambda x: [nn.Upsample(scale_factor=1)(x), nn.ZeroPad2d(0)(x), nn.ReplicationPad2d(0)(x)],
    "utils": lambda x: [nn.utils.rnn.pad_sequence([x]), nn.utils.parameters_to_vector([x])],
    "empty": lambda x: [F.softmax(x[:0]), F.log_softmax(x[:0])],
}  # fmt: skip


@pytest.mark.parametrize("run", [lambda function: function, td.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", IDLE)
def test_writing_to_the_result_leaves_the_input_alone(name, run):
    def spoil(x):
        for y in IDLE[name](x):
            y += 1

    x = td.ones((1, 1, 2, 2))
    run(spoil)(x)
    assert (x == 1).all()


def test_what_pytorch_hands_back_is_handed_back():
    x = td.ones((2, 3))
    for layer in (nn.Identity(), nn.Sequential(), nn.Dropout(0), nn.Dropout().eval(), nn.Dropout1d().eval()):
        assert layer(x) is x
    for layer in (nn.Flatten(0), nn.Unflatten(1, (3, 1))):
        layer(x)[...] += 1
    assert (x == 3).all()
