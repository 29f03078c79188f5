"""`fit`: what it computes, when it stops, and what it leaves behind."""

import copy
import math

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim
from tinygrad_de.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from tinygrad_de.training import TrainingStopped, accuracy, evaluate, l2_penalty

GENERATOR = np.random.default_rng(0)
X, NOISE = GENERATOR.normal(size=(2, 20, 3))
Y = X[:, :1] - X[:, 1:2] + NOISE[:, :1]
DATA, HELD_OUT = (X[:12], Y[:12]), (X[12:], Y[12:])


def network(dropout=0.0):
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))


def fit(model, data=DATA, loss=F.mse_loss, optimizer=None, **options):
    return td.fit(model, data, loss, optimizer, **{"progress": False, "compiled": False, "epochs": 3} | options)


def weights(model):
    return np.concatenate([tensor.numpy().ravel() for tensor in model.state_dict().values()])


@pytest.mark.parametrize(("batch_size", "compiled"), [(5, False), (5, True), (1, True)])
def test_fit_equals_a_loop_written_by_hand(batch_size, compiled, device):
    ours = network(dropout=0.3).to(device, "float64")
    theirs = copy.deepcopy(ours)

    def setup(model):
        td.manual_seed(1)
        optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
        return td.DataLoader(DATA, batch_size, shuffle=True), optimizer, StepLR(optimizer, 2, 0.9)

    loader, optimizer, schedule = setup(theirs)
    expected = []
    for _ in range(2):
        expected.append(0)
        for x, y in loader:
            optimizer.zero_grad()
            loss = F.mse_loss(theirs(td.Tensor(x, device=device)), td.Tensor(y, device=device))
            (loss + l2_penalty(theirs, 0.5, examples=12)).backward()
            optim.clip_grad_norm_(theirs.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            expected[-1] += loss.item() * len(x) / 12

    loader, optimizer, schedule = setup(ours)
    options = {"schedule": schedule, "schedule_every": "batch", "clip_norm": 1.0, "compiled": compiled, "epochs": 2}
    history = fit(ours, loader, optimizer=optimizer, penalty=lambda: l2_penalty(ours, 0.5, examples=12), **options)
    np.testing.assert_allclose(history["loss"], expected, rtol=1e-10)
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=1e-10)


@pytest.mark.parametrize("compiled", [False, True])
def test_validation_runs_in_eval_mode_and_changes_nothing(compiled):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))
    twin, metrics = copy.deepcopy(model), {"absolute": F.l1_loss}
    td.manual_seed(1)
    history = fit(model, batch_size=6, validation=HELD_OUT, metrics=metrics, compiled=compiled)
    td.manual_seed(1)
    fit(twin, batch_size=6, metrics=metrics, compiled=compiled)
    assert np.array_equal(weights(model), weights(twin))
    assert model.training
    errors = model.eval()(HELD_OUT[0].astype("float32")).numpy() - HELD_OUT[1]
    assert history["validation_loss"][-1] == pytest.approx(np.mean(errors**2), rel=1e-5)
    assert history["validation_absolute"][-1] == pytest.approx(np.abs(errors).mean(), rel=1e-5)


def test_a_layer_in_eval_mode_stays_so_but_a_model_in_eval_mode_is_trained():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    model[0].eval()
    fit(model, validation=HELD_OUT)
    assert not model[0].running_mean.numpy().any()
    fit(model.eval())
    assert model[0].running_mean.numpy().all()
    assert not model.training


def test_several_inputs_go_to_the_model_in_order():
    class Difference(nn.Module):
        def __init__(self):
            self.scale = nn.Parameter(0.0)

        def forward(self, a, b):
            return self.scale * (a - b)

    model = Difference()
    fit(model, (X, NOISE, 2 * (X - NOISE)), optimizer=optim.LBFGS(model.parameters()), compiled=True)
    assert model.scale.item() == pytest.approx(2, abs=1e-4)


def test_stopped_training_restores_the_best_weights():
    model, seen = network(), []
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    history = fit(
        model, optimizer=optimizer, validation=HELD_OUT, patience=5, epochs=500, compiled=True,
        callback=lambda _: seen.append(weights(model)),
    )  # fmt: skip
    assert (history.stopped, history.epochs) == ("patience", history.best_epoch + 5)
    assert history.best_epoch == np.argmin(history["validation_loss"]) + 1
    assert history["loss"][-1] < history["loss"][history.best_epoch - 1]
    assert np.array_equal(weights(model), seen[history.best_epoch - 1])


@pytest.mark.parametrize(("rate", "batch_size", "compiled"), [(1e30, 4, True), (1e30, 12, False), (30.0, 12, False)])
def test_a_diverging_run_stops_with_advice_and_its_last_good_state(rate, batch_size, compiled):
    model, seen = network(), []
    optimizer = optim.SGD(model.parameters(), lr=0.02, momentum=0.1)

    def sabotage(history):
        seen.append(weights(model))
        if history.epochs == 3:
            optimizer.lr = rate

    options = {"optimizer": optimizer, "batch_size": batch_size, "compiled": compiled}
    with pytest.warns(TrainingStopped, match=r"diverged .* after epoch 3\. Lower the learning rate"):
        history = fit(model, callback=sabotage, epochs=50, **options)
    assert history.stopped == "diverged"
    assert np.array_equal(weights(model), seen[2])
    optimizer.lr = 0.02
    assert fit(model, **options)["loss"][-1] < history["loss"][2]


def test_a_last_update_that_ruins_the_weights_is_noticed():
    model = network()
    before = weights(model)
    with pytest.warns(TrainingStopped, match="a weight became NaN or infinite.*started with"):
        fit(model, (X, Y * 1e10), optimizer=optim.SGD(model.parameters(), lr=1e38), epochs=1)
    assert np.array_equal(weights(model), before)


def test_ctrl_c_leaves_a_usable_model():
    model, calls = network(dropout=0.5), []
    before = weights(model)

    def loss(output, target):
        calls.append(model.training)
        if calls.count(False) == 4:  # In the third epoch's validation.
            raise KeyboardInterrupt
        return F.mse_loss(output, target)

    with pytest.warns(TrainingStopped, match="interrupted after 2"):
        history = fit(model, loss=loss, validation=HELD_OUT, epochs=9)
    assert (history.stopped, history.epochs, model[2].training) == ("interrupted", 2, True)
    assert np.isfinite(weights(model)).all()
    assert not np.array_equal(weights(model), before)


def spoiled(array, value):
    array = array.copy()
    array[7, 0] = value
    return array


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (spoiled(X, math.nan), Y)}, "input 0 has NaN or infinity in 1 of 20 rows, first in row 7"),
        ({"data": (X, spoiled(Y, math.inf))}, "y has NaN or infinity"),
        ({"data": (spoiled(X, 1e300), Y)}, "in the model's dtype float32"),
        ({"data": (X, Y[1:])}, r"\(20, 3\) and \(19, 1\) differ in length"),
        ({"data": (X, Y.astype(str))}, "not numbers"),
        ({"data": (X, Y[:, 0])}, r"\(20, 1\).*\(20,\)"),
        ({"data": (X,)}, "one array"),
        ({"validation": (spoiled(X, math.nan), Y)}, r"\(validation\): input 0 has NaN"),
        ({"validation": (X[:, :2], Y)}, r"\(20, 2\)"),
        ({"patience": 2}, "needs validation"),
        ({"validation": 0.2}, "td.training.split"),
        ({"loss": nn.MSELoss}, r"instance: MSELoss\(\)"),
        ({"data": list(zip(X, X))}, "may be examples or batches"),
        ({"data": [(spoiled(X, math.nan), Y), (X, Y)]}, "input 0 of batch 0 has NaN"),
        ({"data": (batch for batch in [DATA])}, "used up after one epoch"),
        ({"data": lambda: [DATA], "batch_size": 4}, "takes no batch_size"),
        ({"data": lambda: [{"x": X, "y": Y}]}, r"got a dict. Pass \(x, y\)"),
        ({"epochs": 2.5}, "epochs must be an integer"),
        ({"resume": True}, "checkpoint=path"),
        ({"checkpoint": "no/such/folder/run.safetensors"}, "does not exist"),
        ({"metrics": ["accuracy"]}, "td.training.accuracy"),
        ({"metrics": [F.l1_loss, F.l1_loss]}, "share a name"),
        ({"loss": lambda output, y: output - y}, "not one element"),
        ({"optimizer": optim.SGD(network().parameters(), lr=1)}, "no trainable parameter of this model"),
        ({"schedule": StepLR(optim.SGD(network().parameters(), lr=1), 1)}, "another optimizer"),
        ({"data": td.DataLoader(DATA), "batch_size": 4}, "its own batch_size"),
    ],
)
def test_bad_input_is_refused_before_any_training(options, message):
    model = network()
    before = weights(model)
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        fit(model, **options)
    assert np.array_equal(weights(model), before)


def test_a_plateau_schedule_watches_the_validation_loss():
    model = nn.Linear(3, 1)
    model.weight.assign(0)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    schedule = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    fit(model, (X, Y), optimizer=optimizer, schedule=schedule, validation=(X, -Y))
    assert optimizer.lr == 0.025


def checkpointed_run(seed, path, batch_size, **options):
    td.manual_seed(seed)
    model = network(dropout=0.2)
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    settings = {"validation": HELD_OUT, "patience": 4, "epochs": 60, "schedule": StepLR(optimizer, 3, 0.9)} | options
    history = fit(model, optimizer=optimizer, batch_size=batch_size, checkpoint=path, resume=True, **settings)
    return history, weights(model), td.rand(1).item()


@pytest.mark.parametrize(("batch_size", "compiled"), [(5, False), (4, True), (1, True)])
def test_a_resumed_run_continues_bit_for_bit(tmp_path, batch_size, compiled):
    history, final, random = checkpointed_run(0, tmp_path / "whole", batch_size, compiled=compiled)
    assert history.stopped == "patience"

    def interrupt(so_far):  # After the best epoch, so that its weights and the patience used must come from the file.
        if so_far.epochs == history.epochs - 1:
            raise KeyboardInterrupt

    with pytest.warns(TrainingStopped):
        checkpointed_run(0, tmp_path / "parts", batch_size, compiled=compiled, callback=interrupt)
    for _ in range(2):  # A run that has ended stays ended.
        resumed = checkpointed_run(99, tmp_path / "parts", batch_size, compiled=compiled)
        assert (resumed[0], resumed[2]) == (history, random)
        assert np.array_equal(resumed[1], final)


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    model, path = network(), tmp_path / "run.safetensors"
    before = weights(model)
    td.save(path, model=network())
    with pytest.raises(ValueError, match="not written by fit"):
        fit(model, checkpoint=path, resume=True)
    fit(network(), checkpoint=path, batch_size=4)
    with pytest.raises(ValueError, match="batch size 4, not 6"):
        fit(model, checkpoint=path, resume=True, batch_size=6)
    assert np.array_equal(weights(model), before)


def test_the_bar_shows_the_numbers_and_the_history_plots_itself(tmp_path, capsys):
    labels = (X[:, 0] > 0).astype(int)
    data = X, labels
    history = fit(nn.Linear(3, 2), data, F.cross_entropy, validation=data, metrics=[accuracy], progress=True)
    assert f"epoch 3/3, {history.latest()}" in capsys.readouterr().err
    figure = history.plot(tmp_path / "history.svg")
    assert [panel.get_ylabel() for panel in figure.axes] == ["loss", "accuracy"]
    assert list(figure.axes[1].lines[1].get_ydata()) == history["validation_accuracy"]
    assert (tmp_path / "history.svg").exists()


def test_a_notebook_gets_a_plot_once_as_the_cells_value():
    from matplotlib import pyplot

    opened = pyplot.get_fignums()
    assert td.training.History({"loss": [2.0, 1.0]}).plot()._repr_png_().startswith(b"\x89PNG")
    assert pyplot.get_fignums() == opened


def test_evaluate_weighs_a_short_batch_by_its_size():
    found = evaluate(nn.Identity(), (X, NOISE), F.mse_loss, batch_size=7)
    assert found == {"loss": pytest.approx(np.mean((X - NOISE) ** 2))}


def test_accuracy_takes_labels_one_hot_rows_and_single_logits():
    logits, labels = np.array([[2.0, 1], [0, 1], [3, 0], [0, 5]]), np.array([0, 1, 1, 1])
    assert accuracy(logits, labels).item() == accuracy(logits, np.eye(2)[labels]).item() == 0.75
    assert accuracy(logits[:, 1:] - logits[:, :1], labels).item() == 0.75
    with pytest.raises(ValueError, match=r"\(4, 2\).*\(4, 1\)"):
        accuracy(logits, labels[:, None])


def test_lbfgs_forgets_the_curvature_of_a_diverged_run():
    model = nn.Linear(3, 1)
    optimizer = optim.LBFGS(model.parameters(), lr=1e4, max_iter=2)
    with pytest.warns(TrainingStopped, match="diverged"):
        fit(model, optimizer=optimizer, epochs=9)
    assert optimizer.state_dict() == optim.LBFGS(model.parameters(), lr=1e4).state_dict()
