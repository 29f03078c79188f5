"""Single functions and layers beside PyTorch's: milliseconds for a forward and a backward pass, in float32.

Run `python -m benchmarks.layers`, with the start of some rows' names to run only those.
"""

import sys
import time

import numpy as np
import torch

import tinygrad_de as td

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, "float32")


def function(name, *arguments, **options):
    def make(library):
        found = getattr(library.nn.functional, name, None) or getattr(library, name)
        return lambda *inputs: found(*inputs, *arguments, **options)

    return make


def layer(name, *arguments, **options):
    return lambda library: getattr(library.nn, name)(*arguments, **options)


def normalised(name):
    return lambda library: getattr(library.nn.utils.parametrizations, name)(library.nn.Linear(256, 256))


def unpooled(library):
    functional = library.nn.functional
    return lambda x: functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2)


def padded_lstm(library):
    lstm, rnn = library.nn.LSTM(64, 64, bidirectional=True), torch.nn.utils.rnn
    if library is td:
        return lambda x, lengths: lstm(x, lengths=lengths)[0]
    return lambda x, lengths: rnn.pad_packed_sequence(lstm(rnn.pack_padded_sequence(x, lengths, False, False))[0])[0]


def cases(n):
    """The batch has n examples."""
    image, vectors, signs = normal(n, 32, 32, 32), normal(3, 16 * n, 128), np.sign(normal(16 * n))
    labels = rng.integers(1, 30, (n, 30)), np.full(n, 150), rng.integers(15, 31, n)
    return {
        "LSTM with lengths": (padded_lstm, normal(60, n, 64), rng.integers(30, 61, n)),
        "ctc_loss": (function("ctc_loss"), normal(150, n, 30), *labels),
        "Transformer": (layer("Transformer", 128, 4, 2, 2, 512, 0.0, batch_first=True), *normal(2, n, 32, 128)),
        "grouped queries": (
            function("scaled_dot_product_attention", is_causal=True, enable_gqa=True),
            normal(n, 8, 128, 32),
            *normal(2, n, 2, 128, 32),
        ),
        "InstanceNorm2d": (layer("InstanceNorm2d", 32, affine=True), image),
        "local_response_norm": (function("local_response_norm", 5), image),
        "pixel_shuffle": (function("pixel_shuffle", 2), image),
        "unfold": (function("unfold", 3, padding=1), image),
        "fold": (function("fold", 32, 3, padding=1), normal(n, 288, 1024)),
        "grid_sample, 32 channels": (function("grid_sample", align_corners=False), image, normal(n, 32, 32, 2) / 2),
        "grid_sample, 3 channels": (
            function("grid_sample", align_corners=False),
            normal(n, 3, 64, 64),
            normal(n, 64, 64, 2) / 2,
        ),
        "max pool and unpool": (unpooled, image),
        "ReflectionPad2d": (layer("ReflectionPad2d", 2), image),
        "weight_norm": (normalised("weight_norm"), normal(n, 256)),
        "spectral_norm": (normalised("spectral_norm"), normal(n, 256)),
        "cosine_similarity": (function("cosine_similarity"), *vectors[:2]),
        "pairwise_distance": (function("pairwise_distance"), *vectors[:2]),
        "cdist": (function("cdist"), *vectors[:2]),
        "cdist, p=1": (function("cdist", 1), *vectors[:2]),
        "triplet_margin_loss": (function("triplet_margin_loss"), *vectors),
        "cosine_embedding_loss": (function("cosine_embedding_loss"), *vectors[:2], signs.astype(int)),
        "margin_ranking_loss": (function("margin_ranking_loss"), *normal(2, 16 * n), signs.astype(int)),
        "hinge_embedding_loss": (function("hinge_embedding_loss"), normal(16 * n), signs.astype(int)),
        "multi_margin_loss": (function("multi_margin_loss"), vectors[0], vectors[1].argmax(axis=1)),
        "gaussian_nll_loss": (function("gaussian_nll_loss"), *vectors[:2], vectors[2] ** 2),
        "poisson_nll_loss": (function("poisson_nll_loss"), vectors[0], vectors[1] ** 2),
        "Bilinear": (layer("Bilinear", 128, 128, 16), *vectors[:2]),
        "softshrink": (function("softshrink"), image),
    }


def milliseconds(library, make, arrays, run=lambda step: step):
    """The least time of the calls in a tenth of a second, after three that may compile."""
    forward, tensor = make(library), td.Tensor if library is td else torch.tensor
    inputs = [tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    leaves = inputs + list(getattr(forward, "parameters", list)())
    seed = tensor(rng.standard_normal(tuple(forward(*inputs).shape), "float32"))

    @run
    def step():
        for leaf in leaves:
            leaf.grad = None
        y = forward(*inputs)
        y.backward(seed)
        return y.detach()

    times = []
    while len(times) < 6 or sum(times[3:]) < 0.1:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1000 * min(times[3:])


def main(wanted):
    torch.set_num_threads(td.get_num_threads())
    print("| | Batch of 2: PyTorch | eager | `jit` | Batch of 32: PyTorch | eager | `jit` |\n" + "|---" * 7 + "|")
    small, large = cases(2), cases(32)
    for name in small:
        if not wanted or name.startswith(tuple(wanted)):
            times = []
            for make, *arrays in (small[name], large[name]):
                times += [milliseconds(torch, make, arrays), milliseconds(td, make, arrays)]
                times.append(milliseconds(td, make, arrays, td.jit))
            print(f"| {name} | {' | '.join(f'{x:.3g}' for x in times)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
