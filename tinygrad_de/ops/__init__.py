"""The primitives, a file to a family. They trust their inputs: the functions that apply them do the checking."""

from tinygrad_de.ops import contraction, elementwise, indexing, linalg, movement, reduction, sorting
from tinygrad_de.ops.primitive import PRIMITIVES, DType, Primitive, Shape, Spec

__all__ = [
    "PRIMITIVES",
    "DType",
    "Primitive",
    "Shape",
    "Spec",
    "contraction",
    "elementwise",
    "indexing",
    "linalg",
    "movement",
    "reduction",
    "sorting",
]
