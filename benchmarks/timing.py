"""Timing several libraries side by side, after checking that they compute the same thing."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tinygrad_de as td
from tinygrad_de.programs.trees import flatten

JIT, EAGER, TORCH, COMPILED, GRAPHED = "jit", "eager", "torch", "torch-compile", "torch-graph"
CHECKED_STEPS, TOLERANCE = 3, 1e-3
BLOCK_SECONDS = 0.05
WARM_STEPS, WARM_SECONDS = 40, 3
PAUSE_SECONDS = 0.12  # Thread pools spin for a while after their last job, which would slow the next library.


@dataclass
class Runner:
    """One library with one setting, ready to call `step(*batch)` on each of `batches` in turn.

    Attributes:
        to_numpy: Converts an array that a step returns.
        wait: Given the last result, returns when all work that was started is done.
        context: Makes a context manager that holds the setting, if that is global.
    """

    step: Callable[..., Any]
    batches: Sequence[tuple]
    to_numpy: Callable[[Any], np.ndarray]
    setting: str = ""
    wait: Callable[[Any], Any] = lambda result: None
    context: Callable[[], Any] = nullcontext

    def run(self, calls):
        """Seconds a call."""
        step, batches = self.step, list(itertools.islice(itertools.cycle(self.batches), calls))
        with self.context():
            begun = time.perf_counter()
            for batch in batches:
                result = step(*batch)
            self.wait(result)
            return (time.perf_counter() - begun) / calls

    def first_steps(self):
        """The seconds that the first call takes, and the norm of each of the first results."""
        seconds, norms = [], []
        with self.context():
            for batch in itertools.islice(itertools.cycle(self.batches), CHECKED_STEPS):
                begun = time.perf_counter()
                result = self.step(*batch)
                self.wait(result)
                seconds.append(time.perf_counter() - begun)
                norms.append(math.hypot(*[np.linalg.norm(self.to_numpy(x).ravel()) for x in flatten(result)[0]]))
        return seconds[0], norms

    def warm_up(self):
        """Eager mode compiles for a shape only once it keeps coming, so its first steps are not the steady ones."""
        end = time.perf_counter() + WARM_SECONDS
        for _ in range(WARM_STEPS):
            if time.perf_counter() < end:
                self.run(1)

    def calls_in_block(self):
        calls = 1
        while (seconds := self.run(calls)) * calls < BLOCK_SECONDS / 4:
            calls *= 4
        return max(1, round(BLOCK_SECONDS / seconds))


@dataclass
class Row:
    """One line of the table.

    Attributes:
        contenders: By name, a function that gives a library's runners; the fastest counts. Ours are "jit" and
            "eager", the peers "torch", "torch-compile", "jax" and "torch-graph". All start from the same weights
            and data.
        checked_by: If the results are random, a row without the randomness to compare the libraries on.
        counts_products: Whether to report the arithmetic in the jitted step's products.
    """

    name: str
    group: str
    contenders: dict[str, Callable[[], Iterable[Runner]]]
    checked_by: "Row | None" = None
    counts_products: bool = False


@dataclass
class _Entry:
    runner: Runner
    first_call: float
    calls: int = 1
    seconds: list[float] = field(default_factory=list)


def start(row, names):
    """Make the runners of the contenders in `names`, and take their first steps. Raises if their results disagree."""
    if row.checked_by:
        start(row.checked_by, [name for name in names if name != COMPILED])
    entries, expected = {}, None
    for name in [name for name in row.contenders if name in names]:
        for runner in row.contenders[name]():
            first_call, norms = runner.first_steps()
            entries.setdefault(name, []).append(_Entry(runner, first_call))
            expected = expected or (name, norms)
            if not row.checked_by and not np.allclose(norms, expected[1], rtol=TOLERANCE, atol=0):
                raise AssertionError(
                    f"{row.name}: {name} {runner.setting} gives {norms}, but {expected[0]} {expected[1]}"
                )
    return entries


def _interleave(entries, rounds):
    """Take turns, so that a slow spell of the machine hits all alike."""
    for _ in range(rounds):
        for entry in entries:
            time.sleep(PAUSE_SECONDS)
            entry.runner.run(max(1, entry.calls // 5))  # Wakes its threads and fills the caches.
            entry.seconds.append(entry.runner.run(entry.calls))


def _fastest(entries, rounds):
    time.sleep(PAUSE_SECONDS)
    for entry in entries:
        entry.calls = entry.runner.calls_in_block()
    if len(entries) == 1:
        return entries[0]
    trials = [[entry.runner.run(entry.calls) for entry in entries] for _ in range(min(rounds, 2))]
    return entries[int(np.min(trials, axis=0).argmin())]


def measure(row, names, rounds):
    """Time the contenders of a row that are in `names`. The result is fit for JSON."""
    started = start(row, names)
    for entry in started.get(EAGER, []):
        entry.runner.warm_up()
    best = {name: _fastest(entries, rounds) for name, entries in started.items()}
    _interleave(best.values(), rounds)
    timings = {
        name: {"seconds": statistics.median(x.seconds), "first_call": x.first_call, "setting": x.runner.setting}
        for name, x in best.items()
    }
    result = {"name": row.name, "group": row.group, "timings": timings}
    if row.counts_products and JIT in best:
        runner = best[JIT].runner
        result["flops"] = sum(kernel.flops for kernel in td.profile(runner.step, *runner.batches[0]).kernels)
    return result


def speedups(result):
    """Of `jit` over the fastest peer, and of eager over PyTorch eager. None where one side was not timed."""
    seconds = {name: timing["seconds"] for name, timing in result["timings"].items()}
    peers = [value for name, value in seconds.items() if name not in (JIT, EAGER)]
    return (
        min(peers) / seconds[JIT] if peers and JIT in seconds else None,
        seconds[TORCH] / seconds[EAGER] if TORCH in seconds and EAGER in seconds else None,
    )
