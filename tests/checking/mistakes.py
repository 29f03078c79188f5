"""Gradients in NumPy, each beside a mistaken one that is right on ordinary inputs: positive, distinct and near 1."""

from typing import Any, NamedTuple

import numpy as np


class Mistake(NamedTuple):
    function: Any
    right: Any
    wrong: Any
    shapes: tuple = ((2, 3),)

    def inputs(self):
        generator = np.random.default_rng(5)
        return [generator.uniform(0.3, 0.9, shape) for shape in self.shapes]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softmax(x, shift=True):
    exponentials = np.exp(x - x.max(-1, keepdims=True) if shift else x)
    return exponentials / exponentials.sum(-1, keepdims=True)


def unbroadcast(grad, x):
    grad = grad.sum(tuple(range(grad.ndim - x.ndim)))
    return grad.sum(tuple(axis for axis, size in enumerate(x.shape) if size == 1), keepdims=True)


def leading_summed(grad, x):
    return grad.sum(tuple(range(grad.ndim - x.ndim)))


def shared(mask, axis=None):
    return mask / mask.sum(axis, keepdims=True)


def other_products(x):
    return np.reshape([np.delete(x, position).prod() for position in range(x.size)], x.shape)


def cumprod_gradient(g, x):
    return np.array([sum(g[j] * np.delete(x[: j + 1], i).prod() for j in range(i, len(x))) for i in range(len(x))])


def norms(x):
    return np.linalg.norm(x, axis=-1, keepdims=True)


def normalised_gradient(g, x, guard=0.0):
    return (g - x * (g * x).sum(-1, keepdims=True) / norms(x) ** 2) / (norms(x) + guard)


def quotient(a, b):
    return np.divide(a, b, out=np.zeros(np.broadcast(a, b).shape), where=b != 0)


def distances(x):
    return abs(x[:, None] - x[None])


def distances_gradient(g, x, signs):
    return ((g + g.T) * signs(x[:, None] - x[None])).sum(1)


def both(rule, summed=unbroadcast):
    """The gradient of an elementwise function of two inputs, from its two slopes."""
    return lambda g, a, b: tuple(summed(g * slope + 0 * g, x) for slope, x in zip(rule(a, b), (a, b)))


PAIR = ((2, 3), (2, 3))
VECTOR = ((4,),)

MISTAKES = {
    # Signs
    "abs without its sign": Mistake(np.abs, lambda g, x: g * np.sign(x), lambda g, x: g),
    "leaky ReLU's slope": Mistake(
        lambda x: np.where(x > 0, x, 0.1 * x),
        lambda g, x: g * np.where(x > 0, 1, 0.1),
        lambda g, x: g * np.where(x > 0, 1, 0.01),
    ),
    "ELU's negative side": Mistake(
        lambda x: np.where(x > 0, x, np.expm1(x)),
        lambda g, x: g * np.exp(np.minimum(x, 0)),
        lambda g, x: g * np.where(x > 0, 1, np.expm1(x)),
    ),
    "softsign without abs": Mistake(
        lambda x: x / (1 + abs(x)), lambda g, x: g / (1 + abs(x)) ** 2, lambda g, x: g / (1 + x) ** 2
    ),
    "cube root by a power": Mistake(
        np.cbrt, lambda g, x: g / (3 * np.cbrt(x) ** 2), lambda g, x: g * x ** (-2 / 3) / 3
    ),
    "largest size without its sign": Mistake(
        lambda x: abs(x).max(),
        lambda g, x: g * shared(abs(x) == abs(x).max()) * np.sign(x),
        lambda g, x: g * shared(abs(x) == abs(x).max()),
    ),
    "a quotient's sign": Mistake(
        np.divide, both(lambda a, b: (1 / b, -a / b**2)), both(lambda a, b: (1 / abs(b), -a / b**2)), PAIR
    ),
    # Zeros
    "product by division": Mistake(np.prod, lambda g, x: g * other_products(x), lambda g, x: g * x.prod() / x),
    "product by safe division": Mistake(
        np.prod, lambda g, x: g * other_products(x), lambda g, x: g * quotient(x.prod(), x)
    ),
    "running product by division": Mistake(
        np.cumprod, cumprod_gradient, lambda g, x: np.cumsum((g * np.cumprod(x))[::-1])[::-1] / x, VECTOR
    ),
    "square from its output": Mistake(np.square, lambda g, x: 2 * g * x, lambda g, x: 2 * g * x**2 / x),
    "norm of a row of zeros": Mistake(norms, lambda g, x: g * quotient(x, norms(x)), lambda g, x: g * x / norms(x)),
    "two masks that both leave out zero": Mistake(
        lambda x: np.where(x > 0, x, np.expm1(x)),
        lambda g, x: g * np.exp(np.minimum(x, 0)),
        lambda g, x: g * ((x > 0) + (x < 0) * np.exp(np.minimum(x, 0))),
    ),
    # Ties
    "every tied maximum gets all": Mistake(
        np.max, lambda g, x: g * shared(x == x.max()), lambda g, x: g * (x == x.max())
    ),
    "every tied minimum of a row gets all": Mistake(
        lambda x: x.min(1, keepdims=True),
        lambda g, x: g * shared(x == x.min(1, keepdims=True), 1),
        lambda g, x: g * (x == x.min(1, keepdims=True)),
    ),
    "neither of a tied pair gets any": Mistake(
        np.maximum, both(lambda a, b: (a >= b, b > a)), both(lambda a, b: (a > b, b > a)), PAIR
    ),
    "ranks by searching": Mistake(
        np.sort,
        lambda g, x: g[np.argsort(np.argsort(x))],
        lambda g, x: g[np.searchsorted(np.sort(x), x)],
        VECTOR,
    ),
    "distance between equal points": Mistake(
        distances,
        lambda g, x: distances_gradient(g, x, np.sign),
        lambda g, x: distances_gradient(g, x, lambda d: d / (abs(d) + np.eye(len(d)))),
        VECTOR,
    ),
    # Scales
    "sigmoid overflows": Mistake(
        sigmoid, lambda g, x: g * sigmoid(x) * sigmoid(-x), lambda g, x: g * np.exp(-x) / (1 + np.exp(-x)) ** 2
    ),
    "logsumexp overflows": Mistake(
        lambda x: np.logaddexp.reduce(x, -1, keepdims=True),
        lambda g, x: g * softmax(x),
        lambda g, x: g * softmax(x, shift=False),
    ),
    "Huber's outer slope": Mistake(
        lambda x: np.where(abs(x) < 2, x * x / 2, 2 * abs(x) - 2),
        lambda g, x: g * np.clip(x, -2, 2),
        lambda g, x: g * np.where(abs(x) < 2, x, np.sign(x)),
    ),
    "ReLU6 without its ceiling": Mistake(
        lambda x: np.clip(x, 0, 6), lambda g, x: g * ((x > 0) & (x < 6)), lambda g, x: g * (x > 0)
    ),
    "a guard only in the gradient": Mistake(
        lambda x: x / norms(x), normalised_gradient, lambda g, x: normalised_gradient(g, x, 1e-8)
    ),
    "a floor only in the function": Mistake(
        lambda x: np.log(np.maximum(x, 1e-4)),
        lambda g, x: g * quotient(x > 1e-4, x),
        lambda g, x: g * quotient(x > 0, x),
    ),
    # Sizes of 1
    "squeeze drops a batch of one": Mistake(
        lambda x: x.sum(1),
        lambda g, x: g[:, None] * np.ones_like(x),
        lambda g, x: np.squeeze(g[:, None] * np.ones_like(x)),
    ),
    "a fixed batch size": Mistake(
        lambda x: x.mean(0), lambda g, x: g * np.ones_like(x) / len(x), lambda g, x: g * np.ones_like(x) / 2
    ),
    "a square matrix hides the axis": Mistake(
        lambda x: x.mean(0),
        lambda g, x: g * np.ones_like(x) / x.shape[0],
        lambda g, x: g * np.ones_like(x) / x.shape[1],
        ((3, 3),),
    ),
    # Broadcasting
    "no sum over a broadcast": Mistake(np.multiply, both(lambda a, b: (b, a)), lambda g, a, b: (g * b, g * a), PAIR),
    "only leading axes are summed": Mistake(
        np.add, both(lambda a, b: (1, 1)), both(lambda a, b: (1, 1), leading_summed), ((2, 3), (3,))
    ),
    "a mean counts the wrong input": Mistake(
        lambda a, b: ((a - b) ** 2).mean(),
        both(lambda a, b: (2 * (a - b) / (a - b).size, 2 * (b - a) / (a - b).size)),
        both(lambda a, b: (2 * (a - b) / a.size, 2 * (b - a) / a.size)),
        PAIR,
    ),
}
