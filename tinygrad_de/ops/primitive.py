"""The one record that defines an operation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
Rule: TypeAlias = Callable[..., Any]


class Spec(NamedTuple):
    """What is known of a value without its data."""

    shape: Shape
    dtype: DType


class Block(np.ndarray[Any, Any]):
    """The memory of exactly one array, which is the `base` of its views, since NumPy stops at another class."""


@dataclass(eq=False, slots=True, repr=False)
class Primitive:
    """An operation that the engine runs, traces and differentiates.

    Attributes:
        name: Shown in errors and drawings; generated code looks its instruction up by it.
        family: Primitives of one family are batched and compiled alike. "host" ones run their kernel as it is.
        kernel: `kernel(xp, *arrays, **attributes)` computes the result with NumPy or CuPy, changing no input.
        infer: `infer(*inputs, **attributes)` gives the result's `Spec` from the inputs' shapes and dtypes.
            A primitive with several results returns a tuple of arrays from `kernel`, and a list from `infer`.
        rules: For each input, `rule(m, grad, output, *inputs, **attributes)` gives its gradient, or is None.
            A rule uses only operators and the primitives in the namespace `m`, so the same lines run on bare arrays
            (fast) and on Tensors (differentiable again). It need not undo broadcasting.
        joint_rule: In place of `rules`: `joint_rule(grad, output, inputs, needed, **attributes)` gives all the
            gradients at once, always on Tensors. With several results, `grad` maps positions to gradients.
    """

    name: str
    family: str
    kernel: Callable[..., Any]
    infer: Callable[..., Any]
    rules: tuple[Rule | None, ...] = ()
    joint_rule: Rule | None = None
    ufunc: Callable[..., Any] | None = None
    """The NumPy function that equals `kernel`, if there is one: calling it directly saves a Python frame."""
    overwrite: Callable[..., Any] | None = None
    """Of a primitive that changes part of its first input, the kernel that does so in that input's own memory."""

    def __repr__(self) -> str:
        return self.name


PRIMITIVES: dict[str, Primitive] = {}
"""The built-in primitives by name."""


def define(
    name: str,
    family: str,
    kernel: Callable[..., Any],
    infer: Callable[..., Any],
    *rules: Rule | None,
    joint_rule: Rule | None = None,
) -> Primitive:
    """Declare a built-in primitive."""
    PRIMITIVES[name] = Primitive(name, family, kernel, infer, rules, joint_rule)
    return PRIMITIVES[name]


def define_write(name: str, family: str, overwrite: Callable[..., None], *rules: Rule | None) -> Primitive:
    """Declare a primitive whose result is a copy of its first input, after `overwrite(xp, copy, ...)`."""

    def kernel(xp: Any, x: Any, *others: Any, **attributes: Any) -> Any:
        result = x.copy(order="C")
        overwrite(xp, result, *others, **attributes)
        return result

    primitive = define(name, family, kernel, like_first, *rules)
    primitive.overwrite = overwrite
    return primitive


def like_first(x: Spec, *_: Spec, **__: Any) -> Spec:
    """The type rule of a result with the shape and dtype of the first input."""
    return Spec(x.shape, x.dtype)
