"""Each short cut gives what the plain path does, which any observer switches on."""

import contextlib
import itertools

import numpy as np
import pytest

import tinygrad_de as td
from tinygrad_de.engine.modes import observing

FUNCTIONS = {
    "elementwise": lambda x: td.tanh(x) * x - 2 / (x * x + 1),
    "the side not taken": lambda x: td.where(x > 0, td.sqrt(x), x),
    "movement": lambda x: x.T.reshape(-1, 2)[1:, ::-1] * x[0, 1],
    "many slices": lambda x: sum(x[row] * x[row + 1, ::-1] for row in range(3)) + x[..., None][2].T,
    "many lookups": lambda x: x[[0, 0]] * x[[1, 0]] + x[[2]],
    "several results": lambda x: td.checkpoint(lambda: (x * x, td.sin(x)))()[1] + td.concatenate([x[:1], x[1:]]),
}


@pytest.mark.parametrize("rows", [4, 3000])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_those_of_the_plain_path(name, rows):
    data, results = np.random.default_rng(0).normal(size=(rows, 6)), []
    for path in (contextlib.nullcontext(), observing(lambda op, inputs, attributes, proceed: proceed(*inputs))):
        x = td.Tensor(data, requires_grad=True)
        with path:
            y = FUNCTIONS[name](x)
            td.sin(y).sum().backward()
        results.append((y.numpy(), x.grad.numpy()))
    for quick, plain in zip(*results):
        np.testing.assert_allclose(quick, plain, rtol=1e-12, atol=1e-14)


ARRAYS = [np.array([0, 1, 3, -2]).astype(dtype) for dtype in ("float32", "float64", "int64", "int32", "uint8", "bool")]
NUMBERS = [0, 3, -1, 2**63 - 1, 2**63, -(2**63), 10**400, 0.5, -0.0, 1e39, np.inf, np.nan, True, np.float64(2)]


def outcome(function, *operands):
    try:
        result = function(*operands)
    except (TypeError, ValueError, OverflowError) as error:
        return type(error), str(error)
    return result.dtype, result.shape, repr(result.tolist())


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize(
    "function",
    [
        *[td.add, td.subtract, td.multiply, td.divide, td.floor_divide, td.remainder, td.maximum, td.arctan2],
        *[td.less, td.equal, td.bitwise_and, td.bitwise_xor, td.left_shift, td.right_shift],
        pytest.param(lambda a, b: td.where(td.Tensor([True, False, False, True]), a, b), id="where"),
    ],
)
def test_every_pair_of_dtypes_and_numbers_gives_the_result_or_the_error_of_the_plain_path(function):
    tensors = list(map(td.Tensor, [*ARRAYS, np.array(2), np.arange(3), np.ones((2, 1), bool)]))
    for a, b in itertools.product([*tensors, *NUMBERS, ARRAYS[0]], repeat=2):
        quick = outcome(function, a, b)
        with observing(lambda op, inputs, attributes, proceed: proceed(*inputs)):
            assert quick == outcome(function, a, b), (a, b)


@pytest.mark.parametrize("function", [td.negative, td.abs, td.sign, td.rint, td.exp, td.sqrt, td.relu, td.invert])
def test_every_dtype_of_one_input_gives_the_result_or_the_error_of_the_plain_path(function):
    for x in map(td.Tensor, ARRAYS):
        quick = outcome(function, x)
        with observing(lambda op, inputs, attributes, proceed: proceed(*inputs)):
            assert quick == outcome(function, x), x


def test_changing_an_index_or_a_mask_afterwards_leaves_the_gradient():
    x, index, mask = td.ones(3, requires_grad=True), td.Tensor([0, 0]), td.Tensor([True, False, False])
    total = x[index].sum() + td.where(mask, 0, x).sum()
    index[0], mask[1] = 2, True
    index += 0
    total.backward()
    assert x.grad.tolist() == [2, 1, 1]
