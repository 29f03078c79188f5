"""Each rewrite, on random shapes, against NumPy."""

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.compiler.programs import assert_matches_eager, plan_of, random_network, run_natively, trace
from tinygrad_de.compiler import blocking, convolutions, factoring, scattering, workspace
from tinygrad_de.compiler.preparing import prepare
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
    return {step.op.name for step in prepare(trace(with_gradients(function), arrays)[0])[0].steps}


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
    monkeypatch.setattr(scattering, "WORTH_A_BORDER", 100)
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


@pytest.mark.parametrize("shape", [(3, 5, 9), (40, 70, 100)])
def test_padding_with_a_number_fills_the_frame_directly(shape):
    def framed(x, number):
        return td.pad(td.tanh(x), [(0, 0), (1, 2), (3, 0)], constant_values=number * 2)

    arrays = [normal(np.random.default_rng(0), *shape), np.float32(0.25)]
    assert_matches_numpy(framed, arrays)
    steps = plan_of(lambda *x: [framed(*x)], arrays)[0].steps
    assert all(x.op != "where" for step in steps for x in step.kernel.instructions)


@pytest.mark.parametrize("rows", [1000, 1002, 1001])
def test_few_sums_over_many_rows_are_cut_where_threads_cut_the_rows(rows):
    random = np.random.default_rng(rows)
    arrays = [normal(random, rows, 30), normal(random, 30, 20, scale=0.2), normal(random, 20)]
    assert_matches_numpy(lambda x, weight, bias: F.relu(x @ weight + bias), arrays)
    sizes = plan_of(lambda x: [x.sum(0)], arrays[:1])[0].steps[0].kernel.sizes
    assert sizes[-1] == {1000: 250, 1002: 501, 1001: 1001}[rows]


@pytest.mark.parametrize("options", [{"scale_factor": 2}, {"size": (13, 15)}, {"scale_factor": 2, "mode": "bilinear"}])
def test_a_resized_image_keeps_its_channels_innermost(options):
    def block(x, weight):
        return F.conv2d(F.interpolate(F.conv2d(x, weight), **options), weight)

    random = np.random.default_rng(0)
    arrays = [normal(random, 2, 32, 7, 9), normal(random, 32, 32, 1, 1, scale=0.2)]
    assert_matches_numpy(block, arrays)
    last_product = [step.kernel for step in plan_of(lambda *x: [block(*x)], arrays)[0].steps if step.kernel.factors()][
        -1
    ]
    assert 1 in [strides[-1] for _, strides in last_product.operands[:1]]


def test_a_loop_reads_a_wide_matrix_from_a_copy_with_gaps():
    def recurrence(rows, weight):
        return td.scan(lambda h, row: (td.tanh(F.linear(h, weight) + row)[:, :20], None), rows[0, :, :20], rows)[0]

    random = np.random.default_rng(0)
    arrays = [normal(random, 4, 9, 128), normal(random, 128, 20, scale=0.2)]
    assert_matches_numpy(recurrence, arrays)
    assert any(buffer.size == 20 * (128 + 16) for buffer in plan_of(lambda *x: [recurrence(*x)], arrays)[0].offsets)


def count_of(name, function, arrays):
    return sum(step.op.name == name for step in prepare(trace(function, arrays)[0])[0].steps)


@pytest.mark.parametrize("seed", range(300, 308))
def test_random_networks_that_run_twice_on_one_input_match_eager(seed, monkeypatch):
    monkeypatch.setattr(factoring, "_FEWEST_PRODUCTS", 1)
    assert_matches_eager(*random_network(seed, passes=2))


def test_backward_passes_through_the_same_values_merge_unless_each_is_needed():
    def gradients(x, *weights, apart=False):
        def loss(weights, ending):
            return ending(td.tanh(td.tanh(x @ weights[0]) @ weights[1])).sum()

        parts = [td.grad(loss)(weights, ending) for ending in (td.sin, td.exp, td.cos)]
        totals = [a + b + c for a, b, c in zip(*parts)]
        return totals + [own for part in parts for own in part] if apart else totals

    random = np.random.default_rng(0)
    arrays = [normal(random, 100, 30), *normal(random, 2, 30, 30, scale=0.2)]
    assert_matches_eager(gradients, arrays)
    assert count_of("contract", gradients, arrays) == 2 + 3
    assert count_of("contract", lambda *x: gradients(*x, apart=True), arrays) == 2 + 3 * 3


def test_products_that_a_user_adds_stay_apart():
    high, low = np.full((100, 30), 1e8, np.float32), np.ones((100, 30), np.float32)
    low[:, 1], weight = 3, np.zeros((30, 30), np.float32)
    weight[:2] = [[-1], [1]]
    np.testing.assert_array_equal(run_natively(lambda a, b, w: [a @ w + b @ w], [high, low, weight])[0], 2)


@pytest.mark.parametrize("activation", [F.gelu, F.silu, lambda x: F.gelu(x, "tanh")])
def test_a_large_activation_keeps_only_its_slope_for_the_backward_pass(activation):
    def layers(x, weight):
        for _ in range(6):
            x = activation(x @ weight)
        return x

    random = np.random.default_rng(0)
    arrays = [normal(random, 8200, 16), normal(random, 16, 16, scale=0.4)]
    assert_matches_numpy(layers, arrays)
    assert plan_of(with_gradients(layers), arrays)[0].arena_sizes["cpu"] < (2 * 6 + 1.5) * arrays[0].nbytes


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_of_the_same_array_share_a_pass_unless_one_needs_another(axis):
    def statistics(x):
        total = x.sum(axis, keepdims=True)
        return [total, (x * x).sum(axis), x.max(axis), ((x - total) ** 2).sum(axis)]

    arrays = [normal(np.random.default_rng(0), 101, 77)]
    assert_matches_eager(statistics, arrays)
    assert sum(step.kernel.reduced > 0 for step in plan_of(statistics, arrays)[0].steps) == 2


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


def by_hand(query, key, value):
    steps = td.arange(query.shape[-2])
    return F.softmax(td.where(steps <= steps[:, None], query @ key.swapaxes(-1, -2) * 0.2, -np.inf)) @ value


@pytest.mark.parametrize("function", [by_hand, lambda *x: F.scaled_dot_product_attention(*x, is_causal=True)])
def test_long_attention_keeps_no_matrix_of_scores(function):
    plan = plan_of(with_gradients(function), [np.zeros((1, 4, 8192, 32), np.float32)] * 3)[0]
    assert plan.arena_sizes["cpu"] < 150e6  # The scores are 1 GB.


def distances(a, b):
    return ((a[:, :, None] - b[:, None]) ** 2).sum(-1)


@pytest.mark.parametrize(
    ("function", "is_blocked"),
    [
        (by_hand, True),
        (lambda a, b, c: td.exp(-distances(a, b)) @ c, True),
        (lambda a, b, c: distances(a, b).sum(1)[..., None] * c / 99 + distances(a, b).mean(), True),
        (lambda a, b, c: (a @ b.swapaxes(1, 2)).max(2)[..., None] * c, False),
        (lambda a, b, c: F.softmax(a @ b.swapaxes(1, 2), 1) @ c, True),
        (lambda a, b, c: F.softmax(F.softmax(a[0] @ b[0].T, 0), 1) @ c, False),
        (lambda a, b, c: (a[0] @ b[0].T + (a[0] @ b[0].T).T) @ c, False),
        (lambda a, b, c: td.cumsum(a @ b.swapaxes(1, 2), 1) @ c / 50, False),
    ],
)
def test_huge_intermediates_go_in_blocks_unless_the_blocks_would_mix(function, is_blocked, monkeypatch):
    monkeypatch.setattr(blocking, "HUGE", 2000)
    monkeypatch.setattr(blocking, "_BLOCK", 1500)
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(2, 50, 3)) for _ in range(3)]
    assert_matches_numpy(function, arrays, 1e-12)
    steps = prepare(trace(with_gradients(function), arrays)[0])[0].steps
    assert all(step.shape.count(50) < 2 for step in steps) == is_blocked


@pytest.mark.parametrize("seed", range(200, 215))
def test_random_networks_match_eager_when_every_array_counts_as_large(seed, monkeypatch):
    for module, name, size in ((blocking, "HUGE", 40), (blocking, "_BLOCK", 40), (workspace, "LARGE", 8)):
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(scattering, "WORTH_A_BORDER", 1)
    monkeypatch.setattr(blocking, "_GROWTH", 2)
    for module, name in ((factoring, "UNCACHED"), (workspace, "UNCACHED"), (factoring, "_FEWEST_PRODUCTS")):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(blocking, "_MOST_BLOCKS", 3)
    assert_matches_eager(*random_network(seed))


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


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms": lambda x: F.rms_norm(x, x.shape[1:], eps=1e-5),
    "group": lambda x: F.group_norm(x, 2),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_normalisations_in_float32_have_the_derivatives_of_float64_at_any_scale_and_offset(name):
    def derivatives(x, direction):
        gradient = td.grad(lambda x: (td.sin(NORMS[name](x)) * direction).sum())
        return NORMS[name](x), gradient(x), td.grad(lambda x: (gradient(x) * direction * size).sum())(x)

    data, direction = normal(np.random.default_rng(0), 2, 3, 4, 5)
    for size, offset in ((1, 0), (1e25, 0), (1, 1e5)):
        x = (data * size + offset).astype(np.float32)
        expected = derivatives(td.Tensor(x.astype(float)), td.Tensor(direction))
        for found, wanted in zip(derivatives(td.Tensor(x), td.Tensor(direction)), expected):
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=2e-5 * np.abs(wanted.numpy()).max())


def test_float32_remainders_are_exact_for_short_and_long_quotients():
    random = np.random.default_rng(0)
    a, b = normal(random, 2, 5000) * np.float32(10) ** random.integers(-6, 6, (2, 5000)).astype(np.float32)
    a[:1000] = np.nextafter(b[:1000] * random.integers(1, 1 << 24, 1000).astype(np.float32), np.float32(0))
    np.testing.assert_array_equal(run_natively(lambda a, b: [a % b], [a, b])[0], a % b)
