import copy
import pickle
import sys

import numpy as np
import pytest

import tinygrad_de as td


@pytest.mark.parametrize(
    ("data", "dtype"),
    [(1.5, "float32"), ([[1, 2.5]], "float32"), ([1], "int64"), (True, "bool"), (np.ones(2), "float64"),
     (np.ones(2, "uint8"), "uint8"), ([np.ones(2)], "float64"), (np.ones(2, ">f4"), "float32")],
)  # fmt: skip
def test_arrays_keep_their_dtype_and_python_floats_become_float32(data, dtype):
    assert td.Tensor(data).dtype == dtype


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: td.Tensor([[1], [1, 2]]), ValueError, "not a rectangular array"),
        (lambda: td.Tensor("1"), TypeError, "only real numbers"),
        (lambda: td.Tensor(1j), TypeError, "only real numbers"),
        (lambda: td.Tensor([1], requires_grad=True), TypeError, "dtype int64 has no gradient"),
        (lambda: td.Tensor([td.ones(1, requires_grad=True)]), TypeError, "td.stack"),
        (lambda: td.Tensor(1, device="gpu"), ValueError, "unknown device 'gpu'"),
        (lambda: td.ones(2).item(), ValueError, "needs one element"),
        (lambda: bool(td.ones(2)), ValueError, "needs one element"),
        (lambda: len(td.Tensor(1)), TypeError, "no length"),
        (lambda: td.ones(2).assign([1, 2, 3]), ValueError, "does not fit"),
    ],
)
def test_a_mistake_is_explained(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_data_is_copied_on_the_way_in_and_out(device):
    array = np.ones(2)
    x = td.Tensor(array, device=device)
    array[0] = x.numpy()[1] = 5
    assert x.tolist() == [1, 1]


def test_assign_keeps_shape_dtype_device_and_leaves_earlier_results_alone(device):
    x = td.ones(2, device=device, requires_grad=True)
    earlier = x.detach()
    x.assign(np.float64(3))
    assert (x.tolist(), x.dtype, x.device, x.requires_grad) == ([3, 3], np.float32, device, True)
    assert earlier.tolist() == [1, 1]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_has_the_values_and_flags_but_its_own_gradient(duplicate):
    x = td.Tensor([1.0, 2.0], requires_grad=True, name="x")
    twin = duplicate(x)
    twin.sum().backward()
    assert repr(twin) == "Tensor([1., 2.], requires_grad=True, name='x')"
    assert x.grad is None


def test_a_tensor_of_one_element_acts_as_a_number():
    assert (float(td.Tensor([1.5])), "abc"[td.Tensor(1)], f"{td.Tensor(0.25):.1%}") == (1.5, "b", "25.0%")


def test_gradients_flow_back_across_devices_and_dtypes(cuda):
    x = td.ones(2, requires_grad=True)
    assert x.to("cpu") is x and x.astype("float32") is x
    (x.to(cuda).astype("float64") * 3).sum().backward()
    assert (x.grad.tolist(), x.grad.device, x.grad.dtype) == ([3, 3], "cpu", np.float32)


def test_mixing_devices_is_an_error_except_for_cpu_scalars(stand_in):
    x = td.ones(2, device="cuda:0")
    for other in (td.ones(2), np.ones(2), td.ones(2, device="cuda:1")):
        for function in (td.add, td.matmul, lambda a, b: td.stack([a, b]), lambda a, b: td.where(b, a, a)):
            with pytest.raises(ValueError, match=r"the inputs are on .* Move them with \.to"):
                function(x, other)
    assert (x * td.Tensor(2.0)).device == td.where(x, 1, 2).device == "cuda"
    assert x.to("cuda:1").exp().device == "cuda:1"


def test_a_missing_gpu_is_explained(stand_in, monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    with pytest.raises(RuntimeError, match="has 2 GPU"):
        td.ones(1).to("cuda:2")
    stand_in.cuda.runtime.getDeviceCount = no_driver
    with pytest.raises(RuntimeError, match="no usable GPU"):
        td.ones(1).to("cuda")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="needs CuPy"):
        patch.setitem(sys.modules, "cupy", None)
        td.ones(1).to("cuda")


def test_the_stand_in_refuses_and_wraps_as_cupy_does(stand_in):
    x = stand_in.arange(3)
    for mistake in (np.asarray, lambda x: x + np.ones(3), lambda x: stand_in.add(x, [1]), lambda x: x.sum(where=True)):
        with pytest.raises(TypeError):
            mistake(x)
    with pytest.raises(TypeError):
        stand_in.add.at(x.astype("int8"), x, 1)
    assert not hasattr(stand_in, "errstate")
    assert x[x + 4].get().tolist() == x.take(x + 4).get().tolist() == [1, 2, 0]


def test_small_integers_compare_with_any_number_but_do_not_wrap_in_sums():
    pixels = td.Tensor(np.array([0, 255], np.uint8))
    assert (pixels == -1).tolist() == [False, False]
    assert td.jit(lambda x: x < 256)(pixels).tolist() == [True, True]
    with pytest.raises(OverflowError, match=r"add: .*256.*astype"):
        pixels + 256
