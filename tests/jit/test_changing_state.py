"""Ways in which training scripts change Python state between calls. `jit` follows each one, or refuses it."""

import contextlib
import copy
import dataclasses
import datetime
import enum
import functools
import importlib
import io
import itertools
import logging
import operator
import os
import queue
import random
import secrets
import sys
import time
import types
import uuid
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn

NAMES = {
    **{module.__name__: module for module in (contextlib, copy, dataclasses, datetime, enum, functools, io, itertools)},
    **{module.__name__: module for module in (logging, operator, os, queue, random, secrets, sys, time, types, uuid)},
    **{kind.__name__: kind for kind in (ChainMap, Counter, OrderedDict, defaultdict, deque)},
    **{"td": td, "nn": nn, "F": F, "np": np, "mock": mock, "NS": SimpleNamespace, "__name__": "script"},
}
LAYER = "class Scale(nn.Module):\n    k = 1\n    def forward(self, x): return x * self.k\n"
PLAIN = "class C:\n    k = 1\nc = C()\n"

# Each is the setup, an expression of `x`, and the change that comes between two calls.
FOLLOWED = {
    "a cached model": (LAYER + "get = functools.cache(Scale); get()", "get()(x)", "get().k = 2"),
    "a cached model made in the step": (LAYER + "get = functools.cache(Scale)", "get()(x)", "get().k = 2"),
    "a bounded cache": ("get = functools.lru_cache(4)(lambda n: {'k': n})", "x * get(1)['k']", "get(1)['k'] = 5"),
    "a cleared cache": ("K = 1; get = functools.cache(lambda: K)", "x * get()", "K = 2; get.cache_clear()"),
    "cached dropout": ("get = functools.cache(lambda: nn.Dropout(1.0)); get()", "get()(x)", "get().eval()"),
    "an environment variable by a name": (
        "name = 'TD_' + 'K'",
        "x * int(os.getenv(name, 1))",
        "os.environ[name] = '2'",
    ),
    "a patched forward": (LAYER + "m = Scale()", "m(x)", "m.forward = lambda x: x + 5"),
    "a patched class": ("m = nn.Tanh()", "m(x)", "stack.enter_context(mock.patch.object(nn.Tanh, 'forward', abs))"),
    "a patched function": ("", "F.relu(x)", "stack.enter_context(mock.patch.object(F, 'relu', td.exp))"),
    "another class": (LAYER + "m = Scale()\nclass Big(Scale): k = 9", "m(x)", "m.__class__ = Big"),
    "one attribute for another": (PLAIN + "c.other = 0", "x * c.k", "del c.other; c.k = 2"),
    "a deleted attribute": (PLAIN + "c.k = 3", "x * c.k", "del c.k"),
    "a property added later": (PLAIN + "c.k = 3", "x * c.k", "C.k = property(lambda self: 7)"),
    "other bases": (PLAIN + "class D: k = 2\nclass E(C): pass\ne = E()", "x * e.k", "E.__bases__ = (D,)"),
    "reloaded code": ("def f(x): return x", "f(x)", "f.__code__ = (lambda x: -x).__code__"),
    "a keyword default": ("def f(x, *, k=1): return x * k", "f(x)", "f.__kwdefaults__['k'] = 2"),
    "a mutable default": ("def f(x, k=[1]): return x * k[0]", "f(x)", "f.__defaults__[0][0] = 2"),
    "a function's attribute": ("def f(x): return x * f.k\nf.k = 1", "f(x)", "f.k = 2"),
    "a shadowed builtin": ("", "abs(x)", "abs = td.exp"),
    "a constructor reached by type": (
        "K = 1\nclass C:\n    def __init__(self): self.k = K\nc = C()",
        "x * type(c)().k",
        "K = 2",
    ),
    "a class method": (PLAIN + "C.get = classmethod(lambda cls: cls.k)", "x * c.get()", "C.k = 2"),
    "a static method": ("K = 1\nclass C: get = staticmethod(lambda: K)", "x * C.get()", "K = 2"),
    "a method of the base": (
        LAYER + "class Sub(Scale):\n    def forward(self, x): return super().forward(x) + 1\nm = Sub()",
        "m(x)",
        "Scale.forward = lambda self, x: x * 4",
    ),
    "a cached property": (
        PLAIN + "class D:\n    @functools.cached_property\n    def k(self): return c.k\nd = D()",
        "x * d.k",
        "c.k = 2; del d.k",
    ),
    "a descriptor": (
        "class K:\n    k = 1\n    def __get__(self, *_): return self.k\nk = K()\nclass C: scale = k",
        "x * C().scale",
        "k.k = 2",
    ),
    "__getattr__": (
        "class C:\n    def __getattr__(self, n): return d[n]\nc, d = C(), {'k': 1}",
        "x * c.k",
        "d['k'] = 2",
    ),
    "__getattribute__": (
        "class C:\n    def __getattribute__(self, n): return object.__getattribute__(self, '_' + n)\nc = C(); c._k = 1",
        "x * c.k",
        "c._k = 2",
    ),
    "__float__": (PLAIN + "C.__float__ = lambda self: self.k / 2", "x * float(c)", "c.k = 2"),
    "__bool__": (PLAIN + "C.__bool__ = lambda self: self.k > 1", "x if c else -x", "c.k = 2"),
    "__iter__": (PLAIN + "def it(self): yield self.k\nC.__iter__ = it", "x * sum(c)", "c.k = 2"),
    "hasattr": (PLAIN, "x * hasattr(c, 'extra')", "c.extra = 1"),
    "a default of getattr": (PLAIN, "x * getattr((c, c)[x.ndim], 'extra', 1)", "c.extra = 2"),
    "a formatted name": ("c = NS(k0=1, k1=1)", "x * sum(getattr(c, f'k{n}') for n in range(2))", "c.k1 = 2"),
    "attrgetter": ("c = NS(a=NS(k=1))", "x * operator.attrgetter('a.k')(c)", "c.a.k = 2"),
    "a kept attrgetter": ("c = NS(k=1); get = operator.attrgetter('k')", "x * get(c)", "c.k = 2"),
    "a format string": ("c = NS(k=1)", "x * int('{0.k}'.format(c))", "c.k = 2"),
    "equal namespaces": ("a, b = NS(k=1), NS(k=1)", "x * (a == b)", "a.k = 2"),
    "vars": ("c = NS(k=1)", "x * sum(vars(c).values())", "c.j = 2"),
    "keywords from a config": ("c = NS(axis=0)", "x[None].sum(**vars(c))[:1]", "c.axis = 1"),
    "asdict": ("c = dataclasses.make_dataclass('C', ['k'])(1)", "x * dataclasses.asdict(c)['k']", "c.k = 2"),
    "a deep copy": (PLAIN + "c.k = [1]", "x * copy.deepcopy(c).k[0]", "c.k[0] = 2"),
    "a match": (PLAIN + "def f(c):\n    match c:\n        case C(k=1): return 1\n    return 5", "x * f(c)", "c.k = 2"),
    "eval": ("K = 1", "eval('x * K')", "K = 2"),
    "one of two objects": ("a, b = None, NS(k=1)", "x * (a or b).k", "b.k = 2"),
    "the last of a list": ("ks = [1]", "x * ks[-1]", "ks.append(2)"),
    "a list's length": ("ks = [1]", "x * len(ks)", "ks.append(2)"),
    "a sorted list": ("ks = [NS(k=1), NS(k=2)]", "x * max(ks, key=lambda c: c.k).k", "ks[0].k = 3"),
    "zipped lists": ("a, b = [NS(k=1)], [2]", "sum(x * c.k * k for c, k in zip(a, b))", "a[0].k = 3"),
    "an int that becomes a float in a long list": ("ks = [1] * 100", "x.astype(int) * max(ks)", "ks[0] = 1.0"),
    "a missing key": ("d = {}", "x * d.get('k', 1)", "d['k'] = 2"),
    "a key that is tested": ("d = {}", "x * ('k' in d)", "d['k'] = 2"),
    "a defaultdict": ("d = defaultdict(int)", "x * d['k']", "d['k'] = 2"),
    "a Counter": ("d = Counter()", "x * d['k']", "d['k'] += 2"),
    "a ChainMap": ("d = ChainMap({}, {'k': 1})", "x * d['k']", "d.maps[0]['k'] = 2"),
    "a reordered OrderedDict": ("d = OrderedDict(a=1, b=2)", "x * next(iter(d.values()))", "d.move_to_end('a')"),
    "a dict by object": ("m = nn.Tanh(); d = {m: 1}", "x * d[m]", "d[m] = 2"),
    "a read-only view": ("d = {'k': 1}; view = types.MappingProxyType(d)", "x * view['k']", "d['k'] = 2"),
    "a window of losses": ("d = deque([1], 2)", "x * sum(d)", "d.append(2)"),
    "a bytearray": ("b = bytearray([1])", "x * b[0]", "b[0] = 2"),
    "a phase": ("Phase = enum.Enum('Phase', 'A B'); phase = Phase.A", "x * phase.value", "phase = Phase.B"),
    "a registry": ("table = {'act': td.tanh}", "table['act'](x)", "table['act'] = td.exp"),
    "a context manager's argument": (
        PLAIN
        + "@contextlib.contextmanager\ndef scaled(c): yield c.k\ndef f(x):\n    with scaled(c) as k: return x * k",
        "f(x)",
        "c.k = 2",
    ),
    "an import inside": (
        "sys.modules['td_settings'] = s = types.ModuleType('td_settings'); s.K = 1\n"
        "def f(x):\n    from td_settings import K\n    return x * K",
        "f(x)",
        "s.K = 2",
    ),
    "a layer in a ModuleDict": ("m = nn.ModuleDict({'a': nn.Tanh()})", "m['a'](x)", "m['a'] = nn.Sigmoid()"),
    "a layer added to a list": (
        LAYER + "m = Scale(); m.extra = []",
        "x + sum(p.size for p in m.parameters())",
        "m.extra.append(nn.Linear(1, 1))",
    ),
    "a new parameter": ("m = nn.Tanh()", "x + len(list(m.parameters()))", "m.w = nn.Parameter([1.0])"),
    "a removed hook": ("m = nn.Tanh(); h = m.register_forward_hook(lambda *a: a[2] * 2)", "m(x)", "h.remove()"),
    "a gradient hook": (
        "w = td.ones(2, requires_grad=True)\ndef f(x):\n    w.grad = None; (w * x).sum().backward(); return w.grad",
        "f(x)",
        "w.register_hook(lambda g: g * 2)",
    ),
    "a captured mask": ("mask = td.Tensor([True, False])", "x[mask]", "mask[1] = True"),
    "a mask made from a buffer": ("b = td.Tensor([1, 0])", "x[b > 0]", "b[:] = td.Tensor([0, 1])"),
    "a custom rule's setting": (
        "K = 1; f = td.custom_vjp(lambda x: x * 1); f.defvjp(lambda g, y, x: g * K)",
        "td.grad(lambda x: f(x).sum())(x)",
        "K = 2",
    ),
    "a setting inside scan": (PLAIN, "td.scan(lambda s, r: (s + r * c.k, s), 0.0, x)[0]", "c.k = 2"),
    "a setting inside vmap": (PLAIN + "g = td.vmap(lambda r: r * c.k)", "g(x)", "c.k = 2"),
    "a seed": ("seed = 0", "x * np.random.default_rng(seed).random() * random.Random(seed).random()", "seed = 1"),
    "a step that logs": ("K = 1; log = logging.getLogger('x')", "(log.error('%s', K), print(K), x * K)[2]", "K = 2"),
    "a log level": ("log = logging.Logger('x', 30)", "x * log.isEnabledFor(10)", "log.level = 10; log._cache.clear()"),
    "a special method added later": (PLAIN, "x * bool(c)", "C.__bool__ = lambda self: False"),
    "an attribute whose absence is caught": (
        "cs = [NS()]\ndef f():\n    try: return (cs or cs)[0].k\n    except AttributeError: return 1",
        "x * f()",
        "cs[0].k = 2",
    ),
    "a dict that becomes the one written": (
        "a, b = {'k': 1}, {'k': 1}",
        "(a.update(k=2), x * b['k'])[1]",
        "a = b; a['k'] = 1",
    ),
    "a tensor's name": ("t = td.ones(2, name='a')", "x * len(t.name)", "t.name = 'abc'"),
}

# Each is the setup, an expression of `x`, and words of the error.
REFUSED = {
    "a clock": ("start = time.time()", "x * (time.time() - start < 1000)", "uses time.time"),
    "a clock in a partial": ("now = functools.partial(time.monotonic)", "x * (now() > 0)", "uses now.func"),
    "a clock in a table": ("clocks = [time.time]", "x * (max(f() for f in clocks) > 0)", "uses clocks"),
    "the date": ("", "x * (datetime.datetime.now().year > 0)", "now"),
    "PyTorch's generator": ("import torch", "x * (torch.rand(1).item() < 2)", "draws from torch.rand"),
    "a PyTorch tensor's generator": ("import torch; t = torch.ones(1)", "x * t.bernoulli().item()", "draws from t"),
    "a table's sample": ("import pandas; t = pandas.Series([1.0])", "x * t.sample(1).sum()", "draws from t"),
    "SciPy's generator": ("from scipy import stats", "x * (stats.norm.rvs() < 99)", "draws from"),
    "Python's generator": ("", "x * random.choice([1, 1])", "draws from"),
    "an unseeded generator": ("", "x * (random.Random().random() < 2)", "draws from"),
    "a generator in a config": ("c = NS(rng=np.random.default_rng(0))", "x * c.rng.integers(1, 2)", "draws from c.rng"),
    "the system's entropy": ("", "x * (secrets.randbelow(5) < 9)", "draws from"),
    "a new identifier": ("", "x * len(uuid.uuid4().hex)", "draws from"),
    "a loop over an iterator": ("it = iter([1, 1, 1])", "sum(x * k for k in it)", "iterator it"),
    "a generator begun outside": ("it = (1 for _ in range(9))", "x * next(it)", "iterator it"),
    "a cycle inside zip": ("it = itertools.cycle([1])", "x * list(zip([1], it))[0][1]", "iterator it"),
    "a counter's method": ("tick = itertools.count().__next__", "x * (tick() >= 0)", "iterator tick"),
    "a file": ("", "x * len(open(td.__file__).read(1))", "uses open"),
    "an open file": ("f = io.StringIO('11')", "x * int(f.read(1))", "uses f"),
    "a file's lines": ("f = io.StringIO('1\\n1')", "x * int(next(f))", "iterator f"),
    "whether a file exists": ("", "x * os.path.exists(td.__file__)", "stat"),
    "an array from a file": ("", "x * np.load(td.__file__)", "uses np.load"),
    "a queue": ("q = queue.SimpleQueue(); q.put(1)", "x * q.get()", "uses q"),
}


def compiled(setup, expression, stack=None):
    names = NAMES | {"stack": stack}
    exec(setup, names)
    exec(compile(f"def function(x):\n    return {expression}", "script.py", "exec"), names)
    return names


@pytest.mark.parametrize("way", FOLLOWED)
def test_a_change_shows_on_the_next_call_and_nothing_else_traces(way):
    setup, expression, change = FOLLOWED[way]
    with contextlib.ExitStack() as stack, mock.patch.dict(os.environ):
        stack.callback(sys.modules.pop, "td_settings", None)
        names, x = compiled(setup, expression, stack), td.Tensor([0.5, -2.0])
        function, results = td.jit(names["function"]), []
        for code in ("", change):
            exec(code, names)
            found, expected = function(x), names["function"](x)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-6)
            results.append(repr(expected))
            function(x)
            traces = function.traces
            function(x)
            assert function.traces == traces
    assert results[0] != results[1]


TRANSFORMS = {
    "jit": td.jit,
    "vmap": td.vmap,
    "checkpoint": td.checkpoint,
    "scan": lambda f: td.jit(lambda x: td.scan(lambda carry, row: (carry, f(row)), None, x)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("way", REFUSED)
def test_an_unknown_source_is_refused_with_the_line_and_the_fix(way, transform):
    setup, expression, words = REFUSED[way]
    with pytest.raises(td.TraceError, match=f"{words}.*argument") as caught:
        TRANSFORMS[transform](compiled(setup, expression)["function"])(td.ones(2))
    assert "script.py:2" in str(caught.value)


def test_a_refusal_cannot_be_caught_by_the_function():
    def function(x):
        with contextlib.suppress(Exception):
            return x * time.time()
        return x

    with pytest.raises(td.TraceError, match=r"time\.time"):
        td.jit(function)(td.ones(2))


def test_an_installed_package_is_followed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    source = "from tinygrad_de import nn\nSHIFT = 0\n" + LAYER.replace("self.k", "self.k + SHIFT")
    (folder / "installed_model.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    package = importlib.import_module("installed_model")
    model = package.Scale()
    function = td.jit(lambda x: model(x))
    for model.k, package.SHIFT in [(1, 0), (2, 0), (2, 5), (0.5, 0.25), (1.5, 0.75), (2.5, 1.25)]:
        assert function(td.ones(())).item() == model.k + package.SHIFT
    assert function.traces == 5
    del sys.modules["installed_model"]
