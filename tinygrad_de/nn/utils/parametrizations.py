"""Weight and spectral normalisation, with the `state_dict` names of PyTorch's module of this name."""

from __future__ import annotations

from tinygrad_de.nn.utils.weights import M, add_spectral_norm, add_weight_norm

__all__ = ["spectral_norm", "weight_norm"]

_HOME = "parametrizations.{}."


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """`nn.utils.weight_norm`, with g and v kept as `parametrizations.weight.original0` and `original1`."""
    return add_weight_norm(module, name, dim, (_HOME + "original0", _HOME + "original1"))


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """`nn.utils.spectral_norm`, with the weight kept as `parametrizations.weight.original`."""
    paths = (_HOME + "original", _HOME + "0._u", _HOME + "0._v")
    return add_spectral_norm(module, name, n_power_iterations, eps, dim, paths, True)
