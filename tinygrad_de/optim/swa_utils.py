"""Averaged weights, under PyTorch's names. The average of a run's weights often predicts better than the last ones."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tinygrad_de.arrays.elementwise import where
from tinygrad_de.engine.modes import no_grad
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.native import native
from tinygrad_de.nn.module import Module, Parameter
from tinygrad_de.optim.groups import checked_number

Average: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the average so far, the new value and the number of values so far, to the next average."""


def _equal_shares(average: Tensor, value: Tensor, count: Tensor) -> Tensor:
    return average + (value - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """The exponential moving average, for `AveragedModel`: decay * average + (1 - decay) * value."""
    share = 1 - checked_number("get_ema_avg_fn", "decay", decay, below=1)
    return lambda average, value, _: average + (value - average) * share


get_ema_multi_avg_fn = get_ema_avg_fn


def _next_averages(rule: Average, seen: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """A value that has not moved stays exact, even if it is infinite, as a mask's are."""
    return [
        where((seen == 0) | (value == average), value, rule(average, value, seen.astype(average.dtype)))
        for average, value in pairs
    ]


_next_averages_natively = native(exact=True)(_next_averages)


class AveragedModel(Module):
    """A copy of a model, in `.module`, whose weights are the average of those that `update_parameters` has seen.

    Args:
        avg_fn: By default all count alike. `multi_avg_fn` is the same, for what `get_ema_multi_avg_fn` gives.
        use_buffers: Average the floating buffers, such as batch normalisation's statistics. By default they are copied.

    >>> from tinygrad_de import nn
    >>> model = nn.Linear(1, 1, bias=False)
    >>> average = AveragedModel(model)
    >>> for weight in (1.0, 2.0, 6.0):
    ...     _ = model.weight.assign(weight)
    ...     average.update_parameters(model)
    >>> average([[1.0]]).item()
    3.0
    """

    def __init__(
        self,
        model: Module,
        device: str | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: Average | None = None,
        use_buffers: bool = False,
    ) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"AveragedModel: the model must be an nn.Module, got {type(model).__name__}")
        if multi_avg_fn is not None and (avg_fn is not None or multi_avg_fn.__module__ != __name__):
            raise ValueError(
                "AveragedModel: multi_avg_fn takes only get_ema_multi_avg_fn(decay). "
                "Pass your own function as avg_fn(average, value, count), which returns the next average"
            )
        self.module = copy.deepcopy(model)
        self.n_averaged = Tensor(0, device=next(model.parameters(), Tensor(0)).device)
        self.avg_fn, self.use_buffers = avg_fn or multi_avg_fn or _equal_shares, use_buffers
        if device is not None:
            self.to(device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module) -> None:
        """Add the model's present weights to the average. It can be part of a jitted step."""
        own, given = self.module.state_dict(keep_vars=True), model.state_dict(keep_vars=True)
        if _shapes(own) != _shapes(given):
            raise ValueError(
                f"AveragedModel.update_parameters: this {type(model).__name__} has other parameters than the averaged "
                f"{type(self.module).__name__}. Pass the model that the average was built from"
            )
        averaged, copied = [], []
        for name, tensor in own.items():
            if isinstance(tensor, Parameter) or (self.use_buffers and tensor.dtype.kind == "f" and name in given):
                averaged.append((tensor, given[name]))
            elif name in given and given[name].shape == tensor.shape:  # Others are results that `forward` kept.
                copied.append((tensor, given[name]))
        with no_grad():
            pairs = [(average, tensor.to(average.device)) for average, tensor in averaged]
            built_in = getattr(self.avg_fn, "__module__", None) == __name__  # Only these are known to be pure.
            following = (_next_averages_natively if built_in else _next_averages)(self.avg_fn, self.n_averaged, pairs)
            for (average, _), value in zip(pairs, following):
                average.assign(value)
            for buffer, value in copied:
                buffer.assign(value)
            self.n_averaged.assign(self.n_averaged + 1)


def _shapes(tensors: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items() if isinstance(tensor, Parameter)}


def update_bn(loader: Iterable[Any], model: Module) -> None:
    """Measure batch normalisation's statistics anew, in one pass: averaged weights give other activations.

    A batch is the model's input, or a tuple whose first item is.
    """
    modules: list[Any] = list(model.modules())
    layers = [layer for layer in modules if getattr(layer, "num_batches_tracked", None) is not None]
    if not layers:
        return
    modes, momenta, before = [x.training for x in modules], [x.momentum for x in layers], model.state_dict()
    like = layers[0].running_mean
    try:
        model.train()
        for layer in layers:
            layer.momentum = None  # The first batch then replaces the old statistics, and all batches count alike.
            layer.num_batches_tracked.assign(0)
        with no_grad():
            for batch in loader:
                x = Tensor(batch[0] if isinstance(batch, tuple | list) else batch, device=like.device)
                model(x.astype(like.dtype) if x.dtype.kind == "f" else x)
    except BaseException:
        model.load_state_dict(before)
        raise
    finally:
        for module, mode in zip(modules, modes):
            module.training = mode
        for layer, momentum in zip(layers, momenta):
            layer.momentum = momentum
