import re
from collections import defaultdict
from xml.etree import ElementTree

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn
from tinygrad_de.drawing.wiring import find_network


class Own(nn.Module):
    """A user's layer, from a function of the input and one weight."""

    def __init__(self, shape, function):
        self.weight, self.function = nn.Parameter(td.randn(*shape)), function

    def forward(self, x):
        return self.function(x, self.weight)


def painted(drawing, kind):
    """The title and the first shape of each node or edge in the rendered picture."""
    groups = ElementTree.fromstring(drawing.render("svg")).findall(".//{*}g")
    return {group[0].text: group[1].attrib for group in groups if kind in group.get("class", "").split()}


LINEAR_LAYERS = {
    "linear": (lambda: nn.Linear(4, 3), (2, 4)),
    "unbatched": (lambda: nn.Linear(4, 3), (4,)),
    "convolution": (lambda: nn.Conv2d(2, 3, 3, stride=2, padding=1), (2, 2, 5, 5)),
    "grouped": (lambda: nn.Conv1d(4, 2, 2, dilation=2, groups=2), (1, 4, 6)),
    "transposed": (lambda: nn.ConvTranspose1d(2, 2, 3, stride=2, padding=1), (1, 2, 4)),
    "local": (lambda: nn.LocallyConnected2d(1, 2, 4, 3), (1, 1, 4, 4)),
    "tiled": (lambda: nn.TiledConv1d(1, 1, 2, 2), (1, 1, 7)),
    "pattern": (lambda: nn.SharedLinear([[0, 1, -1], [-1, 0, 1], [-1, -1, -1]]), (2, 3)),
    "masked": (lambda: Own((3, 3), lambda x, w: x @ (w * td.tril(td.ones((3, 3))))), (2, 3)),
    "multiply and sum": (lambda: Own((2, 3), lambda x, w: (x[:, None] * w).sum(axis=2)), (2, 3)),
    "circulant": (lambda: Own((3,), lambda x, w: x @ td.stack([td.roll(w, k) for k in range(3)])), (1, 3)),
}


@pytest.mark.parametrize("case", LINEAR_LAYERS)
def test_links_and_their_sharing_are_those_of_the_jacobian(case, device):
    td.manual_seed(0)
    build, shape = LINEAR_LAYERS[case]
    layer = build()
    if case == "masked":
        layer.function = lambda x, w: x @ (w * td.tril(td.ones((3, 3), device=x.device)))
    first, second = find_network(layer.to(device), (td.randn(*shape, device=device),)).layers
    one = (1, *shape[1:]) if len(shape) > 1 else shape
    numbered = np.arange(1, layer.weight.size + 1).reshape(layer.weight.shape)
    layer.to("cpu").weight.assign(numbered)  # Each entry of the Jacobian now tells which weight it is.
    jacobian = td.jacobian(layer)(td.zeros(one)).numpy().reshape(-1, first.units.size)
    expected = {
        (first.units.ravel()[source], second.units.ravel()[target], jacobian[target, source])
        for target, source in np.argwhere(jacobian)
    }
    assert second.units.size == len(jacobian)
    offset = second.links[:, 2].min() - 1
    assert {(source, target, weight - offset) for source, target, weight in second.links} == expected


def test_net5_has_the_published_units_and_its_shapes():
    layers = find_network(td.models.lecun_net(5), (td.zeros((2, 1, 16, 16)),)).layers
    assert [layer.units.shape for layer in layers] == [(1, 16, 16), (2, 8, 8), (4, 4, 4), (10,)]
    weights = sum(len(np.unique(layer.links[:, 2])) for layer in layers)
    assert weights + sum(layer.units.size for layer in layers[1:]) == 1060  # Every unit also has a bias.


def test_links_have_one_colour_exactly_if_they_share_a_weight():
    edges = painted(td.draw_network(nn.Conv1d(1, 1, 3), td.zeros((1, 1, 6))), "edge")
    colours = defaultdict(set)
    for title, look in edges.items():
        source, target = (int(end[1:]) for end in title.split("->"))
        colours[target - source].add(look["stroke"])
    assert len(edges) == 12
    assert [len(found) for found in colours.values()] == [1, 1, 1]
    assert len(set.union(*colours.values())) == 3


@pytest.mark.parametrize("seed", range(4))
def test_dropped_units_are_red_without_links_and_the_next_pass_drops_them(seed):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Sigmoid(), nn.Dropout(0.5), nn.Linear(8, 1)), td.ones((3, 4))
    td.manual_seed(seed)
    drawing = td.draw_network(model, x)
    dropped = {f"u{5 + unit}" for unit in np.flatnonzero(model[:3](x).numpy()[0] == 0)}
    assert {title for title, look in painted(drawing, "node").items() if look.get("fill") == "#cd0000"} == dropped
    edges = painted(drawing, "edge")
    assert len(edges) == 5 * (8 - len(dropped))
    assert not dropped & {end for title in edges for end in title.split("->")}


def test_only_dropout_in_training_removes_units():
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Dropout(1.0), nn.Linear(3, 2))
    model[0].bias.assign(-100)
    assert not find_network(model.eval(), (td.ones((1, 2)),)).dropped
    network = find_network(model.train(), (td.ones((1, 2)),))
    assert network.dropped == {3, 4, 5}
    assert [(layer.units.size, len(layer.links)) for layer in network.layers] == [(2, 0), (3, 0), (2, 0)]


def test_normalisation_is_a_function_of_the_units_and_keeps_its_statistics():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.LayerNorm(3), nn.Softmax())
    text = str(td.draw_network(model, td.randn(4, 2)))
    assert text.splitlines()[1:] == ["0: Linear, batch_norm, layer_norm, softmax: 3 units, 6 links, 6 weights"]
    assert not model[1].running_mean.numpy().any()


@pytest.mark.parametrize(
    ("function", "links"),
    [
        (lambda x, w: x + td.tanh(x @ w), [0, 16, 8]),
        (lambda x, w: F.max_pool1d(x[:, None], 2), [0, 4]),
        (lambda x, w: td.cumsum(x, axis=1), [0, 10]),
        (lambda x, w: w[(x[:, :2] > 0).astype("int64")], [0, 8]),
    ],
)
def test_skips_pooling_and_other_operations_have_links(function, links):
    assert [len(layer.links) for layer in find_network(Own((4, 4), function), (td.ones((1, 4)),)).layers] == links


def test_large_layers_show_a_few_receptive_fields_unless_asked():
    model, x = nn.Conv2d(1, 1, 3), td.zeros((1, 1, 10, 10))
    assert td.draw_network(model, x).source.count("->") == 2 * 9
    assert td.draw_network(model, x, all_links=True).source.count("->") == 64 * 9


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(ValueError, match=r"more than 100,000 units.*td\.draw"):
        td.draw_network(nn.Linear(3, 100_000), td.zeros((1, 3)))
    with pytest.raises(TypeError, match="Module"):
        td.draw_network(td.zeros(3))


def test_a_recurrent_layer_is_unrolled_with_shared_weights():
    layers = find_network(nn.RNN(2, 2), (td.zeros((3, 5, 2)),), batch_axis=1).layers
    assert layers[0].units.size == 6
    assert len({weight for layer in layers for weight in layer.links[:, 2]} - {0}) == 8


def size_of(drawing):
    root = ElementTree.fromstring(drawing.render("svg"))
    return [float(root.get(side).removesuffix("pt")) for side in ("width", "height")]


def test_a_wide_layer_shows_its_ends_and_says_how_many_units_it_has():
    drawing = td.draw_network(nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)), td.zeros((1, 784)))
    width, height = size_of(drawing)
    assert 0.5 < width / height < 2
    assert "784 units, 11 shown" in drawing.source
    assert drawing.source.count("->") == 11 * 11 + 11 * 10
    assert "128 units, 100,352 links" in str(drawing)


def test_no_link_runs_through_a_unit():
    model = Own((6, 6), lambda x, w: x + td.tanh(td.tanh(x @ w) @ w + x) @ w)
    source = td.draw_network(model, td.ones((1, 6))).source
    centres = np.array([complex(*map(float, xy)) for xy in re.findall(r'\tu\d+ \[.*pos="(\S+),(\S+)"', source)])
    t = np.linspace(0, 1, 60)[:, None]
    bernstein = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    curves = re.findall(r'->.*pos="(.*?)"', source)
    assert len(centres) == 36
    assert sum(len(curve.split()) > 4 for curve in curves) == 12
    for curve in curves:
        points = np.array([complex(*map(float, point.split(","))) for point in curve.split()])
        for start in range(0, len(points) - 1, 3):
            assert abs((bernstein @ points[start : start + 4])[:, None] - centres).min() > 11  # A unit's radius.


def test_a_locally_connected_net_shows_fields_and_not_every_link():
    drawing = td.draw_network(td.models.lecun_net(3), td.zeros((1, 1, 16, 16)))
    assert drawing.source.count("shape=box") == 4
    assert drawing.source.count("->") == 2 * 2 + 2 * 2 + 4 * 10  # Two for each field, and one for each row.


@pytest.mark.parametrize(
    "function", [lambda x, w: x @ -w, lambda x, w: (x[:, :, None] * -w).sum(axis=1)], ids=["product", "sum"]
)
def test_weights_show_by_width_and_sign_and_activations_by_fill(function):
    model = nn.Sequential(Own((2, 2), function), nn.Tanh())
    model[0].weight.assign([[-2.0, 1.0], [-0.5, 0.0]])
    x = td.Tensor([[1.0, -1.0], [7.0, 7.0]])
    network = find_network(model, (x,))
    assert network.layers[1].strengths.tolist() == [2, -1, 0.5, 0]
    np.testing.assert_allclose(network.activations[1:], [1, -1, np.tanh(1.5), np.tanh(-1)], rtol=1e-6)
    drawing = td.draw_network(model, x, weights=True, activations=True, title="A <net>")
    edges, nodes = painted(drawing, "edge"), painted(drawing, "node")
    widths = [float(edges[name].get("stroke-width", 1)) for name in ("u1->u3", "u1->u4", "u2->u3", "u2->u4")]
    assert widths == sorted(widths, reverse=True)
    assert [name for name, look in edges.items() if "stroke-dasharray" in look] == ["u1->u4"]
    assert nodes["u1"]["fill"] == nodes["u3"]["fill"] != nodes["u2"]["fill"]
    assert "A &lt;net&gt;" in drawing.render("svg").decode()


def test_keywords_reach_the_model():
    class Masked(nn.Module):
        def forward(self, x, mask):
            return (x * mask).sum(axis=1)

    text = str(td.draw_network(Masked(), td.ones((1, 3)), mask=td.Tensor([1.0, 0.0, 1.0])))
    assert text.splitlines() == ["input: 3 units, dropped [1]", "sum: 1 unit, 2 links, 0 weights"]
