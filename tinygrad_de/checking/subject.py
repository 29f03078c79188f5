"""What is checked: a function from named float64 variables to a list of outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.backends import move
from tinygrad_de.checking.sandbox import on_host, sandbox
from tinygrad_de.engine.autodiff import gradients
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import FLOAT64
from tinygrad_de.engine.graph import Leaf, Node, next_order
from tinygrad_de.engine.tensor import Tensor, snapshot, wrap
from tinygrad_de.nn.module import Module
from tinygrad_de.ops import Spec
from tinygrad_de.programs.replay import replay

EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True, eq=False)
class Variable:
    """An input or a parameter.

    Attributes:
        point: Its values, in float64 on the host.
        owners: The user's tensors that hold it, if the function reaches it other than as an argument.
        position: Among the leaves of the arguments, if it is one.
    """

    kind: str
    name: str
    point: np.ndarray
    device: str
    owners: tuple[Tensor, ...] = ()
    position: int | None = None

    def tensor(self, value: Any = None) -> Tensor:
        """A new leaf of a graph."""
        value = move(self.point, self.device) if value is None else value
        return wrap(value, Leaf(Spec(self.point.shape, FLOAT64), tracked=True, name=self.name))

    def moved(self, offset: np.ndarray) -> Variable:
        return replace(self, point=np.asarray(self.point + offset.reshape(self.point.shape)))


class Run(NamedTuple):
    """One call: the variables' tensors, the floating outputs by name, and the order at which its nodes start.

    `writes` has by id each older tensor that the call changed, with the value that it gave it.
    """

    tensors: list[Tensor]
    outputs: dict[str, Tensor]
    start: int
    writes: dict[int, tuple[Tensor, Any]]

    def values(self) -> np.ndarray:
        """All outputs as one vector."""
        return np.concatenate([on_host(y._value).ravel() for y in self.outputs.values()], dtype=FLOAT64)

    def split(self, vector: np.ndarray) -> list[Tensor]:
        """The reverse of `values`."""
        outputs = self.outputs.values()
        parts = np.split(vector, np.cumsum([y.size for y in outputs])[:-1])
        return [Tensor(part.reshape(y.shape), dtype=y.dtype, device=y.device) for part, y in zip(parts, outputs)]


@dataclass(frozen=True, eq=False)
class Subject:
    """A function with the point to check it at.

    Attributes:
        foreign: Whether the function and its gradient are NumPy code, of which the graph shows nothing.
        precision: The relative rounding error of its arithmetic.
    """

    variables: tuple[Variable, ...]
    function: Callable[[list[Tensor]], dict[str, Tensor]]
    modules: tuple[Module, ...] = ()
    foreign: bool = False
    precision: float = EPSILON

    @contextmanager
    def running(self, tensors: list[Tensor] | None = None) -> Iterator[Run]:
        """Call the function. The block still runs in the sandbox, as derivative rules may need."""
        start = next_order()
        tensors = [variable.tensor() for variable in self.variables] if tensors is None else tensors
        stand_ins = [(owner, x) for variable, x in zip(self.variables, tensors) for owner in variable.owners]
        with sandbox(stand_ins, self.modules) as restorer:
            outputs = self.function([wrap(x._value, x._node) for x in tensors])
            writes = {
                key: (x, x._value) for key, (x, _, _) in restorer.journal.entries.items() if isinstance(x, Tensor)
            }
            yield Run(tensors, {name: snapshot(y) for name, y in outputs.items()}, start, writes)

    def run(self) -> Run:
        with self.running() as run:
            return run

    def moved(self, variable: Variable, offset: np.ndarray) -> Subject:
        return replace(self, variables=tuple(x.moved(offset) if x is variable else x for x in self.variables))

    def gradient(self, weights: np.ndarray) -> Subject:
        """The backward pass, as a function of the variables and of the gradients that arrive at the outputs."""
        count, base = len(self.variables), self.run()
        seeds = [variable_of("gradient", f"grad({name})", x) for name, x in zip(base.outputs, base.split(weights))]

        def backward(tensors: list[Tensor]) -> dict[str, Tensor]:
            outputs = list(self.function([snapshot(x) for x in tensors[:count]]).values())
            found = gradients(outputs, tensors[count:], tensors[:count], create_graph=True)
            return {f"grad({x.name})": grad for x, grad in zip(self.variables, found) if grad is not None}

        return Subject((*self.variables, *seeds), backward, self.modules)


def _subject_at(node: Node, function: Callable[[list[Tensor]], Sequence[Tensor]]) -> Subject:
    """A function of all of a node's inputs, at the values that they had. Those with a gradient are the variables."""
    positions = [position for position, parent in enumerate(node.parents) if parent is not None and parent.tracked]

    def call(tensors: list[Tensor]) -> dict[str, Tensor]:
        given = dict(zip(positions, tensors))
        outputs = function([given[i] if i in given else wrap(x) for i, x in enumerate(node.values)])
        return {f"output[{position}]": y for position, y in enumerate(outputs) if is_float_array(y)}

    return Subject(tuple(variable_of("input", f"args[{i}]", wrap(node.values[i])) for i in positions), call)


def node_subject(node: Node) -> Subject:
    """An operation with one result, on its own."""
    return _subject_at(node, lambda inputs: [apply(node.op, *inputs, **node.attributes)])


def program_subject(node: Node) -> Subject:
    """The inside of a node that holds a whole program: a checkpoint, a branch, or the first round of a loop."""
    program = node.attributes.get("branch") or node.attributes.get("body") or node.attributes["program"]
    first = len(node.values) - len(program.inputs)  # A branch's flag is no input of its program.

    def run(inputs: list[Tensor]) -> list[Tensor]:
        """State that the program updates, such as running statistics, is among its outputs, and has no gradient."""
        return [y for y in replay(program, inputs[first:]) if y.requires_grad]

    return _subject_at(node, run)


def variable_of(kind: str, name: str, x: Any, owners: Sequence[Tensor] = (), position: int | None = None) -> Variable:
    values, device = (x.numpy(), x.device) if isinstance(x, Tensor) else (x, "cpu")
    return Variable(kind, name, np.array(values, FLOAT64), device, tuple(owners), position)


def is_float_array(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray | np.generic) and x.dtype.kind == "f"
