"""New tensors. Inside a trace they are computed by the program, not stored in it as data."""

import math
from typing import Any, TypedDict, Unpack

import numpy as np

from tinygrad_de.arrays.arguments import ShapeLike, as_shape, replaced
from tinygrad_de.arrays.conversion import astype, copy, detach, to
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.shaping import broadcast_to, with_shape
from tinygrad_de.backends import get_backend
from tinygrad_de.engine.dispatch import SCALARS, apply, promote, scalar
from tinygrad_de.engine.dtypes import FLOAT32, INT64, as_dtype
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, wrap
from tinygrad_de.native import native
from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.large import ONE_PASS, copy_to_part
from tinygrad_de.ops.movement import IOTA

__all__ = [
    "arange", "array", "asarray", "eye", "full", "full_like", "linspace", "meshgrid", "ones", "ones_like", "zeros",
    "zeros_like",
]  # fmt: skip


class Options(TypedDict, total=False):
    """The keywords of every function that makes a tensor. They mean what they do for `Tensor`."""

    device: str | None
    requires_grad: bool
    name: str | None


def dtype_and_device(
    operation: str, dtype: Any, options: Options, usual_dtype: DType = FLOAT32, usual_device: str = "cpu"
) -> tuple[DType, str]:
    for key in options:
        if key not in Options.__annotations__:
            raise TypeError(f"{operation}: unknown keyword {key!r}. It takes dtype, device, requires_grad and name")
    if type(dtype) is int:
        raise TypeError(
            f"{operation}: got {dtype} as the dtype. Pass a shape as one tuple, as in td.full((2, 3), value)"
        )
    device = get_backend(options.get("device") or usual_device).device
    return usual_dtype if dtype is None else as_dtype(dtype, operation), device


def finished(result: Tensor, options: Options) -> Tensor:
    """Give a new tensor its flags."""
    if options.get("requires_grad"):
        result = detach(result)
        result.requires_grad = True
    if options.get("name") is not None:
        result.name = options["name"]
    return result


def iota(size: int, device: str, dtype: DType = INT64) -> Tensor:
    """0, 1, ..., size - 1."""
    return apply(IOTA, size=size, dtype=dtype, device=device)


def positions(x: Tensor, axis: int) -> Tensor:
    """The position along one axis of x, in a shape that broadcasts against x."""
    return with_shape(iota(x.shape[axis], x.device), (x.shape[axis],) + (1,) * (x.ndim - axis - 1))


def asarray(data: TensorLike, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """The data as a Tensor. A Tensor keeps its graph, and is returned as it is if nothing changes."""
    if not isinstance(data, Tensor):
        return Tensor(data, dtype=dtype, device=device)
    return to(astype(data, data.dtype if dtype is None else dtype), device or data.device)


def array(data: TensorLike, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """As `asarray`, but always a new Tensor."""
    result = asarray(data, dtype, device=device)
    return copy(result) if result is data else result


def _full(xp: Any, shape: Shape, value: float, dtype: DType) -> Any:
    if value == 0 and math.copysign(1, value) > 0:  # The system clears memory fastest.
        return xp.zeros(shape, dtype)
    if xp is not np or math.prod(shape) < ONE_PASS:
        return xp.full(shape, value, dtype)
    copy_to_part(result := np.empty(shape, dtype), (), np.full((), value, dtype))
    return result


def _filled(operation: str, shape: ShapeLike, value: Any, dtype: Any, options: Options, *usual: Any) -> Tensor:
    sizes, (dtype, device) = as_shape(shape, operation), dtype_and_device(operation, dtype, options, *usual)
    if current_mode().plain and type(value) in (int, float, bool):
        return finished(wrap(get_backend(device).run(_full, shape=sizes, value=value, dtype=dtype)), options)
    value = scalar(value, dtype, device) if isinstance(value, SCALARS) else asarray(value, dtype, device=device)
    return finished(broadcast_to(value, sizes), options)


def full(shape: ShapeLike, fill_value: TensorLike, dtype: Any = None, **options: Unpack[Options]) -> Tensor:
    """A tensor filled with one value, whose dtype it has by default.

    >>> full((2,), 7), full(2, 0.5, dtype="float64")
    (Tensor([7, 7]), Tensor([0.5, 0.5], dtype=float64))
    """
    (like,) = promote(fill_value)
    return _filled("full", shape, fill_value, dtype, options, like.dtype, like.device)


def _shape_and_dtype(operation: str, shape: Any, more: tuple[Any, ...], dtype: Any) -> tuple[ShapeLike, Any]:
    """After the shape comes the dtype, as in NumPy, or more sizes, as in `randn(2, 3)`."""
    if all(isinstance(size, int | np.integer) for size in more):
        return (shape, *more) if more else shape, dtype
    if len(more) > 1 or dtype is not None:
        raise TypeError(f"{operation}: got {more} after the shape. Pass a shape and one dtype, or sizes and dtype=")
    return shape, more[0]


def zeros(shape: ShapeLike, *more: Any, dtype: Any = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros, float32 by default, as `zeros(2, 3)`, `zeros((2, 3))` or `zeros((2, 3), dtype)`."""
    shape, dtype = _shape_and_dtype("zeros", shape, more, dtype)
    return _filled("zeros", shape, 0, dtype, options)


def ones(shape: ShapeLike, *more: Any, dtype: Any = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones, with the arguments of `zeros`."""
    shape, dtype = _shape_and_dtype("ones", shape, more, dtype)
    return _filled("ones", shape, 1, dtype, options)


def full_like(x: TensorLike, fill_value: TensorLike, dtype: Any = None, **options: Unpack[Options]) -> Tensor:
    """One value in the shape of x, and by default with its dtype and device."""
    x = as_tensor(x)
    return _filled("full_like", x.shape, fill_value, dtype, options, x.dtype, x.device)


def zeros_like(x: TensorLike, dtype: Any = None, **options: Unpack[Options]) -> Tensor:
    """Zeros in the shape of x, and by default with its dtype and device."""
    return full_like(x, 0, dtype, **options)


def ones_like(x: TensorLike, dtype: Any = None, **options: Unpack[Options]) -> Tensor:
    """Ones in the shape of x, and by default with its dtype and device."""
    return full_like(x, 1, dtype, **options)


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: Any = None, **options: Unpack[Options]
) -> Tensor:
    """start, start + step, ... up to but without `stop`: int64 if all three are integers, else float32.

    >>> arange(3), arange(1, 2, 0.5)
    (Tensor([0, 1, 2]), Tensor([1. , 1.5]))
    """
    ends = (0, start) if stop is None else (start, stop)
    start, stop, step = (x.item() if isinstance(x, Tensor) else x for x in (*ends, step))
    if step == 0:
        raise ValueError("arange: the step cannot be 0")
    whole = all(isinstance(number, int | np.integer) for number in (start, stop, step))
    dtype, device = dtype_and_device("arange", dtype, options, INT64 if whole else FLOAT32)
    count = len(range(int(start), int(stop), int(step))) if whole else max(math.ceil((stop - start) / step), 0)
    values = iota(count, device, INT64 if whole else np.dtype("float64"))
    return finished(astype(values if (start, step) == (0, 1) else values * step + start, dtype), options)


def linspace(
    start: TensorLike,
    stop: TensorLike,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, along a new first axis."""
    (count,) = as_shape(num, "linspace")
    like = promote(start, stop, floating=True)[0]
    dtype, device = dtype_and_device("linspace", dtype, options, like.dtype, like.device)
    first, last, steps = promote(start, stop, iota(count, device, np.dtype("float64")))
    steps, gaps = with_shape(steps, (count,) + (1,) * max(first.ndim, last.ndim)), max(count - endpoint, 1)
    return finished(_spaced(steps, first, last, scalar(gaps, steps.dtype, device), dtype), options)


@native(ONE_PASS, pointwise=True)
def _spaced(steps: Tensor, first: Tensor, last: Tensor, gaps: Tensor, dtype: DType) -> Tensor:
    return astype(where(steps == gaps, last, first + steps * ((last - first) / gaps)), dtype)


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None, **options: Unpack[Options]) -> Tensor:
    """An N x M matrix with ones on diagonal `k` (positive is above the main one) and zeros elsewhere."""
    rows, columns = as_shape((N, N if M is None else M), "eye")
    dtype, device = dtype_and_device("eye", dtype, options)
    if current_mode().plain and device == "cpu" and type(k) is int:
        return finished(wrap(np.eye(rows, columns, k, dtype)), options)
    return finished(astype(with_shape(iota(rows, device), (rows, 1)) + k == iota(columns, device), dtype), options)


def meshgrid(*vectors: TensorLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """A grid of coordinates for each vector. Vector i runs along axis i, but "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', got {indexing!r}")
    tensors, axes = list(map(as_tensor, vectors)), list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = tuple(tensors[axis].size for axis in axes)
    return tuple(
        broadcast_to(with_shape(x, replaced((1,) * len(axes), axis, x.size)), shape) for x, axis in zip(tensors, axes)
    )
