"""`DataLoader`: batches from arrays, from a dataset of examples, or from a stream."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.programs.trees import flatten
from tinygrad_de.training.data import equal_rows, is_table, to_array
from tinygrad_de.training.prefetching import END, prefetched

Data: TypeAlias = Any
"""A `DataLoader`, or what one takes: arrays such as `(x, y)`, a dataset of such examples, or an iterable of batches."""

DEFAULT_BATCH_SIZE = 32
_IMMUTABLE = (int, float, np.generic, str, type(None))


class DataLoader:
    """Batches of NumPy arrays. Each pass is an epoch, with an order of its own if `shuffle`.

    The order depends only on `seed` and `epoch`, so these two numbers resume it. Without a seed, the first epoch draws
    one from the generator that `td.manual_seed` sets. The last batch may be short, unless `drop_last`.

    Args:
        dataset: A tuple of arrays or pandas tables, with one row for each example. Or any object with `__len__` and
            `__getitem__`, whose examples are arrays and numbers, in tuples and dicts. Or any iterable of batches, or a
            function that returns one for each epoch.
        batch_size: 32 by default. If it is given with an iterable, the items are examples, to be grouped.
        collate_fn: Makes a batch of a list of examples. By default they are stacked.
        num_workers: The threads that load the next batches in the meantime. Arrays in memory need none.

    >>> loader = DataLoader((np.arange(5), np.arange(5) * 10), batch_size=2)
    >>> [y.tolist() for x, y in loader]
    [[0, 10], [20, 30], [40]]
    >>> [batch["square"].tolist() for batch in DataLoader(({"square": n * n} for n in range(5)), batch_size=3)]
    [[0, 1, 4], [9, 16]]
    """

    def __init__(
        self,
        dataset: Data,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 1,
    ) -> None:
        self.dataset, self.shuffle, self.drop_last, self.collate_fn = dataset, shuffle, drop_last, collate_fn
        self.batch_size = as_count("DataLoader", "batch_size", DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
        self.num_workers = as_count("DataLoader", "num_workers", num_workers, least=0)
        self.seed, self.epoch = None if seed is None else as_count("DataLoader", "seed", seed, least=0), 0
        self.groups_examples = batch_size is not None or collate_fn is not None
        kind = _kind(dataset, self.groups_examples, collate_fn is not None)
        self.arrays = equal_rows(dataset, "DataLoader") if kind == "arrays" else None
        self.examples = None if kind == "stream" else len(dataset if self.arrays is None else self.arrays[0])
        self.in_memory = kind == "arrays" and not collate_fn and not any(isinstance(x, np.memmap) for x in dataset)
        self._begun: tuple[list[Any], Iterator[Any]] | None = None
        if self.examples is None and shuffle:
            raise ValueError("DataLoader: an iterable has its own order. To shuffle, give it __len__ and __getitem__")
        if self.examples == 0:
            raise ValueError("DataLoader: the dataset holds no example")
        if self.rows_per_epoch == 0:
            raise ValueError(
                f"DataLoader: drop_last leaves nothing of {self.examples} examples. "
                f"Lower batch_size from {self.batch_size}"
            )

    @property
    def rows_per_epoch(self) -> int | None:
        """None for an iterable."""
        if self.examples is None or not self.drop_last:
            return self.examples
        return self.examples - self.examples % self.batch_size

    @property
    def single_use(self) -> bool:
        """Whether the data is a generator or the like, which gives only one epoch."""
        return isinstance(self.dataset, Iterator) and type(self.dataset).__module__ in ("builtins", "itertools")

    def __len__(self) -> int:
        if self.rows_per_epoch is not None:
            return -(-self.rows_per_epoch // self.batch_size)
        count, size = len(self.dataset), self.batch_size if self.groups_examples else 1
        return count // size if self.drop_last else -(-count // size)

    def next_order(self) -> np.ndarray:
        """Begin an epoch: the numbers of its rows, in order."""
        self.epoch += 1
        order = np.arange(self.examples or 0)
        if self.shuffle:
            if self.seed is None:
                self.seed = int(random.randint(0, 2**31 - 1, ()))
            np.random.default_rng([self.seed, self.epoch]).shuffle(order)
        return order[: self.rows_per_epoch]

    def __iter__(self) -> Iterator[Any]:
        order, size = self.next_order(), self.batch_size
        if self.examples is None:
            head, batches = self._begun or ([], self._stream())
            self._begun = None
            reads = itertools.repeat(functools.partial(next, batches, END))
            return itertools.chain(head, prefetched(reads, min(self.num_workers, 1)))
        jobs = (functools.partial(self._batch, order[start : start + size]) for start in range(0, len(order), size))
        return prefetched(jobs, 0 if self.in_memory else self.num_workers)

    def sample(self, rows: int = 1) -> list[Any]:
        """Whole batches that hold `rows` examples, evenly spread; of an iterable, its first. No epoch is used up."""
        if self.examples is None:
            if self._begun is None:
                batches = self._stream()
                self._begun = [next(batches)], batches
            return self._begun[0]
        size = min(self.batch_size, self.examples)
        count = min(-(-rows // size), self.examples // size)
        chosen = np.linspace(0, self.examples - 1, count * size).round().astype(int)
        return [self._batch(part) for part in chosen.reshape(count, size)]

    def rewind(self) -> None:
        """Forget what `sample` has read of an iterable that can begin again."""
        if not self.single_use:
            self._begun = None

    def _batch(self, rows: np.ndarray) -> Any:
        if self.arrays is None:
            return self._collated(self.dataset[row] for row in rows.tolist())
        batch = tuple([array[rows] for array in self.arrays])
        return batch if self.collate_fn is None else self._collated(zip(*batch))

    def _stream(self) -> Iterator[Any]:
        items = iter(self.dataset if isinstance(self.dataset, Iterable) else self.dataset())
        batches = self._grouped(items) if self.groups_examples else map(_own_arrays, items)
        first = next(batches, END)
        if first is END:
            raise ValueError(
                "DataLoader: the iterable gave no batch. A generator is used up after one epoch: "
                "pass the function that makes it, or an object with __iter__"
            )
        yield from itertools.chain([first], batches)

    def _grouped(self, items: Iterator[Any]) -> Iterator[Any]:
        if self.collate_fn is None:
            items = map(_own_arrays, items)
        while examples := list(itertools.islice(items, self.batch_size)):
            if len(examples) == self.batch_size or not self.drop_last:
                yield self._collated(examples)

    def _collated(self, examples: Iterable[Any]) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(list(examples))
        return _stacked(list(map(_own_arrays, examples)), "the examples")

    def __repr__(self) -> str:
        held = type(self.dataset).__name__ if self.examples is None else f"{self.examples} examples"
        return f"DataLoader({held}, batch_size={self.batch_size}, shuffle={self.shuffle})"


def _own_arrays(item: Any) -> Any:
    """An example or a batch as copies, since a reader may fill one buffer again and again.

    Inside it, a list of numbers is one array.
    """
    kind = type(item)
    if kind is np.ndarray:  # These two come first for speed: they are nearly all that a dataset gives.
        return item.copy()
    if kind is tuple:
        return tuple([part.copy() if type(part) is np.ndarray else _own_part(part) for part in item])
    if isinstance(item, Mapping):
        return {key: _own_part(part) for key, part in item.items()}
    if isinstance(item, tuple | list):
        parts = [_own_part(part) for part in item]
        return kind(*parts) if hasattr(item, "_fields") else tuple(parts)
    return item if isinstance(item, _IMMUTABLE) else np.array(to_array(item))


def _own_part(part: Any) -> Any:
    if isinstance(part, _IMMUTABLE):
        return part
    if isinstance(part, list) and all(np.isscalar(leaf) for leaf in flatten(part)[0]):
        return np.array(part)
    return _own_arrays(part)


def _stacked(examples: Sequence[Any], what: str) -> Any:
    """Examples in equal tuples and dicts, as one such of arrays."""
    first = examples[0]
    if isinstance(first, tuple | dict):
        outline: Callable[[Any], object] = len if isinstance(first, tuple) else frozenset
        if len(set(map(type, examples))) > 1 or len(set(map(outline, examples))) > 1:
            raise ValueError(f"DataLoader: {what} differ in their parts or keys. Give each the same")
        if isinstance(first, dict):
            return {key: _stacked([example[key] for example in examples], f"the parts {key!r}") for key in first}
        parts = [_stacked(column, f"the parts {number}") for number, column in enumerate(zip(*examples))]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    try:
        return np.array(examples)
    except ValueError:
        raise ValueError(
            f"DataLoader: {what} have shapes {sorted(set(map(np.shape, examples)))[:4]}, which do not stack. "
            "Pad them to one shape, or pass collate_fn"
        ) from None


def _kind(data: Data, grouped: bool, collated: bool) -> str:
    """Whether the data is "arrays", a "dataset" of examples by number, or a "stream"."""
    if isinstance(data, tuple):
        return "arrays"
    if isinstance(data, list):
        return "dataset" if collated else _kind_of_list(data, grouped)
    one_array = hasattr(data, "__array__") or is_table(data) or isinstance(data, Mapping | str)
    if not one_array and hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        return "dataset"
    if not one_array and (isinstance(data, Iterable) or callable(data)):
        return "stream"
    raise TypeError(
        "DataLoader: expected a tuple of arrays such as (x, y), a dataset with __len__ and __getitem__, or an iterable "
        f"of batches, got {type(data).__name__}"
    )


def _kind_of_list(data: list[Any], grouped: bool) -> str:
    """A list may be `[x, y]`, or hold examples, or hold batches, whose arrays have one length."""
    first = data[0] if data else ()
    if not (isinstance(first, tuple | Mapping) or (isinstance(first, list) and len(first) < len(data))):
        return "arrays"
    if grouped or not data:
        return "dataset"
    outlines = [[np.shape(x) for x in flatten(_own_arrays(item))[0]] for item in data[:8]]
    if not all(all(shapes) and len({shape[0] for shape in shapes}) == 1 for shapes in outlines):
        return "dataset"
    if all(len(shape) == 1 for shape in outlines[0]):
        raise ValueError(
            f"DataLoader: the list's items hold arrays of shapes {outlines[0]}, so they may be examples or batches. "
            "For examples pass batch_size, and for batches pass lambda: the_list"
        )
    return "stream"
