"""Dividing examples into training, validation and test parts, and resampling them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.training.data import equal_rows, is_table


def split(
    arrays: Sequence[Any],
    fractions: Sequence[float] = (0.8, 0.2),
    *,
    classes: Any = None,
    groups: Any = None,
    times: Any = None,
    seed: int = 0,
) -> list[tuple[np.ndarray, ...]]:
    """One tuple of arrays for each fraction. Rows are dealt at random, unless one of these has a value for each row:

    Args:
        classes: Each part gets its share of each class.
        groups: Rows of one group, such as one patient or one writer, stay in one part.
        times: Each part is later than the one before, and in order of time. For rows in order pass `range(len(x))`.

    >>> (x_train,), (x_test,) = split((np.arange(5),), (0.6, 0.4), times=[9, 8, 7, 6, 5])
    >>> x_train, x_test
    (array([4, 3, 2]), array([1, 0]))
    """
    found = equal_rows(arrays, "split")
    shares = np.asarray(fractions, float)
    if shares.ndim != 1 or not (shares > 0).all() or abs(shares.sum() - 1) > 1e-6:
        raise ValueError(f"split: fractions must be positive and add up to 1, as (0.8, 0.2) do, got {fractions!r}")
    given = {name: x for name, x in {"classes": classes, "groups": groups, "times": times}.items() if x is not None}
    if len(given) > 1:
        raise ValueError(f"split: got {' and '.join(given)}. Pass only one of them")
    count, generator = len(found[0]), np.random.default_rng(seed)

    # Each row gets a rank. Parts are runs of ranks, and rows of equal rank are never parted.
    rank = generator.permutation(count)
    for name, labels in given.items():
        codes = _codes(equal_rows((found[0], labels), f"split by {name}")[1], name)
        if name == "classes":
            rank = _interleave(codes, rank)
        else:
            rank = codes if name == "times" else generator.permutation(codes.max() + 1)[codes]
    places = np.cumsum(np.bincount(rank))
    cuts = [places[np.abs(places - count * share).argmin()] for share in np.cumsum(shares)[:-1]]
    parts = np.split(np.argsort(rank, kind="stable"), cuts)
    if not all(map(len, parts)):
        units = "distinct " + next(iter(given)) if given and classes is None else "rows"
        raise ValueError(f"split: fractions {tuple(fractions)} of {len(places)} {units} leave a part empty. Raise it")
    return [_take(arrays, found, rows) for rows in parts]


def _take(given: Sequence[Any], found: list[np.ndarray], rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """A table with text stays a table, so that its columns keep their names and types."""
    return tuple(
        data.iloc[rows] if is_table(data) and data.ndim == 2 and array.dtype == object else array[rows]
        for data, array in zip(given, found)
    )


def _codes(labels: np.ndarray, name: str) -> np.ndarray:
    """Labels as integers from 0, in sorted order."""
    if labels.ndim != 1 or (labels != labels).any():
        raise ValueError(f"split: {name} needs one value for each row and no gaps, got shape {labels.shape} or NaN")
    if name == "times" and labels.size and isinstance(labels[0], str | bytes):
        raise TypeError(f"split: times are text, such as {labels[0]!r}, which may sort wrongly. Parse them as dates")
    return np.unique(labels, return_inverse=True)[1]


def _interleave(codes: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
    """Ranks that spread each class evenly, so that any run of them holds the classes in proportion."""
    sizes = np.bincount(codes)
    within = np.argsort(np.lexsort((shuffled, codes))) - (np.cumsum(sizes) - sizes)[codes]
    return np.argsort(np.lexsort((shuffled, (within + 0.5) / sizes[codes])))


def bootstrap(arrays: Sequence[Any], repeats: int, *, seed: int = 0) -> Iterator[tuple[np.ndarray, ...]]:
    """`repeats` training sets of the original size, drawn with replacement.

    >>> [x.shape for x, y in bootstrap((np.ones((6, 2)), np.ones(6)), 2)]
    [(6, 2), (6, 2)]
    """
    as_count("bootstrap", "repeats", repeats)
    found, generator = equal_rows(arrays, "bootstrap"), np.random.default_rng(seed)
    draws = (generator.integers(len(found[0]), size=len(found[0])) for _ in range(repeats))
    return (_take(arrays, found, rows) for rows in draws)
