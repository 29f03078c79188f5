"""Rewrites that take a common factor out of a sum: a b + a c = a (b + c)."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from tinygrad_de.compiler.rewriting import Rewriter
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops.contraction import CONTRACT
from tinygrad_de.ops.elementwise import ADD, CHAIN, NEGATIVE
from tinygrad_de.ops.movement import BROADCAST, EMBED, OVERLAP_ADD, RESHAPE, SLICE, TRANSPOSE, WINDOWS
from tinygrad_de.ops.reduction import SUM
from tinygrad_de.programs.capture import dependents
from tinygrad_de.programs.program import Program

UNCACHED = 1 << 17
"""An array of this many elements has left the caches by the time the backward pass reads it."""
_LINEAR = (CONTRACT, CHAIN, NEGATIVE, SUM, BROADCAST, EMBED, OVERLAP_ADD, RESHAPE, SLICE, TRANSPOSE, WINDOWS)
"""In each input, while the other stays fixed."""
_DEEPEST = 100
_FEWEST_PRODUCTS = 1 << 16


def _is_sum(step: Symbol) -> bool:
    return step.op is ADD and step.dtype.kind == "f" and step.inputs[0].shape == step.inputs[1].shape


def _linear_maps(term: Symbol) -> Iterator[tuple[Hashable, int]]:
    """For each input that a term is linear in: all else that the term depends on, and that input's position."""
    for position, x in enumerate(term.inputs) if term.op in _LINEAR else ():
        others = term.inputs[:position] + term.inputs[position + 1 :]
        yield (term.op, position, x.shape, *others, *term.attributes.items()), position


def _products(step: Symbol) -> int:
    if step.op is not CONTRACT:
        return 0
    own, _, result = step.attributes["labels"]
    return step.size * math.prod([size for label, size in zip(own, step.inputs[0].shape) if label not in result])


def with_merged_passes(program: Program, originals: dict[Symbol, Symbol]) -> Program:
    """Backward passes through the same values, as one pass of the sum of their gradients, if that saves products.

    A loss that calls a model several times on one input has such passes, as that of a differential equation does.
    """
    added = {x for step in program.steps if step.op is ADD for x in step.inputs if x.op is CONTRACT}
    maps = [key for x in added if _products(x) >= _FEWEST_PRODUCTS for key, _ in _linear_maps(x)]
    if len(set(maps)) == len(maps):
        return program
    new = Rewriter(program, originals)
    merged = new.apply(_Merging(new).rule)
    return merged if sum(map(_products, merged.steps)) < sum(map(_products, program.steps)) else program


class _Merging:
    def __init__(self, new: Rewriter) -> None:
        self.new = new
        self.totals: dict[tuple[int, ...], Symbol] = {}
        self.inner = {x for step in new.program.steps if _is_sum(step) for x in step.inputs if new.uses[x] == 1}
        # Only derivative rules make a `chain`. Sums that a user wrote keep their order, which may be deliberate.
        self.gradients = dependents(new.program, [step for step in new.program.steps if step.op is CHAIN])

    def rule(self, new: Rewriter, step: Symbol) -> Symbol | None:
        if not _is_sum(step) or step in self.inner:
            return None
        terms = self._terms([step])
        maps = [key for x in terms if x.op in (CONTRACT, SUM) and x in self.gradients for key, _ in _linear_maps(x)]
        return self._total([step], 0) if len(set(maps)) < len(maps) else None

    def _terms(self, symbols: Sequence[Symbol]) -> list[Symbol]:
        terms, waiting = [], [x for symbol in symbols for x in (symbol.inputs if _is_sum(symbol) else [symbol])]
        while waiting:
            if _is_sum(x := waiting.pop()) and x in self.inner:
                waiting += x.inputs
            else:
                terms.append(x)
        return sorted(terms, key=lambda x: x.order)

    def _total(self, symbols: Sequence[Symbol], depth: int) -> Symbol:
        """The new symbol for a sum of old ones. Equal sums get the same one."""
        terms = self._terms(symbols)
        if (name := tuple([x.order for x in terms])) not in self.totals:
            counts = Counter(key for x in set(terms) for key, _ in _linear_maps(x) if depth < _DEEPEST)
            groups: defaultdict[tuple[Hashable, int], list[Symbol]] = defaultdict(list)
            for x in terms:
                groups[max(_linear_maps(x), key=lambda pair: counts[pair[0]], default=(x, 0))].append(x)
            parts = []
            for (key, position), (first, *others) in groups.items():
                if counts[key] < 2 or not others:
                    parts += [self.new.new[x] for x in (first, *others)]
                    continue
                inputs = [self.new.new[x] for x in first.inputs]
                inputs[position] = self._total([x.inputs[position] for x in (first, *others)], depth + 1)
                parts.append(self.new.like(others[-1], *inputs))
            self.totals[name] = functools.reduce(functools.partial(self.new.make, ADD), parts)
        return self.totals[name]


def with_one_slope(program: Program, originals: dict[Symbol, Symbol]) -> Program:
    """A large gradient that goes back through several elementwise paths, as its product with the sum of their slopes.

    That sum needs only the forward pass, which then keeps one array for an activation such as GELU in place of two.
    """
    sources: dict[Symbol, Symbol] = {}
    forks: set[Symbol] = set()
    for step in program.steps:
        if step.op in (CHAIN, ADD) and step.size >= UNCACHED and step.inputs[0].shape == step.shape:
            first, second = (sources.get(x, x) for x in step.inputs)
            if step.op is CHAIN:
                sources[step] = first
            elif first is second and first not in step.inputs:
                sources[step] = first
                forks.add(step)
    if not forks:
        return program
    slopes: dict[Symbol, Symbol] = {}

    def rule(new: Rewriter, step: Symbol) -> Symbol | None:
        if step not in sources:
            return None
        first, second = step.inputs
        if step.op is ADD:
            slopes[step] = new.make(ADD, slopes[first], slopes[second])
        else:
            slopes[step] = new.make(CHAIN, slopes[first], new.new[second]) if first in slopes else new.new[second]
        return new.make(CHAIN, new.new[sources[step]], slopes[step]) if step in forks else None

    return Rewriter(program, originals).apply(rule)
