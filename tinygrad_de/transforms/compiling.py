"""Running a transform's program as native code in eager mode.

The user's function is traced on every call, so nothing needs a guard. Programs that are alike share their code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.native import native
from tinygrad_de.programs.program import Program

Run = Callable[..., Any]
"""`run(program, inputs, *settings)`, a pure function. The settings are plain values."""

_MANY_OPERATIONS = 500
_OPERATIONS_FOR_A_ROW = 4  # To cut it out, and to stack its results.
_STEPS_FOR_A_ROW = 4  # A larger body would take seconds to compile, for the sake of a few rows.


def is_long(body: Program, length: int) -> bool:
    """Whether a loop has so many operations that native code soon repays its compiling."""
    steps = len(body.steps)
    return length * (steps + _OPERATIONS_FOR_A_ROW) >= _MANY_OPERATIONS and steps <= length * _STEPS_FOR_A_ROW


def suits_native_code(program: Program) -> bool:
    """Whether a program is on the CPU and holds no Python code: no rule of the user's, no kernel, no branch."""
    steps = list(program.all_steps())
    on_cpu = all(x.device == "cpu" for x in program.inputs + steps)
    return current_mode().plain and on_cpu and not any(x.op.family in ("attach", "call", "host") for x in steps)


@dataclass(frozen=True)
class _Alike:
    fingerprint: Hashable
    program: Program = field(compare=False)


def natively(name: str, run: Run, program: Program, inputs: Sequence[Tensor], *settings: Any) -> Any:
    """`run(program, inputs, *settings)` as one step of the graph, for a program that `suits_native_code`."""
    return _native_form(name, run, _Alike(program.fingerprint(), program))(list(inputs), *settings)


@functools.lru_cache(maxsize=256)
def _native_form(name: str, run: Run, alike: _Alike) -> Callable[..., Any]:
    program = alike.program
    program.forget_origins()

    def function(inputs: list[Tensor], *settings: Any) -> Any:
        return run(program, inputs, *settings)

    function.__name__ = name
    return native()(function)
