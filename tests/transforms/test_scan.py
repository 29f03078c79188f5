import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.transforms.support import assert_close, count, loop_bodies, normal, replayed, tensors, traced
from tinygrad_de import nn, optim
from tinygrad_de.transforms import loop

LENGTH = 7
WEIGHTS = {"b": normal(4), "table": normal(5, 4), "u": normal(4, 4) / 2, "v": normal(4, 2), "w": normal(3, 4)}
SEQUENCE, TOKENS = normal(LENGTH, 2, 3), np.arange(2 * LENGTH).reshape(LENGTH, 2) % 5


def recurrent(scan, xp, reverse=False):
    def f(p, xs):
        def cell(state, row):
            x, token = row
            h = xp.tanh(x @ p["w"] + state["h"] @ xp.sin(p["u"]).T + p["b"] + p["table"][(token + state["count"]) % 5])
            return {"count": state["count"] + 1, "h": h}, (h @ p["v"], x.sum())

        init = {"count": xp.zeros((), dtype="int64"), "h": xs[0, :, :1] * p["b"]}
        final, (ys, sums) = scan(cell, init, (xs, TOKENS), reverse=reverse)
        return (final["h"] ** 2).sum() + (xp.sin(ys[1:]) * sums[1:, None, None]).sum()

    return f


def nested(scan, xp):
    def f(p, xs):
        def outer(h, rows):
            h, ys = scan(lambda g, x: (xp.tanh(g @ p["u"] + x @ p["w"]), g.max()), h, rows, reverse=True)
            return h * p["b"], ys.sum()

        h, ys = scan(outer, p["b"], xs)
        return h.sum() + (ys**2).sum()

    return f


def without_recurrence(scan, xp):
    def f(p, xs):
        (first, second), ys = scan(lambda c, x: ((c[1], p["b"]), (x @ p["w"], c[0])), (p["b"] * 2, p["b"] * 3), xs)
        mapped = scan(lambda _, x: (None, (xp.exp(x) * p["b"][0], p["b"])), None, xs)[1]
        return (first * second).sum() + xp.sin(ys[0]).sum() + (ys[1] ** 2).sum() + mapped[0].sum() * mapped[1].sum()

    return f


MODELS = {
    "forward": recurrent,
    "reverse": functools.partial(recurrent, reverse=True),
    "nested": nested,
    "no recurrence": without_recurrence,
}
TRANSFORMS = {
    "grad": lambda lib, f: lib.value_and_grad(f, (0, 1)),
    "jvp of grad": lambda lib, f: lambda p, xs: lib.jvp(lib.grad(f, (0, 1)), (p, xs), (p, xs))[1],
    "vmap of grad": lambda lib, f: lambda p, xs: lib.vmap(lib.grad(f), (None, 0))(p, xs * normal(3, 1, 1, 1)),
    "grad of vmap": lambda lib, f: lib.grad(
        lambda p, xs: lib.vmap(lambda u: f(p | {"u": u}, xs))(p["u"] * normal(3, 1, 1)).sum()
    ),
    "hessian": lambda lib, f: lambda p, xs: lib.hessian(lambda b: f(p | {"b": b}, xs))(p["b"]),
}


@functools.cache
def from_jax(model, transform):
    arguments = jax.tree.map(jnp.asarray, (WEIGHTS, SEQUENCE))
    return jax.jit(TRANSFORMS[transform](jax, MODELS[model](jax.lax.scan, jnp)))(*arguments)


def ours(model, transform, mode, device="cpu"):
    return mode(TRANSFORMS[transform](td, MODELS[model](td.scan, td)))(*tensors((WEIGHTS, SEQUENCE), device=device))


@pytest.mark.parametrize("model", MODELS)
def test_values_and_gradients_equal_jax(model, mode):
    assert_close(ours(model, "grad", mode), from_jax(model, "grad"))


@pytest.mark.parametrize("transform", list(TRANSFORMS)[1:])
@pytest.mark.parametrize("model", MODELS)
def test_traced_loops_nest_with_other_transforms_as_python_loops_do(model, transform):
    def python_loop(f, carry, xs, reverse=False):
        rows, ys = list(zip(*xs)) if isinstance(xs, tuple) else list(xs), []
        for row in rows[::-1] if reverse else rows:
            carry, y = f(carry, row)
            ys.insert(0 if reverse else len(ys), y)
        return carry, tuple(map(td.stack, zip(*ys))) if isinstance(y, tuple) else td.stack(ys)

    expected = TRANSFORMS[transform](td, MODELS[model](python_loop, td))(*tensors((WEIGHTS, SEQUENCE)))
    assert_close(ours(model, transform, replayed), expected)
    assert_close(ours(model, transform, lambda f: f), expected)


@pytest.mark.parametrize("transform", ["jvp of grad", "vmap of grad"])
def test_compiled_loops_nest_as_in_jax(transform):
    assert_close(ours("forward", transform, td.jit), from_jax("forward", transform))


def test_only_the_recurrence_stays_in_the_loops():
    program = traced(td.grad(recurrent(td.scan, td)), *tensors((WEIGHTS, SEQUENCE))).program
    forward, backward = loop_bodies(program)
    assert [count(body, "contract") for body in (forward, backward)] == [1, 1]
    assert count(forward, "sin") == count(backward, "tanh") == count(backward, "scatter") == 0
    per_row_weights = {(LENGTH, *WEIGHTS[name].shape) for name in ("table", "u", "v", "w")}
    assert not per_row_weights & {step.shape for step in program.steps}


@pytest.mark.parametrize("model", MODELS)
def test_work_that_is_too_large_to_stack_stays_in_the_loop(model, monkeypatch):
    monkeypatch.setattr(loop, "MAX_STACKED_BYTES", 100)
    assert_close(ours(model, "grad", replayed), from_jax(model, "grad"))
    assert_close(ours(model, "jvp of grad", replayed), ours(model, "jvp of grad", lambda f: f))


def test_a_long_scan_holds_no_large_inner_value_for_every_row():
    w = td.ones((4, 1 << 16))
    program = traced(
        lambda xs: td.scan(lambda _, x: (None, td.tanh(x @ w).sum()), None, xs), td.ones((1000, 4))
    ).program
    assert max(step.size for step in program.steps if not step.parts) <= w.size


def accumulate(model, optimizer, x):
    (model(x) ** 2).sum().backward()


def step_then_clear(model, optimizer, x):
    accumulate(model, optimizer, x)
    optimizer.step()
    optimizer.zero_grad()


def clear_then_step(model, optimizer, x):
    optimizer.zero_grad()
    loss = (model(x) ** 2).sum()
    loss.backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize("step", [accumulate, step_then_clear, clear_then_step])
def test_an_epoch_of_training_is_one_scan(step, mode, device):
    def train(run):
        td.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 2))
        optimizer = optim.SGD(model.to(device).parameters(), lr=0.01, momentum=0.5)
        xs = td.randn((4, 5, 3), device=device)
        accumulate(model, optimizer, xs[0])
        epoch = run(lambda xs: td.scan(lambda _, x: (None, step(model, optimizer, x)), None, xs)[1])
        first = epoch(xs)
        optimizer.zero_grad()
        return first, epoch(xs), dict(model.state_dict()), [p.grad for p in model.parameters()], td.rand(2)

    assert_close(train(mode), train(lambda f: f), 1e-4)


def test_dropout_in_a_loop_on_any_device_is_not_unrolled(device):
    def f(x):
        return td.scan(lambda h, _: (F.dropout(td.tanh(h), 0.2), None), x, length=5)[0].sum()

    x = td.ones(20, device=device)
    assert len(loop_bodies(traced(td.grad(f), x).program)) == 2
    expected = td.grad(f)(x)
    td.manual_seed(0)
    assert_close(replayed(td.grad(f))(x), expected, 1e-6)


def test_the_first_row_may_widen_the_carry(mode):
    total, before = mode(lambda xs: td.scan(lambda c, x: (c + x, c), 0, xs, reverse=True))(td.Tensor(np.ones(3) / 10))
    assert total.dtype == before.dtype == np.float64
    assert_close((total, before), (0.3, np.array([0.2, 0.1, 0])))


def test_no_rows_give_the_start_and_empty_outputs(mode):
    found = mode(lambda xs: td.scan(lambda c, x: (c + x, c * x), td.ones(2), xs))(td.ones((0, 2)))
    assert_close(found, (np.ones(2), np.ones((0, 2))))


def test_detach_in_the_body_stops_the_gradient(mode):
    def f(x):
        return td.scan(lambda c, _: (c.detach() * x, None), x, length=3)[0]

    assert mode(td.grad(f))(td.Tensor(2.0)).item() == 8


def test_a_bad_index_in_any_row_is_reported(mode):
    with pytest.raises(IndexError, match="3"):
        mode(lambda x: td.scan(lambda i, _: (i + 1, x[i]), 0, length=4))(td.ones(3))


def test_a_long_eager_scan_differentiates_its_rows():
    xs = normal(100, 2)
    assert_close(td.grad(lambda xs: td.scan(lambda c, x: (c + x * x, None), xs[0] * 0, xs)[0].sum())(xs), 2 * xs)


def test_a_gradient_through_updated_parameters_is_refused():
    w = td.Tensor(1.0, requires_grad=True)

    def body(total, x):
        total = total + w * x
        w.assign(w + 1)
        return total, None

    with pytest.raises(NotImplementedError, match="assigns to"):
        replayed(lambda xs: td.scan(body, 0.0, xs)[0].backward())(td.ones(3))


@pytest.mark.parametrize(
    ("f", "xs", "error", "message"),
    [
        (lambda c, x: c, np.ones(2), TypeError, "pair"),
        (lambda c, x: (x, None), np.ones((2, 3)), ValueError, r"shape \(\) and returned shape \(3,\)"),
        (lambda c, x: ((c, c), None), np.ones(2), ValueError, "returned a tuple"),
        (lambda c, x: (c, None), (np.ones(2), np.ones(3)), ValueError, r"\(2,\), \(3,\)"),
        (lambda c, x: (c, None), None, ValueError, "a length"),
        (lambda c, x: (c, "text"), np.ones(2), TypeError, "got a str"),
    ],
)
def test_bad_calls_are_explained(f, xs, error, message, mode):
    with pytest.raises(error, match=message):
        mode(lambda: td.scan(f, 0.0, xs))()


def test_assign_in_the_body_passes_no_gradient(mode):
    def f(x):
        return td.scan(lambda c, _: (td.zeros(()).assign(c) * x + x, None), td.zeros(()), length=2)[0]

    assert mode(td.grad(f))(td.Tensor(2.0)).item() == 3


def test_backward_passes_through_a_jitted_loop():
    def gradients(run):
        weights = tensors(WEIGHTS, requires_grad=True)
        run(recurrent(td.scan, td))(weights, SEQUENCE).backward()
        return [weight.grad for weight in weights.values()]

    assert_close(gradients(td.jit), gradients(lambda f: f))


def test_a_jitted_loop_reads_its_start_afresh():
    start = td.Tensor(1.0)
    f = td.jit(lambda: td.scan(lambda c, _: (c * 2, None), start, length=3)[0])
    assert f().item() == 8
    start.assign(2.0)
    assert f().item() == 16


def test_a_step_with_several_results_is_differentiated_in_a_compiled_loop():
    def root(matrix, _):
        values, vectors = td.linalg.eigh(matrix)
        return (vectors * values.sqrt()) @ vectors.T, None

    gradient = td.jit(td.grad(lambda matrix: td.scan(root, matrix, None, length=2)[0].diagonal().sum()))
    np.testing.assert_allclose(gradient(td.Tensor([[16.0, 0], [0, 1]])).numpy(), [[1 / 32, 0], [0, 1 / 4]], atol=1e-6)
