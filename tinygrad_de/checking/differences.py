"""Derivatives along lines from function values alone, with error bounds. Arrays have a row for each line."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

Changes: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""From steps of shape (lines, n) to f(x + step * line) - f(x), in the same shape."""

MARGIN = 5
"""Error estimates are typical sizes. Multiplied by this, they serve as bounds."""
_RUNGS = 18


class Estimate(NamedTuple):
    """For each line the central slope with its error bound, and the right slope minus the left with its own.

    `step` gave the best slope, and `slopes` holds those of all `steps`. `swing` is the largest change of any step.
    `isolated` says that the function's value at the point is not the limit of those on both sides.
    """

    slope: np.ndarray
    error: np.ndarray
    bend: np.ndarray
    bend_error: np.ndarray
    step: np.ndarray
    steps: np.ndarray
    slopes: np.ndarray
    swing: np.ndarray
    isolated: np.ndarray


def central(changes: Changes, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the right and left slopes, and their difference."""
    right, left = np.split(changes(np.hstack([steps, -steps])), 2, axis=1)
    return (right - left) / (2 * steps), (right + left) / steps


def estimate(changes: Changes, sizes: np.ndarray, noise: float) -> Estimate:
    """Try steps from far below the `sizes` of x up to a quarter of them, or of 1. `noise` is f's rounding error.

    The function's own scale is unknown: log needs steps below x, exp near x = 0 far above it, and a gradient of 1e-9
    in a value near 1 shows only over long steps.
    """
    steps = np.geomspace(sizes * 1e-10, np.maximum(sizes, 1) / 4, _RUNGS, axis=1)
    ratio = steps[:, 1:2] / steps[:, :1]
    slopes, bends = central(changes, steps)
    swing = np.fmax.reduce((np.abs(slopes) + np.abs(bends) / 2) * steps, axis=1)
    near, further = np.abs(bends * steps)[:, [0, 2]].T
    # Richardson's extrapolation: for a smooth function, slopes are off by a multiple of step², and bends of step.
    slopes = slopes[:, :-1] + (slopes[:, :-1] - slopes[:, 1:]) / (ratio**2 - 1)
    bends = bends[:, :-1] + (bends[:, :-1] - bends[:, 1:]) / (ratio - 1)
    steps = steps[:, :-1]
    # Over the shortest steps, any scatter is noise. That also finds the noise inside NumPy code and iterative solvers.
    short = (steps[:, :-1] <= 1e-6 * np.minimum(sizes, 1)[:, None]) | (np.arange(_RUNGS - 2) < 4)
    scatter = np.fmax.reduce(np.where(short, np.abs(np.diff(slopes)) * steps[:, :-1], 0), axis=1, initial=noise)
    rounding = scatter[:, None] / steps
    slope, error, best = _settle(slopes, 2 * rounding)
    bend, bend_error, _ = _settle(bends, 6 * rounding)
    isolated = (near > further / 2) & (near > 100 * scatter)
    return Estimate(slope, error, bend, bend_error, steps[np.arange(len(steps)), best], steps, slopes, swing, isolated)


def _settle(values: np.ndarray, rounding: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The most accurate value in each row, its error bound and its column.

    Long steps can agree on a wrong value, having jumped over a narrow feature. So the search goes from short to long,
    and ends at the first contradiction.
    """
    gaps = np.abs(np.diff(values))
    errors = MARGIN * (np.maximum(gaps[:, :-1], gaps[:, 1:]) + rounding[:, 1:-1])
    value, error = np.full(len(values), np.nan), np.full(len(values), np.inf)
    best, searching = np.zeros(len(values), int), np.ones(len(values), bool)
    for column, (candidate, bound) in enumerate(zip(values.T[1:], errors.T), 1):
        searching &= ~(np.abs(candidate - value) > bound + error)
        better = searching & (bound < error)
        value[better], error[better], best[better] = candidate[better], bound[better], column
    return value, error, best
