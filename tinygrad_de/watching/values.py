"""Plain Python values, which are known by what they equal and not by which object they are, and their containers."""

import enum
import functools
import math
import operator
from collections import OrderedDict, deque
from collections.abc import Sequence
from types import MappingProxyType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_de.programs.trees import MAX_DEPTH

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "unset"})()
FLOATS = frozenset({float, np.float32, np.float64})
PLAIN = FLOATS | {type(None), type(...), bool, int, complex, str, bytes, range}
MAPPINGS = (OrderedDict, dict, MappingProxyType)
SEQUENCES = (list, tuple, deque)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
CONTAINERS: tuple[type, ...] = (*MAPPINGS, *SEQUENCES, set, frozenset, *_VIEWS)
_OTHER_ATOMS = (np.number, np.bool_, np.dtype, np.str_, enum.IntEnum, enum.StrEnum)
LONG = 64
"""A container of more plain values than this is compared in one step."""


def is_atom(value: Any, depth: int = 0) -> bool:
    """Whether a value can never change, and holds nothing that can."""
    kind: Any = type(value)
    if kind in PLAIN:
        return True
    if kind is tuple or kind is frozenset or kind is slice:
        return depth < MAX_DEPTH and all_atoms(parts_of(value), depth + 1)
    return _is_atomic(kind)


@functools.lru_cache(maxsize=512)
def _is_atomic(kind: Any) -> bool:
    return issubclass(kind, _OTHER_ATOMS) or (issubclass(kind, int) and not kind.__dictoffset__)


def all_atoms(values: Any, depth: int = 0) -> bool:
    return PLAIN.issuperset(map(type, values)) or all(is_atom(value, depth) for value in values)


def is_record(value: Any) -> bool:
    """Whether an object stands for its contents, so that another with equal contents will do."""
    kind: Any = type(value)
    if hasattr(kind, "__dataclass_params__"):
        return kind.__dataclass_params__.eq and not callable(value)
    return issubclass(kind, (*CONTAINERS, SimpleNamespace, MethodType))


def built_in_base(value: Any) -> Any:
    """The container class that an object derives from, or None. Its methods run none of a subclass's code."""
    kind: Any = type(value)
    return _built_in_base(kind)


@functools.lru_cache(maxsize=512)
def _built_in_base(kind: type) -> Any:
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def parts_of(container: Any) -> tuple[Any, ...]:
    """All that a container holds. For a dict: its keys, then its values."""
    kind = type(container)
    if kind is list or kind is tuple:
        return tuple(container)
    if kind is slice:
        return container.start, container.stop, container.step
    base = built_in_base(container)
    if base is None:
        return tuple(container.flat)  # An array of objects.
    return (*base.keys(container), *base.values(container)) if base in MAPPINGS else tuple(base.__iter__(container))


def refill(container: Any, parts: Sequence[Any]) -> None:
    """The inverse of `parts_of`."""
    base = built_in_base(container)
    if base is None:
        container.flat[:] = parts
        return
    base.clear(container)
    if base in MAPPINGS:
        for key, value in zip(parts, parts[len(parts) // 2 :]):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, parts)


def same(value: Any, known: Any) -> bool:
    """Whether no code can tell two values apart. So 1 is not 1.0, and 0.0 is not -0.0, but NaN is NaN."""
    kind = type(value)
    if value is known or kind is not type(known):
        return value is known
    if kind in FLOATS:
        if value == known:
            return math.copysign(1, value) == math.copysign(1, known)
        return math.isnan(value) and math.isnan(known)
    if kind is tuple or kind is slice:
        parts, others = parts_of(value), parts_of(known)
        return len(parts) == len(others) and (all(map(operator.is_, parts, others)) or all(map(same, parts, others)))
    return is_atom(known) and bool(value == known)


def arrays_of(value: Any) -> list[np.ndarray]:
    """The data of a buffer or of any library's array, with a table's labels."""
    if not hasattr(type(value), "__array__"):
        return [np.asarray(memoryview(value))]
    if hasattr(type(value), "detach"):
        value = value.detach().cpu()
    return [np.asarray(x) for x in (value, *getattr(value, "axes", ()))]


def same_contents(value: Any, known: Sequence[np.ndarray]) -> bool:
    """Whether an array holds, bit for bit, what copies of its `arrays_of` do."""
    return all(map(_same_array, [value] if type(value) is np.ndarray else arrays_of(value), known))


def _same_array(array: np.ndarray, known: np.ndarray) -> bool:
    if array.shape != known.shape or array.dtype != known.dtype:
        return False
    if known.dtype == object:
        return all(map(same, array.flat, known.flat))
    if known.nbytes <= 1 << 16 or known.dtype.kind not in "biuf" or known.itemsize > 8:
        return bool(array.tobytes() == known.tobytes())
    bits = f"u{known.itemsize}"
    return bool(np.array_equal(array.view(bits), known.view(bits)))
