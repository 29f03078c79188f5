"""Comparison with PyTorch in float64: values, and gradients under a random cotangent."""

import numpy as np
import torch

import tinygrad_de as td
from tinygrad_de.programs.trees import flatten

torch.set_num_threads(1)


def close(found, expected, tolerance=1e-9):
    found, expected = (x.detach().numpy() if hasattr(x, "detach") else np.asarray(x) for x in (found, expected))
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def choose(rng, *options):
    return options[rng.integers(len(options))]


def sizes(rng, rank, low, high):
    """`rank` integers from `low` to `high`, both included."""
    return tuple(rng.integers(low, high + 1, rank).tolist())


def compare(ours, theirs, *arrays, device="cpu", parameters=()):
    """Every floating array is an input whose gradient is compared, as are the pairs in `parameters`."""
    mine = [td.Tensor(x, device=device, requires_grad=x.dtype.kind == "f") for x in arrays]
    other = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    found, expected = flatten(ours(*mine))[0], flatten(theirs(*other))[0]
    assert len(found) == len(expected)
    rng, totals = np.random.default_rng(0), [0, 0]
    for a, b in zip(found, expected):
        close(a, b)
        assert a.device == device
        if a.dtype.kind != "f":
            continue
        cotangent = rng.normal(size=a.shape)
        totals[0] += (a * td.Tensor(cotangent, device=device)).sum()
        totals[1] += (b * torch.tensor(cotangent)).sum()
    for total in totals:
        total.backward()
    for a, b in [*zip(mine, other), *parameters]:
        if b.grad is not None:
            close(a.grad, b.grad)


def compare_layers(ours, theirs, *arrays, device="cpu", call=lambda layer, *inputs: layer(*inputs)):
    """The layers must also have the same parameter names, in one order, and end in the same state."""
    theirs.double()
    for parameter in theirs.parameters():
        parameter.data.copy_(_random(parameter.shape))
    ours.to(device, "float64").load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    pairs = zip(ours.parameters(), theirs.parameters())
    compare(lambda *xs: call(ours, *xs), lambda *xs: call(theirs, *xs), *arrays, device=device, parameters=pairs)
    for name, value in theirs.state_dict().items():
        close(ours.state_dict()[name], value)


def _random(shape):
    return torch.from_numpy(td.randn(tuple(shape), dtype="float64").numpy()) / 2


def check_transforms(function, *arrays):
    """Values, gradients and second derivatives are the same under `jit`, and the last match finite differences."""
    rng = np.random.default_rng(0)
    directions = [rng.normal(size=x.shape) if x.dtype.kind == "f" else None for x in arrays]
    floating = tuple(position for position, x in enumerate(directions) if x is not None)

    def total(*inputs):
        return sum(td.sin(y).sum() for y in flatten(function(*inputs))[0] if y.dtype.kind == "f")

    def slope(*inputs):
        value, gradients = td.value_and_grad(total, floating)(*inputs)
        return sum((g * td.Tensor(directions[i])).sum() for g, i in zip(gradients, floating)), value

    def everything(*inputs):
        return td.value_and_grad(slope, floating, has_aux=True)(*inputs)

    def slope_at(step):
        return slope(*[td.Tensor(x if d is None else x + step * d) for x, d in zip(arrays, directions)])[0].item()

    eager = everything(*map(td.Tensor, arrays))
    for found, expected in zip(flatten(td.jit(everything)(*map(td.Tensor, arrays)))[0], flatten(eager)[0]):
        close(found, expected)
    curvature = sum((g.numpy() * directions[i]).sum() for g, i in zip(eager[1], floating))
    close(curvature, (slope_at(1e-6) - slope_at(-1e-6)) / 2e-6, 1e-5)


def both(name, *args, **options):
    """Our layer and PyTorch's."""
    return [getattr(library, name)(*args, **options) for library in (td.nn, torch.nn)]


def compare_functions(name, *arrays, device="cpu", arguments=(), **options):
    ours, theirs = (getattr(library.nn.functional, name) for library in (td, torch))
    calls = [lambda *xs, function=function: function(*xs, *arguments, **options) for function in (ours, theirs)]
    compare(*calls, *arrays, device=device)
