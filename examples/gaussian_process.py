"""Fit a sparse variational Gaussian process by gradient descent, and hold it against the closed form.

The data are noisy samples of a known curve. The model learns its kernel, its noise, and the places and distribution
of a few inducing values. Exact regression with the same kernel, in plain NumPy, is what it should come close to.
"""

import argparse
import math

import numpy as np
from options import positive
from tqdm import trange

import tinygrad_de as td
from tinygrad_de import nn, optim
from tinygrad_de.distributions import MultivariateNormal, Normal, kl_divergence

INDUCING, NOISE = 24, 0.2


def curve(x):
    return np.sin(2 * x) + 0.5 * np.cos(0.7 * x)


def kernel(a, b, height, length):
    """The squared exponential, on Tensors or on NumPy's arrays."""
    return height**2 * np.exp(-(((a[:, None] - b) / length) ** 2) / 2)


class SparseGP(nn.Module):
    """The inducing values are whitened, so that their prior is the standard normal."""

    def __init__(self):
        super().__init__()
        self.log_settings = nn.Parameter(np.zeros(3))  # The kernel's height and length, and the noise.
        self.places = nn.Parameter(np.linspace(-5, 5, INDUCING))
        self.loc, self.root = nn.Parameter(np.zeros(INDUCING)), nn.Parameter(np.zeros((INDUCING, INDUCING)))
        self.register_buffer("identity", td.eye(INDUCING, dtype="float64"))

    def inducing(self):
        return MultivariateNormal(self.loc, scale_tril=td.tril(self.root, -1) + self.identity * self.root.exp())

    def forward(self, x):
        """The mean and variance of the curve at each x."""
        height, length, _ = self.log_settings.exp()
        lower = td.linalg.cholesky(kernel(self.places, self.places, height, length) + 1e-6 * self.identity)
        weights = td.linalg.solve_triangular(lower, kernel(self.places, x, height, length), lower=True).T
        spread = weights @ self.inducing().scale_tril
        return weights @ self.loc, height**2 - (weights**2).sum(1) + (spread**2).sum(1)

    def bound(self, x, y):
        """A lower bound on log p(y)."""
        (mean, variance), noise = self(x), self.log_settings[2].exp()
        fit = Normal(mean, noise).log_prob(y) - variance / noise**2 / 2
        prior = MultivariateNormal(td.zeros_like(self.loc), scale_tril=self.identity)
        return fit.sum() - kl_divergence(self.inducing(), prior)


def closed_form(x, y, grid, height, length, noise):
    """log p(y), and the mean and variance of the curve on the grid."""
    covariance, cross = kernel(x, x, height, length) + noise**2 * np.eye(len(x)), kernel(x, grid, height, length)
    weights, projected = np.linalg.solve(covariance, y), np.linalg.solve(covariance, cross)
    evidence = -(y @ weights + np.linalg.slogdet(covariance)[1] + len(x) * math.log(math.tau)) / 2
    return evidence, weights @ cross, height**2 - (cross * projected).sum(0)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--points", type=positive, default=1000, help="default: 1000")
    parser.add_argument("--steps", type=positive, default=10_000, help="default: 10000")
    options, rng = parser.parse_args(arguments), np.random.default_rng(0)
    x, grid = rng.uniform(-5, 5, options.points), np.linspace(-5, 5, 200)
    y = curve(x) + NOISE * rng.normal(size=len(x))
    model = SparseGP()
    optimizer = optim.Adam(model.parameters(), lr=0.03)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    @td.jit
    def step(x, y):
        optimizer.zero_grad()
        (-model.bound(x, y)).backward()
        optimizer.step()

    for _ in trange(options.steps, leave=False):
        step(x, y)
        schedule.step()

    with td.no_grad():
        settings = model.log_settings.exp().numpy()
        learned = [part.numpy() for part in (model.bound(td.Tensor(x), y), *model(td.Tensor(grid)))]
    exact = closed_form(x, y, grid, *settings)
    print("Learned height {:.2f}, length {:.2f} and noise {:.3f}".format(*settings), f"(the true noise is {NOISE})")
    print(f"{'':14}{'log p(y)':>10}{'RMS error':>12}{'mean deviation':>17}")
    for name, (evidence, mean, variance) in {"variational": learned, "closed form": exact}.items():
        error = np.sqrt(np.mean((mean - curve(grid)) ** 2))
        print(f"{name:14}{evidence:10.2f}{error:12.4f}{np.sqrt(variance).mean():17.4f}")
    print(f"The two means differ by at most {np.abs(learned[1] - exact[1]).max():.1e}")
    return learned, exact


if __name__ == "__main__":
    main()
