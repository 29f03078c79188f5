"""An optimizer numbers its parameters. A checkpoint names them, since a model's order can change with its code.

A parameter that has no name, at saving or at loading, is recognised by a digest of its values.
"""

import hashlib
import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn.module import Module
from tinygrad_de.optim import Optimizer

Names: TypeAlias = list[list[str]]
"""For each group, its parameters' keys in the model's `state_dict`. The n-th that the model lacks is called "#n"."""
_SAME_GROUPS = "Give each group the same parameters as when it was saved"


def names_in(model: Module, optimizer: Optimizer) -> Names:
    known = {id(tensor): key for key, tensor in reversed(model.state_dict(keep_vars=True).items())}
    others = [id(parameter) for parameter in optimizer.parameters() if id(parameter) not in known]
    labels = known | {other: f"#{number}" for number, other in enumerate(others)}
    return [[labels[id(parameter)] for parameter in group.params] for group in optimizer.param_groups]


def digests_of(optimizer: Optimizer, names: Names | None) -> list[list[str | None]]:
    """For each group, the digests of those parameters whose values the file does not hold."""
    groups = [group.params for group in optimizer.param_groups]
    return [
        [
            _digest(x.numpy()) if names is None or names[number][index][0] == "#" else None
            for index, x in enumerate(group)
        ]
        for number, group in enumerate(groups)
    ]


def _digest(array: np.ndarray) -> str:
    """It is the same in float32 and in float64."""
    with np.errstate(over="ignore"):
        return hashlib.sha256(str(array.shape).encode() + array.astype("<f4").tobytes()).hexdigest()[:16]


def _places(names: Names) -> dict[str, str]:
    return {f"{number}.{index}": name for number, group in enumerate(names) for index, name in enumerate(group)}


def by_name(state: Mapping[str, Any], names: Names) -> dict[str, Any]:
    """An optimizer's `state_dict`, with keys such as "0.weight/mean" in place of "0.0.mean"."""
    places, renamed = _places(names), {}
    for key, value in state.items():
        place, _, entry = str(key).rpartition(".")
        renamed[f"{places[place]}/{entry}" if place in places else key] = value
    return renamed


def by_position(states: Mapping[str, Any], optimizer: Any, model: Any) -> dict[str, Any]:
    """The inverse of `by_name`, for this optimizer. `states` are the parts of the file."""
    places, numbered = {name: place for place, name in _places(states["parameters"] or []).items()}, {}
    for key, value in states["optimizer"].items():
        name, _, entry = str(key).rpartition("/")
        numbered[f"{places[name]}.{entry}" if name in places else key] = value
    if not isinstance(optimizer, Optimizer):
        return numbered
    groups = [group.params for group in optimizer.param_groups]
    if len(states["digests"] or states["parameters"] or groups) != len(groups):
        return numbered
    known: dict[int, str] | None = None
    if isinstance(model, Module) and states["parameters"]:
        tensors = model.state_dict(keep_vars=True)
        # Of a tied parameter's names, the one that was saved counts.
        known = {id(tensors[key]): key for key in sorted(tensors, key=places.__contains__)}
    return optimizer.rearranged(numbered, [_sources(states, number, x, known) for number, x in enumerate(groups)])


def _sources(states: Mapping[str, Any], number: int, group: list[Tensor], known: dict[int, str] | None) -> list[int]:
    """The index that each of a group's parameters had. `known` holds their names, if there is a model to give them."""
    recorded = states["digests"] or states["parameters"]
    count = len(recorded[number] if recorded else group)
    names = states["parameters"][number] if states["parameters"] else ["#"] * count
    digests = states["digests"][number] if states["digests"] else [None] * count
    if known is not None:
        then = sorted(name for name in names if name[0] != "#")
        now = sorted(known[id(x)] for x in group if id(x) in known)
        if then != now:
            lacking, added = sorted(set(then) - set(now)), sorted(set(now) - set(then))
            raise ValueError(
                f"Its group {number} lacks {lacking[:5]}, and has {added[:5]} that the saved one did not. "
                + _SAME_GROUPS
            )
    if len(group) != count:
        raise ValueError(f"Its group {number} has {len(group)} parameters, and the saved one {count}. {_SAME_GROUPS}")
    waiting: dict[str | None, list[int]] = {}
    for index, (name, digest) in enumerate(zip(names, digests)):
        if name[0] != "#":
            digest = name if known is not None else _digest(states["model"][name])
        waiting.setdefault(digest, []).append(index)
    keys = [(known or {}).get(id(x)) or _digest(x.numpy()) for x in group]
    found = [waiting[key].pop(0) if waiting.get(key) else None for key in keys]
    shapes = [x.shape for x, index in zip(group, found) if index is None]
    if len(set(shapes)) < len(shapes):
        if states["digests"]:
            raise ValueError(
                f"Parameters of one shape in group {number} do not hold the values that they had when the optimizer "
                "was saved, so nothing shows which state is whose. Load the weights first, or save and load both in "
                "one call"
            )
        warnings.warn(
            "load: this file from an earlier release does not show which parameter each of the optimizer's states "
            "belongs to. They go by order, so the model must declare its parameters as it did then",
            stacklevel=6,
        )
    # If the rest have changed places, their shapes no longer fit, and loading says so.
    rest = iter(sorted(index for indices in waiting.values() for index in indices))
    return [next(rest) if index is None else index for index in found]
