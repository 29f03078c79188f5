"""Choosing a learning rate: by trying a range of them, or from the curvature of the loss."""

from __future__ import annotations

import copy
import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.gradients import gradient_cell
from tinygrad_de.engine.autodiff import gradients
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn import Module
from tinygrad_de.optim import Optimizer
from tinygrad_de.programs.journal import Journal
from tinygrad_de.training.history import new_figure, save_figure
from tinygrad_de.training.loading import Data, DataLoader
from tinygrad_de.training.passes import Pass, state_of, training_pass
from tinygrad_de.training.tasks import Loss, Task, in_mode

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SAMPLE = 256


@contextmanager
def _trial(model: Module) -> Iterator[None]:
    """Run in training mode, then put back the weights, buffers, gradients and random state."""
    journal = Journal([*state_of(model), *filter(None, map(gradient_cell, model.parameters())), random.STATE])
    try:
        with in_mode(model, training=True), using(recording=True):
            yield
    finally:
        journal.restore()


class RangeTest(NamedTuple):
    """The rates that were tried, and the loss after the step at each."""

    rates: np.ndarray
    losses: np.ndarray

    @property
    def suggestion(self) -> float:
        """A tenth of the rate at which the loss was lowest: that rate is already at the edge of divergence."""
        return float(self.rates[self.losses.argmin()]) / 10

    def __repr__(self) -> str:
        return f"RangeTest(rates {self.rates[0]:.3g} to {self.rates[-1]:.3g}, suggestion {self.suggestion:.3g})"

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Draw the loss against the rate, with matplotlib, and save it if `path` is given."""
        figure, (panel,) = new_figure(1)
        panel.semilogx(self.rates, self.losses)
        panel.axvline(self.suggestion, color="grey", linestyle=":", label=f"suggestion {self.suggestion:.2g}")
        panel.set(xlabel="learning rate", ylabel="loss")
        panel.legend()
        return save_figure(figure, path)


def learning_rate_test(
    model: Module,
    data: Data,
    loss: Loss,
    optimizer: Optimizer,
    *,
    low: float = 1e-5,
    high: float = 10.0,
    steps: int = 200,
    batch_size: int | None = None,
    compiled: bool = True,
) -> RangeTest:
    """Train for `steps` batches while the rate grows from `low` to `high`, or until the loss has doubled.

    Each step is judged on the same 256 examples, since the losses of different batches differ more than a small step
    gains. The model, the optimizer and the random state are left as they were.

    >>> from tinygrad_de import nn, optim
    >>> model, x = nn.Linear(1, 1, bias=False), np.ones((8, 1))
    >>> test = learning_rate_test(model, (x, 5 * x), nn.functional.mse_loss, optim.SGD(model.parameters(), lr=1))
    >>> 0.01 < test.suggestion < 1
    True
    """
    as_count("learning_rate_test", "steps", steps, least=2)
    if not 0 < low < high < math.inf:
        raise ValueError(f"learning_rate_test: the rates must have 0 < low < high, got {low} and {high}")
    task = Task("learning_rate_test", model, data, loss, batch_size=batch_size, order="shuffled")
    task.loader = loader = copy.copy(task.loader)  # The epochs of a loader that was given stay as they were.
    if loader.examples is not None:
        loader.shuffle, loader.drop_last = True, loader.examples >= loader.batch_size
    training = training_pass(task, optimizer, compiled=compiled)
    batches = (batch for _ in itertools.count() for batch in task.batches())
    rates, saved = np.geomspace(low, high, steps), optimizer.state_dict()
    losses: list[float] = []
    try:
        with _trial(model):
            sample = loader.sample(_SAMPLE)
            held = Task(task.operation, model, DataLoader(lambda: sample, num_workers=0), loss)
            measuring = Pass(held, compiled=compiled)
            start = measuring.measure()["loss"]
            for rate, batch in zip(rates.tolist(), batches):
                optimizer.lr = rate
                training.call(batch)
                reached = measuring.measure()["loss"]
                if not reached <= start + abs(start):
                    break
                losses.append(reached)
    finally:
        optimizer.load_state_dict(saved)
    if not losses:
        raise ValueError(f"learning_rate_test: the first step took the loss from {start} to {reached}. Lower `low`")
    return RangeTest(rates[: len(losses)], np.array(losses))


def curvature(model: Module, data: Data, loss: Loss, *, iterations: int = 100, tolerance: float = 1e-4) -> float:
    """The largest eigenvalue of the loss's Hessian in the trainable weights, on all of `data` as one batch.

    Lanczos's method finds it from Hessian-vector products, to a relative `tolerance`, so the Hessian is never built.
    The model runs in training mode, with one dropout mask, and is left as it was.

    >>> from tinygrad_de import nn
    >>> model, data = nn.Linear(1, 1, bias=False), ([[3.0]], [[1.0]])  # The loss is (3 w - 1)².
    >>> round(curvature(model, data, nn.functional.mse_loss), 4)
    18.0
    """
    as_count("curvature", "iterations", iterations)
    task = Task("curvature", model, data, loss)
    if task.tensors is None:
        raise TypeError("curvature: the data must fit in one batch. Pass arrays (x, y), such as a sample of a dataset")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("curvature: the model has no trainable parameter. Thaw some with requires_grad_()")
    ends = np.cumsum([weight.size for weight in weights])
    with _trial(model):
        cost = task.forward(slice(None)).numbers[0]
        slopes = gradients([cost], [Tensor(1, dtype=cost.dtype, device=cost.device)], weights, create_graph=True)

    def hessian_times(vector: np.ndarray) -> np.ndarray:
        pairs = [(slope, part) for slope, part in zip(slopes, np.split(vector, ends[:-1])) if slope is not None]
        seeds = [Tensor(part.reshape(slope.shape), dtype=slope.dtype, device=slope.device) for slope, part in pairs]
        found = gradients([slope for slope, _ in pairs], seeds, weights, create_graph=False)
        return np.concatenate([np.zeros(w.size) if x is None else x.numpy().ravel() for x, w in zip(found, weights)])

    vector = np.random.default_rng(0).standard_normal(ends[-1])
    vector, previous = vector / np.linalg.norm(vector), np.zeros_like(vector)
    diagonal, below = [], [0.0]
    for _ in range(iterations):
        product = hessian_times(vector)
        if not np.isfinite(product).all():
            raise FloatingPointError("curvature: a second derivative is not finite. Run in td.detect_anomaly()")
        diagonal.append(vector @ product)
        residual = product - diagonal[-1] * vector - below[-1] * previous
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(below[1:], -1))
        below.append(float(np.linalg.norm(residual)))
        if below[-1] * abs(vectors[-1, -1]) <= tolerance * np.abs(values).max():  # It bounds the error.
            break
        vector, previous = residual / below[-1], vector
    else:
        message = f"curvature: {values[-1]:.4g} is only a lower bound after {iterations} iterations. Allow more"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return float(values[-1])


def optimal_learning_rate(model: Module, data: Data, loss: Loss) -> float:
    """1 / `curvature`: plain gradient descent then reaches the minimum of the steepest direction in one step.

    On a quadratic, lower rates creep, rates up to twice this oscillate, and higher ones diverge. Elsewhere it holds
    near the present weights only.
    """
    largest = curvature(model, data, loss)
    if largest <= 0:
        raise ValueError(
            f"optimal_learning_rate: the loss curves upwards in no direction here (curvature {largest:.3g}). "
            "Use learning_rate_test"
        )
    return 1 / largest
