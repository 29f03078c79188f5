"""`fit`: the training loop."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import Any, Literal

from tqdm import tqdm

from tinygrad_de import optim
from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.engine.modes import current_mode, no_grad, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.nn import Module
from tinygrad_de.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau
from tinygrad_de.optim.swa_utils import AveragedModel
from tinygrad_de.training.experiments import Experiment
from tinygrad_de.training.history import VALIDATION, History
from tinygrad_de.training.loading import Data, DataLoader
from tinygrad_de.training.passes import Pass, training_pass
from tinygrad_de.training.runs import Run
from tinygrad_de.training.tasks import Loss, Metrics, Task, in_mode


class TrainingStopped(RuntimeWarning):
    """`fit` returned early, because the run diverged or was interrupted."""


def fit(
    model: Module,
    data: Data,
    loss: Loss,
    optimizer: optim.Optimizer | None = None,
    *,
    epochs: int = 10,
    batch_size: int | None = None,
    validation: Data | None = None,
    metrics: Metrics = (),
    patience: int | None = None,
    penalty: Callable[[], Tensor] | None = None,
    clip_norm: float | None = None,
    schedule: LRScheduler | None = None,
    schedule_every: Literal["epoch", "batch"] | None = None,
    average: AveragedModel | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callback: Callable[[History], object] | None = None,
    compiled: bool = True,
    progress: bool = True,
) -> History:
    """Train a model to lower `loss(model(x), y)`, and return the history. The model is left in the mode it came in.

    A run that diverges goes back to its last good weights, and Ctrl-C keeps the present ones. Both return, with a
    `TrainingStopped` warning and the reason in `history.stopped`.

    Args:
        data: Arrays or pandas tables `(x, y)` or `(x1, x2, ..., y)`, or a dataset of such examples, shuffled
            each epoch. Or a `DataLoader`, any iterable of batches, or a function that returns one.
            Floats take the model's dtype.
        optimizer: By default Adam, with its default rate.
        batch_size: 32 by default. With 1, updates are pattern by pattern, in a native loop.
        validation: Data to measure after each epoch, in eval mode.
        metrics: Functions like `loss` to record, in a list or in a dict by name. Like the loss, each is
            reported on all of an epoch's outputs and targets, whatever the batch size.
        patience: Stopped training: end after this many epochs without a lower validation loss. However the run ends,
            the model gets the weights of its best epoch.
        penalty: Added to the loss for the gradient but not in the history, so that the curves can be compared.
        clip_norm: The longest gradient allowed.
        schedule: `ReduceLROnPlateau` gets the validation loss, if any.
        schedule_every: By default each epoch, but each batch for a `OneCycleLR` with more steps than `epochs`.
        average: It is updated after each batch.
        checkpoint: A file to write after each epoch.
        resume: Go on from `checkpoint`, if it exists, bit for bit. `epochs` counts those already done.
            A file from other data, another computation or other settings is refused.
        callback: Called with the history after each epoch, in eval mode.
        compiled: Run the steps under `td.jit`. Turn it off to print or debug inside the model.

    >>> import numpy as np
    >>> from tinygrad_de import nn
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> model = nn.Linear(1, 1)
    >>> sgd = optim.SGD(model.parameters(), lr=0.5)
    >>> history = fit(model, (x, 3 * x), nn.functional.mse_loss, sgd, epochs=20, progress=False)
    >>> round(model.weight.item(), 2), history.epochs
    (3.0, 20)
    """
    if (trace := current_mode().trace) is not None:
        raise TraceError(f"fit: it cannot run inside {trace.purpose}. Call it outside: it compiles its own steps")
    epochs = as_count("fit", "epochs", epochs)
    patience = None if patience is None else as_count("fit", "patience", patience)
    if schedule_every is None:
        schedule_every = "batch" if isinstance(schedule, OneCycleLR) and schedule.total_steps > epochs else "epoch"
    per_batch = schedule_every == "batch"
    for fault, message in [
        (patience and validation is None, "patience needs validation data. Pass validation=(x, y)"),
        (isinstance(validation, float), "validation takes data, not a fraction. Set it aside with td.training.split"),
        (resume and checkpoint is None, "resume needs a file. Pass checkpoint=path"),
        (isinstance(data, DataLoader) and batch_size is not None, "the DataLoader has its own batch_size. Give one"),
        (schedule_every not in ("epoch", "batch"), f"schedule_every is 'epoch' or 'batch', got {schedule_every!r}"),
        (per_batch and isinstance(schedule, ReduceLROnPlateau), "ReduceLROnPlateau needs schedule_every='epoch'"),
        (schedule and schedule.optimizer is not optimizer, "the schedule belongs to another optimizer. Pass that one"),
        (not isinstance(average, AveragedModel | None), "average must be optim.swa_utils.AveragedModel(model)"),
        (not (penalty is None or callable(penalty)), "penalty must be a function, such as lambda: l2_penalty(...)"),
    ]:
        if fault:
            raise ValueError(f"fit: {message}")

    task = Task("fit", model, data, loss, metrics, batch_size=batch_size, order="shuffled")
    optimizer = optim.Adam(model.parameters()) if optimizer is None else optimizer
    training = training_pass(
        task,
        optimizer,
        compiled=compiled,
        penalty=penalty,
        clip_norm=clip_norm,
        schedule=schedule if per_batch else None,
        average=average,
    )
    held_out = None if validation is None else _held_out(task, validation, batch_size, loss, metrics)
    validating = None if held_out is None else Pass(held_out, compiled=compiled)
    if epochs > 1 and any(each is not None and each.loader.single_use for each in (task, held_out)):
        raise ValueError(
            f"fit: a generator is used up after one epoch, and there are {epochs}. "
            "Pass the function that makes it, or an object with __iter__"
        )

    names = list(task.measures)
    if held_out is not None:
        names += [VALIDATION + name for name in task.measures]
    settings = {
        "curves": names,
        "stopped training": patience is not None,
        "clip_norm": clip_norm,
        "schedule_every": schedule and schedule_every,
        "averaged weights": average is not None,
    }
    experiment = Experiment(task, held_out, optimizer, schedule, penalty, settings)
    run = Run(experiment, average, names, patience, checkpoint)
    if resume:
        run.resume()
    history, rows = run.history, task.loader.rows_per_epoch or 0  # An iterable does not tell its rows.
    shown = progress and run.leads
    bar = tqdm(
        total=epochs * rows or None, initial=history.epochs * rows, unit=" examples", unit_scale=True, disable=not shown
    )
    advice = ""
    try:
        with bar, in_mode(model, training=True), using(recording=True):
            while history.epochs < epochs and not run.out_of_patience():
                numbers = training.run(bar.update)
                if symptom := run.symptom(numbers["loss"]):
                    history.stopped, advice = "diverged", run.recover(symptom)
                    break
                if validating is not None:
                    numbers |= {VALIDATION + name: value for name, value in validating.measure().items()}
                run.record(numbers)
                if isinstance(schedule, ReduceLROnPlateau):
                    schedule.step(numbers.get(VALIDATION + "loss", numbers["loss"]))
                elif schedule is not None and not per_batch:
                    schedule.step()
                if callback is not None:
                    with in_mode(model, training=False):
                        callback(history)
                run.save()
                if shown:
                    bar.set_postfix_str(f"epoch {history.epochs}/{epochs}, {history.latest()}", refresh=False)
    except KeyboardInterrupt:
        history.stopped, advice = "interrupted", f"fit: interrupted after {history.epochs} whole epochs."
    optimizer.zero_grad()
    advice += run.finish(epochs)
    if history.stopped in ("diverged", "interrupted"):
        warnings.warn(advice, TrainingStopped, stacklevel=2)
    return history


def _held_out(task: Task, data: Data, batch_size: int | None, loss: Loss, metrics: Metrics) -> Task:
    """The validation data, in batches like those of training. If it does not suit the model, it fails now."""
    alike = type(data) is type(task.loader.dataset)  # A list is then read in the same way.
    sizes: dict[str, Any] = {"batch_size": batch_size if alike else None, "usual_size": task.loader.batch_size}
    held_out = Task("fit (validation)", task.model, data, loss, metrics, **sizes)
    if task.loader.arrays is not None and held_out.loader.arrays is not None:
        for first, second in zip(task.loader.dataset, held_out.loader.dataset):
            if hasattr(first, "columns") and hasattr(second, "columns") and list(first.columns) != list(second.columns):
                raise ValueError(
                    f"fit: the validation data has the columns {list(second.columns)[:20]}, but the training data has "
                    f"{list(first.columns)[:20]}. Select the same, in one order"
                )
    with no_grad(), in_mode(task.model, training=False):
        held_out.try_out(held_out.loader.sample()[0])
    return held_out
