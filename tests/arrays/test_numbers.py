"""Results that fit their dtype come out right, and eager, compiled and GPU code agree at special values."""

import itertools

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.ops import PRIMITIVES
from tinygrad_de.ops import elementwise as ops

NAN, INF = np.nan, np.inf
SPECIAL = [NAN, INF, -INF, 0, -0.0, 1, -1, 0.1, -0.3, 2.5, -7, 100, -100, 1e30, -1e30, 1e-30]
SCALES = [("float32", 1e25), ("float32", 1e-25), ("float32", 1e38), ("float64", 1e200), ("float64", 1e-200)]


def assert_close(found, expected, rtol=1e-6):
    np.testing.assert_allclose(found.numpy(), expected, rtol=rtol)


@pytest.mark.parametrize(("dtype", "scale"), SCALES)
def test_a_root_of_squares_holds_at_any_scale(run, dtype, scale):
    @run
    def statistics(x):
        return td.value_and_grad(td.std)(x), td.value_and_grad(td.linalg.norm)(x), td.stack([x, x / scale]).std(axis=1)

    (std, std_slope), (norm, norm_slope), rows = statistics(td.Tensor([scale, 3 * scale], dtype=dtype))
    assert std.dtype == norm.dtype == std_slope.dtype == dtype
    assert_close(std, scale)
    assert_close(std_slope, [-0.5, 0.5])
    assert_close(norm, 10**0.5 * scale)
    assert_close(norm_slope, np.array([1, 3]) / 10**0.5)
    assert_close(rows, [scale, 1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mean_or_variance_that_fits_does_not_overflow(run, dtype):
    large = float(np.finfo(dtype).max) / 2
    signs = td.Tensor([1, -1] * 8, dtype=dtype)
    assert_close(run(td.mean)(td.full(16, large, dtype)), large)
    assert_close(run(td.std)(signs * (1.5 * large)), 1.5 * large)
    variance, slope = run(td.value_and_grad(td.var))(signs * large**0.5)
    assert_close(variance, large)
    assert_close(slope, signs.numpy() * large**0.5 / 8)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_segment_mean_that_fits_does_not_overflow(run, dtype):
    large, tiny = float(np.finfo(dtype).max) / 2, float(np.finfo(dtype).tiny)
    data, ids = td.Tensor([large] * 5 + [tiny] * 2, dtype=dtype), td.Tensor([0] * 5 + [1] * 2)
    assert_close(run(lambda x: td.segment_mean(x, ids, 3))(data), [large, tiny, 0])
    assert_close(run(td.grad(lambda x: td.segment_mean(x, ids, 3).sum()))(data), [0.2] * 5 + [0.5] * 2)


def test_many_wide_rows_in_one_of_many_segments_keep_their_sum():
    sums = td.segment_sum(td.full((16_000, 8), 0.1), td.zeros(16_000, dtype="int64"), 2000)
    np.testing.assert_allclose(sums[0].numpy(), 1600, rtol=1e-6)


def test_large_integers_keep_their_spread():
    assert td.std(td.Tensor([10**9, 10**9 + 2])).item() == 1


def test_products_hold_wherever_the_running_product_does(run):
    assert_close(run(td.prod)(td.Tensor([16.0, 1 / 16] * 500)), 1)
    factors = td.Tensor([1e-30, 1, 1e30, 1e30])
    assert_close(run(td.prod)(factors), 1e30)
    assert_close(run(td.cumprod)(factors), [1e-30, 1e-30, 1, 1e30])


def test_small_and_large_results_survive(run):
    assert_close(run(td.logsumexp)(td.Tensor([0.0, -20.0])), np.exp(-20))
    assert_close(run(lambda x: td.round(x, 3))(td.Tensor([1e37, 0.12345])), [1e37, 0.123])


def test_the_slope_of_arctan2_holds_at_the_origin_and_at_any_scale(run):
    sizes = td.Tensor([0, 1e25, 1e-25, INF])
    slopes = run(td.grad(lambda a, b: td.arctan2(a, b).sum(), argnums=(0, 1)))(sizes, sizes)
    assert_close(td.stack(slopes), np.outer([1, -1], [0, 0.5e-25, 0.5e25, 0]))


LONG_SUMS = {
    "segment": lambda x, ids: td.segment_sum(x, ids, 1)[0],
    "one of many segments": lambda x, ids: td.segment_sum(x, ids, len(x))[0],
    "gradient of a lookup": lambda x, ids: td.grad(lambda table: (table[ids] * x).sum())(x[:3])[0],
    "dot": lambda x, ids: x @ (ids + 1),
    "vector times matrix": lambda x, ids: (x @ td.stack([ids + 1, ids], axis=1))[0],
    "stacked products": lambda x, ids: x.broadcast_to((2, 1, len(x))) @ (ids + 1).broadcast_to((2, len(x)))[..., None],
    "columns": lambda x, ids: td.stack([x, x], axis=1).sum(axis=0),
    "running": lambda x, ids: x.cumsum()[-1],
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_million_terms_add_up(run, name):
    total = run(LONG_SUMS[name])(td.full(10**6, 0.1), td.zeros(10**6, "int64"))
    assert total.dtype == "float32"
    assert_close(total, 1e5, rtol=1e-4)


def test_a_long_product_keeps_its_terms_apart(device):
    a, b = np.random.default_rng(0).standard_normal((2, 2, 3, 9000), np.float32)
    found = td.Tensor(a, device=device) @ td.Tensor(b, device=device).mT
    np.testing.assert_allclose(found.numpy(), a.astype("float64") @ b.mT, atol=1e-3)


@pytest.mark.parametrize(("rows", "terms"), [(1, 1), (3, 1), (1, 2), (3, 2)])
def test_zero_times_infinity_is_nan_in_a_matrix_product(run, rows, terms):
    zeros, special = td.zeros((rows, terms)), td.Tensor([[NAN, INF, 1]] * terms)
    for product in run(lambda a, b: (a @ b, (b.T @ a.T).T))(zeros, special):
        np.testing.assert_array_equal(product.numpy(), [[NAN, NAN, 0]] * rows)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_division_of_floats_is_numpys_to_the_bit(run, device, dtype):
    a, b = np.array(list(itertools.product([*SPECIAL, 2**23 + 1.0, 3e6, 0.7], repeat=2)), dtype).T
    found = run(lambda a, b: (a // b, a % b))(td.Tensor(a, device=device), td.Tensor(b, device=device))
    with np.errstate(all="ignore"):
        for ours, theirs in zip(found, divmod(a, b)):
            assert [repr(x) for x in ours.tolist()] == [repr(x) for x in theirs.tolist()]


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_float_that_no_integer_holds_has_one_result(run, device, source):
    expected = {
        "uint8": [0, 0, 0, 255, 44, 0, 0],
        "int16": [0, 0, 0, -1, 300, 0, 0],
        "int32": [-(2**31)] * 3 + [-1, 300] + [-(2**31)] * 2,
        "uint32": [0, 0, 0, 2**32 - 1, 300, 3 * 2**30, 0],
        "int64": [-(2**63)] * 3 + [-1, 300, 3 * 2**30, -(2**63)],
        "uint64": [2**63] * 3 + [2**64 - 1, 300, 3 * 2**30, 3 * 2**62],
    }
    x = td.Tensor([NAN, INF, -INF, -1.5, 300.7, 3 * 2.0**30, 3 * 2.0**62], dtype=source, device=device)
    found = run(lambda x: {dtype: x.astype(dtype) for dtype in expected})(x)
    assert {dtype: y.tolist() for dtype, y in found.items()} == expected


def everything_on_pairs(a, b):
    """Each float primitive of `ops.elementwise` with its gradients, and the reductions."""
    results = {}
    for op in vars(ops).values():
        if op is PRIMITIVES.get(getattr(op, "name", None), False) and op not in (
            *ops.INTEGER_ONLY,
            ops.WHERE,
            ops.CAST,
        ):
            binary = op.ufunc.nin == 2 if op.ufunc else len(op.rules) == 2
            inputs = (a, b) if binary else (a,)
            results[op.name] = apply(op, *inputs)
            if op.rules:
                slopes = td.grad(lambda inputs, op=op: apply(op, *inputs).sum())(inputs)
                results[f"slopes of {op.name}"] = td.stack(slopes)
    rows = td.stack([a, b] * 10, axis=1)
    for function in (td.sum, td.mean, td.max, td.min, td.argmax, td.argmin, td.std, td.logsumexp, td.sort, F.softmax):
        results[function.__name__] = function(rows, axis=1)
    return results


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_eager_and_compiled_code_agree_at_special_values(dtype):
    a, b = map(td.Tensor, np.array(list(itertools.product(SPECIAL, repeat=2)), dtype).T)
    eager, compiled = everything_on_pairs(a, b), td.jit(everything_on_pairs)(a, b)
    for name, expected in eager.items():
        tolerance = 1e-6 * np.nan_to_num(abs(a.numpy()) + abs(b.numpy())) if name in ("sum", "mean") else 1e-6
        agree = np.isclose(compiled[name].numpy(), expected.numpy(), rtol=1e-5, atol=tolerance, equal_nan=True)
        assert agree.all(), name


@pytest.mark.parametrize(
    "name", ["sum", "prod", "max", "min", "any", "all", "argmax", "argmin", "count_nonzero", "cumsum", "cumprod"]
)
def test_a_tensor_without_axes_takes_the_axes_that_numpy_takes(name):
    for axis, options in itertools.product((0, -1), [{}] if "cum" in name else [{}, {"keepdims": True}]):
        expected = getattr(np, name)(np.array(3.0), axis=axis, **options)
        found = getattr(td, name)(np.array(3.0), axis=axis, **options)
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)
    with pytest.raises(np.exceptions.AxisError, match=f"^{name}: axis 1"):
        getattr(td, name)(td.Tensor(3.0), axis=1)


@pytest.mark.parametrize("mode", ["circular", "reflect", "replicate", "constant"])
def test_negative_padding_is_pytorchs(mode):
    torch = pytest.importorskip("torch")
    x = np.arange(20.0).reshape(1, 1, 4, 5)
    for widths in [(-1, 1, 0, 0), (2, -1, 1, -2), (-2, 2, -1, 0), (-1, -1, 1, 1), (0, 0, 0, 0), (0, -1, 0, 0)]:
        source = td.Tensor(x)
        padded = F.pad(source, widths, mode)
        assert padded.tolist() == torch.nn.functional.pad(torch.tensor(x), widths, mode).tolist()
        padded += 1
        assert source.tolist() == x.tolist()
