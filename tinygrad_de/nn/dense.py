"""Layers on vectors: dense, with any pattern of links and sharing, or looked up by id."""

from typing import Any, Self

import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.nn import functional as F
from tinygrad_de.nn.functional.arguments import per_axis
from tinygrad_de.nn.init import uniform_parameter
from tinygrad_de.nn.module import Module, Parameter

__all__ = ["Bilinear", "Embedding", "Linear", "LinearTranspose", "SharedLinear", "UnitBias"]


class Linear(Module):
    """x Wᵀ + b on the last axis. The weight is (out_features, in_features).

    >>> Linear(3, 2)(np.zeros((5, 3), "float32")).shape
    (5, 2)
    """

    _weight_order = 1

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = as_count(type(self).__name__, "in_features", in_features, 0)
        self.out_features = as_count(type(self).__name__, "out_features", out_features, 0)
        self.weight = uniform_parameter((self.out_features, self.in_features)[:: self._weight_order], in_features)
        self.bias = uniform_parameter((self.out_features,), in_features) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class LinearTranspose(Linear):
    """x W + b. The weight is (in_features, out_features), so it can be tied to the `Linear` that this layer undoes.

    >>> encoder, decoder = Linear(8, 2), LinearTranspose(2, 8)
    >>> decoder.weight = encoder.weight
    """

    _weight_order = -1

    def forward(self, x: TensorLike) -> Tensor:
        return F.linear_transpose(x, self.weight, self.bias)


class Bilinear(Module):
    """x1ᵀ W[o] x2 + b[o] for each output o. The weight is (out_features, in1_features, in2_features)."""

    def __init__(self, in1_features: int, in2_features: int, out_features: int, bias: bool = True) -> None:
        self.in1_features = as_count("Bilinear", "in1_features", in1_features)
        self.in2_features = as_count("Bilinear", "in2_features", in2_features)
        self.out_features = as_count("Bilinear", "out_features", out_features)
        self.weight = uniform_parameter((self.out_features, self.in1_features, self.in2_features), in1_features)
        self.bias = uniform_parameter((self.out_features,), in1_features) if bias else None

    def forward(self, x1: TensorLike, x2: TensorLike) -> Tensor:
        return F.bilinear(x1, x2, self.weight, self.bias)


class UnitBias(Module):
    """One bias for each unit of a layer, such as `UnitBias(channels, height, width)`. It starts at zero."""

    def __init__(self, *shape: Any) -> None:
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], list | tuple) else shape
        self.bias = Parameter(np.zeros(per_axis("UnitBias", "a size", sizes, len(sizes)), np.float32))

    def forward(self, x: TensorLike) -> Tensor:
        x, shape = as_tensor(x), self.bias.shape
        if x.shape[x.ndim - len(shape) :] != shape:
            raise ValueError(f"UnitBias: the input has shape {x.shape}, but must end in the bias's shape {shape}")
        return x + self.bias

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.bias.shape))


def _integers(name: str, data: Any, ndim: int) -> np.ndarray:
    array = data.numpy() if isinstance(data, Tensor) else np.asarray(data)
    if array.ndim != ndim or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"SharedLinear: {name} must be integers on {ndim} axes, got {array.dtype} of shape {array.shape}"
        )
    return array


class SharedLinear(Module):
    """A layer with any pattern of links and sharing. Its memory and time follow the links.

    `pattern` is an integer matrix (out, in): equal numbers share one weight, and -1 is no link. `weight` holds one
    value for each number that occurs, in rising order.

    >>> layer = SharedLinear([[0, 1, -1], [-1, 0, 1]], bias=False)
    >>> _ = layer.weight.assign([1.0, 10.0])
    >>> layer([1.0, 2.0, 3.0]).tolist()
    [21.0, 32.0]
    """

    _unsaved = frozenset({"links"})

    def __init__(self, pattern: TensorLike, bias: bool = True) -> None:
        matrix = _integers("the pattern", pattern, 2)
        outputs, inputs = np.nonzero(matrix != -1)
        self._connect(outputs, inputs, matrix[outputs, inputs], matrix.shape, bias)

    @classmethod
    def from_links(cls, outputs: Any, inputs: Any, numbers: Any, shape: tuple[int, int], bias: bool = True) -> Self:
        """The layer with `pattern[outputs, inputs] = numbers`, made without the matrix of that `shape`."""
        rows = [_integers("each list of links", row, 1) for row in (outputs, inputs, numbers)]
        shape_checked = per_axis("SharedLinear", "shape", shape, 2)
        if len({len(row) for row in rows}) > 1:
            raise ValueError(f"SharedLinear: the lists of links must be equally long, got {[len(row) for row in rows]}")
        for name, row, size in zip(("output", "input"), rows, shape_checked):
            if (outside := row[(row < 0) | (row >= size)]).size:
                raise IndexError(f"SharedLinear: {name} {outside[0]} is out of range for shape {shape_checked}")
        layer = cls.__new__(cls)
        layer._connect(rows[0], rows[1], rows[2], shape_checked, bias)
        return layer

    def _connect(self, outputs: Any, inputs: Any, numbers: Any, shape: tuple[int, ...], bias: bool) -> None:
        if numbers.size and numbers.min() < 0:
            raise ValueError(
                f"SharedLinear: got the weight number {numbers.min()}. Count from 0; -1 in a pattern is no link"
            )
        distinct, ranks = np.unique(numbers, return_inverse=True)
        self.out_features, self.in_features = shape
        fan_in = len(numbers) / max(self.out_features, 1)
        self.weight = uniform_parameter(distinct.shape, fan_in)
        self.bias = uniform_parameter((self.out_features,), fan_in) if bias else None
        self.links = Tensor(np.stack([row.astype(np.int64) for row in (outputs, inputs, ranks)]))

    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"SharedLinear: the input has shape {x.shape}, but must end in {self.in_features} features"
            )
        return F.shared_linear(x, self.weight, self.links, self.out_features, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, links={self.links.shape[1]}, weights={self.weight.size}"


class Embedding(Module):
    """A table of vectors, looked up by integer id. Row `padding_idx` starts at zero and gets no gradient."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings = as_count("Embedding", "num_embeddings", num_embeddings)
        self.embedding_dim = as_count("Embedding", "embedding_dim", embedding_dim)
        self.padding_idx = padding_idx
        table = random.normal(0, 1, (self.num_embeddings, self.embedding_dim))
        if padding_idx is not None:
            table[padding_idx] = 0
        self.weight = Parameter(table)

    @classmethod
    def from_pretrained(cls, embeddings: TensorLike, freeze: bool = True, padding_idx: int | None = None) -> Self:
        """A layer with a copy of the given table."""
        weight = Parameter(embeddings, requires_grad=not freeze)
        if weight.ndim != 2:
            raise ValueError(f"Embedding: the table has shape {weight.shape}, but must be a matrix")
        layer = cls(weight.shape[0], weight.shape[1], padding_idx)
        layer.weight = weight
        return layer

    def forward(self, x: TensorLike) -> Tensor:
        return F.embedding(x, self.weight, self.padding_idx)
