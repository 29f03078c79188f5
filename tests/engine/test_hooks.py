"""Looking at gradients on their way, as PyTorch's hooks do."""

import numpy as np
import pytest
import torch

import tinygrad_de as td


def hooked_step(library, wrap):
    make = torch.tensor if library is torch else td.Tensor
    layer, x, seen = library.nn.Linear(2, 2), make([[1.0, -2.0]], requires_grad=True), {}
    layer.load_state_dict({"weight": make([[1.0, 2.0], [3.0, 4.0]]), "bias": make([0.5, 0.5])})
    layer.weight.register_hook(lambda grad: grad * 10)

    def double(module, grad_input, grad_output):
        seen["sides"] = (*grad_input, *grad_output)
        return (grad_input[0] * 2,)

    layer.register_full_backward_hook(double)

    def step():
        hidden = layer(x)
        first = (hidden * hidden).sum()
        hidden.retain_grad()
        hidden.register_hook(lambda grad: grad + 1)
        hidden.register_hook(lambda grad: grad * 100).remove()
        (first + hidden.sum()).backward()
        return hidden.grad

    return [y.detach().numpy() for y in (wrap(step)(), x.grad, layer.weight.grad, *seen["sides"])]


def test_hooks_and_retained_gradients_are_pytorchs(run):
    for found, expected in zip(hooked_step(td, run), hooked_step(torch, lambda f: f), strict=True):
        np.testing.assert_allclose(found, expected)


def test_a_hook_runs_once_even_if_the_gradient_is_nan():
    x, calls = td.zeros(2, requires_grad=True), []
    x.register_hook(calls.append)
    (td.sqrt(x) * 0).sum().backward()
    assert [grad.tolist() for grad in calls] == [[0, 0]]


def test_a_hook_can_be_differentiated_through():
    def cube(x):
        y = x * 1
        y.register_hook(lambda grad: grad * x)
        return y * y / 2

    assert td.grad(cube)(3.0).item() == 9


@pytest.mark.parametrize("transform", [td.jit, td.vmap, td.checkpoint])
def test_a_hook_that_a_later_backward_pass_would_miss_is_refused(transform):
    def forward(x):
        y = x * 2
        y.register_hook(lambda grad: -grad)
        return y

    with pytest.raises(td.TraceError, match="Call backward inside"):
        transform(forward)(td.ones(2, requires_grad=True))


def test_bad_hooks_are_named():
    x = td.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"retain_grad: .*requires no gradient"):
        td.ones(2).retain_grad()
    with x.register_hook(lambda grad: grad[:1]), pytest.raises(ValueError, match=r"returned shape \(1,\)"):
        x.sum().backward()
    assert x.grad is None


def test_tree_map_names_a_mismatch():
    with pytest.raises(ValueError, match=r"tree 2.*keys"):
        td.tree.map(max, {"a": 1}, {"b": 1})
