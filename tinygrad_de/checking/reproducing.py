"""A failed check as the source of a pytest test."""

from __future__ import annotations

import keyword
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn.signatures import argument_names
from tinygrad_de.programs.trees import tree_map

_MOST_ELEMENTS = 1000


class _Source(str):
    """Text that stands for itself in the `repr` of a container."""

    def __repr__(self) -> str:
        return str(self)


class _Writer:
    """Spells values in Python, and collects the imports and the names that the reader must supply.

    `variables` are those of the code that called the check.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables = variables
        self.imports: dict[str, None] = {}
        self.unknown: dict[str, None] = {}
        self.used = {"np", "td"}

    def name_of(self, value: Any, fallback: str) -> str:
        own, module = getattr(value, "__name__", ""), getattr(value, "__module__", None)
        if module not in (None, "__main__") and getattr(sys.modules.get(str(module)), own, None) is value:
            self.imports[f"from {module} import {own}"] = None
            self.used.add(own)
            return own
        holder = getattr(value, "__self__", None)
        for name, other in self.variables.items():
            if name.isidentifier() and name[0] != "_" and other is not None and (other is value or other is holder):
                fallback = name if other is value else f"{name}.{own}"
                break
        self.unknown[fallback.partition(".")[0]] = None
        self.used.update(self.unknown)
        return fallback

    def literal(self, leaf: Any) -> _Source:
        if isinstance(leaf, float | np.generic):
            return _Source(_numbers(np.asarray(leaf)))
        if leaf is None or isinstance(leaf, int | str | slice):
            return _Source(repr(leaf))
        if not isinstance(leaf, Tensor | np.ndarray) or leaf.size > _MOST_ELEMENTS:
            return _Source(self.name_of(leaf, f"argument_{len(self.unknown)}"))
        if isinstance(leaf, np.ndarray):
            dtype = "" if leaf.dtype.name in ("float64", "int64", "bool") else f', dtype="{leaf.dtype}"'
            return _Source(f"np.array({_numbers(leaf)}{dtype})")
        options = [f'dtype="{leaf.dtype}"']
        if leaf.device != "cpu":
            options.append(f'device="{leaf.device}"')
        if leaf.requires_grad:
            options.append("requires_grad=True")
        return _Source(f"td.Tensor({_numbers(leaf.numpy())}, {', '.join(options)})")


def _numbers(array: np.ndarray) -> str:
    return re.sub(r"\b(inf|nan)\b", r"np.\1", repr(array.tolist()))


def as_test(
    function: Callable[..., Any], inputs: Sequence[Any], options: Mapping[str, Any], variables: Mapping[str, Any]
) -> str:
    """A test that calls `td.gradcheck(function, *inputs, **options)`."""
    writer = _Writer(variables)
    called = writer.name_of(function, "function")
    keywords = [f"{key}={writer.name_of(x, key) if callable(x) else repr(x)}" for key, x in options.items()]
    values = [repr(tree_map(writer.literal, x)) for x in inputs]
    names = argument_names(function, len(inputs), "x{}")
    names = [f"{name}_" if name in writer.used or keyword.iskeyword(name) else name for name in names]
    lines = ["import numpy as np", "import tinygrad_de as td", *writer.imports]
    if writer.unknown:
        lines.append(f"# Define or import: {', '.join(writer.unknown)}")
    lines += ["", "", f"def test_gradient_of_{called.replace('.', '_')}():"]
    lines += [f"    {name} = {value}" for name, value in zip(names, values)]
    return "\n".join([*lines, f"    td.gradcheck({', '.join([called, *names, *keywords])})", ""])
