"""L2 and L1 penalties on weights, with a factor for each layer.

Both have one scaling. With factor λ and m `examples`, the cost is the **mean** loss plus

    λ / (2 m) Σ w²        or        λ / (2 m) Σ |w|

over the weights: the trainable parameters without "bias" in their own name. A tied weight counts once.
So a penalty `decay Σ w²` on the **summed** loss is λ = 2 decay, and PyTorch's `weight_decay` is λ / m.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tinygrad_de import nn
from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.engine.tensor import Tensor

Factors: TypeAlias = "float | Mapping[str, float]"
"""One factor for the model, or factors by name of layer or parameter. The longest name wins; "" is the model."""


def l2_penalty(model: nn.Module, factors: Factors, *, examples: int) -> Tensor:
    """λ / (2 m) Σ w², to add to a loss.

    >>> layer = nn.Linear(2, 1)
    >>> _ = layer.weight.assign([[3.0, -4.0]])
    >>> l2_penalty(layer, 2.0, examples=4).item(), l1_penalty(layer, 2.0, examples=4).item()
    (6.25, 1.75)
    """
    return _penalty("l2_penalty", lambda weight: weight * weight, model, factors, examples)


def l1_penalty(model: nn.Module, factors: Factors, *, examples: int) -> Tensor:
    """λ / (2 m) Σ |w|, to add to a loss. Its gradient makes weights hover near 0; `penalised` gives exact zeros."""
    return _penalty("l1_penalty", abs, model, factors, examples)


def penalised(model: nn.Module, *, l2: Factors = 0.0, l1: Factors = 0.0, examples: int) -> list[dict[str, Any]]:
    """Parameter groups with which an optimizer applies the penalties itself, so that L1 gives exact zeros.

    >>> model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    >>> [group["weight_decay"] for group in penalised(model, l2={"0": 1.0, "2": 5.0}, examples=10)]
    [0.1, 0.0, 0.5]
    """
    squared, absolute = (_factor_of_each("penalised", model, factors, examples) for factors in (l2, l1))
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for parameter in model.parameters():
        key = (squared.get(id(parameter), 0.0) / examples, absolute.get(id(parameter), 0.0) / (2 * examples))
        groups.setdefault(key, []).append(parameter)
    return [{"params": members, "weight_decay": decay, "l1": lasso} for (decay, lasso), members in groups.items()]


def _penalty(
    operation: str, size: Callable[[Tensor], Tensor], model: nn.Module, factors: Factors, examples: int
) -> Tensor:
    found = _factor_of_each(operation, model, factors, examples)
    terms = [size(weight).sum() * found[id(weight)] for weight in model.parameters() if id(weight) in found]
    return sum(terms, Tensor(0.0)) / (2 * examples)


def _factor_of_each(operation: str, model: nn.Module, factors: Factors, examples: int) -> dict[int, float]:
    """The factor of each penalised weight, by its id."""
    as_count(operation, "examples", examples)
    named = factors if isinstance(factors, Mapping) else {"": factors}
    weights = [
        (name, parameter)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if "bias" not in name.rpartition(".")[2]
    ]
    found: dict[int, float] = {}
    for layer, factor in sorted(named.items(), key=lambda pair: len(str(pair[0]))):
        if not 0 <= factor < math.inf:
            raise ValueError(f"{operation}: a factor must be finite and not negative, got {factor}")
        members = [weight for name, weight in weights if layer in ("", name) or name.startswith(f"{layer}.")]
        if not members:
            raise ValueError(
                f"{operation}: no weight is in layer {layer!r}. Name layers as in {[name for name, _ in weights][:20]}"
            )
        found |= {id(weight): factor for weight in members if weight.requires_grad}
    return found
