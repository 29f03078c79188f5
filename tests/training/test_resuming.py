"""A resumed run is the same experiment, or is refused with what differs."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim
from tinygrad_de.optim.lr_scheduler import LambdaLR, OneCycleLR, StepLR
from tinygrad_de.training import TrainingStopped

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3) ** 3
Y = np.arange(8) % 2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def run(path, epochs, data=(X, Y), loss=F.cross_entropy, layer=None, lr=0.05, schedule=None, seed=0, **options):
    td.manual_seed(seed)
    np.random.seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3) if layer is None else layer, nn.Linear(4, 2))
    optimizer = optim.Adam(model.parameters(), lr=lr)
    options = {"batch_size": 4, "validation": (X, 1 - Y), "patience": 9, "compiled": False} | options
    options |= {"schedule": schedule and schedule(optimizer), "checkpoint": path, "resume": True}
    if options.get("average"):
        options["average"] = optim.swa_utils.AveragedModel(model)
    history = td.fit(model, data, loss, optimizer, epochs=epochs, progress=False, **options)
    return history, options.get("average") or model


def values(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


class Augmented:
    def __init__(self, labels=Y):
        self.labels = labels

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + np.random.rand(3), self.labels[row]


class Long(Augmented):
    def __init__(self, changed=None):
        self.changed = changed

    def __len__(self):
        return 200

    def __getitem__(self, row):
        return X[row % 8] + np.random.rand(3) + (row == self.changed), Y[row % 8]


def shuffled_batches():
    return ((X[rows], Y[rows]) for rows in np.random.permutation(8).reshape(2, 4))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"data": (X[::-1], Y)}, "other training data: array 0"),
        ({}, {"validation": (X, Y)}, "other validation data: array 1"),
        ({"data": Augmented()}, {"data": Augmented(1 - Y)}, "other training data: array 1"),
        ({"data": [(X, Y)], "batch_size": None}, {"data": [(-X, Y)]}, "other training data"),
        ({"data": Long(), "batch_size": 64}, {"data": Long(101)}, "other training data: array 0"),
        ({"data": [(X, Y)] * 3, "batch_size": None}, {"data": [(X, Y)] * 2 + [(X, 1 - Y)]}, "other training data"),
        ({"layer": lambda x: x.clip(-50, 50)}, {"layer": lambda x: x.clip(-50, 60)}, "other constants"),
        ({}, {"layer": nn.Tanh()}, "another forward"),
        ({"data": Augmented()}, {"layer": nn.Dropout(0.2)}, "another forward"),
        ({}, {"loss": nn.CrossEntropyLoss(label_smoothing=0.3)}, "another loss"),
        ({"layer": nn.Identity()}, {"layer": td.Tensor.detach}, "another gradient"),
        ({"metrics": {"m": F.cross_entropy}}, {"metrics": {"m": F.nll_loss}}, "another metric m"),
        ({}, {"penalty": lambda: td.Tensor(1.0)}, "another penalty"),
        ({}, {"lr": 0.01}, "lr of group 0 0.05, not 0.01"),
        ({}, {"clip_norm": 1.0}, "clip_norm None, not 1.0"),
        ({"schedule": lambda o: StepLR(o, 2)}, {"schedule": lambda o: StepLR(o, 3)}, "step_size of StepLR 2, not 3"),
        ({"schedule": lambda o: LambdaLR(o, abs)}, {"schedule": lambda o: LambdaLR(o, np.sin)}, "another lr_lambda"),
    ],
)
def test_another_experiment_is_refused_with_what_differs(path, first, second, message):
    run(path, 1, **first)
    content = path.read_bytes()
    with pytest.raises(td.CheckpointError, match=message):
        run(path, 2, **first | second)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "options",
    [
        {"data": Augmented()},
        {"data": shuffled_batches, "batch_size": None},
        {"schedule": lambda o: OneCycleLR(o, 0.1, 8), "average": True},
        {"layer": nn.BatchNorm1d(4, affine=False, track_running_stats=False), "loss": nn.CrossEntropyLoss([1, 2])},
    ],
)
def test_a_longer_run_goes_on_from_the_last_weights_bit_for_bit(path, options):
    history, model = run(path.with_name("whole"), 4, **options)
    run(path, 2, **options)
    resumed = run(path, 4, seed=5, **options)
    assert (resumed[0], values(resumed[1])) == (history, values(model))


def test_what_cannot_be_compared_does_not_resume_silently(path):
    class OwnNoise(Augmented):
        def __getitem__(self, row):
            return X[row] + np.random.default_rng().random(3), Y[row]

    run(path, 1, data=OwnNoise(), layer=nn.Identity())
    with pytest.warns(UserWarning, match="cannot be compared"):
        run(path, 2, data=OwnNoise(), layer=nn.Identity())
    path.unlink()
    run(path, 1, layer=nn.Identity())
    with pytest.warns(UserWarning, match="other operations"):
        run(path, 2, layer=lambda x: x.clip(-50, 50))
    path.unlink()
    run(path, 1, data=shuffled_batches(), batch_size=None)
    with pytest.raises(td.CheckpointError, match="a generator cannot be compared"):
        run(path, 1, data=shuffled_batches(), batch_size=None)


def test_parameters_outside_the_model_resume_too(path):
    def train(path, epochs):
        td.manual_seed(0)
        model, scale, shift = nn.Linear(3, 2), nn.Parameter(1.0), nn.Parameter(0.5)
        optimizer = optim.Adam([*model.parameters(), scale, shift], lr=0.1)

        def loss(output, y):
            return F.cross_entropy(output * scale, y) + shift**2

        td.fit(model, (X, Y), loss, optimizer, epochs=epochs, checkpoint=path, resume=True, progress=False)
        return values(model), scale.item(), shift.item()

    train(path, 1)
    assert train(path, 3) == train(path.with_name("whole"), 3)


def test_the_file_holds_the_weights_that_fit_returned(path):
    def loaded():
        model = run(path.with_name("other"), 1)[1]
        td.load(path, model=model)
        return values(model)

    for epochs in (3, 3, 4):
        history, model = run(path, epochs)
        assert history.best_epoch < history.epochs
        assert loaded() == values(model)

    def interrupt(history):
        if history.epochs == 2:
            raise KeyboardInterrupt

    path.unlink()
    with pytest.warns(TrainingStopped):
        model = run(path, 3, patience=None, callback=interrupt)[1]
    assert loaded() == values(model)


def test_a_run_from_format_version_1_continues_as_it_did(path):
    shutil.copy(Path(__file__).parents[1] / "files" / "version_1_fit.safetensors", path)
    history = run(path, 4, seed=3)[0]
    np.testing.assert_allclose(history["loss"], [0.7687659, 0.7043054, 0.6745223, 0.6425381], rtol=1e-5)
    assert run(path, 5)[0].epochs == 5
