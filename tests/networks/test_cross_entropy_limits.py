"""Cross-entropy where almost nothing is lost, and where nothing is labelled."""

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F

both_ways = pytest.mark.parametrize("wrap", [lambda function: function, td.jit], ids=["eager", "jit"])


@both_ways
@pytest.mark.parametrize("rows", [1, 200])  # Eager mode turns to native code for the larger.
@pytest.mark.parametrize("soft", [False, True])
def test_a_confident_answer_keeps_its_small_loss(wrap, rows, soft):
    loss = wrap(F.cross_entropy)
    target = td.Tensor(np.tile(np.float32([1, 0]), (rows, 1)) if soft else np.zeros(rows, int))
    for margin in (0, 20, 80, -80):
        found = loss(td.Tensor(np.tile(np.float32([margin, 0]), (rows, 1))), target)
        np.testing.assert_allclose(found.item(), np.logaddexp(0, -margin), rtol=1e-5)


def test_tied_logits_have_the_right_derivatives():
    assert td.gradcheck(lambda x: F.cross_entropy(x, [0, 2]), np.array([[1.0, 1, 0], [2, 2, 2]]))


@both_ways
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize(("labels", "weight"), [([-100, -100], None), ([-100, 0], [0.0, 1.0])])
def test_a_batch_in_which_nothing_counts_costs_nothing(wrap, loss, labels, weight):
    value, gradient = wrap(td.value_and_grad(lambda x: loss(x, labels, weight)))(td.randn(2, 2))
    assert (value.item(), gradient.tolist()) == (0, [[0, 0], [0, 0]])


@both_ways
def test_a_mean_loss_that_fits_does_not_overflow_in_its_sum(wrap):
    assert wrap(F.l1_loss)(td.full((4,), 3e38), td.zeros(4)).item() == pytest.approx(3e38)
