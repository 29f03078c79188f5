"""Eager `scan`, `while_loop` and `vmap` run long work as native code, and no program can tell but by its speed."""

import contextlib
import functools
import gc
import io
import logging
import subprocess
import sys
import time
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.transforms.support import assert_close, normal
from tinygrad_de import nn
from tinygrad_de.transforms.control import looping

LENGTH = 256
ROWS = normal(LENGTH, 3)

pytestmark = pytest.mark.skipif(sys.gettrace() is not None, reason="under a debugger, scan is a Python loop")


def loop(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, td.stack(ys)


def ran_natively(y, name="scan"):
    node = y._node
    while node.op.name in ("pick", "transpose"):
        node = node.parents[0]
    return node.op.name == name


def test_values_gradients_and_random_numbers_are_those_of_the_loop():
    def run(scan, scale):
        td.manual_seed(0)
        layer, xs = nn.Linear(3, 3).to("float64"), td.Tensor(ROWS, requires_grad=True)
        h, ys = scan(lambda h, x: (td.tanh(layer(h) * scale + F.dropout(x)), h * h), td.zeros(3, dtype="float64"), xs)
        natively = ran_natively(h)
        (h.sum() + ys[::3].sum()).backward()
        return natively, (h, ys, xs.grad, layer.weight.grad, td.rand(2))

    for scale in (0.5, 0.75):
        natively, results = run(td.scan, scale)
        assert natively
        assert_close(results, run(loop, scale)[1])


def test_second_derivatives_pass_through():
    def curvature(scan):
        def last(w):
            return scan(lambda h, x: (td.sin(h * w + x), h), td.zeros(3, dtype="float64"), td.Tensor(ROWS))[0].sum()

        return td.grad(td.grad(last))(np.float64(0.5))

    assert_close(curvature(td.scan), curvature(loop))


def test_what_the_loss_does_not_depend_on_gets_no_gradient():
    used, unused = (td.Tensor(0.5, requires_grad=True) for _ in range(2))
    (a, _), counts = td.scan(lambda c, x: ((c[0] * used + x, c[1] * unused + x), x * 2), (0.0, 0.0), td.ones(LENGTH))
    assert ran_natively(a) and not counts.requires_grad
    a.backward()
    assert used.grad.item() == pytest.approx(4) and unused.grad is None


def test_bodies_that_differ_only_in_their_gradients_share_no_code():
    def slope(cut):
        w = td.Tensor(0.5, requires_grad=True)

        def body(h, x):
            with td.no_grad() if cut else contextlib.nullcontext():
                kept = h * w
            return kept + x * w, None

        td.scan(body, 0.0, td.ones(LENGTH))[0].backward()
        return w.grad.item()

    assert [slope(False), slope(True)] == pytest.approx([4, 1])


def _suppressing(state, x):
    with contextlib.suppress(RuntimeError):
        state.total += x.item()


def _finally(state, x):
    try:
        x.item()
    finally:
        state.count += 1


EFFECTS = {
    "print": lambda state, x: print("row"),
    "print by map": lambda state, x: list(map(print, ["row"])),
    "standard output": lambda state, x: sys.stdout.write("row"),
    "file": lambda state, x: np.savetxt(state.file, [1.0]),
    "logging": lambda state, x: logging.getLogger("rows").warning("row"),
    "warning": lambda state, x: warnings.warn("row", stacklevel=1),
    "counter": lambda state, x: setattr(state, "count", state.count + 1),
    "append": lambda state, x: state.items.append(1),
    "stored tensor": lambda state, x: setattr(state, "total", x),
    "pop": lambda state, x: state.items.pop(),
    "array": lambda state, x: np.add(state.array, 1, out=state.array),
    "generator": lambda state, x: state.generator.random(),
    "iterator": lambda state, x: next(state.iterator),
    "cache": lambda state, x: state.cached(),
    "clock": lambda state, x: time.time(),
    "data": lambda state, x: x.item(),
    "suppressed data": _suppressing,
    "finally": _finally,
    "assignment": lambda state, x: state.tensor.assign(state.tensor + x),
    "backward": lambda state, x: (state.weight * x).backward(),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_body_with_an_effect_has_it_once_for_each_row(name, capsys, caplog):
    def run(scan):
        state = SimpleNamespace(count=0, total=0.0, items=list(range(300)), array=np.zeros(2), file=io.StringIO())
        state.generator, state.iterator = np.random.default_rng(0), iter(range(300))
        state.tensor, state.weight = td.zeros(()), td.Tensor(1.0, requires_grad=True)
        state.cached, effect = functools.cache(lambda: td.ones(())), EFFECTS[name]

        def body(total, x):
            effect(state, x)
            return total + x, total

        caplog.clear()
        with warnings.catch_warnings(record=True, action="always") as warned:
            total, _ = scan(body, td.zeros(()), td.ones(LENGTH))
        outputs = capsys.readouterr().out, state.file.getvalue(), len(caplog.records), len(warned)
        tensors = [float(x or 0) for x in (total, state.total, state.tensor, state.weight.grad, state.cached())]
        sources = state.generator.random(), next(state.iterator), state.cached.cache_info()
        return outputs, tensors, sources, state.count, state.items, state.array.tolist()

    assert run(td.scan) == run(loop)


def test_a_hook_on_a_carry_that_requires_a_gradient_only_after_the_first_row():
    def slope(scan):
        def body(h, x):
            if h.requires_grad:
                h.register_hook(lambda grad: grad / 2)
            return h + x * w, h

        w = td.Tensor(1.0, requires_grad=True)
        scan(body, td.zeros(()), td.ones(LENGTH))[0].backward()
        return w.grad.item()

    assert slope(td.scan) == slope(loop) == 2
    with pytest.raises(RuntimeError, match="register_hook"):
        td.jit(slope)(td.scan)


def test_an_unrecorded_write_keeps_a_carry_in_the_graph_that_it_joins_after_the_first_row(run):
    def last(w):
        def body(h, x):
            with td.no_grad():
                h[0] = 1
            return h + x * w, None

        return td.scan(body, td.zeros(2), td.ones(LENGTH))[0][1]

    assert run(td.grad(last))(td.Tensor(1.0)).item() == LENGTH


def test_the_first_call_in_a_process_gives_the_same_bits_as_later_ones():
    script = """
import copy, numpy as np, tinygrad_de as td
class Settings: rate = 0.9
def body(h, x): return td.tanh(h * copy.copy(Settings()).rate + x) + float(np.finfo("float32").tiny), h
xs = td.randn(200, 5)
assert td.scan(body, td.zeros(5), xs)[1].tolist() == td.scan(body, td.zeros(5), xs)[1].tolist()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_indices_mean_what_they_do_in_the_loop():
    table, starts = td.arange(10.0), td.arange(LENGTH) % 10
    sums = td.scan(lambda _, i: (None, table[i : i + 3].sum()), None, starts)[1]
    assert sums[7:10].tolist() == [24, 17, 9]
    with pytest.raises(IndexError, match="10"):
        td.scan(lambda _, i: (None, table[i + 1]), None, starts)


def test_the_cache_keeps_no_model_alive():
    layer = nn.Linear(3, 3)
    references = [weakref.ref(x) for x in (layer, layer.weight)]
    assert ran_natively(
        td.scan(functools.partial(lambda f, h, x: (f(h) * x, None), layer), td.ones(3), td.ones(LENGTH))[0]
    )
    del layer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_vmap_runs_convolutions_and_long_loops_natively():
    td.manual_seed(0)
    layer, images = nn.Conv2d(1, 2, 3).to("float64"), td.Tensor(normal(5, 1, 30, 30))

    def features(image):
        return layer(image[None]).max(), image, layer.bias

    def smoothed(rows):
        return (td.scan(lambda h, x: (h * layer.bias[0] + x, None), np.float64(0), rows)[0],)

    for f, xs in ((features, images), (smoothed, td.Tensor(ROWS.T))):
        found, expected = td.vmap(f)(xs), [td.stack(ys) for ys in zip(*map(f, xs))]
        assert ran_natively(found[0], "vmap")
        assert_close(found, expected)
        gradients = []
        for ys in (found, expected):
            layer.zero_grad()
            sum((y * y).sum() for y in ys).backward()
            gradients.append([layer.weight.grad, layer.bias.grad])
        assert_close(*gradients)


@pytest.mark.parametrize("limit", [None, 200, 201, 700])
def test_a_long_while_loop_equals_pythons(limit, monkeypatch):
    compiled, natively = [], looping.natively
    monkeypatch.setattr(looping, "natively", lambda *args: compiled.append(args) or natively(*args))

    def body(carry):
        return carry[0] + 1, carry[1] / 2 + td.rand(3, dtype="float64")

    td.manual_seed(0)
    found = td.while_loop(lambda carry: carry[0] < 1000, body, (0, np.zeros(3)), max_steps=limit), td.rand(2)
    td.manual_seed(0)
    expected = td.Tensor(0), td.zeros(3, dtype="float64")
    for _ in range(limit or 1000):
        expected = body(expected)
    assert_close(found, (expected, td.rand(2)))
    assert len(compiled) == (limit != 200)


def test_a_long_while_loop_keeps_its_gradient_and_its_effects():
    weight, counts = td.Tensor(1.0, requires_grad=True), []
    td.while_loop(lambda x: x < 300, lambda x: x + weight, 0.0).backward()
    td.while_loop(lambda x: x < 300, lambda x: counts.append(1) or x + 1, 0.0)
    assert (weight.grad.item(), len(counts)) == (300, 300)


def test_the_condition_is_not_asked_after_the_last_round():
    table = td.ones(300)
    assert td.while_loop(lambda i: table[i] > 0, lambda i: i + 1, 0, max_steps=300).item() == 300
