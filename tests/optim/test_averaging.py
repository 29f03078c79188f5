import numpy as np
import pytest
import torch

import tinygrad_de as td
from tinygrad_de import nn
from tinygrad_de.optim import swa_utils

BATCHES = np.random.default_rng(0).normal(size=(4, 5, 3))
OPTIONS = {
    "equal shares": lambda m: {},
    "moving": lambda m: {"multi_avg_fn": m.get_ema_multi_avg_fn(0.7)},
    "own": lambda m: {"avg_fn": lambda average, value, count: (average * count + 2 * value) / (count + 2)},
    "buffers": lambda m: {"avg_fn": m.get_ema_avg_fn(0.5), "use_buffers": True},
}


def assert_same(ours, theirs, but=()):
    assert set(ours.state_dict()) == set(theirs.state_dict())
    for key, value in theirs.state_dict().items():
        if key not in but:
            np.testing.assert_allclose(ours.state_dict()[key].numpy(), value.numpy(), rtol=1e-10, err_msg=key)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("jitted", [False, True])
def test_averages_and_renewed_statistics_match_pytorch(options, jitted, device):
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).double()
    ours = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).to(device, "float64")
    their_average = torch.optim.swa_utils.AveragedModel(theirs, **options(torch.optim.swa_utils))
    our_average = swa_utils.AveragedModel(ours, **options(swa_utils))
    update = td.jit(our_average.update_parameters) if jitted else our_average.update_parameters
    for x in BATCHES:
        theirs(torch.tensor(x))
        theirs[0].weight.data += torch.tensor(x[:2])
        ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
        update(ours)
        their_average.update_parameters(theirs)
    assert_same(our_average, their_average, but=["module.1.num_batches_tracked"])  # A count is not averaged here.
    swa_utils.update_bn([(x, None) for x in BATCHES], our_average.eval())
    torch.optim.swa_utils.update_bn(torch.tensor(BATCHES), their_average)
    assert_same(our_average, their_average)
    assert (our_average.module[1].training, our_average.module[1].momentum) == (False, 0.1)


def test_another_model_is_refused():
    with pytest.raises(ValueError, match="other parameters"):
        swa_utils.AveragedModel(nn.Linear(3, 2)).update_parameters(nn.Linear(3, 1))
