"""`cond` and `while_loop`, held against Python's `if` and `while`."""

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.transforms.support import assert_close, normal, tensors
from tinygrad_de import nn, optim


def python_cond(predicate, if_true, if_false, *operands):
    return (if_true if predicate else if_false)(*operands)


def python_while(condition, body, carry, max_steps=None):
    done = 0
    while done != max_steps and condition(carry):
        carry, done = body(carry), done + 1
    return carry


def looped(f, *rows):
    return td.stack([f(*row) for row in zip(*rows)])


def piecewise(cond, x, w):
    """Each branch gives NaN where the other is taken, and passes it through a product of matrices."""
    return cond(x[0] > 0, lambda: (td.sqrt(x[0] * x * x) @ w) ** 2, lambda: td.log(-x[0]) * td.sin(x @ w)).sum()


def shrunk(while_loop, x, w):
    """It takes more rounds the larger x is, and one round too many would take the root of a negative number."""
    final = while_loop(
        lambda carry: carry["left"] > 1,
        lambda carry: {"left": carry["left"] - 1, "h": td.tanh((td.sqrt(carry["left"] - 1) * carry["h"]) @ w)},
        {"left": (x * x).sum(), "h": x},
        max_steps=12,
    )
    return final["h"].sum() * final["left"]


CASES = {"cond": (piecewise, td.cond, python_cond), "while": (shrunk, td.while_loop, python_while)}
ROWS = np.array([[0.7, -0.3, 0.2], [-1.2, 1.1, 0.9], [1.5, 0.4, -0.1]])


def derivatives(f, x, w):
    def slope(x, w):
        return sum((g * g).sum() for g in td.grad(f, (0, 1))(x, w))

    return td.value_and_grad(f, (0, 1))(x, w), td.grad(slope, (0, 1))(x, w)


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_orders_of_derivative_are_pythons(mode, name):
    f, ours, python = CASES[name]
    run, w = mode(lambda x, w: derivatives(lambda x, w: f(ours, x, w), x, w)), tensors(normal(3, 3))
    for x in tensors(ROWS):
        assert_close(run(x, w), derivatives(lambda x, w: f(python, x, w), x, w))


@pytest.mark.parametrize("name", CASES)
def test_each_example_takes_its_own_path(mode, name):
    f, ours, python = CASES[name]
    xs, w = tensors((ROWS, normal(3, 3)))
    found = mode(lambda: td.value_and_grad(lambda *a: td.vmap(lambda x: f(ours, x, a[1]))(a[0]).sum(), (0, 1))(xs, w))()
    assert_close(found, td.value_and_grad(lambda *a: looped(lambda x: f(python, x, a[1]), a[0]).sum(), (0, 1))(xs, w))


@pytest.mark.parametrize("name", CASES)
def test_other_transforms_nest_with_them(name):
    f, ours, python = CASES[name]
    xs, w = tensors((ROWS, normal(3, 3)))

    def hessians(control, each):
        return each(td.hessian(lambda x: f(control, x, w)))

    assert_close(hessians(ours, td.vmap)(xs), hessians(python, lambda g: lambda xs: looped(g, xs))(xs))
    ws = tensors(normal(2, 3, 3))
    assert_close(td.vmap(lambda w: f(ours, xs[1], w))(ws), looped(lambda w: f(python, xs[1], w), ws))
    grid = td.vmap(lambda w: td.vmap(lambda x: f(ours, x, w))(xs))(ws)
    assert_close(grid, looped(lambda w: looped(lambda x: f(python, x, w), xs), ws))
    assert td.vmap(lambda x: f(ours, x, w))(xs[:0]).shape == (0,)

    def total(control, w):
        return td.scan(lambda total, x: (total + f(control, x * (1 + 0.01 * total), w), None), 0.0, xs)[0]

    assert_close(td.jit(td.grad(lambda w: total(ours, w)))(w), td.grad(lambda w: total(python, w))(w))
    assert_close(td.grad(td.checkpoint(lambda x: f(ours, x, w)))(xs[1]), td.grad(lambda x: f(python, x, w))(xs[1]))
    assert td.gradcheck(lambda x, w: f(ours, x, w), xs[1], w, forward=True)


def test_a_branch_not_taken_raises_nothing(mode):
    table, logits = td.Tensor([1.0, 2.0, 3.0]), td.zeros((1, 3))

    def safe(i, a):
        looked_up = td.cond(i < 3, lambda: table[i] + F.cross_entropy(logits, i[None]), lambda: -1)
        return looked_up + td.cond(a[0, 0] > 0, td.linalg.cholesky, lambda a: a, a)[0, 0]

    indices, matrices = td.Tensor([7, 1]), td.Tensor([[[4.0]], [[-4.0]]])
    expected = np.array([1, np.log(3) - 2])
    assert_close(looped(mode(safe), indices, matrices), expected, 1e-6)
    assert_close(mode(td.vmap(safe))(indices, matrices), expected, 1e-6)
    with pytest.raises(IndexError, match="-9"):
        mode(safe)(td.Tensor(-9), matrices[0])


def test_a_large_branch_is_skipped_and_differentiated():
    x, w = tensors((normal(64, 256), normal(256, 256) / 16))

    def loss(cond, flag, w):
        return cond(flag, lambda: td.tanh(td.tanh(x @ w) @ w).mean(), lambda: w[0, 0] ** 2)

    fast = td.jit(td.value_and_grad(lambda w, flag: loss(td.cond, flag, w)))
    for flag in td.Tensor([True, False]):
        assert_close(fast(w, flag), td.value_and_grad(lambda w, flag: loss(python_cond, flag, w))(w, flag))


def test_only_the_path_taken_changes_state_or_draws(mode):
    def run(cond, while_loop, mode):
        td.manual_seed(1)
        count = td.zeros(())

        def bump():
            count.assign(count + 1)
            return td.rand(())

        def step(x):
            drawn = cond(x > 0, bump, lambda: x)
            return while_loop(lambda total: total < 2, lambda total: total + bump(), drawn)

        return looped(mode(step), td.Tensor([1.0, -1.0, 2.0])), count, td.rand(())

    assert_close(run(td.cond, td.while_loop, mode), run(python_cond, python_while, lambda f: f), 1e-6)


def test_examples_draw_what_they_would_in_a_loop(mode):
    def rejection(x):
        noisy = td.cond(x > 0, lambda: x + td.rand(()), lambda: x)
        return noisy + td.while_loop(lambda u: u > 0.3, lambda u: td.rand(()), 1.0)

    xs, found = td.Tensor([-1.0, 1.0, 1.0, -1.0]), []
    for run in (mode(td.vmap(rejection)), lambda xs: looped(rejection, xs)):
        td.manual_seed(2)
        found.append((run(xs), td.rand(())))
    assert_close(*found, 1e-6)


def test_python_values_never_change_on_a_path_not_taken():
    model, x = nn.Linear(2, 2), td.ones(2)
    model.calls = 0

    def counted(x):
        model.calls += 1
        return model(x)

    for function in (
        lambda x: td.cond(x[0] < 0, counted, abs, x),
        lambda x: td.cond(x[0] < 0, lambda: model.eval()(x), lambda: x),
        lambda x: td.while_loop(lambda x: x[0] < 0, counted, x, max_steps=3),
    ):
        assert function(x).tolist() == [1, 1]
        with pytest.raises(td.TraceError, match="not known whether"):
            td.jit(function)(x)
        assert (model.calls, model.training) == (0, True)


def test_writes_by_position_and_through_views(mode):
    def squares(x):
        def body(carry):
            position, out = carry
            out[position] = x[position] ** 2
            return position + 1, out

        return td.while_loop(lambda carry: carry[0] < 3, body, (0, td.zeros(3)), max_steps=5)[1].sum()

    assert mode(td.grad(squares))(td.Tensor([1.0, 2.0, 3.0])).tolist() == [2, 4, 6]
    table = td.zeros((2, 2))

    def fill(flag):
        first, second = table[0], table[1]
        td.cond(flag, lambda: first.assign(1), lambda: second.assign(2))

    mode(fill)(td.Tensor(False))
    assert table.tolist() == [[0, 0], [2, 2]]


def test_training_through_a_choice_of_layers_is_the_same_under_jit():
    def train(mode):
        td.manual_seed(0)
        first, second, x = nn.Linear(2, 2), nn.Linear(2, 2), td.randn((4, 2))
        optimizer = optim.Adam([*first.parameters(), *second.parameters()], lr=0.1)

        def update():
            optimizer.step()
            optimizer.zero_grad()

        @mode
        def step(n):
            (td.cond(n < 2, first, second, x) ** 2).mean().backward()
            td.cond(n % 2 == 1, update, lambda: None)

        for n in td.arange(6):
            step(n)
        return [first.weight, second.weight]

    assert_close(train(td.jit), train(lambda f: f), 1e-5)


@pytest.mark.parametrize("clear_first", [True, False])
def test_a_body_may_train(mode, clear_first):
    w = td.Tensor(3.0, requires_grad=True)
    optimizer = optim.SGD([w], lr=0.25)

    def body(steps):
        if clear_first:
            optimizer.zero_grad()
        (w * w).backward()
        optimizer.step()
        if not clear_first:
            optimizer.zero_grad()
        return steps + 1

    w.grad = None if clear_first else 0
    assert mode(lambda: td.while_loop(lambda _: w > 0.1, body, 0))().item() == 5
    assert w.item() == 3 / 32


def test_a_loop_needs_no_bound_and_its_carry_may_widen(mode):
    def collatz(n):
        def body(carry):
            n, steps = carry
            return td.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 0.5

        return td.while_loop(lambda carry: carry[0] != 1, body, (n, 0))[1]

    assert mode(collatz)(td.Tensor(27)).item() == 55.5
    assert mode(td.vmap(collatz))(td.Tensor([6, 1, 7])).tolist() == [4, 0, 8]


def test_max_steps_ends_the_loop_before_the_condition_is_asked(mode):
    x = td.Tensor([1.0, 2.0, 3.0])
    for limit in (0, 3):
        assert (
            mode(lambda n=limit: td.while_loop(lambda i: x[i] > 0, lambda i: i + 1, 0, max_steps=n))().item() == limit
        )
    with pytest.raises(IndexError, match="3"):
        mode(lambda: td.while_loop(lambda i: x[i] > 0, lambda i: i + 1, 0))()


def test_a_gradient_through_a_traced_loop_needs_max_steps():
    def halved(x):
        return td.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    assert td.grad(halved)(3.0).item() == 0.25
    with pytest.raises(NotImplementedError, match="Pass max_steps"):
        td.jit(td.grad(halved))(td.Tensor(3.0))
    assert td.jit(td.grad(lambda x: x * halved(x.detach())))(td.Tensor(3.0)).item() == 0.75


def test_eagerly_the_other_branch_of_plain_data_does_not_run():
    calls = []
    result = td.cond(td.Tensor(0), lambda x: calls.append("true"), lambda x: calls.append("false") or x, td.ones(()))
    assert (result.item(), calls) == (1, ["false"])


def test_they_run_on_each_device(device, mode):
    def f(x):
        x = td.cond(x.sum() > 0, lambda: x + 0 * td.rand(2, device=device), lambda: -x)
        return td.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * 2), (0, x), max_steps=4)[1].sum()

    value, gradient = mode(td.value_and_grad(f))(td.Tensor([-1.0, -2.0], device=device))
    assert (value.item(), gradient.tolist(), gradient.device) == (24, [-8, -8], device)


def test_results_are_matched_by_key():
    pair = td.jit(lambda p: td.cond(p, lambda: {"a": 1, "b": 2, "c": None}, lambda: {"c": None, "b": 3.5, "a": 4}))
    assert_close(pair(td.Tensor(False)), {"a": 4, "b": 3.5, "c": None})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: td.cond(x > 0, abs, abs, x), r"predicate has shape \(2,\)"),
        (lambda x: td.cond(x[0] > 0, x, abs, x), "if_true must be a function"),
        (lambda x: td.cond(x[0] > 0, abs, td.sum, x), r"shape \(2,\), and if_false \(\)"),
        (lambda x: td.cond(x[0] > 0, abs, lambda x: None, x), "a tensor, and if_false None"),
        (lambda x: td.cond(x[0] > 0, abs, lambda x: (x, x), x), "a tensor, and if_false a tuple"),
        (lambda x: td.while_loop(lambda x: x[0] > 0, td.sum, x), r"shape \(2,\) and returned shape \(\)"),
        (lambda x: td.while_loop(lambda x: None, abs, x), "condition must be a bool"),
        (lambda x: td.while_loop(td.any, abs, x, max_steps=-1), "max_steps must be at least 0"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        td.jit(call)(td.ones(2))
