"""Distances, and the losses of margins and likelihoods, against PyTorch."""

import math

import numpy as np
import pytest
import torch

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.networks.oracle import both, check_transforms, close, compare, compare_layers
from tinygrad_de import nn

RNG = np.random.default_rng(0)
A, B, C = RNG.normal(size=(3, 6, 4))
SIGNS, COUNTS = np.array([1, -1, -1, 1, 1, -1]), RNG.poisson(2, size=(6, 4)).astype(float)
LOSSES = [
    ("TripletMarginLoss", {}, (A, B, C)),
    ("TripletMarginLoss", {"margin": 0.5, "p": 1, "swap": True}, (A, B, C)),
    ("TripletMarginWithDistanceLoss", {"distance_function": lambda a, b: ((a - b) ** 2).sum(1)}, (A, B, C)),
    ("MarginRankingLoss", {"margin": 0.3}, (A[:, 0], B[:, 0], SIGNS)),
    ("MarginRankingLoss", {}, (A[:, :1], B, SIGNS[:, None])),
    ("HingeEmbeddingLoss", {"margin": 0.5}, (A[:, 0], SIGNS)),
    ("CosineEmbeddingLoss", {"margin": -0.2}, (A, B, SIGNS)),
    ("SoftMarginLoss", {}, (A, np.sign(B).astype(int))),
    ("MultiLabelSoftMarginLoss", {}, (A, (B > 0).astype(float))),
    ("MultiMarginLoss", {}, (A, B.argmax(1))),
    ("MultiMarginLoss", {"p": 2, "margin": 0.5, "weight": abs(C[0])}, (A, B.argmax(1))),
    ("GaussianNLLLoss", {}, (A, B, C**2)),
    ("GaussianNLLLoss", {"full": True, "eps": 0.5}, (A, B, C[:, 0] ** 2)),
    ("PoissonNLLLoss", {}, (A, COUNTS)),
    ("PoissonNLLLoss", {"log_input": False, "full": True}, (A**2, COUNTS + 0.5)),
]


@pytest.mark.parametrize(("name", "options", "inputs"), LOSSES, ids=[row[0] for row in LOSSES])
def test_losses_match_pytorch(name, options, inputs, device):
    for reduction in ("mean", "sum", "none"):
        converted = {key: torch.tensor(x) if key == "weight" else x for key, x in options.items()}
        layers = (
            getattr(nn, name)(reduction=reduction, **options),
            getattr(torch.nn, name)(reduction=reduction, **converted),
        )
        compare_layers(*layers, *inputs, device=device)


def test_losses_under_jit_and_their_second_derivatives():
    def losses(a, b, c, signs):
        return [
            F.triplet_margin_loss(a, b, c, swap=True),
            F.margin_ranking_loss(a[:, 0], b[:, 0], signs) + F.hinge_embedding_loss(a[:, 0], signs),
            F.cosine_embedding_loss(a, b, signs) + F.multi_margin_loss(a, signs + 1),
            F.gaussian_nll_loss(a, b, c * c + 1) + F.poisson_nll_loss(a, b * b),
        ]

    check_transforms(losses, A, B, C, SIGNS)


def test_distances_under_jit_and_their_second_derivatives():
    def distances(a, b, weight):
        return F.cdist(a, b), F.cosine_similarity(a[:, None], b, -1), F.bilinear(F.softshrink(a), b, weight)

    check_transforms(distances, A, B, RNG.normal(size=(2, 4, 4)))


def test_equal_scores_are_pulled_apart():
    x = td.zeros(2, requires_grad=True)
    F.margin_ranking_loss(x, td.zeros(2), [1, -1], reduction="sum").backward()
    assert x.grad.tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (("CosineSimilarity",), [(3, 4), (3, 4)]), (("CosineSimilarity", -1), [(3, 1, 4), (5, 4)]),
        (("CosineSimilarity", 1), [(2, 1, 3), (4, 3)]), (("CosineSimilarity", 0), [(4,), (4,)]),
        (("PairwiseDistance",), [(3, 4), (4,)]), (("PairwiseDistance", 3, 0.1, True), [(3, 4), (3, 4)]),
        (("Bilinear", 3, 4, 2), [(5, 2, 3), (5, 2, 4)]), (("Bilinear", 3, 4, 2, False), [(3,), (4,)]),
    ],
    ids=str,
)  # fmt: skip
def test_layers_of_two_inputs_match_pytorch(layer, shapes, device):
    compare_layers(*both(*layer), *[RNG.normal(size=shape) for shape in shapes], device=device)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])
def test_cdist_matches_pytorch(p, device):
    x1, x2 = RNG.normal(size=(2, 1, 4, 3)), RNG.normal(size=(3, 5, 3))
    if p == 0:
        close(F.cdist(td.Tensor(x1, device=device), td.Tensor(x2, device=device), 0), np.full((2, 3, 4, 5), 3))
    else:
        compare(lambda a, b: F.cdist(a, b, p), lambda a, b: torch.cdist(a, b, p), x1, x2, device=device)


@pytest.mark.parametrize("run", [lambda function: function, td.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("features", [3, 40])
def test_close_points_far_from_the_origin_keep_their_distances_and_finite_gradients(run, features):
    points = (1000 + RNG.normal(size=(5, features)) / 10).astype("float32")
    points[0] = 0
    exact = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    expected = torch.cdist(exact, exact, compute_mode="donot_use_mm_for_euclid_dist")
    expected.sum().backward()
    distances = run(F.cdist)(td.Tensor(points), td.Tensor(points))
    assert not np.diagonal(distances.numpy()).any()
    close(distances, expected, 1e-6)
    close(run(td.grad(lambda x: F.cdist(x, x).sum()))(td.Tensor(points)), exact.grad, 1e-5)


def test_cdist_in_blocks_matches_pytorch(device):
    x1, x2 = RNG.normal(size=(2, 101, 30)), RNG.normal(size=(100, 30))
    compare(lambda a, b: F.cdist(a, b, 1), lambda a, b: torch.cdist(a, b, 1), x1, x2, device=device)


def test_the_cosine_with_a_zero_vector_is_zero():
    assert F.cosine_similarity([[0.0, 0.0]], [[1.0, 2.0]]).tolist() == [0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: F.cdist(A, B.T), r"\(..., P, D\)"),
        (lambda: F.cdist(A, B, -1), "p must be"),
        (lambda: F.pairwise_distance(A, B.T), "do not broadcast"),
        (lambda: nn.Bilinear(4, 3, 1)(A, B), r"\(..., in2\)"),
        (lambda: F.margin_ranking_loss(A[:, :1], B[:, :1], SIGNS), r"must have shape \(6, 1\)"),
        (lambda: F.margin_ranking_loss(A[:, :1], B[:, 0], 1), "equally many axes"),
        (lambda: F.cosine_embedding_loss(A, B, SIGNS > 0), r"2 \* y - 1"),
        (lambda: td.jit(F.hinge_embedding_loss)(A[:, 0], SIGNS + 1), r"2 \* y - 1"),
        (lambda: F.triplet_margin_loss(A, B, C[0]), "equally many axes"),
        (lambda: F.multi_margin_loss(A, SIGNS), "label -1"),
        (lambda: F.gaussian_nll_loss(A, B, C), "negative"),
        (lambda: F.gaussian_nll_loss(A, B, C[0] ** 2), "var has shape"),
        (lambda: F.poisson_nll_loss(A[:, :1], B[:, 0]), "must be equal"),
        (lambda: F.softshrink(A, -1), "at least 0"),
        (lambda: nn.CosineSimilarity(dim=1), "Write axis="),
        (lambda: nn.ReLU(inplace=True), "Leave out inplace"),
        (lambda: nn.Threshold(0.1), r"Threshold: missing .*\(threshold, value\)"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        mistake()
