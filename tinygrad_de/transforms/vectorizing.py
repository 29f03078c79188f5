"""`vmap`: a function of one example, run on many at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.native import WINDOWED
from tinygrad_de.ops import DType
from tinygrad_de.ops.movement import IOTA, WINDOWS
from tinygrad_de.programs.capture import Captured, blank, capture, dependents
from tinygrad_de.programs.leaves import ARRAYS, NUMERIC, Layout, move_axis, operand
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import replay
from tinygrad_de.programs.trees import flatten, unflatten
from tinygrad_de.transforms.batching import repeated, replay_batched
from tinygrad_de.transforms.compiling import is_long, natively, suits_native_code
from tinygrad_de.transforms.derivatives import named_like
from tinygrad_de.transforms.loop_rules import LOOP, build_loop

_AXIS = (int, np.integer, NoneType)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Vectorise `f`: the new function equals a loop over the examples, with the results stacked.

    `f` is traced once, on the shapes of one example, so it cannot read their data. Gradients reach the parameters
    that it uses, and each example draws the random numbers that it would draw in the loop.

    Args:
        in_axes: The axis of the examples, or None for an argument that they share: one value for all arguments, or
            a tuple with one for each, nested as far as needed. Arrays passed by keyword are mapped over axis 0.
        out_axes: Where to put that axis in the results, in the same form.

    >>> import tinygrad_de as td
    >>> td.vmap(lambda row, w: row @ w, in_axes=(0, None))(td.Tensor([[1.0, 2.0], [3.0, 4.0]]), td.Tensor([1.0, 1.0]))
    Tensor([3., 7.])
    """

    @named_like(f)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        keyword_axes = [0 if isinstance(leaf, ARRAYS) else None for leaf in flatten(kwargs)[0]]
        every_leaf = Layout(flatten(args)[1], (Tensor,) * (len(leaves) - len(keyword_axes)))
        axes = every_leaf.match(in_axes, "vmap: in_axes, to match the arguments,", _AXIS) + keyword_axes
        inputs = {
            position: _examples_first(leaf, axis)
            for position, (leaf, axis) in enumerate(zip(leaves, axes))
            if axis is not None and leaf is not None
        }
        sizes = [x.shape[0] for x in inputs.values()]
        if len(set(sizes)) != 1:
            got = f"they have sizes {sizes}" if sizes else "none is mapped"
            raise ValueError(f"vmap: the mapped arguments need one number of examples, but {got}. Check in_axes")

        def example(*values: Tensor) -> Any:
            given = dict(zip(inputs, values))
            positional, keywords = unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
            return f(*positional, **keywords)

        captured = capture("td.vmap", example, [blank(x, skip=1) for x in inputs.values()], undoable=False)
        with captured.turn():
            return _run(captured, list(inputs.values()), sizes[0], out_axes)

    return mapped


def _checked_axis(axis: Any, rank: int, what: str) -> int:
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise ValueError(f"vmap: {what} has no axis {axis!r}. Give one of its axes, or None if the examples share it")
    return int(axis) % rank


def _examples_first(leaf: Any, axis: Any) -> Tensor:
    if not isinstance(leaf, NUMERIC):
        raise TypeError(f"vmap: cannot map over a {type(leaf).__name__}. Give None for it in in_axes")
    x = operand(leaf)
    return move_axis(x, _checked_axis(axis, x.ndim, f"an argument of shape {x.shape}"), 0)


def _run(captured: Captured, examples: list[Tensor], size: int, out_axes: Any) -> Any:
    program, count, mode = captured.program, len(captured.tracked), current_mode()
    inputs, flags = examples + captured.closure, [True] * len(examples) + [False] * len(captured.closure)
    source = _random_state_among(captured.cells, len(examples))
    target = _random_state_among(captured.written, count)
    with using(recording=mode.recording and (mode.trace is not None or any(captured.tracked))):
        final_state = None
        if source is not None and target is not None:
            final_state, inputs[source] = _random_states(program, inputs, len(examples), source, target)
            flags[source] = True
        if _repays_compiling(program, flags, size) and suits_native_code(program):
            outputs = natively("vmap", _batched, program, inputs, tuple(flags), size)
        else:
            outputs = _batched(program, inputs, flags, size)
        batched = [y.ndim > len(symbol.shape) for y, symbol in zip(outputs, program.outputs)]
        if target is not None and final_state is not None:
            outputs[target], batched[target] = final_state, False
        if any(batched[count:]):
            cell = captured.written[batched[count:].index(True)]
            raise TraceError(
                f"vmap: the function stores a value that differs between examples in {_describe(cell)}. Return the "
                "value instead; use td.grad in place of backward(), and batch norm in eval() mode"
            )
        for position, axis in enumerate(captured.layout.match(out_axes, "vmap: out_axes, to match the result,", _AXIS)):
            if axis is not None:
                y = outputs[position] if batched[position] else repeated(outputs[position], size)
                outputs[position] = move_axis(y, 0, _checked_axis(axis, y.ndim, f"a result of shape {y.shape}"))
            elif batched[position]:
                raise ValueError("vmap: out_axes is None for a result that differs between examples. Give an axis")
    return captured.finish(outputs)


def _batched(program: Program, inputs: Sequence[Tensor], flags: Sequence[bool], size: int) -> list[Tensor]:
    return replay_batched(program, inputs, flags, size)[0]


def _repays_compiling(program: Program, flags: Sequence[bool], size: int) -> bool:
    """Whether NumPy would copy many windows, or Python would run a long loop."""
    slow = [step for step in program.steps if step.op is WINDOWS or step.op is LOOP]
    varying = dependents(program, itertools.compress(program.inputs, flags)) if slow and size else ()
    for step in filter(varying.__contains__, slow):
        if step.op is WINDOWS and size * step.inputs[0].size >= WINDOWED:
            return True
        if step.op is LOOP and is_long(step.attributes["body"], step.attributes["length"]):
            return True
    return False


def _random_state_among(cells: Sequence[Any], start: int) -> int | None:
    return next((position for position, cell in enumerate(cells, start) if cell is random.STATE), None)


def _random_states(
    program: Program, inputs: Sequence[Tensor], mapped: int, source: int, target: int
) -> tuple[Tensor, Tensor]:
    """The random state after a loop over the examples, and at the start of each. `mapped` inputs have rows."""
    part, state, size = Program.between(program.inputs, [program.outputs[target]]), inputs[source], len(inputs[0])
    with using(recording=False):
        if size and _draws_vary(part, state.dtype):
            symbols, shared = list(part.inputs), [*inputs[mapped:source], *inputs[source + 1 :]]
            start = symbols.pop(source)
            body = Program([start, *symbols], part.steps, [*part.outputs, start])
            final, starts = build_loop(body, [state], inputs[:mapped], shared, size, reverse=False)
            return final, starts
        after = replay(part, [*[x[0] for x in inputs[:mapped]], *inputs[mapped:]])[0] if size else state
    advance = after - state
    return state + advance * size, state + advance * apply(IOTA, size=size, dtype=state.dtype, device=state.device)


def _draws_vary(program: Program, dtype: DType) -> bool:
    """Whether the random state passes through `cond` or `while_loop`, so that examples may draw unequal amounts."""
    for step in program.steps:
        if step.op.name in ("cond", "while_loop") and any(part.dtype == dtype for part in step.parts):
            return True
        if any(_draws_vary(x, dtype) for x in step.attributes.values() if isinstance(x, Program)):
            return True
    return False


def _describe(cell: Any) -> str:
    name = f" {cell.name!r}" if cell.name else ""
    if isinstance(cell, Tensor):
        return f"the outside tensor{name} of shape {cell.shape}"
    return f"the .grad of the tensor{name} of shape {cell.output.shape}"
