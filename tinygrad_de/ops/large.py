"""Work on large NumPy arrays that compiled code does sooner. `native` puts its own functions here."""

import operator
from types import SimpleNamespace

import numpy as np

from tinygrad_de.backends import Array
from tinygrad_de.ops.primitive import Shape

ONE_PASS = 1 << 17
"""From this many elements on, a second core repays the call of native code for one cheap pass."""
SLOW_PASS = ONE_PASS // 4
"""The same for a pass that NumPy makes without vectors, such as a transposing copy."""


def product_by_numpy(a: Array, b: Array, bias: Array | None = None) -> Array:
    """a @ b + bias, for two matrices or two stacks of them with the same one or two leading axes, and one row."""
    result = a * b if a.shape[-1] == 1 else a @ b
    return result if bias is None else np.add(result, bias, result)


def copy_by_numpy(target: Array, source: Array, adding: bool) -> None:
    if adding:
        target += source
    else:
        target[...] = source


ON_LARGE = SimpleNamespace(product=product_by_numpy, add=operator.add, copy=copy_by_numpy, rule=lambda op, rule: rule)


def copy_to_part(x: Array, key: tuple[slice, ...], source: Array, adding: bool = False) -> None:
    """x[key] = source, or +=, on any device. The source has the shape of that part, or ()."""
    part = x[(*key, ...)]
    (ON_LARGE.copy if part.size >= SLOW_PASS and type(part) is np.ndarray else copy_by_numpy)(part, source, adding)


def without_gaps(x: np.ndarray) -> np.ndarray:
    """A copy whose axes lie in the same order."""
    result = np.empty_like(x)
    copy_to_part(result, (), x)
    return result


def reshaped(x: Array, shape: Shape) -> Array:
    """x.reshape(shape), which transposes if the elements lie in another order."""
    if x.size < SLOW_PASS or type(x) is not np.ndarray:
        return x.reshape(shape)
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        result = np.empty(shape, x.dtype)
    copy_to_part(result.reshape(x.shape), (), x)
    return result
