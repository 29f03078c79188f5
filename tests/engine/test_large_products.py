"""Large products go to OpenBLAS in blocks, on our own threads."""

import threading

import numpy as np
import pytest

import tinygrad_de as td
from tinygrad_de.engine.tensor import wrap
from tinygrad_de.machine import openblas, products, threads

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


@pytest.mark.parametrize("cores", [3, 12, 64])
def test_the_blocks_of_a_larger_machine_cover_the_result(cores, monkeypatch):
    monkeypatch.setattr(products, "_MOST_PARTS", cores)
    monkeypatch.setattr(products, "_RESULTS_PER_PART", 1)
    monkeypatch.setattr(products, "_WORK_PER_PART", 1)
    products._plan.cache_clear()
    for left, right in [*SIZES, ((50, 33, 20), (50, 20, 17)), ((33, 300), (300, 47))]:
        a, b = np.random.default_rng(0).normal(size=left), np.random.default_rng(1).normal(size=right)
        np.testing.assert_allclose(products.product(a, b), a @ b, atol=1e-11)
    products._plan.cache_clear()


def test_a_repeated_matrix_and_nan_are_multiplied_as_numpy_does():
    a, b = td.broadcast_to(td.ones((100, 100)), (5, 100, 100)), td.zeros((5, 100, 100))
    b[3, 7, 9] = np.nan
    np.testing.assert_array_equal((a @ b).numpy(), a.numpy() @ b.numpy())


def test_numpy_has_its_threads_back_afterwards():
    get_threads, set_threads = map(openblas.routine, ("openblas_get_num_threads", "openblas_set_num_threads"))
    if get_threads is None:
        pytest.skip("this NumPy has another BLAS")
    usual, x = get_threads(), td.ones((200, 200))
    set_threads(3)
    try:
        workers = [threading.Thread(target=lambda: [x @ x for _ in range(50)]) for _ in range(3)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        assert get_threads() == 3
    finally:
        set_threads(usual)


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((70, 12289), (12289, 90), "float32"),
        ((2, 9, 12288), (2, 12288, 30), "float32"),
        ((30000,), (30000,), "float64"),
    ],
)
def test_a_long_sum_of_products_does_not_depend_on_the_threads_of_numpy(left, right, dtype):
    get_threads, set_threads = map(openblas.routine, ("openblas_get_num_threads", "openblas_set_num_threads"))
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
