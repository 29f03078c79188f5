"""A view holds the values of the moment it was taken, and a write to it is also a write to the original."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import tinygrad_de as td
from tests.jit.twins import agree


def matrix():
    return td.arange(6.0).reshape(3, 2).copy()


def test_snapshots_and_row_swaps_keep_their_values(run, device):
    def swap(x):
        before = x.detach()
        x[0], x[1] = x[1], x[0]
        return before

    x = matrix().to(device)
    assert run(swap)(x).tolist() == [[0, 1], [2, 3], [4, 5]]
    assert x.tolist() == [[2, 3], [0, 1], [4, 5]]


def test_a_refused_write_changes_nothing():
    x = matrix()
    lower = x[1:]
    row = lower[0]
    x[1, 1] = 9
    with pytest.raises(RuntimeError, match=r"\+=: .*has changed in that place.*\.copy\(\)"):
        row += 1
    assert (x.tolist(), lower.tolist(), row.tolist()) == ([[0, 1], [2, 9], [4, 5]], [[2, 3], [4, 5]], [2, 3])


def test_a_view_whose_original_is_gone_stands_alone():
    x = matrix()
    row = x[0]
    x[0] = 7
    del x
    row += 1
    assert row.tolist() == [1, 2]


def test_a_view_passed_into_a_jitted_function_writes_through(device):
    def scenario(jit):
        @jit
        def add(v, w):
            v += w

        x, w = matrix().to(device), td.ones(2, requires_grad=True, device=device)
        for take in (lambda: x[0], lambda: x[2], lambda: x[0].copy(), lambda: x[1], lambda: x.T[0, :2]):
            add(row := take(), w.detach())
            yield x, row
        y = x * w
        add(y[1], w * 3)
        (y * y).sum().backward()
        yield y, w.grad
        with td.no_grad():
            add(w[:], w.detach().copy())
        yield w, w.requires_grad

    agree(scenario)


def test_a_jitted_function_checks_a_view_before_it_changes_anything():
    x, count = matrix(), td.zeros(())

    @td.jit
    def add(v):
        count.assign(count + 1)
        v += 1

    add(x[0])
    row = x[0]
    x[0] = 0
    with pytest.raises(RuntimeError, match="has changed"):
        add(row)
    assert count.item() == 1


def test_a_view_and_its_original_cannot_both_go_into_a_jitted_write():
    def add(v, whole):
        v += 1
        return whole.sum()

    x, f = matrix(), td.jit(add)
    assert f(x[0], matrix()).item() == 15
    with pytest.raises(td.TraceError, match="Take the view inside"):
        f(x[0], x)


def test_a_view_that_a_jitted_function_returns_writes_through():
    def scenario(jit):
        f, x = jit(lambda x: (x.T[1][1:], x[0] + 0)), matrix()
        for _ in range(2):
            view, own = f(x)
            view += 1
            own += 1
            yield x, view

    agree(scenario, traces=1)


def test_a_compiled_step_counts_as_a_change():
    w = td.ones(300)
    step = td.jit(lambda: w.assign(w * 2))
    step(), step()
    old = w[:2]
    step()
    with pytest.raises(RuntimeError, match="has changed"):
        old += 1
    assert (old.tolist(), w[0].item()) == ([4, 4], 8)


@pytest.mark.parametrize("transform", [td.checkpoint, lambda f: lambda x: td.vmap(f)(x[None])])
def test_a_transform_writes_through_a_captured_view(transform):
    x = matrix()
    row = x[0]
    transform(lambda y: (row.assign(row + 1), y * 2)[1])(td.ones(2, requires_grad=True))
    assert x[0].tolist() == [1, 2]


def test_a_kept_detach_keeps_no_graph_alive():
    w = td.ones(100, requires_grad=True)
    gc.disable()
    try:
        hidden = td.tanh(w)
        reference, loss = weakref.ref(hidden._value), hidden.sum()
        kept = loss.detach()
        del hidden, loss
        assert reference() is None and kept.item() == pytest.approx(100 * np.tanh(1))
    finally:
        gc.enable()


def test_detaching_in_a_loop_builds_no_chain():
    state = td.zeros(2)
    for _ in range(100):
        state = state.detach()
    assert state._origin.history.origin is None


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


ROW_WRITES = {
    "a row": lambda buffer, i, row: buffer.__setitem__(i, row),
    "rows by an array": lambda buffer, i, row: buffer.__setitem__(td.stack([i, i + 2]), row),
    "a window": lambda buffer, i, row: buffer.__setitem__(slice(i, i + 3), row),
    "a row from another": lambda buffer, i, row: buffer.__setitem__(i, buffer[i + 1] + row),
    "chained indices": lambda buffer, i, row: buffer[i].__setitem__(3, row[0]),
    "through data": lambda buffer, i, row: buffer.data.__setitem__(i, row),
    "through a transpose": lambda buffer, i, row: buffer.T.__setitem__((slice(None), i), row),
    "through a reshape": lambda buffer, i, row: buffer.reshape(-1).__setitem__(i, row[0]),
}


@pytest.mark.parametrize("way", ROW_WRITES)
def test_a_write_costs_its_own_size(way, run):
    buffer, write, row = td.zeros((100_000, 17)), run(ROW_WRITES[way]), td.ones(17)
    for position in range(2):
        write(buffer, td.Tensor(position), row)
    assert peak_bytes(lambda: write(buffer, td.Tensor(50), row)) < buffer.size * 4 / 100
    assert buffer[2:].sum().item() > 0


@pytest.mark.parametrize("way", ROW_WRITES)
def test_compiled_code_touches_only_the_row(way):
    from tinygrad_de.compiler.cpu import launcher
    from tinygrad_de.compiler.simplify import simplify
    from tinygrad_de.machine import target

    program, in_place = td.jit(ROW_WRITES[way]).program(td.zeros((100_000, 17)), td.Tensor(1), td.ones(17))
    plan = launcher.plan_for(simplify(program)[0], in_place, target.host())
    assert max(np.prod(step.kernel.sizes) for step in plan.steps) < 100


def test_a_write_in_place_is_never_seen_by_what_holds_the_old_values():
    w, buffer = td.ones((), requires_grad=True), td.ones((1000, 20))
    buffer[0] = 2
    for keep in (lambda: buffer[:500], buffer.detach, lambda: td.Tensor(buffer), buffer.copy, lambda: buffer[0]):
        kept = keep()
        before = kept.numpy()
        buffer[0] += 1
        np.testing.assert_array_equal(kept.numpy(), before)
    loss, total = (buffer * w).sum(), buffer.sum().item()
    buffer[1] = 100
    loss.backward()
    assert w.grad.item() == total


@pytest.mark.parametrize("index", [int, lambda t: [t]])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_loop_of_writes_and_its_backward_pass_take_linear_memory(index, recorded):
    x, scale = td.ones((600, 64), requires_grad=True), td.ones((), requires_grad=recorded)

    def fill(x):
        out = td.zeros(x.shape)
        for t in range(1, len(x)):
            out[index(t)] = x[index(t)] * 2 + out[index(t - 1)] * 0.5
        return out.sum() * scale

    found = []
    assert peak_bytes(lambda: found.append(td.grad(fill)(x if recorded else x.detach()))) < 20e6
    assert found[0][-3:, 0].tolist() == [3.5, 3, 2]
