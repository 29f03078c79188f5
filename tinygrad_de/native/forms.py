"""The two forms of native code for eager mode: for arrays of known shapes and strides, and for any that lie alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_de.compiler.cpu.strided import STRETCH, Run, compile_pointwise, compile_strided
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tracing import Constant, TraceError
from tinygrad_de.machine.target import refusal
from tinygrad_de.native.layouts import dense_layout
from tinygrad_de.ops import Primitive
from tinygrad_de.ops.elementwise import IDENTITY
from tinygrad_de.ops.large import reshaped
from tinygrad_de.ops.movement import BROADCAST
from tinygrad_de.programs.capture import Blank, Captured, trace_call
from tinygrad_de.programs.program import Program


def trace_pure(name: str, function: Callable[..., Any], blanks: Sequence[Blank]) -> Captured | None:
    """None if native code may not run here, or the function needs data, or uses state such as the random numbers."""
    if refusal():
        return None
    try:
        with using(recording=True, scope=None):
            captured = trace_call(name, function, blanks)
    except TraceError:
        return None
    if captured.written or any(type(cell) is not Constant for cell in captured.cells):
        return None
    return None if any(x.device != "cpu" for x in captured.program.inputs + captured.program.steps) else captured


class Strided:
    """Code for arrays that lie exactly as the examples did."""

    copying: tuple[Primitive, ...] = (IDENTITY,)
    """The primitives whose results are only their inputs again."""

    @staticmethod
    def blank(x: ndarray) -> Blank:
        return Blank(x.shape, x.dtype, "cpu")

    @staticmethod
    def compile(program: Program, examples: list[ndarray], models: list[ndarray]) -> Run:
        """The first results lie as the `models` do."""
        return compile_strided(program, examples, dict(enumerate(models)), {})

    @staticmethod
    def fitted(seed: ndarray, output: ndarray) -> tuple[ndarray, Hashable]:
        """A result's gradient as the code takes it, and what of its layout the code depends on."""
        return seed, seed.strides


class Pointwise(Strided):
    """Code that works element by element. It serves all shapes, if the arrays lie alike or are scalars."""

    copying = (IDENTITY, BROADCAST)

    @staticmethod
    def blank(x: ndarray) -> Blank:
        return Blank((STRETCH,) if x.ndim else (), x.dtype, "cpu")

    @staticmethod
    def compile(program: Program, examples: list[ndarray], models: list[ndarray]) -> Run:
        return compile_pointwise(program)

    @staticmethod
    def fitted(seed: ndarray, output: ndarray) -> tuple[ndarray, Hashable]:
        if not any(seed.strides):  # That of a sum or a mean.
            return np.array(seed.flat[0]), False
        if seed.strides != output.strides and dense_layout(seed) != dense_layout(output):
            arranged = seed.transpose(np.argsort(output.strides, kind="stable")[::-1])
            seed = np.ascontiguousarray(reshaped(arranged, (seed.size,)))
        return seed, True
