"""SGD, Adam, AdamW and RMSprop.

Updates use only + - * / sqrt and comparisons, which IEEE arithmetic defines to the last bit, so compiled and eager
steps agree exactly. Each takes two penalties. `weight_decay` adds weight_decay / 2 * sum(w²) to the loss. `l1` adds
l1 * sum(|w|), by a proximal step that leaves weights at exactly zero.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any

from tinygrad_de.arrays.elementwise import maximum, minimum, sqrt
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.optim.base import Optimizer, Params
from tinygrad_de.optim.groups import State

Options = Mapping[str, Any]


def _with_decay(grad: Tensor, value: Tensor, options: Options) -> Tensor:
    return grad + options["weight_decay"] * value if options["weight_decay"] else grad


def _momentum(options: Options, value: Tensor) -> Any:
    return options["cycled"].astype(value.dtype) if "cycled" in options else options["momentum"]


def _blend(average: Tensor, sample: Tensor | int, keep: Any) -> Tensor:
    rest = 1 - keep
    if isinstance(keep, Tensor):
        keep, rest = keep.astype(average.dtype), rest.astype(average.dtype)
    return keep * average + rest * sample  # type: ignore[no-any-return]


def _shrink(value: Tensor, threshold: Tensor) -> Tensor:
    """Move toward zero by `threshold`, and stop there.

    The threshold is the step that a steady gradient of size `l1` would cause. Training then comes to rest where the
    penalised loss is least, whatever the momentum and scaling.
    """
    return value - minimum(maximum(value, -threshold), threshold)


class SGD(Optimizer):
    """Gradient descent: v = momentum * v + grad, then w -= lr * v, or with `nesterov` lr * (grad + momentum * v).

    >>> w = Tensor([1.0, -0.2], requires_grad=True)
    >>> optimizer = SGD([w], lr=0.25, l1=1.0)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.tolist()
    [0.25, 0.0]
    """

    __slots__ = ()

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        l1: float = 0,
    ) -> None:
        super().__init__(
            params,
            lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=bool(nesterov),
            l1=l1,
        )

    @staticmethod
    def layout(options: Options) -> tuple[list[str], list[str]]:
        return (["velocity"], ["steps"] if options["dampening"] else []) if options["momentum"] else ([], [])

    @staticmethod
    def retune(state: State, options: Options) -> State:
        """Dampening that begins in mid-run meets no first gradient."""
        return {"steps": maximum(state["steps"], (state["velocity"] != 0).any())} if "steps" in state else {}

    @staticmethod
    def update(value: Tensor, grad: Tensor, lr: Tensor, state: State, options: Options) -> tuple[Tensor, State]:
        momentum, dampening, changed = _momentum(options, value), options["dampening"], {}
        grad, lr = _with_decay(grad, value, options), lr.astype(value.dtype)
        if "steps" in state:  # The first gradient is not dampened.
            changed["steps"] = state["steps"] + 1
            grad = grad * (1 - dampening * (state["steps"] > 0).astype(value.dtype))
        if "velocity" in state:
            velocity = changed["velocity"] = momentum * state["velocity"] + grad
            grad = grad + momentum * velocity if options["nesterov"] else velocity
        value = value - lr * grad
        if options["l1"]:
            value = _shrink(value, lr * options["l1"] * ((1 - dampening) / (1 - momentum) if state else 1))
        return value, changed


class Adam(Optimizer):
    """w -= lr * m / (sqrt(v) + eps), where m and v are unbiased moving averages of grad and grad².

    `betas` are the shares that the two averages keep at each step. With `amsgrad`, v is its largest value so far.

    >>> w = Tensor([1.0, -2.0], requires_grad=True)
    >>> optimizer = Adam([w], lr=0.5)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.numpy().round(4).tolist()
    [0.5, -1.5]
    """

    __slots__ = ()

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        l1: float = 0,
    ) -> None:
        super().__init__(params, lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=bool(amsgrad), l1=l1)

    @staticmethod
    def layout(options: Options) -> tuple[list[str], list[str]]:
        arrays = ["mean", "square", "largest_square"] if options["amsgrad"] else ["mean", "square"]
        return arrays, ["mean_weight", "square_weight", "steps"]

    @staticmethod
    def retune(state: State, options: Options) -> State:
        """The bias correction is 1 - beta ** steps with the present beta, as if it had always held."""
        first, second = options["betas"]
        if "cycled" in options:
            return {"mean_weight": 1 - options["cycled"] ** state["steps"]}
        return {"mean_weight": 1 - first ** state["steps"], "square_weight": 1 - second ** state["steps"]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict(_with_steps(saved) if isinstance(saved, Mapping) else saved)

    @staticmethod
    def update(value: Tensor, grad: Tensor, lr: Tensor, state: State, options: Options) -> tuple[Tensor, State]:
        return _adam(value, _with_decay(grad, value, options), lr, state, options)


def _with_steps(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Checkpoints of format version 1 hold no count of steps. The slower average's bias correction gives it."""
    counts = {}
    for key in saved:
        place, _, name = str(key).rpartition(".")
        betas = saved.get(f"{place.partition('.')[0]}.betas")
        if name == "mean_weight" and betas and f"{place}.square_weight" in saved and f"{place}.steps" not in saved:
            beta, weight = max(zip(betas, (saved[key], saved[f"{place}.square_weight"])), key=lambda pair: pair[0])
            left = max(1 - float(weight), sys.float_info.epsilon)
            counts[f"{place}.steps"] = round(math.log(left, beta)) if beta else float(weight)
    return {**saved, **counts}


def _adam(value: Tensor, grad: Tensor, lr: Tensor, state: State, options: Options) -> tuple[Tensor, State]:
    (first, second), dtype = options["betas"], value.dtype
    first = options.get("cycled", first)
    # The moving average of a constant 1 is 1 - beta ** steps: the bias correction, without a power.
    changed = {
        "mean": _blend(state["mean"], grad, first),
        "square": _blend(state["square"], grad * grad, second),
        "mean_weight": _blend(state["mean_weight"], 1, first),
        "square_weight": _blend(state["square_weight"], 1, second),
        "steps": state["steps"] + 1,
    }
    square = changed["square"]
    if "largest_square" in state:
        square = changed["largest_square"] = maximum(state["largest_square"], square)
    root = sqrt(changed["square_weight"])
    scale = sqrt(square) + (options["eps"] * root).astype(dtype)
    value = value - (lr * root / changed["mean_weight"]).astype(dtype) * changed["mean"] / scale
    if options["l1"]:
        value = _shrink(value, (lr * root * options["l1"]).astype(dtype) / scale)
    return value, changed


class AdamW(Adam):
    """Adam whose weight decay bypasses the averages: w *= 1 - lr * weight_decay, then Adam's step.

    >>> AdamW([Tensor([1.0], requires_grad=True)]).param_groups[0]["weight_decay"]
    0.01
    """

    __slots__ = ()

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        l1: float = 0,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, l1=l1)

    @staticmethod
    def update(value: Tensor, grad: Tensor, lr: Tensor, state: State, options: Options) -> tuple[Tensor, State]:
        if options["weight_decay"]:
            value = value * (1 - lr * options["weight_decay"]).astype(value.dtype)
        return _adam(value, grad, lr, state, options)


class RMSprop(Optimizer):
    """w -= lr * grad / (sqrt(v) + eps), where v is a moving average of grad² that keeps the share `alpha`.

    With `centered`, v is the gradient's variance. `momentum` accumulates the scaled gradient as in SGD.

    >>> w = Tensor([1.0], requires_grad=True)
    >>> optimizer = RMSprop([w], lr=0.25, alpha=0.75)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.tolist()
    [0.5]
    """

    __slots__ = ()

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        l1: float = 0,
    ) -> None:
        super().__init__(
            params,
            lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=bool(centered),
            l1=l1,
        )

    @staticmethod
    def layout(options: Options) -> tuple[list[str], list[str]]:
        needed = {"square": True, "mean": options["centered"], "velocity": options["momentum"] > 0}
        return [name for name in needed if needed[name]], []

    @staticmethod
    def update(value: Tensor, grad: Tensor, lr: Tensor, state: State, options: Options) -> tuple[Tensor, State]:
        grad, lr = _with_decay(grad, value, options), lr.astype(value.dtype)
        square = _blend(state["square"], grad * grad, options["alpha"])
        changed = {"square": square}
        if "mean" in state:
            mean = changed["mean"] = _blend(state["mean"], grad, options["alpha"])
            square = maximum(square - mean * mean, 0)  # Rounding can take a steady gradient's variance below zero.
        scale = sqrt(square) + options["eps"]
        direction = grad / scale
        if "velocity" in state:
            direction = changed["velocity"] = _momentum(options, value) * state["velocity"] + direction
        value = value - lr * direction
        if options["l1"]:
            value = _shrink(value, lr * (options["l1"] / (1 - _momentum(options, value))) / scale)
        return value, changed
