"""A model and a task, described once for all libraries."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

BATCHES = 4
LEARNING_RATES = {"SGD": 0.01, "Adam": 0.001}


class Layer(NamedTuple):
    """A layer by its name and arguments in `torch.nn`, or one of the few that each library's file defines."""

    name: str
    args: tuple
    options: dict[str, Any]


def layer(name, *args, **options):
    return Layer(name, args, options)


def training_step(loss_of, optimizer):
    """Forward, backward and update, for any library with PyTorch's names."""

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


@dataclass(frozen=True)
class Case:
    """One thing to time, on random data.

    Attributes:
        shape: The input's, batch first. With `vocabulary`, the input is token ids below it.
        outputs: The number of classes, or of values to predict.
        loss: "cross_entropy", "mean_squared" or "summed_squared".
        task: "train" (forward, backward and update), "infer", "per_sample" (each example's gradient) or "hvp" (the
            loss's Hessian by the parameters, times the parameters).
        numpy_inputs: Each step is given NumPy arrays, and not the library's own.
    """

    name: str
    layers: tuple[Layer, ...]
    shape: tuple[int, ...]
    outputs: int = 10
    loss: str = "cross_entropy"
    optimizer: str = "Adam"
    task: str = "train"
    dtype: str = "float32"
    vocabulary: int = 0
    numpy_inputs: bool = False

    @property
    def has_images(self):
        """Whether there is a channel axis that a library may prefer to keep last."""
        return any(x.name.startswith(("Conv", "LocallyConnected")) for x in self.layers)

    def batches(self):
        """The same few `(input, target)` pairs on every call."""
        generator, size = np.random.default_rng(0), self.shape[0]

        def draw(shape, limit):
            return generator.integers(limit, size=shape) if limit else generator.normal(size=shape).astype(self.dtype)

        target = ((size,), self.outputs) if self.loss == "cross_entropy" else ((size, self.outputs), 0)
        return [(draw(self.shape, self.vocabulary), draw(*target)) for _ in range(BATCHES)]

    def loss_from(self, functional):
        """The loss function, from a namespace with PyTorch's names."""
        if self.loss == "cross_entropy":
            return functional.cross_entropy
        return functools.partial(functional.mse_loss, reduction="sum" if self.loss == "summed_squared" else "mean")
