"""A traced function as one step of the eager graph, with native code for its values and for its gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy import ndarray

from tinygrad_de.compiler.cpu.strided import compile_strided
from tinygrad_de.compiler.cpu.target import refusal
from tinygrad_de.engine.dispatch import pick
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor, read, wrap
from tinygrad_de.engine.tracing import Constant, Symbol, Trace, TraceError
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.reduction import SUM
from tinygrad_de.programs.capture import dependents, passes_gradients
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import apply_step, tracing
from tinygrad_de.programs.trees import Structure, flatten, unflatten
from tinygrad_de.transforms.call import vjp_program

_SHRINKAGE = 16
"""A reduction is kept for the backward pass if it is this many times smaller than its input."""


def fuse(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], exact: bool) -> Fused | None:
    """None if native code may not run here, or the function needs data, or uses state such as the random numbers."""
    if refusal():
        return None
    leaves, structure = flatten((args, kwargs))
    arrays = [x._value for x in leaves if isinstance(x, Tensor)]
    try:
        with tracing(function.__name__) as trace, using(recording=True, scope=None):
            inputs = [trace.placeholder(array, "cpu") for array in arrays]
            stand_ins = map(wrap, inputs)
            traced = unflatten(structure, [next(stand_ins) if isinstance(x, Tensor) else x for x in leaves])
            results, structure = flatten(function(*traced[0], **traced[1]))
            outputs = [read(y) for y in results]
    except TraceError:
        return None
    if trace.writes or any(type(cell) is not Constant for cell, _ in trace.reads.values()):
        return None
    program, constants = _program(trace, inputs, outputs)
    if any(x.device != "cpu" for x in program.inputs + program.steps):
        return None
    # How an array lies decides how later sums over it round, so an exact function's results must lie as NumPy's do.
    models = [y._value for y in flatten(function(*args, **kwargs))[0]] if exact else []
    forward = functools.partial(compile_strided, examples=arrays + constants, like=dict(enumerate(models)))
    return Fused(function.__name__, program, structure, constants, forward)


def _program(trace: Trace, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[Program, list[ndarray]]:
    """The program, whose last inputs are the constants that it met, and those constants."""
    cells = list(trace.reads.values())
    symbols = [*inputs, *[symbol for _, symbol in cells if symbol is not None]]
    return Program.between(symbols, outputs, trace.checks), [cell._value for cell, _ in cells]


class Fused:
    """Call it with tensors that lie as those traced did. The backward pass computes again all but the `saved` steps.

    Attributes:
        differentiable: The positions of the results that gradients flow through.
    """

    def __init__(
        self,
        name: str,
        program: Program,
        structure: Structure,
        constants: list[ndarray],
        compile: Callable[[Program], Any],
    ) -> None:
        self.name, self.program, self.structure, self.constants = name, program, structure, constants
        reached = dependents(program, [x for x in program.inputs if x.dtype.kind == "f"], passes_gradients)
        self.differentiable = [position for position, y in enumerate(program.outputs) if y in reached]
        # A maximum's gradient goes to the terms that equal it, so it must be computed again with them.
        reductions = [x for x in program.steps if x.op is SUM or (x.op.family == "reduction" and x not in reached)]
        self.saved = [x for x in reductions if x.size * _SHRINKAGE <= x.inputs[0].size <= program.inputs[0].size]
        self.forward = compile(Program(program.inputs, program.steps, program.outputs + self.saved))
        self.backwards: dict[tuple[Any, ...], Callable[..., list[Tensor | None]]] = {}

    def __call__(self, tensors: list[Tensor]) -> Any:
        mode, count = current_mode(), len(self.program.outputs)
        values, parents = [x._value for x in tensors], [x._node for x in tensors]
        arrays = self.forward(*values, *self.constants)
        results = list(map(wrap, arrays[:count]))
        if mode.recording and self.differentiable and any(x is not None and x.tracked for x in parents):
            rule = functools.partial(self._rule, arrays[count:])
            op = Primitive(self.name, "heavy", NotImplemented, NotImplemented, joint_rule=rule)
            if len(self.differentiable) == 1:
                (position,) = self.differentiable
                results[position]._node = Node(op, parents, values, arrays[position], {}, mode.scope)
            else:
                output = tuple(arrays[:count])
                joined = wrap(output, Node(op, parents, values, output, {}, mode.scope))
                for position in self.differentiable:
                    results[position] = pick(joined, position)
        return results[0] if self.structure is None else unflatten(self.structure, results)

    def _rule(
        self, saved: list[ndarray], grad: Any, output: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        mode, seeds = current_mode(), grad if type(grad) is dict else {self.differentiable[0]: grad}
        if mode.recording or not mode.plain:
            return self._gradients(seeds, inputs, needed, {})
        arrays = [x._value for x in (*inputs, *seeds.values())] + saved
        key = (*needed, *[(position, x._value.strides, x._value.dtype) for position, x in seeds.items()])
        if key not in self.backwards:
            self.backwards[key] = self._compile_backward(arrays, list(seeds), needed)
        return self.backwards[key](arrays)

    def _gradients(
        self, seeds: Mapping[int, Tensor], inputs: Sequence[Tensor], needed: Sequence[bool], made: dict[Symbol, Any]
    ) -> list[Tensor | None]:
        """From the primitives' own rules. `made` receives the value of each forward step."""
        scope = current_mode().scope

        def here(step: Symbol, values: Sequence[Tensor]) -> Tensor:
            with using(scope=scope):  # The program serves many layers, and observers must learn which one this is.
                result = apply_step(step, values)
            if step in made:
                made[step] = result._value
            return result

        everything, needed = [*inputs, *map(wrap, self.constants)], [*needed, *[False] * len(self.constants)]
        return vjp_program(self.program, needed, everything, seeds, here)[: len(inputs)]

    def _compile_backward(
        self, arrays: list[ndarray], seeded: list[int], needed: Sequence[bool]
    ) -> Callable[..., list[Tensor | None]]:
        count = len(needed)
        with tracing(self.name) as trace:
            symbols = [trace.placeholder(array, "cpu") for array in arrays]
            made = dict(zip(self.saved, symbols[count + len(seeded) :]))
            tensors = list(map(wrap, symbols))
            found = self._gradients(dict(zip(seeded, tensors[count:])), tensors[:count], needed, made)
            outputs = [read(x) for x in found if x is not None]
        symbols[count + len(seeded) :] = made.values()
        trace.checks.clear()  # The forward pass has made them.
        program, constants = _program(trace, symbols, outputs)
        present = [x is not None for x in found]
        sources = [array for array, exists in zip(arrays, present) if exists]
        run = compile_strided(program, arrays + constants, dict(enumerate(sources)))

        def backward(arrays: list[ndarray]) -> list[Tensor | None]:
            results = iter(run(*arrays, *constants))
            return [wrap(next(results)) if exists else None for exists in present]

        return backward
