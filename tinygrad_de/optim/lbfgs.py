"""L-BFGS, for smooth losses on a whole data set."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.creation import zeros_like
from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.optim.base import Optimizer, Params, check_keys, check_kind, saved_tensor
from tinygrad_de.optim.groups import checked_number
from tinygrad_de.optim.line_search import Trial, strong_wolfe
from tinygrad_de.programs.trees import tree_map

_LEAST_CURVATURE = 1e-10  # A pair with less would make the inverse Hessian indefinite or huge.


class _History:
    """Pairs of a move and the change of gradient that it caused, oldest first. The last pair is still open: it holds
    the gradient from before the move.
    """

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []


class LBFGS(Optimizer):
    """A quasi-Newton method: the last `history_size` moves and changes of gradient stand for the inverse Hessian.

    `step(closure)` makes up to `max_iter` moves. The closure clears the gradients, calls `backward` and returns the
    loss. Put `td.jit` on the closure, not around `step`, which branches on the loss. Without
    `line_search_fn="strong_wolfe"` every move has the length `lr`, and the loss may rise.

    >>> w = Tensor([3.0, -1.0], requires_grad=True)
    >>> optimizer = LBFGS([w], line_search_fn="strong_wolfe")
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = ((w - 1) ** 2).sum()
    ...     loss.backward()
    ...     return loss
    >>> optimizer.step(closure).item(), w.numpy().round(4).tolist()
    (8.0, [1.0, 1.0])
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: line_search_fn must be None or 'strong_wolfe', got {line_search_fn!r}")
        self.searches = line_search_fn is not None
        self.max_iter = as_count("LBFGS", "max_iter", max_iter)
        self.max_eval = as_count("LBFGS", "max_eval", self.max_iter * 5 // 4 if max_eval is None else max_eval)
        self.tolerance_grad = checked_number("LBFGS", "tolerance_grad", tolerance_grad)
        self.tolerance_change = checked_number("LBFGS", "tolerance_change", tolerance_change)
        self.history_size = as_count("LBFGS", "history_size", history_size)
        self.history = _History()
        super().__init__(params, lr)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("LBFGS: all parameters move along one line, so they cannot be in groups. Pass one list")
        super().add_param_group(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Minimise for a while, and return the first loss. If the closure raises, parameters and history are kept."""
        if closure is None:
            raise TypeError("LBFGS.step needs a closure that clears the gradients, calls backward and returns the loss")
        if current_mode().trace is not None:
            raise TraceError("LBFGS.step branches on the loss, so it cannot be traced. Put td.jit on the closure alone")
        values, history = [parameter.detach() for parameter in self.parameters()], self.history.pairs
        try:
            with using(recording=True):
                return self._minimise(closure)
        except BaseException:
            for parameter, value in zip(self.parameters(), values):
                parameter.assign(value)
            self.history.pairs = history
            raise

    def _minimise(self, closure: Callable[[], Any]) -> Any:
        first_loss, evaluations = closure(), 1
        if first_loss is None:
            raise TypeError("LBFGS.step: the closure returned None. Return the loss")
        loss, grad = float(first_loss), self._gradient()
        self.history.pairs = tree_map(
            lambda x: x.astype(grad.dtype).to(grad.device), self.history.pairs
        )  # After `Module.to`.

        def attempt(start: list[Tensor], direction: Tensor, length: float) -> Trial:
            nonlocal evaluations
            self._place(start, length * direction)
            found, evaluations = float(closure()), evaluations + 1
            gradient = self._gradient()
            return Trial(length, found, _dot(gradient, direction), gradient)

        for remaining in reversed(range(self.max_iter)):
            if _largest(grad) <= self.tolerance_grad:
                break
            length = self.lr if self.history.pairs else self.lr * min(1, 1 / float(abs(grad).sum()))
            pairs = self._closed_pairs(grad)
            direction = _newton_direction(pairs, grad)
            origin = Trial(0, loss, _dot(grad, direction), grad)
            if origin.slope > -self.tolerance_change:
                self.history.pairs = [*pairs, (0 * direction, grad)]
                break
            start = [parameter.detach() for parameter in self.parameters()]
            along = functools.partial(attempt, start, direction)
            if self.searches:
                trial = strong_wolfe(along, origin, length, self.max_eval - evaluations, 1e-9 / _largest(direction))
            else:
                trial = along(length) if remaining else origin._replace(length=length)
            move = trial.length * direction
            self._place(start, move)
            self.history.pairs = [*pairs, (move, grad)]
            loss, grad = trial.loss, trial.grad
            stalled = _largest(move) <= self.tolerance_change or abs(loss - origin.loss) < self.tolerance_change
            if stalled or evaluations >= self.max_eval:
                break
        return first_loss

    def _closed_pairs(self, grad: Tensor) -> list[tuple[Tensor, Tensor]]:
        pairs = self.history.pairs[:-1]
        for move, earlier in self.history.pairs[-1:]:
            if _dot(move, change := grad - earlier) > _LEAST_CURVATURE:
                pairs.append((move, change))
        return pairs[-self.history_size :]

    def _gradient(self) -> Tensor:
        grads = [zeros_like(p) if p.grad is None else p.grad for p in self.parameters()]
        return concatenate([grad.reshape(-1) for grad in grads])

    def _place(self, start: list[Tensor], move: Tensor) -> None:
        end = 0
        for parameter, value in zip(self.parameters(), start):
            begin, end = end, end + value.size
            parameter.assign(value + move[begin:end].reshape(value.shape))

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for number, (move, change) in enumerate(self.history.pairs):
            saved |= {f"move.{number}": move.detach(), f"gradient.{number}": change.detach()}
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        operation, shape = check_kind(self, saved), (sum(parameter.size for parameter in self.parameters()),)
        keys = [(f"move.{number}", f"gradient.{number}") for number in range(math.ceil(len(saved) / 2) - 1)]
        check_keys(operation, saved, ["kind", "0.lr", *[key for pair in keys for key in pair]])
        history = [
            (saved_tensor(operation, saved, s, shape).detach(), saved_tensor(operation, saved, y, shape).detach())
            for s, y in keys
        ]
        self.lr, self.history.pairs = saved["0.lr"], history

    def rearranged(self, saved: Mapping[str, Any], sources: list[list[int]]) -> dict[str, Any]:
        sizes = [parameter.size for _, parameter in sorted(zip(sources[0], self.parameters()))]
        pieces = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        order = np.concatenate([pieces[source] for source in sources[0]])
        return {key: value[order] if np.shape(value) == order.shape else value for key, value in saved.items()}


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a @ b)


def _largest(vector: Tensor) -> float:
    return float(abs(vector).max())


def _newton_direction(pairs: list[tuple[Tensor, Tensor]], grad: Tensor) -> Tensor:
    """Minus the inverse Hessian times the gradient, by the two-loop recursion."""
    direction, shares = -grad, []
    curvatures = [_dot(move, change) for move, change in pairs]
    for (move, change), curvature in zip(reversed(pairs), reversed(curvatures)):
        shares.append(_dot(move, direction) / curvature)
        direction = direction - shares[-1] * change
    if pairs:
        direction = direction * (curvatures[-1] / _dot(pairs[-1][1], pairs[-1][1]))
    for (move, change), curvature, share in zip(pairs, curvatures, reversed(shares)):
        direction = direction + (share - _dot(change, direction) / curvature) * move
    return direction
