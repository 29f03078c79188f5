"""Running one scenario eagerly and under `jit`, and comparing all that it yields."""

import numpy as np

import tinygrad_de as td
from tinygrad_de.programs.trees import flatten


def plain(tree):
    return [x.numpy() if isinstance(x, td.Tensor) else np.copy(x) for x in flatten(tree)[0]]


def agree(scenario, traces=None, tolerance=1e-5):
    """`scenario(jit)` yields results. It runs with `jit` as the identity, then as `td.jit`, counting `traces`."""
    made = []

    def jit(function):
        made.append(td.jit(function))
        return made[-1]

    runs = []
    for wrapper in (lambda function: function, jit):
        td.manual_seed(0)
        runs.append([plain(result) for result in scenario(wrapper)])
    assert runs[0]
    for number, (eager, compiled) in enumerate(zip(*runs, strict=True)):
        for expected, found in zip(eager, compiled, strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), f"result {number}"
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=f"result {number}")
            else:
                np.testing.assert_array_equal(found, expected, err_msg=f"result {number}")
    if traces is not None:
        found = sum(function.traces for function in made)
        assert found == traces, found
    return made


def training_step(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = (model(x) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    return step
