"""Random draws and gradients are right from several threads and processes."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tinygrad_de as td

WAYS = {"eager": lambda f: f, "jit": td.jit, "checkpoint": td.checkpoint}


@pytest.fixture(autouse=True)
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def from_threads(functions, calls):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [y for ys in pool.map(lambda f: [f() for _ in range(calls)], functions) for y in ys]


def test_each_draw_is_one_of_those_that_a_single_thread_makes():
    def draw():
        return td.nn.functional.dropout(td.ones(5000), 0.5)

    expected = sorted(draw().numpy().tobytes() for _ in range(160))
    td.manual_seed(0)
    found = from_threads([td.jit(draw), *[wrap(draw) for wrap in WAYS.values()]], 40)
    assert sorted(y.numpy().tobytes() for y in found) == expected


def test_no_gradient_is_lost():
    w = td.ones(5000, requires_grad=True)
    from_threads([wrap(lambda: w.sum().backward()) for wrap in (*WAYS.values(), td.jit)], 100)
    assert set(w.grad.tolist()) == {400}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_draw_apart_unless_seeded():
    script = """
import os, tinygrad_de as td
for seeded in (False, False, True, True):
    seeded and td.manual_seed(0)
    if not os.fork():
        print(td.rand(3).tolist(), flush=True)
        os._exit(0)
    os.wait()
"""
    draws = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    first, second, third, fourth = draws.splitlines()
    assert first != second and third == fourth


def test_a_debugger_that_reads_variables_cannot_make_a_snapshot_change():
    script = """
import sys
def read_variables(frame, *_):
    frame.f_locals
    return read_variables
import numpy
sys.settrace(read_variables)
import tinygrad_de as td
w = td.ones(20000)
step = td.jit(lambda: w.assign(w + 1))
step()
sys.settrace(None)
for write in (step, lambda: w.__setitem__(0, 9)):
    write()
    kept, before = td.Tensor(w), w[0].item()
    write(), w.__setitem__(0, 7)
    assert kept[0].item() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_a_thread_runs_native_code_can_run_it_too():
    x, stop = td.ones((500, 500)), threading.Event()

    def work():
        return (td.tanh(x) @ x)[0, 0].item()

    def keep_working():
        while not stop.is_set():
            td.tanh(x)

    expected, thread = work(), threading.Thread(target=keep_working)
    thread.start()
    try:
        for _ in range(3):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(work() != expected)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()
