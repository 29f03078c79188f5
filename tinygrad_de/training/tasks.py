"""A model, its checked data, and the numbers to take from each batch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tinygrad_de.engine.modes import no_grad
from tinygrad_de.engine.tensor import Tensor, as_tensor
from tinygrad_de.nn import Module
from tinygrad_de.nn.restoring import restoring
from tinygrad_de.programs.trees import flatten, tree_map
from tinygrad_de.training.data import check_columns, check_finite, to_array
from tinygrad_de.training.loading import DEFAULT_BATCH_SIZE, Data, DataLoader
from tinygrad_de.training.metrics import accuracy, accuracy_under

Loss: TypeAlias = Callable[[Any, Any], Tensor]
Metrics: TypeAlias = Sequence[Loss] | Mapping[str, Loss]


class Measured(NamedTuple):
    """A batch's loss and metrics, and what they were taken from."""

    numbers: list[Tensor]
    output: Any
    target: Any


@contextmanager
def in_mode(model: Module, *, training: bool) -> Iterator[None]:
    """Switch the mode for a block. In a model that is already training, layers that were put in eval mode stay so."""
    before = [(module, module.training) for module in model.modules()]
    try:
        if not (training and model.training):
            for module, _ in before:
                module.training = training
        yield
    finally:
        for module, mode in before:
            module.training = mode


def to_model(model: Module, array: np.ndarray) -> Tensor:
    """An array on the model's device and, if it holds floats, in the model's dtype."""
    return _beside(next(model.parameters(), Tensor(0.0)), array)


def _beside(weight: Tensor, array: np.ndarray) -> Tensor:
    with np.errstate(over="ignore"):
        return Tensor(array, dtype=weight.dtype if array.dtype.kind == "f" else None, device=weight.device)


class Task:
    """`operation` is named in errors. `order` "fixed" takes all rows in order, whatever a given loader does.

    Attributes:
        tensors: The whole data on the model's device, if it is in memory. A batch is then the numbers of its rows.
        forward: From a batch to what is `Measured` on it.
    """

    def __init__(
        self,
        operation: str,
        model: Module,
        data: Data,
        loss: Loss,
        metrics: Metrics = (),
        *,
        batch_size: int | None = None,
        usual_size: int = DEFAULT_BATCH_SIZE,
        order: Literal["shuffled", "fixed"] = "fixed",
    ) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"{operation}: the model must be an nn.Module, got {type(model).__name__}")
        self.operation, self.model, self.measures = operation, model, _named(operation, loss, metrics)
        self.weight = next(model.parameters(), Tensor(0.0))
        self.loader = _loader(operation, data, batch_size, usual_size, order)
        self.tensors: list[Tensor] | None = None
        if self.loader.arrays is not None:
            for table, role in zip(self.loader.dataset, _roles(self.loader.arrays)):
                check_columns(table, f"{operation}: {role}")
        if self.loader.in_memory:
            self.tensors = self.on_device(self.loader.arrays)
        # Not a method: `jit` watches all that a step can reach, and the loader's epoch keeps changing.
        self.forward = functools.partial(_forward, operation, model, self.tensors, self.measures)
        for name, measure in self.measures.items():
            if measure is accuracy:
                self.measures[name] = self._accuracy_under(loss)

    def on_device(self, batch: Any, where: str = "") -> list[Any]:
        """Inputs and a target, each an array or a tuple or dict of them, as checked tensors."""
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            found = "a dict" if isinstance(batch, Mapping) else "one array"
            raise ValueError(f"{self.operation}: got {found}. Pass (x, y), or (x, x) if the input is the target")

        def convert(role: str, data: Any) -> Tensor | None:
            if data is None:
                return None
            array, what = to_array(data), f"{self.operation}: {role}{where}"
            if array.dtype.kind not in "biuf":
                check_finite(array, what)
            tensor = _beside(self.weight, array)
            if not np.isfinite(tensor._data(self.operation)).all():
                check_finite(array, what)
                check_finite(tensor.numpy(), f"{what}, in the model's dtype {tensor.dtype},")
            return tensor

        return [tree_map(functools.partial(convert, role), part) for role, part in zip(_roles(batch), batch)]

    def batches(self, rows_per_call: int | None = None) -> Iterator[Any]:
        """An epoch of what `forward` takes."""
        if self.tensors is None:
            return (self.on_device(batch, f" of batch {number}") for number, batch in enumerate(self.loader))
        order, size = self.loader.next_order(), rows_per_call or self.loader.batch_size
        return (order[start : start + size] for start in range(0, len(order), size))

    def try_out(self, batch: Any, measures: dict[str, Loss] | None = None) -> Measured:
        """`forward` on a batch of arrays."""
        chosen = self.measures if measures is None else measures
        return _forward(self.operation, self.model, None, chosen, self.on_device(batch))

    def _accuracy_under(self, loss: Loss) -> Loss:
        batch = self.loader.sample()[0]
        with restoring(), no_grad(), in_mode(self.model, training=False):
            _, output, target = self.try_out(batch, {})
            return accuracy_under(loss, output, target, target if self.tensors is None else self.tensors[-1])


def rows_in(target: Any) -> int:
    """How many examples a batch's target stands for."""
    return next((len(leaf) for leaf in flatten(target)[0] if getattr(leaf, "ndim", 0)), 1)


def _roles(batch: Sequence[Any]) -> list[str]:
    return [*(f"input {position}" for position in range(len(batch) - 1)), "y"]


def _loader(operation: str, data: Data, batch_size: int | None, usual_size: int, order: str) -> DataLoader:
    if isinstance(data, DataLoader):
        if order == "shuffled":
            return data
        loader = copy.copy(data)
        loader.shuffle = loader.drop_last = False
        return loader
    loader = DataLoader(data, batch_size)
    if loader.examples is None and batch_size is not None:
        raise ValueError(
            f"{operation}: an iterable gives whole batches, so it takes no batch_size. "
            f"If its items are examples, pass td.DataLoader(iterable, batch_size={batch_size})"
        )
    loader.shuffle = order == "shuffled" and loader.examples is not None
    if batch_size is None:
        loader.batch_size = usual_size
    return loader


def _forward(
    operation: str, model: Module, data: list[Tensor] | None, measures: dict[str, Loss], batch: Any
) -> Measured:
    *inputs, target = batch if data is None else [tensor[batch] for tensor in data]
    output = model(*inputs)
    numbers = []
    for name, measure in measures.items():
        number = as_tensor(measure(output, target))
        if number.size != 1:
            raise ValueError(f"{operation}: {name} has shape {number.shape}, not one element. Add .mean()")
        numbers.append(number.reshape(()))
    return Measured(numbers, output, target)


def _named(operation: str, loss: Loss, metrics: Metrics) -> dict[str, Loss]:
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed: Sequence[Any] = metrics if isinstance(metrics, list | tuple) else [metrics]
        functions = [getattr(metric, "func", metric) for metric in listed]  # A functools.partial has no name.
        pairs = [(getattr(inner, "__name__", type(inner).__name__), metric) for inner, metric in zip(functions, listed)]
    named = dict([("loss", loss), *pairs])
    for function in named.values():
        if isinstance(function, type):
            raise TypeError(f"{operation}: got the class {function.__name__}. Pass an instance: {function.__name__}()")
        if not callable(function):
            raise TypeError(
                f"{operation}: the loss and each metric must be a function of (output, target), such as "
                f"F.cross_entropy or td.training.accuracy, got {function!r:.60}"
            )
    if len(named) <= len(pairs):
        raise ValueError(f"{operation}: two metrics share a name, or one is called loss. Name them in a dict")
    return named
