"""From a function to a program, and from a program back to Tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from typing import Any

from tinygrad_de.cpython import signal_handlers_in
from tinygrad_de.engine.autodiff import fresh_variable, gradients
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.modes import MODE, Mode, current_mode, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Symbol, Trace
from tinygrad_de.programs.program import Program


@contextmanager
def tracing(purpose: str) -> Iterator[Trace]:
    """Trace a block. `purpose`, such as "td.jit", appears in errors."""
    trace, mode = Trace(purpose), current_mode()
    outside = using(recording=mode.recording, trace=None, scope=mode.scope)

    def untraced(handler: Callable[..., Any]) -> Callable[..., Any]:
        # In Python 3.11 a handler can run in the midst of setting a context variable, and setting another crashes it.
        return lambda *arguments: copy_context().run(outside(handler), *arguments)

    try:
        with nullcontext() if trace.outer else signal_handlers_in(untraced), using(trace=trace):
            yield trace
    finally:
        trace.close()


def apply_step(step: Symbol, inputs: Sequence[Tensor]) -> Tensor:
    return apply(step.op, *inputs, **step.attributes)


def replay(
    program: Program, inputs: Sequence[Tensor], run: Callable[[Symbol, Sequence[Tensor]], Tensor] = apply_step
) -> list[Tensor]:
    """Apply a program's steps to Tensors, each by `run`, in its own scope and with its own gradient switch."""
    mode = current_mode()
    values = dict(zip(program.inputs, inputs, strict=True))
    last_user = {x: step for step in program.steps for x in step.inputs}
    outputs = set(program.outputs)
    token = MODE.set(mode)
    try:
        for step in program.steps:
            MODE.set(Mode(mode.recording and step.recorded, mode.trace, mode.observers, step.scope, step.site))
            values[step] = run(step, [values[x] for x in step.inputs])
            for x in step.inputs:
                if last_user[x] is step and x not in outputs:
                    values.pop(x, None)
    finally:
        MODE.reset(token)
    return [values[symbol] for symbol in program.outputs]


def vjp_program(
    program: Program,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    seeds: Mapping[int, Tensor],
    run: Callable[..., Tensor] = apply_step,
) -> list[Tensor | None]:
    """Replay a program and sweep back through it. Trace this call to get the backward pass as a program.

    `seeds` maps positions of outputs to their gradients. Returns each input's gradient, or None where it is not
    `needed` or is zero. The results can be differentiated again if gradients are being recorded.
    """
    record = current_mode().recording
    part = Program.between(program.inputs, [program.outputs[position] for position in seeds])
    with using(recording=True):
        variables = [fresh_variable(x) if wanted else x for x, wanted in zip(inputs, needed)]
        outputs = replay(part, variables, run)
    chosen = [x for x, wanted in zip(variables, needed) if wanted]
    found = iter(gradients(outputs, list(seeds.values()), chosen, create_graph=record))
    return [next(found) if wanted else None for wanted in needed]
