"""A pytest plugin for `make test-gpu` and `test-pythons`: a test is skipped where its optional package is missing."""

import importlib.util
import re

import pytest

OPTIONAL = {"llvmlite", "graphviz", "pygraphviz", "safetensors", "ml_dtypes", "tqdm", "onnx", "onnxruntime", "einops"}
OPTIONAL |= {"scipy", "matplotlib", "pandas", "mlxtend", "nbformat", "mpi4py", "huggingface_hub", "PIL", "torch", "jax"}


def _skip_if_missing(report):
    if report.failed:
        for name in OPTIONAL.intersection(re.findall(r"No module named '(\w+)", report.longreprtext)):
            if importlib.util.find_spec(name) is None:
                report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_missing((yield))
