import gc
import inspect
import linecache
import pickle
import random

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn
from tinygrad_de.arrays.random import STATE

X = np.array([0.5, -1.25, 2.0], np.float32)


def with_rule(function, rule):
    operation = td.custom_vjp(function)
    operation.defvjp(rule)
    return operation


def cube(x):
    return x**3


def cube_off_by(factor):
    return with_rule(cube, lambda grad, output, x: grad * 3 * x * x * factor)


def failure(*args, **kwargs):
    with pytest.raises(td.GradcheckError) as caught:
        td.gradcheck(*args, **kwargs)
    return caught.value


def noisy_model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.3), nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (td.tanh, X),
        (td.log, [1e-12, 1.0, 1e12]),
        (td.exp, [1e-14, 0.0, 30.0]),
        (td.sin, [1e5, 3.0]),
        (td.sigmoid, [20.0, -25.0]),
        (lambda x: td.sin(1e5 * x), X),
        (lambda x: td.exp(-1e8 * x * x), [1e-4, -2e-4]),
        (lambda x: (x + 1e9) - 1e9, X),
        (lambda x: td.sin(x) ** 2 + td.cos(x) ** 2 - 1, X),
        (lambda x: F.softmax(x).sum(), X),
        (lambda x: F.log_softmax(x + td.Tensor([0, -np.inf, 0])), X),
        (F.softmax, [0.5, -np.inf, 1.0]),
        (F.relu, [1e-7, -1e-7]),
        (lambda x: x.astype("float32") * td.Tensor(X), X),
        (lambda x: x * x if x.sum().item() > 0 else -x, X),
        (lambda x: x[x > 0], X),
        (lambda x: td.linalg.cholesky(td.diag(x)), [1e-3, 1e-2]),
        (lambda x: x * np.random.rand() * random.random() + td.randn(3), X),
        (td.grad(lambda x: td.tanh(x).sum()), X),
        (lambda x: x.__imul__(x), X),
        (td.jit(td.tanh), X),
        (td.vmap(td.tanh), X),
    ],
)
def test_right_gradients_pass_untuned_at_any_scale(function, x):
    report = td.gradcheck(function, td.Tensor(x))
    assert report and report.checked >= 2 and not report.kinks


def test_float32_inside_numpy_code_is_no_false_alarm_and_hides_no_error():
    def rough_exp(factor):
        operation = td.primitive(lambda x: np.exp(x.astype("float32")).astype(x.dtype))
        operation.defvjp(lambda grad, output, x: grad * output * factor)
        return operation

    assert td.gradcheck(rough_exp(1), X).checked == 3
    assert failure(rough_exp(1.01), X).op == "<lambda>"


def test_a_failure_names_the_element_both_values_the_op_and_the_line(device):
    wrong = cube_off_by(td.Tensor([1, 1.001, 1], dtype="float64", device=device))

    def function(scale, batch):
        hidden = wrong(batch["pixels"])
        return {"scaled": hidden * scale}

    error = failure(function, 2, {"pixels": td.Tensor(X, device=device)})
    assert isinstance(error, AssertionError)
    assert (error.name, error.element, error.op) == ("batch['pixels']", (1,), "cube")
    assert (error.analytic, error.numerical) == pytest.approx((9.375 * 1.001, 9.375))
    assert error.site == (__file__, function.__code__.co_firstlineno + 1)
    for text in ("d output['scaled'][1] / d batch['pixels'][1]", "1.001 times", "hidden = wrong(", "whose rule is at"):
        assert text in str(error)
    assert "wrong derivative rule" in error.draw().source
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_traceback_holds_none_of_the_checkers_inner_frames():
    with pytest.raises(td.GradcheckError) as caught:
        td.gradcheck(cube_off_by(2), X)
    assert {entry.name for entry in caught.traceback[1:]} == {"gradcheck"}


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: 1e-9 * cube_off_by(1.001)(x), X),
        (with_rule(td.sigmoid, lambda grad, y, x: grad * y * (1 - y) * 1.001), X + 20),
        (with_rule(td.sigmoid, lambda grad, y, x: grad * 0), X + 20),
        (lambda x: (1e6 * x, 1e-9 * cube_off_by(1.001)(x)), X),
        (cube_off_by(1.001), X * 1e-6),
        (cube_off_by(1.001), X * 1e6),
        (cube_off_by(float("nan")), X),
        (with_rule(td.floor, lambda grad, y, x: grad), X + 0.1),
        (lambda x: with_rule(cube, lambda grad, y, x: 3 * x * x)(x[0]), X),
        (lambda x: with_rule(cube, lambda grad, y, x: abs(grad) * 3 * x * x)(x).sum(), X),
        (lambda x: with_rule(cube, lambda grad, y, x: -abs(grad) * 3 * x * x)(x).sum(), X),
        (with_rule(td.relu, lambda grad, y, x: grad * (x > 0) * 1.001), 0 * X),
        (with_rule(td.relu, lambda grad, y, x: grad), 0 * X),
        (td.vmap(cube_off_by(1.001)), X),
        (lambda x: td.vmap(lambda x: td.cond(x > 0, cube_off_by(1.001), td.sin, x))(x), X),
        (td.checkpoint(lambda x: td.sin(cube_off_by(1.001)(x))), X),
        (lambda x: td.scan(lambda h, row: (td.tanh(cube_off_by(1.001)(h + row)), None), 0.0, x / 2)[0], X),
        (
            lambda x: td.exp(x - x.detach().max()) / cube_off_by(1.001)(td.exp(x - x.detach().max()).sum()) ** (1 / 3),
            X,
        ),
    ],
)
def test_subtle_wrong_rules_are_caught_and_located(function, x):
    assert failure(function, x).node.op.family == "attach"


def test_the_wrong_one_of_several_inputs_and_results_is_named():
    pair = with_rule(lambda a, b: (a * b, a + b), lambda g, y, a, b: (g[0] * b + g[1], g[0] * a - g[1]))
    error = failure(pair, X, X + 1)
    assert error.name == "b"
    assert "d output[1]" in str(error) and "its input 1" in str(error)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: F.softmax(x * x.detach()), "cut before input 1 of multiply"),
        (lambda x: td.Tensor(x.numpy() ** 2) + x, "cut before input 0 of add"),
        (lambda x: x.sum().item(), "outside the graph"),
        (lambda x: td.where(x == 0.5, 0.5, x), "condition of where"),
    ],
)
def test_a_gradient_that_is_lost_outside_the_rules_is_explained(function, text):
    error = failure(function, X)
    assert text in str(error) and "wrong derivative rule" not in error.draw().source


@pytest.mark.parametrize(
    ("function", "x", "elements"),
    [
        (F.relu, [0.0, 1.0, 0.0], [0, 2]),
        (F.relu, [0.0], [0]),
        (abs, [2.0, 0.0], [1]),
        (td.max, [1.0, 1.0, 0.0], [0, 1]),
        (td.linalg.norm, [0.0, 0.0], [0, 1]),
        (lambda x: F.relu(x) - F.relu(-x), [0.0, 1.0], [0]),
        (lambda x: td.sort(x)[1], [1.0, 1.0, 1.0], [1]),
        (lambda x: td.where(x * x > 0, x, 0), [0.0, 1.0], [0]),
    ],
)
def test_kinks_are_reported_and_checked_on_both_sides(function, x, elements):
    report = td.gradcheck(function, td.Tensor(x))
    assert [kink.element for kink in report.kinks] == [(element,) for element in elements]
    assert report.nearby == 2 * len(elements)
    assert f"{len(elements)} kink" in str(report)


@pytest.mark.parametrize("function", [td.sqrt, lambda x: td.floor(x) + x])
def test_jumps_and_edges_of_the_domain_are_reported(function):
    report = td.gradcheck(function, td.Tensor([0.0, 0.5]))
    assert report.unresolved == [("x", (0,))] and report.nearby


def test_a_nan_gradient_at_a_kink_fails():
    assert failure(with_rule(abs, lambda grad, y, x: grad * x / y), td.Tensor([1.0, 0.0])).element == (1,)


@pytest.mark.parametrize(
    ("function", "inputs", "reason"),
    [
        (td.tanh, [np.arange(3)], "holds a float"),
        (td.tanh, [np.zeros(0)], "holds a float"),
        (nn.Linear(3, 1).requires_grad_(False), [np.arange(3)], "holds a float"),
        (td.argmax, [X], "returns no floats"),
        (lambda x: None, [X], "returns no floats"),
        (lambda x: td.ones(3), [X], "no output depends"),
        (td.floor, [X + 0.1], "no output depends"),
        (td.log, [X], "NaN"),
        (lambda x: x + 1e20, [X], "cannot resolve"),
        (lambda x, generator: x * generator.random(), [X, np.random.default_rng(0)], "different results"),
    ],
)
def test_it_never_passes_by_checking_nothing(function, inputs, reason):
    assert reason in str(failure(function, *inputs))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x), td.jit, td.checkpoint])
@pytest.mark.parametrize("wrong", [False, True])
def test_parameters_are_covered_and_all_state_is_left_alone(wrap, wrong, device):
    model, x = noisy_model().to(device), td.randn(5, 3, device=device, requires_grad=True)
    model(x).sum().backward()
    if wrong:
        model[4].register_forward_hook(lambda module, args, output: cube_off_by(2)(output))
    tensors = [x, STATE, *model.parameters(), *model.buffers()]

    def state():
        cells = [(t._value, t._node, t._node and t._node._value) for t in tensors]
        return [id(part) for cell in cells for part in cell], cells

    before = state()
    if wrong:
        assert "in module 4 (Linear)" in str(failure(wrap(model), x))
    else:
        report = td.gradcheck(wrap(model), x)
        assert sorted(row.name for row in report.rows[1:]) == sorted(dict(model.named_parameters()))
        assert report.checked == 15 + sum(parameter.size for parameter in model.parameters())
    assert state()[0] == before[0]


def test_a_wrong_rule_for_a_parameter_is_named_by_its_path():
    class Cubed(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter(X)

        def forward(self, x):
            return x * cube_off_by(0.5)(self.weight)

    error = failure(nn.Sequential(nn.Tanh(), Cubed()), X)
    assert error.name == "1.weight" and "parameter 1.weight" in str(error)


def test_state_that_a_plain_function_writes_is_put_back():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    module, last, weight, cache = Counting(), td.zeros(3), td.Tensor(X, requires_grad=True, name="w"), []

    def function(x, table):
        if not cache:
            cache.append(td.zeros(3))
            cache[0][1] = 7
        if x.sum().item() > 0:
            last.assign(x)
        table[0] = 5
        (weight * 2).sum().backward()
        return x * weight * table + cache[0]

    table = td.ones(3)
    report = td.gradcheck(function, td.Tensor(X, requires_grad=True), table)
    assert [row.name for row in report.rows] == ["x", "table", "w"]
    assert td.gradcheck(module, X)
    assert (last.tolist(), table.tolist(), weight.grad, module.calls) == ([0] * 3, [1] * 3, None, 0)
    assert cache[0].tolist() == [0, 7, 0]


@pytest.mark.parametrize("tool", [td.gradcheck, td.draw])
@pytest.mark.parametrize("make", [td.zeros, td.rand, lambda n: td.Tensor([0.0] * n), lambda n: td.ones(4)[:n].copy()])
def test_a_cache_that_the_function_makes_and_fills_stays_filled(tool, make):
    cache = []

    def function(x):
        if not cache:
            cache.append(make(3))
            cache[0].assign([1, 2, 3])
        return x * cache[0]

    tool(function, td.Tensor(X))
    assert cache[0].tolist() == [1, 2, 3]


def test_a_tensor_that_only_the_first_call_fills_stays_filled():
    table, total, filled = td.zeros(3), td.zeros(3), []

    def function(x):
        if not filled:
            filled.append(table.assign([1, 2, 3]))
        total.assign(total + 1)
        return cube_off_by(2)(x) * table

    assert failure(function, X).name == "x"
    assert (table.tolist(), table.dtype, total.tolist()) == ([1, 2, 3], np.float32, [0, 0, 0])


@pytest.mark.parametrize("tool", [td.gradcheck, td.draw])
def test_a_module_in_a_closure_keeps_its_attributes(tool):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * 2

    module = Counting()
    tool(lambda x: module(x), td.Tensor(X))
    assert module.calls == 0


def test_a_tensor_that_only_a_transform_reads_is_checked():
    weight = td.Tensor(X, requires_grad=True, name="weight")
    assert failure(td.vmap(lambda x: x * cube_off_by(2)(weight)), X).name == "weight"


def test_which_inputs_are_checked():
    def names(*args):
        return [row.name for row in td.gradcheck(*args).rows]

    weight = td.Tensor(X, requires_grad=True)
    assert names(lambda a, b, n: a * b * n, X, X, 2.0) == ["a", "b"]
    assert names(lambda a, b: a * b, X, weight) == ["a", "b"]
    assert names(lambda a, b, c: a.detach() * b * np.asarray(c), X, weight, X) == ["b"]
    assert names(lambda a, pair: a * pair[0] * pair[1], 2.0, (3.0, 4)) == ["a", "pair[0]"]
    assert names(lambda layer, x: layer(x), nn.Linear(3, 1), X) == ["x", "layer.weight", "layer.bias"]
    with td.no_grad():
        assert names(lambda: weight * weight) == ["weight"]
    held = [weight]
    assert names(lambda: held[0] * 2) == ["<captured tensor of shape (3,)>"]
    model = nn.Sequential(nn.Linear(3, 1), nn.Linear(1, 1))
    assert names(lambda: model[0](X)) == ["weight", "bias"]


def test_a_plain_input_is_checked_beside_one_that_requires_a_gradient():
    product = with_rule(lambda x, w: x * w, lambda grad, y, x, w: (7 * grad * w, grad * x))
    error = failure(product, td.Tensor(X), td.Tensor(X, requires_grad=True))
    assert error.name == "x" and error.analytic == pytest.approx(7 * error.numerical)


def test_a_captured_parameter_that_loses_its_gradient_fails():
    layer, other = nn.Linear(3, 2), td.ones(2, requires_grad=True)
    box = [layer]
    for function in (
        lambda: td.tanh(X @ layer.weight.detach().T + layer.bias),
        lambda: td.tanh(X @ box[0].weight.data.T + box[0].bias),
        lambda: td.tanh(X @ td.Tensor(layer.weight.numpy()).T + layer.bias),
        lambda: td.no_grad(box[0])(X) * other,
        lambda: td.vmap(lambda x: x @ box[0].weight.detach().T + other)(X[None]),
    ):
        error = failure(function)
        assert error.element == (0, 0) and "freeze the parameter" in str(error)
    layer.requires_grad_(False)
    assert td.gradcheck(lambda: td.no_grad(layer)(X) * other)


def _without_gradients(x):
    with td.no_grad():
        return x * 2  # cut


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.detach(),  # cut
        lambda x: x.data,  # cut
        lambda x: td.Tensor(x.numpy()),  # cut
        _without_gradients,
        td.vmap(lambda x: x.detach()),  # cut
    ],
)
@pytest.mark.parametrize("rest", [lambda held, x: held * x, lambda held, x: held])
def test_a_cut_is_blamed_where_it_is_made(cut, rest):
    def function(x):
        x.detach()  # This one does no harm.
        held = cut(x)
        return rest(td.tanh(held * td.Tensor(2.0)), x)

    error = failure(function, X)
    assert linecache.getline(*error.site).endswith("# cut\n") and f"at {error.site}" in str(error)


def test_higher_orders_forward_mode_and_compiled_code_on_request(device):
    model, x = noisy_model().to(device), td.randn(4, 3, device=device)
    report = td.gradcheck(lambda x: model(x), x, order=2, forward=True, compiled=device == "cpu", method="directions")
    assert report.extras == ["order 2", "forward mode"] + ["compiled program"] * (device == "cpu")
    assert td.gradcheck(td.sin, X, order=4).extras == ["order 2", "order 3", "order 4"]


@pytest.mark.parametrize(
    ("rule", "request_"),
    [
        (lambda grad, y, x: grad * 3 * x * x.detach(), {"order": 2}),
        (lambda grad, y, x: (grad * 3 * x * x).detach(), {"order": 2}),
        (lambda grad, y, x: grad.detach() * 3 * x * x, {"forward": True}),
    ],
)
@pytest.mark.parametrize("around", [lambda y, x: y, lambda y, x: y + td.sin(x)])
def test_a_rule_that_is_right_only_to_first_order_is_located(rule, request_, around):
    def function(x):
        return around(with_rule(cube, rule)(x), x)

    assert td.gradcheck(function, X)
    message = str(error := failure(function, X, **request_))
    assert (error.op, error.site) == ("cube", (__file__, inspect.getsourcelines(rule)[1]))
    assert "inside the derivative rule of cube" in message
    assert f"{__file__}:{inspect.getsourcelines(rule)[1]}" in message


def test_compiled_control_flow_may_hold_float32_constants():
    single = td.Tensor(X)

    def body(x):
        return td.cond(x[0] > 0, lambda: x * td.sin(single * 2), lambda: -x)

    assert td.gradcheck(lambda x: td.while_loop(td.any, body, x, max_steps=2), X, compiled=True)


def test_a_numpy_rule_passes_to_first_order_only():
    operation = with_rule(cube, lambda grad, y, x: grad.numpy() * 3 * x.numpy() ** 2)
    assert td.gradcheck(operation, X)
    assert "cannot be differentiated. cube" in str(failure(operation, X, order=2))


def test_a_fault_of_the_compiler_is_caught(monkeypatch):
    jit = td.jit
    monkeypatch.setattr("tinygrad_de.jitting.jit", lambda f: jit(lambda *xs: [f(*xs)[0], f(*xs)[1] * 1.001]))
    assert "compiled program differs from eager at grad(x)[0]" in str(failure(td.tanh, X, compiled=True))


def test_every_weight_of_net5_is_checked_one_by_one():
    report = td.gradcheck(td.models.lecun_net(5), td.randn(8, 1, 16, 16))
    assert sum(row.checked for row in report.rows[1:] if row.method == "elements") == 1060


def test_one_wrong_element_in_a_large_tensor_is_found_by_directions():
    factor, weight = np.ones((300, 400)), td.randn(300, 400) / 4 + 1
    assert td.gradcheck(cube_off_by(factor), weight).rows[0].method == "directions"
    factor[123, 321] = 1.5
    error = failure(cube_off_by(factor), weight)
    assert (error.element, error.op) == ((123, 321), "cube")


def test_misuse_is_explained():
    with pytest.raises(TypeError, match=r"not f\(x\)"):
        td.gradcheck(td.tanh(X), X)
    with pytest.raises(ValueError, match="order is 1 to 4"):
        td.gradcheck(td.tanh, X, order=0)
    with pytest.raises(td.TraceError, match="Call it outside"):
        td.jit(lambda x: td.gradcheck(td.tanh, x))(X)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_captured_tensor_is_checked_even_if_the_collector_has_frozen_it(is_frozen):
    weights = {"deep": [td.Tensor([1.0, 2.0], requires_grad=True)]}

    def half_of_the_gradient(x):
        (weight,) = weights["deep"]
        return x * weight * weight.detach()

    if is_frozen:
        gc.freeze()
    try:
        with pytest.raises(AssertionError, match="captured tensor"):
            td.gradcheck(half_of_the_gradient, td.Tensor([3.0, 4.0]))
    finally:
        gc.unfreeze()
