"""What kind of mean a loss or a metric is, read from its trace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_de import nn
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, as_tensor, read, wrap
from tinygrad_de.engine.tracing import Symbol, TraceError
from tinygrad_de.nn import functional as F
from tinygrad_de.ops.elementwise import DIVIDE
from tinygrad_de.ops.reduction import SUM
from tinygrad_de.programs.capture import Blank, Captured, capture, dependents, trace_call
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import replay
from tinygrad_de.programs.trees import flatten, unflatten
from tinygrad_de.training.tasks import Loss, rows_in
from tinygrad_de.transforms import vmap

PRIME = 509
"""A count of rows to trace with. It shows in the size of every value that has one part for each row."""
SUMMED = -1
UNFIT = (ValueError, IndexError, TypeError, TraceError)
"""What a function raises on rows that it was not written for."""

# Known without a trace, which eager mode lacks. Their outputs may be large, as an autoencoder's are.
_PLAIN_FUNCTIONS = (F.mse_loss, F.l1_loss, F.huber_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_PLAIN_MODULES = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)
_CONVERSIONS = {"cast": 0, "reshape": 0, "identity": 0}  # With the input that each passes on.
_FACTORS = {**_CONVERSIONS, "negative": 0}
_GUARDS_AGAINST_ZERO = {**_CONVERSIONS, "maximum": 0, "where": 2}


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(tree)[0] if leaf is not None]


def map_tensors(function: Callable[..., Tensor], *trees: Any) -> Any:
    """`function` on the corresponding tensors of equal trees, which may also hold None."""
    leaves, structures = zip(*map(flatten, trees))
    return unflatten(structures[0], [None if column[0] is None else function(*column) for column in zip(*leaves)])


def traced(measure: Loss, pair: Any, rows: int | None = None) -> Captured | None:
    """The function as a program of the tensors in `(output, target)`, with another count of `rows` if that is given."""

    def call(measure: Loss, *arguments: Tensor) -> Tensor:
        waiting = iter(arguments)
        return as_tensor(measure(*map_tensors(lambda _: next(waiting), pair)))

    blanks = [Blank((rows, *x.shape[1:]) if rows and x.ndim else x.shape, x.dtype, x.device) for x in tensors_in(pair)]
    with suppress(*UNFIT):
        # The watcher follows what a partial holds, but not the closures of this package's functions.
        captured = capture("fit", functools.partial(call, measure), blanks)
        if not captured.undo_python_state():
            return captured
    return None


def keeps_state(captured: Captured) -> bool:
    """Whether the result depends on a tensor that the function changes, such as the random state."""
    written, program = set(map(id, captured.written)), captured.program
    sources = [x for x, cell in zip(reversed(program.inputs), reversed(captured.cells)) if id(cell) in written]
    return program.outputs[0] in dependents(program, sources)


def adds_means(captured: Captured, arguments: int) -> bool:
    """Whether the result is a weighted sum of plain means over the arguments, and of numbers from elsewhere."""
    varying = dependents(captured.program, captured.program.inputs[:arguments])

    def is_linear(step: Symbol) -> bool:
        if step not in varying or step.op is SUM or not step.inputs:
            return True
        if step.op.name in ("multiply", "divide"):
            first, second = step.inputs
            return (
                is_linear(first)
                if second not in varying
                else step.op is not DIVIDE and first not in varying and is_linear(second)
            )
        return step.op.name in ("add", "subtract", "negative", *_CONVERSIONS) and all(map(is_linear, step.inputs))

    result = captured.program.outputs[0]
    return is_linear(result) or _quotient(result) is not None


def compares_pairs(program: Program) -> bool:
    """For a program of `PRIME` rows."""
    return any(step.size and step.size % PRIME**2 == 0 for step in program.steps)


def as_ratio(measure: Loss, number: Tensor, pair: Any) -> tuple[Tensor, Tensor] | None:
    """The sum and the divisor of a batch's `number`, if adding up each over the batches gives the number of all."""
    if measure in _PLAIN_FUNCTIONS or (type(measure) in _PLAIN_MODULES and vars(measure).get("reduction") == "mean"):
        size = Tensor(tensors_in(pair[1])[0].size, dtype="float64", device=number.device)
        return number * size, size
    if current_mode().trace is None or not (quotient := _quotient(read(number))):
        return None
    probe = traced(measure, pair, PRIME)
    return (wrap(quotient[0]), wrap(quotient[1])) if probe is not None and _adds_rows(probe) else None


def weight_of(loss: Loss, output: Any, target: Any) -> Tensor:
    """For an output that is any object: what the loss divides by, `SUMMED` if it is a sum, or else the rows."""
    with suppress(*UNFIT):
        captured = trace_call("fit", lambda: as_tensor(loss(output, target)), [])
        last = _source(captured.program.outputs[0], _FACTORS)
        while last.op.name == "multiply" and not all(x.inputs for x in last.inputs):  # By a number.
            last = _source(max(last.inputs, key=lambda x: len(x.inputs)), _FACTORS)
        if last.op is SUM:
            return Tensor(SUMMED)
        if (quotient := _quotient(last)) is not None:
            return replay(Program.between(captured.program.inputs, quotient[1:]), captured.closure)[0]
    return Tensor(rows_in(target))


def _source(symbol: Symbol, passing: dict[str, int]) -> Symbol:
    while symbol.op.name in passing:
        symbol = symbol.inputs[passing[symbol.op.name]]
    return symbol


def _quotient(result: Symbol) -> tuple[Symbol, Symbol] | None:
    last = _source(result, _CONVERSIONS)
    if last.op is not DIVIDE:
        return None
    total, divisor = _source(last.inputs[0], _CONVERSIONS), _source(last.inputs[1], _GUARDS_AGAINST_ZERO)
    return (total, divisor) if total.op is SUM and (divisor.op is SUM or not divisor.inputs) else None


def _adds_rows(probe: Captured) -> bool:
    """Whether the quotient's two parts are all that combines rows, or the divisor is a number that grows with them."""
    quotient = _quotient(probe.program.outputs[0])
    if quotient is None or compares_pairs(probe.program):
        return False
    total, divisor = quotient
    combining = set()
    for step in Program.between(probe.program.inputs, quotient).steps:
        mixes = step.size % PRIME or step.op.family in ("host", "loop")  # Sorting, for one, keeps the size.
        if mixes and any(x.size % PRIME == 0 for x in step.inputs):
            combining.add(step)
    if divisor.op is SUM:
        return combining == {total, divisor}
    cells = dict(zip(reversed(probe.program.inputs), reversed(probe.cells)))
    size = divisor.attributes.get("value", getattr(cells.get(divisor), "source", None))
    return combining == {total} and isinstance(size, int | float) and size > 0 and size % PRIME == 0


def divisors(measure: Loss, pairs: Any) -> np.ndarray:
    """For each batch of a stack, what the function divides by: a sum over the data, a size, or else the rows."""
    first, arguments = map_tensors(lambda x: x[0], pairs), tensors_in(pairs)
    count, rows = len(arguments[0]), rows_in(first[1])
    captured = traced(measure, first)
    if captured is None:
        return np.full(count, float(rows))
    program, closure = captured.program, captured.closure

    def values(symbol: Symbol) -> np.ndarray:
        needed = Program.between(program.inputs, [symbol])
        found = vmap(lambda *batch: replay(needed, [*batch, *closure])[0])(*arguments)
        return np.asarray(found.numpy(), float).reshape(count)

    varying, size = dependents(program, program.inputs[: len(arguments)]), float(rows)
    for step in reversed(program.steps):
        if step.op is DIVIDE and step.size == 1:
            # The sum itself, without the guard against 0 that is often around it.
            sums = [x for x in Program.between(program.inputs, [step.inputs[1]]).steps if x.op is SUM and x.size == 1]
            if sums and sums[-1] in varying and ((weights := values(sums[-1])) >= 0).all():
                return weights
            if not sums and step.inputs[1] not in varying and (constant := values(step.inputs[1])[0]) % rows == 0:
                size = max(size, constant)
    return np.full(count, size)
