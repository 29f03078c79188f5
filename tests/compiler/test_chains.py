"""Chains of kernels and recomputing change where values lie and when they are made, but none of their bits."""

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from benchmarks import network_rows, networks
from tests.compiler import programs
from tests.compiler.programs import plan_of, random_network, run_natively
from tinygrad_de.compiler import convolutions
from tinygrad_de.compiler.cpu import chains, launcher, recomputing, tiers
from tinygrad_de.compiler.plan import Loop
from tinygrad_de.machine.target import host


@pytest.fixture
def rearranged(monkeypatch):
    """Calling it makes every array count as large. It returns a list that gains each chain's number of kernels."""
    monkeypatch.setattr(launcher, "_WORTH_THREADS", 10**15)

    def chained(*arguments):
        plan = chains.chained(*arguments)
        lengths.extend(len(step.body.steps) for step in plan.steps if isinstance(step, Loop) and step.lends_arena)
        return plan

    def switch_on():
        monkeypatch.setattr(launcher, "_WORTH_THREADS", 0)
        monkeypatch.setattr(launcher, "chained", chained)
        monkeypatch.setattr(chains, "_counts", lambda kernel, threads: [threads, 2 * threads, 4 * threads])
        monkeypatch.setattr(chains._Chain, "_gain_of", lambda *_: 1)
        monkeypatch.setattr(recomputing, "_LARGE_BYTES", 0)
        monkeypatch.setattr(recomputing, "_FORGOTTEN", 1)
        return lengths

    lengths = []
    return switch_on


@pytest.mark.parametrize("first", range(400, 440, 5))
def test_random_networks_keep_their_bits(first, rearranged, monkeypatch):
    monkeypatch.setattr(programs, "SIZES", [2, 4, 6, 8, 12, 24])
    plain = [run_natively(*random_network(seed)) for seed in range(first, first + 5)]
    lengths = rearranged()
    found = [run_natively(*random_network(seed), threads=2 + seed % 2) for seed in range(first, first + 5)]
    np.testing.assert_equal(found, plain)
    assert lengths


@pytest.mark.parametrize(
    "network",
    [
        networks._fixed(networks.resnet, networks.labelled, 4, 3, 16, 16, widths=(16, 18), depth=1),
        networks._fixed(networks.gpt, networks.text, 4, 6, depth=1, context=6, width=8),
        networks._fixed(networks.unet, networks.image_pairs, 4, 1, 8, 8, widths=(8, 16)),
        networks._fixed(networks.graph, networks.edges, 12, 20),
    ],
)
def test_training_in_place_keeps_its_bits(network, rearranged, monkeypatch):
    def losses():
        tiers._family.cache_clear()
        return next(network_rows.our_runners(network, jit=True)).first_steps()[1]

    monkeypatch.setattr(convolutions, "_FEWEST_PRODUCTS", 0)
    plain, lengths = losses(), rearranged()
    assert losses() == plain
    assert max(lengths) > 2


def test_a_bad_index_after_a_chain_leaves_the_state_alone(rearranged):
    def step(state, table, rows):
        scaled = td.tanh(state @ table).sum(1, keepdims=True) * state
        return [scaled + table[rows]]

    lengths, arrays = rearranged(), [np.ones((8, 12)), np.ones((12, 12)), np.arange(5, 13)]
    with pytest.raises(IndexError, match="12 is out of range"):
        run_natively(step, arrays, in_place={0: 0})
    assert lengths


def test_what_only_a_chain_reads_shrinks_to_a_block_for_each_thread():
    x = np.zeros((4096, 256), np.float32)
    plan = plan_of(lambda x: [F.softmax(F.layer_norm(td.sin(x), 256)).max(1)], [x])[0]
    assert plan.arena_sizes["cpu"] > x.nbytes > 3 * chains.chained(plan, host(), 2).arena_sizes["cpu"]


def test_the_outputs_of_normalisations_are_not_kept_for_the_backward_pass():
    def gradient(x, weight):
        def loss(weight):
            y = x
            for _ in range(8):
                y = F.relu(F.batch_norm(y @ weight, None, None, training=True))
            return y.sum()

        return [td.grad(loss)(weight)]

    plan = plan_of(gradient, [np.zeros((16384, 32), np.float32), np.zeros((32, 32), np.float32)])[0]
    assert recomputing.with_recomputing(plan).arena_sizes["cpu"] < 0.75 * plan.arena_sizes["cpu"]


@pytest.mark.filterwarnings("ignore:td.jit")
def test_a_size_that_stays_gets_its_chains_later(rearranged):
    tiers._family.cache_clear()
    lengths, function = rearranged(), td.jit(lambda x: F.softmax(F.layer_norm(x, 24)))
    for rows in range(8, 64, 8):
        lengths.clear()
        first = function(x := td.randn(rows, 24)).tolist()
    assert not lengths
    assert all(function(x).tolist() == first for _ in range(30))
    assert lengths
