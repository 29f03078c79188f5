"""Plain Python values, which are guarded by what they equal and not by which object they are."""

import enum
import math
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.programs.trees import MAX_DEPTH

if TYPE_CHECKING:
    from tinygrad_de.jitting.holders import Place

FLOATS = frozenset({float, np.float32, np.float64})
_MAX_REMEMBERED = 10_000
_ATOMS = FLOATS | {type(None), type(...), bool, int, complex, str, bytes, range}


def is_atom(value: Any, depth: int = 0) -> bool:
    """Whether a value can never change, and holds nothing that can."""
    kind = type(value)
    if kind in _ATOMS:
        return True
    if kind is tuple or kind is frozenset or kind is slice:
        return depth < MAX_DEPTH and all_atoms(_parts(value), depth + 1)
    return issubclass(kind, np.number | np.bool_ | np.dtype | np.str_ | enum.IntEnum | enum.StrEnum)


def all_atoms(values: Any, depth: int = 0) -> bool:
    return _ATOMS.issuperset(map(type, values)) or all(is_atom(value, depth) for value in values)


def _parts(value: Any) -> Any:
    return (value.start, value.stop, value.step) if type(value) is slice else value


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
        return len(_parts(value)) == len(_parts(known)) and all(map(same, _parts(value), _parts(known)))
    return is_atom(known) and bool(value == known)


def same_contents(array: Any, known: np.ndarray) -> bool:
    """Whether an array holds, bit for bit, what the C-ordered `known` does."""
    array = np.asarray(array)
    if array.shape != known.shape or array.dtype != known.dtype:
        return False
    if known.dtype == object:
        return all(map(same, array.flat, known.flat))
    if known.nbytes <= 1 << 16 or known.dtype.kind not in "biuf" or known.itemsize > 8:
        return bool(array.tobytes() == known.tobytes())
    bits = f"u{known.itemsize}"
    return bool(np.array_equal(array.view(bits), known.view(bits)))


class Opaque:
    """Base of this package's objects of which the walk sees only `__wrapped__`."""

    __slots__ = ()


class History:
    """Which floats and captured tensors have been seen to change from one trace of a function to the next."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, int], Any] = {}
        self._varying: set[tuple[str, int]] = set()

    def note(self, places: Iterable["Place"]) -> None:
        if len(self._last) > _MAX_REMEMBERED:
            self._last, self._varying = {}, set()
        now = {}
        for place in places:
            key, value = (place.path, place.owner), place.value
            if type(value) in FLOATS or (type(value) is Tensor and value._node is None):
                last = self._last.get(key, value)
                if not same(value, last() if type(last) is weakref.ref else last):
                    self._varying.add(key)
                now[key] = weakref.ref(value) if type(value) is Tensor else value
        self._last |= now

    def varies(self, place: "Place") -> bool:
        return (place.path, place.owner) in self._varying
