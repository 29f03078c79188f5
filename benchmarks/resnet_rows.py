"""ResNet-18 on 224 x 224 images: inference, and a training step of the whole network.

The weights are random, which takes the same time as trained ones and needs no download.
"""

import functools

import numpy as np

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from benchmarks.cases import training_step
from benchmarks.libraries import ours
from benchmarks.timing import COMPILED, EAGER, GRAPHED, JIT, TORCH, Row
from examples.resnet18 import ResNet18, pytorch_forward
from tinygrad_de import optim

SGD = {"lr": 0.001, "momentum": 0.9}


def _model():
    td.manual_seed(0)
    return ResNet18()


def _batch(size):
    generator = np.random.default_rng(0)
    return generator.standard_normal((size, 3, 224, 224), np.float32), generator.integers(1000, size=size)


def _training_step(forward, optimizer, functional):
    return training_step(lambda x, y: functional.cross_entropy(forward(x), y), optimizer)


def _our_runners(size, training, device, jit):
    model = _model().to(device).train(training)
    step = _training_step(model, optim.SGD(model.parameters(), **SGD), F) if training else lambda x, y: model(x)
    step = step if training else td.no_grad()(step)
    yield ours.runner(td.jit(step) if jit else step, [tuple(td.Tensor(x, device=device) for x in _batch(size))], device)


def _pytorch_step(training, convert, prepare):
    """The step, the tensors that it reads and changes, and its optimizer."""
    import torch

    model = _model()
    weights = {name: convert(tensor.numpy()) for name, tensor in model.state_dict().items()}
    if not training:
        return torch.inference_mode()(prepare(lambda x, y: pytorch_forward(weights, x))), [], None
    parameters = [weights[name].requires_grad_() for name, _ in model.named_parameters()]
    optimizer = torch.optim.SGD(parameters, fused=True, **SGD)
    forward = prepare(lambda x: pytorch_forward(weights, x, training=True))
    return _training_step(forward, optimizer, torch.nn.functional), list(weights.values()), optimizer


def _pytorch_runners(size, training, device, compiled=False, graphed=False):
    import torch

    from benchmarks.libraries import pytorch

    def convert(array, channels_last):
        tensor = torch.from_numpy(array).to(device)
        return tensor.contiguous(memory_format=torch.channels_last) if channels_last and array.ndim == 4 else tensor

    threads, prepare = pytorch.thread_counts(device)[-1], pytorch.compile_afresh if compiled else lambda x: x
    for channels_last in (True,) if compiled else (False, True):
        in_layout = functools.partial(convert, channels_last=channels_last)
        step, weights, optimizer = _pytorch_step(training, in_layout, prepare)
        batch = tuple(map(in_layout, _batch(size)))
        step = pytorch.as_graph(step, batch, weights, optimizer) if graphed else step
        yield pytorch.runner(step, [batch], device, threads, ", channels last" * channels_last)


def rows(device):
    on_gpu = device != "cpu"
    for size, training in ((1, False), (8, False), (8, True)):
        contenders = {
            EAGER: functools.partial(_our_runners, size, training, device, jit=False),
            JIT: functools.partial(_our_runners, size, training, device, jit=True),
            TORCH: functools.partial(_pytorch_runners, size, training, device),
            COMPILED: functools.partial(_pytorch_runners, size, training, device, compiled=True, graphed=on_gpu),
        }
        if on_gpu:
            contenders[GRAPHED] = functools.partial(_pytorch_runners, size, training, device, graphed=True)
        yield Row(
            f"resnet18 {'train' if training else 'infer'} batch {size}",
            "resnet18",
            contenders,
            counts_products=not on_gpu,
        )
