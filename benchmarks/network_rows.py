"""Training steps of the networks in `networks.py`, with Adam."""

import functools

import numpy as np

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from benchmarks import networks
from benchmarks.cases import training_step
from benchmarks.libraries import ours
from benchmarks.timing import COMPILED, EAGER, JIT, TORCH, Row
from tinygrad_de import nn, optim

RATE = 1e-4
"""Adam turns rounding errors in tiny gradients into whole steps, so the libraries agree only at a low rate."""
_OURS = networks.Library(td, nn, F, td.segment_sum, lambda f, x: td.grad(lambda x: f(x).sum())(x))


def _our_model(network):
    td.manual_seed(0)
    return network.make(_OURS)


def starting_weights(network):
    return {name: tensor.numpy() for name, tensor in _our_model(network)[0].state_dict().items()}


def our_runners(network, jit):
    model, loss = _our_model(network)
    step = training_step(functools.partial(loss, model), optim.Adam(model.parameters(), lr=RATE))
    yield ours.runner(td.jit(step) if jit else step, [tuple(map(td.Tensor, x)) for x in network.batches()], "cpu")


def pytorch_runners(network, compiled=False):
    import torch

    from benchmarks.libraries import pytorch

    def segment_sum(rows, ids, count):
        return rows.new_zeros(count, rows.shape[1]).index_add_(0, ids, rows)

    def slope(f, x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(f(x).sum(), x, create_graph=True)[0]

    def convert(array, layout):
        tensor = torch.from_numpy(array)
        return tensor.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor

    batches, weights = list(network.batches()), starting_weights(network)
    layouts = [torch.channels_last, torch.contiguous_format] if batches[0][0].ndim == 4 else [torch.contiguous_format]
    for layout in layouts[:1] if compiled else layouts:
        model, loss = network.make(networks.Library(torch, torch.nn, torch.nn.functional, segment_sum, slope))
        model.load_state_dict({name: torch.from_numpy(np.array(array)) for name, array in weights.items()})
        loss = functools.partial(loss, model.to(memory_format=layout))
        optimizer = torch.optim.Adam(model.parameters(), lr=RATE, fused=True)
        step = training_step(pytorch.compile_afresh(loss) if compiled else loss, optimizer)
        converted = [tuple(convert(array, layout) for array in batch) for batch in batches]
        yield pytorch.runner(step, converted, "cpu", pytorch.CORES, f", {layout}".replace("torch.", ""))


def _jax_runners(name, network):
    from benchmarks.libraries import jax_steps

    yield jax_steps.network_runner(name, starting_weights(network), list(network.batches()), RATE)


def contenders_for(name, network):
    """JAX is timed on the two networks on which it is the fastest peer. It is several times slower on the others."""
    contenders = {
        EAGER: functools.partial(our_runners, network, jit=False),
        JIT: functools.partial(our_runners, network, jit=True),
        TORCH: functools.partial(pytorch_runners, network),
    }
    if name != "pinn":  # torch.compile cannot differentiate twice.
        contenders[COMPILED] = functools.partial(pytorch_runners, network, compiled=True)
    if name in ("graph", "pinn"):
        contenders["jax"] = functools.partial(_jax_runners, name, network)
    return contenders


def rows(device):
    for group, table in {"real": networks.REAL, "variants": networks.VARIANTS}.items() if device == "cpu" else ():
        for name, network in table.items():
            yield Row(name, group, contenders_for(name, network), counts_products=True)
