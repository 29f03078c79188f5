"""The backward pass under test, and what it tells of rounding errors."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tinygrad_de.checking.sandbox import on_host
from tinygrad_de.checking.subject import EPSILON, Run, Subject, Variable
from tinygrad_de.engine.autodiff import gradients
from tinygrad_de.engine.graph import LEAF, Node, ancestors
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor, wrap

_MOST_BALANCED = 8  # Balancing takes a backward pass for each output.


class Analytic(NamedTuple):
    """The gradient of the weighted sum of a run's outputs.

    Attributes:
        grads: Flat, for each variable that the graph connects to an output.
        noise: The rounding error to expect in the sum: each value's own, times its gradient.
        steepest: The largest gradient anywhere in the graph, and `steepest_inside` the largest but the outputs'.
    """

    run: Run
    weights: np.ndarray
    grads: dict[Variable, np.ndarray]
    noise: float
    steepest: float
    steepest_inside: float

    def of(self, variable: Variable) -> np.ndarray:
        return self.grads[variable] if variable in self.grads else np.zeros(variable.point.size)


def graph_of(run: Run) -> list[Node]:
    """The operations that lead to the outputs, oldest first."""
    return [node for node in ancestors((y._node for y in run.outputs.values()), run.start) if node.op is not LEAF]


def node_gradients(run: Run, weights: np.ndarray) -> list[tuple[Tensor, Tensor]]:
    """Each variable and each value in the graph, with its gradient if it has one."""
    values = [*run.tensors, *[wrap(node.output, node) for node in graph_of(run) if type(node.output) is not tuple]]
    with using(observers=()):  # The sweep that training uses, on bare arrays.
        found = gradients(list(run.outputs.values()), run.split(weights), values, create_graph=False)
    return [(x, grad) for x, grad in zip(values, found) if grad is not None]


def _finite(array: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(array[np.isfinite(array)]))


def _length(array: np.ndarray) -> float:
    """The Euclidean norm of the finite elements, also where their squares would overflow."""
    sizes = _finite(array)
    largest = float(sizes.max(initial=0))
    return largest and largest * float(np.linalg.norm(sizes / largest))


def differentiate(subject: Subject, weights: np.ndarray) -> Analytic:
    with subject.running() as run:
        pairs = [(x, on_host(grad._value)) for x, grad in node_gradients(run, weights)]
    by_node = {x._node: grad for x, grad in pairs}
    grads = {v: by_node[x._node].ravel() for v, x in zip(subject.variables, run.tensors) if x._node in by_node}
    errors = [
        max(float(np.finfo(x.dtype).eps), subject.precision) * _length(np.asarray(grad * on_host(x._value)))
        for x, grad in pairs
    ]
    noise = math.hypot(*errors, EPSILON * _length(weights * run.values()))
    sizes = {node: float(_finite(grad).max(initial=0)) for node, grad in by_node.items()}
    inside = sizes.keys() - {y._node for y in run.outputs.values()}
    steepest, steepest_inside = (max(map(sizes.__getitem__, nodes), default=0) for nodes in (sizes, inside))
    return Analytic(run, weights, grads, noise, steepest, steepest_inside)


def random_signed(generator: np.random.Generator, size: int) -> np.ndarray:
    """Values of either sign that stay clear of zero, so that no element drops out of a sum."""
    values = generator.uniform(-1, 1, size)
    return values + np.copysign(0.5, values)


def output_weights(subject: Subject, run: Run, generator: np.random.Generator) -> np.ndarray:
    """Random weights, scaled so that a large output does not drown a small one. Infinite outputs get none."""
    values = run.values()
    weights = random_signed(generator, values.size)
    weights[~np.isfinite(values)] = 0
    if 1 < len(run.outputs) <= _MOST_BALANCED:
        owner = np.repeat(np.arange(len(run.outputs)), [y.size for y in run.outputs.values()])
        noises = np.array([differentiate(subject, weights * (owner == i)).noise for i in range(len(run.outputs))])
        weights *= np.where(noises > 0, noises.max() / noises, 1)[owner]
    return weights
