"""Compiling a program for arrays as they lie, with results laid out as suits it. Eager code calls these."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tinygrad_de.compiler.cpu.launcher import Launcher, plan_for
from tinygrad_de.compiler.cpu.schedule import estimate
from tinygrad_de.compiler.cpu.tiers import join_family
from tinygrad_de.compiler.drafts import Draft, Store
from tinygrad_de.compiler.expressions import Buffer, Value, View, order_of
from tinygrad_de.compiler.lowering import lower_views
from tinygrad_de.compiler.memory import empty_maker
from tinygrad_de.compiler.plan import Launch, Plan
from tinygrad_de.compiler.preparing import prepare
from tinygrad_de.compiler.simplify import simplify
from tinygrad_de.cpython import fork_safe_lock
from tinygrad_de.machine.target import host, refusal
from tinygrad_de.machine.threads import get_num_threads
from tinygrad_de.ops import DType, Shape
from tinygrad_de.ops.large import copy_by_numpy
from tinygrad_de.programs.program import Program

Run: TypeAlias = Callable[..., list[np.ndarray]]

STRETCH = 1 << 22
"""The length of the vectors that a pointwise program is traced on, and the most that its code takes at once."""


def _view_of(x: np.ndarray) -> View:
    strides = [stride // x.itemsize if size > 1 else 0 for stride, size in zip(x.strides, x.shape)]
    return View(Buffer(x.dtype, x.size, "cpu"), 0, tuple(strides))


def compile_strided(
    program: Program, examples: Sequence[np.ndarray], like: Mapping[int, np.ndarray], in_place: Mapping[int, int]
) -> Run:
    """A function for arrays with the strides of `examples`. It returns the outputs that are not `in_place`.

    `like` maps outputs to arrays whose layout they take.
    """
    target, views = host(), list(map(_view_of, examples))
    orders = {output: order_of(model.shape, _view_of(model)) for output, model in like.items()}
    plan, results = lower_views(
        prepare(program)[0], views, in_place, orders, target.vector_bytes, lambda kernel: estimate(kernel, target)
    )
    # The layers of a network differ in their weights. One layer that sees a second size will likely see more.
    weights = tuple([x.shape for x in examples if x.dtype.kind == "f" and x.shape[:1] != examples[0].shape[:1]])
    launcher = Launcher(plan, target, get_num_threads(), join_family(program, weights), paced=False)
    call = launcher.call
    fresh = [x for position, x in enumerate(program.outputs) if position not in in_place]
    makers = [empty_maker(x.shape, x.dtype, view.strides) for x, view in zip(fresh, results)]
    lock = fork_safe_lock()  # Loops and range checks keep their working state in the launcher.

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        outputs = [make() for make in makers]
        with lock:
            if call((*arrays, *outputs)):
                raise launcher.error()
        return outputs

    return run


def compile_pointwise(program: Program) -> Run:
    """From elementwise work on vectors of length `STRETCH` and on scalars, a function for arrays of any shape.

    Those arrays must have one shape and one layout, without gaps. The results get both.
    """
    target = host()
    plan = plan_for(simplify(program)[0], {}, target)
    sizes = {step.kernel.sizes if isinstance(step, Launch) else None for step in plan.steps}
    if not sizes <= {(), (STRETCH,)} or any(y.shape != (STRETCH,) for y in program.outputs):
        raise ValueError(f"native: this function does not work element by element. Leave out pointwise:\n{program}")
    launcher = Launcher(plan, target, get_num_threads(), general=True)
    first = next(position for position, x in enumerate(program.inputs) if x.shape)
    dtypes = tuple([y.dtype for y in program.outputs])
    lock = fork_safe_lock()
    at_length = functools.lru_cache(maxsize=32)(launcher.at_length)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        model = arrays[first]
        outputs = [make() for make in _makers_like(model.shape, model.strides, model.itemsize, dtypes)]
        with lock:
            if model.size <= STRETCH:
                at_length(model.size).run((*arrays, *outputs))
                return outputs
            for start in range(0, model.size, STRETCH):
                parts = [x.ravel("K")[start:] if x.ndim else x for x in (*arrays, *outputs)]
                at_length(min(STRETCH, model.size - start)).run(tuple(parts))
        return outputs

    return run


def compile_copy(target: np.ndarray, source: np.ndarray, adding: bool) -> Callable[..., object]:
    """`copy_by_numpy` for arrays that lie as these do. Memory limits its speed, so general code is as good as any."""
    if refusal():
        return copy_by_numpy
    views = _view_of(target), _view_of(np.broadcast_to(source, target.shape))
    store = Store(views[0], Value.of(views[1], target.shape).expression, "add" if adding else None)
    plan = Plan([Draft(target.shape, [store], "cpu").launch({})], [x.buffer for x in views if x.buffer], False)
    call = Launcher(plan, host(), get_num_threads(), general=True).call
    return lambda target, source, adding: call((target, source))


@functools.lru_cache(maxsize=256)
def _makers_like(
    shape: Shape, strides: Shape, itemsize: int, dtypes: tuple[DType, ...]
) -> list[Callable[[], np.ndarray]]:
    return [empty_maker(shape, dtype, tuple([stride // itemsize for stride in strides])) for dtype in dtypes]
