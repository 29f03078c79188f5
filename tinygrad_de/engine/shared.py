"""The state that all threads add to: the random numbers' counter, and a lock for it and for gradients."""

import os

import numpy as np

from tinygrad_de.cpython import fork_safe_lock
from tinygrad_de.engine.tensor import wrap


def entropy() -> np.ndarray:
    return np.frombuffer(os.urandom(8), np.uint64).reshape(()).copy()


RANDOM_STATE = wrap(entropy())
SHARED_STATE = fork_safe_lock()
"""Held from reading such a value to writing the next one."""
