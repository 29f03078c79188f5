"""PyTorch's spellings get errors that name their replacements, and the replacements do what PyTorch's code does."""

import ast
import inspect
import pickle
import re

import numpy as np
import pytest
import torch

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim
from tinygrad_de.arrays import pytorch_names, spellings

DATA = np.random.default_rng(0)
X, Y, Z = DATA.uniform(0.1, 0.9, (3, 3, 4))
MATRIX = X.T @ X + np.eye(4)
ARRAYS = {
    "x": X, "y": Y, "z": Z, "mask": X > 0.5, "vector": X[0], "weights": X**4, "matrix": MATRIX,
    "factor": np.linalg.cholesky(MATRIX), "stack": DATA.random((2, 4, 4)), "boundaries": np.array([0.3, 0.6]),
    "index": np.argsort(Y), "ids": np.array([2, 0, 2]),
}  # fmt: skip
PLAIN = {
    "data": [[1.5, 0.0]], "array": X, "shape": (2, 3), "sizes": (2, 2), "rows": 2, "columns": 6, "count": 3,
    "parts": 2, "size": 3, "step": 1, "k": 2, "start": 0, "end": 1, "dim": 1, "dims": (1, 0), "dim0": 0, "dim1": 1,
    "value": 2.5, "low": 0.3, "high": 0.6, "mean": 3.0, "std": 0.1, "p": 0.2, "order": 3, "unbiased": True,
    "device": "cpu", "np": np,
}  # fmt: skip


def variables(ours):
    library, convert = (td, td.Tensor) if ours else (torch, torch.tensor)
    tensors = {name: convert(array) for name, array in ARRAYS.items()}
    model = library.nn.Identity()
    return PLAIN | tensors | {
        "torch": library, "td": td, "nn": library.nn, "F": library.nn.functional, "optim": library.optim,
        "dtype": library.float32, "tensors": [tensors["x"], tensors["y"]], "model": model,
        "optimizer": library.optim.SGD(library.nn.Linear(1, 1).parameters(), lr=1),
    }  # fmt: skip


def plain(value):
    if isinstance(value, torch.Tensor | td.Tensor):
        return value.detach().numpy()
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return None if isinstance(value, nn.Module | torch.nn.Module) else value


def run(code, ours, names=None):
    """What the code gives, and what x is afterwards. A statement gives `result` if it sets that, or else x."""
    names = names or variables(ours)
    if isinstance(ast.parse(code).body[-1], ast.Expr):
        code = f"result = {code}"
    exec(code, names)
    return plain([names.get("result", names["x"]), names["x"]])


def assert_same(found, expected):
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert found is None
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)


def is_random(code):
    return bool(re.search(r"rand|multinomial|bernoulli|normal_|uniform_|exponential_", code))


ROWS = list(pytorch_names.REPLACEMENTS.items())
for name in pytorch_names.IN_PLACE:
    for theirs, values in spellings.in_place_rows(name):
        ROWS += [(theirs, f"x.assign({values})"), (theirs, f"x[...] = {values}")]


@pytest.mark.parametrize(("theirs", "ours"), ROWS)
def test_the_replacement_does_what_pytorchs_code_does(theirs, ours):
    if not is_random(theirs):
        assert_same(run(ours, True), run(theirs, False))
        return
    torch.manual_seed(0)
    draws = []
    for code, is_ours in ((ours, True), (theirs, False)):
        names = variables(is_ours)
        draws.append(np.stack([run(code, is_ours, names)[0].copy() for _ in range(150)]))
    found, expected = draws
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found.mean(axis=0), expected.mean(axis=0), atol=0.45 * expected.std())
    np.testing.assert_allclose(found.std(), expected.std(), rtol=0.15)


@pytest.mark.parametrize(("theirs", "ours"), [row for row in ROWS if not row[1].startswith("x[...]")])
def test_pytorchs_code_raises_with_the_replacement(theirs, ours):
    """It also shows that no row names something that the package has gained."""
    with pytest.raises((AttributeError, TypeError, ValueError)) as raised:
        run(theirs, True)
    assert ours.partition("  #")[0] in str(raised.value)


@pytest.mark.parametrize("name", " ".join(pytorch_names.ADVICE).split())
def test_advice_is_for_names_that_only_pytorch_has(name):
    eval(name, variables(False))
    with pytest.raises(AttributeError, match=r"no attribute '\w+'. Use ") as raised:
        eval(name, variables(True))
    for mentioned in re.findall(r"\b(?:td|nn)(?:\.\w+)+", str(raised.value).partition(". Use ")[2]):
        eval(mentioned, variables(True))


# Calls of the kinds that nanoGPT, CleanRL and PyTorch's examples make.
RENAMED = [
    "x.sum(dim=-1, keepdim=True)", "x.mean(dim=(0, 1))", "x.argmax(dim=1, keepdim=True)", "mask.any(dim=1)",
    "x.cumsum(dim=1)", "torch.logsumexp(x, dim=1)", "torch.stack(tensors, dim=1)", "torch.concat(tensors, dim=1)",
    "x[None].squeeze(dim=0)", "stack.flatten(start_dim=1)", "torch.topk(x, 2, dim=-1)", "x.argsort(dim=0)",
    "torch.flip(x, dims=[1])", "torch.roll(x, shifts=1, dims=0)", "torch.triu(x, diagonal=1)", "x.std(correction=1)",
    "x.var(dim=1, unbiased=False)", "torch.linspace(0, 1, steps=5)", "torch.arange(0, end=4)",
    "torch.zeros(size=(2, 3))", "torch.linalg.norm(x, dim=1)", "torch.tensordot(x, matrix, dims=1)",
    "F.softmax(x, dim=0)", "F.log_softmax(x, dim=1)", "F.normalize(x, dim=0)", "F.cosine_similarity(x, y, dim=0)",
    "nn.Softmax(dim=0)(x)", "nn.Flatten(start_dim=0)(x)", "torch.quantile(x, 0.3, dim=1)", "x.nansum(dim=0)",
]  # fmt: skip


@pytest.mark.parametrize("code", RENAMED)
def test_a_call_with_pytorchs_keywords_works_once_it_is_changed_as_the_error_says(code):
    with pytest.raises(TypeError) as raised:
        run(code, True)
    fixed = code
    for ours, theirs in re.findall(r"Write (\w+=[^=]+?) in place of (\S+=.+?)(?:\. |$)", str(raised.value)):
        fixed = fixed.replace(theirs, ours)
    assert_same(run(fixed, True), run(code, False))


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ("x.sum(1, True)", "keepdims=True"),
        ("x.max(1, True)", "keepdims=True"),
        ("x.max(1).values", r"x.argmax\(axis\)"),
        ("x.size(-1)", r"x.shape\[-1\]"),
        ("x.transpose(-2, -1)", r"x.swapaxes\(-2, -1\)"),
        ("stack.transpose(1, 2)", r"x.swapaxes\(1, 2\)"),
        ("torch.transpose(x, 0, 1)", "swapaxes"),
        ("torch.max(index, index[0, 0])", "td.maximum"),
        ("torch.min(x, 0.5)", "td.minimum"),
        ("torch.unsqueeze(x, 0)", "td.expand_dims"),
        ("x.multinomial(1)", "logits"),
        ("x.data.clamp_(0, 1)", r"x.assign\(x.clip\(low, high\)\)"),
        ("x.to('cpu', non_blocking=True)", "Leave out non_blocking"),
        ("x.sum().backward(create_graph=True)", "nest td.grad"),
        ("torch.randn(2, generator=None)", "td.manual_seed"),
        ("F.relu(x, inplace=True)", "Leave out inplace"),
        ("F.dropout(x, 0.1, inplace=True)", "Leave out inplace"),
        ("nn.ReLU(inplace=True)", "Leave out inplace"),
        ("nn.ReLU(True)", "Leave out the last argument"),
        ("nn.LeakyReLU(0.2, True)", "Leave out the last argument"),
        ("nn.Linear(2, 3, device='cpu')", r"\.to\(device\)"),
        ("nn.MSELoss(size_average=False)", "reduction="),
        ("optim.AdamW(nn.Linear(1, 1).parameters(), fused=True)", "Leave out fused"),
        ("optim.lr_scheduler.StepLR(optimizer, 1, last_epoch=-1)", "td.load"),
        ("td.DataLoader((x,), pin_memory=True)", "Leave out pin_memory"),
        ("torch.save({'x': x}, 'weights.pt')", "the path comes first"),
    ],
)
def test_other_habits_get_their_fix(code, fix):
    with pytest.raises((AttributeError, TypeError, ValueError), match=fix):
        run(code, True)


@pytest.mark.parametrize("name", pytorch_names.TAKE_INPLACE)
def test_inplace_is_explained_by_every_function_and_layer_that_has_it_in_pytorch(name):
    (layer,) = [getattr(nn, title) for title in dir(nn) if title.lower() == name.replace("_", "")]
    for call in (layer, getattr(F, name)):
        with pytest.raises(TypeError, match="Leave out inplace"):
            call(inplace=True)


def test_what_numpys_users_write_still_runs():
    x = td.Tensor(X)
    assert x.transpose((0, 1)).shape == (3, 4) and x.transpose(1, 0).shape == x.transpose(-1, -2).shape == (4, 3)
    assert x.repeat(2, 1).shape == (3, 8)
    assert td.zeros(2, 3).shape == td.ones(2, 3, dtype=bool).shape == td.zeros((2, 3), "int8").shape == (2, 3)


def test_size_serves_as_any_other_integer():
    size = td.Tensor(X).size
    assert (np.ones(2, "float32") / size).dtype == (np.float32(1) / size).dtype == "float32"
    assert type(pickle.loads(pickle.dumps(size))) is int
    assert td.jit(lambda x, n: x.reshape(n)[: x.size - 1].sum() / x.size)(td.ones(3, 4), size).item() == np.float32(
        11 / 12
    )


def test_an_error_of_another_kind_gets_no_hint():
    for call in (lambda x: x.max(5), lambda x: x.sum(1.5), lambda x: td.zeros(2, device="cpu", dtype="float16")):
        with pytest.raises((TypeError, ValueError)) as raised:
            call(td.Tensor(X))
        assert not re.search("PyTorch|Leave out|in place of", str(raised.value))


@pytest.mark.parametrize("module", [td, F, td.linalg, nn, optim], ids=lambda module: module.__name__)
def test_every_public_function_can_be_pickled(module):
    for name in getattr(module, "__all__", dir(module)):
        member = getattr(module, name)
        if inspect.isfunction(member) and not name.startswith("_"):
            assert pickle.loads(pickle.dumps(member)) is member
