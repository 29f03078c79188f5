"""Applying a primitive to Tensors: the one place where it is run, traced, observed and recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_de.backends import device_of, get_backend, move
from tinygrad_de.backends.cpu import quiet_context
from tinygrad_de.engine.dtypes import common_dtype
from tinygrad_de.engine.graph import Leaf, Node
from tinygrad_de.engine.modes import Mode, current_mode, user_site
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, constant, wrap
from tinygrad_de.engine.tracing import StandIn, Symbol
from tinygrad_de.ops import DType, Primitive
from tinygrad_de.ops.elementwise import CAST, COMPARISONS, FLOAT_ONLY, INTEGER_ONLY, NOT_FOR_BOOL, broadcast_shapes
from tinygrad_de.ops.movement import LARGE, LITERAL, PICK, TRANSFER

SCALARS = (float, int, np.floating, np.integer, np.bool_, StandIn)
_ONLY_MOVING = ("movement", "indexing")


def apply(op: Primitive, /, *inputs: Tensor, **attributes: Any) -> Tensor:
    """Apply a primitive to inputs that already suit it. If it has several results, take them out with `pick`."""
    mode = current_mode()
    if mode.plain:
        return _run(op, attributes, mode, *inputs)
    if mode.trace is not None:
        return _trace(op, attributes, mode, inputs)
    proceed: Callable[..., Tensor] = functools.partial(_run, op, attributes, mode)
    for observer in mode.observers:
        proceed = functools.partial(_observe, observer, op, attributes, proceed)
    return proceed(*inputs)


def _run(op: Primitive, attributes: dict[str, Any], mode: Mode, *inputs: Tensor) -> Tensor:
    values, parents, on_host = [], [], "device" not in attributes
    for tensor in inputs:
        values.append(tensor._value)
        parents.append(tensor._node)
        if type(tensor._value) is not ndarray:
            on_host = False
    if on_host:
        output = quiet_context().run(op.kernel, np, *values, **attributes)
        if type(output) is not ndarray:
            output = tuple(map(np.asarray, output)) if type(output) is tuple else np.asarray(output)
    else:
        values = [value.lent(op.name) if type(value) is Symbol else value for value in values]
        output = get_backend(_device(op, values, attributes)).run(op.kernel, *values, **attributes)
    return recorded(op, parents, values, output, attributes, mode)


def _trace(op: Primitive, attributes: dict[str, Any], mode: Mode, inputs: Sequence[Tensor]) -> Tensor:
    trace = mode.trace
    values, parents, device = [], [], None
    for x in inputs:
        value, parent = x._value, x._node
        if type(value) is not Symbol or value.trace is not trace:
            value, parent = trace.read(x), trace.node_of(x)
        if type(parent) is Leaf and not parent.tracked and mode.recording:
            value = trace.detached(value)
        device = value.device if device in (None, value.device) else ""
        values.append(value)
        parents.append(parent)
    device = attributes.get("device") or device or _device(op, values, attributes)
    output = Symbol(trace, op, values, attributes, op.infer(*values, **attributes), device)
    if op.family == "check":
        trace.checks.append(output)
    return recorded(op, parents, values, output, attributes, mode)


def _observe(observer: Any, op: Primitive, attributes: dict[str, Any], proceed: Any, *inputs: Tensor) -> Any:
    return observer(op, inputs, attributes, proceed)


def recorded(
    op: Primitive, parents: Sequence[Node | None], values: Sequence[Any], output: Any, attributes: Any, mode: Mode
) -> Tensor:
    """The result of a primitive as a Tensor, with a node if a gradient will have to flow back through it."""
    if not mode.recording:
        return wrap(output)
    for parent in parents:
        if parent is not None and parent.tracked:
            break
    else:
        return wrap(output)
    if not ((op.rules or op.joint_rule or op is PICK) and _is_float(output)):
        return wrap(output)
    node = Node(op, parents, values, output, attributes, mode.scope)
    if not mode.plain:
        node.site = output.site if type(output) is Symbol else user_site()
    elif op.family in _ONLY_MOVING and values[0].size >= LARGE and attributes.get("combine") != "maximum":
        node.drop_values()  # Its rules need only shapes and indices, and a held array cannot be written in place.
        if op.family == "indexing":
            node.values = [*node.values[:-1], values[-1]]
    return wrap(output, node)


def _is_float(value: Any) -> bool:
    return type(value) is tuple or value.dtype.kind == "f" or (type(value) is Symbol and bool(value.parts))


def _device(op: Primitive, values: Sequence[Any], attributes: dict[str, Any]) -> str:
    devices = {device_of(value[0] if type(value) is tuple else value) for value in values}
    if "device" in attributes or not devices:
        return str(attributes.get("device", "cpu"))
    if len(devices) > 1:
        raise ValueError(f"{op.name}: the inputs are on {' and '.join(sorted(devices))}. Move them with .to(device)")
    return devices.pop()


def pick(results: Tensor, index: int) -> Tensor:
    """One result of a primitive that has several."""
    return apply(PICK, results, index=index)


def scalar(number: Any, dtype: DType, device: str = "cpu") -> Tensor:
    """A number as a tensor of shape (). In a trace, floats stay inputs, so a new value needs no new machine code."""
    value = number.value if isinstance(number, StandIn) else number
    if current_mode().trace is not None and type(value) in (int, bool) and (dtype.kind != "f" or abs(value) <= 2):
        return apply(LITERAL, value=np.array(value, dtype).item(), dtype=dtype, device=device)
    return wrap(constant(move(quiet_context().run(np.array, value, dtype), device), number))


def promote(*operands: TensorLike, floating: bool = False) -> list[Tensor]:
    """Make Tensors of one dtype. Numbers, and CPU tensors of shape (), also move to the others' device."""
    items: list[Any] = [x if isinstance(x, (Tensor, *SCALARS)) else Tensor(x) for x in operands]
    dtypes, kinds, device = [], "f" * floating, "cpu"
    for item in items:
        if isinstance(item, Tensor):
            dtypes.append(item._value.dtype)
            if device == "cpu":
                device = device_of(item._value)
        elif not isinstance(item, bool | np.bool_):
            kinds += "i" if isinstance(item, int | np.integer) else "f"
    dtype = common_dtype(tuple(dtypes), kinds)
    for position, item in enumerate(items):
        if not isinstance(item, Tensor):
            items[position] = scalar(item, dtype, device)
            continue
        if item._value.dtype != dtype:
            item = items[position] = apply(CAST, item, dtype=dtype)
        if device != "cpu" and item.shape == () and item.device == "cpu":
            items[position] = apply(TRANSFER, item, device=device)
    return items


def _as_floats(operands: Sequence[Any]) -> Sequence[Tensor] | None:
    """`promote` for the usual case: CPU tensors of one float dtype, and Python's numbers. Else None."""
    dtype, has_number = None, False
    for x in operands:
        if type(x) is float or type(x) is int:
            has_number = True
            continue
        if not isinstance(x, Tensor) or (type(x._value) is not ndarray and x._value.device != "cpu"):
            return None
        if dtype is not None and x._value.dtype is not dtype:
            return None
        dtype = x._value.dtype
    if dtype is None or dtype.kind != "f":
        return None
    return [x if isinstance(x, Tensor) else scalar(x, dtype) for x in operands] if has_number else operands


def apply_elementwise(op: Primitive, *operands: TensorLike) -> Tensor:
    """Apply an elementwise primitive to anything array-like, with promotion and broadcasting."""
    return apply(op, *suited(op, operands))


def suited(op: Primitive, operands: Sequence[Any]) -> Sequence[Tensor]:
    """The operands of an elementwise primitive, checked, as Tensors of one dtype."""
    try:
        inputs = _as_floats(operands) or promote(*operands, floating=op in FLOAT_ONLY)
    except OverflowError as error:
        if op.name not in COMPARISONS:
            raise OverflowError(f"{op.name}: {error}. Convert the tensor to a wider type with .astype()") from None
        inputs = promote(*map(as_tensor, operands))  # Any integer can be compared with, as in NumPy.
    kind = inputs[0]._value.dtype.kind
    if (kind == "f" and op in INTEGER_ONLY) or (kind == "b" and op in NOT_FOR_BOOL):
        raise TypeError(f"{op.name} is not defined for dtype {inputs[0].dtype}. Convert with .astype()")
    if inputs[0]._value.shape != inputs[-1]._value.shape or len(inputs) > 2:
        check_broadcast(op.name, *inputs)
    return inputs


def check_broadcast(operation: str, *inputs: Tensor) -> None:
    shapes = [x._value.shape for x in inputs]
    try:
        broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"{operation}: shapes {' and '.join(map(str, shapes))} do not broadcast. "
            "Counted from the last axis, sizes must be equal or 1"
        ) from None
