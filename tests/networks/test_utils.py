"""Weight and spectral normalisation, and parameters as a vector."""

import copy
import operator
import pickle

import numpy as np
import pytest
import torch

import tinygrad_de as td
from tests.networks.oracle import both, check_transforms, close, compare_layers
from tinygrad_de import nn, optim

NAMES = ["weight_norm", "spectral_norm", "parametrizations.weight_norm", "parametrizations.spectral_norm"]
EACH = pytest.mark.parametrize("name", NAMES)


def normalised(name, layer, /, *args, **options):
    library = nn if isinstance(layer, nn.Module) else torch.nn
    return operator.attrgetter(name)(library.utils)(layer, *args, **options)


@EACH
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("layer", "options"),
    [(("Linear", 4, 3), {}), (("Conv1d", 3, 2, 2), {"dim": 1}), (("ConvTranspose1d", 3, 2, 2), {}),
     (("Linear", 4, 2), {"dim": None})],
    ids=str,
)  # fmt: skip
def test_normalised_layers_match_pytorch_in_training_and_after(name, layer, options, device):
    layers = [normalised(name, x, **options) for x in both(*layer)]
    for training in (True, True, False):
        for each in layers:
            each.train(training).zero_grad()
        compare_layers(*layers, np.random.default_rng(0).normal(size=(2, 3, 4)), device=device)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", NAMES[:2])
def test_a_recurrent_weight_is_normalised_once_for_all_steps(name):
    layers = [normalised(name, layer, "weight_hh_l0") for layer in both("GRU", 4, 2)]
    compare_layers(*layers, np.random.default_rng(0).normal(size=(2, 3, 4)))


@EACH
def test_a_jitted_step_trains_as_the_eager_one_does(name):
    layer, x = normalised(name, nn.Linear(4, 3)).to("float64"), td.randn(5, 4, dtype="float64")

    def train(layer, run):
        optimizer = optim.SGD(layer.parameters(), lr=0.1)

        @run
        def step():
            optimizer.zero_grad()
            (layer(x) ** 2).mean().backward()
            optimizer.step()

        for _ in range(4):
            step()
        assert getattr(step, "traces", 1) == 1
        return layer.state_dict()

    compiled = train(copy.deepcopy(layer), td.jit)
    for key, value in train(layer, lambda step: step).items():
        close(compiled[key], value)


def test_second_derivatives_through_both_normalisations():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)), nn.Tanh(), nn.utils.spectral_norm(nn.Linear(2, 2)))
    check_transforms(model.eval().to("float64"), np.random.default_rng(0).normal(size=(2, 3)))
    assert td.gradcheck(model, td.randn(2, 3))


@EACH
def test_a_normalised_layer_can_be_pickled_saved_and_made_plain_again(name, tmp_path):
    layer, x = normalised(name, nn.Linear(4, 3)).eval(), td.randn(2, 4)
    td.save(tmp_path / "layer.safetensors", model=layer)
    td.load(tmp_path / "layer.safetensors", model=(loaded := normalised(name, nn.Linear(4, 3)).eval()))
    for other in (loaded, pickle.loads(pickle.dumps(layer))):
        assert isinstance(other, nn.Linear)
        close(other(x), layer(x), 0)
    getattr(nn.utils, "remove_" + name.split(".")[-1])(loaded)
    assert type(loaded) is nn.Linear and sorted(loaded.state_dict()) == ["bias", "weight"] and not [*loaded.children()]
    close(loaded(x), layer(x), 0)


def test_weight_norm_keeps_the_function_and_spectral_norm_starts_near_norm_one():
    layer = nn.Linear(6, 5).requires_grad_(False)
    before = layer.weight.numpy()
    close(nn.utils.weight_norm(nn.utils.weight_norm(layer), "bias").weight, before, 1e-6)
    assert not any(parameter.requires_grad for parameter in layer.parameters())
    assert np.linalg.norm(nn.utils.spectral_norm(nn.Linear(6, 5)).eval().weight.numpy(), 2) == pytest.approx(
        1, abs=0.05
    )


def test_a_jitted_layer_can_be_normalised_and_made_plain_again():
    layer, x = td.jit(nn.Linear(2, 2)), td.randn(2)
    before = layer(x)
    nn.utils.weight_norm(layer).weight_g.assign(0)
    close(layer(x), layer.bias)
    close(nn.utils.remove_weight_norm(layer)(x), layer.bias)
    assert (before != layer.bias).all()


def test_parameters_go_to_a_vector_and_back():
    source, target, x = nn.Linear(3, 2), nn.Linear(3, 2), td.randn(3)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(source.parameters()), target.parameters())
    close(target(x), source(x), 0)
    assert nn.utils.clip_grad_norm_ is optim.clip_grad_norm_ and nn.utils.clip_grad_value_ is optim.clip_grad_value_


def zeroed():
    layer = nn.Linear(2, 2)
    nn.init.zeros_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.utils.weight_norm(nn.GRU(2, 2)), "Its own are .*weight_ih_l0"),
        (lambda: nn.utils.spectral_norm(nn.utils.weight_norm(nn.Linear(2, 2))), "already"),
        (lambda: nn.utils.remove_spectral_norm(nn.utils.weight_norm(nn.Linear(2, 2))), "no such normalisation"),
        (lambda: setattr(nn.utils.weight_norm(nn.Linear(2, 2)), "weight", nn.Parameter([1.0])), "is computed from"),
        (lambda: nn.utils.weight_norm(zeroed()), "all zeros"),
        (lambda: nn.utils.spectral_norm(zeroed()), "all zeros"),
        (lambda: nn.utils.vector_to_parameters(td.zeros(5), nn.Linear(2, 2).parameters()), r"must have shape \(6,\)"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, AttributeError), match=message):
        mistake()


@pytest.mark.parametrize("normalise", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_write_to_a_normalised_weight_is_refused_and_not_lost(normalise):
    layer = normalise(nn.Linear(3, 2)).eval()
    before = layer.weight.tolist()
    for write in (nn.init.zeros_, lambda weight: weight.data[0].assign(td.zeros(3))):
        with pytest.raises(RuntimeError, match=r"Linear\.weight is computed from other parameters"):
            write(layer.weight)
    assert layer.weight.tolist() == before
