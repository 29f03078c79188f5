"""What all losses share: matching an input with its target, and `reduction`."""

from collections.abc import Sequence

from tinygrad_de.arrays.reductions import mean
from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.nn.functional.arguments import floats, one_of
from tinygrad_de.ops.reduction import SUM

REDUCTIONS = ("mean", "sum", "none")


def total(x: Tensor) -> Tensor:
    return apply(SUM, x, axes=tuple(range(x.ndim)), keepdims=False)


def reduced(operation: str, losses: Tensor, reduction: str) -> Tensor:
    one_of(operation, "reduction", reduction, REDUCTIONS)
    if reduction == "none":
        return losses
    return total(losses) if reduction == "sum" else mean(losses)


def with_target(operation: str, x: TensorLike, target: TensorLike) -> Sequence[Tensor]:
    pair = floats(x, target)
    if pair[0].shape != pair[1].shape:
        raise ValueError(
            f"{operation}: the input has shape {pair[0].shape}, but the target has shape {pair[1].shape}. "
            "They must be equal, as broadcasting would compare the wrong pairs. Reshape one of them"
        )
    return pair
