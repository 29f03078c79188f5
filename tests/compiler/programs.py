"""Programs that stress code generation, and a way to run one natively on guarded memory."""

import itertools

import numpy as np

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de.compiler.cpu.launcher import Launcher, plan_for
from tinygrad_de.compiler.cpu.tiers import Family
from tinygrad_de.compiler.preparing import prepare
from tinygrad_de.engine.tensor import read
from tinygrad_de.machine.target import host
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import tracing

SIZES = [1, 2, 3, 5, 8, 9, 16, 21, 37]


def trace(function, arrays):
    """The program of a function, and the arrays of its inputs. The first of those are `arrays`."""
    tensors = [td.Tensor(array) for array in arrays]
    with tracing("a test") as recording:
        for tensor in tensors:
            read(tensor)
        outputs = [read(output) for output in function(*tensors)]
    cells, symbols = zip(*recording.reads.values())
    return Program.between(symbols, outputs, recording.checks), [cell._value for cell in cells]


def plan_of(function, arrays, in_place=None, target=None):
    program, values = trace(function, arrays)
    return plan_for(prepare(program)[0], in_place or {}, target or host()), program, values


def run_natively(function, arrays, in_place=None, target=None, threads=2, general=False):
    """The function's results. Every array has a margin, which must come back untouched."""
    in_place, target = in_place or {}, target or host()
    plan, program, values = plan_of(function, arrays, in_place, target)
    fresh = [output for position, output in enumerate(program.outputs) if position not in in_place]
    blocks = [np.full(x.size + 64, 111, x.dtype) for x in values + fresh]
    arguments = [block[32:-32].reshape(x.shape) for block, x in zip(blocks, values + fresh)]
    for argument, value in zip(arguments, values):
        argument[...] = value
    family = Family()
    family.members = 100 if general else 0
    launcher = Launcher(plan, target, threads, family)
    if launcher.call(tuple(arguments)):
        for argument, value in zip(arguments, values):
            np.testing.assert_array_equal(argument, value)
        raise launcher.error()
    assert all((block[:32] == block[-32:]).all() and block[0] == block.dtype.type(111) for block in blocks)
    for position, value in enumerate(values):
        if position not in in_place.values():
            np.testing.assert_array_equal(arguments[position], value)
    results = iter(arguments[len(values) :])
    return [arguments[in_place[i]] if i in in_place else next(results) for i in range(len(program.outputs))]


def assert_matches_eager(function, arrays, **options):
    expected = function(*[td.Tensor(array) for array in arrays])
    for found, wanted in zip(run_natively(function, arrays, **options), expected, strict=True):
        wanted = wanted.numpy()
        precision = 1e-4 if wanted.dtype == np.float32 else 1e-10
        scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1)
        np.testing.assert_allclose(found, wanted, rtol=precision, atol=precision * scale, strict=True)


def _weights(random, x, *shape):
    return td.Tensor(random.normal(size=shape) / np.sqrt(np.prod(shape[1:]) or 1), dtype=x.dtype)


def _one_step(random, x, weight):
    """Some operation on `x`. `weight(*shape)` gives a new array that is also differentiated."""
    axis, kind = int(random.integers(x.ndim)), random.integers(16)
    size, count = x.shape[axis], int(random.choice(SIZES))
    before = (slice(None),) * axis
    if kind == 0:
        return x.transpose(tuple(random.permutation(x.ndim)))
    if kind == 1 and x.ndim > 1:
        return x.reshape((*x.shape[: max(axis - 1, 0)], -1, *x.shape[max(axis, 1) + 1 :]))
    if kind == 2:
        return x[(*before, slice(None, None, int(random.choice([-2, -1, 2, 3]))))]
    if kind == 3:
        return td.pad(x, [(int(random.integers(3)), i % 2) for i in range(x.ndim)])
    if kind == 4:
        return td.concatenate([x, td.tanh(x), weight(*x.shape)], axis=axis)
    if kind == 5:
        return x - getattr(x, random.choice(["mean", "max", "min"]))(axis=axis, keepdims=True)
    if kind == 6:
        return x[(*before, random.integers(size, size=count))]
    if kind in (7, 8):
        return td.tensordot(x, weight(count, size), axes=([axis], [1])) + weight(count)
    if kind in (9, 10, 11) and x.ndim in (3, 4):
        sizes = [int(random.integers(1, min(n, 3) + 1)) for n in x.shape[2:]]
        convolve = F.conv1d if x.ndim == 3 else F.conv2d
        options = {"stride": int(random.integers(1, 3)), "padding": int(random.integers(2))}
        return convolve(x, weight(count, x.shape[1], *sizes), weight(count), **options)
    if kind == 12 and x.ndim == 4 and min(x.shape[2:]) > 2:
        return F.avg_pool2d(x, int(random.integers(2, 4)), stride=int(random.integers(1, 4)))
    if kind == 13 and size < 10:
        scale = weight(*x.shape[:axis], *x.shape[axis + 1 :])
        rows = td.moveaxis(x, axis, 0)
        last, all_rows = td.scan(
            lambda h, row: (td.tanh(h * scale + row), h * row), rows[0], rows, reverse=size % 2 == 0
        )
        return all_rows + last
    if kind == 14:
        return F.softmax(x, axis) + td.cumsum(x, axis) / size
    return td.sigmoid(x) * weight(*x.shape[axis:]) + x


def random_network(seed, steps=5, passes=1):
    """A function that returns a value and gradients, and its arguments. The loss sums `passes` of one network."""
    start = np.random.default_rng(seed)
    shape = start.choice(SIZES, size=start.integers(1, 5))
    shape[2:] = np.minimum(shape[2:], 9)

    def function(data):
        leaves, loss = [td.Tensor(data, requires_grad=True)], 0

        def weight(*shape):
            values, position = _weights(random, data, *shape), next(positions)
            if position == len(leaves):
                leaves.append(td.Tensor(values, requires_grad=True))
            return leaves[position]

        for number in range(passes):
            x, random, positions = leaves[0], np.random.default_rng(seed), itertools.count(1)
            for _ in range(steps):
                x = _one_step(random, x, weight) if x.size < 100_000 else x[::2]
            loss = loss + ((td.sin(x) if number else x) * _weights(random, x, *x.shape)).sum()
        loss.backward()
        return [x.detach(), *[leaf.grad for leaf in leaves if leaf.grad is not None]]

    return function, [start.normal(size=shape).astype(np.float32 if seed % 3 else np.float64)]
