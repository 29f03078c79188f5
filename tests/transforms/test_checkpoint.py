import tracemalloc

import pytest

import tinygrad_de as td
from tests.transforms.support import assert_close, normal, tensors
from tinygrad_de import nn
from tinygrad_de.compiler.cpu import arenas


def test_gradients_buffers_and_random_numbers_are_unchanged(mode, device):
    def train(wrap):
        td.manual_seed(0)
        block = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Tanh()).to(device)
        x = td.randn((6, 3), device=device, requires_grad=True)
        wrap(block)(x)
        return x.grad, [p.grad for p in block.parameters()], dict(block.state_dict()), td.rand(2)

    def backward(f):
        return lambda x: (f(x) ** 2).sum().backward()

    assert_close(train(lambda block: mode(backward(td.checkpoint(block)))), train(backward), 1e-4)


USES = {
    "hessian": lambda f: td.hessian(lambda x, w: f(x, w).sum(), 1),
    "grad of vmap": lambda f: td.grad(lambda x, w: td.vmap(f, (0, None))(x, w).sum(), (0, 1)),
    "grad of scan": lambda f: td.grad(lambda xs, w: td.scan(lambda h, x: (f(h + x, w), None), w[0], xs)[0].sum(), 1),
}


@pytest.mark.parametrize("use", USES)
def test_it_nests_with_other_transforms(use, mode):
    def f(x, w):
        return td.scan(lambda h, _: (td.tanh(h @ w), None), x, length=2)[0]

    arguments = tensors((normal(3, 2), normal(2, 2)))
    assert_close(mode(USES[use](td.checkpoint(f)))(*arguments), USES[use](f)(*arguments))


def test_inner_values_are_not_kept(device):
    def chain(x):
        for _ in range(20):
            x = td.sin(x) + td.rand((), device=device)
        return x

    x = td.ones(50_000, device=device, requires_grad=True)
    tracemalloc.start()
    y = td.checkpoint(chain)(x)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert y.requires_grad
    assert kept < 8 * 4 * x.size


def test_backward_uses_the_values_of_the_forward_pass():
    w = td.Tensor(3.0, requires_grad=True)
    y = td.checkpoint(lambda: w * w)()
    w.assign(100.0)
    y.backward()
    assert w.grad.item() == 6


def test_a_compiled_step_needs_less_memory():
    def peak(wrap):
        def block(x):
            for _ in range(6):
                x = td.tanh(x @ w)
            return x

        @td.jit
        def step(x):
            for _ in range(6):
                x = wrap(block)(x)
            x.sum().backward()

        w, x = td.ones((16, 16), requires_grad=True), td.ones((30_000, 16))
        arenas.IDLE.clear()  # Or the step would borrow an earlier program's memory, unseen.
        tracemalloc.start()
        step(x)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(td.checkpoint) < 0.6 * peak(lambda f: f)
