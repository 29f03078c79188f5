"""Gradients of recurrent networks: backwards through time, or forwards with it.

A *cell* is a function or module `cell(state, x) -> (state, output)`, as for `td.scan`. The state is a tensor, or a
tuple or dict of them. `inputs` and `targets` have time as their first axis, and `loss(output, target)` is one step's.

Each function adds the gradient of the summed loss to `.grad`, as `backward` does, and returns that sum and the final
state. Given an `optimizer`, it updates the weights as it goes instead. Inside `td.jit` each runs as a native loop.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.creation import eye, zeros, zeros_like
from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.engine.autodiff import fresh_variable, gradients
from tinygrad_de.engine.graph import Leaf, ancestors
from tinygrad_de.engine.modes import current_mode, no_grad, using
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, wrap
from tinygrad_de.optim import Optimizer
from tinygrad_de.programs.capture import capture_rule
from tinygrad_de.programs.trees import flatten, tree_map
from tinygrad_de.transforms import scan, vmap

Cell: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]
StepLoss: TypeAlias = Callable[[Any, Any], Tensor]

MAX_SENSITIVITIES = 2**28


def bptt(
    cell: Cell,
    state: Any,
    inputs: Any,
    targets: Any,
    loss: StepLoss,
    *,
    truncate: int | None = None,
    optimizer: Optimizer | None = None,
) -> tuple[Tensor, Any]:
    """Backpropagation through time: run forwards, keeping every step, then send the gradient back.

    With `truncate`, the sequence is cut into pieces of that many steps. The state crosses a cut and the gradient does
    not, so memory follows `truncate`, and longer dependencies go unseen. An optimizer steps after each piece.

    >>> weight = Tensor(0.5, requires_grad=True)
    >>> total, state = bptt(lambda h, x: (weight * h + x,) * 2, 0.0, zeros(3) + 1, zeros(3), lambda y, t: y)
    >>> total.item(), weight.grad.item()
    (4.25, 3.0)
    """
    sequences = (inputs, targets)
    length = _length(sequences, "bptt")
    as_count("bptt", "truncate", length if truncate is None else truncate)
    size = min(truncate or length, length)

    def step(state: Any, row: Any) -> tuple[Any, Tensor]:
        return _advance("bptt", cell, loss, state, row)

    def piece(carry: tuple[Tensor, Any], rows: Any) -> tuple[Tensor, Any]:
        state, costs = scan(step, carry[1], rows)
        cost = costs.sum()
        if optimizer is not None:
            optimizer.zero_grad()
        cost.backward()
        if optimizer is not None:
            optimizer.step()
        return carry[0] + cost.detach(), tree_map(Tensor.detach, state)

    # The first piece stands alone because its gradient reaches a learned starting state, and the last as it is short.
    end = length - length % size
    carry = piece((Tensor(0), tree_map(as_tensor, state)), _rows(sequences, slice(size)))
    if end > size:
        _refuse_gradients(sequences, "bptt with truncate")
        carry = _fold(piece, carry, tree_map(lambda x: x[size:end].reshape((-1, size, *x.shape[1:])), sequences))
    return piece(carry, _rows(sequences, slice(end, None))) if end < length else carry


def rtrl(
    cell: Cell, state: Any, inputs: Any, targets: Any, loss: StepLoss, *, optimizer: Optimizer | None = None
) -> tuple[Tensor, Any]:
    """Real-time recurrent learning: the gradient of `bptt`, in memory that does not grow with time.

    The sensitivity S = d state / d weights is carried forwards, and the engine derives each partial derivative:

        S(t) = ∂state(t)/∂state(t-1) S(t-1) + ∂state(t)/∂weights
        gradient += ∂loss(t)/∂state(t-1) S(t-1) + ∂loss(t)/∂weights

    The weights are whatever the cell, the loss and the starting state depend on. With n numbers in the state, its
    batch included, and P weights, S has n P entries and a step takes n² P products. An optimizer steps every time.

    >>> weight = Tensor(0.5, requires_grad=True)
    >>> total, state = rtrl(lambda h, x: (weight * h + x,) * 2, 0.0, zeros(3) + 1, zeros(3), lambda y, t: y)
    >>> total.item(), weight.grad.item()
    (4.25, 3.0)
    """
    sequences, state = (inputs, targets), tree_map(as_tensor, state)
    _length(sequences, "rtrl")
    _refuse_gradients(sequences, "rtrl")
    weights, first_cost = _find_weights(cell, loss, state, _rows(sequences, 0))
    size, count = sum(x.size for x in _floats(state)), sum(weight.size for weight in weights)
    if (size + 1) * (size + count) > MAX_SENSITIVITIES:
        raise ValueError(
            f"rtrl: {size} numbers of state and {count} weights need more than {MAX_SENSITIVITIES} sensitivities. "
            "Pass one sequence at a time, or use bptt with truncate"
        )

    def step(carry: tuple[Any, ...], row: Any) -> tuple[Any, ...]:
        total, state, sensitivity, gradient = carry
        with using(recording=True):
            before = tree_map(lambda x: fresh_variable(x.detach()) if x.dtype.kind == "f" else x, state)
            after, cost = _advance("rtrl", cell, loss, before, row)
            partial = _jacobian([*_floats(after), cost], [*_floats(before), *weights])
        whole = partial[:, :size] @ sensitivity + partial[:, size:]
        if optimizer is not None:
            optimizer.zero_grad()
            _add_to_grad(weights, whole[size])
            optimizer.step()
        return total + cost.detach(), tree_map(Tensor.detach, after), whole[:size], gradient + whole[size]

    zero = zeros((), dtype=first_cost.dtype, device=first_cost.device)
    start = _jacobian([*_floats(state), zero], weights)
    with no_grad():
        carry = (zero, tree_map(Tensor.detach, state), start[:size], start[size])
        total, state, _, gradient = _fold(step, carry, sequences)
        if optimizer is None:
            _add_to_grad(weights, gradient)
    return total, state


def feed_back(network: Callable[[Tensor, Any], Tensor]) -> Cell:
    """The cell of `output = network(past, x)`, where `past` holds its own last outputs, oldest first.

    >>> scan(feed_back(lambda past, x: past.sum()), Tensor([1, 1]), zeros(4))[1]
    Tensor([2, 3, 5, 8])
    """

    def cell(past: Tensor, x: Any) -> tuple[Tensor, Tensor]:
        output = network(past, x)
        if not past.ndim or output.shape != past.shape[1:]:
            raise ValueError(
                f"feed_back: an output of shape {output.shape} cannot join past outputs of shape {past.shape}. "
                "Give the past the shape (lags, *output.shape)"
            )
        return concatenate([past[1:], output[None]]), output

    return cell


def dynamic_backpropagation(
    network: Callable[[Tensor, Any], Tensor],
    past: TensorLike,
    inputs: Any,
    targets: Any,
    loss: StepLoss,
    *,
    optimizer: Optimizer | None = None,
) -> tuple[Tensor, Any]:
    """`rtrl` for a network that is fed its own last outputs, as a free-running NARX model is. See `feed_back`.

        dy(t)/dw = ∂y(t)/∂w + Σ over lags k of ∂y(t)/∂y(t-k) dy(t-k)/dw

    Plain backpropagation has only the first term.
    """
    return rtrl(feed_back(network), as_tensor(past), inputs, targets, loss, optimizer=optimizer)


def _length(sequences: Any, operation: str) -> int:
    shapes: list[tuple[int, ...]] = [getattr(x, "shape", ()) for x in flatten(sequences)[0]]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1 or not shapes[0][0]:
        raise ValueError(
            f"{operation}: inputs and targets have shapes {shapes[:8]}. Pass arrays with one row for each time step"
        )
    return int(shapes[0][0])


def _refuse_gradients(sequences: Any, operation: str) -> None:
    if any(isinstance(x, Tensor) and x.requires_grad for x in flatten(sequences)[0]):
        raise ValueError(
            f"{operation}: the inputs or targets require a gradient, which would need their whole past. "
            "Compute them inside the cell, or .detach() them"
        )


def _rows(sequences: Any, index: int | slice) -> Any:
    return tree_map(lambda x: as_tensor(x[index]), sequences)


def _fold(step: Callable[[Any, Any], Any], carry: Any, sequences: Any) -> Any:
    """Run `carry = step(carry, row)` over the rows, and keep nothing of past ones."""
    if current_mode().trace is not None:
        return scan(lambda carry, row: (step(carry, row), None), carry, sequences)[0]
    for time in range(len(flatten(sequences)[0][0])):
        carry = step(carry, _rows(sequences, time))
    return carry


def _advance(operation: str, cell: Cell, loss: StepLoss, state: Any, row: Any) -> tuple[Any, Tensor]:
    """The next state, and the loss of this step."""
    result = cell(state, row[0])
    if not isinstance(result, tuple) or len(result) != 2 or _outline(result[0]) != _outline(state):
        raise TypeError(
            f"{operation}: the cell must return (state, output), with a state like the one it got, {_outline(state)}. "
            f"It returned {_outline(result)}"
        )
    cost = loss(result[1], row[1])
    if cost.size != 1:
        raise ValueError(f"{operation}: the loss of a step has shape {cost.shape}, not one element. Add .sum()")
    return result[0], cost.reshape(())


def _outline(tree: Any) -> Any:
    return tree_map(lambda x: f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__, tree)


def _floats(state: Any) -> list[Tensor]:
    return [x for x in flatten(state)[0] if x.dtype.kind == "f"]


def _find_weights(cell: Cell, loss: StepLoss, state: Any, row: Any) -> tuple[list[Tensor], Tensor]:
    """A stand-in for each leaf that one step depends on, and its loss. The step is only traced, so nothing changes."""
    results: list[Tensor] = []

    def step() -> None:
        after, cost = _advance("rtrl", cell, loss, state, row)
        results.extend([*_floats(state), *_floats(after), cost])

    start, cost = capture_rule("rtrl", step, []).trace.start, results[-1]
    nodes = ancestors(x._node for x in results)
    leaves = [node for node in nodes if type(node) is Leaf and node.tracked and node.order < start]
    if not leaves:
        raise ValueError("rtrl: the cell and the loss use no tensor that requires a gradient. Give them a Parameter")
    blanks = [zeros(leaf.output.shape, dtype=leaf.output.dtype, device=cost.device) for leaf in leaves]
    return [wrap(blank._value, leaf) for blank, leaf in zip(blanks, leaves)], cost


def _jacobian(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """One matrix: a row for each number in `outputs`, a column for each number in `inputs`."""
    flat = _join(outputs)

    def row(seed: Tensor) -> Tensor:
        found = gradients([flat], [seed], inputs, create_graph=False)
        return _join([zeros_like(x) if part is None else part for part, x in zip(found, inputs)])

    matrix: Tensor = vmap(row)(eye(flat.size, dtype=flat.dtype, device=flat.device))
    return matrix


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return concatenate([x.reshape((x.size,)) for x in tensors])


def _add_to_grad(weights: Sequence[Tensor], flat: Tensor) -> None:
    for weight, end in zip(weights, np.cumsum([weight.size for weight in weights]).tolist()):
        part, earlier = flat[end - weight.size : end].reshape(weight.shape), weight.grad
        weight.grad = part if earlier is None else earlier + part
