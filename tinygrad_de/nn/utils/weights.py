"""Weight normalisation (Salimans and Kingma, 2016) and spectral normalisation (Miyato and others, 2018)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from tinygrad_de.arrays import random
from tinygrad_de.arrays.arguments import as_axis, as_count
from tinygrad_de.arrays.linalg import norm
from tinygrad_de.arrays.shaping import moveaxis
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.native import MANY_STEPS, native
from tinygrad_de.nn.functional import normalize
from tinygrad_de.nn.local import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from tinygrad_de.nn.module import Module, Parameter
from tinygrad_de.nn.utils.computed import add_formula, parameter_of, remove_formula

__all__ = ["remove_spectral_norm", "remove_weight_norm", "spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)
_FIRST_ITERATIONS = 15


def _length(v: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return norm(v)
    return norm(v, axis=tuple(other for other in range(v.ndim) if other != axis), keepdims=True)


@native(MANY_STEPS)
def _with_length(v: Tensor, g: Tensor, axis: int | None) -> Tensor:
    return v * (g / _length(v, axis))


def _matrix(weight: Tensor, axis: int) -> Tensor:
    return moveaxis(weight, axis, 0).reshape((weight.shape[axis], -1))


@native(MANY_STEPS)
def _power_step(matrix: Tensor, right: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Turn a left and then a right vector towards the first singular vectors."""
    left = normalize(matrix @ right, axis=0, eps=eps)
    return left, normalize(left @ matrix, axis=0, eps=eps)


@native(MANY_STEPS)
def _with_norm_one(weight: Tensor, u: Tensor, v: Tensor, axis: int) -> Tensor:
    return weight / (u @ (_matrix(weight, axis) @ v))


@dataclass(frozen=True)
class _WeightNorm:
    axis: int | None

    def __call__(self, training: bool, g: Tensor, v: Tensor) -> Tensor:
        return _with_length(v, g, self.axis)


@dataclass(frozen=True)
class _SpectralNorm:
    """PyTorch's two versions differ in whether the power method updates u or v first."""

    axis: int
    iterations: int
    eps: float
    u_first: bool

    def iterate(self, weight: Tensor, u: Tensor, v: Tensor, count: int) -> None:
        matrix = _matrix(weight.detach(), self.axis)
        matrix, left, right = (matrix, u, v) if self.u_first else (matrix.T, v, u)
        for _ in range(count):
            for vector, value in zip((left, right), _power_step(matrix, right, self.eps)):
                vector.assign(value)

    def __call__(self, training: bool, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        if training:
            self.iterate(weight, u, v, self.iterations)
        return _with_norm_one(weight, u, v, self.axis)


def add_weight_norm(module: M, name: str, dim: int | None, paths: tuple[str, str]) -> M:
    weight = parameter_of("weight_norm", module, name)
    # PyTorch reads -1 as None here, and its checkpoints have g in that shape.
    formula = _WeightNorm(None if dim is None or dim == -1 else as_axis(dim, weight.ndim, "weight_norm"))
    lengths = _length(weight.detach(), formula.axis)
    if not lengths.all():
        raise ValueError(f"weight_norm: a part of {name} is all zeros, and so has no direction. Initialise it first")
    parts = [Parameter(x, weight.requires_grad) for x in (lengths, weight)]
    add_formula(module, name, formula, dict(zip(paths, parts)))
    return module


def add_spectral_norm(
    module: M, name: str, iterations: int, eps: float, dim: int | None, paths: tuple[str, str, str], u_first: bool
) -> M:
    weight = parameter_of("spectral_norm", module, name)
    if dim is None:
        dim = 1 if isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d) else 0
    iterations = as_count("spectral_norm", "n_power_iterations", iterations)
    formula = _SpectralNorm(as_axis(dim, weight.ndim, "spectral_norm"), iterations, eps, u_first)
    matrix = _matrix(weight.detach(), formula.axis)
    if not matrix.any():
        raise ValueError(f"spectral_norm: {name} is all zeros, and so cannot be scaled to norm 1. Initialise it first")
    u, v = (random.normal(0, 1, (size,), dtype=weight.dtype, device=weight.device) for size in matrix.shape)
    formula.iterate(weight, u, v, _FIRST_ITERATIONS)
    add_formula(module, name, formula, dict(zip(paths, (weight, u, v))))
    return module


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train a weight as g v / |v|: a length `weight_g` for each index along `dim`, and a direction `weight_v`.

    With `dim=None` there is one length in all. The layer changes in place, and computes what it did before.

    >>> from tinygrad_de import nn
    >>> list(weight_norm(nn.Linear(3, 2)).state_dict())
    ['bias', 'weight_g', 'weight_v']
    """
    return add_weight_norm(module, name, dim, ("{}_g", "{}_v"))


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divide a weight, kept as `weight_orig`, by its largest singular value, as a matrix whose rows lie along `dim`.

    The value is estimated from the vectors `weight_u` and `weight_v`. In training, each use of the weight improves
    them by `n_power_iterations` steps of the power method.

    >>> from tinygrad_de import nn
    >>> layer = spectral_norm(nn.Linear(3, 1))
    >>> round(norm(layer.weight).item(), 4)
    1.0
    """
    return add_spectral_norm(module, name, n_power_iterations, eps, dim, ("{}_orig", "{}_u", "{}_v"), False)


def remove_weight_norm(module: M, name: str = "weight") -> M:
    """Make the weight a plain parameter again, with its present value. It undoes either `weight_norm`."""
    remove_formula("remove_weight_norm", module, name, _WeightNorm)
    return module


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    """Make the weight a plain parameter again, with its present value. It undoes either `spectral_norm`."""
    remove_formula("remove_spectral_norm", module, name, _SpectralNorm)
    return module
