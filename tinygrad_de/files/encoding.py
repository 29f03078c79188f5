"""Nested state as JSON plus named arrays, which is what a safetensors file can hold.

Numbers, strings, None and lists stand for themselves. A JSON object is always one of `{"array": key}`,
`{"tuple": [items]}` and `{"dict": [[key, value], ...]}`, so integer keys and tuples come back as they were.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.programs.trees import MAX_DEPTH


def host_array(value: Any) -> np.ndarray:
    """In C order, because safetensors reads an array's memory as it lies and ignores its strides."""
    return value.numpy() if isinstance(value, Tensor) else np.asarray(value, order="C")


def encode(value: Any, key: str, arrays: dict[str, np.ndarray], depth: int = 0) -> Any:
    """The JSON form of `value`. Its arrays are added to `arrays`, under names that start with `key`."""
    if depth > MAX_DEPTH:
        raise ValueError(f"save: containers are nested more than {MAX_DEPTH} deep, or contain themselves. Flatten them")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor | np.ndarray) and value.dtype.kind in "biuf":
        if key in arrays:
            key += f"#{len(arrays)}"
        arrays[key] = host_array(value)
        return {"array": key}

    def inner(name: object, item: Any) -> Any:
        return encode(item, f"{key}/{name}", arrays, depth + 1)

    if isinstance(value, Mapping) and all(isinstance(name, str | int) for name in value):
        return {"dict": [[name, inner(name, item)] for name, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [inner(*pair) for pair in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    raise TypeError(
        f"save: cannot store {key}, of type {type(value).__name__}. Use numbers, strings, None, numeric arrays, and "
        "lists, tuples and dicts of those, with strings or integers as keys"
    )


def decode(value: Any, array: Callable[[str], np.ndarray]) -> Any:
    """The inverse of `encode`. `array(key)` reads one array."""
    match value:
        case {"array": str(key)}:
            return array(key)
        case {"tuple": list(items)}:
            return tuple(decode(items, array))
        case {"dict": list(pairs)}:
            return {name: decode(item, array) for name, item in pairs}
        case dict():
            raise ValueError("an entry is neither an array, a tuple nor a dict")
        case list():
            return [decode(item, array) for item in value]
    return value
