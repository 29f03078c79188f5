import numpy as np
import pytest

import tinygrad_de as td


def values(kind, shape):
    random = np.random.default_rng(0)
    if kind == "ties":
        return random.integers(3, size=shape).astype(np.uint8)
    x = random.normal(size=shape).astype(np.float32)
    if kind == "special":
        x[random.random(shape) < 0.004] = np.nan
        x[random.random(shape) < 0.004] = np.inf
        x[0, :, 0] = np.nan
    return np.sort(x, 1) if kind == "sorted" else x


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("kind", ["distinct", "ties", "special", "sorted"])
def test_topk_of_a_long_axis_is_the_start_of_a_stable_sort(kind, largest):
    x = values(kind, (3, 1009, 2))
    order = td.argsort(x, 1, descending=largest).numpy()
    for k in (1, 5, 250):
        found = td.topk(x, k, 1, largest)
        np.testing.assert_array_equal(found.indices.numpy(), order[:, :k], strict=True)
        np.testing.assert_array_equal(found.values.numpy(), np.take_along_axis(x, order[:, :k], 1))
    for transform in (td.jit(lambda x: td.topk(x, 5, 1, largest)[1]), td.vmap(lambda x: td.topk(x, 5, 0, largest)[1])):
        np.testing.assert_array_equal(transform(td.Tensor(x)).numpy(), order[:, :5])
