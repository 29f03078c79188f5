"""Sharing a kernel's positions among threads, so that no two threads store to one address.

That needs no atomics, and sums come out in the same order on every run.
"""

import math
from typing import NamedTuple

from tinygrad_de.compiler.plan import Kernel
from tinygrad_de.ops import Shape

ENOUGH_THREADS = 1 << 16
"""About as many as keep a large GPU busy."""
_OWNER_COUNTS = (251, 31, 7, 1)  # Primes, so that rows at any stride spread over them.
_LAUNCH = 64.0
_UNCOALESCED = 8


class Line(NamedTuple):
    """Axes whose stores overlap, as those of sliding windows do. Each of the `size` places has its own thread.

    The place is the sum of position * step over `steps`. The thread loops over all but the first of these axes, and
    solves for that one. An axis that overlaps with no other is a line by itself.
    """

    size: int
    stride: int
    steps: dict[int, int]


class Mapping(NamedTuple):
    """A thread takes one place on each of `lines`, the last fastest, and loops over the `serial` axes.

    Where data chooses the row to store to, `owners` threads take the same loop, and each stores only to its own rows.
    """

    lines: list[Line]
    serial: Shape
    owners: int

    @property
    def threads(self) -> int:
        return self.owners * math.prod(line.size for line in self.lines)


def mapping_of(kernel: Kernel) -> Mapping:
    sizes, last = kernel.sizes, kernel.instructions[-1]
    strides = kernel.operands[last.operand][1]
    free = range(len(sizes) - kernel.reduced)
    lines = [Line(sizes[axis], abs(strides[axis]), {axis: 1}) for axis in free if axis not in kernel.colliding]
    if not kernel.colliding:
        return Mapping(lines, (), 1)
    serial = tuple(sorted(kernel.colliding))
    if len(last.inputs) > 1:
        room = min(math.prod(sizes[axis] for axis in serial), ENOUGH_THREADS // Mapping(lines, (), 1).threads)
        return Mapping(lines, serial, next(count for count in _OWNER_COUNTS if count <= max(room, 1)))
    lines = sorted(lines + _overlapping(serial, sizes, strides), key=lambda line: -line.stride)
    return Mapping(lines, tuple(axis for line in lines for axis in list(line.steps)[1:]), 1)


def _overlapping(axes: Shape, sizes: Shape, strides: Shape) -> list[Line]:
    """Group the axes so that one step along any line goes beyond all that the lines inside it reach."""

    def reach(group: list[int]) -> int:
        return sum((sizes[axis] - 1) * strides[axis] for axis in group)

    def unit(group: list[int]) -> int:
        return math.gcd(*[strides[axis] for axis in group])

    groups: list[list[int]] = []
    for axis in sorted(axes, key=lambda axis: strides[axis]):
        group = [axis]
        while groups and unit(group) <= sum(map(reach, groups)):
            group += groups.pop()
        groups.append(sorted(group, key=lambda axis: -sizes[axis]))
    return [Line(reach(g) // unit(g) + 1, unit(g), {axis: strides[axis] // unit(g) for axis in g}) for g in groups]


def estimate(kernel: Kernel) -> float:
    """A rough time, in memory accesses by one thread. It only ranks the layouts that lowering tries."""
    mapping = mapping_of(kernel)
    fastest = next(iter(mapping.lines[-1].steps)) if mapping.lines else None
    accesses = sum(1 if fastest is None or abs(s[fastest]) <= 1 else _UNCOALESCED for _, s in kernel.operands)
    return _LAUNCH + accesses * math.prod(kernel.sizes) / ENOUGH_THREADS
