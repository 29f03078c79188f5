import numpy as np
import pytest
import torch

import tinygrad_de as td
from tinygrad_de.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")  # PyTorch expects optimizer steps in between.


def own(library):
    """A schedule as PyTorch's users write them, with a restart that it keeps in attributes."""

    class Restarts(library.LRScheduler):
        def __init__(self, optimizer, last_epoch=-1):
            self.period, self.begun = 3, 0
            super().__init__(optimizer, last_epoch)

        def get_lr(self):
            if self.last_epoch - self.begun == self.period:
                self.begun, self.period = self.last_epoch, self.period * 2
                return [group["initial_lr"] for group in self.optimizer.param_groups]
            return [start / (1 + self.last_epoch - self.begun) for start in self.base_lrs]

    return Restarts


def halved(library):
    class Halved(library.CosineAnnealingLR):
        def get_lr(self):
            return [rate / 2 if self.last_epoch == self.T_max // 2 else rate for rate in super().get_lr()]

    return Halved


IN_PYTHON = {
    "get_lr": lambda m, o: [own(m)(o)],
    "get_lr over a built-in": lambda m, o: [halved(m)(o, 30)],
    "get_lr in a sequence": lambda m, o: [m.SequentialLR(o, [m.LinearLR(o, 0.1), own(m)(o)], [4])],
}
SCHEDULES = {
    "one cycle": lambda m, o: [m.OneCycleLR(o, [0.5, 2.0], total_steps=21)],
    "three lines": lambda m, o: [m.OneCycleLR(o, 1.0, None, 5, 5, anneal_strategy="linear", three_phase=True)],
    "step": lambda m, o: [m.StepLR(o, 3, 0.5)],
    "exponential": lambda m, o: [m.ExponentialLR(o, 0.9)],
    "milestones": lambda m, o: [m.MultiStepLR(o, [2, 5, 5, 11], 0.5)],
    "cosine": lambda m, o: [m.CosineAnnealingLR(o, 7, eta_min=0.01)],
    "warm-up": lambda m, o: [m.LinearLR(o, 0.1, total_iters=6)],
    "linear decay": lambda m, o: [m.LinearLR(o, 1.0, 0.0, 8)],
    "function": lambda m, o: [m.LambdaLR(o, lambda step: 1 / (1 + step))],
    "two at once": lambda m, o: [m.LinearLR(o, 0.1, total_iters=6), m.CosineAnnealingLR(o, 30)],
    "warm-up then cosine": lambda m, o: [m.SequentialLR(o, [m.LinearLR(o, 0.1), m.CosineAnnealingLR(o, 15)], [5])],
}
each_schedule = pytest.mark.parametrize("build", SCHEDULES.values(), ids=SCHEDULES)


def two_groups(library):
    return library.optim.SGD([{"params": [library.zeros(1)]}, {"params": [library.zeros(1)], "lr": 0.3}], lr=0.1)


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def advance(schedules):
    for schedule in schedules:
        schedule.step()


@each_schedule
@pytest.mark.parametrize("jitted", [False, True])
def test_rates_match_pytorch(build, jitted):
    ours, theirs = two_groups(td), two_groups(torch)
    our_schedules, their_schedules = build(lr_scheduler, ours), build(torch.optim.lr_scheduler, theirs)
    step = td.jit(lambda: advance(our_schedules)) if jitted else lambda: advance(our_schedules)
    for _ in range(21):
        np.testing.assert_allclose(rates(ours), rates(theirs), rtol=1e-10, atol=1e-16)
        step()
        advance(their_schedules)


@pytest.mark.parametrize("build", IN_PYTHON.values(), ids=IN_PYTHON)
def test_a_subclass_that_defines_get_lr_gives_pytorchs_rates_or_is_refused_under_jit(build):
    test_rates_match_pytorch(build, jitted=False)
    (schedule,) = build(lr_scheduler, two_groups(td))
    with pytest.raises(td.TraceError, match=r"outside td\.jit"):
        td.jit(schedule.step)()


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
@pytest.mark.parametrize("jitted", [False, True])
def test_one_cycle_also_moves_the_momentum_as_pytorch_does(name, jitted):
    def run(library, wrap):
        weight = (torch.tensor if library is torch else td.Tensor)(np.ones(3), requires_grad=True)
        optimizer = getattr(library.optim, name)([weight])
        schedule = library.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)

        @wrap
        def step():
            optimizer.zero_grad()
            library.sin(3 * weight).sum().backward()
            optimizer.step()
            schedule.step()

        for _ in range(12):
            step()
        with pytest.raises((ValueError, IndexError), match="13"):
            wrap(schedule.step)()
        return weight.tolist(), optimizer.param_groups[0]["betas" if name == "AdamW" else "momentum"]

    for ours, theirs in zip(run(td, td.jit if jitted else lambda step: step), run(torch, lambda step: step)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10)


@pytest.mark.parametrize("build", [*SCHEDULES.values(), IN_PYTHON["get_lr"]], ids=[*SCHEDULES, "get_lr"])
def test_a_loaded_schedule_resumes_exactly(build):
    first, second = two_groups(td), two_groups(td)
    second.lr = 5
    schedules, resumed = build(lr_scheduler, first), build(lr_scheduler, second)
    for _ in range(4):
        advance(schedules)
    for source, target in zip(schedules, resumed):
        target.load_state_dict(source.state_dict())
    for _ in range(12):
        assert rates(first) == rates(second)
        advance(schedules + resumed)


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1, "factor": 0.5},
        {"mode": "max", "patience": 2, "cooldown": 2, "threshold": 0.1, "min_lr": 0.002},
        {"patience": 0, "cooldown": 1, "factor": 0.8, "threshold": 0.2, "threshold_mode": "abs"},
    ],
)
def test_plateau_matches_pytorch_across_saving_and_loading(options):
    ours, theirs = two_groups(td), two_groups(torch)
    schedule = lr_scheduler.ReduceLROnPlateau(ours, **options)
    expected = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, **options)
    for metric in [*np.random.default_rng(0).uniform(1, 3, 25), np.nan, np.nan]:
        saved, schedule = schedule.state_dict(), lr_scheduler.ReduceLROnPlateau(ours, **options)
        schedule.load_state_dict(saved)
        schedule.step(td.Tensor(metric))
        expected.step(metric)
        assert rates(ours) == rates(theirs)
    assert ours.lr < 0.1


def test_bad_schedules_are_explained_and_change_nothing():
    optimizer = two_groups(td)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: 1 - 2 * step)
    with pytest.raises(ValueError, match="step 1 gives the rate"):
        schedule.step()
    with pytest.raises(ValueError, match="step_size must be at least 1"):
        lr_scheduler.StepLR(optimizer, 0)
    with pytest.raises(ValueError, match="1 rising milestones"):
        lr_scheduler.SequentialLR(optimizer, [schedule, schedule], [])
    with pytest.raises(ValueError, match="state of LambdaLR"):
        lr_scheduler.StepLR(optimizer, 1).load_state_dict(schedule.state_dict())
    assert rates(optimizer) == [0.1, 0.3]
