"""Probability distributions, with PyTorch's names and arguments. Gradients flow to their parameters."""

from tinygrad_de.distributions.base import Distribution
from tinygrad_de.distributions.compound import Independent, MixtureSameFamily
from tinygrad_de.distributions.continuous import Exponential, Laplace, MultivariateNormal, Normal, Uniform
from tinygrad_de.distributions.discrete import Bernoulli, Categorical, Poisson
from tinygrad_de.distributions.divergences import kl_divergence, register_kl
from tinygrad_de.distributions.gamma import Beta, Dirichlet, Gamma, StudentT

__all__ = [
    "Bernoulli", "Beta", "Categorical", "Dirichlet", "Distribution", "Exponential", "Gamma", "Independent", "Laplace",
    "MixtureSameFamily", "MultivariateNormal", "Normal", "Poisson", "StudentT", "Uniform", "kl_divergence",
    "register_kl",
]  # fmt: skip
