"""Inputs whose shapes keep changing. Each library runs alone in a fresh process, and compiling counts."""

import functools
import sys
import warnings

import numpy as np

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from benchmarks import networks
from benchmarks.cases import training_step
from benchmarks.figures import call_in_new_process, figure, megabytes
from benchmarks.network_rows import contenders_for
from benchmarks.timing import EAGER, JIT, TORCH
from tinygrad_de import nn, optim

RUNS = {"changing": (300, 300), "recurring": (60, 3000)}
"""How many shapes, and how many steps."""
MANY_SHAPES, MANY_MODELS = 5000, 1000


def _print_run(name, contender, shapes, steps):
    warnings.simplefilter("ignore")
    network = networks.CHANGING[name]
    runner = next(contenders_for(name, network._replace(sizes=network.sizes[:shapes]))[contender]())
    baseline, seconds = megabytes("VmRSS"), runner.run(steps)
    gained = megabytes("VmHWM") - baseline
    print(seconds, gained, runner.to_numpy(runner.step(*runner.batches[0])))


def _compare(group, name, contenders):
    runs = {contender: call_in_new_process(_print_run, name, contender, *RUNS[group]) for contender in contenders}
    losses = [loss for _, _, loss in runs.values()]
    if group == "changing" and not np.allclose(losses, losses[0], rtol=0.01):  # Longer runs drift apart.
        raise AssertionError(f"{name}: the last losses of {', '.join(runs)} are {losses}")
    timings = {contender: {"seconds": run[0], "megabytes": run[1]} for contender, run in runs.items()}
    yield {"name": f"{name}, {RUNS[group][0]} shapes", "group": group, "timings": timings}


def _step_of_new_model(width):
    model = nn.Sequential(nn.Linear(40, width), nn.GELU(), nn.Linear(width, 10))
    return training_step(lambda x, y: F.cross_entropy(model(x), y), optim.SGD(model.parameters(), lr=0.01))


def _print_endurance(kind, contender):
    warnings.simplefilter("ignore")
    wrap, baseline = td.jit if contender == JIT else lambda step: step, megabytes("VmRSS")
    step = wrap(_step_of_new_model(64))
    for number in range(MANY_SHAPES if kind == "shapes" else MANY_MODELS):
        step, rows = (step, 32 + number) if kind == "shapes" else (wrap(_step_of_new_model(32 + number)), 32)
        step(td.ones((rows, 40)), td.zeros(rows, dtype="int64"))
    print(megabytes("VmHWM") - baseline)


def _endurance(kind, contender):
    work = f"{MANY_SHAPES:,} distinct shapes" if kind == "shapes" else f"{MANY_MODELS:,} discarded models"
    yield figure(f"Memory gained in {work}, {contender}", "MB", *call_in_new_process(_print_endurance, kind, contender))


def jobs(names):
    if sys.platform != "linux":  # Memory is read from /proc.
        return
    for group, timed in {"changing": (EAGER, JIT, TORCH), "recurring": (JIT, TORCH)}.items():
        for name in networks.CHANGING:
            contenders = [contender for contender in timed if contender in names]
            yield group, f"{group} {name}", functools.partial(_compare, group, name, contenders)
    for kind in ("shapes", "models"):
        for contender in (contender for contender in (EAGER, JIT) if contender in names):
            yield "endurance", f"many {kind}, {contender}", functools.partial(_endurance, kind, contender)
