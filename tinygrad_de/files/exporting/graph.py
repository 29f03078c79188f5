"""A builder of ONNX graphs, with sizes that follow the batch."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.files.exporting.errors import FIX_THE_BATCH
from tinygrad_de.ops import DType
from tinygrad_de.programs.merging import Size, Step, varies


class Unsupported(Exception):
    """Raised while converting a step. The caller adds the step's name."""


class Graph:
    """`graph("Add", a, b)` adds a node, and returns the name of its result.

    An input is a name, an array, or a Python number, which takes the `dtype` of the step being converted.
    """

    def __init__(self, batches: Sequence[int], reserved: Sequence[str]) -> None:
        self.batches = np.array(batches)
        self.dtype: DType = INT64
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.batch = ""
        self._taken, self._count = set(reserved), itertools.count()
        self._small: dict[object, str] = {}

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.node(op, inputs, [self.name(op)], **attributes)[0]

    def node(self, op: str, inputs: Sequence[Any], outputs: list[str], **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(onnx.helper.make_node(op, names, outputs, name=outputs[0], **attributes))
        return outputs

    def name(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            name = f"{wish}_{next(self._count)}"
        self._taken.add(name)
        return name

    def inner(self) -> Graph:
        """A builder for the body of a loop, which sees all names of this graph."""
        body = copy.copy(self)
        body.nodes = []
        return body

    def constant(self, value: Any, name: str | None = None) -> str:
        array = np.asarray(value, getattr(value, "dtype", self.dtype))
        key = (array.dtype, array.shape, array.tobytes()) if name is None and array.size <= 16 else object()
        if key not in self._small:
            self._small[key] = self.name(name or "constant")
            self.initializers.append(onnx.numpy_helper.from_array(array, self._small[key]))
        return self._small[key]

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def sizes(self, sizes: Sequence[Size]) -> str:
        """An int64 vector."""
        if not varies(*sizes):
            return self.constant(np.array(sizes, INT64))
        return self.following_batch(np.stack([np.broadcast_to(size, self.batches.shape) for size in sizes], axis=1))

    def size(self, size: Size) -> str:
        """An int64 scalar."""
        return self.following_batch(size) if varies(size) else self.constant(np.int64(size))

    def following_batch(self, values: np.ndarray) -> str:
        """`slope * batch + offset` through `values`, which has a row for each traced batch size."""
        if not self.batch:
            raise Unsupported("it uses a number that changes from call to call. Pass it in as an input")
        floating = values.dtype.kind == "f"
        rows, batches = values.astype(np.float64 if floating else INT64), self.batches
        rise, run = rows[-1] - rows[0], batches[-1] - batches[0]
        slope = rise / run if floating else rise // run
        offset = rows[0] - slope * batches[0]
        rounding = 2 * np.finfo(values.dtype).eps if floating else 0
        if not np.allclose(np.multiply.outer(batches, slope) + offset, rows, rtol=rounding, atol=0):
            raise Unsupported(f"it depends on the batch size, but not as a * batch + b. {FIX_THE_BATCH}")
        batch = self.cast(self.batch, rows.dtype) if floating else self.batch
        line = self("Add", self("Mul", batch, slope), offset)
        return line if rows.dtype == values.dtype else self.cast(line, values.dtype)

    def arange(self, count: Size, start: Size = 0, step: int = 1) -> str:
        return self("Range", self.size(start), self.size(start + step * count), self.size(step))

    def reshape(self, x: str, shape: Sequence[Size]) -> str:
        empty = any(np.all(size == 0) for size in shape)
        if sum(map(varies, shape)) == 1 and not empty:
            shape = [-1 if varies(size) else size for size in shape]
        return self("Reshape", x, self.sizes(shape), allowzero=int(empty))

    def transpose(self, x: str, axes: Sequence[int]) -> str:
        return x if list(axes) == sorted(axes) else self("Transpose", x, perm=list(axes))

    def flip(self, x: str) -> str:
        """Reverse the first axis."""
        return self("Slice", x, *[self.sizes([number]) for number in (-1, -(2**62), 0, -1)])

    def declare(self, name: str, step: Step) -> onnx.ValueInfoProto:
        """The type of an input or output."""
        shape = [("batch" if (size == self.batches).all() else None) if varies(size) else size for size in step.shape]
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(step.dtype), shape)
