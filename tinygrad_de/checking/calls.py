"""From the user's call to a subject: which inputs and parameters are checked."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_de.checking.places import place_of
from tinygrad_de.checking.probing import scales
from tinygrad_de.checking.subject import Run, Subject, Variable, is_float_array, variable_of
from tinygrad_de.cpython import holders_of
from tinygrad_de.engine.autodiff import gradients
from tinygrad_de.engine.dtypes import FLOAT64
from tinygrad_de.engine.graph import Leaf, Node, ancestors
from tinygrad_de.engine.modes import current_mode, observing
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.nn.module import Module
from tinygrad_de.nn.signatures import argument_names
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.trees import Structure, flatten, unflatten


def paths(name: str, structure: Structure) -> list[str]:
    """How Python would spell each leaf of a tree."""
    if structure is None:
        return [name]
    _, keys, children = structure
    return [
        path for key, child in zip(keys or range(len(children)), children) for path in paths(f"{name}[{key!r}]", child)
    ]


def leaf_names(function: Callable[..., Any], inputs: Sequence[Any]) -> list[str]:
    named = zip(argument_names(function, len(inputs), "args[{}]"), inputs)
    return [path for name, x in named for path in paths(name, flatten(x)[1])]


class _Call:
    """The user's function, with its nested arguments as one list of leaves."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self.function, self.names = function, leaf_names(function, inputs)
        self.leaves, self.structure = flatten(tuple(inputs))
        self.changed_in_place: set[int] = set()

    def required(self, floats_too: bool) -> list[int]:
        """The leaves that require a gradient; if none does, all floating arrays; if there is none, Python floats."""
        tests: list[Callable[[Any], bool]] = [lambda x: isinstance(x, Tensor) and x.requires_grad, is_float_array]
        if floats_too:
            tests.append(lambda x: isinstance(x, float))
        for test in tests:
            if positions := [position for position, leaf in enumerate(self.leaves) if test(leaf)]:
                return positions
        return []

    def subject(self, positions: Sequence[int], parameters: Sequence[Variable], modules: Sequence[Module]) -> Subject:
        def call(tensors: list[Tensor]) -> dict[str, Tensor]:
            given = {i: x.copy() if i in self.changed_in_place else x for i, x in zip(positions, tensors)}
            arguments = [given[i] if i in given else _as_constant(x) for i, x in enumerate(self.leaves)]
            outputs, layout = flatten(self.function(*unflatten(self.structure, arguments)))
            return {
                name: y if isinstance(y, Tensor) else wrap(np.array(y, FLOAT64))
                for name, y in zip(paths("output", layout), outputs)
                if is_float_array(y) or type(y) is float
            }

        inputs = [
            variable_of("input", getattr(self.leaves[i], "name", None) or self.names[i], self.leaves[i], position=i)
            for i in positions
        ]
        return Subject((*inputs, *parameters), call, tuple(modules))


def _as_constant(leaf: Any) -> Any:
    """An argument that is not checked, as a copy that the function may change."""
    if not isinstance(leaf, Tensor | np.ndarray):
        return leaf
    return Tensor(leaf, dtype=FLOAT64 if is_float_array(leaf) else None)


def subject_of(function: Callable[..., Any], inputs: Sequence[Any]) -> Subject:
    """The user's call, with its inputs, its modules' parameters and the trainable tensors that it closes over."""
    call = _Call(function, inputs)
    roots = [("", function), ("", getattr(function, "__self__", None)), *zip(call.names, call.leaves)]
    modules = {prefix: root for prefix, root in roots if isinstance(root, Module)}
    positions = call.required(floats_too=not modules)
    named = {id(x): (name, x) for prefix, root in modules.items() for name, x in root.named_parameters(prefix)}
    parameters = [variable_of("parameter", name, x, [x]) for name, x in named.values() if x.requires_grad]
    subject = call.subject(positions, parameters, [module for root in modules.values() for module in root.modules()])
    try:
        subject = _with_captured(subject, function)
    except RuntimeError:  # The function may change an argument in place, which a leaf refuses.
        call.changed_in_place.update(positions)
    if call.changed_in_place:  # Any other error comes again.
        subject = _with_captured(subject, function)
    others = [i for i, leaf in enumerate(call.leaves) if is_float_array(leaf) and i not in positions]
    call.changed_in_place.update(others)
    parameters = list(subject.variables[len(positions) :])
    reached = [i for i in others if _has_gradient(call.subject([i, *positions], parameters, subject.modules))]
    return call.subject(sorted(positions + reached), parameters, subject.modules)


def values_of(function: Callable[..., Any], inputs: Sequence[Any]) -> np.ndarray:
    """The outputs, as one vector."""
    call = _Call(function, inputs)
    positions = call.required(floats_too=not isinstance(function, Module))
    call.changed_in_place.update(positions)
    return call.subject(positions, (), ()).run().values()


def _has_gradient(subject: Subject) -> bool:
    """Whether a gradient can reach the first variable, which the user did not mark as needing one."""
    try:
        with subject.running() as run:
            outputs, seeds = list(run.outputs.values()), run.split(np.ones_like(run.values()))
            return gradients(outputs, seeds, run.tensors[:1], create_graph=False)[0] is not None
    except Exception:  # The function takes it for a constant, as a custom rule does with a keyword argument.
        return False


def _keep_first_writes(subject: Subject, first: Run) -> None:
    """Make again the changes that only the first call makes: a flag in a closure already says that they were made."""
    if first.writes.keys() - {id(owner) for variable in subject.variables for owner in variable.owners}:
        for key in first.writes.keys() - subject.run().writes.keys():
            tensor, value = first.writes[key]
            tensor.assign(wrap(value))


class _Watcher:
    """An observer that collects the outermost modules that run, and the nodes of all that operations are given."""

    def __init__(self) -> None:
        self.roots: dict[int, Module] = {}
        self.nodes: dict[Node | None, None] = {}

    def __call__(self, op: Any, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Any) -> Any:
        inner = [step.scope for x in attributes.values() if isinstance(x, Program) for step in x.steps]
        for scope in (current_mode().scope, *inner):
            self.roots.update({id(root): root for root in place_of(scope).modules[:1]})
        self.nodes.update(dict.fromkeys(x._node for x in inputs))
        return proceed(*inputs)


def _named_by(function: Callable[..., Any]) -> Iterable[tuple[str, Tensor]]:
    """The tensors, and the parameters of modules, in the variables that a function closes over."""
    try:
        found = inspect.getclosurevars(inspect.unwrap(function))
    except (TypeError, ValueError):  # It is no plain function, or one of its variables is not set yet.
        return
    for name, value in {**found.globals, **found.nonlocals}.items():
        if isinstance(value, Module):
            yield from value.named_parameters(name)
        elif isinstance(value, Tensor):
            yield value.name or name, value


def _with_captured(subject: Subject, function: Callable[..., Any]) -> Subject:
    """Add the trainable tensors from outside that the outputs depend on, with or without a gradient."""
    with observing(watcher := _Watcher()):
        run = subject.run()
    _keep_first_writes(subject, run)
    roots = watcher.roots.values()
    named = [pair for root in roots for pair in root.named_parameters(type(root).__name__ if len(roots) > 1 else "")]
    owners: dict[Node | None, list[Tensor]] = {}
    names: dict[Node | None, str] = {}
    for name, x in [*named, *_named_by(function)]:
        names.setdefault(x._node, name)
        owners.setdefault(x._node, [x])
    ends = [y._node for y in run.outputs.values()]
    reached = dict.fromkeys([*ends, *[parent for node in ancestors(ends, run.start) for parent in node.parents]])
    checked = {owner._node for variable in subject.variables for owner in variable.owners}
    leaves = [
        leaf
        for leaf in dict.fromkeys([*reached, *watcher.nodes, *owners])
        if type(leaf) is Leaf and leaf.tracked and leaf.order < run.start and leaf not in checked
    ]
    # A leaf does not know its tensor, and transforms pass only copies of that to operations. The collector knows it.
    if loose := {leaf for leaf in leaves if leaf not in owners}:
        for holder in holders_of(loose):
            if isinstance(holder, Tensor) and holder._node in loose:
                owners.setdefault(holder._node, []).append(holder)
    found: dict[Node, Variable] = {}
    for leaf in leaves:
        if xs := owners.get(leaf):
            name = names.get(leaf) or leaf.name or f"<captured tensor of shape {xs[0].shape}>"
            found[leaf] = variable_of("parameter", name, xs[0], xs)
    modules = {id(module): module for module in [*subject.modules, *[x for root in roots for x in root.modules()]]}
    connected = [x for leaf, x in found.items() if leaf in reached]
    subject = replace(subject, variables=(*subject.variables, *connected), modules=tuple(modules.values()))
    detached = [x for leaf, x in found.items() if leaf not in reached]
    if detached and _matter(detached, subject):
        subject = replace(subject, variables=(*subject.variables, *detached))
    return subject


def _matter(variables: Sequence[Variable], subject: Subject) -> bool:
    """Whether moving the variables changes the outputs at all."""
    generator = np.random.default_rng(0)
    moved = [x.moved(scales(x.point) * generator.uniform(1e-3, 2e-3, x.point.size)) for x in variables]
    before, after = (replace(subject, variables=(*subject.variables, *xs)).run() for xs in (variables, moved))
    return bool(before.outputs) and not np.array_equal(before.values(), after.values(), equal_nan=True)
