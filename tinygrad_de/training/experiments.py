"""What makes two calls of `fit` the same experiment, so that one may resume the other.

Data is known by a digest of all of it. The model, the loss, the metrics and the penalty are known by what they compute
from the checkpoint's weights on a few examples: unlike their source, that survives a renaming. Their trace shows the
changes that those examples do not.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import itertools
import random as python_random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.engine.autodiff import gradients
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor, as_tensor
from tinygrad_de.nn import Module
from tinygrad_de.nn.restoring import restoring
from tinygrad_de.ops.movement import LITERAL
from tinygrad_de.optim import Optimizer
from tinygrad_de.optim.lr_scheduler import LambdaLR, LRScheduler, plain_attributes
from tinygrad_de.programs.capture import blank, capture
from tinygrad_de.programs.sizes import for_any_size
from tinygrad_de.programs.trees import flatten, unflatten
from tinygrad_de.training.data import to_array
from tinygrad_de.training.loading import DataLoader
from tinygrad_de.training.means import UNFIT
from tinygrad_de.training.passes import state_of
from tinygrad_de.training.tasks import Loss, Task, in_mode

_COMPARED_EXAMPLES = 64  # Of a dataset, to see which of its arrays are augmented.
_TRIED_EXAMPLES, _TRIED_BATCHES, _KEPT_OUTPUTS = 32, 4, 16
_TOLERANCE = 2e-4  # Another machine rounds otherwise.


@dataclass
class Experiment:
    """`settings` are further arguments of `fit`, as plain values."""

    task: Task
    held_out: Task | None
    optimizer: Optimizer
    schedule: LRScheduler | None
    penalty: Callable[[], Tensor] | None
    settings: dict[str, Any]
    _trial: list[Any] = field(default_factory=list)

    def describe(self) -> dict[str, Any]:
        """All that is known before the first step."""
        loader = self.task.loader
        settings = {
            "data shapes": [array.shape for array in loader.arrays or ()],
            "batch size": loader.batch_size,
            "rows in an epoch": loader.rows_per_epoch,
            "shuffling": bool(loader.shuffle),
            "dtype": self.task.weight.dtype.name,
            "schedule": self.schedule and type(self.schedule).__name__,
            "validation examples": self.held_out and self.held_out.loader.examples,
        }
        sample, digests = _sampled(loader)
        self._trial = [_steady(batch, digests) for batch in sample[:_TRIED_BATCHES]]
        del self._trial[-(-_TRIED_EXAMPLES // loader.batch_size) :]
        data = {"training": digests, "validation": self.held_out and _sampled(self.held_out.loader)[1]}
        shapes = [np.shape(leaf) for leaf in flatten(self._trial)[0]]
        whole = {part: _digests_of_all(loader) for part, loader in self._loaders_to_read().items()}
        settings |= self.settings | self._tuning()
        trial = {"trial": [shapes, digests], "trace": self._traced()}
        return {"settings": settings, "data": data, "all data": whole, **trial}

    def _loaders_to_read(self) -> dict[str, DataLoader]:
        tasks = {"training": self.task, "validation": self.held_out}
        return {part: task.loader for part, task in tasks.items() if task and not task.loader.in_memory}

    def _other_data(self, own: dict[str, Any], saved: dict[str, Any]) -> str:
        for part, loader in self._loaders_to_read().items():
            if loader.single_use:
                return f"{part} data that a generator cannot be compared with: pass the function that makes it"
            then, now = saved.get("all data", {}).get(part), own["all data"][part]
            if then is None or then == now:
                continue
            again = _digests_of_all(loader) or []
            for position, (old, new, newer) in enumerate(itertools.zip_longest(then, now, again)):
                if old != new == newer:
                    return f"other {part} data: array {position} has other values"
            warnings.warn(
                f"fit: the {part} data differs from one reading to the next, so it cannot be compared with that of "
                "the run that is resumed. Draw its random numbers from np.random or random",
                stacklevel=6,
            )
        return ""

    def _tuning(self) -> dict[str, Any]:
        """The arguments of the optimizer and the schedule. A run may change them as it goes."""
        found = {f"the optimizer's {name}": value for name, value in plain_attributes(self.optimizer).items()}
        for number, group in enumerate(self.optimizer.param_groups):
            rate = group.lr if self.schedule is None else float(self.schedule.starts[number])
            options = {"lr": rate, **group.options}
            if group.cycled is not None:
                options.pop("momentum", None)
                options["betas"] = options.get("betas", ())[1:]
            found |= {f"{name} of group {number}": value for name, value in options.items()}
        for place, schedule in enumerate(_schedules(self.schedule)):
            kind = f"{type(schedule).__name__}{f' {place}' if place else ''}"
            found |= {f"{name} of {kind}": value for name, value in plain_attributes(schedule).items()}
        return {name: unflatten(*flatten(value)[::-1]) for name, value in found.items()}  # Lists are copied.

    def reached(self) -> dict[str, Any]:
        """What is known at the end of an epoch."""
        steps = 0 if self.schedule is None else self.schedule.last_epoch
        return {"tuning": self._tuning(), "steps": steps, "computed": self._computed(steps)}

    def _traced(self) -> dict[str, Any] | None:
        """A digest of the operations in a step's forward pass, and the numbers in them."""
        task, model = self.task, self.task.model
        model = vars(model)["module"] if hasattr(model, "barrier") else model  # Each rank has a trace of its own.

        def run(model: Module, measures: list[Loss], penalty: Any, *tensors: Tensor) -> list[Any]:
            *inputs, target = unflatten(structure, tensors)
            output = model(*inputs)
            return [[measure(output, target) for measure in measures], penalty and penalty()]

        try:
            leaves, structure = flatten(task.on_device(self._trial[0]))
            step = functools.partial(run, model, list(task.measures.values()), self.penalty)
            with in_mode(model, training=True), for_any_size():
                captured = capture("fit", step, list(map(blank, leaves)))
        except (*UNFIT, AttributeError):
            return None
        captured.watcher.restore()  # type: ignore[union-attr]
        own, steps = set(map(id, [*state_of(model, self.optimizer), random.STATE])), captured.program.steps
        numbers = [x.numpy() for cell, x in zip(captured.cells, captured.closure) if id(cell) not in own]
        numbers += [np.asarray(step.attributes["value"]) for step in steps if step.op is LITERAL]
        # Sorted, they do not depend on the order in which a model declares or runs its parts.
        outline = sorted(f"{step.op.name}{step.shape}" for step in steps if step.op is not LITERAL)
        digest = hashlib.sha256(str(outline).encode()).hexdigest()
        return {"operations": digest, "numbers": sorted(map(_summed_up, numbers))}

    def _computed(self, steps: int, weights: Mapping[str, Any] | None = None) -> dict[str, list[float]]:
        """What one step in training mode would see, with fixed random numbers. Nothing changes."""
        model, found = self.task.model, dict[str, list[float]]()
        with restoring(model.modules()), in_mode(model, training=True), using(recording=True):
            if weights is not None:
                model.load_state_dict(weights)
            _seed_all()
            for batch in self._trial:
                try:
                    numbers, output, _ = self.task.try_out(batch)
                except (ValueError, IndexError):  # The stand-ins for augmented data may not suit the model.
                    continue
                outputs = [x.numpy().ravel() for x in flatten(output)[0] if isinstance(x, Tensor)]
                values = {"forward": [value for x in outputs for value in x[:: max(x.size // _KEPT_OUTPUTS, 1)]]}
                for name, number in zip(self.task.measures, numbers):
                    values["loss" if name == "loss" else f"metric {name}"] = [number.item()]
                penalty = as_tensor(0.0 if self.penalty is None else self.penalty())
                values["penalty"] = [penalty.item()]
                values["gradient (is a layer frozen or detached?)"] = [self._gradient_norm(numbers[0])]
                for name, items in values.items():
                    found.setdefault(name, []).extend(map(float, items))
            if isinstance(self.schedule, LambdaLR):
                found["lr_lambda"] = [float(self.schedule.factor(step)) for step in (0, steps // 2, steps)]
        return found

    def _gradient_norm(self, cost: Tensor) -> float:
        weights = [weight for weight in self.optimizer.parameters() if weight.requires_grad]
        if not cost.requires_grad:
            return 0.0
        found = gradients([cost], [Tensor(1, dtype=cost.dtype, device=cost.device)], weights, create_graph=False)
        return float(np.sqrt(sum(np.square(x.numpy(), dtype=float).sum() for x in found if x is not None)))

    def difference(self, own: dict[str, Any], saved: dict[str, Any], weights: Mapping[str, Any]) -> str:
        """The first thing in which a saved run differs, or "". Format version 1 holds only some settings."""
        reached = saved.get("reached", {})
        for name, value in own["settings"].items():
            then = saved["settings"].get(name, value)
            if value != then and value != reached.get("tuning", {}).get(name, then):
                return f"{name} {then}, not {value}"
        seed, saved_seed = self.task.loader.seed, saved["order"][0]
        if None not in (seed, saved_seed) and seed != saved_seed:
            return f"the loader's seed {saved_seed}, not {seed}"
        for part, digests in saved.get("data", {}).items():
            for position, (then, now) in enumerate(zip(digests or (), own["data"][part] or ())):
                if then and now and then != now:
                    return f"other {part} data: array {position} has other values"
        if other := self._other_data(own, saved):
            return other
        if saved.get("trial") != own["trial"]:  # Examples of random shapes give nothing to compare.
            return ""
        try:
            computed = self._computed(reached["steps"], weights)
        except ValueError:  # The weights do not fit, which loading them will explain.
            return ""
        for name, then in reached["computed"].items():
            now = computed.get(name, [])
            if not _agree(then, now):
                shown = (", ".join(f"{value:.5g}" for value in values[:3]) for values in (then, now))
                return f"another {name}: on the same weights and examples it gave {next(shown)}, and now {next(shown)}"
        return _other_trace(saved.get("trace"), own["trace"])

    def rewind(self) -> None:
        for task in (self.task, self.held_out):
            if task is not None:
                task.loader.rewind()


def _schedules(schedule: LRScheduler | None) -> list[LRScheduler]:
    parts = getattr(schedule, "parts", ())
    return [] if schedule is None else [schedule, *(inner for part in parts for inner in _schedules(part))]


def _agree(then: list[float], now: list[float]) -> bool:
    scale = max((abs(value) for value in then if np.isfinite(value)), default=0)
    return len(then) == len(now) and np.allclose(then, now, rtol=0, atol=_TOLERANCE * scale + 1e-12, equal_nan=True)


def _other_trace(then: dict[str, Any] | None, now: dict[str, Any] | None) -> str:
    if not (then and now):
        return ""
    if then["operations"] != now["operations"]:  # It may be the same function, written otherwise.
        warnings.warn(
            "fit: the model, the loss, a metric or the penalty now takes other operations than in the run that is "
            "resumed. They gave the same values on a few examples",
            stacklevel=6,
        )
        return ""
    same = len(then["numbers"]) == len(now["numbers"]) and np.allclose(then["numbers"], now["numbers"], 1e-6, 0)
    return "" if same else "other constants in the model, the loss, a metric or the penalty"


def _summed_up(array: np.ndarray) -> float:
    """A number that changes with the elements' values and places, but hardly with their rounding."""
    values = np.nan_to_num(array.astype(float).ravel(), posinf=1, neginf=-1).clip(-1e200, 1e200)
    return float((values + 2 * abs(values)) @ np.linspace(1, 2, array.size))


def _seed_all() -> None:
    random.manual_seed(0)
    np.random.seed(0)
    python_random.seed(0)


def _digests_of_all(loader: DataLoader) -> list[str] | None:
    """Of one reading in order, with fixed random numbers. None for data that can be read only once."""
    if loader.single_use:
        return None
    reader = copy.copy(loader)
    reader.shuffle, reader.drop_last, reader.num_workers = False, False, 0
    with restoring():
        _seed_all()
        reader.rewind()
        return _digests(reader)


def _digests(batches: Iterable[Any]) -> list[str]:
    """One for each array of a batch, over all the batches."""
    digests: defaultdict[int, Any] = defaultdict(hashlib.sha256)
    for batch in batches:
        for position, array in enumerate(map(to_array, flatten(batch)[0])):
            digests[position].update(f"{array.dtype}{array.shape}".encode())
            data = repr(array).encode() if array.dtype == object else np.ravel(array).view(np.uint8).data
            digests[position].update(data)
    return [digest.hexdigest() for digest in digests.values()]


def _sampled(loader: DataLoader) -> tuple[list[Any], list[str | None]]:
    """Some batches, and the data's digests. An array that differs between two readings, being augmented, has none."""
    if loader.in_memory:
        return loader.sample(_TRIED_EXAMPLES), [*_digests([loader.arrays])]
    readings = []
    with restoring():
        for _ in range(2):
            readings.append(loader.sample(_COMPARED_EXAMPLES))
            loader.rewind()
    digests = [first if first == second else None for first, second in zip(*map(_digests, readings))]
    if loader.examples is None and None in digests:  # It may be shuffled, with labels that agree by chance.
        return readings[0], [None for _ in digests]
    return readings[0], digests


def _steady(batch: Any, digests: list[str | None]) -> Any:
    """The batch with fixed numbers in place of the arrays that differ between readings."""
    leaves, structure = flatten(batch)
    generator, arrays = np.random.default_rng(0), []
    for leaf, digest in zip(leaves, digests):
        arrays.append(leaf if digest else generator.random(np.shape(leaf)).astype(to_array(leaf).dtype))
    return unflatten(structure, arrays)
