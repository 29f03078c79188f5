import itertools
import random
import re

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim


class Block(nn.Module):
    def __init__(self):
        self.norm, self.attention = nn.LayerNorm(8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))

    def forward(self, x):
        y = self.norm(x)
        x = x + self.attention(y, y, y, is_causal=True, need_weights=False)[0]
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self):
        self.embedding, self.blocks = nn.Embedding(20, 8), [Block() for _ in range(12)]

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return x


def transformer(**options):
    return td.draw(Transformer(), td.randint(20, size=(2, 5)), **options)


def deep():
    choose = random.Random(0).choice
    widths = [choose(range(2, 30)) for _ in range(301)]
    pairs = [(nn.Linear(a, b), choose([nn.ReLU, nn.Tanh, nn.Sigmoid])()) for a, b in itertools.pairwise(widths)]
    return td.draw(nn.Sequential(*itertools.chain(*pairs)), td.ones((2, widths[0])))


def training_step():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        loss = F.mse_loss(model(x), x[:, :1])
        loss.backward()
        optimizer.step()
        return loss

    return step


def item(page, label):
    return page.get_by_role("treeitem", name=label, exact=True)


def labels(page):
    return page.eval_on_selector_all(".item", "items => items.map(item => item.ariaLabel)")


def scale(page):
    return float(re.search(r"scale\((.*)\)", page.get_attribute("#scene", "transform"))[1])


def search(page, text):
    page.keyboard.press("/")
    page.keyboard.type(text)
    page.keyboard.press("Enter")


FRAMES = "items => items.map(item => item.firstChild.getBoundingClientRect().toJSON())"


def is_on_screen(page, frame):
    canvas = page.locator("#canvas").bounding_box()
    across = canvas["x"] <= frame["left"] and frame["right"] <= canvas["x"] + canvas["width"]
    return across and canvas["y"] <= frame["top"] and frame["bottom"] <= canvas["y"] + canvas["height"]


@pytest.mark.parametrize("phone", [False, True])
@pytest.mark.parametrize("make", [transformer, deep])
def test_a_large_model_opens_on_one_readable_screen(show, make, phone):
    page = show(make(), phone)
    frames = page.eval_on_selector_all(".item", FRAMES)
    assert len(frames) >= 4
    assert all(is_on_screen(page, frame) for frame in frames)
    assert scale(page) * 12 >= 8.5  # The smallest type, in pixels.
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize(
    "make",
    [
        lambda: td.draw(Block(), td.ones((1, 3, 8)), expand=True),
        lambda: td.draw(Block(), td.ones((1, 3, 8)), backward=True, direction="right"),
        lambda: td.draw(training_step(), td.ones((6, 4))),
        lambda: td.draw(td.jit(training_step()), td.ones((6, 4))),
        lambda: td.draw(td.jit(nn.GRU(2, 3)), td.ones((50, 1, 2))),
        lambda: td.draw(nn.LSTM(2, 3), td.ones((5, 1, 2))),
        lambda: td.draw(td.grad(lambda x: F.softmax(x * x)[0]), td.ones(30)),
        lambda: td.draw(td.ones(3)),
    ],
    ids=["block", "backward", "step", "kernels", "scan", "loop", "derivative", "constant"],
)
def test_with_everything_open_no_nodes_overlap(show, make):
    page = show(make())
    while page.locator("[role=treeitem][aria-expanded=false]").count():
        page.locator("[aria-expanded=false] > .toggle").first.dispatch_event("click")
    frames = page.eval_on_selector_all(".item:not(.open)", FRAMES)
    assert all(frame["width"] > 0 for frame in frames)
    for a, b in itertools.combinations(frames, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]


def test_loops_modules_and_composites_open_and_close(show):
    page = show(transformer(), phone=True)
    search(page, "repeated")
    page.keyboard.press("Escape")
    loop = item(page, "blocks.0…11: repeated 12 times")
    if loop.get_attribute("aria-expanded") == "false":
        loop.locator(".toggle").click()
    item(page, "blocks.1: Block").dblclick()
    item(page, "blocks.1.norm: LayerNorm").locator(".toggle").click()
    assert {"blocks.1.norm.weight", "layer_norm"} <= set(labels(page))
    assert "sqrt" not in labels(page)
    item(page, "layer_norm").locator(".toggle").click()
    assert "subtract" in labels(page)
    loop.locator(".toggle").dispatch_event("click")
    assert not any("blocks.1" in label for label in labels(page) if "repeated" not in label)


def test_search_opens_the_way_and_the_panel_describes_what_it_finds(show):
    page = show(transformer(gradients=True))
    search(page, "blocks.7.mlp.2")
    assert page.get_attribute(".item.selected", "aria-label") == "blocks.7.mlp.2: Linear"
    assert is_on_screen(page, page.eval_on_selector_all(".item.selected", FRAMES)[0])
    text = page.inner_text("#details")
    for expected in ("(2, 5, 32)", "(2, 5, 8) float32", "return x + self.mlp(x)", "test_explorer.py:", "deviation"):
        assert expected in text
    assert re.search(r"value\s+gradient", text)
    assert "embedding.weight" in text  # It depends on that.
    assert "dimmed" in item(page, "blocks.8: Block").get_attribute("class")
    assert "dimmed" not in item(page, "blocks.6: Block").get_attribute("class")
    page.get_by_role("button", name="blocks.7.mlp.2.bias").click()
    assert page.inner_text("#details h2") == "blocks.7.mlp.2.bias"
    page.fill("#search", "no such name")
    assert page.inner_text("#matches") == "0 found"


def test_the_steps_of_a_loop_share_one_line_to_what_collects_them(show):
    def function(x):
        return td.stack([x := td.tanh(x * x) for _ in range(25)])

    page = show(td.draw(function, td.ones(20), direction="down"))
    search(page, "step 25")
    assert item(page, "step 1").is_visible()
    loop, step = (item(page, name).bounding_box() for name in ("repeated 25 times", "step 25"))
    assert loop["width"] * loop["height"] < 5 * 25 * step["width"] * step["height"]


def test_pan_and_zoom(show):
    page = show(transformer())
    start, size = item(page, "ids").bounding_box(), scale(page)
    page.mouse.move(20, 700)
    page.mouse.down()
    page.mouse.move(70, 730, steps=3)
    page.mouse.up()
    moved = item(page, "ids").bounding_box()
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == pytest.approx((50, 30), abs=1)
    assert page.is_hidden("#details")
    page.mouse.wheel(0, -300)
    page.wait_for_function(f"() => scene.transform.baseVal[1].matrix.a > {size * 1.5}")
    page.click("#fit")
    assert item(page, "ids").bounding_box() == pytest.approx(start, abs=0.1)


def test_the_keyboard_selects_opens_and_closes(show):
    page = show(td.draw(nn.Sequential(nn.Linear(20, 20), nn.Softmax()), td.ones(20)))
    for _ in range(3):
        page.keyboard.press("ArrowDown")
    assert page.inner_text("#details h2") == "0: Linear"
    page.keyboard.press("ArrowRight")
    assert "0.weight" in labels(page)
    page.keyboard.press("ArrowLeft")
    assert "0.weight" not in labels(page)
    size = scale(page)
    page.keyboard.press("+")
    assert scale(page) > size
    page.keyboard.press("Escape")
    assert page.is_hidden("#details")


def test_colours_follow_gradient_time_and_memory(show):
    def function(x):
        return (td.sin(x[:2] * 1e-3) * 100).sum()

    page = show(td.draw(function, td.ones(1000), gradients=True))
    for measure, hottest in (("bytes", "x"), ("gradient", "sin")):
        page.select_option("#colour", measure)
        assert "--heat: 100%" in item(page, hottest).get_attribute("style")
        assert "--heat: 100%" not in item(page, "sum").get_attribute("style")
    page.select_option("#colour", "seconds")
    assert re.search("µs|ms", page.inner_text("#scale"))


def test_a_jump_to_the_first_nan(show):
    def function(x):
        for _ in range(200):
            x = td.sqrt(x * x) * 1.0 + td.log(x) * 0.0 - 1
        return x

    page = show(td.draw(function, td.Tensor(np.full(20, 57.5))))
    page.get_by_role("button", name="First NaN").click()
    assert page.get_attribute(".item.selected", "aria-label") == "log"
    assert item(page, "step 59").get_attribute("aria-expanded") == "true"
    assert re.search(r"NaN\s+100%", page.inner_text("#details"))


def test_a_jump_to_the_rule_that_a_check_blames(show):
    @td.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda grad, output, x: (grad * x,))
    with pytest.raises(td.GradcheckError) as caught:
        td.gradcheck(lambda x: td.sin(square(x)), td.Tensor([1.0, 2.0]))
    page = show(caught.value.draw())
    page.get_by_role("button", name="Wrong derivative rule").click()
    assert "square" in page.inner_text("#details h2")
    assert "td.sin(square(x))" in page.inner_text("#details")


@pytest.mark.parametrize("phone", [False, True])
def test_stepping_through_both_passes(show, phone):
    page = show(td.draw(lambda a, b: {"y": a * b - a}, 2.0, -3.0), phone)
    page.get_by_role("button", name="Step through").click()
    assert item(page, "y: subtract").locator(".value").is_hidden()
    steps = []
    for _ in range(8):
        page.get_by_role("button", name="Next").click()
        steps.append(page.inner_text("#explanation"))
    assert "= multiply(2, -3) = -6" in steps[0]
    assert "= subtract(-6, 2) = -8" in steps[1]
    assert "∂y/∂y = 1" in steps[2]
    assert "∂v1/∂a = -3" in steps[5]
    assert "= 1 × (-3) = -3" in steps[5]
    assert "Sum: ∂y/∂a = -1 + (-3) = -4" in steps[5]
    assert re.search("∂y/∂a = -4, +∂y/∂b = 2", steps[7])
    for _ in range(3):
        page.keyboard.press("p")
    assert item(page, "a").locator(".gradient").text_content() == "grad -1"


ODD_NAMES = [
    "</script><script>alert(1)</script>",
    "<img src=x onerror=alert(1)>",
    "<!--<script>",
    "{{script}} ${x} `a`",
    '"quoted" & \\n',
    "__proto__",
    "ß→λ 漢字",
]


def test_odd_names_stay_text_in_a_file_and_in_a_notebook(show):
    total = sum(td.Tensor(1.0, requires_grad=True, name=name) for name in ODD_NAMES)
    drawing = td.draw(type(ODD_NAMES[1], (nn.Tanh,), {})()(total), title=ODD_NAMES[0], roll=False)
    page = show(drawing)
    assert set(ODD_NAMES) <= set(labels(page))
    assert page.title() == page.inner_text("h1") == ODD_NAMES[0]
    for name in ODD_NAMES:
        search(page, name)
        assert page.inner_text("#details h2") == name
    page.keyboard.press("n")
    assert ODD_NAMES[1] in page.inner_text("#explanation")
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
    cell = show(f'<meta charset="utf-8">{drawing._repr_html_()}').frame_locator("iframe")
    item(cell, ODD_NAMES[0]).click()
    assert cell.locator("#details h2").inner_text() == ODD_NAMES[0]


def test_light_and_dark(show):
    page = show(td.draw(td.exp, 1.0), color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(21, 24, 29)"
    page.click("#theme")
    assert page.evaluate(background) == "rgb(255, 255, 255)"


def test_a_network_of_units_can_be_zoomed(show):
    page = show(td.draw_network(nn.Linear(3, 2), td.ones((1, 3))))
    width = page.locator("image").bounding_box()["width"]
    page.click("#zoom-in")
    assert page.locator("image").bounding_box()["width"] == pytest.approx(1.25 * width)
