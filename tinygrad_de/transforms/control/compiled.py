"""How compiled code repeats or skips a program: it calls back, and the callback runs that program's own native code.

Python sees every round, so Ctrl-C can end a loop that never would.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tinygrad_de.backends import Array, device_of
from tinygrad_de.engine.dispatch import apply, pick
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.ops import Primitive, Spec
from tinygrad_de.programs.capture import Blank, capture_rule
from tinygrad_de.programs.program import Program

if TYPE_CHECKING:
    from tinygrad_de.compiler.executable import Executable

# An executable has its own working memory, so a thread takes it out of the list while it runs.
_IDLE: weakref.WeakKeyDictionary[Program, list[Executable]] = weakref.WeakKeyDictionary()


def _kernel(xp: Any, *arrays: Array, body: Program) -> tuple[Array, ...]:
    carried = len(body.outputs)
    if not arrays[0]:
        return arrays[:carried]
    idle = _IDLE.setdefault(body, [])
    try:
        executable = idle.pop()
    except IndexError:
        from tinygrad_de.compiler.executable import compile_program  # Eager code need not load the compiler.

        executable = compile_program(body, {position: position for position in range(carried)})
    carry = [xp.array(array, x.dtype, order="C") for array, x in zip(arrays[:carried], body.inputs)]
    constants = [xp.asarray(array, x.dtype, order="C") for array, x in zip(arrays[carried:], body.inputs[carried:])]
    arguments, call = (*carry, *constants), executable.call
    going = memoryview(carry[0].reshape(1)) if device_of(carry[0]) == "cpu" else carry[0].reshape(1)
    try:
        while going[0]:
            if call(arguments):
                raise executable.error()
    finally:
        idle.append(executable)
    return tuple([new.astype(old.dtype, copy=False) for new, old in zip(carry, arrays)])


def carried_specs(*inputs: Spec, body: Program, **_: Any) -> list[Spec]:
    return [Spec(x.shape, x.dtype) for x in inputs[: len(body.outputs)]]


_COMPILED_LOOP = Primitive("repeat", "host", _kernel, carried_specs)


def apply_all(op: Primitive, count: int, inputs: Sequence[Tensor], **attributes: Any) -> list[Tensor]:
    """The `count` results of a primitive that has several."""
    results = apply(op, *inputs, **attributes)
    return [pick(results, position) for position in range(count)]


def compiled_loop(body: Program, *inputs: Tensor) -> list[Tensor]:
    """While the first input is true, replace the first inputs with the outputs of `body`. It has no derivative."""
    return apply_all(_COMPILED_LOOP, len(body.outputs), inputs, body=body)


def program_of(function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any]) -> Program:
    """Trace a function that reads nothing but its arguments, which are like the given tensors or symbols."""
    captured = capture_rule("a transform", function, [Blank(x.shape, x.dtype, x.device) for x in arguments])
    assert not captured.closure
    return captured.program
