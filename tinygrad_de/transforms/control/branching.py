"""`cond`: an `if` whose condition is a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_de.arrays.elementwise import where
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, read, snapshot
from tinygrad_de.programs.capture import Captured
from tinygrad_de.programs.leaves import Layout, split, untracked, zeros
from tinygrad_de.transforms.control.guard import guarded, masked
from tinygrad_de.transforms.control.paths import as_flag, capture_path, require_functions, with_zero_gradients


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if the predicate holds, else `if_false(*operands)`, also under `jit` and `vmap`.

    Both return tensors of the same shapes, alone or in the same lists, tuples and dicts. The one that is not chosen
    raises no error, changes no tensor and draws no random numbers, and what only it uses gets a gradient of zero.
    Under a transform both are traced, and may change tensors but no Python values.

    >>> import tinygrad_de as td
    >>> def root(x):
    ...     return td.cond(x > 0, td.sqrt, lambda x: -x, x)
    >>> td.vmap(td.grad(root))(td.Tensor([4.0, -4.0]))
    Tensor([ 0.25, -1.  ])
    """
    require_functions("cond", if_true=if_true, if_false=if_false)
    if isinstance(predicate, int | np.bool_):  # A trace knows it too.
        return _fresh((if_true if predicate else if_false)(*operands))
    flag = as_flag(predicate, "cond: the predicate")
    if current_mode().trace is not None:
        return _choose(flag, *[capture_path("cond", lambda f=f: f(*operands)) for f in (if_true, if_false)])
    taken, other = (if_true, if_false) if flag else (if_false, if_true)
    return with_zero_gradients("cond", _fresh(taken(*operands)), other, operands)


def _fresh(result: Any) -> Any:
    """New Tensors, as a trace gives, so that a write to one never reaches an operand."""
    tensors, layout = split(result)
    return layout.fill(map(snapshot, tensors))


def _choose(flag: Tensor, first: Captured, second: Captured) -> Any:
    order = _order_of(first, second)
    firsts, seconds = guarded(flag, first.program, first.closure), guarded(~flag, second.program, second.closure)
    results = []
    for position, other in enumerate(order):
        result = where(flag, firsts[position], seconds[other])
        results.append(result if first.tracked[position] or second.tracked[other] else untracked(result))
    always_cleared = set(first.cleared) & set(second.cleared)
    _store(flag, first, firsts, always_cleared)
    _store(~flag, second, seconds, always_cleared)
    return first.layout.fill(results)


def _order_of(first: Captured, second: Captured) -> list[int]:
    """For each result of the first branch, its position among those of the second."""
    advice = "Return the same containers and shapes from both"
    everything = Layout(first.layout.structure, (Tensor,) * len(first.layout.leaves))
    symbols = second.layout.fill(_Result(position) for position in range(len(second.tracked)))
    order: list[int] = []
    for own, other in zip(first.layout.leaves, everything.match(symbols, "cond: if_false's result, like if_true's,")):
        if own is Tensor and isinstance(other, _Result):
            shapes = first.program.outputs[len(order)].shape, second.program.outputs[other].shape
            if shapes[0] != shapes[1]:
                raise ValueError(f"cond: if_true returns shape {shapes[0]}, and if_false {shapes[1]}. {advice}")
            order.append(int(other))
        elif own is Tensor or isinstance(other, _Result) or not (own is other or own == other):
            raise ValueError(f"cond: if_true returns {_described(own)}, and if_false {_described(other)}. {advice}")
    return order


class _Result(int):
    """The position of a tensor among a branch's results."""


def _described(leaf: Any) -> str:
    if leaf is Tensor or isinstance(leaf, _Result):
        return "a tensor"
    return f"a {type(leaf).__name__}" if isinstance(leaf, list | tuple | dict) else repr(leaf)


def _store(flag: Tensor, captured: Captured, outputs: Sequence[Tensor], always_cleared: set[Leaf]) -> None:
    """Make a branch's changes to outside cells if `flag`. A `.grad` that is None on only one path is zeros there."""
    cleared = [leaf for leaf in captured.cleared if leaf not in always_cleared and read(leaf) is not None]
    cells, values = captured.written + cleared, [*outputs[len(captured.tracked) :], *map(zeros, map(read, cleared))]
    values = [
        masked(flag, new, zeros(new) if read(cell) is None else snapshot(cell)).detach()
        for cell, new in zip(cells, values)
    ]
    replace(captured, written=cells, cleared=list(always_cleared)).store(values)
