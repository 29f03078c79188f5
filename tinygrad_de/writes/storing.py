"""One write: to a tensor, and to all that it is a view of. Everything is checked before anything changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.graph import Leaf, Node, next_order
from tinygrad_de.engine.in_place import apply_over
from tinygrad_de.engine.modes import current_mode, no_grad, using
from tinygrad_de.engine.tensor import Tensor, node_of, read, set_node, snapshot, wrap, write
from tinygrad_de.ops import Shape
from tinygrad_de.ops.elementwise import REVALUE
from tinygrad_de.ops.indexing import PUT
from tinygrad_de.ops.movement import UPDATE
from tinygrad_de.writes.parts import Box, Part
from tinygrad_de.writes.ties import History, Tie, history_of, sources_of

ASSIGN = "assign"
"""The operation that cuts the written elements off from the graph, and so may also write to a parameter."""


@dataclass(slots=True)
class _Level:
    """The write as it reaches one tensor of the chain.

    Attributes:
        cell: The tensor or leaf, or None if it is gone.
        part: The elements that take `value`, and `extent` the same or more of them, known without data.
        recorded: Whether the write becomes part of this tensor's graph.
        tie: The tie to this tensor's source, and `current` whether the two were equal before the write.
    """

    cell: Any
    history: History | None
    shape: Shape
    part: Part
    extent: Part
    value: Tensor
    recorded: bool
    tie: Tie | None = None
    current: bool = False


def store(x: Tensor, value: Tensor, operation: str, part: Part = None) -> None:
    """Write `value`, which has the right shape, dtype and device, to a part of `x`. None replaces all of it."""
    recording = current_mode().recording
    sources = sources_of(x)
    if not sources and part is None:
        _refuse_leaf(x, recording, operation)
        _rebind(x, value, recording, operation)
        return
    levels = _plan(x, value, part, sources, operation)
    retaken = _worth_retaking(levels) if current_mode().plain else []
    try:
        for position, level in enumerate(levels):
            if position in retaken or level.cell is None:
                _set_value(level, None)
            else:
                _write(level, operation if level.recorded or not position else "", whole=part is None)
    finally:
        for position in reversed(retaken):
            _retake(levels, position)
    for below, level in zip([None, *levels], levels):
        if level.history is not None:
            level.history.note(level.extent, -1 if below is None or below.tie is None else below.tie.time)
    for level in levels:
        if level.tie is not None and level.current:
            level.tie.time = next_order()


def check_writable(x: Tensor, operation: str) -> None:
    """Raise if a write to all of `x` would."""
    _plan(x, x, None, sources_of(x), operation)


def _plan(x: Tensor, value: Tensor, part: Part, sources: Sequence[tuple[Tie, Any]], operation: str) -> list[_Level]:
    """Follow the written elements from source to source, and check that each may be written."""
    mode, device, history = current_mode(), x.device, history_of(x)
    extent = part = Box.whole(x.shape) if part is None else part
    if history is not None and history.value is not read(x):
        history = None
    if type(part) is not Box and (sources or history is not None):
        extent = part.numpy() if mode.trace is None else Box.whole(x.shape)
    levels = [_Level(x, history, x.shape, part, extent, value, mode.recording)]
    for tie, source in sources:
        view, move, shape = levels[-1], tie.move, tie.history.shape
        view.tie, view.current = tie, tie.is_current(source)
        part = move.lift(view.part, tie.argument, view.shape, shape, device)
        extent = move.lift(view.extent, tie.argument, view.shape, shape, None)
        if not view.current and (tie.is_replaced(source) or tie.history.changed_in(extent, tie)):
            raise RuntimeError(
                f"{operation}: this tensor is a slice, transpose, reshape or detach() of another, which has changed in "
                "that place since. Take it again to write to the original, or take a .copy() to change it on its own"
            )
        value = move.arrange(view.value, view.part, part, tie.argument)
        levels.append(_Level(source, tie.history, shape, part, extent, value, view.recorded and not move.cuts_gradient))
    for level in levels:
        if isinstance(level.cell, Tensor):
            _refuse_leaf(level.cell, level.recorded, operation, is_source=level.cell is not x)
    return levels


def _refuse_leaf(x: Tensor, recorded: bool, operation: str, is_source: bool = False) -> None:
    if recorded and operation != ASSIGN and type(node := node_of(x)) is Leaf and node.tracked:
        raise RuntimeError(
            f"{operation}: this tensor is {'a view of ' if is_source else ''}a leaf that requires a gradient, which "
            "would stop being one. Update it inside `with td.no_grad():`, or change a .copy() of it"
        )


def _write(level: _Level, operation: str, whole: bool) -> None:
    cell, part, value = level.cell, level.part, level.value
    node = node_of(cell) if isinstance(cell, Tensor) else None
    recorded = level.recorded and not (type(node) is Leaf and node.tracked)
    with using(recording=recorded):
        replaces_all = type(part) is Box and part.is_whole(level.shape)
        if replaces_all and (whole or node is None):
            result = value if recorded or not value.requires_grad else value.detach()
        else:
            target = cell if isinstance(cell, Tensor) else snapshot(cell)
            holders = (level.history is not None) + (target is not cell)
            if type(part) is Box:
                result = apply_over(UPDATE, target, value, known_holders=holders, starts=part.starts, steps=part.steps)
            else:
                result = apply_over(PUT, target, value, part, known_holders=holders)
    if isinstance(cell, Tensor):
        _rebind(cell, result, recorded, operation if whole and replaces_all else "")
    else:
        write(cell, read(result))
    if level.history is not None:
        level.history.value = read(cell)


def _rebind(x: Tensor, result: Tensor, recorded: bool, operation: str) -> None:
    """Give `x` the result's value and, if the write is recorded, its place in the graph."""
    node = node_of(x)
    if operation == ASSIGN:
        node = node if type(node) is Leaf else None
    elif recorded:
        new = node_of(result)
        if new is not None and new.tracked:
            node = _not_a_leaf(result, new)
        elif type(node) is not Leaf:
            node = None
    elif _may_be_in_replayed_graph(x, node):
        with using(recording=True):  # A replay builds the graph from the steps, so one must say that it stays.
            result = apply(REVALUE, x, wrap(read(result)))
        node = result._node
    set_node(x, node)
    write(x, read(result))


def _may_be_in_replayed_graph(x: Tensor, node: Node | None) -> bool:
    """A replay may be on tracked inputs although the trace was not, as in a loop's later rounds."""
    trace = current_mode().trace
    if trace is None or type(node) is Leaf or not trace.owns_cell(x):
        return False
    return node is not None or (x.dtype.kind == "f" and read(x).recorded)


def _not_a_leaf(result: Tensor, node: Node) -> Node | None:
    return result.copy()._node if type(node) is Leaf else node


def _set_value(level: _Level, value: Any) -> None:
    if level.cell is not None:
        level.cell._value = value
    if level.history is not None:
        level.history.value = value


def _next_alive(levels: Sequence[_Level], position: int) -> int:
    return next(above for above in range(position + 1, len(levels)) if levels[above].cell is not None)


def _worth_retaking(levels: Sequence[_Level]) -> list[int]:
    """The views that can be taken again after the write. Meanwhile they let go of their source's memory."""
    found = []
    for position, level in enumerate(levels[:-1]):
        if level.cell is None or (type(level.part) is Box and level.part.is_whole(level.shape)):
            continue
        above = _next_alive(levels, position)
        source = levels[above].cell
        in_graph = level.recorded and (level.value.requires_grad or level.cell.requires_grad)
        same_graph = levels[above].recorded and isinstance(source, Tensor) and type(source._node) is not Leaf
        same_graph = same_graph and source.requires_grad == level.cell.requires_grad
        if all(view.current for view in levels[position:above]) and (same_graph or not in_graph):
            found.append(position)
    return found


def _retake(levels: Sequence[_Level], position: int) -> None:
    level, above = levels[position], _next_alive(levels, position)
    in_graph = level.recorded and (level.value.requires_grad or level.cell.requires_grad)
    result = snapshot(levels[above].cell)
    with using(recording=True) if in_graph else no_grad():
        for view in reversed(levels[position:above]):
            assert view.tie is not None
            result = view.tie.move.take(result, view.tie.argument, view.shape)
    _set_value(level, result._value)
    if in_graph and type(level.cell._node) is not Leaf:
        level.cell._node = result._node
