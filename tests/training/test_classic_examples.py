"""Every classic example runs in its short form."""

import runpy
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest

import tinygrad_de as td

FOLDER = Path(__file__).parents[2] / "examples" / "classic"
EXAMPLES = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem not in ("lesson", "series_csv"))


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    with matplotlib.rc_context():
        yield lambda name: runpy.run_path(str(FOLDER / f"{name}.py"))


def short_form(load, name, folder, *more):
    return load(name)["main"](["--quick", "--seeds", "1", "--output", str(folder), *more])


CLAIMS = {
    "perceptron": lambda errors: max(errors["perceptron"]) < 20,
    "backpropagation": lambda differences: max(differences.values()) < 1e-12,
    "recurrent": lambda differences: max(differences) < 1e-10,
    "learning_rates": lambda paths: all(np.allclose(path, (1 - k) ** np.arange(7)) for k, path in paths.items()),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_draws_its_figure(name, load, tmp_path, capsys):
    results = short_form(load, name, tmp_path)
    assert (tmp_path / f"classic-{name.replace('_', '-')}.png").stat().st_size > 1000
    assert "nan" not in capsys.readouterr().out.split()
    assert CLAIMS.get(name, len)(results)


def test_weight_decay_trades_training_error_for_test_error(load):
    example = load("weight_decay")
    data, errors = example["simulate"](), []
    for decay in example["DECAYS"]:
        model = example["train"](data["x"], data["y"], decay, steps=10_000)
        on_training = np.mean((model(data["x"]).numpy()[:, 0] > 0) != data["y"])
        errors.append((on_training, example["error_on_grid"](data, model(data["xnew"]).numpy()[:, 0] > 0)))
    assert errors[0][0] < errors[1][0]
    assert errors[0][1] > errors[1][1] > example["error_on_grid"](data, data["prob"] > 0.5)


def test_decay_lowers_the_test_error_and_its_spread_over_starts(load):
    example, generator = load("decay_sweep"), np.random.default_rng(0)
    data, test = example["sample"](generator, 100), example["sample"](generator, 2000)
    without, decayed = (
        [example["relative_error"](example["train"](*data, decay, 3000), *test) for _ in range(3)]
        for decay in (0, 0.07)
    )
    assert 1 < max(decayed) < min(without)
    assert np.ptp(decayed) < np.ptp(without)


def test_learned_units_beat_fixed_ones_and_stay_under_barrons_bound(load):
    example, generator = load("barron"), np.random.default_rng(0)
    data = list(example["problem"](generator, 5, 600))
    (_, few), (fixed, many) = (
        example["fixed_and_learned"](example["random_units"](generator, 5, units), *data, 1000) for units in (2, 16)
    )
    assert many < few / 8  # At least as fast as 1 / n.
    assert many < min(fixed / 10, (2 * example["FREQUENCY"]) ** 2 / 16)


def test_narx_forecasts_a_users_file_and_admits_to_no_skill_on_noise(load, tmp_path, capsys):
    path = tmp_path / "noise.csv"
    prices = np.exp(0.01 * td.randn(300, 2).numpy().cumsum(axis=0))
    np.savetxt(path, prices, delimiter=",", header="a,b", comments="")
    errors = short_form(load, "narx", tmp_path, "--data", str(path), "--target", "a", "--inputs", "b", "--log-returns")
    assert errors["naive"] == [pytest.approx(np.sqrt(np.mean(np.diff(np.log(prices[-91:, 0])) ** 2)), rel=1e-4)]
    assert "No skill" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        short_form(load, "narx", tmp_path, "--data", str(path), "--target", "c")
    assert "no column 'c'" in capsys.readouterr().err


@pytest.mark.parametrize("future_given", [False, True])
def test_narx_saves_a_forecast_beyond_the_last_row(load, tmp_path, future_given):
    u = np.random.default_rng(0).normal(size=66)
    y = 5 + np.sin(np.arange(66) / 2) + (np.roll(u, 1) if future_given else 0)
    frame = pd.DataFrame({"y": y, "u": u}, pd.date_range("2019-01-01", periods=66, freq="MS", name="Month"))
    frame.iloc[60:, 0] = np.nan
    frame.iloc[: 66 if future_given else 60][::-1].to_csv(tmp_path / "data.csv", sep=";", decimal=",")
    options = ["--data", str(tmp_path / "data.csv"), "--target", "y", "--inputs", "u", "--horizon", "6", "--lags", "3"]
    short_form(load, "narx", tmp_path, *options)
    saved = pd.read_csv(tmp_path / "narx-forecast.csv")
    assert saved["Month"].tolist() == [f"2024-0{month}-01" for month in range(1, 7)]
    np.testing.assert_allclose(saved["y"], y[60:], atol=1e-3)
