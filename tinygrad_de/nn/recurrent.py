"""Recurrent layers and their cells. The gates are in PyTorch's order, so its weights load unchanged."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.creation import arange, ones, zeros
from tinygrad_de.arrays.elementwise import where
from tinygrad_de.arrays.joining import concatenate, split, stack
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor
from tinygrad_de.native import MANY_OPS, native
from tinygrad_de.native.rounding import resized, rounded
from tinygrad_de.nn import functional as F
from tinygrad_de.nn.functional.arguments import check_fraction, check_shape, checked_lengths, one_of
from tinygrad_de.nn.init import uniform_parameter
from tinygrad_de.nn.module import Module
from tinygrad_de.ops import Shape
from tinygrad_de.transforms import scan

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

State: TypeAlias = tuple[Tensor, ...]
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _step(kind: str, weight: Tensor, bias: Tensor | None, state: State, from_input: Tensor) -> tuple[State, Tensor]:
    """The next state and the output, from the state and the projected input."""
    state = _gated(from_input, F.linear(state[0], weight, bias), kind, state)
    return state, state[0]


@native(MANY_OPS)
def _gated(from_input: Tensor, from_hidden: Tensor, kind: str, state: State) -> State:
    if kind == "lstm":
        write, keep, new, read = split(from_input + from_hidden, 4, axis=-1)
        memory = F.sigmoid(keep) * state[1] + F.sigmoid(write) * F.tanh(new)
        return F.sigmoid(read) * F.tanh(memory), memory
    if kind == "gru":
        x, h = split(from_input, 3, axis=-1), split(from_hidden, 3, axis=-1)
        reset, keep = F.sigmoid(x[0] + h[0]), F.sigmoid(x[1] + h[1])
        new = F.tanh(x[2] + reset * h[2])
        return (new + keep * (state[0] - new),)
    return ((F.tanh if kind == "tanh" else F.relu)(from_input + from_hidden),)


def _masked_step(kind: str, weight: Tensor, bias: Tensor | None, state: State, row: State) -> tuple[State, Tensor]:
    """On padding the state waits, so a backward pass over time begins at each sequence's own end."""
    from_input, active = row
    following, output = _step(kind, weight, bias, state, from_input)
    return tuple(where(active, new, old) for new, old in zip(following, state)), where(active, output, 0)


@native(MANY_OPS)
def _run(
    x: Tensor, active: Tensor | None, kind: str, weight: Tensor, bias: Tensor | None, reverse: bool, *start: Tensor
) -> Any:
    """The last state and every output, from the projected inputs. `active` is False on padding."""
    if active is None:
        return scan(functools.partial(_step, kind, weight, bias), start, x, reverse=reverse)
    return scan(functools.partial(_masked_step, kind, weight, bias), start, (x, active), reverse=reverse)


def _at_round_length(x: Tensor, active: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """With idle steps at the end. A loop takes long to plan, so even a large input is worth copying."""
    padded = rounded(len(x), x, MANY_OPS, largest=1 << 23)
    if padded == len(x):
        return x, active
    active = ones((len(x), *[1] * (x.ndim - 1)), dtype="bool") if active is None else active
    return resized(x, 0, padded), resized(active, 0, padded)


class _Recurrence(Module):
    """What a cell and a layer share. `_kind` chooses the formula in `_step`."""

    _gates: int
    _state_parts = 1

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size = as_count(type(self).__name__, "input_size", input_size)
        self.hidden_size = as_count(type(self).__name__, "hidden_size", hidden_size)
        self.bias = bias

    def _add_weights(self, suffix: str, inputs: int) -> None:
        rows = self._gates * self.hidden_size
        shapes: list[Shape] = [(rows, inputs), (rows, self.hidden_size)]
        if self.bias:
            shapes += [(rows,), (rows,)]
        for name, shape in zip(_WEIGHTS, shapes):
            setattr(self, name + suffix, uniform_parameter(shape, self.hidden_size))

    def _weights(self, suffix: str) -> list[Any]:
        return [getattr(self, name + suffix) if self.bias or name[0] == "w" else None for name in _WEIGHTS]

    def _kind(self) -> str:
        raise NotImplementedError

    def _checked_input(self, x: TensorLike, axes: Sequence[str]) -> Tensor:
        x = as_tensor(x)
        if x.ndim not in (len(axes), len(axes) + 1) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__}: the input has shape {x.shape}, but must be "
                f"({', '.join(axes)}, {self.input_size}) or unbatched"
            )
        return x

    def _start(self, given: Any, shape: Shape, x: Tensor, weight: Tensor) -> State:
        """The given state, checked, or zeros. Its dtype is that of the states to come."""
        name, dtype = type(self).__name__, max(weight.dtype, x.dtype if x.dtype.kind == "f" else weight.dtype)
        if given is None:
            return (zeros(shape, dtype=dtype, device=x.device),) * self._state_parts
        if self._state_parts == 2 and not (isinstance(given, tuple | list) and len(given) == 2):
            raise TypeError(f"{name}: the state must be a pair (h, c), got {type(given).__name__}")
        state = tuple(as_tensor(part).astype(dtype) for part in (given if self._state_parts == 2 else [given]))
        for part in state:
            check_shape(name, "the state", part.shape, shape)
        return state


class _Plain(_Recurrence):
    _gates = 1
    nonlinearity: str

    def _set_nonlinearity(self, nonlinearity: str) -> None:
        one_of(type(self).__name__, "nonlinearity", nonlinearity, ("tanh", "relu"))
        self.nonlinearity = nonlinearity

    def _kind(self) -> str:
        return self.nonlinearity


class _Gated(_Recurrence):
    _gates = 3

    def _kind(self) -> str:
        return "gru"


class _Memory(_Recurrence):
    _gates, _state_parts = 4, 2

    def _kind(self) -> str:
        return "lstm"


class _Cell(_Recurrence):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size)

    def forward(self, x: TensorLike, hx: Any = None) -> Any:
        """The next state, from x (batch, input_size) and a state (batch, hidden_size) that defaults to zeros."""
        x = self._checked_input(x, ["batch"])
        weight_ih, weight_hh, bias_ih, bias_hh = self._weights("")
        state = self._start(hx, (*x.shape[:-1], self.hidden_size), x, weight_hh)
        state, hidden = _step(self._kind(), weight_hh, bias_hh, state, F.linear(x, weight_ih, bias_ih))
        return state if self._state_parts == 2 else hidden


class _Layers(_Recurrence):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        check_fraction(type(self).__name__, "dropout", dropout)
        self.num_layers = as_count(type(self).__name__, "num_layers", num_layers)
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, hidden_size * (1 + bidirectional) if layer else input_size)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def forward(self, x: TensorLike, hx: Any = None, lengths: TensorLike | None = None) -> tuple[Tensor, Any]:
        """The last layer's output at every step, and the final state.

        x is (length, batch, input_size), or (batch, length, input_size) if `batch_first`. A state is
        (num_layers x directions, batch, hidden_size), and defaults to zeros.

        `lengths` (batch,) gives each sequence's own number of steps. The padding after them is ignored in both
        directions, its outputs are zeros, and the final state is that of each sequence run alone.
        """
        y = self._checked_input(x, ["batch", "length"] if self.batch_first else ["length", "batch"])
        swapped = self.batch_first and y.ndim == 3
        y = y.swapaxes(0, 1) if swapped else y
        if not len(y):
            raise ValueError(f"{type(self).__name__}: the sequence is empty. Give at least one step")
        shape = (self.num_layers * (1 + self.bidirectional), *y.shape[1:-1], self.hidden_size)
        weights = {suffix: self._weights(suffix) for n in range(self.num_layers) for suffix in self._suffixes(n)}
        starts = self._start(hx, shape, y, weights["_l0"][1])
        active = None
        if lengths is not None:
            lengths = checked_lengths(type(self).__name__, "lengths", lengths, y.shape[1:-1], len(y), y.device)
            active = (arange(len(y), device=y.device).reshape((-1,) + (1,) * lengths.ndim) < lengths)[..., None]
            y = where(active, y, 0)  # NaN in the padding would otherwise reach the weights' gradients.
        finals: list[State] = []
        length = len(y)
        y, active = _at_round_length(y, active)
        for layer in range(self.num_layers):
            if layer and self.dropout:
                y = resized(F.dropout(resized(y, 0, length), self.dropout, self.training), 0, len(y))
            outputs = []
            for backwards, suffix in enumerate(self._suffixes(layer)):
                weight_ih, weight_hh, bias_ih, bias_hh = weights[suffix]
                start = [part[len(finals)] for part in starts]
                # One large product for all the steps is faster than a small one in each.
                projected = F.linear(y, weight_ih, bias_ih)
                recurrence = (self._kind(), weight_hh, bias_hh, bool(backwards))
                final, output = _run(projected, active, *recurrence, *start)
                finals.append(final)
                outputs.append(output)
            y = concatenate(outputs, axis=-1) if self.bidirectional else outputs[0]
        y, state = resized(y, 0, length), tuple(stack(parts) for parts in zip(*finals))
        return y.swapaxes(0, 1) if swapped else y, state if self._state_parts == 2 else state[0]


class RNNCell(_Plain, _Cell):
    """One step of `RNN`."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh") -> None:
        super().__init__(input_size, hidden_size, bias)
        self._set_nonlinearity(nonlinearity)


class GRUCell(_Gated, _Cell):
    """One step of `GRU`."""


class LSTMCell(_Memory, _Cell):
    """One step of `LSTM`. Its state is a pair (h, c)."""


class RNN(_Plain, _Layers):
    """h ← tanh(W_ih x + b_ih + W_hh h + b_hh), or with "relu". The other options are those of `LSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)
        self._set_nonlinearity(nonlinearity)


class GRU(_Gated, _Layers):
    """h ← (1 - z) n + z h, where n = tanh(W_in x + b_in + r (W_hn h + b_hn)), and the gates r and z are sigmoids."""


class LSTM(_Memory, _Layers):
    """c ← f c + i g and h ← o tanh(c), where the gates i, f, o are sigmoids and g is a tanh. Its state is (h, c).

    >>> import tinygrad_de as td
    >>> output, (h, c) = LSTM(3, 4, num_layers=2, bidirectional=True)(td.zeros((7, 5, 3)))
    >>> output.shape, h.shape
    ((7, 5, 8), (4, 5, 4))
    """
