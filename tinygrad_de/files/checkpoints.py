"""Checkpoints: safetensors files in which the model's tensors have the names that PyTorch gives them."""

import os
from collections.abc import Mapping
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.files import naming
from tinygrad_de.files.atomic import FilePath
from tinygrad_de.files.container import OWN, CheckpointError, opened, write
from tinygrad_de.files.encoding import decode, encode, host_array
from tinygrad_de.nn.module import Module
from tinygrad_de.optim import Optimizer

_FLOATS = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32, "float64": np.float64}
_ENCODED = ("optimizer", "schedule", "extra")


class Stateful(Protocol):
    """A module, optimizer or schedule, or anything else with these two methods."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def save(
    path: FilePath,
    model: Stateful | None = None,
    optimizer: Stateful | None = None,
    schedule: Stateful | None = None,
    extra: Mapping[str, Any] | None = None,
    *,
    dtype: Any = None,
) -> None:
    """Write a checkpoint, with the random state. A crash or a full disk leaves the previous file as it was.

    With only a model, the file is a plain `state_dict` that PyTorch loads.

    Args:
        extra: Your own values: numbers, strings, None, arrays, and lists, tuples and dicts of those.
        dtype: Store the model's floats as "float16", "bfloat16", "float32" or "float64". By default they are exact.

    >>> import tempfile, tinygrad_de as td
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     td.save(f"{folder}/run.safetensors", model=td.nn.Linear(3, 2), extra={"epoch": 7})
    ...     td.load(f"{folder}/run.safetensors", model=td.nn.Linear(3, 2))
    {'epoch': 7}
    """
    parts = _checked("save", path, model=model, optimizer=optimizer, schedule=schedule)
    if not isinstance(extra, Mapping | None):
        raise TypeError(f"save: extra must be a dict, got {type(extra).__name__}")
    states: dict[str, Any] = {name: part.state_dict() for name, part in parts.items()}
    if isinstance(model, Module) and isinstance(optimizer, Optimizer):
        states["parameters"] = naming.names_in(model, optimizer)
        states["optimizer"] = naming.by_name(states["optimizer"], states["parameters"])
    if isinstance(optimizer, Optimizer):
        states["digests"] = naming.digests_of(optimizer, states.get("parameters"))
    _write(path, states | {"extra": extra or {}, "random": random.STATE.numpy()}, dtype)


def amend(path: FilePath, model: Stateful, extra: Mapping[str, Any]) -> None:
    """Give a checkpoint other weights and another `extra`, and keep the rest."""
    _write(path, _read(path) | {"model": model.state_dict(), "extra": extra})


def _write(path: FilePath, states: Mapping[str, Any], dtype: Any = None) -> None:
    arrays = {key: _stored_weight(key, host_array(value), dtype) for key, value in states.get("model", {}).items()}
    header = {"model": "model" in states, "random": states["random"].tolist()}
    header |= {name: states.get(name) for name in ("parameters", "digests")}
    for name in _ENCODED:
        if name in states:
            header[name] = encode(states[name], f"{OWN}/{name}", arrays)
    write(path, header, arrays)


def load(
    path: FilePath,
    model: Stateful | None = None,
    optimizer: Stateful | None = None,
    schedule: Stateful | None = None,
    *,
    random_state: bool = True,
) -> dict[str, Any]:
    """Restore what is given from a checkpoint, or a model from any safetensors `state_dict`. Returns the `extra`.

    With the model, the optimizer's state goes to the parameter of the same name, in whatever order they come.
    Without it, load the weights first: parameters are then recognised by their values.
    The random state is restored with them, unless `random_state` is False. `load(path)` alone changes nothing.

    Raises:
        CheckpointError: The file is damaged, foreign, too new or does not fit. Nothing has changed.
    """
    parts = _checked("load", path, model=model, optimizer=optimizer, schedule=schedule)
    states = _read(path)
    if absent := [name for name in parts if name not in states]:
        raise CheckpointError(f"load: {path} holds no {' and no '.join(absent)}. Load only what was saved")
    if isinstance(model, Module):
        _complete_ties(model, states["model"])
    earlier = {name: part.state_dict() for name, part in parts.items()}
    changed = []
    try:
        for name, part in parts.items():
            changed.append(name)
            if name == "optimizer":
                states[name] = naming.by_position(states, part, model)
            part.load_state_dict(states[name])
    except BaseException as error:
        for name in changed:
            parts[name].load_state_dict(earlier[name])
        if isinstance(error, ValueError | TypeError | LookupError):
            raise CheckpointError(f"load: {path} does not fit the {changed[-1]}. {error}") from error
        raise
    if parts and random_state and "random" in states:
        random.STATE.assign(states["random"])
    return dict(states.get("extra", {}))


def read_weights(path: FilePath) -> dict[str, np.ndarray]:
    """The model's arrays in a checkpoint or a plain safetensors file, to rename or select before `load_state_dict`.

    Floats of 16 and 8 bits become float32, which is exact.
    """
    return dict(_read(path).get("model", {}))


def _checked(operation: str, path: object, **parts: Any) -> dict[str, Stateful]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{operation}: the path comes first, as in td.{operation}(path, model=model)")
    if (trace := current_mode().trace) is not None:
        raise TraceError(f"{operation}: files cannot be used inside {trace.purpose}. Call it outside")
    for name, part in parts.items():
        if part is not None and not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise TypeError(
                f"{operation}: {name} is a {type(part).__name__}, which lacks state_dict and load_state_dict. "
                f"Pass the {name} itself"
            )
    return {name: part for name, part in parts.items() if part is not None}


def _stored_weight(key: str, array: np.ndarray, dtype: Any) -> np.ndarray:
    if key.startswith(f"{OWN}/") or key == "__metadata__":
        raise ValueError(f"save: the name {key!r} is reserved by the file format. Rename that tensor")
    if dtype is None or array.dtype.kind != "f":
        return array
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _FLOATS:
        raise ValueError(f"save: dtype must be one of {', '.join(_FLOATS)}, got {name}")
    with np.errstate(over="ignore"):
        stored = array.astype(_FLOATS[name])
    if (np.isinf(stored) & np.isfinite(array)).any():
        raise ValueError(f"save: {key} has values too large for {name}. Use 'bfloat16', or leave dtype out")
    return stored


def _read(path: FilePath) -> dict[str, Any]:
    """The parts that the file has."""
    with opened(path) as (header, arrays):
        encoded = [name for name in _ENCODED if name in header]
        states: dict[str, Any] = {name: dict(decode(header[name], arrays.__getitem__)) for name in encoded}
        if header["model"]:
            states["model"] = {key: _widened(x) for key, x in arrays.items() if not key.startswith(f"{OWN}/")}
        if "random" in header:
            states["random"] = np.array(header["random"], random.STATE.dtype).reshape(random.STATE.shape)
        return states | {name: header.get(name) for name in ("parameters", "digests")}


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if "float" in array.dtype.name and array.itemsize < 4 else array


def _complete_ties(model: Module, weights: dict[str, np.ndarray]) -> None:
    """Files from PyTorch hold a tied parameter under only one of its names."""
    tensors = model.state_dict(keep_vars=True)
    found = {id(tensor): weights[key] for key, tensor in tensors.items() if key in weights}
    weights |= {key: found[id(tensor)] for key, tensor in tensors.items() if key not in weights and id(tensor) in found}
