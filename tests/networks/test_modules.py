"""Finding, saving, moving, freezing and hooking the parts of a module."""

import copy
import pickle

import numpy as np
import pytest

import tinygrad_de as td
from tests.networks.oracle import close
from tinygrad_de import nn, optim


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    return model


def values(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


def holding(**attributes):
    module = nn.Module()
    vars(module).update(attributes)
    return module


def test_parameters_are_found_in_nested_containers_and_cycles_end():
    model = holding(blocks={"a": [nn.PReLU(), (nn.Parameter([1.0]),)]}, mask=td.ones(2), words=["x"])
    model.words.append(model.words)
    model.blocks["a"][0].owner = model
    assert list(dict(model.named_parameters())) == ["blocks.a.1.0", "blocks.a.0.weight"]
    assert list(model.state_dict()) == ["blocks.a.1.0", "mask", "blocks.a.0.weight"]
    assert "(owner): Module(...)" in repr(model)


def test_sets_of_layers_and_endless_nesting_are_refused():
    with pytest.raises(TypeError, match="Use a list"):
        list(holding(layers={nn.ReLU()}).parameters())
    deep, nested = nn.ReLU(), [nn.ReLU()]
    for _ in range(2000):
        deep, nested = nn.Sequential(deep), [nested]
    for model in (deep, holding(nested=nested)):
        with pytest.raises(ValueError, match="nested more than 100"):
            model.state_dict()


def test_a_layer_used_twice_is_listed_once_and_saved_under_both_names():
    layer = nn.PReLU()
    model = nn.Sequential(layer, layer)
    assert len(model) == 2 and len(list(model.parameters())) == 1 and list(model.children()) == [layer]
    assert list(model.state_dict()) == ["0.weight", "1.weight"]


def test_kept_results_and_unsaved_buffers_stay_out_of_the_state():
    model = nn.Linear(2, 2)
    model.last = model(td.ones(2))
    model.register_buffer("mask", np.ones(2, "float32"), persistent=False)
    assert list(model.state_dict()) == ["weight", "bias"]
    assert model.to("float64").mask.dtype == np.float64


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_keep_ties_and_frozen_parameters_and_are_independent(clone):
    model = tied().eval()
    model[0].bias.requires_grad = False
    other = clone(model)
    assert other[0].weight is other[2].weight and type(other[0].weight) is nn.Parameter
    assert values(other) == values(model) and not other[0].bias.requires_grad and not other[1].training
    other[0].weight.assign(7)
    assert values(other) != values(model)


def test_to_keeps_ties_gradients_and_the_optimizer(device):
    model = tied()
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    (model(td.randn(4, 2)) ** 2).sum().backward()
    expected = (model[0].weight - model[0].weight.grad).numpy()
    assert model.to(device).to(np.float64) is model and model[0].weight is model[2].weight
    assert (model[0].weight.grad.dtype, model[0].weight.grad.device) == (np.float64, device)
    assert model[1].num_batches_tracked.dtype == np.int64 and model[1].running_var.device == device
    optimizer.step()
    close(model[2].weight, expected, 1e-6)


@pytest.mark.parametrize("target", ["tpu", "int32", "float16"])
def test_a_refused_move_changes_nothing(target):
    model = tied()
    with pytest.raises((ValueError, TypeError), match=target):
        model.to(target)
    assert model[0].weight.dtype == np.float32


def test_a_state_is_a_snapshot_and_loads_into_the_same_tensors():
    model = tied()
    weight, state, before = model[0].weight, model.state_dict(), values(model)
    weight.assign(0)
    model(td.randn(4, 2))
    assert model.load_state_dict(state) == ([], [])
    assert values(model) == before and model[2].weight is weight


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("2.bias"), r"missing keys \['2.bias'\]"),
        (lambda state: state.update(extra=1.0), r"unexpected keys \['extra'\]"),
        (lambda state: state.update({"2.bias": [1.0]}), r"2.bias has shape \(1,\)"),
        (lambda state: state.update({"2.weight": np.eye(2)}), "0.weight and 2.weight are tied"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    model, state = tied(), tied().state_dict()
    before = values(model)
    change(state)
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    assert values(model) == before


def test_a_lenient_load_reports_what_it_left_out():
    layer = nn.Linear(1, 1)
    assert layer.load_state_dict({"bias": [3.0], "other": 1}, strict=False) == (["weight"], ["other"])
    assert layer.bias.item() == 3


def test_a_frozen_layer_stays_and_passes_gradients_on():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer, before = optim.Adam(model.parameters()), values(model)
    model(td.ones(2)).backward()
    model[1].requires_grad_(False)
    optimizer.zero_grad()
    model(td.ones(2)).backward()
    optimizer.step()
    assert [name for name, value in values(model).items() if value != before[name]] == ["0.weight", "0.bias"]


def test_hooks_run_in_order_may_replace_values_and_come_off():
    layer, seen = nn.Identity(), []
    doubling = layer.register_forward_pre_hook(lambda module, args: args[0] * 2)
    layer.register_forward_hook(lambda module, args, output: seen.append((module, args, output)))
    with layer.register_forward_hook(lambda module, args, output: output + 1):
        assert layer(3) == 7
    doubling.remove()
    assert layer(3) == 3 and nn.Identity()(3) == 3
    assert seen == [(layer, (6,), 6), (layer, (3,), 3)]


def test_apply_visits_children_first_and_train_reaches_them():
    model, seen = nn.Sequential(nn.Sequential(nn.Dropout()), nn.ReLU()), []
    model.apply(seen.append).eval()
    assert seen == [model[0][0], model[0], model[1], model] and not any(part.training for part in seen)


def test_sequential_can_be_edited_like_a_list():
    model = nn.Sequential(lambda x: x + 1, lambda x: x * 2).append(lambda x: -x)
    assert (model(1), model[1:](1), model[-1](1), model[1:].append(abs)(1)) == (-4, -2, -1, 2)
    model[0] = abs
    model.insert(0, lambda x: x - 5)
    del model[2]
    assert model(1) == -4 and list(dict(model.named_children())) == ["0", "1", "2"]
    with pytest.raises(IndexError, match="3 members"):
        model[3]


def test_containers_give_pytorchs_names():
    model = holding(
        named=nn.Sequential({"act": nn.PReLU()}),
        listed=nn.ModuleList([nn.PReLU()]),
        keyed=nn.ModuleDict({"a": nn.PReLU()}),
        scales=nn.ParameterList([td.ones(1)]),
        shifts=nn.ParameterDict({"b": td.ones(1)}),
    )
    names = ["named.act.weight", "listed.0.weight", "keyed.a.weight", "scales.0", "shifts.b"]
    assert list(dict(model.named_parameters())) == names
    assert "a" in model.keyed and model.keyed["a"] is next(iter(model.keyed.values()))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Sequential(nn.ReLU), r"such as nn.ReLU\(\)"),
        (lambda: nn.Sequential([nn.ReLU()]), "Unpack"),
        (lambda: nn.ModuleDict({"train": nn.ReLU()}), "cannot name a member"),
        (lambda: nn.Module()(1), "no forward"),
        (lambda: td.models.lecun_net(6), "1 to 5"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        mistake()


def test_a_parameter_is_not_silently_replaced_by_a_tensor_that_would_not_train():
    layer = nn.Linear(2, 2)
    for values in (td.ones(2), np.ones(2)):
        with pytest.raises(TypeError, match=r"bias.assign"):
            layer.bias = values
    layer.bias = None
    assert list(layer.state_dict()) == ["weight"]


def test_common_slips_name_the_fix():
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"td\.load"):
        layer.load_state_dict("model.safetensors")
    with pytest.raises(TypeError, match=r"CrossEntropyLoss\(\)\(output"):
        nn.CrossEntropyLoss(layer(td.ones((1, 2))), [0])
    with pytest.raises(AttributeError, match=r"\.to\("):
        layer.cuda()
