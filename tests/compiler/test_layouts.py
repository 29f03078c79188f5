"""Common layers get kernels that read whole vectors, share their loads and can be divided among threads."""

import math

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.compiler.programs import assert_matches_eager, plan_of, run_natively
from tests.compiler.test_rewrites import assert_matches_numpy, normal, with_gradients
from tinygrad_de.compiler.cpu.schedule import schedule
from tinygrad_de.machine.target import host

RANDOM = np.random.default_rng(0)


def large_kernels(function, arrays, size=20_000):
    return [x.kernel for x in plan_of(function, arrays)[0].steps if math.prod(x.kernel.sizes) >= size]


def goes_lane_by_lane(kernel):
    """Whether it does more than copy, and reads or writes elements that do not lie side by side."""
    vector = schedule(kernel, host(), 1).vector
    return len(kernel.instructions) > 2 and any(abs(strides[vector]) > 1 for _, strides in kernel.operands)


def masked_scores(x, mask):
    return [F.softmax(td.where(mask, x.swapaxes(1, 2), -1e9), 1).sum(1)]


def scores_of_rows(table, rows, others):
    return [(table[rows][:, None] * others).sum(-1)]


def grouped(x, first, second):
    y = F.conv2d(x, first, padding=1)
    return [(F.conv2d(y, second, padding=1, groups=2) * y).sum()]


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (masked_scores, [normal(RANDOM, 20, 48, 64), RANDOM.random((64, 48)) < 0.5]),
        (scores_of_rows, [normal(RANDOM, 900, 64), RANDOM.integers(900, size=700), normal(RANDOM, 700, 3, 64)]),
        (grouped, [normal(RANDOM, 4, 3, 14, 14), normal(RANDOM, 32, 3, 3, 3), normal(RANDOM, 32, 16, 3, 3)]),
    ],
)
def test_masks_gathered_rows_and_groups_follow_the_layout_around_them(function, arrays):
    assert_matches_eager(function, arrays)
    assert not any(map(goes_lane_by_lane, large_kernels(function, arrays)))


@pytest.mark.parametrize(("taps", "stride", "channels"), [(3, 1, 32), (5, 2, 21), (7, 1, 48), (19, 1, 16)])
def test_a_convolution_by_channel_writes_out_its_taps_and_keeps_its_bits(taps, stride, channels):
    def layer(x, weight):
        return F.conv2d(x, weight, stride=stride, padding=taps // 2, groups=channels)

    arrays = [normal(RANDOM, 3, channels, 13, 22), normal(RANDOM, channels, 1, taps, taps, scale=1 / taps)]
    assert_matches_numpy(layer, arrays)
    function = with_gradients(layer)
    general = run_natively(function, arrays, general=True)
    np.testing.assert_equal(run_natively(function, arrays), general)
    plans = [schedule(kernel, host(), 1) for kernel in large_kernels(function, arrays) if kernel.factors()]
    assert any(plan.summed[-1] in plan.tile and plan.vector in plan.order for plan in plans)


@pytest.mark.parametrize(("batch", "channels", "stride"), [(64, 6, 1), (11, 24, 2)])
def test_the_gradient_of_a_few_images_or_channels_can_use_two_threads(batch, channels, stride):
    function = with_gradients(lambda x, weight: F.conv2d(x, weight, stride=stride))
    arrays = [normal(RANDOM, batch, channels, 14, 14), normal(RANDOM, 16, channels, 5, 5)]
    colliding = [kernel for kernel in large_kernels(function, arrays) if kernel.colliding]
    assert colliding
    assert all(schedule(kernel, host(), 2).parts == 2 for kernel in colliding)


def test_a_normalisation_in_evaluation_joins_its_convolution_and_padding_needs_no_mask():
    def stem(x, weight, mean, variance):
        y = F.relu(F.batch_norm(F.conv2d(x, weight, stride=2), mean, variance * variance))
        return [F.max_pool2d(F.conv2d(y, td.ones((16, 32, 1, 1))), 3, 2, 1)]

    arrays = [normal(RANDOM, 4, 3, 41, 41), normal(RANDOM, 32, 3, 3, 3), *normal(RANDOM, 2, 32)]
    assert_matches_eager(stem, arrays)
    names = [{x.op for x in kernel.instructions} for kernel in large_kernels(stem, arrays, 0)]
    assert any({"sum", "relu"} <= own for own in names)
    assert not any("where" in own for own in names)
