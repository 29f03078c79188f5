"""The processor to generate code for, and LLVM's part: from text to machine code."""

import functools
import os
import threading
from typing import Any, NamedTuple

from llvmlite import binding

from tinygrad_de.cpython import knows_native_layout

_ENGINE_BYTES = 48 * 1024
COMPILING = threading.RLock()

if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM in the middle of another thread's work.
    os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in _listed(self.features)

    @property
    def vector_bytes(self) -> int:
        return 64 if self._has("avx512f") else 32 if self._has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self._has("avx512f") else 32

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    def machine(self) -> Any:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.cpu, features=self.features, opt=1, jit=True)


@functools.cache
def _listed(features: str) -> frozenset[str]:
    return frozenset(features.split(","))


@functools.cache
def host() -> Target:
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())


@functools.cache
def refusal() -> str | None:
    """Why this process may not run code that it has made, as under SELinux or systemd's MemoryDenyWriteExecute."""
    try:
        binding.check_jit_execution()
    except OSError as error:
        return f"this process may not make memory executable ({os.strerror(error.errno or 0)})"
    return None if knows_native_layout() else "this Python lays out its objects in an unknown way"


def parse(source: str) -> Any:
    """A verified module. LLVM aborts the process on invalid code that gets past this point.

    It has a context of its own, since the global one would keep every constant that it has ever seen.
    """
    module = binding.parse_assembly(source, binding.create_context())
    module.verify()
    return module


@functools.cache
def _code_generator(target: Target) -> Any:
    """A machine that has generated code holds 0.7 MB of tables, so only this one ever does."""
    return target.machine()


def load(source: str, target: Target) -> tuple[Any, int]:
    """Compile LLVM text into this process. The code lives as long as the returned engine, and takes so many bytes."""
    if reason := refusal():
        raise RuntimeError(
            f"td.jit: {reason}, so it cannot run compiled code. Call the function without td.jit, "
            "or lift the restriction (SELinux's execmem, or systemd's MemoryDenyWriteExecute)"
        )
    code, empty = _code_generator(target).emit_object(parse(source)), binding.parse_assembly("")
    if b"\0llvm." in code:  # LLVM takes an intrinsic that it does not know for a function, which it finds at address 0.
        raise RuntimeError("td.jit: the generated code calls a function that does not exist. Please report this")
    engine = binding.create_mcjit_compiler(empty, target.machine())
    engine.remove_module(empty)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine, 2 * len(code) + _ENGINE_BYTES  # The engine keeps the object file beside the loaded code.


YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"
