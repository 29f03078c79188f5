"""`while_loop`: a `while` whose condition is a tensor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.engine.dispatch import promote, scalar
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, read, snapshot, write
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops.elementwise import BOOL
from tinygrad_de.programs.capture import Captured, blank, passes_gradients, rehearse
from tinygrad_de.programs.leaves import NUMERIC, assignable, split_numeric, untracked, zeros
from tinygrad_de.programs.program import Program
from tinygrad_de.transforms.attaching import attach, refusing
from tinygrad_de.transforms.compiling import Run, natively, suits_native_code
from tinygrad_de.transforms.control.branching import cond
from tinygrad_de.transforms.control.paths import as_flag, capture_path, require_functions, with_zero_gradients
from tinygrad_de.transforms.control.repeat import repeat
from tinygrad_de.transforms.loop import reached

_MANY_ROUNDS = 200
"""A loop that has taken so many rounds in Python is likely to repay its compiling."""

_UPDATED_PARAMETER = refusing(
    "while_loop: under a transform, gradients cannot reach a parameter that the body itself assigns to. "
    "Call backward inside the body, or put the parameter in the carry"
)


def while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, *, max_steps: int | None = None
) -> Any:
    """Start from `carry = init`, run `carry = body(carry)` while `condition(carry)` holds, and return the carry.

    The carry may be a nested list, tuple or dict, and keeps its form and shapes. Eagerly this does what the Python loop
    would. Under `jit` or `vmap` both functions are traced, and the body may draw random numbers and update parameters.

    Args:
        max_steps: Stop after this many rounds at the latest. Under `jit` and `vmap`, a gradient needs it: the backward
            pass takes memory and time in proportion to it.

    >>> import tinygrad_de as td
    >>> def halved_below_one(x):
    ...     return td.while_loop(lambda x: x >= 1, lambda x: x / 2, x, max_steps=50)
    >>> td.vmap(td.value_and_grad(halved_below_one))(td.Tensor([3.0, 0.5]))
    (Tensor([0.75, 0.5 ]), Tensor([0.25, 1.  ]))
    """
    require_functions("while_loop", condition=condition, body=body)
    limit = None if max_steps is None else as_count("while_loop", "max_steps", max_steps, least=0)
    loop = _Loop(condition, body, init, limit)
    carry = [assignable(x) for x in loop.start]
    if limit == 0:
        return loop.layout.fill(carry)
    return loop.run_eagerly(carry) if current_mode().trace is None else loop.run_traced(carry)


class _Loop:
    """One call. The user's functions take and give nested containers, and these methods flat lists."""

    def __init__(self, condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, limit: int | None):
        self.condition, self.body, self.limit = condition, body, limit
        self.start, self.layout = split_numeric(init, "while_loop: init")
        self.zeroed: list[tuple[Leaf, Symbol]] = []

    def test(self, carry: Sequence[Tensor]) -> Tensor:
        return as_flag(self.condition(self.layout.fill(carry)), "while_loop: the result of condition")

    def advance(self, carry: Sequence[Tensor]) -> list[Tensor]:
        following = self.layout.match(self.body(self.layout.fill(carry)), "while_loop: body's result, to match init,")
        for old, new in zip(carry, following):
            if not isinstance(new, NUMERIC) or getattr(new, "shape", ()) != old.shape:
                got = f"shape {getattr(new, 'shape', ())}" if isinstance(new, NUMERIC) else f"a {type(new).__name__}"
                raise ValueError(
                    f"while_loop: body got a carry of shape {old.shape} and returned {got}. Give init the same form"
                )
        # The carry's dtypes only ever widen, so that a trace can settle on them.
        return [snapshot(_widened(new, old)) for old, new in zip(carry, following)]

    def run_eagerly(self, carry: list[Tensor]) -> Any:
        for done in itertools.count() if self.limit is None else range(self.limit):
            if self.test(carry):
                if done == _MANY_ROUNDS and (final := self.run_natively(carry, done)) is not None:
                    return self.layout.fill(final)
                carry = self.advance(carry)
            elif done == 0 and self.limit is not None:
                return with_zero_gradients("while_loop", self.layout.fill(carry), self.body, [self.layout.fill(carry)])
            else:
                break
        return self.layout.fill(carry)

    def run_natively(self, carry: list[Tensor], done: int) -> list[Tensor] | None:
        """The remaining rounds as native code, if they only compute and need no gradient. Else do nothing."""
        if not current_mode().plain or any(x.requires_grad for x in carry):
            return None

        def one_round(_: Tensor, done: Tensor, *carry: Tensor) -> list[Tensor]:
            following = self.advance(carry)
            going = self.test(following)
            return [going if self.limit is None else going & (done + 1 < self.limit), done + 1, *following]

        carry = [scalar(True, BOOL), scalar(done, INT64), *carry]
        captured = rehearse("td.while_loop", one_round, [*map(blank, carry)])
        if captured is None or any(captured.tracked) or not self._settled(captured, carry):
            return None
        if not suits_native_code(captured.program):
            return None
        try:
            with captured.turn():
                return self._run(captured, carry, functools.partial(natively, "while_loop", repeat))[2:]
        except IndexError:  # The Python loop raises it at the body's line, or cuts a slice short.
            return None

    def round(self, going: Tensor, done: Tensor, *carry: Tensor) -> list[Tensor]:
        following = self.advance(carry)
        if self.limit is None:
            going = self.test(following)
        else:  # As eagerly, the condition is not asked after the last round: it may index past the end.
            going = cond(done + 1 < self.limit, lambda: self.test(following), lambda: False)
        for leaf, like in self.zeroed:
            write(leaf, read(zeros(like)))
        return [going.to(done.device), done + 1, *following]

    def run_traced(self, carry: list[Tensor]) -> Any:
        going = self.test(carry)
        carry = [going, scalar(0, INT64, going.device), *carry]
        while True:
            captured = capture_path("while_loop", self.round, [*map(blank, carry)])
            if self._settled(captured, carry):
                return self.layout.fill(self._run(captured, carry, repeat)[2:])

    def _settled(self, captured: Captured, carry: list[Tensor]) -> bool:
        """Whether a round ends in the state that it began in. If not, bring the two together for the next try."""
        settled = True
        for position, (x, y) in enumerate(zip(carry, captured.program.outputs)):
            if (x.dtype, x.device) != (y.dtype, y.device):
                carry[position], settled = x.astype(y.dtype).to(y.device), False
        # A `.grad` that is None at only one end of a round becomes zeros there.
        for cell, y in zip(captured.written, captured.program.outputs[len(carry) :]):
            if read(cell) is None:
                write(cell, read(zeros(y)))
                settled = settled and not any(cell is leaf for leaf in captured.absent)
        for leaf in captured.cleared:
            if read(leaf) is not None:
                self.zeroed.append((leaf, read(leaf)))
                settled = False
        return settled

    def _run(self, captured: Captured, carry: list[Tensor], loop: Run) -> list[Tensor]:
        """The outside cells that a round changes join the carry."""
        program, own = captured.program, len(carry)
        outside = dict(zip(map(id, captured.cells), zip(program.inputs[own:], captured.closure)))
        state = [
            outside.pop(id(cell)) if id(cell) in outside else (y.trace.placeholder(y, y.device), snapshot(cell))
            for cell, y in zip(captured.written, program.outputs[own:])
        ]
        symbols = [*program.inputs[:own], *[x for x, _ in state], *[x for x, _ in outside.values()]]
        body = Program(symbols, program.steps, program.outputs)
        carry = carry + [
            attach("while_loop", [x.detach()], [x], _UPDATED_PARAMETER)[0] if x.requires_grad else x for _, x in state
        ]
        inputs = carry + [x for _, x in outside.values()]
        tracked = reached(body, len(carry), [x.requires_grad for x in inputs], passes_gradients)
        outputs = [y if x in tracked else untracked(y) for x, y in zip(symbols, loop(body, inputs, self.limit))]
        captured.store([value.detach() for value in outputs[own:]])
        return outputs[:own]


def _widened(new: Any, old: Tensor) -> Tensor:
    if isinstance(new, Tensor) and new.dtype == old.dtype and new.device == old.device:
        return new
    return promote(new, old)[0]
