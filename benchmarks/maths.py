"""Time segments, linear algebra, special functions, distributions and NumPy's staples beside PyTorch.

    OPENBLAS_NUM_THREADS=1 python -m benchmarks.maths [words that a row's name must hold]

Each library has one thread, and inputs are float32. A row marked * includes the gradient of its first input.
"""

import sys
import time

import numpy as np
import torch

import tinygrad_de as td

rng = np.random.default_rng(0)


def real(*shape):
    return rng.normal(size=shape).astype("float32")


def unit(*shape):
    return rng.uniform(0.05, 0.95, shape).astype("float32")


def definite(size):
    x = real(size, size)
    return x @ x.T / size + np.eye(size, dtype="float32")


def segment_softmax(x, ids, count):
    index = ids[:, None].expand_as(x)
    largest = x.new_full((count, x.shape[1]), -torch.inf).scatter_reduce(0, index, x.detach(), "amax")
    exponentials = (x - largest[ids]).exp()
    return exponentials / x.new_zeros(largest.shape).index_add(0, ids, exponentials)[ids]


def own_density(distribution):
    return distribution.log_prob(distribution.rsample() if distribution.has_rsample else distribution.sample())


def rows(count, side, system):
    """A name, a function of a library and tensors, PyTorch's spelling if it differs, and the inputs."""
    tenth, groups, lower = count // 10, count // 100, np.linalg.cholesky(definite(system))
    yield (
        "segment_softmax *",
        lambda xp, x, ids: td.segment_softmax(x, ids, groups),
        lambda xp, x, ids: segment_softmax(x, ids, groups),
        (real(tenth, 10), rng.integers(groups, size=tenth)),
    )
    for name, columns in (("solve_triangular, a vector", 1), ("solve_triangular, a matrix", side)):
        yield (
            name,
            lambda xp, a, b: td.linalg.solve_triangular(a, b, lower=True),
            lambda xp, a, b: torch.linalg.solve_triangular(a, b, upper=False),
            (lower, real(system, columns)),
        )
    tall = real(2 * side, side)
    for name, function, *inputs in [
        ("cholesky *", lambda xp, a: xp.linalg.cholesky(a), definite(side)),
        ("eigh *", lambda xp, a: xp.linalg.eigh(a)[1], definite(side)),
        ("svd *", lambda xp, a: xp.linalg.svd(a, False)[0], tall),
        ("qr *", lambda xp, a: xp.linalg.qr(a)[0], tall),
        ("lstsq", lambda xp, a, b: xp.linalg.lstsq(a, b)[0], tall, real(2 * side, 1)),
        ("gammaln *", lambda xp, x: xp.special.gammaln(x), unit(count) * 5),
        ("log_ndtr *", lambda xp, x: xp.special.log_ndtr(x), real(count)),
        ("erfinv *", lambda xp, x: xp.special.erfinv(x), unit(count)),
        ("Normal *", lambda xp, x: own_density(xp.distributions.Normal(x, x)), unit(count)),
        ("Categorical *", lambda xp, x: own_density(xp.distributions.Categorical(logits=x)), real(tenth, 10)),
        ("Gamma *", lambda xp, x: own_density(xp.distributions.Gamma(x, x)), unit(tenth) * 5),
        ("quantile", lambda xp, x: xp.quantile(x, 0.3), real(count)),
        ("histogram", lambda xp, x: xp.histogram(x, 50)[0], real(count)),
        ("nanmean *", lambda xp, x: xp.nanmean(x, 1), real(groups, 100)),
        ("cov *", lambda xp, x: xp.cov(x), real(50, count // 50)),
    ]:
        yield name, function, function, inputs


def milliseconds(library, function, inputs, gradient, wrapper=lambda step: step):
    """The shortest of the calls that fit in a fifth of a second."""
    first, *rest = map(td.Tensor if library is td else torch.tensor, inputs)
    first.requires_grad = gradient

    @wrapper
    def step(first, *rest):
        first.grad, result = None, function(library, first, *rest)
        if gradient:
            (result * result).sum().backward()
        return first.grad if gradient else result

    step(first, *rest)
    times = []
    while len(times) < 5 or sum(times) < 0.2:
        start = time.process_time()
        step(first, *rest)
        times.append(time.process_time() - start)
    return min(times) * 1000


def main(words):
    torch.set_num_threads(1)
    td.set_num_threads(1)
    print("| | Small: eager | `jit` | PyTorch | Large: eager | `jit` | PyTorch |\n|---|---|---|---|---|---|---|")
    for small, large in zip(rows(1000, 16, 32), rows(1_000_000, 256, 1500)):
        if all(word in small[0] for word in words):
            times = []
            for name, ours, theirs, inputs in (small, large):
                job = inputs, name.endswith("*")
                times += milliseconds(td, ours, *job), milliseconds(td, ours, *job, td.jit)
                times.append(milliseconds(torch, theirs, *job))
            print(f"| {small[0]} |", *[f"{float(f'{value:.2g}'):g} |" for value in times], flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
