"""Learning-rate schedules, under PyTorch's names. Call `schedule.step()` after `optimizer.step()`, or once an epoch.

Most get the next rate from the present one, so several can act on one optimizer, and a rate set by hand carries on.
"""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_de.arrays import elementwise
from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import FLOAT64, INT64
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, wrap, write
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.ops.indexing import CHECK_RANGE
from tinygrad_de.optim import first_order
from tinygrad_de.optim.base import Optimizer, check_keys, check_kind, saved_tensor
from tinygrad_de.optim.groups import checked_number
from tinygrad_de.programs.trees import flatten

# Outside a trace the formulas run on Python numbers: on tensors they would take longer than a small compiled step.
_ON_NUMBERS = SimpleNamespace(cos=math.cos, where=lambda condition, a, b: a if condition else b)
_next_age = itertools.count().__next__


class LRScheduler:
    """Base of the schedules. A subclass sets its attributes, calls `__init__`, and defines `rate` or `get_lr`.

    `get_lr` is PyTorch's way. It reads Python numbers, so such a schedule steps outside `td.jit`.

    >>> from tinygrad_de.optim import SGD
    >>> class Inverse(LRScheduler):
    ...     def get_lr(self):
    ...         return [start / (1 + self.last_epoch) for start in self.base_lrs]
    >>> schedule = Inverse(SGD([Tensor(0.0, requires_grad=True)], lr=1.0))
    >>> schedule.step() or schedule.get_last_lr()
    [0.5]
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        name = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{name}: expected an optimizer, got {type(optimizer).__name__}")
        if last_epoch != -1:
            raise ValueError(
                f"{name}: got last_epoch={last_epoch}. To resume, build it afresh and call load_state_dict"
            )
        self.optimizer, self.age = optimizer, _next_age()
        self.count = Tensor(-1, dtype=FLOAT64)
        self.starts = [group.rate.copy() for group in optimizer.param_groups]
        for group, start in zip(optimizer.param_groups, self.starts):
            if group.initial_rate is None:
                group.initial_rate = start
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self._begin()

    def _begin(self) -> None:
        self.step()

    @property
    def last_epoch(self) -> int:
        """How many steps were taken."""
        return int(self.count)

    @last_epoch.setter
    def last_epoch(self, steps: int) -> None:
        if "count" in vars(self):  # Subclasses often set it before they call `__init__`.
            self.count.assign(steps)

    @property
    def _step_count(self) -> int:
        return self.last_epoch + 1  # Published schedules read it.

    def rate(self, m: Any, present: Any, start: Any, count: Any) -> Any:
        """A group's rate after `count` steps, from its `present` one and its rate at the `start`.

        The three are numbers, or tensors inside a jitted step. So use only operators, `m.cos` and `m.where`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no rule for the rate. Define get_lr(self) or rate")

    def get_lr(self) -> list[float]:
        """Each group's rate after `last_epoch` steps. `step` calls it; to look at the rates, use `get_last_lr`."""
        count = int(self.count._value)
        return [
            self.rate(_ON_NUMBERS, float(group.rate._value), float(start._value), count)
            for group, start in zip(self.optimizer.param_groups, self.starts)
        ]

    @property
    def in_python(self) -> bool:
        """Whether a subclass has replaced `get_lr` or `step`, which then cannot be compiled."""
        return any(method.__module__ != __name__ for method in (type(self).get_lr, type(self).step))

    def step(self) -> None:
        """Set the learning rates for the next step."""
        name, groups = type(self).__name__, self.optimizer.param_groups
        if len(groups) != len(self.starts):
            raise ValueError(f"{name}: the optimizer has gained a group. Make a new schedule")
        if current_mode().trace is not None:
            if self.in_python:
                raise TraceError(f"{name}: get_lr works on Python numbers. Call schedule.step() outside td.jit")
            self.count.assign(self.count + 1)
            for group, start in zip(groups, self.starts):
                group.rate.assign(self.rate(elementwise, group.rate, start, self.count))
            return
        count = int(self.count._value) + 1
        write(self.count, np.array(count, FLOAT64))
        try:
            rates = [float(rate) for rate in self.get_lr()]
            if len(rates) != len(groups):
                raise ValueError(f"{name}: get_lr gave {len(rates)} rates for {len(groups)} groups. Give one for each")
            for rate in rates:
                if not 0 <= rate < math.inf:
                    raise ValueError(f"{name}: step {count} gives the rate {rate}. Keep it finite and >= 0")
        except BaseException:
            write(self.count, np.array(count - 1, FLOAT64))
            raise
        for group, rate in zip(groups, rates):
            write(group.rate, np.array(rate))

    def get_last_lr(self) -> list[float]:
        """The present rate of each group."""
        return [group.lr for group in self.optimizer.param_groups]

    def _state(self) -> dict[str, Tensor]:
        state = {"count": self.count}
        for number, (group, start) in enumerate(zip(self.optimizer.param_groups, self.starts)):
            state |= {f"{number}.lr": group.rate, f"{number}.start": start}
        return state

    def state_dict(self) -> dict[str, Any]:
        """The progress and the present rates. Load them into a schedule that was built with the same arguments."""
        saved: dict[str, Any] = {name: tensor.copy() for name, tensor in self._state().items()}
        if self.in_python:  # It may count restarts and the like in attributes of its own.
            saved["attributes"] = copy.deepcopy(plain_attributes(self))
        return {"kind": type(self).__name__} | saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave. If it does not fit, nothing changes."""
        operation, state = check_kind(self, saved), self._state()
        check_keys(operation, set(saved) - {"attributes"}, ["kind", *state])
        attributes = dict(saved.get("attributes", {}))
        for name, value in {name: saved_tensor(operation, saved, name, ()) for name in state}.items():
            state[name].assign(value)
        if self.in_python:
            vars(self).update(copy.deepcopy(attributes))


_LRScheduler = LRScheduler  # The name that most published schedules derive from.


def plain_attributes(owner: object) -> dict[str, Any]:
    """Those that hold only numbers, text and None: the arguments of a schedule or an optimizer."""
    return {
        name: value
        for name, value in getattr(owner, "__dict__", {}).items()
        if name != "age" and all(isinstance(leaf, int | float | str | np.number | None) for leaf in flatten(value)[0])
    }


class StepLR(LRScheduler):
    """Multiply the rate by `gamma` every `step_size` steps.

    >>> from tinygrad_de.optim import SGD
    >>> optimizer = SGD([Tensor(0.0, requires_grad=True)], lr=1.0)
    >>> schedule = StepLR(optimizer, step_size=2, gamma=0.5)
    >>> [schedule.step() or optimizer.lr for _ in range(4)]
    [1.0, 0.5, 0.5, 0.25]
    """

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size = as_count(type(self).__name__, "step_size", step_size)
        self.gamma = checked_number(type(self).__name__, "gamma", gamma)
        super().__init__(optimizer)

    def rate(self, m: Any, present: Any, start: Any, count: Any) -> Any:
        return m.where((count > 0) & (count % self.step_size == 0), present * self.gamma, present)


class ExponentialLR(StepLR):
    """Multiply the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(LRScheduler):
    """Multiply the rate by `gamma` at each of the steps in `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Sequence[int], gamma: float = 0.1) -> None:
        self.milestones = tuple(as_count("MultiStepLR", "a milestone", step, 0) for step in milestones)
        self.gamma = checked_number("MultiStepLR", "gamma", gamma)
        super().__init__(optimizer)

    def rate(self, m: Any, present: Any, start: Any, count: Any) -> Any:
        for milestone in self.milestones:
            present = m.where(count == milestone, present * self.gamma, present)
        return present


class CosineAnnealingLR(LRScheduler):
    """After t steps the rate is eta_min + (start - eta_min) * (1 + cos(pi * t / T_max)) / 2, also past `T_max`.

    >>> from tinygrad_de.optim import SGD
    >>> optimizer = SGD([Tensor(0.0, requires_grad=True)], lr=1.0)
    >>> schedule = CosineAnnealingLR(optimizer, T_max=3)
    >>> [schedule.step() or round(optimizer.lr, 6) for _ in range(3)]
    [0.75, 0.25, 0.0]
    """

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0) -> None:
        self.T_max = as_count("CosineAnnealingLR", "T_max", T_max)
        self.eta_min = checked_number("CosineAnnealingLR", "eta_min", eta_min)
        super().__init__(optimizer)

    def rate(self, m: Any, present: Any, start: Any, count: Any) -> Any:
        # The half angle avoids the cancellation in 1 + cos near the end. No float has a cosine of exactly 0.
        now, before = (m.cos(step * (math.pi / 2 / self.T_max)) for step in (count, count - 1))
        leaving_floor = (count - 1) % (2 * self.T_max) == self.T_max
        height = m.where(leaving_floor, start - self.eta_min, (present - self.eta_min) / (before * before))
        return m.where(count > 0, self.eta_min + height * now * now, present)


class LinearLR(LRScheduler):
    """Warm-up: the rate's factor goes in a straight line from `start_factor` to `end_factor` in `total_iters` steps.

    >>> from tinygrad_de.optim import SGD
    >>> optimizer = SGD([Tensor(0.0, requires_grad=True)], lr=1.0)
    >>> schedule = LinearLR(optimizer, start_factor=0.25, total_iters=3)
    >>> [optimizer.lr] + [schedule.step() or optimizer.lr for _ in range(4)]
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1, total_iters: int = 5
    ) -> None:
        self.first = checked_number("LinearLR", "start_factor", start_factor)
        self.last = checked_number("LinearLR", "end_factor", end_factor)
        self.length = as_count("LinearLR", "total_iters", total_iters)
        if not self.first:
            raise ValueError("LinearLR: a rate of 0 cannot grow by a factor. Use start_factor=1 / total_iters")
        super().__init__(optimizer)

    def rate(self, m: Any, present: Any, start: Any, count: Any) -> Any:
        rising = (count > 0) & (count <= self.length)
        now, before = (self.first * (self.length - step) + self.last * step for step in (count, count - 1))
        later = m.where(rising, present * now / m.where(rising, before, 1), present)
        return m.where(count == 0, present * self.first, later)


class LambdaLR(LRScheduler):
    """The rate is its start times `lr_lambda(steps)`. Inside a jitted step, `steps` is a tensor."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[Any], Any]) -> None:
        if not callable(lr_lambda):
            raise TypeError(f"LambdaLR: lr_lambda must be one function of the step, got {type(lr_lambda).__name__}")
        self.factor = lr_lambda
        super().__init__(optimizer)

    def rate(self, m: Any, present: Any, start: Any, count: Any) -> Any:
        return start * self.factor(count)


class OneCycleLR(LRScheduler):
    """One rise and one fall of the rate in `total_steps` batches, while the momentum does the opposite.

    The rate goes from max_lr / div_factor to `max_lr` in the first `pct_start` of the steps, and then to its start
    divided by `final_div_factor`, along half a cosine ("cos") or a line ("linear"). With `three_phase` it first falls
    as it rose. The momentum, or Adam's first beta, goes from `max_momentum` to `base_momentum` and back.

    >>> from tinygrad_de.optim import SGD
    >>> optimizer = SGD([Tensor(0.0, requires_grad=True)])
    >>> schedule = OneCycleLR(optimizer, max_lr=1.0, total_steps=5, pct_start=0.6)
    >>> [optimizer.lr] + [schedule.step() or round(optimizer.lr, 2) for _ in range(4)]
    [0.04, 0.52, 1.0, 0.5, 0.0]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
    ) -> None:
        name = "OneCycleLR"
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{name}: expected an optimizer, got {type(optimizer).__name__}")
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError(f"{name}: the length is unknown. Pass total_steps, or epochs and steps_per_epoch")
            total_steps = as_count(name, "epochs", epochs) * as_count(name, "steps_per_epoch", steps_per_epoch)
        self.total_steps = as_count(name, "total_steps", total_steps)
        groups = optimizer.param_groups
        peaks = list(max_lr) if isinstance(max_lr, Sequence) else [max_lr for _ in groups]
        rise = checked_number(name, "pct_start", pct_start) * self.total_steps
        knows_momentum = optimizer.update.__module__ == first_order.__name__
        for fault, message in [
            (
                anneal_strategy not in ("cos", "linear"),
                f"anneal_strategy is 'cos' or 'linear', got {anneal_strategy!r}",
            ),
            (len(peaks) != len(groups), f"got {len(peaks)} values of max_lr for {len(groups)} groups. Give one each"),
            (pct_start > 1, f"pct_start is a fraction from 0 to 1, got {pct_start}"),
            (not min(div_factor, final_div_factor) > 0, "div_factor and final_div_factor must be above 0"),
            (
                cycle_momentum and not knows_momentum,
                "this optimizer has no momentum to cycle. Pass cycle_momentum=False",
            ),
        ]:
            if fault:
                raise ValueError(f"{name}: {message}")
        starts = [checked_number(name, "max_lr", peak) / div_factor for peak in peaks]
        low = checked_number(name, "base_momentum", base_momentum, below=1)
        high = checked_number(name, "max_momentum", max_momentum, below=1)
        # At these steps the rate is these multiples of its start, and the momentum has these values.
        self.turns, self.factors, self.momenta = [0, rise - 1], [1, div_factor], [high, low]
        if three_phase:
            self.turns, self.factors, self.momenta = [0, rise - 1, 2 * rise - 2], [1, div_factor, 1], [high, low, high]
        self.turns.append(self.total_steps - 1)
        self.factors.append(1 / final_div_factor)
        self.momenta.append(high)
        self.curved, self.cycles = anneal_strategy == "cos", bool(cycle_momentum)
        for group, start in zip(groups, starts):
            group.lr = start
            if self.cycles:
                group.cycle_momentum(high)
        super().__init__(optimizer)

    def _between(self, m: Any, levels: list[float], count: Any) -> Any:
        """The value after `count` steps on the path through `levels`."""
        value: Any = levels[-1]
        phases = list(zip(self.turns, self.turns[1:], levels, levels[1:]))
        for begin, end, first, last in reversed(phases):
            share = (count - begin) / (end - begin) if end != begin else count * 0 + 1
            if self.curved:
                share = (1 - m.cos(math.pi * share)) / 2
            here = first + (last - first) * share
            value = here if end == self.turns[-1] else m.where(count <= end, here, value)
        return m.where(value > 0, value, 0)  # The step after the last lies beyond the line's end.

    def rate(self, m: Any, present: Any, start: Any, count: Any) -> Any:
        if isinstance(count, Tensor):
            apply(CHECK_RANGE, count.astype(INT64), low=0, high=self.total_steps + 1, what="OneCycleLR: step")
        elif count > self.total_steps:
            raise ValueError(f"OneCycleLR: step {count} is past the cycle. Raise total_steps from {self.total_steps}")
        return start * self._between(m, self.factors, count)

    def step(self) -> None:
        super().step()
        if not self.cycles:
            return
        if current_mode().trace is None:
            momentum = self._between(_ON_NUMBERS, self.momenta, self.last_epoch)
        else:
            momentum = self._between(elementwise, self.momenta, self.count)
        for cycled in self._cycled().values():
            cycled.assign(momentum)

    def _cycled(self) -> dict[str, Tensor]:
        groups = enumerate(self.optimizer.param_groups)
        return {f"{number}.momentum": group.cycled for number, group in groups if group.cycled is not None}

    def _state(self) -> dict[str, Tensor]:
        return super()._state() | self._cycled()


class SequentialLR(LRScheduler):
    """One schedule after another, such as warm-up then cosine. Each begins afresh, the later ones at `milestones`."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        self.parts = tuple(schedulers)
        self.beginnings = (0, *[as_count("SequentialLR", "a milestone", step) for step in milestones])
        if len(self.parts) != len(self.beginnings) or sorted(set(self.beginnings)) != list(self.beginnings):
            raise ValueError(
                f"SequentialLR: {len(self.parts)} schedules need {len(self.parts) - 1} rising milestones, "
                f"got {list(milestones)}"
            )
        for part in self.parts:
            if part.optimizer is not optimizer:
                raise ValueError(f"SequentialLR: its {type(part).__name__} has another optimizer. Give it this one")
            if type(part).step is not LRScheduler.step:
                raise ValueError(f"SequentialLR: {type(part).__name__} has its own way to step. Step it on its own")
        # Building the parts has changed the rates. The oldest part saw them before that.
        for group, start in zip(optimizer.param_groups, min(self.parts, key=lambda part: part.age).starts):
            group.lr = start
        super().__init__(optimizer)

    def rate(self, m: Any, present: Any, start: Any, count: Any) -> Any:
        chosen = present
        for part, beginning in zip(self.parts, self.beginnings):
            begun, own = count >= beginning, count - beginning
            candidate = part.rate(m, m.where(own == 0, start, present), start, m.where(begun, own, 0))
            chosen = m.where(begun, candidate, chosen)
        return chosen

    @property
    def in_python(self) -> bool:
        return super().in_python or any(part.in_python for part in self.parts)

    def get_lr(self) -> list[float]:
        number = bisect.bisect_right(self.beginnings, self.last_epoch) - 1
        part = self.parts[number]
        part.last_epoch, part.starts = self.last_epoch - self.beginnings[number], self.starts
        if not part.last_epoch:
            for group, start in zip(self.optimizer.param_groups, self.starts):
                group.lr = start
        return part.get_lr()


class ReduceLROnPlateau(LRScheduler):
    """Multiply the rate by `factor` once `step(metric)` has seen no improvement more than `patience` times running.

    An improvement beats the best so far by `threshold`: a share of it ("rel") or an amount ("abs"). After a reduction,
    `cooldown` steps do not count. Rates stay at or above `min_lr`. It reads the metric, so call it outside `td.jit`.

    >>> from tinygrad_de.optim import SGD
    >>> optimizer = SGD([Tensor(0.0, requires_grad=True)], lr=1.0)
    >>> schedule = ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    >>> [schedule.step(loss) or optimizer.lr for loss in (3.0, 2.0, 2.0, 2.5)]
    [1.0, 1.0, 1.0, 0.5]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
    ) -> None:
        name = "ReduceLROnPlateau"
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise ValueError(
                f"{name}: mode is 'min' or 'max', threshold_mode 'rel' or 'abs'; got {mode!r} and {threshold_mode!r}"
            )
        self.sign, self.relative = 1 if mode == "min" else -1, threshold_mode == "rel"
        self.factor = checked_number(name, "factor", factor, below=1)
        self.threshold = checked_number(name, "threshold", threshold)
        self.floor = checked_number(name, "min_lr", min_lr)
        self.patience = as_count(name, "patience", patience, 0)
        self.cooldown = as_count(name, "cooldown", cooldown, 0)
        self.best, self.waited, self.resting = (wrap(np.array(start)) for start in (math.inf, 0.0, 0.0))
        super().__init__(optimizer)

    def _begin(self) -> None:
        self.count.assign(0)

    def step(self, metric: float | Tensor) -> None:  # type: ignore[override]
        """Take note of a validation loss or score."""
        value, best = self.sign * float(metric), float(self.best)
        margin = self.threshold * (abs(best) if self.relative and math.isfinite(best) else 1)
        improved = value < best - margin
        waited = 0 if improved or self.resting > 0 else int(self.waited) + 1
        resting = max(int(self.resting) - 1, 0)
        if waited > self.patience:
            for group in self.optimizer.param_groups:
                group.lr = min(group.lr, max(group.lr * self.factor, self.floor))
            waited, resting = 0, self.cooldown
        self.count.assign(self.count + 1)
        self.best.assign(value if improved else best)
        self.waited.assign(waited)
        self.resting.assign(resting)

    def _state(self) -> dict[str, Tensor]:
        return super()._state() | {"best": self.best, "waited": self.waited, "resting": self.resting}
