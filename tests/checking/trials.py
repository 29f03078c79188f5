"""Trials of the gradient checker itself: errors planted in the primitives' rules, and random right programs."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tests.op_table import DIFFERENTIABLE, Case, real
from tinygrad_de.checking.sandbox import _widening
from tinygrad_de.engine import autodiff
from tinygrad_de.engine.modes import current_mode, observing
from tinygrad_de.engine.sweep import ON_TENSORS
from tinygrad_de.ops import PRIMITIVES
from tinygrad_de.programs.trees import tree_map

RULES = [
    (op, position)
    for op in PRIMITIVES.values()
    for position, rule in enumerate(op.rules or [op.joint_rule])
    if rule is not None
]


def _like(piece, array):
    array = array.astype(piece.dtype)
    return td.Tensor(array, device=piece.device) if isinstance(piece, td.Tensor) else array


def _each(function, grad):
    return {key: function(part) for key, part in grad.items()} if isinstance(grad, dict) else function(grad)


def _one_element(piece):
    return piece * _like(piece, 1 + 0.01 * (np.arange(piece.size) == piece.size // 2).reshape(piece.shape))


def _reversed(piece):
    return piece.reshape(-1)[::-1].reshape(piece.shape)


def _same(x):
    return x


# What happens to the gradient on its way into the rule, and out of it; and a factor for the whole function.
ERRORS = {
    "0.1% too large": (_same, lambda piece: piece * 1.001, 1),
    "0.1% too small, gradients near 1e-9": (_same, lambda piece: piece * 0.999, 1e-9),
    "wrong sign": (_same, lambda piece: -piece, 1),
    "zero": (_same, lambda piece: piece * 0, 1),
    "NaN": (_same, lambda piece: piece * float("nan"), 1),
    "0.001 added": (_same, lambda piece: piece + 0.001, 1),
    "one element 1% off": (_same, _one_element, 1),
    "elements in reverse order": (_same, _reversed, 1),
    "incoming gradient ignored": (lambda grad: grad * 0 + 1, _same, 1),
    "incoming gradient's sign dropped": (abs, _same, 1),
}


@contextmanager
def planted(op, position, error):
    before, after, _ = ERRORS[error]
    rules, joint_rule = op.rules, op.joint_rule

    def wrong(m, grad, *rest, **attributes):
        return after(rules[position](m, before(grad), *rest, **attributes))

    def wrong_jointly(grad, *rest, **attributes):
        return [x if x is None else after(x) for x in joint_rule(_each(before, grad), *rest, **attributes)]

    if rules:
        op.rules = (*rules[:position], wrong, *rules[position + 1 :])
    else:
        op.joint_rule = wrong_jointly
    try:
        # The sweep adds some gradients of slices in place, without the rule. A planted one must run everywhere.
        with mock.patch.object(autodiff, "SLICE", None, create=True) if op.name == "slice" else nullcontext():
            yield
    finally:
        op.rules, op.joint_rule = rules, joint_rule


def _looped(xp, h, xs):
    return xp.checkpoint(lambda: xp.scan(lambda h, x: (xp.tanh(h * x), h + x), h, xs)[1])()


# Primitives, or inputs of them, that no eager row of the op table sends a gradient to.
_FURTHER = [
    Case("chain", lambda xp, a, b: ON_TENSORS.chain(a, b), (real(4), real(4))),
    Case("identity", lambda xp, x: ON_TENSORS.identity(x), (real(4),)),
    Case("cast", lambda xp, x: x.astype("float32"), (real(4),)),
    Case("transfer", lambda xp, x: ON_TENSORS.transfer(x, device="cpu"), (real(4),)),
    Case("scatter", lambda xp, x: ON_TENSORS.scatter(x, td.Tensor([2, 0, 2]), size=4, combine="add"), (real(3),)),
    Case("revalue", lambda xp, x: ON_TENSORS.revalue(x, x.detach()), (real(4),)),
    Case("scatter onto", lambda xp, x, y: ON_TENSORS.scatter_onto(x, y, td.Tensor([2, 0, 2])), (real(4), real(3))),
    Case("loop", _looped, (real(2), real(3, 2))),
]


class _RulesRun(set):
    """An observer that collects the rules that a backward pass runs."""

    def __call__(self, op, inputs, attributes, proceed):
        return proceed(*inputs)

    def after_scope(self, pieces):
        _, kind, node = current_mode().scope
        if kind == "backward":
            self.update((node.op, i if node.op.rules else 0) for i, piece in enumerate(pieces) if piece is not None)


def cases_by_rule():
    """For each rule, the cases whose backward pass runs it."""
    found = {rule: [] for rule in RULES}
    for case in DIFFERENTIABLE + _FURTHER:
        output = case(*case.tensors(requires_grad=True))
        with observing(used := _RulesRun()):
            if output.requires_grad:
                output.backward(td.ones_like(output))
        for rule in used & found.keys():
            found[rule].append(case)
    return found


def try_planted(op, position, error, case):
    """ "harmless" if the error leaves the gradient as it was, else "missed", "caught" or "located"."""

    def function(*xs):  # Among other operations, so that there is something to tell the wrong one from.
        y = case(*[x * 1 + 0 if x.dtype.kind == "f" else x for x in xs])
        return td.sin(y / 4) * ERRORS[error][2]

    def gradient():
        inputs = case.tensors(requires_grad=True)
        output = function(*inputs)
        output.backward(
            np.random.default_rng(1).uniform(-1, -0.5, output.shape)
            * (-1) ** np.arange(output.size).reshape(output.shape)
        )
        return np.concatenate([x.grad.numpy().ravel() for x in inputs if x.grad is not None])

    right = gradient()
    with planted(op, position, error):
        harmless = np.allclose(gradient(), right, rtol=1e-6, atol=1e-12 * ERRORS[error][2])
        try:
            td.gradcheck(function, *case.tensors("float32"))
        except td.GradcheckError as failure:
            return "located" if failure.op == op.name else "caught"
    return "harmless" if harmless else "missed"


_UNARY = [
    td.tanh, td.sin, td.sigmoid, td.relu, td.erf, td.floor, abs, F.softplus, F.gelu, F.softmax, F.log_softmax, td.sort,
    lambda x: td.exp(x.clip(None, 20)),
    lambda x: td.log(abs(x) + 0.01),
    lambda x: td.sqrt(abs(x)),
    lambda x: x**3,
    lambda x: x.T,
    lambda x: x[[0, 0, 2]],
    lambda x: x.cumsum(0),
    lambda x: td.cumprod(td.tanh(x), 1),
    lambda x: x - x.mean(0),
    lambda x: x + x.max(1, keepdims=True),
    lambda x: x * x.std(0),
    lambda x: x / (td.linalg.norm(x) + 1),
    lambda x: x + td.logsumexp(x, 0),
    lambda x: F.layer_norm(x, (3,)),
    lambda x: F.dropout(x, 0.3),
    lambda x: F.max_pool2d(td.pad(x, 1)[None, None], 3, 1)[0, 0],
    lambda x: x.astype("float32") * 1e3,
    lambda x: x * 1e-4,
    lambda x: x + 1e4,
    lambda x: x * 2 if x.sum().item() > 0.1 else -x,
]  # fmt: skip
_BINARY = [
    td.add, td.subtract, td.multiply, td.matmul, td.maximum, td.minimum, td.logaddexp,
    lambda a, b: a / (b * b + 1),
    lambda a, b: td.where(a > 0, a, b),
    lambda a, b: F.conv2d(a[None, None], b[None, None], padding=1)[0, 0],
]  # fmt: skip


def right_program(seed):
    """A function of 3 to 10 operations and its inputs, which may be tiny, huge, or small integers that hit kinks."""
    random = np.random.default_rng(seed)
    steps = []
    for count in range(2, 2 + random.integers(3, 11)):
        table = _UNARY if random.random() < 0.6 else _BINARY
        steps.append((table[random.integers(len(table))], [-1, random.integers(count)][: 1 + (table is _BINARY)]))
    reduce = [_same, td.sum, lambda y: (y.mean(), y[0])][random.integers(3)]

    def program(a, b):
        values = [a, b]
        for operation, sources in steps:
            values.append(operation(*[values[source] for source in sources]))
        return reduce(values[-1] + values[random_start])

    def draw():
        scale = random.choice([0, 1e-6, 1e-2, 1, 1, 1, 30, 1e4])
        values = random.normal(size=(3, 3)) * scale if scale else random.integers(-1, 2, (3, 3))
        return td.Tensor(values, dtype=random.choice(["float32", "float64"]))

    random_start = random.integers(2)
    return program, (draw(), draw())


def as_numpy_code(program, seed):
    """The function and its gradient on arrays, so that the checker cannot see inside."""

    def seeded(*inputs):
        td.manual_seed(seed)
        with observing(_widening):  # Casts to float32 in the middle would make it a function with stairs.
            return program(*inputs)

    def function(*arrays):
        return tree_map(td.Tensor.numpy, seeded(*map(td.Tensor, arrays)))

    def gradient(grad, *arrays):
        return tree_map(td.Tensor.numpy, td.vjp(seeded, *map(td.Tensor, arrays))[1](grad))

    return function, gradient


def try_right(seed, numpy=False, **options):
    """The report, or the error of a false alarm."""
    program, inputs = right_program(seed)
    if numpy:
        program, options["gradient"] = as_numpy_code(program, seed)
    td.manual_seed(seed)
    try:
        return td.gradcheck(program, *inputs, **options)
    except td.GradcheckError as failure:
        return failure
