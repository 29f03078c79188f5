import itertools

import pytest

import tinygrad_de as td
from tinygrad_de import nn


def test_time_goes_to_ops_and_modules_forward_and_backward(monkeypatch, device):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Sequential(nn.Linear(4, 2))).to(device)
    x, step = td.ones((5, 3), device=device), td.jit(lambda x: model(x).sum().backward())
    monkeypatch.setattr(
        "tinygrad_de.checking.profiler._now", itertools.count().__next__
    )  # A second for each primitive.
    with td.profile() as times:
        step(x)
        step(x)
    assert (times.ops["linear"].calls, times.ops["tanh"].calls, times.ops["tanh"].forward) == (4, 2, 2)
    assert times.modules["1 (Tanh)"] == times.ops["tanh"]
    assert times.modules["2.0 (Linear)"].backward > times.modules["0 (Linear)"].backward > 0
    assert sum(x.total for x in times.ops.values()) == sum(x.total for x in times.modules.values())
    assert times.table("op", rows=1).splitlines()[1].startswith("linear")
    assert "2.0 (Linear)" in str(times)


def test_an_empty_profile_prints_and_a_bad_table_is_explained():
    with td.profile() as times:
        pass
    assert "forward ms" in str(times)
    with pytest.raises(ValueError, match="'op' or 'module'"):
        times.table("line")


def test_the_backward_pass_of_a_native_layer_from_outside_the_block_keeps_its_module():
    loss = td.models.lecun_net(5)(td.randn(32, 1, 16, 16)).sum()
    with td.profile() as times:
        loss.backward()
    assert "contract" not in times.ops
    assert times.ops["conv2d"].forward == 0 < times.modules["3 (Conv2d)"].backward


def test_a_compiled_step_is_timed_by_kernel_with_its_layers_and_lines_and_changes_nothing():
    model = td.nn.Sequential(td.nn.Linear(30, 40), td.nn.Tanh(), td.nn.Linear(40, 20))
    optimizer, before = td.optim.SGD(model.parameters(), lr=1), [x.tolist() for x in model.parameters()]

    @td.jit
    def step(x):
        optimizer.zero_grad()
        loss = td.cumsum(model(x), 0).sum()
        loss.backward()
        optimizer.step()
        return loss

    result = td.profile(step, td.randn(50, 30))
    assert [x.tolist() for x in model.parameters()] == before
    assert sum(x.flops for x in result.kernels) == 2 * 50 * (2 * 30 * 40 + 3 * 40 * 20)
    (last,) = [x for x in result.kernels if x.flops == 2 * 50 * 30 * 40 and "linear backward" in x.ops]
    assert "0 (Linear)" in last.modules
    assert (__file__, step.__wrapped__.__code__.co_firstlineno + 3) in last.lines
    assert all(x.seconds > 0 for x in result.kernels)
    assert "GFLOP/s" in repr(result)
    assert "cumsum" in result.table(rows=100)
