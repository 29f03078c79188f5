import numpy as np
import pytest

import tinygrad_de as td


@pytest.fixture
def x():
    return td.Tensor([[1.0, 2.0], [3.0, 5.0]], requires_grad=True)


@pytest.mark.parametrize(
    "function",
    [
        np.tanh,
        np.linalg.norm,
        np.linalg.inv,
        np.transpose,
        np.median,
        np.linalg.pinv,
        lambda x: np.maximum(2.5, x),
        lambda x: np.mean(x, axis=0, keepdims=True),
        lambda x: np.clip(x, a_min=2, a_max=4),
        lambda x: np.where(np.eye(2) > 0, x, 0),
        lambda x: np.stack([x, np.ones((2, 2), "float32")]),
        lambda x: np.einsum("ij,jk", x, x),
    ],
)
def test_numpy_functions_give_tensors_that_carry_gradients(x, function):
    result = function(x)
    assert isinstance(result, td.Tensor) and result.requires_grad
    np.testing.assert_allclose(result.numpy(), function(x.numpy()), rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        np.cbrt,
        np.asarray,
        np.add.reduce,
        np.linalg.eigvals,
        lambda x: np.sum(x, where=np.eye(2) > 0),
        lambda x: np.ones((2, 2)).__iadd__(x),
        lambda x: np.copyto(np.ones((2, 2)), x),
    ],
)
def test_what_we_lack_runs_in_numpy_unless_a_gradient_would_be_lost(x, function):
    with pytest.raises(TypeError, match=r"(?=.*gradient).*\.numpy\(\)"):
        function(x)
    np.testing.assert_equal(function(x.detach()), function(x.numpy()))


def test_libraries_still_get_arrays_from_numpy_where_no_gradient_is_at_stake(x):
    for function in (np.atleast_2d, np.unique, np.cov, np.linalg.pinv):
        assert type(function(x.detach())) is np.ndarray
    assert np.histogram(x.detach(), "auto")[0].sum() == 4
    assert td.jit(lambda x: np.median(x))(x.detach()).item() == 2.5


def test_questions_about_a_tensor_need_no_detach(x):
    assert np.allclose(x, x.numpy()) is True
    assert np.array_equal(x, x) and np.shape(x) == (2, 2) and np.size(x) == 4


@pytest.mark.parametrize(
    "write", [lambda x: np.copyto(x, 1), lambda x: np.add(x, 1, out=x), lambda x: np.add.at(x, 0, 1)]
)
def test_numpy_cannot_write_into_a_tensor(write):
    with pytest.raises(TypeError, match="cannot write into a Tensor"):
        write(td.zeros(2))
