"""Dropout, of single units or of whole channels."""

from collections.abc import Callable

from tinygrad_de.arrays import random
from tinygrad_de.arrays.creation import asarray
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.engine.dispatch import promote
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import native
from tinygrad_de.nn.functional.arguments import RANKS, check_fraction, check_spatial, floats, named
from tinygrad_de.ops import DType, Shape

__all__ = ["dropout", "dropout1d", "dropout2d", "dropout3d"]


@native(exact=True)
def _factors(key: Tensor, keep: float, shape: Shape, dtype: DType, device: str) -> Tensor:
    """0 or 1 / keep. Multiplying by these is faster than `where`, whose branches a CPU cannot predict."""
    bits = random.hashed(key, shape, device)
    threshold = asarray(promote(keep, floating=True)[0] * 2.0**24, random.UINT32, device=device)
    return ((bits >> 8) < threshold).astype(dtype) / keep


def _drop(operation: str, x: TensorLike, p: float, training: bool, shared_axes: int) -> Tensor:
    """One draw decides for all the cells along the last `shared_axes`."""
    check_fraction(operation, "p", p)
    if not training or p == 0:
        return as_tensor(x)
    (x,) = floats(x)
    shape = x.shape[: x.ndim - shared_axes] + (1,) * shared_axes
    if p == 1:
        return where(False, x, 0)
    return x * _factors(random.next_key(), 1 - p, shape, x.dtype, x.device)


@composite
def dropout(x: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """In training, zero each element with probability p, and divide the others by 1 - p.

    >>> dropout([1.0, 2.0], p=1)
    Tensor([0., 0.])
    """
    return _drop("dropout", x, p, training, 0)


def _channel_dropout(rank: int) -> Callable[..., Tensor]:
    name = f"dropout{rank}d"

    def channel_dropout(x: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
        """As `dropout`, but each channel of each example is kept or dropped whole."""
        x = as_tensor(x)
        check_spatial(name, x.shape, rank)
        return _drop(name, x, p, training, rank)

    return named(name, channel_dropout)


dropout1d, dropout2d, dropout3d = map(_channel_dropout, RANKS)
