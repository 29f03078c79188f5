import numpy as np
import pytest

import tinygrad_de as td


def test_in_place_operators_change_the_tensor_under_every_name(run):
    def update(x):
        x += 1
        x *= np.array([2.0, 3.0])
        x[0] -= 1
        x **= 2

    x = td.Tensor([1.0, 2.0])
    kept = x.copy()
    run(update)(x)
    assert (x.tolist(), x.dtype, kept.tolist()) == ([9, 81], np.float32, [1, 2])


def test_an_in_place_result_must_fit():
    x = td.Tensor([1, 2])
    with pytest.raises(TypeError, match="x = x / y"):
        x /= 2
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        x += td.ones((3, 2), "int64")
    with pytest.raises(ValueError, match=r"shape \(3,\) does not broadcast"):
        x[:] = [1, 2, 3]
    with pytest.raises(TypeError, match="drop the value's gradient"):
        x[0] = td.ones((), requires_grad=True)
    assert x.tolist() == [1, 2]


def test_a_leaf_is_updated_only_under_no_grad_and_stays_a_leaf():
    p = td.Tensor([1.0, 2.0], requires_grad=True, name="p")
    with pytest.raises(RuntimeError, match="no_grad"):
        p -= 1
    with pytest.raises(RuntimeError, match="no_grad"):
        p[0] = 0
    with td.no_grad():
        p -= 1
        p[0] = 3
    (p * p).sum().backward()
    assert (p.name, p.grad.tolist()) == ("p", [6, 2])


def test_a_gradient_can_be_edited_where_it_lies():
    p = td.ones(3, requires_grad=True)
    p.sum().backward()
    p.grad[0] = 0
    p.grad *= 2
    p.grad[1:] += 1
    assert p.grad.tolist() == [0, 3, 3]


def test_filling_a_buffer_carries_gradients(run):
    def fill(x):
        out = td.zeros((2, 2))
        out[0] = x
        out[1, 1] += x[0] * 3
        return out.sum()

    assert run(td.grad(fill))(td.ones(2)).tolist() == [4, 1]


def test_a_reshaped_temporary_can_be_written():
    x = td.arange(4).reshape(2, 2)
    x[0, 0] = 9
    assert x.tolist() == [[9, 1], [2, 3]]


def test_no_function_hands_back_its_input_to_be_changed_by_accident():
    x = td.ones((2, 2))
    results = [x[...], x[:], x[()], +x, x**1, x.reshape(2, 2), td.roll(x, 0), td.roll(x, (), ()), td.diff(x, 0)]
    results += [td.pad(x, 0, "edge"), td.einsum("ij", x), td.tile(x, 1), td.concatenate([x]), x.clip(), td.array(x)]
    assert not any(result is x for result in results)


def test_data_updates_a_parameter_as_in_pytorch(run):
    p = td.Tensor([1.0, 2.0], requires_grad=True)

    def step():
        (p * p).sum().backward()
        p.grad.data /= 2
        p.data -= 0.5 * p.grad.data

    run(step)()
    assert (p.tolist(), p.requires_grad) == ([0.5, 1], True)
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        p.data = np.ones(3)


def test_loading_a_buffer_that_is_a_view_leaves_its_source_alone():
    w, holder = td.Tensor([1.0, 2.0], requires_grad=True), td.nn.Module()
    holder.anchor = w.detach()
    holder.load_state_dict({"anchor": [5, 6]})
    assert (holder.anchor.tolist(), w.tolist()) == ([5, 6], [1, 2])
