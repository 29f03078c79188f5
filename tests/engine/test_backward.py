import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import tinygrad_de as td


def test_gradients_accumulate_until_they_are_cleared(device):
    x = td.Tensor([1.0, 2.0], device=device, requires_grad=True)
    (x * x).backward([1, 10])
    first = x.grad
    x.sum().backward()
    assert (first.tolist(), x.grad.tolist()) == ([2, 40], [3, 41])
    x.grad = None
    assert x.grad is None


def test_two_leaves_never_share_a_gradient():
    a, b = td.ones(2, requires_grad=True), td.ones(2, requires_grad=True)
    (a + b).sum().backward()
    a.sum().backward()
    a.grad[0] = 7
    assert b.grad.tolist() == [1, 1]


def test_detach_no_grad_and_freezing_each_stop_a_gradient():
    x, frozen = td.Tensor(3.0, requires_grad=True), td.Tensor(2.0, requires_grad=True)
    frozen.requires_grad = False
    with td.no_grad():
        constant = x * 2
    (x * x.detach() * constant * frozen).backward()
    assert x.grad.item() == 36 and frozen.grad is None


def test_no_grad_ends_with_an_error_and_stays_in_its_thread():
    x, seen = td.ones(1, requires_grad=True), []
    with pytest.raises(KeyError), td.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [True] and (x * 2).requires_grad


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: (x * 2).backward(), ValueError, r"shape \(2,\), not one element"),
        (lambda x: (x * 2).backward([1, 2, 3]), ValueError, r"the gradient has shape \(3,\)"),
        (lambda x: (x > 0).sum().backward(), RuntimeError, "requires_grad=True"),
        (lambda x: setattr(x * 2, "requires_grad", False), ValueError, "detach"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_gradient(call, error, message):
    x = td.ones(2, requires_grad=True)
    with pytest.raises(error, match=message):
        call(x)
    assert x.grad is None


def test_a_backward_that_fails_half_way_changes_no_gradient():
    a, b = td.ones((2, 2), requires_grad=True), td.ones(1, requires_grad=True)
    with pytest.raises(td.linalg.LinAlgError):
        (td.linalg.slogdet(a).logabsdet + b).backward()
    assert a.grad is None and b.grad is None


def test_a_graph_with_exponentially_many_paths_is_swept_once():
    x = y = td.Tensor(1.0, requires_grad=True)
    for _ in range(100):
        y = y + y
    y.backward()
    assert x.grad.item() == 2.0**100


def test_backward_frees_activations_without_the_cycle_collector():
    x = td.ones(100_000, requires_grad=True)
    td.tanh(td.sin(td.exp(x))[::2]).sum().backward()  # The code that this compiles is kept.
    x.grad = None
    gc.disable()
    tracemalloc.start()
    try:
        loss = td.tanh(td.sin(td.exp(x))[::2]).sum()
        during = tracemalloc.get_traced_memory()[0]
        loss.backward()
        x.grad = None
        after, alive = tracemalloc.get_traced_memory()[0], weakref.ref(loss)
        del loss
    finally:
        tracemalloc.stop()
        gc.enable()
    assert after < during / 20 and alive() is None


def test_derivatives_of_any_order():
    function = td.sin
    for order in range(1, 7):
        function = td.grad(function)
        assert function(td.Tensor(np.float64(0.3))).item() == pytest.approx(np.sin(0.3 + order * np.pi / 2))


def test_overflow_gives_no_warning_and_leaves_numpy_settings_alone():
    with np.errstate(all="raise"):
        x = td.Tensor([0.0, 1e30], requires_grad=True)
        (td.exp(x) / x).sum().backward()
        assert np.geterr()["over"] == "raise"


@pytest.mark.parametrize("decorator", [td.no_grad, td.no_grad()])
def test_no_grad_decorates_with_or_without_brackets(decorator):
    doubled, x = decorator(lambda x: 2 * x), td.Tensor(1.0, requires_grad=True)
    assert [doubled(x).requires_grad, doubled(x).requires_grad, (2 * x).requires_grad] == [False, False, True]


def test_the_gradient_of_a_whole_slice_is_not_added_to_in_place():
    x, other = td.zeros(3, requires_grad=True), td.zeros(3, requires_grad=True)
    first, seed = x[:1], td.Tensor([1.0, 2.0, 4.0])
    (first + (x[::-1] + other)).backward(seed)
    assert (x.grad.tolist(), other.grad.tolist(), seed.tolist()) == ([11, 2, 1], [1, 2, 4], [1, 2, 4])
