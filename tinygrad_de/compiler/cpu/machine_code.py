"""Kernels as machine code, which programs share. What no program uses is kept up to a budget in bytes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tinygrad_de.compiler.cpu.emitter import emit
from tinygrad_de.compiler.cpu.schedule import Schedule
from tinygrad_de.compiler.plan import Kernel
from tinygrad_de.machine.target import Target, load

Key = TypeVar("Key", bound=Hashable)

BUDGET = 32 * 1024 * 1024


class Module:
    """Kernels that were compiled together. Their code lives as long as this does."""

    def __init__(self, engine: Any, size: int, keys: list[Any]) -> None:
        self.engine, self.size, self.keys = engine, size, keys


class Code(NamedTuple):
    address: int
    schedule: Schedule
    module: Module


class _Cache:
    """Modules, the least recently used first."""

    def __init__(self) -> None:
        self.codes: dict[Any, Code] = {}
        self.modules: OrderedDict[Module, None] = OrderedDict()
        self.size = 0

    def add(self, module: Module, codes: Mapping[Any, Code]) -> None:
        self.codes |= codes
        self.modules[module] = None
        self.size += module.size
        while self.size > BUDGET:
            oldest, _ = self.modules.popitem(last=False)
            self.size -= oldest.size
            for key in oldest.keys:
                self.codes.pop(key, None)


_CACHE = _Cache()


def find(key: Hashable) -> Code | None:
    """Call it, and `compile_kernels`, while holding `COMPILING`."""
    code = _CACHE.codes.get(key)
    if code is not None:
        _CACHE.modules.move_to_end(code.module)
    return code


def source_of(kernels: Sequence[tuple[Kernel, Schedule]]) -> str:
    """One LLVM module with the functions k0, k1, ..."""
    functions = [emit(f"k{number}", *pair) for number, pair in enumerate(kernels)]
    declarations = sorted(set().union(*[needed for _, needed in functions]))
    return "\n".join([*declarations, *[text for text, _ in functions]])


def compile_kernels(kernels: Mapping[Key, tuple[Kernel, Schedule]], target: Target) -> dict[Key, Code]:
    """Compile them as one module, and remember each under its key."""
    if not kernels:
        return {}
    module = Module(*load(source_of(list(kernels.values())), target), list(kernels))
    codes = {
        key: Code(module.engine.get_function_address(f"k{number}"), schedule, module)
        for number, (key, (_, schedule)) in enumerate(kernels.items())
    }
    _CACHE.add(module, codes)
    return codes
