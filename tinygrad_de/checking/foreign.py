"""A function on NumPy arrays and the gradient that someone wrote for it, as a subject."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_de.checking.calls import leaf_names, paths
from tinygrad_de.checking.places import definition_of, paragraph
from tinygrad_de.checking.report import GradcheckError
from tinygrad_de.checking.subject import Subject, is_float_array, variable_of
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.programs.leaves import Layout
from tinygrad_de.programs.trees import flatten, tree_map, unflatten
from tinygrad_de.transforms.attaching import attach


class ShapeError(GradcheckError):
    """The gradient of the argument's leaf at `position` has the wrong `shape`."""

    position: int
    shape: tuple[int, ...]


def as_arrays(argument: Any) -> Any:
    """Tensors, other libraries' arrays and lists of floats, as NumPy arrays."""
    leaves = flatten(argument)[0]
    if type(argument) is list and {type(x) for x in leaves} in ({float}, {float, int}):
        return np.array(argument)
    return tree_map(_as_array, argument)


def _as_array(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.numpy()
    return np.asarray(x) if hasattr(x, "__array__") and not isinstance(x, np.generic) else x


def _is_float(x: Any) -> bool:
    return is_float_array(x) or isinstance(x, float)


class _Foreign:
    """The two functions, on flat lists. Each call gets copies, since it may change or keep them.

    Attributes:
        precision: The rounding error of the least precise dtype that either has returned.
    """

    def __init__(self, function: Callable[..., Any], gradient: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self.function, self.gradient, self.names = function, gradient, leaf_names(function, inputs)
        self.leaves, self.structure = flatten(tuple(inputs))
        self.precision = float(np.finfo(FLOAT64).eps)

    def _arguments(self, given: dict[int, Tensor]) -> Any:
        def argument(position: int, leaf: Any) -> Any:
            if position in given:
                return given[position].numpy() if isinstance(leaf, np.ndarray) else given[position].numpy()[()]
            return np.array(leaf, FLOAT64 if is_float_array(leaf) else None) if isinstance(leaf, np.ndarray) else leaf

        return unflatten(self.structure, map(argument, range(len(self.leaves)), self.leaves))

    def _widened(self, value: Any, what: str) -> Tensor:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"gradcheck: {what} is a {type(value).__name__} of dtype {array.dtype}, not real numbers")
        if array.dtype.kind == "f":
            self.precision = max(self.precision, float(np.finfo(array.dtype).eps))
        return wrap(np.array(array, FLOAT64))

    def forward(self, given: dict[int, Tensor]) -> tuple[dict[str, Tensor], Layout]:
        with using(observers=(), scope=None):
            leaves, structure = flatten(tree_map(_as_array, self.function(*self._arguments(given))))
        outputs = {name: self._widened(y, name) for name, y in zip(paths("output", structure), leaves) if _is_float(y)}
        return outputs, Layout(structure, tuple([Tensor if _is_float(y) else None for y in leaves]))

    def backward(self, given: dict[int, Tensor], grad: Any) -> dict[int, Tensor]:
        """By the position of its leaf, each gradient that is not None."""
        arguments = self._arguments(given)
        with using(observers=(), scope=None, recording=True):
            found = self.gradient(grad, *arguments)
        if not isinstance(found, tuple | list) or (len(arguments) == 1 and _is_whole(found, arguments[0])):
            found = (found,)
        if len(found) != len(arguments):
            raise ValueError(
                f"gradcheck: gradient= returned {len(found)} gradient(s) for {len(arguments)} input(s). Return a "
                "tuple with one for each, and None for an input that has none"
            )
        every_leaf = Layout(self.structure, (Tensor,) * len(self.leaves))
        pieces = every_leaf.match(found, "gradcheck: a result of gradient=, to match its input,", type(None))
        return {i: self._checked(i, _as_array(pieces[i]), x) for i, x in given.items() if pieces[i] is not None}

    def _checked(self, position: int, piece: Any, x: Tensor) -> Tensor:
        name = self.names[position]
        result = self._widened(piece, f"the gradient of {name}")
        if result.shape != x.shape:
            lines = [f"gradient= returns shape {result.shape}, but {name} has shape {x.shape}"]
            lines.append("Keep the inputs' order and shapes, and sum over the axes along which an input is broadcast.")
            if site := definition_of(self.gradient):
                lines.append(f"gradient= is at {site}")
            error = ShapeError(paragraph(f"gradcheck: the gradient of input {name} has the wrong shape", lines))
            error.name, error.position, error.shape, error.site = name, position, result.shape, site
            raise error
        return result

    def on_tensors(self, positions: Sequence[int], tensors: list[Tensor]) -> dict[str, Tensor]:
        """The function as one operation, with the gradient as its rule."""
        outputs, layout = self.forward(dict(zip(positions, tensors)))

        def rule(grads: list[Tensor], _: list[Tensor], inputs: list[Tensor]) -> list[Tensor | None]:
            found = self.backward(dict(zip(positions, inputs)), layout.fill(grad.numpy() for grad in grads))
            return [found.get(position) for position in positions]

        rule.__wrapped__ = self.gradient  # type: ignore[attr-defined]
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return dict(zip(outputs, attach(name, list(outputs.values()), tensors, rule))) if outputs else {}


def _is_whole(found: Sequence[Any], only_argument: Any) -> bool:
    """Whether a list or tuple is the gradient of the only argument, and not a container around it."""
    structure = flatten(only_argument)[1]
    if structure is None:
        return len(found) != 1 or (np.shape(only_argument) == (1,) and np.ndim(found[0]) == 0)
    return len(found) != 1 or flatten(found)[1] == structure


def foreign_subject(function: Callable[..., Any], gradient: Callable[..., Any], inputs: Sequence[Any]) -> Subject:
    """The floating inputs for which `gradient` gives something other than None are checked."""
    foreign = _Foreign(function, gradient, inputs)

    def subject(positions: Sequence[int]) -> Subject:
        variables = [variable_of("input", foreign.names[i], foreign.leaves[i], position=i) for i in positions]
        return Subject(tuple(variables), lambda tensors: foreign.on_tensors(positions, tensors), foreign=True)

    floats = [position for position, leaf in enumerate(foreign.leaves) if _is_float(leaf)]
    with subject(floats).running() as run:
        if run.outputs:
            given = dict(zip(floats, run.tensors))
            outputs, layout = foreign.forward(given)
            floats = list(foreign.backward(given, layout.fill(np.ones(y.shape) for y in outputs.values())))
            if _rounds_to_single(foreign, given, outputs):
                foreign.precision = max(foreign.precision, float(np.finfo(FLOAT32).eps))
    return replace(subject(floats), precision=foreign.precision)


def _rounds_to_single(foreign: _Foreign, given: dict[int, Tensor], outputs: dict[str, Tensor]) -> bool:
    """Whether the outputs are float32 values in a wider type, as those of `float(loss)` may be."""
    try:
        nearby = foreign.forward({position: x * (1 + 1e-3 / np.pi) for position, x in given.items()})[0]
        changed = np.concatenate([y.numpy()[y.numpy() != outputs[name].numpy()] for name, y in nearby.items()])
    except Exception:  # That point is outside the domain.
        return False
    return bool(changed.size) and np.array_equal(changed, changed.astype(FLOAT32))


def foreign_values(function: Callable[..., Any], inputs: Sequence[Any]) -> np.ndarray:
    """The outputs, as one vector."""
    foreign = _Foreign(function, NotImplemented, inputs)
    return Subject((), lambda _: foreign.forward({})[0]).run().values()
