"""How batch normalisation finds the statistics of a batch that is split between processes."""

from collections.abc import Callable
from contextvars import ContextVar

from tinygrad_de.engine.tensor import Tensor


def unchanged(mean: Tensor) -> Tensor:
    return mean


ALONE = unchanged, 1
JOINED: ContextVar[tuple[Callable[[Tensor], Tensor], float]] = ContextVar("joined", default=ALONE)
"""A function from a mean over this process's rows to that over all rows, and how many times more rows those are."""


def joined() -> tuple[Callable[[Tensor], Tensor], float]:
    """Read here, and not in `nn.functional`, because `jit` watches this file's code."""
    return JOINED.get()
