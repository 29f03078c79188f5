"""Loading the next batches in threads, while the caller works on the present one."""

import collections
import itertools
import random as python_random
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import numpy as np

from tinygrad_de.arrays import random

END = object()
"""What a job returns when its stream has ended."""

_AHEAD = 2  # Batches for each thread.
_WORTH_A_THREAD = 5e-4  # Seconds. Handing a quicker batch over costs more than it hides.


def foreign_random_state() -> tuple[Any, Any]:
    """The state of `np.random` and of `random`, in plain values."""
    kind, words, *rest = np.random.get_state()
    return (kind, np.asarray(words).tolist(), *rest), python_random.getstate()


def set_foreign_random_state(state: tuple[Any, Any]) -> None:
    np.random.set_state(state[0])
    python_random.setstate(state[1])


def prefetched(jobs: Iterator[Callable[[], Any]], workers: int) -> Iterator[Any]:
    """Each job's result, in order. They run here until one takes long, and from then on in threads.

    Jobs that draw from `td.random` all run here: threads would race the caller's dropout for those numbers.
    """
    for job in jobs:
        state, start = random.STATE.item(), time.perf_counter()
        batch = job()
        if batch is END:
            return
        if random.STATE.item() != state:
            workers = 0
        if workers and time.perf_counter() - start > _WORTH_A_THREAD:
            break
        yield batch
    else:
        return
    pool = futures.ThreadPoolExecutor(workers, "DataLoader")
    pending: collections.deque[futures.Future[Any]] = collections.deque()
    try:
        while batch is not END:
            pending.extend(map(pool.submit, itertools.islice(jobs, _AHEAD * workers - len(pending))))
            yield batch
            batch = pending.popleft().result() if pending else END
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
