"""`cond`: an `if` whose condition is a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_de.arrays.elementwise import where
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, read, snapshot, write
from tinygrad_de.programs.capture import Captured, capture
from tinygrad_de.programs.leaves import Layout, split, untracked, zeros
from tinygrad_de.transforms.control.guard import guarded, masked
from tinygrad_de.transforms.control.paths import as_flag, require_functions, with_zero_gradients


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if the predicate holds, else `if_false(*operands)`, also under `jit` and `vmap`.

    Both return tensors of the same shapes, alone or in the same lists, tuples and dicts. The one that is not chosen
    raises no error, changes no tensor and draws no random numbers, and what only it uses gets a gradient of zero.
    Both may be traced, so keep Python side effects out of them.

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
        return _choose(flag, *[capture("td.cond", lambda f=f: f(*operands), ()) for f in (if_true, if_false)])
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
    _store(flag, (first, firsts), (second, seconds))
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


def _store(flag: Tensor, *branches: tuple[Captured, list[Tensor]]) -> None:
    """Give each outside cell that a branch changes the value that it has on the path taken."""
    cells = {id(cell): cell for captured, _ in branches for cell in captured.written + captured.cleared}
    changes: list[dict[int, Tensor | None]] = [
        dict(zip(map(id, captured.written), outputs[len(captured.tracked) :]))
        | dict.fromkeys(map(id, captured.cleared))
        for captured, outputs in branches
    ]
    for key, cell in cells.items():
        present = None if read(cell) is None else snapshot(cell)
        ends = [change.get(key, present) for change in changes]
        like = next((x for x in ends if x is not None), None)
        if like is None:
            write(cell, None)
        else:  # A `.grad` that is None on only one path becomes zeros there.
            first, second = (zeros(like) if x is None else x for x in ends)
            write(cell, read(masked(flag, first, second).detach()))
