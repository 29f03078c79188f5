"""Costs besides the time of a step: tiny operations, importing, compiling a long program, and memory."""

import statistics
import sys
import time

import numpy as np

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from benchmarks import networks, training
from benchmarks.figures import call_in_new_process, figure, in_new_process, megabytes
from benchmarks.network_rows import contenders_for
from benchmarks.rows import from_case
from benchmarks.timing import EAGER, JIT, TORCH, Row, Runner, measure
from benchmarks.workloads import WORKLOADS
from tinygrad_de import nn, optim

CHAIN_LINKS, UNROLLED_STEPS, MEMORY_STEPS, LONG_RUN = 50, 200, 10, 100_000
LONG_SEQUENCE, LARGE_SIDE = 8192, 2048


def tiny_operation():
    """A chain of multiply, add and tanh on 8 elements, with its backward pass."""
    import torch

    from benchmarks.libraries import ours, pytorch

    def chain(library, make):
        x, w, b = (make(np.linspace(0.1, 1, 8, dtype="float32"), requires_grad=True) for _ in range(3))

        def step():
            y = x
            for _ in range(CHAIN_LINKS):
                y = library.tanh(y * w + b)
            y.sum().backward()
            return w.grad

        return step

    contenders = {
        EAGER: lambda: [ours.runner(chain(td, td.Tensor), [()], "cpu")],
        TORCH: lambda: [pytorch.runner(chain(torch, torch.tensor), [()], "cpu", threads=1)],
    }
    timings = measure(Row("chain", "overheads", contenders), contenders, rounds=7)["timings"]
    own, theirs = (timings[name]["seconds"] * 1e6 / (3 * CHAIN_LINKS) for name in contenders)
    yield figure("An eager operation on 8 elements, with its backward", "µs", own, theirs, "PyTorch")


def import_time():
    code = "import numpy, time; start = time.perf_counter(); import tinygrad_de; print(time.perf_counter() - start)"
    seconds = [in_new_process(code, PYTHONDONTWRITEBYTECODE="")[0] for _ in range(6)][1:]  # The first writes bytecode.
    yield figure("`import tinygrad_de` after NumPy", "ms", statistics.median(seconds) * 1e3)


def unrolled_compile():
    cell, head = nn.RNNCell(8, 32), nn.Linear(32, 1)
    optimizer = optim.Adam([*cell.parameters(), *head.parameters()])

    @td.jit
    def step(xs):
        optimizer.zero_grad()
        h = td.zeros((16, 32))
        for x in xs:
            h = cell(x, h)
        loss = (head(h) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    xs, start = td.randn((UNROLLED_STEPS, 16, 8)), time.perf_counter()
    step(xs)
    yield figure(f"First `jit` call of an RNN unrolled for {UNROLLED_STEPS} steps", "s", time.perf_counter() - start)


def _runner(workload, contender):
    if workload in networks.REAL:
        return next(contenders_for(workload, networks.REAL[workload])[contender]())
    return next(from_case(WORKLOADS[workload], "", "cpu").contenders[contender]())


def _print_peak(workload, contender):
    _runner("net2", JIT).run(1)  # A peer starts from our weights, and drawing many of those loads LLVM.
    _runner("net2", contender).run(MEMORY_STEPS)  # The baseline includes all that a library loads on first use.
    baseline = megabytes("VmRSS")
    _runner(workload, contender).run(MEMORY_STEPS)
    print(megabytes("VmHWM") - baseline)


def _print_attention_peak():
    _runner("net2", JIT).run(MEMORY_STEPS)
    baseline, inputs = megabytes("VmRSS"), [td.randn(1, 4, LONG_SEQUENCE, 32) for _ in range(3)]
    td.jit(td.grad(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True).sum(), (0, 1, 2)))(*inputs)
    print(megabytes("VmHWM") - baseline)


def _print_growth(workload, contender):
    runner = _runner(workload, contender)
    runner.run(1000)
    early = megabytes("VmRSS")
    for _ in range(LONG_RUN // 1000):
        runner.run(1000)
    print(megabytes("VmRSS") - early)


def _memory(function, *arguments):
    return call_in_new_process(function, *arguments)[0]


def peak_memory():
    """The highest resident size while the model is built, compiled and trained, above that of the warmed-up library."""
    for workload in ("mlp", "lenet", *networks.REAL):
        theirs = _memory(_print_peak, workload, TORCH)
        for contender in (JIT, EAGER):
            peak = _memory(_print_peak, workload, contender)
            yield figure(f"Peak memory of {workload}, {contender}", "MB", peak, theirs, "PyTorch")
    name = f"Peak memory of causal attention and its gradients, length {LONG_SEQUENCE}, 4 heads of 32, jit"
    yield figure(name, "MB", _memory(_print_attention_peak))


def large_product():
    from benchmarks import peak

    a, b = (np.random.default_rng(seed).standard_normal((LARGE_SIDE,) * 2, np.float32) for seed in range(2))
    contenders = {
        JIT: lambda: [Runner(td.jit(td.matmul), [(td.Tensor(a), td.Tensor(b))], td.Tensor.numpy)],
        "numpy": lambda: [Runner(np.matmul, [(a, b)], np.asarray)],
    }
    timings = measure(Row("product", "overheads", contenders), contenders, rounds=5)["timings"]
    own, theirs = (2e-9 * LARGE_SIDE**3 / timings[name]["seconds"] for name in contenders)
    yield figure(f"A product of two {LARGE_SIDE}x{LARGE_SIDE} matrices, jit", "GFLOP/s", own, theirs, "NumPy")
    yield figure("That product's share of the peak", "%", 100e9 * own / peak.flops())


def memory_growth():
    for workload, contender in (("net5", JIT), ("net2", EAGER)):
        growth = _memory(_print_growth, workload, contender)
        yield figure(f"Memory gained in {LONG_RUN:,} steps of {workload}, {contender}", "MB", growth)


FIGURES = {"tiny operation": tiny_operation, "import time": import_time, "unrolled compile": unrolled_compile}
FIGURES["large product"] = large_product
if sys.platform == "linux":  # Memory is read from /proc.
    FIGURES |= {"peak memory": peak_memory, "memory growth": memory_growth}
FIGURES |= training.FIGURES
