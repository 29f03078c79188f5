"""Transforms for modules, whose parameters are attributes and not arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygrad_de.engine.autodiff import gradients
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, snapshot
from tinygrad_de.programs.journal import substituted
from tinygrad_de.programs.leaves import zeros
from tinygrad_de.programs.trees import tree_map
from tinygrad_de.transforms.vectorizing import vmap


def functional_call(module: Any, parameters: Mapping[str, TensorLike], /, *args: Any, **kwargs: Any) -> Any:
    """`module(*args, **kwargs)` with other tensors in place of the named parameters, so that they can be arguments.

    Eagerly they stand in for the duration of the call, so no other thread may use the module meanwhile.

    >>> import tinygrad_de as td
    >>> layer = td.nn.Linear(2, 1)
    >>> td.grad(lambda p: td.functional_call(layer, p, td.Tensor([3.0, 4.0])))({"weight": layer.weight.detach()})
    {'weight': Tensor([[3., 4.]])}
    """
    own, given = dict(module.named_parameters()), {name: as_tensor(x) for name, x in parameters.items()}
    for name, x in given.items():
        if name not in own:
            raise KeyError(f"functional_call: the module has no parameter {name!r}. It has {', '.join(own)}")
        if x.shape != own[name].shape:
            raise ValueError(f"functional_call: {name} has shape {own[name].shape}, got shape {x.shape}")
    with substituted([(own[name], x) for name, x in given.items()]):
        # A module may return a parameter itself, which is about to change back.
        return tree_map(lambda y: snapshot(y) if isinstance(y, Tensor) else y, module(*args, **kwargs))


def per_sample_gradients(module: Any, loss: Callable[..., Tensor], inputs: Any, *targets: Any) -> dict[str, Tensor]:
    """Each example's gradient of `loss(module(inputs), *targets)`, by parameter name: shape `(N, *parameter.shape)`.

    The module and the loss see batches of one example. Pass a tuple as `inputs` if the module takes several. Frozen
    parameters are left out, and no `.grad` is changed.

    >>> import tinygrad_de as td
    >>> layer = td.nn.Linear(3, 2)
    >>> td.per_sample_gradients(layer, td.nn.functional.mse_loss, td.ones((5, 3)), td.ones((5, 2)))["weight"].shape
    (5, 2, 3)
    """
    parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}

    def for_example(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> dict[str, Tensor]:
        record = current_mode().recording
        with using(recording=True):
            value = loss(module(*[x[None] for x in xs]), *[y[None] for y in ys])
        if value.size != 1:
            raise ValueError(f"per_sample_gradients: one example's loss has shape {value.shape}. Reduce it to a number")
        found = gradients([value], [zeros(value) + 1], list(parameters.values()), create_graph=record)
        return {name: zeros(parameters[name]) if g is None else g for name, g in zip(parameters, found)}

    results: dict[str, Tensor] = vmap(for_example)(inputs if isinstance(inputs, tuple) else (inputs,), targets)
    return results
