"""Reading parts of a tensor, by NumPy's rules.

A key is split in two. Its integers, slices, `None` and `...` pick a *region* by one `slice`. Its arrays then become one
flat index into that region, for one `gather`.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.arrays.arguments import as_axis, as_shape, replaced
from tinygrad_de.arrays.conversion import astype, to
from tinygrad_de.arrays.creation import iota, positions
from tinygrad_de.arrays.elementwise import minimum, where
from tinygrad_de.arrays.shaping import one_axis, with_axes, with_shape
from tinygrad_de.engine.dispatch import apply, scalar
from tinygrad_de.engine.dtypes import BOOL, INT64
from tinygrad_de.engine.modes import call_in_scope, composite, current_mode, user_site
from tinygrad_de.engine.shortcuts import is_small_on_cpu, moved
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, read, wrap
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.native.primitives import gather, scatter
from tinygrad_de.ops import Shape
from tinygrad_de.ops.elementwise import REMAINDER
from tinygrad_de.ops.indexing import CHECK_RANGE, range_error
from tinygrad_de.ops.movement import LARGE, RESHAPE, SLICE, slice_key
from tinygrad_de.programs.knowns import constant_difference, known_data
from tinygrad_de.writes.parts import SHIFTED, SLICED, Box, Move, row_major
from tinygrad_de.writes.ties import tied

__all__ = ["nonzero", "segment_sum", "take", "take_along_axis"]

_PLAIN = {int, type(None), type(...)}


def checked_index(index: TensorLike, size: int, what: str, *, negative: bool = True) -> Tensor:
    """Integers as an int64 tensor in 0..size - 1, or an IndexError that starts with `what`, also under `jit`.

    With `negative`, values from -size count from the end.

    >>> checked_index([0, -1], 3, "take: index")
    Tensor([0, 2])
    """
    index = as_tensor(index)
    if index._value.dtype.kind not in "iu" and index.size:
        raise TypeError(f"{what} must be an integer, got dtype {index.dtype}. Convert with .astype('int64')")
    if index._value.dtype.kind == "u" and index.dtype.itemsize == 8:
        index = minimum(index, 2**63 - 1)  # Or a huge index would turn into a valid negative one.
    index = astype(index, INT64)
    is_plain = type(index._value) is np.ndarray and index.size and current_mode().plain
    if is_plain and index._value.view(np.uint64).max() < size:  # As an unsigned number, a negative one is huge.
        return wrap(index._value)
    index = apply(CHECK_RANGE, index, low=-size if negative else 0, high=size, what=what)
    if not (negative and size):
        return index
    if is_plain and index.size >= LARGE:  # NumPy takes 2 ns to divide each.
        return where(index < 0, index + size, index)
    return apply(REMAINDER, index, scalar(size, INT64, index.device))


class Selection(NamedTuple):
    """A parsed key.

    Attributes:
        box: The region.
        shape: The region's shape, without the axes of integers, with those of `None`, and with each mask's merged.
        arrays: By axis of `shape`, each integer array or mask, as it was given.
        place: The axis of the result at which the arrays' broadcast shape goes.
        shifts: By axis of the tensor, a traced integer that moves the region along it.
    """

    box: Box
    shape: Shape
    arrays: dict[int, Any]
    place: int
    shifts: dict[int, Tensor]

    def region(self, x: Tensor) -> Tensor:
        starts, steps, counts = self.box
        for axis, shift in self.shifts.items():
            rows = iota(counts[axis], x.device) * steps[axis] + to(shift, x.device)
            x, steps = _gather(x, {axis: rows}, axis, "indexing"), replaced(steps, axis, 1)
        changes_nothing = counts == x._value.shape and min(steps, default=1) > 0
        if not changes_nothing or not (self.arrays or self.shape != counts):
            x = apply(SLICE, x, starts=starts, steps=steps, shape=counts)
        return with_shape(x, self.shape)

    def move(self, x: Tensor) -> tuple[Move, Any]:
        """How the region is a view of x."""
        if not self.shifts:
            return SLICED, self.box
        strides = row_major(x.shape)
        return SHIFTED, (self.box, sum(to(shift, x.device) * strides[axis] for axis, shift in self.shifts.items()))


def _is_integer_tensor(part: Any) -> bool:
    return isinstance(part, Tensor) and not part.shape and part.dtype.kind in "iu"


def _as_part(part: Any) -> Any:
    if _is_integer_tensor(part) and current_mode().trace is None:
        return int(part)
    if isinstance(part, Tensor | np.ndarray):
        return part
    if isinstance(part, list | tuple | range | bool | np.bool_):
        if isinstance(part, list | tuple) and any(isinstance(item, Tensor) for item in part):
            return np.stack(part)  # NumPy hands this on to `stack`, which is built on this module.
        return np.array(part)
    try:
        return operator.index(part)
    except TypeError:
        raise IndexError(
            f"indexing: got a {type(part).__name__}. Use integers, slices, None, ..., integer arrays or boolean masks"
        ) from None


def is_mask(part: Any) -> bool:
    return bool(part.dtype == BOOL)


def parse(key: Any, sizes: Shape) -> Selection:
    """Check a key against the shape that it indexes. Those of plain integers and slices are remembered."""
    if type(key) is int:
        return _parse_plain((key,), sizes)
    parts, plain = key if type(key) is tuple else (key,), []
    for part in parts:
        if type(part) is slice and {type(part.start), type(part.stop), type(part.step)} <= _PLAIN:
            plain.append((part.start, part.stop, part.step))  # A slice has no hash before Python 3.12.
        elif type(part) in _PLAIN:
            plain.append(part)
        else:
            return _parse(list(parts), sizes)
    return _parse_plain(tuple(plain), sizes)


@functools.lru_cache(maxsize=1024)
def _parse_plain(parts: tuple[Any, ...], sizes: Shape) -> Selection:
    return _parse([slice(*part) if type(part) is tuple else part for part in parts], sizes)


def _parse(parts: list[Any], sizes: Shape) -> Selection:
    used, ellipses = 0, 0
    for position, part in enumerate(parts):
        if part is ...:
            ellipses += 1
        elif type(part) is int or type(part) is slice:
            used += 1
        elif part is not None:
            part = parts[position] = _as_part(part)
            used += part.ndim if type(part) is not int and is_mask(part) else 1
    if used > len(sizes) or ellipses > 1:
        raise IndexError(f"indexing: shape {sizes} takes at most {len(sizes)} indices and one '...', got {len(parts)}")
    starts, steps, counts = [0] * len(sizes), [1] * len(sizes), list(sizes)
    shape: list[int] = []
    arrays: dict[int, Any] = {}
    shifts: dict[int, Tensor] = {}
    pointed: list[tuple[int, int]] = []  # Of each array and integer, the place in the key and in the region.
    axis = 0
    for position, part in enumerate(parts):
        taken = 1
        if type(part) is slice and _is_integer_tensor(part.start) and current_mode().trace is not None:
            shifts[axis], steps[axis], counts[axis] = _moving_slice(part, sizes[axis], axis)
            shape.append(counts[axis])
        elif _is_integer_tensor(part):
            shifts[axis], counts[axis] = checked_index(part, sizes[axis], f"indexing axis {axis}: index"), 1
            pointed.append((position, len(shape)))
        elif type(part) is slice:
            rows = range(sizes[axis])[part]
            counts[axis] = count = len(rows)
            starts[axis], steps[axis] = rows.start if count else 0, rows.step if count > 1 else 1
            shape.append(count)
        elif type(part) is int:
            if not -sizes[axis] <= part < sizes[axis]:
                raise range_error(part, -sizes[axis], sizes[axis], f"indexing axis {axis}: index")
            starts[axis], counts[axis] = part % sizes[axis], 1
            pointed.append((position, len(shape)))
        elif part is None:
            shape.append(1)
            taken = 0
        elif part is ...:
            taken = len(sizes) - used
            shape += sizes[axis : axis + taken]
        else:
            if is_mask(part):
                taken = part.ndim
                if part.shape != sizes[axis : axis + taken]:
                    raise IndexError(
                        f"indexing: a mask of shape {part.shape} must match shape {sizes} from axis {axis} on"
                    )
            arrays[len(shape)] = part
            pointed.append((position, len(shape)))
            shape.append(math.prod(sizes[axis : axis + taken]))
        axis += taken
    together = arrays and pointed[-1][0] - pointed[0][0] == len(pointed) - 1
    place = pointed[0][1] if together else 0
    return Selection(Box(tuple(starts), tuple(steps), tuple(counts)), (*shape, *sizes[axis:]), arrays, place, shifts)


def _moving_slice(part: slice, size: int, axis: int) -> tuple[Tensor, int, int]:
    """The start, step and length of a traced slice such as `i : i + 8`, which must lie wholly inside its axis."""
    span = constant_difference(read(part.stop), read(part.start)) if _is_integer_tensor(part.stop) else None
    step = 1 if part.step is None else operator.index(part.step)
    if span is None or step <= 0:
        raise TraceError(
            f"{user_site()}: the length of this slice depends on a tensor's data, which {current_mode().trace.purpose} "
            "does not have while it traces. Write x[i : i + n] with a Python integer n, or mask with td.where"
        )
    count = len(range(0, span, step))
    room = size - (count - 1) * step if count else size + 1
    what = f"indexing axis {axis}: a traced slice of {count} cannot be cut short, and its start"
    return checked_index(part.start, room, what, negative=False), step, count


def _true_positions(mask: Any, device: str) -> Tensor:
    """Where a flattened mask is true."""
    if isinstance(mask, Tensor):
        mask = known_data(mask, "the shape of x[mask]", "Keep the shape with td.where(mask, x, 0)")
    return Tensor(np.flatnonzero(mask), device=device)


def _check_together(indices: dict[int, Tensor], operation: str) -> None:
    if len({index.shape for index in indices.values()}) > 1:
        shapes = [index.shape for index in indices.values()]
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise IndexError(f"{operation}: index arrays of shapes {shapes} do not broadcast together") from None


def _gather(x: Tensor, indices: dict[int, Tensor], place: int, operation: str) -> Tensor:
    """Index some axes of x at once, by checked indices. Their broadcast shape goes at axis `place` of the result."""
    _check_together(indices, operation)
    (first, flat), *rest = indices.items()
    if not rest and first == 0:
        return gather(x, flat)
    size = x.shape[first]
    for axis, index in rest:
        flat, size = flat * x.shape[axis] + index, size * x.shape[axis]
    rows = with_axes(x, (*indices, *[axis for axis in range(x.ndim) if axis not in indices]))
    result = gather(with_shape(rows, (size, *rows.shape[len(indices) :])), flat)
    after = flat.ndim + place
    return with_axes(result, (*range(flat.ndim, after), *range(flat.ndim), *range(after, result.ndim)))


def _index_on(device: str, index: TensorLike, size: int, what: str) -> Tensor:
    return to(checked_index(index, size, what), device)


def checked_indices(selection: Selection, device: str) -> dict[int, Tensor]:
    """By axis of the region, the positions that a key's arrays name."""
    indices = {
        axis: _true_positions(part, device)
        if is_mask(part)
        else _index_on(device, part, selection.shape[axis], "indexing: index")
        for axis, part in selection.arrays.items()
    }
    _check_together(indices, "indexing")
    return indices


def _select(x: Tensor, selection: Selection) -> Tensor:
    return _gather(selection.region(x), checked_indices(selection, x.device), selection.place, "indexing")


@functools.lru_cache(maxsize=1024)
def _slices(box: Box) -> tuple[Any, ...]:
    return (*slice_key(*box), ...)


def getitem(x: Tensor, key: Any) -> Tensor:
    """x[key], for any key that NumPy takes. An element that is read twice gets both gradients.

    >>> Tensor([[1, 2, 3], [4, 5, 6]])[::-1, [0, -1]]
    Tensor([[4, 6],
            [1, 3]])
    """
    selection = parse(key, x._value.shape)
    if not selection.arrays and is_small_on_cpu(x):
        box, shape = selection.box, selection.shape
        part = moved(SLICE, x, x._value[_slices(box)], {"starts": box[0], "steps": box[1], "shape": box[2]})
        if shape != box.counts:
            part = moved(RESHAPE, part, part._value.reshape(shape), {"shape": shape})
        return tied(part, x, SLICED, box)
    if selection.arrays:
        return call_in_scope("composite", "index", _select, (x, selection), {})
    return tied(selection.region(x), x, *selection.move(x))


@composite
def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """The elements at `indices` along one axis, whose place the indices' shape takes."""
    x, axis = one_axis(x, axis, "take")
    return _gather(x, {axis: _index_on(x.device, indices, x.shape[axis], "take: index")}, axis, "take")


@composite
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """result[i, j, k] = x[i, indices[i, j, k], k], here for axis 1. The other axes broadcast.

    >>> take_along_axis(Tensor([[1, 2], [3, 4]]), Tensor([[1], [0]]), axis=1)
    Tensor([[2],
            [3]])
    """
    x, axis = one_axis(x, axis, "take_along_axis")
    index = _index_on(x.device, indices, x.shape[axis], "take_along_axis: index")
    if index.ndim != x.ndim:
        raise ValueError(f"take_along_axis: the indices' shape {index.shape} needs as many axes as shape {x.shape}")
    return _gather(x, {a: index if a == axis else positions(x, a) for a in range(x.ndim)}, 0, "take_along_axis")


@composite
def segment_sum(data: TensorLike, segment_ids: TensorLike, num_segments: int) -> Tensor:
    """result[s] is the sum of the rows data[i] for which segment_ids[i] == s: the adjoint of `take`.

    >>> segment_sum(Tensor([1.0, 2.0, 4.0]), [2, 0, 2], 3)
    Tensor([2., 0., 5.])
    """
    data, (size,) = as_tensor(data), as_shape(num_segments, "segment_sum")
    ids = to(checked_index(segment_ids, size, "segment_sum: id", negative=False), data.device)
    if ids.shape != data.shape[: ids.ndim]:
        raise ValueError(f"segment_sum: the ids' shape {ids.shape} must be the start of the data's shape {data.shape}")
    data = data if data.dtype.itemsize >= 4 else astype(data, INT64)
    return scatter(data, ids, size, "add")


def nonzero(x: TensorLike) -> Sequence[Tensor]:
    """For each axis, the positions of the non-zero elements. Their number depends on data, so this cannot be traced."""
    x = as_tensor(x)
    as_axis(0, x.ndim, "nonzero")
    flat = np.flatnonzero(x._data("nonzero"))  # With several axes, NumPy's own takes five times as long.
    indices: list[np.ndarray] = []
    for size in x.shape[:0:-1]:
        outer = flat // max(size, 1)
        flat, indices = outer, [flat - outer * size, *indices]
    return tuple(Tensor(index, device=x.device) for index in (flat, *indices))
