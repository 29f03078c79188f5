"""A call of each public function and layer that PyTorch has too. A row's name starts with that function's."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tinygrad_de as td


class Size(NamedTuple):
    """Matrices are `rows` by `columns`, square ones have `order` rows, and images are `side` cells wide."""

    rows: int
    columns: int
    order: int
    batch: int
    channels: int
    side: int


SIZES = {"small": Size(12, 40, 16, 2, 8, 8), "large": Size(500, 1000, 400, 16, 32, 32)}


class Operation(NamedTuple):
    """`ours(td, *tensors)` and `theirs(torch, *tensors)` give the same values, unless they are `random`.

    If there is a `layer`, which makes one from a library's `nn`, they are given that in place of the library.
    """

    name: str
    ours: Callable
    theirs: Callable
    arrays: tuple
    layer: Callable | None = None
    random: bool = False


def _find(library, name):
    return operator.attrgetter(name.replace("F.", "nn.functional."))(library)


def _row(name, function, *arrays, theirs=None, random=False):
    return Operation(name, function, theirs or function, arrays, random=random)


def _call(name, *arguments, theirs=None, random=False, **options):
    """The function of that name. `theirs` is PyTorch's name for it, or its whole call."""
    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    blanks = [... if isinstance(x, np.ndarray) else x for x in arguments]  # `jit` would compare arrays on each call.

    def calling(path):
        def function(library, *tensors):
            given = iter(tensors)
            return _find(library, path)(*[next(given) if x is ... else x for x in blanks], **options)

        return function

    path = name.split()[0]
    peer = theirs if callable(theirs) else calling(theirs or path)
    return _row(name, calling(path), *arrays, theirs=peer, random=random)


def _layer(name, arguments, *arrays, random=False, **options):
    def forward(layer, *tensors):
        return layer(*tensors)

    kind = name.split()[0].removeprefix("nn.")
    return Operation(name, forward, forward, arrays, lambda nn: getattr(nn, kind)(*arguments, **options), random)


@functools.lru_cache(maxsize=32)
def _normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _unit(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.05, 0.95, shape).astype(np.float32)


def _integers(high, *shape, seed=0):
    return np.random.default_rng(seed).integers(high, size=shape)


def _definite(*shape):
    x = _normal(*shape, shape[-1])
    return x @ x.mT / shape[-1] + np.eye(shape[-1], dtype=np.float32)


def _elementwise(size):
    shape = size.rows, size.columns
    x, y, unit, whole = _normal(*shape), _normal(*shape, seed=1), _unit(*shape), _integers(30, *shape)
    names = """abs arcsinh arctan ceil cos cosh deg2rad erf exp exp2 expm1 floor isfinite isinf isnan nan_to_num
        negative positive rad2deg reciprocal relu round sigmoid sign sin sinc sinh square tan tanh trunc special.erfc
        special.log_ndtr special.ndtr"""
    yield from (_call(name, x) for name in names.split())
    names = """arccos arcsin arctanh log log10 log1p log2 sqrt special.digamma special.erfinv special.gammaln
        special.logit"""
    yield from (_call(name, unit) for name in names.split())
    names = """add arctan2 copysign divide fmax fmin fmod greater greater_equal hypot isclose less
        less_equal logaddexp maximum minimum multiply not_equal remainder subtract"""
    yield from (_call(name, x, y) for name in names.split())
    yield from (_call(name, x > 0, y > 0) for name in ("logical_and", "logical_or", "logical_xor"))
    yield from (_call(name, whole, whole[::-1].copy()) for name in ("bitwise_and", "bitwise_or", "bitwise_xor"))
    yield from (_call(name, whole, 3, theirs=f"bitwise_{name}") for name in ("left_shift", "right_shift"))
    yield _row("floor_divide", lambda xp, x, y: xp.floor_divide(x.detach(), y.detach()), x, y)
    yield _call("arccosh", unit + 1)
    yield _call("logical_not", x > 0)
    yield _call("invert", whole, theirs="bitwise_not")
    yield _call("rint", x, theirs="round")
    yield _call("equal", x, y, theirs="eq")
    yield _call("power", unit, y, theirs="pow")
    yield _call("special.xlogy", x, unit)
    yield _call("where", x > 0, x, y)
    yield _call("clip", x, -1, 1)
    yield _call("allclose", x, x, theirs=lambda torch, a, b: torch.tensor(torch.allclose(a, b)))
    yield _call("astype", x, "float64", theirs=lambda torch, x: x.double())
    yield _call("copy", x, theirs="clone")


def _reductions(size):
    shape = size.rows, size.columns
    x, whole, near_one = _normal(*shape), _integers(size.columns, *shape), 1 + _normal(*shape) / 100
    holed, ids = np.where(x > 2, np.nan, x), _integers(size.rows // 4, size.rows)
    for label, axis in (("of rows", 1), ("of columns", 0)):
        yield from (_call(f"{name} {label}", x, axis) for name in ("sum", "mean", "argmax", "cumsum", "logsumexp"))
        yield from (_call(f"{name} {label}", near_one, axis) for name in ("prod", "cumprod"))
        yield _call(f"max {label}", x, axis, theirs="amax")
        yield _row(f"var {label}", lambda xp, x, axis=axis: xp.var(x, axis, **_sample(xp)), x)
        yield _call(f"any {label}", x > 3, axis)
    yield from (_call(name, x) for name in ("sum", "mean", "max", "argmax"))
    yield _call("cumsum of a vector", x.ravel(), 0)
    yield _call("min", x, 1, theirs="amin")
    yield _call("argmin", x, 1)
    yield _row("std", lambda xp, x: xp.std(x, 1, **_sample(xp)), x)
    yield _call("all", x < 3, 1)
    yield _call("count_nonzero", whole, 1)
    yield from (_call(name, holed, 1) for name in ("nansum", "nanmean"))
    yield _call("trapezoid", x)
    yield _call("diff", x)
    yield _call("cov", x[: size.rows // 4])
    yield _call("corrcoef", x[: size.rows // 4])
    yield _call("sort", x)
    yield _call("argsort", x, theirs=lambda torch, x: x.argsort(stable=True))
    yield _call("topk", x, 10)
    yield _call("quantile", x, 0.3, 1)
    yield _call("quantile of a vector", x.ravel(), 0.3)
    yield _call("nanquantile", holed, 0.3, 1)
    yield _call("median", x[:, 1:].copy(), 1)
    yield _call("nanmedian", x[:, 1:].copy(), 1)
    yield _row("histogram", lambda xp, x: xp.histogram(x.detach(), 50)[0] * 1.0, x)
    yield _call("searchsorted", np.sort(x[0]), x)
    yield _call("bincount", whole.ravel(), minlength=size.columns)
    yield _call("isin", whole, whole[0, : size.columns // 4])
    yield _call("unique", whole)
    yield _call("argwhere", x > 1)
    yield _call("nonzero", x > 1, theirs=lambda torch, x: x.nonzero(as_tuple=True))
    yield from _segments(x, ids, size.rows // 4)


def _sample(library):
    """The keyword for a sample's variance, which is PyTorch's default."""
    return {"ddof": 1} if library is td else {}


def _segments(x, ids, count):
    def reduced(x, ids, how):
        start = x.new_full((count, x.shape[1]), -np.inf if how == "amax" else 0)
        return start.scatter_reduce(0, ids[:, None].expand_as(x), x, how, include_self=False)

    def total(torch, x, ids):
        return x.new_zeros(count, x.shape[1]).index_add(0, ids, x)

    def softmax(torch, x, ids):
        exponentials = (x - reduced(x.detach(), ids, "amax")[ids]).exp()
        return exponentials / total(torch, exponentials, ids)[ids]

    yield _call("segment_sum", x, ids, count, theirs=total)
    yield _call("segment_max", x, ids, count, theirs=lambda torch, x, ids: reduced(x, ids, "amax"))
    yield _call("segment_mean", x, ids, count, theirs=lambda torch, x, ids: reduced(x, ids, "mean"))
    yield _call("segment_softmax", x, ids, count, theirs=softmax)


def _movement(size):
    shape = size.rows, size.columns
    x, y, places = _normal(*shape), _normal(*shape, seed=1), _integers(size.columns, *shape)
    cube, row = x.reshape(size.rows, 4, -1), x[0]
    names = "atleast_1d atleast_2d atleast_3d diagonal fliplr flipud ravel rot90 trace tril triu"
    yield from (_call(name, x) for name in names.split())
    for name in ("column_stack", "concatenate", "dstack", "hstack", "stack", "vstack"):
        yield _row(name, lambda xp, *parts, name=name: getattr(xp, name)(parts), x, y)
    yield from (_call(name, cube, 2) for name in ("dsplit", "hsplit", "vsplit"))
    yield from (_call(name, x, 2, theirs="tensor_split") for name in ("split", "array_split"))
    yield _call("unstack", cube, 1, theirs="unbind")
    yield _call("reshape", x, (4, -1))
    yield _call("transpose", cube, (2, 0, 1), theirs="permute")
    yield _call("swapaxes", cube, 0, 1)
    yield _call("moveaxis", cube, 0, -1)
    yield _call("matrix_transpose", x, theirs="t")
    yield _call("expand_dims", x, 1, theirs="unsqueeze")
    yield _call("squeeze", x[None])
    yield _call("broadcast_to", row, shape)
    yield _call("broadcast_arrays", row, x, theirs="broadcast_tensors")
    yield _call("flip", x, (0, 1))
    yield _call("roll", x, 3, 1)
    yield _call("tile", x, (2, 1))
    yield _call("repeat", x, 2, 1, theirs="repeat_interleave")
    yield _call("diag", row)
    yield _call("meshgrid", row, x[:, 0].copy(), indexing="ij")
    yield _call("pad", x, 2, theirs=lambda torch, x: torch.nn.functional.pad(x, (2, 2, 2, 2)))
    yield _call("take", x, places)
    yield _call("take_along_axis", x, places, 1, theirs="take_along_dim")
    yield _call("windows", x, 3, 2, theirs=lambda torch, x: x.unfold(1, 3, 2))
    yield _row("indexing by rows", lambda xp, x, rows: x[rows], x, _integers(size.rows, size.rows))
    yield _row("indexing by a mask", lambda xp, x, y: x[y > 0], x, y)


def _creation(size):
    shape, count = (size.rows, size.columns), size.rows * size.columns
    x, unit = _normal(*shape), _unit(*shape)
    yield from (_call(name, shape) for name in ("zeros", "ones"))
    yield from (_call(name, x) for name in ("zeros_like", "ones_like"))
    yield _call("full", shape, 1.5)
    yield _call("full_like", x, 1.5)
    yield _call("eye", *shape)
    yield _call("arange", count)
    yield _call("linspace", 0, 1, count)
    yield from (_call(name, shape, random=True) for name in ("rand", "randn"))
    yield _call("uniform", -1, 1, shape, theirs=lambda torch: torch.empty(shape).uniform_(-1, 1), random=True)
    yield _call("normal", 1, 2, shape, random=True)
    yield _call("randint", 0, 100, shape, random=True)
    yield _row("bernoulli", lambda xp, p: xp.bernoulli(p.detach()), unit, random=True)
    yield _call("permutation", count, theirs="randperm", random=True)
    yield _call("categorical", x, theirs=lambda torch, x: x.softmax(1).multinomial(1)[:, 0], random=True)
    yield _row(
        "choice",
        lambda xp, p: xp.choice(len(p), count, p=p.detach()),
        unit[0] / unit[0].sum(),
        theirs=lambda torch, p: p.multinomial(count, True),
        random=True,
    )


def _linear_algebra(size):
    order, count = size.order, size.rows * size.columns
    x, square, tall = _normal(size.rows, size.columns), _normal(order, order), _normal(2 * order, order // 2)
    yield from (_call(name, square, square.T.copy()) for name in ("matmul", "inner"))
    yield _call("dot", x.ravel(), x.ravel())
    yield _call("outer", x[0], x[:, 0].copy())
    yield _call("tensordot", square, square, 1)
    yield _call("einsum", "bij,bkj->bik", *_normal(2, size.batch, order // 4, order // 4))
    yield _call("kron", x[:5].copy(), x[:, :10].reshape(10, -1)[:, : order // 16].copy())
    yield _call("cross", *_normal(2, count // 3, 3), theirs="linalg.cross")
    yield _call("linalg.matrix_power", square / order**0.5, 3)
    yield from (_call(f"linalg.{name}", x) for name in ("norm", "vector_norm", "matrix_norm"))
    yield from (_call(f"linalg.norm {power} of rows", x, power, 1) for power in (1, 2, 3, np.inf))
    for label, shape in (("", (order,)), (" of a stack", (count // 50, 4))):
        a, b = _definite(*shape), _normal(*shape, 3)
        lower, near_identity = np.linalg.cholesky(a), np.eye(shape[-1], dtype=np.float32) + a / shape[-1]
        yield _call(f"linalg.solve{label}", a, b)
        yield from (_call(f"linalg.{name}{label}", a) for name in ("inv", "cholesky", "eigvalsh", "svdvals"))
        yield _call(f"linalg.det{label}", near_identity)
        yield _row(f"linalg.slogdet{label}", lambda xp, a: xp.linalg.slogdet(a)[1], a)
        yield _row(f"linalg.eigh{label}", lambda xp, a: xp.linalg.eigh(a)[1] ** 2, a)
        yield _call(
            f"linalg.solve_triangular{label}",
            *(lower, b, 0, True),
            theirs=lambda torch, a, b: torch.linalg.solve_triangular(a, b, upper=False),
        )
        yield _row(
            f"linalg.cho_solve{label}",
            lambda xp, a, b: xp.linalg.cho_solve((a, True), b),
            *(lower, b),
            theirs=lambda torch, a, b: torch.cholesky_solve(b, a),
        )
    yield _row("linalg.qr", lambda xp, a: xp.linalg.qr(a)[0] ** 2, tall)
    yield _row("linalg.svd", lambda xp, a: xp.linalg.svd(a, False)[0] ** 2, tall)
    yield _row("linalg.lstsq", lambda xp, a, b: xp.linalg.lstsq(a, b)[0], tall, _normal(2 * order, 1))
    yield _row(
        "linalg.lstsq without gradients",
        lambda xp, a, b: xp.linalg.lstsq(a.detach(), b.detach())[0],
        *(tall, _normal(2 * order, 1)),
    )
    yield from (_call(f"linalg.{name}", tall) for name in ("pinv", "cond", "matrix_rank"))


def _distributions(size):
    """Each makes a draw, and takes its density."""
    shape = size.rows // 4, size.columns
    x, unit = _normal(*shape), _unit(*shape)

    def drawing(name, make, *arrays):
        def function(library, *tensors):
            distribution = make(library.distributions, *tensors)
            return distribution.log_prob(distribution.rsample() if distribution.has_rsample else distribution.sample())

        return _row(f"distributions.{name}", function, *arrays, random=True)

    for name, *arrays in [
        ("Bernoulli", unit),
        ("Beta", unit * 5, unit * 3),
        ("Categorical", unit.reshape(-1, 10)),
        ("Dirichlet", unit.reshape(-1, 10) * 5),
        ("Exponential", unit),
        ("Gamma", unit * 5, unit),
        ("Laplace", x, unit),
        ("MultivariateNormal", _normal(size.rows, size.channels), _definite(size.channels)),
        ("Normal", x, unit),
        ("Poisson", unit * 20),
        ("StudentT", unit * 5 + 1),
        ("Uniform", -unit, unit),
    ]:
        yield drawing(name, lambda kinds, *tensors, name=name: getattr(kinds, name)(*tensors), *arrays)
    yield drawing("Independent", lambda kinds, *xs: kinds.Independent(kinds.Normal(*xs), 1), x, unit)
    yield drawing(
        "MixtureSameFamily",
        lambda kinds, x, unit: kinds.MixtureSameFamily(kinds.Categorical(unit), kinds.Normal(x, unit)),
        *(x.reshape(-1, 10), unit.reshape(-1, 10)),
    )
    yield _row(
        "distributions.kl_divergence",
        lambda xp, x, s: xp.distributions.kl_divergence(
            xp.distributions.Normal(x, s), xp.distributions.Normal(s, s * 2)
        ),
        *(x, unit),
    )


def _activations_and_losses(size):
    shape = size.rows, size.columns
    x, y, z = _normal(3, *shape)
    unit, labels, signs = _unit(*shape), _integers(size.columns, size.rows), _integers(2, *shape) * 2 - 1
    names = """celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish normalize relu6
        selu silu softplus softshrink softsign tanhshrink"""
    yield from (_call(f"F.{name}", x) for name in names.split())
    yield from (_call(f"F.{name}", x, -1) for name in ("softmax", "log_softmax"))
    yield from (_call(f"F.{name}", x, shape[1:]) for name in ("layer_norm", "rms_norm"))
    yield from (_call(f"F.{name}", x, random=True) for name in ("dropout", "gumbel_softmax"))
    yield _call("F.threshold", x, 0.5, 2.0)
    yield _call("F.prelu", x, unit[0])
    yield _call("F.one_hot", labels, size.columns)
    yield _call("F.embedding", _integers(size.rows, size.rows), x)
    names = "cosine_similarity huber_loss l1_loss mse_loss pairwise_distance smooth_l1_loss"
    yield from (_call(f"F.{name}", x, y) for name in names.split())
    names = "binary_cross_entropy_with_logits kl_div multilabel_soft_margin_loss poisson_nll_loss"
    yield from (_call(f"F.{name}", x, unit) for name in names.split())
    yield from (_call(f"F.{name}", x, labels) for name in ("cross_entropy", "multi_margin_loss", "nll_loss"))
    yield from (_call(f"F.{name}", x, y, z) for name in ("triplet_margin_loss", "triplet_margin_with_distance_loss"))
    yield _row("F.soft_margin_loss", lambda xp, x, y: xp.nn.functional.soft_margin_loss(x, y.detach().sign()), x, y)
    yield _call("F.binary_cross_entropy", unit, _unit(*shape, seed=1))
    yield _call("F.hinge_embedding_loss", x, signs)
    yield _call("F.margin_ranking_loss", x, y, signs)
    yield _call("F.cosine_embedding_loss", x, y, signs[:, 0].copy())
    yield _call("F.gaussian_nll_loss", x, y, unit)
    steps, letters = 5 * size.side, size.side
    lengths = np.full(size.batch, steps), letters - _integers(letters // 2, size.batch)
    yield _call("F.ctc_loss", _normal(steps, size.batch, 30), 1 + _integers(29, size.batch, letters), *lengths)
    first, second = _normal(2, size.rows, 4 * size.channels)
    yield from (_call(f"cdist {power}", first, second, power) for power in (1, 2))
    yield _call("F.bilinear", first, second, _normal(8, first.shape[1], first.shape[1]))
    yield _call("F.linear", x, y[: size.rows // 2], x[0, : size.rows // 2])


def _spatial(size):
    batch, channels, side = size.batch, size.channels, size.side
    for rank, sides in enumerate([(side * side,), (side, side), (4, side // 2, side // 2)], 1):
        x, weight = _normal(batch, channels, *sides), _normal(channels, channels, *[3] * rank) / 10
        yield from (_call(f"F.{name}{rank}d", x, weight) for name in ("conv", "conv_transpose"))
        yield from (_call(f"F.{name}_pool{rank}d", x, 2) for name in ("max", "avg"))
        yield from (_call(f"F.adaptive_{name}_pool{rank}d", x, 3) for name in ("max", "avg"))
        yield _call(f"F.dropout{rank}d", x, random=True)
        yield _row(f"F.max_unpool{rank}d after pooling", functools.partial(_unpooled, rank), x)
        yield from (_layer(f"nn.{name}Norm{rank}d", [channels], x, affine=True) for name in ("Batch", "Instance"))
        yield from (
            _layer(f"nn.{name}Pad{rank}d", [2], x) for name in ("Circular", "Reflection", "Replication", "Zero")
        )
        yield _layer(f"nn.ConstantPad{rank}d", [2, 1.5], x)
    image, grid = _normal(batch, channels, side, side), _normal(batch, side, side, 2) / 2
    yield from (_call(f"F.{name}_pool2d with overlap", image, 3, 2, 1) for name in ("max", "avg"))
    yield _call("F.conv2d by channel", image, _normal(channels, 1, 3, 3), groups=channels)
    yield _call("F.conv_transpose2d with a stride", image, _normal(channels, 8, 4, 4), stride=2)
    yield _call("F.batch_norm", image, None, None, training=True)
    yield _call("F.instance_norm", image)
    yield _call("F.group_norm", image, 4)
    yield _call("F.local_response_norm", image, 5)
    yield _call("F.pad", image, (2, 1, 0, 3))
    yield from (_call(f"F.{name}", image, 2) for name in ("pixel_shuffle", "pixel_unshuffle"))
    yield from (_call(f"F.interpolate {mode}", image, None, 2, mode) for mode in ("nearest", "bilinear", "bicubic"))
    yield _call("F.unfold", image[:, :8].copy(), 3, padding=1)
    yield _call("F.fold", _normal(batch, 72, side * side), side, 3, padding=1)
    yield _call("F.grid_sample", image, grid)
    yield _call("F.grid_sample of 3 channels", _normal(batch, 3, side, side), grid)
    yield _call("F.affine_grid", _normal(batch, 2, 3), (batch, 3, 4 * side, 4 * side))
    yield _layer("nn.Flatten", [], image)
    yield _layer("nn.Unflatten", [1, (2, channels // 2)], image)


def _unpooled(rank, library, x):
    pooled = _find(library, f"F.max_pool{rank}d")(x, 2, return_indices=True)
    return _find(library, f"F.max_unpool{rank}d")(*pooled, 2)


def _sequences(size):
    width, heads = 4 * size.channels, _normal(3, size.batch // 2, 8, 4 * size.side, size.channels)
    x, memory = _normal(2, size.side, size.batch, width)
    block = width, 4, 2 * width, 0.0
    yield _call("F.scaled_dot_product_attention", *heads)
    yield _call(
        "F.scaled_dot_product_attention with grouped queries",
        *(heads[0], *heads[1:, :, :2].copy()),
        is_causal=True,
        enable_gqa=True,
    )
    for name in ("RNN", "GRU", "LSTM"):
        yield _layer(f"nn.{name}", [width, width], x)
        yield _layer(f"nn.{name}Cell", [width, width], x.reshape(-1, width))
    yield _layer("nn.LSTM with lengths", [width, width], x, size.side - _integers(4, size.batch))._replace(
        ours=lambda lstm, x, lengths: lstm(x, lengths=lengths)[1][0], theirs=_packed
    )
    yield _layer("nn.MultiheadAttention", [width, 4], x, memory, memory)
    yield _layer("nn.TransformerEncoderLayer", block, x)
    yield _layer("nn.TransformerDecoderLayer", block, x, memory)
    yield _layer("nn.Transformer", [width, 4, 1, 1, 2 * width, 0.0], x, memory)
    for name in ("weight_norm", "spectral_norm"):
        yield _layer(f"nn.utils.{name}", [], x[0], random=True)._replace(
            layer=lambda nn, name=name: getattr(nn.utils.parametrizations, name)(nn.Linear(width, size.columns))
        )


def _packed(lstm, x, lengths):
    from torch.nn.utils.rnn import pack_padded_sequence

    return lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0]


def operations(size):
    families = _elementwise, _reductions, _movement, _creation, _linear_algebra, _distributions
    for family in (*families, _activations_and_losses, _spatial, _sequences):
        yield from family(size)
