"""Each rewrite, on random shapes, against NumPy."""

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.compiler.programs import plan_of, run_natively, trace
from tinygrad_de.compiler import convolutions, workspace
from tinygrad_de.engine.modes import observing
from tinygrad_de.nn.functional import attention


def with_gradients(function):
    def everything(*arrays):
        leaves = [td.Tensor(x, requires_grad=True) for x in arrays]
        y = function(*leaves)
        td.sin(y).sum().backward()
        return [y.detach(), *[x.grad for x in leaves]]

    return everything


def assert_matches_numpy(function, arrays, tolerance=2e-5):
    """Returns the names of the rewritten program's primitives."""
    with observing(lambda op, inputs, attributes, proceed: proceed(*inputs)):
        expected = with_gradients(function)(*[x.astype(float) for x in arrays])
    for found, wanted in zip(run_natively(with_gradients(function), arrays), expected, strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), rtol=0, atol=tolerance * np.abs(wanted.numpy()).max())
    return {step.op.name for step in convolutions.prepare(trace(with_gradients(function), arrays)[0])[0].steps}


def normal(random, *shape, scale=1):
    return (random.normal(size=shape) * scale).astype(np.float32)


@pytest.mark.parametrize("seed", range(12))
def test_overlapping_additions_become_a_convolution(seed):
    random = np.random.default_rng(seed)
    rank, groups = 1 + seed % 3, int(random.choice([1, 1, 2, 4]))
    taps, dilation = random.integers(1, 4, rank), int(random.integers(1, 3)) if rank == 1 else 1
    options = {"padding": int(random.integers(4)), "dilation": dilation, "groups": groups}
    convolve = getattr(F, f"conv{'_transpose' if seed % 4 == 3 else ''}{rank}d")
    arrays = [normal(random, 2, 4, *random.integers(14, 19, rank)), normal(random, 4, 4 // groups, *taps, scale=0.2)]
    assert "overlap_add" not in assert_matches_numpy(lambda x, w: convolve(x, w, **options), arrays)


@pytest.mark.parametrize("seed", range(5))
def test_winograd_gives_convolutions_and_both_gradients(seed, monkeypatch):
    monkeypatch.setattr(convolutions, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(workspace, "LARGE", 100)
    random = np.random.default_rng(seed)
    (fields, units), size = random.integers(16, 30, 2), random.integers(12, 19, 2)
    arrays = [normal(random, 5, fields, *size), normal(random, units, fields, 3, 3, scale=0.05)]
    names = assert_matches_numpy(lambda x, w: F.conv2d(td.tanh(x), w, padding=[1, 0, 2, (0, 1), 1][seed]), arrays)
    assert "mix" in names
    assert "overlap_add" not in names


def test_a_value_that_is_padded_and_also_used_as_it_is_is_stored_once():
    def block(x, w):
        y = td.tanh(x)
        return F.conv2d(y, w, padding=(1, 2))[..., 1:-1] * y

    random = np.random.default_rng(0)
    arrays = [normal(random, 9, 5, 30, 31), normal(random, 5, 5, 3, 3, scale=0.1)]
    assert_matches_numpy(block, arrays)
    assert plan_of(lambda x, w: [block(x, w)], arrays)[0].arena_sizes["cpu"] < 2.5 * arrays[0].nbytes


def written_out(query, key, value, mask, is_causal):
    key, value = (td.repeat(x, query.shape[1] // key.shape[1], 1) for x in (key, value))
    allowed = mask & np.tri(query.shape[2], key.shape[2], dtype=bool) if is_causal else mask
    return F.softmax(td.where(allowed, query @ key.swapaxes(2, 3) / query.shape[3] ** 0.5, -np.inf)) @ value


@pytest.mark.parametrize(
    ("length", "keys", "mask_shape", "is_causal", "kept"),
    [(23, 23, (23,), True, 0), (21, 30, (2, 1, 21, 30), True, 10**9), (26, 9, (26, 1), True, 0), (19, 7, (), False, 0)],
)
def test_attention_in_blocks_equals_attention_written_out(length, keys, mask_shape, is_causal, kept, monkeypatch):
    for name, number in {"_ROWS": 4, "_STAIRS": 2, "_LARGEST_BLOCK": 350, "_MOST_KEPT": kept}.items():
        monkeypatch.setattr(attention, name, number)
    random = np.random.default_rng(length)
    mask = td.Tensor(random.random(mask_shape) < 0.8 if mask_shape else True)
    arrays = [random.normal(size=shape) for shape in ((2, 4, length, 5), (2, 2, keys, 5), (2, 2, keys, 3))]
    blocked = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, mask, 0, is_causal, enable_gqa=True))
    expected = with_gradients(lambda *x: written_out(*x, mask, is_causal))(*arrays)
    for results in ([x.numpy() for x in blocked(*arrays)], run_natively(blocked, arrays)):
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(found, wanted.numpy(), atol=1e-12)


def test_long_attention_keeps_no_matrix_of_scores():
    step = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True))
    assert plan_of(step, [np.zeros((1, 4, 8192, 32), np.float32)] * 3)[0].arena_sizes["cpu"] < 150e6  # Those are 1 GB.


@pytest.mark.parametrize("wrap", [lambda function: function, td.jit])
@pytest.mark.parametrize("rows", [2, 20_000])
def test_normalisation_and_log_softmax_survive_extreme_values(wrap, rows):
    x = td.Tensor(np.tile(np.float32([1e25, 3e25]), (rows, 1)))
    norms = lambda x: [F.layer_norm(x, 2), F.group_norm(x, 1), F.batch_norm(x.T, None, None, training=True).T]  # noqa: E731
    for y in wrap(norms)(x):
        np.testing.assert_allclose(y[1].numpy(), [-1, 1], rtol=1e-6)
    np.testing.assert_allclose(wrap(F.rms_norm)(x, 2)[1].numpy(), [5**-0.5, 3 * 5**-0.5], rtol=1e-6)
    logits = td.Tensor(np.tile(np.float32([20, 0]), (rows, 1)))
    np.testing.assert_allclose(wrap(F.log_softmax)(logits)[1].numpy(), [-2.0611537e-9, -20], rtol=1e-5)
