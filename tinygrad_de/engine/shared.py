"""The state that all threads add to: the random numbers' counter, and a lock for it and for gradients."""

import os
import threading

import numpy as np

from tinygrad_de.engine.tensor import wrap


def entropy() -> np.ndarray:
    return np.frombuffer(os.urandom(8), np.uint64).reshape(()).copy()


RANDOM_STATE = wrap(entropy())
SHARED_STATE = threading.RLock()
"""Held from reading such a value to writing the next one."""

if hasattr(os, "register_at_fork"):  # The thread that held it does not exist in the child.
    os.register_at_fork(after_in_child=SHARED_STATE._at_fork_reinit)  # type: ignore[attr-defined]
