"""How one kernel's loops are arranged: the vector axis, the tile of registers, their order, and the threads."""

import functools
import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

from tinygrad_de.compiler.cpu.tiles import TileAxis, best_tile
from tinygrad_de.compiler.expressions import cost_of, extent, remembered
from tinygrad_de.compiler.layout import clashes
from tinygrad_de.compiler.plan import REDUCTIONS, Kernel
from tinygrad_de.machine.target import Target
from tinygrad_de.ops import Shape
from tinygrad_de.ops.elementwise import TRANSCENDENTAL

ANY_PARTS = 0
_CYCLES_PER_THREAD = 3000  # Handing work to another core costs about a tenth of this.
_BYTES_PER_CYCLE = 32
_BYTES_BETWEEN_CORES = 4
_STALL = 20  # Cycles that a load waits for a store which it overlaps only in part.
LARGEST_PANEL = 256 * 1024
_WORTH_PREFETCHING = 4096  # Elements of results.
_WORTH_CODE = 1 << 15
_CACHED = 96 * 1024
_LIGHT = 20
_WIDEST = 6
_TAPS = 8
_WORTH_DIVIDING = 20_000  # Multiply-adds of registers.
_SHORT_PRODUCT = 5  # Instructions: two loads, their product, its sum and a store.
LARGEST_BUILT_IN = 4
"""General code knows such short axes. They are mostly a window's taps or an image's colours, which do not change."""


class Schedule(NamedTuple):
    """Attributes:
    vector: The axis whose neighbours share a register of `lanes` elements, if any.
    tile: For some axes, how many registers' worth are worked on at once.
    order: The free axes' loops, outermost first.
    summed: The same for the reduced axes.
    split: The axis whose loop is divided into `parts`, one for each thread.
    panel: A load whose part of the tile is first copied to adjacent memory, and the depth of loops where that happens.
    prefetching: Whether to ask for the memory of results ahead of time. Another core may hold it, which takes long.
    masked: Whether general code takes the end of the vector axis as one register with a mask.
    overlapping: The axes on which general code moves the last tile back, to need no code for a shorter one.
    rolled: An axis of the tile along which the work after the sums is a loop.
    """

    vector: int | None
    lanes: int
    tile: dict[int, int]
    order: Shape
    summed: Shape = ()
    split: int | None = None
    parts: int = 1
    panel: tuple[int, int] | None = None
    prefetching: bool = False
    masked: bool = False
    overlapping: Shape = ()
    rolled: int | None = None

    def step(self, axis: int) -> int:
        return self.tile.get(axis, 1) * (self.lanes if axis == self.vector else 1)


def schedule(kernel: Kernel, target: Target, threads: int) -> Schedule:
    plan, cycles = on_one_thread(kernel, target)
    if plan.vector in plan.order and _sliding_axis(kernel, kernel.factors(), plan.vector or 0) in plan.tile:
        taps = kernel.sizes[-1]  # Written out, they share their loads. The terms keep their order.
        plan = plan._replace(tile=plan.tile | {len(kernel.sizes) - 1: taps if taps < 2 * _TAPS else _TAPS})
    return _divided(kernel, plan, cycles, useful_threads(kernel, target, threads))


def general_schedule(kernel: Kernel, target: Target) -> Schedule:
    """For code that serves other sizes too, and learns the number of its parts at run time."""
    plan, cycles = on_one_thread(kernel, target)
    plan = _divided(kernel, without_ends(kernel, plan, target), cycles, 2)
    # Only AVX has masks for memory, and only for whole words that lie side by side.
    masked = plan.vector in plan.order and target.vector_bytes >= 32
    masked = masked and not _traits_of(kernel.outline()).scattered[plan.vector or 0]
    masked = masked and all(dtype.itemsize >= 4 or not own[plan.vector or 0] for dtype, own in kernel.operands)
    return plan._replace(panel=general_panel(plan), parts=ANY_PARTS, masked=masked)


def without_ends(kernel: Kernel, plan: Schedule, target: Target) -> Schedule:
    """With tiles that overlap where they may. A product's tile has one of a few shapes, which waste little."""
    if not _traits_of(kernel.outline()).repeatable or plan.vector not in plan.order:
        return plan
    sizes, tile = kernel.sizes, dict(plan.tile)
    for axis, count in tile.items() if kernel.vector is not None and kernel.factors() else ():
        if axis == plan.vector:
            registers = math.ceil(sizes[axis] / plan.lanes)
            tile[axis] = 2 if sizes[axis] >= 2 * plan.lanes and registers != 3 else 1
        elif count > 1:
            tile[axis] = general_rows(sizes[axis], target)
    plan = plan._replace(tile=tile)
    overlapping = [axis for axis in plan.order if max(LARGEST_BUILT_IN, plan.step(axis) - 1) < sizes[axis]]
    plan = plan._replace(overlapping=tuple([axis for axis in overlapping if plan.step(axis) > 1]))
    return plan._replace(rolled=_rows_of(kernel, plan))


def general_rows(rows: int, target: Target) -> int:
    """How many rows general code puts in a product's tile."""
    usual = 8 if target.registers > 16 else 6
    return usual if rows >= usual else min(rows, 4)


def _rows_of(kernel: Kernel, plan: Schedule) -> int | None:
    """The axis of a product's tile that is not the vector."""
    rows = [axis for axis, count in plan.tile.items() if axis != plan.vector and count > 1]
    is_product = kernel.vector is not None and kernel.factors() and not kernel.colliding
    return rows[0] if is_product and len(rows) == 1 and plan.vector in plan.order else None


def general_panel(plan: Schedule) -> tuple[int, int] | None:
    """General code packs a factor only along one summed axis, whose size then does not affect the panel's strides."""
    return plan.panel if len(plan.summed) == 1 else None


def rounding_of(kernel: Kernel, target: Target) -> Hashable:
    """The order in which its terms are added. No other part of a schedule affects a result."""
    plan = on_one_thread(kernel, target)[0]
    if kernel.colliding:
        return plan.vector, plan.summed, plan.order, *plan.tile.items()
    return plan.vector, plan.summed, *[plan.step(axis) for axis in plan.summed]


def useful_threads(kernel: Kernel, target: Target, threads: int) -> int:
    return min(threads, int(estimate(kernel, target) // _CYCLES_PER_THREAD))


def is_light(kernel: Kernel) -> bool:
    """Whether it is elementwise work that takes little longer than moving its data."""
    return not (kernel.reduced or kernel.colliding) and _traits_of(kernel.outline()).arithmetic < _LIGHT


def estimate(kernel: Kernel, target: Target) -> float:
    """Roughly the cycles that a kernel takes on one core."""
    return on_one_thread(kernel, target)[1]


class _Traits:
    """What schedules ask about a kernel's instructions. It is the same for all sizes.

    Attributes:
        itemsize: Of the widest float that is loaded. Values that only pass through float64 take two registers, which
            costs less than halving all the rest. Without floats it is 4, or less if all values are narrower.
        arithmetic: The cost of one element, and `per_term` the part of it inside the reduction.
        functions: How many transcendental ones it computes.
        totals: The registers that one running total of each reduction takes.
        scattered: For each axis, how many accesses would go lane by lane if it were the vector.
        crossing: For each axis, the one along which the arrays that it strides over are contiguous.
        stored: How many elements it writes at each position.
        storable: The axes along which all stores are contiguous.
        allowed: The axes that may be the vector.
        repeatable: Whether a position may be computed twice. Not so if its result could replace what it has read.
    """

    def __init__(self, kernel: Kernel) -> None:
        axes_of, rank, every_axis = kernel.axes_of(), len(kernel.sizes) - kernel.reduced, range(len(kernel.sizes))
        varying = [(x, axes) for x, axes in zip(kernel.instructions, axes_of) if axes]
        floats = [x for x, _ in varying if x.dtype.kind == "f"]
        narrow = min(4, max([x.dtype.itemsize for x, _ in varying], default=4))
        self.itemsize = max([x.dtype.itemsize for x in [x for x in floats if x.op == "load"] or floats], default=narrow)
        self.arithmetic = sum(cost_of(x.op) for x, _ in varying)
        self.per_term = sum(cost_of(x.op) for x, axes in varying if max(axes) >= rank)
        sums = [x for x in kernel.instructions if x.op in REDUCTIONS]
        self.totals = sum(math.ceil(x.dtype.itemsize / self.itemsize) for x in sums) or 1
        self.functions = sum(x.op in TRANSCENDENTAL for x, _ in varying)
        self.factors = kernel.factors()
        self.scattered = [0] * len(every_axis)
        for x, axes in varying:
            for axis in axes if x.op in ("load", "store") else ():
                shifts = x.inputs[1:] if x.op == "store" else x.inputs
                self.scattered[axis] += kernel.strides_of(x)[axis] != 1 or any(axis in axes_of[y] for y in shifts)
        self.crossing = [
            next((other for other in range(rank) for _, s in kernel.operands if s[axis] > 1 and s[other] == 1), None)
            for axis in every_axis
        ]
        stores = [x for x in kernel.instructions if x.op == "store"]
        mixes = [len(x.constant.matrices[-1]) ** 2 for x in kernel.instructions if x.op == "mix"]
        self.stored = sum(mixes) or len(stores)
        self.storable = [axis for axis in every_axis if all(kernel.strides_of(x)[axis] == 1 for x in stores)]
        shifted = any(len(x.inputs) > 1 for x in stores)
        self.allowed = [axis for axis in reversed(every_axis) if not (shifted and axis in kernel.colliding)]
        loads = [x for x in kernel.instructions if x.op == "load"]
        in_place = not {x.operand for x in stores}.isdisjoint([x.operand for x in loads])
        if not (kernel.reduced or mixes):  # See `Launch.can_reuse`.
            in_place = not set(map(kernel.strides_of, stores)).isdisjoint(map(kernel.strides_of, loads))
        self.repeatable = not (in_place or shifted or kernel.colliding or any(x.combine for x in stores))


_traits_of = functools.lru_cache(maxsize=1024)(_Traits)


@functools.lru_cache(maxsize=2048)
def on_one_thread(kernel: Kernel, target: Target) -> tuple[Schedule, float]:
    """The schedule, and its cycles."""
    rank = len(kernel.sizes) - kernel.reduced
    if kernel.instructions[-1].op == "check":
        return Schedule(None, 1, {}, tuple(range(rank))), 0
    traits = _traits_of(kernel.outline())
    lanes = target.vector_bytes // traits.itemsize
    if traits.factors and kernel.vector is not None:
        plan, cycles = _contraction(kernel, traits.factors, kernel.vector, lanes, target.registers)
        whole = all(strides[kernel.vector] in (0, 1) for _, strides in kernel.operands) and kernel.vector < rank
        cycles += math.prod(kernel.sizes[:rank]) * (1 / lanes if whole else 2 if kernel.vector < rank else 4)
    else:
        plan, cycles = _general(kernel, traits, lanes)
    return plan, cycles + traffic(kernel) / _BYTES_PER_CYCLE


def traffic(kernel: Kernel) -> int:
    """The bytes that a kernel reads and writes, each counted once."""
    if len(kernel.instructions) == 3 and (mix := kernel.instructions[1]).op == "mix":
        matrices = mix.constant.matrices
        return math.prod(kernel.sizes) * mix.dtype.itemsize * (len(matrices[0][0]) ** 2 + len(matrices[-1]) ** 2)
    return sum([_footprint(kernel.sizes, strides) * dtype.itemsize for dtype, strides in kernel.operands])


@remembered
def _footprint(sizes: Shape, strides: Shape) -> int:
    """How many elements a view touches."""
    return min(extent(sizes, strides), 1 + sum([(size - 1) * abs(stride) for size, stride in zip(sizes, strides)]))


def _general(kernel: Kernel, traits: _Traits, lanes: int) -> tuple[Schedule, float]:
    sizes, rank, arithmetic = kernel.sizes, len(kernel.sizes) - kernel.reduced, traits.arithmetic
    elements = math.prod(sizes)

    def in_blocks(axis: int) -> bool:
        """Whether square blocks can be loaded and then transposed in registers."""
        other = traits.crossing[axis]
        light = not kernel.reduced and arithmetic < 24 and axis in traits.storable
        return light and other is not None and min(sizes[other], sizes[axis]) >= lanes

    def cycles_along(axis: int) -> float:
        each = arithmetic / 2
        if traits.scattered[axis]:
            each += traits.scattered[axis] * min(lanes, sizes[axis]) / (3 if in_blocks(axis) else 1)
        ending = 4 * math.prod(sizes[:rank]) if axis >= rank else 0
        start = _STALL if axis in kernel.colliding and not traits.scattered[axis] else 1
        return elements / sizes[axis] * (math.ceil(sizes[axis] / lanes) * each + start) + ending

    costs: dict[int | None, float] = {axis: cycles_along(axis) for axis in traits.allowed}
    costs[None] = elements * (arithmetic / 2 + 0.5)
    vector = min(costs, key=costs.__getitem__)
    order, summed, tile = list(range(rank)), list(range(rank, len(sizes))), {}
    if vector is not None and kernel.reduced:
        # Several independent sums hide the latency of adding. Each repeats the kernel's code.
        light = arithmetic < 16 or (traits.per_term < 8 and elements >= _WORTH_CODE)
        registers = math.ceil(sizes[vector] / lanes) if vector < rank else sizes[vector] // lanes
        most = max(1, min(4 if light else 2 if traits.per_term < 16 else 1, 12 // traits.totals))
        tile[vector] = max(1, min(most, registers))
        if vector >= rank:  # The number decides how the sum rounds, so each further one would need general code too.
            tile[vector] = most if registers >= 2 * most else 1
        summed.sort(key=vector.__eq__)
    elif vector is not None:
        order.sort(key=vector.__eq__)
        if (other := traits.crossing[vector]) is not None:
            # A transposition: finish the cache lines of both sides before moving on.
            order.sort(key=other.__eq__)
            tile = {other: lanes} if in_blocks(vector) else {}
            tile[vector] = max(1, min(16, sizes[vector]) // lanes) if arithmetic < 8 else 1
        elif traits.functions and elements >= 1024:
            # LLVM splits each instruction, so that several chains of dependent instructions run in step.
            for chains in (4, 2) if traits.functions <= 2 else (2,):
                if sizes[vector] >= chains**2 * lanes or sizes[vector] % (chains * lanes) == 0:
                    lanes *= chains
                    break
    is_fill = len(kernel.operands) == 1  # It has no work to do meanwhile.
    prefetching = not kernel.reduced and not is_fill and elements * traits.stored >= 2 * _WORTH_PREFETCHING
    return Schedule(vector, lanes, tile, tuple(order), tuple(summed), prefetching=prefetching), costs[vector]


def _sliding_axis(kernel: Kernel, factors: Shape, vector: int) -> int | None:
    """If both factors are vectors: a free axis along which the next position reads what the next term does."""
    strides = [kernel.strides_of(kernel.instructions[x]) for x in factors]
    if kernel.vector is None or kernel.colliding or not strides or not (strides[0][vector] and strides[1][vector]):
        return None
    free = [axis for axis in range(len(kernel.sizes) - kernel.reduced) if axis != vector]
    for own, other in (strides, strides[::-1]) if len(free) < len(kernel.sizes) - kernel.reduced else ():
        for axis in reversed(free):
            if own[-1] and not other[axis] and own[axis] / own[-1] in (0.5, 1, 2):
                return axis
    return None


def _contraction(kernel: Kernel, factors: Shape, vector: int, lanes: int, registers: int) -> tuple[Schedule, float]:
    sizes, rank = kernel.sizes, len(kernel.sizes) - kernel.reduced
    strides = [kernel.operands[kernel.instructions[x].operand][1] for x in factors]
    counts = [math.ceil(size / lanes) if axis == vector else size for axis, size in enumerate(sizes)]

    # A tile pays by using each load several times, so its axes are those that only one factor varies along.
    own = [[axis for axis in range(rank) if strides[side][axis] and not strides[1 - side][axis]] for side in (0, 1)]
    own = [[vector] if vector in axes else axes for axes in own]
    shared = [vector] if strides[0][vector] and strides[1][vector] else []
    pairs = {
        tuple(dict.fromkeys(pair)) for pair in itertools.product(own[0] or shared or own[1], own[1] or shared or own[0])
    }
    largest = 4 if math.prod(counts) < 2000 else registers  # A small kernel is not worth a large tile's compile time.
    sliding = _sliding_axis(kernel, factors, vector)
    if sliding is not None:  # Half of the registers hold the window.
        pairs, largest = {(sliding, vector)}, min(largest, registers // 2 - 1)
    divisible = {axis: sizes[axis] // (lanes if axis == vector else 1) for axis in range(rank)}
    divisible = {axis: count for axis, count in divisible.items() if count > 1 and axis not in kernel.colliding}
    itemsize, summed = kernel.instructions[factors[0]].dtype.itemsize, math.prod(sizes[rank:])
    widest = LARGEST_PANEL // (summed * lanes * itemsize) if summed else 0  # Registers whose panel would fit.
    tile: dict[int, int] = {}
    cycles = math.inf
    for pair in sorted(pairs) or [()]:
        steps = [(counts[axis], strides[0][axis], strides[1][axis]) for axis in pair]
        axes = [TileAxis(n, bool(left), bool(right), clashes(left) + clashes(right)) for n, left, right in steps]
        if vector in pair and 1 < widest < _WIDEST:
            axes[pair.index(vector)] = axes[pair.index(vector)]._replace(longest=widest)
        if sliding is not None:
            axes[0] = TileAxis(counts[sliding], False, False, 0)
        elif divisible and set(divisible) <= set(pair) and math.prod(counts) >= _WORTH_DIVIDING:
            place = pair.index(longest := max(divisible, key=divisible.__getitem__))  # Threads need two tiles.
            axes[place] = axes[place]._replace(longest=min(axes[place].longest, divisible[longest] // 2))
        shape, each = best_tile(tuple(axes), tuple(bool(side[vector]) for side in strides), largest, registers)
        if each * math.prod(counts) < cycles:
            tile, cycles = dict(zip(pair, shape)), each * math.prod(counts)

    # The factor in the outer loops stays in cache while the other streams past it.
    volumes = [extent(sizes, side) * itemsize for side in strides]
    outer = 0 if volumes[0] > volumes[1] else 1
    cached = LARGEST_PANEL if kernel.colliding else _CACHED  # Colliding results would stream past as well.
    if vector < rank and not strides[outer][vector] and volumes[1 - outer] > cached:
        outer = 1 - outer
    order = sorted(range(rank), key=lambda axis: (not strides[outer][axis], not strides[1 - outer][axis]))
    depth = sum(bool(strides[outer][axis]) for axis in range(rank))
    if volumes[1 - outer] <= LARGEST_PANEL:  # All of the other factor stays in cache, so go as the result lies.
        result = kernel.strides_of(kernel.instructions[-1])
        order[:depth] = sorted(order[:depth], key=lambda axis: 0 if kernel.colliding else -abs(result[axis]))
    order[depth:] = sorted(order[depth:], key=lambda axis: -abs(strides[1 - outer][axis]))
    # Vectors fill cache lines in any order. Repeated scalars do so only if they are read as they lie.
    scalars = next((side for side in strides if not side[vector]), (0,) * len(sizes))
    inner = tuple(sorted(range(rank, len(sizes)), key=lambda axis: (axis == vector, -abs(scalars[axis]))))
    prefetching = vector < rank and math.prod(sizes[:rank]) >= _WORTH_PREFETCHING
    plan = Schedule(vector, lanes, tile, tuple(order), inner, prefetching=prefetching)
    if len(kernel.instructions) > _SHORT_PRODUCT:
        plan = plan._replace(rolled=_rows_of(kernel, plan))

    reuse = math.prod(math.ceil(sizes[axis] / plan.step(axis)) for axis in order[depth:])
    far_apart = bool(inner) and abs(strides[outer][inner[-1]]) * itemsize >= 256
    only_vector = all(axis == vector or not strides[outer][axis] for axis in tile)
    evicting = far_apart and strides[outer][inner[-1]] * itemsize % 1024 == 0 and summed >= 256
    if vector in order[:depth] and only_vector and far_apart and reuse >= (3 if evicting else 10) and summed >= 64:
        fitting = summed * plan.step(vector) * itemsize <= LARGEST_PANEL
        operand = kernel.instructions[factors[outer]].operand
        fitting &= sum(x.op in ("load", "store") and x.operand == operand for x in kernel.instructions) == 1
        plan = plan._replace(panel=(factors[outer], depth) if fitting else None)
    return plan, cycles


def _divided(kernel: Kernel, plan: Schedule, cycles: float, most: int) -> Schedule:
    """Share out one loop among up to `most` threads. No sum is divided, so results do not depend on their number.

    Of the loops that divide evenly, it takes the one that moves least between cores.
    """
    best, least = plan, math.inf
    for axis in plan.order:
        size, step = kernel.sizes[axis], plan.step(axis)
        parts = min(most, size // step)
        if parts > 1 and axis not in kernel.colliding:
            ends = [size // step * part // parts * step for part in range(parts)] + [size]
            share = max(b - a for a, b in itertools.pairwise(ends)) / size
            cost = share * cycles + _crossing_bytes(kernel, axis) / _BYTES_BETWEEN_CORES
            if share < 0.75 and cost < least * 0.99:
                best, least = plan._replace(split=axis, parts=parts), cost
    return best


def _crossing_bytes(kernel: Kernel, split: int) -> float:
    """What each thread gets from the caches of others, if every array is shared out along its outermost axis."""
    total = 0.0
    for dtype, strides in kernel.operands:
        spans = [abs(stride) * size for stride, size in zip(strides, kernel.sizes)]
        if spans[split] < max(spans):
            total += _footprint(kernel.sizes, strides) * dtype.itemsize / (4 if strides[split] else 2)
    return total
