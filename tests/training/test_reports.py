"""What `fit` and `evaluate` report is the function's value on all the data, and accuracy reads the output rightly."""

import functools
import math

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim
from tinygrad_de.training import accuracy, evaluate, tally

GENERATOR = np.random.default_rng(0)
X, NOISE = GENERATOR.normal(size=(2, 23, 3))
LABELS = np.where(np.arange(23) % 8 < 4, -100, GENERATOR.integers(3, size=23))
WEIGHT = [0.2, 1.0, 5.0]


def masked_error(output, target):
    return ((output - target) ** 2 * (target > 0.8)).sum() / (target > 0.8).sum()


def macro_recall(output, target):
    truth = target[:, None] == td.arange(3)
    return ((truth & (output.argmax(axis=1)[:, None] == td.arange(3))).sum(axis=0) / truth.sum(axis=0)).mean()


ON_LABELS = {
    "weights": nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1).to("float64"),
    "bits": lambda output, y: F.nll_loss(F.log_softmax(output), y, WEIGHT) / math.log(2),
    "sum": lambda output, y: 0.5 * F.cross_entropy(output, y, reduction="sum"),
    "accuracy": accuracy,
    "perplexity": lambda output, y: td.exp(F.cross_entropy(output, y)),
    "two terms": lambda output, y: F.cross_entropy(output, y) + (output**2).mean(),
    "macro": macro_recall,
}
ON_NUMBERS = {
    "masked": masked_error,
    "root": lambda output, y: td.sqrt(F.mse_loss(output, y)),
    "worst": lambda output, y: abs(output - y).max(),
    "plain": nn.L1Loss(),
    "r2": lambda output, y: 1 - ((output - y) ** 2).sum() / ((y - y.mean(axis=0)) ** 2).sum(),
    "pairs": lambda output, y: ((output[:, 0, None] > output[:, 0]) == (y[:, 0, None] > y[:, 0])).mean(),
}


def on_all(output, y, loss, metrics):
    expected = {name: float(measure(output, td.Tensor(y))) for name, measure in {"loss": loss, **metrics}.items()}
    return pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("y", "loss", "metrics"), [(LABELS, F.cross_entropy, ON_LABELS), (NOISE, F.mse_loss, ON_NUMBERS)]
)
@pytest.mark.parametrize(("batch_size", "compiled"), [(1, False), (3, False), (4, False), (5, True)])
def test_no_reported_number_depends_on_the_batch_size(y, loss, metrics, batch_size, compiled):
    model = nn.Linear(3, 3).to("float64")
    expected = on_all(model(X), y, loss, metrics)
    options = {"metrics": metrics, "batch_size": batch_size, "compiled": compiled}
    assert evaluate(model, (X, y), loss, **options) == expected
    history = td.fit(model, (X, y), loss, optim.SGD(model.parameters(), lr=0), epochs=2, progress=False, **options)
    assert {name: curve[-1] for name, curve in history.curves.items()} == expected


@pytest.mark.parametrize(
    ("y", "loss", "metrics"), [(LABELS, F.cross_entropy, ON_LABELS), (NOISE, F.mse_loss, ON_NUMBERS)]
)
@pytest.mark.parametrize("batch_size", [2, 11])
def test_data_too_large_to_keep_gives_the_same_numbers(y, loss, metrics, batch_size, monkeypatch):
    monkeypatch.setattr(tally, "MOST_KEPT", 60)
    if y is LABELS:  # These all work from totals.
        monkeypatch.setattr(tally, "_MOST_HELD", 0)
    assert evaluate(nn.Identity(), (X.astype("float32"), y), loss, metrics, batch_size=batch_size) == on_all(
        td.Tensor(X), y, loss, metrics
    )


@pytest.mark.parametrize(
    ("y", "loss", "metrics", "adds_up"),
    [
        (LABELS, F.cross_entropy, {"weights": ON_LABELS["weights"], "accuracy": accuracy}, True),
        (NOISE, masked_error, {"rows": lambda output, y: (output * y).sum() / len(y)}, True),
        (NOISE, lambda output, y: (output * y).sum() / 2, {}, False),
        (NOISE, lambda output, y: ((output - y.mean(axis=0)) ** 2).sum() / y.size, {}, False),
        (NOISE, lambda output, y: (td.sort(output, axis=0) * y).sum() / y.size, {}, False),
        (LABELS, macro_recall, {}, False),
    ],
)
def test_a_compiled_pass_keeps_no_outputs_for_sums_over_examples(y, loss, metrics, adds_up, monkeypatch):
    if adds_up:
        monkeypatch.delattr(tally.Tally, "add")
    model = nn.Linear(3, 3).to("float64")
    assert evaluate(model, (X, y), loss, metrics, batch_size=4, compiled=True) == on_all(model(X), y, loss, metrics)


def test_the_example_of_one_ignored_label(device):
    model = nn.Linear(1, 2).to(device)
    model.load_state_dict({"weight": [[0.0], [0.0]], "bias": [math.log(3), 0]})
    found = evaluate(model, (np.ones((4, 1)), [1, -100, 0, 0]), F.cross_entropy, [accuracy], batch_size=2)
    assert found == pytest.approx({"loss": 0.654, "accuracy": 2 / 3}, abs=1e-3)


def test_batches_of_different_lengths_count_by_their_labelled_tokens():
    batches = [(GENERATOR.normal(size=(2, 3, n)), GENERATOR.integers(3, size=(2, n))) for n in (1, 5, 2)]
    logits, labels = (np.concatenate(arrays, axis=-1) for arrays in zip(*batches))
    found = evaluate(nn.Identity(), batches, lambda output, y: F.cross_entropy(output, y, ignore_index=0), [accuracy])
    metrics = {"accuracy": functools.partial(accuracy, ignore_index=0)}
    assert found == on_all(td.Tensor(logits), labels, nn.CrossEntropyLoss(ignore_index=0), metrics)


def test_batches_of_different_lengths_give_any_function_of_totals_and_refuse_the_rest():
    batches = [tuple(GENERATOR.normal(size=(2, rows, n))) for rows, n in ((2, 1), (3, 5), (1, 2))]
    output, y = (np.concatenate([x.ravel() for x in arrays]) for arrays in zip(*batches))
    metrics = {
        "ratio": lambda output, y: td.log(((output - y) ** 2).mean() / (y**2).mean()),
        "span": lambda output, y: output.max() - output.min(),
    }
    assert evaluate(nn.Identity(), batches, F.mse_loss, metrics) == on_all(td.Tensor(output), y, F.mse_loss, metrics)
    by_row = {"by row": lambda output, y: np.median(output.numpy(), axis=1).mean()}
    expected = np.mean([np.median(row) for x, _ in batches for row in x])
    assert evaluate(nn.Identity(), batches, F.mse_loss, by_row)["by row"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="metric median needs all outputs at once"):
        evaluate(nn.Identity(), batches, F.mse_loss, {"median": lambda output, y: np.median(output.numpy())})


def test_a_metric_whose_value_depends_on_earlier_calls_is_refused():
    total, seen = td.zeros(()), []

    def running(output, y):
        total.assign(total + output.sum())
        return total

    def growing(output, y):
        seen.append(output.sum().item())
        return len(seen)

    for metric, message in [(running, "changes a tensor"), (growing, "gives another value")]:
        with pytest.raises(ValueError, match=message):
            evaluate(nn.Identity(), (X, NOISE), F.mse_loss, [metric], batch_size=5)


@pytest.mark.parametrize("batch_size", [3, 4])
def test_an_output_with_time_first_is_not_joined_along_time(batch_size):
    x, y = GENERATOR.normal(size=(12, 4, 3)), GENERATOR.integers(3, size=(12, 4))

    def loss(output, y):
        return F.cross_entropy(output.reshape(-1, 3), y.T.reshape(-1), WEIGHT)

    model = nn.Sequential(lambda x: x.swapaxes(0, 1))
    assert evaluate(model, (x, y), loss, batch_size=batch_size) == on_all(model(td.Tensor(x)), y, loss, {})


class Costly(nn.Module):
    def forward(self, x):
        self.cost = (x**2).mean()
        return x, self.cost


def test_a_cost_that_the_model_returns_or_keeps_counts_for_every_batch():
    model, metrics = Costly(), {"kept": lambda output, y: F.l1_loss(output[0], y) + model.cost}

    def loss(output, y):
        return masked_error(output[0], y) + output[1]

    assert evaluate(model, (X, NOISE), loss, metrics, batch_size=5) == on_all(model(td.Tensor(X)), NOISE, loss, metrics)


def test_a_metric_that_can_only_be_averaged_says_so():
    model = Costly()
    metrics = {"ratio": lambda output, y: td.exp(output[0].mean()) / model.cost}
    with pytest.warns(UserWarning, match="metric ratio is reported as the mean"):
        evaluate(model, (X, NOISE), lambda output, y: output[1], metrics, batch_size=5)
    model, metrics = nn.Sequential(lambda x: td.distributions.Normal(x, 1.0)), {"top": lambda p, y: p.mean.max()}
    with pytest.warns(UserWarning, match="metric top is reported as the mean"):
        evaluate(model, (X, NOISE), lambda p, y: -p.log_prob(y).mean(), metrics, batch_size=5)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_loss_of_an_output_that_is_an_object_does_not_depend_on_the_batch_size(reduction, compiled):
    def loss(output, y):
        return 0.5 * F.cross_entropy(output.loc, y, reduction=reduction)

    model, batches = nn.Sequential(lambda x: td.distributions.Normal(x, 1.0)), td.DataLoader((X, LABELS), 5)
    assert evaluate(model, batches, loss, compiled=compiled) == on_all(model(td.Tensor(X)), LABELS, loss, {})


def test_a_loss_on_pairs_or_with_state_is_not_called_again():
    def contrastive(output, y):
        return F.cross_entropy(output @ y.T, td.arange(len(y)))

    def counting(output, y):
        calls.assign(calls + 1)
        return F.mse_loss(output, y)

    calls = td.Tensor(0)
    expected = np.mean([contrastive(td.Tensor(X[rows]), NOISE[rows]).item() for rows in (slice(10), slice(10, 20))])
    found = evaluate(nn.Identity(), (X[:20], NOISE[:20]), contrastive, [counting], batch_size=10)
    assert (found["loss"], calls.item()) == (pytest.approx(expected, rel=1e-5), 2)


def test_a_metric_in_numpy_sees_all_rows():
    metrics = {"median": lambda output, y: np.median(abs(output - y).numpy())}
    assert evaluate(nn.Identity(), (X, NOISE), F.mse_loss, metrics, batch_size=4) == on_all(
        td.Tensor(X), NOISE, F.mse_loss, metrics
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_half_labelled_data_trains(compiled):
    model, labels = nn.Linear(3, 3), np.where(LABELS < 0, -100, X.argmax(axis=1))
    options = {"epochs": 15, "batch_size": 2, "metrics": [accuracy], "progress": False, "compiled": compiled}
    history = td.fit(model, (X, labels), F.cross_entropy, optim.Adam(model.parameters(), lr=0.1), **options)
    assert (history.stopped, history["accuracy"][-1]) == ("finished", 1)


def hinge(output, y):
    return td.relu(1 - (2 * y - 1) * output).mean()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("loss", "scores", "targets"),
    [
        (F.binary_cross_entropy, [0.1, 0.4, 0.6, 0.9], [0, 0, 1, 1]),
        (F.mse_loss, [-0.2, 0.4, 0.6, 1.3], [0, 0, 1, 1]),
        (F.mse_loss, [-0.9, -0.1, 0.1, 0.4], [-1, -1, 1, 1]),
        (nn.BCEWithLogitsLoss(pos_weight=[0.01]), [0.0, 0.1, 0.4, 0.9], [0, 1, 1, 1]),
        (hinge, [0.0, 0.1, 0.4, 0.9], [0, 1, 1, 1]),
    ],
)
def test_a_single_score_is_read_as_the_loss_reads_it(loss, scores, targets, compiled):
    data = np.c_[scores], np.c_[targets].astype(float)
    assert evaluate(nn.Identity(), data, loss, [accuracy], batch_size=3, compiled=compiled)["accuracy"] == 1


@pytest.mark.parametrize("length", [2, 3])
def test_classes_that_come_last_and_several_labels_are_read_as_the_loss_reads_them(length):
    labels = GENERATOR.integers(3, size=(9, length))
    logits = np.eye(3)[labels] - 0.7
    for scores, y, loss in [
        (logits, labels, lambda output, y: F.cross_entropy(output.reshape(-1, 3), y.reshape(-1), ignore_index=0)),
        (logits.swapaxes(1, 2), labels, F.cross_entropy),
        (X, X > 0, F.binary_cross_entropy_with_logits),
    ]:
        assert evaluate(nn.Identity(), (scores, y), loss, [accuracy], batch_size=4)["accuracy"] == 1


@pytest.mark.parametrize("wrap", [lambda function: function, td.jit], ids=["eager", "jit"])
def test_accuracy_leaves_out_ignored_labels_and_refuses_what_it_cannot_read(wrap):
    def measure(scores, target, **options):
        return wrap(functools.partial(accuracy, **options))(np.array(scores), np.array(target)).item()

    assert measure([[1.0, 0], [0, 1], [1, 0], [1, 0]], [0, 1, -100, -100]) == 1
    assert measure([[math.nan, 0], [1, 0]], [0, 0]) == 0.5
    assert measure([[2.0, 1], [-1, 3]], [[1, 1], [0, 0]], threshold=0) == 0.75
    for scores, target, cause in [
        ([0.2, 0.9], [0, 1], "probabilities or logits"),
        ([[2.0, 1], [-1, 3]], [[1, 1], [0, 1]], "several labels"),
        ([[2.0, 1], [-1, 3]], [0, 255], "ignore_index"),
        ([[2.0, 1], [-1, 3]], [0, 0.5], "not one of the 2 classes"),
        ([-1.0, 3], [1, 2], "two classes"),
    ]:
        with pytest.raises((ValueError, IndexError), match=cause):
            measure(scores, target)
