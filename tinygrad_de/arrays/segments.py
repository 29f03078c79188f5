"""Combining the rows that share an id, as a graph network does with the edges that arrive at each node."""

import math

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.conversion import as_float, astype, detach, to
from tinygrad_de.arrays.creation import ones_like
from tinygrad_de.arrays.elementwise import exp, isfinite, maximum, where
from tinygrad_de.arrays.indexing import checked_index
from tinygrad_de.arrays.shaping import with_shape
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.engine.modes import composite, current_mode, user_site
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.native.primitives import gather, scatter

__all__ = ["bincount", "segment_max", "segment_mean", "segment_softmax"]


def _ids(operation: str, data: Tensor, segment_ids: TensorLike, num_segments: int) -> tuple[Tensor, int]:
    size = as_count(operation, "num_segments", num_segments, least=0)
    ids = to(checked_index(segment_ids, size, f"{operation}: id", negative=False), data.device)
    if ids.shape != data.shape[: ids.ndim]:
        raise ValueError(f"{operation}: the ids' shape {ids.shape} must be the start of the data's shape {data.shape}")
    return ids, size


def _totals(data: Tensor, ids: Tensor, size: int) -> Tensor:
    return scatter(data, ids, size, "add")


@composite
def segment_max(data: TensorLike, segment_ids: TensorLike, num_segments: int) -> Tensor:
    """result[s] is the largest of the rows data[i] for which segment_ids[i] == s, element by element.

    An empty segment gives -inf, or an integer dtype's lowest value. Tied elements share the gradient equally.

    >>> segment_max(Tensor([-1.0, 2.0, -4.0]), [2, 0, 2], 3)
    Tensor([  2., -inf,  -1.])
    """
    data = as_tensor(data)
    ids, size = _ids("segment_max", data, segment_ids, num_segments)
    if data.dtype.kind == "f":
        return scatter(data, ids, size, "maximum")
    # An integer maximum starts from 0, so the values are counted from their dtype's lowest. The sums wrap around.
    offset = 1 << (8 * data.dtype.itemsize - 1) if data.dtype.kind == "i" else 0
    largest = scatter(astype(data, "uint64") + offset, ids, size, "maximum")
    return astype(largest - offset, data.dtype)


@composite
def segment_mean(data: TensorLike, segment_ids: TensorLike, num_segments: int) -> Tensor:
    """result[s] is the mean of the rows data[i] for which segment_ids[i] == s, or 0 if there are none.

    >>> segment_mean(Tensor([1.0, 2.0, 4.0]), [2, 0, 2], 3)
    Tensor([2. , 0. , 2.5])
    """
    data = as_float(data)
    ids, size = _ids("segment_mean", data, segment_ids, num_segments)
    counts = maximum(_totals(ones_like(ids), ids, size), 1)
    counts = with_shape(counts, (size,) + (1,) * (data.ndim - ids.ndim))
    means = _totals(data, ids, size) / counts
    finite = isfinite(means)
    if current_mode().plain and finite.device == "cpu" and finite._value.all():
        return means
    scale = 2.0 ** ids.size.bit_length()  # No sum of terms this much smaller overflows, and a power of 2 is exact.
    return where(finite, means, _totals(data / scale, ids, size) / counts * scale)


@composite
def segment_softmax(data: TensorLike, segment_ids: TensorLike, num_segments: int) -> Tensor:
    """The softmax over each set of rows that share an id, in the shape of `data`. A set that is all -inf gives zeros.

    >>> segment_softmax(Tensor([1000.0, -5.0, 1000.0]), [2, 0, 2], 3)
    Tensor([0.5, 1. , 0.5])
    """
    data = as_float(data)
    ids, size = _ids("segment_softmax", data, segment_ids, num_segments)
    largest = scatter(detach(data), ids, size, "maximum")
    empty = largest == -math.inf
    exponentials = exp(data - gather(where(empty, 0, largest), ids))
    return exponentials / gather(where(empty, 1, _totals(exponentials, ids, size)), ids)


@composite
def bincount(
    x: TensorLike, weights: "TensorLike | None" = None, minlength: int = 0, *, length: int | None = None
) -> Tensor:
    """How often each of 0, 1, 2, ... occurs in a vector, or the sum of its `weights`.

    The result has `length` elements, or else as many as the data need and at least `minlength`. Under `jit` either
    of the two fixes the size, and a value beyond it raises IndexError.

    >>> bincount(Tensor([3, 0, 3]))
    Tensor([1, 0, 0, 2])
    """
    x = as_tensor(x)
    x = astype(x, INT64) if x.dtype.kind == "b" else x
    amounts = ones_like(x, INT64) if weights is None else to(as_tensor(weights), x.device)
    if x.ndim != 1 or amounts.shape != x.shape:
        raise ValueError(f"bincount: needs a vector, and one weight for each element. Got {x.shape}, {amounts.shape}")
    size, trace = as_count("bincount", "minlength", minlength, least=0), current_mode().trace
    if length is not None:
        size = as_count("bincount", "length", length, least=size)
    elif trace is not None and not size:
        raise TraceError(
            f"{user_site()}: the size of bincount's result depends on data, which {trace.purpose} does not have while "
            "it traces. Give it as length=n"
        )
    elif trace is None and x.size and x.dtype.kind != "f":
        size = max(size, int(x.max()) + 1)
    ids = checked_index(x, size, "bincount: value", negative=False)
    return _totals(amounts if amounts.dtype.kind == "f" else astype(amounts, INT64), ids, size)
