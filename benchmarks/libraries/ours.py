"""tinygrad_de, as a user would write it. The same code runs eagerly and under `jit`."""

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from benchmarks.cases import LEARNING_RATES, training_step
from benchmarks.timing import Runner
from tinygrad_de import nn, optim
from tinygrad_de.programs.trees import flatten


class LastLSTM(nn.Module):
    """The last state of an LSTM whose cell is written by hand over `scan`."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.from_input, self.from_state = nn.Linear(inputs, 4 * hidden), nn.Linear(hidden, 4 * hidden)

    def cell(self, state, x):
        h, c = state
        i, f, g, o = td.split(self.from_input(x) + self.from_state(h), 4, axis=1)
        c = td.sigmoid(f) * c + td.sigmoid(i) * td.tanh(g)
        return (td.sigmoid(o) * td.tanh(c), c), None

    def forward(self, x):
        weight = self.from_state.weight
        start = td.zeros((len(x), weight.shape[1]), dtype=weight.dtype, device=weight.device)
        return td.scan(self.cell, (start, start), td.swapaxes(x, 0, 1))[0][0]


class LastGRU(nn.GRU):
    def __init__(self, inputs, hidden):
        super().__init__(inputs, hidden, batch_first=True)

    def forward(self, x):
        return super().forward(x)[1][0]


class SelfAttention(nn.MultiheadAttention):
    """With a residual connection."""

    def __init__(self, width, heads):
        super().__init__(width, heads, batch_first=True)

    def forward(self, x):
        return x + super().forward(x, x, x, need_weights=False)[0]


_OWN_LAYERS = {kind.__name__: kind for kind in (LastLSTM, LastGRU, SelfAttention)}


def build(case):
    """The model, with the same weights on every call."""
    td.manual_seed(0)
    layers = [(_OWN_LAYERS.get(name) or getattr(nn, name))(*args, **options) for name, args, options in case.layers]
    return nn.Sequential(*layers).to(dtype=case.dtype)


def starting_weights(case):
    """For each layer, its parameters as NumPy arrays by name. The peers start from these."""
    return [{name: parameter.numpy() for name, parameter in part.named_parameters()} for part in build(case)]


def _step_for(case, model):
    loss_of = case.loss_from(F)
    if case.task == "infer":
        model.eval()
        return td.no_grad()(lambda x, y: model(x))
    if case.task == "per_sample":
        return td.no_grad()(lambda x, y: td.per_sample_gradients(model, loss_of, x, y))
    if case.task == "hvp":
        values = {name: parameter.detach() for name, parameter in model.named_parameters()}
        gradient = td.grad(lambda values, x, y: loss_of(td.functional_call(model, values, x), y))
        return lambda x, y: td.vjp(lambda values: gradient(values, x, y), values)[1](values)
    optimizer = getattr(optim, case.optimizer)(model.parameters(), lr=LEARNING_RATES[case.optimizer])
    return training_step(lambda x, y: loss_of(model(x), y), optimizer)


def runner(step, batches, device):
    """A runner for any step of ours. Reading a result is what waits for a GPU."""
    return Runner(step, batches, td.Tensor.numpy, wait=lambda result: device == "cpu" or flatten(result)[0][0].numpy())


def runners(case, device, jit):
    step, batches = _step_for(case, build(case).to(device)), case.batches()
    if not case.numpy_inputs:
        batches = [tuple(td.Tensor(array, device=device) for array in batch) for batch in batches]
    yield runner(td.jit(step) if jit else step, batches, device)
