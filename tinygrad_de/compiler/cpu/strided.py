"""Compiling a program for arrays as they lie, with results laid out as suits it. Eager code calls these."""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tinygrad_de.compiler.cpu.launcher import Launcher
from tinygrad_de.compiler.cpu.schedule import estimate
from tinygrad_de.compiler.cpu.target import host
from tinygrad_de.compiler.cpu.tiers import join_family
from tinygrad_de.compiler.expressions import Buffer, View, order_of
from tinygrad_de.compiler.lowering import lower_views
from tinygrad_de.compiler.memory import aligned_scratch
from tinygrad_de.compiler.preparing import prepare
from tinygrad_de.compiler.threads import get_num_threads
from tinygrad_de.ops import DType, Shape
from tinygrad_de.programs.program import Program

_WORTH_ALIGNING = 4096

# glibc returns freed memory to the system, to fault it in again on the next step, until it has seen a block this large.
np.empty(31 << 20, np.uint8)


def _view_of(x: np.ndarray) -> View:
    strides = [stride // x.itemsize if size > 1 else 0 for stride, size in zip(x.strides, x.shape)]
    return View(Buffer(x.dtype, x.size, "cpu"), 0, tuple(strides))


def compile_strided(
    program: Program, examples: Sequence[np.ndarray], like: Mapping[int, np.ndarray]
) -> Callable[..., list[np.ndarray]]:
    """A function for arrays with the strides of `examples`. `like` maps outputs to arrays whose layout they take."""
    target, views = host(), list(map(_view_of, examples))
    orders = {output: order_of(model.shape, _view_of(model)) for output, model in like.items()}
    plan, results = lower_views(
        prepare(program)[0], views, {}, orders, target.vector_bytes, lambda kernel: estimate(kernel, target)
    )
    launcher = Launcher(plan, target, get_num_threads(), join_family(program))
    call = launcher.call
    makers = [_maker(x.shape, x.dtype, view) for x, view in zip(program.outputs, results)]
    lock = threading.RLock()  # Loops and range checks keep their working state in the launcher.

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        outputs = [make() for make in makers]
        with lock:
            if call((*arrays, *outputs)):
                raise launcher.error()
        return outputs

    return run


def _maker(shape: Shape, dtype: DType, view: View) -> Callable[[], np.ndarray]:
    strides = tuple(stride * dtype.itemsize for stride in view.strides)
    if math.prod(shape) < _WORTH_ALIGNING:
        return lambda: np.ndarray(shape, dtype, None, 0, strides)
    return functools.partial(aligned_scratch, shape, dtype, strides)
