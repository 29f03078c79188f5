"""Rolling up: a run of equal steps becomes one step, with edges back to its start."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tinygrad_de.drawing.diagram import Diagram, Edge, Group, Vertex, edge_from, enclose, from_to, path_of, span
from tinygrad_de.drawing.runs import Leeway, RunFinder

CROWDED = 120
"""Past this many vertices, steps are also rolled up if their weights or sizes differ."""


def roll_up(diagram: Diagram, crowded: int = CROWDED) -> None:
    for leeway in Leeway:
        if leeway is Leeway.INPUTS or len(diagram.vertices) > crowded:
            _Roller(diagram, leeway).roll()


def loop_box(steps: list[list[Vertex]], parent: Group | None) -> Group:
    same_sizes = all(a.shape == b.shape for step in steps for a, b in zip(step, steps[0]))
    return Group(
        parent, "repeat", f"repeated {len(steps)} times" if same_sizes else f"{len(steps)} steps, sizes differ"
    )


class _Roller:
    def __init__(self, diagram: Diagram, leeway: Leeway) -> None:
        self.diagram, self.finder = diagram, RunFinder(diagram, leeway)
        # For each edge of a vertex that stands for others, what it is in all their steps.
        self.columns: dict[Vertex, list[dict[Edge, None]]] = {}
        # Each loop that a vertex is in, the number of its step there, and how many steps there are.
        self.numbers: dict[Vertex, list[tuple[Group, int, int]]] = {}
        self.members: dict[Group, set[Vertex]] = {}

    def roll(self) -> None:
        diagram, merged = self.diagram, self.finder.merged
        self._search([vertex for vertex in diagram.vertices if not vertex.is_leaf], None)
        if merged:
            diagram.vertices = [vertex for vertex in diagram.vertices if vertex not in merged]
            diagram.outputs = list(map(self.finder.find, diagram.outputs))
            for vertex in diagram.vertices:
                vertex.edges = self._edges(vertex)

    def _search(self, vertices: list[Vertex], box: Group | None) -> None:
        """Roll up the runs in a box, and then look inside what remains."""
        for steps, inner in self.finder.runs(vertices, box):
            self._search(steps[0], inner or self._merge(steps, box))

    def _columns(self, vertex: Vertex) -> list[dict[Edge, None]]:
        return self.columns.get(vertex) or [{edge: None} for edge in vertex.edges]

    def _merge(self, steps: list[list[Vertex]], box: Group | None) -> Group:
        """Let the first step stand for all, inside a new box."""
        repeat = loop_box(steps, box)
        where = {vertex: (number, first) for number, step in enumerate(steps) for vertex, first in zip(step, steps[0])}
        for twins in zip(*steps):
            columns: list[dict[Edge, None]] = [{} for _ in range(max(len(vertex.edges) for vertex in twins))]
            leaves: dict[Hashable, dict[Vertex, None]] = {}
            fed_back = {position for position, edge in enumerate(twins[-1].edges) if edge.source in where}
            for number, vertex in enumerate(twins):
                for position, column in enumerate(self.columns.get(vertex) or zip(vertex.edges)):
                    for edge in column:
                        source = edge.source
                        if source in where:
                            step, first = where[source]
                            edge = edge_from((first, edge.slot, edge.lag or number - step, edge.note))
                        elif source.is_leaf and position not in fed_back:
                            sizes = None if self.finder.leeway is Leeway.SIZES else source.shape
                            leaves.setdefault((position, source.role, sizes), {})[self.finder.find(source)] = None
                        columns[position][edge] = None
            self.columns[twins[0]] = columns
            for alike in leaves.values():
                self._unite(list(dict.fromkeys(map(self.finder.find, alike))), repeat)
        for twins in zip(*steps):
            self._unite(twins, repeat)
        depth = len(path_of(box))
        paths = [
            (path_of(first.group)[depth:], path_of(last.group)[depth:]) for first, last in zip(steps[0], steps[-1])
        ]
        copies = enclose(steps[0], repeat)
        for firsts, lasts in paths:
            for old, final in zip(firsts, lasts):
                copies[old].name = from_to(old.name, final.name)
        self.members[repeat] = set(steps[0])
        return repeat

    def _unite(self, twins: Sequence[Vertex], repeat: Group) -> None:
        if len(twins) == 1:
            return
        first, last = twins[0], twins[-1]
        names, _, title = first.title.rpartition(": ")
        first.title = ": ".join(filter(None, (from_to(names, last.title.rpartition(": ")[0]), title)))
        first.name = from_to(first.name, last.name)
        values, varies = [vertex.value for vertex in twins], len({vertex.varying for vertex in twins}) > 1
        first.value = _sequence(values) if first.is_leaf else from_to(first.value, last.value)
        first.settings = _sequence([vertex.settings for vertex in twins])
        if len({vertex.shape for vertex in twins}) > 1:
            axes = [(min(sizes), max(sizes)) for sizes in zip(*[vertex.shape or () for vertex in twins])]
            ranges = [str(low) if low == high else f"{low}…{high}" for low, high in axes]
            first.sizes = f"({', '.join(ranges)}{',' if len(ranges) == 1 else ''})"
        elif varies and not first.is_leaf and "…" not in first.settings and "constants vary" not in first.notes:
            first.notes += ("constants vary",) if twins[1].varying != last.varying else ()
        first.gradient = span(vertex.gradient for vertex in twins)
        first.tracked = last.tracked
        marked = next((vertex for vertex in twins if vertex.mark), first)
        first.mark, first.facts = marked.mark, marked.facts
        for number, vertex in enumerate(twins if not first.is_number else ()):
            self.numbers.setdefault(vertex, []).append((repeat, number, len(twins)))
        self.finder.merged.update(dict.fromkeys(twins[1:], first))

    def _edges(self, vertex: Vertex) -> list[Edge]:
        """The edges between the vertices that remain. Those from earlier steps come last."""
        find, columns = self.finder.find, self._columns(vertex)
        steps_of: dict[Vertex, set[Vertex]] = {}
        for edge in (edge for column in columns for edge in column):
            steps_of.setdefault(find(edge.source), set()).add(edge.source)
        bundles: dict[Hashable, list[Edge]] = {}
        for position, column in enumerate(columns):
            for edge in column:
                source = find(edge.source)
                # The many inputs of a stack become one edge. So do those of a closed box, which has each only once.
                is_bundled = len(steps_of[source]) > 2 or not (vertex.role == "operation" and vertex.key)
                is_bundled = is_bundled and (len(columns) > 2 or vertex.role != "operation")
                bundles.setdefault((source, edge.lag, None if is_bundled else position), []).append(edge)
        edges = []
        for bundle in bundles.values():
            source, slot, lag, note = bundle[0]
            notes = [note, *self._which_steps(vertex, [edge.source for edge in bundle])]
            edges.append(Edge(find(source), slot, lag, ", ".join(dict.fromkeys(filter(None, notes)))))
        return sorted(edges, key=lambda edge: edge.lag > 0)

    def _which_steps(self, user: Vertex, sources: list[Vertex]) -> list[str]:
        """For each loop that an edge leaves, from which of its steps. The last goes without saying."""
        used: dict[tuple[Group, int], dict[int, None]] = {}
        for start in sources:
            source: Vertex | None = start
            seen = set()
            while source is not None:
                for loop, number, count in self.numbers.get(source, ()):
                    if loop not in seen and user not in self.members[loop]:
                        used.setdefault((loop, count), {})[number] = None
                    seen.add(loop)
                source = self.finder.merged.get(source)
        notes = []
        for (_, count), found in used.items():
            numbers = list(found)
            if len(numbers) == count:
                notes.append("all steps" if numbers[0] < numbers[-1] else "all steps, reversed")
            elif len(numbers) > 1:
                notes.append(f"steps {_sequence([str(number + 1) for number in numbers])}")
            elif numbers != [count - 1] or sources[0].is_leaf:
                notes.append(f"step {numbers[0] + 1}")
        return notes


def _sequence(texts: list[str]) -> str:
    if len(set(texts)) == 1:
        return texts[0]
    return ", ".join(texts) if len(texts) <= 3 else f"{texts[0]}, {texts[1]} … {texts[-1]}"
