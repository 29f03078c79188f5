import copy
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import tinygrad_de as td
from benchmarks import network_rows, networks, report, timing
from benchmarks.cases import training_step
from benchmarks.libraries import ours
from benchmarks.rows import all_rows, from_case
from benchmarks.workloads import WORKLOADS


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    import torch

    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "BLOCK_SECONDS", 1e-4)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_the_net5_workload_is_the_published_network():
    model, published = ours.build(WORKLOADS["net5"]), td.models.lecun_net(5)
    published.load_state_dict(model.state_dict())
    x = td.randn((2, 1, 16, 16))
    np.testing.assert_array_equal(model(x).numpy(), published(x).numpy())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_rows_have_distinct_names(device):
    names = [row.name for row in all_rows(device)]
    assert set(WORKLOADS) <= set(names)
    assert len(set(names)) == len(names)


def test_a_peer_that_computes_something_else_is_not_timed():
    row = from_case(WORKLOADS["net2"], "workloads", "cpu")
    other = from_case(replace(WORKLOADS["net2"], optimizer="Adam"), "workloads", "cpu")
    row.contenders["torch"] = other.contenders["torch"]
    with pytest.raises(AssertionError, match="net2: torch 1 thread gives"):
        timing.measure(row, ["eager", "torch"], rounds=1)


def test_a_run_becomes_the_marked_part_of_a_page(tmp_path):
    row = timing.measure(from_case(WORKLOADS["net2"], "workloads", "cpu"), ["eager", "jit", "torch", "jax"], rounds=1)
    assert list(row["timings"]) == ["eager", "jit", "torch", "jax"]
    for timed, seconds in zip(row["timings"].values(), (4e-6, 1e-6, 12e-6, 2e-6)):
        timed["seconds"] = seconds
    page = tmp_path / "speed.md"
    page.write_text(f"Before\n\n{report.START}\nstale\n{report.END}\n\nAfter\n")
    results = {"machine": report.describe_machine("cpu"), "rounds": 1, "rows": [row], "overheads": [], "failed": []}
    report.update_page(page, results)
    text = page.read_text()
    assert "| net2 | 1 | 4 | 12 | 2 | 2.00x | 3.00x |" in text
    assert text.startswith("Before\n")
    assert text.endswith("\nAfter\n")
    assert "stale" not in text
    assert (tmp_path / "images" / "speed.png").exists()


@pytest.mark.parametrize("name", networks.MINIATURE)
def test_the_larger_networks_are_the_same_in_both_libraries(name):
    contenders = network_rows.contenders_for(name, networks.MINIATURE[name])
    own, theirs = (next(contenders[name]()).first_steps()[1] for name in ("eager", "torch"))
    np.testing.assert_allclose(own, theirs, rtol=1e-4)


def test_on_a_gpu_every_network_meets_cuda_graphs():
    rows = {row.name: row.contenders.keys() for row in all_rows("cuda")}
    assert rows.keys() >= networks.REAL.keys()
    assert all("torch-graph" in names for names in rows.values())
    assert [name for name, names in rows.items() if "torch-compile" not in names] == ["pinn"]


def test_a_step_that_is_made_a_graph_starts_from_the_first_weights(monkeypatch):
    import torch

    from benchmarks.libraries import pytorch

    for name in ("Stream", "CUDAGraph", "current_stream", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    step = training_step(lambda x: model(x).sin().sum(), optimizer)
    pytorch.as_graph(step, [torch.randn(4, 2)], list(model.state_dict().values()), optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [value.any() for state in optimizer.state.values() for value in state.values()] == [False] * 12
