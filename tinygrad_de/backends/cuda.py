"""The CuPy backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tinygrad_de.backends.base import Array, Backend


def linalg_errors(xp: Any) -> AbstractContextManager[Any]:
    """Make `xp.linalg` raise LinAlgError when it fails, as NumPy's does. CuPy's returns what it has got so far."""
    if xp is np:
        return nullcontext()
    import cupyx

    return cupyx.errstate(linalg="raise")  # type: ignore[no-any-return]


class CuPyBackend(Backend):
    def __init__(self, device: str, index: int) -> None:
        try:
            import cupy
        except ImportError as error:
            raise RuntimeError(
                f"device {device!r} needs CuPy: install the extra 'cuda12' or 'cuda13', or use device 'cpu'"
            ) from error
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:  # CuPy imports without a driver, and fails at first use.
            raise RuntimeError(f"device {device!r}: no usable GPU was found ({error}); use device 'cpu'") from error
        if index >= count:
            raise RuntimeError(f"device {device!r}: this machine has {count} GPU(s), numbered from 0")
        self.device, self.index, self.xp = device, index, cupy

    def run(self, kernel: Callable[..., Array], /, *arrays: Array, **attributes: Any) -> Array:
        with self.xp.cuda.Device(self.index):
            return kernel(self.xp, *arrays, **attributes)

    def from_host(self, array: np.ndarray) -> Array:
        return self.run(lambda xp: xp.asarray(array))

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(self.run(lambda xp: array.get()))
