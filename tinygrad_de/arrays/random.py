"""Random tensors from a counter. Built from integer primitives, they are the same eagerly, under `jit` and on a GPU.

>>> manual_seed(0)
>>> first = rand(3)
>>> manual_seed(0)
>>> bool((rand(3) == first).all())
True
"""

import math
import os
import threading
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from tinygrad_de.arrays.arguments import ShapeLike, as_axis, as_integers, as_shape, fits, unpacked
from tinygrad_de.arrays.conversion import as_float, astype, detach
from tinygrad_de.arrays.creation import Options, asarray, dtype_and_device, finished, iota
from tinygrad_de.arrays.elementwise import clip, cos, isfinite, log, log1p, maximum, sqrt
from tinygrad_de.arrays.indexing import take
from tinygrad_de.arrays.reductions import argmax, cumsum
from tinygrad_de.arrays.shaping import with_shape
from tinygrad_de.arrays.sorting import argsort, searchsorted
from tinygrad_de.backends.cpu import quiet_context
from tinygrad_de.engine.dispatch import SCALARS, apply, promote
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64, INT64
from tinygrad_de.engine.modes import composite, current_mode
from tinygrad_de.engine.shared import RANDOM_STATE, SHARED_STATE, entropy
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, read, wrap, write
from tinygrad_de.native import MANY_PASSES, native
from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.indexing import CHECK_RANGE
from tinygrad_de.ops.large import ONE_PASS

__all__ = [
    "bernoulli",
    "categorical",
    "choice",
    "manual_seed",
    "normal",
    "permutation",
    "rand",
    "randint",
    "randn",
    "uniform",
]

UINT32, UINT64 = np.dtype("uint32"), np.dtype("uint64")
MAX_ELEMENTS = 2**32

STATE = RANDOM_STATE
"""The generator's whole state. Every call of `next_key` adds `INCREMENT` to it."""
INCREMENT = 0x9E3779B97F4A7C15
_SEEDED = threading.Event()


def manual_seed(seed: int) -> None:
    """Restart the random numbers, for all devices. Without a seed they start from the system's entropy."""
    if not isinstance(seed, int | np.integer):
        raise TypeError(f"manual_seed: the seed must be an integer, got {seed!r}")
    with SHARED_STATE:
        STATE.assign(promote(STATE, int(seed) % 2**64)[1])
    _SEEDED.set()


def _part_from_parent() -> None:
    """Forked workers must not all draw the same numbers, unless the program has asked for a seed."""
    if not _SEEDED.is_set():
        STATE._value = entropy()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_part_from_parent)


def next_key() -> Tensor:
    """Advance the generator, and return its new state. No two calls get the same, from whatever thread."""
    mode = current_mode()
    with SHARED_STATE:
        state = wrap(quiet_context().run(np.add, STATE._value, INCREMENT)[...]) if mode.plain else STATE + INCREMENT
        write(STATE, read(state))
    return state


def _size(shape: Shape) -> int:
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"random: shape {shape} has more than 2**32 elements. Draw it in parts")
    return math.prod(shape)


def _integer_formula(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """Make an elementwise formula of operators and `astype` quick. For a small draw, bare arrays cost a fifth."""
    on_tensors = native(ONE_PASS, pointwise=True)(function)

    def run(*inputs: Any) -> Tensor:
        first = inputs[0]._value
        if not current_mode().plain or type(first) is not np.ndarray or first.size >= ONE_PASS:
            return on_tensors(*inputs)  # type: ignore[no-any-return]
        arrays = [x._value[()] if isinstance(x, Tensor) else x for x in inputs]
        return wrap(np.asarray(quiet_context().run(function, *arrays)))

    return run


def hashed(key: Tensor, shape: Shape, device: str) -> Tensor:
    """uint32 values: a two-multiply hash of each position, under two keys that SplitMix64 makes of `key`."""
    return _hash(with_shape(iota(_size(shape), device, UINT32), shape), key)


@_integer_formula
def _hash(counter: Any, key: Any) -> Any:
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    key = key ^ (key >> 31)
    x = counter + key.astype(UINT32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD + (key >> 32).astype(UINT32)
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


def bits(shape: Shape, device: str) -> Tensor:
    """Random uint32 values."""
    _size(shape)  # A refused draw must not advance the generator.
    return hashed(next_key(), shape, device)


def wide_bits(shape: Shape, device: str) -> Tensor:
    """Random uint64 values."""
    return _joined(bits(shape, device), bits(shape, device))


@_integer_formula
def _joined(high: Tensor, low: Tensor) -> Tensor:
    return (high.astype(UINT64) << 32) | low.astype(UINT64)


def _unit(shape: Shape, dtype: DType, device: str) -> Tensor:
    """Uniform in [0, 1), with as many random bits as the dtype holds."""
    return _fraction((bits if dtype == FLOAT32 else wide_bits)(shape, device), dtype)


@_integer_formula
def _fraction(words: Tensor, dtype: DType) -> Tensor:
    unused, used = (8, 24) if dtype == FLOAT32 else (11, 53)
    return (words >> unused).astype(dtype) * 2.0**-used


def _gaussian(shape: Shape, dtype: DType, device: str) -> Tensor:
    return _box_muller(_unit(shape, dtype, device), _unit(shape, dtype, device))


@native(MANY_PASSES, pointwise=True)
def _box_muller(first: Tensor, second: Tensor) -> Tensor:
    return sqrt(log1p(-first) * -2) * cos(second * math.tau)


def _layout(
    operation: str, size: Any, dtype: Any, options: Options, *parameters: TensorLike
) -> tuple[Shape, DType, str]:
    """The shape, dtype and device of a draw. Parameters that are tensors give the defaults."""
    given = [x for x in parameters if not isinstance(x, SCALARS)]
    tensors = promote(*given, floating=True) if given else []
    usual = (tensors[0].dtype, tensors[0].device) if tensors else (FLOAT32, "cpu")
    dtype, device = dtype_and_device(operation, dtype, options, *usual)
    if dtype.kind != "f":
        raise TypeError(f"{operation}: the dtype must be float32 or float64, got {dtype}. For integers use randint")
    shapes = [x.shape for x in tensors]
    shape = np.broadcast_shapes(*shapes) if size is None else as_shape(size, operation)
    if not all(fits(own, shape) for own in shapes):
        raise ValueError(f"{operation}: parameters of shapes {shapes} do not broadcast to size {shape}")
    return shape, dtype, device


def rand(*shape: ShapeLike, dtype: Any = None, **options: Unpack[Options]) -> Tensor:
    """Uniform values in [0, 1), as `rand(2, 3)` or `rand((2, 3))`."""
    return finished(_unit(*_layout("rand", unpacked(shape), dtype, options)), options)


def randn(*shape: ShapeLike, dtype: Any = None, **options: Unpack[Options]) -> Tensor:
    """Standard normal values, as `randn(2, 3)` or `randn((2, 3))`."""
    return finished(_gaussian(*_layout("randn", unpacked(shape), dtype, options)), options)


@composite
def uniform(
    low: TensorLike = 0,
    high: TensorLike = 1,
    size: ShapeLike | None = None,
    dtype: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform values between `low` and `high`. Gradients flow to both."""
    shape, dtype, device = _layout("uniform", size, dtype, options, low, high)
    low, high, unit = promote(low, high, _unit(shape, dtype, device))
    return finished(astype(low + unit * (high - low), dtype), options)


@composite
def normal(
    loc: TensorLike = 0,
    scale: TensorLike = 1,
    size: ShapeLike | None = None,
    dtype: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal values with mean `loc` and standard deviation `scale`. Gradients flow to both."""
    if isinstance(scale, int | float) and scale < 0:
        raise ValueError(f"normal: the scale is a standard deviation and cannot be negative, got {scale}")
    shape, dtype, device = _layout("normal", size, dtype, options, loc, scale)
    return finished(astype(_gaussian(shape, dtype, device) * scale + loc, dtype), options)


def bernoulli(p: TensorLike, size: ShapeLike | None = None, *, device: str | None = None) -> Tensor:
    """Bools that are True with probability `p`, to 24 bits. Dropout's mask is `bernoulli(1 - p, x.shape)`."""
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise ValueError(f"bernoulli: the probability must be from 0 to 1, got {p}")
    shape, _, device = _layout("bernoulli", size, None, {"device": device}, p)
    chance = promote(p, floating=True)[0] if isinstance(p, SCALARS) else clip(detach(as_tensor(p)), 0, 1)
    return (bits(shape, device) >> 8) < asarray(chance * 2.0**24, UINT32, device=device)


def randint(
    low: int | Tensor,
    high: int | Tensor | None = None,
    size: ShapeLike | None = None,
    dtype: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform integers from `low` up to but without `high`, or from 0 up to `low`. They are int64 by default."""
    low, high = (0, low) if high is None else (low, high)
    dtype, device = dtype_and_device("randint", dtype, options, INT64)
    limits = np.iinfo(dtype if dtype.kind in "iu" else INT64)
    least, most = max(limits.min, -(2**63)), min(limits.max, 2**63 - 1)
    needs = f"randint: needs low < high, at most 2**48 apart and within {dtype}"
    span: Any
    if current_mode().trace is not None and (isinstance(low, Tensor) or isinstance(high, Tensor)):
        low, high = (_bound(x, device) for x in (low, high))
        valid = (least <= low) & (low < high) & (high - 1 <= most) & (high - low <= 2**48) & (high - low > 0)
        _require(valid, f"{needs}. The number of bounds at fault,")
        span = astype(maximum(high - low, 1), UINT64)
    else:
        low, high = as_integers((low, high), "randint")
        span = high - low
        if not (least <= low < high <= most + 1 and span <= 2**48):
            raise ValueError(f"{needs}, got {low} and {high}")
    words = wide_bits(() if size is None else as_shape(size, "randint"), device)
    return finished(_within(words, low, span, dtype), options)


@_integer_formula
def _within(words: Tensor, low: int | Tensor, span: int | Tensor, dtype: DType) -> Tensor:
    return ((words % span).astype(INT64) + low).astype(dtype)


def _bound(value: int | Tensor, device: str) -> Tensor:
    bound = asarray(value, device=device)
    if bound.shape or bound.dtype.kind not in "iu":
        raise TypeError(f"randint: a bound must be one integer, got {bound.dtype} of shape {bound.shape}")
    return astype(bound, INT64)


def _population(items: TensorLike, operation: str, device: str | None) -> Tensor:
    if isinstance(items, int | np.integer):
        return iota(as_shape(items, operation)[0], dtype_and_device(operation, None, {"device": device})[1])
    rows = asarray(items, device=device)
    as_axis(0, rows.ndim, operation)
    return rows


def permutation(x: TensorLike, *, device: str | None = None) -> Tensor:
    """The rows of x, or the integers below x, in random order."""
    rows = _population(x, "permutation", device)
    order = argsort(wide_bits((len(rows),), rows.device))
    return order if isinstance(x, int | np.integer) else take(rows, order, 0)


def _gumbel(shape: Shape, device: str) -> Tensor:
    return -log(-log(_unit(shape, FLOAT64, device) + 2.0**-1022))


def categorical(logits: TensorLike, axis: int = -1) -> Tensor:
    """One position along an axis, drawn with probabilities softmax(logits)."""
    logits = as_float(detach(logits))
    axis = as_axis(axis, logits.ndim, "categorical")
    _require(
        isfinite(logits.max(axis)), "categorical: each row needs a finite largest logit. The number that lack one,"
    )
    return argmax(logits + _gumbel(logits.shape, logits.device), axis)


def _require(conditions: Tensor, what: str) -> None:
    """Raise unless all hold, eagerly or when compiled code runs."""
    apply(CHECK_RANGE, (~conditions).sum(), low=0, high=1, what=what)


def choice(
    a: TensorLike,
    size: ShapeLike | None = None,
    replace: bool = True,
    p: "TensorLike | None" = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Random rows of `a`, or integers below it: all equally likely, or in proportion to the weights `p`."""
    rows, shape = _population(a, "choice", device), () if size is None else as_shape(size, "choice")
    total, count, device = len(rows), math.prod(shape), rows.device
    if not total or (count > total and not replace):
        raise ValueError(f"choice: cannot draw {count} from {total} items with replace={replace}. Give more items")
    if p is None:
        drawn = randint(total, size=shape, device=device) if replace else permutation(total, device=device)[:count]
        return take(rows, with_shape(drawn, shape), 0)
    weights = detach(asarray(p, FLOAT64, device=device))
    if weights.shape != (total,):
        raise ValueError(f"choice: p has shape {weights.shape}, but there are {total} items. Give one weight for each")
    enough = (weights > 0).sum() >= (1 if replace else count)
    what = "choice: weights must be finite, not negative, and positive for enough items. The number at fault,"
    _require((weights >= 0) & isfinite(weights) & enough, what)
    if replace:
        bounds = cumsum(weights)
        return take(rows, searchsorted(bounds / bounds[-1], _unit(shape, FLOAT64, device), "right"), 0)
    order = argsort(log(weights) + _gumbel((total,), device), descending=True)
    return take(rows, with_shape(order[:count], shape), 0)
