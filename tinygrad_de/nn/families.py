"""Making a layer from a function: its inputs go to `forward`, and its other arguments become the layer's options."""

import inspect
from collections.abc import Callable
from typing import Any

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn.module import Module, Parameter

_SELF = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _kept(layer: str, option: str, value: Any) -> Any:
    """A loss's weights become buffers, so that `.to` moves them."""
    if value is None or not option.endswith("weight"):
        return value
    if isinstance(value, Tensor) and value.requires_grad and not isinstance(value, Parameter):
        raise TypeError(
            "a loss's constructor takes fixed weights, but got a tensor that requires a gradient. "
            f"Build the loss first and then call it, as in nn.{layer}()(output, target)"
        )
    return Tensor(value)


def layer(name: str, function: Callable[..., Any], inputs: int = 1, *, first: tuple[str, ...] = ()) -> Any:
    """The Module class that calls `function` on `inputs` tensors. Its constructor takes the options in `first` first.

    >>> def shift(x, by=1):
    ...     return x + by
    >>> Shift = layer("Shift", shift)
    >>> Shift(2), Shift(2)(5)
    (Shift(by=2), 7)
    """
    parameters = list(inspect.signature(function).parameters.values())
    ordered = sorted(parameters[inputs:], key=lambda x: first.index(x.name) if x.name in first else len(first))
    options, names = inspect.Signature(ordered), tuple(x.name for x in ordered)

    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        try:
            given = options.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}: {error}. Its options are ({', '.join(names)})") from None
        given.apply_defaults()
        for option, value in given.arguments.items():
            setattr(self, option, _kept(name, option, value))

    def forward(self: Module, *tensors: Any, **keywords: Any) -> Any:
        for option in names:
            keywords.setdefault(option, getattr(self, option))
        return function(*tensors, **keywords)

    for method, listed in ((__init__, ordered), (forward, parameters[:inputs])):
        method.__signature__ = inspect.Signature([_SELF, *listed])  # type: ignore[union-attr]
        method.__qualname__ = f"{name}.{method.__name__}"
    description = f"`F.{function.__name__}` as a layer."
    members = {"__init__": __init__, "forward": forward, "__doc__": description, "__module__": "tinygrad_de.nn"}
    return type(name, (Module,), members)
