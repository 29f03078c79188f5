"""One table of op cases, which drives every check of values, derivatives, transforms, compilers and backends.

A row's function takes an array namespace first, so the same line gives our result (`td`) and the reference (`np`).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.special

import tinygrad_de as td
from tinygrad_de.engine.sweep import ON_TENSORS

_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    inputs: tuple
    reference: Callable | None = None
    """For what NumPy lacks: a function of the arrays alone."""

    def __repr__(self):
        return self.name

    def __call__(self, *tensors):
        return self.function(td, *tensors)

    def arrays(self, dtype="float64"):
        return [x.astype(dtype if x.dtype.kind == "f" else x.dtype) for x in self.inputs]

    def tensors(self, dtype="float64", device="cpu", requires_grad=False):
        return [
            td.Tensor(x, device=device, requires_grad=requires_grad and x.dtype.kind == "f") for x in self.arrays(dtype)
        ]

    def expected(self, dtype="float64"):
        arrays = self.arrays(dtype)
        return np.asarray(self.reference(*arrays) if self.reference else self.function(np, *arrays))


CASES: list[Case] = []


def row(name, function, *inputs, reference=None):
    CASES.append(Case(name, function, tuple(map(np.asarray, inputs)), reference))


def named(name, *inputs, label="", **keywords):
    row(name + label, lambda xp, *xs: getattr(xp, name)(*xs, **keywords), *inputs)


def real(*shape):
    """Distinct values in -2..2, none near 0 or ±1, so that finite differences cross no kink."""
    size = math.prod(shape)
    spread = (_rng.permutation(size) + _rng.uniform(0.2, 0.8, size)) / max(size, 1) * 1.6 + 0.1
    return ((spread + 0.2 * (spread > 0.9)) * _rng.choice([-1, 1], size)).reshape(shape)


def positive(*shape):
    return np.abs(real(*shape))


def integers(low, high, *shape, dtype="int64"):
    return _rng.integers(low, high, shape, dtype=dtype)


def flags(*shape):
    return _rng.permutation(np.arange(math.prod(shape)) % 2 == 0).reshape(shape)


def definite(*shape):
    x = real(*shape)
    return x @ x.mT + 2 * np.eye(shape[-1])


def stored(key):
    def function(xp, x, value, *indices):
        x = x.copy()
        x[key(*indices)] = value
        return x

    return function


def _updated(xp, x, y):
    x = x.copy()
    x += y
    x *= y
    x[0] -= 1
    x /= 3
    return x


def _windows(x, sizes, strides, dilations):
    spans = [d * (k - 1) + 1 for k, d in zip(sizes, dilations)]
    every = np.lib.stride_tricks.sliding_window_view(x, spans, axis=tuple(range(-len(sizes), 0)))
    return every[(..., *[slice(None, None, step) for step in strides + dilations])]


def _overlap_add(x):
    total = np.zeros((2, 9), x.dtype)
    for position, tap in np.ndindex(3, 2):
        total[:, 2 * position + 3 * tap] += x[:, position, tap]
    return total


# Elementwise.
for _name in ("negative", "positive", "abs", "sign", "square", "reciprocal", "exp", "expm1", "exp2", "sin", "cos"):
    named(_name, real(2, 3))
for _name in (
    "tan",
    "tanh",
    "sinh",
    "cosh",
    "arctan",
    "arcsinh",
    "floor",
    "ceil",
    "trunc",
    "rint",
    "deg2rad",
    "rad2deg",
):
    named(_name, real(5))
for _name in ("log", "log1p", "log2", "log10", "sqrt"):
    named(_name, positive(5))
for _name in ("arcsin", "arccos", "arctanh"):
    named(_name, real(5) / 2.2)
named("arccosh", positive(5) + 1)
named("round", real(5), decimals=1)
row("sigmoid", lambda xp, x: xp.sigmoid(x), real(5), reference=lambda x: 1 / (1 + np.exp(-x)))
row("relu", lambda xp, x: xp.relu(x), real(5), reference=lambda x: np.maximum(x, 0))
row("erf", lambda xp, x: xp.erf(x), real(7), reference=lambda x: np.vectorize(math.erf)(x).astype(x.dtype))
for _name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "arctan2", "logaddexp", "hypot", "fmod"):
    named(_name, real(2, 1, 3), real(2, 1))
for _name in ("remainder", "floor_divide", "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"):
    named(_name, real(2, 3), real(3))
for _name in ("remainder", "floor_divide", "add", "multiply", "maximum", "equal", "less", "bitwise_and", "bitwise_xor"):
    named(_name, integers(-9, 9, 2, 3), np.array([2, -3, 4]), label=" of integers")
for _name in ("left_shift", "right_shift", "bitwise_or"):
    named(_name, integers(0, 2**32, 5, dtype="uint32"), integers(0, 32, 5, dtype="uint32"))
for _name in ("logical_and", "logical_or", "logical_xor"):
    named(_name, flags(2, 3), integers(0, 2, 3))
for _name in ("isnan", "isinf", "isfinite"):
    named(_name, np.array([1, np.nan, np.inf, -np.inf]))
named("invert", integers(-9, 9, 4))
named("logical_not", flags(4))
named("isclose", np.array([1, 2, np.inf, np.inf]), np.array([1.000001, 2.1, np.inf, 1]))
named("power", positive(2, 3), real(3))
named("power", integers(-3, 4, 5), integers(0, 9, 5), label=" of integers")
named("where", flags(2, 3), real(3), real(2, 1))
named("clip", real(2, 3), real(3) - 1, positive(2, 1))
row("clip at numbers", lambda xp, x: xp.clip(x, -1, 1) + x.clip(None, 0.05), real(7))
row("nan_to_num", lambda xp, x: xp.nan_to_num(x, posinf=3.0), real(3))
row("small powers", lambda xp, x: x**0 + x**1 + x**2 + x**7 + x**-3, real(4))
row("other powers", lambda xp, x: x**0.5 + 2**x + x**20, positive(4) / 2)
row("numbers on the left", lambda xp, x: (1 - x) * (2.5 / x) + 3 * x - 7.5 % x, real(4))
row("in-place operators", _updated, real(2, 3), real(3))
row("astype", lambda xp, x, n: x * n.astype(x.dtype) + x.astype("int32").astype(x.dtype), real(4), integers(0, 9, 4))
row("copy", lambda xp, x: x.copy(), real(3))

# Reductions.
for _name in ("sum", "mean", "max", "min", "prod", "var", "std"):
    named(_name, real(2, 3))
    named(_name, real(2, 3, 3), label=" over two axes", axis=(-1, 0), keepdims=True)
for _name in ("sum", "max", "prod", "argmax", "argmin", "cumsum", "cumprod"):
    named(_name, real(2, 5, 2), label=" over one axis", axis=1)
for _name in ("sum", "min", "prod", "cumsum", "argmax", "count_nonzero"):
    named(_name, integers(-3, 4, 2, 3, dtype="int8"), label=" of integers")
for _name in ("any", "all", "sum", "max"):
    named(_name, flags(3, 2), label=" of bools", axis=1)
named("sum", real(0, 3), label=" of nothing", axis=0)
named("prod", real(2, 0), label=" of nothing", axis=1)
named("prod", np.array([2.0, 0, 3, 0, 4]), label=" with zeros")
named("cumprod", np.array([2.0, 3, 0, 4, 0, 5]), label=" with zeros")
named("std", real(4, 3), label=" of a sample", axis=0, ddof=1)
named("diff", real(2, 5), n=2)
row("logsumexp", lambda xp, x: xp.logsumexp(x, 1), real(2, 3), reference=lambda x: np.log(np.exp(x).sum(1)))

# Movement.
named("reshape", real(2, 6), shape=(3, -1))
named("transpose", real(2, 3, 4), axes=(1, -1, 0))
named("swapaxes", real(2, 3, 2), axis1=0, axis2=-2)
named("moveaxis", real(2, 3, 2), source=(0, 1), destination=(-1, 0))
named("expand_dims", real(2, 3), axis=(0, -1))
named("squeeze", real(1, 3, 1))
named("broadcast_to", real(3, 1), shape=(2, 3, 2))
named("flip", real(2, 3, 2), axis=(0, 1))
named("roll", real(3, 4), shift=(1, -5), axis=(0, 1))
named("roll", real(2, 3), label=" flat", shift=2)
named("tile", real(2, 2), reps=(2, 1, 3))
named("repeat", real(2, 3), repeats=2, axis=0)
named("repeat", real(2, 3), label=" unequally", repeats=[2, 0, 3], axis=1)
named("tril", real(2, 3, 4), k=-1)
named("triu", real(3, 2))
named("diagonal", real(3, 2, 4), offset=1, axis1=0, axis2=2)
named("trace", real(4, 3), offset=-2)
named("diag", real(3), k=-1)
for _mode in ("constant", "edge", "reflect", "symmetric", "wrap"):
    named("pad", real(2, 3), label=f" {_mode}", pad_width=((1, 0), (2, 7)), mode=_mode)
named("pad", real(3), label=" with a value", pad_width=2, constant_values=1.5)
row("reshape of a transpose", lambda xp, x: x.T.reshape(2, -1).mT.ravel(), real(3, 4))
row("concatenate", lambda xp, a, b: xp.concatenate([a, b, a[:, :0], a], -1), real(2, 1), real(2, 3))
row("stack", lambda xp, a, b: xp.stack([a, b, a], 1), real(2, 3), real(2, 3))
row("hstack and vstack", lambda xp, a, b: xp.vstack([xp.hstack([a, b]), xp.hstack([b, a])]), real(2), real(3))
row("split", lambda xp, x: xp.split(x, 2, 1)[1] * xp.split(x, [1, 3], 1)[1] + xp.array_split(x, 3, 1)[2], real(2, 4))
row("unstack", lambda xp, x: xp.unstack(x, axis=1)[1], real(2, 3))
row("meshgrid", lambda xp, a, b: xp.stack(xp.meshgrid(a, b)), real(2), real(3))
row(
    "windows",
    lambda xp, x: xp.windows(x, (2, 2), (2, 1), (1, 2)),
    real(2, 5, 4),
    reference=lambda x: _windows(x, (2, 2), (2, 1), (1, 2)),
)
row("overlap_add", lambda xp, x: xp.overlap_add(x, 9, 2, 3), real(2, 3, 2), reference=_overlap_add)
row("full_like", lambda xp, x: x * xp.full_like(x, 2.5) + xp.ones_like(x) + xp.zeros_like(x), real(3))
row("arange", lambda xp, x: x * xp.arange(7, 1, -2, dtype=x.dtype, device=x.device), real(3))
row("eye", lambda xp, x: x * xp.eye(2, 3, 1, dtype=x.dtype, device=x.device), real(3))
row("linspace", lambda xp, a, b: xp.linspace(a, b, 4), real(2), real(2))

# Indexing.
row("slices", lambda xp, x: x[::-1, None, 1:4:2, -1], real(2, 4, 3))
row("empty slice", lambda xp, x: x[..., 3:1], real(2, 4))
row("repeated indices", lambda xp, x, i: x[i], real(3, 2), np.array([[0, 0], [-1, 2]]))
row("neighbouring indices", lambda xp, x, i: x[:, i, [1, 0, 1]], real(2, 3, 2), integers(-3, 3, 2, 1))
row("parted indices", lambda xp, x, i: x[1, ::-1, i], real(2, 3, 4), integers(0, 4, 2))
row("NumPy mask", lambda xp, x: x[:, np.array([True, False, True])], real(2, 3))
named("take", real(2, 3, 2), integers(-3, 3, 2, 2), axis=1)
named("take_along_axis", real(2, 3, 2), integers(0, 3, 2, 4, 1), axis=1)
row(
    "segment_sum",
    lambda xp, x, ids: xp.segment_sum(x, ids, 3),
    real(4, 2),
    np.array([2, 0, 2, 2]),
    reference=lambda x, ids: np.eye(3, dtype=x.dtype)[ids].T @ x,
)
row("store a slice", stored(lambda: np.s_[1:, ::-2]), real(3, 4), real(2))
row("store at repeated indices", stored(lambda i: i), real(3, 2), real(4, 2), np.array([2, 0, 2, -1]))
row("store under a mask", stored(lambda mask: np.s_[1:, mask]), real(3, 4), real(), flags(4))
named("sort", real(3, 4), axis=0)
row("argsort", lambda xp, x: xp.argsort(x), integers(0, 3, 2, 6), reference=lambda x: x.argsort(kind="stable"))
row("topk", lambda xp, x: xp.topk(x, 2).values, real(2, 5), reference=lambda x: -np.sort(-x)[:, :2])
named("searchsorted", np.array([1, 2, 2, 5, 9]), integers(0, 11, 2, 4), side="right")

# Products and linear algebra.
for _a, _b in [((2, 3), (3, 4)), ((3,), (3,)), ((2, 3), (3,)), ((3,), (2, 3, 2)), ((2, 1, 2, 3), (3, 3, 1))]:
    named("matmul", real(*_a), real(*_b), label=f" {_a} {_b}")
named("matmul", real(3, 4), real(4, 0), label=" to nothing")
named("matmul", real(2, 0), real(0, 3), label=" over nothing")
named("matmul", integers(-5, 5, 2, 3), integers(-5, 5, 3, 2), label=" of integers")
named("matmul", flags(2, 3), flags(3, 2), label=" of bools")
named("dot", real(2, 3), real(2, 3, 2))
named("inner", real(2, 3), real(2, 3))
named("outer", real(2), real(3))
named("tensordot", real(2, 3, 2), real(3, 2, 2), axes=([1, 0], [0, 2]))
for _subscripts, *_shapes in [
    ("ii->", (3, 3)),
    ("iji->ji", (2, 3, 2)),
    ("i,i", (2,), (1,)),
    ("i,j->ji", (2,), (3,)),
    ("bij,bkj->kbi", (2, 2, 3), (2, 2, 3)),
    ("...i,...ij", (2, 1, 3), (2, 3, 2)),
    ("ij,jk,kl,m->li", (2, 3), (3, 2), (2, 2), (2,)),
]:
    row(f"einsum {_subscripts}", lambda xp, *xs, s=_subscripts: xp.einsum(s, *xs), *[real(*s) for s in _shapes])
for _order, _axis in [(None, None), (1, 0), (3, 1), (-2, 1), (np.inf, 1), (0, 0), (1, (1, 0)), (-np.inf, (0, 1))]:
    row(f"norm {_order} {_axis}", lambda xp, x, o=_order, a=_axis: xp.linalg.norm(x, o, a), real(2, 3))
row("solve", lambda xp, a, b: xp.linalg.solve(a, b), real(2, 3, 3) + 4 * np.eye(3), real(3, 2))
row("solve a vector", lambda xp, a, b: xp.linalg.solve(a, b), real(3, 3) + 4 * np.eye(3), real(3))
row("inv", lambda xp, a: xp.linalg.inv(a), real(2, 2, 2) + 4 * np.eye(2))
row("det", lambda xp, a: xp.linalg.det(a), real(3, 3) - 4 * np.eye(3))
row("slogdet", lambda xp, a: xp.stack(xp.linalg.slogdet(a)), real(2, 3, 3) - 4 * np.eye(3))
row("cholesky", lambda xp, a: xp.linalg.cholesky(a), definite(2, 3, 3))


def _recurrence(xp, h, xs):
    return xp.scan(lambda h, x: (xp.tanh(h * x), h + x), h, xs)[1]


def _unrolled(h, xs):
    results = []
    for x in xs:
        results.append(h + x)
        h = np.tanh(h * x)
    return np.stack(results)


row("scan", _recurrence, real(2), real(3, 2), reference=_unrolled)
row("there and back", lambda xp, x: x.to("cpu").exp().to(x.device), real(3), reference=np.exp)

# Segments.
_IDS = np.array([2, 0, 2, 2, 1])


def _by_segment(function):
    return lambda x, ids: np.stack([function(x[ids == segment], axis=0) for segment in range(3)])


row("segment_max", lambda xp, x, i: xp.segment_max(x, i, 3), real(5, 2), _IDS, reference=_by_segment(np.max))
row("segment_mean", lambda xp, x, i: xp.segment_mean(x, i, 3), real(5, 2), _IDS, reference=_by_segment(np.mean))
row(
    "segment_softmax",
    lambda xp, x, ids: xp.segment_softmax(x, ids, 3),
    real(5, 2),
    _IDS,
    reference=lambda x, ids: np.exp(x) / _by_segment(np.sum)(np.exp(x), ids)[ids],
)
row("bincount", lambda xp, ids, w: xp.bincount(ids, w, 4).astype(w.dtype), _IDS, real(5))


# Special functions. Loading them, and the decompositions, registers their primitives.
def _special(name, *inputs):
    function = getattr(td.special, name)
    row(name, lambda xp, *xs: function(*xs), *inputs, reference=getattr(scipy.special, name))


for _name in ("gammaln", "digamma", "erfc", "log_ndtr"):
    _special(_name, np.array([-2.4, -0.3, 0.6, 1.3, 12.0]))
_special("erfinv", real(5) / 2.2)

# Decompositions. Squares and products remove the signs that LAPACK chooses.
_solve_triangular = td.linalg.solve_triangular
row(
    "solve_triangular",
    lambda xp, a, b: _solve_triangular(a, b, lower=True),
    real(3, 3) + 4 * np.eye(3),
    real(3, 2),
    reference=lambda a, b: scipy.linalg.solve_triangular(a, b, lower=True),
)
row("eigh", lambda xp, a: xp.linalg.eigh(a, "L")[1] ** 2 * xp.linalg.eigh(a, "U")[0][:, None], real(2, 3, 3))
row("eigvalsh", lambda xp, a: xp.linalg.eigvalsh(a + a.mT), real(3, 3))
row("qr", lambda xp, a: xp.concatenate([part**2 for part in xp.linalg.qr(a)]), real(3, 2))
row("svd", lambda xp, a: xp.vstack([part**2 for part in xp.linalg.svd(a, False)]), real(3, 2))
row("pinv", lambda xp, a: xp.linalg.pinv(a), real(2, 3) + 3 * np.eye(2, 3))

# NumPy's staples. The others are in `arrays/test_staples.py`.
named("quantile", real(2, 6), q=0.3, axis=1)
named("median", np.sin(np.arange(20.0)).reshape(2, 10), axis=1)
named("convolve", real(5), real(3))
row("interp", lambda xp, x, y: xp.interp(x, [-1.5, 0, 1], y).astype(x.dtype), real(5), real(3))

# The gradient of a determinant is a primitive of its own.
row(
    "cofactors",
    lambda xp, a: ON_TENSORS.cofactors(a, td.linalg.det(a)),
    real(2, 3, 3) + 4 * np.eye(3),
    reference=lambda a: np.linalg.det(a)[:, None, None] * np.linalg.inv(a).mT,
)

DIFFERENTIABLE = [
    case for case in CASES if case.expected().dtype.kind == "f" and any(x.dtype.kind == "f" for x in case.inputs)
]
