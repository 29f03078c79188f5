"""Item assignment, in-place operators and `assign`. Each brings a value into shape, and `store` writes it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import fits, replaced
from tinygrad_de.arrays.conversion import astype, detach, to
from tinygrad_de.arrays.creation import iota
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.indexing import Selection, checked_indices, is_mask, parse
from tinygrad_de.arrays.shaping import broadcast_to, with_shape
from tinygrad_de.engine.dispatch import SCALARS, apply, scalar
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, node_of
from tinygrad_de.ops import Shape
from tinygrad_de.ops.indexing import GATHER, SCATTER
from tinygrad_de.writes.parts import SLICED, Box, row_major
from tinygrad_de.writes.storing import ASSIGN, store

_ITEMS = "item assignment"


def conformed(x: Tensor, value: TensorLike, operation: str) -> Tensor:
    """The value with the shape, dtype and device of `x`, and no graph."""
    if not isinstance(value, Tensor):
        value = Tensor(value, dtype=x.dtype)
    if value._value.shape != x._value.shape:
        if not fits(value.shape, x.shape):
            raise ValueError(f"{operation}: a value of shape {value.shape} does not fit shape {x.shape}")
        value = broadcast_to(value, x.shape)
    if value.requires_grad or getattr(value._value, "recorded", False):  # A replay may be on tracked inputs.
        value = detach(value)
    if value.dtype != x.dtype or value.device != x.device:
        value = to(astype(value, x.dtype), x.device)
    return value


def assign(self: Tensor, value: TensorLike) -> Tensor:
    """Give this tensor new values, as an optimizer does. No gradient flows to `value`; old graphs are unchanged.

    >>> Tensor([1.0, 2.0]).assign(0)
    Tensor([0., 0.])
    """
    store(self, conformed(self, value, ASSIGN), ASSIGN)
    return self


def in_place(function: Callable[[Tensor, Any], Tensor], symbol: str) -> Callable[[Tensor, TensorLike], Tensor]:
    """The operator, such as `+=`, that stores a function's result. The tensor keeps its shape and dtype."""

    def operator(x: Tensor, other: TensorLike) -> Tensor:
        result = function(x, other)
        if result._value.shape != x._value.shape or result.device != x.device:
            raise ValueError(
                f"{symbol}: the result has shape {result.shape} on {result.device}, but the tensor has shape {x.shape} "
                f"on {x.device}. Write x = x {symbol[:-1]} y"
            )
        if result._value.dtype is not x._value.dtype:
            if not np.can_cast(result.dtype, x.dtype, "same_kind"):
                raise TypeError(
                    f"{symbol}: a {result.dtype} result does not fit in dtype {x.dtype}. Write x = x {symbol[:-1]} y"
                )
            result = astype(result, x.dtype)
        store(x, result, symbol)
        return x

    return operator


def get_data(x: Tensor) -> Tensor:
    """The values without their graph. `p.data -= step`, `p.data[0] = 0` and `p.data = values` change `p`."""
    return detach(x)


def set_data(x: Tensor, value: TensorLike) -> None:
    if (shape := np.shape(value)) != x.shape:
        raise ValueError(f".data: a tensor of shape {x.shape} cannot take shape {shape}. Make a new tensor")
    if type(node_of(x)) is Leaf:
        assign(x, value)
    else:
        assign(detach(x), value)  # A result keeps its place in the graph, as in PyTorch.


def setitem(x: Tensor, key: Any, value: TensorLike) -> None:
    """x[key] = value. Where indices repeat, the last value wins and only it gets a gradient.

    >>> x = Tensor([1, 2, 3])
    >>> x[[0, 0]] = Tensor([8, 9])
    >>> x
    Tensor([9, 2, 3])
    """
    if isinstance(value, SCALARS):
        value = scalar(value, x.dtype, x.device)
    elif not isinstance(value, Tensor):
        value = Tensor(value, dtype=x.dtype, device=x.device)
    elif value.requires_grad and x.dtype.kind != "f" and current_mode().recording:
        raise TypeError(f"{_ITEMS}: dtype {x.dtype} would drop the value's gradient. Assign into a float tensor")
    elif not value.shape:
        value = to(value, x.device)
    elif value.device != x.device:
        raise ValueError(f"{_ITEMS}: the value is on {value.device}, not {x.device}. Move it with .to(device)")
    selection = parse(key, x.shape)
    if _is_already_there(x, selection, value):
        return
    part, value = _selected(x, selection, astype(value, x.dtype))
    move, argument = selection.move(x)
    lifted = move.lift(part, argument, selection.shape, x.shape, x.device)
    store(x, move.arrange(value, part, lifted, argument), _ITEMS, lifted)


def _is_already_there(x: Tensor, selection: Selection, value: Tensor) -> bool:
    """`x[0] += 1` has written through `x[0]` by the time that Python assigns that view to its own place."""
    tie = value._origin
    if tie is None or tie.move is not SLICED or tie.history.cell() is not x or selection.arrays or selection.shifts:
        return False
    same_place = tie.argument == selection.box and value.shape == selection.shape
    return same_place and tie.is_current(x) and value.requires_grad == x.requires_grad


def _spread(value: Tensor, shape: Shape) -> Tensor:
    extra = max(value.ndim - len(shape), 0)
    if not fits(value.shape, (1,) * extra + shape):
        raise ValueError(f"{_ITEMS}: a value of shape {value.shape} does not broadcast to the selected {shape}")
    value = with_shape(value, value.shape[extra:])
    return value if value.shape == shape else broadcast_to(value, shape)


def _selected(x: Tensor, selection: Selection, value: Tensor) -> tuple[Any, Tensor]:
    """The part of the selection's region that is written, and one value for each of its elements."""
    shape = selection.shape
    if not selection.arrays:
        return Box.whole(shape), _spread(value, shape)
    (axis, mask), *others = selection.arrays.items()
    if others or not is_mask(mask) or value.ndim >= len(shape) - axis or selection.place != axis:
        return _indexed(selection, value, x.device)
    # One value for every element of a mask needs no positions, so it can be traced.
    flags = with_shape(to(as_tensor(mask), x.device), replaced((1,) * len(shape), axis, shape[axis]))
    return Box.whole(shape), where(flags, _spread(value, shape[axis + 1 :]), selection.region(x))


def _indexed(selection: Selection, value: Tensor, device: str) -> tuple[Tensor, Tensor]:
    shape, place, strides = selection.shape, selection.place, row_major(selection.shape)
    indices = checked_indices(selection, device)
    starts: Any = sum(index * strides[axis] for axis, index in indices.items())
    others = [axis for axis in range(len(shape)) if axis not in indices]
    sizes = [shape[axis] for axis in others]
    value = _spread(value, (*sizes[:place], *starts.shape, *sizes[place:]))
    # From here on the indices lie along one axis, which is at `place`.
    value = with_shape(value, (*sizes[:place], starts.size, *sizes[place:]))

    def along(axis: int, numbers: Tensor) -> Tensor:
        return with_shape(numbers, replaced((1,) * value.ndim, axis, numbers.size))

    if starts.size > 1 and value.size and not all(map(is_mask, selection.arrays.values())):
        keys: Any = 0
        for axis, index in indices.items():
            keys = keys * shape[axis] + index
        last = _last_equal(with_shape(keys, (keys.size,)), math.prod(shape[axis] for axis in indices))
        # Repeated indices all write the winner's value, since a GPU does not keep their order.
        value = where(along(place, last == iota(last.size, device)), value, detach(value).take(last, place))
    positions = along(place, starts)
    for position, axis in enumerate(others):
        positions = positions + along(position + (position >= place), iota(shape[axis], device) * strides[axis])
    return positions, value


def _last_equal(keys: Tensor, size: int) -> Tensor:
    """For each key below `size`, the position of the last one that equals it: by pairs or by a table, the smaller."""
    order = iota(keys.size, keys.device)
    if keys.size**2 <= size:
        return where(with_shape(keys, (keys.size, 1)) == keys, order, 0).max(axis=1)
    return apply(GATHER, apply(SCATTER, order, keys, size=size, combine="maximum"), keys)
