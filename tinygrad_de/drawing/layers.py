"""The layers of units, and their links, that `draw_network` shows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tinygrad_de.drawing.diagram import Group

MAX_UNITS, MAX_LINKS = 100_000, 5_000_000


@dataclass(eq=False)
class Layer:
    """Units that one operation makes.

    Attributes:
        units: Their numbers, in the shape that they have in one example.
        links: Rows of source unit, target unit and weight, for the links into this layer. Weight 0 is none.
        strengths: For each link the value of its weight, or NaN.
        functions: What is applied to each unit afterwards.
        summarizes: The layers that this one is a statistic of, such as their mean.
    """

    title: str
    units: np.ndarray
    links: np.ndarray
    strengths: np.ndarray
    sources: set[Layer]
    group: Group | None = None
    functions: list[str] = field(default_factory=list)
    summarizes: set[Layer] = field(default_factory=set)


class Network(NamedTuple):
    """Layers in the order of computation, the units that were dropped, which have no links, and each unit's value."""

    layers: list[Layer]
    dropped: set[int]
    activations: np.ndarray


class Flow(NamedTuple):
    """For each element of a value, the unit that it is and the weight that it is or is multiplied by.

    0 is none, and a unit that a mask has removed is negated.
    """

    units: np.ndarray | None = None
    weights: np.ndarray | None = None


def too_large(what: str, limit: int) -> ValueError:
    return ValueError(
        f"draw_network: the model has more than {limit:,} {what}. Draw a part of it, use a smaller input, "
        "or draw its layers with td.draw(module, x)"
    )


class Ledger:
    """Gives units and weights their numbers, from 1, and keeps the layers.

    Attributes:
        layer_of: For each unit the position of its layer.
        activations: For each unit its latest value, and `weight_values` the same for each weight.
        masked: The units that a mask has removed somewhere.
        views: The shape that a layer's units have when the call that made it ends.
    """

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.layer_of, self.activations, self.weight_values = np.full(1, -1), np.zeros(1), np.full(1, np.nan)
        self.masked: set[int] = set()
        self.views: dict[Layer, np.ndarray] = {}

    def network(self, results: list[np.ndarray | None]) -> Network:
        """The layers that the units in `results` depend on."""
        needed = {layer for units in results if units is not None for layer in self.layers_of(units)}
        if not needed:
            raise ValueError("draw_network: the result does not depend on the input. Pass a Tensor that the model uses")
        for layer in reversed(self.layers):
            needed |= layer.sources if layer in needed else set()
        layers = [layer for layer in self.layers if layer in needed]
        used = np.concatenate([x.links[:, 0] for x in layers] + [x.ravel() for x in results if x is not None])
        dropped = self.masked.difference(np.flatnonzero(np.bincount(used[used > 0])).tolist())
        for layer in layers:
            if layer in self.views and np.isin(used[np.isin(used, layer.units) & (used > 0)], self.views[layer]).all():
                layer.units = self.views[layer]
            targets = layer.links[:, 1]
            kept = np.isin(targets, layer.units) & ~np.isin(targets, list(dropped))
            layer.links, layer.strengths = layer.links[kept], layer.strengths[kept]
        dropped &= {unit for layer in layers for unit in layer.units.ravel().tolist()}
        return Network(layers, dropped, self.activations)

    def layers_of(self, units: np.ndarray) -> set[Layer]:
        return {self.layers[index] for index in np.flatnonzero(np.bincount(self.layer_of[np.abs(units[units != 0])]))}

    def new_weights(self, values: np.ndarray) -> Flow:
        if values.size > MAX_LINKS:
            raise too_large("weights in one tensor", MAX_LINKS)
        first, self.weight_values = len(self.weight_values), np.append(self.weight_values, values)
        return Flow(weights=np.arange(first, len(self.weight_values)).reshape(values.shape))

    def new_layer(self, title: str, group: Group | None, present: np.ndarray, links: np.ndarray) -> Flow:
        """New units where `present`. The targets in `links` are flat positions in that array."""
        first, count = len(self.layer_of), int(present.sum())
        if first + count > MAX_UNITS + 1:
            raise too_large("units", MAX_UNITS)
        if len(links) + sum(len(layer.links) for layer in self.layers) > MAX_LINKS:
            raise too_large("links", MAX_LINKS)
        units = np.zeros(present.shape, int)
        units[present] = np.arange(first, first + count)
        if count:
            sources = self.layers_of(links[:, 0])
            links = links[(links[:, 0] > 0) & (links[:, 2] >= 0)]
            links[:, 1] = units.ravel()[links[:, 1]]
            self.layer_of = np.append(self.layer_of, [len(self.layers)] * count)
            self.activations = np.append(self.activations, np.zeros(count))
            sizes = first, first + count, len(self.weight_values)
            keys = np.sort(np.ravel_multi_index(tuple(links.T), sizes))  # Far faster than sorting rows.
            links = np.stack(np.unravel_index(keys[np.diff(keys, prepend=-1) != 0], sizes), axis=1)
            self.layers.append(Layer(title, one_example(units), links, self.weight_values[links[:, 2]], sources, group))
        return Flow(units)


def one_example(units: np.ndarray) -> np.ndarray:
    """The smallest block that holds all the units, without the batch axis."""
    block = np.atleast_1d(units)
    block = block[tuple(slice(found.min(), found.max() + 1) for found in np.nonzero(block))]
    return block[0] if block.ndim > 1 and len(block) == 1 else block
