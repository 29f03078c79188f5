"""New sizes run general code, which needs no compiler and gives the bits of tuned code. Memory stays bounded."""

import gc
import itertools

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.compiler.programs import random_network, run_natively
from tinygrad_de.compiler.cpu import arenas, launcher, machine_code, tiers
from tinygrad_de.compiler.cpu.schedule import LARGEST_PANEL
from tinygrad_de.engine.modes import observing
from tinygrad_de.engine.tensor import wrap
from tinygrad_de.machine.target import host
from tinygrad_de.native import choice, forms


@pytest.fixture
def loads(monkeypatch):
    """Nothing has been compiled yet. The list grows by one for each wait for LLVM."""
    sources, load = [], machine_code.load
    monkeypatch.setattr(machine_code, "_CACHE", machine_code._Cache())
    tiers._family.cache_clear()
    monkeypatch.setattr(machine_code, "load", lambda source, target: sources.append(source) or load(source, target))
    return sources


def only_general_code(monkeypatch):
    find = tiers.find
    monkeypatch.setattr(tiers, "find", lambda key: None if isinstance(key[-1], int) else find(key))
    monkeypatch.setattr(launcher, "_CYCLES_TO_TUNE", 10**15)


@pytest.mark.parametrize("seed", range(20))
def test_general_code_gives_the_bits_of_tuned_code(seed, monkeypatch):
    tuned = run_natively(*random_network(seed))
    only_general_code(monkeypatch)
    np.testing.assert_equal(run_natively(*random_network(seed), threads=3, general=True), tuned)


def gradients(x, weight):
    x, weight = (td.Tensor(array, requires_grad=True) for array in (x, weight))
    y = F.softmax(F.conv2d(x, weight, stride=2, padding=1).reshape(len(x), -1))
    (y @ y.T).sum().backward()
    return [y.detach(), x.grad, weight.grad]


def test_general_code_made_for_one_size_gives_those_bits_at_others(monkeypatch):
    random = np.random.default_rng(0)
    cases = [[random.normal(size=(5, 6, n, 50 - n)), random.normal(size=(9, 6, 3, 3))] for n in (9, 14, 23, 38)]
    tuned = [run_natively(gradients, arrays) for arrays in cases]
    only_general_code(monkeypatch)
    np.testing.assert_equal([run_natively(gradients, arrays, general=True) for arrays in cases], tuned)


def test_general_code_packs_panels_and_masks_the_ends_of_rows_with_the_bits_of_tuned_code(loads, monkeypatch):
    def layer(x, weight):
        return [td.tanh(x @ weight)]

    random = np.random.default_rng(0)
    sizes = (400, 90, 301), (421, 129, 295), (390, 70, 304)
    cases = [[random.normal(size=shape).astype(np.float32) for shape in ((m, k), (k, n))] for m, k, n in sizes]
    tuned = [run_natively(layer, arrays) for arrays in cases]
    loads.clear()
    only_general_code(monkeypatch)
    np.testing.assert_equal([run_natively(layer, arrays, threads=3, general=True) for arrays in cases], tuned)
    assert f"alloca i8, i64 {LARGEST_PANEL}" in loads[0]
    assert ("llvm.masked.store" in loads[0]) == (host().vector_bytes >= 32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_overlapping_tiles_give_those_bits_at_every_size_from_few_kernels(dtype, loads, monkeypatch):
    def layer(x, weight, bias):
        return [F.relu(x @ weight + bias) + td.arange(len(x))[:, None], weight.T.copy()]

    random = np.random.default_rng(0)
    sizes = [(rows, 11, 2 * rows + 1) for rows in (70, *range(5, 36))]
    cases = [[random.normal(size=shape).astype(dtype) for shape in ((m, k), (k, n), n)] for m, k, n in sizes]
    tuned = [run_natively(layer, arrays) for arrays in cases]
    loads.clear()
    only_general_code(monkeypatch)
    np.testing.assert_equal([run_natively(layer, arrays, threads=3, general=True) for arrays in cases], tuned)
    assert len(loads) < len(cases) / 2


def test_tiles_never_overlap_where_results_replace_their_inputs(monkeypatch):
    only_general_code(monkeypatch)
    a, b = np.random.default_rng(0).normal(size=(2, 37, 37))
    for function in (lambda a, b: [a + b.T], lambda a, b: [a + b @ b], lambda a, b: [a + b.sum(0) * b.sum(1)]):
        (found,) = run_natively(function, [a, b], in_place={0: 0}, general=True)
        np.testing.assert_allclose(found, function(a, b)[0], rtol=1e-9)


@pytest.mark.filterwarnings("ignore:td.jit")
def test_new_sizes_stop_waiting_for_llvm_and_one_that_stays_is_tuned(loads):
    weight = td.randn(24, 16)
    function = td.jit(lambda x: F.softmax(x @ weight).sum(0))
    for rows in range(40, 50):
        function(td.randn(rows, 24))
    before = len(loads)
    for rows in range(50, 60):
        first = function(x := td.randn(rows, 24)).tolist()
    assert len(loads) == before
    assert all(function(x).tolist() == first for _ in range(600))
    assert len(loads) == before + 1


@pytest.fixture
def plans(monkeypatch):
    """The list grows by one for each plan of an eager function."""
    made, compile_strided = [], forms.compile_strided
    choice._entry.cache_clear()
    choice._counter.cache_clear()
    monkeypatch.setattr(forms, "compile_strided", lambda *x, **y: made.append(1) or compile_strided(*x, **y))
    return made


def test_eager_layers_of_images_need_few_plans_for_many_sizes(plans):
    layers = td.nn.Sequential(td.nn.Conv2d(3, 16, 3, padding=1), td.nn.BatchNorm2d(16), td.nn.GroupNorm(4, 16))
    for height, width in itertools.product((45, 46, 47), repeat=2):
        y = F.interpolate(layers(td.ones((1, 3, height, width))), (height + 10, width + 10), mode="bilinear")
        F.cross_entropy(y, td.zeros((1, height + 10, width + 10), dtype="int64"))
    assert len(plans) <= 12


@pytest.mark.parametrize("shape", [(83, 30), (3, 5, 19, 23), (2, 7, 1, 211)])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["batch", "group"])
def test_padded_norms_in_float32_keep_their_accuracy_far_from_zero(name, shape, channels_last):
    data, seed = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    data += 1000
    laid_out = np.moveaxis(np.moveaxis(data, 1, -1).copy(), -1, 1) if channels_last else data

    def results(x):
        x.requires_grad, statistics = True, [td.zeros(shape[1], x.dtype), td.ones(shape[1], x.dtype)]
        y = F.batch_norm(x, *statistics, training=True) if name == "batch" else F.group_norm(x, 1)
        y.backward(seed)
        return [value.numpy() for value in (y, x.grad, *statistics)]

    with observing(lambda op, inputs, attributes, proceed: proceed(*inputs)):  # Nothing is padded then.
        exact = results(td.Tensor(data, dtype="float64"))
    for found, wanted in zip(results(wrap(laid_out)), exact, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=2e-6, atol=2e-6)


def test_eager_layers_of_sequences_need_few_plans_for_many_lengths(plans):
    for length in range(71, 80):
        x = F.gelu(F.layer_norm(td.ones((1, length, 72)), 72))
        F.cross_entropy(F.scaled_dot_product_attention(x, x, x)[0], td.zeros(length, dtype="int64"))
    assert len(plans) == 3


def test_eager_segment_sums_need_one_plan_for_many_sizes(plans):
    random = np.random.default_rng(0)
    for count, size in zip(range(1030, 1250, 20), range(161, 190), strict=False):
        data, ids = random.integers(9, size=(count, 70)).astype("float32"), random.integers(size, size=count)
        np.testing.assert_array_equal(td.segment_sum(data, ids, size).numpy(), np.eye(size)[ids].T @ data)
    assert len(plans) == 1


@pytest.mark.parametrize(("rows", "row"), [((1030,), (70,)), ((37, 45), (3, 17)), ((70_001,), ()), ((4200,), (17,))])
def test_a_segment_sum_gives_the_same_bits_once_its_sizes_keep_coming(rows, row, plans):
    random = np.random.default_rng(0)
    data, ids = random.normal(size=rows + row).astype("float32"), random.integers(261, size=rows)
    first, *others = [td.segment_sum(wrap(np.asfortranarray(data)), ids, 261).numpy() for _ in range(12)]
    assert len(plans) == (1 if rows == (4200,) else 2)  # Padding would change the dtype in which that one is added.
    np.testing.assert_array_equal(others, [first] * 11)


def test_general_code_names_a_bad_index(monkeypatch):
    only_general_code(monkeypatch)
    for rows in (7, 9):
        with pytest.raises(IndexError, match=f"{rows} is out of range"):
            run_natively(lambda x, i: [x[i]], [np.ones((rows, 5)), np.arange(rows + 1)], general=True)


def test_compiled_code_keeps_to_its_budget_and_stays_valid_while_in_use(loads, monkeypatch):
    monkeypatch.setattr(machine_code, "BUDGET", 120_000)
    functions = [td.jit(lambda x, n=n: (x[n:] * 2).sum()) for n in range(4)]
    for _ in range(2):
        assert [function(td.ones(9)).item() for function in functions] == [18, 16, 14, 12]
        gc.collect()
    assert 0 < len(machine_code._CACHE.modules) < len(loads)
    assert machine_code._CACHE.size <= 120_000


def test_programs_share_one_arena_which_goes_with_them():
    arenas.IDLE.clear()
    function = td.jit(lambda x: (x @ x.T @ x).sum())
    for rows in (300, 500, 400):
        assert function(td.ones((rows, 2))).item() == pytest.approx(4 * rows**2)
    assert [len(arena) // 10**6 for arena in arenas.IDLE.values()] == [1]
    del function
    gc.collect()
    assert not arenas.IDLE
