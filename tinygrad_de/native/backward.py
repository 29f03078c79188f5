"""The backward pass of a native function. It computes the forward steps again, but for the few that were saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_de.compiler.cpu.strided import Run
from tinygrad_de.cpython import without_collector
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor, constant, wrap
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.native.forms import Strided
from tinygrad_de.ops.elementwise import IDENTITY, TRANSCENDENTAL
from tinygrad_de.ops.movement import PICK
from tinygrad_de.ops.reduction import SUM
from tinygrad_de.programs.capture import dependents, passes_gradients, trace_call
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import apply_step, vjp_program
from tinygrad_de.programs.saving import saved_by_loop

_SHRINKAGE = 16
"""A reduction is saved if it is this many times smaller than its input."""


def _saved_reductions(program: Program, reached: set[Symbol]) -> list[Symbol]:
    # A maximum's gradient goes to the terms that equal it, so it must be computed again with them.
    steps = [x for x in program.steps if x.op is SUM or (x.op.family == "reduction" and x not in reached)]
    small = [x for x in steps if x.size * _SHRINKAGE <= x.inputs[0].size <= program.inputs[0].size]
    return [x for x in small if x not in program.outputs]


def _saved_rows(program: Program) -> list[Symbol]:
    """New steps for all the results of a program's loops that its backward pass may read."""
    results = [(x.inputs[0], x.attributes["index"]) for x in program.steps if x.op is PICK]
    for step in program.steps:
        if step.op.family == "loop":
            results += [(step, at) for at in saved_by_loop(step.attributes["body"], step.attributes["carried"])]
    return [
        Symbol(loop.trace, PICK, [loop], {"index": at}, loop.parts[at], loop.device)
        for loop, at in dict.fromkeys(results)
        if loop.op.family == "loop"
    ]


class Backward:
    """Of a program whose last inputs are the `constants`.

    Attributes:
        differentiable: The positions of the results that gradients flow through.
        costly: The positions of the results that it takes from the forward pass, such as those of `tanh`.
        reductions, rows: The other steps whose values it needs from there. `rows` are those of loops.
        compiled: By the inputs that need gradients and the seeds' layouts, what `compile` has given.
    """

    def __init__(self, name: str, program: Program, constants: list[ndarray], form: type[Strided]) -> None:
        self.name, self.program, self.constants, self.form = name, program, constants, form
        reached = dependents(program, [x for x in program.inputs if x.dtype.kind == "f"], passes_gradients)
        self.differentiable = [position for position, y in enumerate(program.outputs) if y in reached]
        self.costly = [position for position, y in enumerate(program.outputs) if y.op.name in TRANSCENDENTAL]
        self.reductions = _saved_reductions(program, reached)
        self.rows = _saved_rows(program) if self.differentiable else []
        self.compiled: dict[tuple[Any, ...], tuple[Run, list[int | None]]] = {}

    def by_rules(
        self, seeds: Mapping[int, Tensor], inputs: Sequence[Tensor], needed: Sequence[bool], made: dict[Symbol, Any]
    ) -> list[Tensor | None]:
        """The gradients, from the primitives' own rules. `made` receives the values of its own steps, and of loops."""
        scope = current_mode().scope

        def here(step: Symbol, values: Sequence[Tensor]) -> Tensor:
            with using(scope=scope):  # The program serves many layers, and observers must learn which one this is.
                result = apply_step(step, values)
            if step in made or step.op.family == "loop":
                made[step] = result._value
            return result

        everything = [*inputs, *[wrap(constant(x, x)) for x in self.constants]]
        needed = [*needed, *[False] * len(self.constants)]
        return vjp_program(self.program, needed, everything, seeds, here)[: len(inputs)]

    @without_collector()
    def compile(self, arrays: list[ndarray], seeded: list[int], needed: Sequence[bool]) -> tuple[Run, list[int | None]]:
        """A function of `arrays`, and where each input's gradient is among the seeds followed by its results.

        The arrays are the inputs, the gradients of the `seeded` results, the costly results, the reductions and the
        rows.
        """
        first_seed, first_saved, first_row = len(needed), len(needed) + len(seeded), len(arrays) - len(self.rows)
        saved = [self.program.outputs[position] for position in self.costly] + self.reductions
        made, places, models = dict[Symbol, Any](), list[int | None](), list[ndarray]()

        def sweep(*tensors: Tensor) -> list[Tensor]:
            given = tensors[first_seed:first_saved]
            made.update(dict.fromkeys(saved))
            seeds = {at: x.broadcast_to(self.program.outputs[at].shape) for at, x in zip(seeded, given)}
            unchanged, results = {x._value: place for place, x in enumerate(given)}, list[Tensor]()
            for array, found in zip(arrays, self.by_rules(seeds, tensors[:first_seed], needed, made)):
                place = None if found is None else unchanged.get(self._source_of(found._value))
                if found is not None and place is None:
                    place = len(given) + len(results)
                    results.append(found)
                    models.append(array)
                places.append(place)
            return results

        with using(recording=False):
            captured = trace_call(self.name, sweep, list(map(self.form.blank, arrays)))
        if not models:
            return (lambda *arrays: []), places
        # The saved steps become inputs. The checks, which the forward pass has made, are left out.
        inputs, constants = list(captured.program.inputs), [x._value for x in captured.closure]
        for place, step in enumerate(saved, first_saved):
            inputs[place] = made[step] or inputs[place]
        rows = {(made.get(x.inputs[0]), x.attributes["index"]): row for x, row in zip(self.rows, inputs[first_row:])}
        for x in captured.program.steps if rows else ():
            if x.op is PICK and (row := rows.get((x.inputs[0], x.attributes["index"]))):
                x.op, x.inputs, x.attributes = IDENTITY, (row,), {}
        run = self.form.compile(Program.between(inputs, captured.program.outputs), arrays + constants, models)
        return (lambda *arrays: run(*arrays, *constants)), places

    def _source_of(self, x: Symbol) -> Symbol:
        """The value of which `x` is only a copy."""
        while x.op in self.form.copying:
            x = x.inputs[0]
        return x


class Shortcut:
    """The `shortcut` of one call's node."""

    __slots__ = ("backward", "saved")

    def __init__(self, backward: Backward, saved: list[ndarray]) -> None:
        self.backward, self.saved = backward, saved

    def gradients(self, node: Node, grad: Any, needed: Sequence[bool]) -> list[ndarray | None]:
        backward, arrays, key = self.backward, list(node.values), list[Any](needed)
        several = type(grad) is dict
        seeds = grad if several else {backward.differentiable[0]: grad}
        for position, seed in seeds.items():
            seed, layout = backward.form.fitted(np.asarray(seed), node.output[position] if several else node.output)
            arrays.append(seed)
            key += position, layout, seed.dtype
        arrays += self.saved
        found = backward.compiled.get(tuple(key))
        if found is None:
            found = backward.compiled[tuple(key)] = backward.compile(arrays, list(seeds), needed)
        run, places = found
        results = [*seeds.values(), *run(*arrays)]
        return [None if place is None else results[place] for place in places]
