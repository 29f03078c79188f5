"""What the tests of the transforms share."""

import numpy as np

import tinygrad_de as td
from tinygrad_de.programs.capture import capture
from tinygrad_de.programs.replay import replay
from tinygrad_de.programs.trees import flatten, tree_map


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def tensors(tree, **options):
    return tree_map(lambda x: td.Tensor(x, **options) if isinstance(x, np.ndarray) else x, tree)


def assert_close(actual, expected, tolerance=1e-9):
    """Compare nested containers of tensors, NumPy arrays or JAX arrays, shapes included."""
    for got, wanted in zip(flatten(actual)[0], flatten(expected)[0], strict=True):
        if got is None or wanted is None:
            assert got is wanted
            continue
        got, wanted = (x.numpy() if isinstance(x, td.Tensor) else np.asarray(x) for x in (got, wanted))
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def traced(f, *args):
    return capture("the test", lambda: f(*args), ())


def replayed(f):
    def run(*args):
        captured = traced(f, *args)
        return captured.finish(replay(captured.program, captured.closure))

    return run


def loop_bodies(program):
    return [step.attributes["body"] for step in program.steps if step.op.family == "loop"]


def count(program, name):
    return sum(step.op.name == name for step in program.steps)
