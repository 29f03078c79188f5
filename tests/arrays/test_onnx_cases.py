"""The one-node test cases that the `onnx` package ships, for every operator that we have."""

import collections
import functools
import inspect
import pathlib
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import tinygrad_de as td
from tests.arrays.onnx_ops import OPS, UNSUPPORTED_DTYPE, Unsupported, is_supported, need


def as_array(value):
    need(isinstance(value, np.ndarray | np.generic | onnx.TensorProto), "sequences and optional values")
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    need(is_supported(array.dtype), UNSUPPORTED_DTYPE)
    return array


def check(case):
    (node,), function = case.model.graph.node, OPS[case.model.graph.node[0].op_type]
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in attributes.items()}
    if "output_count" in inspect.signature(function).parameters:
        attributes["output_count"] = len(node.output)
    for inputs, outputs in case.data_sets:
        given, wanted = iter([td.Tensor(as_array(x)) for x in inputs]), list(map(as_array, outputs))
        results = function(*[next(given) if name else None for name in node.input], **attributes)
        results = [results] if isinstance(results, td.Tensor) else results
        for actual, expected in zip([x for x, name in zip(results, node.output) if name], wanted, strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual.numpy(), expected, case.rtol, case.atol, strict=True)
            else:
                np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


@functools.cache
def outcomes():
    """By operator and case: "passed", the reason for a skip, or the exception."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    found = collections.defaultdict(dict)
    for case in cases:
        op_type = case.model.graph.node[0].op_type
        if len(case.model.graph.node) == 1 and "expanded" not in case.name and op_type in OPS:
            try:
                check(case)
                found[op_type][case.name] = "passed"
            except Unsupported as reason:
                found[op_type][case.name] = str(reason)
            except Exception as error:
                found[op_type][case.name] = error
    return found


@pytest.mark.xdist_group("onnx cases")
@pytest.mark.parametrize("op_type", sorted(OPS))
def test_every_case_passes_or_has_a_reason(op_type):
    assert outcomes()[op_type]
    for name, outcome in outcomes()[op_type].items():
        if isinstance(outcome, Exception):
            raise AssertionError(name) from outcome


@pytest.mark.xdist_group("onnx cases")
def test_the_docs_give_the_count():
    passed = sum(outcome == "passed" for cases in outcomes().values() for outcome in cases.values())
    page = (pathlib.Path(__file__).parents[2] / "docs" / "arrays.md").read_text()
    assert f"{len(OPS)} operators that we cover, {passed} pass" in page
