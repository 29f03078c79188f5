"""The rows of the table.

To add some, write `benchmarks/<topic>_rows.py` with a function `rows(device)` that gives `timing.Row` objects.
`from_case` makes one from a `Case`. For any other step, `ours.runner` and `pytorch.runner` make the runners.
"""

import importlib
from dataclasses import replace
from pathlib import Path

from benchmarks.libraries import ours
from benchmarks.sweep import SWEEP
from benchmarks.timing import COMPILED, EAGER, GRAPHED, JIT, TORCH, Row, start
from benchmarks.workloads import WORKLOADS

CONTENDERS = (EAGER, JIT, TORCH, COMPILED, GRAPHED, "jax")


def _peer(name):
    """A peer is imported only if it is timed."""
    return importlib.import_module(f"benchmarks.libraries.{name}")


def from_case(case, group, device):
    contenders = {
        EAGER: lambda: ours.runners(case, device, jit=False),
        JIT: lambda: ours.runners(case, device, jit=True),
        TORCH: lambda: _peer("pytorch").runners(case, device),
        "jax": lambda: _peer("jax_steps").runners(case, device),
    }
    if device != "cpu":
        contenders[GRAPHED] = lambda: _peer("pytorch").graph_runners(case, device)
        contenders[COMPILED] = lambda: _peer("pytorch").graph_runners(case, device, compiled=True)
    elif case.task in ("train", "infer") and not case.numpy_inputs:
        contenders[COMPILED] = lambda: _peer("pytorch").compiled_runners(case, device)
    steady = replace(case, layers=tuple(x for x in case.layers if x.name != "Dropout"))
    checked_by = None if steady == case else from_case(steady, group, device)
    return Row(case.name, group, contenders, checked_by)


def all_rows(device):
    if device == "cpu":
        yield from (from_case(case, "workloads", device) for case in WORKLOADS.values())
        yield from (from_case(case, "sweep", device) for case in SWEEP)
    else:
        for case in WORKLOADS.values():
            larger = replace(case, name=f"{case.name} x16", shape=(16 * case.shape[0], *case.shape[1:]))
            yield from (from_case(sized, "workloads", device) for sized in (case, larger))
    for path in sorted(Path(__file__).parent.glob("*_rows.py")):
        yield from importlib.import_module(f"benchmarks.{path.stem}").rows(device)


def compile_row(name, device, contenders):
    """Fill the caches on disk in which CuPy and `torch.compile` keep their kernels."""
    for row in all_rows(device):
        if row.name == name:
            start(row, contenders)
