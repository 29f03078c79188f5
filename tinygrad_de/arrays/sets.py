"""Distinct values, membership, and the positions of true elements."""

import math
from collections.abc import Sequence
from typing import Any

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.conversion import astype, detach
from tinygrad_de.arrays.creation import full, iota, ones
from tinygrad_de.arrays.elementwise import isnan, minimum, where
from tinygrad_de.arrays.indexing import nonzero, segment_sum, take
from tinygrad_de.arrays.joining import concatenate, diff, stack
from tinygrad_de.arrays.operands import require, together
from tinygrad_de.arrays.padding import pad
from tinygrad_de.arrays.shaping import moveaxis, one_axis, with_shape
from tinygrad_de.arrays.sorting import argsort, searchsorted
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import BOOL
from tinygrad_de.engine.modes import composite, current_mode, user_site
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.ops.primitive import Primitive, like_first

__all__ = ["argwhere", "isin", "unique"]

_FEW = 32
"""Up to this many values, comparing with each is faster than searching."""


def _unsorted(grad: Tensor, output: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    (x,) = inputs
    starts = with_shape(iota(math.prod(x.shape[:-1]), x.device) * x.shape[-1], (*x.shape[:-1], 1))
    return [with_shape(segment_sum(grad, argsort(x) + starts, x.size), x.shape)]


# `sort` along the last axis. Sorting values is some 30 times faster than finding their positions, so this leaves the
# positions to the backward pass.
SORTED = Primitive("sorted", "host", lambda xp, x: xp.sort(x, -1), like_first, joint_rule=_unsorted)


def _true_places(operation: str, flags: Tensor, size: int | None, filler: int) -> Tensor:
    """Where a vector is true, filled up to `size` if that is given."""
    trace = current_mode().trace
    if size is None and trace is None:
        return nonzero(flags)[0]
    if size is None and trace is not None:
        raise TraceError(
            f"{user_site()}: the shape of {operation}'s result depends on data, which {trace.purpose} does not have "
            "while it traces. Give the most that there can be as size=n"
        )
    size = as_count(operation, "size", size, least=0)
    require(flags.sum() <= size, f"{operation}: found more than size={size} results. Give a larger size")
    slots = where(flags, minimum(flags.cumsum() - 1, size), size)
    return segment_sum(iota(len(flags), flags.device) - filler, slots, size + 1)[:size] + filler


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
    flat = _true_places("argwhere", with_shape(astype(x, BOOL), (x.size,)), size, -1)
    columns = [flat // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)]
    return where(flat[:, None] >= 0, stack(columns, 1), fill_value)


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
        values = apply(SORTED, values)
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
    fill_value: TensorLike = 0,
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
    order = _order(detach(rows)) if rows.ndim > 1 or return_index or return_inverse else None
    ordered = apply(SORTED, rows) if order is None else take(rows, order, 0)
    before, after = detach(ordered)[:-1], detach(ordered)[1:]
    differs = (before != after) & ~(isnan(before) & isnan(after))
    differs = differs.any(tuple(range(1, x.ndim))) if x.ndim > 1 else differs
    starts = concatenate([ones(min(len(rows), 1), BOOL, device=x.device), differs])
    first = _true_places("unique", starts, size, len(rows))  # Those that only fill up point past the end.
    filler = full((1, *rows.shape[1:]), fill_value, x.dtype, device=x.device)
    results = [moveaxis(take(ordered if size is None else concatenate([ordered, filler]), first, 0), 0, place)]
    if order is not None and return_index:
        results.append(take(pad(order, (0, 1)), first))
    if order is not None and return_inverse:
        inverse = segment_sum(starts.cumsum() - 1, order, len(rows))
        results.append(with_shape(inverse, given.shape if axis is None else order.shape))
    if return_counts:
        results.append(diff(pad(first, (0, 1), constant_values=len(rows))))
    return tuple(results) if len(results) > 1 else results[0]


def _order(rows: Tensor) -> Tensor:
    """The positions that sort rows as a dictionary sorts words."""
    table = with_shape(rows, (len(rows), math.prod(rows.shape[1:])))
    order = iota(len(table), table.device)
    for column in reversed(range(table.shape[1])):
        order = order[argsort(table[:, column][order])]
    return order
