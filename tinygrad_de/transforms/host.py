"""Plain NumPy code as one step of a program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_de.backends import Array, device_of, move
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import as_dtype
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import StandIn
from tinygrad_de.ops import DType, Primitive, Shape, Spec
from tinygrad_de.programs.leaves import Layout
from tinygrad_de.transforms.batching import RULES, Batch, along_axes


@dataclass(frozen=True)
class HostFunction:
    """A function of host arrays, with what is known of its result. Equal ones make equal programs.

    Attributes:
        arguments: The `(args, kwargs)` to call `function` with, which have a place for each array.
    """

    name: str
    function: Callable[..., Any]
    arguments: Layout = field(hash=False)
    shape: Shape | None
    dtype: DType | None

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        # Both ways go copies: the function may change or keep its arrays, and the engine's must never change.
        args, kwargs = self.arguments.fill(np.array(array) for array in arrays)
        with using(trace=None, observers=()):
            value = self.function(*args, **kwargs)
        if not isinstance(value, np.ndarray | np.generic | float | int):
            raise TypeError(f"{self.name}: the function must return one NumPy array, got a {type(value).__name__}")
        result = np.array(value)
        dtype = as_dtype(result.dtype, self.name)
        if self.shape not in (None, result.shape) or (self.dtype is not None and self.dtype != dtype):
            raise ValueError(
                f"{self.name}: the function returned {dtype} of shape {result.shape}, but "
                f"{dtype if self.dtype is None else self.dtype} of shape "
                f"{result.shape if self.shape is None else self.shape} was declared or inferred. "
                "They may depend on the inputs' shapes and dtypes, but not on their values"
            )
        return result.astype(dtype, copy=False)


def with_plain_floats(layout: Layout) -> Layout:
    """NumPy code needs real floats in place of the stand-ins that `jit` traces with."""
    leaves: list[Any] = list(layout.leaves)
    return Layout(layout.structure, tuple([float(x) if isinstance(x, StandIn) else x for x in leaves]))  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Looped:
    """A host function called once for each example."""

    function: Any
    flags: tuple[bool, ...]
    shape: Shape
    dtype: DType

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        result = np.empty(self.shape, self.dtype)
        for example in range(self.shape[0]):
            result[example] = self.function(*[x[example] if flag else x for x, flag in zip(arrays, self.flags)])
        return result


def _kernel(xp: Any, *arrays: Array, function: Any) -> Array:
    return move(function(*[move(array, "cpu") for array in arrays]), device_of(arrays[0]))


@functools.lru_cache(maxsize=1024)
def _named(name: str) -> Primitive:
    return Primitive(name, "host", _kernel, lambda *inputs, function: Spec(function.shape, function.dtype))


def call_on_host(function: HostFunction, inputs: Sequence[Tensor]) -> Tensor:
    """Apply the function as a step with no derivative. In a trace, its result's shape and dtype must be known."""
    return apply(_named(function.name), *inputs, function=function)


def _batch(batch: Batch) -> Tensor:
    step = batch.step
    if step.op.kernel is not _kernel:
        return along_axes(batch)
    looped = _Looped(step.attributes["function"], tuple(batch.flags), (batch.size, *step.shape), step.dtype)
    return batch.apply(batch.inputs, function=looped)


RULES["host"] = _batch
