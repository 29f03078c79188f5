"""Draws by rejection are checked at a fixed quantile, which is what their gradient means."""

import pytest

import tinygrad_de as td
from tinygrad_de import distributions
from tinygrad_de.distributions import draws

FAMILIES = {
    "gamma": lambda alpha: distributions.Gamma(alpha, 2.0),
    "beta": lambda alpha: distributions.Beta(alpha, alpha[::-1]),
    "dirichlet": distributions.Dirichlet,
    "student": lambda alpha: distributions.StudentT(alpha + 1),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_gradient_by_a_concentration_passes(name):
    report = td.gradcheck(lambda alpha: FAMILIES[name](alpha).rsample((3,)), td.Tensor([0.2, 1.0, 3.5, 200.0]))
    assert report.checked == 4


def test_a_wrong_one_still_fails(monkeypatch):
    slope = draws._slope
    monkeypatch.setattr(draws, "_slope", lambda alpha, y: 1.01 * slope(alpha, y))
    with pytest.raises(td.GradcheckError, match="log_gamma"):
        td.gradcheck(lambda alpha: FAMILIES["gamma"](alpha).rsample(), td.Tensor([0.5, 3.0]))
