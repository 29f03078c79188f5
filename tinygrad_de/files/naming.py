"""An optimizer numbers its parameters. A checkpoint names them, since a model's order can change with its code."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn.module import Module
from tinygrad_de.optim import Optimizer

Names: TypeAlias = list[list[str]]
"""For each group, its parameters' keys in the model's `state_dict`. The n-th that the model lacks is called "#n"."""


def names_in(model: Module, optimizer: Optimizer) -> Names:
    return _names(optimizer, {id(tensor): key for key, tensor in reversed(model.state_dict(keep_vars=True).items())})


def _names(optimizer: Optimizer, known: Mapping[int, str]) -> Names:
    others = [id(parameter) for parameter in optimizer.parameters() if id(parameter) not in known]
    labels = {**known, **{other: f"#{number}" for number, other in enumerate(others)}}
    return [[labels[id(parameter)] for parameter in group.params] for group in optimizer.param_groups]


def _places(names: Names) -> dict[str, str]:
    return {f"{number}.{index}": name for number, group in enumerate(names) for index, name in enumerate(group)}


def by_name(state: Mapping[str, Any], names: Names) -> dict[str, Any]:
    """An optimizer's `state_dict`, with keys such as "0.weight/mean" in place of "0.0.mean"."""
    places, renamed = _places(names), {}
    for key, value in state.items():
        place, _, entry = str(key).rpartition(".")
        renamed[f"{places[place]}/{entry}" if place in places else key] = value
    return renamed


def by_position(
    state: Mapping[str, Any], saved: Names, optimizer: Any, model: Any, weights: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """The inverse of `by_name`, for this optimizer. `weights` are those in the file."""
    places, numbered = {name: place for place, name in _places(saved).items()}, {}
    for key, value in state.items():
        name, _, entry = str(key).rpartition("/")
        numbered[f"{places[name]}.{entry}" if name in places else key] = value
    if not isinstance(optimizer, Optimizer) or len(saved) != len(optimizer.param_groups):
        return numbered
    if isinstance(model, Module):
        tensors = model.state_dict(keep_vars=True)
        # Of a tied parameter's names, the one that was saved counts.
        present = _names(optimizer, {id(tensors[key]): key for key in sorted(tensors, key=places.__contains__)})
    else:
        present = _recognised(optimizer, saved, weights)
    sources = []
    for number, (then, now) in enumerate(zip(saved, present)):
        if set(then) != set(now):
            lacking, added = sorted(set(then) - set(now)), sorted(set(now) - set(then))
            raise ValueError(
                f"Its group {number} lacks {lacking[:5]}, and has {added[:5]} that the saved one did not. "
                "Give each group the same parameters as when it was saved"
            )
        indices = {name: index for index, name in enumerate(then)}
        sources.append([indices[name] for name in now])
    return optimizer.rearranged(numbered, sources)


def _recognised(optimizer: Optimizer, saved: Names, weights: Mapping[str, np.ndarray]) -> Names:
    """Without a model, parameters that already hold the file's weights show their names. Others go by their order."""

    def content(array: Tensor | np.ndarray) -> tuple[Any, int]:
        return array.shape, hash((array.numpy() if isinstance(array, Tensor) else array).tobytes())

    waiting: dict[Any, list[str]] = {}
    for name in _places(saved).values():
        if name in weights:
            waiting.setdefault(content(weights[name]), []).append(name)
    known = {id(x): names.pop(0) for x in optimizer.parameters() if (names := waiting.get(content(x)))}
    return saved if any(waiting.values()) else _names(optimizer, known)
