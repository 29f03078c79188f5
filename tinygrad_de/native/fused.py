"""A traced function as one step of the eager graph, with native code for its values and for its gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_de.compiler.cpu.strided import STRETCH, Run, compile_pointwise, compile_strided
from tinygrad_de.engine.dispatch import pick
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.engine.tracing import Constant, Symbol, TraceError
from tinygrad_de.machine.target import refusal
from tinygrad_de.native.layouts import dense_layout
from tinygrad_de.ops import DType, Primitive, Shape
from tinygrad_de.ops.elementwise import IDENTITY
from tinygrad_de.ops.movement import BROADCAST, PICK
from tinygrad_de.ops.reduction import SUM
from tinygrad_de.programs.capture import Blank, Captured, dependents, passes_gradients, trace_call
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import apply_step, vjp_program
from tinygrad_de.programs.saving import saved_by_loop
from tinygrad_de.programs.trees import Structure, flatten, unflatten

_SHRINKAGE = 16
"""A reduction is kept for the backward pass if it is this many times smaller than its input."""
_WORTH_A_CALL = 1 << 17


def trace_pure(name: str, function: Callable[..., Any], blanks: Sequence[Blank]) -> Captured | None:
    """None if native code may not run here, or the function needs data, or uses state such as the random numbers."""
    if refusal():
        return None
    try:
        with using(recording=True, scope=None):
            captured = trace_call(name, function, blanks)
    except TraceError:
        return None
    if captured.written or any(type(cell) is not Constant for cell in captured.cells):
        return None
    return None if any(x.device != "cpu" for x in captured.program.inputs + captured.program.steps) else captured


def _saved_rows(program: Program) -> list[Symbol]:
    """New steps for all the results of a program's loops that its backward pass may read."""
    results = [(x.inputs[0], x.attributes["index"]) for x in program.steps if x.op is PICK]
    for step in program.steps:
        if step.op.family == "loop":
            results += [(step, at) for at in saved_by_loop(step.attributes["body"], step.attributes["carried"])]
    return [
        Symbol(loop.trace, PICK, [loop], {"index": at}, loop.parts[at], loop.device)
        for loop, at in dict.fromkeys(results)
        if loop.op.family == "loop"
    ]


class Fused:
    """Call it with tensors that lie as those traced did. The backward pass computes again all but the `saved` steps.

    Attributes:
        differentiable: The positions of the results that gradients flow through.
        rows: What its loops save. That takes much memory, so `forwards` has code for calls without and with a graph.
        op, attributes: Of its node. A function that is one primitive stays that in drawings and second derivatives.
    """

    @classmethod
    def of(cls, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], exact: bool) -> Fused | None:
        leaves, arguments = flatten((args, kwargs))
        arrays, structures = [x._value for x in leaves if isinstance(x, Tensor)], []

        def call(*tensors: Tensor) -> list[Tensor]:
            stand_ins = iter(tensors)
            args, kwargs = unflatten(arguments, [next(stand_ins) if isinstance(x, Tensor) else x for x in leaves])
            results, structure = flatten(function(*args, **kwargs))
            structures.append(structure)
            return results

        captured = trace_pure(function.__name__, call, list(map(cls.blank, arrays)))
        if captured is None:
            return None
        # How an array lies decides how later sums over it round, so an exact function's results must lie as NumPy's do.
        models = [y._value for y in flatten(function(*args, **kwargs))[0]] if exact else []
        return cls(function.__name__.lstrip("_"), captured, structures[0], arrays, models)

    def __init__(
        self, name: str, captured: Captured, structure: Structure, arrays: list[ndarray], models: list[ndarray]
    ) -> None:
        program, self.constants = captured.program, [x._value for x in captured.closure]
        self.name, self.program, self.structure = name, program, structure
        self.is_flat_list = structure is not None and structure[0] is list and not any(structure[2])
        reached = dependents(program, [x for x in program.inputs if x.dtype.kind == "f"], passes_gradients)
        self.differentiable = [position for position, y in enumerate(program.outputs) if y in reached]
        # A maximum's gradient goes to the terms that equal it, so it must be computed again with them.
        reductions = [x for x in program.steps if x.op is SUM or (x.op.family == "reduction" and x not in reached)]
        self.saved = [x for x in reductions if x.size * _SHRINKAGE <= x.inputs[0].size <= program.inputs[0].size]
        self.saved = [x for x in self.saved if x not in program.outputs]
        self.rows = _saved_rows(program) if self.differentiable else []
        self.forwards: list[Run | None] = [None, None]
        if not self.rows:
            self.forwards = [self._compile_forward(arrays, models, self.saved)] * 2
        self.second_order: dict[tuple[Any, ...], Fused | None] = {}
        self.backwards: dict[tuple[Any, ...], tuple[Run, list[int | None]]] = {}
        self.op, self.attributes = Primitive(name, "heavy", NotImplemented, NotImplemented, (), self._rule), {}
        if program.steps == program.outputs and [x.inputs for x in program.steps] == [tuple(program.inputs)]:
            self.op, self.attributes = program.steps[0].op, program.steps[0].attributes

    def _compile_forward(self, arrays: list[ndarray], models: list[ndarray], saved: list[Symbol]) -> Run:
        program = self.program
        steps = program.steps + [x for x in saved if x.op is PICK]
        return self.compile(Program(program.inputs, steps, program.outputs + saved), arrays + self.constants, models)

    @staticmethod
    def blank(x: ndarray) -> Blank:
        return Blank(x.shape, x.dtype, "cpu")

    @staticmethod
    def compile(program: Program, examples: list[ndarray], models: list[ndarray]) -> Run:
        return compile_strided(program, examples, dict(enumerate(models)), {})

    @staticmethod
    def fitted(seed: ndarray, output: ndarray) -> tuple[ndarray, Any]:
        """A result's gradient as native code takes it, and what of its layout that code depends on."""
        return seed, seed.strides

    @staticmethod
    def source_of(x: Symbol) -> Symbol:
        """The value of which `x` is only a copy."""
        while x.op is IDENTITY:
            x = x.inputs[0]
        return x

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        mode, count = current_mode(), len(self.program.outputs)
        values, parents, tracked = [], [], False
        for x in tensors:
            values.append(x._value)
            parents.append(parent := x._node)
            if parent is not None and parent.tracked:
                tracked = True
        tracked = tracked and mode.recording
        forward = self.forwards[tracked]
        if forward is None:
            forward = self.forwards[tracked] = self._compile_forward(
                values, [], self.saved + self.rows if tracked else []
            )
        arrays = forward(*values, *self.constants)
        results = list(map(wrap, arrays[:count]))
        if tracked and self.differentiable:
            alone = len(self.differentiable) == 1
            output = arrays[self.differentiable[0]] if alone else tuple(arrays[:count])
            node = Node(self.op, parents, values, output, self.attributes, mode.scope)
            node.shortcut = _Backward(self, arrays[count:])
            if alone:
                results[self.differentiable[0]]._node = node
            else:
                joined = wrap(output, node)
                for position in self.differentiable:
                    results[position] = pick(joined, position)
        if self.structure is None:
            return results[0]
        return results if self.is_flat_list else unflatten(self.structure, results)

    def _rule(
        self, grad: Any, output: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        mode, node = current_mode(), output._node
        seeds = grad if type(grad) is dict else {self.differentiable[0]: grad}
        if mode.recording and mode.plain and type(self) is Fused:
            return self._recorded_gradients(seeds, inputs, needed)
        if mode.recording or not mode.plain or node is None:
            return self._gradients(seeds, inputs, needed, {})
        arrays = {position: x._value for position, x in seeds.items()} if type(grad) is dict else grad._value
        return [None if x is None else wrap(x) for x in node.shortcut.gradients(node, arrays, needed)]

    def _recorded_gradients(
        self, seeds: dict[int, Tensor], inputs: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """As one more native step, which can be differentiated in its turn."""

        def gradients(inputs: list[Tensor], seeds: dict[int, Tensor]) -> dict[int, Tensor]:
            return {at: x for at, x in enumerate(self._gradients(seeds, inputs, needed, {})) if x is not None}

        key = (*needed, *[(position, x._value.strides, x._value.dtype) for position, x in seeds.items()])
        if key not in self.second_order:
            gradients.__name__ = f"{self.name} backward"
            self.second_order[key] = Fused.of(gradients, (list(inputs), seeds), {}, exact=False)
        fused = self.second_order[key]
        found = gradients(list(inputs), seeds) if fused is None else fused([*inputs, *seeds.values()])
        return [found.get(position) for position in range(len(inputs))]

    def _gradients(
        self, seeds: Mapping[int, Tensor], inputs: Sequence[Tensor], needed: Sequence[bool], made: dict[Symbol, Any]
    ) -> list[Tensor | None]:
        """From the primitives' own rules. `made` receives the value of each forward step."""
        scope = current_mode().scope

        def here(step: Symbol, values: Sequence[Tensor]) -> Tensor:
            with using(scope=scope):  # The program serves many layers, and observers must learn which one this is.
                result = apply_step(step, values)
            if step in made or step.op.family == "loop":
                made[step] = result._value
            return result

        everything, needed = [*inputs, *map(wrap, self.constants)], [*needed, *[False] * len(self.constants)]
        return vjp_program(self.program, needed, everything, seeds, here)[: len(inputs)]

    def compile_backward(
        self, arrays: list[ndarray], seeded: list[int], needed: Sequence[bool]
    ) -> tuple[Run, list[int | None]]:
        """A function of `arrays`, and where each input's gradient is among the seeds followed by its results."""
        count, made, places = len(needed), dict[Symbol, Any](), list[int | None]()
        models: list[ndarray] = []

        def sweep(*tensors: Tensor) -> list[Tensor]:
            given = tensors[count : count + len(seeded)]
            made.update(zip(self.saved, [x._value for x in tensors[count + len(seeded) :]]))
            seeds = {at: x.broadcast_to(self.program.outputs[at].shape) for at, x in zip(seeded, given)}
            unchanged, results = {x._value: place for place, x in enumerate(given)}, list[Tensor]()
            for array, found in zip(arrays, self._gradients(seeds, tensors[:count], needed, made)):
                place = None if found is None else unchanged.get(self.source_of(found._value))
                if found is not None and place is None:
                    place = len(given) + len(results)
                    results.append(found)
                    models.append(array)
                places.append(place)
            return results

        with using(recording=False):
            captured = trace_call(self.name, sweep, list(map(self.blank, arrays)))
        # The saved steps become inputs. The checks, which the forward pass has made, are left out.
        inputs, constants = list(captured.program.inputs), [x._value for x in captured.closure]
        start = len(arrays) - len(self.rows)
        inputs[count + len(seeded) : start] = [made[x] for x in self.saved]
        rows = {(made.get(x.inputs[0]), x.attributes["index"]): given for x, given in zip(self.rows, inputs[start:])}
        for x in captured.program.steps if rows else ():
            if x.op is PICK and (given := rows.get((x.inputs[0], x.attributes["index"]))):
                x.op, x.inputs, x.attributes = IDENTITY, (given,), {}
        if not models:
            return (lambda *arrays: []), places
        run = self.compile(Program.between(inputs, captured.program.outputs), arrays + constants, models)
        return (lambda *arrays: run(*arrays, *constants)), places


class Pointwise(Fused):
    """Of a function that works element by element. It serves all shapes, if the tensors lie alike or are scalars."""

    @staticmethod
    def blank(x: ndarray) -> Blank:
        return Blank((STRETCH,) if x.ndim else (), x.dtype, "cpu")

    @staticmethod
    def compile(program: Program, examples: list[ndarray], models: list[ndarray]) -> Run:
        return compile_pointwise(program)

    @staticmethod
    def fitted(seed: ndarray, output: ndarray) -> tuple[ndarray, Any]:
        if not any(seed.strides):  # That of a sum or a mean.
            return np.array(seed.flat[0]), False
        if seed.strides != output.strides and dense_layout(seed) != dense_layout(output):
            seed = _laid_like(seed, output)
        return seed, True

    @staticmethod
    def source_of(x: Symbol) -> Symbol:
        while x.op in (IDENTITY, BROADCAST):
            x = x.inputs[0]
        return x


class _Backward:
    """The `shortcut` of one call's node."""

    __slots__ = ("fused", "saved")

    def __init__(self, fused: Fused, saved: list[ndarray]) -> None:
        self.fused, self.saved = fused, saved

    def gradients(self, node: Node, grad: Any, needed: Sequence[bool]) -> list[ndarray | None]:
        fused, arrays, key = self.fused, list(node.values), list[Any](needed)
        several = type(grad) is dict
        seeds = grad if several else {fused.differentiable[0]: grad}
        for position, seed in seeds.items():
            seed, layout = fused.fitted(np.asarray(seed), node.output[position] if several else node.output)
            arrays.append(seed)
            key += position, layout, seed.dtype
        arrays += self.saved
        found = fused.backwards.get(tuple(key))
        if found is None:
            found = fused.backwards[tuple(key)] = fused.compile_backward(arrays, list(seeds), needed)
        run, places = found
        results = [*seeds.values(), *run(*arrays)]
        return [None if place is None else results[place] for place in places]

    @staticmethod
    def add(a: ndarray, b: ndarray) -> ndarray:
        if a.size < _WORTH_A_CALL or a.dtype != b.dtype or not (dense_layout(a) and a.strides == b.strides):
            return a + b  # type: ignore[no-any-return]
        return _adder(a.dtype)(a, b)[0]


def _laid_like(x: ndarray, model: ndarray) -> ndarray:
    """The elements of `x` in the order in which those of `model` lie."""
    arranged = x.transpose(np.argsort(model.strides, kind="stable")[::-1])
    if x.size < _WORTH_A_CALL:
        return arranged.copy()
    return _copier(arranged.shape, x.dtype, arranged.strides)(arranged)[0]


@functools.lru_cache(maxsize=64)
def _copier(shape: Shape, dtype: DType, strides: Shape) -> Run:
    """Into C order. Nothing reads the two examples, which stand only for their layouts."""
    program = trace_call("copy", lambda x: x, [Blank(shape, dtype, "cpu")]).program
    example = np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, strides)
    return compile_strided(program, [example], {0: np.empty(shape, dtype)}, {})


@functools.cache
def _adder(dtype: DType) -> Run:
    return compile_pointwise(trace_call("add", operator.add, [Blank((STRETCH,), dtype, "cpu")] * 2).program)
