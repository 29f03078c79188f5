"""`export_onnx`: tracing a model, and writing its file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.backends import move
from tinygrad_de.engine.modes import no_grad
from tinygrad_de.engine.tensor import Tensor, as_tensor
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.files.atomic import FilePath, write_atomically
from tinygrad_de.files.exporting.decisions import Decisions
from tinygrad_de.files.exporting.errors import FIX_THE_BATCH, ExportError, refusal
from tinygrad_de.nn.module import Module
from tinygrad_de.nn.restoring import Restorer
from tinygrad_de.ops import Shape
from tinygrad_de.ops.movement import LITERAL
from tinygrad_de.programs.capture import Blank, capture, trace_call
from tinygrad_de.programs.merging import Merged, OtherSteps, merge
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.sizes import for_any_size
from tinygrad_de.programs.trees import flatten, unflatten

_PURPOSE = "td.export_onnx"
_BATCHES = (2, 3, 5, 12, 64)  # Two fix a line through any size, and the rest check it.
_LARGE_BATCH, _HUGE_BATCH = 10_007, 10_000_019  # They show up a limit such as x[:100]. Traces hold no data.


def export_onnx(
    module: Callable[..., Any], *inputs: Any, path: FilePath, batch_axis: int | Sequence[int | None] | None = 0
) -> None:
    """Write a module, in evaluation mode, or a function of tensors, as an ONNX file with a free batch size.

    The file's inputs are named "input", or "input_0", "input_1" and so on, and its outputs likewise. Lists, tuples and
    dicts are flattened in order. Arguments that are not arrays, and all other sizes, are fixed at the example's.

    Args:
        batch_axis: The free axis: one for all the input arrays, one for each, or None to fix every size.
            With one for all, an array whose size along it differs from the first array's is fixed.

    Raises:
        ExportError: The model does something that the file could not repeat. The message names it.

    >>> import tempfile, tinygrad_de as td
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     td.export_onnx(td.models.lecun_net(5), td.zeros((1, 1, 16, 16)), path=f"{folder}/net5.onnx")
    """
    try:
        from tinygrad_de.files.exporting.emit import serialize
    except ImportError as error:
        raise ImportError("export_onnx needs the onnx package: install the extra 'onnx'") from error

    tracer = _Tracer(module, inputs, batch_axis)

    def convert(batches: list[int]) -> bytes:
        merged = tracer.merged(batches)
        return serialize(merged, batches, tracer.free, type(module).__name__)

    # Even a fixed batch is traced twice, so that no number that changes from call to call is frozen in.
    file = _for_any_batch(tracer, convert) if tracer.free else convert([0, 0])
    tracer.check_sources()
    write_atomically(path, file)


def _for_any_batch(tracer: _Tracer, convert: Callable[[list[int]], bytes]) -> bytes:
    batches = sorted({*_BATCHES, max(tracer.batch, _BATCHES[0])})
    for larger in (_LARGE_BATCH, _HUGE_BATCH):
        # Each size must pass before the next is tried, or a Python loop over the batch would run millions of times.
        tracer.merged(batches)
        if larger == _LARGE_BATCH or not tracer.makes_arrays_by_batch:
            batches = sorted({*batches, larger})
    try:
        while further := tracer.decisions.turning_points() - set(batches):
            tracer.merged([batches[0], *sorted(further)])
            batches = sorted({*batches, *further})
    except ExportError:
        convert(batches)  # If this refuses too, it can name the operation.
        raise
    try:
        tracer.trace(1)
    except (ValueError, IndexError):  # The model itself needs more rows.
        return convert(batches)
    with contextlib.suppress(ExportError):
        return convert([1, *batches])
    # Axes of size 1 take short cuts, so a single row may take other steps to the same result. Only a run can tell.
    file = convert(batches)
    if not tracer.reproduces_one_row(file):
        raise ExportError(
            "export_onnx: the model treats a batch of 1 otherwise than larger ones, as x[-2:] or `if len(x) == 1` "
            f"would. {FIX_THE_BATCH}"
        )
    return file


class _Tracer:
    """Traces one call at any batch size, and keeps what each trace read from outside."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], batch_axis: Any) -> None:
        self.function = function
        self.leaves, self.structure = flatten(arguments)
        self.examples = {i: as_tensor(x) for i, x in enumerate(self.leaves) if isinstance(x, Tensor | np.ndarray)}
        if not callable(function) or not self.examples:
            raise TypeError("export_onnx: pass a module and example arrays, as in export_onnx(model, x, path=...)")
        self.free, self.batch = _free_axes([x.shape for x in self.examples.values()], batch_axis)
        self.modules = list(function.modules()) if isinstance(function, Module) else []
        state = function.state_dict(keep_vars=True) if isinstance(function, Module) else {}
        self.names = {id(random.STATE): "the random state", **{id(tensor): name for name, tensor in state.items()}}
        self.cells: dict[Symbol | None, Any] = {}
        self.programs: dict[int, Program] = {}
        self.makes_arrays_by_batch = False
        self.decisions = Decisions()

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        # A forward pass may store traced tensors on its module, so all attributes are put back, not only the mode.
        restorer = Restorer(self.modules)
        try:
            if self.modules:
                self.modules[0].eval()
            with no_grad(), for_any_size():
                yield
        finally:
            restorer.restore()

    def _shapes(self, batch: int) -> list[Shape]:
        return [
            tuple(batch if axis == self.free.get(position) else size for axis, size in enumerate(x.shape))
            for position, x in enumerate(self.examples.values())
        ]

    def _call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        given = dict(zip(self.examples, inputs))
        arguments = unflatten(self.structure, [given.get(place, leaf) for place, leaf in enumerate(self.leaves)])
        return [as_tensor(result) for result in flatten(self.function(*arguments))[0] if result is not None]

    def reproduces_one_row(self, file: bytes) -> bool:
        """Whether the file gives the model's values for one row like the examples'."""
        from tinygrad_de.files.exporting.emit import evaluate

        noise, inputs = np.random.default_rng(0), []
        for x, shape in zip(self.examples.values(), self._shapes(1)):
            row = x.numpy()[tuple(map(slice, shape))] if x.size else np.zeros(shape, x.dtype)
            inputs.append(np.asarray(row + noise.random(shape) if x.dtype.kind == "f" else row, x.dtype))
        with self._evaluating():
            expected = self._call([Tensor(row, device=x.device) for row, x in zip(inputs, self.examples.values())])
        try:
            found = evaluate(file, inputs)
        except (ValueError, IndexError, TypeError, RuntimeError):  # Its shapes do not fit each other.
            return False
        return len(found) == len(expected) and all(map(_agree, found, [y.numpy() for y in expected]))

    def merged(self, batches: Sequence[int]) -> Merged:
        try:
            return merge([self.trace(batch) for batch in batches], self.constant)
        except OtherSteps as error:
            reason = f"the model takes other steps at other batch sizes. {FIX_THE_BATCH}"
            raise refusal(error.args[0], reason) from None

    def trace(self, batch: int) -> Program:
        if batch not in self.programs or not self.free:
            self.programs[batch] = self._trace(batch)
        return self.programs[batch]

    def _blanks(self, batch: int) -> list[Blank]:
        return [Blank(shape, x.dtype, x.device) for x, shape in zip(self.examples.values(), self._shapes(batch))]

    def check_sources(self) -> None:
        """Refuse clocks, foreign random numbers and the like, even if all traces happened to agree."""
        with self._evaluating():
            blanks = self._blanks(max(self.batch, 2))
            # The watcher follows what a partial holds, but not the closures of this package's functions.
            capture(_PURPOSE, functools.partial(lambda _, *inputs: self._call(inputs), self.function), blanks)

    def _trace(self, batch: int) -> Program:
        noting = self.decisions.noting(batch) if self.free and batch > 1 else contextlib.nullcontext()
        try:
            with self._evaluating(), noting:
                captured = trace_call(_PURPOSE, lambda *inputs: self._call(inputs), self._blanks(batch))
        except ValueError as error:
            if self.free:
                error.add_note(f"export_onnx was tracing with batch size {batch}. Is batch_axis right?")
            raise
        if written := [*captured.written, *captured.cleared]:
            changed = ", ".join(sorted({self.names.get(id(cell), "a tensor from outside") for cell in written}))
            raise ExportError(
                f"export_onnx: the model changes {changed}, and an ONNX file keeps no state. "
                "Turn off dropout and updates in evaluation mode, and pass noise in as an input"
            )
        program, count = captured.program, len(self.examples)
        if not program.outputs:
            raise ExportError("export_onnx: the model returned no tensor")
        self.cells |= dict(zip(program.inputs[count:], captured.cells))
        # The checks that no output needs are left out.
        return Program(program.inputs[:count], Program.between(program.inputs, program.outputs).steps, program.outputs)

    def constant(self, symbols: Sequence[Symbol]) -> dict[str, Any] | None:
        if not all(symbol.op is LITERAL or symbol in self.cells for symbol in symbols):
            return None
        values = [
            np.array(x.attributes["value"], x.dtype) if x.op is LITERAL else move(self.cells[x]._value, "cpu")
            for x in symbols
        ]
        self.makes_arrays_by_batch |= any(value.shape != values[0].shape for value in values)
        return {"values": values, "name": self.names.get(id(self.cells.get(symbols[0])))}


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Equal up to rounding. Shapes may differ, since `squeeze()` takes the batch axis from a single row."""
    found, expected = np.ravel(found).astype(np.float64), np.ravel(expected).astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return found.size == expected.size and np.allclose(found, expected, 1e-3, 1e-4 * scale + 1e-6, equal_nan=True)


def _free_axes(shapes: Sequence[tuple[int, ...]], batch_axis: Any) -> tuple[dict[int, int], int]:
    """The free axis of each array that has one, by position, and the example's batch size."""
    shared = not isinstance(batch_axis, Sequence)
    axes = [batch_axis if shape else None for shape in shapes] if shared else batch_axis
    fits = [axis is None or (type(axis) is int and -len(s) <= axis < len(s)) for axis, s in zip(axes, shapes)]
    free = {i: axis % len(shapes[i]) for i, (axis, fit) in enumerate(zip(axes, fits)) if fit and axis is not None}
    sizes = [shapes[position][axis] for position, axis in free.items()]
    if not (fits[0] if shared else len(axes) == len(shapes) and all(fits) and len(set(sizes)) <= 1):
        raise ValueError(
            f"export_onnx: batch_axis={batch_axis!r} does not fit inputs of shapes {', '.join(map(str, shapes))}. "
            "Give an axis or None for each array, such that the axes have one size"
        )
    return {i: axis for i, axis in free.items() if shapes[i][axis] == sizes[0]}, sizes[0] if sizes else 0
