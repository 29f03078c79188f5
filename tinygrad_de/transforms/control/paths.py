"""What `cond` and `while_loop` share: making the paths that a program may take agree with each other."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from tinygrad_de.engine.dispatch import SCALARS
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.programs.capture import Blank, Captured, capture, dependents, passes_gradients
from tinygrad_de.programs.leaves import NUMERIC, operand, split, zeros
from tinygrad_de.programs.trees import flatten
from tinygrad_de.transforms.attaching import attach
from tinygrad_de.watching.purity import is_array_function

_PLAIN = (*SCALARS, str, NoneType, ModuleType, np.ndarray, Tensor)
_FEW_STEPS = 64


def as_flag(value: Any, what: str) -> Tensor:
    """A bool of shape ()."""
    if not isinstance(value, NUMERIC):
        raise TypeError(f"{what} must be a bool or a tensor of one element, got a {type(value).__name__}")
    flag = operand(value)
    if flag.size != 1:
        raise ValueError(
            f"{what} has shape {flag.shape}, not one element. Reduce it with .any() or .all(), or choose element by "
            "element with td.where"
        )
    flag = flag if flag.dtype.kind == "b" else flag != 0
    return flag.reshape(()) if flag.ndim else flag


def require_functions(operation: str, **functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(
                f"{operation}: {name} must be a function, got a {type(function).__name__}. Wrap it in a lambda"
            )


def capture_path(operation: str, function: Callable[..., Any], arguments: Sequence[Blank] = ()) -> Captured:
    """Trace code that may run any number of times, or never. Its Python runs once, so it must change nothing."""
    from tinygrad_de.watching.session import is_log

    captured = capture(f"td.{operation}", function, arguments)
    assert captured.watcher is not None
    changed = next((place for place in captured.watcher.changes() if not is_log(place)), None)
    if changed is not None:
        captured.watcher.restore()
        raise TraceError(
            f"td.{operation}: the code changes {changed.path}, but while tracing it is not known whether that code "
            "will run. Return the value, keep it in a tensor and .assign() to that, or change it outside"
        )
    return captured


def _may_use_other_parameters(function: Callable[..., Any], arguments: Sequence[Any], ends: Sequence[Tensor]) -> bool:
    """False if all that a function is given, or names, is plainly data, or a tensor that each of `ends` comes from."""
    named: list[Any] = [*arguments]
    if not is_array_function(function):
        if type(function) is not FunctionType or any(map(inspect.iscode, function.__code__.co_consts)):
            return True
        named += [function.__globals__.get(name) for name in function.__code__.co_names]
        named += [cell.cell_contents for cell in function.__closure__ or ()]
        named += function.__defaults__, function.__kwdefaults__
    values = flatten(named)[0]
    if not all(isinstance(x, _PLAIN) or is_array_function(x) for x in values):
        return True
    nodes = {x._node for x in values if isinstance(x, Tensor) and x.requires_grad}
    return bool(nodes) and not all(_comes_from(y, nodes) for y in ends)


def _comes_from(y: Tensor, nodes: set[Any]) -> bool:
    """Whether a tensor is a few steps from all the nodes. Searching on would take longer than tracing."""
    found = [y._node]
    for node in itertools.islice(found, _FEW_STEPS):
        found += node.parents if node is not None else ()
    return nodes.issubset(found)


def with_zero_gradients(operation: str, result: Any, unused: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """An eager `result`, which gives zero gradients to all that `unused(*arguments)` would have given any to.

    A traced program cannot leave a `.grad` None on one path, and an optimizer with momentum tells None from zeros.
    Without this, `td.jit` would change how a model trains.
    """
    outputs, layout = split(result)
    floats = [y for y in outputs if y.dtype.kind == "f"]
    try:
        if not (floats and current_mode().recording and _may_use_other_parameters(unused, arguments, floats)):
            return layout.fill(outputs)
        captured = capture(f"td.{operation}", lambda: unused(*arguments), ())
    except Exception:  # Code that cannot be traced has no compiled form to agree with.
        return layout.fill(outputs)
    assert captured.watcher is not None
    captured.watcher.restore()
    program = captured.program
    ends = program.outputs[: len(captured.tracked)]
    others = [
        x
        for x, symbol in zip(captured.closure, program.inputs)
        if x.requires_grad and not dependents(program, [symbol], passes_gradients).isdisjoint(ends)
    ]
    if not others:
        return layout.fill(outputs)

    def rule(grads: list[Tensor], _: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        return [grads[0], *map(zeros, inputs[1:])]

    def tied(y: Tensor) -> Tensor:
        return attach(operation, [y.detach()], [y, *[x.to(y.device) for x in others]], rule)[0]

    return layout.fill(tied(y) if y.dtype.kind == "f" else y for y in outputs)
