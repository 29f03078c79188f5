"""What the tests start under mpiexec. Each check compares the ranks' joint work with one process's."""

import copy
import multiprocessing
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests import cupy_stand_in
from tinygrad_de import nn, optim
from tinygrad_de.distributed import DataParallel

DATA = np.random.default_rng(0)
X, Y = DATA.standard_normal((19, 4)), DATA.integers(3, size=19)


def network(*middle):
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 3)).to("float64")


def pair(model):
    parallel = DataParallel(model)
    return parallel, copy.deepcopy(model)


def assert_close(found, expected):
    np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-9, atol=1e-11)


def assert_same_state(parallel, single):
    assert list(parallel.state_dict()) == list(single.state_dict())
    for name, value in single.state_dict().items():
        assert_close(parallel.state_dict()[name], value)


def of_all_ranks(value):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(value)


def train(model, sizes, wrap):
    """Class weights, a penalty and clipping each break a plain average of the ranks' gradients."""
    optimizer = optim.SGD(model.parameters(), lr=0.3, momentum=0.9, weight_decay=0.01)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y, weight=np.array([1.0, 2, 5])) + abs(next(model.parameters())).sum() / 50
        loss.backward()
        optim.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    return td.stack([step(X[start : start + size], Y[start : start + size]) for start, size in enumerate(sizes)])


def check_training(middle, sizes, wrap):
    parallel, single = pair(network(*middle))
    assert_close(train(parallel, sizes, wrap), train(single, sizes, lambda step: step))
    assert_same_state(parallel, single)
    assert len(set(of_all_ranks(b"".join(x.numpy().tobytes() for x in parallel.state_dict().values())))) == 1


def starting_weights_are_those_of_rank_0():
    td.manual_seed(td.distributed.rank())
    parallel = DataParallel(network())
    state = td.random.STATE.item()
    td.manual_seed(0)
    assert_same_state(parallel, network())
    assert state == td.random.STATE.item()


def each_rank_computes_only_its_own_rows():
    parallel, seen = DataParallel(network()), []
    parallel.module.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    parallel(X[:7])
    (own,) = seen
    shares = of_all_ranks(own.numpy())
    assert [len(share) for share in shares] == [4, 3]
    np.testing.assert_array_equal(np.concatenate(shares), X[:7])


def eager_training_equals_one_process():
    check_training([], [8, 5, 1], lambda step: step)


def compiled_training_equals_one_process():
    check_training([], [8, 8, 5, 1, 8], td.jit)


def batch_norm_uses_the_whole_batch():
    check_training([nn.BatchNorm1d(5)], [7, 2], lambda step: step)
    check_training([nn.BatchNorm1d(5)], [3, 3], td.jit)


def backward_through_a_compiled_forward_is_summed():
    parallel, single = pair(network())
    for model in (td.jit(parallel), single):
        (model(X) ** 2).sum().backward()
    for found, expected in zip(parallel.parameters(), single.parameters()):
        assert_close(found.grad, expected.grad)


class Through(nn.Module):
    def __init__(self, transform, inner):
        self.inner, self.transformed = inner, transform(inner)

    def forward(self, x):
        return self.transformed(x)


def transforms_work_inside_the_module():
    """Rank 0 has 2 rows of 2, of 4 and then of 3: the shapes are equal, but each needs a program of its own."""
    for transform in (td.jit, td.checkpoint):
        inner = network(nn.BatchNorm1d(5))
        through = Through(transform, inner)
        through(X[:2])
        parallel = DataParallel(through)
        single = copy.deepcopy(inner)
        assert_close(*(train(model, [4, 3], lambda step: step) for model in (parallel, single)))
        assert_same_state(inner, single)


def a_gpu_exchanges_through_host_memory():
    with cupy_stand_in.installed():
        parallel, single = pair(network().to("cuda"))
        for model in (parallel, single):
            (model(td.Tensor(X, device="cuda")) ** 2).sum().backward()
        assert_close(parallel.module[0].weight.grad, single[0].weight.grad)


def derivatives_by_the_input_hold_to_second_order():
    def curvature(model):
        return td.grad(lambda x: (td.grad(lambda x: (model(x) ** 2).sum())(x) ** 2).sum())(X[:3])

    assert_close(*map(curvature, pair(network())))


class Experts(nn.Module):
    def __init__(self):
        self.experts = [nn.Linear(4, 3) for _ in range(3)]

    def forward(self, x, scale):
        y = td.stack([self.experts[int(row[0] > 0)](row) for row in x]) * scale
        return {"scores": y, "positive": y > 0, "nothing": None}


def what_cannot_be_proved_is_computed_whole():
    parallel, single = pair(Experts().to("float64"))
    x = np.abs(X[:4]) * [[-1], [-1], [1], [1]]
    scales = [td.Tensor(np.ones(3), requires_grad=True) for _ in range(2)]
    with pytest.warns(UserWarning, match="every rank computes the whole batch"):
        found = parallel(x, scale=scales[0])
    expected = td.concatenate([single(row[None], scales[1])["scores"] for row in x])
    np.testing.assert_array_equal(found["positive"].numpy(), expected.numpy() > 0, strict=True)
    found["scores"].sum().backward()
    expected.sum().backward()
    for ours, theirs in list(zip([scales[0], *parallel.parameters()], [scales[1], *single.parameters()]))[:5]:
        assert_close(ours.grad, theirs.grad)
    assert parallel.module.experts[2].weight.grad is None


def dropout_masks_differ_between_ranks_and_calls():
    parallel, ones = DataParallel(nn.Dropout()), np.ones((4, 64))
    td.manual_seed(1)
    eager = [parallel(ones).tolist() for _ in range(2)]
    assert len({tuple(row) for masks in eager for row in masks}) == 8
    assert len(set(of_all_ranks(td.random.STATE.item()))) == 1
    td.manual_seed(1)
    compiled = td.jit(parallel)
    assert [compiled(ones).tolist() for _ in range(2)] == eager


def fit(model, batch_size=8, **options):
    td.manual_seed(2)
    return td.fit(model, (X, Y), F.cross_entropy, batch_size=batch_size, progress=False, **options)


def fit_equals_one_process():
    for options in ({"epochs": 2, "validation": (X[:3], Y[:3])}, {"epochs": 1, "batch_size": 1}):
        parallel, single = pair(network())
        found, expected = fit(parallel, **options), fit(single, **options)
        for name, curve in expected.curves.items():
            np.testing.assert_allclose(found[name], curve, rtol=1e-9)
        assert_same_state(parallel, single)


def fit_resumes_bit_for_bit_with_dropout():
    model = network(nn.Dropout())
    whole, stopped, resumed = (DataParallel(copy.deepcopy(model)) for _ in range(3))
    fit(whole, 19, epochs=3)
    fit(stopped, 19, epochs=1, checkpoint=Path("run.safetensors"))
    fit(resumed, 19, epochs=3, checkpoint=Path("run.safetensors"), resume=True)
    assert [x.tolist() for x in resumed.parameters()] == [x.tolist() for x in whole.parameters()]
    td.load("run.safetensors", model=model)


def mistakes_are_explained_on_every_rank():
    parallel, rank = DataParallel(network()), td.distributed.rank()
    for model in (parallel, td.jit(parallel)):
        with pytest.raises(RuntimeError, match="different batches"):
            model(X[rank : rank + 4])
        with pytest.raises(RuntimeError, match="different batches"):
            model(X[[0, 1 + rank, 2, 3]])
    with pytest.raises(RuntimeError, match="other shapes"):
        parallel(X[: 4 + rank])
    with pytest.raises(RuntimeError, match="other shapes"):
        DataParallel(nn.Linear(2, 2 + rank))
    with pytest.raises(ValueError, match="a loss for each row"):
        DataParallel(nn.MSELoss())(X, X)


class Custom(nn.Module):
    def __init__(self, function):
        self.function, self.inner, self.drop = function, network(nn.BatchNorm1d(5)), nn.Dropout()
        self.gate, self.mean = nn.Parameter(np.zeros(())), td.Tensor(np.zeros(3))

    def forward(self, x):
        return self.function(self, self.inner(x))


OUTSIDE = td.Tensor(np.ones(3), requires_grad=True)
UNSPLITTABLE = [
    (lambda self, y: y - y.mean(axis=0), "other rows"),
    (lambda self, y: y + 1e-9 * y.mean(axis=0), "other rows"),
    (lambda self, y: self.drop(y.cumsum(axis=0)), "other rows"),
    (lambda self, y: y + self.gate * y[::-1], "other rows"),
    (lambda self, y: self.drop(y) / len(y), "their number"),
    (lambda self, y: y + td.arange(len(y))[:, None], "their number"),
    (lambda self, y: (self.mean.assign(0.9 * self.mean + 0.1 * y.mean(axis=0)), y)[1], "sets 'mean'"),
    (lambda self, y: (self.mean.assign(self.mean + len(y)), self.drop(y))[1], "sets 'mean'"),
    (lambda self, y: (self.mean.assign(td.randn(3)), y)[1], "sets 'mean'"),
    (lambda self, y: (setattr(self, "penalty", (y * y).mean()), y)[1], "sets 'penalty'"),
    (lambda self, y: td.where(y.max() > 1e6, 0, y), "other rows"),
    (lambda self, y: y.T.reshape(y.shape), "other rows"),
    (lambda self, y: td.sort(y, axis=0), "other rows"),
    (lambda self, y: (y @ y.T) @ y, "other rows"),
    (lambda self, y: td.scan(lambda total, row: (total + row, total), self.mean, y)[1], "other rows"),
    (lambda self, y: y * OUTSIDE, "neither its parameter"),
]


def what_cannot_be_split_is_refused_and_changes_nothing():
    for function, message in UNSPLITTABLE:
        parallel, single = pair(Custom(function))
        state = td.random.STATE.item()
        for model in (parallel, td.jit(parallel)):
            with pytest.raises(ValueError, match=message):
                model(np.zeros((4, 4)))
        assert_same_state(parallel, single)
        assert td.random.STATE.item() == state


def mixing_that_starts_later_is_seen_then():
    settings = {"centred": False}
    parallel = DataParallel(Custom(lambda self, y: y - y.mean(axis=0) if settings["centred"] or len(y) > 16 else y))
    parallel(X[:8])
    with pytest.warns(UserWarning, match="other steps"):
        assert_close(parallel(X).mean(axis=0), td.zeros(3, "float64"))
    settings["centred"] = True
    with pytest.raises(ValueError, match="other rows"):
        parallel(X[:8])
    settings["centred"] = False
    parallel.module.inner.register_forward_hook(lambda module, args, y: y / abs(y).max())
    with pytest.raises(ValueError, match="other rows"):
        parallel(X[:8])


def indexing_within_rows_is_split():
    for function in [
        lambda self, y: y[np.arange(len(y)), y.argmax(axis=1)],
        lambda self, y: td.sort(y.T, axis=0).T + td.zeros(y.shape),
        lambda self, y: F.cross_entropy(y, y.argmin(axis=1), reduction="none"),
        lambda self, y: y.T.reshape(-1).tanh().reshape(3, -1).T[:, [2, 0]],
    ]:
        parallel, single = pair(Custom(function))
        assert_close(parallel(X), single(X))
    parallel, single = pair(Custom(lambda self, y: y[y[:, 0].astype("int64") * 0]))
    with pytest.warns(UserWarning, match="which rows meet in gather"):
        assert_close(parallel(X), single(X))


class Reader(nn.Module):
    def __init__(self):
        self.table, self.lstm = nn.Embedding(5, 4), nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head, self.calls = nn.utils.spectral_norm(nn.Linear(4, 2)), td.zeros(())

    def forward(self, ids, lengths):
        self.calls += 1
        return self.head(self.block(self.lstm(self.table(ids), lengths=lengths)[0]))


def state_and_random_numbers_that_do_not_come_from_the_rows_pass():
    ids, lengths = DATA.integers(5, size=(5, 3)), np.array([3, 1, 2, 3, 2])
    for wrap in (lambda model: model, td.jit):
        parallel, single = pair(Reader().to("float64"))
        wrap(parallel)(ids, lengths), single(ids, lengths)
        assert_same_state(parallel, single)
        assert_close(parallel.eval()(ids, lengths), single.eval()(ids, lengths))


def work_alone():
    model = network()
    assert DataParallel(model)(X).tolist() == model(X).tolist()
    sys.exit(10 * td.distributed.size() + td.distributed.rank())


def a_rank_can_start_workers():
    for method in multiprocessing.get_all_start_methods():
        worker = multiprocessing.get_context(method).Process(target=work_alone)
        worker.start()
        worker.join()
        assert worker.exitcode == 20 + td.distributed.rank()


CHECKS = [
    starting_weights_are_those_of_rank_0,
    each_rank_computes_only_its_own_rows,
    eager_training_equals_one_process,
    compiled_training_equals_one_process,
    batch_norm_uses_the_whole_batch,
    backward_through_a_compiled_forward_is_summed,
    transforms_work_inside_the_module,
    a_gpu_exchanges_through_host_memory,
    derivatives_by_the_input_hold_to_second_order,
    what_cannot_be_proved_is_computed_whole,
    dropout_masks_differ_between_ranks_and_calls,
    fit_equals_one_process,
    fit_resumes_bit_for_bit_with_dropout,
    mistakes_are_explained_on_every_rank,
    what_cannot_be_split_is_refused_and_changes_nothing,
    mixing_that_starts_later_is_seen_then,
    indexing_within_rows_is_split,
    state_and_random_numbers_that_do_not_come_from_the_rows_pass,
    a_rank_can_start_workers,
]


def fail(how):
    """Rank 1 fails while rank 0 waits for it in a compiled call."""
    if how == "early" and os.environ["PMI_RANK"] == "1":
        raise ValueError("planted before the wrapper is made")
    model = td.jit(DataParallel(network()))
    model(X)
    if td.distributed.rank() == 1:
        {"raise": lambda: 1 / 0, "exit": sys.exit, "kill": lambda: os.kill(os.getpid(), signal.SIGKILL)}[how]()
    model(X)


if __name__ == "__main__":
    if sys.argv[1] != "checks":
        fail(sys.argv[1])
        sys.exit()
    td.set_num_threads(1)
    warnings.filterwarnings("error", "DataParallel")
    for check in CHECKS:
        td.manual_seed(0)
        check()
        Path(f"{check.__name__}.{td.distributed.rank()}").touch()
