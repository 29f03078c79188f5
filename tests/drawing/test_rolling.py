import random
import re

import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn


def calls(drawing):
    """The text form without its column of details."""
    return [re.sub(r"(?<=\S)  .*", "", line) for line in str(drawing).splitlines()]


def unroll(cell, sequence):
    state = None
    for x in sequence:
        state = cell(x, state)
    return state


def test_a_thousand_steps_are_drawn_as_one_with_an_edge_back():
    weight, h = td.Tensor([[0.5]], requires_grad=True, name="W"), td.Tensor([[1.0]], name="h")
    for _ in range(1000):
        h = td.tanh(h @ weight)
    assert calls(td.draw(h)) == [
        "W: variable",
        "h: input",
        "repeated 1000 times",
        "  %1 = matmul(h, W, previous %2)",
        "  %2 = tanh(%1)",
    ]


@pytest.mark.parametrize("cell", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("expand", [False, True])
def test_the_picture_of_a_cell_does_not_grow_with_the_sequence(cell, expand):
    cell = cell(2, 3)

    def sizes(steps):
        sequence = td.zeros((steps, 1, 2))
        sources = [(unroll(cell, sequence),), (lambda sequence: unroll(cell, sequence), sequence)]
        return [len(calls(td.draw(*source, expand=expand))) for source in sources]

    assert sizes(20) == sizes(60)


@pytest.mark.parametrize(("wrap", "box"), [(lambda f: f, "repeated 50 times"), (td.jit, "scan, 50 steps")])
def test_scan_is_drawn_as_its_body(wrap, box):
    text = str(td.draw(wrap(nn.LSTM(2, 3)), td.zeros((50, 1, 2)), expand=True))
    assert text.count(box) == 1
    assert text.count("sigmoid(") == 3
    assert text.count("previous") == 2


def test_nested_loops_roll_up_inside_each_other():
    x = td.Tensor(1.0, requires_grad=True)
    for _ in range(5):
        x = td.cos(x)
        for _ in range(9):
            x = td.sin(x)
    assert calls(td.draw(x))[1:] == [
        "repeated 5 times",
        "  %2 = cos(%1, previous %3)",
        "  repeated 9 times",
        "    %3 = sin(%2, previous %3)",
    ]


def test_steps_that_are_wired_differently_stay_apart():
    x = td.Tensor(1.0, requires_grad=True)
    for step in range(12):
        a, b = td.sin(x), td.cos(x)
        x = a - b if step < 6 else b - a
    assert str(td.draw(x)).count("repeated 6 times") == 2


def test_layers_with_their_own_weights_roll_up_only_in_a_crowded_picture():
    def deep(count):
        return nn.Sequential(*[layer for _ in range(count) for layer in (nn.Linear(2, 2), nn.Tanh())])

    assert "repeated" not in str(td.draw(deep(10), td.zeros(2)))
    text = str(td.draw(deep(100), td.zeros(2)))
    assert "repeated 100 times" in text
    assert "0.weight … 198.weight" in text


def test_rolled_steps_show_the_range_of_their_gradients():
    x = td.Tensor([1.0, 1.0], requires_grad=True)
    for _ in range(11):
        x = x * 0.1
    assert "|grad| 1e-10 to 1  VANISHING" in str(td.draw(x.sum(), gradients=True))


def test_a_long_graph_without_repeats_is_refused():
    choose, x = random.Random(0).choice, td.Tensor(0.5, requires_grad=True)
    for _ in range(5000):
        x = choose([td.sin, td.cos, td.tanh, td.abs])(x)
    with pytest.raises(ValueError, match=r"limit is 1,000.*depth="):
        td.draw(x)


def test_without_rolling_a_shared_weight_is_drawn_beside_each_use():
    weight, h = td.Tensor([[0.5]], requires_grad=True, name="W"), td.ones((1, 1))
    for _ in range(20):
        h = td.tanh(h @ weight)
    assert td.draw(h, roll=False).source.count("<b>W</b>") == 20


def test_a_step_that_reaches_two_steps_back_says_so():
    def fibonacci(a, b):
        h = [a, b]
        for _ in range(20):
            h.append(td.tanh(h[-1] + h[-2]))
        return h[-1]

    drawing = td.draw(fibonacci, td.ones(2), td.zeros(2))
    assert calls(drawing)[2:4] == ["repeated 20 times", "  %1 = add(b, a, b, previous %2, %2 {2 steps back})"]
    assert "2 steps back" in drawing.render("svg").decode()


@pytest.mark.parametrize("lag", [5, 9])
def test_steps_that_reach_far_back_are_not_taken_for_a_plain_chain(lag):
    h = [td.Tensor(float(start), requires_grad=True) for start in range(lag)]
    for _ in range(4 * lag):
        h.append(td.tanh(h[-1] + h[-lag]))
    text = str(td.draw(h[-1]))
    assert f"repeated {4 * lag} times" not in text


def stack_of(make):
    return nn.Sequential(*[layer for step in range(70) for layer in (make(step), nn.Tanh())])


def frozen_in_turn(step):
    return nn.Linear(8, 8).requires_grad_(step % 7 not in (0, 1, 3))


WEIGHT = td.Tensor([[[0.1, 0.2, 0.3]]], requires_grad=True)
DIFFERING = {
    "dilation": lambda step: nn.Conv1d(1, 1, 3, padding=step + 1, dilation=step + 1),
    "axis": lambda step: nn.Softmax(int(step % 7 in (0, 1, 3)) + 1),
    "rate": lambda step: nn.Dropout(0.01 * (step + 1)),
    "frozen": frozen_in_turn,
}


@pytest.mark.parametrize("case", DIFFERING)
@pytest.mark.parametrize("from_tensor", [False, True])
def test_layers_that_differ_in_a_setting_are_not_one_step(case, from_tensor):
    model, x = stack_of(DIFFERING[case]), td.ones((2, 1, 8), requires_grad=True)
    text = str(td.draw(model(x)) if from_tensor else td.draw(model, x))
    # Those that differ in a pattern of seven may repeat as that.
    assert set(re.findall(r"repeated (\d+) times|sizes differ", text)) <= {"9", "10"}


@pytest.mark.parametrize(
    "step",
    [
        lambda x, t: F.conv1d(x, WEIGHT, padding=t + 1, dilation=t + 1),
        lambda x, t: F.softmax(x, axis=int(t in (0, 1, 4, 6, 7)) + 1),
        lambda x, t: F.dropout(x, 0.05 * (t + 1)),
        lambda x, t: x * [3.0, 1.0, 4.0, 1.5, 9.0, 2.0, 6.0, 5.0, 8.0, 0.5][t],
        lambda x, t: x - x.mean(axis=int(t in (0, 1, 4, 6, 7)) + 1, keepdims=True),
    ],
    ids=["dilation", "axis", "rate", "factor", "reduction"],
)
def test_calls_that_differ_in_a_setting_are_not_one_step(step):
    def function(x):
        for t in range(10):
            x = td.tanh(step(x, t))
        return x

    x = td.ones((4, 1, 64), requires_grad=True)
    assert "repeated" not in str(td.draw(function, x))
    assert "repeated" not in str(td.draw(function(x)))


def test_an_edge_out_of_a_loop_says_which_steps_it_takes():
    def function(x):
        states = []
        for _ in range(10):
            states.append(x := td.tanh(x * x))
        return td.stack(states), states[-1] - states[2]

    lines = calls(td.draw(function, td.ones(2)))
    assert lines[2] == "  %1 = multiply(x, x, previous %2, previous %2)"
    assert lines[-2:] == ["%3 = stack(%2 {all steps})", "%4 = subtract(%2, %2 {step 3})"]


def test_a_loop_that_reads_an_earlier_one_backwards_says_so():
    def function(x):
        states = [x := td.sin(td.cos(x)) for _ in range(10)]
        for state in reversed(states):
            x = td.tanh(x - state)
        return x

    assert "{all steps, reversed}" in str(td.draw(function, td.ones(2)))


def test_the_rows_that_a_loop_reads_show_as_a_range():
    def function(sequence):
        h = sequence[0]
        for t in range(1, 30):
            h = td.tanh(h + sequence[t])
        return h

    assert "[1], [2] … [29]" in str(td.draw(function, td.ones((30, 2))))


def test_many_layers_of_differing_widths_show_the_range_of_their_sizes():
    model = nn.Sequential(*[layer for n in range(2, 102) for layer in (nn.Linear(n, n + 1), nn.ReLU())])
    text = str(td.draw(model, td.ones((1, 2))))
    assert "100 steps, sizes differ" in text
    assert "(3…102, 2…101)" in text
