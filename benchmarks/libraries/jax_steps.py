"""JAX, with the whole step jitted and its state donated, for each memory layout."""

import functools
import os
from types import SimpleNamespace

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The other libraries need the GPU's memory too.

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import LEARNING_RATES
from benchmarks.libraries.jax_layers import MAKERS
from benchmarks.libraries.ours import starting_weights
from benchmarks.timing import Runner

_LOSSES = SimpleNamespace(
    cross_entropy=lambda logits, y: -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean(),
    mse_loss=lambda output, y, reduction: getattr(jnp.square(output - y), reduction)(),
)


def _sgd(parameters, gradients, state, rate):
    return jax.tree.map(lambda p, g: p - rate * g, parameters, gradients), state


def _adam(parameters, gradients, state, rate):
    count = state[0] + 1
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state[1], gradients)
    squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, state[2], gradients)
    rate, scale = rate / (1 - 0.9**count), 1 / (1 - 0.999**count)
    updated = jax.tree.map(lambda p, m, v: p - rate * m / (jnp.sqrt(v * scale) + 1e-8), parameters, means, squares)
    return updated, (count, means, squares)


def _training_step(loss_of, parameters, place, rate, optimizer="Adam", dtype="float32", key=None):
    update, moments = _sgd, ()
    if optimizer == "Adam":
        update, moments = _adam, (np.zeros((), dtype), *[jax.tree.map(np.zeros_like, parameters) for _ in "mv"])
    state = place((parameters, moments, key))

    @functools.partial(jax.jit, donate_argnums=0)
    def pure_step(state, *batch):
        parameters, moments, key = state
        key, drawn = (None, None) if key is None else jax.random.split(key)
        loss, gradients = jax.value_and_grad(loss_of)(parameters, *batch, key=drawn)
        return (*update(parameters, gradients, moments, rate), key), loss

    def step(*batch):
        nonlocal state
        state, loss = pure_step(state, *batch)
        return loss

    return step


def _step_for(case, last, place):
    made = [MAKERS[x.name](w, last, *x.args, **x.options) for x, w in zip(case.layers, starting_weights(case))]
    parameters = [jax.tree.map(np.ascontiguousarray, own) for own, _ in made]

    def forward(parameters, x, key=None):
        for position, (own, (_, apply)) in enumerate(zip(parameters, made)):
            x = apply(own, x, None if key is None else jax.random.fold_in(key, position))
        return x

    def loss_of(parameters, x, y, key=None):
        return case.loss_from(_LOSSES)(forward(parameters, x, key), y)

    if case.task == "train":
        key = jax.random.key(0) if any(x.name == "Dropout" for x in case.layers) else None
        return _training_step(
            loss_of, parameters, place, LEARNING_RATES[case.optimizer], case.optimizer, case.dtype, key
        )
    pure = {
        "infer": lambda p, x, y: forward(p, x),
        "per_sample": jax.vmap(jax.grad(lambda p, x, y: loss_of(p, x[None], y[None])), (None, 0, 0)),
        "hvp": lambda p, x, y: jax.jvp(lambda q: jax.grad(loss_of)(q, x, y), (p,), (p,))[1],
    }
    return functools.partial(jax.jit(pure[case.task]), place(parameters))


def _placer(device):
    if device != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")  # All libraries compute in full float32.
    return functools.partial(jax.device_put, device=jax.devices("cpu" if device == "cpu" else "gpu")[0])


def runners(case, device):
    place, context = _placer(device), functools.partial(jax.enable_x64, case.dtype == "float64")
    for last in (False, True) if case.has_images else (False,):
        batches = [(np.ascontiguousarray(np.moveaxis(x, 1, -1)) if last else x, y) for x, y in case.batches()]
        with context():
            step, batches = _step_for(case, last, place), batches if case.numpy_inputs else place(batches)
        yield Runner(step, batches, np.asarray, "channels last" * last, jax.block_until_ready, context)


def _dense(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _graph_loss(weights, x, sources, targets, y, key):
    for name in ("rounds.0", "rounds.1"):
        x = _dense(weights, name, x)
        x = jax.nn.relu(x + jax.ops.segment_sum(x[sources], targets, len(x)) / 4)
    return _LOSSES.cross_entropy(_dense(weights, "last", x), y)


def _pinn_loss(weights, points, key):
    def model(x):
        for name in "024":
            x = jnp.tanh(_dense(weights, name, x))
        return _dense(weights, "6", x)

    slope = jax.grad(lambda x: model(x).sum())
    first, second = slope(points), jax.grad(lambda x: slope(x)[:, 0].sum())(points)
    return jnp.mean((first[:, 1] + model(points)[:, 0] * first[:, 0] - 0.01 * second[:, 0]) ** 2)


def network_runner(name, weights, batches, rate, device):
    """For "graph" and "pinn" of `networks.py`."""
    place = _placer(device)
    weights = {key: np.ascontiguousarray(array.T) for key, array in weights.items()}
    step = _training_step({"graph": _graph_loss, "pinn": _pinn_loss}[name], weights, place, rate)
    return Runner(step, place(batches), np.asarray, wait=jax.block_until_ready)
