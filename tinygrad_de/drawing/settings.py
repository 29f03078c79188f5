"""The settings that a picture shows beside a layer or an operation: stride, padding, rate, axis, slice."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_de.drawing.facts import format_numbers
from tinygrad_de.ops import Primitive, Shape

_ALWAYS_SHOWN = ("p", "axis", "negative_slope")
"""Any other setting is left out while it has its default."""
_NEVER_SHOWN = (
    "in_features", "out_features", "in_channels", "out_channels", "num_features", "num_channels", "normalized_shape",
    "num_embeddings", "embedding_dim", "embed_dim", "input_size", "hidden_size", "kdim", "vdim", "training", "shape",
    "size",
)  # fmt: skip
"""The shapes tell the sizes, and whether a layer trains shows in its operations."""
_SIZES = ("shape", "extents", "size", "starts")
_PLAIN = (int, float, str, tuple, list, dict, np.generic, np.dtype, type(None))
_PLACED = {"slice": (-1, 0), "embed": (0, -1), "update": (1, -1)}
"""For the operations between a part and a whole, which of their shapes those two have."""
_MOST_SETTINGS = 6


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple | list):
        return 0 < len(value) <= 8 and all(
            isinstance(item, int | float | tuple) and _is_setting(item) for item in value
        )
    return isinstance(value, int | float) or (isinstance(value, str) and len(value) <= 40)


def _short(value: Any) -> Any:
    """(2, 2) as 2."""
    return _short(value[0]) if isinstance(value, tuple | list) and value.count(value[0]) == len(value) else value


@functools.lru_cache(maxsize=256)
def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _describe(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    shown = []
    for name, default in defaults.items():
        value = values.get(name, default)
        if name not in _NEVER_SHOWN and _is_setting(value):
            if name != "axis":
                value = _short(value)
            if name in _ALWAYS_SHOWN or not _is_setting(default) or value != _short(default):
                shown.append(f"{name}={format_numbers(value)}")
    return ", ".join(shown[:_MOST_SETTINGS])


def of_module(module: Any) -> str:
    """The arguments of its constructor that a module keeps as attributes."""
    defaults = _defaults(type(module).__init__)
    return _describe({name: vars(module).get(name) for name in defaults}, defaults)


def of_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    defaults = _defaults(function)
    return _describe({**dict(zip(defaults, args)), **kwargs}, defaults)


def of_primitive(op: Primitive, attributes: Mapping[str, Any], shapes: Sequence[Shape]) -> str:
    """`shapes` are those of the inputs, and then that of the result."""
    if op.name in _PLACED and len(shapes) > 1:
        part, whole = (shapes[position] for position in _PLACED[op.name])
        place = describe_slice(attributes["starts"], attributes["steps"], part, whole)
        return place if op.name == "slice" else f"into {place}"
    if op.name == "transpose":
        return f"axes={attributes['axes']}"
    if op.family == "reduction":
        axes = attributes["axes"]
        return "" if len(axes) in (0, len(shapes[0])) else f"axis={axes[0] if len(axes) == 1 else axes}"
    if "strides" in attributes:
        found = {
            "window": attributes.get("sizes"),
            "stride": attributes["strides"],
            "dilation": attributes["dilations"],
        }
        return _describe(found, {"window": None, "stride": 1, "dilation": 1})
    return _describe(attributes, {"axis": None, "reverse": False, "combine": "add"})


@functools.lru_cache(maxsize=256)
def describe_slice(starts: Shape, steps: Shape, counts: Shape, shape: Shape) -> str:
    parts = []
    for start, step, count, size in zip(starts, steps, counts, shape):
        stop = start + step * (count - 1) + (1 if step > 0 else -1)
        if count == size and step == 1:
            parts.append(":")
        elif count == 1:
            parts.append(str(start))
        else:
            parts.append(f"{start}:{stop if stop >= 0 else ''}" + (f":{step}" if step != 1 else ""))
    while len(parts) > 1 and parts[-1] == ":":
        parts.pop()
    return f"[{', '.join(parts)}]"


def key_of(op: Primitive, attributes: Mapping[str, Any]) -> Hashable:
    """What tells an operation from others, apart from its sizes and a slice's start."""
    if op.family == "heavy":
        return op  # Its settings are inside, and each combination of them has its own primitive.
    if not attributes:
        return op.name
    values = [value for name, value in attributes.items() if name not in _SIZES and isinstance(value, _PLAIN)]
    return op.name, *(values if op.name == "slice" else map(repr, values))  # Text can always be hashed.
