"""The six small networks.

>>> step, batch = ready_step("net2")
>>> step(*batch).shape
()
"""

import itertools

from benchmarks.cases import Case, layer
from benchmarks.libraries import ours

RELU, TANH, FLATTEN = layer("ReLU"), layer("Tanh"), layer("Flatten")


def mlp(*sizes, between=(RELU,)):
    layers = [part for pair in itertools.pairwise(sizes) for part in (layer("Linear", *pair), *between)]
    return tuple(layers[: -len(between)])


NET2 = (layer("Linear", 256, 12), layer("Sigmoid"), layer("Linear", 12, 10), layer("Sigmoid"))
NET5 = (  # The layers of td.models.lecun_net(5).
    *(layer("Conv2d", 1, 2, 3, stride=2, padding=1, padding_value=-1, bias=False), layer("UnitBias", 2, 8, 8), TANH),
    *(layer("Conv2d", 2, 4, 5, bias=False), layer("UnitBias", 4, 4, 4), TANH),
    *(FLATTEN, layer("Linear", 64, 10)),
)
LOCAL = (
    *(layer("LocallyConnected2d", 1, 8, 28, 5, stride=2), RELU),
    *(layer("LocallyConnected2d", 8, 16, 12, 3), RELU),
    *(FLATTEN, layer("Linear", 1600, 10)),
)
MLP = mlp(784, 512, 256, 10, between=(RELU, layer("Dropout", 0.2)))
LENET = (
    *(layer("Conv2d", 1, 6, 5, padding=2), RELU, layer("MaxPool2d", 2)),
    *(layer("Conv2d", 6, 16, 5), RELU, layer("MaxPool2d", 2)),
    *(FLATTEN, *mlp(400, 120, 84, 10)),
)
LSTM = (layer("LastLSTM", 8, 64), layer("Linear", 64, 1))

WORKLOADS = {
    case.name: case
    for case in (
        Case("net2", NET2, (1, 256), loss="summed_squared", optimizer="SGD"),
        Case("net5", NET5, (32, 1, 16, 16), optimizer="SGD"),
        Case("local", LOCAL, (64, 1, 28, 28)),
        Case("mlp", MLP, (128, 784)),
        Case("lenet", LENET, (64, 1, 28, 28)),
        Case("lstm", LSTM, (32, 50, 8), outputs=1, loss="mean_squared"),
    )
}


def ready_step(case, *, jit=True, device="cpu"):
    """Our step function for a `Case` or a workload's name, and one batch to call it with."""
    (runner,) = ours.runners(WORKLOADS[case] if isinstance(case, str) else case, device, jit)
    return runner.step, runner.batches[0]
