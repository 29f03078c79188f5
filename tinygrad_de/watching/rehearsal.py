"""Watching code that may yet have to run eagerly. It is stopped before anything that would then happen twice."""

from __future__ import annotations

import inspect
import io
from types import CodeType, FunctionType
from typing import Any, NoReturn

import numpy as np

from tinygrad_de.cpython import has_try
from tinygrad_de.watching import purity
from tinygrad_de.watching.places import Place
from tinygrad_de.watching.values import built_in_base
from tinygrad_de.watching.watcher import Watcher

_QUIET = {purity.PACKAGE, "builtins", "math", "_operator", "operator", "itertools", "_functools", "numpy", "einops"}
_LOUD = {"print", "save", "savez", "savetxt", "tofile", "cache_clear", *purity.ONLY_OUTPUT}
# Watching copies what the code uses, and must stay cheap beside the loop that it replaces.
_MOST_ITEMS, _MOST_BYTES = 1000, 1 << 20

# NumPy finds some of these limits on first use. That would stop the first rehearsal alone, and change its rounding.
for _dtype in (np.float32, np.float64):
    inspect.getmembers(np.finfo(_dtype))


class Unrepeatable(BaseException):
    """The code prints, changes Python's state or does something else that no program repeats."""


class Rehearsal(Watcher):
    """A change that only C code makes, to a container or an array, shows afterwards in `changes`."""

    def refuse(self, reason: str, culprit: Any) -> NoReturn:
        raise Unrepeatable

    def write(self, kind: type[Place], owner: Any, key: Any = None) -> None:
        if id(owner) in self.found:
            raise Unrepeatable

    def enter(self, code: CodeType, is_own: bool) -> None:
        if not is_own and has_try(code):  # Its `finally` would run although it is stopped.
            raise Unrepeatable
        super().enter(code, is_own)

    def attribute(self, owner: Any, name: str) -> Any:
        if name == "backward":  # The trace would be in vain.
            raise Unrepeatable
        return super().attribute(owner, name)

    def caught(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, StopIteration | AttributeError):
            raise Unrepeatable  # Data would not have raised it, and a `with` block may suppress it.
        super().caught(error)

    def check_pure(self, function: Any, culprit: Any = None, is_seeded: bool = False) -> None:
        if getattr(function, "__name__", "") in _LOUD or purity.library_of(function) not in _QUIET:
            raise Unrepeatable
        super().check_pure(function, culprit, is_seeded)

    def may_append(self, container: Any, count: float) -> None:
        raise Unrepeatable

    def read_cache(self, function: FunctionType) -> list[Any]:
        raise Unrepeatable  # It could keep a traced tensor.

    def read_whole(self, container: Any, may_change: bool = True) -> tuple[Any, ...]:
        if (base := built_in_base(container)) and base.__len__(container) > _MOST_ITEMS:
            raise Unrepeatable
        return super().read_whole(container, may_change)

    def _seen_in_object(self, value: Any) -> list[Any]:
        if (type(value) is np.ndarray and value.nbytes > _MOST_BYTES) or issubclass(type(value), io.IOBase):
            raise Unrepeatable
        return super()._seen_in_object(value)
