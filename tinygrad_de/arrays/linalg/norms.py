"""The sizes of vectors and matrices."""

import math

from tinygrad_de.arrays import reductions
from tinygrad_de.arrays.arguments import Axes, as_axes
from tinygrad_de.arrays.conversion import as_float, astype, detach
from tinygrad_de.arrays.creation import eye
from tinygrad_de.arrays.elementwise import absolute, where
from tinygrad_de.arrays.linalg.decompositions import svdvals
from tinygrad_de.arrays.linalg.solving import inv, slogdet, square_matrices
from tinygrad_de.arrays.shaping import moveaxis, with_shape
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike
from tinygrad_de.ops import Shape
from tinygrad_de.ops.reduction import reduced_shape

# The matrix norms that are a vector norm of the singular values.
_OF_SINGULAR_VALUES: dict[float | str, float] = {2: math.inf, -2: -math.inf, "nuc": 1}


@composite
def norm(x: TensorLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The length of vectors along one axis, or of matrices along two; by default √sum(x²). The gradient at 0 is 0.

    Vectors take any order p, for sum(|x|^p)^(1/p), and 0 and ±inf. Matrices take "fro", "nuc", ±1, ±2 and ±inf.

    >>> norm(Tensor([3.0, -4.0])), norm(Tensor([3.0, -4.0]), 1)
    (Tensor(5.), Tensor(7.))
    """
    x = as_float(x)
    axes = as_axes(axis, x.ndim, "linalg.norm")
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return reductions.length(x, axes, keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(x, ord, axes, keepdims)
    if len(axes) == 2 and ord in _OF_SINGULAR_VALUES:
        values = _vector_norm(svdvals(moveaxis(x, axes, (-2, -1))), _OF_SINGULAR_VALUES[ord], (x.ndim - 2,), False)
        return with_shape(values, reduced_shape(x.shape, axes, keepdims))
    if len(axes) == 2 and not isinstance(ord, str) and abs(ord) in (1, math.inf):
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        totals = reductions.sum(absolute(x), summed, keepdims=True)
        extreme = _vector_norm(totals, math.copysign(math.inf, ord), (compared,), True)
        return with_shape(extreme, reduced_shape(x.shape, axes, keepdims))
    raise ValueError(
        f"linalg.norm: no order {ord!r} over {len(axes)} axes of shape {x.shape}. One axis takes any number, and two "
        "take 'fro', 'nuc', ±1, ±2 or ±inf. To take several axes as one vector, use vector_norm"
    )


def _vector_norm(x: Tensor, order: float, axes: Shape, keepdims: bool) -> Tensor:
    if order == 0:
        return astype(reductions.count_nonzero(x, axes, keepdims=keepdims), x.dtype)
    size = absolute(x)
    if order == 1 or (order > 0 and not x.size):
        return reductions.sum(size, axes, keepdims=keepdims)
    extreme = (reductions.max if order > 0 else reductions.min)(size, axes, keepdims=True)
    if abs(order) != math.inf:  # Dividing by the extreme first keeps a high power from overflowing.
        usual = (extreme > 0) & (extreme < math.inf)
        scale = where(usual, detach(extreme), 1)
        total = reductions.sum((size / scale) ** order, axes, keepdims=True)
        extreme = where(usual, scale * total ** (1 / order), extreme)
    return with_shape(extreme, reduced_shape(x.shape, axes, keepdims))


@composite
def vector_norm(x: TensorLike, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`norm` with any number of axes, by default all, taken as one vector."""
    if isinstance(ord, str):
        raise ValueError(f"linalg.vector_norm: the order must be a number, got {ord!r}. See matrix_norm")
    x = as_float(x)
    axes = as_axes(axis, x.ndim, "linalg.vector_norm")
    return norm(x, None, axes, keepdims) if ord == 2 else _vector_norm(x, ord, axes, keepdims)


def matrix_norm(x: TensorLike, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """`norm` over the last two axes."""
    return norm(x, ord, (-2, -1), keepdims)


@composite
def cond(x: TensorLike, p: float | str | None = None) -> Tensor:
    """The condition number, norm(x, p) norm(inv(x), p): by default, the largest singular value over the smallest.

    A singular matrix gives inf or, through rounding, a huge number.
    """
    if p is None or p in (2, -2):
        values = svdvals(x)
        if not values.shape[-1]:
            raise ValueError("linalg.cond: an empty matrix has no condition number")
        largest, smallest = values[..., 0], values[..., -1]
        return where(largest == 0, math.inf, smallest / largest if p == -2 else largest / smallest)
    x = square_matrices(x, "cond")
    singular = slogdet(detach(x)).sign == 0
    inverse = inv(where(singular[..., None, None], eye(x.shape[-1], dtype=x.dtype, device=x.device), x))
    return where(singular, math.inf, matrix_norm(x, ord=p) * matrix_norm(inverse, ord=p))
