"""`td.special` against SciPy, over each function's whole range."""

import numpy as np
import pytest
import scipy.special

import tinygrad_de as td

SPECIAL = [0, 1, 2, -1, 0.5, np.inf, np.nan]
LINE = np.concatenate([np.linspace(-30.01, 30, 400), np.logspace(-30, 15, 80), -np.logspace(-9, 2.1, 31), SPECIAL])
UNIT = np.concatenate([np.linspace(0, 1, 301), np.logspace(-30, -1, 50), 1 - np.logspace(-16, -1, 80), [2, np.nan]])
# The inputs, and the size of result below which the error is measured absolutely.
RANGES = {
    "gammaln": (LINE, 1),
    "digamma": (LINE, 1),
    "erfc": (LINE, 0),
    "ndtr": (LINE, 0),
    "log_ndtr": (LINE, 0),
    "erfinv": (np.concatenate([UNIT, -UNIT]), 0),
    "logit": (UNIT, 0),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", RANGES)
def test_values_equal_scipy(run, name, dtype):
    x, floor = RANGES[name][0].astype(dtype), RANGES[name][1]
    found, tolerance = run(getattr(td.special, name))(td.Tensor(x)), 1e-5 if dtype == "float32" else 2e-13
    wanted = getattr(scipy.special, name)(x.astype("float64"))
    assert found.dtype == dtype
    np.testing.assert_allclose(
        found.numpy(), wanted, rtol=tolerance, atol=floor * tolerance / 10 + np.finfo(dtype).tiny
    )


def derivative(function):
    return td.grad(lambda x: function(x).sum())


def test_the_derivatives_of_gammaln_are_the_polygamma_functions(device):
    x, function = np.array([-1.5, -0.2, 1e-3, 1, 2, 9, 1e4]), td.special.gammaln
    for order in range(4):
        function = derivative(function)
        wanted = scipy.special.polygamma(order, x + 2) - (-1) ** order * scipy.special.factorial(order) * (
            x ** -(order + 1.0) + (x + 1) ** -(order + 1.0)
        )
        np.testing.assert_allclose(function(td.Tensor(x, device=device)).numpy(), wanted, rtol=1e-11)


def test_gradients_in_the_tails_and_at_the_joins():
    x = np.array([-1e4, -40, -1, 0, 3, 40])
    ratio = np.sqrt(2 / np.pi) / scipy.special.erfcx(-x / np.sqrt(2))
    found = derivative(td.special.log_ndtr)(td.Tensor(x, dtype="float32"))
    np.testing.assert_allclose(found.numpy(), ratio, rtol=1e-5, atol=1e-30)
    for name, point in [("erfc", 0), ("ndtr", 0), ("log_ndtr", 0), ("erfinv", 0), ("logit", 0.25)]:
        function, x = getattr(td.special, name), td.Tensor([point, 0.3], dtype="float64")
        assert td.gradcheck(function, x) and td.gradcheck(derivative(function), x)


def test_xlogy_at_zero(run):
    x, y = np.meshgrid([0.0, 2.0, np.nan], [0.0, -1.0, 1.0, 3.0, np.inf, np.nan])
    np.testing.assert_allclose(run(td.special.xlogy)(x, y).numpy(), scipy.special.xlogy(x, y))
    gradients = run(td.grad(lambda x, y: td.special.xlogy(x, y).sum(), (0, 1)))(td.zeros(2), td.Tensor([0, np.e]))
    np.testing.assert_allclose(td.stack(gradients).numpy(), [[0, 1], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize("name", RANGES)
def test_integers_become_float32(name):
    found = getattr(td.special, name)(td.Tensor([0, 1]))
    np.testing.assert_allclose(found.numpy(), getattr(scipy.special, name)(np.float32([0, 1])), rtol=1e-6, strict=True)
