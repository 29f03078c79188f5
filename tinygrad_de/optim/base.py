"""What all optimizers share: groups, the loop over parameters, saving and loading."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_de.arrays.gradients import gradient_cell
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.modes import call_own_code, current_mode, using
from tinygrad_de.engine.tensor import Tensor, as_tensor, read, wrap, write
from tinygrad_de.native.updates import Updater
from tinygrad_de.optim.groups import Group, Retune, State, adapt, checked_number, checked_options, distinct_tensors

Params: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Mapping[str, Any]]
Update: TypeAlias = Callable[..., tuple[Tensor, State]]
"""A parameter, its gradient and its state."""


class Optimizer:
    """Base of the optimizers. A subclass passes its options to `__init__`, and defines `layout` and `update`.

    `params` holds tensors, or dicts that each give a group's "params" and the options in which it differs.
    A parameter that is listed twice is updated once, and one without a gradient is skipped.
    """

    __slots__ = ("__weakref__", "defaults", "param_groups")

    def __init__(self, params: Params, lr: float, **options: Any) -> None:
        name = type(self).__name__
        self.defaults = {"lr": checked_number(name, "lr", lr), **checked_options(name, options, options)}
        self.param_groups: list[Group] = []
        plain = isinstance(params, Iterable) and not isinstance(params, Tensor | set) and not callable(params)
        items: Any = [params] if isinstance(params, Mapping) else list(params) if plain else params
        for group in items if plain and any(isinstance(item, Mapping) for item in items) else [{"params": items}]:
            self.add_param_group(group)
        if not self.parameters():
            raise ValueError(f"{name}: got no parameters. If they came from a generator, it may have been used up")

    @staticmethod
    def layout(options: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """The names of a parameter's state, which starts at zero: tensors like it, then float64 CPU scalars."""
        return [], []

    @staticmethod
    def update(
        value: Tensor, grad: Tensor, lr: Tensor, state: State, options: Mapping[str, Any]
    ) -> tuple[Tensor, State]:
        """One parameter's next value and state. It changes nothing. `lr` is a float64 CPU scalar."""
        raise NotImplementedError

    @staticmethod
    def retune(state: State, options: Mapping[str, Any]) -> State:
        """The entries of a parameter's state that must change when an option is set in mid-run."""
        return {}

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Start to optimize `group["params"]` as well, with the options that the rest of the dict changes."""
        name = type(self).__name__
        if not isinstance(group, Mapping) or "params" not in group:
            raise TypeError(f"{name}: each group must be a dict such as {{'params': layer.parameters(), 'lr': 0.1}}")
        params, taken = distinct_tensors(name, group["params"]), set(map(id, self.parameters()))
        for parameter in params:
            if id(parameter) in taken:
                raise ValueError(
                    f"{name}: a parameter of shape {parameter.shape} is in two groups, perhaps because it is tied. "
                    "Leave it in the one whose options it should follow"
                )
        options = checked_options(name, self.defaults, {key: group[key] for key in group if key != "params"})
        members = list(params)
        self.param_groups.append(Group(members, options.pop("lr"), options, self.layout, self.retune))

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group.params]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets that of every group."""
        return self.param_groups[0].lr

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        for group in self.param_groups:
            group.lr = value

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients, so that the next `backward` does not add to them."""
        for group in self.param_groups:
            for parameter in group.params:
                parameter.grad = None if set_to_none or parameter.grad is None else 0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. A `closure` is called first, and its result returned."""
        loss = None if closure is None else closure()
        for group in self.param_groups:
            _update_group(self.update, group)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Options and state under flat names, as tensors and JSON-able values. Later steps do not change them."""
        saved: dict[str, Any] = {"kind": type(self).__name__}
        for number, group in enumerate(self.param_groups):
            for name in ("lr", *group.options):
                value = group[name]
                saved[f"{number}.{name}"] = list(value) if isinstance(value, tuple) else value
            for index, state in enumerate(group.states):
                saved |= {f"{number}.{index}.{name}": tensor.copy() for name, tensor in state.items()}
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave. If it does not fit, nothing changes."""
        operation = check_kind(self, saved)
        expected, plans = ["kind"], []
        for number, group in enumerate(self.param_groups):
            keys = {name: f"{number}.{name}" for name in ("lr", *group.options)}
            given = {name: saved[key] for name, key in keys.items() if key in saved}
            options = checked_options(operation, {"lr": 0.0, **group.options}, given)
            states = [group.blank_state(parameter, options) for parameter in group.params]
            expected += keys.values()
            for index, state in enumerate(states):
                for name, blank in state.items():
                    expected.append(key := f"{number}.{index}.{name}")
                    if key in saved:
                        blank.assign(saved_tensor(operation, saved, key, blank.shape))
            plans.append((group, options, states))
        check_keys(operation, saved, expected)
        for group, options, states in plans:
            group.lr = options.pop("lr")
            group.configure(options)
            for state, loaded in zip(group.states, states):
                for name, tensor in loaded.items():
                    write(state[name], read(tensor))

    def rearranged(self, saved: Mapping[str, Any], sources: list[list[int]]) -> dict[str, Any]:
        """A `state_dict` from parameters in another order: `sources[group][index]` is the index that each had then."""
        moves = {
            f"{number}.{source}": f"{number}.{index}"
            for number, order in enumerate(sources)
            for index, source in enumerate(order)
        }
        moved = {}
        for key, value in saved.items():
            place = ".".join(key.split(".")[:2])
            moved[moves.get(place, place) + key[len(place) :]] = value
        return moved

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.param_groups))})"


def _next_values(settings: Any, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
    """The targets are each parameter's state followed by itself. The inputs are their gradients, then the rates."""
    update, names, options = settings[0], settings[1], dict(settings[2:])
    count = len(targets) // (len(names) + 1)
    rate, *cycled = inputs[count:]
    options.update(zip(["cycled"], cycled))
    results: list[Tensor] = []
    for grad, start in zip(inputs, range(0, len(targets), len(names) + 1)):
        state = dict(zip(names, targets[start : start + len(names)]))
        value, changed = update(targets[start + len(names)], grad, rate, state, options)
        if len(following := state | changed) > len(state):
            raise KeyError(f"update: it returned the state {list(changed)}, but `layout` names only {list(names)}")
        results += *following.values(), value
    return results


def _update_group(update: Update, group: Group) -> None:
    rates = [group.rate] if group.cycled is None else [group.rate, group.cycled]
    options, followers = dict(group.options), group.layout(group.options)[0]
    # Only the built-in updates are known to give the same bits in native code, and to read no globals.
    updater = group.updater if current_mode().plain and update.__module__ == "tinygrad_de.optim.first_order" else None
    arguments = update, group.retune, group.params, group.states, rates, options, followers, updater
    call_own_code(_update_all, arguments, {})


def _update_all(
    update: Update,
    retune: Retune,
    params: list[Tensor],
    states: list[State],
    rates: list[Tensor],
    options: dict[str, Any],
    followers: list[str],
    updater: Updater | None,
) -> None:
    inputs, active, targets = [], [], list[Tensor]()
    for parameter, state in zip(params, states):
        if updater is not None and type(leaf := parameter._node) is Leaf and leaf.tracked:
            grad = leaf._value  # What the next lines come to, when nothing traces.
        else:
            grad = None if (cell := gradient_cell(parameter)) is None else read(cell)
        if grad is None:
            continue
        # No variable may hold a value, or the updater would have to copy it.
        if type(parameter._value) is not np.ndarray or type(grad) is not np.ndarray:
            updater = None
        for kept in map(state.__getitem__, followers):
            if (
                updater is None
                or type(kept._value) is not np.ndarray
                or kept._value.dtype is not parameter._value.dtype
            ):
                _follow(kept, parameter)
        inputs.append(grad)
        active.append(state)
        targets += state.values()
        targets.append(parameter)
    if not active:
        return
    inputs += map(read, rates)
    if len(rates) > 1:
        adapt(retune, active, options | {"cycled": rates[1]})
    settings = update, tuple(active[0]), *options.items()
    if updater is None or not updater(_next_values, settings, inputs, targets):
        with using(recording=False):
            for target, result in zip(targets, _next_values(settings, list(map(wrap, inputs)), targets)):
                target.assign(result)


def _follow(state: Tensor, parameter: Tensor) -> None:
    """Convert the state of a parameter that `Module.to` has changed. It happens once, so it is kept out of traces."""
    if state.dtype != parameter.dtype or state.device != parameter.device:
        with using(trace=None):
            state._value = state.astype(parameter.dtype).to(parameter.device)._value


def check_kind(owner: object, saved: Any) -> str:
    """Refuse state that another class saved. Returns the operation's name, for further errors."""
    kind = type(owner).__name__
    found = saved.get("kind") if isinstance(saved, Mapping) else type(saved).__name__
    if not isinstance(found, str) or found != kind:
        raise ValueError(f"{kind}.load_state_dict: got the state of {found}. Pass what {kind}.state_dict() returned")
    return f"{kind}.load_state_dict"


def check_keys(operation: str, saved: Collection[str], expected: Collection[str]) -> None:
    faults = {"missing": set(expected) - set(saved), "unexpected": set(saved) - set(expected)}
    found = [f"{len(keys)} {fault}, such as {min(map(str, keys))!r}" for fault, keys in faults.items() if keys]
    if found:
        raise ValueError(
            f"{operation}: the entries do not match ({'; '.join(found)}). "
            "Build it with the same groups and parameters as when it was saved"
        )


def saved_tensor(operation: str, saved: Mapping[str, Any], key: str, shape: tuple[int, ...]) -> Tensor:
    value = saved[key]
    tensor = as_tensor(value if isinstance(value, Tensor) else np.asarray(value))
    if tensor.shape != shape:
        raise ValueError(
            f"{operation}: {key!r} has shape {tensor.shape}, but {shape} is needed. "
            "Pass the same parameters, in the same order, as when it was saved"
        )
    return tensor
