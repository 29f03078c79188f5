"""A converter for each primitive, or family: `converter(graph, step, *input_names, **attributes)` names the result."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_de.compiler.scalars import Register
from tinygrad_de.engine.dtypes import FLOAT32, FLOAT64, INT64
from tinygrad_de.files.exporting.elementwise import Nodes, in_int64
from tinygrad_de.files.exporting.errors import FIX_THE_BATCH
from tinygrad_de.files.exporting.graph import Graph, Unsupported
from tinygrad_de.ops import Shape
from tinygrad_de.ops.contraction import Labels
from tinygrad_de.ops.indexing import scatter_start
from tinygrad_de.ops.reduction import LONG
from tinygrad_de.programs.merging import Size, Step, equal, varies

Converter = Callable[..., Any]
Sizes = Sequence[Size]


def _widening(converter: Converter, ordering: bool = False) -> Converter:
    """The converter, given its booleans and integers as int64."""

    def convert(g: Graph, step: Step, *inputs: str, **attributes: Any) -> str:
        dtype = step.inputs[0].dtype
        g.dtype = dtype if dtype.kind == "f" else INT64
        return in_int64(
            g, lambda *xs: converter(g, step, *xs, **attributes), inputs, dtype, ordering, step.op != "argsort"
        )

    return convert


def _elementwise(g: Graph, step: Step, *inputs: str, **_: Any) -> str:
    nodes = Nodes(g)
    return nodes.apply(
        step.op, step.dtype, *[Register(nodes, name, x.dtype) for name, x in zip(inputs, step.inputs)]
    ).text


def _constant(g: Graph, step: Step, values: Sequence[np.ndarray], name: str | None) -> str:
    first = values[0]
    if all(value is first or np.array_equal(value, first, equal_nan=True) for value in values):
        return g.constant(first, name)
    if all(value.ndim == 1 and np.array_equal(value, np.arange(len(value))) for value in values):
        return g.cast(g.arange(*step.shape), step.dtype)
    if not all(value.size and (value == value.flat[0]).all() for value in values):
        raise Unsupported(f"it uses an array that changes with the batch size, or from call to call. {FIX_THE_BATCH}")
    fills = np.array([value.flat[0] for value in values])
    return g("Expand", fills[0] if (fills == fills[0]).all() else g.following_batch(fills), g.sizes(step.shape))


def _sum(g: Graph, step: Step, x: str, axes: Shape, keepdims: bool) -> str:
    if not axes:
        return x

    def total(x: str) -> str:
        return g("ReduceSum", x, g.sizes(axes), keepdims=int(keepdims))

    if g.dtype == INT64:  # Runtimes may add integers as float64, which holds the sum of each half exactly.
        low = g("BitwiseAnd", x, 2**32 - 1)
        return g("Add", g("Mul", total(g("Div", g("Sub", x, low), 2**32)), 2**32), total(low))
    return _accurately(g, math.prod([step.inputs[0].shape[axis] for axis in axes]), total, x)


def _cumsum(g: Graph, step: Step, x: str, axis: int, reverse: bool) -> str:
    return _accurately(g, step.shape[axis], lambda x: g("CumSum", x, g.size(axis), reverse=int(reverse)), x)


def _accurately(g: Graph, terms: Size, add: Callable[[str], str], x: str) -> str:
    """`add(x)`, in float64 if the terms may be too many for a runtime that adds them one after another."""
    if g.dtype != FLOAT32 or (not varies(terms) and terms <= LONG):
        return add(x)
    g.dtype = FLOAT64
    return g.cast(add(g.cast(x, FLOAT64)), FLOAT32)


def _keeping_nan(g: Graph, largest: Callable[[str], str], result: str, x: str) -> str:
    """`result`, but NaN where the `largest` of the same elements met one. Runtimes may pass over it."""
    if g.dtype.kind != "f":
        return result
    return g(
        "Where", g("Greater", g.cast(largest(g.cast(g("IsNaN", x), FLOAT32)), FLOAT32), np.float32(0)), math.nan, result
    )


def _extremum(g: Graph, step: Step, x: str, axes: Shape, keepdims: bool) -> str:
    def reduce(op: str, x: str) -> str:
        return g(op, x, g.sizes(axes), keepdims=int(keepdims))

    return _keeping_nan(g, lambda x: reduce("ReduceMax", x), reduce(f"Reduce{step.op.title()}", x), x) if axes else x


def _contract(g: Graph, step: Step, a: str, b: str, labels: Labels) -> str:
    left, right, result = labels
    summed = [label for label in left if label not in result]
    if not left or not right:
        return g.transpose(g("Mul", a, b), [(left + right).index(label) for label in result])
    stacked = [label for label in left if label in right and label in result]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]
    if len(summed) == len(columns) == 1 and (len(rows) == 1 or not stacked):
        a = g.transpose(a, [left.index(label) for label in stacked + rows + summed])
        b = g.transpose(b, [right.index(label) for label in stacked + summed + columns])
        return g.transpose(g("MatMul", a, b), [(stacked + rows + columns).index(label) for label in result])
    letters = dict(zip(dict.fromkeys(left + right), string.ascii_letters))
    return g("Einsum", a, b, equation="{},{}->{}".format(*("".join(letters[x] for x in side) for side in labels)))


def _slice(g: Graph, step: Step, x: str, starts: Sizes, steps: Shape, shape: Sizes) -> str:
    cuts = []
    for axis, (start, stride, count, size) in enumerate(zip(starts, steps, shape, step.inputs[0].shape)):
        stop = start + stride * count
        if equal([count], [0]):
            cuts.append((0, 0, axis, 1))
        elif not equal([stride, count], [1, size]):
            cuts.append((start, -(2**62) if np.all(stop < 0) else stop, axis, stride))
    return g("Slice", x, *map(g.sizes, zip(*cuts))) if cuts else x


def _scatter_along(g: Graph, x: str, shape: Sizes, axis: int, index: str, size: Size, combine: str = "add") -> str:
    """Zeros with `size` entries along `axis`, into which entry i of `x` is combined at index[i]."""
    column = g.reshape(index, [shape[axis], *[1] * (len(shape) - axis - 1)])
    start = scatter_start(combine, g.dtype)
    zeros = g("Expand", start, g.sizes([*shape[:axis], size, *shape[axis + 1 :]]))
    return g("ScatterElements", zeros, g("Expand", column, g.sizes(shape)), x, axis=axis, reduction=combine[:3])


def _embed(g: Graph, step: Step, x: str, starts: Sizes, steps: Shape, shape: Sizes) -> str:
    counts, before = list(step.inputs[0].shape), list(starts)
    for axis, stride in enumerate(steps):
        if stride != 1:
            x = _scatter_along(g, x, counts, axis, g.arange(counts[axis], starts[axis], stride), shape[axis])
            counts[axis], before[axis] = shape[axis], 0
    after = [size - count - start for size, count, start in zip(shape, counts, before)]
    return x if equal(counts, shape) else g("Pad", x, g.sizes(before + after))


def _update(g: Graph, step: Step, x: str, part: str, starts: Sizes, steps: Shape) -> str:
    counts, positions, stride = step.inputs[1].shape, g.size(0), 1
    for axis in reversed(range(len(counts))):
        offsets = g("Mul", g.arange(counts[axis], starts[axis], steps[axis]), g.size(stride))
        positions = g("Add", positions, g.reshape(offsets, [counts[axis], *[1] * (len(counts) - axis - 1)]))
        stride = stride * step.shape[axis]
    return _put(g, step, x, part, positions)


def _put(g: Graph, step: Step, x: str, values: str, positions: str) -> str:
    return g.reshape(g("ScatterElements", *[g.reshape(name, [-1]) for name in (x, positions, values)]), step.shape)


def _window_positions(g: Graph, count: Size, size: Size, stride: int, dilation: int) -> str:
    return g("Add", g.reshape(g.arange(count, step=stride), [count, 1]), g.arange(size, step=dilation))


def _paired_axes(lead: int, rank: int) -> list[int]:
    """The order of a windows array's axes in which each position axis is followed by its offset axis."""
    return [*range(lead), *(lead + axis + half for axis in range(rank) for half in (0, rank))]


def _windows(g: Graph, step: Step, x: str, sizes: Shape, strides: Shape, dilations: Shape) -> str:
    lead = len(step.shape) - 2 * len(sizes)
    for axis, geometry in enumerate(zip(step.shape[lead:], sizes, strides, dilations)):
        x = g("Gather", x, _window_positions(g, *geometry), axis=lead + 2 * axis)
    return g.transpose(x, np.argsort(_paired_axes(lead, len(sizes))).tolist())


def _overlap_add(g: Graph, step: Step, x: str, extents: Sizes, strides: Shape, dilations: Shape) -> str:
    given, rank = step.inputs[0].shape, len(extents)
    lead = len(given) - 2 * rank
    counts, sizes = given[lead : lead + rank], given[lead + rank :]
    shape = [*given[:lead], *(count * size for count, size in zip(counts, sizes))]
    x = g.reshape(g.transpose(x, _paired_axes(lead, rank)), shape)
    for axis, geometry in enumerate(zip(counts, sizes, strides, dilations)):
        x = _scatter_along(g, x, shape, lead + axis, _window_positions(g, *geometry), extents[axis])
        shape[lead + axis] = extents[axis]
    return x


def _scatter(g: Graph, step: Step, values: str, index: str, size: Size, combine: str) -> str:
    shape = [math.prod(step.inputs[1].shape), *step.shape[1:]]

    def scatter(x: str) -> str:
        return _scatter_along(g, g.reshape(x, shape), shape, 0, index, size, combine)

    g.dtype = step.dtype
    if combine == "add":
        g.dtype = step.dtype if step.dtype.kind == "f" else INT64
        return in_int64(g, lambda x: _accurately(g, shape[0], scatter, x), [values], step.dtype, False, True)
    return _keeping_nan(g, lambda flags: scatter(g.cast(flags, g.dtype)), scatter(values), values)


def _check_range(g: Graph, step: Step, index: str, low: Size, high: Size, what: str) -> str:
    """ONNX has no assertion, but reading entry 1 of a table with one entry fails, and the error shows the name."""
    wide = g.cast(index, INT64)
    outside = g.cast(g("Or", g("Less", wide, g.size(low)), g("GreaterOrEqual", wide, g.size(high))), INT64)
    return g("Add", index, *g.node("Gather", [np.zeros(1, step.dtype), outside], [g.name(f"{what} is out of range")]))


def _argsort(g: Graph, step: Step, x: str, axis: int, count: int | None = None, descending: bool = False) -> str:
    def order(keys: str) -> str:
        results = [g.name("sorted"), g.name("order")]
        return g.node(
            "TopK", [keys, g.sizes([step.inputs[0].shape[axis]])], results, axis=axis, largest=int(descending)
        )[1]

    if g.dtype.kind == "f":  # TopK has no place for NaN. It is stable, so a second pass can move them to their end.
        missing = g("IsNaN", x)
        first = order(g("Where", missing, 0, x))
        positions = g(
            "GatherElements", first, order(g("GatherElements", g.cast(missing, INT64), first, axis=axis)), axis=axis
        )
    else:
        positions = order(x)
    return positions if count is None else g("Slice", positions, g.sizes([0]), g.sizes([count]), g.sizes([axis]))


def _convolution(g: Graph, step: Step, x: str, weight: str, node: str, grouped: bool, **options: Any) -> str:
    if not grouped:
        return g(node, x, weight, **options)
    (batch, groups, channels, *size), (_, units, *kernel) = (operand.shape for operand in step.inputs)
    x, weight = g.reshape(x, [batch, groups * channels, *size]), g.reshape(weight, [groups * units, *kernel])
    return g.reshape(g(node, x, weight, **options), step.shape)


def _pool(g: Graph, step: Step, x: str, node: str, **options: Any) -> str:
    pooled = g(node, x, **options)
    if node == "MaxPool":
        pooled = g("Where", g("Equal", pooled, np.finfo(FLOAT32).min), -math.inf, pooled)  # Runtimes start from there.
        return _keeping_nan(g, lambda flags: g(node, flags, **options), pooled, x)
    return g("Mul", pooled, math.prod(options["kernel_shape"]))


CONVERTERS: dict[str, Converter] = {
    "constant": _constant,
    "iota": lambda g, step, size, dtype, device: g.cast(g.arange(size), dtype),
    "elementwise": _elementwise,
    "transfer": lambda g, step, x, device: x,
    "attach": lambda g, step, *inputs, **_: inputs if step.symbol.parts else inputs[0],
    "argsort": _widening(_argsort, ordering=True),
    "sum": _widening(_sum),
    "max": _widening(_extremum, ordering=True),
    "min": _widening(_extremum, ordering=True),
    "cumsum": _widening(_cumsum),
    "contract": _widening(_contract),
    "reshape": lambda g, step, x, shape: g.reshape(x, shape),
    "transpose": lambda g, step, x, axes: g.transpose(x, axes),
    "broadcast": lambda g, step, x, shape: g("Expand", x, g.sizes(shape)),
    "concatenate": lambda g, step, *inputs, axis: g("Concat", *inputs, axis=axis),
    "slice": _slice,
    "embed": _widening(_embed),
    "update": _update,
    "put": _put,
    "revalue": lambda g, step, old, new: new,
    "windows": _windows,
    "overlap_add": _widening(_overlap_add),
    "gather": lambda g, step, x, index: g("Gather", x, index),
    "scatter": _scatter,
    "check_range": _check_range,
    "convolution": _convolution,
    "pool": _pool,
}
