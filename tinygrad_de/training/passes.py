"""One pass of a model over its data, to train it or to measure it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.engine.modes import no_grad
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.jitting import jit
from tinygrad_de.nn import Module
from tinygrad_de.optim import LBFGS, Optimizer, clip_grad_norm_
from tinygrad_de.optim.lr_scheduler import LambdaLR, LRScheduler
from tinygrad_de.optim.swa_utils import AveragedModel
from tinygrad_de.training import tally
from tinygrad_de.training.loading import Data
from tinygrad_de.training.means import map_tensors, tensors_in
from tinygrad_de.training.tally import Record, Tally, summary
from tinygrad_de.training.tasks import Loss, Metrics, Task, in_mode, rows_in
from tinygrad_de.transforms import scan

_UPDATES_PER_CALL = 2**26  # Of single weights, in one native loop: Ctrl-C and the progress bar wait for its end.
_CALLS_PER_CHECK = 256
# Below both, calling a step costs as much as running it. Larger steps gain more from threads, which a loop lacks.
_TINY_UPDATES, _TINY_BATCH = 2**17, 2**14
_EVALUATION_BATCH_SIZE = 256


def state_of(model: Module, optimizer: Optimizer | None = None) -> list[Tensor]:
    """The tensors that training changes."""
    groups = [] if optimizer is None else optimizer.param_groups
    own = [tensor for group in groups for state in group.states for tensor in state.values()]
    return [*model.parameters(), *model.buffers(), *own, *(tensor for group in groups for tensor in group.params)]


def has_finite_weights(model: Module) -> bool:
    """Buffers do not count: they may hold a deliberate infinity, as masks do."""
    return all(np.isfinite(x._data("fit")).all() for x in model.parameters() if x.requires_grad)


class Pass:
    """Runs an epoch. For data in memory, picking rows is inside the compiled step, so Python only loops.

    `step(batch)` handles one batch and returns its `summary`. By default it only measures. `between` is called after
    each, outside compiled code.
    """

    def __init__(
        self,
        task: Task,
        step: Callable[[Any], Tensor | Record] | None = None,
        *,
        compiled: bool,
        between: Callable[[], object] | None = None,
    ) -> None:
        self.task, self.between, self.tally = task, between, Tally(task.measures, task.weight.device)
        forward, measures, size, totals = task.forward, task.measures, task.loader.batch_size, self.tally.totals
        summed_up = step or no_grad()(lambda batch: summary(measures, forward(batch)))

        def run_batch(batch: Any) -> Record | None:
            found = summed_up(batch)
            if isinstance(found, Record):
                return found
            totals.assign(totals + found.to(totals.device))
            return None

        def one_batch(batch: Any) -> list[Record] | None:
            record = run_batch(batch)
            return record and [map_tensors(lambda x: x.reshape((1, *x.shape)), record)]

        def many_batches(rows: Any) -> list[Record] | None:
            whole, records = len(rows) - len(rows) % size, []
            if whole:
                stacked = scan(lambda _, batch: (None, run_batch(batch)), None, rows[:whole].reshape((-1, size)))[1]
                records += [stacked] if stacked else []
            if whole < len(rows):
                records += one_batch(rows[whole:]) or []
            return records

        self.rows_per_call = size
        self.call: Callable[[Any], list[Record] | None] = jit(one_batch) if compiled else one_batch
        if compiled and task.tensors is not None and between is None:
            weights = sum(weight.size for weight in task.model.parameters()) + 1
            numbers = size * sum(x.size // len(x) for x in task.tensors)
            if size == 1 or (
                size * weights <= _TINY_UPDATES and numbers <= _TINY_BATCH and task.weight.device == "cpu"
            ):
                self.rows_per_call, self.call = size * max(_UPDATES_PER_CALL // (size * weights), 1), jit(many_batches)

    def run(self, advance: Callable[[int], object] = int) -> dict[str, float]:
        """The loss and the metrics of an epoch, which ends early if the weights are ruined. `advance` counts rows."""
        call, between, in_memory = self.call, self.between, self.task.tensors is not None
        records: list[Record] = []
        kept = size = 0
        self.tally.begin()
        for number, batch in enumerate(self.task.batches(self.rows_per_call), 1):
            if latest := call(batch):
                if kept >= tally.MOST_KEPT:
                    self.tally.add(records)
                    records, kept = [], 0
                if not (in_memory and size):
                    size = sum(x.size for x in tensors_in(latest))
                records += latest
                kept += size
            if between is not None:
                between()
            advance(len(batch) if in_memory else rows_in(batch[-1]))
            if number % _CALLS_PER_CHECK == 0:
                loss = latest[-1].numbers.numpy()[-1, 0] if latest else self.tally.totals.numpy()[0]
                if not math.isfinite(loss) and not has_finite_weights(self.task.model):
                    return dict.fromkeys(self.task.measures, math.nan)
        if records:
            self.tally.add(records, last=True)
        return self.tally.results()

    def measure(self) -> dict[str, float]:
        """`run` in eval mode."""
        with in_mode(self.task.model, training=False):
            return self.run()


def _runs_users_code(schedule: LRScheduler) -> bool:
    """Such code may branch on the number of the step, or look it up."""
    parts = getattr(schedule, "parts", ())
    return schedule.in_python or isinstance(schedule, LambdaLR) or any(map(_runs_users_code, parts))


def training_pass(
    task: Task,
    optimizer: Optimizer,
    *,
    compiled: bool,
    penalty: Callable[[], Tensor] | None = None,
    clip_norm: float | None = None,
    schedule: LRScheduler | None = None,
    average: AveragedModel | None = None,
) -> Pass:
    """A pass that takes a step of the optimizer, and of `schedule` and `average`, for each batch."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{task.operation}: got {optimizer!r:.60} as optimizer. Pass optim.Adam(model.parameters())")
    weights, model, forward, measures = optimizer.parameters(), task.model, task.forward, task.measures
    if not {id(weight) for weight in weights if weight.requires_grad} & set(map(id, task.model.parameters())):
        raise ValueError(
            f"{task.operation}: the optimizer holds no trainable parameter of this model, so nothing would be learned. "
            "Build it from model.parameters(), and thaw some"
        )

    reached = list({id(weight): weight for weight in [*weights, *task.model.parameters()]}.values())

    between = None
    if schedule is not None and _runs_users_code(schedule):
        between, schedule = schedule.step, None

    def forget_gradients() -> None:
        for weight in reached:
            weight.grad = None

    def find_gradient(batch: Any) -> tuple[Tensor, Tensor | Record]:
        forget_gradients()
        measured = forward(batch)
        cost = measured.numbers[0] if penalty is None else measured.numbers[0] + penalty()
        cost.backward()
        if clip_norm is not None:
            clip_grad_norm_(weights, clip_norm)
        return cost.detach(), summary(measures, measured)

    # L-BFGS decides in Python how often to evaluate, so only its evaluations are compiled.
    searches = isinstance(optimizer, LBFGS)
    evaluate_once = jit(find_gradient) if searches and compiled else find_gradient

    def step(batch: Any) -> Tensor | Record:
        evaluations = []

        def closure() -> Tensor:
            cost, summed_up = evaluate_once(batch)
            evaluations.append(summed_up)
            return cost

        optimizer.step(closure)
        forget_gradients()  # A compiled step need not store gradients that nobody can read.
        if schedule is not None:
            schedule.step()
        if average is not None:
            average.update_parameters(model)
        return evaluations[0]

    return Pass(task, step, compiled=compiled and not searches, between=between)


def evaluate(
    model: Module,
    data: Data,
    loss: Loss,
    metrics: Metrics = (),
    *,
    batch_size: int | None = None,
    compiled: bool = False,
) -> dict[str, float]:
    """The loss and the metrics of all the data, in eval mode. They do not depend on `batch_size`, 256 by default.

    `compiled` pays off for much data or a deep model.

    >>> from tinygrad_de import nn
    >>> evaluate(nn.Identity(), ([1.0, 2.0], [1.0, 4.0]), nn.functional.mse_loss)
    {'loss': 2.0}
    """
    task = Task("evaluate", model, data, loss, metrics, batch_size=batch_size, usual_size=_EVALUATION_BATCH_SIZE)
    return Pass(task, compiled=compiled).measure()
