"""The tile of registers in which a contraction adds: the shape that keeps the multiply-add units busiest."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tinygrad_de.ops import Shape

_LATENCY = 8  # Independent sums that keep the multiply-add units busy.


class TileAxis(NamedTuple):
    """How many registers lie along it, which factors vary along it, and how many of those have clashing rows."""

    registers: int
    in_left: bool
    in_right: bool
    clashing: int


def clashes(stride: int) -> bool:
    """Rows that lie a multiple of 4 KB apart compete for one set of the cache."""
    return stride > 0 and stride % 1024 == 0


def _loads(axes: Sequence[TileAxis], shape: Sequence[int]) -> tuple[int, int]:
    left = right = 1
    for axis, n in zip(axes, shape):
        left, right = left * n if axis.in_left else left, right * n if axis.in_right else right
    return left, right


@functools.lru_cache(maxsize=4096)
def best_tile(
    axes: tuple[TileAxis, ...], vectors: tuple[bool, ...], largest: int, registers: int
) -> tuple[Shape, float]:
    """Its shape, and the cycles for each multiply-add. `vectors` says which factors are loaded as vectors."""

    def fits(shape: Shape) -> bool:
        loads, sums = _loads(axes, shape), math.prod(shape)
        held = min(loads) if max(loads) < sums else 1
        scalars_held = held > 1 and not vectors[loads.index(held)]  # LLVM then needs one register more.
        return sums <= largest and sums + held + (2 if scalars_held else 1) <= registers

    @functools.cache
    def pace(shape: Shape) -> float:
        loads = _loads(axes, shape)
        cache_traffic = sum([n * (0.15 if vector else 0.05) for n, vector in zip(loads, vectors)])
        return max(math.prod(shape), sum(loads), _LATENCY) / 2 + cache_traffic + 0.3

    def cycles(shape: Shape) -> float:
        """For all tiles, the short ones at the edges included."""
        kinds: list[tuple[int, Shape]] = [(1, ())]
        drawbacks = 0
        for axis, n in zip(axes, shape):
            full, rest = divmod(axis.registers, n)
            parts = [(full, n), (1, rest)] if rest else [(full, n)]
            kinds = [(times * more, (*earlier, size)) for times, earlier in kinds for more, size in parts]
            drawbacks += (rest > 0) + (axis.clashing if n > 2 else 0)  # Each kind of edge is more code to compile.
        return sum([times * pace(kind) for times, kind in kinds]) * (1 + 0.02 * drawbacks)

    shapes = [x for x in itertools.product(*[range(1, min(axis.registers, 12) + 1) for axis in axes]) if fits(x)]
    fullest = max(map(math.prod, shapes))
    best = min((shape for shape in shapes if 2 * math.prod(shape) >= fullest), key=cycles)
    return best, cycles(best) / math.prod(axis.registers for axis in axes)
