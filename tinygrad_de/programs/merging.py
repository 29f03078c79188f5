"""One program merged from the traces of a model at several batch sizes. Whatever differs follows the batch size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinygrad_de.backends import move
from tinygrad_de.engine.shared import RANDOM_STATE
from tinygrad_de.engine.tracing import Constant, Symbol
from tinygrad_de.ops import PRIMITIVES, DType
from tinygrad_de.ops.movement import LITERAL
from tinygrad_de.programs.capture import Captured
from tinygrad_de.programs.program import Program

Size: TypeAlias = Any
"""An int, or an array with its value in each trace. Arithmetic works on both."""

_MAY_VARY = frozenset({"shape", "starts", "size", "extents", "low", "high", "length"})


class OtherSteps(Exception):
    """The traces differ in more than their sizes. The argument is the symbol at which they do."""


@dataclass(eq=False)
class Step:
    """A primitive, an "input" or a "constant". `symbols` are its counterparts in the traces."""

    op: str
    shape: tuple[Size, ...]
    dtype: DType
    symbols: tuple[Symbol, ...]
    inputs: list[Step] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def symbol(self) -> Symbol:
        return self.symbols[0]


class Merged(NamedTuple):
    """`steps` lists, in order, the counterpart of each step of the first trace."""

    inputs: list[Step]
    steps: list[Step]
    outputs: list[Step]


def varies(*sizes: Size) -> bool:
    return any(isinstance(size, np.ndarray) for size in sizes)


def equal(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(np.all(a == b) for a, b in zip(first, second))


def merge(programs: Sequence[Program], constant: Callable[[Sequence[Symbol]], dict[str, Any] | None]) -> Merged:
    """Walk programs side by side. `constant` gives the attributes of symbols whose values are known, else None."""
    merged: dict[tuple[Symbol, ...], Step] = {}

    def add(symbols: tuple[Symbol, ...], op: str, *details: Any) -> Step:
        _agree(symbols, lambda symbol: (len(symbol.shape), symbol.dtype))
        merged[symbols] = Step(op, _sizes([x.shape for x in symbols]), symbols[0].dtype, symbols, *details)
        return merged[symbols]

    def find(symbols: tuple[Symbol, ...]) -> Step:
        if symbols in merged:
            return merged[symbols]
        if (attributes := constant(symbols)) is None:
            raise OtherSteps(symbols[0])
        return add(symbols, "constant", [], attributes)

    if len({(len(program.inputs), len(program.outputs)) for program in programs}) > 1:
        raise OtherSteps(programs[0].outputs[0])
    inputs = [add(symbols, "input") for symbols in zip(*(program.inputs for program in programs))]
    by_first: dict[Symbol, Step] = {}
    # A small number is a literal in one trace and a constant in another, so literals are found from their users.
    for symbols in zip(*([step for step in program.steps if step.op is not LITERAL] for program in programs)):
        _agree(symbols, lambda symbol: (symbol.op.name, len(symbol.inputs), list(symbol.attributes)))
        parents = [find(column) for column in zip(*(symbol.inputs for symbol in symbols))]
        op, attributes = symbols[0].op, symbols[0].attributes
        built_in = PRIMITIVES.get(op.name) is op  # A user's own may borrow a name, so it goes by its family.
        if built_in:
            attributes = {name: _attribute(name, symbols, constant) for name in attributes}
        by_first[symbols[0]] = add(symbols, op.name if built_in else op.family, parents, attributes)
    outputs = [find(symbols) for symbols in zip(*(program.outputs for program in programs))]
    steps = [by_first.get(symbol) or find((symbol,) * len(programs)) for symbol in programs[0].steps]
    return Merged(inputs, steps, outputs)


def _attribute(name: str, symbols: Sequence[Symbol], constant: Any) -> Any:
    values = [symbol.attributes[name] for symbol in symbols]
    if isinstance(values[0], Program):
        return merge(values, constant)
    if name in _MAY_VARY:
        return _sizes(values) if isinstance(values[0], tuple) else _sizes([(value,) for value in values])[0]
    _agree(symbols, lambda symbol: symbol.attributes[name])
    return values[0]


def _sizes(rows: Sequence[Sequence[int]]) -> tuple[Size, ...]:
    return tuple(column[0] if len(set(column)) == 1 else np.array(column) for column in zip(*rows))


def _agree(symbols: Sequence[Symbol], describe: Callable[[Symbol], object]) -> None:
    if any(describe(symbol) != describe(symbols[0]) for symbol in symbols):
        raise OtherSteps(symbols[0])


def merge_captured(traces: Sequence[Captured], arguments: int) -> Merged:
    """`merge`, where a constant has the "values" of a number or array in each trace, or none if it is a tensor."""
    cells = {symbol: cell for x in traces for symbol, cell in zip(x.program.inputs[arguments:], x.cells)}

    def constant(symbols: Sequence[Symbol]) -> dict[str, Any] | None:
        if all(x.op is LITERAL or isinstance(cells.get(x), Constant) for x in symbols):
            values = [x.attributes["value"] if x.op is LITERAL else move(cells[x]._value, "cpu") for x in symbols]
            return {"values": [np.asarray(value, symbols[0].dtype) for value in values]}
        if symbols[0] in cells and all(cells.get(x) is cells[symbols[0]] for x in symbols):
            return {"values": [], "random": cells[symbols[0]] is RANDOM_STATE}
        return None

    return merge([Program(x.program.inputs[:arguments], x.program.steps, x.program.outputs) for x in traces], constant)
