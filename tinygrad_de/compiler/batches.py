"""Finding the axis along which a program treats rows independently, so that each thread can take some of them."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator

from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.programs.program import Program

Axis = tuple[Symbol, int]


def links(step: Symbol) -> Iterator[tuple[Axis, Axis]]:
    """Pairs of an input's axis and the result's axis that the step carries through unmixed."""
    name, attributes, rank = step.op.name, step.attributes, len(step.shape)
    for position, x in enumerate(step.inputs):
        for axis, size in enumerate(x.shape):
            target = None
            if step.op.family == "elementwise" or name == "broadcast":
                target = axis + rank - len(x.shape)
            elif name == "transpose":
                target = attributes["axes"].index(axis)
            elif name == "concatenate" or (name in ("slice", "embed") and attributes["steps"][axis] == 1):
                target = axis
            elif name == "reshape":
                before = math.prod(x.shape[:axis])
                target = next(
                    (a for a in range(rank) if (math.prod(step.shape[:a]), step.shape[a]) == (before, size)), None
                )
            elif step.op.family == "reduction" and axis not in attributes["axes"]:
                target = axis - (0 if attributes["keepdims"] else sum(other < axis for other in attributes["axes"]))
            elif name == "contract" and (label := attributes["labels"][position][axis]) in attributes["labels"][2]:
                target = attributes["labels"][2].index(label)
            if target is not None and step.shape[target] == size:
                yield (x, axis), (step, target)


def spread(pairs: list[tuple[Axis, Axis]], start: Symbol, axis: int) -> dict[Symbol, int] | None:
    """The axis of each symbol that is linked to this one. None if some symbol has two."""
    neighbours = defaultdict(list)
    for source, target in pairs:
        neighbours[source].append(target)
        neighbours[target].append(source)
    axes: dict[Symbol, int] = {}
    waiting = [(start, axis)]
    while waiting:
        symbol, axis = waiting.pop()
        if symbol not in axes:
            axes[symbol] = axis
            waiting.extend(neighbours[symbol, axis])
        elif axes[symbol] != axis:
            return None
    return axes


def batch_axes(program: Program, start: Symbol) -> dict[Symbol, int] | None:
    """Where the first axis of `start` lies in each symbol that has it. None if some step mixes its rows."""
    by_step = {step: list(links(step)) for step in program.steps}
    axes = spread([pair for pairs in by_step.values() for pair in pairs], start, 0)
    if axes is None:
        return None
    for step, pairs in by_step.items():
        carried = [source for source, target in pairs if target == (step, axes.get(step))]
        if step.op.family in ("check", "host", "loop", "transfer") or (step in axes and not _can_resize(step, carried)):
            return None
        # Every use of an input that has the axis must pass it on: one symbol may be both factors of a product.
        if len(carried) != sum(x in axes for x in step.inputs):
            return None
    return axes


def _can_resize(step: Symbol, carried: list[Axis]) -> bool:
    """Whether a step's rows come from its inputs' rows, or are all alike."""
    return bool(carried) or step.op.name == "broadcast"


def with_batch(program: Program, axes: dict[Symbol, int], size: int) -> Program:
    """The same program for `size` rows."""
    new: dict[Symbol, Symbol] = {}
    for old in program.inputs + program.steps:
        symbol = new[old] = copy.copy(old)
        symbol.inputs = tuple(new[x] for x in old.inputs if x in new)
        if old in axes:
            symbol.shape = (*old.shape[: axes[old]], size, *old.shape[axes[old] + 1 :])
            symbol.attributes = {key: symbol.shape if key == "shape" else x for key, x in old.attributes.items()}
    return Program(*[[new[x] for x in symbols] for symbols in (program.inputs, program.steps, program.outputs)])
