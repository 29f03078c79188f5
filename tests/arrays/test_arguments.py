import numpy as np
import pytest

import tinygrad_de as td


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + td.ones(2), ValueError, r"add: shapes \(2, 3\) and \(2,\)"),
        (lambda x: x @ x, ValueError, r"matmul: shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: x @ td.ones((1, 3)), ValueError, "matmul: shapes"),
        (lambda x: x @ 2, ValueError, "matmul: shapes"),
        (lambda x: x & x, TypeError, "bitwise_and is not defined for dtype float32"),
        (lambda x: x.sum(2), np.exceptions.AxisError, "sum: axis 2 is out of range"),
        (lambda x: x.mean((0, -2)), ValueError, "mean: .* repeat an axis"),
        (lambda x: x.argmax((0, 1)), TypeError, "argmax: the axis must be one integer"),
        (lambda x: x[:0].max(), ValueError, "max: .* no elements"),
        (lambda x: x.reshape(4, -1), ValueError, "reshape: the 6 elements"),
        (lambda x: x.reshape(-1, -1), ValueError, "at most one may be -1"),
        (lambda x: x.reshape(-2, -3), ValueError, "reshape"),
        (lambda x: x.reshape(1.5), TypeError, "reshape: expected an integer"),
        (lambda x: x[None].transpose(0, 1), ValueError, "use swapaxes"),
        (lambda x: x.squeeze(0), ValueError, "squeeze: axis 0"),
        (lambda x: x.broadcast_to((3,)), ValueError, "broadcast_to"),
        (lambda x: x.astype("float16"), TypeError, "astype: dtype float16"),
        (lambda x: x.to(np.float64), TypeError, "use .astype"),
        (lambda x: x.topk(4), ValueError, "topk: k must be from 0 to 3"),
        (lambda x: td.concatenate([x, x.T]), ValueError, "concatenate: shapes"),
        (lambda x: td.stack([]), ValueError, "stack: got no tensors"),
        (lambda x: td.split(x, 2, 1), ValueError, "array_split"),
        (lambda x: td.split(x, [2, 1], 1), ValueError, r"positions, not sizes: write split\(x, \[2\]"),
        (lambda x: td.repeat(x, [1, 2], 1), ValueError, "2 counts"),
        (lambda x: td.pad(x, -1), ValueError, "pad: sizes cannot be negative"),
        (lambda x: td.pad(x, (1, 2, 3)), ValueError, "pad: pad_width"),
        (lambda x: td.pad(x, 1, "mirror"), ValueError, "pad: unknown mode"),
        (lambda x: td.windows(x, 2, dilations=3), ValueError, r"windows: a window that spans \(4,\)"),
        (lambda x: td.windows(x, 2, strides=0), ValueError, "strides must be positive"),
        (lambda x: td.overlap_add(x, 9), ValueError, r"window positions \(7,\)"),
        (lambda x: td.einsum("ij,ij", x, x.T), ValueError, "same size"),
        (lambda x: td.einsum("ii", x[:1]), ValueError, "same size"),
        (lambda x: td.einsum("i", x), ValueError, "one letter for each axis"),
        (lambda x: td.einsum("ij->k", x), ValueError, "the result may name"),
        (lambda x: td.einsum("i1", x), ValueError, "only letters"),
        (lambda x: td.einsum(",".join(["ij"] * 65), *[x] * 65), ValueError, "at most 64"),
        (lambda x: td.tensordot(x, x, 1), ValueError, "tensordot: axes"),
        (lambda x: td.arange(3) ** -1, IndexError, "convert the base to float"),
        (lambda x: td.full(2, 3, 0), TypeError, "as one tuple"),
        (lambda x: td.segment_sum(x, [0, 2], 2), IndexError, "segment_sum: id 2"),
        (lambda x: td.zeros(-1), ValueError, "zeros: sizes cannot be negative"),
        (lambda x: td.ones(2, requires_gradient=True), TypeError, "ones: unknown keyword"),
        (lambda x: td.linalg.norm(x, 3), ValueError, "linalg.norm: no order 3"),
        (lambda x: td.linalg.inv(x), td.linalg.LinAlgError, "square"),
        (lambda x: td.linalg.solve(td.eye(2), x.T), ValueError, "linalg.solve"),
    ],
)
def test_a_mistake_gets_an_error_that_names_the_operation(call, error, message):
    with pytest.raises(error, match=message):
        call(td.ones((2, 3)))


@pytest.mark.parametrize(("function", "message"), [(td.linalg.inv, "singular"), (td.linalg.cholesky, "definite")])
def test_a_matrix_without_an_answer_raises_on_every_backend(run, device, function, message):
    with pytest.raises(td.linalg.LinAlgError, match=message):
        run(function)(td.ones((2, 2), device=device))


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: td.Tensor([1.5]) * td.Tensor([2]), "float32"),
        (lambda: td.Tensor([1.5]) * np.ones(1), "float64"),
        (lambda: td.ones(1, "uint8") + 1, "uint8"),
        (lambda: td.ones(1, "uint8") * 0.5, "float32"),
        (lambda: td.arange(3) / 2, "float32"),
        (lambda: td.arange(3) ** 2, "int64"),
        (lambda: td.floor(td.arange(3)), "int64"),
        (lambda: td.exp(td.arange(3)), "float32"),
        (lambda: td.ones(2, bool).sum(), "int64"),
        (lambda: td.ones(2, bool).mean(), "float32"),
        (lambda: td.where(td.ones(2), 1, 0.5), "float32"),
        (lambda: td.tril(td.ones((2, 2), bool)), "bool"),
        (lambda: td.pad(td.ones(2, "int32"), 1, constant_values=7), "int32"),
        (lambda: td.full(2, True), "bool"),
        (lambda: td.linspace(0, 1, 3), "float32"),
    ],
)
def test_dtypes_follow_the_documented_rules(run, make, dtype):
    assert run(make)().dtype == dtype


@pytest.mark.parametrize(
    "make",
    [
        lambda xp, **device: xp.arange(0.1, 1, 0.3, dtype="float64", **device),
        lambda xp, **device: xp.arange(5, 1, **device),
        lambda xp, **device: xp.linspace(0.1, 0.7, 4, dtype="float64", **device),
        lambda xp, **device: xp.linspace(1, 2, 4, False, dtype="float64", **device),
        lambda xp, **device: xp.linspace(3, 4, 1, dtype="float64", **device),
        lambda xp, **device: xp.full((2, 2), [1, 2], **device),
        lambda xp, **device: xp.eye(3, k=-1, dtype=bool, **device),
    ],
)
def test_new_tensors_equal_numpy(run, device, make):
    made = run(lambda: make(td, device=device))()
    assert made.device == device
    np.testing.assert_allclose(made.numpy(), make(np), rtol=1e-15, strict=True)


def test_new_tensors_take_flags():
    for make in (td.zeros, td.ones, td.eye, td.rand, td.randn):
        x = make(2, requires_grad=True, name="x")
        x.sum().backward()
        assert x.name == "x" and x.grad.all()


def test_tensors_hash_by_identity_and_compare_by_element():
    a, b = td.Tensor([1, 2]), td.Tensor([1, 3])
    assert len({a, b, a}) == 2
    assert (a == b).tolist() == [True, False]
    assert a != None and a != "a" and 2 in a and 3 not in a  # noqa: E711


def test_pytorch_names_point_to_our_spelling():
    x = td.ones((2, 3, 4))
    with pytest.raises(AttributeError, match=r"'view'. Use x.reshape"):
        x.view(-1)
    with pytest.raises(AttributeError, match=r"'cat'. Use td.concatenate"):
        td.cat([x, x])
    assert "view" not in dir(x) and "reshape" in dir(x)
    assert [x.flatten().shape, x.flatten(1).shape, x[:0].flatten(-2).shape] == [(24,), (2, 12), (0, 12)]
