"""Activations, pooling, resizing, normalisation, embeddings, recurrence and attention, against PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.nn.functional as TF

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.networks.oracle import both, choose, close, compare, compare_layers, sizes
from tinygrad_de import nn

RANKS = pytest.mark.parametrize("rank", [1, 2, 3])

PLAIN = ["ReLU", "Sigmoid", "Tanh", "ReLU6", "SELU", "SiLU", "Mish", "LogSigmoid", "Softsign", "Hardswish", "GELU"]


@pytest.mark.parametrize(
    "layer",
    [
        *[(name,) for name in [*PLAIN, "PReLU", "Softplus", "Identity", "Flatten"]],
        ("LeakyReLU", 0.2), ("ELU", 0.7), ("CELU", 0.5), ("GELU", "tanh"), ("Softplus", 2.0, 5.0), ("PReLU", 4),
        ("Hardtanh", -2.0, 0.5), ("GLU", 1), ("Softmax", 0), ("Softmax", -1), ("LogSoftmax", 1), ("Flatten", 0, 1),
        ("Unflatten", 1, (2, -1)), ("LayerNorm", 5), ("LayerNorm", [4, 5], 0.1, True, False), ("RMSNorm", 5),
        ("LayerNorm", 5, 1e-5, False), ("RMSNorm", (4, 5), 0.1), ("GroupNorm", 2, 4), ("GroupNorm", 4, 4, 0.1, False),
        ("Hardshrink",), ("Hardshrink", 2.0), ("Softshrink", 1.5), ("Tanhshrink",), ("Threshold", 0.0, -2.0),
    ],
    ids=str,
)  # fmt: skip
def test_simple_layers_match_pytorch(layer, device):
    x = 3 * np.random.default_rng(0).normal(size=(3, 4, 5))
    x[0, 0, 0] = 0
    compare_layers(*both(*layer), x, device=device)


def test_hardsigmoid_has_slope_one_sixth_between_its_kinks():
    x = td.Tensor([-4, -3, 0, 1.5, 3], dtype="float64", requires_grad=True)
    y = nn.Hardsigmoid()(x)
    y.sum().backward()
    close(y, [0, 0, 0.5, 0.75, 1])
    close(x.grad, [0, 0, 1 / 6, 1 / 6, 0])


def test_normalize_and_pad_match_pytorch(device):
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    compare(lambda x: F.normalize(x, 3, 2), lambda x: TF.normalize(x, 3, 2), x, device=device)
    for options in [((1, 2), "constant", 3), ((2, -1, -1, 1),), ((1, 2, 3, 0), "reflect"), ((1, 2, 0, 1), "circular")]:
        compare(lambda x, o=options: F.pad(x, *o), lambda x, o=options: TF.pad(x, *o), x, device=device)


@RANKS
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_pooling_matches_pytorch(kind, rank, device):
    rng = np.random.default_rng(rank)
    for _ in range(25):
        kernel = sizes(rng, rank, 1, 4)
        options = {"stride": choose(rng, None, sizes(rng, rank, 1, 3)), "ceil_mode": choose(rng, True, False)}
        options["padding"] = tuple(int(rng.integers(k // 2 + 1)) for k in kernel)
        if kind == "Max":
            options["dilation"] = sizes(rng, rank, 1, 2)
        else:
            options["count_include_pad"] = choose(rng, True, False)
            options |= choose(rng, {}, {}, {"divisor_override": 3}) if rank > 1 else {}
        x = rng.normal(size=(*choose(rng, (), (2,)), 2, *sizes(rng, rank, 7, 9)))
        compare_layers(*both(f"{kind}Pool{rank}d", kernel, **options), x, device=device)


@RANKS
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_adaptive_pooling_matches_pytorch(kind, rank, device):
    rng = np.random.default_rng(rank)
    for _ in range(10):
        wanted = (*sizes(rng, 1, 1, 5), *[choose(rng, None, 1, 2, 3) for _ in range(rank - 1)])
        x = rng.normal(size=(2, 2, *sizes(rng, rank, 2, 8)))
        compare_layers(*both(f"Adaptive{kind}Pool{rank}d", wanted), x, device=device)


@pytest.mark.parametrize(
    ("mode", "rank"),
    [("nearest", 1), ("nearest", 3), ("nearest-exact", 2), ("area", 2), ("linear", 1), ("bilinear", 2), ("bicubic", 2),
     ("trilinear", 3)],
)  # fmt: skip
def test_upsampling_matches_pytorch(mode, rank, device):
    rng = np.random.default_rng(rank)
    for _ in range(10):
        options = choose(rng, {"size": sizes(rng, rank, 1, 9)}, {"scale_factor": choose(rng, 2, 3, 1.5, 0.75)})
        if "linear" in mode or "cubic" in mode:
            options["align_corners"] = choose(rng, True, False)
        x = rng.normal(size=(2, 2, *sizes(rng, rank, 2, 6)))
        compare_layers(*both("Upsample", mode=mode, **options), x, device=device)


@pytest.mark.parametrize(("rank", "size"), [(1, ()), (1, (3,)), (2, (3, 2)), (3, (2, 1, 2))])
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_batch_norm_matches_pytorch_in_training_and_after(rank, size, options, device):
    rng, layers = np.random.default_rng(0), both(f"BatchNorm{rank}d", 3, **options)
    for training in (True, True, False):
        for layer in layers:
            layer.train(training).zero_grad()
        compare_layers(*layers, 2 + rng.normal(size=(4, 3, *size)), device=device)


@pytest.mark.parametrize("padding_idx", [None, 1, -1])
def test_embedding_matches_pytorch(padding_idx, device):
    compare_layers(*both("Embedding", 4, 3, padding_idx), np.array([[1, 1, 3], [0, 3, 1]]), device=device)


def test_a_padding_row_starts_at_zero_and_a_pretrained_table_is_frozen():
    assert not nn.Embedding(3, 2, padding_idx=1)([1]).numpy().any()
    table = nn.Embedding.from_pretrained([[1.0], [2.0]])
    assert table([1]).tolist() == [[2]] and not table.weight.requires_grad
    assert F.one_hot([2, 0], 3).tolist() == [[0, 0, 1], [1, 0, 0]]


def with_state(layer, x, *state):
    return layer(x, state if len(state) == 2 else state[0] if state else None)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_match_pytorch(kind, device):
    rng = np.random.default_rng(0)
    for _ in range(8):
        options = {name: choose(rng, True, False) for name in ("bias", "batch_first", "bidirectional")}
        options |= {"nonlinearity": choose(rng, "tanh", "relu")} if kind == "RNN" else {}
        depth, batch = choose(rng, 1, 2), choose(rng, (), (2,), (2,))
        x = rng.normal(size=(*batch, 4, 3) if options["batch_first"] else (4, *batch, 3))
        parts = choose(rng, 0, 1 + (kind == "LSTM"))
        state = rng.normal(size=(parts, depth * (1 + options["bidirectional"]), *batch, 5))
        compare_layers(*both(kind, 3, 5, depth, **options), x, *state, device=device, call=with_state)


@pytest.mark.parametrize(
    ("kind", "batch", "options"),
    [("RNN", (), {"bias": False}), ("GRU", (2,), {}), ("LSTM", (2,), {"bidirectional": True})],
)
def test_long_sequences_match_pytorch(kind, batch, options):
    rng = np.random.default_rng(0)
    state = rng.normal(size=(1 + (kind == "LSTM"), 1 + ("bidirectional" in options), *batch, 5))
    compare_layers(*both(kind, 3, 5, **options), rng.normal(size=(20, *batch, 3)), *state, call=with_state)


def test_a_long_sequence_has_second_derivatives_and_can_be_run_by_threads():
    layer, inputs = nn.GRU(2, 3).to("float64"), list(np.random.default_rng(0).normal(size=(8, 300, 4, 2)))
    curvature = td.grad(lambda x: (td.grad(lambda x: layer(x)[0].sum())(x) ** 2).sum())
    close(curvature(inputs[0][:20]), td.jit(curvature)(inputs[0][:20]))
    with ThreadPoolExecutor(4) as pool:
        for found, x in zip(list(pool.map(lambda x: layer(x)[0], inputs)), inputs):
            close(found, layer(x)[0], 0)


def test_batch_norm_of_a_large_input_in_eval_mode_matches_pytorch():
    ours, theirs = both("BatchNorm1d", 4)
    compare_layers(ours.eval(), theirs.eval(), np.random.default_rng(0).normal(size=(8, 4, 1024)))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize(("batch", "given"), [((2,), True), ((2,), False), ((), True)])
def test_cells_match_pytorch(kind, batch, given, device):
    rng = np.random.default_rng(0)
    state = rng.normal(size=(given * (1 + (kind == "LSTM")), *batch, 5))
    compare_layers(*both(f"{kind}Cell", 3, 5), rng.normal(size=(*batch, 3)), *state, device=device, call=with_state)


def test_dropout_between_recurrent_layers_acts_only_in_training():
    layer, x = nn.GRU(2, 3, 2, dropout=0.5), td.ones((4, 2, 2))
    assert (layer(x)[0] != layer(x)[0]).any()
    close(layer.eval()(x)[0], layer(x)[0])


@pytest.mark.parametrize("seed", range(16))
def test_multihead_attention_matches_pytorch(seed, device):
    rng = np.random.default_rng(seed)
    options = {"bias": choose(rng, True, False), "batch_first": choose(rng, True, False)}
    options |= choose(rng, {}, {"kdim": 5, "vdim": 7})
    batch, average = choose(rng, (), (3,), (3,)), choose(rng, True, False)
    shapes = [(2, 6), (4, options.get("kdim", 6)), (4, options.get("vdim", 6))]
    inputs = [rng.normal(size=(*batch, n, e) if options["batch_first"] else (n, *batch, e)) for n, e in shapes]
    masks = [rng.normal(size=shape) for shape in ((*batch, 4), choose(rng, (2, 4), (6 if batch else 2, 2, 4)))]
    if seed % 2:
        masks = [(mask > 0.5) & (np.arange(4) > 0) for mask in masks]

    def call(layer, query, key, value, padding, mask):
        return layer(query, key, value, padding, attn_mask=mask, average_attn_weights=average)

    compare_layers(*both("MultiheadAttention", 6, 2, **options), *inputs, *masks, device=device, call=call)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3}])
def test_dot_product_attention_matches_pytorch(options, device):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(2, 3, *shape)) for shape in ((4, 5), (6, 5), (6, 2))]
    if not options:
        inputs.append(np.tril(np.ones((4, 6), bool), -1))  # The first query may attend to nothing.
    functions = [lambda *xs, f=library.scaled_dot_product_attention: f(*xs, **options) for library in (F, TF)]
    compare(*functions, *inputs, device=device)


def test_causal_attention_ignores_the_future():
    layer, x = nn.MultiheadAttention(4, 2), td.randn(5, 1, 4, requires_grad=True)
    output, weights = layer(x, x, x, is_causal=True, need_weights=False)
    output[2].sum().backward()
    assert weights is None and x.grad[:3].all() and not x.grad[3:].any()


def test_dropout_keeps_the_mean_and_passes_gradients_where_it_keeps(device):
    layer, x = nn.Dropout(0.25), td.ones(20_000, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    close(np.unique(y.numpy()), [0, 4 / 3], 1e-6)
    assert abs(y.mean().item() - 1) < 0.02
    close(x.grad, y)
    close(layer.eval()(x), x)


@RANKS
def test_channel_dropout_drops_whole_channels(rank, device):
    y = getattr(nn, f"Dropout{rank}d")()(td.ones((8, 8) + (3,) * rank, device=device)).numpy().reshape(64, -1)
    assert (y == y[:, :1]).all() and set(y[:, 0]) == {0, 2}


X = np.zeros((2, 3, 4), "float32")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Dropout(1.5), "p must be from 0 to 1"),
        (lambda: F.max_pool1d(X, 5), "smaller kernel"),
        (lambda: F.max_pool1d(X, 2, padding=2), "only padding"),
        (lambda: F.adaptive_avg_pool1d(X, 0), "output_size must be at least 1"),
        (lambda: F.interpolate(X), "either size or scale_factor"),
        (lambda: F.interpolate(X, 2, mode="bilinear"), "2 spatial axes"),
        (lambda: F.softmax(X, 3), "softmax: axis 3"),
        (lambda: F.glu(X, 1), "even size"),
        (lambda: F.pad(X, (1, 2, 3)), "a pair for each"),
        (lambda: nn.BatchNorm2d(3)(X), "4 axes"),
        (lambda: nn.BatchNorm1d(4)(X), "4 channels"),
        (lambda: nn.LayerNorm(3)(X), r"end in normalized_shape \(3,\)"),
        (lambda: nn.GroupNorm(2, 3), "must divide"),
        (lambda: nn.Embedding(3, 2)(X), "must be an integer"),
        (lambda: nn.LSTM(5, 2)(X), r"\(length, batch, 5\)"),
        (lambda: nn.LSTM(4, 2)(X, X), r"pair \(h, c\)"),
        (lambda: nn.GRU(4, 2)(X, X), r"must have shape \(1, 3, 2\)"),
        (lambda: nn.GRU(4, 2)(X[:0]), "empty"),
        (lambda: nn.MultiheadAttention(4, 3), "must divide"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X[:1]), "one length for key and value"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, attn_mask=np.zeros((3, 3))), r"must have shape \(2, 2\)"),
        (lambda: F.scaled_dot_product_attention(X, X, X, np.ones((3, 3), int)), "bool or floating"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
