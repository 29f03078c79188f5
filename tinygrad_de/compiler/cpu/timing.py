"""How long each kernel of a program takes, and how much it computes and moves."""

import math
import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tinygrad_de.compiler.cpu.launcher import Launcher, plan_for
from tinygrad_de.compiler.cpu.schedule import traffic
from tinygrad_de.compiler.memory import aligned_empty
from tinygrad_de.compiler.plan import Kernel, Launch, Loop, Step
from tinygrad_de.compiler.preparing import prepare
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.machine.target import host
from tinygrad_de.machine.threads import get_num_threads
from tinygrad_de.programs.program import Program

_MOST_RUNS, _ENOUGH_SECONDS = 50, 0.5


class StepTime(NamedTuple):
    """`flops` counts only the multiplying and adding in products. `origins` are steps of the traced program."""

    seconds: float
    flops: int
    bytes: int
    origins: list[Symbol]
    step: Step


def _flops(kernel: Kernel) -> int:
    return 2 * math.prod(kernel.sizes) if kernel.factors() and kernel.vector is not None else 0


def time_kernels(program: Program, in_place: Mapping[int, int]) -> list[StepTime]:
    """Medians of some runs, on small positive floats and on integers that are all 0, which suit any index."""
    simplified, originals = prepare(program)
    plan = plan_for(simplified, in_place, host())
    launcher, random = Launcher(plan, host(), get_num_threads()), np.random.default_rng(0)
    starts = [random.random(x.size) / 64 if x.dtype.kind == "f" else np.zeros(x.size) for x in plan.arguments]
    arrays = tuple(aligned_empty((x.size,), x.dtype) for x in plan.arguments)
    runs, begun = list[list[float]](), time.perf_counter()
    while len(runs) < 3 or (len(runs) < _MOST_RUNS and time.perf_counter() - begun < _ENOUGH_SECONDS):
        for array, start in zip(arrays, starts):
            array[...] = start
        runs.append(launcher.time_steps(arrays))
    times: list[StepTime] = []
    for step, seconds in zip(plan.steps, map(statistics.median, zip(*runs))):
        if isinstance(step, Launch):
            flops, moved, origins = _flops(step.kernel), traffic(step.kernel), step.origins
        elif isinstance(step, Loop):
            flops, moved = (int(step.length * step.body.total(measure)) for measure in (_flops, traffic))
            origins = [step.step]
            if step.alongside:
                first = times.pop()
                seconds, flops, moved = first.seconds, first.flops + flops, first.bytes + moved
        else:
            flops, moved, origins = 0, sum(x.size * x.dtype.itemsize for x in step.buffers()), [step.step]
        times.append(StepTime(seconds, flops, moved, [originals[x] for x in origins], step))
    return times
