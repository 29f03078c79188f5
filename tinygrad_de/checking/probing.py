"""Evaluating the function along lines through one variable: one call at a time, or many in one `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.backends import move
from tinygrad_de.checking.analytic import Analytic, graph_of, random_signed
from tinygrad_de.checking.sandbox import apply_widened, on_host
from tinygrad_de.checking.subject import Subject, Variable
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.programs.capture import Blank, trace_call
from tinygrad_de.programs.leaves import untracked
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import replay
from tinygrad_de.transforms import vmap

_FOREIGN_COST = 200_000  # Code that cannot be seen into is taken to be this slow, plus ten for each element.
_NODE_COST = 2000  # Applying a primitive takes about as long as computing this many elements.
_BATCH_ELEMENTS = 2**21
_BATCH_CALLS = 512
_WORTH_TRACING = 24
_REMEMBERED_CALLS, _REMEMBERED_ELEMENTS = 48, 2**16


def scales(point: np.ndarray) -> np.ndarray:
    """The scale of each element: its own size or, for a zero, a typical one. Infinities get 0."""
    sizes = np.where(np.isfinite(point), np.abs(point), 0).ravel()
    return np.where(
        point.ravel() == 0, sizes.sum() / max(sizes.size, 1) or 1, np.where(sizes, np.maximum(sizes, 1e-290), 0)
    )


class Lines(NamedTuple):
    """Lines through a variable's point: along single `elements`, or else along the rows of `directions`.

    `sizes` is the scale of the variable along each line.
    """

    variable: Variable
    sizes: np.ndarray
    elements: np.ndarray | None = None
    directions: np.ndarray | None = None

    @staticmethod
    def of_elements(variable: Variable, elements: np.ndarray | None = None) -> Lines:
        sizes = scales(variable.point)
        elements = np.flatnonzero(sizes) if elements is None else elements
        return Lines(variable, sizes[elements], elements)

    @staticmethod
    def random(variable: Variable, count: int, generator: np.random.Generator) -> Lines:
        """Every element moves in proportion to its size, so that a positive one stays positive."""
        sizes = scales(variable.point)
        count *= bool(sizes.any())
        directions = random_signed(generator, count * sizes.size).reshape(count, sizes.size) * (sizes / sizes.mean())
        return Lines(variable, np.full(count, sizes.mean()), directions=directions)

    def select(self, rows: np.ndarray | list[int]) -> Lines:
        return Lines(self.variable, *[None if part is None else part[rows] for part in self[1:]])  # type: ignore[arg-type]

    def vectors(self, rows: np.ndarray | list[int]) -> np.ndarray:
        if self.directions is not None:
            return self.directions[rows]
        assert self.elements is not None
        vectors = np.zeros((len(rows), self.variable.point.size))
        vectors[np.arange(len(rows)), self.elements[rows]] = 1
        return vectors

    def slopes(self, grad: np.ndarray) -> np.ndarray:
        if self.directions is None:
            return grad[self.elements]
        return np.where(self.directions, self.directions * grad, 0).sum(axis=1)  # type: ignore[no-any-return]


class Prober:
    """The outputs near a subject's point.

    Attributes:
        cost: Of one call, in elements computed.
        batches: Whether to use `vmap`. Code that cannot be traced turns this off.
    """

    def __init__(self, subject: Subject, analytic: Analytic) -> None:
        self.subject, self.base, nodes = subject, analytic.run.values(), graph_of(analytic.run)
        elements = sum(x.point.size for x in subject.variables) + self.base.size
        elements += sum(node.output.size for node in nodes if type(node.output) is not tuple)
        self.cost = elements + _NODE_COST * (len(nodes) + 5)
        if subject.foreign:
            self.cost = _FOREIGN_COST + 10 * elements
        self.batch_size = min(_BATCH_ELEMENTS // elements, _BATCH_CALLS)
        self.batches = self.batch_size >= 4 and not subject.foreign
        self._traced: tuple[Program, list[Tensor]] | None = None
        self._latest: dict[tuple[Variable, bytes], np.ndarray] = {}

    def changes(self, lines: Lines, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The function of steps that `differences` takes, for the weighted sum of the outputs."""
        counted = np.flatnonzero(weights)

        def along(steps: np.ndarray) -> np.ndarray:
            rows, lengths = np.arange(steps.size) // steps.shape[1], steps.reshape(-1, 1)
            found, chunk = np.empty(steps.size), max(self.batch_size, 1)
            for start in range(0, steps.size, chunk):
                part = slice(start, start + chunk)
                moves = self.moves(lines.variable, lines.vectors(rows[part]) * lengths[part], steps.size)
                found[part] = moves[:, counted] @ weights[counted]
            return found.reshape(steps.shape)

        return along

    def moves(self, variable: Variable, offsets: np.ndarray, planned: int = 0) -> np.ndarray:
        """How the outputs change for each row of `offsets`. NaN where the function fails or changes its shape."""
        if self.batches and planned >= _WORTH_TRACING:
            try:
                return self._batched(variable, offsets)
            except Exception:  # Whatever the reason, calling the function itself decides.
                self.batches = False
        moves = np.full((len(offsets), self.base.size), np.nan)
        for row, offset in zip(moves, offsets):
            try:
                values = self._call(variable, offset)
            except Exception:  # A long step may leave the function's domain.
                continue
            if values.shape == row.shape:
                row[:] = values - self.base
        return moves

    def _call(self, variable: Variable, offset: np.ndarray) -> np.ndarray:
        """Confirming a mismatch and narrowing it down take the same steps, so the latest results are kept."""
        if offset.size + self.base.size > _REMEMBERED_ELEMENTS:
            return self.subject.moved(variable, offset).run().values()
        key = variable, offset.tobytes()
        if key not in self._latest:
            self._latest[key] = self.subject.moved(variable, offset).run().values()
            if len(self._latest) > _REMEMBERED_CALLS:
                del self._latest[next(iter(self._latest))]
        return self._latest[key]

    def _batched(self, variable: Variable, offsets: np.ndarray) -> np.ndarray:
        program, inputs = self._traced = self._traced or as_program(self.subject, lambda run: run.outputs.values())
        position = self.subject.variables.index(variable)

        def example(x: Tensor) -> Tensor:
            outputs = replay(program, [*inputs[:position], x, *inputs[position + 1 :]], apply_widened)
            return concatenate([y.reshape(-1).to(x.device) for y in outputs])

        # The point itself goes along: batched arithmetic may round differently.
        points = np.vstack([offsets, 0 * offsets[:1]]).reshape(-1, *variable.point.shape) + variable.point
        with using(recording=False):
            values = on_host(vmap(example)(wrap(move(points, variable.device)))._value)
        return values[:-1] - values[-1]  # type: ignore[no-any-return]


def as_program(subject: Subject, results: Callable[..., Iterable[Tensor]]) -> tuple[Program, list[Tensor]]:
    """`results(run)` as a pure program, with its inputs: the variables, then the rest of what it reads."""

    def run_on(*values: Tensor) -> list[Tensor]:
        with subject.running([x.tensor(y._value) for x, y in zip(subject.variables, values)]) as run:
            return [untracked(y) for y in results(run)]

    captured = trace_call(
        "td.gradcheck", run_on, [Blank(x.point.shape, x.point.dtype, x.device) for x in subject.variables]
    )
    inputs = [wrap(move(x.point, x.device)) for x in subject.variables] + list(map(untracked, captured.closure))
    program = captured.program
    return Program.between(program.inputs, program.outputs[: len(captured.tracked)], captured.trace.checks), inputs
