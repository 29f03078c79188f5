import functools
from dataclasses import replace

import numpy as np
import pytest

import tinygrad_de as td
from benchmarks import network_rows, networks, report, timing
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


@pytest.mark.parametrize(
    ("make", "draw", "size"),
    [
        (functools.partial(networks.gpt, depth=1, context=5, width=8), networks.text, (2, 5)),
        (functools.partial(networks.mobile, widths=(3, 4), expansion=2), networks.labelled, (3, 3, 6, 6)),
        (functools.partial(networks.unet, widths=(8, 16)), networks.image_pairs, (2, 1, 4, 4)),
        (networks.graph, networks.edges, (9, 20)),
        (networks.pinn, networks.points, (7,)),
    ],
)
def test_the_larger_networks_are_the_same_in_both_libraries(make, draw, size):
    contenders = network_rows.contenders_for("", networks.Network(make, draw, [size]))
    own, theirs = (next(contenders[name]()).first_steps()[1] for name in ("eager", "torch"))
    np.testing.assert_allclose(own, theirs, rtol=1e-4)
