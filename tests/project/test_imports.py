"""The package's layers, and what importing it costs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tinygrad_de as td

PACKAGE = Path(td.__file__).parent

# A part may import itself, and any part in its own row or an earlier one.
LAYERS = [
    {"backends", "cpython"},
    {"machine"},
    {"ops"},
    {"engine"},
    {"writes"},
    {"programs", "watching", "tree"},
    {"compiler"},
    {"native"},
    {"arrays"},
    {"transforms"},
    {"jitting"},
    {"special"},
    {"nn", "optim", "distributions"},
    {"drawing"},
    {"checking"},
    {"models", "summaries", "files", "distributed"},
    {"training"},
]
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer}
SOURCES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")


def imported_names(node):
    """The dotted names that code imports at any depth, except those that only type checkers see."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    only_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if only_for_types else ast.iter_child_nodes(node):
        yield from imported_names(child)


def imports_of(path):
    return [name.split(".") for name in imported_names(ast.parse(path.read_text()))]


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_every_part_has_a_layer():
    assert {part_of(path) for path in SOURCES} <= set(RANK)


def test_imports_run_one_way():
    backwards = [
        f"{path.relative_to(PACKAGE)} imports {'.'.join(name)}"
        for path in SOURCES
        for name in imports_of(path)
        # The top-level package comes after every layer.
        if name[0] == "tinygrad_de" and RANK.get("".join(name[1:2]), len(LAYERS)) > RANK[part_of(path)]
    ]
    assert not backwards


def test_the_package_never_imports_its_peers():
    libraries = {name[0] for path in SOURCES for name in imports_of(path)}
    assert not libraries & {"torch", "jax", "tinygrad"}


def test_importing_the_package_loads_only_numpy():
    script = (
        "import sys, numpy; before = set(sys.modules); import tinygrad_de;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {'numpy'})"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert result.stdout.split() == ["tinygrad_de"], result.stderr


@pytest.mark.parametrize("name", sorted(td._LAZY))
def test_every_lazy_name_loads(name):
    assert name in dir(td)
    assert getattr(td, name).__name__.split(".")[-1] == name


def test_the_namespace_holds_only_our_names():
    assert not any(hasattr(td, name) for name in ("importlib", "typing", "TYPE_CHECKING", "np", "annotations"))
    assert {"median", "linalg", "optim", "Tensor"} <= set(dir(td)) and not {"engine", "ops", "arrays"} & set(dir(td))
    assert all(hasattr(td, name) for name in dir(td))


def test_rarer_mathematics_loads_on_first_use():
    script = "import sys, tinygrad_de; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True)
    loaded = {name.removeprefix("tinygrad_de.") for name in result.stdout.split()}
    assert "arrays.shaping" in loaded and not loaded & {
        "nn",
        "arrays.staples",
        "arrays.linalg",
        "special",
        "distributions",
    }
