"""Giving many tensors their next values again and again, as an optimizer does: in one native call, and in place."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_de.cpython import sharing_values
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.native import choice

NextValues: TypeAlias = Callable[[Any, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
"""`function(settings, inputs, targets)` gives each target's next value. It is exact, in the sense of `native`."""

_SMALL = 256
_value_of, _origin_of = operator.attrgetter("_value"), operator.attrgetter("_origin")
_kind_of = operator.attrgetter("__class__", "shape", "dtype")
_layout_of = operator.attrgetter("__class__", "shape", "dtype", "strides")


class Updater:
    """Keep one for each set of targets. It remembers the arrays that it has given them, which need no checking."""

    __slots__ = ("_arrays", "_key", "_run")
    _run: Callable[..., Any]

    def __init__(self) -> None:
        self._arrays: list[Callable[[], Any]] = []
        self._key: Hashable = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Updater, ()

    def __call__(self, function: NextValues, settings: Any, inputs: list[Any], targets: list[Tensor]) -> bool:
        """Update CPU tensors from NumPy `inputs` and hashable `settings`. False, with no change, if one is a view."""
        if any(map(_origin_of, targets)):
            return False
        key, shared = (function, settings, *map(_layout_of, inputs)), sharing_values(targets)
        arrays = list(map(_value_of, targets))
        known = len(arrays) == len(self._arrays) and all(map(operator.is_, arrays, map(operator.call, self._arrays)))
        if not known or key != self._key:
            entry = _entry(key, *map(_kind_of, arrays))
            entry.calls += 1
            if entry.calls == choice.PATIENCE + 1:
                entry.run = _compile(function, settings, inputs, arrays)
            if entry.run is None:
                _assign(function(settings, list(map(wrap, inputs)), list(map(wrap, arrays))), targets)
                return True
            own = {id(reference()) for reference in self._arrays}
            foreign = [place for place, x in enumerate(arrays) if id(x) not in own]
            for place in foreign:
                targets[place]._value = arrays[place] = _private_copy(arrays[place])
            shared = sorted(set(shared).difference(foreign))
            self._key, self._run, self._arrays = key, entry.run, list(map(weakref.ref, arrays))
        for place in shared:
            targets[place]._value = arrays[place] = _private_copy(arrays[place])
            self._arrays[place] = weakref.ref(arrays[place])
        self._run(*inputs, *arrays)
        return True


class _Entry:
    __slots__ = ("calls", "run")

    def __init__(self) -> None:
        self.calls = 0
        self.run: Callable[..., Any] | None = None


@functools.lru_cache(maxsize=64)
def _entry(*key: Hashable) -> _Entry:
    return _Entry()


def _assign(results: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """How an array lies decides how later sums over it round, so it is in C order here as it is in native code."""
    for target, result in zip(targets, results):
        target._value = result._value.astype(target.dtype, order="C", copy=False)


def _private_copy(x: np.ndarray) -> np.ndarray:
    if x.size < _SMALL:
        return x.copy()
    from tinygrad_de.compiler.executable import allocate

    copy: np.ndarray = allocate(x.shape, x.dtype)
    copy[...] = x
    return copy


def _compile(function: NextValues, settings: Any, inputs: list[Any], arrays: list[Any]) -> Callable[..., Any] | None:
    from tinygrad_de.compiler.cpu.strided import compile_strided
    from tinygrad_de.native.forms import Strided, trace_pure

    def next_values(*tensors: Tensor) -> list[Tensor]:
        targets = tensors[len(inputs) :]
        return [y.astype(x.dtype) for x, y in zip(targets, function(settings, tensors[: len(inputs)], targets))]

    captured = trace_pure("update", next_values, list(map(Strided.blank, inputs + arrays)))
    if captured is None:
        return None
    constants = [x._value for x in captured.closure]
    examples = [*inputs, *[np.empty(x.shape, x.dtype) for x in arrays], *constants]
    run = compile_strided(captured.program, examples, {}, {place: len(inputs) + place for place in range(len(arrays))})
    return lambda *arrays: run(*arrays, *constants)
