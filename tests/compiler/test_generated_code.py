import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.compiler.programs import assert_matches_eager, plan_of, random_network, run_natively
from tinygrad_de.compiler.cpu import tiers
from tinygrad_de.compiler.cpu.machine_code import source_of
from tinygrad_de.compiler.cpu.schedule import general_schedule, schedule
from tinygrad_de.compiler.plan import Launch
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.machine.target import Target, host, load, parse
from tinygrad_de.ops import PRIMITIVES, elementwise

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    7.0,
    np.inf,
    -np.inf,
    np.nan,
    1e-40,
    1e-310,
    1e30,
    -1e30,
    88.7,
    -103.0,
    709.7,
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def pretending(features):
    """The host's own instructions, but tiles and vectors sized for `features`: LLVM splits what is too wide."""

    class Pretender(Target):
        def machine(self):
            return host().machine()

    return Pretender("x86_64-pretend", "", features)


@pytest.mark.parametrize("seed", range(60))
def test_random_networks_and_their_gradients_match_eager(seed):
    assert_matches_eager(*random_network(seed))


@pytest.mark.parametrize("features", ["+sse2", "+avx,+avx2", "+avx,+avx512f"])
@pytest.mark.parametrize("seed", range(100, 108))
def test_every_vector_width_gives_the_same_results(features, seed):
    assert_matches_eager(*random_network(seed), target=pretending(features))


@pytest.mark.parametrize(
    "target",
    [
        Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        Target("x86_64-unknown-linux-gnu", "icelake-server", "+avx,+avx512f"),
    ],
)
def test_kernels_compile_for_other_processors(target):
    plans = [plan_of(*random_network(seed), target=target)[0] for seed in range(12)]
    kernels = {step.kernel for plan in plans for step in plan.all_steps() if isinstance(step, Launch)}
    tuned = [(x, schedule(x, target, 2)) for x in kernels]
    general = [(tiers._general_code_for(x, target)[1], general_schedule(x, target)) for x in kernels if x.reduced]
    assembly = target.machine().emit_assembly(parse(source_of(tuned + general)))
    assert ("zmm" if target.is_x86 else "fmla") in assembly


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos"])
def test_functions_are_within_four_ulp_and_equal_at_nan_and_infinity(name, dtype):
    random = np.random.default_rng(0)
    x = np.concatenate([random.normal(size=2001) * scale for scale in (1e-6, 1, 30, 300)] + [SPECIAL]).astype(dtype)
    [found] = run_natively(lambda x: [apply(PRIMITIVES[name], x)], [x])
    wanted = apply(PRIMITIVES[name], td.Tensor(x)).numpy()
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(found[~finite], wanted[~finite])
    np.testing.assert_array_max_ulp(found[finite], wanted[finite], 4)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8", "int32", "int64", "uint64", "bool"])
def test_arithmetic_equals_numpys_exactly_at_the_extremes(dtype):
    kind = np.dtype(dtype).kind
    if kind in "iu":
        info = np.iinfo(dtype)
        values = [n for n in (0, 1, -1, 2, -3, 7, 8, 64, 100, info.min, info.max) if n >= info.min]
    else:
        values = SPECIAL[:12] if kind == "f" else [False, True]
    a, b = np.meshgrid(*[np.array(values, dtype)] * 2)
    binary = "add subtract multiply divide chain floor_divide remainder maximum minimum less less_equal equal not_equal"
    binary += " bitwise_and bitwise_or bitwise_xor left_shift right_shift"
    unary = "negative absolute sign relu invert floor rint sqrt"
    refused = elementwise.INTEGER_ONLY if kind == "f" else elementwise.FLOAT_ONLY
    refused |= elementwise.NOT_FOR_BOOL if kind == "b" else set()
    cases = [(PRIMITIVES[name], count) for count, names in ((2, binary), (1, unary)) for name in names.split()]
    cases = [(op, count) for op, count in cases if op not in refused]

    def everything(*inputs):
        return [apply(op, *inputs[:count]) for op, count in cases]

    for (op, _), found, wanted in zip(cases, run_natively(everything, [a, b]), everything(td.Tensor(a), td.Tensor(b))):
        np.testing.assert_array_equal(found, wanted.numpy(), err_msg=op.name, strict=True)


@pytest.mark.parametrize("shape", [(37, 21, 53), (130, 700, 190), (6, 9001, 5), (1, 300, 77), (64, 1600, 256)])
def test_products_with_remainders_panels_and_partial_sums(shape):
    m, k, n = shape
    arrays = [normal(m, k), normal(k, n, seed=1), normal(k, m, seed=2), normal(n, k, seed=3)]
    assert_matches_eager(lambda a, b, c, d: [td.relu(a @ b + 1), c.T @ b, a @ d.T, c.T @ d.T], arrays)


@pytest.mark.parametrize("size", [3_000_017, 3_000_000])
def test_long_float32_sums_stay_accurate(size):
    x = np.full(size, 0.1, np.float32)
    for total in run_natively(lambda x: [x.sum(), x @ td.ones(size)], [x]):
        assert total == pytest.approx(x.astype(float).sum(), rel=1e-5)


def test_results_do_not_depend_on_the_number_of_threads():
    def gradients(x, weight):
        x, weight = (td.Tensor(t, requires_grad=True) for t in (x, weight))
        td.tanh(F.max_pool2d(F.conv2d(x, weight, padding=1), 2)).sum().backward()
        return [x.grad, weight.grad]

    arrays = [normal(37, 5, 14, 14), normal(21, 5, 3, 3)]
    results = [run_natively(gradients, arrays, threads=threads) for threads in (1, 2, 7)]
    for others in results[1:]:
        np.testing.assert_equal(others, results[0])


@pytest.mark.parametrize(
    "update",
    [
        lambda a, b: [b, a],
        lambda a, b: [a.T, a + b],
        lambda a, b: [a[::-1] + 1, a @ b],
        lambda a, b: [a + 1, (a + 1) @ b + a.sum()],
        lambda a, b: [a, a],
        lambda a, b: [a[np.arange(24)[::-1]] * 2, td.pad(b, 1)[:24, :24]],
        lambda a, b: list(td.scan(lambda carry, _: ((carry[1].T, carry[0] + 1), None), (a, b), td.zeros(3))[0]),
    ],
)
def test_overwriting_inputs_never_corrupts_what_is_still_to_be_read(update):
    assert_matches_eager(update, [normal(24, 24), normal(24, 24, seed=1)], in_place={0: 0, 1: 1})


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_bad_index_is_named_and_overwrites_nothing(in_loop):
    def step(state, index):
        changed = state + 1
        return [changed, td.scan(lambda _, i: (None, changed[i]), None, index)[1] if in_loop else changed[index]]

    with pytest.raises(IndexError, match="123456789012 is out of range"):
        run_natively(step, [normal(5, 3), np.array([0, 123456789012, 1])], in_place={0: 0})


def test_an_unrolled_loop_compiles_each_kernel_once_and_reuses_memory():
    def unrolled(x, weight):
        for _ in range(100):
            x = td.tanh(x @ weight)
        return [x]

    plan = plan_of(unrolled, [normal(32, 64), normal(64, 64)])[0]
    assert len({step.kernel for step in plan.steps}) <= 6
    assert plan.arena_sizes["cpu"] <= 5 * 32 * 64 * 4


def test_windows_are_never_stored():
    def gradient(x, weight):
        x = td.Tensor(x, requires_grad=True)
        (F.conv2d(x, weight) ** 2).sum().backward()
        return [x.grad]

    x = normal(32, 8, 20, 20)
    assert plan_of(gradient, [x, normal(8, 8, 5, 5)])[0].arena_sizes["cpu"] < 4 * x.nbytes


BODIES = {
    "independent rows": (True, lambda h, x, w: F.layer_norm(td.concatenate([h[:, 1:], x[:, :1]], 1) @ w + x, 37)),
    "batch statistics": (False, lambda h, x, w: h @ w + x - h.mean(axis=0)),
    "rows against rows": (False, lambda h, x, w: h @ h.T / 37 + x),
    "reversed rows": (False, lambda h, x, w: h[::-1] @ w + x),
    "transposed": (False, lambda h, x, w: h.T @ w + x),
    "joined rows": (False, lambda h, x, w: td.concatenate([h[1:], x[:1]]) @ w),
    "row numbers": (True, lambda h, x, w: h @ w + x * td.arange(37)[:, None] / 37),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_loop_is_shared_between_threads_only_if_its_rows_are_independent(name):
    shared, body = BODIES[name]

    def gradients(*arrays):
        start, xs, weight = leaves = [td.Tensor(x, requires_grad=True) for x in arrays]
        last, outputs = td.scan(lambda h, x: (td.tanh(body(h, x, weight)), h), start, xs)
        (last.sum() + td.sin(outputs).sum()).backward()
        return [last.detach(), *[leaf.grad for leaf in leaves if leaf.grad is not None]]

    arrays = [x.astype(float) for x in (normal(37, 37), normal(80, 37, 37), normal(37, 37, seed=1) / 20)]
    assert any(getattr(step, "alongside", False) for step in plan_of(gradients, arrays)[0].steps) == shared
    assert_matches_eager(gradients, arrays)


def test_a_chain_of_cheap_steps_compiles_deep_in_the_call_stack():
    def chain(x):
        for _ in range(5001):
            x = -x
        return x

    def descend(depth):
        return descend(depth - 1) if depth else td.jit(chain)(td.ones(3))

    assert descend(400).tolist() == [-1, -1, -1]


@pytest.mark.parametrize("name", ["power", "arctan2"])
def test_functions_of_two_inputs_are_within_four_ulp_and_equal_at_the_extremes(name):
    values = np.concatenate([normal(60), normal(20) * 30, SPECIAL[:14], [2, -2, 3, -3, 2**24, -(2**24) + 1]])
    a, b = np.meshgrid(*[values.astype(np.float32)] * 2)
    [found] = run_natively(lambda a, b: [apply(PRIMITIVES[name], a, b)], [a, b])
    wanted = apply(PRIMITIVES[name], td.Tensor(a), td.Tensor(b)).numpy()
    ordinary = np.isfinite(wanted) & (wanted != 0)
    np.testing.assert_array_equal(found[~ordinary], wanted[~ordinary])
    np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))
    np.testing.assert_array_max_ulp(found[ordinary], wanted[ordinary], 4)


def test_sines_are_accurate_near_their_zeros_and_far_out():
    x = np.concatenate([np.arange(1, 70_000, 7) * np.pi / 2, np.geomspace(1e3, 1e30, 999), [-0.0]]).astype(np.float32)
    sine, cosine = run_natively(lambda x: [td.sin(x), td.cos(x)], [x])
    np.testing.assert_array_max_ulp(sine, np.sin(x.astype(float)).astype(np.float32), 2)
    np.testing.assert_array_max_ulp(cosine, np.cos(x.astype(float)).astype(np.float32), 2)
    assert np.signbit(sine[-1])


def test_code_that_would_call_an_unknown_intrinsic_is_refused():
    source = "declare float @llvm.nothing.f32(float)\ndefine float @f(float %x) {\n"
    source += "%y = call float @llvm.nothing.f32(float %x)\nret float %y\n}"
    with pytest.raises(RuntimeError, match="does not exist"):
        load(source, host())
