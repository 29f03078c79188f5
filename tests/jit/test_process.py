"""Threads, fork, Ctrl-C and memory."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_de as td
from tests.jit.twins import training_step
from tinygrad_de import nn, optim


def test_calls_from_two_threads_lose_no_update():
    count, wrong = td.zeros(300), []

    @td.jit
    def f(x):
        count.assign(count + 1)
        return (x @ x).sum()

    def work(value):
        x = td.full((40, 40), value)
        wrong.extend(result for _ in range(500) if (result := f(x).item()) != 64000 * value**2)

    threads = [threading.Thread(target=work, args=(value,)) for value in (1.0, 2.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (wrong, set(count.tolist())) == ([], {1000})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_call_what_another_thread_was_in():
    f, held, done = td.jit(lambda x: x + 1), threading.Event(), threading.Event()
    f(td.ones(2))

    def hold():
        with f._cache.lock:
            held.set()
            done.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    with warnings.catch_warnings(action="ignore"):  # Python and JAX warn of forking with threads.
        child = os.fork()
    if not child:
        try:
            signal.alarm(20)
            os._exit(int(f(td.ones(2)).sum().item()))
        finally:
            os._exit(1)
    done.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_an_interrupted_step_happens_wholly_or_not_at_all():
    w, count, x = td.zeros((), requires_grad=True), td.zeros(()), td.ones((60, 60))

    @td.jit
    def step():
        count.assign(count + 1)
        (w * (x @ x).mean()).backward()

    step()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(25):
            started = [count.item()]
            w.grad = None
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 3e-4)
                while True:
                    started[0], w._node._value = count._value.item(), None
                    step()
            assert (count.item() - started[0], w.grad and w.grad.item()) in ((0, None), (1, 60))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_memory_is_flat():
    model = nn.Linear(3, 2)
    step, x = td.jit(training_step(model, optim.Adam(model.parameters()))), td.ones((2, 3))
    step(x)
    blocks = sys.getallocatedblocks()
    for _ in range(100_000):
        step(x)
    assert sys.getallocatedblocks() - blocks < 100
    tracemalloc.start()  # It sees NumPy's memory too, but is too slow for the long run.
    try:
        for _ in range(2000):
            step(x)
        assert tracemalloc.get_traced_memory()[1] < 4000
    finally:
        tracemalloc.stop()


def test_the_cache_keeps_no_model_alive():
    class Net(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(3, 2)

        @td.jit
        def forward(self, x):
            return td.scan(lambda c, row: (c + self.layer(row), c), td.zeros(2), x)[0]

    step = td.jit(lambda model, optimizer, x: training_step(model, optimizer)(x))
    gc.collect()
    gc.disable()
    try:
        for _ in range(2):
            model = Net()
            step(model, optim.Adam(model.parameters()), td.ones((2, 3)))
            model(td.ones((2, 3))).sum().backward()
            parts = model, model.layer.weight, model.layer.weight._value, model.layer.weight.grad._value
            references = list(map(weakref.ref, parts))
            del model, parts
            assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()
    assert len(step._cache.entries) == 1


class Onlooker:
    """A thread that runs `look` each time that a function calls `pause`."""

    def __init__(self, look):
        self.asked, self.answered, self.seen = threading.Lock(), threading.Lock(), []
        self.asked.acquire(), self.answered.acquire()
        threading.Thread(target=self.serve, args=(look,), daemon=True).start()

    def serve(self, look):
        while self.asked.acquire():
            try:
                self.seen.append(look())
            except Exception as error:
                self.seen.append(error)
            self.answered.release()

    def pause(self):
        self.asked.release()
        self.answered.acquire()


@pytest.mark.parametrize(
    "look",
    [
        td.Tensor.item,
        lambda x: (x * 1).item(),
        lambda x: td.jit(lambda y: y + 0)(x).item(),
        lambda x: float(str(x)[7:12]),
    ],
    ids=["item", "operation", "jit", "print"],
)
def test_another_thread_gets_the_data_of_what_a_traced_function_stores(look):
    weight, state, kept = td.full(300, 2.0), SimpleNamespace(loss=None), []
    onlooker = Onlooker(lambda: kept.append(state.loss) or look(state.loss))

    @td.jit
    def step(x):
        for power in (1, 2):
            state.loss = (weight * x**power).sum()
            onlooker.pause()
            weight.assign(weight + 1)

    data = np.full(300, 3, "float32")
    step(data)
    step(data)
    data[:] = 0
    assert onlooker.seen == [1800, 8100] and state.loss.item() == 13500 and step.traces == 1
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(look, kept)) == [1800, 8100]


def test_a_primitive_is_not_run_again_for_another_thread():
    state, double = SimpleNamespace(y=None), td.primitive(lambda x: 2 * x)
    onlooker = Onlooker(lambda: state.y.item())

    def step(x):
        state.y = double(x)
        onlooker.pause()

    td.jit(step)(td.ones(()))
    assert "another thread is tracing" in str(onlooker.seen[0]) and state.y.item() == 2


def test_another_thread_never_sees_a_stand_in_that_the_function_stores():
    state = SimpleNamespace(rate=0.0)
    onlooker = Onlooker(lambda: type(state.rate))

    @td.jit
    def step(x, rate):
        state.rate = rate
        onlooker.pause()
        return x * rate

    assert [step(td.ones(()), rate).item() for rate in (1.0, 2.0, 3.0)] == [1, 2, 3]
    assert set(onlooker.seen) == {float} and state.rate == 3


def test_what_another_thread_appends_during_a_trace_is_kept_once():
    log, pending = [], [td.full((), 9.0)]
    onlooker = Onlooker(lambda: pending and log.append(pending.pop()))

    @td.jit
    def step(x):
        log.append(x * 2)
        onlooker.pause()

    for value in (1.0, 2.0, 3.0):
        step(td.full((), value))
    assert [x.item() for x in log] == [2, 9, 4, 6] and step.traces == 2


@pytest.mark.parametrize("total", [lambda table: sum(table.values()), lambda table: sum([table[k] for k in table])])
def test_what_another_thread_does_to_a_dict_during_a_trace_is_not_repeated(total):
    table, pending = {"a": 1, "b": 2}, [{"b": 5}]
    onlooker = Onlooker(lambda: pending and table.update(pending.pop()))

    @td.jit
    def step(x):
        y = x * total(table)
        onlooker.pause()
        return y

    assert step(td.ones(())).item() == 6 and table["b"] == 5
    table["b"] = 2
    assert step(td.ones(())).item() == 3 and table["b"] == 2


@pytest.mark.parametrize("transform", [td.jit, td.vmap])
def test_a_signal_handler_is_no_part_of_the_traced_function(transform):
    weight, seen = td.full((), 3.0), []

    def handler(number, frame):
        seen.append((time.time() > 0, (weight * 2).item()))

    def interrupt():
        signal.raise_signal(signal.SIGINT)

    onlooker, previous = Onlooker(interrupt), signal.signal(signal.SIGINT, handler)
    try:
        result = transform(lambda x: onlooker.pause() or x * weight)(td.ones(2))
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert seen == [(True, 6)] and result.tolist() == [3, 3]


def test_signals_that_arrive_while_garbage_is_collected_do_not_crash_a_trace():
    script = """
import gc, signal
import tinygrad_de as td
from tinygrad_de.programs.replay import tracing

signal.signal(signal.SIGINT, lambda *_: None)
gc.callbacks.append(interrupt := lambda *_: signal.raise_signal(signal.SIGINT))
with tracing("a test"):
    x = td.ones(2)
    for step in range(200):
        gc.set_threshold(step % 7 + 1)
        with td.no_grad():
            x = x + 1
gc.callbacks.remove(interrupt)
print(td.ones(2, requires_grad=True) * 2)
"""
    found = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONMALLOC": "debug"})
    assert found.strip() == b"Tensor([2., 2.], requires_grad=True)"
