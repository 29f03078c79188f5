"""Each short cut gives what the plain path does, which any observer switches on."""

import contextlib

import numpy as np
import pytest

import tinygrad_de as td
from tinygrad_de.engine.modes import observing

FUNCTIONS = {
    "elementwise": lambda x: td.tanh(x) * x - 2 / (x * x + 1),
    "the side not taken": lambda x: td.where(x > 0, td.sqrt(x), x),
    "movement": lambda x: x.T.reshape(-1, 2)[1:, ::-1] * x[0, 1],
    "many slices": lambda x: sum(x[row] * x[row + 1, ::-1] for row in range(3)) + x[..., None][2].T,
    "many lookups": lambda x: x[[0, 0]] * x[[1, 0]] + x[[2]],
    "several results": lambda x: td.checkpoint(lambda: (x * x, td.sin(x)))()[1] + td.concatenate([x[:1], x[1:]]),
}


@pytest.mark.parametrize("rows", [4, 3000])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_those_of_the_plain_path(name, rows):
    data, results = np.random.default_rng(0).normal(size=(rows, 6)), []
    for path in (contextlib.nullcontext(), observing(lambda op, inputs, attributes, proceed: proceed(*inputs))):
        x = td.Tensor(data, requires_grad=True)
        with path:
            y = FUNCTIONS[name](x)
            td.sin(y).sum().backward()
        results.append((y.numpy(), x.grad.numpy()))
    for quick, plain in zip(*results):
        np.testing.assert_allclose(quick, plain, rtol=1e-12, atol=1e-14)
