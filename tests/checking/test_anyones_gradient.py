"""`gradient=` and `explore=True`."""

import pickle

import numpy as np
import pytest
import scipy.optimize

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.checking.mistakes import MISTAKES, softmax
from tests.checking.test_gradcheck import X, failure, with_rule
from tinygrad_de import nn
from tinygrad_de.programs.trees import tree_map

POINT = np.array([0.5, -1.25, 2.0])


def dense(x, w, b):
    return np.tanh(x @ w + b)


def dense_gradient(grad, x, w, b):
    inner = grad * (1 - dense(x, w, b) ** 2)
    return inner @ w.T, x.T @ inner, inner.sum(0)


def cross_entropy(logits, labels):
    return -np.log(softmax(logits)[np.arange(len(labels)), labels]).mean()


def cross_entropy_gradient(grad, logits, labels):
    return grad * (softmax(logits) - np.eye(logits.shape[1])[labels]) / len(labels), None


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape) for shape in shapes]


def single(function):
    return lambda *xs: function(*[x.astype("float32") for x in xs])


RIGHT = {
    "a layer": (dense, dense_gradient, normal((4, 3), (3, 2), 2)),
    "labels": (cross_entropy, cross_entropy_gradient, [*normal((4, 3)), np.array([0, 2, 1, 1])]),
    "a list for SciPy": (scipy.optimize.rosen, lambda g, x: g * scipy.optimize.rosen_der(x), [[1.3, 0.7, 1]]),
    "a constant of one shape": (lambda x: (x * POINT).sum(), lambda g, x: g * POINT, [X]),
    "float32 inside": (single(lambda x: np.sin(x).sum()), single(lambda g, x: g * np.cos(x)), [POINT]),
    "float32 as a float": (single(lambda x: float(np.exp(x).sum())), lambda g, x: g * np.exp(x), [POINT]),
    "a median": (np.median, lambda g, x: g * (np.arange(len(x)) == x.argsort()[len(x) // 2]), [POINT]),
    "numbers": (lambda a, b, n: a * b**n, lambda g, a, b, n: (g * b**n, g * a * n * b ** (n - 1), None), [2.0, 3.0, 2]),
    "containers": (
        lambda p: {"sum": p["a"] + p["b"][0], "count": 2, "pair": (p["a"] * p["a"],)},
        lambda g, p: {"a": g["sum"] + 2 * p["a"] * g["pair"][0], "b": [g["sum"].sum()]},
        [{"a": td.Tensor(POINT), "b": (2.0,)}],
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_numpy_gradients_pass_on_all_inputs_and_wrong_ones_fail(name):
    function, gradient, inputs = RIGHT[name]
    assert td.gradcheck(function, *inputs, gradient=gradient, explore=True).explored > 15

    def too_large(*arguments):
        return tree_map(lambda x: x if x is None else x * 1.01, gradient(*arguments))

    error = failure(function, *inputs, gradient=too_large)
    assert error.analytic == pytest.approx(1.01 * error.numerical, rel=1e-3)
    assert error.site == (__file__, too_large.__code__.co_firstlineno)


def test_the_functions_get_copies_and_may_keep_state():
    class Layer:
        def forward(self, x):
            x *= 2
            self.output = np.exp(x)
            return self.output

        def backward(self, grad, x):
            grad *= 2 * self.output
            return grad

    layer, x = Layer(), POINT.copy()
    assert td.gradcheck(layer.forward, x, gradient=layer.backward).checked == 3
    assert x.tolist() == POINT.tolist()


def test_kinks_in_numpy_code_are_reported():
    report = td.gradcheck(lambda x: np.maximum(x, 0), np.array([1.0, 0.0]), gradient=lambda g, x: g * (x > 0))
    assert [kink.element for kink in report.kinks] == [(1,)]


def test_mistakes_in_the_form_of_a_gradient_are_explained():
    assert "returns shape (3,), but x1 has shape ()" in str(failure(np.add, 1.0, X, gradient=lambda g, a, b: (g, g)))
    assert "multiply by its first" in str(failure(np.sum, X, gradient=lambda g, x: np.ones(3)))
    assert "other than None" in str(failure(np.sum, X, gradient=lambda g, x: None))
    with pytest.raises(ValueError, match=r"1 gradient\(s\) for 2 input"):
        td.gradcheck(np.add, X, X, gradient=lambda g, a, b: g)
    with pytest.raises(ValueError, match="do not go with gradient="):
        td.gradcheck(np.sum, X, gradient=np.multiply, order=2)
    with pytest.raises(TypeError, match="must be a function"):
        td.gradcheck(np.sum, X, gradient=X)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_hidden_mistake_is_found_shrunk_and_written_as_a_test(name):
    function, right, wrong, _ = mistake = MISTAKES[name]
    assert td.gradcheck(function, *mistake.inputs(), gradient=wrong)
    with pytest.raises(td.GradcheckError) as caught:
        td.gradcheck(function, *mistake.inputs(), gradient=wrong, explore=True)
    error = caught.value
    assert max(x.size for x in error.inputs) <= 2 and error.test in str(error)
    names = {"function": function, "wrong": wrong}
    exec(error.test, names)
    (test,) = (value for key, value in names.items() if key.startswith("test_"))
    with pytest.raises(td.GradcheckError):
        test()
    assert td.gradcheck(function, *error.inputs, gradient=right)


def test_a_custom_rule_is_explored_too(device):
    softsign = with_rule(lambda x: x / (1 + abs(x)), lambda grad, y, x: grad / (1 + x) ** 2)
    x = td.rand((40, 50), device=device, requires_grad=True) * 0.5
    with pytest.raises(td.GradcheckError, match="x negated") as caught:
        td.gradcheck(softsign, x, explore=True)
    error = caught.value
    assert error.inputs[0].shape == (1, 1) and "td.gradcheck(softsign, x)" in error.test
    assert "wrong derivative rule" in error.draw().source
    assert pickle.loads(pickle.dumps(error)).test == error.test


def test_a_rule_that_raises_on_other_inputs_fails():
    def rule(grad, y, x):
        return grad * (x[1] * 0 + 2 * x)

    error = failure(with_rule(lambda x: x * x, rule), X, explore=True)
    assert "raises IndexError" in str(error) and isinstance(error.__cause__, IndexError)
    assert td.gradcheck(lambda a: td.linalg.qr(a)[0], *normal((3, 2)), explore=True)  # It jumps where it raises.


def test_exploring_a_model_raises_no_alarm_and_leaves_no_mark():
    model = nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.ReLU())
    before = {name: x.tolist() for name, x in model.state_dict().items()}
    report = td.gradcheck(lambda x, y: F.cross_entropy(model(x), y), td.randn(2, 2), td.Tensor([0, 1]), explore=True)
    assert f"{report.explored} other inputs" in str(report) and report.explored > 15
    assert {name: x.tolist() for name, x in model.state_dict().items()} == before
