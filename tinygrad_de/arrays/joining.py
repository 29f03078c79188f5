"""Joining, splitting and repeating tensors."""

import itertools
from collections.abc import Iterable, Sequence

from tinygrad_de.arrays.arguments import Axes, ShapeLike, as_axis, as_integers, as_shape, replaced
from tinygrad_de.arrays.conversion import copy
from tinygrad_de.arrays.indexing import take
from tinygrad_de.arrays.shaping import along, broadcast_to, one_axis, with_shape
from tinygrad_de.engine.dispatch import promote
from tinygrad_de.engine.modes import call_own_code, composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native.primitives import concatenated

__all__ = [
    "array_split", "concat", "concatenate", "diff", "hstack", "repeat", "roll", "split", "stack", "tile", "unstack",
    "vstack",
]  # fmt: skip


def _parts(tensors: Iterable[TensorLike], operation: str) -> list[Tensor]:
    parts = promote(*tensors)
    if not parts:
        raise ValueError(f"{operation}: got no tensors. Pass a list of at least one")
    return parts


def concatenate(tensors: Iterable[TensorLike], axis: int | None = 0) -> Tensor:
    """Join tensors along an existing axis. Their other sizes must be equal.

    >>> concatenate([Tensor([1, 2]), Tensor([3])])
    Tensor([1, 2, 3])
    """
    parts = [one_axis(x, axis, "concatenate")[0] for x in _parts(tensors, "concatenate")]
    first, place = parts[0].shape, (axis or 0) % parts[0].ndim
    for x in parts:
        if x.ndim != len(first) or replaced(x.shape, place) != replaced(first, place):
            raise ValueError(f"concatenate: shapes {first} and {x.shape} may differ only along axis {axis}")
    return concatenated(parts, place)


concat = concatenate


@composite
def stack(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _parts(tensors, "stack")
    first = parts[0].shape
    place = as_axis(axis, len(first) + 1, "stack")
    for x in parts:
        if x.shape != first:
            raise ValueError(f"stack: shapes {first} and {x.shape} differ. Pad them to one shape, or use concatenate")
    return concatenated([with_shape(x, (*first[:place], 1, *first[place:])) for x in parts], place)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return with_shape(x, (1,) * (rank - x.ndim) + x.shape)


def vstack(tensors: Iterable[TensorLike]) -> Tensor:
    """Join along the first axis, taking each vector as a row."""
    return concatenate([_with_rank(x, 2) for x in _parts(tensors, "vstack")])


def hstack(tensors: Iterable[TensorLike]) -> Tensor:
    """Join along the second axis, or vectors end to end."""
    parts = [_with_rank(x, 1) for x in _parts(tensors, "hstack")]
    return concatenate(parts, min(parts[0].ndim - 1, 1))


def _split(x: TensorLike, cuts: ShapeLike, axis: int, operation: str) -> list[Tensor]:
    x, axis = one_axis(x, axis, operation)
    size, ends = x.shape[axis], as_integers(cuts, operation)
    if not (isinstance(cuts, Sequence) or getattr(cuts, "shape", None)):
        (count,) = ends
        if count < 1 or (operation == "split" and size % count):
            raise ValueError(
                f"{operation}: an axis of size {size} does not divide into {count} parts. "
                "Give a positive number of parts (array_split allows unequal ones), or a list of positions"
            )
        ends = tuple(part * (size // count) + min(part, size % count) for part in range(1, count))
    elif sum(ends) == size and min(ends, default=0) > 0 and any(a >= b for a, b in itertools.pairwise(ends)):
        raise ValueError(  # As positions these would give an empty part, which nobody asks for in this way.
            f"{operation} takes positions, not sizes: write {operation}(x, {[*itertools.accumulate(ends)][:-1]}, axis)"
        )
    return [x[(*[slice(None)] * axis, slice(*span))] for span in itertools.pairwise((0, *ends, size))]


def split(x: TensorLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    """Cut into a number of equal parts, or before each of a list of positions.

    >>> split(Tensor([1, 2, 3, 4]), 2), split(Tensor([1, 2, 3]), [1])
    ([Tensor([1, 2]), Tensor([3, 4])], [Tensor([1]), Tensor([2, 3])])
    """
    return call_own_code(_split, (x, indices_or_sections, axis, "split"), {})


def array_split(x: TensorLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    """As `split`, but the first parts may be one longer than the rest."""
    return _split(x, indices_or_sections, axis, "array_split")


def unstack(x: TensorLike, axis: int = 0) -> tuple[Tensor, ...]:
    """The inverse of `stack`."""
    x, axis = one_axis(x, axis, "unstack")
    return tuple(x[(*[slice(None)] * axis, row)] for row in range(x.shape[axis]))


@composite
def tile(x: TensorLike, reps: ShapeLike) -> Tensor:
    """Repeat the whole tensor `reps[i]` times along axis i, counting axes from the last."""
    counts = as_shape(reps, "tile")
    x = _with_rank(as_tensor(x), len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape))
    spread = with_shape(x, tuple(size for _, own in pairs for size in (1, own)))
    return with_shape(broadcast_to(spread, sum(pairs, ())), tuple(count * own for count, own in pairs))


@composite
def repeat(x: TensorLike, repeats: ShapeLike, axis: int | None = None) -> Tensor:
    """Repeat each element along an axis: all equally often, or each by its own count.

    >>> repeat(Tensor([1, 2]), 2), repeat(Tensor([1, 2]), [0, 3])
    (Tensor([1, 1, 2, 2]), Tensor([2, 2, 2]))
    """
    x, axis = one_axis(x, axis, "repeat")
    counts, size = as_shape(repeats, "repeat"), x.shape[axis]
    if len(counts) == 1:
        spread = broadcast_to(with_shape(x, replaced(x.shape, axis, size, 1)), replaced(x.shape, axis, size, *counts))
        return with_shape(spread, replaced(x.shape, axis, size * counts[0]))
    if len(counts) != size:
        raise ValueError(f"repeat: got {len(counts)} counts for an axis of size {size}. Give one, or one for each")
    return take(x, [row for row, count in enumerate(counts) for _ in range(count)], axis)


@composite
def roll(x: TensorLike, shift: ShapeLike, axis: Axes = None) -> Tensor:
    """Move the elements `shift` places along each axis. Those that fall off one end come in at the other."""
    x = as_tensor(x)
    if axis is None:
        return with_shape(roll(with_shape(x, (x.size,)), shift, 0), x.shape)
    shifts, axes = as_integers(shift, "roll"), as_integers(axis, "roll")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: got {len(shifts)} shifts for {len(axes)} axes. Give one, or one for each")
    for distance, place in zip(shifts * len(axes), axes * len(shifts) if len(axes) == 1 else axes):
        place = as_axis(place, x.ndim, "roll")
        cut = -distance % max(x.shape[place], 1)
        x = concatenate([along(x, place, slice(cut, None)), along(x, place, slice(cut))], place)
    return x if axes else copy(x)


@composite
def diff(x: TensorLike, n: int = 1, axis: int = -1) -> Tensor:
    """x[i + 1] - x[i] along an axis, taken `n` times."""
    x, axis = one_axis(x, axis, "diff")
    for _ in range(*as_shape(n, "diff")):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x if n else copy(x)
