"""The variational autoencoder and the Gaussian process, in a short form."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _beside_the_examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)


def test_the_autoencoder_beats_independent_pixels():
    y = np.arange(150) % 10
    np.savez("digits.npz", x=np.random.default_rng(0).integers(2, size=(10, 28, 28))[y], y=y)
    baseline, elbo, tighter = importlib.import_module("vae").main(["--data", "digits.npz", "--epochs", "80"]).values()
    assert tighter < elbo < baseline / 2 and Path("output/vae.png").stat().st_size


def test_the_gaussian_process_nears_its_closed_form():
    learned, exact = importlib.import_module("gaussian_process").main(["--points", "100", "--steps", "1500"])
    assert exact[0] - 0.5 < learned[0] < exact[0]
    np.testing.assert_allclose(learned[1], exact[1], atol=0.01)
    np.testing.assert_allclose(learned[2], exact[2], rtol=0.1)
