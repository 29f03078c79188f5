"""The two ways into the sweep: `backward`, which accumulates gradients, and `gradients`, which returns them."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_de.backends.cpu import quiet_context
from tinygrad_de.engine.dispatch import apply, promote
from tinygrad_de.engine.graph import Leaf, Node, ancestors
from tinygrad_de.engine.modes import current_mode, unwatched, using
from tinygrad_de.engine.shared import SHARED_STATE
from tinygrad_de.engine.shortcuts import sweep_arrays
from tinygrad_de.engine.sweep import Swept, sweep
from tinygrad_de.engine.tensor import Tensor, TensorLike, node_of, read, wrap, write
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.ops import Spec
from tinygrad_de.ops.elementwise import ADD, IDENTITY


def _differentiate(
    seeds: Sequence[tuple[Node, Tensor]], wanted: Container[Node] | None, ends: Container[Node], record: bool
) -> Swept:
    if not record and current_mode().plain:
        arrays = [(node, seed._value) for node, seed in seeds if type(seed._value) is np.ndarray]
        swept = quiet_context().run(sweep_arrays, arrays, wanted, ends) if len(arrays) == len(seeds) else None
        if swept is not None:
            return {node: wrap(np.asarray(grad)) for node, grad in swept[0].items()}, swept[1]
    with using(recording=record):
        return sweep(seeds, wanted, ends)


def seed_for(output: Tensor, gradient: TensorLike | None, operation: str) -> Tensor:
    """The gradient that a sweep starts from, checked against `output`."""
    if gradient is None:
        if output.size != 1:
            raise ValueError(
                f"{operation}: the output has shape {output.shape}, not one element. Reduce it, as with .sum(), "
                "or pass a gradient of that shape"
            )
        if type(value := output._value) is np.ndarray and current_mode().trace is None:
            return wrap(np.array(1, value.dtype, ndmin=value.ndim))
        return promote(output.detach(), 1)[1].broadcast_to(output.shape)
    seed = gradient if isinstance(gradient, Tensor) else Tensor(gradient, dtype=output.dtype, device=output.device)
    if seed.shape != output.shape:
        raise ValueError(f"{operation}: the gradient has shape {seed.shape}, but the output has shape {output.shape}")
    return seed.astype(output.dtype)


def backward(self: Tensor, gradient: TensorLike | None = None, *, retain_graph: bool = False) -> None:
    """Add d(self)/d(leaf), weighted by `gradient`, to the `.grad` of every leaf that requires one.

    The graph's memory is freed unless `retain_graph`. If a rule raises, no gradient has changed.
    """
    node = node_of(self)
    if node is None or not node.tracked:
        raise RuntimeError(
            "backward: this tensor depends on nothing that requires a gradient. "
            "Make an input with requires_grad=True, and compute outside td.no_grad()"
        )
    unwatched(_backward, node, seed_for(self, gradient, "backward"), retain_graph)


def _backward(node: Node, seed: Tensor, retain_graph: bool) -> None:
    found, passed = _differentiate([(node, seed)], None, (), record=False)
    trace = current_mode().trace
    if trace is not None and passed and passed[-1].order < trace.start:
        raise TraceError(f"backward: the graph begins outside {trace.purpose}. Compute it inside, or .detach() it")
    accumulate(found)
    if not retain_graph:
        for node in passed:
            node.release()


def accumulate(found: Mapping[Any, Tensor]) -> None:
    """Add to the gradients of some leaves."""
    plain = current_mode().plain
    with SHARED_STATE:
        for leaf, grad in found.items():
            if plain and leaf._value is None:
                leaf._value = grad._value
                continue
            earlier = read(leaf)
            if earlier is not None:
                with using(recording=False):
                    grad = apply(ADD, wrap(earlier), grad)
            write(leaf, read(grad))


def fresh_variable(x: Tensor) -> Tensor:
    """`x` under a node of its own, so that a gradient with respect to it is not confused with any other."""
    copy = apply(IDENTITY, x)
    if copy._node is None:
        copy._node = Leaf(Spec(x.shape, x.dtype), tracked=True, name=x.name)
    return copy


def gradients(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor], *, create_graph: bool | None = None
) -> list[Tensor | None]:
    """The gradient of sum(outputs * seeds) for each input, or None if they do not depend on it. Changes no state.

    With `create_graph` the results can be differentiated again. By default it is on if gradients are being recorded
    and anything but `inputs` could want them.
    """
    return unwatched(_gradients, outputs, seeds, inputs, create_graph)


def _gradients(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor], create_graph: bool | None
) -> list[Tensor | None]:
    sources, targets = list(map(node_of, outputs)), list(map(node_of, inputs))
    ends = {node for node in targets if node is not None and node.tracked}
    if not ends:
        return [None] * len(inputs)
    wanted, others = set(ends), any(seed.requires_grad for seed in seeds)
    for node in ancestors(sources, since=min(end.order for end in ends)):
        for parent in node.parents:
            if parent in wanted:
                wanted.add(node)
            elif parent is not None and parent.tracked:
                others = True
    if create_graph is None:
        mode = current_mode()
        create_graph = mode.recording and (others or mode.trace is not None)
    starts = [(node, seed) for node, seed in zip(sources, seeds) if node is not None and node in wanted]
    found = _differentiate(starts, wanted, ends, create_graph)[0]
    return [None if node is None else found.get(node) for node in targets]
