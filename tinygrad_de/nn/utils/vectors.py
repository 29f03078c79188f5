"""All of a network's parameters as one vector."""

import itertools
from collections.abc import Iterable

from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.nn.functional.arguments import check_shape

__all__ = ["parameters_to_vector", "vector_to_parameters"]


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The parameters end to end. Gradients flow back to them.

    >>> parameters_to_vector([Tensor([[1.0, 2.0]]), Tensor(3.0)])
    Tensor([1., 2., 3.])
    """
    return concatenate([parameter.reshape(parameter.size) for parameter in parameters])


def vector_to_parameters(vec: TensorLike, parameters: Iterable[Tensor]) -> None:
    """Give the parameters the values of a vector from `parameters_to_vector`."""
    vec, parameters = as_tensor(vec), list(parameters)
    starts = [0, *itertools.accumulate(parameter.size for parameter in parameters)]
    check_shape("vector_to_parameters", "the vector", vec.shape, (starts[-1],))
    for parameter, start in zip(parameters, starts):
        parameter.assign(vec[start : start + parameter.size].reshape(parameter.shape))
