"""Patches, sampling, unpooling, padding layers and normalisation within an example, against PyTorch."""

import itertools

import numpy as np
import pytest
import torch.nn.functional as TF

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.networks.oracle import (
    both,
    check_transforms,
    choose,
    close,
    compare,
    compare_functions,
    compare_layers,
    sizes,
)
from tinygrad_de import nn

RANKS = pytest.mark.parametrize("rank", [1, 2, 3])


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (("PixelShuffle", 2), (2, 8, 3, 2)), (("PixelShuffle", 3), (9, 1, 2)), (("PixelUnshuffle", 2), (2, 1, 3, 4, 6)),
        (("LocalResponseNorm", 3), (2, 5, 4)), (("LocalResponseNorm", 4, 0.5, 0.6, 2.0), (2, 5, 3, 2)),
        (("LocalResponseNorm", 7, 1.0), (1, 2, 2, 2, 2)), (("LocalResponseNorm", 5, 1.0), (2, 8, 16, 16)),
        (("Unfold", 3, 1, 1), (2, 8, 16, 16)), (("Fold", 16, 3, 1, 1), (2, 18, 256)),
    ],
    ids=str,
)  # fmt: skip
def test_layers_match_pytorch(layer, shape, device):
    compare_layers(*both(*layer), normal(*shape), device=device)


@RANKS
@pytest.mark.parametrize("kind", ["Zero", "Constant", "Reflection", "Replication", "Circular"])
def test_padding_layers_match_pytorch(kind, rank, device):
    rng, value = np.random.default_rng(rank), [1.5] if kind == "Constant" else []
    for padding in (2, sizes(rng, 2 * rank, 0, 2)):
        compare_layers(*both(f"{kind}Pad{rank}d", padding, *value), normal(2, 2, *(3, 4, 5)[:rank]), device=device)


def test_unfold_and_fold_match_pytorch(device):
    rng = np.random.default_rng(0)
    for _ in range(12):
        options = [sizes(rng, 2, low, high) for low, high in ((1, 3), (1, 2), (0, 2), (1, 3))]
        x = rng.normal(size=(*choose(rng, (), (2,)), 2, *sizes(rng, 2, 5, 8)))
        compare_layers(*both("Unfold", *options), x, device=device)
        patches = rng.normal(size=F.unfold(x, *options).shape)
        compare_layers(*both("Fold", x.shape[-2:], *options), patches, device=device)


@RANKS
@pytest.mark.parametrize("options", [{}, {"affine": True, "track_running_stats": True, "momentum": 0.3}])
def test_instance_norm_matches_pytorch_in_training_and_after(rank, options, device):
    layers = both(f"InstanceNorm{rank}d", 3, **options)
    for training, batch in [(True, (4,)), (True, ()), (False, (2,))]:
        for layer in layers:
            layer.train(training).zero_grad()
        compare_layers(*layers, 2 + normal(*batch, 3, *(4, 2, 3)[:rank]), device=device)


@pytest.mark.parametrize(("mode", "rank"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3)])
def test_grid_sample_matches_pytorch(mode, rank, device):
    rng = np.random.default_rng(0)
    for padding_mode, align_corners in itertools.product(("zeros", "border", "reflection"), (False, True)):
        options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        for size in [(4, 5, 3)[:rank], (1, 2, 2)[:rank]]:
            x, grid = rng.normal(size=(2, 3, *size)), 1.5 * rng.normal(size=(2, *(3, 4, 2)[:rank], rank))
            compare_functions("grid_sample", x, grid, device=device, **options)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 1, 2, 3, 4)])
def test_affine_grid_matches_pytorch(size, align_corners, device):
    theta = normal(2, len(size) - 2, len(size) - 1)
    compare_functions("affine_grid", theta, device=device, arguments=(size, align_corners))


@pytest.mark.parametrize("run", [lambda function: function, td.jit], ids=["eager", "jit"])
def test_points_far_outside_read_zero_and_a_nan_point_reads_nan(run):
    x = td.Tensor([[[[np.inf, 1.0], [1.0, 1.0]]]])
    grid = td.Tensor([[[[-5.0, -5.0], [np.inf, 0.5], [-1e30, 0.5], [np.nan, 0.5]]]])
    close(run(F.grid_sample)(x, grid), [[[[0, 0, 0, np.nan]]]])


@RANKS
def test_max_pool_indices_match_pytorch_also_at_ties(rank, device):
    rng = np.random.default_rng(rank)
    for _ in range(8):
        kernel, x = (
            sizes(rng, rank, 1, 3),
            rng.normal(size=(*choose(rng, (), (2,)), 2, *sizes(rng, rank, 5, 7))).round(),
        )
        options = (sizes(rng, rank, 1, 3), tuple(k // 2 for k in kernel), sizes(rng, rank, 1, 2), True)
        compare_layers(*both(f"MaxPool{rank}d", kernel, *options, choose(rng, True, False)), x, device=device)
        compare_layers(*both(f"AdaptiveMaxPool{rank}d", sizes(rng, rank, 1, 6), True), x, device=device)


@RANKS
def test_unpooling_matches_pytorch(rank, device):
    def round_trip(library, x, given):
        pooled = getattr(library, f"max_pool{rank}d")(x, 2, padding=1, return_indices=True)
        return both(f"MaxUnpool{rank}d", 2, padding=1)[library is TF](*pooled, x.shape if given else None)

    for size, given in [(4, False), (5, True)]:
        calls = [lambda x, library=library, given=given: round_trip(library, x, given) for library in (F, TF)]
        compare(*calls, normal(2, 3, *(size,) * rank), device=device)


def test_a_cell_that_wins_two_windows_is_unpooled_with_its_true_gradient():
    x = td.Tensor([[1.0, 5.0, 2.0]], requires_grad=True)
    y = F.max_unpool1d(*F.max_pool1d(x, 2, 1, return_indices=True), 2, 1)
    y.sum().backward()
    assert y.tolist() == [[0, 5, 0]] and x.grad.tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.fold(F.unfold(F.pixel_shuffle(x, 2), 2, padding=1) ** 2, 8, 2, padding=1),
        lambda x: F.local_response_norm(F.instance_norm(x), 3, 1.0),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        lambda x: F.grid_sample(x, F.affine_grid(x[:, 0, :2, :3], (2, 1, 2, 3)), padding_mode="reflection"),
    ],
    ids=["patches", "norms", "unpooling", "sampling"],
)
def test_jit_and_second_derivatives(function):
    check_transforms(function, normal(2, 4, 4, 4))


X = np.zeros((2, 3, 4, 5), "float32")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: F.pixel_shuffle(X, 2), "multiple of 4 channels"),
        (lambda: F.pixel_unshuffle(X, 2), "multiples of 2"),
        (lambda: F.unfold(X, 5), "smaller kernel"),
        (lambda: F.fold(X[0], 4, 2), r"channels x 4, 9\)"),
        (lambda: F.grid_sample(X, X), r"\(N, H_out, W_out, 2\)"),
        (lambda: F.affine_grid(X[0], X.shape), r"\(N, 2, 3\)"),
        (lambda: F.instance_norm(X[..., :1, :1]), "more than one cell"),
        (lambda: nn.InstanceNorm2d(4)(X), "4 channels on axis 1"),
        (lambda: nn.ZeroPad2d((1, 2, 3))(X), "one number or 4"),
        (lambda: F.max_unpool1d([[1.0]], [[2]], 2), "as output_size.*index 2"),
        (lambda: F.max_unpool1d([[1.0]], [[0]], 2, output_size=[9]), "less than a stride"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        mistake()
