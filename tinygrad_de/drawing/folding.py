"""Closing boxes: a composite, a module or a kernel becomes one vertex."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from tinygrad_de.drawing.diagram import NATIVE, STATE_ROLES, Diagram, Edge, Group, Vertex, heading, path_of, span
from tinygrad_de.drawing.facts import statistics
from tinygrad_de.drawing.settings import describe_slice

_REARRANGEMENTS = ("slice", "reshape", "transpose", "broadcast", "copy")
_LISTED_OPERATIONS, _LINE_WIDTH = 3, 52


def named_boxes(diagram: Diagram, names: Collection[str], strict: bool = True) -> set[Group]:
    """The boxes with these names or titles, and those around them."""
    groups = diagram.boxes()
    known = {label for group in groups for label in (group.name, group.title)} - {""}
    if strict and (unknown := set(names) - known):
        raise ValueError(
            f"draw: expand= names {sorted(unknown)}, which this graph lacks. It has {', '.join(sorted(known)[:40])}"
        )
    return {outer for group in groups if group.name in names or group.title in names for outer in group.path}


def module_level(group: Group) -> int:
    return sum(outer.kind == "module" for outer in group.path[:-1])


def library_layers(diagram: Diagram) -> set[Group]:
    """The calls of built-in layers inside a model. Containers such as Sequential are none."""
    modules = [group for group in diagram.boxes() if group.kind == "module"]
    parents = {outer for group in modules for outer in group.path[:-1]}

    def is_layer(group: Group) -> bool:
        module: Any = group.subject
        if not (module_level(group) and type(module).__module__.startswith("tinygrad_de.")):
            return False
        return group not in parents or any(True for _ in module.parameters(recurse=False))

    return set(filter(is_layer, modules))


def collapse(diagram: Diagram, depth: int | None, expand: bool | Collection[str]) -> None:
    """Close composites, the library's layers, and the modules deeper than `depth`, but not what `expand` names."""
    named = set() if isinstance(expand, bool) else named_boxes(diagram, expand)
    opened = {box for box in diagram.boxes() if box.path[0].kind != "update"} if expand is True else named
    opened = opened | {group for vertex in diagram.vertices if vertex.mark for group in path_of(vertex.group)}
    layers = library_layers(diagram)
    parents = {outer for group in diagram.boxes() if group.kind == "module" for outer in group.path[:-1]}
    fold(diagram, lambda group: group.kind in ("composite", "update") and group not in opened)

    sizes: Counter[Group] = Counter()
    for inner, count in Counter(vertex.group for vertex in diagram.vertices).items():
        sizes.update(dict.fromkeys(path_of(inner), count))

    def is_closed(group: Group) -> bool:
        if group.kind != "module" or group in named:
            return group.kind == "kernel" and group not in opened
        if depth is not None and module_level(group) >= depth:
            return True
        return group not in opened and (group in layers or (sizes[group] == 1 and group not in parents))

    fold(diagram, is_closed)
    tidy(diagram)


def tidy(diagram: Diagram) -> None:
    """Join the steps that a user thinks of as one."""
    if any(vertex.title == "pick" for vertex in diagram.vertices):
        _join_picks(diagram)
    _join_rearrangements(diagram)
    _move_slices_to_users(diagram)


def _join_picks(diagram: Diagram) -> None:
    """An operation with several results, of which one is used, is drawn as having only that."""
    users = diagram.users()
    for vertex in diagram.vertices:
        if (
            vertex.title == "pick"
            and vertex.inputs
            and (source := vertex.inputs[0]).shape is None
            and len(users[source]) == 1
        ):
            vertex.title, vertex.edges, vertex.key = source.title, source.edges, (source.key, vertex.key)
            vertex.mark, vertex.notes = vertex.mark or source.mark, source.notes
    diagram.prune()


def _join_rearrangements(diagram: Diagram) -> None:
    """A chain of slices, reshapes and transposes becomes one vertex, and so does a slice of a slice."""
    chained = [vertex for vertex in filter(_rearranges, diagram.vertices) if _rearranges(vertex.inputs[0])]
    if not chained:
        return
    users, outputs = diagram.users(), set(diagram.outputs)
    for vertex in chained:
        source = vertex.inputs[0]
        is_plain = source.group is vertex.group and not (source.name or source.mark or source in outputs)
        if is_plain and source.title == vertex.title == "slice" and len(source.edges) == 1:
            _compose_slices(source, vertex)
        elif is_plain and _rearranges(source) and len(users[source]) == 1:
            vertex.title = ", ".join(dict.fromkeys([*source.title.split(", "), vertex.title]))
            vertex.settings = ", ".join(filter(None, (source.settings, vertex.settings)))
            vertex.key, vertex.varying = (source.key, vertex.key), source.varying + vertex.varying
            vertex.edges = source.edges + vertex.edges[1:]
    diagram.prune()


def _compose_slices(first: Any, second: Any) -> None:
    """A slice's `varying` holds its starts, and its key ends with its steps."""
    starts = tuple([a + b * step for a, b, step in zip(first.varying, second.varying, first.key[-1])])
    steps = tuple([a * b for a, b in zip(first.key[-1], second.key[-1])])
    second.edges, second.varying, second.key = first.edges + second.edges[1:], starts, ("slice", steps)
    second.settings = describe_slice(starts, steps, second.shape, first.inputs[0].shape)


def _move_slices_to_users(diagram: Diagram) -> None:
    """Rows that were cut from a sequence all at once then join their steps."""
    users, places = diagram.users(), {vertex: float(place) for place, vertex in enumerate(diagram.vertices)}
    starts = {box: places[vertex] for vertex in reversed(diagram.vertices) for box in path_of(vertex.group)}
    for vertex in filter(_rearranges, diagram.vertices):
        user = users[vertex][0] if len(users[vertex]) == 1 else None
        if user and vertex.title.startswith("slice") and vertex.group in (None, *path_of(user.group)):
            inner = path_of(user.group)[len(path_of(vertex.group)) :]
            places[vertex] = max(places[vertex], (starts[inner[0]] if inner else places[user]) - 0.5)
    diagram.vertices.sort(key=places.__getitem__)


def _rearranges(vertex: Vertex) -> bool:
    return vertex.title.partition(", ")[0] in _REARRANGEMENTS and vertex.role == "operation" and len(vertex.inputs) == 1


def fold(diagram: Diagram, is_closed: Callable[[Group], bool]) -> None:
    outermost: dict[Group | None, Group | None] = {}
    members: dict[Group, list[Vertex]] = {}
    for vertex in diagram.vertices:
        if vertex.group not in outermost:
            outermost[vertex.group] = next(filter(is_closed, path_of(vertex.group)), None)
        if (group := outermost[vertex.group]) is not None:
            members.setdefault(group, []).append(vertex)
    if not members:
        return
    users, outputs = diagram.users(), set(diagram.outputs)
    last = {inside[-1]: _close(group, inside, users, outputs) for group, inside in members.items()}
    successors = {vertex: last[inside[-1]] for inside in members.values() for vertex in inside}
    diagram.vertices = [last.get(v, v) for v in diagram.vertices if v in last or v not in successors]
    diagram.outputs = [successors.get(output, output) for output in diagram.outputs]
    for vertex in diagram.vertices:
        vertex.redirect(successors)
    for vertex in last.values():
        vertex.edges = list(dict.fromkeys(vertex.edges))
    diagram.prune()


def _close(group: Group, members: list[Vertex], users: dict[Vertex, list[Vertex]], outputs: set[Vertex]) -> Vertex:
    """The one vertex that stands for a box. It shows the box's last result."""
    result, places = members[-1], {vertex: place for place, vertex in enumerate(members)}
    closed = Vertex(
        "operation", group.title, result.name, result.shape, result.dtype, result.value, result.gradient,
        any(vertex.tracked for vertex in members), group.parent, serial=result.serial, subject=group.subject,
    )  # fmt: skip
    edges, data, key = [], dict[Vertex, None](), []
    for vertex in members:
        key.append((vertex.key, *[(places.get(edge.source), edge.lag) for edge in vertex.edges]))
        closed.varying += vertex.varying
        closed.mark = closed.mark or vertex.mark
        if vertex in outputs and vertex.name and vertex is not result:
            closed.name = ", ".join(filter(None, (vertex.name, closed.name)))
        for edge in vertex.edges:
            source = edge.source
            if source in places:
                if edge.lag and not any(box.kind == "repeat" for box in path_of(vertex.group)[len(group.path) :]):
                    edges.append(edge)
            elif source.role != "constant" or source.name or source.title == "data":
                edges.append(edge)
            elif not source.shape:  # Constants that only this box uses are its own, such as an epsilon or a mask.
                closed.varying += source.varying
            elif not all(user in places or user.is_update for user in users[source]):
                edges.append(edge)
            elif _is_data(source, vertex, group):
                data[source] = None
    slots = _slots(group, members, [edge.source for edge in edges])
    closed.edges = [Edge(edge.source, slots.get(edge.source, ""), edge.lag, edge.note) for edge in edges]
    if slots:
        closed.edges.sort(key=lambda edge: int(edge.slot.split(",")[0] or len(edges) + len(group.operands)))
    if data:
        closed.edges.insert(0, Edge(_as_data(list(data), result)))
    closed.key, closed.settings = tuple(key), group.settings or _settings(group, members)
    if group.kind == "update":
        _as_update(closed)
    elif group.kind != "composite":
        closed.role, closed.title = "kernel" if group.kind == "kernel" else "module", heading(group)
        closed.notes = _summarize(members, group.kind)
    if group.kind == "part":
        closed.gradient = span(vertex.gradient for vertex in members)
    if group.kind == "kernel":
        closed.name, closed.shape, closed.dtype = "", None, ""
    return closed


def _as_update(closed: Vertex) -> None:
    """It reads every parameter and most values of the forward pass. Only the latest of those gets an edge."""
    computed = [edge for edge in closed.edges if not edge.source.is_leaf]
    closed.edges = [Edge(max(computed, key=lambda edge: edge.source.serial).source)] if computed else []
    closed.role, closed.shape, closed.dtype, closed.value, closed.name, closed.varying = "update", None, "", "", "", ()


def _slots(group: Group, members: list[Vertex], sources: list[Vertex]) -> dict[Vertex, str]:
    """Which operand each source is: as in the call if that is known, or else as in the one step that combines them."""
    signals = [source for source in dict.fromkeys(sources) if source.role not in STATE_ROLES and not source.is_update]
    if len(signals) < 2 or group.kind not in ("module", "composite"):
        return {}
    if all(source.serial in group.operands for source in signals):
        numbered = list(enumerate(group.operands, 1))
        return {x: ",".join(str(slot) for slot, serial in numbered if serial == x.serial) for x in signals}
    inside = set(members)
    for vertex in members:
        slots = {}
        for source, slot, _, _ in vertex.edges:
            while source in inside and len(source.inputs) == 1:
                source = source.inputs[0]
            slots[source] = slot
        if all(slots.get(source) for source in signals):
            return {source: slots[source] for source in signals}
    return {}


def _settings(group: Group, members: list[Vertex]) -> str:
    """A tensor's graph does not know how a function was called, so its settings are read off its steps."""
    if group.kind == "module":
        is_own = not type(group.subject).__module__.startswith("tinygrad_de.")
        return members[0].settings if is_own and len(members) == 1 else ""
    if group.kind != "composite" or group.operands:
        return ""
    if group.title.startswith("dropout"):
        masks = [x.facts.values for vertex in members for x in vertex.inputs if x.role == "constant" and x.shape]
        scale = statistics(masks[0]).high if masks and masks[0] is not None else 0
        return f"p={1 - 1 / scale:.3g}" if scale > 1 else ""
    for start in ("window=", "axis="):
        if found := {vertex.settings for vertex in members if vertex.settings.startswith(start)}:
            return (
                found.pop() if len(found) == 1 and not group.title.endswith((" backward", "_loss", "entropy")) else ""
            )
    return ""


def _is_data(constant: Vertex, user: Vertex, group: Group) -> bool:
    """Whether an unnamed constant is more likely the user's data than the box's own."""
    if user.title == NATIVE:
        return constant is user.inputs[0]
    if group.kind == "composite" and group.operands:
        return constant.serial in group.operands or user.title in ("matmul", "contract")
    looks_up = user.title == "gather" and user.inputs[0].is_leaf
    return user.title in ("matmul", "contract") or (not constant.title and (looks_up or not user.tracked))


def _as_data(constants: list[Vertex], result: Vertex) -> Vertex:
    """The data that a first layer gets. A graph of gradients holds only some form of it, such as its windows."""
    data = constants[0]
    data.name, data.title = ("random", "") if data.title == "random" else ("", "data")
    if len(constants) > 1 or len(data.shape or ()) > len(result.shape or ()):
        data.shape, data.dtype = None, ""
    return data


def _summarize(members: list[Vertex], kind: str) -> tuple[str, ...]:
    if kind != "kernel":
        titles = dict.fromkeys(vertex.title.rpartition(": ")[2] for vertex in members)
        return (", ".join(titles) if len(titles) <= _LISTED_OPERATIONS else f"{len(members)} operations",)
    parts: dict[str, Counter[str]] = {}
    for vertex in members:
        parts.setdefault(vertex.origin, Counter())[vertex.title] += 1
    lines = []
    for origin, part in parts.items():
        steps = ", ".join(f"{title} ×{count}" if count > 1 else title for title, count in part.items())
        lines.append(f"{steps} ({origin})" if origin else steps)
    if written := dict.fromkeys(vertex.name for vertex in members if vertex.name):
        lines.append(f"writes {', '.join(written)}")
    return tuple(piece for line in lines for piece in textwrap.wrap(line, _LINE_WIDTH, max_lines=4, placeholder=" …"))
