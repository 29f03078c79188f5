"""Each family of layers and tasks, at a small size and at ten times the batch. Most sizes are awkward on purpose."""

from dataclasses import replace

from benchmarks.cases import Case, layer
from benchmarks.workloads import FLATTEN, LENET, NET5, RELU, TANH, WORKLOADS, mlp


def _head(features):
    return FLATTEN, layer("Linear", features, 10)


def _convolution(rank, *args, **options):
    return layer(f"Conv{rank}d", *args, **options)


_NORM, _GELU = layer("LayerNorm", 96), layer("GELU")
_SMOOTH_MLP = mlp(64, 100, 100, 10, between=(TANH,))
_SMALL = [
    Case("dense", mlp(123, 77, 45, 10), (37, 123)),
    Case(
        "conv2d",
        (_convolution(2, 3, 21, 3), RELU, _convolution(2, 21, 21, 3, stride=2), RELU, *_head(525)),
        (37, 3, 13, 13),
    ),
    Case(
        "conv1d",
        (_convolution(1, 5, 21, 7), RELU, _convolution(1, 21, 13, 5, stride=2), RELU, *_head(585)),
        (13, 5, 100),
    ),
    Case(
        "conv3d",
        (_convolution(3, 2, 7, 3), RELU, _convolution(3, 7, 9, 3, stride=2), RELU, *_head(243)),
        (7, 2, 9, 9, 9),
    ),
    Case("local2d", (layer("LocallyConnected2d", 3, 21, 13, 3, stride=2), RELU, *_head(756)), (37, 3, 13, 13)),
    Case(
        "pooling",
        (_convolution(2, 3, 11, 1), layer("MaxPool2d", 3), TANH, layer("AvgPool2d", 2), *_head(176)),
        (9, 3, 24, 24),
    ),
    Case(
        "batch norm",
        (_convolution(2, 3, 21, 1, bias=False), layer("BatchNorm2d", 21), RELU, *_head(2541)),
        (19, 3, 11, 11),
    ),
    Case("group norm", (_convolution(2, 3, 21, 1), layer("GroupNorm", 3, 21), RELU, *_head(2541)), (19, 3, 11, 11)),
    Case("layer norm", mlp(50, 96, 96, 10, between=(_NORM, _GELU)), (37, 50)),
    Case("attention", (layer("LayerNorm", 48), layer("SelfAttention", 48, 4), *_head(25 * 48)), (7, 25, 48)),
    Case("embedding", (layer("Embedding", 5000, 32), *_head(20 * 32)), (37, 20), vocabulary=5000),
    Case("gru", (layer("LastGRU", 11, 43), layer("Linear", 43, 10)), (13, 30, 11)),
    Case("float64", NET5, (37, 1, 16, 16), dtype="float64"),
    Case("per-sample gradients", NET5, (19, 1, 16, 16), task="per_sample"),
    Case("Hessian-vector product", _SMOOTH_MLP, (37, 64), task="hvp"),
]

SWEEP = [
    *[
        sized
        for case in _SMALL
        for sized in (case, replace(case, name=f"{case.name} x10", shape=(10 * case.shape[0], *case.shape[1:])))
    ],
    Case("inference", mlp(64, 100, 10), (1, 64), task="infer"),
    Case("inference x10", mlp(200, 330, 10), (1, 200), task="infer"),  # The batch stays 1, so the weights grow.
    Case("inference lenet", LENET, (1, 1, 28, 28), task="infer"),
    *[replace(WORKLOADS[name], name=f"{name} from NumPy", numpy_inputs=True) for name in ("net2", "net5")],
]
