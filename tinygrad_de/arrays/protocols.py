"""What NumPy's own functions do with a Tensor: `np.exp(t)` is `td.exp(t)`, and no gradient is dropped silently."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.arrays import (
    conversion,
    creation,
    elementwise,
    indexing,
    joining,
    matrices,
    padding,
    products,
    reductions,
    shaping,
    sorting,
    transcendental,
)
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.programs.trees import flatten, unflatten

_MODULES = (conversion, creation, elementwise, indexing, joining, matrices, padding, products, reductions, shaping)
_OURS: dict[str, Callable[..., Any]] = {
    **{name: getattr(module, name) for module in (*_MODULES, sorting, transcendental) for name in module.__all__},
    "amax": reductions.max,
    "amin": reductions.min,
    "around": elementwise.round,
    "ndim": lambda x: x.ndim,
    "shape": lambda x: x.shape,
}
del _OURS["allclose"]  # Callers of NumPy's expect a plain bool.
_ALWAYS_OURS = {*_OURS, *[f"linalg.{name}" for name in ("cholesky", "det", "inv", "norm", "slogdet", "solve")]}
"""The other functions stand in only where NumPy's cannot do the job. Libraries call many of them, such as
`np.atleast_1d` and `np.unique`, on whatever they are given, and count on getting arrays."""


@functools.cache
def _counterpart(name: str, count: int, keywords: tuple[str, ...]) -> Any:
    """Our function of that name, if there is one that takes such arguments."""
    try:
        if name.startswith("linalg."):
            ours = vars(importlib.import_module("tinygrad_de.arrays.linalg"))[name.removeprefix("linalg.")]
        else:
            ours = _OURS.get(name) or importlib.import_module("tinygrad_de.arrays.staples").FUNCTIONS[name]
        inspect.signature(ours).bind(*range(count), **dict.fromkeys(keywords))
    except (KeyError, TypeError):
        return None
    return ours


def _call(name: str, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call our counterpart, or else NumPy's function on copies of the data, provided that no gradient is lost."""
    ours = _counterpart(name, len(arguments), tuple(keywords))
    if ours is not None and (name in _ALWAYS_OURS or current_mode().trace is not None):
        return ours(*arguments, **keywords)
    leaves, structure = flatten((arguments, keywords))
    tracked = current_mode().recording and any(isinstance(x, Tensor) and x.requires_grad for x in leaves)
    if ours is not None and tracked:
        return ours(*arguments, **keywords)
    writes = name.endswith(".at") or name in ("copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask")
    targets = flatten(arguments[0] if writes and arguments else keywords.get("out"))[0]
    if any(isinstance(target, Tensor) for target in targets):
        raise TypeError(f"np.{name} cannot write into a Tensor. Use item assignment or .assign()")
    if not (tracked and any(target is not None for target in targets)):
        arguments, keywords = unflatten(
            structure, [_read_only(x, name) if isinstance(x, Tensor) else x for x in leaves]
        )
        result = function(*arguments, **keywords)
        if not (tracked and any(np.asarray(part).dtype.kind in "fc" for part in flatten(result)[0])):
            return result
    raise TypeError(
        f"np.{name} would drop this tensor's gradient. Call .numpy() on it first, as for a plot, or build the "
        "computation from td functions"
    )


def _read_only(x: Tensor, name: str) -> np.ndarray:
    data = np.array(x._data(f"np.{name}"))
    data.flags.writeable = False  # A write to the copy would be lost.
    return data


def array_ufunc(self: Tensor, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    return _call(name, getattr(ufunc, method), inputs, keywords)


def array_function(self: Tensor, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    return _call(f"{function.__module__}.{function.__name__}".removeprefix("numpy."), function, arguments, keywords)
