"""Which values a loop keeps for its backward pass. That computes the others again, so the choice affects only speed."""

from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops.contraction import CONTRACT
from tinygrad_de.ops.elementwise import ADD, EXP, IDENTITY, NEGATIVE, SIGMOID, SUBTRACT, TANH, TRANSCENDENTAL
from tinygrad_de.ops.movement import PICK
from tinygrad_de.programs.program import Program


def is_linear(step: Symbol) -> bool:
    return step.op in (ADD, SUBTRACT, NEGATIVE, IDENTITY) or step.op.family == "movement"


def _is_costly(step: Symbol) -> bool:
    if step.op is PICK:
        return step.inputs[0].op.family != "attach"
    if step.parts:  # Several results are saved through their picks.
        return False
    return step.op.name in TRANSCENDENTAL or step.op.family in ("contraction", "reduction", "host")


def saved_by_loop(body: Program, carried: int) -> list[int]:
    """The positions, among the results of a loop step, of the carry and of the costly values that some rule needs."""
    needed: set[Symbol] = set()
    for step in reversed(body.steps):
        if step.op in (TANH, SIGMOID, EXP):  # Their rules read only their results.
            needed.add(step)
        elif step.op is CONTRACT:
            needed.update(step.inputs)
        elif not is_linear(step) or step in needed:
            needed.update([step, *step.inputs])
    steps = [at for at, step in enumerate(body.steps, 2 * carried) if step in needed and _is_costly(step)]
    return [*range(carried, 2 * carried), *steps]
