"""What `td.fit` costs: against a jitted loop written by hand, and pattern by pattern against JAX's `lax.scan`.

Figures are medians over epochs, shuffling included, compiling left out. The contenders take turns epoch by epoch.
"""

import contextlib
import copy
import functools
import os
import time
import timeit

import numpy as np

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from benchmarks.figures import figure
from tinygrad_de import nn, optim

GENERATOR = np.random.default_rng(0)
USPS_SIZE, RATE = 7291, 0.01


def race(model, data, loss, optimizer, batch_size, rival, epochs):
    """Seconds for an epoch of `fit`, with its progress bar, and for `rival()`, which runs between its epochs."""
    marks = []

    def between(_):
        marks.append(time.perf_counter())
        rival()
        marks.append(time.perf_counter())

    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        td.fit(model, data, loss, optimizer, batch_size=batch_size, epochs=epochs + 2, callback=between)
    spans = np.diff(marks)[2:]
    return np.median(spans[1::2]), np.median(spans[::2])


def against_hand_written_loop(model, shape, examples, batch_size, kind, epochs):
    x, y = GENERATOR.normal(size=(examples, *shape)).astype("float32"), GENERATOR.integers(10, size=examples)
    twin = copy.deepcopy(model)
    optimizer = kind(twin.parameters(), lr=1e-3)

    @td.jit
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(twin(x), y)
        loss.backward()
        optimizer.step()
        return loss

    def epoch():
        order = GENERATOR.permutation(examples)
        inputs, labels = x[order], y[order]
        for start in range(0, examples, batch_size):
            step(inputs[start : start + batch_size], labels[start : start + batch_size])

    return race(model, (x, y), F.cross_entropy, kind(model.parameters(), lr=1e-3), batch_size, epoch, epochs)


def against_jax(epochs):
    import jax
    import jax.numpy as jnp

    x = GENERATOR.uniform(-1, 1, size=(USPS_SIZE, 256)).astype("float32")
    y = np.eye(10, dtype="float32")[GENERATOR.integers(10, size=USPS_SIZE)]
    model = nn.Sequential(nn.Linear(256, 12), nn.Sigmoid(), nn.Linear(12, 10), nn.Sigmoid())
    weights, inputs, targets = jax.device_put(([weight.numpy() for weight in model.parameters()], x, y))

    def error(weights, x, y):
        hidden = jax.nn.sigmoid(weights[0] @ x + weights[1])
        return jnp.sum((jax.nn.sigmoid(weights[2] @ hidden + weights[3]) - y) ** 2)

    def step(weights, pattern):
        loss, gradients = jax.value_and_grad(error)(weights, *pattern)
        return [weight - RATE * gradient for weight, gradient in zip(weights, gradients)], loss

    @jax.jit
    def scanned(weights, x, y, order):
        weights, losses = jax.lax.scan(step, weights, (x[order], y[order]))
        return weights, losses.mean()

    orders = td.DataLoader((x,), shuffle=True, seed=0)

    def epoch():
        weights[:] = jax.block_until_ready(scanned(weights, inputs, targets, orders.next_order()))[0]

    data, optimizer = td.DataLoader((x, y), 1, shuffle=True, seed=0), optim.SGD(model.parameters(), lr=RATE)
    times = race(model, data, lambda output, y: ((output - y) ** 2).sum(), optimizer, None, epoch, epochs)
    for ours, theirs in zip(model.parameters(), weights):  # Both did the same work.
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-2)
    return times


def fit_overhead():
    mlp = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))
    for name, model, shape, examples, batch_size, kind, epochs in [
        ("Net-5", td.models.lecun_net(5), (1, 16, 16), USPS_SIZE, 32, optim.SGD, 30),
        ("Net-5", td.models.lecun_net(5), (1, 16, 16), 320, 8, optim.Adam, 200),
        ("784-512-256-10", mlp, (784,), USPS_SIZE, 128, optim.Adam, 9),
    ]:
        ours, theirs = against_hand_written_loop(model, shape, examples, batch_size, kind, epochs)
        name = f"fit, an epoch of {name}: {examples} examples in batches of {batch_size}"
        yield figure(name, "ms", 1e3 * ours, 1e3 * theirs, "a jitted loop")


class Examples:
    def __init__(self, count):
        self.images, self.labels = GENERATOR.random((count, 1, 16, 16), "float32"), GENERATOR.integers(10, size=count)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.images[row], self.labels[row]


def loading():
    import torch

    dataset = Examples(4000)
    loaders = [kind(dataset, 32, shuffle=True) for kind in (td.DataLoader, torch.utils.data.DataLoader)]
    rounds = [[timeit.timeit(functools.partial(list, loader), number=1) for loader in loaders] for _ in range(9)]
    ours, theirs = np.median(rounds, axis=0)
    yield figure(
        "DataLoader, an epoch of a dataset: 4000 examples in batches of 32", "ms", 1e3 * ours, 1e3 * theirs, "PyTorch"
    )


def pattern_by_pattern():
    ours, theirs = against_jax(epochs=15)
    name = f"fit, an epoch of Net-2: {USPS_SIZE} examples one by one"
    yield figure(name, "ms", 1e3 * ours, 1e3 * theirs, "JAX's `lax.scan`")


FIGURES = {"fit overhead": fit_overhead, "pattern by pattern": pattern_by_pattern, "loading": loading}
