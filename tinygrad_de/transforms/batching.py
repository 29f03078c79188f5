"""Replaying a program that was traced for one example on many. A batched value has the examples on its first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tinygrad_de.engine.dispatch import apply, pick
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Primitive, Shape
from tinygrad_de.ops.elementwise import IDENTITY
from tinygrad_de.ops.indexing import GATHER, PUT
from tinygrad_de.ops.movement import BROADCAST, IOTA, PICK, RESHAPE
from tinygrad_de.programs.leaves import move_axis
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import apply_step, replay


def repeated(x: Tensor, size: int) -> Tensor:
    """The same value for each of `size` examples."""
    return apply(BROADCAST, x, shape=(size, *x.shape))


class Batch(NamedTuple):
    """One step to apply to `size` examples. `flags` says which inputs are batched, and at least one is.

    `picked` holds the positions of the results that are used, if the step has several.
    """

    step: Symbol
    inputs: Sequence[Tensor]
    flags: Sequence[bool]
    size: int
    picked: Sequence[int]

    def apply(self, inputs: Sequence[Tensor], **changes: Any) -> Tensor:
        return apply(self.step.op, *inputs, **self.step.attributes | changes)

    def all_batched(self) -> list[Tensor]:
        return [x if flag else repeated(x, self.size) for x, flag in zip(self.inputs, self.flags)]

    def aligned(self) -> list[Tensor]:
        """The inputs, with axes of size 1 put in so that the batch axes broadcast against each other."""
        rank = len(self.step.shape) + 1
        return [
            _reshape(x, (self.size, *[1] * (rank - x.ndim), *x.shape[1:])) if flag else x
            for x, flag in zip(self.inputs, self.flags)
        ]


def _reshape(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else apply(RESHAPE, x, shape=shape)


def _elementwise(batch: Batch) -> Tensor:
    return batch.apply(batch.aligned())


def along_axes(batch: Batch) -> Tensor:
    """The rule of a step that takes leading axes as they come, once its attributes allow for one more."""
    changes: dict[str, Any] = {}
    for name, value in batch.step.attributes.items():
        if name == "axis":
            changes[name] = value + 1 if value >= 0 else value
        elif name == "axes":
            shifted = tuple([axis + 1 for axis in value])
            changes[name] = (0, *shifted) if batch.step.op.family == "movement" else shifted
        elif name in ("shape", "starts", "steps"):
            changes[name] = ({"shape": batch.size, "starts": 0, "steps": 1}[name], *value)
    return batch.apply(batch.aligned() if batch.step.op is BROADCAST else batch.all_batched(), **changes)


def with_new_label(labels: Sequence[Shape], flags: Sequence[bool]) -> tuple[Shape, ...]:
    """The labels of a contraction, with one more in front on the flagged ones of its inputs and result."""
    label = max((-1, *labels[0], *labels[1])) + 1
    return tuple([(label, *own) if flag else own for own, flag in zip(labels, flags)])


def _contraction(batch: Batch) -> Tensor:
    return batch.apply(batch.inputs, labels=with_new_label(batch.step.attributes["labels"], [*batch.flags, True]))


def _put(batch: Batch) -> Tensor:
    x, values, positions = batch.all_batched()
    starts = apply(IOTA, size=batch.size, dtype=positions.dtype, device=positions.device) * batch.step.size
    return batch.apply([x, values, positions + _reshape(starts, (batch.size, *[1] * (positions.ndim - 1)))])


def _indexing(batch: Batch) -> Tensor:
    if batch.step.op is PUT:
        return _put(batch)
    step, (x, index), size = batch.step, batch.inputs, batch.size
    rank = len(step.inputs[1].shape)
    if not batch.flags[1]:  # With shared indices, the batch is one more trailing axis.
        before, after = (1, rank) if step.op is GATHER else (rank, 1)
        return move_axis(batch.apply([move_axis(x, 0, before), index]), after, 0)
    if step.op is GATHER and not batch.flags[0]:
        return batch.apply(batch.inputs)
    # The examples' tables lie end to end, and each example's indices move to its own.
    x = batch.all_batched()[0]
    rows = x.shape[1] if step.op is GATHER else step.shape[0]
    starts = apply(IOTA, size=size, dtype=index.dtype, device=index.device) * rows
    index = index + _reshape(starts, (size, *[1] * rank))
    if step.op is GATHER:
        return batch.apply([_reshape(x, (size * rows, *x.shape[2:])), index])
    return _reshape(batch.apply([x, index], size=size * rows), (size, *step.shape))


RULES: dict[str | Primitive, Callable[[Batch], Any]] = {
    "elementwise": _elementwise,
    "check": _elementwise,
    "transfer": _elementwise,
    "reduction": along_axes,
    "movement": along_axes,
    "contraction": _contraction,
    "indexing": _indexing,
}
"""By primitive or family. A rule gives the batched result or, for several, `(result, is it batched)` by position.

The families that hold a program or a function add their rules where they are defined.
"""


def replay_batched(
    program: Program, inputs: Sequence[Tensor], flags: Sequence[bool], size: int
) -> tuple[list[Tensor], list[bool]]:
    """Run a program on `size` examples. Returns the outputs and, like `flags`, which of them are batched."""
    batched = {symbol for symbol, flag in zip(program.inputs, flags) if flag}
    picked: dict[Symbol, set[int]] = {}
    for step in program.steps:
        if step.op is PICK:
            picked.setdefault(step.inputs[0], set()).add(step.attributes["index"])

    def run(step: Symbol, values: Sequence[Any]) -> Any:
        if batched.isdisjoint(step.inputs):
            return apply_step(step, values)
        if step.op is PICK:
            result, flag = values[0][step.attributes["index"]]
            if flag:
                batched.add(step)
            return result if step.recorded else apply(IDENTITY, result)
        batched.add(step)
        batch = Batch(step, values, [x in batched for x in step.inputs], size, sorted(picked.get(step, ())))
        result = RULES[step.op if step.op in RULES else step.op.family](batch)
        if step.parts and isinstance(result, Tensor):  # All of its results are batched.
            return {index: (pick(result, index), True) for index in batch.picked}
        return result

    return replay(program, inputs, run), [symbol in batched for symbol in program.outputs]
