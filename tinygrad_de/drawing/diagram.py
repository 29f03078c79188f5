"""The neutral graph behind `draw`. Every source is converted to it, and every output is made from it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

from tinygrad_de.drawing.facts import Facts, format_numbers
from tinygrad_de.ops import Shape

LEAF_ROLES = ("input", "variable", "parameter", "buffer", "constant")
STATE_ROLES = ("parameter", "buffer")
NATIVE = "native code"
"""The title of a large eager layer, which is one step of its graph."""
VANISHING, EXPLODING = 1e-6, 1e3
"""A gradient stands out if its root mean square is below the first or above the second."""


class Sizes(NamedTuple):
    """The least and the greatest root mean square among some gradients. One that is not finite counts as infinite.

    `number` is the gradient itself, if there is one and it has one element.
    """

    low: float
    high: float
    number: float | None = None


@dataclass(eq=False)
class Group:
    """A box around vertices.

    Attributes:
        kind: One call of a "module" or a "composite"; an "update", which is a backward pass or an optimizer's step;
            a compiled "kernel"; a "repeat", in which one step stands for a loop; all the "steps" of a loop; or a "part"
            of a long box.
        title: The module's class, or the composite's name.
        name: The module's path in its model, if it has one.
        subject: The module itself.
        operands: The `serial` of each tensor that the call was given, if that is known.
    """

    parent: Group | None
    kind: str
    title: str
    name: str = ""
    subject: object = None
    settings: str = ""
    operands: tuple[int, ...] = ()
    path: tuple[Group, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.path = (*path_of(self.parent), self)


def path_of(group: Group | None) -> tuple[Group, ...]:
    """The boxes from the outermost to `group`."""
    return () if group is None else group.path


class Edge(NamedTuple):
    """One input of a vertex.

    Attributes:
        slot: Which operand it is, as in "2", if the order matters.
        lag: Inside a "repeat", how many steps earlier the source was computed.
        note: What stands beside the edge, such as "all steps".
    """

    source: Vertex
    slot: str = ""
    lag: int = 0
    note: str = ""


edge_from = functools.partial(tuple.__new__, Edge)
"""An edge from a tuple of all its fields, in a third of the time. An unrolled loop has tens of thousands."""


@dataclass(eq=False, slots=True)
class Vertex:
    """A value: one of `LEAF_ROLES`, or the result of an "operation", or of a closed "module", "kernel" or "update".

    Attributes:
        title: What computes it.
        name: What the user calls it.
        value: The number, if it is a single one.
        rows: The parameters and buffers that are listed inside this vertex.
        notes: Further lines of text.
        mark: Why it is highlighted.
        tie: The number of the colour that a tied parameter has.
        origin: In a kernel, the layer or composite that the step comes from.
        settings: Its stride, axis and the like, as they are shown.
        key: Equal for vertices that do the same thing, apart from sizes and `varying`.
        varying: The numbers that may change from one step of a loop to the next: a slice's start, a constant.
        sizes: In place of the shape, if the steps that it stands for have several.
        serial: Its place in the order of computation, which copies keep.
        subject: The module, if it is a closed one.
        gradient_sum: In place of `gradient`, the sum that the chain rule makes.
    """

    role: str
    title: str = ""
    name: str = ""
    shape: Shape | None = None
    dtype: str = ""
    value: str = ""
    gradient: Sizes | None = None
    tracked: bool = False
    group: Group | None = None
    edges: list[Edge] = field(default_factory=list)
    rows: tuple[Vertex, ...] = ()
    notes: tuple[str, ...] = ()
    mark: str = ""
    tie: int | None = None
    origin: str = ""
    settings: str = ""
    key: Hashable = None
    varying: tuple[float, ...] = ()
    sizes: str = ""
    serial: int = -1
    subject: object = None
    gradient_sum: str = ""
    facts: Facts = field(default_factory=Facts)

    @property
    def is_leaf(self) -> bool:
        return self.role in LEAF_ROLES

    @property
    def is_number(self) -> bool:
        """Whether it is a constant such as the 2 of `x * 2`."""
        return self.role == "constant" and self.shape == () and not self.name

    @property
    def is_backward(self) -> bool:
        """Whether a derivative rule computes it."""
        return self.title.endswith(" backward") or (self.group is not None and self.group.title.endswith(" backward"))

    @property
    def is_update(self) -> bool:
        """Whether it is a backward pass or an optimizer's step, or lies in one."""
        return self.role == "update" or (self.group is not None and self.group.path[0].kind == "update")

    @property
    def inputs(self) -> list[Vertex]:
        """The sources, without those from earlier steps of a loop."""
        return [edge.source for edge in self.edges if not edge.lag]

    def redirect(self, successors: dict[Vertex, Vertex]) -> None:
        """Make every edge that starts at a key of `successors` start at its value."""
        edges = []
        for edge in self.edges:
            source, slot, lag, note = edge
            edges.append(edge_from((successors[source], slot, lag, note)) if source in successors else edge)
        self.edges = edges


_FIELDS = operator.attrgetter(*[item.name for item in fields(Vertex)])  # Several times faster than copy.copy.


@dataclass
class Diagram:
    """Vertices in the order of computation.

    Attributes:
        outputs: The results, and after them what optimizers write.
        title: What is drawn, where that is not a plain forward pass.
        remarks: Facts about all the vertices.
    """

    vertices: list[Vertex]
    outputs: list[Vertex]
    title: str = ""
    remarks: tuple[str, ...] = ()

    def copy(self) -> Diagram:
        copies = {vertex: Vertex(*_FIELDS(vertex)) for vertex in self.vertices}
        for vertex in copies.values():
            vertex.redirect(copies)
        return replace(self, vertices=list(copies.values()), outputs=[copies[output] for output in self.outputs])

    def results(self) -> set[Vertex]:
        return {output for output in self.outputs if not output.is_update}

    def boxes(self) -> set[Group]:
        return {box for inner in {vertex.group for vertex in self.vertices} for box in path_of(inner)}

    def users(self) -> dict[Vertex, list[Vertex]]:
        users: dict[Vertex, list[Vertex]] = {vertex: [] for vertex in self.vertices}
        for vertex in self.vertices:
            for edge in vertex.edges:
                found = users[edge.source]
                if not found or found[-1] is not vertex:
                    found.append(vertex)
        return users

    def prune(self) -> None:
        """Leave out what no output depends on."""
        reached, waiting = set(self.outputs), list(self.outputs)
        for vertex in waiting:
            for edge in vertex.edges:
                if (source := edge[0]) not in reached:
                    reached.add(source)
                    waiting.append(source)
        self.vertices = [vertex for vertex in self.vertices if vertex in reached]

    def ranks(self) -> dict[Vertex, int]:
        """For each vertex, the length of the longest path to it."""
        ranks: dict[Vertex, int] = {}
        for vertex in self.vertices:
            ranks[vertex] = max([ranks.get(source, 0) + 1 for source in vertex.inputs], default=0)
        return ranks


def contents(vertices: Iterable[Vertex], box: Group | None) -> dict[Group | Vertex, list[Vertex]]:
    """The boxes and vertices that lie directly in `box`, each with its share of `vertices`."""
    depth, parts = len(path_of(box)), dict[Group | Vertex, list[Vertex]]()
    for vertex in vertices:
        parts.setdefault(vertex if vertex.group is box else path_of(vertex.group)[depth], []).append(vertex)
    return parts


def enclose(vertices: Iterable[Vertex], box: Group) -> dict[Group | None, Group]:
    """Move vertices, with their boxes, from a new box's parent into it. Returns the copy that replaces each box."""
    copies: dict[Group | None, Group] = {box.parent: box}
    for vertex in vertices:
        for old in path_of(vertex.group)[len(box.path) - 1 :] if vertex.group not in copies else ():
            if old not in copies:
                copies[old] = replace(old, parent=copies[old.parent])
        vertex.group = copies[vertex.group]
    return copies


def common_box(vertices: Iterable[Vertex]) -> Group | None:
    """The innermost box that holds them all."""
    paths = map(path_of, {vertex.group for vertex in vertices})
    common = [boxes[0] for boxes in zip(*paths) if len(set(boxes)) == 1]
    return common[-1] if common else None


def span(gradients: Iterable[Sizes | None]) -> Sizes | None:
    """The range that covers all the given ones."""
    known = [sizes for sizes in gradients if sizes is not None]
    return Sizes(min(sizes.low for sizes in known), max(sizes.high for sizes in known)) if known else None


def verdict(sizes: Sizes | None) -> str:
    """The word for a gradient that stands out: "exploding", "vanishing" or none."""
    if sizes is None:
        return ""
    return "exploding" if sizes.high > EXPLODING else "vanishing" if sizes.low < VANISHING else ""


def describe_gradient(sizes: Sizes) -> str:
    if sizes.number is not None:
        return f"grad {format_numbers(sizes.number)}"
    low, high = (f"{size:.2g}" if math.isfinite(size) else "not finite" for size in sizes[:2])
    return f"|grad| {low}" if low == high else f"|grad| {low} to {high}"


def describe_value(vertex: Vertex) -> str:
    """A single number's value, or else the shape, with the dtype unless that is float32."""
    if vertex.value and not vertex.shape:
        return vertex.value if vertex.role == "constant" and not vertex.name else f"= {vertex.value}"
    shape = "" if vertex.shape is None else vertex.sizes or str(vertex.shape)
    dtype = "" if vertex.dtype == "float32" else vertex.dtype
    return " ".join(filter(None, (shape, dtype, vertex.value and f"= {vertex.value}")))


def describe_edge(edge: Edge) -> str:
    return ", ".join(filter(None, (f"{edge.lag} steps back" if edge.lag > 1 else "", edge.note)))


def heading(item: Vertex | Group) -> str:
    """The name and the title, as in "encoder: Linear"."""
    return ": ".join(filter(None, (item.name, item.title)))


def from_to(first: str, last: str) -> str:
    """The range of some names: "blocks.0…11.norm" if they differ only in a number after their start."""
    a, b = first.split("."), last.split(".")
    places = [place for place, (x, y) in enumerate(zip(a, b)) if x != y]
    if (
        len(a) == len(b)
        and len(places) == 1
        and places[0]
        and a[places[0]].isdigit()
        and not a[0].lstrip("-").isdigit()
    ):
        a[places[0]] += f"…{b[places[0]]}"
        return ".".join(a)
    return first if first == last else f"{first} … {last}".strip()
