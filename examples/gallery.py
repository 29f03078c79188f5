"""Make the pictures of the gallery. `--output docs/images` renews those in the manual."""

import argparse
from pathlib import Path

import numpy as np

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim


def neuron_loss():
    x, w, b = (td.Tensor(value, requires_grad=True, name=name) for name, value in (("x", 0.5), ("w", -3.0), ("b", 2.0)))
    y = td.tanh(w * x + b)
    y.name = "y"
    loss = -td.log(y)
    loss.name = "loss"
    return loss


def scalar_expression():
    return td.draw(neuron_loss(), gradients=True)


def backward_pass():
    return td.draw(neuron_loss(), backward=True)


def chain_rule():
    def loss(a, b):
        return td.tanh(a * b) - a

    return td.draw(loss, 0.5, 2.0, derivatives=True)


def net5():
    model = td.models.lecun_net(5)
    images, labels = td.uniform(-1, 1, (8, 1, 16, 16)), td.randint(10, size=8)

    def loss(images, labels):
        return F.cross_entropy(model(images), labels)

    loss(images, labels).backward()
    return td.draw(loss, images, labels)


class TiedAutoencoder(nn.Module):
    def __init__(self):
        self.encoder = nn.Linear(64, 8)
        self.decoder = nn.LinearTranspose(8, 64)
        self.decoder.weight = self.encoder.weight

    def forward(self, x):
        code = td.tanh(self.encoder(x))
        code.name = "code"
        return self.decoder(code)


def tied_autoencoder():
    return td.draw(TiedAutoencoder(), td.randn(32, 64))


class LSTM(nn.Module):
    """An LSTM written as a plain Python loop."""

    def __init__(self, inputs, size):
        self.size = size
        self.forget, self.write, self.candidate, self.read = (nn.Linear(inputs + size, size) for _ in range(4))

    def forward(self, sequence, h, c):
        for x in sequence:
            both = td.concatenate([x, h], axis=1)
            c = F.sigmoid(self.forget(both)) * c + F.sigmoid(self.write(both)) * td.tanh(self.candidate(both))
            h = F.sigmoid(self.read(both)) * td.tanh(c)
            c.name, h.name = "c", "h"
        return h


def lstm():
    start = [td.zeros((4, 16), name=name) for name in ("h0", "c0")]
    return td.draw(LSTM(8, 16), td.randn(100, 4, 8), *start, direction="down")


class SelfAttention(nn.Module):
    def __init__(self, width):
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))

    def forward(self, x):
        weights = F.softmax(self.query(x) @ self.key(x).swapaxes(1, 2) / x.shape[-1] ** 0.5)
        weights.name = "weights"
        return weights @ self.value(x)


class TransformerBlock(nn.Module):
    def __init__(self, width):
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = SelfAttention(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, tokens):
        tokens = tokens + self.attention(self.norm1(tokens))
        return tokens + self.mlp(self.norm2(tokens))


def transformer_block():
    return td.draw(TransformerBlock(64), td.randn(2, 10, 64))


class UNet(nn.Module):
    def __init__(self):
        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU())

        self.down, self.middle = [block(1, 8), block(8, 16), block(16, 32)], block(32, 32)
        self.up, self.head = [block(64, 16), block(32, 8), block(16, 8)], nn.Conv2d(8, 2, 1)

    def forward(self, image):
        x, skips = image, []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.up:
            x = block(td.concatenate([skips.pop(), F.interpolate(x, scale_factor=2)], axis=1))
        return self.head(x)


def u_net():
    return td.draw(UNet(), td.randn(1, 1, 32, 32), depth=1, parameters=False)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        self.first, self.second = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def slide():
    blocks = [Residual(8, 8, 1), Residual(8, 16, 2), Residual(16, 16, 1), Residual(16, 32, 2)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return td.draw(model, td.randn(1, 3, 34, 34), fit="slide", parameters=False, title="A residual network")


def gan_step():
    generator = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
    optimizers = optim.Adam(critic.parameters()), optim.Adam(generator.parameters())

    def descend(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    def step(real):
        fake = generator(td.randn(16, 8))
        critic_loss = descend(F.softplus(critic(fake.detach()) - critic(real)).mean(), optimizers[0])
        generator_loss = descend(F.softplus(-critic(fake)).mean(), optimizers[1])
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}

    return td.draw(step, td.randn(16, 2), depth=0, parameters=False, fit=(8, 6))


def vanishing_gradients():
    layers = [nn.Linear(4, 4) for _ in range(5)]
    for layer in layers:
        layer.weight.assign(layer.weight * 0.15)
    x = td.randn(16, 4, name="x")
    for number, layer in enumerate(layers, 1):
        layer.weight.name, layer.bias.name = f"W{number}", f"b{number}"
        x = F.sigmoid(layer(x))
    loss = x.mean()
    loss.backward()
    return td.draw(loss)


def compiled_step():
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    @td.jit
    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return td.draw(step, td.randn(16, 64), td.randn(16, 1))


def wrong_rule():
    @td.custom_vjp
    def cube(x):
        return x**3

    @cube.defvjp
    def cube_rule(grad, output, x):
        return (grad * 2 * x**2,)  # The factor should be 3.

    def energy(x, w):
        return td.tanh(cube(x @ w)).sum()

    try:
        td.gradcheck(energy, td.randn(4, 3, name="x"), td.randn(3, 2, name="w"))
    except td.GradcheckError as error:
        return error.draw()
    raise AssertionError("gradcheck missed the wrong rule")


def dropout_network():
    hidden = [layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.ReLU(), nn.Dropout(0.4))]
    return td.draw_network(nn.Sequential(*hidden, nn.Linear(4, 1)), td.randn(1, 4))


def shared_weights():
    model = nn.Sequential(nn.Conv1d(1, 1, 3), nn.Tanh(), nn.LocallyConnected1d(1, 1, 6, 2, stride=2), nn.Tanh())
    model = nn.Sequential(*model, nn.Flatten(), nn.Linear(3, 2))
    return td.draw_network(model, np.zeros((1, 1, 8), np.float32))


def weights_and_activations():
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2))
    return td.draw_network(model, td.Tensor([[1.0, -2.0, 0.5]]), weights=True, activations=True)


class WideWithSkip(nn.Module):
    def __init__(self):
        self.first, self.second, self.last = nn.Linear(784, 128), nn.Linear(128, 128), nn.Linear(128, 10)

    def forward(self, pixels):
        hidden = F.relu(self.first(pixels))
        return self.last(hidden + F.relu(self.second(hidden)))


def wide_network():
    return td.draw_network(WideWithSkip(), td.zeros((1, 784)))


def net5_units():
    return td.draw_network(td.models.lecun_net(5), td.zeros((1, 1, 16, 16)))


PICTURES = [
    scalar_expression, backward_pass, chain_rule, net5, tied_autoencoder, lstm, transformer_block, u_net, slide,
    gan_step, vanishing_gradients, compiled_step, wrong_rule, dropout_network, shared_weights, weights_and_activations,
    wide_network, net5_units,
]  # fmt: skip


def main(arguments=None):
    by_name = {picture.__name__: picture for picture in PICTURES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output/gallery"))
    parser.add_argument("--format", choices=["html", "svg", "png", "pdf", "dot", "txt"], default="png")
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    options = parser.parse_args(arguments)
    for name in options.only:
        td.manual_seed(0)
        print(by_name[name]().save(options.output / f"{name}.{options.format}"))


if __name__ == "__main__":
    main()
