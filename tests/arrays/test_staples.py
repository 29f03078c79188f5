"""NumPy's rarer functions and the segment reductions, against NumPy."""

import warnings

import numpy as np
import pytest

import tinygrad_de as td
from tinygrad_de.programs.trees import flatten

rng = np.random.default_rng(0)
X, V = rng.normal(size=(3, 4, 5)), rng.normal(size=7)
HOLES = np.where(rng.random(X.shape) < 0.3, np.nan, X)
HOLES[0, 0] = np.nan
WHOLE = rng.integers(-3, 4, (4, 5))
ODD = np.array([np.nan, -np.inf, -1.5, -0.0, 0.0, 2.0, np.inf])


def call(name, *inputs, **keywords):
    return lambda xp, *xs: getattr(xp, name)(*xs, **keywords), inputs, name


def listed(name, *inputs):
    return lambda xp, *xs: getattr(xp, name)(xs), inputs, name


SMOOTH = [
    *[call(name, X, axis=axis) for name in ("median", "nanmedian") for axis in (None, 1, (2, 0))],
    *[call("quantile", X, q=[0, 0.33, 0.5, 1], axis=-1, method=m) for m in ("lower", "higher", "nearest", "midpoint")],
    call("percentile", X, q=[[10], [95]], axis=(0, 1), keepdims=True),
    *[call(f"nan{name}", X[0], axis=0) for name in ("sum", "prod", "mean", "var", "std", "max", "min", "cumprod")],
    call("cov", X[0]),
    call("cov", V, V**2, bias=True),
    call("cov", V),
    call("cov", X[0], X[1], rowvar=False, ddof=2, fweights=[1, 2, 3, 1], aweights=[0.1, 1, 2, 0.7]),
    call("corrcoef", X[0], X[1, :2]),
    call("kron", X[0, :2, :3], X[:2, :2, :2]),
    call("cross", X[:, :2, 0], X[:, :1, 1], axis=0),
    *[call(f"atleast_{rank}d", V[0], V, X[0]) for rank in (1, 2, 3)],
    listed("dstack", V, V),
    listed("column_stack", V[:4], X[0]),
    *[call(name, X[:2, :, :4], indices_or_sections=2) for name in ("hsplit", "vsplit", "dsplit")],
    call("fliplr", X[0]),
    call("flipud", V),
    *[call("rot90", X[:2], k=k, axes=(2, 0)) for k in (-1, 0, 1, 2)],
    call("broadcast_arrays", V[:5], X[0, :, :1]),
    call("trapezoid", X, dx=0.3, axis=1),
    call("trapezoid", X, V[:4], axis=-2),
    call("trapezoid", X, X[0] ** 2),
    call("interp", X[0], np.sort(V), V, left=-7.0),
    *[call("convolve", V[:4], V, mode=mode) for mode in ("full", "same", "valid")],
    call("convolve", X.ravel()[:25], X.ravel()[-19:], mode="same"),
    call("sinc", np.array([0, 1e-9, -0.3, 0.5, 1, -2.7, 40.2])),
    call("copysign", V, V[::-1]),
    call("fmax", V, V[:2, None] + 0.01),
]
OTHERS = [
    *[call(f"nan{n}", HOLES, axis=2, keepdims=True) for n in ("sum", "prod", "mean", "max", "min", "median", "std")],
    call("nanvar", HOLES, axis=1, ddof=2),
    call("nancumsum", HOLES),
    call("nanargmax", HOLES[1:], axis=1),
    call("nanargmin", HOLES),
    call("nanmax", WHOLE, axis=0),
    call("nanpercentile", HOLES, q=[20, 100], axis=-1),
    call("median", HOLES, axis=0),
    call("median", ODD[1:4]),
    call("median", X[:, :0], axis=1),
    call("quantile", WHOLE, q=0.4, method="lower"),
    *[call(name, ODD, ODD[1:, None]) for name in ("fmax", "fmin", "copysign")],
    call("isin", WHOLE, np.array([1, -3])),
    call("isin", ODD, np.concatenate([X.ravel(), ODD[::2]]), invert=True),
    call("isin", WHOLE, WHOLE[:0]),
    call("histogram", X),
    call("histogram", WHOLE, bins=6),
    call("histogram", np.linspace(0, 1, 31), bins=10, range=(0, 1)),
    call("histogram", HOLES, bins=3, range=(-1, 1), density=True, weights=X**2),
    call("histogram", ODD, bins=[-2, -0.1, 0, 2]),
    call("histogram", np.ones(3), bins=2),
    call("interp", ODD, np.array([-1.5, 0, 0, 2, 2]), V[:5]),
    call("interp", ODD[1:], V[:1], V[1:2], right=3),
    call("convolve", WHOLE[0], WHOLE[1, :2]),
    call("convolve", np.where(np.arange(60) == 30, np.nan, X.ravel()), X.ravel()[:19]),
    call("bincount", WHOLE[0] + 3, minlength=8),
]


def assert_same(ours, theirs):
    for found, wanted in zip(flatten(ours)[0], flatten(theirs)[0], strict=True):
        np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-11, atol=1e-14, strict=True)


def numpys(function, inputs):
    with warnings.catch_warnings(action="ignore"):
        return function(np, *inputs)


@pytest.mark.parametrize(("function", "inputs", "name"), SMOOTH + OTHERS, ids=lambda x: x if type(x) is str else "")
def test_values_equal_numpy(function, inputs, name, device):
    assert_same(function(td, *[td.Tensor(x, device=device) for x in inputs]), numpys(function, inputs))


def test_compiled_values_equal_numpy():
    cases = SMOOTH[::3] + OTHERS
    compiled = td.jit(lambda inputs: [case[0](td, *own) for case, own in zip(cases, inputs)])
    found = compiled([list(map(td.Tensor, case[1])) for case in cases])
    assert_same(found, [numpys(*case[:2]) for case in cases])


@pytest.mark.parametrize(("function", "inputs", "name"), SMOOTH, ids=lambda x: x if type(x) is str else "")
def test_derivatives_to_second_order(function, inputs, name):
    def loss(*xs):
        return sum(td.sin(y * td.linspace(1, 2, y.size).reshape(y.shape)).sum() for y in flatten(function(td, *xs))[0])

    def along(scalar):
        gradient = td.grad(scalar, argnums=tuple(range(len(inputs))))
        return lambda *xs: sum((g * d).sum() for g, d in zip(gradient(*xs), directions))

    tensors, directions = list(map(td.Tensor, inputs)), [td.randn(x.shape, dtype="float64") for x in inputs]
    for scalar in (loss, along(loss)):
        ahead, behind = (scalar(*[x + step * d for x, d in zip(tensors, directions)]) for step in (1e-6, -1e-6))
        assert along(scalar)(*tensors).item() == pytest.approx((ahead - behind).item() / 2e-6, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("name", ["nansum", "nanmean", "nanstd", "nanmax", "nanmedian", "nanprod"])
def test_a_missing_value_takes_no_gradient_and_spoils_none(name):
    gradient = td.grad(lambda x: td.nansum(getattr(td, name)(x, axis=1)))
    found = gradient(td.Tensor([[1.0, np.nan, 4.0, 2.0], [np.nan] * 4])).numpy()
    np.testing.assert_allclose(found[0, [0, 2, 3]], gradient(td.Tensor([[1.0, 4.0, 2.0]])).numpy()[0], rtol=1e-6)
    assert found[0, 1] == 0 and not found[1].any()


@pytest.mark.parametrize(("x", "axis"), [(WHOLE, None), (WHOLE % 2, 1), (np.tile(ODD, 2), None), (V[:0], None)])
def test_unique_and_argwhere_equal_numpy(x, axis, device):
    tensor = td.Tensor(x, device=device)
    assert_same(td.unique(tensor, True, True, True, axis), np.unique(x, True, True, True, axis))
    assert_same(td.argwhere(tensor), np.argwhere(x))


def test_large_integers_are_not_rounded_before_they_are_subtracted(run):
    found = run(
        lambda t: [td.cov(t), td.corrcoef(t, -t)[0, 1], td.interp(t[1] + 1, t, [0, 1.0, 2]), td.trapezoid(t * 0 + 1, t)]
    )
    assert [x.item() for x in found(td.Tensor([0, 2, 4]) + 1_700_000_000)] == pytest.approx([4, -1, 1.5, 4])


def test_a_size_lets_unique_and_argwhere_compile(run):
    found = run(lambda x: (td.unique(x, return_counts=True, size=4, fill_value=9), td.argwhere(x, size=4)))
    (values, counts), places = found(td.Tensor([[5, 0], [2, 5]]))
    assert (values.tolist(), counts.tolist()) == ([0, 2, 5, 9], [1, 1, 2, 0])
    assert places.tolist() == [[0, 0], [1, 0], [1, 1], [-1, -1]]
    for function in (td.unique, td.argwhere):
        with pytest.raises(ValueError, match="more than size=2"):
            run(lambda x, function=function: function(x, size=2))(td.Tensor([1, 2, 3]))


@pytest.mark.parametrize("function", [td.unique, td.argwhere, td.bincount])
def test_a_shape_that_depends_on_data_cannot_be_traced(function):
    with pytest.raises(td.TraceError, match=r"(size|length)=n"):
        td.jit(function)(td.Tensor([1, 2]))


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "float32", "bool"])
def test_segment_max_starts_from_the_lowest_value(run, device, dtype):
    data = np.array([-5, -2, 7, 0]).astype(dtype)
    lowest = {"float32": -np.inf, "bool": False}.get(dtype)
    found = run(lambda x, ids: td.segment_max(x, ids, 3))(td.Tensor(data, device=device), td.Tensor([2, 2, 0, 0]))
    assert found.dtype == dtype
    assert found.tolist() == [data[2:].max(), np.iinfo(dtype).min if lowest is None else lowest, data[:2].max()]


def test_segments_at_ties_masks_and_nan(run):
    @run
    def results(x):
        ids = [0, 0, 1, 1, 3, 3]
        tied = td.grad(lambda x: td.segment_max(x, ids, 4)[0])(x)
        return tied, td.segment_max(x, ids, 4), td.segment_softmax(x, ids, 4), td.segment_mean(x, ids, 4)

    found = results(td.Tensor([-1e30, -1e30, -np.inf, -np.inf, np.nan, 1]))
    wanted = [[0.5, 0.5, 0, 0, 0, 0], [-1e30, -np.inf, -np.inf, np.nan], [0.5, 0.5, 0, 0, np.nan, np.nan]]
    for ours, theirs in zip(found, [*wanted, [-1e30, -np.inf, 0, np.nan]]):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: td.quantile(x, 50), ValueError, "quantile: q must be from 0 to 1"),
        (lambda x: td.interp(x, -x, x), ValueError, "interp: xp must be in increasing order"),
        (lambda x: td.histogram(x / 0), ValueError, "histogram: needs a finite range"),
        (lambda x: td.histogram(x, -x), ValueError, "histogram: the edges"),
        (lambda x: td.nanargmax(x * np.nan), ValueError, "nanargmax: .* only NaN"),
        (lambda x: td.cov(x, x[1:]), ValueError, "cov: .* equally many"),
        (lambda x: td.convolve(x, x[None]), ValueError, "convolve: needs two vectors"),
        (lambda x: td.trapezoid(x, x[1:]), ValueError, "trapezoid: x needs a point"),
        (lambda x: td.bincount(-x.astype(int), length=4), IndexError, "bincount: value -"),
        (lambda x: td.bincount(x, length=4), TypeError, "bincount: value must be an integer"),
        (lambda x: td.segment_max(x, [0, 1, 2], 2), IndexError, "segment_max: id 2"),
        (lambda x: td.segment_softmax(x, [0, 1], 2), ValueError, "segment_softmax: the ids' shape"),
    ],
)
def test_a_mistake_gets_an_error_that_names_the_operation(run, function, error, message):
    with pytest.raises(error, match=message):
        run(function)(td.Tensor([1.0, 2.0, 3.0]))
