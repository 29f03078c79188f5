"""Networks of real size, and networks whose inputs keep changing shape. One text serves tinygrad_de and PyTorch.

Each maker takes a `Library` and gives a model and its loss, `loss(model, *batch)`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Library(NamedTuple):
    """The namespaces, and the few functions that the libraries spell differently."""

    top: Any
    nn: Any
    F: Any
    segment_sum: Callable
    slope: Callable
    """`slope(f, x)` is the gradient of `f(x).sum()`, and can be differentiated again."""


def _module(library, function, **parts):
    """A module with these parts, whose `forward` is `function`."""
    module = type(function.__name__, (library.nn.Module,), {"forward": function})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def _classifier(library, model):
    return model, lambda model, x, y: library.F.cross_entropy(model(x), y)


def _head(nn, width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)


def gpt(library, depth, context, width=128, heads=4, tokens=65):
    nn, F = library.nn, library.F

    def attention(self, x):
        batch, length, _ = x.shape
        mixed = self.project(x).reshape(batch, length, 3, heads, -1)
        query, key, value = (mixed[:, :, part].swapaxes(1, 2) for part in range(3))
        result = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.merge(result.swapaxes(1, 2).reshape(x.shape))

    def block(self, x):
        x = x + self.attend(x)
        return x + self.think(x)

    def make_block():
        mixer = _module(library, attention, project=nn.Linear(width, 3 * width), merge=nn.Linear(width, width))
        think = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        return _module(library, block, attend=nn.Sequential(nn.LayerNorm(width), mixer), think=think)

    def network(self, ids):
        x = self.blocks(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        return F.linear(x, self.tokens.weight).reshape(-1, tokens) / width**0.5

    blocks = nn.Sequential(*[make_block() for _ in range(depth)], nn.LayerNorm(width))
    tables = {"tokens": nn.Embedding(tokens, width), "positions": nn.Embedding(context, width)}
    return _classifier(library, _module(library, network, blocks=blocks, **tables))


def _normed(nn, inputs, outputs, kernel, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)


def _residual(library, body, skip):
    return _module(library, lambda self, x: self.body(x) + self.skip(x), body=body, skip=skip)


def resnet(library, widths=(16, 32, 64), depth=3):
    nn = library.nn
    layers = [*_normed(nn, 3, widths[0], 3), nn.ReLU()]
    for inputs, outputs in itertools.pairwise([widths[0], *np.repeat(widths, depth).tolist()]):
        stride = 1 if inputs == outputs else 2
        body = nn.Sequential(*_normed(nn, inputs, outputs, 3, stride), nn.ReLU(), *_normed(nn, outputs, outputs, 3))
        skip = nn.Identity() if stride == 1 else nn.Sequential(*_normed(nn, inputs, outputs, 1, stride))
        layers += [_residual(library, body, skip), nn.ReLU()]
    return _classifier(library, nn.Sequential(*layers, *_head(nn, widths[-1])))


def mobile(library, widths=(16, 24, 24, 48, 48), expansion=4, kernel=3):
    nn = library.nn
    layers = [*_normed(nn, 3, widths[0], 3), nn.ReLU6()]
    for inputs, outputs in itertools.pairwise([widths[0], *widths]):
        wide, stride = expansion * inputs, 1 if inputs == outputs else 2
        body = nn.Sequential(
            *(*_normed(nn, inputs, wide, 1), nn.ReLU6()),
            *(*_normed(nn, wide, wide, kernel, stride, groups=wide), nn.ReLU6()),
            *_normed(nn, wide, outputs, 1),
        )
        layers.append(_residual(library, body, nn.Identity()) if stride == 1 else body)
    return _classifier(library, nn.Sequential(*layers, *_head(nn, widths[-1])))


def unet(library, widths=(32, 64, 128)):
    nn, F = library.nn, library.F

    def stage(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())

    def network(self, x):
        skips = []
        for down in self.downs:
            x = down(F.avg_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, skip in zip(self.ups, skips[-2::-1]):
            x = up(library.top.concatenate([F.interpolate(x, scale_factor=2), skip], axis=1))
        return self.last(x)

    downs = nn.ModuleList([stage(*pair) for pair in itertools.pairwise((1, *widths))])
    ups = nn.ModuleList([stage(wide + narrow, narrow) for wide, narrow in itertools.pairwise(widths[::-1])])
    model = _module(library, network, downs=downs, ups=ups, last=nn.Conv2d(widths[0], 1, 1))
    return model, lambda model, x, y: F.mse_loss(model(x), y)


def graph(library):
    nn, F = library.nn, library.F

    def network(self, x, sources, targets):
        for layer in self.rounds:
            x = layer(x)
            x = F.relu(x + library.segment_sum(x[sources], targets, len(x)) / 4)
        return self.last(x)

    model = _module(
        library, network, rounds=nn.ModuleList([nn.Linear(128, 64), nn.Linear(64, 64)]), last=nn.Linear(64, 7)
    )
    return model, lambda model, x, sources, targets, y: F.cross_entropy(model(x, sources, targets), y)


def pinn(library):
    """Burgers' equation, u_t + u u_x = 0.01 u_xx, at points (x, t)."""
    nn = library.nn
    layers = [part for inputs in (2, 32, 32) for part in (nn.Linear(inputs, 32), nn.Tanh())]

    def loss(model, points):
        first = library.slope(model, points)
        second = library.slope(lambda points: library.slope(model, points)[:, 0], points)
        return ((first[:, 1] + model(points)[:, 0] * first[:, 0] - 0.01 * second[:, 0]) ** 2).mean()

    return nn.Sequential(*layers, nn.Linear(32, 1)), loss


def convnet(library):
    nn = library.nn
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()
    return _classifier(library, nn.Sequential(*layers, *_head(nn, 32)))


def recurrent(library):
    parts = {"lstm": library.nn.LSTM(32, 64, batch_first=True), "last": library.nn.Linear(64, 10)}
    return _classifier(library, _module(library, lambda self, x: self.last(self.lstm(x)[0][:, -1]), **parts))


def _normal(generator, *shape):
    return generator.standard_normal(shape, np.float32)


def labelled(generator, *shape):
    return _normal(generator, *shape), generator.integers(10, size=shape[0])


def text(generator, batch, length):
    return generator.integers(65, size=(batch, length)), generator.integers(65, size=batch * length)


def image_pairs(generator, *shape):
    return _normal(generator, *shape), _normal(generator, *shape)


def edges(generator, nodes, count):
    return (
        _normal(generator, nodes, 128),
        *generator.integers(nodes, size=(2, count)),
        generator.integers(7, size=nodes),
    )


def points(generator, count):
    return (_normal(generator, count, 2),)


class Network(NamedTuple):
    """`draw(generator, *size)` gives a batch, for each of `sizes`."""

    make: Callable
    draw: Callable
    sizes: list[tuple[int, ...]]

    def batches(self):
        """One at a time, so that converting them does not raise the peak of memory."""
        generator = np.random.default_rng(0)
        return (self.draw(generator, *size) for size in self.sizes)


def _fixed(make, draw, *size, **options):
    return Network(functools.partial(make, **options), draw, [size, size])


REAL = {
    "gpt": _fixed(gpt, text, 12, 64, depth=4, context=64),
    "gpt-long": _fixed(gpt, text, 1, 1024, depth=2, context=1024),
    "resnet": _fixed(resnet, labelled, 32, 3, 32, 32),
    "mobile": _fixed(mobile, labelled, 16, 3, 32, 32),
    "unet": _fixed(unet, image_pairs, 8, 1, 32, 32),
    "graph": _fixed(graph, edges, 2708, 10_556),
    "pinn": _fixed(pinn, points, 1000),
}
VARIANTS = {
    "gpt, width 192": _fixed(gpt, text, 5, 150, depth=2, context=150, width=192, heads=3),
    "resnet, widths 24 to 96": _fixed(resnet, labelled, 11, 3, 28, 36, widths=(24, 48, 96), depth=2),
    "mobile, 5x5": _fixed(mobile, labelled, 9, 3, 40, 40, widths=(20, 32, 32, 40), expansion=3, kernel=5),
}
MINIATURE = {
    "gpt": _fixed(gpt, text, 2, 5, depth=1, context=5, width=8),
    "resnet": _fixed(resnet, labelled, 3, 3, 6, 6, widths=(3, 4), depth=1),
    "mobile": _fixed(mobile, labelled, 3, 3, 6, 6, widths=(3, 4), expansion=2),
    "unet": _fixed(unet, image_pairs, 2, 1, 4, 4, widths=(8, 16)),
    "graph": _fixed(graph, edges, 9, 20),
    "pinn": _fixed(pinn, points, 7),
}
"""For tests."""


def _shuffled(sizes):
    return [sizes[position] for position in np.random.default_rng(0).permutation(len(sizes))[:300]]


CHANGING = {
    "convolutional": Network(
        convnet, labelled, _shuffled([(8, 3, h, w) for h in range(24, 64) for w in range(24, 64)])
    ),
    "transformer": Network(
        functools.partial(gpt, depth=1, context=320), text, _shuffled([(4, length) for length in range(20, 320)])
    ),
    "LSTM": Network(recurrent, labelled, _shuffled([(16, length, 32) for length in range(20, 320)])),
    "graph": Network(graph, edges, _shuffled([(nodes, 4 * nodes + nodes % 97) for nodes in range(500, 3000)])),
}
