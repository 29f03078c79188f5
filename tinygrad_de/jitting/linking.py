"""Giving the results of a compiled call their place in the graph, as one node whose derivative is compiled too."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.ops.movement import PICK
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import vjp_program
from tinygrad_de.transforms.call import CALL


def linker(body: Program, jit: Callable[..., Any]) -> Callable[..., list[Node]]:
    """`link(parents, inputs, outputs)` makes nodes for the arrays that `body` has computed. `jit` compiles its rule."""
    vjp: Callable[..., Any] = functools.partial(vjp_program, body)
    if not body.foreign_steps():  # A user's rule may read Python values, which nothing here would guard.
        vjp = jit(vjp)

    def rule(grad: dict[int, Tensor], output: Tensor, inputs: Any, needed: Any, program: Program) -> Any:
        return vjp(tuple(needed), inputs, dict(sorted(grad.items())))

    op, attributes = dataclasses.replace(CALL, name="jit", joint_rule=rule), {"program": body}
    picks = [{"index": index} for index in range(len(body.outputs))]

    def link(parents: Any, inputs: Any, outputs: Any) -> list[Node]:
        scope = current_mode().scope
        call = Node(op, parents, inputs, outputs, attributes, scope)
        return [Node(PICK, (call,), (outputs,), y, pick, scope) for y, pick in zip(outputs, picks)]

    return link
