"""The backward pass against finite differences, line by line."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tinygrad_de.checking.analytic import Analytic, differentiate, random_signed
from tinygrad_de.checking.differences import MARGIN, central, estimate
from tinygrad_de.checking.probing import Lines, Prober, scales
from tinygrad_de.checking.subject import EPSILON, Subject

_COARSEST = 1e-3  # A comparison with a wider relative error bound than this does not count as a check.


class Verdict(IntEnum):
    RIGHT = 0
    KINK = 1
    UNRESOLVED = 2
    WRONG = 3
    PUT_OFF = 4


class Comparison(NamedTuple):
    """For each line the verdict and both slopes. `error`, `bend` and `step` are as in `Estimate`."""

    verdict: np.ndarray
    analytic: np.ndarray
    numerical: np.ndarray
    error: np.ndarray
    bend: np.ndarray
    step: np.ndarray


def compare(prober: Prober, analytic: Analytic, lines: Lines, rtol: float) -> Comparison:
    """Most lines are settled by one pair of calls. The rest get the whole ladder of steps."""
    slopes = lines.slopes(analytic.of(lines.variable))
    result = Comparison(np.full(len(slopes), Verdict.RIGHT), slopes, *np.zeros((4, len(slopes))))
    rows = np.arange(len(slopes))
    for first, steps in ((True, 1e-5 * np.maximum(lines.sizes, 1)), (False, 1e-7 * lines.sizes)):
        found = central(prober.changes(lines.select(rows), analytic.weights), steps[rows, None])
        slope, bend, size = found[0][:, 0], found[1][:, 0], np.abs(slopes[rows])
        agrees = (np.abs(slope - slopes[rows]) <= rtol * size) & (np.abs(bend) <= size / 100) & np.isfinite(size)
        result.numerical[rows] = slope
        rows = rows[~(agrees & (first | (size > 0)))]  # A very short step may change nothing through rounding alone.
    # A wrong rule spoils most lines. If it shows on the first, the others are put off.
    result.verdict[rows] = Verdict.PUT_OFF
    for part in (rows[:1], rows[1:]):
        if len(part) and Verdict.WRONG not in result.verdict:
            for column, values in zip(result, scrutinise(prober, analytic, lines.select(part), rtol)):
                column[part] = values
    return result


def scrutinise(prober: Prober, analytic: Analytic, lines: Lines, rtol: float) -> Comparison:
    slopes = lines.slopes(analytic.of(lines.variable))
    found = estimate(prober.changes(lines, analytic.weights), lines.sizes, analytic.noise)
    size = np.fmax(np.abs(np.where(np.isfinite(slopes), slopes, 0)), np.abs(found.slope))
    sharp = found.error <= _COARSEST * size
    flat = size + found.error <= 1e-9 * analytic.steepest
    gaps = np.abs(found.slopes - slopes[:, None])
    matches = (gaps < rtol * np.abs(slopes[:, None])).any(axis=1) & np.isfinite(slopes)
    differs = np.abs(slopes - found.slope) > rtol * size + found.error
    differs &= ~found.isolated
    # Long steps average a fast oscillation away. If the shortest one sides with a very different slope, believe it.
    differs &= ~(np.maximum(gaps[:, 0], size / 100) < np.abs(slopes - found.slope) / 10)
    # The oscillation may be too fast for any step, so that it spans little more than the input's own rounding.
    precision, outputs = prober.subject.precision, _dot(np.abs(analytic.weights), np.abs(prober.base))
    differs &= ~((found.swing > 100 * precision * outputs) & (found.swing < 1000 * precision * size * lines.sizes))
    if prober.subject.foreign:  # Rounding to float32 in there makes stairs, whose slope only longer steps see.
        siding = (gaps < np.abs(slopes - found.slope)[:, None] / 10) & (found.steps > found.step[:, None])
        differs &= ~(siding[:, 1:] & siding[:, :-1]).any(axis=1)
    kinked = np.abs(found.bend) > found.bend_error + rtol * size
    # Where the slopes grow without bound, as those of sqrt(|x|) do at 0, NaN is as good as any answer.
    steady = found.error + found.bend_error <= (size + np.abs(found.bend) + analytic.steepest) / 10
    verdict = np.select(
        [
            np.isnan(slopes) & steady,
            kinked,
            matches,
            differs & (sharp | np.isfinite(slopes)),
            (sharp | flat) & (np.abs(slopes - found.slope) <= rtol * size + found.error),
        ],
        [Verdict.WRONG, Verdict.KINK, Verdict.RIGHT, Verdict.WRONG, Verdict.RIGHT],
        Verdict.UNRESOLVED,
    )
    closest = found.slopes[np.arange(len(slopes)), np.nan_to_num(gaps, nan=np.inf).argmin(axis=1)]
    numerical = np.where(matches & ~kinked, closest, found.slope)
    return Comparison(verdict, slopes, numerical, found.error, found.bend, found.step)


class Mismatch(NamedTuple):
    """One line along which the gradient is wrong."""

    analytic: Analytic
    line: Lines
    comparison: Comparison


def narrow(subject: Subject, prober: Prober, mismatch: Mismatch, rtol: float) -> Mismatch:
    """Reduce a mismatch, as far as it persists, to one element of the variable and one of the outputs."""

    def retried(analytic: Analytic, line: Lines) -> Mismatch:
        comparison = scrutinise(prober, analytic, line, rtol)
        return Mismatch(analytic, line, comparison) if comparison.verdict[0] == Verdict.WRONG else mismatch

    def output_slopes(vector: np.ndarray) -> np.ndarray:
        step = mismatch.comparison.step[0]
        right, left, far_right, far_left = prober.moves(variable, np.outer([step, -step, 2 * step, -2 * step], vector))
        return np.where(weights, (8 * (right - left) - (far_right - far_left)) / (12 * step), 0)

    variable, weights = mismatch.line.variable, mismatch.analytic.weights
    if mismatch.line.elements is None:
        grad = mismatch.analytic.of(variable)
        element = _bisect(lambda part: _dot(part, grad) - weights @ output_slopes(part), mismatch.line.vectors([0])[0])
        mismatch = retried(mismatch.analytic, Lines.of_elements(variable, np.array([element])))
    vector = mismatch.line.vectors([0])[0]
    column = output_slopes(vector)
    output = _bisect(lambda part: _dot(vector, differentiate(subject, part).of(variable)) - part @ column, weights)
    return retried(differentiate(subject, np.eye(1, len(weights), output)[0]), mismatch.line)


def is_corner(prober: Prober, mismatch: Mismatch, generator: np.random.Generator) -> bool:
    """Whether the slope along a line is another one just beside the point, however close.

    Such a kink does not show along the line itself: no one of three equal numbers can move their median.
    """
    subject, weights, line, found = prober.subject, mismatch.analytic.weights, mismatch.line, mismatch.comparison
    slope, gap, size = found.numerical[0], abs(found.numerical - found.analytic)[0], line.sizes[0]
    gap = abs(slope) if np.isinf(gap) else gap
    noise = max(mismatch.analytic.noise, found.error[0] * found.step[0] / (2 * MARGIN))
    longest = min(found.step[0], size * (4e-3 if subject.precision > EPSILON else 4e-5))
    aside = [random_signed(generator, x.point.size) * scales(x.point) / (4 * size) for x in subject.variables]
    changes = []
    for step in (longest, longest / 16):
        nearby = replace(subject, variables=tuple(x.moved(step * v) for x, v in zip(subject.variables, aside)))
        variable = nearby.variables[subject.variables.index(line.variable)]
        try:
            right, left = (nearby.moved(variable, side * line.vectors([0])).run().values() for side in (step, -step))
            change = abs(_dot(weights, right - left) / (2 * step) - slope)
        except Exception:  # These points are outside the domain.
            return False
        changes.append(change if change > gap / 1000 + 20 * noise / step else 0)
    return bool(changes[1] > changes[0] / 3 > 0)


def _dot(vector: np.ndarray, grad: np.ndarray) -> float:
    return float(vector[vector != 0] @ grad[vector != 0])


def _bisect(gap: Callable[[np.ndarray], float], vector: np.ndarray) -> int:
    """Keep halving a vector's support, following the larger `gap`, which is linear in the vector."""
    support, whole = np.flatnonzero(vector), gap(vector)
    while len(support) > 1:
        first, second = np.array_split(support, 2)
        part = np.zeros_like(vector)
        part[first] = vector[first]
        own = gap(part)
        rest = whole - own
        support, whole = (first, own) if not np.isfinite(own) or abs(own) >= abs(rest) else (second, rest)
    return int(support[0])
