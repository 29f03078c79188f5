"""What a compiled step cannot repeat is an error that names the cause, and leaves all state as it was."""

import itertools
import random
import re
import time
import types

import numpy as np
import pytest

import tinygrad_de as td
from tests.jit.twins import agree
from tinygrad_de import nn, optim


def line_of(function, offset=0):
    return re.escape(f"{__file__}:{function.__code__.co_firstlineno + offset}")


@pytest.mark.parametrize(
    "reads",
    [
        lambda x: x.sum().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x.numpy(),
        lambda x: f"{x.sum():.2f}",
    ],
)
def test_reading_data_gives_the_line_and_the_fix(reads):
    with pytest.raises(td.TraceError, match=line_of(reads) + ".*Return the tensor"):
        td.jit(reads)(td.ones(2))


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (lambda: np.random.rand(), "np.random"),
        (lambda: np.random.rand() < 2, "np.random"),
        (lambda: random.random() < 2, "random"),
        (lambda rng=np.random.default_rng(0): rng.random() < 2, "__defaults__"),  # noqa: B008
        (lambda draw=random.Random(0).random: draw() < 2, "__defaults__"),  # noqa: B008
    ],
)
def test_foreign_random_numbers_are_refused(draw, name):
    np.random.seed(0)
    expected = np.random.rand()
    np.random.seed(0)
    with pytest.raises(td.TraceError, match=f"draws from .*{name}.*td.random"):
        td.jit(lambda x: x * draw())(td.ones(2))
    assert np.random.rand() == expected


@pytest.mark.parametrize("changing", [time.perf_counter, time.time_ns, lambda: np.random.default_rng().random(2)])
def test_what_changes_by_itself_is_refused(changing):
    def f(x):
        return x * changing()

    with pytest.raises(td.TraceError, match=r"test_errors.py:\d+: the function (uses|draws).*argument"):
        td.jit(f)(td.ones(2))


def test_a_counter_is_refused_and_put_back_even_if_it_does_not_matter_yet():
    count, state, array, queue = 0, types.SimpleNamespace(step=0), np.zeros(1), [1, 1, 1]

    def in_closure(x):
        nonlocal count
        count += 1
        return x if count < 100 else -x

    def in_attribute(x):
        state.step += 1

    def in_array(x):
        array[0] += 1

    cases = {"count": in_closure, "state.step": in_attribute, "array": in_array, "queue": lambda x: x * queue.pop()}
    for name, f in cases.items():
        with pytest.raises(td.TraceError, match=f"changes {name}.* each time"):
            td.jit(f)(td.ones(2))
    assert (count, state.step, array[0], queue) == (0, 0, 0, [1, 1, 1])


def test_an_iterator_is_refused_before_it_is_advanced():
    numbers = itertools.chain([1, 1, 2])
    with pytest.raises(td.TraceError, match="iterator numbers"):
        td.jit(lambda x: x * next(numbers))(td.ones(2))
    assert list(numbers) == [1, 1, 2]


@pytest.mark.parametrize("length", [0, 500])
def test_a_log_grows_once_for_each_new_program(length):
    log = [0] * length
    f = td.jit(lambda x, scale: (log.append(x.shape), x * scale)[1])
    for size, scale in ((2, 1.0), (2, 1.0), (3, 2.0), (3, 3.0), (2, 1.0)):
        assert f(td.ones(size), scale).tolist() == [scale] * size
    assert log[length:] == [(2,), (3,)]
    with pytest.raises(td.TraceError, match="changes log each time"):
        td.jit(lambda x: (log.append(0), x * len(log))[1])(td.ones(2))


def test_a_cache_may_be_filled_by_the_first_trace():
    def scenario(jit):
        tables = {}

        @jit
        def f(x):
            if len(x) not in tables:
                tables[len(x)] = np.arange(len(x), dtype="float32")
            return x * tables[len(x)]

        for size in (2, 3, 2, 3):
            yield f(td.ones(size))

    agree(scenario)


def test_an_error_in_mid_step_changes_nothing(device):
    model, count = nn.Linear(3, 2).to(device), td.zeros(())
    optimizer, notes = optim.Adam(model.parameters()), types.SimpleNamespace(stage="idle")

    @td.jit
    def step(x, labels, fail=False):
        optimizer.zero_grad()
        count.assign(count + td.rand())
        model(x).sum().backward()
        optimizer.step()
        if fail:
            notes.stage = "failing"
            raise KeyError("mine")
        return nn.functional.cross_entropy(model(x), labels).detach()

    def state():
        tensors = [count, td.random.STATE, *model.parameters(), *optimizer.state_dict().values()]
        return [x.tolist() for x in [*tensors, model.bias.grad] if isinstance(x, td.Tensor)], notes.stage

    x, good, bad = td.ones((2, 3), device=device), td.Tensor([0, 1], device=device), td.Tensor([0, 7], device=device)
    for _ in range(2):
        before = state()
        with pytest.raises(IndexError, match="7"):
            step(x, bad)
        with pytest.raises(KeyError, match="mine"):
            step(x, good, fail=True)
        assert state() == before
        step(x, good)
        assert state() != before


def test_a_graph_from_outside_cannot_be_swept_inside():
    w = td.ones(2, requires_grad=True)
    with pytest.raises(td.TraceError, match="begins outside"):
        td.jit(lambda y: y.sum().backward())(w * 2)
    assert w.grad is None


def test_a_written_array_may_not_overlap_another():
    f, array = td.jit(lambda x, y: (x.__setitem__(0, 5), y + 0)[1]), np.zeros(4)
    assert (f(array[:2], array[2:]).tolist(), array[0]) == ([0, 0], 5)
    with pytest.raises(td.TraceError, match="argument x, which shares memory with argument y"):
        f(array[1:3], array[:2])
    with pytest.raises(ValueError, match="argument x, which is read-only"):
        f(np.broadcast_to(0.0, 2), array[:2])


def test_unfit_functions_arguments_and_results():
    with pytest.raises(TypeError, match="expected a function"):
        td.jit(3)
    with pytest.raises(td.TraceError, match="returned a new function"):
        td.jit(lambda x: lambda: x)(td.ones(2))
    deep = []
    for _ in range(200):
        deep = [deep]
    with pytest.raises(ValueError, match="nested more than"):
        td.jit(lambda x: 0)(deep)
    with pytest.raises(TypeError, match="missing 1 required"):
        td.jit(lambda x: x)()
