"""The step behind `while_loop`. Its body takes the carried values, then constants, and gives the next carried values.

The first carried value is the flag that says whether to go on.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tinygrad_de.backends import Array
from tinygrad_de.compiler.simplify import simplify
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.ops import Primitive
from tinygrad_de.programs.capture import on_one_device, passes_gradients, run_on_arrays
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import vjp_program
from tinygrad_de.transforms.batching import RULES, Batch, repeated, replay_batched
from tinygrad_de.transforms.control.compiled import apply_all, carried_specs, compiled_loop, program_of
from tinygrad_de.transforms.control.guard import borrowing, guarded, is_cheap, masked
from tinygrad_de.transforms.loop import reached
from tinygrad_de.transforms.scanning import scan

# A body of so few elements takes less time than the call from Python that starts it, so each call runs many rounds.
_TINY_BODY = 500
_ROUNDS_PER_CALL = 64


def repeat(body: Program, inputs: Sequence[Tensor], max_steps: int | None) -> list[Tensor]:
    """The carried values once the flag is false. `max_steps` promises that this takes no more rounds."""

    def run(body: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
        each_call = simplify(body)[0]
        if is_cheap(each_call, _TINY_BODY):
            each_call = simplify(_as_scan(body, inputs, _ROUNDS_PER_CALL))[0]
        program = program_of(functools.partial(compiled_loop, each_call), inputs)
        return apply_all(REPEAT, len(body.outputs), inputs, body=body, max_steps=max_steps, program=program)

    return on_one_device(body, inputs, run)


def _as_scan(body: Program, inputs: Sequence[Tensor], rounds: int) -> Program:
    """A fixed number of rounds, which change nothing once the flag is false."""
    carried = len(body.outputs)

    def run(*values: Tensor) -> list[Tensor]:
        def row(carry: list[Tensor], _: None) -> tuple[list[Tensor], None]:
            following = guarded(carry[0], body, [*carry, *values[carried:]])
            return [masked(carry[0], new, old) for new, old in zip(following, carry)], None

        return list(scan(row, list(values[:carried]), length=rounds)[0])

    return program_of(run, inputs)


def _kernel(xp: Any, *arrays: Array, body: Program, **_: Any) -> tuple[Array, ...]:
    carry, constants = arrays[: len(body.outputs)], arrays[len(body.outputs) :]
    while carry[0]:
        carry = run_on_arrays(body, carry + constants)
    return carry


def _gradient(
    grad: dict[int, Tensor],
    output: Tensor,
    inputs: list[Tensor],
    needed: Sequence[bool],
    body: Program,
    max_steps: int | None,
    program: Program,
) -> list[Tensor | None]:
    carried = len(body.outputs)
    active = reached(body, carried, needed, passes_gradients)
    if not any(body.inputs[position] in active for position in grad):
        return [None] * len(inputs)
    if max_steps is None:
        raise NotImplementedError(
            "while_loop: under a transform, a gradient can pass through the loop only if memory is set aside for its "
            "rounds. Pass max_steps, or .detach() the result"
        )
    return vjp_program(_as_scan(body, inputs, max_steps), needed, inputs, grad)


REPEAT = Primitive("while_loop", "call", _kernel, carried_specs, joint_rule=_gradient)


def _batch(batch: Batch) -> dict[int, tuple[Tensor, bool]]:
    """If the examples have flags of their own, go on while any is true, and keep the others' values as they are."""
    body, max_steps = batch.step.attributes["body"], batch.step.attributes["max_steps"]
    carried = len(body.outputs)
    batched = reached(body, carried, batch.flags)
    own_flags = body.inputs[0] in batched
    flags = [x in batched or (own_flags and position < carried) for position, x in enumerate(body.inputs)]
    inputs = [y if flag else x for x, y, flag in zip(batch.inputs, batch.all_batched(), flags)]

    def batched_round(*values: Tensor) -> list[Tensor]:
        outputs, found = replay_batched(body, values, flags, batch.size)
        return [repeated(y, batch.size) if flag and not has else y for y, flag, has in zip(outputs, flags, found)]

    def masked_round(_: Tensor, *values: Tensor) -> list[Tensor]:
        following = batched_round(*borrowing(values[0], values, flags))
        following = [masked(values[0], new, old) for new, old in zip(following, values)]
        return [following[0].any(), *following]

    if not own_flags:
        results = repeat(program_of(batched_round, inputs), inputs, max_steps)
    elif batch.size:
        inputs = [inputs[0].any(), *inputs]
        results = repeat(program_of(masked_round, inputs), inputs, max_steps)[1:]
    else:
        results = inputs[:carried]
    return dict(enumerate(zip(results, flags)))


RULES[REPEAT] = _batch
