"""Replacing a layer's parameter by a formula in other tensors.

The layer gets a subclass in which the name is a property. So the weight is never stale, and a forward pass stores
nothing.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn.containers import ModuleDict
from tinygrad_de.nn.module import Module, Parameter
from tinygrad_de.writes.parts import Move
from tinygrad_de.writes.ties import tied


class Formula(NamedTuple):
    """The weight is `compute(training, *tensors)`, for the tensors at the dotted `paths` below the layer."""

    compute: Callable[..., Tensor]
    paths: tuple[str, ...]

    def tensors(self, module: Module) -> list[Tensor]:
        return [operator.attrgetter(path)(module) for path in self.paths]


def parameter_of(operation: str, module: Module, name: str) -> Parameter:
    """The parameter that a formula is about to replace."""
    if not isinstance(module, Module):
        raise TypeError(f"{operation}: expected a layer, got {type(module).__name__}")
    if name in getattr(module, "_formulas", {}):
        raise ValueError(f"{operation}: {type(module).__name__}.{name} is normalised already. Remove that first")
    parameter = getattr(module, name, None)
    if not isinstance(parameter, Parameter):
        own = [name for name, _ in module.named_parameters(recurse=False)]
        raise ValueError(f"{operation}: {type(module).__name__} has no parameter {name!r}. Its own are {own}")
    return parameter


class _Unwritable(Move):
    """Ties a computed weight to a parameter, so that a write to it is refused and not lost."""

    def take(self, source: Tensor, argument: Any, shape: Any) -> NoReturn:
        raise RuntimeError(_refusal(argument))

    def lift(self, part: Any, argument: Any, *_: Any) -> NoReturn:
        raise RuntimeError(_refusal(argument))


_UNWRITABLE = _Unwritable()


def _refusal(weight: str) -> str:
    return f"{weight} is computed from other parameters. Change those, or remove the normalisation first"


def _computed(name: str) -> property:
    def get(module: Any) -> Any:
        formula = module._formulas[name]
        tensors = formula.tensors(module)
        weight = formula.compute(module.training, *tensors)
        return tied(weight, tensors[0], _UNWRITABLE, f"{type(module).__name__}.{name}")

    def refuse(module: Module, _: object) -> None:
        raise AttributeError(_refusal(f"{type(module).__name__}.{name}"))

    return property(get, refuse)


def _blank(base: type, names: tuple[str, ...]) -> Any:
    return object.__new__(_subclass(base, names))


@functools.cache
def _subclass(base: type, names: tuple[str, ...]) -> type:
    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, names), vars(module)  # Pickle could not find this class by its name.

    members: dict[str, Any] = {name: _computed(name) for name in names}
    return type(base.__name__, (base,), {**members, "__reduce_ex__": reduce, "__module__": base.__module__})


def _use(module: Any, formulas: dict[str, Formula]) -> None:
    base = module.__class__.__base__ if getattr(module, "_formulas", None) else module.__class__
    module._formulas = formulas
    module.__class__ = _subclass(base, tuple(formulas)) if formulas else base


def add_formula(module: Module, name: str, compute: Callable[..., Tensor], tensors: dict[str, Tensor]) -> None:
    """Put the tensors at their paths, in which `{}` stands for `name`, and compute that attribute from them."""
    module = getattr(module, "__wrapped__", module)  # A jitted layer's attributes are one level down.
    paths = tuple(path.format(name) for path in tensors)
    for path, tensor in zip(paths, tensors.values()):
        *parents, last = path.split(".")
        holder = module
        for parent in parents:
            if not hasattr(holder, parent):
                setattr(holder, parent, ModuleDict().train(module.training))
            holder = getattr(holder, parent)
        setattr(holder, last, tensor)
    delattr(module, name)
    _use(module, {**getattr(module, "_formulas", {}), name: Formula(compute, paths)})


def _delete(holder: Any, path: str) -> None:
    """Remove a tensor, and the containers that it leaves empty."""
    first, _, rest = path.partition(".")
    if rest:
        _delete(getattr(holder, first), rest)
    if not rest or not getattr(holder, first).state_dict():
        delattr(holder, first)


def remove_formula(operation: str, module: Module, name: str, kind: type) -> None:
    """Turn an attribute that a `kind` computes back into a parameter with its present value."""
    module = getattr(module, "__wrapped__", module)
    formulas: dict[str, Formula] = dict(getattr(module, "_formulas", {}))
    formula = formulas.pop(name, None)
    if formula is None or not isinstance(formula.compute, kind):
        raise ValueError(f"{operation}: {type(module).__name__}.{name} has no such normalisation")
    tensors = formula.tensors(module)
    plain = Parameter(formula.compute(False, *tensors), tensors[0].requires_grad)
    for path in formula.paths:
        _delete(module, path)
    _use(module, formulas)
    setattr(module, name, plain)
