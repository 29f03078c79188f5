"""Single functions and layers beside PyTorch's, forward and backward, at a small and a large size.

The rows are those of `calls`, and those of the tests' op table that PyTorch spells as we do. The table's
inputs are repeated along their first axis to make them large, which gives long arrays with very short rows.
"""

import contextlib
import functools
import time
import timeit
import warnings

import numpy as np

import tinygrad_de as td
from benchmarks.calls import SIZES, Operation, operations
from benchmarks.timing import EAGER, JIT, TORCH
from tinygrad_de.programs.trees import flatten

LARGE, SECONDS = 500_000, 0.02
_WARM_CALLS, _WARM_SECONDS = 12, 0.25


def _results(function, first, tensors):
    found = function(first, *tensors)
    return [x for x in flatten(tuple(found))[0] if x is not None] if isinstance(found, tuple | list) else [found]


def _step(function, first, tensors, views):
    """A call and the gradients of its first result. `views` cost nothing until they are read, so they are doubled."""
    leaves = [*tensors, *getattr(first, "parameters", list)()]
    result = _results(function, first, tensors)[0]
    seed = result.detach() * 0 + 1 if result.requires_grad else None

    def step():
        for x in leaves:
            x.grad = None
        results = [2 * y if views else y for y in _results(function, first, tensors)]
        if seed is not None:
            results[0].backward(seed)
        return [y.detach() for y in results]

    return step


def checked_steps(operation):
    """Our step and PyTorch's. Raises if their first results differ."""
    import torch

    ours, theirs = td, torch
    if operation.layer:
        ours, theirs = operation.layer(td.nn), operation.layer(torch.nn)
        if not operation.random:
            ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    leaves = [td.Tensor(x, requires_grad=x.dtype.kind == "f") for x in operation.arrays]
    peers = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in operation.arrays]
    expected = _results(operation.theirs, theirs, peers)[0].detach().numpy()
    views = any(np.may_share_memory(expected, x.detach().numpy()) for x in peers)
    found = _results(operation.ours, ours, leaves)[0].numpy()
    np.testing.assert_equal(found.shape, expected.shape, operation.name)
    if not operation.random and not np.allclose(found, expected, rtol=1e-2, atol=1e-2, equal_nan=True):
        raise AssertionError(f"{operation.name}: PyTorch gives other values")
    return {TORCH: _step(operation.theirs, theirs, peers, views), EAGER: _step(operation.ours, ours, leaves, views)}


def _settle():
    """Wait for the last library's threads to stop spinning, which would slow the next."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.002)
        if time.process_time() - used < 0.001:
            return


def _seconds(step):
    _settle()
    times = [timeit.timeit(step, number=1)]
    while len(times) < _WARM_CALLS and sum(times[1:]) < _WARM_SECONDS:  # Eager mode compiles what keeps coming.
        times.append(timeit.timeit(step, number=1))
    calls = int(SECONDS / 3 / min(times))
    return min(timeit.repeat(step, number=calls, repeat=3)) / calls if calls else min(times)


def _timings(steps, names):
    """`jit` comes last, since it puts the tensors that it captures in C order."""
    timings = {name: {"seconds": _seconds(step)} for name, step in steps.items() if name in names}
    if JIT in names:
        steps[JIT] = td.jit(steps[EAGER])
        with contextlib.suppress(td.TraceError):  # The result's shape depends on the data.
            steps[JIT]()
            timings[JIT] = {"seconds": _seconds(steps[JIT])}
    return timings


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


def _table_steps(case, size):
    """None if PyTorch spells it differently, or it does not take this size."""
    arrays = case.arrays("float32")
    for inputs in [arrays] if size == "small" else _enlarged(arrays):
        try:
            leaves = list(map(td.Tensor, inputs))
            planned = td.jit(functools.partial(case, *leaves)).program()[0]
            if max((x.size for x in planned.steps), default=0) <= 50 * LARGE:
                steps = checked_steps(Operation(case.name, case.function, case.function, inputs))
                steps[TORCH]()  # It lacks some derivatives.
                return steps
        except Exception:
            continue
    return None


@functools.cache
def _operations(size):
    return {operation.name: operation for operation in operations(SIZES[size])}


def _measure(name, steps_at, names):
    with warnings.catch_warnings(action="ignore"):
        for size in SIZES:
            if not (steps := steps_at(size)):
                return
            yield {"name": f"{name}, {size}", "group": "operations", "timings": _timings(steps, names)}


def jobs(names):
    """Triples of the group, a row's name, and a function that gives its results."""
    from tests.op_table import CASES

    rows = {name: lambda size, name=name: checked_steps(_operations(size)[name]) for name in _operations("small")}
    for case in CASES:
        repeats_a_row = case.name in rows and len(case.inputs) == 1 == case.inputs[0].ndim
        if not repeats_a_row and case.name != "pinv":  # PyTorch's gradient of a tall one would take 111 GB.
            rows[f"table: {case.name}"] = functools.partial(_table_steps, case)
    for name, steps_at in rows.items():
        yield "operations", name, functools.partial(_measure, name, steps_at, names)
