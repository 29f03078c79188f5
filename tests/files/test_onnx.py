import numpy as np
import onnx
import onnxruntime
import pytest

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn
from tinygrad_de.files.exporting.converters import CONVERTERS
from tinygrad_de.ops import PRIMITIVES
from tinygrad_de.programs.trees import flatten


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def sample(shape, batch):
    """Random values, with None in `shape` standing for the batch size."""
    return np.random.default_rng(batch).standard_normal([batch if n is None else n for n in shape], np.float32)


def run(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {declared.name: x for declared, x in zip(session.get_inputs(), inputs, strict=True)})


def assert_reproduced(path, function, *inputs, atol=1e-5):
    with td.no_grad():
        expected = [y.numpy() for y in flatten(function(*map(td.Tensor, inputs)))[0] if y is not None]
    for found, wanted in zip(run(path, *inputs), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=atol, strict=True)


def check(path, function, *shapes, **options):
    td.export_onnx(function, *(sample(shape, 3) for shape in shapes), path=path, **options)
    onnx.checker.check_model(path, full_check=True)
    for batch in (1, 3, 7):
        assert_reproduced(path, function, *(sample(shape, batch) for shape in shapes))
    return {node.op_type for node in onnx.load(path).graph.node}


class SelfAttention(nn.Module):
    def __init__(self):
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, is_causal=True)


LINE, IMAGE, VOLUME, SEQUENCE = (None, 4, 9), (None, 4, 7, 8), (None, 2, 4, 5, 4), (None, 5, 4)
LAYERS = {
    "linear": (lambda: nn.Linear(9, 3), LINE, "MatMul"),
    "shared linear": (lambda: nn.SharedLinear([[0, 1, -1], [1, 0, 2]]), (None, 3), None),
    "conv1d": (lambda: nn.Conv1d(4, 3, 2, padding="same"), LINE, "Conv"),
    "conv2d": (lambda: nn.Conv2d(4, 3, (3, 2), (2, 1), (1, 2), (1, 2)), IMAGE, "Conv"),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), VOLUME, "Conv"),
    "grouped conv": (lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2), IMAGE, "Conv"),
    "reflecting conv": (lambda: nn.Conv2d(4, 3, 3, padding=2, padding_mode="reflect"), IMAGE, "Conv"),
    "circular conv": (lambda: nn.Conv1d(4, 3, 3, padding=1, padding_mode="circular"), LINE, "Conv"),
    "transposed conv": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2), IMAGE, "ConvTranspose"),
    "local 1d": (lambda: nn.LocallyConnected1d(4, 3, 9, 3, dilation=2), LINE, None),
    "local 2d": (lambda: nn.LocallyConnected2d(4, 3, (7, 8), 3, stride=2, padding=1), IMAGE, None),
    "local 3d": (lambda: nn.LocallyConnected3d(2, 3, (4, 5, 4), 2), VOLUME, None),
    "transposed local": (lambda: nn.LocallyConnectedTranspose2d(4, 2, (7, 8), 3, stride=2, padding=1), IMAGE, None),
    "tiled": (lambda: nn.TiledConv2d(4, 3, 3, period=2), IMAGE, None),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGE, "MaxPool"),
    "average pool": (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGE, "AveragePool"),
    "adaptive pool": (lambda: nn.AdaptiveAvgPool2d((3, 2)), IMAGE, None),
    "upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE, None),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Dropout()), IMAGE, None),
    "other norms": (lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.LayerNorm(8), nn.RMSNorm(8)), IMAGE, None),
    "activations": (lambda: nn.Sequential(nn.GELU(), nn.ELU(), nn.SiLU(), nn.Softplus(), nn.Softmax(-1)), LINE, None),
    "rnn": (lambda: nn.RNN(4, 3, batch_first=True), SEQUENCE, "Scan"),
    "gru": (lambda: nn.GRU(4, 3, batch_first=True), SEQUENCE, "Scan"),
    "lstm": (lambda: nn.LSTM(4, 3, num_layers=2, batch_first=True, bidirectional=True), SEQUENCE, "Scan"),
    "attention": (SelfAttention, SEQUENCE, None),
    **{f"net{n}": (lambda n=n: td.models.lecun_net(n), (None, 1, 16, 16), None) for n in range(1, 6)},
}


@pytest.mark.parametrize("name", LAYERS)
def test_onnxruntime_reproduces_the_layer_at_any_batch_size(path, name):
    build, shape, node = LAYERS[name]
    layer = build()
    layer(sample(shape, 4))  # It moves any running statistics.
    nodes = check(path, layer.eval(), shape)
    assert node is None or node in nodes


def whole_numbers(x):
    return (x * 20).astype("int32")


def assigned(x):
    x = x.copy()
    x[:, [0, 2, 0]] = x[:, 1:4] * 2
    x[:, 3::2] = 1
    return x


FUNCTIONS = {
    "mean over the batch": lambda x: (x - x.mean(axis=0), x.var(), x.mean() / len(x)),
    "arrays sized by the batch": lambda x: (
        x + np.full(x.shape, 2.0, "f4"),
        x[np.arange(len(x)), 1],
        td.arange(len(x)),
    ),
    "slices of the batch": lambda x: (x[-1], x[1:], x[::-1, ::-2], x[:, :0], td.pad(x, 1), td.concatenate([x, x])),
    "pairs of rows": lambda x: (x @ x.T, (x @ x.T).reshape(-1), td.einsum("ai,bj->jab", x, x), x[0] @ x[0]),
    "smooth": lambda x: (td.sin(x), td.cos(x), abs(x) ** 1.5, td.log(abs(x)), td.arctan2(x, x[:, ::-1]), -x),
    "stepped": lambda x: (td.floor(x), td.round(x), td.sign(x), x % -0.7, x // 0.3, td.minimum(x, 0), x.min(axis=1)),
    "logic": lambda x: (~(x > 0) & (x != 1) | (x <= -1), td.where(x > 0, x < 1, x < -1), (x > 0).any(axis=1)),
    "integers": lambda x: [(n % -3, n // 4, n >> 2, n << 3, ~n ^ 5, F.relu(n), n.T @ n) for n in [whole_numbers(x)]],
    "indices from data": lambda x: (x.argmax(axis=1), x[:, whole_numbers(x[0]) % 6], td.cumsum(x, axis=0)),
    "sorting": lambda x: (td.sort(x, axis=0), td.argsort(td.round(x), axis=1), td.argsort(x > 0)),
    "assignment": assigned,
    "loss": lambda x: F.cross_entropy(x, x.argmin(axis=1)),
    "float64": lambda x: F.max_pool1d(F.conv1d(x.astype("float64")[:, None], np.ones((2, 1, 2))), 2),
    "gradient": td.grad(lambda x: F.max_pool1d(td.tanh(x[:, None, ::2] * x[:, None, [0, 0, 1]]), 2, 1).sum()),
    "convolution's gradient": td.grad(lambda x: (F.conv1d(x[:, None], np.ones((2, 1, 3), "f4"), stride=2) ** 2).sum()),
    "custom derivative": td.custom_vjp(lambda x: x * 2),
    "vmap": td.vmap(lambda row: td.outer(row, row)),
    "scan over the batch": lambda x: td.scan(lambda h, row: (td.tanh(h + row), h), td.zeros(6), x, reverse=True),
    "scan without rows": lambda x: td.scan(lambda h, _: (td.tanh(h * x), None), x, length=4),
    "nested scans": lambda x: td.scan(lambda h, r: td.scan(lambda g, _: (td.sin(g + r), g), h, length=2), x[:, 0], x.T),
    "jit": lambda x: td.jit(td.tanh)(x),
    "squeeze": lambda x: x[:, :1].squeeze().reshape(-1),
    "identity": lambda x: (x, x, td.ones(2)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_onnxruntime_reproduces_the_function_at_any_batch_size(path, name):
    check(path, FUNCTIONS[name], (None, 6))


def test_formulas_hold_at_tiny_and_special_values(path):
    def function(x):
        return td.log1p(x), td.expm1(x), td.arctan2(x[:, None], x[:-1])

    x = np.float32([0, -0.0, 1e-20, -1e-9, 1e-4, -1, 30])
    td.export_onnx(function, x, path=path, batch_axis=None)
    assert_reproduced(path, function, x, atol=0)
    td.export_onnx(lambda x: function(x)[:2], x, path=path)
    np.testing.assert_array_equal(run(path, np.float32([np.inf])), [[np.inf], [np.inf]])


def on_pairs(a, b):
    """Everything that works element by element, or along rows, on this dtype."""
    names = "add multiply maximum minimum less less_equal equal not_equal"
    names += " subtract floor_divide remainder" if a.dtype.kind != "b" else ""
    names += {"f": " divide power arctan2", "b": " bitwise_and bitwise_or bitwise_xor"}.get(
        a.dtype.kind, " bitwise_and bitwise_or bitwise_xor left_shift right_shift"
    )
    results = {name: getattr(td, name)(a, b) for name in names.split() if (name, a.dtype) != ("arctan2", "float64")}
    names = "absolute relu" + (" negative sign" if a.dtype.kind != "b" else "")
    names += " exp expm1 log log1p sqrt tanh sigmoid erf floor rint" if a.dtype.kind == "f" else " invert"
    results |= {name: getattr(td, name)(a) for name in names.split()}
    results |= {dtype: a.astype(dtype) for dtype in ("bool", "uint8", "int32", "int64", "uint64", "float32")}
    rows = td.stack([a, b, a], axis=1)
    results |= {name: getattr(td, name)(rows, axis=1) for name in ("max", "min", "argmax", "argsort", "cumsum", "sum")}
    results |= {"where": td.where(a < b, a, b), "pad": td.pad(a, 1), "topk": td.topk(td.tile(rows, 400), 3).indices}
    if a.dtype == "float32":
        results["pool"] = F.max_pool1d(rows[:, None], 2, 1)
    return results


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8", "int32", "int64", "uint64", "bool"])
def test_the_file_agrees_at_the_extremes_of_each_dtype(path, dtype):
    if "float" in dtype:
        values = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 0.1, -2.5, 7, 300, -1e30, 3 * 2.0**62], dtype)
    else:
        values = np.array([0, 1, -1, 2, -7, 63, 64, 2**31 - 1, 2**63 - 1, -(2**63), -(2**31), -128]).astype(dtype)
    a, b = np.repeat(values, len(values)), np.tile(values, len(values))
    td.export_onnx(on_pairs, a, b, path=path, batch_axis=None)
    onnx.checker.check_model(path, full_check=True)
    wrong = []
    for found, (name, expected) in zip(run(path, a, b), on_pairs(td.Tensor(a), td.Tensor(b)).items(), strict=True):
        expected = expected.numpy()
        same = np.isclose(found, expected, 1e-5, 1e-6, True) if found.dtype.kind == "f" else found == expected
        if found.dtype != expected.dtype or not same.all():
            wrong.append(name)
    assert not wrong


def test_long_sums_stay_accurate_in_the_file(path):
    def function(x):
        return x.sum(axis=0), x.cumsum(axis=0)[-1], td.segment_sum(x, td.zeros(len(x), "int64"), 1)[0]

    td.export_onnx(function, td.zeros((2, 2)), path=path)
    np.testing.assert_allclose(run(path, np.full((10**6, 2), 0.1, "float32")), 1e5, rtol=1e-4)


def test_every_primitive_is_converted_or_runs_on_the_host():
    unconverted = {name for name, op in PRIMITIVES.items() if not {name, op.family} & {*CONVERTERS, "host"}}
    assert unconverted == {"literal", "loop", "pick", "scatter_onto"}


def test_the_batch_may_lie_on_another_axis(path):
    check(path, nn.LSTM(4, 3), (5, None, 4), batch_axis=1)
    check(path, lambda a, b, scale: a.T + b * scale, (4, None), (None, 4), (4,), batch_axis=(1, 0, None))
    check(path, lambda x, scale, shift: x * scale + shift, (None, 4), (4,), ())


def test_inputs_outputs_and_weights_are_named(path):
    td.export_onnx(nn.Sequential(nn.Linear(4, 2)), td.zeros((1, 4)), path=path)
    graph = onnx.load(path).graph
    assert [onnx.helper.printable_value_info(x) for x in (*graph.input, *graph.output)] == [
        "%input[FLOAT, batchx4]",
        "%output[FLOAT, batchx2]",
    ]
    assert {"0.weight", "0.bias"} <= {tensor.name for tensor in graph.initializer}


def test_an_id_out_of_range_is_an_error_in_the_runtime_too(path):
    table = nn.Embedding(5, 3)
    td.export_onnx(table, np.array([[0, 1]]), path=path)
    assert_reproduced(path, table, np.array([[4, 0], [2, 2]]))
    for bad in (5, -1):
        with pytest.raises(Exception, match="out of range"):
            run(path, np.array([[0, bad]]))


def test_export_is_in_evaluation_mode_and_leaves_the_module_as_it_was(path, device):
    class Remembering(nn.Module):
        def forward(self, x):
            self.last = x
            return x

    model = nn.Sequential(nn.Linear(4, 2), nn.Dropout(), Remembering()).to(device)
    model[0].eval()
    td.export_onnx(model, td.zeros((1, 4), device=device), path=path)
    assert [layer.training for layer in model] == [False, True, True]
    assert not hasattr(model[2], "last")
    assert_reproduced(path, model.to("cpu").eval(), sample((None, 4), 5))


@td.primitive
def exp(x):
    return np.exp2(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: exp(x), r"cannot export exp .*test_onnx\.py:\d+.*no ONNX converter"),
        (lambda x: td.linalg.solve(x.T @ x, x.T), "cannot export solve"),
        (lambda x: td.stack([row * 2 for row in x]), "other steps at other batch sizes"),
        (lambda x: x[:100].mean(), "batch size"),
        (lambda x: x[:50_000].mean(), "batch size"),
        (lambda x: x[-2:].mean(axis=0), "a batch of 1"),
        (lambda x: x if len(x) == 1 else x - x.mean(axis=0), "a batch of 1"),
        (lambda x: x / max(len(x) - 1, 1), "a batch of 1"),
        (lambda x: x[: len(x) // 2], r"cannot export slice.*not as a \* batch \+ b"),
        (lambda x: x / len(x) ** 0.5, r"cannot export divide.*not as a \* batch \+ b"),
        (lambda x: x + np.random.default_rng().random(6), "from call to call"),
        (lambda x: F.dropout(x, 0.5), "changes the random state"),
    ],
)
def test_what_cannot_be_exported_is_named(path, function, message):
    with pytest.raises(td.ExportError, match=message):
        td.export_onnx(function, sample((None, 6), 3), path=path)
    assert not path.exists()


def rows_of(x):
    rows, _ = x.shape
    return int(np.prod([rows]))


LIMIT = 350
RARE_SIZES = {
    "equal": lambda x: len(x) == 7,
    "in the shape": lambda x: x.shape == (777, 6),
    "among others": lambda x: x.shape[0] in {9, 11},
    "between": lambda x: 100 < len(x) < 200,
    "chained": lambda x: 0 < len(x) == 77,
    "against the unknown": lambda x: len(x) == max(*[9, 17]),
    "as text": lambda x: f"{len(x)}" == "17",
    "nested": lambda x: len(x) > 100 and len(x) < 5000 and len(x) == 1234,
    "computed": lambda x: (x + 1).size / 3 == 2 * LIMIT + 8,
    "from a function": lambda x: rows_of(x) == 900,
    "as a truth": lambda x: not len(x) - 77,
    "looked up": lambda x: {33: True}.get(len(x)),
    "remainder": lambda x: len(x) % 1000 == 999,
    "stored quotient": lambda x: (odd := len(x) // 100 % 2) and odd,
    "square": lambda x: len(x) ** 2 == 49,
    "through a generator": lambda x: sum(len(part) for part in (x, x)) == 14,
    "through NumPy": lambda x: np.sqrt(len(x)) == 7,
}


@pytest.mark.parametrize("name", RARE_SIZES)
def test_a_branch_that_only_some_sizes_take_is_refused(path, name):
    with pytest.raises(td.ExportError, match="batch_axis=None"):
        td.export_onnx(lambda x: x * 2 if RARE_SIZES[name](x) else x * 3, sample((None, 6), 3), path=path)


def test_decisions_that_are_the_same_at_every_size_export(path):
    def function(x):
        rows, columns = x.shape
        assert x.shape[1:] == (6,) and x.size // rows == columns and all(len(part) == rows for part in (x, x + 1))
        assert rows > 0 and x.size % 2 == 0 and len(x.shape) == 2
        note = "large" if 100 < rows < 1000 else "other"
        return x.reshape(x.size // 2, 2) * (1 / 3) if note else x

    td.export_onnx(function, sample((None, 6), 3), path=path)
    assert_reproduced(path, function, sample((None, 6), 7))


def test_a_rare_random_branch_is_refused(path):
    generator = np.random.default_rng(0)
    with pytest.raises(td.TraceError, match="random"):
        td.export_onnx(lambda x: x * 2 if generator.random() < 1e-9 else x, td.ones(2), path=path)


def test_a_fixed_batch_exports_what_a_free_one_cannot(path):
    def function(x):
        return td.stack([row / len(x) ** 0.5 for row in x[::2]])

    td.export_onnx(function, sample((None, 6), 3), path=path, batch_axis=None)
    assert_reproduced(path, function, sample((None, 6), 3))


def test_python_random_numbers_are_not_frozen_into_a_fixed_batch(path):
    with pytest.raises(td.ExportError, match="from call to call"):
        td.export_onnx(lambda x: x * np.random.default_rng().random(), td.ones(2), path=path, batch_axis=None)


def test_bad_arguments_are_explained(path):
    with pytest.raises(TypeError, match="example arrays"):
        td.export_onnx(nn.ReLU(), path=path)
    with pytest.raises(ValueError, match=r"batch_axis=2 does not fit inputs of shapes \(1, 4\)"):
        td.export_onnx(nn.ReLU(), td.zeros((1, 4)), path=path, batch_axis=2)
    with pytest.raises(ValueError, match="Is batch_axis right"):
        td.export_onnx(nn.Linear(4, 2), td.zeros(4), path=path)
    with pytest.raises(td.TraceError, match="export_onnx does not have"):
        td.export_onnx(lambda x: x if x.sum() > 0 else -x, td.zeros(4), path=path)
