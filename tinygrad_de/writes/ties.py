"""What a view remembers of its source, and how it can tell that the source has changed since."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.engine.graph import Leaf, next_order
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, read, wrap
from tinygrad_de.ops import Shape, Spec
from tinygrad_de.ops.movement import slice_key
from tinygrad_de.writes.parts import RESHAPED, Box, Move, Part

_LONGEST_LOG = 1024


class History:
    """The writes to a tensor or gradient that has views. The views own it, so it ends with the last of them.

    Attributes:
        cell: Gives the tensor or leaf, or None once it is gone. So a view keeps no graph alive.
        value: The cell's value after the writes that are noted here. Any other means that all of it has changed.
        origin: The tensor's own tie, by which writes go on even after the tensor is gone.
        clock: The time of the last write.
    """

    __slots__ = ("__weakref__", "_log", "_stamps", "cell", "clock", "origin", "shape", "value")

    def __init__(self, cell: Any, value: Any, origin: Tie | None) -> None:
        self.cell: Callable[[], Any] = weakref.ref(cell)
        self.value, self.shape, self.origin, self.clock = value, value.shape, origin, -1
        self._log: list[tuple[Part, int, int]] = []
        self._stamps: np.ndarray | None = None

    def note(self, part: Part, writer: int) -> None:
        """Note a write that came through the tie whose time is `writer`."""
        self.clock = next_order()
        self._log.append((part, self.clock, writer))
        if len(self._log) > _LONGEST_LOG:
            self._stamp()

    def changed_in(self, part: Part, tie: Tie) -> bool:
        """Whether any of these elements has been written since a view was taken, other than through that view."""
        times, writers = self._stamp()
        return bool(((_at(times, part) > tie.time) & (_at(writers, part) != tie.time)).any())

    def _stamp(self) -> np.ndarray:
        """The time and writer of each element's last write. Zeros take no memory until they are written."""
        if self._stamps is None:
            self._stamps = np.zeros((2, *self.shape), np.int64)
        for part, time, writer in self._log:
            for stamps, stamp in zip(self._stamps[:, None], (time, writer)):
                if type(part) is Box:
                    stamps[(slice(None), *slice_key(*part))] = stamp
                else:
                    stamps.reshape(-1)[part] = stamp
        self._log.clear()
        return self._stamps


def _at(stamps: np.ndarray, part: Part) -> np.ndarray:
    return stamps[slice_key(*part)] if type(part) is Box else stamps.reshape(-1)[part]


class Tie:
    """How and when a view was taken from the source that has `history`. For `x.T`: `TRANSPOSED`, with axes (1, 0)."""

    __slots__ = ("argument", "history", "move", "time")

    def __init__(self, history: History, move: Move, argument: Any) -> None:
        self.history, self.move, self.argument, self.time = history, move, argument, next_order()

    @property
    def source(self) -> Any:
        """The tensor or leaf that writes go to, or None if nothing can see it any more."""
        cell = self.history.cell()
        return None if type(cell) is Leaf and read(cell) is None else cell

    def is_replaced(self, source: Any) -> bool:
        return source is not None and read(source) is not self.history.value

    def is_current(self, source: Any) -> bool:
        """Whether the view still equals its part of the source."""
        return self.history.clock < self.time and not self.is_replaced(source)


def _is_outside(cell: Any, trace: Any) -> bool:
    return trace is not None and not trace.owns_cell(cell)


def history_of(cell: Any) -> History | None:
    """A trace keeps its own histories of outside cells, as it keeps their values."""
    trace = current_mode().trace
    if _is_outside(cell, trace):
        return trace.histories.get(id(cell))  # type: ignore[no-any-return]
    return cell._history and cell._history()  # type: ignore[no-any-return]


def tied(view: Tensor, source: Any, move: Move, argument: Any = None) -> Tensor:
    """Make `view`, which was just taken from the tensor or leaf `source`, write through to it."""
    trace = current_mode().trace
    if trace is None:
        history, value, outside = source._history and source._history(), source._value, False
    else:
        history, value, outside = history_of(source), trace.read(source), _is_outside(source, trace)
    if history is None or history.value is not value:
        origin = None if outside or type(source) is Leaf else source._origin
        if origin is not None and origin.history.origin is None and origin.history.cell() is None:
            origin = None  # Or `state = state.detach()` in a loop would build an endless chain.
        history = History(source, value, origin)
        if outside:
            trace.histories[id(source)] = history
        else:
            source._history = weakref.ref(history)
    view._origin = Tie(history, move, argument)
    return view


def tie_again(view: Tensor, source: Any, steps: Sequence[tuple[Move, Any, Shape]] | None) -> None:
    """Tie the result of compiled code as its trace was: by some moves, each with its argument and resulting shape.

    None stands for a view whose source has changed since.
    """
    if steps is None:
        # No value of the source matches this history, so a write is refused.
        view._origin = Tie(History(source, Spec(view.shape, view.dtype), None), RESHAPED, None)
        return
    for move, argument, shape in steps[:-1]:
        source = tied(wrap(Spec(shape, view.dtype)), source, move, argument)
    tied(view, source, *steps[-1][:2])


def sources_of(x: Tensor) -> list[tuple[Tie, Any]]:
    """The ties that a write to `x` follows, each with its `source`. In a trace they end at the first outside cell."""
    if x._origin is None or _is_outside(x, current_mode().trace):
        return []
    chain, tie = [], x._origin
    while tie is not None:
        chain.append((tie, tie.source))
        tie = tie.history.origin
    while chain and chain[-1][1] is None:
        chain.pop()
    if not chain:
        x._origin = None
    return chain


def cut_views(cell: Any) -> None:
    """Let the views of a gradient that is being replaced stand alone, as the old gradient does in PyTorch."""
    history = history_of(cell)
    if history is not None:
        history.cell, history.value = type(None), None
