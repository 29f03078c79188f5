"""Running code without data, to record it as a program.

Inside a trace a Tensor's value is a `Symbol`. Whatever comes from outside is a *cell*, an object with a `_value`:
a Tensor, a `Leaf` (its gradient) or a `Constant`. A trace notes which cells are read and written, and changes none.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_de.backends import Array, device_of
from tinygrad_de.engine.graph import Leaf, Node, next_order
from tinygrad_de.engine.modes import Site, current_mode, user_site
from tinygrad_de.ops import DType, Primitive, Shape, Spec
from tinygrad_de.ops.elementwise import IDENTITY

INPUT = Primitive("input", "input", NotImplemented, NotImplemented)


class TraceError(RuntimeError):
    """Code did something that a traced program cannot repeat."""


class Symbol:
    """A value that is known only by its shape, dtype and device, and by how it is computed.

    Attributes:
        parts: The `Spec` of each result, if the primitive has several.
        recorded: Whether gradients were on when it was made. A replay keeps `no_grad` and `detach` by this.
    """

    __slots__ = (
        "attributes", "device", "dtype", "inputs", "op", "order", "parts", "recorded", "scope", "shape", "site",
        "trace",
    )  # fmt: skip

    def __init__(
        self, trace: Trace, op: Primitive, inputs: Sequence[Symbol], attributes: dict[str, Any], spec: Any, device: str
    ) -> None:
        mode = current_mode()
        self.trace, self.op, self.inputs = trace, op, tuple(inputs)
        self.attributes, self.device = attributes, device
        self.parts: tuple[Spec, ...] = ()
        if type(spec) is list:
            self.parts, spec = tuple(spec), spec[0]
        self.shape: Shape = spec.shape
        self.dtype: DType = spec.dtype
        scope = self.scope = mode.scope
        self.recorded, self.order = mode.recording, next_order()
        # A derivative belongs to the line of the operation that it differentiates.
        forward = scope[2].site if scope is not None and scope[1] == "backward" else None
        self.site: Site = forward or mode.site or trace.site or user_site()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def lent(self, action: str) -> Array:
        """The data, which only a thread that has come across another's traced tensor can get. Else a `TraceError`."""
        trace, lender = self.trace, self.trace.lender()
        if lender is not None and (data := lender(self)) is not None:
            return data
        if not trace.open:
            problem = (
                f"got a tensor that escaped from {trace.purpose} (made at {self.site}), and has no data. Return it "
                "from the function, or store it in an existing tensor with .assign()"
            )
        elif trace.thread != threading.get_ident():
            problem = (
                f"got a tensor (made at {self.site}) that has no data, since another thread is tracing its function "
                f"for {trace.purpose}. Return it from the function, and hand it to this thread from there"
            )
        else:
            problem = (
                f"needs a tensor's data, which {trace.purpose} does not have while it traces. Return the tensor and "
                "use it outside, or choose with td.where"
            )
        raise TraceError(f"{user_site()}: {action} {problem}.")


class Constant:
    """The cell of data that entered a trace as a NumPy array, a list or a number. `source` is that object."""

    __slots__ = ("_value", "source")

    def __init__(self, value: Array, source: object) -> None:
        self._value, self.source = value, source


class StandIn:
    """Base of the objects that `jit` puts in place of a Python float while tracing. Ops accept one as its `value`."""

    value: float


class Trace:
    """One recording. Run code in `with modes.using(trace=trace)`, then `close` it.

    Attributes:
        reads: By id, each cell read before it was written, with its input symbol (None for an absent gradient).
        writes: By id, each cell written, with its last value.
        nodes: By id, each outside tensor that was given another place in the graph, with that node.
        histories: By id, the `History` of each outside cell that has views.
        fixed: By id, each cell whose data has shaped the trace, with that data and the error for when it may change.
        hooked: The nodes that were given hooks.
        checks: Steps that must run even if no output needs them, because they may raise.
        site: While this package's own code runs unwatched, the user's line that called it.
        lender: A weak reference to the function that computes a symbol's data for another thread, if there is one.
    """

    def __init__(self, purpose: str) -> None:
        self.purpose, self.open, self.start = purpose, True, next_order()
        self.thread = threading.get_ident()
        self.lender: Callable[[], Any] = lambda: None
        self.outer: Trace | None = current_mode().trace
        self.site: Site | None = self.outer and self.outer.site
        self.reads: dict[int, tuple[Any, Symbol | None]] = {}
        self.writes: dict[int, tuple[Any, Symbol | None]] = {}
        self.nodes: dict[int, tuple[Any, Node | None]] = {}
        self.histories: dict[int, Any] = {}
        self.fixed: dict[int, tuple[Any, Array, TraceError]] = {}
        self.hooked: list[Node] = []
        self.checks: list[Symbol] = []
        self._inner: list[Trace] = []
        if self.outer is not None:
            self.outer._inner.append(self)

    def close(self) -> None:
        self.open = False

    def forget(self) -> None:
        """Drop the cells, those of inner traces too. Symbols refer to their trace, and would keep a model alive."""
        for trace in self._inner:
            trace.forget()
        self.reads, self.writes, self.nodes, self.histories, self.fixed = {}, {}, {}, {}, {}
        self.hooked, self.checks, self._inner = [], [], []

    def placeholder(self, spec: Any, device: str) -> Symbol:
        """A new input with the shape and dtype of `spec`."""
        return Symbol(self, INPUT, (), {}, spec, device)

    def owns(self, value: Any) -> bool:
        return type(value) is Symbol and value.trace is self

    def owns_cell(self, cell: Any) -> bool:
        """Whether a cell was made inside this trace."""
        return cell.order > self.start if type(cell) is Leaf else self.owns(cell._value)

    def node_of(self, tensor: Any) -> Node | None:
        trace: Trace | None = self
        while trace is not None:
            if id(tensor) in trace.nodes:
                return trace.nodes[id(tensor)][1]
            trace = trace.outer
        return tensor._node  # type: ignore[no-any-return]

    def read(self, cell: Any) -> Any:
        """The symbol that a cell holds at this point of the trace."""
        value = cell._value
        if (type(value) is Symbol and value.trace is self) or (value is None and cell.order > self.start):
            return value
        known = self.writes.get(id(cell)) or self.reads.get(id(cell))
        if known is None:
            value = self._outer_value(cell)
            if type(value) is Symbol and not (value.trace.open and value.trace.thread == self.thread):
                value = value.lent("an operation")
            symbol = None if value is None else Symbol(self, INPUT, (), {}, *_spec_and_device(value))
            known = self.reads[id(cell)] = (cell, symbol)
        return known[1]

    def _outer_value(self, cell: Any) -> Any:
        """An enclosing trace may have given a gradient to a leaf that has none, or removed one."""
        trace = self.outer
        while trace is not None and id(cell) not in trace.writes:
            trace = trace.outer
        return cell._value if trace is None else trace.writes[id(cell)][1]

    def detached(self, symbol: Symbol) -> Symbol:
        """The value of a frozen parameter, marked so that no replay sends a gradient to it if it is thawed."""
        step = Symbol(self, IDENTITY, (symbol,), {}, symbol, symbol.device)
        step.recorded = False
        return step


def _spec_and_device(value: Any) -> tuple[Any, str]:
    """The spec and device of a value, or of the several results of one primitive."""
    if type(value) is tuple:
        return [Spec(part.shape, part.dtype) for part in value], device_of(value[0])
    return list(value.parts) if type(value) is Symbol and value.parts else value, device_of(value)
