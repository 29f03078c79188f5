import numpy as np
import pytest

import tinygrad_de as td


def values(kind, shape):
    random = np.random.default_rng(0)
    if kind == "ties":
        return random.integers(3, size=shape).astype(np.uint8)
    x = random.normal(size=shape).astype(np.float32)
    if kind == "special":
        x[random.random(shape) < 0.004] = np.nan
        x[random.random(shape) < 0.004] = np.inf
        x[0, :, 0] = np.nan
    return np.sort(x, 1) if kind == "sorted" else x


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("kind", ["distinct", "ties", "special", "sorted"])
def test_topk_of_a_long_axis_is_the_start_of_a_stable_sort(kind, largest):
    x = values(kind, (3, 1009, 2))
    order = td.argsort(x, 1, descending=largest).numpy()
    for k in (1, 5, 250):
        found = td.topk(x, k, 1, largest)
        np.testing.assert_array_equal(found.indices.numpy(), order[:, :k], strict=True)
        np.testing.assert_array_equal(found.values.numpy(), np.take_along_axis(x, order[:, :k], 1))
    for transform in (td.jit(lambda x: td.topk(x, 5, 1, largest)[1]), td.vmap(lambda x: td.topk(x, 5, 0, largest)[1])):
        np.testing.assert_array_equal(transform(td.Tensor(x)).numpy(), order[:, :5])


def awkward(dtype, shape):
    """Extremes, ties, and neighbours that differ only in their last bit."""
    random = np.random.default_rng(1)
    if np.dtype(dtype).kind != "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return random.choice(np.array([low, low + 1, 0, 1, 2, high - 1, high], dtype), shape)
    one, tiny = np.array(1, dtype), np.finfo(dtype).smallest_subnormal
    some = [
        0.0,
        -0.0,
        np.nan,
        -np.nan,
        np.inf,
        -np.inf,
        tiny,
        -tiny,
        1,
        np.nextafter(one, 2),
        np.nextafter(-one, -2),
        -1,
    ]
    return np.where(random.random(shape) < 0.5, random.choice(some, shape), random.normal(size=shape)).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint32", "int64", "uint64"])
def test_large_arrays_are_sorted_stably(dtype):
    x = awkward(dtype, (5, 128, 7))
    for array in (x, np.arange(x.size)[::-1].reshape(x.shape).astype(dtype) // 3):
        for axis in range(3):
            np.testing.assert_array_equal(td.argsort(array, axis).numpy(), array.argsort(axis, "stable"), strict=True)


@pytest.mark.parametrize("length", [9, 201])
def test_a_quantile_of_ties_gives_its_gradient_to_the_element_in_that_place(length, run):
    x = np.random.default_rng(2).integers(4, size=(6, length)).astype("float32")
    x[0, ::3] = np.nan
    places = (np.isfinite(x).sum(1, keepdims=True) - 1) // 4
    expected = np.arange(length) == np.take_along_axis(x.argsort(kind="stable"), places, 1)
    gradient = run(td.grad(lambda x: td.nanquantile(x, 0.25, 1, method="lower").sum()))(td.Tensor(x))
    np.testing.assert_array_equal(gradient.numpy(), expected)


def test_long_rows_of_nan_have_no_median():
    x = np.stack([np.full(100, np.nan), np.arange(100.0), np.where(np.arange(100) < 70, np.nan, 1)])
    np.testing.assert_array_equal(td.median(x, 1).numpy(), [np.nan, 49.5, np.nan])
    np.testing.assert_array_equal(td.nanmedian(x, 1).numpy(), [np.nan, 49.5, 1])


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_many_short_lines_are_sorted_stably(dtype, run):
    x = awkward(dtype, (4000, 5, 2))
    rising = x.argsort(1, "stable")
    falling = 4 - x[:, ::-1].argsort(1, "stable")[:, ::-1]
    results = run(lambda x: (td.argsort(x, 1), td.topk(x, 2, 1).indices, td.quantile(x, 0, 1, method="lower")))
    for ours, expected in zip(results(td.Tensor(x)), (rising, falling[:, :2], x.min(1))):
        np.testing.assert_array_equal(ours.numpy(), expected, strict=True)
    assert run(lambda x: td.topk(x, 0, 1).indices)(td.Tensor(x)).shape == (4000, 0, 2)
