"""Datasets, iterables and tables as the data of `DataLoader` and `fit`."""

import threading
import time

import numpy as np
import pandas as pd
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim
from tinygrad_de.optim.lr_scheduler import LambdaLR, OneCycleLR
from tinygrad_de.training import evaluate, learning_rate_test, split

X = np.random.default_rng(0).normal(size=(22, 3))
Y = X.argmax(axis=1)
BATCHES = [(X[start : start + 5], Y[start : start + 5]) for start in range(0, 22, 5)]


class Examples:
    def __init__(self, read=lambda row: (X[row], int(Y[row]))):
        self.read = read

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return self.read(row)


def trained(data, loss=F.cross_entropy, **options):
    td.manual_seed(1)
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 3))
    options = {"epochs": 2, "progress": False, "compiled": False, "validation": data} | options
    history = td.fit(model, data, loss, optim.SGD(model.parameters(), lr=0.1), **options)
    return pytest.approx([*history["loss"], *history["validation_loss"], *model[1].bias.tolist()], rel=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_every_form_of_the_data_trains_alike(compiled, tmp_path):
    np.save(tmp_path / "x.npy", X)
    shuffled, ordered = trained((X, Y), batch_size=5), trained(td.DataLoader((X, Y), 5))
    for data in (Examples(), list(zip(X, Y)), (np.load(tmp_path / "x.npy", mmap_mode="r"), Y))[: 1 if compiled else 3]:
        assert trained(data, batch_size=5, compiled=compiled).expected == shuffled
    for data in (BATCHES, lambda: iter(BATCHES), td.DataLoader(lambda: zip(X, Y), 5))[: 1 if compiled else 3]:
        assert trained(data, compiled=compiled).expected == ordered


def test_a_generator_serves_for_one_pass_and_loses_no_batch_to_the_checks():
    found = evaluate(nn.Identity(), (batch for batch in BATCHES), F.cross_entropy, [td.training.accuracy])
    assert found == {"loss": pytest.approx(F.cross_entropy(X, Y).item()), "accuracy": 1}
    loader = td.DataLoader(iter(BATCHES))
    assert len(list(loader)) == 5
    with pytest.raises(ValueError, match="used up after one epoch"):
        list(loader)


def test_examples_may_be_dicts_and_lists_and_may_share_one_buffer():
    buffer = np.zeros(2)

    def read(row):
        buffer[:] = row
        return {"x": buffer, "ids": [row, 1], "name": f"n{row}", "t": td.Tensor(row)}

    for loader in (td.DataLoader(Examples(read), 2), td.DataLoader(map(read, range(22)), 2)):
        first = list(loader)[0]  # noqa: RUF015 (later batches are to overwrite the buffer)
        expected = {"x": [[0, 0], [1, 1]], "ids": [[0, 1], [1, 1]], "name": ["n0", "n1"], "t": [0, 1]}
        assert {key: array.tolist() for key, array in first.items()} == expected


def test_examples_of_different_shapes_need_a_collate_fn():
    ragged = Examples(lambda row: (np.ones(row), row))
    with pytest.raises(ValueError, match=r"parts 0 .*\(0,\), \(1,\).*collate_fn"):
        list(td.DataLoader(ragged, 2))
    assert list(td.DataLoader(ragged, 10, collate_fn=len, num_workers=3)) == [10, 10, 2]


def test_the_next_batches_load_in_the_meantime_but_no_more_and_errors_arrive_in_order():
    rows, third = [], threading.Event()

    def read(row):
        rows.append(row)
        time.sleep(0.001)  # Quicker batches are not worth a thread.
        if row == 2:
            third.set()
        return 1 / (row - 4)

    batches = iter(td.DataLoader(Examples(read), 1))
    next(batches)
    assert third.wait(60)
    assert rows == [0, 1, 2]
    assert [next(batches).item() for _ in range(3)] == [-1 / 3, -1 / 2, -1]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@pytest.mark.parametrize("noise", [lambda: np.random.rand(3), lambda: td.rand(3).numpy()], ids=["numpy", "td"])
def test_random_augmentation_neither_disturbs_jit_nor_changes_with_prefetching(noise):
    results = []
    for workers in (0, 1):
        np.random.seed(0)
        loader = td.DataLoader(Examples(lambda row: (X[row] + noise(), Y[row])), 2, num_workers=workers)
        results.append(trained(loader, compiled=bool(workers)))
    assert results[0].expected == results[1]


def test_the_range_test_takes_a_dataset():
    model = nn.Linear(3, 3)
    arguments = F.cross_entropy, optim.SGD(model.parameters())
    found = [
        learning_rate_test(model, x, *arguments, steps=9, batch_size=5, compiled=False) for x in ((X, Y), Examples())
    ]
    np.testing.assert_allclose(found[0].losses, found[1].losses)


def test_schedules_and_averages_step_with_each_batch():
    model = nn.Linear(3, 3)
    optimizer, average = optim.SGD(model.parameters(), lr=1), optim.swa_utils.AveragedModel(model)
    options = {"epochs": 2, "batch_size": 5, "progress": False}
    td.fit(model, (X, Y), F.cross_entropy, optimizer, schedule=OneCycleLR(optimizer, 1, 11), average=average, **options)
    assert (optimizer.lr, average.n_averaged.item()) == (pytest.approx(1 / 25e4), 10)
    optimizer.lr = 1
    schedule = LambdaLR(optimizer, lambda step: 0.5 if step == 10 else 0.1)
    td.fit(model, (X, Y), F.cross_entropy, optimizer, schedule=schedule, schedule_every="batch", **options)
    assert optimizer.lr == 0.5


def table():
    columns = {"a": pd.array(X[:, 0], "Float64"), "b": X[:, 1] > 0, "c": pd.array(Y, "Int64")}
    return pd.DataFrame(columns, index=range(100, 122)), pd.Series(Y, range(100, 122), "Int64", "kind")


def test_tables_with_bool_and_nullable_columns_train():
    x, y = table()
    expected = trained((np.c_[X[:, 0], X[:, 1] > 0, Y], Y))
    assert trained((x, y)).expected == expected
    assert trained((x.astype(object).astype({"b": "boolean"}), y.astype("category"))).expected == expected
    assert split((x, y))[0][0].dtype == float


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"data": (x.assign(b="north"), y)}, "input 0, column 'b', holds values such as.*north"),
        (lambda x, y: {"data": split((x.assign(b="north"), y))[0]}, "column 'b'"),
        (lambda x, y: {"data": (x.assign(b=pd.Timestamp(0)), y)}, "column 'b'"),
        (lambda x, y: {"data": (x, y.mask(y.index == 103))}, "column 'kind', has NaN.*row 3"),
        (lambda x, y: {"data": (x, y[::-1])}, "different orders"),
        (lambda x, y: {"data": (x, y), "validation": (x[["c", "b", "a"]], y)}, r"columns \['c', 'b', 'a'\]"),
    ],
)
def test_a_faulty_table_is_refused_by_its_column(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained(**change(*table()))
