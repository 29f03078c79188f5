"""Derivatives of functions. All come from the reverse sweep: forward mode is that sweep's own derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tinygrad_de.engine.autodiff import fresh_variable, gradients
from tinygrad_de.engine.dispatch import SCALARS, scalar
from tinygrad_de.engine.graph import Leaf, Node, next_order
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor, node_of, snapshot
from tinygrad_de.programs.leaves import NUMERIC, Layout, assignable, operand, split, split_numeric, untracked, zeros

Argnums: TypeAlias = int | Sequence[int]


class Linearization:
    """One call of `function(primals)`, kept so that its derivative can be applied in either direction.

    Attributes:
        variables: The tensors in `primals`, as the function saw them, and `outputs` those in its result.
        outside: Whether anything but the variables wants gradients, so that what is handed out must keep its graph.
    """

    def __init__(self, operation: str, function: Callable[[Any], Any], primals: Any, has_aux: bool) -> None:
        self.operation, self.start = operation, next_order()
        inputs, self.input_layout = split_numeric(primals, f"{operation}: the arguments to differentiate by")
        for x in inputs:
            if x.dtype.kind != "f":
                raise TypeError(
                    f"{operation}: cannot differentiate with respect to dtype {x.dtype}. "
                    "Pass floats, as in 3.0 or x.astype('float32')"
                )
        with using(recording=True):
            self.variables = [fresh_variable(x) for x in inputs]
            given = [assignable(x) if type(x._node) is Leaf else snapshot(x) for x in self.variables]
            result = function(self.input_layout.fill(given))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"{operation}: with has_aux=True, return a pair (value, aux), not {_describe(result)}")
            result, aux = result if has_aux else (result, None)
            outputs, self.output_layout = split(result, Tensor)
            self.outputs = [snapshot(y) for y in outputs]
        for leaf in self.output_layout.leaves:
            if leaf is not Tensor and leaf is not None:
                raise TypeError(
                    f"{operation}: the function returned {_describe(leaf)}, which has no gradient. Compute the "
                    "result with tensors, without .item() or .numpy(), and return anything else with has_aux=True"
                )
        self.outside = self._reaches_outside([*self.outputs, *self.variables])
        self.value = self.output_layout.fill(self.hand_out(self.outputs))
        extras, layout = split(aux, Tensor)
        self.aux = layout.fill(self.hand_out(extras, extras if self._reaches_outside(extras) else ()))

    def _reaches_outside(self, tensors: Sequence[Tensor]) -> bool:
        if not current_mode().recording:
            return False
        seen: set[Node] = {x._node for x in self.variables if type(x._node) is Leaf}
        waiting = list(map(node_of, tensors))
        while waiting:
            node = waiting.pop()
            if node is not None and node.tracked and node not in seen:
                if node.order < self.start or type(node) is Leaf:
                    return True
                seen.add(node)
                waiting += node.parents
        return False

    def _wanted(self, seeds: Sequence[Tensor | None]) -> bool:
        return self.outside or any(seed is not None and seed.requires_grad for seed in seeds)

    def hand_out(self, results: Sequence[Tensor], seeds: Sequence[Tensor | None] = ()) -> list[Tensor]:
        """The results with their graph only if someone could use it."""
        if not current_mode().recording:
            return [y.detach() for y in results]
        return list(map(snapshot if self._wanted(seeds) else untracked, results))

    def _sweep(self, outputs: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        mode = current_mode()
        used = [i for i, (y, seed) in enumerate(zip(outputs, seeds)) if y is not None and seed is not None]
        record = mode.recording and (mode.trace is not None or self._wanted(seeds))
        found = gradients([outputs[i] for i in used], [seeds[i] for i in used], inputs, create_graph=record)
        return self.hand_out([zeros(x) if g is None else g for x, g in zip(inputs, found)], seeds)

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        """cotangents @ Jacobian, for each variable. None stands for zeros."""
        return self._sweep(self.outputs, cotangents, self.variables)

    def push(self, tangents: Sequence[Tensor | None]) -> list[Tensor]:
        """Jacobian @ tangents, for each output. `pull` is linear, and this is its gradient at any point."""
        with using(recording=True):
            dummies = [fresh_variable(zeros(y)) if y.requires_grad else zeros(y) for y in self.outputs]
            pulled = gradients(self.outputs, dummies, self.variables, create_graph=True)
        results = self._sweep(pulled, tangents, dummies)
        _retire(dummies)
        return results

    def close(self) -> None:
        _retire(self.variables)

    def seeds(self, tree: Any, layout: Layout, like: Sequence[Tensor], what: str) -> list[Tensor]:
        """A user's tangents or cotangents, checked against the tensors that they belong to."""
        found = []
        for seed, x in zip(layout.match(tree, f"{self.operation}: the {what}"), like):
            if not isinstance(seed, NUMERIC):
                raise TypeError(
                    f"{self.operation}: a {what} must be a tensor of shape {x.shape}, got {_describe(seed)}"
                )
            seed = scalar(seed, x.dtype, x.device) if isinstance(seed, SCALARS) else operand(seed)
            if seed.shape != x.shape:
                raise ValueError(f"{self.operation}: got a {what} of shape {seed.shape} for a value of shape {x.shape}")
            found.append(seed.astype(x.dtype).to(x.device))
        return found


def _retire(variables: Sequence[Tensor]) -> None:
    """Keep later sweeps from computing gradients for leaves that nobody can ask about any more."""
    for x in variables:
        if type(x._node) is Leaf:
            x._node.tracked = False


def _describe(value: Any) -> str:
    return f"a tensor of shape {value.shape}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def linearize(
    operation: str, f: Callable[..., Any], argnums: Argnums, has_aux: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Linearization:
    """Call `f`, with the arguments at `argnums` as the variables."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(isinstance(position, int) and -len(args) <= position < len(args) for position in positions):
        raise ValueError(f"{operation}: argnums is {argnums!r}, but the call has {len(args)} positional argument(s)")
    positions = [position % len(args) for position in positions]
    if len(set(positions)) < len(positions):
        raise ValueError(f"{operation}: argnums {argnums!r} names an argument twice")

    def call(primals: Any) -> Any:
        given = dict(zip(positions, [primals] if isinstance(argnums, int) else primals))
        return f(*[given.get(position, argument) for position, argument in enumerate(args)], **kwargs)

    chosen = args[argnums] if isinstance(argnums, int) else tuple([args[position] for position in positions])
    return Linearization(operation, call, chosen, has_aux)


def named_like(f: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`functools.wraps`, without copying the attributes of a module or other callable object."""
    return functools.wraps(f, updated=())


def _value_and_grad(operation: str, f: Callable[..., Any], argnums: Argnums, has_aux: bool) -> Callable[..., Any]:
    @named_like(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = linearize(operation, f, argnums, has_aux, args, kwargs)
        value = call.value
        if not isinstance(value, Tensor) or value.size != 1:
            raise ValueError(
                f"{operation}: the function returned {_describe(value)}, not one number. Reduce it, as with .sum(), "
                "use td.jacobian, or return (value, aux) with has_aux=True"
            )
        if value.dtype.kind != "f":
            raise TypeError(f"{operation}: the function returned dtype {value.dtype}, which has no gradient")
        found = call.input_layout.fill(call.pull([zeros(value) + 1]))
        call.close()
        return (value, call.aux) if has_aux else value, found

    return differentiated


def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """As `grad`, but the new function returns `(value, gradient)`, or with `has_aux`, `((value, aux), gradient)`.

    >>> import tinygrad_de as td
    >>> td.value_and_grad(lambda x: x * x)(3.0)
    (Tensor(9.), Tensor(6.))
    """
    return _value_and_grad("value_and_grad", f, argnums, has_aux)


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The gradient of a function that returns one number, with respect to the argument or arguments at `argnums`.

    An argument may be a nested list, tuple or dict, and its gradient has the same form. No `.grad` is changed.
    With `has_aux`, `f` returns `(value, aux)` and the new function `(gradient, aux)`.

    >>> import tinygrad_de as td
    >>> td.grad(td.grad(lambda x: x * x * x))(2.0)
    Tensor(12.)
    """
    both = _value_and_grad("grad", f, argnums, has_aux)

    @named_like(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `f(*primals)` and a function from a cotangent v, shaped like that value, to vᵀJ for each primal.

    With `has_aux`, `f` returns `(value, aux)`, and `aux` comes back as a third item.

    >>> import tinygrad_de as td
    >>> value, pull_back = td.vjp(lambda x: x * x, td.Tensor([1.0, 2.0]))
    >>> pull_back(td.Tensor([1.0, 10.0]))
    (Tensor([ 2., 40.]),)
    """
    call = Linearization("vjp", lambda arguments: f(*arguments), primals, has_aux)

    def pull_back(cotangent: Any) -> Any:
        return call.input_layout.fill(call.pull(call.seeds(cotangent, call.output_layout, call.outputs, "cotangent")))

    return (call.value, pull_back, call.aux) if has_aux else (call.value, pull_back)


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `f(*primals)` and its derivative Jv in the direction of `tangents`, which are shaped like `primals`.

    With `has_aux`, `f` returns `(value, aux)`, and `aux` comes back as a third item.

    >>> import tinygrad_de as td
    >>> td.jvp(lambda x, y: x * y, (2.0, 5.0), (1.0, 0.0))
    (Tensor(10.), Tensor(5.))
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp: primals and tangents are tuples with an item for each argument: td.jvp(f, (x,), (v,))")
    call = Linearization("jvp", lambda arguments: f(*arguments), primals, has_aux)
    found = call.output_layout.fill(call.push(call.seeds(tangents, call.input_layout, call.variables, "tangent")))
    call.close()
    return (call.value, found, call.aux) if has_aux else (call.value, found)
