"""What a picture says of each thing: names, settings, the order of operands, and derivatives."""

import functools
import operator
import re
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim


def variable(value, name=None):
    return td.Tensor(value, requires_grad=True, name=name)


def numbered_edges(drawing):
    """The number at the head of the edge from each named node."""
    names = dict(re.findall(r"(n\d+) \[label=.*?<b>(\w+)</b>", drawing.source))
    return {names[tail]: slot for tail, slot in re.findall(r"(n\d+) -> .*headlabel=.*?<b>(.*?)</b>", drawing.source)}


@pytest.mark.parametrize(
    "combine",
    [operator.sub, operator.truediv, operator.matmul, operator.pow, td.linalg.solve, lambda a, b: td.stack([a, b])],
)
def test_the_order_of_operands_shows(combine):
    a, b = variable(np.eye(2) + 1, "a"), variable(np.eye(2) + 2, "b")
    for drawing in (td.draw(combine(b, a)), td.draw(lambda a, b: combine(b, a), a, b)):
        assert numbered_edges(drawing) == {"b": "1", "a": "2"}
    assert td.draw(combine(a, b)).render("png") != td.draw(combine(b, a)).render("png")


def test_operands_whose_order_does_not_matter_have_no_numbers():
    assert not numbered_edges(td.draw(variable(1.0, "a") * variable(2.0, "b")))


def test_a_closed_call_numbers_its_arguments_as_they_were_given():
    drawing = td.draw(lambda p, q: F.kl_div(q, p, reduction="sum"), td.ones((2, 3)), td.ones((2, 3)))
    assert numbered_edges(drawing) == {"q": "1", "p": "2"}


@pytest.mark.parametrize("inputs", [(2.0, 3.0), (2, 3), (td.Tensor(2.0), np.array(3.0)), (variable(2.0), 3.0)])
def test_plain_inputs_get_gradients_when_asked(inputs):
    text = str(td.draw(lambda a, b: a * b, *inputs, gradients=True))
    assert re.search(r"a: \w+ += 2 +grad 3\nb: \w+ += 3 +grad 2", text)


def test_gradients_that_cannot_be_shown_are_refused():
    with pytest.raises(ValueError, match="no gradients to show"):
        td.draw(td.exp(td.ones(2)), gradients=True)
    with pytest.raises(ValueError, match="no gradients to show"):
        td.draw(lambda x: x.detach() * 2, td.ones(2), gradients=True)


def two_models():
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh()), nn.Sequential(nn.Linear(3, 1), nn.Tanh())


def test_models_have_the_names_of_their_variables_and_results_their_keys():
    generator, critic = two_models()

    def step(z):
        fake = generator(z)
        return {"images": fake, "losses": {"critic": critic(fake).mean()}}

    z = td.ones((1, 2))
    for drawing in (td.draw(step, z), td.draw(step(z))):
        for name in ("generator: Sequential", "critic: Sequential", "generator.0.weight", "critic.0.weight"):
            assert name in str(drawing)
        assert re.search(r"images = generator.1: Tanh.*\nlosses.critic = mean", str(drawing), re.DOTALL)
    assert "critic.0.weight" in str(td.draw(td.jit(step), z))


@pytest.mark.parametrize(
    ("hold", "names"),
    [
        (lambda a, b: [a, b], ["parts.0.0.weight", "parts.1.0.weight"]),
        (lambda a, b: {"g": a, "d": b}, ["parts.g.0.weight", "parts.d.0.weight"]),
        (lambda a, b: SimpleNamespace(g=a, d=b), ["parts.g.0.weight", "parts.d.0.weight"]),
        (lambda a, b: nn.ModuleDict({"g": a, "d": b}), [" g.0.weight", " d.0.weight"]),
    ],
)
def test_models_inside_other_things_have_their_paths(hold, names):
    parts = hold(*two_models())
    x = td.ones((1, 2))
    for model in vars(parts).values() if type(parts) is SimpleNamespace else getattr(parts, "values", parts.__iter__)():
        x = model(x)
    assert all(name in str(td.draw(x)) for name in names)


def test_models_without_variables_are_numbered():
    y = functools.reduce(lambda x, model: model(x), two_models(), td.ones((1, 2)))
    assert all(f"Sequential#{number}.0.weight" in str(td.draw(y)) for number in (1, 2))


def test_a_training_step_shows_its_backward_pass_and_optimizer_as_one_node_each():
    model = nn.Linear(2, 1)
    optimizer = optim.Adam(model.parameters())

    def step(x):
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    lines = [line.split("  ")[0] for line in str(td.draw(step, td.ones((4, 2)))).splitlines()]
    assert lines[-3:] == ["loss = sum(%1)", "%2 = backward(loss)", "%3 = Adam.step(%2)"]
    assert "sqrt" in str(td.draw(step, td.ones((4, 2)), expand="Adam.step"))


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        (nn.Conv2d(2, 2, 3, stride=2, padding=(1, 0)), "kernel_size=3, stride=2, padding=(1, 0)"),
        (nn.Dropout(0.5), "p=0.5"),
        (nn.Softmax(1), "axis=1"),
        (lambda x: F.dropout(x, 0.25), "p=0.25"),
        (lambda x: F.max_pool2d(x, 2, 1), "=2"),
        (lambda x: x.sum(axis=(2, 3)), "axis=(2, 3)"),
        (lambda x: x.mean(axis=1), "axis=1"),
        (lambda x: td.concatenate([x, x], axis=2), "axis=2"),
        (lambda x: x[:, 1, 1:5:2, ::-1], "[:, 1, 1:4:2, 5::-1]"),
        (lambda x: (y := x * 2, y.__setitem__((0, 1), 5))[0], "into [0, 1]"),
        (lambda x: x[:, :, 2:][:, :, 1:3], "[:, :, 3:5]"),
    ],
)
def test_settings_show(function, shown):
    x = td.ones((2, 2, 6, 6), requires_grad=True)
    assert shown in str(td.draw(function, x))
    assert shown in str(td.draw(function(x)))


def test_keywords_reach_the_model():
    def function(x, *, scale, mask, depth=1):
        return x * scale * mask * depth

    x = td.ones(2)
    for wrap in (lambda f: f, td.jit):
        assert "mask" in str(td.draw(wrap(function), x, scale=3, mask=td.zeros(2)))
    assert ", 7)" in str(td.draw(functools.partial(function, depth=7), x, scale=3, mask=x, depth=0))
    with pytest.raises(TypeError, match="no option 'dept'"):
        td.draw(x, dept=1)


def test_parameters_can_be_hidden_and_a_title_added():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    drawing = td.draw(model, td.ones((3, 2)), parameters=False, title="My <model>")
    assert not re.search(r"\.weight|running", drawing.source)
    assert "My &lt;model&gt;" in drawing.render("svg").decode()


def test_derivatives_show_each_product_and_sum_of_the_chain_rule():
    x = variable(3.0, "x")
    y = x * x - 4 / x
    drawing = td.draw(y, derivatives=True)
    assert "divide(4, x {-1 × -0.4444 = 0.4444})" in str(drawing)
    assert "grad 0.4444 + 3 + 3 = 6.444" in drawing.render("svg").decode()
    assert x.grad is None


def test_hooks_leave_no_gradient_behind_and_are_not_taught_as_the_chain_rule():
    hidden = variable(2.0, "x") * 3
    hidden.retain_grad()
    assert "grad 6 + 6 = 12" in str(td.draw(hidden * hidden, derivatives=True))
    assert hidden.grad is None
    hidden.register_hook(lambda gradient: -gradient)
    assert "grad -36" in str(td.draw(hidden * hidden, gradients=True))
    with pytest.raises(ValueError, match="hooks"):
        td.draw(hidden * hidden, derivatives=True)


def test_derivatives_of_small_arrays_are_slopes_or_jacobians():
    x = variable([1.0, 2.0], "x")
    text = str(td.draw((td.Tensor([[1.0, 2.0], [3.0, 4.0]]) @ (x * x)).sum(), derivatives=True))
    assert "[1, 1] @ [[1, 2], [3, 4]] = [4, 6]" in text
    assert "[4, 6] × [1, 2] = [4, 12]" in text
    with pytest.raises(ValueError, match="at most 16 elements"):
        td.draw(td.exp(variable(np.ones(17))), derivatives=True)
