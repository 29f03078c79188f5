"""The shape of finished pictures, read from their SVG."""

import itertools
import json
import pickle
import random
import re
import struct
import subprocess
import sys
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn


def groups(drawing, kind):
    return [g for g in ElementTree.fromstring(drawing.render("svg")).findall(".//{*}g") if g.get("class") == kind]


def size_of(drawing):
    return [float(side) for side in re.findall(rb'(?:width|height)="([\d.]+)pt"', drawing.render("svg"))[:2]]


def places(drawing, text):
    found = [t for g in groups(drawing, "node") for t in g.findall("{*}text") if t.text == text]
    return [(float(t.get("x")), float(t.get("y"))) for t in found]


def points_of_edges(drawing):
    t = np.linspace(0, 1, 200)[:, None]
    bernstein = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    for edge in groups(drawing, "edge"):
        points = np.array(re.findall(r"(-?[\d.]+),(-?[\d.]+)", edge.find("{*}path").get("d")), float)
        for start in range(0, len(points) - 1, 3):
            yield bernstein @ points[start : start + 4]


class Residual(nn.Module):
    def __init__(self, width):
        self.a_branch_with_a_long_name = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.shortcut = nn.Sequential(nn.Linear(width, width), nn.Tanh())

    def forward(self, x):
        return x + self.a_branch_with_a_long_name(x) - self.shortcut(x)


class UNet(nn.Module):
    def __init__(self):
        self.down = [nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.ReLU()) for _ in range(4)]
        self.up = [nn.Sequential(nn.Conv2d(2, 1, 3, padding=1), nn.ReLU()) for _ in range(3)]

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for block in self.up:
            x = block(td.concatenate([skips.pop(), F.interpolate(x, scale_factor=2)], axis=1))
        return x


def irregular(count):
    choose = random.Random(0).choice
    widths = [choose(range(2, 9)) for _ in range(count + 1)]
    pairs = [(nn.Linear(a, b), choose([nn.ReLU, nn.Tanh, nn.GELU])()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*pairs)), td.ones((1, widths[0]))


MODELS = {
    "residual": lambda: (nn.Sequential(Residual(2), Residual(2)), td.ones((1, 2))),
    "wrapped": lambda: (nn.Sequential(*[Residual(2) for _ in range(8)]), td.ones((1, 2))),
    "u": lambda: (UNet(), td.ones((1, 1, 16, 16))),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("options", [{}, {"direction": "right"}, {"parameters": False, "fit": "slide"}])
def test_no_edge_crosses_a_title(model, options):
    drawing = td.draw(*MODELS[model](), **options)
    x, y = np.concatenate(list(points_of_edges(drawing))).T
    titles = [text for box in groups(drawing, "cluster") for text in box.findall("{*}text")]
    assert titles
    for text in titles:
        left, base, size = (float(text.get(key)) for key in ("x", "y", "font-size"))
        width = 0.42 * size * len(text.text)  # No font is narrower.
        assert not ((left < x) & (x < left + width) & (base - 0.8 * size < y) & (y < base)).any(), text.text


def test_a_u_net_runs_down_and_up_again_with_level_skips():
    drawing = td.draw(*MODELS["u"]())
    down = [places(drawing, f"down.{number}.1: ReLU")[0] for number in range(3)]
    up = sorted(places(drawing, "concatenate"), key=lambda place: place[1])
    assert [y for _, y in down] == sorted(y for _, y in down)
    for (left, y), (right, level) in zip(down, up, strict=True):
        assert left + 100 < right
        assert abs(y - level) < 15


def test_a_long_model_is_wrapped_and_keeps_every_node_and_edge():
    drawing = td.draw(*irregular(60), roll=False)
    width, height = size_of(drawing)
    assert 0.7 < width / height < 2.5
    assert len(groups(drawing, "edge")) == 120
    assert len({round(x, -2) for x, _ in places(drawing, "x") + places(drawing, "118: Linear")}) == 2


@pytest.mark.parametrize(("fit", "inches"), [("page", (6.5, 9)), ("slide", (13.33, 7.5)), ((4, 3), (4, 3))])
@pytest.mark.parametrize("layers", [8, 150])
def test_a_picture_fits_its_page_in_readable_type(fit, inches, layers):
    drawing = td.draw(*irregular(layers), fit=fit)
    assert all(side <= 72 * limit + 1 for side, limit in zip(size_of(drawing), inches))
    assert float(re.search(rb"scale\(([\d.]+)", drawing.render("svg"))[1]) > 0.55


def test_resolution():
    drawing = td.draw(nn.Linear(2, 2), td.ones(2), dpi=72)
    widths = [struct.unpack(">I", drawing.render("png", dpi=dpi)[16:20])[0] for dpi in (None, 288)]
    assert widths == pytest.approx([size_of(drawing)[0], 4 * size_of(drawing)[0]], abs=4)


@pytest.mark.parametrize("option", [{"fit": "poster"}, {"fit": (0, 3)}, {"dpi": 0}, {"dpi": "300"}, {"title": 3}])
def test_bad_options_are_named(option):
    with pytest.raises((ValueError, TypeError), match=f"draw: {next(iter(option))} is"):
        td.draw(td.ones(2), **option)


def page_data(drawing):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', drawing.render("html").decode())[1])


def test_the_page_holds_each_value_with_its_statistics_and_line():
    def function(x):
        return td.log(x)

    data = page_data(td.draw(function, td.Tensor(np.repeat([0.0, 1.0, -1.0, np.e**2], 500))))
    assert data["nodes"][1]["values"][:7] == ["0", "2", "1", "1", "0.25", "0.25", "0.25"]
    assert data["sites"][0][1] == "return td.log(x)"
    assert [node.get("mark") for node in data["nodes"]] == [None, "first NaN"]


def test_a_lesson_survives_a_later_backward():
    x = td.Tensor([2.0, 5.0], requires_grad=True)
    y = x[0] * x[1]
    drawing = td.draw(y)
    y.backward()
    assert [term["total"] for term in page_data(drawing)["lesson"]] == ["5", "2", "[2]", "[0, 2]", "[5]", "[5, 2]"]


def test_a_drawing_holds_no_large_array_and_can_be_pickled():
    arrays = []

    def function(x):
        y = td.exp(x)
        arrays.append(weakref.ref(y._value))
        return y

    drawing = td.draw(function, td.ones(5000, requires_grad=True))
    assert arrays[0]() is None
    assert pickle.loads(pickle.dumps(drawing)).render("html") == drawing.render("html")


def test_without_graphviz_the_error_names_the_packages_and_other_formats_work():
    script = """
import sys
import tinygrad_de as td
drawing = td.draw(td.exp(td.Tensor(1.0, requires_grad=True)))
sys.modules["pygraphviz"] = None
assert all(drawing.render(format) for format in ("dot", "txt", "html")) and drawing._repr_html_()
try:
    drawing.render("svg")
except ImportError as error:
    print(error)
del sys.modules["pygraphviz"]
drawing.render("png")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "apt-get install libglib2.0-0" in result.stdout
    assert result.stderr == ""  # Not even a warning about fonts.
