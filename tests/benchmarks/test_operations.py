import inspect

import numpy as np
import pytest

import tinygrad_de as td
from benchmarks import operations, report
from benchmarks.calls import SIZES
from benchmarks.calls import operations as all_operations

ROWS = list(all_operations(SIZES["small"]))
MODULES = {
    "": td,
    "linalg.": td.linalg,
    "special.": td.special,
    "distributions.": td.distributions,
    "F.": td.nn.functional,
    "nn.": td.nn,
}
WITHOUT_A_ROW = {
    "PyTorch has no such function": """convolve interp nanargmax nanargmin nancumprod nancumsum nanmax nanmin nanprod
        nanstd nanvar overlap_add F.linear_transpose F.shared_linear F.locally_connected1d F.locally_connected2d
        F.locally_connected3d F.locally_connected_transpose1d F.locally_connected_transpose2d
        F.locally_connected_transpose3d F.tiled_conv1d F.tiled_conv2d F.tiled_conv3d nn.UnitBias""",
    "it only calls what has a row": """nanpercentile percentile linalg.cho_factor F.relu F.sigmoid F.tanh nn.BCELoss
        nn.BCEWithLogitsLoss nn.CrossEntropyLoss nn.KLDivLoss nn.TransformerDecoder nn.TransformerEncoder
        nn.Upsample""",
    "it computes nothing": """array asarray detach from_dlpack enable_grad no_grad get_num_threads set_num_threads
        manual_seed finfo iinfo Tensor distributions.Distribution distributions.register_kl nn.Identity nn.KVCache
        nn.Lambda nn.Module nn.ModuleDict nn.ModuleList nn.Parameter nn.ParameterDict nn.ParameterList nn.Sequential""",
    "it runs the user's function": """checkpoint cond custom_vjp functional_call grad hessian jacobian jit jvp
        per_sample_gradients primitive scan value_and_grad vjp vmap while_loop""",
    "it is a tool": """DataLoader Drawing detect_anomaly draw draw_network export_onnx fit gradcheck load profile
        read_weights save summary""",
}


def public_names():
    for prefix, module in MODULES.items():
        for name in getattr(module, "__all__", None) or dir(module):
            found = getattr(module, name)
            is_error_or_dtype = inspect.isclass(found) and issubclass(found, Exception | np.generic)
            if not name.startswith("_") and callable(found) and not is_error_or_dtype:
                yield prefix + name, found


def test_every_public_function_has_a_row_or_a_reason():
    public = dict(public_names())
    timed = {row.name.split()[0] for row in ROWS}
    excused = {name for names in WITHOUT_A_ROW.values() for name in names.split()}
    assert excused <= public.keys() - timed
    covered = [public[name] for name in (timed | excused) & public.keys()]  # A function may have several names.
    layers = {name.replace("F.", "nn.").replace("_", "") for name in timed | excused}  # nn.Conv2d calls F.conv2d.
    assert [name for name, found in public.items() if found not in covered and name.lower() not in layers] == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_row_gives_the_values_of_pytorch():
    assert len({row.name for row in ROWS}) == len(ROWS)
    for row in ROWS:
        steps = operations.checked_steps(row)
        assert steps["eager"]()[0].shape == steps["torch"]()[0].shape, row.name


def test_a_row_with_other_values_is_not_timed():
    sine = next(row for row in ROWS if row.name == "sin")
    with pytest.raises(AssertionError, match="sin: PyTorch gives other values"):
        operations.checked_steps(sine._replace(theirs=lambda torch, x: x.cos()))


def test_the_report_counts_all_rows_and_names_the_slow_ones():
    def result(name, **seconds):
        return {"name": name, "group": "operations", "timings": {key: {"seconds": x} for key, x in seconds.items()}}

    rows = [result("a, large", torch=1, jit=0.5, eager=4), result("b, large", torch=1, eager=1.1)]
    text = report.markdown({"machine": "", "rounds": 1, "rows": rows, "overheads": [], "failed": []})
    assert "| `jit`, large | 1 | 0 | 0 | 2.00x |\n| Eager, large | 2 | 2 | 1 | 0.58x |" in text
    assert text.endswith("Eager, large. **Under 0.3x:** a. **Under 1x:** b.\n")
