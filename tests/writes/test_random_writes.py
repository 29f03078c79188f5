"""Random programs of views and writes hold eager mode, `jit` and a NumPy model of the rule together.

`PROGRAMS=1000 pytest tests/writes/test_random_writes.py` runs more of them.
"""

import os

import numpy as np
import pytest

import tinygrad_de as td
from tinygrad_de.engine import dispatch, in_place
from tinygrad_de.ops import movement

SEEDS = range(int(os.environ.get("PROGRAMS", 40)))
SHAPE = (4, 3, 6)


class StaleError(Exception):
    pass


class Model:
    """The rule, element by element. `places` are this array's positions in its source."""

    def __init__(self, values, source=None, places=None, cuts=False):
        self.values, self.source, self.places, self.cuts = np.array(values), source, places, cuts
        self.writes = np.zeros(self.values.size, int)
        self.seen = None if source is None else source.writes[places.ravel()]

    def positions(self):
        return np.arange(self.values.size).reshape(self.values.shape)

    def view(self, take):
        return Model(take(self.values), self, np.array(take(self.positions())))

    def write(self, key, value):
        positions = np.array(self.positions()[key])
        self._put(positions.ravel(), np.broadcast_to(value, positions.shape).ravel().copy())

    def _put(self, positions, values):
        if self.source is not None:
            places = self.places.ravel()[positions]
            if (self.source.writes[places] != self.seen[positions]).any():
                raise StaleError
            self.source._put(places, values)
            self.seen[positions] = self.source.writes[places]
        for position, value in zip(positions, values):
            self.values.flat[position] = value
        self.writes[positions] += 1


def random_key(rng, shape, arrays):
    key = []
    for size in shape[: rng.integers(len(shape) + 1)]:
        start = int(rng.integers(size))
        choices = [
            start - size * int(rng.integers(2)),
            slice(start, None),
            slice(None, None, -1),
            slice(start, None, 2),
        ]
        key.append([*choices, slice(None), slice(start, None, -2)][rng.integers(6)])
    if arrays and key:
        axis = rng.integers(len(key))
        key[axis] = rng.integers(shape[axis], size=rng.integers(1, 4))
    return tuple(key)


def random_view(rng, shape):
    kind = rng.integers(4)
    if kind == 0 and len(shape) > 1:
        axes = tuple(map(int, np.roll(range(len(shape)), 1)))
        return lambda x: x.transpose(axes)
    if kind == 1:
        sizes = [(-1,), (1, -1), (2, -1) if np.prod(shape) % 2 == 0 else (-1, 1)][rng.integers(3)]
        return lambda x: x.reshape(sizes)
    key = (*random_key(rng, shape, arrays=False), ...)
    return lambda x: x[key]


def make_program(seed, traceable):
    """Steps as (kind, target, how, operand), chosen by running the model. A stale write is kept as "refused"."""
    rng, models, steps = np.random.default_rng(seed), [Model(np.zeros(SHAPE))], []
    while len(steps) < 14:
        target, operand = int(rng.integers(len(models))), int(rng.integers(len(models)))
        shape, kind = models[target].values.shape, rng.choice(["view", "view", "set", "add", "scale", "through"])
        # A trace does not know where an array of indices writes, and refuses more. So those come last.
        arrays = rng.random() < 0.3 and (not traceable or len(steps) == 13)
        how = random_view(rng, shape) if kind in ("view", "through") else random_key(rng, shape, arrays)
        if arrays and traceable and models[target].source is not None:
            continue
        try:
            steps.append((kind, target, how, operand))
            run_step(models, steps[-1], 1.0)
        except StaleError:
            steps[-1] = ("refused", *steps[-1])
    return steps


def run_step(items, step, weight):
    kind, target, how, operand = step
    x, other = items[target], items[operand]
    if isinstance(x, Model):
        value = np.sin(other.values.mean()) * weight
        if kind == "view":
            items.append(x.view(how))
        elif kind == "through":
            x.view(how).write(..., value)
        elif kind == "scale":
            x.write(..., x.values * value)
        else:
            part = x.values[how]
            x.write(how, value * ramp(part.shape) + (part if kind == "add" else 0))
        return
    value = td.sin(other.mean()) * weight
    if kind == "view":
        items.append(how(x))
    elif kind == "through":
        how(x)[...] = value
    elif kind == "scale":
        x *= value
    elif kind == "add":
        x[how] += value * ramp(x[how].shape)
    else:
        x[how] = value * ramp(x[how].shape)


def ramp(shape):
    return np.linspace(0.5, 1, int(np.prod(shape))).reshape(shape)


def run(steps, first, weight):
    items = [first]
    for step in steps:
        if step[0] == "refused":
            with pytest.raises((StaleError, RuntimeError), match=None if isinstance(first, Model) else "has changed"):
                run_step(items, step[1:], weight)
        else:
            run_step(items, step, weight)
    return [x.values for x in items] if isinstance(first, Model) else items


def total(items, sin):
    return sum((sin(x) * ramp(x.shape)).sum() for x in items)


@pytest.fixture(params=["copying", "in place"])
def threshold(request, monkeypatch):
    """Small tensors take the paths of large ones too."""
    if request.param == "in place":
        for module in (dispatch, in_place, movement):
            monkeypatch.setattr(module, "LARGE", 8)


def check(steps, seed, wrap):
    start, weight = np.random.default_rng(seed).normal(size=SHAPE) / 4, np.float64(0.7)
    expected = run(steps, Model(start), weight)

    def plain(x, w):
        return run(steps, x, w)

    def with_gradients(x, w):
        items = run(steps, x * 1, w)
        total(items, td.sin).backward()
        return [item.detach().copy() for item in items]

    x, w = td.Tensor(start), td.Tensor(weight)
    for found, wanted in zip(wrap(plain)(x, w), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted, atol=1e-10)
    np.testing.assert_allclose(x.numpy(), expected[0], atol=1e-10)
    x, w = td.Tensor(start, requires_grad=True), td.Tensor(weight, requires_grad=True)
    for found, wanted in zip(wrap(with_gradients)(x, w), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted, atol=1e-10)
    direction, step = np.random.default_rng(seed + 1).normal(size=SHAPE), 1e-7
    ends = [total(run(steps, Model(start + t * direction), weight + t), np.sin) for t in (step, -step)]
    slope = (x.grad * direction).sum() + (0 if w.grad is None else w.grad)
    assert slope.item() == pytest.approx((ends[0] - ends[1]) / (2 * step), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_eager_mode_follows_the_model(seed, threshold):
    check(make_program(seed, traceable=False), seed, lambda function: function)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_jit_follows_the_model(seed, threshold):
    steps = make_program(seed, traceable=True)
    check([step for step in steps if step[0] != "refused"], seed, td.jit)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_second_derivatives_and_vmap_agree_with_differences_and_a_loop(seed, threshold):
    steps = [step for step in make_program(seed, traceable=True) if step[0] != "refused"]
    start = np.random.default_rng(seed).normal(size=(2, *SHAPE)) / 4
    slope = td.grad(lambda x: total(run(steps, x * 1, 0.7), td.sin))
    looped = [slope(x).numpy() for x in start]
    np.testing.assert_allclose(td.vmap(slope)(start).numpy(), looped, atol=1e-9)
    curvature = td.jvp(slope, (start[0],), (start[1],))[1].numpy()
    differences = (slope(start[0] + 1e-7 * start[1]) - slope(start[0] - 1e-7 * start[1])).numpy() / 2e-7
    np.testing.assert_allclose(curvature, differences, rtol=1e-4, atol=1e-4)
