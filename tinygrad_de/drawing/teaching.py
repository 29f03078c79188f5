"""The chain rule on a small graph, edge by edge, with the numbers that the operations' own rules give."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.backends import device_of, move
from tinygrad_de.drawing.diagram import Diagram, Vertex
from tinygrad_de.drawing.facts import format_numbers, has_data
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.sweep import input_gradients
from tinygrad_de.engine.tensor import wrap
from tinygrad_de.nn.restoring import restoring

MOST_OPERATIONS, MOST_ELEMENTS = 100, 16
_LONGEST_ON_AN_EDGE = 40


class Term(NamedTuple):
    """What one edge sends back: `product` is the gradient of `vertex` times `slope`, and `total` the sum so far.

    `slope` has the source's shape if the operation works element by element, or has a single result. Otherwise it is
    the Jacobian, with a row for each element of the result.
    """

    vertex: Vertex
    position: int
    slope: np.ndarray
    is_jacobian: bool
    product: np.ndarray
    total: np.ndarray


class Lesson(NamedTuple):
    """The terms in the order of the backward pass, and the gradient that each vertex ends with."""

    terms: list[Term]
    gradients: dict[Vertex, np.ndarray]


def is_small(diagram: Diagram) -> bool:
    return sum(not vertex.is_leaf for vertex in diagram.vertices) <= MOST_OPERATIONS and all(
        vertex.shape is not None and 0 < math.prod(vertex.shape) <= MOST_ELEMENTS for vertex in diagram.vertices
    )


def can_teach(diagram: Diagram) -> bool:
    """Whether gradients reach the results, and the rules have the values that they need."""
    nodes = [vertex.facts.node for vertex in diagram.vertices if vertex.tracked and not vertex.is_leaf]
    has_values = all(isinstance(vertex.facts.values, np.ndarray) for vertex in diagram.vertices)
    return (
        has_values and bool(nodes) and all(node and all(map(has_data, (node.output, *node.values))) for node in nodes)
    )


def _send_back(node: Node, gradient: np.ndarray, needed: list[bool]) -> list[Any]:
    seed = wrap(move(np.asarray(gradient, node.output.dtype), device_of(node.output)))
    with using(recording=False), restoring():
        pieces = input_gradients(node, seed, needed)
    return [None if piece is None else np.asarray(piece.numpy()) for piece in pieces]


def teach(diagram: Diagram) -> Lesson:
    gradients: dict[Vertex, np.ndarray] = {}
    for output in diagram.outputs:
        if output.tracked:
            gradients[output] = np.asarray(gradients.get(output, 0) + np.ones(output.shape or ()))
    terms = []
    for vertex in reversed(diagram.vertices):
        if (node := vertex.facts.node) is None or vertex not in gradients:
            continue
        hidden = len(node.values) - len(vertex.edges)  # What a function with its own rule computes inside.
        needed = [False for _ in range(hidden)] + [source.tracked for source in vertex.inputs]
        gradient = gradients[vertex]
        rows = [_send_back(node, row.reshape(gradient.shape), needed)[hidden:] for row in np.eye(gradient.size)]
        for position, product in enumerate(_send_back(node, gradient, needed)[hidden:]):
            if product is None or not needed[hidden + position]:
                continue
            source, slope = vertex.edges[position].source, np.stack([row[position].ravel() for row in rows])
            is_diagonal = product.shape == gradient.shape and not slope[~np.eye(len(slope), dtype=bool)].any()
            if is_diagonal or gradient.size == 1:
                slope = (slope.diagonal() if is_diagonal else slope).reshape(product.shape)
            with np.errstate(all="ignore"):
                gradients[source] = np.asarray(gradients[source] + product if source in gradients else product)
            terms.append(
                Term(vertex, position, slope, gradient.size > 1 and not is_diagonal, product, gradients[source])
            )
    return Lesson(terms, gradients)


def show_derivatives(diagram: Diagram) -> None:
    """Write the lesson's numbers on the edges and into the vertices."""
    if not can_teach(diagram):
        raise ValueError(
            f"draw: derivatives=True needs a graph of at most {MOST_OPERATIONS} operations on at most {MOST_ELEMENTS} "
            "elements each, which requires a gradient, has no hooks and still has its values. Draw a smaller part, "
            "before backward(), or pass gradients=True"
        )
    lesson, products = teach(diagram), dict[Vertex, list[str]]()
    for vertex, position, slope, is_jacobian, product, _ in lesson.terms:
        factor = format_numbers(slope)
        if is_jacobian and len(factor) > _LONGEST_ON_AN_EDGE:
            factor = f"Jacobian {slope.shape}"
        arriving = format_numbers(lesson.gradients[vertex])
        note = f"{arriving} {'@' if is_jacobian else '×'} {factor} = {format_numbers(product)}"
        vertex.edges[position] = vertex.edges[position]._replace(note=note)
        products.setdefault(vertex.edges[position].source, []).append(format_numbers(product))
    for vertex in diagram.vertices:
        vertex.value, vertex.gradient = format_numbers(vertex.facts.values), None
        if vertex in lesson.gradients:
            terms = ["1"] if vertex in diagram.outputs else []
            terms += products.get(vertex, [])
            total = format_numbers(lesson.gradients[vertex])
            vertex.gradient_sum = (
                f"grad {' + '.join(terms).replace('+ -', '- ')} = {total}" if terms[1:] else f"grad {total}"
            )
    diagram.remarks += ("on an edge: the gradient at its head × the local derivative = what goes back",)
