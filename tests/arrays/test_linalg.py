"""`td.linalg` beyond its rows in the op table: other shapes and modes, repeated values, and failures."""

import numpy as np
import pytest
import scipy.linalg

import tinygrad_de as td
from tinygrad_de.programs.trees import flatten

rng = np.random.default_rng(0)
SQUARE, TALL, WIDE = (rng.normal(size=shape) for shape in ((2, 4, 4), (5, 3), (2, 3, 4)))
ROTATION = np.linalg.qr(SQUARE[0])[0]
WEIGHTS = rng.normal(size=(5, 5))


def assert_same(ours, theirs, tolerance=1e-10):
    for found, wanted in zip(flatten(ours)[0], flatten(theirs)[0], strict=True):
        np.testing.assert_allclose(found.numpy(), wanted, rtol=tolerance, atol=tolerance, strict=True)


def gram(x):
    return x @ x.mT


CASES = {
    "qr wide": (lambda la, a: la.qr(a), WIDE),
    "qr r": (lambda la, a: la.qr(a, "r"), TALL),
    "qr complete": (lambda la, a: (gram(la.qr(a, "complete").Q[:, 3:]), la.qr(a, "complete").R), TALL),
    "svd square": (lambda la, a: la.svd(a), SQUARE),
    "svd wide, with its null vector": (lambda la, a: la.svd(a), WIDE),
    "svd tall, with its complement": (lambda la, a: gram(la.svd(a).U[:, 2:]), TALL),
    "svdvals": (lambda la, a: (la.svdvals(a), la.svd(a, compute_uv=False)), WIDE),
    "eigh": (lambda la, a: la.eigh(a + a.mT), SQUARE),
    "pinv": (lambda la, a: la.pinv(a), TALL),
    "pinv cut off": (lambda la, a: la.pinv(a, 0.7), TALL),
    "pinv of low rank": (lambda la, a: la.pinv(a[:, :2] @ a[:4, 1:].T), TALL),
    "lstsq": (lambda la, a: [la.lstsq(a[:, :2], a[:, 2])[i] for i in (0, 1, 3)], TALL),
    "lstsq wide": (lambda la, a: la.lstsq(a.T, a[:3, :2])[0], TALL),
    "matrix_power": (lambda la, a: [la.matrix_power(a / 2 + a.mT / 4, n) for n in (-1, 0, 1, 6)], SQUARE),
    "cond": (lambda la, a: [la.cond(a, p) for p in (None, -2, 1, "fro", np.inf)], SQUARE),
    "norm": (lambda la, a: [la.norm(a, order, (2, 0), True) for order in (2, -2, "nuc")], WIDE),
    "vector and matrix norms": (lambda la, a: (la.vector_norm(a, ord=3), la.matrix_norm(a, ord=2)), WIDE),
    "solve with shared matrices": (lambda la, a: la.solve(a[:, None], a[None, :, None, :, :2].swapaxes(0, 1)), SQUARE),
}


@pytest.mark.parametrize("name", CASES)
def test_values_equal_numpy_and_derivatives_pass_to_second_order(name):
    function, a = CASES[name]
    assert_same(function(td.linalg, td.Tensor(a)), function(np.linalg, a))

    def loss(a):
        return sum(
            (y**2 * td.linspace(1, 2, y.size).reshape(y.shape)).sum() for y in flatten(function(td.linalg, a))[0]
        )

    direction = td.randn(a.shape, dtype="float64")
    for scalar in (loss, lambda a: (td.grad(loss)(a) * direction).sum()):
        slope = (scalar(a + 1e-6 * direction) - scalar(a - 1e-6 * direction)).item() / 2e-6
        assert (td.grad(scalar)(td.Tensor(a)) * direction).sum().item() == pytest.approx(slope, rel=1e-5, abs=1e-6)


def test_compiled_values_equal_numpy():
    inputs = {name: td.Tensor(a) for name, (_, a) in CASES.items()}
    found = td.jit(lambda inputs: [CASES[name][0](td.linalg, inputs[name]) for name in CASES])(inputs)
    assert_same(found, [function(np.linalg, a) for function, a in CASES.values()])


@pytest.mark.parametrize(("size", "columns"), [(5, ()), (131, (1,)), (131, (200,))])
@pytest.mark.parametrize("lower", [False, True])
def test_triangular_solves_equal_scipy(device, size, columns, lower):
    a, b = rng.normal(size=(size, size)) / size + 2 * np.eye(size), rng.normal(size=(size, *columns))
    triangle, right = (np.tril if lower else np.triu)(a), td.Tensor(b, device=device)
    junk = td.Tensor(np.where(triangle == 0, np.nan, a), device=device)
    for options in ({}, {"trans": "T", "unit_diagonal": True}):
        wanted = scipy.linalg.solve_triangular(a, b, lower=lower, **options)
        assert_same(td.linalg.solve_triangular(junk, right, lower=lower, **options), wanted)
    assert_same(td.linalg.cho_solve((junk, lower), right), scipy.linalg.cho_solve((a, lower), b))
    assert_same(td.linalg.solve(td.Tensor(triangle, device=device), right), np.linalg.solve(triangle, b))
    triangle[(-1, -2) if not lower else (-2, -1)] = 1
    assert_same(td.linalg.solve(td.Tensor(triangle, device=device), right), np.linalg.solve(triangle, b))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_triangular_solves_take_any_memory_layout(dtype):
    a, b = (td.Tensor(x, dtype=dtype) for x in (rng.normal(size=(6, 6)) + 9 * np.eye(6), rng.normal(size=(6, 6))))
    for matrix, right in [
        (a.T, b.T),
        (a[::-1, ::-1], b[:, 0]),
        (a[::2, ::2], b[0].broadcast_to((3, 6))),
        (a[:1, :1], b[:1]),
    ]:
        wanted = scipy.linalg.solve_triangular(matrix.numpy(), right.numpy())
        assert_same(td.linalg.solve_triangular(matrix, right), wanted, 1e-5)


def spectral(function):
    def of_matrix(a):
        values, vectors = td.linalg.eigh(a)
        return (vectors * function(values)) @ vectors.T

    return of_matrix


def rebuilt(a, power):
    u, s, vh = td.linalg.svd(a, full_matrices=False)
    return (u * s**power) @ vh if power else u @ vh


AT_TIES = {
    "eigenvalues": lambda a: (td.linalg.eigvalsh(a) ** 3).sum() + td.linalg.eigh(a).eigenvalues.log().sum(),
    "top eigenvector": lambda a: gram(td.linalg.eigh(a).eigenvectors[:, -1:]) * td.linalg.eigvalsh(a)[-1],
    "eigenspace": lambda a: gram(td.linalg.eigh(a).eigenvectors[:, :3]),
    "square root": spectral(td.sqrt),
    "nuclear norm": lambda a: td.linalg.norm(a, "nuc"),
    "polar factor": lambda a: rebuilt(a, 0),
    "cubed singular values": lambda a: rebuilt(td.concatenate([a, a[:1] * 0]), 3),
    "pinv": td.linalg.pinv,
}


@pytest.mark.parametrize("basis", [np.eye(4), ROTATION], ids=["exact", "rounded"])
@pytest.mark.parametrize("name", AT_TIES)
def test_gradients_at_repeated_values_are_right(name, basis):
    def loss(a):
        y = td.atleast_2d(AT_TIES[name](a))
        return (y * WEIGHTS[: y.shape[0], : y.shape[1]]).sum()

    a = td.Tensor(basis * [2, 2, 2, 5] @ basis.T)
    slopes = [(loss(a + step) - loss(a - step)).item() / 2e-5 for step in np.eye(16).reshape(16, 4, 4) * 1e-5]
    for gradient in (td.grad(loss)(a), td.grad(loss)(a.astype("float32"))):
        np.testing.assert_allclose(gradient.numpy().ravel(), slopes, atol=2e-4, rtol=1e-5)


def test_the_square_root_at_the_identity(run):
    gradient = run(td.grad(lambda a: spectral(td.sqrt)(a).sum()))(td.eye(3))
    np.testing.assert_allclose(gradient.numpy(), 0.5, rtol=1e-6)


def two_functions(a, weights):
    values, vectors = td.linalg.eigh(a)
    return ((vectors * values.sqrt()) @ vectors.T).sum() + ((vectors * values.log()) @ vectors.T * weights).sum()


def less_its_polar_factor(a, weights):
    u, s, vh = td.linalg.svd(a)
    return ((u * (s - 1)) @ vh * weights).sum()


HIDDEN_AT_TIES = {
    "zero at the tie": ([1.0, 1, 3], lambda a, weights: (spectral(td.log)(a) * weights).sum()),
    "two functions": ([1.0, 1, 3], two_functions),
    "zero at a singular value": ([3.0, 1, 1], less_its_polar_factor),
    "singular values of 0": ([3.0, 0, 0], lambda a, weights: (rebuilt(a, 1) * weights).sum()),
    "one 0 of a tall matrix": ([3.0, 2, 0], lambda a, w: (rebuilt(td.concatenate([a, a[:1] * 0]), 1)[1:] * w).sum()),
    "square root": ([1.0, 1, 3], lambda a, weights: (spectral(td.sqrt)(a) * weights).sum()),
}


@pytest.mark.parametrize("name", HIDDEN_AT_TIES)
def test_no_derivative_at_a_repeated_value_is_finite_and_wrong(name):
    values, function = HIDDEN_AT_TIES[name]
    a, direction, step = td.Tensor(np.diag(values)), td.Tensor(WEIGHTS[:3, :3]), 1e-5
    for weights in [np.ones((3, 3)), np.eye(3, k=1), np.eye(3, k=1) - np.eye(3, k=-1), np.diag([0.0, 0, 1])]:

        def loss(a, weights=weights):
            return function(a, weights)

        def along(f):
            return lambda a: (td.grad(f)(a) * direction).sum()

        ahead, behind = loss(a + step * direction).item(), loss(a - step * direction).item()
        slope, bend = (ahead - behind) / (2 * step), (ahead + behind - 2 * loss(a).item()) / step**2
        for found, wanted in [
            (along(loss)(a), slope),
            (along(loss)(a.astype("float32")), slope),
            (td.jvp(loss, (a,), (direction,))[1], slope),
            (along(along(loss))(a), bend),
        ]:
            assert not td.isfinite(found) or found.item() == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize(
    "transform", [td.jit, td.checkpoint, lambda f: lambda a: td.vmap(f)(a[None])[0]], ids=["jit", "checkpoint", "vmap"]
)
def test_a_repeated_value_has_its_gradient_through_transforms(transform):
    gradient = td.grad(lambda a: transform(spectral(td.sqrt))(a).sum())(td.eye(3))
    np.testing.assert_allclose(gradient.numpy(), 0.5, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
def test_whitening_fewer_examples_than_features(dtype, tolerance):
    x, weights = np.random.default_rng(0).normal(size=(2, 20, 20))
    covariance = x[:5].T @ x[:5] / 5
    values, vectors = np.linalg.eigh(covariance)
    roots = np.sqrt(values + 0.1)
    differences = -1 / (np.outer(roots, roots) * np.add.outer(roots, roots))
    wanted = vectors @ (differences * (vectors.T @ (weights + weights.T) / 2 @ vectors)) @ vectors.T
    gradient = td.grad(lambda a: (spectral(lambda w: (w + 0.1) ** -0.5)(a) * weights).sum())
    found = gradient(td.Tensor(covariance, dtype=dtype)).numpy()
    np.testing.assert_allclose(found, wanted, atol=tolerance * abs(wanted).max())


def test_the_basis_of_a_repeated_value_still_rebuilds_the_matrix(device):
    a = td.Tensor(np.stack([np.eye(4, 3) * s for s in ([2, 2, 0], [0, 0, 0], [3, 2, 1])]), device=device)
    a.requires_grad = True
    (u, s, vh), (values, vectors) = td.linalg.svd(a), td.linalg.eigh(a[:, :3])
    assert td.allclose((u[..., :3] * s[:, None]) @ vh, a) and td.allclose(gram(u).to("cpu"), np.eye(4))
    assert td.allclose((vectors * values[:, None]) @ vectors.mT, a[:, :3]) and td.allclose(
        gram(vh).to("cpu"), np.eye(3)
    )


def test_a_gradient_that_cannot_be_known_is_not_finite():
    for function, a in [
        (lambda a: td.linalg.eigh(a).eigenvectors[1, 0], td.eye(2)),
        (lambda a: spectral(td.sqrt)(a)[0, 1], td.eye(2)),
        (lambda a: spectral(td.log)(a).sum(), td.eye(2)),
        (lambda a: spectral(td.sinh)(a).sum(), td.zeros(2, 2)),
        (lambda a: td.linalg.svd(a).U[0, -1], td.Tensor(TALL)),
    ]:
        assert not td.isfinite(td.grad(function)(a)).all()


def test_zero_singular_values_that_are_not_used_do_no_harm():
    def best_of_rank_one(a):
        u, s, vh = td.linalg.svd(a, full_matrices=False)
        return (u[:, :1] * s[:1]) @ vh[:1]

    assert td.gradcheck(best_of_rank_one, td.Tensor(np.eye(4, 3) * [3.0, 0, 0]))
    assert not td.grad(lambda a: (td.linalg.svdvals(a) ** 2).sum())(td.zeros((2, 3))).any()


def test_a_tall_float32_matrix_keeps_its_columns_and_a_dependent_one_loses_them(run):
    a = np.stack([np.ones(100_000), rng.normal(1000, 10, 100_000)], 1).astype("float32")
    solution, _, rank, _ = run(td.linalg.lstsq)(a, a @ np.float32([3, 0.5]))
    assert rank.item() == 2 and td.allclose(solution, [3, 0.5], rtol=1e-4)
    for rows, inner, columns in [(3, 1, 2), (200, 150, 200), (5000, 3, 4)]:
        a = td.randn(rows, inner) @ td.randn(inner, columns)
        assert (td.linalg.pinv(a) @ a).trace().item() == pytest.approx(inner, rel=1e-4)


def test_the_gradient_of_a_singular_determinant_is_its_cofactors(run, device):
    a = td.Tensor([[[0.0, 0], [1, -5]], [[1, 2], [2, 4]], [[0, 0], [0, 0]], [[1, 2], [3, 4]]], device=device)
    found = run(td.grad(lambda a: td.linalg.det(a).sum()))(a)
    np.testing.assert_allclose(found.numpy(), a.numpy()[:, ::-1, ::-1] * [[1, -1], [-1, 1]], atol=1e-5)
    assert td.grad(td.linalg.det)(td.zeros((1, 1), device=device)).item() == 1


def test_rank_and_condition_of_singular_matrices(run):
    @run
    def measures(a):
        ranks = [td.linalg.matrix_rank(a, *options) for options in ((), (2.0,), (None, True))]
        return *ranks, td.linalg.lstsq(a, a[0, 0]).rank, td.linalg.cond(a, 1)

    found = measures(td.Tensor([[[1.0, 2.0], [2.0, 4.0]], [[1.0, 0.0], [0.0, -4.0]]]))
    assert [x.tolist() for x in found] == [[1, 2], [1, 1], [1, 2], [1, 2], [np.inf, 4]]


@pytest.mark.parametrize("name", ["eigh", "eigvalsh", "qr", "svd", "svdvals", "pinv"])
def test_empty_matrices_and_those_with_nan(device, name):
    function, a = getattr(td.linalg, name), np.stack([np.diag([1.0, 2, 3]), np.diag([1, np.inf, np.nan])])
    for part, wanted in zip(flatten(function(td.Tensor(a, device=device)))[0], flatten(function(a[0]))[0]):
        assert (part[0].numpy() == wanted.numpy()).all() and td.isnan(part[1]).all()
    gradient = td.grad(lambda a: sum(part.sum() for part in flatten(function(a))[0]))
    assert gradient(td.zeros((2, 0, 0), device=device)).shape == (2, 0, 0)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda a: td.linalg.solve_triangular(a * 0, a), td.linalg.LinAlgError, "singular"),
        (lambda a: td.linalg.solve_triangular(a, a, True), ValueError, "trans must be"),
        (lambda a: td.linalg.cho_solve(a, a), TypeError, "is a pair"),
        (lambda a: td.linalg.eigh(a[:1]), td.linalg.LinAlgError, "eigh: expected square"),
        (lambda a: td.linalg.svd(a[0]), td.linalg.LinAlgError, "svd: expected matrices"),
        (lambda a: td.linalg.lstsq(a, a[:1]), ValueError, "lstsq: with a of shape"),
        (lambda a: td.linalg.matrix_rank(a / 0), ValueError, "has no rank"),
        (lambda a: td.linalg.cross(a, a), ValueError, "must have size 3"),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(run, function, error, message):
    with pytest.raises(error, match=message):
        run(function)(td.ones((2, 2)))


@pytest.mark.parametrize("order", [1, 2, 3, 8])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_many_small_matrices_equal_numpy(order, dtype):
    random = np.random.default_rng(order)
    a, b = (random.normal(size=(3, 100, order, columns)).astype(dtype) for columns in (order, 2))
    a[0, 0] = np.eye(order)[::-1]  # It has no solution without exchanging rows.
    definite, tolerance = a @ a.mT + np.eye(order, dtype=dtype), 1e-5 if dtype == "float32" else 1e-8
    definite = (definite + definite.mT) / 2
    for name, *inputs in [("solve", a, b), ("inv", a.mT), ("det", a), ("slogdet", a), ("cholesky", definite)]:
        found, expected = (getattr(library.linalg, name)(*inputs) for library in (td, np))
        for ours, theirs in zip(found, expected) if name == "slogdet" else [(found, expected)]:
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=tolerance, atol=tolerance, strict=True)
    for lower, triangle in ((True, np.tril(definite)), (False, np.triu(definite))):
        found = td.linalg.solve_triangular(definite, b, lower=lower).numpy()
        np.testing.assert_allclose(found, np.linalg.solve(triangle, b), rtol=tolerance, atol=tolerance, strict=True)


def test_one_bad_matrix_among_many_small_ones():
    a = np.tile(np.diag([1.0, 2.0, 3.0]), (300, 1, 1))
    a[7, 1, 1] = np.nan
    assert np.isnan(td.linalg.inv(a).numpy()).any((1, 2)).nonzero()[0].tolist() == [7]
    a[7, 1, 1] = 0
    for function in (td.linalg.inv, td.linalg.cholesky):
        with pytest.raises(td.linalg.LinAlgError):
            function(a)
    assert [x[7].item() for x in td.linalg.slogdet(a)] == [0, -np.inf]
    gradient = td.grad(lambda a: td.linalg.det(a).sum())(td.Tensor(a)).numpy()
    np.testing.assert_allclose(gradient[6:8], [np.diag([6, 3, 2]), np.diag([0, 3, 0])], atol=1e-6)


@pytest.mark.parametrize("part", [np.asarray, np.tril, np.triu])
def test_a_large_system_and_its_derivatives(part, run):
    import torch

    random = np.random.default_rng(0)
    a, b = part(random.normal(size=(2, 100, 100)) + 10 * np.eye(100)), random.normal(size=(2, 100, 3))
    a = a[:, ::-1].copy() if part is np.asarray else a

    def derivatives(library, grad, a, b):
        first = grad(lambda a, b: (library.linalg.solve(a, b) ** 2).sum(), (0, 1))
        return *first(a, b), *grad(lambda a, b: (first(a, b)[0] ** 2).sum(), (0, 1))(a, b)

    found = run(lambda a, b: derivatives(td, td.grad, a, b))(
        td.Tensor(a, dtype="float64"), td.Tensor(b, dtype="float64")
    )
    for ours, theirs in zip(found, derivatives(torch, torch.func.grad, torch.tensor(a), torch.tensor(b)), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-7, atol=1e-10)
    mapped = td.vmap(td.linalg.solve, in_axes=(None, 0))(td.Tensor(a[0]), td.Tensor(b))
    np.testing.assert_allclose(mapped.numpy(), np.linalg.solve(a[0], b), rtol=1e-3, atol=1e-5)
    a[1, :, 5] = 0
    with pytest.raises(td.linalg.LinAlgError, match="singular"):
        run(td.linalg.solve)(td.Tensor(a), td.Tensor(b))


@pytest.mark.parametrize("condition", [1, 3e3, 3e4, 1e5])
@pytest.mark.parametrize("shape", [(70, 33), (33, 70), (40, 40)])
def test_float32_matrices_keep_all_their_digits_whatever_their_condition(shape, condition):
    random, count = np.random.default_rng(0), min(shape)
    u, v = (np.linalg.qr(random.normal(size=(side, count)))[0] for side in shape)
    a = (u * np.geomspace(1, 1 / condition, count) @ v.T).astype("float32")
    b = (a @ random.normal(size=shape[1])).astype("float32")
    exact = a.astype("float64")
    u, values, vh = np.linalg.svd(exact, False)
    np.testing.assert_allclose(td.linalg.svdvals(a).numpy(), values, rtol=2e-7)
    gradient = td.grad(lambda a: td.linalg.svdvals(a).sum())(td.Tensor(a))
    np.testing.assert_allclose(gradient.numpy(), u @ vh, atol=1e-6)
    inverse = np.linalg.pinv(exact)
    np.testing.assert_allclose(td.linalg.pinv(a).numpy(), inverse, rtol=0, atol=2e-7 * abs(inverse).max())
    np.testing.assert_allclose(td.linalg.lstsq(a, b).solution.numpy(), inverse @ b, atol=1e-6)
    kept = np.linalg.pinv(exact, 0.01)
    np.testing.assert_allclose(td.linalg.pinv(a, 0.01).numpy(), kept, rtol=0, atol=2e-7 * abs(kept).max())


@pytest.mark.parametrize("part", [np.asarray, np.tril, np.triu])
def test_a_large_determinant_and_its_gradient(part, run):
    a = part(np.random.default_rng(1).normal(size=(3, 100, 100)) / 30 + np.eye(100))
    a[1, 0] *= -1
    if part is np.asarray:
        a[2] = np.roll(a[2], 1, 0)

    def results(a):
        functions = td.linalg.det, lambda a: td.linalg.slogdet(a).logabsdet
        return td.linalg.det(a), *td.linalg.slogdet(a), *[td.grad(lambda a, f=f: f(a).sum())(a) for f in functions]

    determinant, inverse = np.linalg.det(a), np.linalg.inv(a).mT
    expected = determinant, *np.linalg.slogdet(a), determinant[:, None, None] * inverse, inverse
    for ours, theirs in zip(run(results)(td.Tensor(a, dtype="float64")), expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-12)
    a[0, 5] = 0
    assert [x[0].item() for x in (td.linalg.det(a), *td.linalg.slogdet(a))] == [0, 0, -np.inf]
