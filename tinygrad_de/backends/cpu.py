"""The NumPy backend."""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.backends.base import Array, Backend

# NumPy keeps its error settings in a context variable. Running in a copy of a prepared context silences warnings
# (the side of a `where` that is not taken may overflow) at a tenth of the cost of `np.errstate`.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
quiet_context = _QUIET.copy

_LONG_DOT = 10_000  # A longer one of float64 wakes OpenBLAS's threads.


def has_nan(x: Any) -> bool:
    """Of an array of floats. A dot product is the quickest way to look."""
    if x.size > _LONG_DOT and 0 in x.strides:  # Such as the gradient of a sum, which repeats one element.
        x = x[tuple([slice(None if stride else 1) for stride in x.strides])]
    flat = x.ravel("K")
    probe = flat.dot(flat) if flat.size < _LONG_DOT or flat.itemsize == 4 else flat.max()
    return probe != probe  # type: ignore[no-any-return]


class NumPyBackend(Backend):
    device = "cpu"
    xp = np

    def run(self, kernel: Callable[..., Array], /, *arrays: Array, **attributes: Any) -> Array:
        result = quiet_context().run(kernel, np, *arrays, **attributes)
        return tuple(map(np.asarray, result)) if type(result) is tuple else np.asarray(result)

    def from_host(self, array: np.ndarray) -> Array:
        return array

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)
