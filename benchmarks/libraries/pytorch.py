"""PyTorch, with fused Adam and its built-in layers, for each thread count and memory layout."""

import contextlib
import functools
import itertools
import os

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.cases import LEARNING_RATES, training_step
from benchmarks.libraries.ours import starting_weights
from benchmarks.timing import Runner

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_LSTM_NAMES = {
    f"{ours}.{kind}": f"{kind}_{theirs}_l0"
    for ours, theirs in (("from_input", "ih"), ("from_state", "hh"))
    for kind in ("weight", "bias")
}

torch.backends.cudnn.allow_tf32 = False  # All libraries compute in full float32.
torch.backends.cudnn.benchmark = True


class Conv2d(nn.Conv2d):
    def __init__(self, *args, padding=0, padding_value=0, **options):
        super().__init__(*args, padding=0 if padding_value else padding, **options)
        self.border, self.value = (padding,) * 4, padding_value

    def forward(self, x):
        return super().forward(F.pad(x, self.border, value=self.value) if self.value else x)


class UnitBias(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.bias = nn.Parameter(torch.empty(shape))

    def forward(self, x):
        return x + self.bias


class LocallyConnected2d(nn.Module):
    def __init__(self, inputs, outputs, size, kernel, stride=1):
        super().__init__()
        self.kernel, self.stride, side = kernel, stride, (size - kernel) // stride + 1
        self.weight = nn.Parameter(torch.empty(side, side, outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.empty(outputs, side, side))

    def forward(self, x):
        windows = x.unfold(2, self.kernel, self.stride).unfold(3, self.kernel, self.stride)
        return torch.einsum("nchwij,hwocij->nohw", windows, self.weight) + self.bias


class LastLSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(x.transpose(0, 1))[1][0][0]


class LastGRU(nn.GRU):
    def forward(self, x):
        return super().forward(x.transpose(0, 1))[1][0]


class SelfAttention(nn.MultiheadAttention):
    def __init__(self, width, heads):
        super().__init__(width, heads, batch_first=True)

    def forward(self, x):
        return x + super().forward(x, x, x, need_weights=False)[0]


_OWN_LAYERS = {k.__name__: k for k in (Conv2d, UnitBias, LocallyConnected2d, LastLSTM, LastGRU, SelfAttention)}


def _build(case, device, layout):
    layers = [(_OWN_LAYERS.get(name) or getattr(nn, name))(*args, **options) for name, args, options in case.layers]
    model = nn.Sequential(*layers).to(getattr(torch, case.dtype))
    for part, weights in zip(model, starting_weights(case), strict=True):
        for name, array in weights.items():
            part.get_parameter(_LSTM_NAMES.get(name, name)).data.copy_(torch.from_numpy(array))
    return model.to(device) if layout is None else model.to(device, memory_format=layout)


def optimizer_for(name, parameters, graphed=False, **options):
    options |= {"capturable": True} if graphed and name == "Adam" else {}
    return getattr(torch.optim, name)(parameters, fused=True, **options)


def _optimizer(case, model, graphed=False):
    return optimizer_for(case.optimizer, model.parameters(), graphed, lr=LEARNING_RATES[case.optimizer])


def compile_afresh(function):
    """Earlier programs are forgotten: after eight for one function, PyTorch would quietly run it eagerly."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def _training_step(case, model, optimizer, prepare=lambda function: function):
    loss_of = case.loss_from(F)
    return training_step(prepare(lambda x, y: loss_of(model(x), y)), optimizer)


def _step_for(case, model, prepare=lambda function: function):
    parameters = list(model.parameters())
    if case.task == "infer":
        model.eval()
        return torch.inference_mode()(prepare(lambda x, y: model(x)))
    if case.task == "per_sample":
        values = {name: parameter.detach() for name, parameter in model.named_parameters()}

        def example_loss(values, x, y):
            return case.loss_from(F)(torch.func.functional_call(model, values, x[None]), y[None])

        return functools.partial(torch.func.vmap(torch.func.grad(example_loss), (None, 0, 0)), values)
    if case.task == "hvp":

        def product(x, y):
            gradients = torch.autograd.grad(case.loss_from(F)(model(x), y), parameters, create_graph=True)
            return torch.autograd.grad(gradients, parameters, [parameter.detach() for parameter in parameters])

        return product
    return _training_step(case, model, _optimizer(case, model), prepare)


@contextlib.contextmanager
def _settings(threads):
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)  # It would hold for the other libraries too.


def runner(step, batches, device, threads, setting=""):
    """A runner for any step of PyTorch's."""
    return Runner(
        step,
        batches,
        lambda x: x.detach().cpu().numpy(),
        f"{threads} thread{'s' * (threads > 1)}{setting}",
        lambda result: device == "cpu" or torch.cuda.synchronize(),
        functools.partial(_settings, threads),
    )


def thread_counts(device):
    return sorted({1, CORES}) if device == "cpu" else [1]


def _layouts(case):
    return [None, _CHANNELS_LAST[len(case.shape)]] if case.has_images and len(case.shape) > 3 else [None]


def _batches(case, device, layout):
    batches = [[torch.from_numpy(array).to(device) for array in batch] for batch in case.batches()]
    return [(x if layout is None else x.contiguous(memory_format=layout), y) for x, y in batches]


def _from_numpy(step):
    return lambda x, y: step(torch.from_numpy(x), torch.from_numpy(y))


def runners(case, device):
    for threads, layout in itertools.product(thread_counts(device), _layouts(case)):
        step = _step_for(case, _build(case, device, layout))
        step, batches = (
            (_from_numpy(step), case.batches()) if case.numpy_inputs else (step, _batches(case, device, layout))
        )
        yield runner(step, batches, device, threads, ", channels last" * (layout is not None))


def compiled_runners(case, device):
    """`torch.compile` of the model and its loss, in one setting, since each takes seconds to compile."""
    layout = _layouts(case)[-1]
    step = _step_for(case, _build(case, device, layout), compile_afresh)
    yield runner(step, _batches(case, device, layout), device, CORES)


def as_graph(step, batch, weights=(), optimizer=None):
    """A step as one CUDA graph. What the steps that warm it up do to `weights` and the optimizer's state is undone."""
    inputs, start = [x.clone() for x in batch], [x.detach().clone() for x in weights]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        result = step(*inputs)
    for value, first in zip(weights, start):
        value.detach().copy_(first)
    for state in optimizer.state.values() if optimizer else ():
        for value in filter(torch.is_tensor, state.values()):
            value.zero_()

    def replay(*batch, kept_alive=step):
        for place, value in zip(inputs, batch):
            place.copy_(value)
        graph.replay()
        return result

    return replay


def graph_runners(case, device, compiled=False):
    """The whole step as a CUDA graph. Of `torch.compile`'s own graphs, none would hold the optimizer."""
    for layout in _layouts(case)[-1:] if compiled else _layouts(case):
        model, batches = _build(case, device, layout), _batches(case, device, layout)
        optimizer = _optimizer(case, model, graphed=True)
        step = _training_step(case, model, optimizer, compile_afresh if compiled else lambda function: function)
        step = as_graph(step, batches[0], list(model.state_dict().values()), optimizer)
        yield runner(step, batches, device, 1, ", channels last" * (layout is not None))
