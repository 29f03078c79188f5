"""Large elementwise work runs as native code that serves all shapes. An observer forces NumPy, the reference here."""

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de.compiler.cpu import strided
from tinygrad_de.engine.modes import observing
from tinygrad_de.native import backward, forms
from tinygrad_de.native.choice import PATIENCE

SHAPE = (37, 61, 59)
LAYOUTS = {
    "plain": lambda x: x,
    "permuted": lambda x: x.transpose(2, 0, 1),
    "with gaps": lambda x: x[:, :, 1:],
    "backwards": lambda x: x[::-1],
}
FUNCTIONS = {
    "arithmetic": lambda a, b: (a * a - b) / (b * b + 1) + a,
    "transcendental": lambda a, b: td.tanh(a) * td.exp(b) + td.arctan2(a, b),
    "the side not taken": lambda a, b: td.where(a > 0, td.sqrt(a), b),
    "integers": lambda a, b: ((a * 9).astype("int32") * 7 % 5 ^ 3).astype(a.dtype) * b + a,
    "a scalar with a gradient": lambda a, b: a * b[0, 0, 0],
    "a row": lambda a, b: td.maximum(a, b[0]),
    "another layout": lambda a, b: F.gelu(a) + td.Tensor(b.numpy()) * b,
    "activations": lambda a, b: F.softplus(a, 2.0) + F.hardswish(b),
}


def on_numpy():
    return observing(lambda op, inputs, attributes, proceed: proceed(*inputs))


def results(function, arrays, layout, seed):
    leaves = [td.Tensor(array, requires_grad=True) for array in arrays]
    y = function(*map(layout, leaves))
    (y.sum() if seed is None else (y * td.Tensor(seed[: y.size].reshape(y.shape))).sum()).backward()
    return [y.numpy(), *[x.grad.numpy() for x in leaves]]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_numpys_in_every_layout(name):
    *arrays, weights = np.random.default_rng(0).normal(size=(3, *SHAPE))
    for layout in LAYOUTS.values():
        for seed in (None, weights.ravel()):
            found = results(FUNCTIONS[name], arrays, layout, seed)
            with on_numpy():
                wanted = results(FUNCTIONS[name], arrays, layout, seed)
            for a, b in zip(found, wanted, strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12)


MOVES = {
    "a mask": lambda a, b: td.where(b[0] > 0, a, b[:, :1] * a - b[1]),
    "flattened": lambda a, b: (a.transpose(1, 2, 0) * 2).reshape(-1, 37) + b[0, 0, 0],
    "rows": lambda a, b: a.reshape(-1, 59)[np.arange(5000) * 7 % 2257] * b[0, 0],
    "joined": lambda a, b: td.concatenate([td.stack([a, b], axis=-1)[..., 0], b[:, :, :3]], axis=2),
    "integers": lambda a, b: ((a * 9).astype("int64") // (b[0, 0] * 9).astype("int64") & 6) * a + b,
    "many parts": lambda a, b: (
        td.concatenate([a[:9, :, k : k + 3] for k in range(40)] + [b[:9]] * 3, axis=2) / b[0, 0, 0]
    ),
    "a product of a transposed stack": lambda a, b: (a * b).swapaxes(1, 2) @ b[0, :, :9] - b[1, 0, :9],
    "tiny products": lambda a, b: a.reshape(-1)[:133_155].reshape(-1, 3, 3) @ b.reshape(-1)[:44_385].reshape(-1, 3, 1),
    "sums": lambda a, b: td.segment_sum((a * b).reshape(-1, 59), np.arange(2257) % 100, 101),
    "maxima": lambda a, b: td.segment_max(td.rint(a * b).reshape(-1, 59) + (a * b)[0, 0], np.arange(2257) % 100, 100),
}


@pytest.mark.parametrize("name", MOVES)
def test_what_is_compiled_once_it_recurs_gives_the_same_bits_before_and_after(name):
    *arrays, weights = np.random.default_rng(0).normal(size=(3, *SHAPE)).astype("float32")
    runs = [results(MOVES[name], arrays, LAYOUTS["plain"], np.tile(weights.ravel(), 3)) for _ in range(PATIENCE + 2)]
    assert [x.tobytes() for x in runs[0]] == [x.tobytes() for x in runs[-1]]
    with on_numpy():
        wanted = results(MOVES[name], arrays, LAYOUTS["plain"], np.tile(weights.ravel(), 3))
    for a, b in zip(runs[-1], wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-3)


def test_a_new_shape_needs_no_plan(monkeypatch):
    def step(*shape):
        x = td.Tensor(np.ones(shape, "float32"), requires_grad=True)
        (F.gelu(x) * td.tanh(x)).sum().backward()
        assert x.grad.shape == shape

    step(500, 300)
    monkeypatch.setattr(forms, "trace_call", None)
    monkeypatch.setattr(backward, "trace_call", None)
    step(140_001)
    step(3, 5, 11, 1000)


@pytest.mark.parametrize("size", [140_003, strided.STRETCH, strided.STRETCH + 3])
def test_every_element_is_computed_whatever_the_length_and_the_threads(size, monkeypatch):
    data = np.arange(size, dtype="float32")
    for threads in (1, 3):
        monkeypatch.setattr("tinygrad_de.machine.threads._count", threads)
        np.testing.assert_array_equal((td.Tensor(data) * 3).numpy(), data * 3)


def test_a_large_primitive_stays_itself_in_the_graph_and_has_second_derivatives():
    x = td.Tensor(np.linspace(-1, 1, 200_000), requires_grad=True)
    assert td.sin(x)._node.op.name == "sin" and td.sin(x)._node.shortcut is not None
    second = td.grad(lambda x: td.grad(lambda x: td.sin(x).sum())(x).sum())(x)
    np.testing.assert_allclose(second.numpy(), -np.sin(x.numpy()), atol=1e-15)
