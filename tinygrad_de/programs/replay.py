"""From a function to a program, and from a program back to Tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.modes import MODE, Mode, current_mode, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Symbol, Trace
from tinygrad_de.programs.program import Program


@contextmanager
def tracing(purpose: str) -> Iterator[Trace]:
    """Trace a block. `purpose`, such as "td.jit", appears in errors."""
    trace = Trace(purpose)
    try:
        with using(trace=trace):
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
