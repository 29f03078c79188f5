"""Steps that store tensors, freeze layers or index by tensors compile, and guard only what they read."""

import functools
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.jit.twins import agree, training_step
from tinygrad_de import nn, optim


class Variational(nn.Module):
    def __init__(self):
        self.layer, self.codes = nn.Linear(3, 3), td.zeros(3)

    def forward(self, x):
        hidden = self.layer(x)
        self.kl = (hidden * hidden).mean()
        self.codes = 0.9 * self.codes + 0.1 * hidden.detach().mean(0)
        return hidden + self.codes


def test_a_stored_tensor_is_read_later_in_the_step_and_after_it():
    def scenario(jit):
        model, features, losses = Variational(), {}, []
        model.layer.register_forward_hook(lambda module, args, output: features.__setitem__("h", output))
        optimizer = optim.SGD(model.parameters(), lr=0.1)

        @jit
        def step(x):
            optimizer.zero_grad()
            loss = model(x).sum() + model.kl + features["h"].std()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())

        for _ in range(5):
            old = model.codes
            step(td.randn(4, 3))
            yield model.kl, model.codes, old, features["h"], losses, model.state_dict()["layer.weight"]

    assert agree(scenario)[0].traces <= 2


def test_a_tensor_stored_by_a_jitted_forward_carries_its_gradient():
    def scenario(jit):
        model = Variational()
        forward = jit(model)
        for _ in range(3):
            (forward(td.randn(4, 3)).sum() + model.kl).backward()
            yield model.layer.weight.grad

    agree(scenario)


def test_stored_objects_and_globals_are_made_anew_for_each_call():
    def scenario(jit):
        holder, outputs, last = SimpleNamespace(), [], None

        @jit
        def step(x):
            nonlocal last
            outputs.clear()
            outputs.extend([x + 1, x])
            last = holder.noise = td.distributions.Normal(x, 2.0)
            return last

        for _ in range(4):
            result = step(td.randn(2))
            yield outputs, result is last, result is holder.noise, result.log_prob(td.zeros(2))

    assert agree(scenario)[0].traces <= 2


@pytest.mark.parametrize("backward_inside", [True, False])
def test_a_gan_step_freezes_its_critic(backward_inside):
    def scenario(jit):
        generator, critic = nn.Linear(2, 3), nn.Linear(3, 1)

        @jit
        def step(z):
            critic.requires_grad_(False)
            fooled = critic(generator(z)).sum()
            critic.requires_grad_(True)
            loss = fooled + (critic(generator(z).detach()) ** 2).sum()
            if backward_inside:
                loss.backward()
            return loss

        for frozen in (False, False, True):
            critic.requires_grad_(not frozen)
            loss = step(td.randn(4, 2))
            if not backward_inside:
                loss.backward()
            yield generator.weight.grad, critic.weight.grad, critic.weight.requires_grad

    agree(scenario)


def test_freezing_counts_from_the_forward_pass_and_drops_no_gradient(run):
    generator, critic = nn.Linear(2, 3), nn.Linear(3, 1)
    optimizer, before = optim.SGD(generator.parameters(), lr=1), generator.bias.numpy()

    @run
    def step(z):
        critic.requires_grad_(False)
        loss = critic(generator(z)).sum()
        critic.requires_grad_(True)
        generator.weight.requires_grad = False
        loss.backward()
        generator.requires_grad_(False)
        optimizer.step()

    step(td.ones((1, 2)))
    assert critic.weight.grad is None and generator.weight.grad is not None and not generator.bias.requires_grad
    np.testing.assert_allclose(generator.bias.numpy(), before - critic.weight.numpy()[0], rtol=1e-6)


@pytest.mark.parametrize(
    "take",
    [
        lambda x, i: x[i : i + 8],
        lambda x, i: x[i + 1 : i + 1 + 8, 1],
        lambda x, i: x[i * 4 : (i + 1) * 4 : 2, ::-1],
        lambda x, i: x.T[[1, 0], i : 3 + i],
        lambda x, i: x[td.randint(0, i + 1, 5)],
        lambda x, i: td.stack([x[start : start + 3] for start in td.randint(10, size=2)]),
    ],
)
def test_tensors_may_place_a_slice_or_bound_a_draw(take, device):
    def scenario(jit):
        x, f = td.randn(20, 2, requires_grad=True, device=device), jit(take)
        for i in range(3):
            result = f(x, td.Tensor(i, device=device))
            result.sum().backward()
            yield result, x.grad

    agree(scenario, traces=1)


def test_a_traced_slice_needs_a_fixed_length_inside_its_axis():
    x = td.arange(10)
    with pytest.raises(IndexError, match="cannot be cut short"):
        td.jit(lambda i: x[i : i + 8])(td.Tensor(5))
    with pytest.raises(td.TraceError, match=r"x\[i : i \+ n\]"):
        td.jit(lambda i: x[i : i * 2])(td.Tensor(2))
    with pytest.raises(IndexError, match="low < high"):
        td.jit(lambda n: td.randint(0, n, 2))(td.Tensor(0))


def test_only_a_mask_that_stays_may_select():
    noise = td.jit(lambda x: x[td.rand(2) > 0.5])
    for function, arguments in ((noise, ()), (td.jit(lambda x, mask: x[mask]), (td.Tensor([True, False]),))):
        with pytest.raises(td.TraceError, match=r"x\[mask\].*td.where"):
            function(td.ones(2), *arguments)


def test_tables_and_layers_that_are_made_on_first_use():
    def scenario(jit):
        table = functools.lru_cache(8)(lambda size: td.sin(td.arange(size) * 0.5))

        class Lazy(nn.Module):
            layer = None

            def forward(self, x):
                if self.layer is None:
                    self.layer, self.centre = nn.Linear(x.shape[-1], 2), x.mean(0)
                return self.layer(x - self.centre) * table(len(x))[:, None]

        model = Lazy()
        forward = jit(model)
        for rows in (3, 3, 4, 3, 4, 4):
            result = forward(td.randn(rows, 5))
            result.sum().backward()
            yield result, table(rows), model.centre, model.layer.weight.grad

    assert agree(scenario)[0].traces <= 5


def test_a_failed_first_call_leaves_no_traced_tensor_in_a_cache():
    table = functools.cache(lambda: td.arange(3))
    with pytest.raises(IndexError):
        td.jit(lambda i: table()[i])(td.Tensor(7))
    assert table().tolist() == [0, 1, 2]


def test_what_is_never_read_is_never_guarded():
    class Trainer(nn.Module):
        def __init__(self):
            self.layer, self.step, self.history = nn.Linear(2, 2), 0, []
            self.data, self.config = np.broadcast_to(0.0, 1 << 26), {"scale": 2, "epoch": 0}
            self.optimizer, self.batches = optim.SGD(self.parameters(), lr=0.1), iter(range(9))

        def forward(self, x):
            return self.layer(x) * self.config["scale"] if x.ndim else self.step

        @td.jit
        def train_step(self, x):
            self.zero_grad()
            loss = self(x).sum()
            loss.backward()
            self.layer.weight.grad.data[0] = 0
            optim.clip_grad_norm_(self.parameters(), 1.0)
            self.optimizer.step()
            return loss.detach()

    trainer = Trainer()
    for _ in range(4):
        trainer.history.append(trainer.train_step(td.ones((1, 2))))
        trainer.step += 1
        trainer.config["epoch"] = trainer.latest = next(trainer.batches)
    assert Trainer.train_step.traces == 1


def test_a_scan_whose_body_counts_in_python_is_unrolled():
    def scenario(jit):
        @jit
        def f(xs):
            count, seen = 0, []

            def body(carry, x):
                nonlocal count
                count += 1
                seen.append(x)
                return carry + x * count, carry

            return td.scan(body, 0.0, xs), td.stack(seen), count

        yield f(td.arange(4.0))

    agree(scenario)


def test_no_trace_changes_what_another_thread_sees():
    model, config = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1)), SimpleNamespace(scale=0.5, table=np.ones(2))
    weight, views, asked, answered = model[0].weight, [], threading.Lock(), threading.Lock()

    def look():
        while asked.acquire() and config.scale:
            views.append((type(config.scale), type(model[1].p), type(config.table), weight.requires_grad))
            views.append(type(F.linear(td.ones(2), weight)._value))
            answered.release()

    class Pause(nn.Module):
        def forward(self, x):
            asked.release()
            answered.acquire()
            return x

    model.append(Pause())

    @td.jit
    def step(x):
        model.requires_grad_(False)
        y = td.functional_call(model, {"0.weight": weight * 2}, x) * config.scale + config.table
        model.requires_grad_(True)
        return y

    asked.acquire(), answered.acquire()
    thread = threading.Thread(target=look)
    thread.start()
    try:
        for config.scale, model[1].p in [(0.5, 0.1), (0.6, 0.2), (0.7, 0.3)]:
            step(td.ones(2))
    finally:
        config.scale = 0
        asked.release()
        thread.join()
    assert set(views) == {(float, float, np.ndarray, True), np.ndarray} and step.traces == 2


def test_a_user_defined_optimizer_builds_its_state_in_the_first_step():
    class Momentum:
        def __init__(self, parameters):
            self.parameters, self.state = list(parameters), {}

        def zero_grad(self):
            for p in self.parameters:
                p.grad = None

        @td.no_grad()
        def step(self):
            for p in self.parameters:
                state = self.state.setdefault(p, {"velocity": td.zeros_like(p)})
                state["velocity"] = 0.9 * state["velocity"] + p.grad
                p -= 0.1 * state["velocity"]

    def scenario(jit):
        model = nn.Linear(3, 2)
        step = jit(training_step(model, Momentum(model.parameters())))
        for _ in range(5):
            yield step(td.randn(4, 3)), model.state_dict()

    agree(scenario, traces=2)


def test_a_batch_object_may_be_new_on_each_call_and_arguments_keep_their_identities():
    class Batch:
        def __init__(self):
            self.x, self.weights = td.randn(3), td.rand(3).numpy()

    def scenario(jit):
        first = Batch()
        f = jit(lambda a, b: a.x * b.weights + (a is b) + (a in [first]))
        for a, b in [(Batch(), Batch()) for _ in range(6)] + [(Batch(),) * 2, (first, Batch())]:
            yield f(a, b)

    agree(scenario, traces=4)


def test_a_transform_finds_a_generator_inside_the_packages_own_layers():
    generator = np.random.default_rng(0)

    class Noisy(nn.Module):
        def __init__(self):
            self.generator = generator

        def forward(self, x):
            return x * self.generator.random()

    hooked = nn.Tanh()
    hooked.register_forward_hook(lambda module, args, output: output * generator.random())
    for layer in (Noisy(), hooked, lambda x: x * generator.random(), td.custom_vjp(lambda x: x * generator.random())):
        with pytest.raises(td.TraceError, match="draws from"):
            td.vmap(nn.Sequential(nn.Sequential(layer)))(td.ones((2, 2)))
