"""The processes of an MPI job, and exchanges between them that end in an error rather than a hang."""

import atexit
import functools
import multiprocessing
import os
import struct
import sys
import time
import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np

_HEADER = struct.Struct("<qq")  # Checksums of what a rank is about to do, and of its batch.
_LEAVING = -1  # No checksum is negative.

_LAUNCHER_RANKS = ("PMI_RANK", "PMIX_RANK")
_MEMBER = "TINYGRAD_DE_RANK"
"""The variable in which a rank tells the processes that it starts its process id, its rank and the job's size."""


def _launched_rank() -> int | None:
    return next((int(os.environ[name]) for name in _LAUNCHER_RANKS if name in os.environ), None)


def _parent_rank() -> tuple[int, int] | None:
    """The rank that started this process, and the job's size, if one did.

    Such a process inherits the launcher's variables but is no part of the job, which it would abort by joining.
    """
    if _MEMBER in os.environ:
        process, rank, size = map(int, os.environ[_MEMBER].split())
        return None if process == os.getpid() else (rank, size)
    # The rank had not joined yet. While a new worker imports the main script, only `_inheriting` shows what it is.
    worker = multiprocessing.parent_process() or getattr(multiprocessing.current_process(), "_inheriting", False)
    if worker and (launched := _launched_rank()) is not None:
        return launched, int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or launched + 1)
    return None


@functools.cache
def _world() -> Any:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError("td.distributed needs mpi4py and an MPI library: install the extra 'mpi'") from error
    world = MPI.COMM_WORLD.Dup()  # Apart from any messages of the user's own.
    if world.size > 1 or _launched_rank() is not None:
        os.environ[_MEMBER] = f"{os.getpid()} {world.rank} {world.size}"
    if world.size == 1:
        return world
    report = sys.excepthook

    def abort(*exception: Any) -> None:
        report(*exception)
        if _parent_rank():
            return
        print(f"Rank {world.rank} failed, which ends the job.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
        MPI.COMM_WORLD.Abort(1)

    sys.excepthook = abort
    # Ranks that are still waiting for this one, as after a sys.exit(), find out from its last header.
    atexit.register(lambda: _parent_rank() or MPI.Is_finalized() or _headers(_HEADER.pack(_LEAVING, 0)))
    return world


@functools.cache
def _place(process: int) -> tuple[int, int, bool]:
    """What the three functions below return. It is kept by `process`, since a fork copies the cache."""
    if parent := _parent_rank():
        return *parent, True
    return _world().rank, _world().size, _world().size == 1


def rank() -> int:
    """This process's number, from 0. A process that a rank has started gets that rank's."""
    return _place(os.getpid())[0]


def size() -> int:
    """The number of processes. It is 1 without `mpiexec`."""
    return _place(os.getpid())[1]


def is_alone() -> bool:
    """Whether this process has none to exchange with: it is the only rank, or no rank at all."""
    return _place(os.getpid())[2]


def _headers(own: bytes) -> bytearray:
    world = _world()
    headers = bytearray(len(own) * world.size)
    world.Allgather(own, headers)
    return headers


@functools.lru_cache(maxsize=256)
def _checksum(action: str, layout: Hashable) -> int:
    return zlib.crc32(f"{action} {layout}".encode())


def agree(action: str, layout: Hashable, batch: bytes = b"") -> None:
    """Check that every rank is about to do the same. It comes before each exchange, and its size never varies."""
    if is_alone():
        return
    own = _checksum(action, layout), zlib.crc32(batch)
    header = _HEADER.pack(*own)
    headers = _headers(header)
    if headers == header * (len(headers) // _HEADER.size):
        return
    for other, (its_action, its_batch) in enumerate(_HEADER.iter_unpack(headers)):
        if its_action == _LEAVING:
            raise RuntimeError(
                f"DataParallel: rank {other} has exited, while rank {rank()} wants to {action}. "
                "Every rank must make every call. To run the model on one rank alone, call its .module"
            )
        if its_action != own[0]:
            raise RuntimeError(
                f"DataParallel: rank {rank()} wants to {action}, but rank {other} has other shapes or is at another "
                "call. Every rank must run the same model on the same whole batches, in the same order"
            )
        if its_batch != own[1]:
            raise RuntimeError(
                f"DataParallel: ranks {rank()} and {other} were given different batches. Pass the same whole batch on "
                "every rank, and shuffle with td.random or a fixed seed"
            )


def total(array: np.ndarray, action: str, layout: Hashable = None, batch: bytes = b"") -> np.ndarray:
    """The sum of an array over all ranks."""
    agree(action, (array.size, array.dtype.char, layout), batch)
    result = np.empty(array.shape, array.dtype)
    _world().Allreduce(np.asarray(array, order="C"), result)
    return result


def first_ranks(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Overwrite arrays in C order with those of rank 0, and return them."""
    agree("copy the weights of rank 0", tuple((array.shape, array.dtype.char) for array in arrays))
    for array in [] if is_alone() else arrays:
        _world().Bcast(array)
    return arrays


# A rank that fails before it has joined leaves the others waiting for it, so under a launcher each joins at once.
if _launched_rank() is not None:
    rank()
