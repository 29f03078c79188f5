"""A compiled program: what `jit` needs of the compiler. Machine code is cached by kernel."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tinygrad_de.backends import Array, get_backend
from tinygrad_de.compiler.memory import aligned_empty
from tinygrad_de.compiler.plan import Launch
from tinygrad_de.compiler.preparing import prepare
from tinygrad_de.compiler.simplify import simplify
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.machine.threads import get_num_threads
from tinygrad_de.ops import DType, Shape
from tinygrad_de.programs.program import Program

_WORTH_ALIGNING = 256


@dataclass
class Executable:
    """Native code for one program. It keeps some working state, so calls must not overlap.

    Attributes:
        call: `call(arrays)` takes one tuple: the inputs, then an array to fill for each output that is not in place.
            All are in C order, with exactly the program's shapes and dtypes. If it returns anything but 0, nothing
            has been overwritten, and the caller raises `error()`.
    """

    call: Callable[[tuple[Array, ...]], int]
    error: Callable[[], BaseException]


def allocate(shape: Shape, dtype: DType, device: str = "cpu") -> Array:
    """An array for `Executable.call` to fill. Its views refer to it, so its reference count tells who can see it."""
    if device == "cpu" and math.prod(shape) >= _WORTH_ALIGNING:
        return aligned_empty(shape, dtype)
    return get_backend(device).run(lambda xp: xp.empty(shape, dtype))


def _uses_gpu(program: Program) -> bool:
    return any(x.device != "cpu" for x in program.inputs + program.steps)


def compile_program(program: Program, in_place: Mapping[int, int]) -> Executable:
    """Compile a program. `in_place` maps positions of outputs to the positions of the inputs that they overwrite."""
    if _uses_gpu(program):
        from tinygrad_de.compiler.cuda.stages import Staged

        staged = Staged(simplify(program)[0], in_place)
        return Executable(staged.call, staged.error)
    from tinygrad_de.compiler.cpu import launcher, tiers
    from tinygrad_de.machine import target

    host = target.host()
    plan = launcher.plan_for(prepare(program)[0], in_place, host)
    native = launcher.Launcher(plan, host, get_num_threads(), tiers.join_family(program))
    return Executable(native.call, native.error)


def fused_groups(program: Program, in_place: Mapping[int, int]) -> list[list[Symbol]]:
    """The program's steps, kernel by kernel. Steps in no group only change how memory is addressed."""
    simplified, originals = simplify(program) if _uses_gpu(program) else prepare(program)
    if _uses_gpu(program):
        from tinygrad_de.compiler.cuda.stages import stages_of

        kernels = [group for stage in stages_of(simplified) for group in stage.groups()]
    else:
        from tinygrad_de.compiler.cpu import launcher
        from tinygrad_de.machine import target

        steps = launcher.plan_for(simplified, in_place, target.host()).steps
        kernels = [step.origins if isinstance(step, Launch) else [step.step] for step in steps]
    own = set(program.steps)
    groups = []
    for kernel in kernels:
        origins = dict.fromkeys(originals[x] for x in kernel)
        groups.append([x for x in origins if x in own])
        own.difference_update(origins)
    return [group for group in groups if group]
