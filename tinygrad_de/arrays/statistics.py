"""Quantiles, covariances and histograms."""

import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.arrays.arguments import Axes, as_axes, as_count
from tinygrad_de.arrays.conversion import as_float, astype, detach
from tinygrad_de.arrays.creation import asarray, full, iota, linspace, ones_like
from tinygrad_de.arrays.elementwise import absolute, ceil, clip, floor, isfinite, isnan, minimum, rint, sqrt, where
from tinygrad_de.arrays.indexing import segment_sum
from tinygrad_de.arrays.joining import concatenate, diff
from tinygrad_de.arrays.operands import exactly_as_floats, require, together
from tinygrad_de.arrays.shaping import broadcast_to, squeeze, with_axes, with_shape
from tinygrad_de.arrays.sorting import argsort, searchsorted
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import FLOAT64, INT64
from tinygrad_de.engine.modes import composite, current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, wrap
from tinygrad_de.ops import Shape
from tinygrad_de.ops.indexing import GATHER
from tinygrad_de.ops.reduction import SHORT_LINE, reduced_shape
from tinygrad_de.ops.sorting import RANKED

__all__ = [
    "corrcoef", "cov", "histogram", "median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile",
]  # fmt: skip

# For each method, the place in sorted order that it reads, from the exact place of the quantile.
_METHODS: dict[str, Any] = {
    "linear": lambda place: place,
    "lower": floor,
    "higher": ceil,
    "nearest": rint,
    "midpoint": lambda place: (floor(place) + ceil(place)) / 2,
}


def _rows(name: str, x: Tensor, axis: Axes, keepdims: bool) -> tuple[Tensor, Shape]:
    """A row for each element of a reduction's result, and that result's shape."""
    axes = as_axes(axis, x.ndim, name)
    shape, size = reduced_shape(x.shape, axes, keepdims), math.prod(x.shape[axis] for axis in axes)
    if not size:
        return full((math.prod(shape), 1), math.nan, x.dtype, device=x.device), shape
    rows = with_axes(x, (*[axis for axis in range(x.ndim) if axis not in axes], *axes))
    return with_shape(rows, (math.prod(shape), size)), shape


def _at_places(rows: Tensor, places: Tensor) -> Tensor:
    """What each row would hold at its `places` if it were in order, with NaN last."""
    count, length = rows.shape
    if current_mode().plain and rows.device == "cpu" and not rows.requires_grad:  # Then no positions are needed.
        return wrap(np.sort(rows._value)[np.arange(count)[:, None], places._value])
    starts = with_shape(iota(count, rows.device), (count, 1)) * length
    if length <= SHORT_LINE:
        found = apply(GATHER, with_shape(argsort(rows), (rows.size,)), starts + places)
    else:
        found = apply(RANKED, detach(rows), places)
    return apply(GATHER, with_shape(rows, (rows.size,)), starts + found)


def _quantiles(name: str, x: TensorLike, q: TensorLike, axis: Axes, method: str, keepdims: bool) -> Tensor:
    """The function of that name."""
    if method not in _METHODS:
        raise ValueError(f"{name}: unknown method {method!r}. Use one of {', '.join(map(repr, _METHODS))}")
    x = as_tensor(x)
    x = as_float(x) if method in ("linear", "midpoint") or not x.size else x
    q, whole = asarray(q, FLOAT64, device=x.device), 100 if name.endswith("percentile") else 1
    require((q >= 0) & (q <= whole), f"{name}: q must be from 0 to {whole}")
    rows, shape = _rows(name, x, axis, keepdims)
    size = rows.shape[1]
    present = size - isnan(rows).sum(1, keepdims=True)
    last = clip(present - 1, 0)
    place = _METHODS[method](last * with_shape(q / whole, (q.size,)))
    low = astype(floor(place), INT64)
    if x.dtype.kind == "f":
        neighbours = _at_places(rows, concatenate([low, minimum(low + 1, last)], 1))
        result = _between(neighbours[:, : q.size], neighbours[:, q.size :], astype(place - low, x.dtype))
        result = where(present >= (1 if name.startswith("nan") else size), result, math.nan)
    else:
        result = _at_places(rows, low)
    return with_shape(result.T, q.shape + shape)


def _between(below: Tensor, above: Tensor, fraction: Tensor) -> Tensor:
    gap = above - below
    weighted = where(fraction == 0, below, below * (1 - fraction) + above * fraction)
    return where(isfinite(gap), below + gap * fraction, weighted)


@composite
def quantile(
    x: TensorLike, q: TensorLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """The value at place q (n - 1) in sorted order, or NaN if there is one. The axes of `q` come first in the result.

    Between two elements, `method` is "linear", "lower", "higher", "nearest" or "midpoint".

    >>> quantile(Tensor([4.0, 1.0, 2.0]), [0.5, 0.75])
    Tensor([2., 3.])
    """
    return _quantiles("quantile", x, q, axis, method, keepdims)


@composite
def nanquantile(
    x: TensorLike, q: TensorLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`quantile` of the elements that are not NaN."""
    return _quantiles("nanquantile", x, q, axis, method, keepdims)


@composite
def percentile(
    x: TensorLike, q: TensorLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`quantile`, with q from 0 to 100."""
    return _quantiles("percentile", x, q, axis, method, keepdims)


@composite
def nanpercentile(
    x: TensorLike, q: TensorLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`percentile` of the elements that are not NaN."""
    return _quantiles("nanpercentile", x, q, axis, method, keepdims)


@composite
def median(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle element in sorted order, or the mean of the middle two."""
    rows, shape = _rows("median", as_float(x), axis, keepdims)
    half, odd = divmod(rows.shape[1], 2)
    places = Tensor([half] if odd else [half - 1, half], device=rows.device)
    found = _at_places(rows, broadcast_to(places, (len(rows), len(places))))
    middle = found[:, 0] if odd else (found / 2).sum(1)
    return with_shape(where(isnan(detach(rows).max(1)), math.nan, middle), shape)


@composite
def nanmedian(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`median` of the elements that are not NaN."""
    return _quantiles("nanmedian", x, 0.5, axis, "linear", keepdims)


def _variables(operation: str, x: TensorLike, y: "TensorLike | None", rowvar: bool) -> Tensor:
    """One row for each variable, measured from its first observation: a constant is then exactly 0."""
    parts, dtype = exactly_as_floats(x) if y is None else exactly_as_floats(x, y)
    rows = [with_shape(part, (1, part.size)) if part.ndim < 2 else part if rowvar else part.T for part in parts]
    if any(part.ndim > 2 or part.shape[1] != rows[0].shape[1] for part in rows):
        shapes = " and ".join(str(part.shape) for part in parts)
        raise ValueError(f"{operation}: needs vectors or matrices with equally many observations, got {shapes}")
    table = rows[0] if y is None else concatenate(rows)
    return astype(table - detach(table)[:, :1], dtype)


@composite
def cov(
    m: TensorLike,
    y: "TensorLike | None" = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: "TensorLike | None" = None,
    aweights: "TensorLike | None" = None,
) -> Tensor:
    """The covariances of the variables in the rows of `m` and `y`, or in their columns without `rowvar`.

    Sums are divided by n - ddof, where ddof is 1, or 0 with `bias`. `fweights` count how often each observation was
    made, and `aweights` say how much it matters.

    >>> cov(Tensor([[0.0, 1.0, 2.0], [4.0, 2.0, 0.0]]))
    Tensor([[ 1., -2.],
            [-2.,  4.]])
    """
    table = _variables("cov", m, y, rowvar)
    count, lost = table.shape[1], int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        centred = table - table.mean(1, keepdims=True)
        return squeeze(centred @ centred.T / max(count - lost, 0))
    frequency, importance = (_weights(given, table) for given in (fweights, aweights))
    weights = frequency * importance
    total = weights.sum()
    centred = table - (table * weights).sum(1, keepdims=True) / total
    return squeeze((centred * weights) @ centred.T / clip(total - (weights * importance).sum() * lost / total, 0))


def _weights(given: "TensorLike | None", table: Tensor) -> Tensor:
    weights = asarray([1] * table.shape[1] if given is None else given, table.dtype, device=table.device)
    if weights.shape != table.shape[1:]:
        raise ValueError(f"cov: got weights of shape {weights.shape} for {table.shape[1]} observations. Give one each")
    require(weights >= 0, "cov: weights cannot be negative")
    return weights


@composite
def corrcoef(x: TensorLike, y: "TensorLike | None" = None, rowvar: bool = True) -> Tensor:
    """Pearson's correlations, of variables given as for `cov`. Those of a constant are NaN."""
    table = _variables("corrcoef", x, y, rowvar)
    if table.size:  # The result is the same at any scale, and at this one no square overflows.
        table = table / absolute(detach(table)).max(1, keepdims=True)
    centred = table - table.mean(1, keepdims=True)
    lengths = sqrt((centred * centred).sum(1, keepdims=True))
    found = centred @ centred.T / (lengths * lengths.T)
    return squeeze(found - detach(found - clip(found, -1, 1)))  # Only rounding is cut off, so the gradient stays.


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


@composite
def histogram(
    x: TensorLike,
    bins: TensorLike = 10,
    range: "tuple[TensorLike, TensorLike] | None" = None,
    density: bool | None = False,
    weights: "TensorLike | None" = None,
) -> Histogram:
    """The number of elements in each bin, or the sum of their `weights`, and the bins' edges.

    `bins` is a vector of edges, or a number of equal bins across `range`, which is by default that of the data.
    A bin holds its left edge, and the last its right one too. With `density` the histogram's area is 1.

    >>> histogram(Tensor([0.0, 1.0, 1.5, 2.0]), 2)
    Histogram(hist=Tensor([1, 3]), bin_edges=Tensor([0., 1., 2.]))
    """
    x = as_tensor(x)
    amounts = ones_like(x, INT64) if weights is None else asarray(weights, device=x.device)
    if amounts.shape != x.shape:
        raise ValueError(f"histogram: the weights' shape {amounts.shape} must be the data's, {x.shape}")
    x = x if x.dtype.kind == "f" else astype(x, FLOAT64)  # As float32, large integers would change bins.
    if isinstance(bins, list | tuple) or getattr(bins, "shape", None):
        x, edges = together(x, bins)
        if edges.ndim != 1 or len(edges) < 2:
            raise ValueError(f"histogram: the edges must be a vector of two or more, got shape {edges.shape}")
        require(edges[1:] >= edges[:-1], "histogram: the edges must be in increasing order")
        index = searchsorted(edges[1:-1], x, "right")
    else:
        edges = _equal_edges(x, as_count("histogram", "bins", bins), range)
        index = _equal_bin(detach(x), detach(edges))
    count = len(edges) - 1
    totals = segment_sum(amounts, where((x >= edges[0]) & (x <= edges[-1]), index, count), count + 1)[:count]
    return Histogram(totals / diff(edges) / totals.sum() if density else totals, edges)


def _equal_edges(x: Tensor, count: int, span: "tuple[TensorLike, TensorLike] | None") -> Tensor:
    ends = span if span is not None else (x.min(), x.max()) if x.size else (0, 1)
    low, high = (asarray(end, FLOAT64, device=x.device) for end in ends)
    require(isfinite(high - low) & (low <= high), "histogram: needs a finite range. Give range=(low, high)")
    margin = where(low == high, 0.5, 0)
    return linspace(low - margin, high + margin, count + 1, dtype=x.dtype)


def _equal_bin(x: Tensor, edges: Tensor) -> Tensor:
    """Arithmetic finds the bin to within one, and the edges as they were rounded settle it."""
    last = len(edges) - 2
    place = (x - edges[0]) / (edges[-1] - edges[0]) * (last + 1) + 0.5
    nearest = minimum(astype(where(place > 0, minimum(place, last), 0), INT64), last)
    return nearest - ((x < apply(GATHER, edges, nearest)) & (nearest > 0))
