"""Calling hooks with the gradients of a module's inputs and outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.programs.leaves import split
from tinygrad_de.transforms.attaching import attach


def with_backward_hooks(module: Any, hooks: Sequence[Callable[..., Any]], args: Sequence[Any], kwargs: Any) -> Any:
    """`module.forward(*args, **kwargs)`, between two steps that change no value and see the gradients pass."""
    tracked = [position for position, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad]
    grad_output: list[Tensor | None] = []

    def call_hooks(grads: Sequence[Tensor], *_: Any) -> list[Tensor | None]:
        by_position = dict(zip(tracked, grads))
        grad_input = tuple([by_position.get(position) for position in range(len(args))])
        for hook in hooks:
            changed = hook(module, grad_input, tuple(grad_output))
            if changed is not None and not (isinstance(changed, tuple) and len(changed) == len(args)):
                raise ValueError(
                    f"a backward hook of {type(module).__name__} returned a {type(changed).__name__}. "
                    f"Return None, or a tuple of {len(args)} gradient(s)"
                )
            grad_input = grad_input if changed is None else changed
        return [grad_input[position] for position in tracked]

    def keep(grads: Sequence[Tensor], *_: Any) -> Sequence[Tensor]:
        remaining = iter(grads)
        grad_output[:] = [next(remaining) if y.requires_grad else None for y in outputs]
        if not tracked:
            call_hooks(())
        return grads

    inputs = _through(list(args), call_hooks)
    outputs, layout = split(module.forward(*inputs, **kwargs), Tensor)
    return layout.fill(_through(outputs, keep))


def _through(values: list[Any], rule: Callable[..., Any]) -> list[Any]:
    tracked = [x for x in values if isinstance(x, Tensor) and x.requires_grad]
    passed = iter(attach("hook", [x.detach() for x in tracked], tracked, rule) if tracked else ())
    return [next(passed) if isinstance(x, Tensor) and x.requires_grad else x for x in values]
