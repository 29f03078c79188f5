"""Operations with the user's own derivative, written on tensors or in plain NumPy."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, TypeVar

import numpy as np

from tinygrad_de.arrays.arguments import fits
from tinygrad_de.engine.dtypes import as_dtype
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.sweep import ON_TENSORS, unbroadcast
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.ops import Shape
from tinygrad_de.programs.capture import blank, capture
from tinygrad_de.programs.leaves import ARRAYS, NUMERIC, Layout, operand, split, zeros
from tinygrad_de.programs.replay import replay
from tinygrad_de.programs.trees import flatten
from tinygrad_de.transforms.attaching import attach, captured_error, refusing
from tinygrad_de.transforms.host import HostFunction, call_on_host, with_plain_floats

RuleT = TypeVar("RuleT", bound=Callable[..., Any])


class CustomVJP:
    """A function whose derivative is the rule given to `defvjp`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self.rule: Callable[..., Any] | None = None

    def defvjp(self, rule: RuleT) -> RuleT:
        """Set `rule(grad, output, *inputs, **keywords)`, which returns a gradient or None for each input."""
        self.rule = rule
        return rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, arguments = split((args, kwargs), ARRAYS)
        if not current_mode().recording:
            args, kwargs = arguments.fill(inputs)
            return self.function(*args, **kwargs)
        if any(isinstance(x, Tensor) and x.requires_grad for x in flatten(kwargs)[0]):
            raise captured_error(self.name)
        args, kwargs = arguments.fill(x.detach() for x in inputs)
        outputs, result = split(self.function(*args, **kwargs))
        if any(y.requires_grad for y in outputs):
            raise captured_error(self.name)
        rule = _Rule(self, arguments, result)
        return result.fill(attach(self.name, outputs, inputs, rule) if outputs else ())


@dataclass(frozen=True)
class _Rule:
    """The user's rule for one call, on flat lists of tensors."""

    owner: CustomVJP
    arguments: Layout = field(hash=False)
    result: Layout = field(hash=False)

    def __call__(self, *lists: list[Tensor]) -> Sequence[Tensor | None]:
        mode, name = current_mode(), self.owner.name
        if mode.trace is None and not mode.recording:
            return self.run(*lists)
        # A rule that reads data would lose its own derivative silently, and tracing it is the way to find out.
        tensors, layout = split(lists)
        try:
            captured = capture(f"the rule of {name}", lambda *xs: self.run(*layout.fill(xs)), [*map(blank, tensors)])
        except TraceError:
            pass
        else:
            return list(captured.finish(replay(captured.program, tensors + captured.closure)))
        rule = dataclasses.replace(self, arguments=with_plain_floats(self.arguments))
        refuse = refusing(
            f"{name}: its rule reads tensors' data, as with .numpy(), so it has no derivative of its own. For higher "
            "orders and td.jvp, write the rule with td operations or other primitives"
        )
        found: list[Tensor | None] = [None] * len(lists[2])
        for position, x in enumerate(lists[2]):
            if x.requires_grad:
                arguments = split(((rule, position, *lists), {}), Tensor)[1]
                gradient = call_on_host(HostFunction(name, _Rule.on_host, arguments, x.shape, x.dtype), tensors)
                found[position] = attach(name, [gradient], tensors, refuse)[0]
        return found

    def on_host(self, position: int, *lists: list[np.ndarray]) -> np.ndarray:
        grads, outputs, inputs = ([wrap(array) for array in arrays] for arrays in lists)
        with using(recording=False):
            gradient = self.run(grads, outputs, inputs)[position]
        return (zeros(inputs[position]) if gradient is None else gradient).numpy()

    def run(self, grads: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor | None]:
        name, rule = self.owner.name, self.owner.rule
        if rule is None:
            raise NotImplementedError(f"{name} has no derivative. Give it a rule with @{name}.defvjp")
        args, kwargs = self.arguments.fill(inputs)
        found = rule(self.result.fill(grads), self.result.fill(outputs), *args, **kwargs)
        if not isinstance(found, tuple | list) or (len(args) == 1 and flatten(found)[1] == flatten(args[0])[1]):
            found = (found,)
        if len(found) != len(args):
            raise ValueError(
                f"{name}: its rule returned {len(found)} gradient(s) for {len(args)} input(s). "
                "Return one for each, with None for an input that has none"
            )
        pieces = self.arguments.match((found, None), f"{name}: a gradient, to match its input,", NoneType)
        return [
            None if piece is None or x.dtype.kind != "f" else _checked(name, piece, x, [y.shape for y in outputs])
            for piece, x in zip(pieces, inputs)
        ]


def _checked(name: str, piece: Any, x: Tensor, output_shapes: list[Shape]) -> Tensor:
    if not isinstance(piece, NUMERIC):
        raise TypeError(f"{name}: its rule returned a {type(piece).__name__} for an input of shape {x.shape}")
    gradient = operand(piece).astype(x.dtype).to(x.device)
    if gradient.shape == x.shape:
        return gradient
    if not (fits(x.shape, gradient.shape) and gradient.shape in output_shapes):
        raise ValueError(
            f"{name}: its rule returned a gradient of shape {gradient.shape} for an input of shape {x.shape}. "
            "Return the gradients in the inputs' order and shapes"
        )
    summed: Tensor = unbroadcast(ON_TENSORS, gradient, x.shape)
    return summed


def custom_vjp(f: Callable[..., Any]) -> CustomVJP:
    """Give a function of tensors its own derivative, with `@f.defvjp` on `rule(grad, output, *inputs)`.

    The rule returns one gradient for each positional input, or None. Keyword arguments go to both as they are.
    If the rule is written with td operations, higher orders and `jvp` follow from it.

    >>> import tinygrad_de as td
    >>> @td.custom_vjp
    ... def straight_through(x):
    ...     return td.floor(x)
    >>> @straight_through.defvjp
    ... def rule(grad, output, x):
    ...     return grad
    >>> td.value_and_grad(straight_through)(2.5)
    (Tensor(2.), Tensor(1.))
    """
    return CustomVJP(f)


def primitive(
    f: Callable[..., Any] | None = None, *, shape: Shape | Callable[..., Shape] | None = None, dtype: Any = None
) -> Any:
    """Make an operation from a function that takes NumPy arrays and returns one. Add a derivative with `defvjp`.

    It works on every device and under every transform, always by calling `f` on copies in host memory.

    Args:
        shape: The result's shape, or a function from the array arguments' shapes to it.
        dtype: The result's dtype, or a function from their dtypes to it. To trace an operation without these two,
            `f` is called once on made-up values.

    >>> import numpy as np, tinygrad_de as td
    >>> @td.primitive
    ... def cube_root(x):
    ...     return np.cbrt(x)
    >>> @cube_root.defvjp
    ... def rule(grad, output, x):
    ...     return grad / (3 * output * output)
    >>> td.grad(cube_root)(0.125)
    Tensor(1.3333334)
    """
    if f is None:
        return functools.partial(primitive, shape=shape, dtype=dtype)
    name = getattr(f, "__name__", type(f).__name__)

    def operation(*args: Any, **kwargs: Any) -> Tensor:
        inputs, arguments = split((args, kwargs), ARRAYS)
        if not inputs:
            raise TypeError(f"{name}: none of the arguments is a tensor or an array. Wrap a number with td.Tensor")
        result_shape = shape(*[x.shape for x in inputs]) if callable(shape) else shape
        result_dtype = dtype(*[x.dtype for x in inputs]) if callable(dtype) and not isinstance(dtype, type) else dtype
        function = HostFunction(
            name,
            f,
            with_plain_floats(arguments),
            None if result_shape is None else tuple(map(int, np.atleast_1d(result_shape))),
            None if result_dtype is None else as_dtype(result_dtype, name),
        )
        if current_mode().trace is not None and (shape is None or dtype is None):
            sample = _try_out(function, inputs)
            function = dataclasses.replace(function, shape=sample.shape, dtype=sample.dtype)
        return call_on_host(function, inputs)

    functools.update_wrapper(operation, f, updated=())
    return CustomVJP(operation)


def _try_out(function: HostFunction, inputs: Sequence[Tensor]) -> np.ndarray:
    """Call the function on values between 0 and 1, which lie in most domains, and make integers valid indices."""
    generator = np.random.default_rng(0)
    try:
        with np.errstate(all="ignore"):
            return function(*[generator.uniform(0.1, 0.9, x.shape).astype(x.dtype) for x in inputs])
    except Exception as error:
        raise ValueError(
            f"{function.name}: calling it on made-up values, to learn its result's shape and dtype, failed ({error}). "
            "Declare them with td.primitive(shape=..., dtype=...)"
        ) from error
