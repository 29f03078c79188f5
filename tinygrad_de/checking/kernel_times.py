"""The profile of a compiled call: each kernel's time and rate, and the layers and lines that it came from."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tinygrad_de.checking.places import place_of
from tinygrad_de.engine.modes import Site
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.jitting import jit

_SHOWN = 3


@dataclass
class KernelTime:
    """One kernel, one whole `scan`, or one call of NumPy.

    Attributes:
        flops: The multiplications and additions in its products and convolutions.
        bytes: The size of what it reads and writes.
        ops: The operations that were fused into it, such as "conv2d" or "softmax backward".
        modules: Their modules, and `lines` the user's lines. For a backward kernel these are of the forward pass.
    """

    seconds: float
    flops: int
    bytes: int
    ops: list[str]
    modules: list[str]
    lines: list[Site]

    def rate(self) -> str:
        """Of arithmetic for a product, else of memory."""
        return f"{(self.flops or self.bytes) / self.seconds / 1e9:.0f} {'GFLOP/s' if self.flops else 'GB/s'}"


@dataclass(repr=False)
class KernelProfile:
    """What `td.profile(function, ...)` measured. `kernels` are in the order in which they run."""

    kernels: list[KernelTime]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def table(self, rows: int = 20) -> str:
        """The `rows` slowest kernels."""
        whole, cells = self.seconds, [("ms", "share", "rate", "operations", "modules", "lines")]
        for x in sorted(self.kernels, key=lambda kernel: -kernel.seconds)[:rows]:
            lines = [f"{os.path.basename(site.file)}:{site.line}" for site in x.lines]
            measures = f"{x.seconds * 1e3:.3f}", f"{x.seconds / whole:.1%}", x.rate()
            cells.append((*measures, _some(x.ops), _some(x.modules), _some(lines)))
        formats = [f"{side}{max(map(len, column))}" for side, column in zip(">>><<<", zip(*cells))]
        text = ["  ".join(map(format, row, formats)).rstrip() for row in cells]
        return "\n".join([*text, f"{len(self.kernels)} kernels take {whole * 1e3:.3f} ms"])

    def __repr__(self) -> str:
        return self.table()


def _some(names: list[str]) -> str:
    return ", ".join(names if len(names) <= _SHOWN else [*names[:_SHOWN], "..."])


def _describe(origins: list[Symbol], paths: dict[int, dict[int, str]]) -> tuple[list[str], list[str], list[Site]]:
    ops, modules, lines = [], [], []
    for step in origins:
        place = place_of(step.scope)
        forward = place.rule_of or step
        name = place.composite[2] if place.composite else forward.op.name
        ops.append(f"{name} backward" if place.rule_of else name)
        modules.append(place.module_name(paths))
        lines.append(forward.site)
    return _distinct(ops) or ["copy"], _distinct(modules), _distinct(lines)


def _distinct(items: list[Any]) -> list[Any]:
    return [item for item in dict.fromkeys(items) if item]


def profile_kernels(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelProfile:
    from tinygrad_de.compiler.cpu.timing import time_kernels

    if not callable(function):
        raise TypeError(f"td.profile: got {type(function).__name__}. Pass a function and its arguments, or nothing")
    program, in_place = jit(function).program(*args, **kwargs)
    if any(x.device != "cpu" for x in program.inputs + program.steps):
        raise ValueError("td.profile: kernels are timed only on the CPU. For a GPU, use `with td.profile()` or Nsight")
    paths: dict[int, dict[int, str]] = {}
    times = time_kernels(program, in_place)
    return KernelProfile([KernelTime(x.seconds, x.flops, x.bytes, *_describe(x.origins, paths)) for x in times])
