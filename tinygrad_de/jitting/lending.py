"""Giving another thread the data of a tensor that a function has stored while it was traced, as in `self.loss = ...`.

The data is computed eagerly when it is asked for. Waiting for the compiled call instead could deadlock.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Container, Sequence
from typing import Any

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import INPUT, Symbol, Trace
from tinygrad_de.programs.capture import run_on_arrays
from tinygrad_de.programs.program import Program


class Lender:
    """Serves a trace for as long as it is kept."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._tracer, self._threads = trace, threading.current_thread(), threading.enumerate()
        self._inputs: dict[Symbol | None, Any] | None = None
        trace.lender = weakref.ref(self)

    def _given(self, copied: Container[int] = ()) -> dict[Symbol | None, Any]:
        reads = list(self._trace.reads.values())
        return {symbol: cell._value.copy() if id(cell) in copied else cell._value for cell, symbol in reads}

    def outlive(self, stored: Sequence[Tensor], numpy_arguments: Container[int]) -> None:
        """Keep the inputs as they are now, until the last of the `stored` tensors goes."""
        self._inputs = self._given(numpy_arguments) if stored else {}
        for x in stored:
            weakref.finalize(x, id, self).atexit = False

    def __call__(self, symbol: Symbol) -> Any:
        """The symbol's data, or None. A thread that the function has started gets none: it could hand it back."""
        thread = threading.current_thread()
        if thread is self._tracer or (self._trace.open and thread not in self._threads):
            return None
        given = self._given() if self._inputs is None else self._inputs
        inputs = [step for step in Program.between((), [symbol]).steps if step.op is INPUT]
        program = Program.between(inputs, [symbol])
        if any(x not in given for x in inputs) or any(step.op.family == "host" for step in program.foreign_steps()):
            return None  # Such code may have effects, and must run only once.
        return run_on_arrays(program, [given[x] for x in inputs])[0]
