"""Layers whose links are listed by index."""

from __future__ import annotations

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.creation import arange
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.indexing import checked_index
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.engine.modes import composite
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import native
from tinygrad_de.native.primitives import gather, scatter
from tinygrad_de.nn.functional.arguments import check_shape, floats
from tinygrad_de.ops.large import ONE_PASS

__all__ = ["embedding", "one_hot", "shared_linear"]


def _checked(what: str, index: TensorLike, size: int) -> Tensor:
    return checked_index(index, size, what, negative=False)


@composite
def embedding(x: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that the ids in x name. Row `padding_idx` gets no gradient.

    >>> embedding([1, 1], [[0.0, 1.0], [2.0, 3.0]])
    Tensor([[2., 3.],
            [2., 3.]])
    """
    weight = as_tensor(weight)
    if weight.ndim != 2:
        raise ValueError(f"embedding: the weight has shape {weight.shape}, but must be (num_embeddings, embedding_dim)")
    ids = _checked("embedding: id", x, len(weight))
    rows = gather(weight, ids)
    if padding_idx is None:
        return rows
    if not -len(weight) <= padding_idx < len(weight):
        raise IndexError(f"embedding: padding_idx {padding_idx} is out of range for {len(weight)} rows")
    return where((ids == padding_idx % len(weight))[..., None], rows.detach(), rows)


@composite
def one_hot(x: TensorLike, num_classes: int) -> Tensor:
    """Integer rows with a 1 at each label, of shape (*x.shape, num_classes)."""
    labels = _checked("one_hot: label", x, as_count("one_hot", "num_classes", num_classes))
    return (_marked_natively if labels.size * num_classes >= ONE_PASS else _marked)(labels, num_classes)


def _marked(labels: Tensor, count: int) -> Tensor:
    return (labels[..., None] == arange(count, device=labels.device)).astype(INT64)


_marked_natively = native(exact=True)(_marked)


@composite
def shared_linear(
    x: TensorLike, weight: TensorLike, links: TensorLike, out_features: int, bias: TensorLike | None = None
) -> Tensor:
    """Each column (o, i, w) of `links` adds weight[w] x[..., i] to y[..., o]. Memory is links x batch.

    >>> shared_linear([1.0, 2.0, 4.0], [10.0], [[0, 0], [0, 2], [0, 0]], out_features=1)
    Tensor([50.])
    """
    (x, weight), links = floats(x, weight), as_tensor(links)
    if not x.ndim or weight.ndim != 1 or links.shape[:-1] != (3,):
        raise ValueError(
            f"shared_linear: x, weight and links have shapes {x.shape}, {weight.shape} and {links.shape}, "
            "but must be (..., in), (weights,) and (3, links)"
        )
    sizes = {"output": out_features, "input": x.shape[-1], "weight": weight.size}
    outputs, inputs, numbers = (_checked(f"shared_linear: {name}", row, sizes[name]) for name, row in zip(sizes, links))
    strengths = gather(weight, numbers).reshape((links.shape[1],) + (1,) * (x.ndim - 1))
    y = scatter(gather(x.T, inputs) * strengths, outputs, out_features, "add").T
    if bias is None:
        return y
    bias = as_tensor(bias)
    check_shape("shared_linear", "the bias", bias.shape, (out_features,))
    return y + bias
