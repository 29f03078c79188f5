"""Large arrays take other ways than those of the op table: native code, or NumPy's quicker routines."""

import numpy as np
import pytest
import scipy.special

import tinygrad_de as td
from tinygrad_de.native.choice import PATIENCE

SHAPES = [(7000, 3, 2), (3, 300, 50), (1, 9, 5000)]


def normal(shape, dtype="float32"):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_sums_equal_numpy(shape, dtype):
    x = (normal(shape) * 10).astype(dtype)
    for array in (x, x.T, x[::-1, :, ::2], np.broadcast_to(x[:1], shape)):
        for axis in (0, 1, 2, (0, 1), (1, 2), (0, 2), None):
            expected = array.sum(axis, "float64", keepdims=True)
            tolerance = 1e-5 * abs(array).sum(axis, "float64").max() if dtype == "float32" else 1e-8
            np.testing.assert_allclose(td.sum(array, axis, keepdims=True).numpy(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["argmax", "max", "any", "all", "count_nonzero", "cumsum", "prod", "cumprod"])
def test_exact_reductions_keep_their_bits_once_they_are_compiled(name):
    for shape in SHAPES[:2]:
        x = 1 + normal(shape).round() / 64
        x[0, 0, 0], x[1, 2, 1], x[2, 1, 0] = 0, np.nan, np.nan
        first, *later = [getattr(td, name)(td.Tensor(x), 1).numpy() for _ in range(PATIENCE + 2)]
        np.testing.assert_allclose(first, getattr(np, name)(x, 1), rtol=1e-5, strict=True)
        np.testing.assert_array_equal(later[-1], first, strict=True)


def test_logsumexp_and_its_gradient():
    x = td.Tensor(normal(SHAPES[1]) * 50, requires_grad=True)
    y = td.logsumexp(x, 1)
    y.sum().backward()
    np.testing.assert_allclose(y.numpy(), scipy.special.logsumexp(x.numpy(), 1), rtol=1e-6)
    np.testing.assert_allclose(x.grad.numpy(), scipy.special.softmax(x.numpy(), 1), atol=1e-6)


def test_searchsorted():
    edges, x = np.sort(normal(100).round(1)), normal(40_000).round(1)
    for side in ("left", "right"):
        np.testing.assert_array_equal(td.searchsorted(edges, x, side).numpy(), edges.searchsorted(x, side))
