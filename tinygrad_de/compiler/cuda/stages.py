"""A program that uses a GPU, cut into stages that each stay on one device.

A training step has two. The CPU first works out a few numbers with NumPy: random keys, step counts and step sizes.
They reach the GPU's stage as kernel parameters, so nothing waits for a copy.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_de.backends import Array, get_backend, move
from tinygrad_de.backends.cpu import quiet_context
from tinygrad_de.compiler.cuda.launcher import Launcher, plan_for
from tinygrad_de.compiler.plan import HostCall, Loop, Plan
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tracing import INPUT, Symbol
from tinygrad_de.ops.movement import TRANSFER
from tinygrad_de.programs.program import Program

Values = dict[Symbol, Array]


@dataclass(eq=False)
class Stage:
    """`steps` use `inputs`, from anywhere, and give `outputs`, which later stages or the caller need."""

    device: str
    steps: list[Symbol] = field(default_factory=list)
    inputs: dict[Symbol, None] = field(default_factory=dict)
    outputs: dict[Symbol, None] = field(default_factory=dict)

    def by_value(self) -> list[int]:
        return [position for position, x in enumerate(self.inputs) if x.device == "cpu" and x.size == 1]

    def plan(self) -> tuple[Plan, dict[Symbol, Symbol]]:
        """Also returns the step that each of the plan's was copied from."""
        local = {x: copy.copy(x) for x in self.inputs}
        for x in local.values():
            x.op, x.inputs, x.attributes, x.device = INPUT, (), {}, self.device
        originals = {}
        for step in self.steps:
            if step.op is TRANSFER:
                local[step] = local[step.inputs[0]]
            else:
                made = local[step] = copy.copy(step)
                made.inputs, originals[made] = tuple(local[x] for x in step.inputs), step
        program = Program([local[x] for x in self.inputs], list(originals), [local[x] for x in self.outputs])
        return plan_for(program, self.device, self.by_value()), originals

    def groups(self) -> list[list[Symbol]]:
        """The steps, launch by launch. Those on the CPU count as one."""
        if self.device == "cpu":
            return [self.steps]
        plan, originals = self.plan()
        steps: list[Any] = plan.steps
        groups = [[step.step] if isinstance(step, HostCall | Loop) else step.origins for step in steps]
        return [[originals[x] for x in group] for group in groups]


def stages_of(program: Program) -> list[Stage]:
    """Put each step of a simplified program in the first stage of its device that has its inputs."""
    stages, homes = [Stage("cpu")], dict[Symbol, int]()
    earliest_call = 0
    for step in program.steps:
        earliest = max((homes.get(x, 0) for x in step.inputs), default=0)
        if step.op.family == "host":  # These may have effects, so they keep their order.
            earliest = max(earliest, earliest_call)
        home = homes[step] = next(
            (i for i in range(earliest, len(stages)) if stages[i].device == step.device), len(stages)
        )
        stages += [Stage(step.device)] * (home == len(stages))
        stages[home].steps.append(step)
        stages[home].inputs.update({x: None for x in step.inputs if homes.get(x) != home})
        earliest_call = max(earliest_call, home) if step.op.family in ("host", "check") else earliest_call
    for x in [*program.outputs, *[x for stage in stages for x in stage.inputs]]:
        if x in homes:
            stages[homes[x]].outputs[x] = None
    return [stage for stage in stages if stage.steps]


def _on_cpu(stage: Stage) -> Callable[[Values], None]:
    foreign = [x for x in stage.inputs if x.device != "cpu"]
    calls = [
        (step, step.op.ufunc or functools.partial(step.op.kernel, np, **step.attributes), step.inputs, step.parts)
        for step in stage.steps
    ]

    def compute(values: Values) -> None:
        known = values | {x: move(values[x], "cpu") for x in foreign}
        for step, function, inputs, several in calls:
            result = function(*[known[x] for x in inputs])
            known[step] = result if several else np.asarray(result)
        # Copies, because a result may be a view of an input that is about to be overwritten.
        values.update({x: np.array(known[x], order="C") for x in stage.outputs})

    def run(values: Values) -> None:
        with using(trace=None, observers=()):
            quiet_context().run(compute, values)

    return run


def _on_gpu(stage: Stage) -> Callable[[Values], None]:
    launcher, backend = Launcher(stage.plan()[0], stage.device), get_backend(stage.device)
    by_value = set(stage.by_value())
    inputs = [(x, x.device == stage.device or position in by_value) for position, x in enumerate(stage.inputs)]

    def run(values: Values) -> None:
        for x in stage.outputs:
            if x not in values:
                values[x] = backend.run(lambda xp, x: xp.empty(x.shape, x.dtype), x)
        arrays = [values[x] if ready else move(values[x], stage.device) for x, ready in inputs]
        launcher(arrays + [values[x] for x in stage.outputs])

    return run


class Staged:
    """`call` and `error` are those of `Executable`, for a simplified program."""

    def __init__(self, program: Program, in_place: Mapping[int, int]) -> None:
        self._stages = [_on_cpu(x) if x.device == "cpu" else _on_gpu(x) for x in stages_of(program)]
        self._raised: list[BaseException] = []
        self.error = self._raised.pop
        # Kernels fill the caller's fresh arrays directly. All else is copied into place once nothing can fail.
        self._given = {x: slot for slot, x in enumerate(program.inputs)}
        self._copied: list[tuple[int, Symbol, bool]] = []
        fresh, inputs = iter(range(len(program.inputs), len(program.inputs + program.outputs))), set(program.inputs)
        for position, x in enumerate(program.outputs):
            slot = in_place[position] if position in in_place else next(fresh)
            if position in in_place or x in self._given or x.device == "cpu":
                self._copied.append((slot, x, x in inputs))
            else:
                self._given[x] = slot

    def call(self, arrays: Sequence[Array]) -> int:
        try:
            values = {x: arrays[slot] for x, slot in self._given.items()}
            for stage in self._stages:
                stage(values)
            results = [_copy(values[x], x.device) if is_input else values[x] for _, x, is_input in self._copied]
            targets, sources = [], []
            for (slot, x, _), result in zip(self._copied, results):
                if x.device == "cpu":
                    targets.append(arrays[slot])
                    sources.append(result)
                else:
                    get_backend(x.device).run(lambda _, target, new: target.__setitem__(..., new), arrays[slot], result)
            writes = map(operator.setitem, targets, [...] * len(targets), sources)
        except BaseException as error:
            self._raised.append(error)
            return 1
        _ = [*writes]  # With no call and no loop here, Ctrl-C cannot come between the writes to the CPU's state.
        return 0


def _copy(array: Array, device: str) -> Array:
    return get_backend(device).run(lambda _: array.copy())
