"""Finding a model's units and links in what it computes, so that no kind of layer needs code of its own.

Each element of the input and of the parameters gets a number. The numbers then take the same way as the values, through
the same kernels, and wherever elements are combined, the numbers tell which weight joins which two units.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_de.backends import move
from tinygrad_de.drawing.builder import Builder, operation_title
from tinygrad_de.drawing.diagram import Group, heading, path_of
from tinygrad_de.drawing.layers import MAX_LINKS, Flow, Ledger, Network, one_example, too_large
from tinygrad_de.drawing.recording import Recording, Step
from tinygrad_de.engine.modes import using
from tinygrad_de.nn.module import Module
from tinygrad_de.ops import Shape
from tinygrad_de.ops.movement import WINDOWS

_LINEAR = ("add", "subtract", "multiply", "divide", "negative", "cast", "identity", "where")
_MOST_PAIRS = 20_000_000


def find_network(
    module: Module, inputs: tuple[Any, ...], batch_axis: int | None = 0, keywords: dict[str, Any] | None = None
) -> Network:
    """The network that the first example of a batch passes through."""
    recording = Recording(module, inputs, keywords or {}, "draw_network")
    follower = _Follower(module, recording, len(inputs), batch_axis)
    for position in recording.outputs:
        follower.note_values(position)
    return follower.network([follower.flows[position].units for position in recording.outputs])


class _Follower(Ledger):
    def __init__(self, module: Module, recording: Recording, count: int, batch_axis: int | None) -> None:
        """The first `count` arguments hold units. Keywords, such as a mask, are constants."""
        super().__init__()
        self.recording, self.names, self.examples = recording, Builder(), 1
        self.names.meet(module)
        self.flows: list[Flow] = []
        arguments = {position for positions in recording.arguments[:count] for position in positions}
        parameters = set(map(id, module.parameters()))
        for position, (tensor, array, _, step) in enumerate(recording.values):
            if step is not None:
                self.flows.append(self._follow(step, array))
            elif position in arguments:
                present = np.ones(array.shape, bool)
                if batch_axis is not None and array.ndim > 1:
                    np.moveaxis(present, batch_axis, 0)[1:] = False
                    self.examples = array.shape[batch_axis]
                self.flows.append(self.new_layer(tensor.name or "input", None, present, np.zeros((0, 3), int)))
            else:
                self.flows.append(self.new_weights(move(array, "cpu")) if id(tensor) in parameters else Flow())
            if self.flows[-1].weights is None:  # Otherwise these are products on their way into a sum.
                self.note_values(position)

    def note_values(self, position: int) -> None:
        if (units := self.flows[position].units) is not None:
            self.activations[np.abs(units)] = move(self.recording.values[position].array, "cpu")

    def _join(self, step: Step, shape: Shape, terms: list[tuple[Any, Any, Any]]) -> Flow:
        """A layer from terms of sources, flat targets and weights, which broadcast. Weight -1 is a missing link."""
        columns = [np.broadcast_arrays(*term) for term in terms]
        links = np.concatenate([np.stack([part[term[0] != 0] for part in term], axis=1) for term in columns])
        present = np.zeros(math.prod(shape), bool)
        present[links[:, 1]] = True
        if (
            step.op.name == "overlap_add"
            and len(self.layers[-1].links)
            and self.layers_of(links[:, 0]) == {self.layers[-1]}
        ):
            # A transposed convolution: the products that are added up here are links, and no units of their own.
            targets = np.zeros(len(self.layer_of), int)
            targets[links[:, 0]] = links[:, 1]
            links = self.layers[-1].links[np.isin(self.layers[-1].links[:, 1], links[:, 0])]
            links[:, 1] = targets[links[:, 1]]
        group = self.names.group(step.scope)
        modules = [box for box in path_of(group) if box.kind == "module"]
        is_layer = modules and (modules[-1].name or type(modules[-1].subject).__module__.startswith("tinygrad_de."))
        title = heading(modules[-1]) if is_layer else _operation_name(step, group)
        present = present.reshape(shape)
        if step.op.name in ("scatter", "overlap_add") and present.any():  # Some units may have no links at all.
            batch = [
                axis
                for axis, size in enumerate(shape)
                if size == self.examples and not present.swapaxes(0, axis)[1:].any()
            ]
            if batch or self.examples == 1:
                present.swapaxes(0, batch[0] if batch else 0)[0 if batch else ...] = True
        for source in self.layers_of(links[:, 0]):  # Padding the input, say, is part of this layer.
            source.functions = [name for name in source.functions if name != _operation_name(step, group)]
        flow = self.new_layer(title, group, present, links)
        if present.any() and not links[:, 2].any():
            layer = self.layers[-1]
            if step.op.family == "reduction" or all(source.summarizes for source in layer.sources):
                layer.summarizes = layer.sources.union(*[source.summarizes for source in layer.sources])
        return flow

    def _arriving(self, position: int, step: Step) -> Flow:
        """A factor, such as that of a normalisation, stays with a unit only inside the call that applied it."""
        flow, maker = self.flows[position], self.recording.values[position].step
        if flow.units is None or maker is None:
            return flow
        inside = self.names.group(maker.scope) in (None, *path_of(self.names.group(step.scope)))
        if not inside and flow.weights is not None:
            self.note_values(position)
        return flow if inside else Flow(flow.units)

    def _follow(self, step: Step, result: Any) -> Flow:
        flows = [self._arriving(position, step) for position in step.inputs]
        if all(flow.units is None and flow.weights is None for flow in flows):
            return Flow()
        if type(result) is tuple:
            raise ValueError(
                f"draw_network: {step.op.name} has several results, which cannot be drawn as a layer. "
                "Use td.draw(module, x)"
            )
        arrays = [move(self.recording.values[position].array, "cpu") for position in step.inputs]
        name, family = step.op.name, step.op.family
        for flow, array in zip(flows, arrays) if any(flow.units is not None for flow in flows) else ():
            if flow.units is None and flow.weights is not None:  # What meets the units may be a function of a weight.
                self.weight_values[flow.weights[flow.weights > 0]] = array[flow.weights > 0]
        if family == "attach" and flows[0].units is None and arrays[1].shape == result.shape:
            return flows[1]  # The user's function ran on plain arrays, and is taken to work unit by unit.
        if family in ("check", "transfer", "attach"):
            return flows[0]
        if name == "gather" and flows[1].units is not None:  # An embedding: the index chooses a row of weights.
            index = flows[1].units.reshape(arrays[1].shape + (1,) * (arrays[0].ndim - 1))
            rows = [0 if ids is None else ids.take(arrays[1], 0) for ids in flows[0]]
            targets = _positions(result.shape)
            return self._join(step, result.shape, [(index, targets, rows[1]), (rows[0], targets, 0)])
        if (family == "movement" and name != "overlap_add") or name == "gather":
            flow = Flow(*[_move_along(step, arrays, numbers) for numbers in zip(*flows)])
        elif family == "elementwise":
            flow = self._elementwise(step, flows, arrays, result.shape)
        elif all(flow.units is None for flow in flows):
            return self.new_weights(move(result, "cpu"))
        elif family == "contraction":
            return self._contraction(step, flows, arrays, result.shape)
        elif family == "reduction":
            kept = [1 if axis in step.attributes["axes"] else size for axis, size in enumerate(arrays[0].shape)]
            return self._join(step, result.shape, [_term(flows[0], _positions(tuple(kept)))])
        elif name == "scatter":
            return self._join(step, result.shape, [_term(flows[0], _positions(result.shape).take(arrays[1], 0))])
        elif name == "overlap_add":
            sizes = arrays[0].shape[-len(step.attributes["extents"]) :]
            steps = step.attributes["strides"], step.attributes["dilations"]
            return self._join(
                step, result.shape, [_term(flows[0], WINDOWS.kernel(np, _positions(result.shape), sizes, *steps))]
            )
        else:
            flow = self._probe(step, flows, arrays, move(result, "cpu"))
        if flow.units is not None:
            self._describe(step, flow.units)
        return flow

    def _describe(self, step: Step, units: np.ndarray) -> None:
        """A layer takes its shape from the call that made it, and lists the functions that later calls apply."""
        group = self.names.group(step.scope)
        for layer in self.layers_of(units):
            makers = [box for box in path_of(layer.group) if box.kind == "composite"]
            if makers and makers[0] in path_of(group):
                if np.isin(found := units[units != 0], layer.units).all() and len(np.unique(found)) == len(found):
                    self.views[layer] = one_example(units)
            elif step.op.family != "movement" and step.op.name != "gather":
                name = _operation_name(step, group)
                if name not in _LINEAR and name not in layer.functions:
                    layer.functions.append(name)

    def _elementwise(self, step: Step, flows: list[Flow], arrays: list[np.ndarray], shape: Shape) -> Flow:
        name = step.op.name
        constant = [flow.units is None and flow.weights is None for flow in flows]
        kept: list[Any] = [True] * len(flows)
        if name == "where" and constant[0]:
            kept = [True, arrays[0], ~arrays[0]]
        elif name == "multiply" and any(constant):
            kept = [arrays[constant.index(True)] != 0] * 2
        active = [
            Flow(np.broadcast_to(np.where(keep, flow.units, -np.abs(flow.units)), shape), flow.weights)
            for flow, keep in zip(flows, kept)
            if flow.units is not None
        ]
        weighted = [np.where(keep, flow.weights, 0) for flow, keep in zip(flows, kept) if flow.weights is not None]
        if not active:
            largest = max(weighted, key=np.size)
            return Flow(weights=np.broadcast_to(sum(weighted) if name == "where" and constant[0] else largest, shape))
        # Normalising a layer by its own statistics, as softmax does, is drawn as a function of each unit.
        layers = [self.layers_of(_units(flow)) for flow in active]
        everything = set().union(*layers)
        active = [
            flow for flow, own in zip(active, layers) if not (own and all(x.summarizes & everything for x in own))
        ] or active
        stacked = np.stack([_units(flow) for flow in active])
        numbers = np.abs(stacked).max(axis=0)
        if ((stacked != 0) & (np.abs(stacked) != numbers)).any():
            return self._join(step, shape, [_term(flow, _positions(shape)) for flow in active])
        units = np.where((stacked > 0).any(axis=0), numbers, -numbers)
        self.masked.update((-units[units < 0]).tolist())
        scales = [flow.weights for flow in flows if flow.units is None and name == "multiply"]
        scales += [flow.weights for flow in active if name in _LINEAR]
        return Flow(units, next((np.broadcast_to(x, shape) for x in scales if x is not None), None))

    def _contraction(self, step: Step, flows: list[Flow], arrays: list[np.ndarray], shape: Shape) -> Flow:
        *labels, result_labels = step.attributes["labels"]
        terms = []
        for side, other in ((0, 1), (1, 0)):
            if (units := flows[side].units) is None:
                continue
            free = {label: n for label, n in zip(labels[other], arrays[other].shape) if label not in labels[side]}
            count = math.prod(free.values())
            if np.count_nonzero(units) * count > MAX_LINKS:
                raise too_large("links", MAX_LINKS)
            # A term for each unit (rows) with each place along the axes that only the other input has (columns).
            index = dict(zip(labels[side], np.argwhere(units).T[:, :, None]))
            index |= dict(zip(free, np.indices(tuple(free.values())).reshape(len(free), count)))
            partner = tuple(index[label] for label in labels[other])
            weights: Any = 0
            if flows[other].units is None:
                numbers = flows[other].weights
                linked = (arrays[other] if numbers is None else numbers)[partner] != 0
                weights = np.where(linked, 0 if numbers is None else numbers[partner], -1)
            targets = _positions(shape)[tuple(index[label] for label in result_labels)]
            terms.append((units[units != 0][:, None], targets, weights))
        return self._join(step, shape, terms)

    def _probe(self, step: Step, flows: list[Flow], arrays: list[np.ndarray], result: np.ndarray) -> Flow:
        """For any other operation, change one element at a time and see which results follow."""
        if sum(np.count_nonzero(flow.units) for flow in flows if flow.units is not None) * result.size > _MOST_PAIRS:
            raise too_large(f"pairs of elements to try in {step.op.name}", _MOST_PAIRS)
        terms = []
        for slot, flow in enumerate(flows):
            for place in map(tuple, np.argwhere(flow.units)) if flow.units is not None else ():
                changed = arrays[slot].copy()
                changed[place] = np.nan if changed.dtype.kind == "f" else changed[place] == 0
                with np.errstate(all="ignore"), using(recording=False):
                    again = step.op.kernel(np, *arrays[:slot], changed, *arrays[slot + 1 :], **step.attributes)
                targets = np.flatnonzero((again != result) & (result == result))
                terms.append((_units(flow)[place], targets, 0 if flow.weights is None else flow.weights[place]))
        if flows[0].units is not None and arrays[0].shape == result.shape:
            own = flows[0].units.ravel()
            if all((own[targets] == unit).all() for unit, targets, _ in terms):
                return Flow(flows[0].units)
        return self._join(step, result.shape, terms) if terms else Flow()


def _units(flow: Flow) -> np.ndarray:
    assert flow.units is not None
    return flow.units


def _term(flow: Flow, targets: np.ndarray) -> tuple[Any, Any, Any]:
    return np.atleast_1d(_units(flow)), targets, 0 if flow.weights is None else flow.weights


def _positions(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _move_along(step: Step, arrays: list[np.ndarray], numbers: tuple[np.ndarray | None, ...]) -> np.ndarray | None:
    """Run an operation that only moves elements on their numbers."""
    if all(x is None for x in numbers):
        return None
    inputs = [np.zeros(array.shape, int) if x is None else x for array, x in zip(arrays, numbers)]
    if step.op.name == "gather":
        inputs[1] = arrays[1]
    return np.asarray(step.op.kernel(np, *inputs, **step.attributes))


def _operation_name(step: Step, group: Group | None) -> str:
    return next(
        (box.title for box in path_of(group) if box.kind == "composite"), operation_title(step.op, step.attributes)
    )
