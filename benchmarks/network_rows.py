"""Training steps of the networks in `networks.py`, with Adam."""

import functools

import numpy as np

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from benchmarks import networks
from benchmarks.cases import training_step
from benchmarks.libraries import ours
from benchmarks.timing import COMPILED, EAGER, GRAPHED, JIT, TORCH, Row
from tinygrad_de import nn, optim

RATE = 1e-4
"""Adam turns rounding errors in tiny gradients into whole steps, so the libraries agree only at a low rate."""
_OURS = networks.Library(td, nn, F, td.segment_sum, lambda f, x: td.grad(lambda x: f(x).sum())(x))


def _our_model(network):
    td.manual_seed(0)
    return network.make(_OURS)


def starting_weights(network):
    return {name: tensor.numpy() for name, tensor in _our_model(network)[0].state_dict().items()}


def our_runners(network, jit, device="cpu"):
    model, loss = _our_model(network)
    step = training_step(functools.partial(loss, model.to(device)), optim.Adam(model.parameters(), lr=RATE))
    batches = [tuple(td.Tensor(array, device=device) for array in batch) for batch in network.batches()]
    yield ours.runner(td.jit(step) if jit else step, batches, device)


def pytorch_runners(network, device, compiled=False, graphed=False):
    import torch

    from benchmarks.libraries import pytorch

    def segment_sum(rows, ids, count):
        return rows.new_zeros(count, rows.shape[1]).index_add_(0, ids, rows)

    def slope(f, x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(f(x).sum(), x, create_graph=True)[0]

    def convert(array, layout):
        tensor = torch.from_numpy(array).to(device)
        return tensor.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor

    batches, weights = list(network.batches()), starting_weights(network)
    layouts = [torch.channels_last, torch.contiguous_format] if batches[0][0].ndim == 4 else [torch.contiguous_format]
    for layout in layouts[:1] if compiled else layouts:
        model, loss = network.make(networks.Library(torch, torch.nn, torch.nn.functional, segment_sum, slope))
        model.load_state_dict({name: torch.from_numpy(np.array(array)) for name, array in weights.items()})
        loss = functools.partial(loss, model.to(device, memory_format=layout))
        optimizer = pytorch.optimizer_for("Adam", model.parameters(), graphed, lr=RATE)
        step = training_step(pytorch.compile_afresh(loss) if compiled else loss, optimizer)
        converted = [tuple(convert(array, layout) for array in batch) for batch in batches]
        if graphed:
            step = pytorch.as_graph(step, converted[0], list(model.state_dict().values()), optimizer)
        threads = pytorch.thread_counts(device)[-1]
        yield pytorch.runner(step, converted, device, threads, f", {layout}".replace("torch.", ""))


def _jax_runners(name, network, device):
    from benchmarks.libraries import jax_steps

    yield jax_steps.network_runner(name, starting_weights(network), list(network.batches()), RATE, device)


def contenders_for(name, network, device="cpu"):
    """JAX is timed on the two networks on which it is the CPU's fastest peer. It is several times slower on others."""
    on_gpu = device != "cpu"
    contenders = {
        EAGER: functools.partial(our_runners, network, False, device),
        JIT: functools.partial(our_runners, network, True, device),
        TORCH: functools.partial(pytorch_runners, network, device),
    }
    if on_gpu:
        contenders[GRAPHED] = functools.partial(pytorch_runners, network, device, graphed=True)
    if name != "pinn":  # torch.compile cannot differentiate twice.
        contenders[COMPILED] = functools.partial(pytorch_runners, network, device, compiled=True, graphed=on_gpu)
    if name in ("graph", "pinn"):
        contenders["jax"] = functools.partial(_jax_runners, name, network, device)
    return contenders


def rows(device):
    for group, table in {"real": networks.REAL, "variants": networks.VARIANTS}.items():
        for name, network in table.items():
            yield Row(name, group, contenders_for(name, network, device), counts_products=device == "cpu")
