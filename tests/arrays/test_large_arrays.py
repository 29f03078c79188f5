"""Large arrays take other ways than those of the op table: native code, or NumPy's quicker routines."""

import numpy as np
import pytest
import scipy.special

import tinygrad_de as td
from tinygrad_de.compiler.cpu import strided
from tinygrad_de.native import copies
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


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_running_totals_and_their_gradients_have_the_bits_of_numpy(shape, dtype, run):
    x, seed = normal(shape, dtype), normal(shape, dtype)[::-1] + 1
    for axis in range(3):

        def both(x, seed, axis=axis):
            return td.cumsum(x, axis), td.grad(lambda x: (td.cumsum(x, axis) * seed).sum())(x)

        total = "float64" if shape[axis] > 4096 else dtype
        expected = x.cumsum(axis, total), np.flip(np.flip(seed, axis).cumsum(axis, total), axis)
        for ours, theirs in zip(run(both)(td.Tensor(x, dtype=dtype), td.Tensor(seed, dtype=dtype)), expected):
            np.testing.assert_array_equal(ours.numpy(), theirs.astype(dtype), strict=True)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_padding_of_any_width_equals_numpy(mode):
    x = normal((3, 5))
    for widths in [(0, 1), (2, 0), (4, 5), (5, 4), (9, 12)]:
        np.testing.assert_array_equal(td.pad(x, widths, mode).numpy(), np.pad(x, widths, mode))
    large = normal(SHAPES[1])
    np.testing.assert_array_equal(td.pad(large, (2, 1), mode).numpy(), np.pad(large, (2, 1), mode))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_formulas_give_the_same_on_many_elements_as_on_few(dtype):
    special = [0, 1e-20, 1e-3, 0.5, 0.999, 1, 1.5, 20, 89, 710, 1e30, np.inf, np.nan]
    few = np.concatenate([special, np.negative(special)]).astype(dtype)
    names = "arccos arccosh arcsin arcsinh arctan arctanh ceil cosh log2 nan_to_num round sinc sinh tan trunc"
    for name in [*names.split(), "copysign", "fmax", "fmod", "hypot", "logaddexp"]:
        results = []
        for x in (few, np.tile(few, 1300)):
            inputs = [td.Tensor(part, dtype=dtype, requires_grad=True) for part in (x, np.roll(x, 3))]
            y = getattr(td, name)(*inputs[: 1 if name in names.split() else 2])
            if y.requires_grad:
                y.backward(td.ones_like(y))
            results.append([part.numpy()[: len(few)] for part in (y, inputs[0].grad) if part is not None])
        tolerance = 8 * np.finfo(dtype).eps
        np.testing.assert_allclose(results[1], results[0], rtol=tolerance, atol=1e-37, err_msg=name)


def test_a_large_draw_starts_as_a_small_one():
    draws = []
    for size in (100, 200_000):
        td.manual_seed(1)
        draws.append(td.rand(size).numpy()[:100])
    np.testing.assert_array_equal(*draws)


@pytest.mark.parametrize("function", [lambda x: td.prod(x, 1), lambda x: td.cumprod(x, 1), td.tril])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gradients_keep_their_bits_once_they_are_compiled(function, dtype):
    x = td.Tensor(1 + normal((900, 37), dtype) / 8, dtype=dtype)
    first, *later = [td.grad(lambda x: td.square(function(x)).sum())(x).numpy() for _ in range(PATIENCE + 2)]
    np.testing.assert_array_equal(later[-1], first)


def test_long_sums_of_equal_terms_do_not_drift():
    for shape, axis in (((3_000_001,), None), ((3, 40_003), 1), ((2001, 1003), None), ((1_000_003, 2), 0)):
        x = np.full(shape, 0.1, "float32")
        for array in (x, np.asfortranarray(x)):
            np.testing.assert_allclose(td.sum(array, axis).numpy(), x.sum(axis, "float64"), rtol=2e-6)


def test_positions_of_large_arrays_equal_numpy():
    x, index = normal(SHAPES[1]), np.random.default_rng(0).integers(-50, 50, SHAPES[1])
    np.testing.assert_equal([part.numpy() for part in td.nonzero(x > 1)], np.nonzero(x > 1))
    np.testing.assert_equal([part.numpy() for part in td.nonzero(x[:, :0])], np.nonzero(x[:, :0]))
    np.testing.assert_array_equal(td.take_along_axis(x, index, 2).numpy(), np.take_along_axis(x, index, 2))


def test_a_product_that_broadcasts_keeps_its_bits_once_it_is_compiled():
    def derivatives():
        x, scale = td.Tensor(normal((400, 500)), requires_grad=True), td.Tensor(column, requires_grad=True)
        (x * scale).backward(seed)
        return x.grad.numpy().tobytes(), scale.grad.numpy().tobytes()

    for first_row in (-0.0, np.inf):
        column, seed = normal((400, 1)), np.maximum(normal((400, 500)), 0)
        column[0] = first_row
        first, *later = [derivatives() for _ in range(PATIENCE + 2)]
        assert later[-1] == first
        assert not np.isnan(np.frombuffer(first[0], "float32")).any()


@pytest.mark.parametrize("bad", [-51, 50, 2**62, -(2**63)])
def test_one_bad_index_among_many_is_named(bad, run):
    index = np.random.default_rng(0).integers(50, size=40_003)
    take = run(td.take)
    np.testing.assert_array_equal(take(td.arange(50), td.Tensor(index)).numpy(), index)
    index[31_234] = bad
    with pytest.raises(IndexError, match=f"index {bad} is out of range: use a value from -50 to 49"):
        take(td.arange(50), td.Tensor(index))


def test_very_many_terms_on_one_row_do_not_drift():
    x, ids = np.full(300_000, 0.1, "float32"), np.arange(300_000) // 299_000
    np.testing.assert_allclose(td.segment_sum(x, ids, 70_000).numpy()[:2], [29_900, 100], rtol=1e-7)


def test_tied_extremes_of_a_large_array_share_the_gradient():
    data = normal((30, 100, 101)).round()
    x = td.Tensor(data, requires_grad=True)
    x.swapaxes(1, 2).max(2).sum().backward()
    winners = data == data.max(1, keepdims=True)
    np.testing.assert_allclose(x.grad.numpy(), winners / winners.sum(1, keepdims=True), rtol=1e-6)


def test_a_nan_in_a_small_product_stays_out_of_a_large_gradient():
    table = td.Tensor(np.full((3000, 10), -1.0), requires_grad=True)
    rows = table[[5, 7]]
    td.where(rows > 0, td.sqrt(rows), rows).sum().backward()
    assert table.grad.sum().item() == 20


@pytest.mark.parametrize("shape", [(32, 32), (150, 41), (45, 70)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decompositions_of_one_large_matrix_have_numpys_signs(shape, dtype):
    a, tolerance = normal(shape, dtype), 1e-5 if dtype == "float32" else 1e-11
    for array in (a, np.asfortranarray(a), a[::-1]):
        pairs = [(td.linalg.qr(array, "r"), np.linalg.qr(array, "r"))]
        for mode in ("reduced", "complete"):
            pairs += zip(td.linalg.qr(array, mode), np.linalg.qr(array, mode), strict=True)
        pairs += zip(td.linalg.svd(array, False), np.linalg.svd(array, False), strict=True)
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours.numpy(), theirs, atol=tolerance, rtol=tolerance, strict=True)


def test_many_labels_become_rows():
    labels = np.random.default_rng(0).integers(300, size=(20, 30))
    for _ in range(PATIENCE + 2):
        np.testing.assert_array_equal(td.nn.functional.one_hot(labels, 300).numpy(), np.eye(300, dtype=int)[labels])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1031, 300), 0), ((9, 40_001), 0), ((140_003, 2), 0), ((7, 50, 33, 31), (1, 2)), ((2, 9001, 17), 1)],
)
def test_sums_down_the_columns_of_large_arrays(shape, axes, dtype):
    x = (normal(shape, dtype) * 10).round()  # Whole numbers add exactly in any order.
    x.flat[:3] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = x.sum(axes, "float64", keepdims=True)
    np.testing.assert_array_equal(td.sum(x, axes, keepdims=True).numpy(), expected)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "exp", "log", "sin", "erf", "power", "arctan2"])
def test_higher_derivatives_of_large_arrays_are_those_of_small_ones(name):
    def function(x):
        y = getattr(td, name)(*[x, 1 / (1 + x)][: 1 + (name in ("power", "arctan2"))])
        return td.where(x > 0, y, 0) * x

    def derivative(f):
        return td.grad(lambda x: f(x).sum())

    few = np.array([0.3, 1.7, 0, -2, 4.5])  # The side that is not taken has no slope, or an infinite one.
    for _ in range(3):
        function = derivative(function)
        expected, found = (function(td.Tensor(np.tile(few, count))).numpy()[-len(few) :] for count in (1, 5000))
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(found, expected, rtol=1e-11)


def written(x):
    x = x + x
    x[1:] = x[:-1]
    x[:, ::-2] = x[:, ::2] * x[:, ::2]
    return x


COPIES = {
    "padding": lambda x: td.pad(x, ((1, 2), (0, 0), (2, 1))),
    "overlapping slices": lambda x: x[1:, ::-1] * x[:-1] + x[1:, :, :1],
    "a transposing reshape": lambda x: x.swapaxes(0, 2).reshape(-1),
    "a repeat": lambda x: td.repeat(x, 3, 1),
    "writes": written,
    "a fill": lambda x: x * td.full(x.shape, 3, x.dtype),
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3001, 31, 3), "float32"), ((3, 97, 1001), "float64"), ((67, 65, 63), "int8")]
)
def test_large_copies_keep_their_bits_and_layouts_once_they_are_native(name, shape, dtype, monkeypatch):
    def results():
        x = td.Tensor(data, requires_grad=dtype != "int8")
        y = COPIES[name](x)
        if y.requires_grad:
            y.backward(y.detach())
        return [(part._value.strides, part.numpy().tobytes()) for part in (y, x.grad) if part is not None]

    data, compiled, compile_copy = (normal(shape) * 3).astype(dtype), [], strided.compile_copy
    data[0] *= 0  # Zeros of both signs.
    copies._copier.cache_clear()
    monkeypatch.setattr(strided, "compile_copy", lambda *args: compiled.append(1) or compile_copy(*args))
    first, *later = [results() for _ in range(PATIENCE + 2)]
    assert later[-1] == first
    assert compiled or (name, dtype) == ("overlapping slices", "int8")


def test_small_operands_with_a_large_result_equal_numpy_before_and_after_compiling():
    column, row, seed = normal((500, 1)), normal(300), (normal((500, 300)) * 10).round()
    for _ in range(PATIENCE + 2):
        a, b = td.Tensor(column, requires_grad=True), td.Tensor(row, requires_grad=True)
        (y := a - b).backward(seed)
        np.testing.assert_equal(
            [y.numpy(), a.grad.numpy()[:, 0], b.grad.numpy()], [column - row, seed.sum(1), -seed.sum(0)]
        )
    with pytest.raises(ValueError, match=r"subtract: shapes \(500, 2\) and \(300,\) do not broadcast"):
        td.ones(500, 2) - b
