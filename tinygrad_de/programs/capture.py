"""Tracing a function together with all that it reads and changes outside itself."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tinygrad_de.cpython import without_collector
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.graph import Leaf, ancestors
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.shared import RANDOM_STATE, SHARED_STATE
from tinygrad_de.engine.tensor import Tensor, node_of, read, snapshot, wrap, write
from tinygrad_de.engine.tracing import Symbol, Trace, TraceError
from tinygrad_de.ops import DType, Shape, Spec
from tinygrad_de.ops.movement import PICK
from tinygrad_de.programs.leaves import Layout, assignable, split, untracked
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import apply_step, replay, tracing
from tinygrad_de.writes.storing import store
from tinygrad_de.writes.ties import sources_of

if TYPE_CHECKING:
    from tinygrad_de.watching.watcher import Watcher


class Blank(NamedTuple):
    """An argument to trace a function on."""

    shape: Shape
    dtype: DType
    device: str
    tracked: bool = False


def blank(x: Tensor, skip: int = 0) -> Blank:
    """An argument like `x`, without its first `skip` axes."""
    return Blank(x.shape[skip:], x.dtype, x.device, x.requires_grad)


@dataclass
class Captured:
    """A function as a pure program, from its arguments and `closure` to its results and the `written` cells' values.

    Attributes:
        closure: The present value of each of `cells`, which the function read from outside. Gradients reach them.
        tracked: For each result, whether it required a gradient.
        absent: Leaves that were found to have no gradient, and `cleared` those whose gradient was removed.
        watcher: What the user's code did to Python's own state, if it was watched.
    """

    program: Program
    layout: Layout
    tracked: list[bool]
    cells: list[Any]
    closure: list[Tensor]
    written: list[Any]
    absent: list[Leaf]
    cleared: list[Leaf]
    trace: Trace
    watcher: Watcher | None = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Run the program and `store` in this block, so that no other thread draws or accumulates in between."""
        if current_mode().trace is not None or not shares_state(self.written, self.cells):
            yield
            return
        with SHARED_STATE:
            self.closure[:] = map(snapshot, self.cells)
            yield

    def undo_python_state(self) -> bool:
        """If a second run would find Python's state changed, put that back and say so. Plain logs do not count."""
        from tinygrad_de.watching.session import leaves_a_mark

        if self.watcher is None or not leaves_a_mark(self.watcher):
            return False
        self.watcher.restore()
        return True

    def store(self, values: Sequence[Tensor]) -> None:
        """Make the changes to the outside that the function would have made."""
        for cell, value in zip(self.written, values, strict=True):
            if isinstance(cell, Tensor) and sources_of(cell):
                with using(recording=False):
                    store(cell, untracked(value), self.trace.purpose)
            else:
                write(cell, read(value))
        for leaf in self.cleared:
            write(leaf, None)

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        """Given the program's outputs, do `store` and return what the function would have returned."""
        self.store(outputs[len(self.tracked) :])
        return self.layout.fill(snapshot(y) if tracked else untracked(y) for y, tracked in zip(outputs, self.tracked))


def shares_state(written: Sequence[Any], cells: Sequence[Any]) -> bool:
    """Whether a program that reads `cells` adds to a gradient or advances the random numbers."""
    read_ids = set(map(id, cells))
    return any(id(cell) in read_ids and (type(cell) is Leaf or cell is RANDOM_STATE) for cell in written)


def trace_call(purpose: str, function: Callable[..., Any], arguments: Sequence[Blank]) -> Captured:
    """Trace `function(*arguments)`, and change no tensor. `purpose` names the transform in errors."""
    # Being older than the trace, these leaves stand for the graph outside it.
    outside = [Leaf(Spec(x.shape, x.dtype), tracked=True) if x.tracked else None for x in arguments]
    with tracing(purpose) as trace:
        inputs = [trace.placeholder(x, x.device) for x in arguments]
        results, layout = split(function(*map(assignable, map(wrap, inputs, outside))))
        results = [y.detach() if y._node is not None and y._node.released else snapshot(y) for y in results]
        outputs = [read(y) for y in results]
    _check(trace, outside, results)
    absent = [cell for cell, symbol in trace.reads.values() if symbol is None]
    for leaf in absent:
        read(leaf)  # An enclosing trace depends on their absence too.
    reads = {symbol: cell for cell, symbol in trace.reads.values() if symbol is not None}
    writes = [(cell, symbol) for cell, symbol in trace.writes.values() if symbol is not None]
    outputs += [symbol for _, symbol in writes]
    steps = Program.between([*inputs, *reads], outputs, trace.checks).steps
    # A rule may pick from results that were made outside. Those picks move out, so that every input is one array.
    for step in steps:
        if step.op is PICK and step.inputs[0] in reads:
            reads[step] = apply_step(step, [snapshot(reads[step.inputs[0]])])
    reads = {symbol: cell for symbol, cell in reads.items() if not symbol.parts}
    return Captured(
        Program([*inputs, *reads], [step for step in steps if step not in reads], outputs),
        layout,
        [y.requires_grad for y in results],
        list(reads.values()),
        [snapshot(cell) for cell in reads.values()],
        [cell for cell, _ in writes],
        absent,
        [cell for cell, symbol in trace.writes.values() if symbol is None],
        trace,
    )


def _check(trace: Trace, arguments: Sequence[Leaf | None], results: Sequence[Tensor]) -> None:
    """Refuse what no program can repeat."""
    purpose = trace.purpose
    if any(id(leaf) in trace.writes for leaf in arguments):
        raise TraceError(
            f"backward: the graph begins outside {purpose}, at an argument that requires a gradient. "
            "Call .detach() on that argument, or call backward on the result outside"
        )
    for key, (_, _, refusal) in trace.fixed.items():
        if key in trace.writes:
            raise refusal
    hooked = {node for node in trace.hooked if node.hooks and not node.released}
    if hooked and not hooked.isdisjoint(ancestors((y._node for y in results), trace.start)):
        raise TraceError(
            f"register_hook, retain_grad: the tensor is made inside {purpose}, and a backward pass from outside would "
            "not meet it. Call backward inside, or return the tensor's .detach()"
        )
    for cell, _ in trace.writes.values():
        sources = sources_of(cell) if isinstance(cell, Tensor) else ()
        if any(id(source) in trace.reads or id(source) in trace.writes for _, source in sources):
            raise TraceError(
                f"{purpose}: the function writes to a view, such as x[0], and also uses the tensor that it was taken "
                "from. Take the view inside the function"
            )


def capture(purpose: str, function: Callable[..., Any], arguments: Sequence[Blank], undoable: bool = True) -> Captured:
    """`trace_call` for users' code, which is refused if it takes values from a source that no trace can follow.

    It is quicker if not `undoable`: the caller then lets all changes to Python's state stand.
    """
    from tinygrad_de.watching.watcher import QuickWatcher, Watcher

    return _watched(Watcher(purpose) if undoable else QuickWatcher(purpose), function, arguments)


def rehearse(purpose: str, function: Callable[..., Any], arguments: Sequence[Blank]) -> Captured | None:
    """`capture` for a function that does nothing but compute and draw random numbers. Any other leaves no mark."""
    from tinygrad_de.watching.rehearsal import Rehearsal, Unrepeatable
    from tinygrad_de.watching.session import can_watch

    if sys.gettrace() is not None or not can_watch():  # A debugger's user expects the code to run line by line.
        return None
    watcher = Rehearsal(purpose)
    try:
        captured = _watched(watcher, function, arguments)
    except (Exception, Unrepeatable):
        captured = None
    if captured is None or watcher.changes():
        watcher.restore()
        return None
    return None if captured.cleared or any(cell is not RANDOM_STATE for cell in captured.written) else captured


@without_collector()
def _watched(watcher: Watcher, function: Callable[..., Any], arguments: Sequence[Blank]) -> Captured:
    from tinygrad_de.watching.session import count_as_outside, run_watched

    purpose = watcher.purpose
    count_as_outside(watcher, function)
    captured = trace_call(purpose, lambda *values: run_watched(watcher, function, values, {}), arguments)
    captured.watcher = watcher
    for x, node in captured.trace.nodes.values():
        before = node_of(x)
        if node is not before and not (type(node) is Leaf is type(before) and node.tracked == before.tracked):
            raise TraceError(
                f"a tensor from outside {purpose} cannot join or leave a graph inside it. Change a .copy() of it, "
                "store values without their gradient with .assign(), and set requires_grad back before returning"
            )
    return captured


def capture_rule(purpose: str, function: Callable[..., Any], arguments: Sequence[Blank]) -> Captured:
    """`trace_call` with gradients on: the step that holds the program decides whether any are recorded."""
    with using(recording=True):
        return trace_call(purpose, function, arguments)


def on_one_device(
    program: Program, inputs: Sequence[Tensor], run: Callable[[Program, Sequence[Tensor]], list[Tensor]]
) -> list[Tensor]:
    """`run(program, inputs)`, with what a GPU program does on the CPU, such as counting random draws, moved over.

    A step that holds a program can be on only one device.
    """
    devices = {symbol.device for symbol in program.inputs + program.steps}
    if len(devices) != 2 or "cpu" not in devices:
        return run(program, inputs)
    (device,) = devices - {"cpu"}

    def moved(step: Symbol, values: Sequence[Tensor]) -> Tensor:
        if step.parts:
            return apply_step(step, [x.to(step.device) for x in values])
        if step.op is PICK:
            return apply_step(step, values).to(device)
        return apply(step.op, *values, **step.attributes | ({"device": device} if "device" in step.attributes else {}))

    arguments = [Blank(x.shape, x.dtype, device) for x in program.inputs]
    captured = capture_rule("a transform", lambda *values: replay(program, values, moved), arguments)
    outputs = run(captured.program, [x.to(device) for x in inputs])
    return [y.to(symbol.device) for y, symbol in zip(outputs, program.outputs)]


def run_on_arrays(program: Program, arrays: Sequence[Any]) -> tuple[Any, ...]:
    """The kernel of a program."""
    with using(recording=False, trace=None, observers=()):
        return tuple([y._value for y in replay(program, [wrap(array) for array in arrays])])


def dependents(
    program: Program, sources: Iterable[Symbol], through: Callable[[Symbol], bool] | None = None
) -> set[Symbol]:
    """The sources, and the steps that they reach by way of steps for which `through` holds."""
    found = set(sources)
    for step in program.steps:
        if not found.isdisjoint(step.inputs) and (through is None or through(step)):
            found.add(step)
    return found


def passes_gradients(step: Symbol) -> bool:
    has_rule = bool(step.op.rules or step.op.joint_rule or step.op is PICK)
    return step.recorded and has_rule and (step.dtype.kind == "f" or bool(step.parts))
