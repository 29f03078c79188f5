import os
import subprocess
import sys
import textwrap

import pytest

import tinygrad_de as td

PREAMBLE = """
import os, signal, threading, time
import numpy as np
import tinygrad_de as td
td.set_num_threads(2)
x = np.random.default_rng(0).normal(size=(200, 200)).astype("float32")
make = lambda: td.jit(lambda x: td.tanh(x @ x))
step = make()
expected = step(x).numpy()
"""


def run(code):
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", PREAMBLE + textwrap.dedent(code)],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_python_threads_and_interrupts_leave_compiled_code_working():
    assert (
        run("""
        def agrees(function, times=200):
            return all(np.array_equal(function(x).numpy(), expected) for _ in range(times))

        if (child := os.fork()) == 0:
            os._exit(0 if agrees(step) and agrees(make(), 2) else 1)
        print(os.waitpid(child, 0)[1] == 0)

        outcomes = []
        threads = [threading.Thread(target=lambda f=f: outcomes.append(agrees(f))) for f in (step, step, make())]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        print(outcomes == [True] * 3)

        try:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                step(x)
        except KeyboardInterrupt:
            print(agrees(step))
    """)
        == ["True"] * 3
    )


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_thread_count_follows_affinity():
    code = "import os, tinygrad_de as td; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    code += "; print(td.get_num_threads())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "1"


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "2"])
def test_a_bad_thread_count_is_refused(count):
    before = td.get_num_threads()
    with pytest.raises(ValueError, match="set_num_threads"):
        td.set_num_threads(count)
    assert td.get_num_threads() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_another_thread_compiles_can_compile():
    assert run("""
        from tinygrad_de.compiler.cpu import machine_code

        compiling, load = threading.Event(), machine_code.load
        machine_code.load = lambda *args: (compiling.set(), time.sleep(0.2), load(*args))[-1]
        threading.Thread(target=td.jit(lambda x: x + 1), args=(x,)).start()
        compiling.wait()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(int(td.jit(lambda x: x.sum())(td.ones(7)).item()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """) == ["7"]
