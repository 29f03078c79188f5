"""Work on large NumPy arrays that compiled code does sooner. `native` puts its own functions here."""

import operator
from types import SimpleNamespace

import numpy as np

from tinygrad_de.backends import Array

ONE_PASS = 1 << 17
"""From this many elements on, a second core repays the call of native code for one cheap pass."""
SLOW_PASS = ONE_PASS // 4
"""The same for a pass that NumPy makes without vectors, such as a transposing copy."""


def product_by_numpy(a: Array, b: Array, bias: Array | None = None) -> Array:
    """a @ b + bias, for two matrices or two stacks of them with the same one or two leading axes, and one row."""
    result = a * b if a.shape[-1] == 1 else a @ b
    return result if bias is None else np.add(result, bias, result)


ON_LARGE = SimpleNamespace(product=product_by_numpy, add=operator.add, reshape=np.reshape, rule=lambda op, rule: rule)
