"""Parameters, gradients, optimizers and random numbers change under `jit` as they do eagerly."""

import collections
import copy
import pickle

import numpy as np
import pytest

import tinygrad_de as td
from tests.jit.twins import agree, training_step
from tinygrad_de import nn, optim


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


def test_a_step_with_schedule_dropout_and_running_statistics(device):
    def scenario(jit):
        model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.5)).to(device)
        optimizer = optim.Adam(model.parameters(), lr=0.01)
        step = jit(training_step(model, optimizer))
        for n in range(4):
            optimizer.lr = 0.1 / (n + 1)
            yield step(td.randn(5, 3, device=device)), model.state_dict(), grads(model)
        yield td.rand(2)

    agree(scenario, traces=1, tolerance=1e-4)


def test_dropout_masks_are_fresh_and_follow_the_seed():
    f = td.jit(lambda x: nn.functional.dropout(x, 0.5))
    first, second = f(td.ones(64)).tolist(), f(td.ones(64)).tolist()
    td.manual_seed(0)
    assert first != second
    assert first == nn.functional.dropout(td.ones(64), 0.5).tolist()
    assert second == f(td.ones(64)).tolist()


def test_the_learning_rate_may_be_set_inside():
    def scenario(jit):
        model = network()
        optimizer = optim.SGD(model.parameters(), lr=1)
        inner = training_step(model, optimizer)

        @jit
        def step(x, lr):
            optimizer.lr = lr
            return inner(x)

        for lr in (0.1, 0.2, 0.3, 0.4):
            yield step(td.randn(2, 3), lr), optimizer.lr, model.state_dict()

    agree(scenario, traces=2)


def test_assigned_and_reloaded_values_are_read_afresh(tmp_path):
    def scenario(jit):
        model = network()
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        step, x = jit(training_step(model, optimizer)), td.randn(2, 3)
        yield step(x)
        td.save(tmp_path / "state.safetensors", model=model, optimizer=optimizer)
        model[0].weight.assign(td.randn(3, 4).T)
        yield step(x), step(x)
        td.load(tmp_path / "state.safetensors", model=model, optimizer=optimizer)
        yield step(x), model.state_dict()

    agree(scenario, traces=1)


CHANGES = {
    "parameter replaced": lambda model: setattr(model[0], "weight", nn.Parameter(td.randn(4, 3))),
    "parameter removed": lambda model: setattr(model[0], "bias", None),
    "layer replaced": lambda model: model.__setitem__(1, nn.ReLU()),
    "layer appended": lambda model: model.append(nn.Linear(2, 2)),
    "frozen": lambda model: setattr(model[0].weight, "requires_grad", False),
    "layer frozen": lambda model: model[2].requires_grad_(False),
    "converted": lambda model: model.to("float64"),
    "hooked": lambda model: model[1].register_forward_hook(lambda module, args, output: output * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_gets_the_right_program(change):
    def scenario(jit):
        model = network()
        step = jit(training_step(model, optim.SGD(model.parameters(), lr=0.1, momentum=0.5)))
        yield step(td.randn(2, 3))
        CHANGES[change](model)
        for _ in range(2):
            yield step(td.randn(2, 3)), model.state_dict(), grads(model)

    agree(scenario)


def test_a_model_may_move_between_devices(cuda):
    def scenario(jit):
        model = network()
        step = jit(training_step(model, optim.Adam(model.parameters())))
        for device in ("cpu", cuda, cuda, "cpu"):
            model.to(device)
            loss = step(td.randn(2, 3, device=device))
            yield loss, loss.device, model.state_dict()

    agree(scenario)


def test_modes_and_batch_sizes_each_keep_their_program():
    def scenario(jit):
        model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5)).train()
        forward = jit(lambda x: model(x))
        for _ in range(2):
            for training, rows in ((True, 4), (False, 4), (False, 3)):
                model.train(training)
                result = forward(td.randn(rows, 3))
                yield result, result.requires_grad
            with td.no_grad():
                result = forward(td.randn(3, 3))
            yield result, result.requires_grad

    agree(scenario, traces=4)


def test_a_step_may_switch_the_mode_itself():
    def scenario(jit):
        model = nn.Sequential(nn.Dropout(0.5))
        noisy, exact = jit(lambda x: model.train()(x)), jit(lambda x: model.eval()(x))
        for f in [noisy, noisy, exact, exact] * 4:
            yield f(td.ones(8)), model[0].training

    agree(scenario, traces=2)


class Net(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(3, 3)]

    def forward(self, x):
        return self.layers[-1](x)

    fast = td.jit(forward)


def test_each_instance_of_a_jitted_method_uses_its_own_weights():
    first, x = Net(), td.randn(2, 3)
    nets = [first, Net(), copy.deepcopy(first), first]
    nets[2].layers[0].bias.assign(1)
    for net in nets:
        np.testing.assert_allclose(net.fast(x).numpy(), net(x).numpy(), atol=1e-6)
    assert Net.fast.traces == 3


def test_a_jitted_module_is_still_a_module():
    inner = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    outer, x = nn.Sequential(td.jit(inner)), td.randn(2, 3)
    assert [id(p) for p in outer.parameters()] == [id(p) for p in inner.parameters()]
    outer.eval()
    for twin in (outer, copy.deepcopy(outer), pickle.loads(pickle.dumps(outer))):
        np.testing.assert_allclose(twin(x).numpy(), inner[0](x).numpy(), atol=1e-6)
        twin(x).sum().backward()
        assert twin[0][0].bias.grad.tolist() == [2, 2, 2]


def test_gradients_accumulate_until_they_are_cleared():
    def scenario(jit):
        model = network()
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        accumulate = jit(lambda x: model(x).sum().backward())
        update = jit(lambda: (optimizer.step(), optimizer.zero_grad()))
        for _ in range(2):
            for _ in range(3):
                yield accumulate(td.randn(2, 3)), grads(model)
            model(td.randn(2, 3)).sum().backward()
            model[0].bias.grad.assign(1)
            yield update(), grads(model), model.state_dict()

    agree(scenario, traces=3)


def test_nothing_kept_from_an_earlier_call_is_overwritten(device):
    def scenario(jit):
        model = nn.Linear(20, 20).to(device)
        step, kept = jit(training_step(model, optim.SGD(model.parameters(), lr=0.1))), []
        keepers = [model.state_dict, lambda: model.weight[1:].detach(), lambda: model.weight.grad.T, model.bias.numpy]
        for keep in [*keepers, lambda: grads(model), lambda: model.weight.detach().reshape(-1)]:
            kept += [step(td.randn(2, 20, device=device)), step(td.randn(2, 20, device=device)), keep()]
        x = td.randn(2, 20, device=device, requires_grad=True)
        pending = model(x).sum()
        step(td.randn(2, 20, device=device))
        pending.backward()
        yield kept, x.grad

    agree(scenario, traces=1)


def test_state_is_updated_in_place_even_when_programs_alternate():
    model = nn.Linear(20, 20)
    optimizer = optim.Adam(model.parameters())
    steps, addresses = [td.jit(training_step(model, optimizer)) for _ in range(2)], set()
    for n in range(8):
        steps[n % 2](td.randn(2 + n // 2 % 2, 20))
        addresses.add(tuple(cell._value.ctypes.data for p in model.parameters() for cell in (p, p._node)))
    assert len(addresses) == 1


def test_arguments_are_written_back_with_their_gradients():
    def scenario(jit):
        @jit
        def f(w, state, buffer):
            (w * w * state["n"]).sum().backward()
            state["n"].assign(state["n"] + 1)
            buffer[0] = 9
            return w, state["n"]

        for _ in range(2):
            w, state, buffer = td.randn(2, requires_grad=True), {"n": td.ones(2)}, np.zeros(2)
            for _ in range(2):
                result = f(w, state, buffer=buffer)
                yield w.grad, state, buffer, result[0] is w, result[1] is state["n"]

    agree(scenario, traces=2)


def test_an_argument_that_is_a_gradient_writes_through():
    def scenario(jit):
        w = td.ones(3, requires_grad=True)
        (w * 4).sum().backward()
        jit(lambda g: g.assign(g / 2))(w.grad)
        yield w.grad

    agree(scenario)


def test_one_tensor_under_two_names():
    def scenario(jit):
        captured, a, b = td.ones(2), td.randn(2), td.randn(2)

        @jit
        def f(x, y):
            x.assign(x + 1)
            captured.assign(captured * 2)
            return x + 10 * y + 100 * captured

        for x, y in [(a, b), (a, a), (b, a), (captured, a), (a, captured), (captured, captured), (b, b), (a, b)]:
            yield f(x, y), a, b, captured

    agree(scenario)


def test_tensors_may_swap_or_share_values():
    def scenario(jit):
        a, b, c = td.randn(300), td.randn(300), td.randn(300)

        @jit
        def f():
            old = a.copy()
            a.assign(b)
            b.assign(old)
            c.assign(b)
            return old, old, a + 0

        for _ in range(3):
            yield f(), a, b, c

    agree(scenario, traces=1)


def test_numpy_arguments_in_any_layout():
    base = np.arange(24.0).reshape(4, 6)
    unaligned = np.frombuffer(b"." + base[:2, :3].tobytes(), offset=1).reshape(2, 3)
    layouts = [base[:2, :3].copy(), base[::2, ::-2], base[:3, :2].T, base[:2, :3].astype(">f8"), unaligned]
    f = td.jit(lambda x: td.cumsum(x, axis=1))
    for array in [*layouts, np.broadcast_to(base[0, :3], (2, 3))]:
        np.testing.assert_array_equal(f(array).numpy(), array.cumsum(1))
    assert f.traces == 1
    assert f(base.astype("int32")).dtype == td.cumsum(base.astype("int32"), axis=1).dtype
    with pytest.raises(TypeError, match="argument x: dtype float16 is not supported"):
        f(base.astype("float16"))


def test_results_keep_their_containers():
    pair = collections.namedtuple("pair", "a b")
    f = td.jit(lambda x: {"p": pair(x + 1, [None, "word", 3]), "o": collections.OrderedDict(z=np.ones(2)), "e": ()})
    f(td.ones(2))["o"]["z"][0] = 5
    result = f(td.ones(2))
    assert (result["p"].a.tolist(), result["p"].b, result["e"]) == ([2, 2], [None, "word", 3], ())
    assert result["o"]["z"].tolist() == [1, 1]


def test_shapes_that_are_only_looked_at_are_guarded():
    f = td.jit(lambda x, like: x * like.shape[0])
    for like in (td.ones(2), td.ones(3), np.ones(4), np.ones(5)):
        assert f(td.ones(()), like).item() == len(like)


def test_backward_through_a_jitted_forward(device):
    def scenario(jit):
        model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.Tanh()).to(device)
        forward = jit(lambda x: (model(x), model(x).argmax(), model(x).detach(), x.sum()))
        for _ in range(2):
            x = td.randn(2, 3, requires_grad=True, device=device)
            results = forward(x * 2)
            (results[0] ** 2).sum().backward()
            yield results, [y.requires_grad for y in results], x.grad, grads(model)

    agree(scenario, traces=1)


def test_a_gradient_is_taken_at_the_forward_values():
    def scenario(jit):
        w, array, count = td.randn(3, requires_grad=True), np.ones(3, "float32"), td.ones(3)

        @jit
        def f(x):
            before = w * w * x * count
            count.assign(count + 1)
            w.assign(w * 2)
            return (before + w * w * array).sum()

        x = np.ones(3, "float32")
        results = [f(x), f(x)]
        x += 1
        array += 1
        (results[0] + results[1]).backward()
        yield w, w.grad

    agree(scenario)


def test_jit_composes_with_the_transforms():
    def scenario(jit):
        w = td.randn(3, requires_grad=True)
        f, x = jit(lambda x: td.tanh(x * w).sum()), td.randn(3)
        yield td.grad(f)(x), td.hessian(f)(x), td.jvp(f, (x,), (x,)), td.vmap(f)(td.stack([x, -x]))
        (td.grad(f)(x) ** 2).sum().backward()
        yield w.grad
        slope = jit(td.grad(lambda x: td.tanh(x * w).sum()))
        (slope(x) ** 2).sum().backward()
        yield w.grad, jit(td.vmap(td.sin))(x), jit(lambda x: td.scan(lambda c, v: (c + v, c), td.zeros(()), x))(x)

    agree(scenario)


def test_a_recurrent_step():
    def scenario(jit):
        lstm = nn.LSTM(2, 3)
        step = jit(training_step(lambda x: lstm(x)[0], optim.SGD(lstm.parameters(), lr=0.5)))
        for _ in range(2):
            yield step(td.randn(6, 1, 2)), lstm.state_dict()

    agree(scenario, traces=1)


def test_observers_see_the_function_itself():
    f = td.jit(lambda x: td.log(x).sum())
    assert td.gradcheck(f, td.Tensor([1.0, 2.0], requires_grad=True))
    with pytest.raises(FloatingPointError, match="log"), td.detect_anomaly():
        f(td.Tensor([-1.0]))


def test_program_traces_without_running():
    model = nn.Linear(3, 2, bias=False)
    before = model.weight.tolist()
    program, in_place = td.jit(training_step(model, optim.SGD(model.parameters(), lr=0.1))).program(td.ones((5, 3)))
    assert [(program.outputs[a].shape, program.inputs[b].shape) for a, b in in_place.items()] == [((2, 3), (2, 3))] * 2
    assert (model.weight.tolist(), model.weight.grad) == (before, None)
