"""The Tensor: a mutable name for an immutable value and its place in the graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tinygrad_de.backends import device_of, get_backend, move
from tinygrad_de.engine.dtypes import FLOAT32, as_dtype
from tinygrad_de.engine.graph import Leaf, Node
from tinygrad_de.engine.modes import current_mode, notify, user_site
from tinygrad_de.engine.tracing import Constant, StandIn, Symbol, TraceError
from tinygrad_de.ops import DType, Shape, Spec

if TYPE_CHECKING:
    from tinygrad_de.arrays.methods import TensorMethods
else:
    TensorMethods = object

TensorLike: TypeAlias = "Tensor | np.ndarray | np.generic | float | list[Any] | tuple[Any, ...]"


class Tensor(TensorMethods):
    """An array that remembers how it was computed.

    The data is copied. Arrays keep their dtype, and Python floats become float32. Operators, `grad` and methods such as
    `sum` are the array functions, attached in `arrays/methods.py`.

    >>> import tinygrad_de as td
    >>> x = td.Tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.])
    """

    __slots__ = ("__weakref__", "_history", "_node", "_origin", "_value")
    _value: Any
    _node: Node | None
    _origin: Any
    """Of a view such as `x[0]`, its tie to `x`. `_history` is the other end. Both belong to `writes/ties.py`."""
    _history: Any

    def __init__(
        self,
        data: TensorLike,
        *,
        dtype: Any = None,
        device: str | None = None,
        requires_grad: bool = False,
        name: str | None = None,
    ) -> None:
        if isinstance(data, Tensor):
            converted = data.detach().astype(data.dtype if dtype is None else dtype)
            self._value = converted.to(device or data.device)._value
        else:
            plain = data.value if isinstance(data, StandIn) else data
            self._value = constant(move(_copy_of(plain, dtype), device or "cpu"), data)
        self._node = self._origin = self._history = None
        if requires_grad:
            self.requires_grad = True
        if name is not None:
            self.name = name
        if current_mode().observers:
            notify("after_new", self)

    @property
    def shape(self) -> Shape:
        return self._value.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self._value.dtype  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> int:
        return self._value.size  # type: ignore[no-any-return]

    @property
    def device(self) -> str:
        return device_of(self._value)

    def _own_node(self) -> Node:
        if self._node is None:
            self._node = Leaf(Spec(self.shape, self.dtype), tracked=False)
        return self._node

    @property
    def name(self) -> str | None:
        """What drawings and reports call this tensor."""
        return None if self._node is None else self._node.name

    @name.setter
    def name(self, name: str | None) -> None:
        node = self._own_node()
        node.name = name
        if type(node) is Leaf and node.thawed is not None:
            node.thawed.name = name

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow into this tensor. Set it to False to freeze a parameter for later forward passes."""
        node = node_of(self)
        return node is not None and node.tracked

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if bool(wanted) == self.requires_grad:
            return
        if wanted and self.dtype.kind != "f":
            raise TypeError(f"requires_grad: a tensor of dtype {self.dtype} has no gradient. Use dtype='float32'")
        node, trace = node_of(self), current_mode().trace
        if node is None:
            if trace is not None and not trace.owns_cell(self):
                raise TraceError(
                    f"{user_site()}: requires_grad: set it before calling {trace.purpose}, or on a .detach() of the "
                    "tensor"
                )
            set_node(self, Leaf(Spec(self.shape, self.dtype), tracked=True))
        elif type(node) is Leaf:
            set_node(self, node.thawed if wanted else Leaf(node.output, False, node.name, thawed=node))
        else:
            raise ValueError("requires_grad: this tensor is the result of an operation. Use .detach() to cut it off")

    def _data(self, action: str) -> np.ndarray:
        value = read(self)
        if type(value) is Symbol:
            value = value.lent(action)
        return get_backend(device_of(value)).to_host(value)

    def _only_element(self, action: str) -> Any:
        if self.size != 1:
            raise ValueError(
                f"{action} needs one element, got shape {self.shape}. Reduce first, as with .sum() or .any()"
            )
        return self._data(action).item()

    def numpy(self) -> np.ndarray:
        """A copy of the values in host memory."""
        return np.array(self._data(".numpy()"), order="C")

    def tolist(self) -> Any:
        return self._data(".tolist()").tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._only_element(".item()")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        data = self._data("conversion to a NumPy array")
        if self.requires_grad and current_mode().recording:
            raise TypeError(
                "call .numpy() on this tensor first: converting it to an array would silently drop its gradient. "
                "To join tensors, use td.stack"
            )
        return np.array(data, dtype=dtype)

    def __bool__(self) -> bool:
        return bool(self._only_element("`if tensor`"))

    def __float__(self) -> float:
        return float(self._only_element("float()"))

    def __int__(self) -> int:
        return int(self._only_element("int()"))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError(f"only an integer scalar is an index, got {self.dtype} of shape {self.shape}")
        return int(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __format__(self, specification: str) -> str:
        return format(self._only_element("formatting"), specification) if specification else repr(self)

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        try:
            parts = [np.array2string(self._data("repr"), separator=", ", prefix=prefix)]
        except TraceError:
            return f"{prefix}traced, shape={self.shape}, dtype={self.dtype})"
        if self.dtype.name not in ("float32", "int64", "bool"):
            parts.append(f"dtype={self.dtype}")
        if self.device != "cpu":
            parts.append(f"device={self.device!r}")
        if self.requires_grad:
            parts.append("requires_grad=True")
        if self.name is not None:
            parts.append(f"name={self.name!r}")
        return f"{prefix}{', '.join(parts)})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles hold the values and flags, but not the graph or the gradient."""
        return _rebuild, (type(self), self.numpy(), self.device, self.requires_grad, self.name)


def _rebuild(kind: type[Tensor], data: np.ndarray, device: str, requires_grad: bool, name: str | None) -> Tensor:
    tensor = object.__new__(kind)
    Tensor.__init__(tensor, data, device=device, requires_grad=requires_grad, name=name)
    return tensor


def _copy_of(data: Any, dtype: Any) -> np.ndarray:
    try:
        array = np.array(data, order="C")
    except ValueError as error:
        raise ValueError(f"Tensor: the data is not a rectangular array of numbers ({error})") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"Tensor: got {type(data).__name__} of dtype {array.dtype}, but only real numbers are supported"
        )
    if dtype is None:
        dtype = FLOAT32 if array.dtype.kind == "f" and not _holds_arrays(data) else array.dtype
    dtype = as_dtype(dtype, "Tensor")
    return array if array.dtype is dtype else array.astype(dtype)


def _holds_arrays(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return hasattr(data, "__array__")


def wrap(value: Any, node: Node | None = None) -> Tensor:
    """A Tensor around a value that nothing will change: no copy and no checks."""
    tensor = object.__new__(Tensor)
    tensor._value = value
    tensor._node = node
    tensor._origin = tensor._history = None
    return tensor


def constant(value: Any, source: object) -> Any:
    """The value itself or, inside a trace, the symbol that stands for it."""
    trace = current_mode().trace
    return value if trace is None else trace.read(Constant(value, source))


def read(cell: Any) -> Any:
    """The present value of a cell: a Tensor, a `Constant`, or a `Leaf` for its gradient."""
    trace = current_mode().trace
    return cell._value if trace is None else trace.read(cell)


def write(cell: Any, value: Any) -> None:
    """Set a cell. Inside a trace, a change to a cell from outside is only noted."""
    mode = current_mode()
    if mode.trace is None or mode.trace.owns_cell(cell):
        if mode.observers:
            notify("before_write", cell)
        cell._value = value
    else:
        mode.trace.writes[id(cell)] = (cell, value)


def node_of(x: Tensor) -> Node | None:
    """A tensor's present place in the graph."""
    trace = current_mode().trace
    return x._node if trace is None else trace.node_of(x)


def set_node(x: Tensor, node: Node | None) -> None:
    """As `write`, for a tensor's place in the graph."""
    mode = current_mode()
    if mode.trace is None or mode.trace.owns_cell(x):
        if mode.observers:
            notify("before_write", x)
        x._node = node
    elif node is not mode.trace.node_of(x):
        mode.trace.nodes[id(x)] = (x, node)


def snapshot(cell: Any) -> Tensor:
    """A new Tensor with a cell's present value. That of a Tensor shares its graph."""
    return wrap(read(cell), node_of(cell) if isinstance(cell, Tensor) else None)


def as_tensor(data: TensorLike) -> Tensor:
    """The data as a Tensor, which is the same object if it already is one."""
    return data if isinstance(data, Tensor) else Tensor(data)
