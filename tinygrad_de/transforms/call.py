"""A whole program as one step of the graph. It keeps only its inputs, and its derivative runs the program again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_de.engine.dispatch import apply, pick
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.ops import Primitive, Spec
from tinygrad_de.ops.movement import TRANSPOSE
from tinygrad_de.programs.capture import blank, capture, capture_rule, on_one_device, run_on_arrays
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import replay, vjp_program
from tinygrad_de.programs.sizes import is_for_any_size
from tinygrad_de.transforms.batching import RULES, Batch, replay_batched
from tinygrad_de.transforms.derivatives import named_like


def _gradient(
    grad: dict[int, Tensor], output: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool], program: Program
) -> list[Tensor | None]:
    # On the very same inputs, the compiler would merge the second run with the first, and keep all its values alive.
    with using(recording=True):
        views = [apply(TRANSPOSE, x, axes=tuple(range(x.ndim))) for x in inputs]
    return vjp_program(program, needed, views, grad)


CALL = Primitive(
    "checkpoint",
    "call",
    lambda xp, *arrays, program: run_on_arrays(program, arrays),
    lambda *inputs, program: [Spec(y.shape, y.dtype) for y in program.outputs],
    joint_rule=_gradient,
)


def _call(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    if not program.outputs or len({x.device for x in program.inputs + program.outputs}) > 1 or not inputs:
        return replay(program, inputs)  # A step has inputs and results, all on one device.
    if is_for_any_size():  # Such a trace is only read, and its readers want the steps themselves.
        return replay(program, inputs)
    results = apply(CALL, *inputs, program=program)
    return [pick(results, position) for position in range(len(program.outputs))]


def _batch(batch: Batch) -> dict[int, tuple[Tensor, bool]]:
    flags: list[bool] = []

    def batched(*inputs: Tensor) -> list[Tensor]:
        outputs, flags[:] = replay_batched(batch.step.attributes["program"], inputs, batch.flags, batch.size)
        return outputs

    captured = capture_rule("td.checkpoint", batched, [blank(x) for x in batch.inputs])
    return dict(enumerate(zip(_call(captured.program, [*batch.inputs, *captured.closure]), flags)))


RULES["call"] = _batch


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """Trade time for memory: keep only what `f` reads, and compute its inner values again in the backward pass.

    Results and gradients are those of `f`, which may be a module. Random numbers are the same both times, and
    buffers such as running statistics are updated once. `f` is traced, so it cannot read tensors' data.

    >>> import tinygrad_de as td
    >>> td.grad(td.checkpoint(lambda x: td.tanh(td.tanh(x))))(0.0)
    Tensor(1.)
    """

    @named_like(f)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not current_mode().recording:
            return f(*args, **kwargs)
        captured = capture("td.checkpoint", lambda: f(*args, **kwargs), (), undoable=False)
        with captured.turn():
            return captured.finish(on_one_device(captured.program, captured.closure, _call))

    return recomputed
