"""Running the user's code in float64, with the same random numbers each time, and leaving no mark."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_de.backends import device_of, get_backend
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.nn.restoring import Restorer, restoring
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.elementwise import CAST
from tinygrad_de.programs.journal import substituted


def on_host(value: Any) -> np.ndarray:
    return get_backend(device_of(value)).to_host(value)


def _is_single(x: Tensor) -> bool:
    return type(x._value) is not tuple and x._value.dtype == FLOAT32


def _widened(x: Tensor) -> Tensor:
    """The same place in the graph, in float64."""
    with using(observers=(), recording=False):
        return wrap(apply(CAST, x, dtype=FLOAT64)._value, x._node)


def _changes(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes that the checker sets: float64, and random draws that move with their parameters as derived."""
    changes: dict[str, Any] = {"smooth": True} if attributes.get("smooth") is False else {}
    if "dtype" in attributes and attributes["dtype"] == FLOAT32:
        changes["dtype"] = FLOAT64
    return changes


def apply_widened(step: Symbol, inputs: Sequence[Tensor]) -> Tensor:
    """Replay a step in float64."""
    attributes = step.attributes | _changes(step.attributes)
    return apply(step.op, *[_widened(x) if _is_single(x) else x for x in inputs], **attributes)


def _widening(op: Primitive, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Any) -> Any:
    """An observer that turns float32 into float64 wherever it appears."""
    if changes := _changes(attributes):
        return apply(op, *inputs, **attributes | changes)
    return proceed(*[_widened(x) if _is_single(x) else x for x in inputs])


@contextmanager
def sandbox(stand_ins: Sequence[tuple[Tensor, Tensor]], modules: Sequence[Any]) -> Iterator[Restorer]:
    """Inside, floats are float64 and the first tensor of each pair is the second. Afterwards, all is as it was."""
    with restoring(modules) as restorer, using(recording=True, observers=(_widening, *current_mode().observers)):
        for tensor, _ in stand_ins:
            restorer.before_write(tensor)
        with substituted(stand_ins):
            yield restorer
