"""A traced function as one step of the eager graph, with native code for its values and for its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from tinygrad_de.compiler.cpu.strided import Run
from tinygrad_de.cpython import without_collector
from tinygrad_de.engine.dispatch import pick
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.native.backward import Backward, Shortcut
from tinygrad_de.native.forms import Pointwise, Strided, trace_pure
from tinygrad_de.native.layouts import lie_alike
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.movement import PICK
from tinygrad_de.programs.capture import Captured, dependents, passes_gradients
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.trees import Structure, flatten, unflatten


@without_collector()
def fuse(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], exact: bool = False, pointwise: bool = False
) -> Fused | None:
    """Trace a function for calls like this one. None if it cannot run as native code."""
    leaves, arguments = flatten((args, kwargs))
    arrays, structures = [x._value for x in leaves if isinstance(x, Tensor)], []

    def call(*tensors: Tensor) -> list[Tensor]:
        stand_ins = iter(tensors)
        args, kwargs = unflatten(arguments, [next(stand_ins) if isinstance(x, Tensor) else x for x in leaves])
        results, structure = flatten(function(*args, **kwargs))
        structures.append(structure)
        return results

    form = Pointwise if pointwise else Strided
    captured = trace_pure(function.__name__, call, list(map(form.blank, arrays)))
    if captured is None:
        return None
    # How an array lies decides how later sums over it round, so an exact function's results must lie as NumPy's do.
    models = [y._value for y in flatten(function(*args, **kwargs))[0]] if exact else []
    return Fused(function.__name__.lstrip("_"), form, captured, structures[0], arrays, models)


class Fused:
    """Call it with tensors that suit its `form`, as those traced did.

    Attributes:
        forwards: Code for calls without and with a graph. They differ if there are loops, whose rows take much memory.
        flows: For each pattern of inputs that require gradients, the positions of the results that then do.
        op, attributes: Of its node. A function that is one primitive stays that in drawings and second derivatives.
    """

    def __init__(
        self,
        name: str,
        form: type[Strided],
        captured: Captured,
        structure: Structure,
        arrays: list[ndarray],
        models: list[ndarray],
    ) -> None:
        program, self.constants = captured.program, [x._value for x in captured.closure]
        self.name, self.form, self.program, self.structure = name, form, program, structure
        self.is_flat_list = structure is not None and structure[0] is list and not any(structure[2])
        self.backward = Backward(name, program, self.constants, form)
        self.forwards: list[Run | None] = [None, None]
        if not self.backward.rows:
            self.forwards = [self._compile(arrays, models, self.backward.reductions)] * 2
        self.flows: dict[tuple[bool, ...], list[int]] = {}
        self.second_order: dict[tuple[Any, ...], Fused | None] = {}
        self.op, self.attributes = Primitive(name, "heavy", NotImplemented, NotImplemented, (), self._rule), {}
        is_one_step = program.steps == program.outputs and [x.inputs for x in program.steps] == [tuple(program.inputs)]
        if is_one_step and not self.constants:
            self.op, self.attributes = program.steps[0].op, program.steps[0].attributes

    def _compile(self, arrays: list[ndarray], models: list[ndarray], saved: list[Symbol]) -> Run:
        program = self.program
        steps = program.steps + [x for x in saved if x.op is PICK]
        whole = Program(program.inputs, steps, program.outputs + saved)
        return self.form.compile(whole, arrays + self.constants, models)

    def _flow(self, tracked: tuple[bool, ...]) -> list[int]:
        sources = [x for x, is_tracked in zip(self.program.inputs, tracked) if is_tracked]
        reached = dependents(self.program, sources, passes_gradients)
        return [position for position, y in enumerate(self.program.outputs) if y in reached]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        mode, backward, count = current_mode(), self.backward, len(self.program.outputs)
        values, parents, flags = [], [], []
        for x in tensors:
            values.append(x._value)
            parents.append(parent := x._node)
            flags.append(parent is not None and parent.tracked)
        flow = self.flows.get(tracked := tuple(flags) if mode.recording else ())
        if flow is None:
            flow = self.flows[tracked] = self._flow(tracked)
        forward = self.forwards[bool(flow)]
        if forward is None:
            saved = backward.reductions + backward.rows if flow else []
            forward = self.forwards[bool(flow)] = self._compile(values, [], saved)
        arrays = forward(*values, *self.constants)
        results = list(map(wrap, arrays[:count]))
        if flow:
            alone = len(backward.differentiable) == 1
            output = arrays[flow[0]] if alone else tuple(arrays[:count])
            node = Node(self.op, parents, values, output, self.attributes, mode.scope)
            node.shortcut = Shortcut(backward, [*map(arrays.__getitem__, backward.costly), *arrays[count:]])
            if alone:
                results[flow[0]]._node = node
            else:
                joined = wrap(output, node)
                for position in flow:
                    results[position] = pick(joined, position)
        if self.structure is None:
            return results[0]
        return results if self.is_flat_list else unflatten(self.structure, results)

    def _rule(
        self, grad: Any, output: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        mode, node = current_mode(), output._node
        seeds = grad if type(grad) is dict else {self.backward.differentiable[0]: grad}
        if mode.recording and mode.plain and (self.form is Strided or lie_alike([*inputs, *seeds.values()])):
            return self._recorded_gradients(seeds, inputs, needed)
        if mode.recording or not mode.plain or node is None:
            return self.backward.by_rules(seeds, inputs, needed, {})
        arrays = {position: x._value for position, x in seeds.items()} if type(grad) is dict else grad._value
        return [None if x is None else wrap(x) for x in node.shortcut.gradients(node, arrays, needed)]

    def _recorded_gradients(
        self, seeds: dict[int, Tensor], inputs: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """As one more native step, which can be differentiated in its turn."""

        def gradients(inputs: list[Tensor], seeds: dict[int, Tensor]) -> dict[int, Tensor]:
            return {at: x for at, x in enumerate(self.backward.by_rules(seeds, inputs, needed, {})) if x is not None}

        pointwise = self.form is Pointwise
        key = (*needed, *[(position, pointwise or x._value.strides, x._value.dtype) for position, x in seeds.items()])
        if key not in self.second_order:
            gradients.__name__ = f"{self.name} backward"
            self.second_order[key] = fuse(gradients, (list(inputs), seeds), {}, pointwise=pointwise)
        fused = self.second_order[key]
        found = gradients(list(inputs), seeds) if fused is None else fused([*inputs, *seeds.values()])
        return [found.get(position) for position in range(len(inputs))]
