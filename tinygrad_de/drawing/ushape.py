"""Recognising an encoder and a decoder that are joined at several sizes, as in a U-Net."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad_de.drawing.diagram import Diagram, Vertex, common_box, path_of

_SHORTEST_SKIP = 2


class U(NamedTuple):
    """The last vertex on the way down, the vertices on the way up, and the ends of each edge between the arms."""

    bottom: Vertex
    rising: set[Vertex]
    skips: set[tuple[Vertex, Vertex]]


def find_u(diagram: Diagram) -> U | None:
    """A U has two or more long edges, each inside the one before, and each with another shape."""
    ranks = diagram.ranks()
    if any(edge.lag for vertex in diagram.vertices for edge in vertex.edges):
        return None
    users = diagram.users()
    long = [
        (source, vertex)
        for vertex in diagram.vertices
        for source in vertex.inputs
        if not source.is_leaf
        and ranks[vertex] - ranks[source] >= _SHORTEST_SKIP
        and (vertex.role == "module" or vertex.title in ("add", "concatenate"))
        and ranks[vertex] == max(ranks[user] for user in users[source])
    ]
    nested = sorted(long, key=lambda pair: ranks[pair[0]] - ranks[pair[1]])[:1]
    for source, user in sorted(long, key=lambda pair: ranks[pair[0]]):
        outer_source, outer_user = nested[-1]
        is_inside = ranks[outer_source] < ranks[source] and ranks[user] < ranks[outer_user]
        if (
            is_inside
            and source.shape != outer_source.shape
            and len(source.shape or ()) == len(outer_source.shape or ())
        ):
            # Of several that lie side by side, the longest is the skip, and the others are residual blocks.
            rivals = [(a, b) for a, b in long if ranks[outer_source] < ranks[a] and ranks[b] < ranks[outer_user]]
            if ranks[user] - ranks[source] == max(
                ranks[b] - ranks[a] for a, b in rivals if a.shape != outer_source.shape
            ):
                nested.append((source, user))
    if len(nested) < 2 or 2 * (ranks[nested[0][1]] - ranks[nested[0][0]]) < max(ranks.values()):
        return None
    first, last = (ranks[end] for end in nested[-1])

    def cost(pair: tuple[Vertex, Vertex]) -> tuple[int, float]:
        return len(path_of(common_box(pair))), abs(ranks[pair[1]] - (first + last + 1) / 2)

    steps = [(x, vertex) for vertex in diagram.vertices for x in vertex.inputs if ranks[vertex] == ranks[x] + 1]
    bottom = min([(x, vertex) for x, vertex in steps if first <= ranks[x] < last], key=cost)[0]
    rising = {vertex for vertex in diagram.vertices if ranks[vertex] > ranks[bottom]}
    rising |= {leaf for leaf in diagram.vertices if leaf.is_leaf and users[leaf] and rising.issuperset(users[leaf])}
    across = {(a, b) for a, b in long if a not in rising and b in rising and ranks[a] <= first and ranks[b] >= last}
    return U(bottom, rising, across)
