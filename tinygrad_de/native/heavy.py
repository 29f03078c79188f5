"""Native code for heavy composites in eager mode, where NumPy would copy every window or make many passes.

Shapes alone decide when it is used, never how often a function has run, so equal calls give equal bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from numpy import ndarray

from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor, read, wrap
from tinygrad_de.engine.tracing import Constant, Symbol, Trace
from tinygrad_de.jitting.values import Opaque
from tinygrad_de.ops import Primitive
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import apply_step, tracing
from tinygrad_de.programs.trees import flatten
from tinygrad_de.transforms.call import vjp_program

P = ParamSpec("P")

WINDOWED = 4096
"""From this many elements on, a function of sliding windows repays the tens of milliseconds that compiling takes."""
MANY_PASSES = 32768
"""The same for one that only makes several passes over its input."""
MANY_STEPS = 256
"""The same for one made of dozens of small steps, whose time goes to Python."""
_CACHED = 256
_STATIC = (int, float, bool, str, type(None), tuple)


def native_from(size: int) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Compile a pure function, and its derivative, when its first argument is a CPU tensor of at least `size`."""

    def decorate(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        cache = _Memo()

        @functools.wraps(function)
        def choose(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            mode, first = current_mode(), getattr(args[0], "_value", None) if args else None
            if type(first) is not ndarray or first.size < size or not mode.plain:
                return function(*args, **kwargs)
            key: list[Any] = [*kwargs]
            tensors = []
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, Tensor) and type(value := argument._value) is ndarray:
                    key += value.shape, value.strides, value.dtype
                    tensors.append(argument)
                elif type(argument) in _STATIC:
                    key.append(repr(argument))  # Unlike equality, it tells 1 from 1.0 and True.
                else:
                    return function(*args, **kwargs)
            compiled = cache.get(tuple(key), lambda: _compile(function, args, kwargs))
            if compiled is None:
                return function(*args, **kwargs)
            values, parents = [x._value for x in tensors], [x._node for x in tensors]
            (output,) = compiled.forward(*values, *compiled.constants)
            if mode.recording and output.dtype.kind == "f" and any(x is not None and x.tracked for x in parents):
                return wrap(output, Node(compiled.op, parents, values, output, {}, mode.scope))
            return wrap(output)

        return choose

    return decorate


class _Memo(Opaque):
    """A bounded cache, hidden from `jit`'s guards: they would check every entry on each call."""

    def __init__(self) -> None:
        self.__wrapped__, self._entries = None, dict[Any, Any]()

    def get(self, key: Any, make: Callable[[], Any]) -> Any:
        found = self._entries.get(key, self)
        if found is self:
            if len(self._entries) >= _CACHED:
                self._entries.clear()
            found = self._entries[key] = make()
        return found


def _program(trace: Trace, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[Program, list[ndarray]]:
    """The program, whose last inputs are the constants that it met, and those constants."""
    cells = list(trace.reads.values())
    symbols = [*inputs, *[symbol for _, symbol in cells if symbol is not None]]
    return Program.between(symbols, outputs, trace.checks), [cell._value for cell, _ in cells]


def _compile(function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> _Compiled | None:
    """None if the function uses state, such as the random numbers, or a tuple holds more than its text tells."""
    if any(type(x) not in _STATIC for x in flatten([x for x in (*args, *kwargs.values()) if type(x) is tuple])[0]):
        return None
    arrays, inputs = [], []

    def stand_in(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        arrays.append(argument._value)
        inputs.append(trace.placeholder(argument, "cpu"))
        return wrap(inputs[-1])

    with tracing(function.__name__) as trace, using(recording=True, scope=None):
        output = read(function(*[stand_in(x) for x in args], **{key: stand_in(x) for key, x in kwargs.items()}))
    if trace.writes or any(type(cell) is not Constant for cell, _ in trace.reads.values()):
        return None
    return _Compiled(function.__name__, *_program(trace, inputs, [output]), arrays)


class _Compiled:
    def __init__(self, name: str, program: Program, constants: list[ndarray], arrays: list[ndarray]) -> None:
        from tinygrad_de.compiler.cpu.strided import compile_strided

        self.program, self.constants = program, constants
        self.compile = compile_strided
        self.forward = compile_strided(program, arrays + constants, {})
        self.backwards = _Memo()
        self.op = Primitive(name, "heavy", NotImplemented, NotImplemented, joint_rule=self._rule)

    def _gradients(self, grad: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
        scope = current_mode().scope

        def here(step: Symbol, values: Sequence[Tensor]) -> Tensor:
            with using(scope=scope):  # The program serves many layers, and observers must learn which one this is.
                return apply_step(step, values)

        everything, needed = [*inputs, *map(wrap, self.constants)], [*needed, *[False] * len(self.constants)]
        return vjp_program(self.program, needed, everything, {0: grad}, here)[: len(inputs)]

    def _rule(self, grad: Tensor, output: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]) -> Sequence[Any]:
        mode = current_mode()
        if mode.recording or not mode.plain:
            return self._gradients(grad, inputs, needed)
        arrays = [grad._value, *[x._value for x in inputs]]
        key = (grad._value.strides, grad._value.dtype, *needed)
        run, constants, present = self.backwards.get(key, lambda: self._compile_backward(arrays, needed))
        results = iter(run(*arrays, *constants))
        return [wrap(next(results)) if exists else None for exists in present]

    def _compile_backward(self, arrays: list[ndarray], needed: Sequence[bool]) -> tuple[Any, list[ndarray], list[bool]]:
        with tracing(self.op.name) as trace:
            symbols = [trace.placeholder(array, "cpu") for array in arrays]
            grad, *inputs = map(wrap, symbols)
            found = self._gradients(grad, inputs, needed)
            outputs = [read(x) for x in found if x is not None]
        program, constants = _program(trace, symbols, outputs)
        sources = [position for position, x in enumerate(found, 1) if x is not None]
        return (
            self.compile(program, arrays + constants, dict(enumerate(sources))),
            constants,
            [x is not None for x in found],
        )
