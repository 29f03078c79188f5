import copy
import json

import numpy as np
import pytest
import torch

import tinygrad_de as td
from tinygrad_de import nn, optim

CASES = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "dampening": 0.3}),
    ("SGD", {"lr": 0.02, "momentum": 0.9, "nesterov": True}),
    ("Adam", {"lr": 0.05}),
    ("Adam", {"lr": 0.05, "betas": (0.5, 0.6), "eps": 1e-2, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.05}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.5, "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]
each_case = pytest.mark.parametrize(("name", "options"), CASES)


class Problem:
    """A small regression in either library. The third parameter has a gradient only on request."""

    def __init__(self, library, name, options, seed=0, dtype="float64", device="cpu"):
        random = np.random.default_rng(seed)
        rows, columns = random.integers(1, 6, 2)
        arrays = [random.normal(size=shape).astype(dtype) for shape in [(rows, columns), (columns,), (), (7, rows)]]
        make = torch.tensor if library is torch else lambda data, **flags: td.Tensor(data, device=device, **flags)
        self.params, self.x = [make(array, requires_grad=True) for array in arrays[:3]], make(arrays[3])
        groups = [{"params": self.params[:1]}, {"params": self.params[1:], "lr": 0.03}]
        self.optimizer, self.library = getattr(library.optim, name)(groups, **options), library

    def step(self, use_third=True):
        weight, bias, offset = self.params
        self.optimizer.zero_grad()
        ((self.library.tanh(self.x @ weight + bias) - (offset if use_third else 1)) ** 2).mean().backward()
        self.optimizer.step()

    def values(self):
        return np.concatenate([parameter.detach().numpy().ravel() for parameter in self.params])


@each_case
def test_twenty_steps_match_pytorch_with_groups_and_skipped_parameters(name, options, device):
    for seed in range(3 if device == "cpu" else 1):
        ours, theirs = Problem(td, name, options, seed, device=device), Problem(torch, name, options, seed)
        for number in range(20):
            for problem in (ours, theirs):
                problem.step(number % 3 == 1)
            np.testing.assert_allclose(ours.values(), theirs.values(), rtol=1e-10, atol=1e-12)


@each_case
def test_twenty_jitted_float32_steps_match_pytorch_while_the_rate_changes(name, options):
    ours, theirs = Problem(td, name, options, dtype="float32"), Problem(torch, name, options, dtype="float32")
    step = td.jit(ours.step)
    for number in range(20):
        ours.optimizer.param_groups[1].lr = theirs.optimizer.param_groups[1]["lr"] = 0.03 / (1 + number)
        step()
        theirs.step()
        np.testing.assert_allclose(ours.values(), theirs.values(), rtol=2e-5, atol=2e-6)
    assert ours.values().dtype == np.float32


@each_case
def test_a_loaded_state_resumes_bit_for_bit(name, options):
    first, second = (Problem(td, name, given, dtype="float32") for given in (options, {"lr": 7.0}))
    for _ in range(4):
        first.step()
    saved, values = first.optimizer.state_dict(), [parameter.numpy() for parameter in first.params]
    for _ in range(4):
        first.step()
    second.optimizer.load_state_dict(
        {
            key: item.numpy() if isinstance(item, td.Tensor) else json.loads(json.dumps(item))
            for key, item in saved.items()
        }
    )
    for parameter, value in zip(second.params, values):
        parameter.assign(value)
    for _ in range(4):
        second.step()
    np.testing.assert_array_equal(first.values(), second.values())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.update(kind="SGD"), "state of SGD"),
        (lambda saved: saved.pop("1.1.square"), "1 missing"),
        (lambda saved: saved.update({"2.lr": 0.1}), "1 unexpected"),
        (lambda saved: saved.update({"1.1.mean": np.zeros(9)}), r"shape \(9,\)"),
        (lambda saved: saved.update({"1.lr": -1}), "lr must be"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(damage, message):
    problem = Problem(td, "Adam", {})
    saved = problem.optimizer.state_dict()
    problem.step()
    before = problem.optimizer.state_dict()
    damage(saved)
    with pytest.raises(ValueError, match=message):
        problem.optimizer.load_state_dict(saved)
    for key, value in problem.optimizer.state_dict().items():
        np.testing.assert_array_equal(value, before[key])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.05, "momentum": 0.8, "dampening": 0.3}),
        ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
        ("Adam", {"lr": 0.05, "betas": (0.9, 0.9)}),
        ("RMSprop", {"lr": 0.02, "momentum": 0.5, "alpha": 0.9}),
    ],
)
def test_l1_finds_the_lasso_solution_with_exact_zeros(name, options):
    target = td.Tensor([2.0, -1.5, 0.3, -0.1])
    weight, bias = (td.Tensor(np.ones(4, "float32"), requires_grad=True) for _ in range(2))
    optimizer = getattr(optim, name)([{"params": [weight], "l1": 0.5}, {"params": [bias]}], **options)
    for _ in range(300):
        weight.grad, bias.grad = weight - target, bias - target
        optimizer.step()
    np.testing.assert_allclose(weight.numpy()[:2], [1.5, -1.0], atol=1e-4)
    assert weight.tolist()[2:] == [0, 0]
    assert 0 not in bias.tolist()


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "changes"),
    [
        ("Adam", {}, {"betas": (0.5, 0.9)}),
        ("AdamW", {"amsgrad": True, "betas": (0.0, 0.5)}, {"betas": (0.9, 0.99), "eps": 1e-3, "weight_decay": 0.3}),
        ("SGD", {}, {"momentum": 0.5, "dampening": 0.3}),
        ("SGD", {"momentum": 0.9}, {"dampening": 0.3}),
        ("RMSprop", {"momentum": 0.5}, {"alpha": 0.5, "momentum": 0.9}),
    ],
)
def test_options_changed_in_mid_run_and_back_act_as_in_pytorch(name, options, changes, jitted):
    ours, theirs = Problem(td, name, options), Problem(torch, name, options)
    step = td.jit(ours.step) if jitted else ours.step
    for settings in ({}, changes, {key: ours.optimizer.param_groups[0][key] for key in changes}):
        for group in (*ours.optimizer.param_groups, *theirs.optimizer.param_groups):
            for key, value in settings.items():
                group[key] = value
        for _ in range(3):
            step()
            theirs.step()
        np.testing.assert_allclose(ours.values(), theirs.values(), rtol=1e-10)


def test_a_parameter_listed_twice_is_updated_once():
    weight = td.Tensor(1.0, requires_grad=True)
    weight.grad = 1.0
    optim.SGD([weight, ("again", weight)], lr=0.25).step()
    assert weight.item() == 0.75


def test_the_rate_reads_back_exactly_and_options_can_change_between_jitted_steps():
    eager, compiled = Problem(td, "SGD", {"lr": 0.1}), Problem(td, "SGD", {"lr": 0.1})
    for problem, step in ((eager, eager.step), (compiled, td.jit(compiled.step))):
        for change in ({}, {"momentum": 0.5}, {"momentum": 0.9}, {"weight_decay": 0.5}, {"lr": 0.007}):
            for key, value in change.items():
                problem.optimizer.param_groups[0][key] = value
            step()
            step()
    np.testing.assert_allclose(compiled.values(), eager.values(), rtol=1e-12)
    assert (eager.optimizer.lr, eager.optimizer.param_groups[1]["lr"]) == (0.007, 0.03)
    eager.optimizer.lr = 0.01
    assert [group.lr for group in eager.optimizer.param_groups] == [0.01, 0.01]


@pytest.mark.parametrize("compile_step", [lambda step: step, lambda step: td.jit(step)], ids=["eager", "jit"])
def test_state_follows_a_model_that_is_moved(compile_step, device):
    model = nn.Linear(2, 1)
    optimizer = optim.Adam(model.parameters())

    @compile_step
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step(td.ones((3, 2)))
    model.to(device).to(np.float64)
    step(td.ones((3, 2), dtype="float64", device=device))
    mean = optimizer.state_dict()["0.1.mean"]
    assert (mean.dtype, mean.device) == (np.float64, device)
    np.testing.assert_allclose(mean.numpy(), [3 * (1 - 0.9**2)], rtol=1e-6)


def test_state_follows_a_model_from_one_gpu_to_another(stand_in):
    model = nn.Linear(2, 1)
    optimizer = optim.Adam(model.parameters())
    for device in ("cuda", "cuda:1"):
        model.to(device)
        optimizer.zero_grad()
        model(td.ones((3, 2), device=device)).sum().backward()
        optimizer.step()
    mean = optimizer.state_dict()["0.1.mean"]
    assert mean.device == "cuda:1"
    np.testing.assert_allclose(mean.numpy(), [3 * (1 - 0.9**2)], rtol=1e-6)


def test_a_deep_copy_of_model_and_optimizer_trains_apart():
    model = nn.Linear(2, 1)
    twin, optimizer = copy.deepcopy((model, optim.Adam(model.parameters(), lr=0.5)))
    twin(td.ones((1, 2))).sum().backward()
    optimizer.step()
    np.testing.assert_allclose(twin.bias.numpy(), model.bias.numpy() - 0.5, atol=1e-6)


def test_zero_grad_can_keep_zeros():
    used, unused = td.Tensor([1.0], requires_grad=True), td.Tensor([1.0], requires_grad=True)
    used.grad = [3.0]
    optim.SGD([used, unused]).zero_grad(set_to_none=False)
    assert (used.grad.tolist(), unused.grad) == ([0], None)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: optim.SGD([]), "no parameters"),
        (lambda w: optim.SGD(nn.Sequential(nn.Linear(1, 1))), r"model.parameters\(\)"),
        (lambda w: optim.SGD({w}), "fixed order"),
        (lambda w: optim.SGD([w * 2]), "result of an operation"),
        (lambda w: optim.SGD([np.ones(2)]), "must be a Tensor"),
        (lambda w: optim.SGD([w], lr=float("nan")), "lr must be"),
        (lambda w: optim.SGD([w], nesterov=True), "needs a momentum"),
        (lambda w: optim.Adam([w], betas=(0.9, 1.0)), "below 1"),
        (lambda w: optim.Adam([{"params": [w], "weigth_decay": 1}]), "no option 'weigth_decay'"),
        (lambda w: optim.Adam([{"params": [w]}, {"params": [w]}]), "two groups"),
        (lambda w: optim.Adam([{"params": [w]}, w]), "must be a dict"),
    ],
)
def test_bad_arguments_are_explained(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(td.Tensor([1.0], requires_grad=True))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("clip_grad_norm_", (limit, order)) for limit, order in [(1.0, 2), (99.0, 2), (0.5, 1), (0.5, float("inf"))]]
    + [("clip_grad_value_", (0.5,))],
)
def test_clipping_matches_pytorch_eagerly_and_under_jit(name, arguments, device):
    grads = [np.random.default_rng(0).normal(size=shape) for shape in [(2, 3), ()]]
    theirs = [torch.zeros(grad.shape, dtype=torch.float64) for grad in grads]
    ours = [td.Tensor(grad, device=device, requires_grad=True) for grad in [*grads, np.ones(2)]]
    for parameter, grad in zip(theirs, grads):
        parameter.grad = torch.tensor(grad)
    expected = getattr(torch.nn.utils, name)(theirs, *arguments)

    def clip():
        return getattr(optim, name)(ours, *arguments)

    for run in (clip, td.jit(clip)):
        ours[0].grad, ours[1].grad = grads
        norm = run()
        assert norm is expected is None or norm.item() == pytest.approx(expected.item(), rel=1e-12)
        for our, their in zip(ours, theirs):
            np.testing.assert_allclose(our.grad.numpy(), their.grad.numpy(), rtol=1e-12)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float64", 1e200)])
def test_gradients_whose_squares_overflow_are_still_clipped_to_the_limit(dtype, size):
    weight = td.Tensor([0.0, 0.0], dtype=dtype, requires_grad=True)
    weight.grad = np.array([3, 4]) * size
    optim.clip_grad_norm_(weight, 5)
    np.testing.assert_allclose(weight.grad.numpy(), [3, 4], rtol=1e-6)


def test_a_group_reads_and_updates_like_a_dict():
    weight = td.Tensor([1.0], requires_grad=True)
    (group,) = optim.SGD([weight], lr=0.5).param_groups
    assert "momentum" in group and "betas" not in group
    assert (group.get("lr"), group.get("name", "none")) == (0.5, "none")
    group.update({"nesterov": True, "lr": 0.25}, momentum=0.9)
    assert dict(group) == dict(group.items())
    assert [group[name] for name in ("nesterov", "lr", "momentum")] == [True, 0.25, 0.9]
    for changes in ({"lr": 0.1, "momentum": -1}, {"lr": -1, "momentum": 0.5}):
        with pytest.raises(ValueError, match="-1"):
            group.update(changes)
    assert (group.lr, group["momentum"]) == (0.25, 0.9)
