"""Large eager layers run native code. An observer forces the plain NumPy path, which is the reference here."""

import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de.compiler.memory import aligned_empty
from tinygrad_de.engine.graph import ancestors
from tinygrad_de.engine.modes import observing
from tinygrad_de.native import choice, native, updates


@native()
def exponentials(x):
    inner = td.tanh(x)
    outer = td.exp(inner)
    return outer, inner, outer, outer.max()


td.manual_seed(0)
RECURRENT = td.nn.GRU(3, 8, bidirectional=True).to(dtype="float64")
CASES = {
    "conv": (lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1), [(9, 3, 15, 13), (5, 3, 3, 2), (5,)]),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2), [(9, 3, 15, 13), (3, 4, 3, 3)]),
    "local": (F.locally_connected1d, [(37, 4, 30), (28, 5, 4, 3)]),
    "pooled": (lambda x, w: F.max_pool2d(F.conv2d(x[::-1], w), 3, 2), [(21, 2, 14, 14), (3, 2, 3, 3)]),
    "repeated": (lambda x: F.avg_pool1d(td.broadcast_to(x, (70, 3, 40)), 3), [(3, 40)]),
    "norm": (lambda x, w: F.layer_norm(x.T, 130, weight=w), [(130, 300), (130,)]),
    "gelu": (lambda x: F.softmax(F.gelu(x), 0), [(130, 300)]),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), [(37, 5, 14, 13), (5,), (5,)]),
    "results that the gradient reads": (lambda x: sum(exponentials(x.T)) * td.sigmoid(x).T, [(130, 300)]),
    # The lengths of these are padded.
    "log-probabilities": (lambda x: F.log_softmax(x), [(7, 11, 40)]),
    "likelihoods": (lambda x: F.nll_loss(F.log_softmax(x, 1), np.arange(77) % 40, ignore_index=3), [(77, 40)]),
    "rows": (lambda x, w: F.gelu(F.rms_norm(F.layer_norm(x, 30, w, eps=0), 30)), [(3, 29, 30), (30,)]),
    "sides": (
        lambda x, w: F.max_pool2d(F.conv2d(x, w, stride=(1, 2), padding="same"), 3, 2),
        [(5, 2, 37, 35), (3, 2, 3, 4)],
    ),
    "labels": (lambda x: F.cross_entropy(x, np.arange(77) % 40, ignore_index=3, label_smoothing=0.1), [(77, 40)]),
    "batch norm of images": (
        lambda x, w, b: F.batch_norm(x + 50, None, None, w, b, True),
        [(3, 5, 19, 23), (5,), (5,)],
    ),
    "batch norm, channels last": (
        lambda x, w, b: F.batch_norm(td.moveaxis(x, -1, 1), None, None, w, b, True),
        [(3, 19, 23, 5), (5,), (5,)],
    ),
    "batch norm of rows": (lambda x, w: F.batch_norm(x, None, None, w, None, True), [(83, 30), (30,)]),
    "fixed batch norm": (lambda x, m, w: F.batch_norm(x, m, m * m + 1, w), [(3, 7, 131), (7,), (7,)]),
    "group norm": (lambda x, w: F.group_norm(td.moveaxis(x, -1, 1) + 50, 2, w), [(3, 19, 23, 6), (6,)]),
    "labels of cells": (
        lambda x: F.cross_entropy(x, np.arange(1311).reshape(3, 19, 23) % 5, ignore_index=3, reduction="none"),
        [(3, 5, 19, 23)],
    ),
    "likelihoods of cells": (
        lambda x: F.nll_loss(td.moveaxis(x, -1, 1), np.arange(3567).reshape(3, 29, 41) % 11, np.arange(11.0)),
        [(3, 29, 41, 11)],
    ),
    "bicubic": (lambda x: F.interpolate(x, (43, 17), mode="bicubic"), [(3, 5, 19, 23)]),
    "nearest": (lambda x: F.interpolate(x, (38, 37)), [(3, 5, 19, 23)]),
    "causal": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), [(9, 37, 16), (9, 19, 16), (9, 19, 3)]),
    "masked": (F.scaled_dot_product_attention, [(9, 37, 16), (9, 19, 16), (9, 19, 3), (37, 19)]),
    "recurrent": (lambda x: RECURRENT(x)[0] * RECURRENT(x)[1].sum(), [(19, 9, 3)]),
}


def derivatives(function, arrays):
    """The value, the gradients, and the gradients of the gradients' squares."""

    def total(*inputs):
        return td.sin(function(*inputs)).sum()

    inputs, everything = [td.Tensor(array, requires_grad=True) for array in arrays], tuple(range(len(arrays)))
    total(*inputs).backward()
    second = td.grad(lambda *xs: sum((g * g).sum() for g in td.grad(total, everything)(*xs)), everything)(*arrays)
    return [x.numpy() for x in (function(*inputs), *[x.grad for x in inputs], *second)]


@pytest.mark.parametrize("name", CASES)
def test_native_layers_equal_plain_ones_to_second_order_and_repeat_exactly(name):
    function, shapes = CASES[name]
    arrays = [np.random.default_rng(seed).normal(size=shape) for seed, shape in enumerate(shapes)]
    result = function(*[td.Tensor(x, requires_grad=True) for x in arrays])
    assert any(node.op.family == "heavy" for node in ancestors([result._node]))
    first = derivatives(function, arrays)
    with observing(lambda op, inputs, attributes, proceed: proceed(*inputs)):
        plain = derivatives(function, arrays)
    for found, wanted in zip(first, plain, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9 * np.abs(wanted).max())
    np.testing.assert_equal(derivatives(function, arrays), first)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, scalar: F.mish(x) * F.gelu(y),
        lambda x, y, scalar: td.logaddexp(x, y),
        lambda x, y, scalar: td.hypot(x, scalar),
        lambda x, y, scalar: td.hypot(x, y[:1]),
        lambda x, y, scalar: td.sinh(x.T).T * F.softplus(y).sum(),
        lambda x, y, scalar: F.huber_loss(x, y, delta=0.7) + F.smooth_l1_loss(x, y, "none", beta=0.3),
        lambda x, y, scalar: F.binary_cross_entropy(td.sigmoid(x), td.sigmoid(y), reduction="none"),
        lambda x, y, scalar: F.binary_cross_entropy_with_logits(x, y, reduction="sum", pos_weight=scalar) / 100,
    ],
    ids=["one input", "two inputs", "a scalar", "a row", "gradients that lie otherwise", "huber", "chances", "logits"],
)
def test_second_derivatives_of_elementwise_code_hold_for_every_shape(function):
    def with_all_inputs(x, y, scalar):
        return function(x, y, scalar) + x * y * scalar

    for shape in [(20, 17), (3, 5, 31), (70, 41)]:
        arrays = [np.random.default_rng(seed).normal(size=size) for seed, size in enumerate([shape, shape, ()])]
        found = derivatives(with_all_inputs, arrays)
        with observing(lambda op, inputs, attributes, proceed: proceed(*inputs)):
            plain = derivatives(with_all_inputs, arrays)
        for ours, wanted in zip(found, plain, strict=True):
            np.testing.assert_allclose(ours, wanted, rtol=1e-9, atol=1e-9 * np.abs(wanted).max())


def running_mean_after(x, momentum):
    mean = td.ones_like(x[0])
    F.batch_norm(x, mean, None, training=True, momentum=momentum)
    return mean


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "function",
    [
        *[F.softshrink, F.hardshrink, F.elu, F.celu, F.softplus, F.leaky_relu, td.logaddexp, td.fmod, td.copysign],
        pytest.param(lambda x, number: td.hypot(number, x), id="first"),
        pytest.param(lambda x, number: F.hardtanh(x, max_val=number, min_val=-number), id="keywords"),
        pytest.param(lambda x, number: td.special.logit(td.sigmoid(x), number / 4), id="logit"),
        pytest.param(lambda x, number: F.huber_loss(x[:9], x[-9:], "none", number), id="huber"),
        pytest.param(lambda x, number: F.cross_entropy(x, td.arange(200) % 7, label_smoothing=number / 2), id="labels"),
        pytest.param(
            lambda x, number: F.scaled_dot_product_attention(x, x[:9], x[9:18] / 9, scale=number / 99), id="attention"
        ),
        pytest.param(lambda x, number: x + running_mean_after(x, number / 2), id="momentum"),
    ],
)
def test_a_float_that_keeps_changing_needs_no_new_plan(function, dtype):
    data, plans = np.random.default_rng(0).normal(size=(200, 170)).astype(dtype), []

    def value_and_gradient(number):
        x = td.Tensor(data, requires_grad=True)
        y = function(x, number)
        y.sum().backward()
        assert y.dtype == dtype
        return y.numpy(), x.grad.numpy()

    for number in (0.3, 0.7, 1.1):
        found = value_and_gradient(number)
        plans.append(choice._entry.cache_info().misses)
        with observing(lambda op, inputs, attributes, proceed: proceed(*inputs)):
            for ours, wanted in zip(found, value_and_gradient(number), strict=True):
                np.testing.assert_allclose(ours, wanted, rtol=100 * np.finfo(dtype).eps, atol=10 * np.finfo(dtype).eps)
    assert len(set(plans)) == 1


def test_a_bad_label_in_a_large_batch_is_named():
    labels = np.zeros(400, int)
    labels[7] = 100
    with pytest.raises(IndexError, match="label 100 is out of range"):
        F.cross_entropy(td.zeros((400, 100)), td.Tensor(labels))
    assert F.cross_entropy(td.zeros((400, 100)), td.Tensor(0 * labels)).item() == pytest.approx(np.log(100))


def test_a_bad_probability_in_a_large_batch_is_named():
    chances = np.full(400, 0.5, "float32")
    chances[7] = 2.5
    with pytest.raises(IndexError, match=r"takes probabilities .* rounds outwards to 3 "):
        F.binary_cross_entropy(chances, td.ones(400))


def test_two_threads_can_share_one_native_layer():
    inputs, weight = [td.randn(16, 3, 20, 20) for _ in range(2)], td.randn(8, 3, 3, 3)
    expected, agreed = [F.conv2d(x, weight, padding=1).numpy() for x in inputs], []

    def work(x, wanted):
        agreed.append(all(np.array_equal(F.conv2d(x, weight, padding=1).numpy(), wanted) for _ in range(100)))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, expected)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True, True]


def test_arrays_in_a_tuple_are_not_known_by_how_they_print():
    x, nearly_one = td.ones((300, 2), dtype="float64").cumsum(1), np.nextafter(1, 2)
    for weight in (1.0, nearly_one):  # They print alike.
        weights, labels = (np.array(weight), np.array(1.0)), td.zeros(300, dtype="int64")
        losses = F.cross_entropy(x, labels, weights, reduction="none")
        assert losses[0].item() == F.cross_entropy(x, labels, td.Tensor(weights), reduction="none")[0].item()


def test_each_of_several_results_has_its_own_gradient():
    @native()
    def parts(x, options):
        return {"scaled": x * options["scale"], "others": (td.tanh(x).sum(), x.detach() + 1, x > 0)}

    x = td.Tensor([0.0, 1.0], requires_grad=True)
    results = parts(x, {"scale": 3.0})
    assert [y.requires_grad for y in results["others"]] == [True, False, False]
    results["others"][0].backward(retain_graph=True)
    np.testing.assert_allclose(x.grad.numpy(), 1 - np.tanh([0, 1]) ** 2, rtol=1e-6)
    x.grad = None
    (results["scaled"].sum() + results["others"][0]).backward()
    np.testing.assert_allclose(x.grad.numpy(), 4 - np.tanh([0, 1]) ** 2, rtol=1e-6)


def test_a_function_that_needs_data_or_state_runs_as_it_is():
    assert native()(lambda x: x * x.sum().item())(td.ones(3)).tolist() == [3, 3, 3]
    noisy = native()(lambda x: x + td.rand(3))
    assert noisy(td.ones(3)).tolist() != noisy(td.ones(3)).tolist()


def test_an_exact_function_is_compiled_only_for_shapes_that_keep_coming():
    runs = []

    def blend(a, b):
        runs.append(1)
        return td.sqrt(a * 0.3 + b / 3)

    fast = native(exact=True)(blend)
    for size in range(20):
        fast(td.rand(size), td.rand(size))
    pairs = [(td.rand(37), td.rand(37)) for _ in range(30)]
    results = [fast(*pair).tolist() for pair in pairs]
    assert len(runs) == 20 + choice.PATIENCE + 2
    assert results == [blend(*pair).tolist() for pair in pairs]


@pytest.mark.parametrize(
    "make",
    [
        lambda params: td.optim.SGD(params, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.01, l1=0.01),
        lambda params: td.optim.AdamW(params, lr=0.01, amsgrad=True),
        lambda params: td.optim.RMSprop(params, momentum=0.5, centered=True),
    ],
)
def test_eager_training_is_the_same_to_the_bit_with_and_without_the_switch(make, monkeypatch):
    def train(patience):
        monkeypatch.setattr(choice, "PATIENCE", patience)
        choice._counter.cache_clear()
        updates._entry.cache_clear()
        td.manual_seed(0)
        model = td.nn.Sequential(td.nn.Linear(19, 21), td.nn.Dropout(0.3), td.nn.Linear(21, 2))
        optimizer, kept = make(model.parameters()), []
        for n in range(12):
            optimizer.zero_grad()
            (model(td.randn(5, 19)) ** 2).mean().backward()
            optimizer.lr *= 0.9
            optimizer.step()
            kept += [tensor.tolist() for tensor in model.parameters()] if n % 3 == 2 else []
        return kept

    assert train(patience=10**9) == train(patience=1)


WITHOUT_EXECUTABLE_MEMORY = """
import ctypes, sys
import tinygrad_de as td
import tinygrad_de.nn.functional as F

PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0):
    sys.exit(77)
logits = td.zeros((32, 10), requires_grad=True)
loss = F.cross_entropy(logits, td.zeros(32, dtype="int64"))
loss.backward()
print(f"{loss:.4f} {logits.grad[0, 1] * 320:.4f}")
try:
    td.jit(td.tanh)(td.ones(3))
except RuntimeError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses prctl")
def test_where_memory_may_not_be_executable_eager_runs_on_numpy_and_jit_explains():
    result = subprocess.run([sys.executable, "-c", WITHOUT_EXECUTABLE_MEMORY], capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("this kernel cannot forbid executable memory")
    assert result.stdout.startswith("2.3026 1.0000\ntd.jit: this process may not make memory executable"), result.stderr


def test_an_exact_function_lays_out_its_results_as_numpy_does():
    fast = native(exact=True)(lambda a, b: [a + b, b * 2, b + a.T.T])
    pair = td.randn(30, 20), td.randn(20, 30).T
    assert len({tuple(y._value.strides for y in fast(*pair)) for _ in range(choice.PATIENCE + 2)}) == 1


@pytest.mark.parametrize("function", [td.tril, lambda x: td.prod(x, 1), lambda x: td.cumprod(x, 0)])
def test_a_gradient_does_not_depend_on_how_often_its_shape_has_come(function):
    x, weights = 1 + td.randn(163, 209) / 100, td.randn(209, 163)

    def gradient(scale):
        y = (x * scale).T
        return (function(y).T * weights[:, 0]).sum() + (y * weights).sum()

    found = [td.grad(gradient)(td.ones(209)).tolist() for _ in range(choice.PATIENCE + 2)]
    assert found[0] == found[-1]


def test_one_primitive_with_a_constant_has_all_its_derivatives():
    halved = native()(lambda x: x * 0.5)
    assert td.grad(td.grad(lambda x: halved(x) ** 2))(td.Tensor(3.0)).item() == 0.5


def test_a_result_requires_a_gradient_only_if_one_can_reach_an_input():
    x, y = td.ones(choice.MANY_PASSES), td.ones(choice.MANY_PASSES, requires_grad=True)
    assert not td.copysign(x, y).requires_grad and td.copysign(y, x).requires_grad
    assert [z.requires_grad for z in native()(lambda x, y: [x + 1, x + y])(x, y)] == [False, True]


def test_clipping_plans_nothing_for_a_changing_set_of_gradients():
    experts, before = [td.ones(3000 + size, requires_grad=True) for size in range(4)], choice._entry.cache_info()
    for unused in experts:
        for expert in experts:
            expert.grad = None if expert is unused else 1
        assert td.optim.clip_grad_norm_(experts, 1.0).item() == pytest.approx((12006 - unused.size) ** 0.5)
    assert choice._entry.cache_info() == before


def test_a_step_in_place_changes_nothing_that_someone_else_holds():
    td.manual_seed(0)
    model = td.nn.Sequential(td.nn.Linear(30, 20), td.nn.Linear(20, 2))
    optimizer, held = td.optim.Adam(model.parameters(), lr=0.1), []
    for n in range(choice.PATIENCE + 12):
        optimizer.zero_grad()
        loss = (model(td.randn(5, 30)) ** 2).mean()
        loss.backward(retain_graph=n % 4 == 0)
        if n % 3 == 0:
            taken = [model[0].weight.detach(), model[0].weight.detach()[2:].T, *optimizer.state_dict().values()]
            held += [(x, x.numpy()) for x in taken if isinstance(x, td.Tensor)]
        if n % 5 == 0:
            model[1].weight.assign(td.randn(20, 2).T)
        gradient = model[0].weight.grad.numpy()
        optimizer.step()
        if n % 4 == 0:
            optimizer.zero_grad()
            loss.backward()
            np.testing.assert_array_equal(model[0].weight.grad.numpy(), gradient)
    for tensor, values in held:
        np.testing.assert_array_equal(tensor.numpy(), values)


def test_the_views_of_an_aligned_array_refer_to_it():
    array = aligned_empty((30, 40), np.dtype("float32"))
    assert array.ctypes.data % 64 == 0
    assert all(view.base is array for view in (array[2:], array.T[1], array.reshape(-1)[::2], array.view("int32")))


def test_a_step_that_keeps_coming_copies_no_large_parameter_or_state():
    model = td.nn.Linear(100, 100)
    optimizer, places = td.optim.Adam(model.parameters()), []
    for _ in range(choice.PATIENCE + 3):
        optimizer.zero_grad()
        loss = model(td.ones((3, 100))).sum()
        loss.backward()
        optimizer.step()
        tensors = [*model.parameters(), optimizer.param_groups[0].states[-1]["square"]]
        places.append([weakref.ref(x._value) for x in tensors])
    assert all(before() is after() is not None for before, after in zip(*places[-2:]))
