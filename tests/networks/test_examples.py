"""Each network example in a short form."""

import gzip
import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    return lambda name, *arguments: importlib.import_module(name).main(list(map(str, arguments)))


def noisy_templates(count, side):
    """Ten classes that any of the networks can learn in a few steps."""
    rng, y = np.random.default_rng(0), np.arange(count) % 10
    templates = rng.integers(2, size=(10, 4, 4)).repeat(side // 4, axis=1).repeat(side // 4, axis=2)
    return (200 * templates[y] + rng.integers(50, size=(count, side, side))).astype("uint8"), y.astype("uint8")


def test_the_demo_trains_reports_and_draws(example, capsys):
    x, y = noisy_templates(300, 28)
    np.savez("digits.npz", x=x, y=y)
    curves = example("demo", "--data", "digits.npz", "--seeds", 1, "--epochs", 4)
    assert all(runs[0, -1] > 80 for runs in curves.values())
    printed = capsys.readouterr().out
    assert "Net-5   5194     1060" in printed and "200 images to train and 100 to test" in printed
    assert Path("output/learning_curves.png").stat().st_size and "<svg" in Path("output/net5_graph.svg").read_text()


def test_the_default_digits_are_split_and_reduced_to_16x16(example):
    digits = importlib.import_module("digits")
    data = digits.prepare(digits.read(None), 16, seed=0)
    assert data.x_train.shape == (4000, 1, 16, 16) and np.bincount(data.y_test).tolist() == [100] * 10
    assert (data.x_train.min(), data.x_train.max()) == pytest.approx((-1, 1))


X, Y = noisy_templates(30, 16)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"not an archive", "not a zip file"),
        ({"x_train": X, "y_train": Y}, "lacks x_test and y_test"),
        ({"x": X[:, 1:], "y": Y}, r"shape \(30, 15, 16\)"),
        ({"x": X, "y": Y[1:]}, r"shape \(29,\)"),
        ({"x": X, "y": Y + 1}, "digits 0 to 9"),
        ({"x": X * np.nan, "y": Y}, "finite"),
        ({"x": X.astype(object), "y": Y}, "Object arrays"),
        ({"x": X[:10], "y": Y[:10]}, "too few"),
    ],
)
def test_a_missing_or_misshapen_file_of_digits_is_explained(example, content, message):
    if isinstance(content, bytes):
        Path("digits.npz").write_bytes(content)
    elif content:
        np.savez("digits.npz", **content)
    with pytest.raises(SystemExit, match=f"digits.npz: .*{message}"):
        example("demo", "--data", "digits.npz")


def test_lenet_learns(example):
    x, y = noisy_templates(700, 28)
    np.savez("digits.npz", x_train=x[:640], y_train=y[:640], x_test=x[640:], y_test=y[640:])
    assert example("lenet", "--data", "digits.npz", "--epochs", 4) > 0.9


def test_the_transformer_learns_a_repeating_text(example):
    Path("text.gz").write_bytes(gzip.compress("the naïve cat sat. ".encode() * 50))
    loss, baseline = example("transformer", "--data", "text.gz", "--steps", 60, "--context", 8, "--layers", 1)
    assert loss < baseline / 4
    assert "naïve" in Path("output/transformer_sample.txt").read_text(encoding="utf-8")


def test_the_ctc_reader_learns_lines_of_changing_length(example):
    x, y = noisy_templates(300, 16)
    np.savez("digits.npz", x=x, y=y)
    assert example("ctc", "--data", "digits.npz", "--steps", 200)[0] < 0.1


def test_the_graph_attention_network_labels_noisy_nodes(example):
    x, y = noisy_templates(400, 16)
    np.savez("digits.npz", x=x + np.random.default_rng(0).normal(0, 120, x.shape), y=y)
    assert example("graph_attention", "--data", "digits.npz", "--steps", 60)[0] > 0.95


def test_graph_attention_equals_its_formula_on_the_adjacency_matrix(example):
    layer, rng = importlib.import_module("graph_attention").GraphAttention(3, 1, 2).eval(), np.random.default_rng(0)
    x, linked = rng.standard_normal((6, 3), "float32"), (rng.random((6, 6)) < 0.4) | np.eye(6, dtype=bool)
    h = layer.project(x).numpy()
    scores = h @ layer.receiving.numpy().T + layer.sending.numpy() @ h.T
    weights = np.exp(np.maximum(scores, 0.2 * scores)) * linked
    targets, sources = np.nonzero(linked)
    np.testing.assert_allclose(layer(x, sources, targets).numpy(), weights @ h / weights.sum(1)[:, None], atol=1e-6)


def test_gpt2_writes_what_pytorch_writes(example, monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)  # Other tests keep it at one.
    gpt2, rng = importlib.import_module("gpt2"), np.random.default_rng(0)
    config = {"n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 16, "vocab_size": 50, "layer_norm_epsilon": 1e-5}
    shapes = {"wte.weight": (50, 8), "wpe.weight": (16, 8), "ln_f.weight": (8,), "ln_f.bias": (8,)}
    for block in ("h.0.", "h.1."):
        for part, shape in zip(gpt2.NAMES, [(8,), (8, 24), (8, 8), (8,), (8, 32), (32, 8)]):
            shapes |= {f"{block}{part}weight": shape, f"{block}{part}bias": shape[-1:]}
    weights = {name: rng.standard_normal(shape, "float32") / len(name) ** 0.5 for name, shape in shapes.items()}
    weights["ln_f.weight"] *= 30
    weights["wpe.weight"] *= 10
    expected, model = gpt2.pytorch_writer(config, weights, 16)([3, 1, 4], 12), gpt2.load(config, weights)
    assert len(set(expected)) > 3
    for write in (gpt2.writer(model, 16), gpt2.writer(model, 15, run=lambda function: function)):
        assert write([3, 1, 4], 12) == write([3, 1, 4], 12) == expected


@pytest.mark.parametrize(("frequency", "damping"), [(0.7, 0.05), (1.8, 0.1)])
def test_the_physics_informed_network_finds_an_oscillators_constants(example, frequency, damping):
    t = np.linspace(0, 10, 40)
    u = 30 * np.exp(-damping * frequency * t) * np.sin(frequency * np.sqrt(1 - damping**2) * t)
    np.savetxt("swing.csv", np.stack([t + 100, u], axis=1), delimiter=",", header="time,angle")
    assert example("physics", "--data", "swing.csv", "--steps", 2000) == pytest.approx((frequency, damping), abs=0.02)


@pytest.mark.parametrize("name", ["transformer", "physics"])
def test_missing_or_short_data_is_explained(example, name):
    with pytest.raises(SystemExit, match=r"Cannot .*data\.txt"):
        example(name, "--data", "data.txt")
    Path("data.txt").write_text("t,u\n0,1\n")
    with pytest.raises(SystemExit, match="needs"):
        example(name, "--data", "data.txt")
