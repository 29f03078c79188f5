"""Changing tensors for a while: one record of what was overwritten, and one way to put other tensors in their place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, node_of, read

_UNTOUCHED: Any = object()


class Journal:
    """The values and nodes that some cells had when they were noted, starting with `cells`.

    With `copied`, arrays are copied at once. Sharing them is as safe, but a compiled step would then copy each one
    before it writes to it, more slowly.

    Attributes:
        entries: By id, each cell with its value and node.
    """

    def __init__(self, cells: Iterable[Any] = (), *, copied: bool = False) -> None:
        self.entries: dict[int, tuple[Any, Any, Any]] = {}
        self._copied = copied
        for cell in cells:
            self.note(cell)

    def note(self, cell: Any) -> None:
        if id(cell) not in self.entries:
            value = cell._value.copy() if self._copied and type(cell._value) is np.ndarray else cell._value
            self.entries[id(cell)] = cell, value, getattr(cell, "_node", None)

    def restore(self) -> None:
        for cell, value, node in self.entries.values():
            cell._value = value
            if isinstance(cell, Tensor):
                cell._node = node


@contextmanager
def substituted(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """For a block, the first tensor of each pair has the value and graph of the second.

    A trace keeps the change to itself, so that other threads do not see it.
    """
    trace, journal = current_mode().trace, Journal()
    changes = [(x, read(other), node_of(other)) for x, other in pairs]
    hidden: list[tuple[dict[int, Any], int, Any]] = []
    try:
        for x, value, node in changes:
            # A trace asks the tensor itself for its dtype and device, so a change of those must be a real one.
            if trace is None or trace.owns_cell(x) or (x.dtype, x.device) != (value.dtype, value.device):
                journal.note(x)
                x._value, x._node = value, node
            else:
                for table, entry in ((trace.writes, value), (trace.nodes, node)):
                    hidden.append((table, id(x), table.get(id(x), _UNTOUCHED)))
                    table[id(x)] = x, entry
        yield
    finally:
        journal.restore()
        for table, key, entry in reversed(hidden):
            if entry is _UNTOUCHED:
                table.pop(key, None)
            else:
                table[key] = entry
