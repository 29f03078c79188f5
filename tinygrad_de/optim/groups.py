"""Parameters that share a learning rate and options, with the state that is kept for each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, TypeAlias

from tinygrad_de.engine.dispatch import scalar
from tinygrad_de.engine.dtypes import FLOAT64
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import StandIn
from tinygrad_de.native.updates import Updater

State: TypeAlias = dict[str, Tensor]
Layout: TypeAlias = Callable[[Mapping[str, Any]], tuple[list[str], list[str]]]
"""From options to the names of a parameter's state: tensors like the parameter, then float64 CPU scalars."""
Retune: TypeAlias = Callable[[State, Mapping[str, Any]], State]
"""From a parameter's state and changed options to the entries of the state that must change with them."""

_FRACTIONS = ("betas", "alpha", "dampening", "momentum")


def checked_number(operation: str, name: str, value: Any, low: float = 0, below: float = math.inf) -> float:
    """The value as a float, if it is a number with `low` <= value < `below`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{operation}: {name} must be a number, got {value!r}")
    if not low <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{operation}: {name} must be at least {low} and {limit}, got {value!r}")
    return float(value)


def checked_options(operation: str, known: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`known` with the `given` changes. An option keeps its kind: a switch, a pair or a number."""
    options = dict(known)
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"{operation}: there is no option {name!r}. Use one of: lr, {', '.join(known)}")
        below = 1 if name in _FRACTIONS else math.inf
        if name == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TypeError(f"{operation}: betas must be a pair such as (0.9, 0.999), got {value!r}")
            options[name] = tuple(checked_number(operation, name, part, below=below) for part in value)
        elif isinstance(known[name], bool):
            options[name] = bool(value)
        else:
            options[name] = checked_number(operation, name, value, below=below)
    if options.get("nesterov") and (not options["momentum"] or options["dampening"]):
        raise ValueError(f"{operation}: nesterov needs a momentum above 0 and no dampening. Pass momentum=0.9")
    return options


def distinct_tensors(operation: str, params: Tensor | Iterable[Any]) -> list[Tensor]:
    """The tensors, or those of (name, tensor) pairs, each once."""
    if isinstance(params, set | frozenset) or not isinstance(params, Iterable) or hasattr(params, "parameters"):
        raise TypeError(
            f"{operation}: expected parameters in a fixed order, got {type(params).__name__}. "
            "Pass model.parameters() or a list of tensors"
        )
    found = {}
    for item in [params] if isinstance(params, Tensor) else params:
        tensor = item[1] if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) else item
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{operation}: a parameter must be a Tensor, got {type(tensor).__name__}")
        if tensor._node is not None and type(tensor._node) is not Leaf:
            raise ValueError(
                f"{operation}: a tensor of shape {tensor.shape} is the result of an operation, and keeps no gradient. "
                "Pass the tensor it was computed from, or make a new one with nn.Parameter(tensor)"
            )
        found[id(tensor)] = tensor
    return list(found.values())


def adapt(retune: Retune, states: list[State], options: Mapping[str, Any]) -> None:
    """Bring states into line with options that have changed."""
    for state in states:
        for key, tensor in retune(state, options).items():
            state[key].assign(tensor)


class Group:
    """One of `optimizer.param_groups`. Read and set `group.lr`, or any option as in `group["weight_decay"]`.

    Attributes:
        rate: The learning rate, as a tensor so that a compiled step reads it afresh.
        cycled: Likewise the momentum, or Adam's first beta, once a schedule changes it at every step. Else None.
        initial_rate: The rate that the optimizer's first schedule started from, or None.
        states: For each parameter its state by name.
    """

    __slots__ = ("cycled", "initial_rate", "layout", "options", "params", "rate", "retune", "states", "updater")

    def __init__(
        self, params: list[Tensor], lr: float, options: dict[str, Any], layout: Layout, retune: Retune
    ) -> None:
        self.params, self.layout, self.retune, self.rate = params, layout, retune, Tensor(lr, dtype=FLOAT64)
        self.cycled: Tensor | None = None
        self.initial_rate: Tensor | None = None
        self.states: list[State] = [{} for _ in params]
        self.updater = Updater()
        self.configure(options)

    def blank_state(self, parameter: Tensor, options: Mapping[str, Any]) -> State:
        """Zeros for the state that these options need."""
        arrays, scalars = self.layout(options)
        shape, dtype, device = parameter.shape, parameter.dtype, parameter.device
        # One repeated zero takes no memory until the first step replaces it.
        state = {name: Tensor(0, dtype=dtype, device=device).broadcast_to(shape).copy() for name in arrays}
        return state | {name: Tensor(0, dtype=FLOAT64) for name in scalars}

    def configure(self, options: dict[str, Any]) -> None:
        """Take checked options. State that they need anew starts at zero."""
        arrays, scalars = self.layout(options)
        if self.states and list(self.states[0]) != arrays + scalars:
            self.states = [
                {name: state.get(name, blank) for name, blank in self.blank_state(parameter, options).items()}
                for parameter, state in zip(self.params, self.states)
            ]
        self.options = options
        if self.cycled is not None:
            self.cycled.assign(options["betas"][0] if "betas" in options else options["momentum"])

    def cycle_momentum(self, first: float) -> None:
        """Keep the momentum in `cycled` from now on, starting at `first`."""
        self.cycled = Tensor(first, dtype=FLOAT64)
        if "betas" in self.options:
            self["betas"] = (first, self.options["betas"][1])
        else:
            self["momentum"] = first

    @property
    def lr(self) -> float:
        return float(self.rate)

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        if not isinstance(value, Tensor):
            value = scalar(value if isinstance(value, StandIn) else checked_number("optimizer", "lr", value), FLOAT64)
        self.rate.assign(value)

    def __getitem__(self, name: str) -> Any:
        if name in ("lr", "params"):
            return getattr(self, name)
        if name == "initial_lr" and self.initial_rate is not None:
            return float(self.initial_rate)
        value = self.options[name]
        if self.cycled is not None and name == "betas":
            return (float(self.cycled), value[1])
        return float(self.cycled) if self.cycled is not None and name == "momentum" else value

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr":
            self.lr = value
        else:
            self.update({name: value})

    def update(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Set several options. If one is refused, none changes."""
        given, before = {**(changes or {}), **more}, {option: self[option] for option in self.options}
        options = checked_options("optimizer", before, {name: given[name] for name in given if name != "lr"})
        if "lr" in given:
            self.lr = given["lr"]
        self.configure(options)
        if self.options != before:
            adapt(self.retune, self.states, self.options)

    def keys(self) -> list[str]:
        scheduled = [] if self.initial_rate is None else ["initial_lr"]
        return ["params", "lr", *self.options, *scheduled]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.keys() else default

    def __repr__(self) -> str:
        options = "".join(f", {name}={self[name]}" for name in self.options)
        return f"Group({len(self.params)} parameters, lr={self.lr}{options})"
