"""What a trace can know of traced values after all: the distance between two indices, or data that does not change."""

from __future__ import annotations

from collections import Counter

import numpy as np

from tinygrad_de.engine.modes import current_mode, user_site, using
from tinygrad_de.engine.tensor import Tensor, read, snapshot, wrap
from tinygrad_de.engine.tracing import INPUT, Constant, Symbol, TraceError
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import replay


def constant_difference(a: Symbol, b: Symbol) -> int | None:
    """a - b, if it is the same whatever the data, as for `(i + 1) * 8` and `i * 8`."""
    forms: dict[Symbol, Counter[Symbol | None]] = {}  # Each symbol as a weighted sum of others, and of 1 under None.
    for step in Program.between((), (a, b)).steps:
        name, terms = step.op.name, [forms[x] for x in step.inputs]
        numbers = [position for position, term in enumerate(terms) if set(term) <= {None}]
        form = forms[step] = Counter()
        if step.dtype.kind not in "iu" or step.shape:
            form[step] = 1
        elif name == "literal":
            form[None] = step.attributes["value"]
        elif name in ("add", "subtract", "identity"):
            for term, combine in zip(terms, (form.update, form.subtract if name == "subtract" else form.update)):
                combine(term)
        elif name == "multiply" and numbers:
            form.update({x: weight * terms[numbers[0]][None] for x, weight in terms[1 - numbers[0]].items()})
        else:
            form[step] = 1
    difference = Counter(forms[a])
    difference.subtract(forms[b])
    return None if any(weight for x, weight in difference.items() if x is not None) else difference[None]


def known_data(x: Tensor, what: str, fix: str) -> np.ndarray:
    """A tensor's data. In a trace it must come only from outside tensors, whose contents the trace then depends on."""
    trace = current_mode().trace
    if trace is None:
        return x._data(what)
    refusal = TraceError(
        f"{user_site()}: {what} depends on a tensor's data, which {trace.purpose} does not have while it traces. {fix}"
    )
    symbol = read(x)
    cells = {held: cell for cell, held in trace.reads.values()}
    inputs = [step for step in Program.between((), [symbol]).steps if step.op is INPUT]
    if any(held not in cells or getattr(cells[held], "requires_grad", False) for held in inputs):
        raise refusal
    values = []
    with using(trace=trace.outer, recording=False, observers=()):
        for held in inputs:
            cell = cells[held]
            data = known_data(snapshot(cell), what, fix)
            trace.fixed[id(cell)] = cell, np.array(data), refusal
            with using(trace=None):
                values.append(wrap(cell._value) if type(cell) is Constant else Tensor(data, device=held.device))
    with using(trace=None, recording=False, observers=()):
        return replay(Program.between(inputs, [symbol]), values)[0]._data(what)
