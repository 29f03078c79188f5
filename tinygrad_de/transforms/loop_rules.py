"""The primitive behind `scan`. Its derivative and its batch rule give new loops, which have rules in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_de.backends import Array
from tinygrad_de.engine.autodiff import gradients
from tinygrad_de.engine.dispatch import pick
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops.primitive import Spec, define
from tinygrad_de.programs.capture import Blank, blank, capture_rule, passes_gradients
from tinygrad_de.programs.leaves import move_axis, zeros
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import replay
from tinygrad_de.programs.saving import saved_by_loop
from tinygrad_de.transforms.batching import RULES, Batch, repeated, replay_batched
from tinygrad_de.transforms.loop import reached, split_loop, unroll


def _kernel(xp: Any, *arrays: Array, body: Program, carried: int, **attributes: Any) -> tuple[Array, ...]:
    values = body.inputs[:carried] + body.steps
    with using(recording=False, trace=None, observers=()):
        results = unroll([*map(wrap, arrays)], [x for x in values if not x.parts], body, carried, **attributes)
    stacked = iter(results[carried:])
    # A step with several results is stacked only through its picks.
    return (*[y._value for y in results[:carried]], *[xp.empty(0) if x.parts else next(stacked)._value for x in values])


def _infer(*inputs: Spec, body: Program, carried: int, scanned: int, length: int, reverse: bool) -> list[Spec]:
    each_step = body.inputs[:carried] + body.steps
    finals = [Spec(x.shape, x.dtype) for x in inputs[:carried]]
    return finals + [Spec((length, *symbol.shape), symbol.dtype) for symbol in each_step]


def _leading_to(body: Program, carried: int, targets: Sequence[Symbol]) -> set[Symbol]:
    """All that the targets come from, over any number of rows. The rest gets no gradient, as in a Python loop."""
    earlier = dict(zip(body.inputs[:carried], body.outputs))
    found: set[Symbol] = set()
    waiting = list(targets)
    while waiting:
        if (symbol := waiting.pop()) not in found:
            found.add(symbol)
            waiting += [earlier[symbol]] if symbol in earlier else symbol.inputs
    return found


def _gradient(
    grad: dict[int, Tensor],
    output: Tensor,
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    body: Program,
    carried: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> list[Tensor | None]:
    """A loop in the other direction, which carries the carry's gradient."""
    active = reached(body, carried, needed, passes_gradients)
    values = dict(enumerate(body.inputs[:carried] + body.steps, carried))
    wanted = [i for i, x in enumerate(body.inputs) if x in active]
    seeded = [i for i in sorted(grad) if i >= carried and values[i] in active]
    leading = _leading_to(body, carried, [*[body.inputs[i] for i in grad if i < carried], *[values[i] for i in seeded]])
    moving = [i for i in wanted if i < carried and body.inputs[i] in leading]
    wanted = [i for i in wanted if i >= carried or i in moving]
    sources = [body.outputs[i] for i in moving] + [values[i] for i in seeded]
    saved = saved_by_loop(body, carried)
    cuts: list[Symbol] = []

    def backward_row(*arguments: Tensor) -> list[Tensor | None]:
        seeds, row = arguments[: len(sources)], arguments[len(sources) :]
        results = replay(Program(body.inputs, body.steps, sources + [values[i] for i in saved]), row)
        cuts.extend(y._value for y in results[len(sources) :])
        found = gradients(results[: len(sources)], seeds, [row[i] for i in wanted], create_graph=True)
        return [zeros(row[i]) if g is None and i < carried else g for i, g in zip(wanted, found)]

    arguments = [Blank(x.shape, x.dtype, x.device) for x in sources]
    arguments += [Blank(x.shape, x.dtype, x.device, x in active) for x in body.inputs]
    captured = capture_rule("td.scan", backward_row, arguments)
    # The row was traced with its whole forward pass. Making the saved values inputs cuts away what led to them.
    symbols, start = captured.program.inputs, len(sources)
    program = Program.between([*symbols[:start], *cuts, *symbols[start + carried :]], captured.program.outputs)
    present = [i for i, leaf in zip(wanted, captured.layout.leaves) if leaf is Tensor]
    if captured.written:
        raise NotImplementedError("scan: a derivative rule in the body changes an outside tensor. Return it instead")
    results = build_loop(
        program,
        [grad[i] if i in grad else zeros(inputs[i]) for i in moving],
        [*[grad[i] for i in seeded], *[pick(output, i) for i in saved], *inputs[carried : carried + scanned]],
        [*inputs[carried + scanned :], *captured.closure],
        length,
        not reverse,
        summed=sum(i >= carried + scanned for i in present),
    )
    by_input = dict(zip(present, results))
    return [by_input.get(i) if is_needed else None for i, is_needed in enumerate(needed)]


def _batch(batch: Batch) -> dict[int, tuple[Tensor, bool]]:
    """The same loop with a batched body. A carry is batched from the start if any row would make it so."""
    body, carried, scanned, length, reverse = map(
        batch.step.attributes.__getitem__, ("body", "carried", "scanned", "length", "reverse")
    )
    batched = reached(body, carried, batch.flags)
    flags, ends = [x in batched for x in body.inputs], carried + scanned
    carry = [y if flag else x for x, y, flag in zip(batch.inputs[:carried], batch.all_batched(), flags)]
    sequences = [move_axis(x, 0, 1) if flag else x for x, flag in zip(batch.inputs[carried:ends], flags[carried:])]
    constants = batch.inputs[ends:]
    values, picked = body.inputs[:carried] + body.steps, [i for i in batch.picked if i >= carried]
    program = Program(body.inputs, body.steps, body.outputs + [values[i - carried] for i in picked])
    found: list[bool] = []

    def batched_row(*row: Tensor) -> list[Tensor]:
        outputs, found[:] = replay_batched(program, row, flags, batch.size)
        return [repeated(y, batch.size) if i < carried and flags[i] > found[i] else y for i, y in enumerate(outputs)]

    arguments = [*map(blank, carry), *[blank(x, skip=1) for x in sequences], *map(blank, constants)]
    captured = capture_rule("td.scan", batched_row, arguments)
    results = build_loop(captured.program, carry, sequences, [*constants, *captured.closure], length, reverse)
    stacked = [(move_axis(y, 1, 0) if flag else y, flag) for y, flag in zip(results[carried:], found[carried:])]
    return dict(enumerate(zip(results[:carried], flags))) | dict(zip(picked, stacked))


# Inputs: `carried` starting values, `scanned` sequences of `length` rows, then constants. `body` takes one value of
# each, in that order, and returns the next carried values. Rows run last to first if `reverse`.
# Results: the final carried values, then every value in the body, stacked by row: the carried values as they enter a
# row, then each of `body.steps`. Compiled code stores only the results that are picked.
LOOP = define("loop", "loop", _kernel, _infer, joint_rule=_gradient)
RULES["loop"] = _batch
build_loop: Callable[..., list[Tensor]] = functools.partial(split_loop, LOOP)
