"""Running several kernels on one block of rows after another, in place of each kernel on all rows.

What they pass to each other then stays in one core's cache, and threads wait for each other only at the end of the
chain. Arrays that no other step reads shrink to one block for each thread. Sums keep their order, so no bit changes.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tinygrad_de.compiler.cpu.schedule import estimate, rounding_of, traffic, useful_threads
from tinygrad_de.compiler.expressions import Buffer
from tinygrad_de.compiler.placing import ALIGNMENT
from tinygrad_de.compiler.plan import Instruction, Kernel, Launch, Loop, Plan, Step
from tinygrad_de.engine.dtypes import BYTE
from tinygrad_de.machine.target import Target

_CACHE_BYTES = 768 * 1024
_UNCACHED_BYTES_PER_CYCLE = 16
_HANDOVER = 1500  # Cycles in which all threads wait, at the start and the end of a shared kernel.
_LONGEST = 48
_LOOK_AHEAD = 16
_MOST_BLOCKS = 256
_SMALLEST_BYTES = 32 * 1024


class _Reach(NamedTuple):
    """The first block touches the elements from `low` up to `high`, and each later one those `stride` further on.

    The stride is NaN if there is no such rule.
    """

    stride: float
    low: int
    high: int
    writes: bool

    def joined(self, other: _Reach) -> _Reach:
        stride = self.stride if self.stride == other.stride else math.nan
        return _Reach(stride, min(self.low, other.low), max(self.high, other.high), self.writes or other.writes)

    def keeps_blocks_apart(self) -> bool:
        return not self.writes or self.high - self.low <= self.stride


class _Cut(NamedTuple):
    """A kernel for one block, and for each of its operands the elements from one block to the next, and its reach."""

    kernel: Kernel
    strides: list[int]
    reaches: list[_Reach]


def _reach(kernel: Kernel, x: Instruction, stride: int) -> _Reach:
    axes = list(zip(kernel.sizes, kernel.strides_of(x)))
    for mix in [y.constant for y in kernel.instructions if y.op == "mix"]:
        if x.op == "load":
            axes += [(len(mix.matrices[0][0]), cell) for cell in mix.cells[:2]]
        else:
            axes += [(len(mix.matrices[-1]), cell) for cell in mix.cells[2:]]
    spans = [(size - 1) * own for size, own in axes]
    low, high = sum([span for span in spans if span < 0]), sum([span for span in spans if span > 0]) + 1
    is_indexed = len(x.inputs) > (x.op == "store")
    return _Reach(math.nan if is_indexed else stride, x.offset + low, x.offset + high, x.op == "store")


@functools.lru_cache(maxsize=2048)
def _cuts(kernel: Kernel, count: int, target: Target) -> list[_Cut]:
    """The ways to make `count` equal blocks of a kernel."""
    cuts = []
    for axis, size in enumerate(kernel.sizes[: len(kernel.sizes) - kernel.reduced]):
        if size % count or axis in kernel.colliding or any(x.strides and x.strides[axis] for x in kernel.instructions):
            continue
        block = kernel._replace(sizes=(*kernel.sizes[:axis], size // count, *kernel.sizes[axis + 1 :]))
        strides = [own[axis] * (size // count) for _, own in kernel.operands]
        reaches: dict[int, _Reach] = {}
        for x in kernel.instructions:
            if x.op in ("load", "store"):
                reach = _reach(block, x, strides[x.operand])
                reaches[x.operand] = reach.joined(reaches.get(x.operand, reach))
        if len(reaches) == len(strides) and all(reach.keeps_blocks_apart() for reach in reaches.values()):
            cuts.append(_Cut(block, strides, [reaches[operand] for operand in range(len(strides))]))
    return [cut for cut in cuts if rounding_of(cut.kernel, target) == rounding_of(kernel, target)]


class _Uses:
    """The buffers that some launches touch, and those among them that they write."""

    def __init__(self, launch: Launch | None = None) -> None:
        self.touched = set(launch.buffers()) if launch else set()
        self.written = launch.written() if launch else set()

    def add(self, other: _Uses) -> None:
        self.touched |= other.touched
        self.written |= other.written

    def meets(self, other: _Uses) -> bool:
        """Whether their order matters."""
        return not (self.written.isdisjoint(other.touched) and self.touched.isdisjoint(other.written))


class _Setting(NamedTuple):
    uses: dict[Launch, _Uses]
    target: Target
    threads: int


class _Chain:
    """The chain of `count` blocks that begins with the first of `steps`.

    Attributes:
        members: The launches in it, and `reaches` what they touch of each buffer.
        before, after: The other launches among the `covered` steps, which run before it or after it.
        gain: The cycles that it saves, on all threads together.
        gains: By position in `steps`, what each member has added to that.
    """

    def __init__(self, steps: Sequence[Step], count: int, setting: _Setting) -> None:
        self.count, (self.uses, self.target, self.threads) = count, setting
        self.members: dict[Launch, _Cut] = {}
        self.reaches: dict[Buffer, _Reach] = {}
        self.before: list[Launch] = []
        self.after: list[Launch] = []
        self.gains: dict[int, float] = {}
        self.inside, self.gain = _Uses(), 0.0
        behind, end = _Uses(), 0
        for position, step in enumerate(steps):
            if not isinstance(step, Launch) or len(self.members) >= _LONGEST or position > end + _LOOK_AHEAD:
                break
            uses, gain = self.uses[step], self.gain
            if self.members and not (self.inside.meets(uses) or behind.meets(uses)):
                self.before.append(step)
            elif not behind.meets(uses) and self._join(step):
                self.gains[position], end = self.gain - gain, position + 1
            elif not self.members or step.kernel.instructions[-1].op == "check":  # No check may follow an update.
                break
            else:
                self.after.append(step)
                behind.add(uses)
        self.covered = steps[:end]

    def _join(self, step: Launch) -> bool:
        """Add a launch if it suits the chain, and then those before the chain that it reads from."""
        for cut in _cuts(step.kernel, self.count, self.target):
            reaches: dict[Buffer, _Reach] = {}
            for (buffer, offset), own in zip(step.arguments, cut.reaches):
                reach = own._replace(low=own.low + offset, high=own.high + offset)
                reaches[buffer] = reach.joined(reaches.get(buffer) or self.reaches.get(buffer, reach))
            gain = self._gain_of(step, cut)
            if all(reach.keeps_blocks_apart() for reach in reaches.values()) and (gain > 0 or not self.members):
                break
        else:
            return False
        self.members[step], self.gain = cut, self.gain + gain
        self.reaches |= reaches
        self.inside.add(self.uses[step])
        for earlier in [x for x in reversed(self.before) if self.uses[x].meets(self.uses[step])]:
            if earlier in self.before:
                position = self.before.index(earlier)
                if not any(self.uses[x].meets(self.uses[earlier]) for x in self.before[position + 1 :]):
                    del self.before[position]
                    if not self._join(earlier):
                        self.before.insert(position, earlier)
        return True

    def _gain_of(self, step: Launch, cut: _Cut) -> float:
        kernel, threads = step.kernel, self.threads
        sharing = max(1, useful_threads(kernel, self.target, threads))
        alone = (estimate(kernel, self.target) / sharing + _HANDOVER * (sharing > 1 and bool(self.members))) * threads
        gain = alone - estimate(cut.kernel, self.target) * math.ceil(self.count / threads) * threads
        if traffic(cut.kernel) > _CACHE_BYTES:  # What all blocks read, such as weights, must be fetched for each.
            common = traffic(cut.kernel) - traffic(kernel) / self.count
            gain -= common * (self.count - threads) / _UNCACHED_BYTES_PER_CYCLE
        elif traffic(kernel) / threads > _CACHE_BYTES:
            for buffer in self.inside.touched.intersection(step.buffers()):
                if self.reaches[buffer].stride > 0:
                    gain += buffer.bytes / _UNCACHED_BYTES_PER_CYCLE
        return gain

    def body(self, users: Counter[Buffer]) -> tuple[Plan, list[tuple[Buffer, int]]]:
        """The plan of one block, and for each of its arguments the whole array and the stride between blocks."""
        own = Counter([buffer for step in self.members for buffer in set(step.buffers())])
        private = {
            buffer: Buffer(buffer.dtype, reach.high - reach.low, buffer.device)
            for buffer, reach in self.reaches.items()
            if own[buffer] == users[buffer]
        }
        shared: dict[tuple[Buffer, int], Buffer] = {}
        launches: list[Step] = []
        for step in [step for step in self.covered if isinstance(step, Launch) and step in self.members]:
            cut, arguments = self.members[step], []
            for (buffer, offset), stride in zip(step.arguments, cut.strides):
                if buffer in private:
                    arguments.append((private[buffer], offset - self.reaches[buffer].low))
                else:
                    part = shared.setdefault((buffer, stride), Buffer(buffer.dtype, buffer.size, buffer.device))
                    arguments.append((part, offset))
            launches.append(Launch(cut.kernel, arguments, step.device, ()))
        return Plan(launches, list(shared.values()), fallible=False), list(shared)


@functools.lru_cache(maxsize=1024)
def _counts(kernel: Kernel, threads: int) -> list[int]:
    """The numbers of blocks to try for a chain that begins with this kernel. Close ones would differ little."""
    free, counts = kernel.sizes[: len(kernel.sizes) - kernel.reduced], list[int]()
    for count in range(max(threads, 2), min(traffic(kernel) // _SMALLEST_BYTES, _MOST_BLOCKS) + 1):
        if any(size % count == 0 for size in free) and (not counts or count >= 1.3 * counts[-1]):
            counts.append(count)
    return counts


class _Span(NamedTuple):
    """A chain from `start` up to `end`, the one before it, and the gain of all of them."""

    gain: float
    start: int
    end: int
    blocks: int
    earlier: _Span | None


def _best_spans(steps: Sequence[Step], setting: _Setting) -> dict[int, _Span]:
    """By their starts. Each count gives the longest chains that it can, and of those the best parts are taken."""
    gains: defaultdict[int, dict[int, tuple[int, float]]] = defaultdict(dict)
    ends: defaultdict[int, int] = defaultdict(int)
    growing: dict[tuple[int, int], _Span] = {}
    best = _Span(0, 0, 0, 0, None)
    for position, step in enumerate(steps):
        for count in _counts(step.kernel, setting.threads) if isinstance(step, Launch) else ():
            if position >= ends[count]:
                chain = _Chain(steps[position : position + 4 * _LONGEST], count, setting)
                ends[count] = position + len(chain.covered)
                for offset, gain in chain.gains.items():
                    gains[position + offset][count] = position, gain
        before = best
        for count, (first, gain) in gains.pop(position, {}).items():
            span = growing.get((count, first))
            if span is None or span.gain + gain < before.gain:
                span = _Span(before.gain, position, position + 1, count, before)
            else:
                span = span._replace(gain=span.gain + gain, end=position + 1)
            growing[count, first] = span
            best = span if span.gain > best.gain else best
    spans = {}
    while best.earlier is not None:
        spans[best.start], best = best, best.earlier
    return spans


def chained(plan: Plan, target: Target, threads: int) -> Plan:
    """The same work, with chains where they pay."""
    steps, position = plan.steps, 0
    setting = _Setting({step: _Uses(step) for step in steps if isinstance(step, Launch)}, target, threads)
    spans = _best_spans(steps, setting)
    users = Counter([*plan.arguments, *[buffer for step in steps for buffer in set(step.buffers())]])
    done, loops = list[Step](), list[tuple[Loop, int]]()
    while position < len(steps):
        span = spans.get(position)
        chain = span and _Chain(steps[position : span.end], span.blocks, setting)
        if not chain or len(chain.members) < 2 or chain.gain <= 0:
            done.append(steps[position])
            position += 1
            continue
        done += [step for step in chain.covered if step in chain.before]
        body, arguments = chain.body(users)
        for part in range(threads):
            first, end = chain.count * part // threads, chain.count * (part + 1) // threads
            bindings = [(buffer, first * stride, stride) for buffer, stride in arguments]
            done.append(loop := Loop(None, body, end - first, bindings, alongside=part > 0, lends_arena=True))
            loops.append((loop, part))
        done += [step for step in chain.covered if step in chain.after]
        position += len(chain.covered)
    if not loops:
        return plan
    # One place for each thread serves all chains, so it never leaves that thread's cache.
    each = max([loop.body.arena_sizes.get("cpu", 0) for loop, _ in loops]) + ALIGNMENT
    scratch = Buffer(BYTE, threads * each, "cpu")
    for loop, part in loops:
        loop.bindings.append((scratch, part * each, 0))
    return Plan(done, plan.arguments, plan.fallible)
