"""Which code is watched, and which is trusted to compute from its arguments alone. All else is refused."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, MethodWrapperType, ModuleType
from typing import Any

PACKAGE = __name__.partition(".")[0]


class Trust(enum.Enum):
    """What is done with the frames of a module."""

    WATCHED = "watched"
    OWN = "watched, but for its globals: this package's layers and optimizers, which read what users set on them"
    STANDARD = "watched if watched code calls it: the standard library"
    TRUSTED = "not watched, though what it calls may be"
    MUTED = "not watched, nor is anything that it calls: logging, and the interpreter's housekeeping"


_NOT_WATCHED = (Trust.TRUSTED, Trust.MUTED)
_OWN_FOLDERS = ("nn", "optim", "training", "distributed.parallel", "distributions", "models", "transforms.custom")
_OWN = tuple(f"{PACKAGE}.{name}." for name in (*_OWN_FOLDERS, "jitting.jitted"))
_ARRAYS = (f"{PACKAGE}.arrays.", f"{PACKAGE}.nn.functional.")
_TRUSTED = (f"{PACKAGE}.", "numpy.", "pandas.", "einops.", "namedtuple_", "torch._tensor.", "jax._src.array.")
_MUTED = (
    "logging.", "warnings.", "_py_warnings.", "tqdm.", "importlib.", "_frozen_importlib.", "abc.", "typing.",
    f"{PACKAGE}.backends.cuda.",
)  # fmt: skip

_PURE = {
    "_abc", "_bisect", "_blake2", "_collections", "_contextvars", "_ctypes", "_decimal", "_functools",
    "_hashlib", "_heapq", "_json", "_operator", "_sre", "_statistics", "_string", "_struct", "_thread", "_typing",
    "_warnings", "_weakref", "array", "binascii", "builtins", "cmath", "collections", "datetime", "decimal", "einops",
    "functools", "itertools", "math", "numpy", "operator", "pandas", "re", "scipy", "types", "typing",
    "unicodedata", "weakref", "zlib",
}  # fmt: skip
_HARMLESS = {"intern", "exc_info", "exception", "getsizeof", "_getframe", "audit"}
ONLY_OUTPUT = {"sleep", "write", "writelines", "flush", "fspath"}
_READ_THE_WORLD = {
    "open", "input", "breakpoint", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "datetime64", "now", "today",
    "utcnow",
}  # fmt: skip
DRAWING_METHODS = {
    "sample", "bernoulli", "multinomial", "bernoulli_", "normal_", "uniform_", "random_", "exponential_", "cauchy_",
    "geometric_", "log_normal_",
}  # fmt: skip
"""Those methods of other libraries' arrays and tables that draw random numbers."""
_GENERATORS = {"default_rng", "RandomState", "Random", "Generator", "PCG64", "MT19937", "Philox", "SeedSequence"}


@functools.lru_cache(maxsize=1024)
def trust_of(module: str | None) -> Trust:
    """By a module's name, so it makes no difference where the module is installed."""
    name = f"{module}."
    if name.startswith(_OWN) and not name.startswith(f"{PACKAGE}.nn.functional."):
        return Trust.OWN
    if name.startswith(_MUTED):
        return Trust.MUTED
    if name.startswith(_TRUSTED):
        return Trust.TRUSTED
    return Trust.STANDARD if name.partition(".")[0] in sys.stdlib_module_names else Trust.WATCHED


def trust_in(namespace: Mapping[str, Any]) -> Trust:
    return trust_of(namespace.get("__name__"))


def is_watched(function: Any) -> bool:
    return type(function) is FunctionType and trust_of(function.__globals__.get("__name__")) not in _NOT_WATCHED


def is_array_function(function: Any) -> bool:
    """Whether it is one of ours, and wraps none of the user's. It gives tensors, and depends only on its arguments."""
    while type(function) is FunctionType and str(function.__module__).startswith(_ARRAYS) and not is_watched(function):
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


def names_its_arguments(function: Any) -> bool:
    """Whether each argument becomes a variable. `*args` and `**kwargs` are containers, made out of sight."""
    return not function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)


@functools.lru_cache(maxsize=512)
def is_foreign_array(kind: Any) -> bool:
    return hasattr(kind, "__array__") and str(kind.__module__).startswith(("pandas", "torch", "jax"))


def bound_object(function: Any) -> Any:
    """The object or class that a method written in C belongs to, or None."""
    owner = function.__self__ if issubclass(type(function), BuiltinFunctionType | MethodWrapperType) else None
    return None if issubclass(type(owner), ModuleType) else owner


def _home(function: Any, name: str) -> str:
    """The module that defines a function, class or callable object."""
    owner = bound_object(function)
    if owner is not None:
        kind = owner if issubclass(type(owner), type) else type(owner)
        return str(next((base for base in kind.__mro__ if name in vars(base)), type(kind)).__module__)
    defined = getattr(function, "__objclass__", function)
    return str(getattr(defined, "__module__", None) or type(function).__module__)


def library_of(function: Any) -> str:
    return _home(function, str(getattr(function, "__name__", ""))).partition(".")[0]


def impurity(function: Any, is_seeded: bool = False) -> str | None:
    """For a function that cannot be watched: None if it is known to be pure, else "random" or "unknown".

    `is_seeded` says that it is called with a first argument other than None.
    """
    name = str(getattr(function, "__name__", ""))
    home = _home(function, name)
    library = home.partition(".")[0]
    if library == PACKAGE:
        return None
    if "random" in home or name in DRAWING_METHODS or name == "urandom":
        return None if is_seeded and name in _GENERATORS else "random"
    if name in ONLY_OUTPUT or (library == "sys" and name in _HARMLESS) or trust_of(home) is Trust.MUTED:
        return None
    if library not in _PURE or name in _READ_THE_WORLD or name.startswith("read_"):
        return "random" if "rand" in name else "unknown"
    return None
