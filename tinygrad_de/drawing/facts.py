"""What is known of one value beyond its place in the graph: its statistics, its line of code and its cost."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.backends import move
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import Site
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Spec

_KEPT_SIZE = 1024
"""An array up to this size is kept, and summarized only if someone asks. A drawing holds no larger one."""


class Statistics(NamedTuple):
    """The range, mean and deviation of the finite elements, and the shares of all elements that are 0, NaN and inf."""

    low: float
    high: float
    mean: float
    deviation: float
    zero: float
    nan: float = 0.0
    infinite: float = 0.0


@dataclass(eq=False, slots=True)
class Facts:
    """`values` and `gradient` are what `keep` gives. `node` is set in a graph that is small enough to be taught."""

    values: Any = None
    gradient: Any = None
    site: Site | None = None
    seconds: float | None = None
    node: Node | None = None


def has_data(value: Any) -> bool:
    return value is not None and not isinstance(value, Spec | Symbol | tuple)


def keep(value: Any) -> np.ndarray | Statistics | None:
    if type(value) is np.ndarray and 0 < value.size <= _KEPT_SIZE:
        return value
    if not has_data(value) or not value.size:
        return None
    array: np.ndarray = move(value, "cpu")
    return array if array.size <= _KEPT_SIZE else statistics(array)


def statistics(values: np.ndarray | Statistics) -> Statistics:
    if isinstance(values, Statistics):
        return values
    flat = values.ravel("K")
    if flat.dtype not in (np.float32, np.float64):
        flat = flat.astype(np.float64)
    size, zeros, nans = flat.size, np.count_nonzero(flat == 0), 0
    low, high = float(flat.min()), float(flat.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        nans, flat = int(np.isnan(flat).sum()), flat[np.isfinite(flat)]
        low, high = (float(flat.min()), float(flat.max())) if flat.size else (math.nan, math.nan)
    shares = int(zeros) / size, nans / size, (size - flat.size - nans) / size
    if not low < high:
        return Statistics(low, high, low, high - low, *shares)
    scale = max(-low, high)
    flat = flat / scale  # So that the squares neither overflow nor underflow.
    mean = float(flat.mean())
    flat -= mean
    flat *= flat
    return Statistics(low, high, mean * scale, math.sqrt(flat.mean()) * scale, *shares)


def format_numbers(numbers: Any) -> str:
    """A number with four digits, or an array of them in brackets."""
    if isinstance(numbers, np.ndarray | np.generic):
        numbers = numbers.tolist()
    if isinstance(numbers, list):
        return f"[{', '.join(map(format_numbers, numbers))}]"
    return f"{numbers + 0.0:.4g}" if isinstance(numbers, float) else str(numbers)  # Adding zero turns -0 into 0.
