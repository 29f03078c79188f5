"""Preparing and checking the data that a function of several tensors is given."""

from tinygrad_de.arrays.conversion import to
from tinygrad_de.arrays.creation import asarray
from tinygrad_de.engine.dispatch import SCALARS, apply, promote
from tinygrad_de.engine.dtypes import FLOAT64
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.ops import DType
from tinygrad_de.ops.indexing import CHECK_RANGE


def together(*operands: TensorLike, floating: bool = False) -> list[Tensor]:
    """As `promote`, but a list adapts to the tensors as a number does: 0.1 beside float64 is not rounded to float32.

    >>> together(Tensor([1.0], dtype="float64"), [0.1])[1]
    Tensor([0.1], dtype=float64)
    """
    tensors = [x for x in operands if not isinstance(x, (list, tuple, *SCALARS))]
    if not tensors or not any(isinstance(x, list | tuple) for x in operands):
        return promote(*operands, floating=floating)
    like = promote(*tensors, floating=floating)[0]
    dtype = like.dtype if like.dtype.kind == "f" else None
    adapted = [to(Tensor(x, dtype=dtype), like.device) if isinstance(x, list | tuple) else x for x in operands]
    return promote(*adapted, floating=floating)


def exactly_as_floats(*operands: TensorLike) -> tuple[list[Tensor], DType]:
    """The operands as floats, and the dtype for a result. With integers they are float64: think of timestamps."""
    floats = together(*operands, floating=True)
    if all(isinstance(x, SCALARS) or as_tensor(x).dtype.kind == "f" for x in operands):
        return floats, floats[0].dtype
    return [asarray(x, FLOAT64, device=floats[0].device) for x in operands], floats[0].dtype


def require(conditions: Tensor, message: str) -> None:
    """Raise a ValueError unless all the conditions hold: at once or, in a trace, whenever the program runs."""
    if current_mode().trace is not None:
        apply(CHECK_RANGE, (~conditions).sum(), low=0, high=1, what=f"{message}.")
    elif not conditions._value.all():
        raise ValueError(f"{message}.")
