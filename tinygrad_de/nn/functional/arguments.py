"""Checks of the arguments that layers and their functions share."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.indexing import checked_index
from tinygrad_de.engine.dispatch import promote
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.ops import Shape

RANKS = (1, 2, 3)
Sizes: TypeAlias = int | Sequence[int]
"""One number for every spatial axis, or one each."""
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
"""As `Sizes`, where an axis may have a pair (before, after); or "same" or "valid"."""


def floats(*operands: TensorLike) -> Sequence[Tensor]:
    """Tensors of one floating dtype. The usual case, that they already are, is kept cheap."""
    found: Any = operands
    for x in found:
        if not isinstance(x, Tensor) or x._value.dtype is not found[0]._value.dtype or x._value.dtype.kind != "f":
            return promote(*operands, floating=True)
    return found  # type: ignore[no-any-return]


def per_axis(operation: str, name: str, value: Any, rank: int, least: int = 1) -> Shape:
    """One integer for each of `rank` axes."""
    return tuple(as_count(operation, name, item, least) for item in spread(operation, name, value, rank))


def spread(operation: str, name: str, value: Any, rank: int) -> tuple[Any, ...]:
    items = tuple(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else (value,)
    if len(items) not in (1, rank):
        raise ValueError(f"{operation}: {name} needs one number or {rank}, got {value!r}")
    return items * rank if len(items) == 1 else items


def one_of(operation: str, name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{operation}: {name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_fraction(operation: str, name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{operation}: {name} must be from 0 to 1, got {value}")


def check_shape(operation: str, name: str, found: Shape | None, expected: Shape) -> None:
    """An absent tensor has the shape None, which passes."""
    if found is not None and found != expected:
        raise ValueError(f"{operation}: {name} has shape {found}, but must have shape {expected}")


def check_spatial(operation: str, shape: Shape, rank: int) -> None:
    if len(shape) not in (rank + 1, rank + 2):
        axes = ", ".join(("depth", "height", "width")[-rank:] if rank > 1 else ("length",))
        raise ValueError(
            f"{operation}: the input has shape {shape}, but must be (batch, channels, {axes}) or unbatched"
        )


def checked_lengths(operation: str, name: str, lengths: TensorLike, batch: Shape, longest: int, device: str) -> Tensor:
    """For each sequence of a batch, an integer from 0 to `longest`. They may come from another device."""
    checked = checked_index(lengths, longest + 1, f"{operation}: in {name}, the length", negative=False)
    check_shape(operation, name, checked.shape, batch)
    return checked.to(device)


def planner(function: Any) -> Any:
    """Remember what a function works out from shapes and options, so that each call of a layer need not."""
    cached = functools.lru_cache(maxsize=512, typed=True)(function)

    def plan(*arguments: Any) -> Any:
        try:
            return cached(*arguments)
        except TypeError:  # A list cannot be a key. A real TypeError comes again.
            pass
        return function(*arguments)

    return plan


def named(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """One of a family of functions, as a composite with its own name."""
    function.__name__ = function.__qualname__ = name
    return composite(function)
