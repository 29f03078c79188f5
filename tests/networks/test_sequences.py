"""Padded sequences, CTC, transformers, grouped queries and the key-value cache."""

import numpy as np
import pytest
import torch
import torch.nn.functional as TF
from torch.nn.utils import rnn

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.networks.oracle import both, check_transforms, choose, close, compare, compare_functions, compare_layers
from tinygrad_de import nn

RUN = pytest.mark.parametrize("run", [lambda function: function, td.jit], ids=["eager", "jit"])


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def with_lengths(layer, x, lengths, *state):
    state = state if len(state) == 2 else state[0] if state else None
    if isinstance(layer, nn.Module):
        return layer(x, state, lengths=lengths)
    output, final = layer(rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False), state)
    return rnn.pad_packed_sequence(output, layer.batch_first, total_length=x.shape[layer.batch_first])[0], final


@pytest.mark.parametrize(("kind", "steps", "depth"), [("RNN", 5, 2), ("GRU", 18, 1), ("LSTM", 5, 2)])
def test_lengths_match_pytorchs_packed_sequences(kind, steps, depth, device):
    for batch_first, given in [(True, True), (False, False)]:
        x = normal(3, steps, 2) if batch_first else normal(steps, 3, 2)
        state = normal(1 + (kind == "LSTM"), 2 * depth, 3, 4) if given else ()
        layers = both(kind, 2, 4, depth, batch_first=batch_first, bidirectional=True)
        compare_layers(*layers, x, np.array([3, steps - 1, 1]), *state, device=device, call=with_lengths)


@RUN
def test_nan_in_the_padding_changes_nothing_and_an_empty_sequence_keeps_its_state(run):
    layer, x, start = nn.GRU(2, 3, bidirectional=True).to("float64"), normal(4, 2, 2), normal(2, 2, 3)
    x[2:, 0] = x[:, 1] = np.nan

    def step(x, lengths):
        output, final = layer(x, td.Tensor(start), lengths)
        output.sum().backward()
        return output.detach(), final.detach()

    output, final = run(step)(x, np.array([2, 0]))
    alone = layer(x[:2, 0], start[:, 0])
    close(output[:2, 0], alone[0])
    close(final, np.stack([alone[1].numpy(), start[:, 1]], axis=1))
    assert not output[2:].any() and all(td.isfinite(p.grad).all() for p in layer.parameters())


def test_one_program_serves_all_lengths():
    layer, x = td.jit(nn.RNN(2, 3)), td.randn(4, 2, 2)
    with td.no_grad():
        for lengths in ([4, 1], [2, 3]):
            close(layer(x, lengths=np.array(lengths))[1], layer.__wrapped__(x, lengths=lengths)[1], 1e-6)
        assert layer.traces == 1
        with pytest.raises(IndexError, match="length 5"):
            layer(x, lengths=np.array([5, 1]))


def test_pad_sequence_matches_pytorch(device):
    for options in [(), (True, -1.0, "left")]:
        calls = [lambda *xs, f=library.pad_sequence, o=options: f(list(xs), *o) for library in (nn.utils.rnn, rnn)]
        compare(*calls, normal(2, 3), normal(4, 3), normal(0, 3), device=device)


def ctc_calls(**options):
    """PyTorch's gradient is right only behind a log_softmax."""
    return [lambda x, *rest, f=f: f.ctc_loss(f.log_softmax(x, -1), *rest, **options) for f in (F, TF)]


@pytest.mark.parametrize("seed", range(8))
def test_ctc_loss_matches_pytorch(seed, device):
    rng = np.random.default_rng(seed)
    blank, counts, steps = seed % 3, rng.integers(0, 5, size=4), rng.integers(1, 8, size=4)
    targets = (blank + rng.integers(1, 3, size=(4, 4))) % 3
    if seed % 2:
        targets = targets[np.arange(4) < counts[:, None]]
    calls = ctc_calls(blank=blank, reduction=choose(rng, "mean", "sum", "none"), zero_infinity=True)
    compare(*calls, rng.normal(size=(7, 4, 3)), targets, steps, counts, device=device)


def test_ctc_loss_of_one_sequence_and_of_a_long_batch():
    compare(*ctc_calls(reduction="none"), normal(5, 3), np.array([1, 1]), np.array(4), np.array(2))
    targets = np.random.default_rng(0).integers(1, 6, size=(2, 20))
    compare(*ctc_calls(), normal(90, 2, 6), targets, np.array([90, 61]), np.array([20, 13]))


@RUN
def test_ctc_loss_at_its_edges(run):
    x = td.log(td.Tensor([[[0.5, 0.5, 0.0]] * 4] * 2))
    targets, steps, counts = (
        np.array([[1, -100], [1, 1], [2, 7], [0, 0]]),
        np.array([2, 2, 2, 0]),
        np.array([1, 2, 1, 0]),
    )

    def loss_and_gradient(x):
        losses, pull = td.vjp(lambda x: F.ctc_loss(x, targets, steps, counts, reduction="none"), x)
        return losses, pull(td.ones(4))[0]

    losses, gradient = run(loss_and_gradient)(x)
    close(losses, [-np.log(0.75), np.inf, np.inf, 0], 1e-6)
    close(gradient[:, 0], [[-1 / 3, -2 / 3, 0]] * 2, 1e-6)
    assert not gradient[:, 1:].any()
    close(run(F.ctc_loss)(x[:, :1], np.zeros((1, 0), int), steps[:1], counts[3:]), np.log(4), 1e-6)


def test_ctc_loss_under_jit_and_its_second_derivatives():
    check_transforms(F.ctc_loss, normal(5, 2, 3), np.array([1, 1, 2, 2, 1, 1]), np.array([5, 4]), np.array([3, 3]))


def test_lengths_under_jit_and_their_second_derivatives():
    layer = nn.GRU(2, 2).to("float64")
    check_transforms(lambda x, lengths: layer(x, lengths=lengths), normal(3, 2, 2), np.array([1, 3]))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("seed", range(4))
def test_the_transformer_matches_pytorch(seed, device):
    rng = np.random.default_rng(seed)
    options = {"batch_first": seed % 2 == 1, "norm_first": seed > 1, "bias": seed != 1, "dropout": 0.0}
    batch = () if seed == 2 else (2,)
    inputs = [rng.normal(size=(*batch, n, 4) if options["batch_first"] else (n, *batch, 4)) for n in (5, 3)]
    inputs += [(rng.random(shape) < 0.4) & (np.arange(shape[-1]) > 0) for shape in [(5, 5), (3, 3), (3, 5)]]
    inputs += [(rng.random((*batch, n)) < 0.4) & (np.arange(n) > 0) for n in (5, 3, 5)]
    layers = both("Transformer", 4, 2, 2, 2, 6, activation=choose(rng, "relu", "gelu"), **options)
    compare_layers(*layers, *inputs, device=device)


def test_is_causal_equals_the_square_mask_and_dropout_acts_only_in_training():
    model, x = nn.Transformer(4, 2, 1, 1, 6, dropout=0.5), td.randn(3, 2, 4)
    mask = model.generate_square_subsequent_mask(3)
    close(mask, torch.nn.Transformer.generate_square_subsequent_mask(3))
    assert (model(x, x) != model(x, x)).any()
    close(model.eval()(x, x, mask, mask), model(x, x, src_is_causal=True, tgt_is_causal=True), 1e-6)


def test_a_transformer_layer_under_jit_and_its_second_derivatives():
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, F.tanh, num_kv_heads=1).to("float64")
    check_transforms(lambda x: layer(x, is_causal=True), normal(3, 1, 4))


@pytest.mark.parametrize("heads", [(2, 2), (1, 3), (6, 6)])
def test_grouped_queries_match_pytorch(heads, device):
    inputs = normal(2, 6, 3, 4), normal(2, heads[0], 5, 4), normal(2, heads[1], 5, 2)
    compare_functions("scaled_dot_product_attention", *inputs, device=device, is_causal=True, enable_gqa=True)
    compare_functions("scaled_dot_product_attention", *inputs, normal(6, 3, 5), device=device, enable_gqa=True)


def test_a_grouped_layer_equals_one_whose_heads_repeat():
    grouped, full, x = nn.MultiheadAttention(8, 4, num_kv_heads=2), nn.MultiheadAttention(8, 4), td.randn(3, 2, 8)
    nn.init.normal_(grouped.in_proj_bias)
    rows = np.concatenate([np.arange(8), np.arange(8, 16).reshape(4, 2).repeat(2, axis=0).ravel()])
    full.load_state_dict({name: x[rows] if "in_proj" in name else x for name, x in grouped.state_dict().items()})
    for inputs in [(x, x, x), (x, x + 1, x + 2)]:
        for found, expected in zip(grouped(*inputs), full(*inputs)):
            close(found, expected, 1e-5)


@RUN
def test_steps_through_a_cache_equal_the_whole_sequence(run):
    layer = nn.TransformerDecoderLayer(8, 4, 8, batch_first=True, num_kv_heads=2)
    decoder, x, memory = nn.TransformerDecoder(layer, 2).eval(), td.randn(2, 5, 8), td.randn(2, 3, 8)
    padding, cache = np.arange(6) < np.array([[0], [1]]), decoder.make_cache(2, 6)
    expected = decoder(x, memory, tgt_key_padding_mask=padding[:, :5], tgt_is_causal=True)

    @run
    @td.no_grad
    def step(x):
        return decoder(x, memory, tgt_key_padding_mask=padding, tgt_is_causal=True, cache=cache)

    for _ in range(2):
        close(td.concatenate([step(x[:, a:b]) for a, b in [(0, 2), (2, 3), (3, 4), (4, 5)]], 1), expected, 1e-5)
        with pytest.raises(IndexError, match="KVCache: it is full"):
            step(x[:, :2])
        with pytest.raises(ValueError, match="features"):
            decoder(x[:, :1], memory[..., :1], cache=cache)
        assert [part.length.item() for part in cache] == [5, 5]
        for part in cache:
            part.reset()
    assert getattr(step, "traces", 2) == 2 and not cache[0].state_dict()


@pytest.mark.parametrize(("compiled", "device"), [(False, "cpu"), (False, "cuda"), (True, "cpu")], indirect=["device"])
def test_gradients_reach_earlier_steps_through_a_cache(compiled, device):
    layer = nn.MultiheadAttention(4, 2).to(device, "float64")
    x, cache = td.Tensor(normal(3, 2, 4), device=device), layer.make_cache(2, 4)
    follow = td.jit(layer) if compiled else layer

    def stepwise(x):
        cache.reset()
        return td.sin(td.concatenate([follow(step, step, step, cache=cache)[0] for step in td.split(x, 3)])).sum()

    expected = td.grad(lambda x: td.sin(layer(x, x, x, is_causal=True)[0]).sum())(x)
    for _ in range(2):
        x = x.detach().copy()
        x.requires_grad = True
        stepwise(x).backward()
        close(x.grad, expected)


X = np.zeros((4, 2, 4), "float32")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.GRU(4, 2)(X, lengths=[1, 2, 3]), r"must have shape \(2,\)"),
        (lambda: nn.GRU(4, 2)(X, lengths=[1.0, 2.0]), "must be an integer"),
        (lambda: nn.utils.rnn.pack_padded_sequence, "lengths=lengths"),
        (lambda: F.ctc_loss(X, [[1]] * 4, [1] * 4, [1] * 4), "Time comes first"),
        (lambda: F.ctc_loss(X, [[1], [0]], [4, 4], [1, 1]), "is the blank"),
        (lambda: F.ctc_loss(X, [[1], [4]], [4, 4], [1, 1]), "label 4"),
        (lambda: F.ctc_loss(X, [[1], [1]], [4, 5], [1, 1]), "input_lengths, the length 5"),
        (lambda: F.ctc_loss(X, [[1], [1]], [4, 4], [1, 2]), "target_lengths, the length 2"),
        (lambda: F.ctc_loss(X, [1, 1, 1], [4, 4], [1, 1]), "add up"),
        (lambda: F.scaled_dot_product_attention(X, X[:2], X[:2]), "enable_gqa=True"),
        (lambda: nn.MultiheadAttention(4, 4, num_kv_heads=3), "must divide num_heads"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, cache=nn.KVCache(1, 2, 9, 2)), r"\(1, 2, steps, 2\)"),
        (lambda: nn.TransformerEncoderLayer(4, 2, activation="silu"), "unless it is a function"),
        (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4), 2)(X, cache=[]), "make_cache"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError, IndexError, AttributeError), match=message):
        mistake()
