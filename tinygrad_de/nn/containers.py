"""Modules that hold other modules. Their members are attributes named "0", "1", ..., which gives PyTorch's names."""

from __future__ import annotations

import itertools
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from tinygrad_de.nn.module import Module, Parameter
from tinygrad_de.watching import sift

__all__ = ["Lambda", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class Lambda(Module):
    """A function as a layer. `Sequential` wraps functions in it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"expected a layer such as nn.ReLU() or a function, got {function!r}")
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", "")


def _is_module(value: object) -> bool:
    return isinstance(value, Module)


def _is_parameter(value: object) -> bool:
    return isinstance(value, Parameter)


class _Container(Module):
    _holds: type = Module

    def _entries(self) -> dict[str, Any]:
        return sift(self, _is_module if self._holds is Module else _is_parameter)

    def _accept(self, item: Any) -> Any:
        if isinstance(item, self._holds):
            return item
        return Lambda(item) if self._holds is Module else Parameter(item)

    def _put(self, name: str, item: Any) -> None:
        if not isinstance(name, str) or "." in name or hasattr(type(self), name):
            raise ValueError(f"{type(self).__name__}: {name!r} cannot name a member. Use an unused word without dots")
        setattr(self, name, self._accept(item))

    def __len__(self) -> int:
        return len(self._entries())


class ModuleList(_Container):
    """A list of modules. A plain list works as well, and gives the same parameter names."""

    def __init__(self, modules: Iterable[Any] = ()) -> None:
        self.extend(modules)

    def extend(self, modules: Iterable[Any]) -> Self:
        free = (str(number) for number in itertools.count(len(self)) if str(number) not in vars(self))
        vars(self).update(zip(free, [self._accept(module) for module in modules]))
        return self

    def append(self, module: Any) -> Self:
        return self.extend([module])

    def insert(self, index: int, module: Any) -> Self:
        items = list(self)
        items.insert(index, self._accept(module))
        return self._renumber(items)

    def _renumber(self, items: list[Any]) -> Self:
        for name in self._entries():
            delattr(self, name)
        return self.extend(items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries().values())

    def _name(self, index: int) -> str:
        names = list(self._entries())
        if not -len(names) <= index < len(names):
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {len(names)} members")
        return names[index]

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._name(index))
        # A subclass's constructor and forward need not suit a part of it.
        part = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)()
        vars(part).update(list(self._entries().items())[index])
        return part

    def __setitem__(self, index: int, module: Any) -> None:
        setattr(self, self._name(index), self._accept(module))

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)


class Sequential(ModuleList):
    """Layers or functions, applied one after another. One dict of them gives them names. Slices share the layers.

    >>> from tinygrad_de import nn
    >>> nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))[:2]
    Sequential(
      (0): Linear(in_features=4, out_features=3)
      (1): Tanh()
    )
    """

    def __init__(self, *layers: Callable[..., Any] | Mapping[str, Callable[..., Any]]) -> None:
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            for name, layer in layers[0].items():
                self._put(name, layer)
        elif any(isinstance(layer, list | tuple) for layer in layers):
            raise TypeError("Sequential: got a list of layers. Unpack it: Sequential(*layers)")
        else:
            self.extend(layers)

    def forward(self, x: Any) -> Any:
        for layer in sift(self, _is_module).values():
            x = layer(x)
        return x


class ModuleDict(_Container):
    """Modules by name. A plain dict works as well, and gives the same parameter names."""

    def __init__(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        self.update(modules)

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        for name, module in dict(modules).items():
            self._put(name, module)

    def __setitem__(self, name: str, module: Any) -> None:
        self._put(name, module)

    def __getitem__(self, name: str) -> Any:
        return self._entries()[name]

    def __delitem__(self, name: str) -> None:
        del vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def keys(self) -> KeysView[str]:
        return self._entries().keys()

    def values(self) -> ValuesView[Any]:
        return self._entries().values()

    def items(self) -> ItemsView[str, Any]:
        return self._entries().items()


class ParameterList(ModuleList):
    """A list whose arrays become Parameters."""

    _holds = Parameter


class ParameterDict(ModuleDict):
    """A dict whose arrays become Parameters."""

    _holds = Parameter
