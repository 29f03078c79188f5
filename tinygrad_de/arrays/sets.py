"""Distinct values, membership, and the positions of true elements."""

import math
from typing import Any

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.conversion import astype, detach
from tinygrad_de.arrays.creation import iota, ones, ones_like, zeros
from tinygrad_de.arrays.elementwise import isnan, minimum, where
from tinygrad_de.arrays.indexing import nonzero, segment_sum, take
from tinygrad_de.arrays.joining import concatenate, stack
from tinygrad_de.arrays.operands import require, together
from tinygrad_de.arrays.shaping import moveaxis, one_axis, with_shape
from tinygrad_de.arrays.sorting import argsort, searchsorted, sort
from tinygrad_de.engine.dtypes import BOOL, INT64
from tinygrad_de.engine.modes import composite, current_mode, user_site
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.engine.tracing import TraceError

__all__ = ["argwhere", "isin", "unique"]

_FEW = 32
"""Up to this many values, comparing with each is faster than searching."""


def _refuse_tracing(operation: str) -> None:
    if (trace := current_mode().trace) is not None:
        raise TraceError(
            f"{user_site()}: the shape of {operation}'s result depends on data, which {trace.purpose} does not have "
            "while it traces. Give the most that there can be as size=n"
        )


def _room(operation: str, size: int, needed: Tensor) -> int:
    size = as_count(operation, "size", size, least=0)
    require(needed <= size, f"{operation}: found more than size={size} results. Give a larger size")
    return size


@composite
def argwhere(x: TensorLike, *, size: int | None = None, fill_value: int = -1) -> Tensor:
    """The positions of the non-zero elements, a row for each. Under `jit`, give a `size` to fill the rows up to.

    >>> argwhere(Tensor([[0, 5], [7, 0]]))
    Tensor([[0, 1],
            [1, 0]])
    """
    x = as_tensor(x)
    if not x.ndim:
        return argwhere(x[None], size=size)[:, :0]
    if size is None:
        _refuse_tracing("argwhere")
        return stack(nonzero(x), 1)
    found = with_shape(astype(x, BOOL), (x.size,))
    count = found.sum()
    size = _room("argwhere", size, count)
    flat = segment_sum(iota(x.size, x.device), where(found, minimum(found.cumsum() - 1, size), size), size + 1)[:size]
    columns = [flat // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)]
    return where(iota(size, x.device)[:, None] < count, stack(columns, 1), fill_value)


@composite
def isin(element: TensorLike, test_elements: TensorLike, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each element is among `test_elements` or, with `invert`, is not.

    >>> isin(Tensor([1, 2, 3]), [3, 1])
    Tensor([ True, False,  True])
    """
    listed = list(test_elements) if isinstance(test_elements, set | frozenset | range) else test_elements
    element, values = map(detach, together(element, listed))
    values = with_shape(values, (values.size,))
    if len(values) <= _FEW:
        found = (with_shape(values, values.shape + (1,) * element.ndim) == element).any(0)
    else:
        values = sort(values)
        found = take(values, searchsorted(values[:-1], element)) == element
    return ~found if invert else found


@composite
def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: TensorLike = False,
) -> Any:
    """The distinct values, or slices along `axis`, in sorted order. The gradient of each goes to its first occurrence.

    On request a tuple also holds where each first occurs, which of them each element is, and how often each occurs.
    NaNs count as equal. Under `jit`, give a `size`: values are filled up to it with `fill_value`, and the rest with 0.

    >>> unique(Tensor([3, 1, 3]), return_counts=True)
    (Tensor([1, 3]), Tensor([1, 2]))
    """
    given = as_tensor(x)
    x, place = one_axis(given, axis, "unique")
    rows = moveaxis(x, place, 0)
    order, starts = _runs(with_shape(detach(rows), (len(rows), math.prod(rows.shape[1:]))))
    count, groups = starts.sum(), starts.cumsum() - 1
    if size is None:
        _refuse_tracing("unique")
        room, first = int(count), order[starts]
        values = take(rows, first, 0)
    else:
        room = _room("unique", size, count)
        first = segment_sum(where(starts, order, 0), groups, room)
        used = with_shape(iota(room, x.device) < count, (room,) + (1,) * (x.ndim - 1))
        taken = take(rows, first, 0) if len(rows) else zeros((room, *rows.shape[1:]), x.dtype, device=x.device)
        values = where(used, taken, fill_value)
    results = [moveaxis(values, 0, place)]
    if return_index:
        results.append(first)
    if return_inverse:
        results.append(with_shape(segment_sum(groups, order, len(rows)), given.shape if axis is None else order.shape))
    if return_counts:
        results.append(segment_sum(ones_like(groups, INT64), groups, room))
    return tuple(results) if len(results) > 1 else results[0]


def _runs(table: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts the rows of a matrix, and whether each row in that order differs from the one before."""
    order = argsort(table[:, -1]) if table.shape[1] else iota(len(table), table.device)
    for column in reversed(range(table.shape[1] - 1)):
        order = order[argsort(table[:, column][order])]
    ordered = table[order]
    before, after = ordered[:-1], ordered[1:]
    differs = ((before != after) & ~(isnan(before) & isnan(after))).any(1)
    return order, concatenate([ones(min(len(table), 1), BOOL, device=table.device), differs])
