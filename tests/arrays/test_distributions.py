"""`td.distributions` against PyTorch's formulas and SciPy's distribution functions."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

import tinygrad_de as td
import tinygrad_de.nn.functional as F

D = td.distributions
rng = np.random.default_rng(0)


def gram(x):
    return x @ x.mT


# Each makes a batch of 2, from a namespace and positive parameters of shapes (2, 3, 3) and (2, 3).
FAMILIES = {
    "Normal": lambda d, a, b: d.Normal(a[:, 0, 0], b[0, 0]),
    "Laplace": lambda d, a, b: d.Laplace(a[0, 0, 0], b[:, 0]),
    "Uniform": lambda d, a, b: d.Uniform(-a[:, 0, 0], b[:, 0]),
    "Exponential": lambda d, a, b: d.Exponential(b[:, 0]),
    "Gamma": lambda d, a, b: d.Gamma(a[:, 0, 0], b[:, 0]),
    "Beta": lambda d, a, b: d.Beta(a[:, 0, 0], b[0, 0]),
    "StudentT": lambda d, a, b: d.StudentT(a[:, 0, 0] + 6, b[:, 0], b[:, 1]),
    "Dirichlet": lambda d, a, b: d.Dirichlet(b),
    "Poisson": lambda d, a, b: d.Poisson(b[:, 0] * 3),
    "Bernoulli": lambda d, a, b: d.Bernoulli(b[:, 0] / 3),
    "Bernoulli logits": lambda d, a, b: d.Bernoulli(logits=b[:, 0] - 1),
    "Categorical": lambda d, a, b: d.Categorical(b),
    "Categorical logits": lambda d, a, b: d.Categorical(logits=b),
    "MultivariateNormal": lambda d, a, b: d.MultivariateNormal(b, gram(a[0]) + gram(a[1])),
    "MultivariateNormal precision": lambda d, a, b: d.MultivariateNormal(b[0], None, gram(a) + gram(a.mT)),
    "Independent": lambda d, a, b: d.Independent(d.Normal(a, b[0]), 2),
    "mixture": lambda d, a, b: d.MixtureSameFamily(d.Categorical(b), d.Gamma(a[:, 0], a[:, 1])),
    "mixture of vectors": lambda d, a, b: d.MixtureSameFamily(
        d.Categorical(logits=b[0]), d.Independent(d.Laplace(a, b[1]), 1)
    ),
}
PARAMETERS = [rng.uniform(0.4, 2.5, shape) for shape in ((2, 3, 3), (2, 3))]


def measures(d, name, value, a, b):
    """All that both libraries have a formula for."""
    p, q = FAMILIES[name](d, a, b), FAMILIES[name](d, a * 1.2, b**0.5 + 0.9)
    results = [p.log_prob(value)]
    if "mixture" not in name:
        results.append(d.kl_divergence(p, q) if name != "StudentT" else p.stddev)
        results.append(p.entropy() if name != "Poisson" else p.stddev)
    if name in ("Laplace", "Gamma", "Uniform"):
        results.append(d.kl_divergence(p, d.Normal(a[0, 1, 1], b[1, 1])))
    if name.split()[0] in ("Normal", "StudentT", "MultivariateNormal", "Bernoulli", "Independent"):
        results.append(p.mode)
    return results + ([p.probs, p.logits] if "Categorical" in name else [p.mean, p.variance])


def with_gradients(name, value, a, b):
    results = measures(D, name, value, a, b)
    return [*results, *td.grad(lambda a, b: sum(y.sin().sum() for y in measures(D, name, value, a, b)), (0, 1))(a, b)]


@pytest.mark.parametrize("name", FAMILIES)
def test_formulas_and_their_gradients_equal_pytorch(name, cuda):
    value = FAMILIES[name](D, *map(td.Tensor, PARAMETERS)).sample((4,)).numpy()
    a, b = (torch.tensor(x, requires_grad=True) for x in PARAMETERS)
    wanted = measures(torch.distributions, name, torch.tensor(value), a, b)
    wanted += torch.autograd.grad(sum(y.sin().sum() for y in wanted), (a, b), materialize_grads=True)
    for run, device in ((with_gradients, "cpu"), (with_gradients, cuda), (td.jit(with_gradients), "cpu")):
        found = run(name, *[td.Tensor(x, device=device) for x in (value, *PARAMETERS)])
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-7, atol=1e-8, strict=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_draws_have_the_right_shape_and_moments(name, device):
    p = FAMILIES[name](D, *[td.Tensor(x, dtype="float32", device=device, requires_grad=True) for x in PARAMETERS])
    draws = p.sample((20_000,))
    assert draws.shape == (20_000, 2, *p.event_shape) and p.sample().shape == draws.shape[1:]
    assert draws.device == device and not draws.requires_grad and td.isfinite(p.log_prob(draws[:500])).all()
    assert draws.dtype == ("int64" if "Categorical" in name else "float32")
    assert p.expand((3, 2)).sample().shape == (3, *draws.shape[1:])
    if "Categorical" in name:
        draws, mean = draws[..., None] == td.arange(3, device=device), p.probs
        variance = mean * (1 - mean)
    else:
        mean, variance = p.mean, p.variance
    assert (abs(draws.mean(0) - mean) < 4 * (variance / 20_000).sqrt()).all()
    assert td.allclose(draws.var(0), variance, rtol=0.15)
    if p.has_rsample:
        assert p.rsample().requires_grad
    else:
        with pytest.raises(NotImplementedError, match="no gradient"):
            p.rsample()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: D.Gamma(0.2, 2.0), scipy.stats.gamma(0.2, scale=0.5)),
        (lambda: D.Beta(0.5, 3.0), scipy.stats.beta(0.5, 3)),
        (lambda: D.StudentT(1.5), scipy.stats.t(1.5)),
        (lambda: D.Laplace(1.0, 2.0), scipy.stats.laplace(1, 2)),
    ],
)
def test_draws_follow_the_distribution_function(ours, theirs):
    assert scipy.stats.kstest(ours().sample(20_000).numpy(), theirs.cdf).pvalue > 1e-3


def test_one_seed_gives_the_same_draws_eagerly_compiled_and_mapped():
    def draw(x):
        return td.stack([D.Gamma(x, 1.0).rsample(), D.Poisson(x).sample(), D.Categorical(x).sample(3).astype(x.dtype)])

    x, results = td.Tensor([[0.5, 2.0, 30.0], [1.0, 4.0, 9.0]]), []
    compiled = td.jit(draw)
    for function in (
        lambda x: td.stack([draw(x[0]), draw(x[1])]),
        lambda x: td.stack([*map(compiled, x)]),
        td.vmap(draw),
    ):
        td.manual_seed(1)
        results.append(function(x))
    assert td.allclose(results[0], results[1]) and td.allclose(results[0], results[2])


def test_gamma_draws_move_with_their_quantile_to_second_order(run):
    alpha = np.repeat([0.05, 0.7, 2.0, 3.0, 15.0, 4000.0], 20)

    def total(alpha):
        td.manual_seed(3)
        return D.Gamma(alpha, 1.0).rsample()

    slope = td.grad(lambda alpha: total(alpha).sum())
    found = run(lambda a: (total(a), slope(a), td.grad(lambda a: slope(a).sum())(a)))(td.Tensor(alpha))
    x, first, second = (y.numpy() for y in found)
    step = 1e-4 * alpha
    ahead, behind = (scipy.special.gammaincinv(alpha + h, scipy.special.gammainc(alpha, x)) for h in (step, -step))
    np.testing.assert_allclose(first, (ahead - behind) / (2 * step), rtol=1e-4)
    np.testing.assert_allclose(second, (ahead - 2 * x + behind) / step**2, rtol=1e-3, atol=1e-4)


def test_the_gradient_of_gamma_draws_in_float32():
    def slopes(dtype):
        td.manual_seed(0)
        alpha = td.Tensor(np.repeat([0.25, 1.0, 2.5, 64.0], 200), dtype=dtype)
        return td.grad(lambda alpha: D.Gamma(alpha, 1.0).rsample().sum())(alpha)

    assert td.allclose(slopes("float32"), slopes("float64"), rtol=1e-4)


def test_tiny_concentrations_give_finite_densities_and_gradients():
    alpha = td.full(3, 1e-3, requires_grad=True)
    for p in (D.Dirichlet(alpha), D.Beta(alpha, alpha), D.Gamma(alpha, 1.0)):
        density = p.log_prob(p.rsample(200))
        density.mean().backward()
        assert td.isfinite(density).all() and td.isfinite(alpha.grad).all()


def test_large_parameters_keep_their_precision_in_float32():
    rates = [0, 0.1, 7, 49, 51, 300]
    np.testing.assert_allclose(D.Poisson(rates).entropy().numpy(), scipy.stats.poisson(rates).entropy(), rtol=1e-6)
    assert D.Poisson(1e6).log_prob(1e6).item() == pytest.approx(scipy.stats.poisson(1e6).logpmf(1e6))
    assert D.StudentT(1e7).log_prob(1.0).item() == pytest.approx(scipy.stats.norm.logpdf(1))
    assert D.Bernoulli(logits=30.0).log_prob(1.0).item() == pytest.approx(-np.exp(-30), rel=1e-5, abs=0)
    assert D.Normal(1.0, 2.0).icdf(D.Normal(1.0, 2.0).cdf(-9.0)).item() == pytest.approx(-9)


def test_impossible_values_and_masked_choices(run):
    @run
    def results(logits):
        outside = [D.Uniform(0, 1), D.Exponential(1), D.Gamma(2, 1), D.Beta(2, 2), D.Poisson(1), D.Bernoulli(0.5)]
        sure = D.Bernoulli([0.0, 1.0])

        def spread(logits):
            p = D.Categorical(logits=logits)
            return p.entropy() + D.kl_divergence(p, D.Categorical([1.0, 1.0, 2.0]))

        return (
            [p.log_prob(-1.0) for p in outside],
            sure.log_prob(1.0),
            sure.entropy(),
            td.value_and_grad(spread)(logits),
        )

    outside, sure, entropy, (value, gradient) = results(td.Tensor([0, 0, -np.inf]))
    assert [x.item() for x in outside] == [-np.inf] * 6
    assert (sure.tolist(), entropy.tolist()) == ([-np.inf, 0], [0, 0])
    assert value.item() == pytest.approx(np.log(4)) and td.allclose(gradient, 0, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: D.Normal(0, -x), "Normal: scale must be positive"),
        (lambda x: D.Bernoulli(x * 2), "Bernoulli: probs must be from 0 to 1"),
        (lambda x: D.Bernoulli(x, x), "exactly one"),
        (lambda x: D.Categorical(-x), "Categorical: probs"),
        (lambda x: D.Categorical(logits=x * np.nan), "Categorical: each row"),
        (lambda x: D.Uniform(x, x), "low must be below high"),
        (lambda x: D.Gamma(x, x[0]).log_prob(td.ones(3)), r"Gamma.log_prob: a value of shape \(3,\)"),
        (lambda x: D.MultivariateNormal(x[0], td.tril(x)), "must be symmetric"),
        (lambda x: D.MultivariateNormal(x[0], scale_tril=x), "lower triangular"),
        (lambda x: D.MultivariateNormal(x[0], x[0]), "needs loc"),
        (lambda x: D.MixtureSameFamily(D.Categorical(x), D.Normal(0, 1)), "number of components"),
        (lambda x: D.kl_divergence(D.Dirichlet(x), D.Dirichlet(x[:, :1])), "equal event shapes"),
    ],
)
def test_a_bad_parameter_gets_an_error_that_names_it(run, make, message):
    with pytest.raises(ValueError, match=message):
        run(lambda x: [make(x)] and x)(td.ones((2, 2)))


def test_a_family_of_ones_own():
    class Point(D.Distribution):
        def rsample(self, sample_shape=()):
            return td.ones(sample_shape + self.batch_shape, "float64")

    with pytest.raises(NotImplementedError, match="no formula for Point and Normal"):
        D.kl_divergence(Point(), D.Normal(0, 1))
    D.register_kl(Point, D.Normal)(lambda p, q: -q.log_prob(p.sample()))
    pair = D.Independent(Point((3,)), 1), D.Independent(D.Normal(td.ones(3), 1), 1)
    assert D.kl_divergence(*pair).item() == pytest.approx(1.5 * np.log(2 * np.pi))


def test_gumbel_softmax_draws_from_the_softmax_and_passes_the_soft_gradient(run):
    def draw(logits, hard):
        td.manual_seed(0)
        return F.gumbel_softmax(logits.broadcast_to((3, 5000)), 0.5, hard, axis=0)

    def slope(logits, hard):
        return td.grad(lambda logits: draw(logits, hard)[0].mean())(logits)

    hard, slopes = run(lambda x: (draw(x, True), [slope(x, True), slope(x, False)]))(td.log([[0.2], [0.8], [0.0]]))
    assert set(hard.numpy().ravel()) == {0, 1} and (hard.sum(0) == 1).all()
    assert td.allclose(hard.mean(1), [0.2, 0.8, 0], atol=0.02) and td.allclose(*slopes) and slopes[0][0] > 0
