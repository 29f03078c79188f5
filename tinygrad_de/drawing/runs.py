"""Finding runs of steps that do the same thing to the results of earlier steps, such as those of an unrolled RNN."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Iterator
from enum import IntEnum
from typing import NamedTuple

from tinygrad_de.drawing.diagram import Diagram, Edge, Group, Vertex, contents, path_of

_FEWEST_STEPS = 4
_FEWEST_VERTICES = 8
"""Shorter runs read better as they are. Steps that do not feed each other need to be this many."""
_PERIODS_TRIED = 64


class Leeway(IntEnum):
    """How the steps of a run may differ. Their operations, settings, wiring and being frozen never do."""

    INPUTS = 0
    """Only in the data that they are given, and in constants or positions that steadily rise or fall."""
    WEIGHTS = 1
    """Also in their weights, their names and any constants."""
    SIZES = 2


class Run(NamedTuple):
    """The vertices of each step. If `box` is set this is no run, but a box to be searched."""

    steps: list[list[Vertex]]
    box: Group | None = None


class RunFinder:
    """Searches one diagram.

    Attributes:
        merged: For each vertex in a later step of a run that was found, its twin in the first. The caller fills it.
    """

    def __init__(self, diagram: Diagram, leeway: Leeway) -> None:
        self.leeway = leeway
        self.merged: dict[Vertex, Vertex] = {}
        self.order = {vertex: place for place, vertex in enumerate(diagram.vertices)}
        self._tokens: dict[Hashable, int] = {}

    def find(self, vertex: Vertex) -> Vertex:
        while vertex in self.merged:
            vertex = self.merged[vertex]
        return vertex

    def _look(self, vertex: Vertex, depth: int, names: dict[Group | None, Hashable]) -> Hashable:
        boxes = path_of(vertex.group)[depth:]
        weights = _weights(vertex)
        settings = "" if "[" in vertex.settings else vertex.settings  # A slice's hold its start, which may move.
        is_cut_off = not vertex.tracked and any(edge.source.tracked for edge in vertex.edges)  # As by no_grad.
        same = vertex.key, is_cut_off, vertex.dtype, settings
        if self.leeway is Leeway.INPUTS:
            if vertex.group not in names:
                names[vertex.group] = tuple([(box.name, box.title, box.settings) for box in boxes])
            return same, vertex.title, vertex.name, vertex.shape, names[vertex.group], *weights
        has_sizes = self.leeway is Leeway.WEIGHTS
        return (
            *same,
            vertex.title.rpartition(": ")[2],
            *[(box.title, box.settings) for box in boxes],
            *[weight.tracked for weight in weights],
            *[x.shape if has_sizes else len(x.shape or ()) for x in (vertex, *weights)],
        )

    def runs(self, vertices: list[Vertex], box: Group | None) -> Iterator[Run]:
        """The runs among `vertices`, which are all those in `box`, and the boxes between them."""
        depth, parts = len(path_of(box)), contents(vertices, box)
        items, tokens, places = list(parts.values()), [], dict[int, list[int]]()
        names: dict[Group | None, Hashable] = {}
        for place, inside in enumerate(items):
            look = tuple([self._look(vertex, depth, names) for vertex in inside])
            tokens.append(self._tokens.setdefault(look, len(self._tokens)))
            places.setdefault(tokens[-1], []).append(place)
        start, keys = 0, list(parts)
        while start < len(items):
            later = places[tokens[start]]
            first = bisect_right(later, start)
            for place in later[first : first + _PERIODS_TRIED]:
                if steps := self._run(items, tokens, start, place - start):
                    yield Run(steps)
                    start += len(steps) * (place - start)
                    break
            else:
                if isinstance(inner := keys[start], Group) and len(items[start]) >= _FEWEST_STEPS:
                    yield Run([items[start]], inner)
                start += 1

    def _run(self, items: list[list[Vertex]], tokens: list[int], start: int, period: int) -> list[list[Vertex]]:
        """The vertices of each step of the run with this start and period, if it is worth rolling up."""
        end = start + period * _FEWEST_STEPS
        if end > len(tokens) or tokens[start + period - 1] != tokens[end - 1]:  # The quick test settles most cases.
            return []
        if tokens[start : end - period] != tokens[start + period : end]:
            return []
        steps: list[list[Vertex]] = []
        where: dict[Vertex, tuple[int, int]] = {}
        while tokens[(at := start + len(steps) * period) : at + period] == tokens[start : start + period]:
            step = [vertex for item in items[at : at + period] for vertex in item]
            where.update({vertex: (len(steps), place) for place, vertex in enumerate(step)})
            steps.append(step)
            if len(steps) == _FEWEST_STEPS:  # By now, a step reaches back as far as any will.
                patterns = [_Pattern(self, where, len(steps) - 1, vertex) for vertex in step]
                if not all(all(map(_Pattern.admits, patterns, earlier)) for earlier in steps):
                    return []
            elif len(steps) > _FEWEST_STEPS and not all(map(_Pattern.admits, patterns, step)):
                steps.pop()
                break
        is_chained = any(link and link[0] for pattern in patterns for link in pattern.links)
        return steps if len(steps) * (len(steps[0]) if is_chained else 1) >= _FEWEST_VERTICES else []


class _Pattern:
    """How one vertex of a step is wired. It is shown that vertex's twins in turn, from the first step on.

    Attributes:
        links: For each edge, how many steps back its source lies and its place there, or None if it is outside.
    """

    def __init__(self, finder: RunFinder, where: dict[Vertex, tuple[int, int]], number: int, model: Vertex) -> None:
        self._finder, self._where, self._model = finder, where, model
        self.links = self._links(model, number)
        self._steps = 0
        self._outside: list[list[Vertex]] = [[] for _ in model.edges]
        self._seen: set[tuple[int, Vertex]] = set()
        self._last: dict[int, tuple[tuple[float, ...], int | None]] = {}

    def _links(self, vertex: Vertex, number: int) -> list[tuple[int, int] | None]:
        links: list[tuple[int, int] | None] = []
        for edge in vertex.edges:
            place = self._where.get(edge[0])
            links.append(place and (number - place[0], place[1]))
        return links

    def admits(self, vertex: Vertex) -> bool:
        number, self._steps = self._steps, self._steps + 1
        links, expected = self._links(vertex, number), self.links
        if number < _FEWEST_STEPS:  # The first steps cannot reach back as far as the others.
            expected = [link if link and link[0] <= number else None for link in self.links]
        is_start = expected != self.links
        if len(links) != len(expected):  # A cell that is given no state makes its own, and has fewer edges.
            is_first_call = is_start and number == 0 and vertex.role == "module"
            return is_first_call and _inside(links) == _inside(expected) and _weights(vertex) == _weights(self._model)
        if number and vertex.tracked != self._model.tracked:  # A first state need not require a gradient.
            return False
        if links != expected or not (is_start or self._is_steady(-1, vertex.varying)):
            return False
        for position, (edge, model) in enumerate(zip(vertex.edges, self._model.edges)):
            if edge[1:] != model[1:] and not is_start:
                return False
            if self.links[position] is None and not self._admits_outside(position, edge):
                return False
        return True

    def _admits_outside(self, position: int, edge: Edge) -> bool:
        """An input from outside is the same in each step, or a new leaf, or the next step of an earlier run."""
        source, earlier = edge.source, self._outside[position]
        earlier.append(source)
        is_new = (position, source) not in self._seen
        self._seen.add((position, source))
        first, finder = earlier[0], self._finder
        if source.is_number and first.is_number:
            return self._is_steady(position, source.varying)
        if len(earlier) == 1 or earlier[1] is first:
            return source is first
        if not is_new:
            return False
        if first.is_leaf:
            sizes = source.shape == first.shape or finder.leeway is Leeway.SIZES or None in (source.shape, first.shape)
            return sizes and (source.role, source.tracked) == (first.role, first.tracked)
        rising = [finder.order[a] < finder.order[b] for a, b in (earlier[:2], earlier[-2:])]
        return finder.find(source) is finder.find(first) and rising[0] == rising[1]

    def _is_steady(self, position: int, numbers: tuple[float, ...]) -> bool:
        """Whether numbers stay as they are from step to step, or keep rising, or keep falling."""
        if self._finder.leeway is not Leeway.INPUTS:
            return True
        last, trend = self._last.get(position, (None, None))
        change = None if last is None else (numbers > last) - (numbers < last)
        self._last[position] = numbers, change
        return trend in (None, change)


def _inside(links: list[tuple[int, int] | None]) -> list[tuple[int, int]]:
    return [link for link in links if link]


def _weights(vertex: Vertex) -> list[Vertex]:
    return [edge.source for edge in vertex.edges if edge.source.role == "parameter"]
