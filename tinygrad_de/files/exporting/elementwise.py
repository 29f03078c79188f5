"""Elementwise primitives as ONNX nodes. As for native code, each one's own kernel runs on a namespace that writes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.compiler.scalars import Register, Scalars
from tinygrad_de.engine.dtypes import BOOL, INT64
from tinygrad_de.files.exporting.graph import Graph, Unsupported
from tinygrad_de.ops import DType
from tinygrad_de.ops.elementwise import COMPARISONS

UINT64 = np.dtype(np.uint64)
_SAME_MEANING = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "negative": "Neg",
    "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "sin": "Sin", "cos": "Cos", "tanh": "Tanh", "arctan": "Atan",
    "fabs": "Abs", "floor": "Floor", "rint": "Round", "less": "Less", "less_equal": "LessOrEqual", "equal": "Equal",
    "where": "Where", "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
    "quotient": "Div",
}  # fmt: skip
_ON_BOOL = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor"}
_FLOAT32_NODES = {"relu": "Relu", "erf": "Erf", "maximum": "Max", "minimum": "Min"}
"""Runtimes fuse these nodes with their neighbours, but lack some of them for other dtypes."""


def in_int64(
    g: Graph, compute: Callable[..., str], inputs: Sequence[str], dtype: DType, ordering: bool, back: bool
) -> str:
    """`compute(*inputs)`, on booleans and integers in int64, for which runtimes have kernels.

    With `ordering`, the values must keep their order. With `back`, the result is one of them and takes their dtype.
    """
    if dtype.kind == "f" or dtype == INT64:
        return compute(*inputs)

    def reordered(x: str) -> str:  # The upper half of uint64 has the bits of the negative int64s.
        return g("BitwiseXor", x, np.int64(-(2**63))) if ordering and dtype == UINT64 else x

    result = compute(*[reordered(g.cast(x, INT64)) for x in inputs])
    return g.cast(reordered(result), dtype) if back else result


class Nodes(Scalars):
    """A register's text is the name of a whole array."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def apply(self, name: str, dtype: DType, *inputs: Register) -> Register:
        if name in _FLOAT32_NODES and dtype == np.float32:
            return self._node(_FLOAT32_NODES[name], *inputs)
        return super().apply(name, dtype, *inputs)

    def _node(self, op: str, *inputs: Register, **attributes: Any) -> Register:
        return Register(self, self.graph(op, *[x.text for x in inputs], **attributes), inputs[-1].dtype)

    def literal(self, number: Any, dtype: DType) -> Register:
        return Register(self, self.graph.constant(np.array(number, dtype)), dtype)

    def cast(self, x: Register, dtype: DType) -> Register:
        return Register(self, self.graph.cast(x.text, dtype), dtype)

    def instruction(self, name: str, *inputs: Register) -> Register:
        dtype, names = inputs[-1].dtype, [x.text for x in inputs]
        if dtype == BOOL and name in _ON_BOOL:
            return self._node(_ON_BOOL[name], *inputs)
        if dtype == UINT64 and name == "quotient":
            return self._node("Div", *inputs)
        if name == "not_equal":
            return self._node("Not", inputs[0] == inputs[1])
        if name not in _SAME_MEANING:
            raise Unsupported(f"ONNX has no {name}. Compute it outside the model, or with other functions")
        condition, values = (names[:1], names[1:]) if name == "where" else ([], names)
        compares = name in COMPARISONS
        result = in_int64(
            self.graph,
            lambda *xs: self.graph(_SAME_MEANING[name], *condition, *xs),
            values,
            dtype,
            compares,
            not compares,
        )
        return Register(self, result, BOOL if compares else dtype)

    def fmod(self, a: Register, b: Register) -> Register:
        return self._node("Mod", a, b, fmod=1)

    def _shift(self, x: Register, count: Any, direction: str) -> Register:
        count = count if isinstance(count, Register) else self.literal(count, UINT64)
        return self._node("BitShift", x.astype(UINT64), count.astype(UINT64), direction=direction).astype(x.dtype)

    def shift_left(self, x: Register, count: Any) -> Register:
        return self._shift(x, count, "LEFT")

    def shift_right(self, x: Register, count: Any) -> Register:
        """ONNX shifts only unsigned numbers, so a negative one is inverted before and after."""
        signs = -(x < 0).astype(x.dtype)
        return self.bitwise_xor(self._shift(self.bitwise_xor(x, signs), count, "RIGHT"), signs)

    def _has_minus(self, x: Register) -> Register:
        """True for -0.0 too."""
        return x + 1 / x < 0

    def copysign(self, size: Any, sign: Register) -> Register:
        unit = self.where(self._has_minus(sign), self.literal(-1, sign.dtype), 1)
        return unit * (self.fabs(size) if isinstance(size, Register) else abs(size))

    def expm1(self, x: Register) -> Register:
        return self.tanh(x * 0.5) * (self.exp(x) + 1)  # exp(x) - 1 would cancel.

    def log1p(self, x: Register) -> Register:
        """log(u) · x / (u - 1), with u = 1 + x, cancels the rounding of u."""
        u = x + 1
        logarithm, rounded = self.log(u), u - 1
        return self.where(rounded == 0, x, self.where(rounded == x, logarithm, logarithm * (x / rounded)))

    def arctan2(self, a: Register, b: Register) -> Register:
        rise, run = self.fabs(a), self.fabs(b)
        angle = self.arctan(self.where(rise == run, self.sign(rise), rise / run))  # Two zeros, or two infinities.
        return self.copysign(self.where(self._has_minus(b), math.pi - angle, angle), a)
