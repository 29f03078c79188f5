import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from benchmarks import network_rows, networks
from benchmarks.workloads import WORKLOADS, ready_step
from tests import cupy_stand_in
from tests.cuda_host.comparing import assert_close, assert_matches_eager, normal, plain_numpy, with_gradients
from tinygrad_de import nn, optim
from tinygrad_de.arrays.random import STATE
from tinygrad_de.compiler.cuda import stages


def training(model, kind=optim.Adam):
    optimizer = kind(model.parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def classifier(device):
    td.manual_seed(0)
    return nn.Sequential(nn.Embedding(7, 6), nn.Dropout(0.3), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).to(device)


def batch(device, token=6, label=2):
    return td.Tensor([0, token, 3, 3], device=device), td.Tensor([1, 0, label, 1], device=device)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_train_as_with_numpy(name, checked):
    step, data = ready_step(name, device="cuda")
    found = [step(*data).item()]
    checked.watched = False  # Watching is slow, and later steps make the same launches.
    found += [step(*data).item() for _ in range(2)]
    with plain_numpy():
        step, data = ready_step(name, jit=False)
        np.testing.assert_allclose(found, [step(*data).item() for _ in range(3)], rtol=2e-5)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_compile_at_sixteen_times_the_batch(name, on_host, monkeypatch):
    monkeypatch.setattr(stages.Launcher, "__call__", lambda self, arrays: None)  # Too slow a thread at a time.
    case = WORKLOADS[name]
    step, data = ready_step(replace(case, shape=(16 * case.shape[0], *case.shape[1:])), device="cuda")
    step(*data)
    assert [bool(module.entries) for module in on_host.modules] == [True]


@pytest.mark.parametrize("name", networks.MINIATURE)
def test_the_larger_networks_train_as_with_numpy(name, checked):
    found = next(network_rows.our_runners(networks.MINIATURE[name], True, "cuda")).first_steps()[1]
    with plain_numpy():
        wanted = next(network_rows.our_runners(networks.MINIATURE[name], False)).first_steps()[1]
    np.testing.assert_allclose(found, wanted, rtol=2e-5)


@pytest.mark.parametrize("name", networks.REAL)
def test_the_larger_networks_compile_at_their_real_size(name, on_host, monkeypatch):
    monkeypatch.setattr(stages.Launcher, "__call__", lambda self, arrays: None)
    runner = next(network_rows.our_runners(networks.REAL[name], True, "cuda"))
    runner.step(*runner.batches[0])
    assert [bool(module.entries) for module in on_host.modules] == [True]


def test_dropout_masks_and_random_state_equal_the_cpus(checked):
    def masks(drop, device):
        td.manual_seed(5)
        return [drop(td.ones((50, 41), device=device)).numpy() for _ in range(3)] + [td.rand(3).numpy()]

    found = masks(td.jit(lambda x: F.dropout(x, 0.4)), "cuda")
    np.testing.assert_equal(found, masks(lambda x: F.dropout(x, 0.4), "cpu"))
    assert not np.array_equal(found[0], found[1])


@pytest.mark.parametrize(("bad", "index"), [({"token": 70}, 70), ({"label": 3}, 3), ({"token": 9, "label": 8}, 9)])
def test_a_bad_index_is_reported_and_changes_nothing(bad, index, checked):
    model = classifier("cuda")
    step = td.jit(training(model))
    step(*batch("cuda"))
    before = [x.numpy() for x in (*model.parameters(), STATE)]
    with pytest.raises(IndexError, match=f" {index} is out of range"):
        step(*batch("cuda", **bad))
    np.testing.assert_equal([x.numpy() for x in (*model.parameters(), STATE)], before)
    step(*batch("cuda"))
    undisturbed = classifier("cpu")
    step = training(undisturbed)
    for _ in range(2):
        step(*batch("cpu"))
    for found, wanted in zip(model.parameters(), undisturbed.parameters(), strict=True):
        assert_close(found.numpy(), wanted.numpy())


def test_a_bad_index_in_a_loop_is_reported(checked):
    table = td.Tensor(normal(4, 3), device="cuda")
    walk = td.jit(lambda rows: td.scan(lambda h, row: (td.tanh(h + table[row]), None), table[0], rows)[0])
    with pytest.raises(IndexError, match=" 4 is out of range"):
        walk(td.Tensor([0, 4, 1, 2], device="cuda"))
    assert np.isfinite(walk(td.Tensor([0, 3, 1, 2], device="cuda")).numpy()).all()


def test_a_failing_library_call_raises_its_own_error(checked):
    solve = td.jit(lambda a: td.linalg.solve(a * 2, a))
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        solve(td.zeros((2, 2), device="cuda"))
    np.testing.assert_array_equal(solve(td.eye(2, device="cuda")).numpy(), np.eye(2) / 2)


@pytest.mark.parametrize(("name", "waits"), [("net2", 0), ("lstm", 0), ("net5", 1)])
def test_a_step_uploads_nothing_and_waits_only_at_its_end(name, waits, on_host, monkeypatch):
    on_host.watched, launched, get = False, [], cupy_stand_in.ndarray.get
    step, data = ready_step(name, device="cuda")
    step(*data), step(*data)
    monkeypatch.setattr(cupy_stand_in.ndarray, "get", lambda x: launched.append(len(on_host.launches)) or get(x))
    cupy_stand_in.CALLS.clear()
    step(*data)
    assert launched == [len(on_host.launches)] * waits
    assert {call[0] for call in cupy_stand_in.CALLS} <= {"empty", "matmul", "ndarray.__setitem__"}


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
def test_one_launch_updates_all_parameters(kind, on_host):
    model = classifier("cuda")
    td.jit(training(model, kind))(*batch("cuda"))
    addresses = {parameter._value.data.ptr for parameter in model.parameters()}
    assert [addresses & set(launch) for launch in on_host.launches if addresses & set(launch)] == [addresses]


def test_more_tensors_than_a_kernel_has_parameters(checked):
    assert_matches_eager(lambda *xs: [sum(xs[i : i + 9]) for i in range(0, len(xs), 9)], *normal(540, 3))


def test_independent_large_temporaries_are_not_all_held_at_once(stand_in, monkeypatch):
    arenas = []
    monkeypatch.setattr(stages.Launcher, "__call__", lambda self, arrays: arenas.append(self._arena.nbytes))

    def total(x, count):
        return sum(F.softmax(x[:, None] * x[i : i + 2048], 1).max() for i in range(count))

    for count in (12, 24):
        td.jit(total)(td.ones(4096, device="cuda"), count)
    assert arenas[1] < 1.1 * arenas[0]


def test_a_loop_may_carry_random_state_and_cpu_numbers(checked):
    def recurrence(x):
        def cell(carry, row):
            state, count = carry
            return (td.tanh(F.dropout(state, 0.5) + row * count), count + 1), state

        td.manual_seed(3)
        (last, count), states = td.scan(cell, (x[0], td.Tensor(1.0)), x)
        return states + last / count

    assert_matches_eager(with_gradients(recurrence), normal(5, 4))


def test_loops_nest(checked):
    def inner(h, rows):
        return td.scan(lambda h, row: (td.tanh(h * row + td.cumsum(h, 0)), h), h, rows, reverse=True)

    assert_matches_eager(with_gradients(lambda x: td.scan(inner, x[0, 0], x)[1]), normal(3, 4, 5))


def test_values_and_gradients_cross_devices_within_a_step(on_host):
    def tour(x):
        far = "cpu" if x.device == "cpu" else "cuda:1"
        on_cpu = td.scan(lambda h, row: (td.tanh(h + row), h), td.zeros(4), td.sin(x).to("cpu"))[1]
        return (td.exp(on_cpu.to(far).T) * on_cpu.sum()).to(x.device) + x.T

    assert_matches_eager(with_gradients(tour), normal(3, 4))


def test_cpu_state_may_be_swapped_beside_gpu_work(checked):
    a, b = td.Tensor([1.0, 2.0]), td.Tensor([3.0, 4.0])

    @td.jit
    def swap(x):
        old = a[::-1]
        a.assign(b)
        b.assign(old)
        return x * a.sum()

    assert swap(td.ones((), device="cuda")).item() == 7
    assert (a.numpy().tolist(), b.numpy().tolist()) == ([3, 4], [2, 1])


def test_a_gpu_step_needs_no_package_but_numpy_and_cupy():
    script = """
import sys
sys.modules.update(dict.fromkeys(["llvmlite", "graphviz", "pygraphviz", "tqdm", "safetensors", "ml_dtypes"]))
from benchmarks.__main__ import all_rows, measure
from tests import cupy_stand_in
with cupy_stand_in.installed():
    rows = {row.name: row for row in all_rows("cuda")}
    print(*measure(rows["net5"], ["eager", "jit"], 1)["timings"])
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.stdout.split() == ["eager", "jit"], ran.stderr
