"""Rewrites of contractions over windows."""

from __future__ import annotations

import math

from tinygrad_de.compiler.mixing import MIX, Factors, transposed
from tinygrad_de.compiler.rewriting import Rewriter
from tinygrad_de.compiler.winograd import FROM_TILES, OF_DATA, OF_TAPS, SPAN, TAPS, TILE
from tinygrad_de.engine.dtypes import FLOAT32
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import Shape
from tinygrad_de.ops.contraction import CONTRACT
from tinygrad_de.ops.movement import OVERLAP_ADD, RESHAPE, SLICE, TRANSPOSE, WINDOWS
from tinygrad_de.ops.reduction import SUM

_MOST_WASTE = 1.7
_FEWEST_CHANNELS = 16
_FEWEST_TILES = 16
_MOST_CACHED = 2400
_TILES_OF_A_GROUP = 64
_FEWEST_PRODUCTS = 30_000_000  # Less would not repay the planning of three times as many kernels.
# The labels of Winograd's products.
_BATCH, _UNIT, _FIELD, _TILES, _POINTS, _GROUP = 0, 1, 2, (3, 4), (5, 6), 7


def gathered(new: Rewriter, step: Symbol) -> Symbol | None:
    """Products that are added into overlapping windows, as a contraction over windows of the padded other side.

    This is the gradient of a convolution's input. Each sum then stays in a register, and is stored once.
    """
    cropped = step.op is SLICE and set(step.attributes["steps"]) == {1}
    spread = step.inputs[0] if cropped else step
    if spread.op is not OVERLAP_ADD or set(spread.attributes["strides"]) != {1} or 0 in step.shape:
        return None
    (product,), rank, dilations = spread.inputs, len(spread.attributes["extents"]), spread.attributes["dilations"]
    if product.op is not CONTRACT or new.uses[product] > 1 or (cropped and new.uses[spread] > 1):
        return None
    *sides, labels = product.attributes["labels"]
    lead, positions, taps = labels[: -2 * rank], labels[-2 * rank : -rank], labels[-rank:]
    side = int(positions[0] in sides[1])
    if sides[side][-rank:] != positions or set(positions) & set(sides[1 - side]) or set(taps) & set(sides[side]):
        return None
    sizes, size = product.shape[-rank:], step.shape[-rank:]
    if step.shape[:-rank] != spread.shape[:-rank] or math.prod(size) > _MOST_WASTE * math.prod(
        product.shape[-2 * rank : -rank]
    ):
        return None
    reach = [dilation * (count - 1) for dilation, count in zip(dilations, sizes)]
    crop = step.attributes["starts"][-rank:] if cropped else (0,) * rank
    data, weight = (new.new[product.inputs[own]] for own in (side, 1 - side))
    padded = new.framed(data, tuple(a - b for a, b in zip(crop, reach)), tuple(a + b for a, b in zip(size, reach)))
    windows = new.make(WINDOWS, padded, sizes=sizes, strides=(1,) * rank, dilations=dilations)
    starts = tuple(n - 1 if label in taps else 0 for label, n in zip(sides[1 - side], weight.shape))
    steps = tuple(-1 if label in taps else 1 for label in sides[1 - side])
    flipped = new.make(SLICE, weight, starts=starts, steps=steps, shape=weight.shape)
    return new.make(CONTRACT, windows, flipped, labels=(sides[side] + taps, sides[1 - side], lead + positions))


def by_winograd(new: Rewriter, step: Symbol) -> Symbol | None:
    """A 3x3 convolution, or the gradient of its weights, with 36 products for each 4x4 tile in place of 144."""
    if step.op is not CONTRACT or step.dtype != FLOAT32:
        return None
    side = int(step.inputs[1].op is WINDOWS)
    windows, other = step.inputs[side], new.new[step.inputs[1 - side]]
    if windows.op is not WINDOWS or (len(windows.shape), len(other.shape), len(step.shape)) != (6, 4, 4):
        return None
    if windows.attributes != {"sizes": (TAPS, TAPS), "strides": (1, 1), "dilations": (1, 1)}:
        return None
    own, others, result = (step.attributes["labels"][which] for which in (side, 1 - side, 2))
    unit = next((label for label in others if label not in own), -1)
    of_weight, of_output = (unit, own[1], *own[4:]), (own[0], unit, *own[2:4])
    forward = (set(others), set(result)) == (set(of_weight), set(of_output))
    if not forward and (set(others), set(result)) != (set(of_output), set(of_weight)):
        return None
    (batch, fields, *size), units = windows.shape[:4], other.shape[others.index(unit)]
    tiles = tuple(math.ceil(n / TILE) for n in size)
    whole = tuple(TILE * count for count in tiles)
    if (
        min(fields, units) < _FEWEST_CHANNELS
        or batch * math.prod(tiles) < _FEWEST_TILES
        or windows.size * units < _FEWEST_PRODUCTS
        or math.prod(whole) > _MOST_WASTE * math.prod(size)
    ):
        return None
    padded = new.framed(new.new[windows.inputs[0]], (0, 0), tuple(n + SPAN - TILE for n in whole))
    # The products go tile after tile if all the weights stay in cache, and else through each point's plane in turn.
    cached = fields * units <= _MOST_CACHED
    order = (0, 2, 3, 4, 5, 1) if cached else (4, 5, 0, 2, 3, 1)
    data = _tiles_of(new, padded, SPAN, OF_DATA, order)
    labels = ((_BATCH, _FIELD, *_TILES, *_POINTS), (_UNIT, _FIELD, *_POINTS), (_BATCH, _UNIT, *_TILES, *_POINTS))
    if forward:
        taps = new.make(MIX, new.arranged(other, others, of_weight), factors=OF_TAPS, order=(2, 3, 1, 0))
        products = new.make(CONTRACT, data, taps, labels=labels)
        output = new.make(MIX, products, factors=FROM_TILES, order=(0, 2, 4, 3, 5, 1))
        output = new.make(RESHAPE, new.make(TRANSPOSE, output, axes=(0, 1, 2, 4, 3, 5)), shape=(batch, units, *whole))
        return new.arranged(new.framed(output, (0, 0), tuple(size)), of_output, result)
    grad = _tiles_of(
        new, new.framed(new.arranged(other, others, of_output), (0, 0), whole), TILE, transposed(FROM_TILES), order
    )
    if cached:  # Each group of images is summed while its tiles are in cache.
        most = max(1, batch * math.prod(tiles) // _TILES_OF_A_GROUP)
        groups = max(count for count in range(1, min(most, batch) + 1) if batch % count == 0)
        data, grad = (new.make(RESHAPE, x, shape=(groups, batch // groups, *x.shape[1:])) for x in (data, grad))
        summed = (*_POINTS, _FIELD, _UNIT)
        parts = new.make(CONTRACT, data, grad, labels=tuple((_GROUP, *x) for x in (labels[0], labels[2], summed)))
        products = new.arranged(new.make(SUM, parts, axes=(0,), keepdims=False), summed, labels[1])
    else:
        products = new.make(CONTRACT, data, grad, labels=(labels[0], labels[2], labels[1]))
    return new.arranged(new.make(MIX, products, factors=transposed(OF_TAPS), order=(1, 2, 3, 0)), of_weight, result)


def _tiles_of(new: Rewriter, x: Symbol, span: int, factors: Factors, order: Shape) -> Symbol:
    windows = new.make(WINDOWS, x, sizes=(span, span), strides=(TILE, TILE), dilations=(1, 1))
    return new.make(MIX, windows, factors=factors, order=order)
