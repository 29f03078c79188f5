"""Other inputs to try a gradient on, and smaller ones to show its failure on. A case is a list of arguments' leaves."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

Case: TypeAlias = list[Any]
Axes: TypeAlias = list[tuple[int, int]]
"""Axes that must keep one size, each as (position of the leaf, axis)."""

_SCALES = (1e-6, 1e-3, 0.1, 10, 100, 1e3, 1e6)
_FEW_ELEMENTS = 8


def _with(case: Case, changes: dict[int, Any]) -> Case:
    return [np.asarray(changes[position]) if position in changes else x for position, x in enumerate(case)]


def _value_changes(generator: np.random.Generator) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    def some(x: np.ndarray) -> Any:
        """About half of the elements, and at least one."""
        return generator.permutation(x.size).reshape(x.shape) < (x.size + 1) // 2

    def one(x: np.ndarray) -> Any:
        return generator.permutation(x.size).reshape(x.shape) == 0

    def first_row(x: np.ndarray) -> Any:
        return np.arange(x.size).reshape(x.shape) < (x.shape[-1] if x.ndim > 1 else 1)

    def typical(x: np.ndarray) -> Any:
        return generator.uniform(0.2, 2, x.shape) * generator.choice([-1, 1], x.shape)

    changes: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "negated": np.negative,
        "positive": np.abs,
        "negative": lambda x: -np.abs(x),
        "of mixed signs": lambda x: np.where(some(x), -np.abs(x), np.abs(x)),
        "drawn at random": typical,
        "with one zero": lambda x: np.where(one(x), 0, x),
        "with some zeros": lambda x: np.where(some(x), 0, x),
        "with a row of zeros": lambda x: np.where(first_row(x), 0, x),
        "all zeros": np.zeros_like,
        "all ones": np.ones_like,
        "of small integers": lambda x: generator.integers(-2, 3, x.shape).astype(x.dtype),
        "with some ties": lambda x: np.where(some(x), x.flat[-1], x),
        "with a tied maximum": lambda x: np.where(some(x), x.max(), x),
        "with a tied minimum": lambda x: np.where(some(x), x.min(), x),
        "all equal": lambda x: np.full_like(x, x.flat[0]),
    }
    for scale in _SCALES:
        changes[f"times {scale:g}"] = lambda x, scale=scale: x * scale  # type: ignore[misc]
    # The given values may be of one sign, and a threshold far out on the other side.
    for scale in (1e-3, 30, 1e3):
        changes[f"times {-scale:g}"] = lambda x, scale=scale: x * -scale  # type: ignore[misc]
    return changes


def other_values(case: Case, names: dict[int, str], generator: np.random.Generator) -> Iterator[tuple[str, Case]]:
    """Other signs, zeros, ties and scales in each named leaf, and in all at once. Infinities stay, as masks must."""
    groups = [[position] for position in names]
    if len(names) > 1:
        groups.append(list(names))
    for description, change in _value_changes(generator).items():
        for group in groups:
            changed = {}
            for position in group:
                finite = np.isfinite(x := case[position])
                changed[position] = np.where(finite, change(np.where(finite, x, 0)), x)
            yield f"{' and '.join(names[position] for position in group)} {description}", _with(case, changed)
    for first, second in itertools.combinations(names, 2):
        if case[first].shape == case[second].shape:
            yield f"{names[second]} equal to {names[first]}", _with(case, {second: case[first]})


def axis_groups(case: Case) -> list[Axes]:
    """The axes that may belong together: all of one size and, within equal shapes alone, those in one place."""
    shapes = {position: x.shape for position, x in enumerate(case) if isinstance(x, np.ndarray)}
    groups = []
    for size in dict.fromkeys(size for shape in shapes.values() for size in shape if size > 1):
        axes = [(position, axis) for position, shape in shapes.items() for axis, n in enumerate(shape) if n == size]
        groups.append(axes)
        if len({shapes[position] for position, _ in axes}) == 1 and len({axis for _, axis in axes}) > 1:
            groups += [[pair for pair in axes if pair[1] == place] for place in sorted({axis for _, axis in axes})]
    return groups


def _keeping(case: Case, axes: Axes, kept: Sequence[int] | np.ndarray) -> Case:
    case = list(case)
    for position, axis in axes:
        case[position] = case[position].take(kept, axis)
    return case


def _shapes(case: Case, original: Case, names: Sequence[str]) -> str:
    changed = [(name, x) for name, x, old in zip(names, case, original) if np.shape(x) != np.shape(old)]
    return " and ".join(f"{name} of shape {x.shape}" for name, x in changed)


def sizes_of_one(case: Case, names: Sequence[str]) -> Iterator[tuple[str, Case]]:
    groups = axis_groups(case)
    for axes in [*groups, [pair for group in groups for pair in group]]:
        if axes:
            smaller = _keeping(case, axes, [0])
            yield _shapes(smaller, case, names), smaller


def broadcasts(case: Case, positions: Sequence[int], names: Sequence[str]) -> Iterator[tuple[str, Case, Case]]:
    """Cases in which some of the leaves are broadcast against the others, each with its equal at full size."""
    shape = np.broadcast_shapes(*[case[position].shape for position in positions])
    full = _with(case, {position: np.broadcast_to(case[position], shape).copy() for position in positions})
    whole, row = slice(None), slice(1)
    keys: list[tuple[Any, ...]] = [(0,) * len(shape), (row,) * len(shape), (0,)]
    keys += [(*[whole] * axis, row) for axis in range(len(shape))]
    choices = [{position: key} for position in positions for key in keys]
    if len(shape) > 1:  # A column against a row.
        choices += [{a: (row,), b: (..., row)} for a, b in itertools.permutations(positions[:3], 2)]
    for choice in choices:
        small = _with(full, {position: full[position][key] for position, key in choice.items()})
        spread = _with(full, {position: np.broadcast_to(small[position], shape).copy() for position in choice})
        yield _shapes(small, case, names), small, spread


def smaller(case: Case) -> Iterator[Case]:
    """The case with fewer elements, boldest first."""
    for axes in axis_groups(case):
        position, axis = axes[0]
        indices = np.arange(case[position].shape[axis])
        choices = [indices[:1], *np.array_split(indices, 2), indices[::2], indices[1::2]]
        if len(indices) <= _FEW_ELEMENTS:
            choices += [np.delete(indices, index) for index in indices]
        for kept in dict.fromkeys(map(tuple, choices)):
            yield _keeping(case, axes, kept)


def plainer(case: Case, position: int) -> Iterator[Case]:
    """The case with values in one leaf that are easier to read, plainest first."""
    x = case[position]
    yield _with(case, {position: np.ones_like(x)})
    for digits in (0, 1, 3):
        yield _with(case, {position: np.reshape([float(f"{value:.{digits}e}") for value in x.flat], x.shape)})
