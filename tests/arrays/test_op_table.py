"""Every row of the op table, checked in every way."""

import json
import subprocess
import sys

import numpy as np
import pytest

import tinygrad_de as td
from tests import cupy_stand_in
from tests.op_table import CASES, DIFFERENTIABLE
from tinygrad_de.ops import PRIMITIVES
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import tracing

STEP = 1e-6
TOLERANCE = {"float32": 2e-5, "float64": 1e-11}


def assert_close(actual, expected, tolerance):
    actual, expected = (x.numpy() if isinstance(x, td.Tensor) else np.asarray(x) for x in (actual, expected))
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def of_floats(case, tensors):
    """The case as a function of its float inputs alone, and those inputs."""

    def function(*floats):
        floats = iter(floats)
        return case(*[next(floats) if x.dtype.kind == "f" else x for x in tensors])

    return function, [x for x in tensors if x.dtype.kind == "f"]


def random_like(x, seed):
    return td.Tensor(np.random.default_rng(seed).normal(size=x.shape), dtype=x.dtype, device=x.device)


def weighted(y, seed=1):
    """A scalar that depends on each element in its own, non-linear way."""
    return (td.sin(y) * random_like(y, seed)).sum()


def slope(function, inputs, directions):
    ahead, behind = (function(*[x + step * d for x, d in zip(inputs, directions)]) for step in (STEP, -STEP))
    return (ahead - behind).numpy() / (2 * STEP)


def value_and_gradients(case, tensors):
    result = case(*tensors)
    if result.requires_grad:
        result.backward(random_like(result, 2))
    return [result.detach()] + [x.grad for x in tensors if x.grad is not None]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_values_equal_numpy_and_inputs_are_unchanged(case, device):
    for dtype, tolerance in TOLERANCE.items():
        tensors = case.tensors(dtype, device, requires_grad=True)
        result, *gradients = value_and_gradients(case, tensors)
        assert_close(result, case.expected(dtype), tolerance)
        assert {x.device for x in (result, *gradients)} == {device}
        for tensor, array in zip(tensors, case.arrays(dtype)):
            np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
            assert tensor.grad is None or (tensor.grad.shape, tensor.grad.dtype) == (array.shape, array.dtype)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=repr)
def test_gradients_on_cuda_equal_those_on_the_cpu(case, request):
    expected = value_and_gradients(case, case.tensors(requires_grad=True))
    actual = value_and_gradients(case, case.tensors(device=request.getfixturevalue("cuda"), requires_grad=True))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, TOLERANCE["float64"])


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=repr)
def test_derivatives_equal_finite_differences_to_second_order(case):
    function, inputs = of_floats(case, case.tensors())
    directions = [random_like(x, 10 + seed) for seed, x in enumerate(inputs)]

    def derivative(scalar):
        gradient = td.grad(scalar, argnums=tuple(range(len(inputs))))
        return lambda *xs: sum((g * d).sum() for g, d in zip(gradient(*xs), directions))

    def loss(*xs):
        return weighted(function(*xs))

    for scalar in (loss, derivative(loss)):
        assert_close(derivative(scalar)(*inputs), slope(scalar, inputs, directions), 1e-6)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=repr)
def test_gradcheck_accepts_every_op(case):
    function, inputs = of_floats(case, case.tensors())
    # The spare input gives the checker something to compare where an op is a step function or its result is empty.
    assert td.gradcheck(lambda spare, *xs: (function(*xs), 2 * spare), td.ones(1, "float64"), *inputs)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=repr)
def test_forward_mode_equals_finite_differences(case):
    function, inputs = of_floats(case, case.tensors())
    directions = [random_like(x, 10 + seed) for seed, x in enumerate(inputs)]
    assert_close(td.jvp(function, tuple(inputs), tuple(directions))[1], slope(function, inputs, directions), 1e-6)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_vmap_equals_a_loop(case):
    arrays = case.arrays()
    others = [x * 0.9 if x.dtype.kind == "f" else np.flip(x) for x in arrays]
    for mapped in {tuple(range(len(arrays))), (0,), (len(arrays) - 1,)}:
        second = [other if i in mapped else x for i, (x, other) in enumerate(zip(arrays, others))]
        batch = [
            td.Tensor(np.stack(pair, -1) if i in mapped else pair[0]) for i, pair in enumerate(zip(arrays, second))
        ]
        in_axes = tuple(x.ndim if i in mapped else None for i, x in enumerate(arrays))
        looped = td.stack([case(*map(td.Tensor, inputs)) for inputs in (arrays, second)])
        assert_close(td.vmap(case, in_axes=in_axes)(*batch), looped, TOLERANCE["float64"])


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_jit_equals_eager(case):
    def function(*inputs):
        tensors = [td.Tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
        return value_and_gradients(case, tensors)

    inputs = case.tensors("float32")
    jitted = td.jit(function)
    for compiled, eager in zip(jitted(*inputs) + jitted(*inputs), function(*inputs) * 2, strict=True):
        assert_close(compiled, eager, TOLERANCE["float32"])
    for tensor, array in zip(inputs, case.arrays("float32")):
        np.testing.assert_array_equal(tensor.numpy(), array)


def test_every_primitive_is_reached_by_a_row(stand_in):
    reached = set()
    for case in CASES:
        with tracing("the test") as trace:
            results = value_and_gradients(case, case.tensors(device="cuda", requires_grad=True))
            program = Program.between((), map(trace.read, results))
        reached |= {step.op.name for step in program.steps}
    with tracing("the test") as trace, td.no_grad():  # Only here can a trace do without the vectors.
        reached.add(trace.read(td.linalg.eigvalsh(td.eye(2))).op.name)
    # Writes make the first two (see tests/writes), and only large systems the last (see test_linalg.py).
    assert set(PRIMITIVES) - reached == {"revalue", "scatter_onto", "factor"}


CHECK_CALLS = """
import functools, inspect, json, sys
import cupy
for name, count, keywords in json.load(sys.stdin):
    found = functools.reduce(getattr, name.split("."), cupy)
    if isinstance(found, cupy.ufunc):
        assert count >= found.nin and set(keywords) <= {"out", "dtype", "casting"}, (name, keywords)
    elif not name.startswith("ndarray.__"):
        try:
            signature = inspect.signature(found)
        except ValueError:  # Compiled functions state their arguments in the first line of their docstring.
            stated = found.__doc__.splitlines()[0]
            assert all(key in stated for key in keywords) and count <= stated.count(",") + 1, (name, stated)
        else:
            signature.bind(*range(count), **dict.fromkeys(keywords))
print(cupy.__version__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="CuPy is installed only on Linux")
def test_real_cupy_has_every_name_and_keyword_that_we_use(stand_in):
    cupy_stand_in.CALLS.clear()
    for case in CASES:
        value_and_gradients(case, case.tensors(device="cuda", requires_grad=True))
    td.random.choice(5, 3, p=td.rand(5, device="cuda"), device="cuda") + td.randn(3, device="cuda")
    assert {"add.at", "maximum.at", "linalg.solve", "ndarray.sum"} <= {call[0] for call in cupy_stand_in.CALLS}

    def check(calls):
        return subprocess.run(
            [sys.executable, "-c", CHECK_CALLS], input=json.dumps(calls), capture_output=True, text=True
        )

    checked = check(sorted(cupy_stand_in.CALLS))
    assert checked.stdout.startswith("14.2"), checked.stderr
