"""Where CuPy differs from NumPy, a tensor on "cuda" still gives NumPy's result."""

import numpy as np
import pytest

import tinygrad_de as td


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_floats_divide_as_in_numpy(cuda, name, dtype):
    a, b = np.array([[1, -1, 1, -1, 0.5], [0.1, 0.1, np.inf, np.inf, -0.1]], dtype)
    found = getattr(td, name)(td.Tensor(a, device=cuda), td.Tensor(b, device=cuda))
    np.testing.assert_array_equal(found.numpy(), getattr(np, name)(a, b))


def test_dlpack_is_exported_on_the_tensors_own_device(stand_in):
    assert np.from_dlpack(td.arange(3, device="cuda:1")).tolist() == [0, 1, 2]
