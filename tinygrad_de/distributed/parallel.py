"""The wrapper that splits each batch between the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.arrays.padding import pad
from tinygrad_de.distributed import world
from tinygrad_de.distributed.collectives import localized, summed
from tinygrad_de.distributed.independence import check_rows, is_splittable
from tinygrad_de.engine.tensor import Tensor, as_tensor
from tinygrad_de.nn.joined import JOINED
from tinygrad_de.nn.module import Module
from tinygrad_de.programs.journal import substituted
from tinygrad_de.programs.trees import flatten, unflatten


class DataParallel(Module):
    """Run a module on all ranks, each on its own rows of the batch, with the result of one process on the whole.

    Every rank passes the whole batch and gets the whole output, so losses, metrics, clipping, `td.jit` and `td.fit`
    need no change. `backward` leaves the whole batch's gradients on every rank. Making the wrapper copies rank 0's
    weights and random state to all. Random numbers drawn inside the module differ between ranks.

    Positional arrays are split along their first axis, and the outputs are joined along theirs. Keyword arguments go
    to every rank whole. `state_dict` has the module's own keys. A module that mixes its rows, or keeps anything
    computed from them, is refused with a ValueError. One whose rows cannot be proved independent from its trace is
    computed whole on every rank, with a warning.

    Attributes:
        module: The wrapped module. Call it to compute on one rank alone.
    """

    def __init__(self, module: Module) -> None:
        if not isinstance(module, Module) or any(isinstance(inner, DataParallel) for inner in module.modules()):
            raise TypeError(f"DataParallel: got {type(module).__name__}. Pass an nn.Module, and wrap it only once")
        self.module = module
        tensors = [*module.parameters(), *module.buffers(), random.STATE]
        for tensor, array in zip(tensors, world.first_ranks([tensor.numpy() for tensor in tensors])):
            tensor.assign(array)

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return world.rank()

    def barrier(self) -> None:
        """Wait for all ranks, as between one writing a file and the others reading it."""
        world.agree("wait at a barrier", None)

    def state_dict(self, *, keep_vars: bool = False) -> dict[str, Tensor]:
        return self.module.state_dict(keep_vars=keep_vars)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten(args)
        batch = {place: as_tensor(x) for place, x in enumerate(leaves) if isinstance(x, Tensor | np.ndarray)}
        if len({x.shape[:1] or None for x in batch.values()} | {None}) != 2 or not all(x.ndim for x in batch.values()):
            raise ValueError(
                f"DataParallel: the positional arrays have shapes {[x.shape for x in batch.values()]}, but need one "
                "batch size on their first axis. Pass what should not be split as a keyword argument"
            )
        rows = len(next(iter(batch.values())))
        # Code often treats a lone row otherwise, so no rank works on fewer than two.
        counts = {max(count, 2) for count in (rows // world.size(), -(-rows // world.size()))}
        if world.is_alone() or rows <= 2 or not is_splittable(self.module, args, kwargs, [rows, *sorted(counts)]):
            return self.module(*args, **kwargs)
        start, stop = (-(-rows * rank // world.size()) for rank in (self.rank, self.rank + 1))
        # A rank with one row takes it twice. One with none takes the last, to join in the exchanges, and drops it.
        taken = slice(start, stop) if stop - start > 1 else [min(start, rows - 1)] * 2

        shared = [*self.module.parameters(), *self.module.buffers(), *batch.values(), *flatten(kwargs)[0]]
        with _summing_gradients(shared), _own_random_numbers(), _joined_statistics(stop - start, rows):
            shares = [batch[place][taken] if place in batch else leaf for place, leaf in enumerate(leaves)]
            outputs, structure = flatten(self.module(*unflatten(structure, shares), **kwargs))

        own = {place: y for place, y in enumerate(outputs) if isinstance(y, Tensor)}
        for y in own.values():
            check_rows(y, max(stop - start, 2))
        placed = [pad(y[: stop - start], [(start, rows - stop), *[(0, 0)] * (y.ndim - 1)]) for y in own.values()]
        joined = dict(zip(own, summed(placed, "join outputs", rows=[x.detach() for x in batch.values()])))
        return unflatten(structure, [joined.get(place, y) for place, y in enumerate(outputs)])


@dataclass(frozen=True)
class _Join:
    """From a mean over this rank's `share` of the rows to that over all rows."""

    share: float

    def __call__(self, mean: Tensor) -> Tensor:
        return localized(summed([mean * self.share], "join batch statistics"))[0]


@contextmanager
def _joined_statistics(own: int, rows: int) -> Iterator[None]:
    """Let batch normalisation find the whole batch's means from those of this rank's `own` rows."""
    token = JOINED.set((_Join(own / rows), rows / max(own, 2)))
    try:
        yield
    finally:
        JOINED.reset(token)


def _summing_gradients(values: Sequence[object]) -> AbstractContextManager[None]:
    """Whatever gradient the block's work sends to these tensors is summed over the ranks on its way."""
    tensors = list({id(x): x for x in values if isinstance(x, Tensor) and x.requires_grad}.values())
    return substituted(zip(tensors, localized(tensors)))


@contextmanager
def _own_random_numbers() -> Iterator[None]:
    """Jump 2**48 draws ahead for each rank, and back. Outside, all ranks keep the state that one process would have."""
    jump = (world.rank() * random.INCREMENT << 48) % 2**64
    random.STATE.assign(random.STATE + jump)
    try:
        yield
    finally:
        random.STATE.assign(random.STATE - jump)
