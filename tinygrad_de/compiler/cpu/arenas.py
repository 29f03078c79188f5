"""Working memory that programs share. There is one arena for each call in progress, however many programs exist."""

import ctypes
import sys
import weakref

import numpy as np

from tinygrad_de.compiler.memory import aligned_empty
from tinygrad_de.engine.dtypes import BYTE

_LARGEST_OWN = 64 * 1024  # Borrowing takes a microsecond, which a program this small would notice.
_LARGE = 4 << 20

IDLE: dict[int, np.ndarray] = {}
"""Put an arena back under its key. That takes no call, after which Python could raise a pending Ctrl-C."""


def need(owner: object, size: int) -> int:
    """The bytes that a program should borrow, or 0 if it should keep its own. They are freed when `owner` goes."""
    if size <= _LARGEST_OWN:
        return 0
    weakref.finalize(owner, _forget, size).atexit = False
    return size


def _forget(size: int) -> None:
    for key, arena in list(IDLE.items()):
        if len(arena) == size:
            IDLE.pop(key, None)


def _release_freed_memory() -> None:
    """Compiling frees tens of megabytes in small pieces. glibc keeps them, though they cannot serve a large arena."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def borrow(size: int) -> tuple[int, np.ndarray]:
    try:
        key, arena = IDLE.popitem()
        if len(arena) >= size:
            return key, arena
        del arena
    except KeyError:
        pass
    if size >= _LARGE:
        _release_freed_memory()
    arena = aligned_empty((size,), BYTE)
    return id(arena), arena
