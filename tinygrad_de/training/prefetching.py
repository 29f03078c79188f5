"""Loading the next batches in threads, while the caller works on the present one."""

import collections
import itertools
import random as python_random
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import numpy as np

from tinygrad_de.arrays import random

END = object()
"""What a job returns when its stream has ended."""

_AHEAD = 2  # Batches for each thread.


def foreign_random_state() -> tuple[Any, Any]:
    """The state of `np.random` and of `random`, in plain values."""
    kind, words, *rest = np.random.get_state()
    return (kind, np.asarray(words).tolist(), *rest), python_random.getstate()


def set_foreign_random_state(state: tuple[Any, Any]) -> None:
    np.random.set_state(state[0])
    python_random.setstate(state[1])


def prefetched(jobs: Iterator[Callable[[], Any]], workers: int) -> Iterator[Any]:
    """Each job's result, in order. The first runs here, which shows whether the jobs draw from `td.random`."""
    results = itertools.takewhile(lambda result: result is not END, (job() for job in jobs))
    if not workers:
        yield from results
        return
    own = random.STATE.item()
    batch = next(results, END)
    if batch is not END and random.STATE.item() != own:  # Threads would race the caller's dropout for these numbers.
        yield from itertools.chain([batch], results)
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
