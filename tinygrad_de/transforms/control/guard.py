"""The step behind `cond`: a program's results if a flag is true, and zeros if not.

Its derivative is a guarded program too. So a branch that is not taken raises nothing and adds no NaN, at any order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.reductions import argmax
from tinygrad_de.backends import Array
from tinygrad_de.compiler.simplify import simplify
from tinygrad_de.engine.dispatch import apply, scalar
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Primitive, Spec
from tinygrad_de.ops.contraction import CONTRACT
from tinygrad_de.ops.indexing import CHECK_RANGE, GATHER, PUT, SCATTER
from tinygrad_de.programs.capture import on_one_device, run_on_arrays, trace_call
from tinygrad_de.programs.leaves import zeros
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import apply_step, replay, vjp_program
from tinygrad_de.transforms.batching import RULES, Batch, replay_batched
from tinygrad_de.transforms.control.compiled import apply_all, compiled_loop, program_of

_INDEXED = (GATHER, SCATTER, PUT)
_HARMLESS = ("elementwise", "movement", "reduction", "contraction", "source")
# Skipping a branch costs a callback, which takes as long as computing this many elements, and copies in and out.
_CALLBACK_COST = 100_000
_COPY_COST = 3
_PRODUCTS_PER_ELEMENT = 16


def masked(flag: Tensor, new: Tensor, old: Any) -> Tensor:
    """`where`, for a flag of shape () or with one element for each example."""
    return where(flag.to(new.device).reshape(flag.shape + (1,) * (new.ndim - flag.ndim)), new, old)


def _can_run_idle(step: Symbol) -> bool:
    if step.op is CHECK_RANGE:
        return bool(step.attributes["low"] < step.attributes["high"])
    if step.op in _INDEXED:
        return step.inputs[0].size > 0 and step.size > 0
    return step.op.family in _HARMLESS


def _cost(step: Symbol) -> int:
    if step.op is CONTRACT:
        left, right, _ = step.attributes["labels"]
        sizes = dict(zip(left + right, step.inputs[0].shape + step.inputs[1].shape))
        return math.prod(sizes.values()) // _PRODUCTS_PER_ELEMENT + step.size
    return 0 if step.op.family == "movement" else max([step.size, *[x.size for x in step.inputs]])


def is_cheap(program: Program, budget: int) -> bool:
    """Whether a simplified program may run when it is not needed, at the cost of at most `budget` elements."""
    return all(map(_can_run_idle, program.steps)) and sum(map(_cost, program.steps)) <= budget


def _run_anyway(branch: Program, active: Tensor, *inputs: Tensor) -> list[Tensor]:
    """Run the branch whatever the flag, with valid indices in place of its own if the flag is false."""

    def run(step: Symbol, values: Sequence[Tensor]) -> Tensor:
        if step.op is CHECK_RANGE:
            values = [masked(active, values[0], step.attributes["low"])]
        elif step.op in _INDEXED:
            values = [*values[:-1], masked(active, values[-1], 0)]
        return apply_step(step, values)

    return [masked(active, y, zeros(y, ())) for y in replay(branch, inputs, run)]


def _run_or_skip(branch: Program, active: Tensor, *inputs: Tensor) -> list[Tensor]:
    """Run the branch as a loop of one round, or none."""
    start = [active, *map(zeros, branch.outputs)]

    def only_round(*values: Tensor) -> list[Tensor]:
        return [scalar(False, active.dtype, active.device), *replay(branch, values[len(start) :])]

    return compiled_loop(program_of(only_round, [*start, *inputs]), *start, *inputs)[1:]


def _for_compiler(branch: Program, inputs: Sequence[Tensor]) -> Program:
    """The program that the compiler puts in the step's place. A small branch is cheaper to run than to skip."""
    branch = simplify(branch)[0]
    skipping = _CALLBACK_COST + _COPY_COST * sum(x.size for x in branch.inputs + branch.outputs)
    return program_of(functools.partial(_run_anyway if is_cheap(branch, skipping) else _run_or_skip, branch), inputs)


def guarded(active: Tensor, branch: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The results of `branch` on `inputs` if `active`, a bool of shape (), and else zeros."""

    def run(branch: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
        inputs = [active.to(branch.outputs[0].device), *inputs]
        return apply_all(GUARD, len(branch.outputs), inputs, branch=branch, program=_for_compiler(branch, inputs))

    return on_one_device(branch, inputs, run) if branch.outputs else []


def _kernel(xp: Any, active: Array, *arrays: Array, branch: Program, program: Program) -> tuple[Array, ...]:
    return run_on_arrays(branch, arrays) if active else tuple([xp.zeros(y.shape, y.dtype) for y in branch.outputs])


def _gradient(
    grad: dict[int, Tensor], output: Tensor, inputs: list[Tensor], needed: Sequence[bool], branch: Program, program: Any
) -> list[Tensor | None]:
    backward = trace_call("td.cond", lambda: vjp_program(branch, needed[1:], inputs[1:], grad), ())
    if backward.written:
        raise NotImplementedError("cond: a derivative rule in a branch changes an outside tensor. Return it instead")
    return [None, *backward.finish(guarded(inputs[0], backward.program, backward.closure))]


GUARD = Primitive(
    "cond",
    "call",
    _kernel,
    lambda *inputs, branch, program: [Spec(y.shape, y.dtype) for y in branch.outputs],
    joint_rule=_gradient,
)


def borrowing(active: Tensor, inputs: Sequence[Tensor], flags: Sequence[bool]) -> list[Tensor]:
    """The batched inputs, in which each example that is not active has the values of the first that is.

    A program then meets only values that a loop over the examples would give it, so it cannot fail or go on for ever.
    """
    first = argmax(active)
    return [masked(active, x, apply(GATHER, x.detach(), first)) if flag else x for x, flag in zip(inputs, flags)]


def _batch(batch: Batch) -> dict[int, tuple[Tensor, bool]]:
    branch, (active, *inputs), flags = batch.step.attributes["branch"], batch.inputs, batch.flags[1:]
    if not batch.size:
        return {position: (zeros(y, (0, *y.shape)), True) for position, y in enumerate(branch.outputs)}
    found: list[bool] = []

    def batched(*values: Tensor) -> list[Tensor]:
        outputs, found[:] = replay_batched(branch, values, flags, batch.size)
        return outputs

    program = program_of(batched, inputs)
    if not batch.flags[0]:
        return dict(enumerate(zip(guarded(active, program, inputs), found)))
    outputs = guarded(active.any(), program, borrowing(active, inputs, flags))
    rows = [y if flag else y[None] for y, flag in zip(outputs, found)]
    return {position: (masked(active, y, zeros(y, ())), True) for position, y in enumerate(rows)}


RULES[GUARD] = _batch
