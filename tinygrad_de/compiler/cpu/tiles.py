"""The tile of registers in which a contraction adds: the shape that keeps the multiply-add units busiest."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tinygrad_de.ops import Shape

_LATENCY = 8  # Independent sums that keep the multiply-add units busy.
_LONGEST = 12


class TileAxis(NamedTuple):
    """How many registers lie along it, which factors vary along it, and how many of those have clashing rows.

    The tile may take at most `longest` of those registers.
    """

    registers: int
    in_left: bool
    in_right: bool
    clashing: int
    longest: int = _LONGEST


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
    clipped = tuple([TileAxis(min(axis.registers, axis.longest), axis.in_left, axis.in_right, 0) for axis in axes])
    shapes, paces = _candidates(clipped, vectors, largest, registers)
    best, fewest, count = shapes[0], math.inf, math.prod([axis.registers for axis in axes])
    for shape in shapes:
        if paces[shape] * count > fewest * math.prod(shape):
            break  # Even without edges, it and all that follow are slower.
        # All tiles count, the short ones at the edges included.
        kinds: list[tuple[int, Shape]] = [(1, ())]
        drawbacks = 0
        for axis, n in zip(axes, shape):
            full, rest = divmod(axis.registers, n)
            parts = [(full, n), (1, rest)] if rest else [(full, n)]
            kinds = [(times * more, (*earlier, size)) for times, earlier in kinds for more, size in parts]
            drawbacks += (rest > 0) + (axis.clashing if n > 2 else 0)  # Each kind of edge is more code to compile.
        cycles = sum([times * paces[kind] for times, kind in kinds]) * (1 + 0.02 * drawbacks)
        if (cycles, shape) < (fewest, best):
            best, fewest = shape, cycles
    return best, fewest / count


@functools.cache
def _candidates(
    axes: tuple[TileAxis, ...], vectors: tuple[bool, ...], largest: int, registers: int
) -> tuple[list[Shape], dict[Shape, float]]:
    """The fuller shapes that fit the registers, the most efficient first; and the cycles for one step of any shape."""
    fitting, paces = [], {}
    for shape in itertools.product(*[range(1, axis.registers + 1) for axis in axes]):
        loads, sums = _loads(axes, shape), math.prod(shape)
        if sums > largest:
            continue
        cache_traffic = sum([n * (0.15 if vector else 0.05) for n, vector in zip(loads, vectors)])
        paces[shape] = max(sums, sum(loads), _LATENCY) / 2 + cache_traffic + 0.3
        held = min(loads) if max(loads) < sums else 1
        scalars_held = held > 1 and not vectors[loads.index(held)]  # LLVM then needs one register more.
        if sums + held + (2 if scalars_held else 1) <= registers:
            fitting.append(shape)
    fullest = max(map(math.prod, fitting))
    shapes = [shape for shape in fitting if 2 * math.prod(shape) >= fullest]
    return sorted(shapes, key=lambda shape: paces[shape] / math.prod(shape)), paces
