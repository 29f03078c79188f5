"""`scan`: a loop that carries a value along the rows of its inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.engine.dispatch import apply, promote
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, snapshot
from tinygrad_de.ops.movement import CONCATENATE, RESHAPE
from tinygrad_de.programs.capture import Blank, Captured, blank, capture, on_one_device, passes_gradients, rehearse
from tinygrad_de.programs.leaves import NUMERIC, Layout, assignable, operand, split, split_numeric, untracked, zeros
from tinygrad_de.programs.program import Program
from tinygrad_de.transforms.attaching import attach, refusing
from tinygrad_de.transforms.compiling import Run, is_long, natively, suits_native_code
from tinygrad_de.transforms.loop import MAX_STACKED_BYTES, each_row, reached
from tinygrad_de.transforms.loop_rules import build_loop

_LONG = 32
"""From so many rows on, tracing the body costs little beside the Python loop, should that have to run after all."""

_UPDATED_PARAMETER = refusing(
    "scan: under a transform, gradients cannot reach a parameter that the body itself assigns to. "
    "Call backward inside the body, or put the parameter in the carry"
)


def _loop(body: Program, xs: Sequence[Tensor], carried: int, ends: int, length: int, reverse: bool) -> list[Tensor]:
    return build_loop(body, xs[:carried], xs[carried:ends], xs[ends:], length, reverse)


class _Scan:
    """One call in progress: the carry so far, and the outputs of the rows that are done, in runs of rows."""

    def __init__(self, f: Callable[[Any, Any], Any], init: Any, xs: Any, reverse: bool) -> None:
        self.f, self.reverse = f, reverse
        carry, self.carry_layout = split_numeric(init, "scan: init")
        self.carry = [assignable(x) for x in carry]
        self.sequences, self.row_layout = split_numeric(xs, "scan: xs")
        self.output_layout: Layout | None = None
        self.runs: list[list[Tensor]] = []

    def call(self, *values: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The user's function, from a flat carry and row to a flat carry and outputs."""
        carry, row = values[: len(self.carry)], values[len(self.carry) :]
        result = self.f(self.carry_layout.fill(carry), self.row_layout.fill(row))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"scan: f must return a pair (carry, output), got a {type(result).__name__}. Use None if need be"
            )
        following = self.carry_layout.match(result[0], "scan: the carry that f returns, to match init,")
        for old, new in zip(carry, following):
            if not isinstance(new, NUMERIC) or getattr(new, "shape", ()) != old.shape:
                got = f"shape {getattr(new, 'shape', ())}" if isinstance(new, NUMERIC) else f"a {type(new).__name__}"
                raise ValueError(
                    f"scan: f got a carry of shape {old.shape} and returned {got}. Give init the same form"
                )
        if self.output_layout is None:
            self.output_layout = split_numeric(result[1], "scan: the outputs of f")[1]
        outputs = self.output_layout.match(result[1], "scan: an output of f, to match the first row's,")
        if len(outputs) != len(split(result[1])[0]) or not all(isinstance(y, NUMERIC) for y in outputs):
            raise ValueError("scan: the outputs of f differ in form between rows. Return the same containers each time")
        return [snapshot(operand(x)) for x in following], [operand(y) for y in outputs]

    def run_row(self, row: Sequence[Tensor]) -> None:
        self.carry, outputs = self.call(*self.carry, *map(assignable, row))
        self.runs.append([apply(RESHAPE, y, shape=(1, *y.shape)) for y in outputs])

    def run_rows(self, length: int) -> None:
        for row in each_row(self.sequences, length, self.reverse):
            self.run_row(row)

    def run_natively(self, length: int) -> bool:
        """Run a long loop as native code, if its body only computes. Else do nothing, and return False."""
        if length < _LONG or not current_mode().plain:
            return False
        if current_mode().recording and length * sum(x.size * x.dtype.itemsize for x in self.carry) > MAX_STACKED_BYTES:
            return False  # Native code keeps a copy of each row's carry, also of the parts that do not change.
        captured = rehearse("td.scan", self.call, self._blanks())
        if captured is None or not (self._repeats(captured) and suits_native_code(captured.program)):
            return False
        if not is_long(captured.program, length):
            return False
        if any(captured.tracked) and not current_mode().recording:  # The body has switched gradients on.
            return False
        try:
            with captured.turn():
                self._run_loop(captured, length, functools.partial(natively, "scan", _loop))
        except IndexError:  # The Python loop raises it at the body's line, or cuts a slice short.
            return False
        return True

    def _blanks(self) -> list[Blank]:
        return [*map(blank, self.carry), *[blank(x, skip=1) for x in self.sequences]]

    def run_traced(self, length: int) -> None:
        while True:
            captured = capture("td.scan", self.call, self._blanks())
            if length == 0:
                self.runs.append([zeros(y, (0, *y.shape)) for y in captured.program.outputs[len(self.carry) :]])
                return
            if captured.undo_python_state():
                return self.run_rows(length)
            if self._repeats(captured):
                return self._run_loop(captured, length, _loop)
            self.run_row([x[-1 if self.reverse else 0] for x in self.sequences])
            self.sequences, length = [x[:-1] if self.reverse else x[1:] for x in self.sequences], length - 1
            if length == 0:
                return

    def _repeats(self, captured: Captured) -> bool:
        """Whether the next row would be traced the same way. The first may change a dtype or make a `.grad`."""
        written, cells = set(map(id, captured.written)), set(map(id, captured.cells))
        calls_backward = any(type(cell) is Leaf for cell in captured.written + captured.cleared)
        sees_graph = calls_backward or (captured.watcher is not None and captured.watcher.reads_requires_grad)
        return not (
            any(x.dtype != y.dtype or x.device != y.device for x, y in zip(self.carry, captured.program.outputs))
            or any(id(leaf) in written for leaf in captured.absent)
            or any(id(leaf) in cells for leaf in captured.cleared)
            or (sees_graph and any(tracked > x.requires_grad for x, tracked in zip(self.carry, captured.tracked)))
        )

    def _run_loop(self, captured: Captured, length: int, loop: Run) -> None:
        """The outside cells that the body writes join the carry."""
        program, own, results = captured.program, len(self.carry), len(captured.tracked)
        arguments = own + len(self.sequences)
        outside = dict(zip(map(id, captured.cells), zip(program.inputs[arguments:], captured.closure)))
        state = [
            outside.pop(id(cell)) if id(cell) in outside else (y.trace.placeholder(y, y.device), zeros(y))
            for cell, y in zip(captured.written, program.outputs[results:])
        ]
        carry = self.carry + [
            attach("scan", [x.detach()], [x], _UPDATED_PARAMETER)[0] if x.requires_grad else x for _, x in state
        ]
        constants = [x for _, x in outside.values()]
        body = Program(
            [*program.inputs[:own], *[x for x, _ in state], *program.inputs[own:arguments]]
            + [x for x, _ in outside.values()],
            program.steps,
            program.outputs[:own] + program.outputs[results:] + program.outputs[own:results],
        )
        inputs, carried, ends = carry + self.sequences + constants, len(carry), len(carry) + len(self.sequences)
        tracked = reached(body, carried, [x.requires_grad for x in inputs], passes_gradients)
        outputs = on_one_device(body, inputs, lambda body, xs: loop(body, xs, carried, ends, length, self.reverse))
        outputs = [y if symbol in tracked else untracked(y) for symbol, y in zip(body.outputs, outputs)]
        captured.store(outputs[own:carried])
        self.carry = outputs[:own]
        self.runs.append(outputs[carried:])

    def result(self) -> tuple[Any, Any]:
        assert self.output_layout is not None
        stacked = []
        for parts in zip(*(self.runs[::-1] if self.reverse else self.runs)):
            shapes = list(dict.fromkeys(part.shape[1:] for part in parts))
            if len(shapes) > 1:
                raise ValueError(f"scan: f returned outputs of shapes {shapes[0]} and {shapes[1]}, which do not stack")
            stacked.append(parts[0] if len(parts) == 1 else apply(CONCATENATE, *promote(*parts), axis=0))
        return self.carry_layout.fill(self.carry), self.output_layout.fill(stacked)


def _length(sequences: Sequence[Tensor], length: Any) -> int:
    if length is not None and not (isinstance(length, int | np.integer) and length >= 0):
        raise ValueError(f"scan: length must be an integer, 0 or more, got {length!r}")
    lengths = {x.shape[:1] for x in sequences} | (set() if length is None else {(int(length),)})
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            f"scan: got xs of shapes {[x.shape for x in sequences]} and length={length}. Give arrays whose first "
            "axes have one size, or xs=None and a length"
        )
    return lengths.pop()[0]


def scan(
    f: Callable[[Any, Any], Any], init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row x of `xs`, and return the last carry and the stacked outputs.

    Each of them may be None, or a nested list, tuple or dict. Eagerly this does what the Python loop would, as
    native code if the loop is long and `f` only computes. Under `jit` or `vmap`, `f` is traced once, whatever the
    length, and it may draw random numbers and update parameters. If it also changes Python values, such as a counter,
    it is traced for each row.

    Args:
        length: The number of rows, needed if `xs` holds no array.
        reverse: Take the rows last to first. Each output still lies at its row's position.

    >>> import tinygrad_de as td
    >>> td.scan(lambda total, x: (total + x, total), 0.0, td.Tensor([1.0, 2.0, 3.0]))
    (Tensor(6.), Tensor([0., 1., 3.]))
    """
    call = _Scan(f, init, xs, bool(reverse))
    length = _length(call.sequences, length)
    if current_mode().trace is not None or not length:
        call.run_traced(length)
    elif not call.run_natively(length):
        call.run_rows(length)
    return call.result()
