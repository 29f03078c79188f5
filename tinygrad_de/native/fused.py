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
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.engine.tracing import Constant, Symbol, TraceError
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.reduction import SUM
from tinygrad_de.programs.capture import Blank, Captured, dependents, passes_gradients, trace_call
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import apply_step, vjp_program
from tinygrad_de.programs.trees import Structure, flatten, unflatten

_SHRINKAGE = 16
"""A reduction is kept for the backward pass if it is this many times smaller than its input."""


def fuse(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], exact: bool) -> Fused | None:
    """None if native code may not run here, or the function needs data, or uses state such as the random numbers."""
    if refusal():
        return None
    leaves, arguments = flatten((args, kwargs))
    arrays, structures = [x._value for x in leaves if isinstance(x, Tensor)], []

    def call(*tensors: Tensor) -> list[Tensor]:
        stand_ins = iter(tensors)
        args, kwargs = unflatten(arguments, [next(stand_ins) if isinstance(x, Tensor) else x for x in leaves])
        results, structure = flatten(function(*args, **kwargs))
        structures.append(structure)
        return results

    try:
        with using(recording=True, scope=None):
            captured = _trace(function.__name__, call, arrays)
    except TraceError:
        return None
    if captured.written or any(type(cell) is not Constant for cell in captured.cells):
        return None
    program, constants = captured.program, [x._value for x in captured.closure]
    if any(x.device != "cpu" for x in program.inputs + program.steps):
        return None
    # How an array lies decides how later sums over it round, so an exact function's results must lie as NumPy's do.
    models = [y._value for y in flatten(function(*args, **kwargs))[0]] if exact else []
    forward = functools.partial(compile_strided, examples=arrays + constants, like=dict(enumerate(models)))
    return Fused(function.__name__.lstrip("_"), program, structures[0], constants, forward)


def _trace(name: str, function: Callable[..., Any], arrays: Sequence[ndarray]) -> Captured:
    return trace_call(name, function, [Blank(x.shape, x.dtype, "cpu") for x in arrays])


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
        self.is_flat_list = structure is not None and structure[0] is list and not any(structure[2])
        reached = dependents(program, [x for x in program.inputs if x.dtype.kind == "f"], passes_gradients)
        self.differentiable = [position for position, y in enumerate(program.outputs) if y in reached]
        # A maximum's gradient goes to the terms that equal it, so it must be computed again with them.
        reductions = [x for x in program.steps if x.op is SUM or (x.op.family == "reduction" and x not in reached)]
        self.saved = [x for x in reductions if x.size * _SHRINKAGE <= x.inputs[0].size <= program.inputs[0].size]
        self.forward = compile(Program(program.inputs, program.steps, program.outputs + self.saved))
        self.backwards: dict[tuple[Any, ...], Callable[..., list[Tensor | None]]] = {}

    def __call__(self, tensors: list[Tensor]) -> Any:
        mode, count = current_mode(), len(self.program.outputs)
        values = [x._value for x in tensors]
        arrays = self.forward(*values, *self.constants)
        results = list(map(wrap, arrays[:count]))
        parents = [x._node for x in tensors] if mode.recording and self.differentiable else []
        if any(x is not None and x.tracked for x in parents):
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
        if self.structure is None:
            return results[0]
        return results if self.is_flat_list else unflatten(self.structure, results)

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
        count, made, present = len(needed), dict[Symbol, Any](), list[bool]()

        def sweep(*tensors: Tensor) -> list[Tensor]:
            made.update(zip(self.saved, [x._value for x in tensors[count + len(seeded) :]]))
            found = self._gradients(dict(zip(seeded, tensors[count:])), tensors[:count], needed, made)
            present.extend(x is not None for x in found)
            return [x for x in found if x is not None]

        captured = _trace(self.name, sweep, arrays)
        # The saved steps become inputs. The checks, which the forward pass has made, are left out.
        inputs, constants = list(captured.program.inputs), [x._value for x in captured.closure]
        inputs[count + len(seeded) : len(arrays)] = made.values()
        program = Program.between(inputs, captured.program.outputs)
        sources = [array for array, exists in zip(arrays, present) if exists]
        run = compile_strided(program, arrays + constants, dict(enumerate(sources)))

        def backward(arrays: list[ndarray]) -> list[Tensor | None]:
            results = iter(run(*arrays, *constants))
            return [wrap(next(results)) if exists else None for exists in present]

        return backward
