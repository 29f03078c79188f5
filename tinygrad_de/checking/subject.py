"""What is checked: a function from named float64 variables to a list of outputs."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.backends import move
from tinygrad_de.checking.places import place_of
from tinygrad_de.checking.sandbox import on_host, sandbox
from tinygrad_de.engine.autodiff import gradients
from tinygrad_de.engine.dtypes import FLOAT64
from tinygrad_de.engine.graph import Leaf, Node, ancestors, next_order
from tinygrad_de.engine.modes import current_mode, observing
from tinygrad_de.engine.tensor import Tensor, snapshot, wrap
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.nn.module import Module
from tinygrad_de.nn.signatures import argument_names
from tinygrad_de.ops import Spec
from tinygrad_de.programs.replay import apply_step, replay
from tinygrad_de.programs.trees import Structure, flatten, unflatten


@dataclass(frozen=True, eq=False)
class Variable:
    """An input or a parameter.

    Attributes:
        point: Its values, in float64 on the host.
        owners: The user's tensors that hold it, if the function reaches it other than as an argument.
    """

    kind: str
    name: str
    point: np.ndarray
    device: str
    owners: tuple[Tensor, ...] = ()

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
    variables: tuple[Variable, ...]
    function: Callable[[list[Tensor]], dict[str, Tensor]]
    modules: tuple[Module, ...] = ()

    @contextmanager
    def running(self, tensors: list[Tensor] | None = None) -> Iterator[Run]:
        """Call the function. The block still runs in the sandbox, as derivative rules may need."""
        start = next_order()
        tensors = [variable.tensor() for variable in self.variables] if tensors is None else tensors
        stand_ins = [(owner, x) for variable, x in zip(self.variables, tensors) for owner in variable.owners]
        with sandbox(stand_ins, self.modules) as restorer:
            outputs = self.function([wrap(x._value, x._node) for x in tensors])
            writes = {key: (x, x._value) for key, (x, _, _) in restorer.cells.items() if isinstance(x, Tensor)}
            yield Run(tensors, {name: snapshot(y) for name, y in outputs.items()}, start, writes)

    def run(self) -> Run:
        with self.running() as run:
            return run

    def moved(self, variable: Variable, offset: np.ndarray) -> Subject:
        return replace(self, variables=tuple(x.moved(offset) if x is variable else x for x in self.variables))

    def gradient(self, weights: np.ndarray) -> Subject:
        """The backward pass, as a function of the variables and of the gradients that arrive at the outputs."""
        count, base = len(self.variables), self.run()
        seeds = [_variable("gradient", f"grad({name})", x) for name, x in zip(base.outputs, base.split(weights))]

        def backward(tensors: list[Tensor]) -> dict[str, Tensor]:
            outputs = list(self.function([snapshot(x) for x in tensors[:count]]).values())
            found = gradients(outputs, tensors[count:], tensors[:count], create_graph=True)
            return {f"grad({x.name})": grad for x, grad in zip(self.variables, found) if grad is not None}

        return Subject((*self.variables, *seeds), backward, self.modules)


def program_subject(node: Node) -> Subject:
    """The inside of a node that holds a whole program, as that of `td.checkpoint` does."""
    positions = [position for position, parent in enumerate(node.parents) if parent is not None and parent.tracked]

    def step_in_place(step: Symbol, inputs: Sequence[Tensor]) -> Tensor:
        result = apply_step(step, inputs)
        if result._node is not None:
            result._node.site = step.site
        return result

    def call(tensors: list[Tensor]) -> dict[str, Tensor]:
        given = dict(zip(positions, tensors))
        inputs = [given[position] if position in given else wrap(x) for position, x in enumerate(node.values)]
        outputs = replay(node.attributes["program"], inputs, step_in_place)
        return {f"output[{position}]": y for position, y in enumerate(outputs) if _is_float_array(y)}

    return Subject(tuple(_variable("input", f"args[{i}]", wrap(node.values[i])) for i in positions), call)


def _variable(kind: str, name: str, x: Any, owners: Sequence[Tensor] = ()) -> Variable:
    values = x.numpy() if isinstance(x, Tensor) else x
    return Variable(kind, name, np.array(values, FLOAT64), x.device if isinstance(x, Tensor) else "cpu", tuple(owners))


def _paths(name: str, structure: Structure) -> list[str]:
    """How Python would spell each leaf of a tree."""
    if structure is None:
        return [name]
    _, keys, children = structure
    return [
        path for key, child in zip(keys or range(len(children)), children) for path in _paths(f"{name}[{key!r}]", child)
    ]


def _is_float_array(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray | np.generic) and x.dtype.kind == "f"


def _chosen_inputs(leaves: list[Any], floats_too: bool) -> list[int]:
    """Those that require a gradient; if none does, all floating arrays; if there is none, Python floats."""
    tests: list[Callable[[Any], bool]] = [lambda x: isinstance(x, Tensor) and x.requires_grad, _is_float_array]
    for test in tests + [lambda x: isinstance(x, float)] * floats_too:
        if positions := [position for position, leaf in enumerate(leaves) if test(leaf)]:
            return positions
    return []


def subject_of(function: Callable[..., Any], inputs: Sequence[Any]) -> Subject:
    """The user's call, with its inputs, its modules' parameters and the trainable tensors that it closes over."""
    leaves, structure = flatten(tuple(inputs))
    named = zip(argument_names(function, len(inputs), "args[{}]"), inputs)
    names = [path for name, x in named for path in _paths(name, flatten(x)[1])]
    roots = [("", function), ("", getattr(function, "__self__", None)), *zip(names, leaves)]
    modules = {prefix: root for prefix, root in roots if isinstance(root, Module)}
    positions = _chosen_inputs(leaves, floats_too=not modules)

    def call(tensors: list[Tensor]) -> dict[str, Tensor]:
        given = dict(zip(positions, tensors))
        arguments = [given[position] if position in given else _as_constant(x) for position, x in enumerate(leaves)]
        outputs, layout = flatten(function(*unflatten(structure, arguments)))
        floating = {
            name: y for name, y in zip(_paths("output", layout), outputs) if _is_float_array(y) or type(y) is float
        }
        return {name: y if isinstance(y, Tensor) else Tensor(y, dtype=FLOAT64) for name, y in floating.items()}

    variables = [_variable("input", getattr(leaves[i], "name", None) or names[i], leaves[i]) for i in positions]
    parameters = {id(x): (name, x) for prefix, root in modules.items() for name, x in root.named_parameters(prefix)}
    variables += [_variable("parameter", name, x, [x]) for name, x in parameters.values() if x.requires_grad]
    below = tuple(module for root in modules.values() for module in root.modules())
    subject = Subject(tuple(variables), call, below)
    try:
        return _with_captured(subject)
    except RuntimeError:
        pass  # The function may change an argument in place, which a leaf refuses. Any other error comes again.
    return _with_captured(replace(subject, function=lambda tensors: call([x.copy() for x in tensors])))


def _as_constant(leaf: Any) -> Any:
    """An argument that is not checked, as a copy that the function may change."""
    if not isinstance(leaf, Tensor | np.ndarray):
        return leaf
    return Tensor(leaf, dtype=FLOAT64 if _is_float_array(leaf) else None)


def _keep_first_writes(subject: Subject, first: Run) -> None:
    """Make again the changes that only the first call makes: a flag in a closure already says that they were made."""
    if first.writes.keys() - {id(owner) for variable in subject.variables for owner in variable.owners}:
        for key in first.writes.keys() - subject.run().writes.keys():
            tensor, value = first.writes[key]
            tensor.assign(wrap(value))


def _with_captured(subject: Subject) -> Subject:
    """Add the older leaves that gradients reach, named after the modules that ran."""
    roots: dict[int, Module] = {}

    def watch(op: Any, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Any) -> Any:
        inner = [step.scope for step in attributes["program"].steps] if op.family == "call" else []
        roots.update(
            {id(root): root for scope in (current_mode().scope, *inner) for root in place_of(scope).modules[:1]}
        )
        return proceed(*inputs)

    with observing(watch):
        run = subject.run()
    _keep_first_writes(subject, run)
    ends = [y._node for y in run.outputs.values()]
    reached = [*ends, *[parent for node in ancestors(ends, run.start) for parent in node.parents]]
    owners: dict[Any, list[Tensor]] = {x: [] for x in reached if type(x) is Leaf and x.tracked and x.order < run.start}
    names = {}
    for root in roots.values():
        for name, parameter in root.named_parameters(type(root).__name__ if len(roots) > 1 else ""):
            if parameter._node in owners:
                names[parameter._node], owners[parameter._node] = name, [parameter]
    # A leaf does not know its tensor, and transforms pass only copies of that to operations. The collector knows it.
    if loose := [leaf for leaf in owners if leaf not in names]:
        for holder in gc.get_referrers(*loose):
            if isinstance(holder, Tensor) and holder._node in loose:
                owners[holder._node].append(holder)
    captured = [
        _variable("parameter", names.get(leaf) or leaf.name or f"<captured tensor of shape {xs[0].shape}>", xs[0], xs)
        for leaf, xs in owners.items()
        if xs
    ]
    modules = {id(module): module for root in roots.values() for module in root.modules()}
    modules |= {id(module): module for module in subject.modules}
    return Subject((*subject.variables, *captured), subject.function, tuple(modules.values()))
