"""Tidying a program before lowering. Nothing here changes a result, not even for NaN or infinity."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tinygrad_de.engine.graph import next_order
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops.elementwise import IDENTITY
from tinygrad_de.ops.movement import BROADCAST, PICK, RESHAPE
from tinygrad_de.programs.capture import dependents
from tinygrad_de.programs.program import Program

_SMALL = 4096


def simplify(program: Program) -> tuple[Program, dict[Symbol, Symbol]]:
    """Inline calls, drop markers that only gradients need, and compute equal steps once.

    Also returns the step that each new one was made from.
    """
    known: dict[Hashable, Symbol] = {}
    originals: dict[Symbol, Symbol] = {}

    def share(step: Symbol, arguments: list[Symbol]) -> Symbol:
        # A host step may have effects, such as talking to other processes, so two of them stay two.
        key = object() if step.op.family == "host" else (step.op, *arguments, *step.attributes.items())
        if key not in known:
            made = known[key] = copy_of(step)
            made.inputs, made.order = tuple(arguments), next_order()
            originals[made] = step
        return known[key]

    outputs = _inline(program, program.inputs, share)
    result = Program.between(program.inputs, outputs, filter(can_fail, originals))
    # Small work on inputs alone, such as a step size, goes first, so that it does not cut large kernels in two.
    early = {x for x in program.inputs if x.size <= _SMALL}
    for step in result.steps:
        is_light = step.op.family in ("elementwise", "source") or step.op is RESHAPE
        if is_light and early.issuperset(step.inputs) and step.size <= _SMALL:
            early.add(step)
    # A write to an input goes last, with all that follows from it: it is in place only if nothing can fail afterwards.
    inputs = set(program.inputs)
    late = dependents(result, [x for x in result.steps if x.op.overwrite is not None and x.inputs[0] in inputs])
    result.steps.sort(key=lambda step: (step in late, step not in early))
    return result, originals


def _inline(part: Program, inputs: Sequence[Symbol], share: Callable[[Symbol, list[Symbol]], Symbol]) -> list[Symbol]:
    new: dict[Symbol, Any] = dict(zip(part.inputs, inputs))
    for step in part.steps:
        arguments = [new[x] for x in step.inputs]
        if step.op.family in ("call", "attach"):
            results = _inline(step.attributes["program"], arguments, share) if step.op.family == "call" else arguments
            new[step] = results if step.parts else results[0]
        elif step.op is PICK and isinstance(arguments[0], list):
            new[step] = arguments[0][step.attributes["index"]]
        elif step.op is IDENTITY or (step.op in (RESHAPE, BROADCAST) and step.shape == arguments[0].shape):
            new[step] = arguments[0]
        else:
            new[step] = share(step, arguments)
    return [new[x] for x in part.outputs]


def copy_of(step: Symbol) -> Symbol:
    """As `copy.copy`, in a twentieth of the time."""
    made = object.__new__(Symbol)
    made.trace, made.op, made.inputs = step.trace, step.op, step.inputs
    made.attributes, made.device, made.parts = step.attributes, step.device, step.parts
    made.shape, made.dtype, made.recorded = step.shape, step.dtype, step.recorded
    made.scope, made.order, made.site = step.scope, step.order, step.site
    return made


def can_fail(step: Symbol) -> bool:
    """Whether a step is, or holds, a check, which must run even when its result is not used."""
    for value in step.attributes.values():
        if type(value) is Program and any(map(can_fail, value.steps)):
            return True
    return step.op.family == "check"
