"""Proving, from its traces, that a module gives the same results when its batch is split."""

from __future__ import annotations

import contextvars
import functools
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.cpython import tracing_frames
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.tensor import Tensor, as_tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.nn.joined import JOINED
from tinygrad_de.nn.module import Module
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.primitive import like_first
from tinygrad_de.programs.capture import Blank, Captured, capture, dependents, passes_gradients
from tinygrad_de.programs.merging import OtherSteps, Step, merge_captured
from tinygrad_de.programs.rows import RowFollower, Rows, Unproven, axes_of_rows
from tinygrad_de.programs.sizes import for_any_size
from tinygrad_de.programs.trees import flatten, unflatten
from tinygrad_de.watching.places import Contents, Place
from tinygrad_de.watching.values import same

_JOIN = Primitive("join", "join", NotImplemented, like_first)
"""Batch normalisation mixes rows, but joins its statistics itself. This marks where."""
_MOST_VERDICTS = 256


class NotSplittable(ValueError):
    """A module would not give one process's results."""


class _Verdict(NamedTuple):
    """It holds while the `places` in Python's state that the module read are unchanged."""

    proven: bool
    places: list[Place]


_VERDICTS: weakref.WeakKeyDictionary[Module, dict[Hashable, _Verdict]] = weakref.WeakKeyDictionary()


def _mark(mean: Tensor) -> Tensor:
    return apply(_JOIN, mean)


_WHOLE = _mark, 1.0


def is_splittable(module: Module, args: Sequence[Any], kwargs: dict[str, Any], counts: Sequence[int]) -> bool:
    """Whether the rows of `module(*args, **kwargs)` are proved to come out the same in parts. All ranks find the same.

    Args:
        counts: The rows of the whole batch, and then each other number of rows that a rank takes.

    Raises:
        NotSplittable: The rows are seen to depend on each other.
    """
    call = _Call(module, args, kwargs)
    with tracing_frames(None):  # The proof is no part of any function that is being traced.
        return contextvars.Context().run(_cached_proof, call, counts)


def _cached_proof(call: _Call, counts: Sequence[int]) -> bool:
    verdicts = _VERDICTS.setdefault(call.module, {})
    JOINED.set(_WHOLE)
    if (verdict := verdicts.get(call.kind)) and all(map(_is_unchanged, verdict.places)):
        return verdict.proven
    places, doubt = [], ""
    try:
        with for_any_size():
            traces = [call.trace(count, counts[0]) for count in counts]
        places = [place for place in traces[0].watcher.places.values() if place.read]  # type: ignore[union-attr]
        _prove(call, traces, counts[0])
    except TraceError as error:
        doubt = str(error)
    except OtherSteps:
        doubt = "It takes other steps for other numbers of rows."
    except Unproven as error:
        doubt = f"It is not known which rows meet in {_named(error.args[0])}."
    if doubt:
        warnings.warn(
            "DataParallel: every rank computes the whole batch, because the module's rows could not be proved "
            f"independent. {doubt}",
            stacklevel=2,
        )
    if len(verdicts) >= _MOST_VERDICTS:
        del verdicts[next(iter(verdicts))]
    verdicts[call.kind] = _Verdict(not doubt, places)
    return not doubt


def _is_unchanged(place: Place) -> bool:
    return not place.has_changed() if type(place) is Contents else same(place.now(), place.value)


class _Call:
    """A call of a module, to trace with any number of rows."""

    def __init__(self, module: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.module, split = module, len(flatten(args)[0])
        self.leaves, self.structure = flatten((args, kwargs))
        arrays = {i: x for i, x in enumerate(self.leaves) if isinstance(x, Tensor) or i < split}
        arrays = {i: as_tensor(x) for i, x in arrays.items() if isinstance(x, Tensor | np.ndarray)}
        self.blanks = {i: Blank(x.shape, x.dtype, x.device) for i, x in arrays.items()}
        self.batched = [place < split for place in self.blanks]
        self.leaves = [None if place in arrays else x for place, x in enumerate(self.leaves)]
        self.kind: Any = (self.structure, module.training, *self.blanks.values(), *map(_as_key, self.leaves))
        self.state: list[str] = []

    def trace(self, count: int, whole: int) -> Captured:
        """Its results are the module's, and then the tensors and numbers that the module keeps."""
        structure, places = self.structure, list(self.blanks)

        def run(module: Module, leaves: list[Any], *tensors: Tensor) -> tuple[Any, ...]:
            given = dict(zip(places, tensors))
            args, kwargs = unflatten(structure, [given.get(place, leaf) for place, leaf in enumerate(leaves)])
            outputs = flatten(module(*args, **kwargs))[0]
            for y in outputs:
                check_rows(y, count)
            layers = module.named_modules()
            own = {f"{path}.{name}".lstrip("."): x for path, layer in layers for name, x in vars(layer).items()}
            state = dict([*module.named_parameters(), *module.named_buffers()])
            state |= {name: x for name, x in own.items() if isinstance(x, Tensor)}
            self.state, numbers = list(state), [x for x in own.values() if isinstance(x, int | float)]
            return outputs, list(state.values()), repr(numbers)

        JOINED.set(_WHOLE if count == whole else (_mark, whole / count))
        blanks = [
            x._replace(shape=(count, *x.shape[1:])) if batched else x
            for x, batched in zip(self.blanks.values(), self.batched)
        ]
        # The watcher follows what a partial holds, but not the closures of this package's functions.
        captured = capture("DataParallel", functools.partial(run, self.module, self.leaves), blanks)
        captured.watcher.restore()  # type: ignore[union-attr]
        return captured


def _as_key(argument: Any) -> Hashable:
    if isinstance(argument, np.ndarray):
        return argument.shape, argument.dtype, hash(argument.tobytes())
    return argument if isinstance(argument, Hashable) else id(argument)


def _prove(call: _Call, traces: Sequence[Captured], count: int) -> None:
    arguments, first = len(call.blanks), traces[0]
    merged = merge_captured(traces, arguments)
    of = RowFollower(count).follow(merged, [Rows(1 if batched else None) for batched in call.batched])
    returned = len(first.tracked) - len(call.state)
    for y in merged.outputs[:returned]:
        if culprit := of(y).mixed or of(y).placed:
            raise NotSplittable(
                f"DataParallel: through {_named(culprit)}, a row's output depends on the other rows or on their "
                "number, so the ranks would not give one process's result. Move that step outside the wrapper. "
                "Recurrent and attention layers need batch_first=True"
            )
    names = [*map(repr, call.state), *[cell is not random.STATE and "a tensor from outside" for cell in first.written]]
    kept = zip(names, merged.outputs[returned:])
    changed = [name for name, y in kept if name and (axes_of_rows(y) or of(y).mixed or of(y).placed or of(y).random)]
    if any(repr(x.layout.leaves) != repr(first.layout.leaves) for x in traces):
        changed.append("a number")
    if changed:
        raise NotSplittable(
            f"DataParallel: the module sets {changed[0]} from its rows or from random numbers, so each rank would "
            "keep another value. Return what it needs for each row, and update it outside the wrapper"
        )
    _check_trained_tensors(call.module, first, arguments, returned)


def _check_trained_tensors(module: Module, captured: Captured, arguments: int, returned: int) -> None:
    """The gradient of a tensor that the wrapper does not know would not be summed over the ranks."""
    known, program = set(map(id, [*module.parameters(), *module.buffers()])), captured.program
    for symbol, cell in zip(program.inputs[arguments:], captured.cells):
        is_foreign = isinstance(cell, Tensor) and cell.requires_grad and id(cell) not in known
        if is_foreign and not dependents(program, [symbol], passes_gradients).isdisjoint(program.outputs[:returned]):
            raise NotSplittable(
                f"DataParallel: the module uses a tensor of shape {cell.shape} that requires a gradient, but is "
                "neither its parameter nor an argument. Make it one of those"
            )


def _named(step: Step) -> str:
    return f"{'a number' if step.op == 'constant' else step.symbol.op.name} at {step.symbol.site}"


def check_rows(output: Any, rows: int) -> None:
    if isinstance(output, Tensor) and output.shape[:1] != (rows,):
        raise NotSplittable(
            f"DataParallel: for {rows} rows the module returned shape {output.shape}. Each output needs the batch on "
            "its first axis: return a loss for each row, and reduce it outside"
        )
