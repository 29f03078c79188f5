"""The step that passes values through unchanged, and gives them a derivative rule of our choosing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from tinygrad_de.cpython import resumed
from tinygrad_de.engine.dispatch import apply, pick
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.ops import Primitive, Spec
from tinygrad_de.programs.leaves import zeros
from tinygrad_de.transforms.batching import RULES, Batch
from tinygrad_de.transforms.vectorizing import vmap

FlatRule: TypeAlias = Callable[[list[Tensor], list[Tensor], list[Tensor]], Sequence[Tensor | None]]
"""`rule(grads, outputs, inputs)` gives each input's gradient, or None."""


class _Held:
    """A rule as an attribute. It has no part in the values that a program computes, so all compare equal."""

    def __init__(self, rule: FlatRule) -> None:
        self.rule = rule

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "<rule>"


def captured_error(name: str) -> ValueError:
    return ValueError(
        f"custom_vjp: {name} uses a tensor that requires a gradient and is not one of its positional arguments, so "
        "the rule could not give it one. Pass it as a positional argument, or use its .detach()"
    )


def _kernel(xp: Any, *arrays: Any, count: int, rule: _Held) -> Any:
    return arrays[0] if count == 1 else arrays[:count]


def _infer(*inputs: Spec, count: int, rule: _Held) -> Spec | list[Spec]:
    specs = [Spec(x.shape, x.dtype) for x in inputs[:count]]
    return specs[0] if count == 1 else specs


def _unpack(results: Tensor, count: int) -> list[Tensor]:
    return [results] if count == 1 else [pick(results, position) for position in range(count)]


@functools.lru_cache(maxsize=1024)
def _named(name: str) -> Primitive:
    def gradient(
        grad: Any, output: Tensor, inputs: list[Tensor], needed: Sequence[bool], count: int, rule: _Held
    ) -> list[Tensor | None]:
        if any(needed[:count]):
            raise captured_error(name)
        outputs = _unpack(output, count)
        grads = [grad] if count == 1 else [grad[i] if i in grad else zeros(y) for i, y in enumerate(outputs)]
        return [*[None] * count, *resumed(rule.rule, grads, outputs, inputs[count:])]

    return Primitive(name, "attach", _kernel, _infer, joint_rule=gradient)


def attach(name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor], rule: FlatRule) -> list[Tensor]:
    """The outputs, which must have no graph, as the results of an operation `name` on `inputs`."""
    return _unpack(apply(_named(name), *outputs, *inputs, count=len(outputs), rule=_Held(rule)), len(outputs))


def refusing(message: str) -> FlatRule:
    """A rule that raises, for a derivative that exists but cannot be computed."""

    def rule(*_: list[Tensor]) -> NoReturn:
        raise NotImplementedError(message)

    return rule


def _batch(batch: Batch) -> Any:
    count = batch.step.attributes["count"]
    axes = [0 if flag else None for flag in batch.flags[count:]]
    rule = vmap(batch.step.attributes["rule"].rule, (0, 0, axes))  # The sweep sums a shared input's gradients.
    results = attach(batch.step.op.name, batch.all_batched()[:count], batch.inputs[count:], rule)
    return results[0] if count == 1 else {position: (y, True) for position, y in enumerate(results)}


RULES["attach"] = _batch
