"""Whatever Python value a function can see, a change to it shows on the very next call."""

import argparse
import collections
import dataclasses
import enum
import functools
import math
import types
import warnings
import weakref

import numpy as np
import pytest

import tinygrad_de as td
from tests.jit.twins import agree, training_step
from tinygrad_de import nn, optim
from tinygrad_de.jitting import cache, specialisation
from tinygrad_de.watching import ledger, places

SCALE = 1


@dataclasses.dataclass
class Config:
    scale: float = 1


class Slotted:
    __slots__ = ("scale",)


class Computed:
    @property
    def scale(self):
        return self._hidden


class Dotted(dict):
    __getattr__ = dict.__getitem__


def attribute(holder, name="scale"):
    return (lambda x: x * holder.scale), lambda value: setattr(holder, name, value)


def item(holder, key):
    return (lambda x: x * holder[key]), lambda value: holder.__setitem__(key, value)


def closure():
    scale = 1

    def put(value):
        nonlocal scale
        scale = value

    return (lambda x: x * scale), put


def helper(x):
    return x * SCALE


def module_global():
    return (lambda x: helper(x)), lambda value: globals().update(SCALE=value)


def class_attribute():
    class Base:
        def method(self, x):
            return x * self.scale

    class Derived(Base):
        def __call__(self, x):
            return super().method(x)

    return Derived(), lambda value: setattr(Base, "scale", value)


def default():
    def f(x, scale=1):
        return x * scale

    return f, lambda value: setattr(f, "__defaults__", (value,))


def partial():
    f = functools.partial(lambda x, config: x * config.scale, config=Config())
    return f, lambda value: setattr(f.keywords["config"], "scale", value)


def by_getattr():
    config, names = Config(), ["sc", "ale"]
    return (lambda x: x * getattr(config, "".join(names))), lambda value: setattr(config, "scale", value)


def nested():
    config = {"a": [types.SimpleNamespace(pair=(0, 0))]}
    return (lambda x: x * config["a"][0].pair[1]), lambda value: setattr(config["a"][0], "pair", (0, value))


def dotted():
    config = Dotted()
    return (lambda x: x * config.scale), lambda value: config.update(scale=value)


def inner_jit():
    f, put = closure()
    inner = td.jit(f)
    return (lambda x: inner(x) + 1), put


def layer():
    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.scale

    model = nn.Sequential(Scaled())
    return model, lambda value: setattr(model[0], "scale", value)


def decorated():
    f, put = closure()
    return td.no_grad()(f), put


def weakly(reference, follow):
    config = Config()
    link = reference(config)
    return (lambda x: x * follow(link).scale), lambda value: setattr(config, "scale", value)


WAYS = {
    "weak reference": lambda: weakly(weakref.ref, lambda link: link()),
    "weak proxy": lambda: weakly(weakref.proxy, lambda link: link),
    "closure": closure,
    "global of a helper": module_global,
    "dataclass": lambda: attribute(Config()),
    "argparse": lambda: attribute(argparse.Namespace()),
    "slot": lambda: attribute(Slotted()),
    "property": lambda: attribute(Computed(), "_hidden"),
    "python module": lambda: attribute(types.ModuleType("settings")),
    "dict": lambda: item({}, "scale"),
    "UserDict": lambda: item(collections.UserDict(), "scale"),
    "list": lambda: item([0, 0], 1),
    "deque": lambda: item(collections.deque([0, 0]), 1),
    "class attribute": class_attribute,
    "default": default,
    "partial": partial,
    "getattr": by_getattr,
    "tuple deep inside": nested,
    "dict with attributes": dotted,
    "another jitted function": inner_jit,
    "layer": layer,
    "decorated": decorated,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("values", "traces"), [([3, 4, 3, 3.0], 3), ([0.5, 1.5, 2.5, -3.5, 0.0], 2)])
def test_a_change_shows_on_the_next_call(way, values, traces):
    def scenario(jit):
        f, put = WAYS[way]()
        f = jit(f)
        for value in values:
            put(value)
            yield f(td.arange(3))

    agree(scenario, traces)


def test_an_object_that_is_reached_only_through_a_kept_method_is_watched():
    table, holder = {"scale": 1}, types.SimpleNamespace(scale=1)
    get, values, read = table.get, table.values, holder.__getattribute__
    ways = [lambda x: x * get("scale"), lambda x: x * sum(values()), lambda x: x * read("scale")]
    functions = list(map(td.jit, ways))
    for scale in (1, 5):
        table["scale"] = holder.scale = scale
        assert [f(td.ones(())).item() for f in functions] == [scale] * 3


def test_a_changed_float_needs_no_new_machine_code(monkeypatch):
    compiled, compile_program = [], specialisation.compile_program
    monkeypatch.setattr(specialisation, "compile_program", lambda *a: compiled.append(1) or compile_program(*a))
    f = td.jit(lambda x, angle: x * math.cos(angle))
    for angle in (0.1, 0.2, 0.3):
        assert f(td.ones(()), angle).item() == pytest.approx(math.cos(angle))
    assert (f.traces, len(compiled)) == (3, 1)


@pytest.mark.parametrize(
    ("use", "traces"),
    [
        (lambda x, a: x * (1 - a) ** 2 / 3 + abs(-a), 2),
        (lambda x, a: x * np.sqrt(a) + np.float32(2) * a, 2),
        (lambda x, a: x + 1 if a > 0.35 else x * a, 3),
        (lambda x, a: x * min(a, 0.35), 3),
        (lambda x, a: (x, a * 2, {"a": a}), 2),
        (lambda x, a: x + td.Tensor(a), 2),
        (lambda x, a: x.copy().assign(a), 2),
        (lambda x, a: x * a if isinstance(a, float) else x, 2),
        (lambda x, a: x * a if type(a) is float else x, 6),
        (lambda x, a: x * math.exp(a), 6),
        (lambda x, a: x * round(a * 10), 6),
        (lambda x, a: x * float(f"{a:.1f}"), 6),
        (lambda x, a: x + td.Tensor([a, 1.0]), 6),
        (lambda x, a: x + np.ones(2, "float32") * a, 6),
    ],
)
def test_floats_are_followed_through_python_arithmetic_or_else_pinned(use, traces):
    def scenario(jit):
        f = jit(use)
        for a in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6):
            yield f(td.ones(2), a)

    agree(scenario, traces)


def test_a_float_in_code_that_runs_later_is_never_stale():
    def reverse(x, a):
        identity = td.custom_vjp(lambda x: x * 1)
        identity.defvjp(lambda grad, output, x: grad * -a)
        return identity(x)

    def scenario(jit):
        f = jit(lambda x, a: td.primitive(lambda v: v * a, shape=(2,), dtype="float32")(x))
        g, x = jit(reverse), td.ones(2, requires_grad=True)
        for a in (0.1, 0.2, 0.3, 0.4):
            g(x, a).sum().backward()
            yield f(td.ones(2), a), x.grad

    agree(scenario)


def test_a_float_that_makes_python_raise_does_so_under_jit():
    f = td.jit(lambda x, a: x * (1 / a))
    for a in (1.0, 2.0, 4.0):
        f(td.ones(2), a)
    with pytest.raises(ZeroDivisionError):
        f(td.ones(2), 0.0)


def test_annealed_dropout_and_momentum_follow_eager():
    def scenario(jit):
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.1))
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        step = jit(training_step(model, optimizer))
        for value in (0.1, 0.2, 0.3, 0.4, 0.6):
            model[1].p = optimizer.param_groups[0]["momentum"] = value
            yield step(td.randn(4, 3)), model.state_dict()

    agree(scenario, traces=2)


def test_values_that_are_equal_but_differ_are_told_apart():
    def scenario(jit):
        f = jit(lambda x, a: (x * a, 1 / (x * a)))
        for a in (True, 1, 1.0, 0.0, -0.0, math.nan, math.nan):
            yield f(td.Tensor([1]), a)

    agree(scenario)


def test_other_arguments_select_the_program():
    mode = enum.Enum("mode", "A B")

    def scenario(jit):
        f = jit(lambda x, *how, **named: x + len(how) + sum(named.values()) + (how[:1] == (mode.A,)))
        for how, named in [
            ((), {}),
            (("a", None), {}),
            ((mode.A,), {}),
            ((mode.B,), {"b": 2}),
            ((), {"c": 2}),
            ((), {}),
        ]:
            yield f(td.ones(2), *how, **named)
        g = jit(lambda x, function: function(x))
        for function in (td.exp, td.tanh, td.exp, lambda x: -x):
            yield g(td.ones(2), function)

    agree(scenario, traces=8)


def test_a_fresh_but_equal_record_needs_no_new_trace():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: td.Tensor
        sizes: list

    def scenario(jit):
        f = jit(lambda batch: Batch(batch.x * batch.sizes[0], [1]))
        for _ in range(3):
            result = f(Batch(td.randn(2), [3]))
            yield result.x, result.sizes

    agree(scenario, traces=1)


def test_a_new_attribute_or_a_redefined_method_is_noticed():
    def scenario(jit):
        class Thing:
            def act(self, x):
                return x * getattr(self, "scale", 1)

        thing = Thing()
        f = jit(lambda x: thing.act(x))
        yield f(td.ones(2))
        thing.scale = 2
        yield f(td.ones(2))
        Thing.act = lambda self, x: x + 5
        yield f(td.ones(2))
        thing.act = td.exp
        yield f(td.ones(2))

    agree(scenario)


def test_state_that_the_step_never_names_causes_no_trace():
    class Trainer(nn.Module):
        def __init__(self):
            self.layer, self.history, self.epoch = nn.Linear(2, 2), [], 0

        @td.jit
        def step(self, x):
            return self.layer(x).sum()

    trainer = Trainer()
    for _ in range(4):
        trainer.history.append(trainer.step(td.ones((1, 2))))
        trainer.epoch += 1
    assert Trainer.step.traces == 1


def test_long_containers_and_sets_are_watched():
    def scenario(jit):
        table, words, chosen = list(range(1000)), {str(n): n for n in range(1000)}, {1}
        f = jit(lambda x: x * table[900] + words["7"] + len(chosen))
        for change in (lambda: None, table.reverse, lambda: words.update({"7": 0}), lambda: chosen.add(2), list):
            change()
            yield f(td.ones(2))

    agree(scenario, traces=4)


@pytest.mark.parametrize(
    ("use", "traces"),
    [
        (lambda x, a: x * a, 1),
        (lambda x, a: a * x + td.Tensor(a, dtype="float32") / len(a) * a.shape[0], 1),
        (lambda x, a: x * (a * 2), 3),
        (lambda x, a: x * a + a[0], 3),
        (lambda x, a: x * a + np.asarray(a).sum(), 3),
        (lambda x, a: x * a if a.max() > 2 else x, 3),
        (lambda x, a: x * a[::-1], 3),
    ],
)
def test_a_captured_array_edited_in_place_is_read_afresh(use, traces):
    def scenario(jit):
        array = np.ones(3)
        f = jit(lambda x: use(x, array))
        for _ in range(3):
            yield f(td.ones(3))
            yield f(td.ones(3))
            array[:2] += 1

    agree(scenario, traces)


def test_a_captured_array_or_tensor_may_be_rebound_on_every_call():
    def scenario(jit):
        f = jit(lambda: tensor * 2 + array)
        for n in range(6):
            tensor, array = td.randn(2), np.full(2, n, "float32")  # noqa: B023, RUF100
            yield f()

    agree(scenario, traces=2)


def test_an_array_of_another_library_is_watched():
    import torch

    def scenario(jit):
        foreign = torch.ones(2)
        f = jit(lambda x: x * td.Tensor(foreign.numpy()))
        for _ in range(2):
            yield f(td.ones(2))
            foreign += 1

    agree(scenario)


def test_a_data_frame_is_watched():
    import pandas as pd

    def scenario(jit):
        frame = pd.DataFrame({"size": [1.0, math.nan], "word": ["a", "b"]})
        f = jit(lambda x: x * frame["size"].to_numpy())
        for size in (1.0, 1.0, 5.0):
            frame.loc[0, "size"] = size
            yield f(td.ones(2))

    agree(scenario, traces=2)


def test_a_huge_array_is_never_copied(monkeypatch):
    monkeypatch.setattr(places, "MAX_COPIED_BYTES", 100)
    data = np.arange(200.0)
    take = td.jit(lambda rows: td.Tensor(data)[rows])
    take(td.arange(2))
    data[1] = 7
    assert take(td.arange(2)).tolist() == [0, 7]
    with pytest.raises(td.TraceError, match="computes with data in NumPy"):
        td.jit(lambda x: x * data[0])(td.ones(2))


def test_too_much_reachable_state_is_refused(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_PLACES", 200)
    pairs = [[n] for n in range(500)]
    with pytest.raises(td.TraceError, match=r"more than 200 Python values, such as pairs\["):
        td.jit(lambda x: x * max(pairs)[0])(td.ones(2))


def test_endless_retracing_warns_once_and_names_the_cause():
    config = Config()
    f = td.jit(lambda x: x + (config.scale > 0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for config.scale in range(1, 2 * cache.ALIKE):
            f(td.ones(2))
    assert [w.filename for w in caught] == [__file__]
    assert "config.scale keeps changing" in str(caught[0].message)
    assert len(f._cache.entries) == cache.ALIKE


def test_users_text_never_becomes_code():
    nasty = "x'\"\n); raise SystemExit #"

    def scenario(jit):
        holder = types.SimpleNamespace(**{nasty: 2, "a0": 3, "a1": 4})
        f = jit(lambda batch: {nasty: batch[nasty] * getattr(holder, nasty) + holder.a1 - holder.a0})
        for _ in range(2):
            yield f({nasty: td.ones(2)})[nasty]
            setattr(holder, nasty, 5)

    agree(scenario, traces=2)


def test_reordering_a_long_dict_is_noticed():
    table = {key: float(key) for key in range(100)}
    first = td.jit(lambda x: x + next(iter(table.values())))
    assert first(td.zeros(())).item() == 0
    table[0] = table.pop(0)
    assert first(td.zeros(())).item() == 1
