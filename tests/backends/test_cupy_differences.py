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


@pytest.mark.parametrize("shape", [(2, 2), (3, 2, 2)])
def test_cholesky_of_a_bad_matrix_raises(cuda, shape):
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        td.linalg.cholesky(td.Tensor([[1.0, 2.0], [2.0, 1.0]], device=cuda).broadcast_to(shape))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_maximum_of_a_segment_is_exact_and_keeps_nan(cuda, dtype):
    values = np.array([0.1, -0.3, -0.7, -0.2, -np.nan, 5, np.inf, -np.inf], dtype)
    segments = np.array([0, 0, 1, 1, 2, 2, 3, 3])
    found = td.segment_max(td.Tensor(values, device=cuda), td.Tensor(segments, device=cuda), 5)
    np.testing.assert_array_equal(found.numpy(), td.segment_max(values, segments, 5).numpy())
