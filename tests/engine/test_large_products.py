"""Large eager products run as general code, on our own threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_de as td
from tinygrad_de.compiler.cpu import machine_code, matrices
from tinygrad_de.engine.tensor import wrap
from tinygrad_de.machine import threads
from tinygrad_de.ops import blas
from tinygrad_de.ops.large import ON_LARGE, product_by_numpy

LAYOUTS = [lambda x: x, lambda x: x.mT.copy().mT, lambda x: np.repeat(x, 2, -1)[..., ::2], lambda x: x[..., ::-1, :]]
SIZES = [((301, 257), (257, 190)), ((17, 5000), (5000, 40)), ((2, 700), (700, 2001)), ((6, 90, 70), (6, 70, 130))]
SIZES += [((1, 700), (700, 901)), ((901, 700), (700, 1)), ((3, 1, 400), (3, 400, 500)), ((700, 1), (1, 500))]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("left", "right"), SIZES)
def test_every_layout_gives_the_product_and_threads_change_no_bit(left, right, dtype, monkeypatch):
    random = np.random.default_rng(0)
    a, b = random.normal(size=left).astype(dtype), random.normal(size=right).astype(dtype)
    for first, second in [(x, y) for x in LAYOUTS for y in LAYOUTS]:
        results = []
        for count in (1, 2, 7):
            monkeypatch.setattr(threads, "_count", count)
            results.append((wrap(first(a)) @ wrap(second(b))).numpy())
        wanted = first(a).astype("float64") @ second(b)
        np.testing.assert_allclose(results[0], wanted, atol=2000 * np.finfo(dtype).eps)
        assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("seed", range(6))
def test_any_sizes_and_layouts_give_the_product_with_or_without_a_bias(seed):
    random = np.random.default_rng(seed)
    for _ in range(25):
        rows, terms, columns = random.choice([1, 2, 4, 5, 7, 8, 15, 16, 17, 31, 33, 70, 300, 1100], 3)
        lead, dtype = [(), (), (1,), (2,), (5,), (2, 3), (5, 2)][random.integers(7)], ["float32", "float64"][seed % 2]
        rows = min(rows, 70) if lead else rows
        a, b = (
            LAYOUTS[random.integers(4)](random.integers(-9, 9, (*lead, *shape)).astype(dtype))
            for shape in ((rows, terms), (terms, columns))
        )
        bias = random.integers(9, size=columns).astype(dtype) if random.integers(2) else None
        np.testing.assert_array_equal(matrices.product(a, b, bias), product_by_numpy(a, b, bias), strict=True)


@pytest.mark.parametrize("queries", [1, 50])
def test_the_heads_of_a_batch_are_multiplied_where_they_lie(queries, monkeypatch):
    random, seen = np.random.default_rng(0), []
    query, key = (random.integers(-9, 9, (3, n, 4, 64)).astype("float32").swapaxes(1, 2) for n in (queries, 400))
    monkeypatch.setattr(ON_LARGE, "product", lambda a, b: seen.append(b) or matrices.product(a, b))
    np.testing.assert_array_equal((wrap(query) @ wrap(key).mT).numpy(), query @ key.mT)
    assert [np.shares_memory(b, key) for b in seen] == [True]


def test_new_sizes_need_no_new_code(monkeypatch):
    weight = td.randn(96, 80, requires_grad=True)

    def step(rows):
        td.nn.functional.linear(td.randn(rows, 80, requires_grad=True), weight).backward(td.ones((rows, 96)))

    step(600)
    monkeypatch.setattr(machine_code, "load", None)
    for rows in range(601, 900, 37):
        step(rows)
    assert weight.grad.shape == weight.shape


def test_a_repeated_matrix_and_nan_are_multiplied_as_numpy_does():
    a, b = td.broadcast_to(td.ones((100, 100)), (5, 100, 100)), td.zeros((5, 100, 100))
    b[3, 7, 9] = np.nan
    np.testing.assert_array_equal((a @ b).numpy(), a.numpy() @ b.numpy())


def test_threads_may_multiply_at_once():
    arrays = np.random.default_rng(0).integers(9, size=(3, 200, 200)).astype("float32")
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: [(wrap(x) @ wrap(x).T).numpy() for _ in range(30)], arrays))
    for x, products in zip(arrays, found):
        np.testing.assert_array_equal(products, [x @ x.T] * 30)


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((70, 12289), (12289, 90), "float32"),
        ((2, 9, 12288), (2, 12288, 30), "float32"),
        ((30000,), (30000,), "float64"),
    ],
)
def test_a_long_sum_of_products_does_not_depend_on_the_threads_of_numpy(left, right, dtype):
    get_threads, set_threads = map(blas.routine, ("openblas_get_num_threads", "openblas_set_num_threads"))
    if get_threads is None:
        pytest.skip("this NumPy has another BLAS")
    usual, a, b, results = get_threads(), td.randn(left, dtype=dtype), td.randn(right, dtype=dtype), []
    try:
        for count in (1, 2):
            set_threads(count)
            results.append((a @ b).numpy())
    finally:
        set_threads(usual)
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], a.numpy().astype("float64") @ b.numpy(), atol=5000 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("lead", "units"), [((3, 20), 70), ((), 500), ((500,), 1)])
def test_a_large_layer_has_the_derivatives_of_a_product_and_a_sum(lead, units):
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in [(*lead, 600), (units, 600), (units,)]]

    def derivatives(layer):
        first = td.grad(lambda *xs: td.sin(layer(*xs)).sum(), (0, 1, 2))
        return *first(*arrays), *td.grad(lambda *xs: sum((g * g).sum() for g in first(*xs)), (0, 1, 2))(*arrays)

    for found, wanted in zip(derivatives(td.nn.functional.linear), derivatives(lambda x, w, b: x @ w.T + b)):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-9, atol=1e-9 * abs(wanted.numpy()).max())
