"""Finding out, on a few sample rows, whether a module gives the same results when its batch is split."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.arrays import random
from tinygrad_de.arrays.creation import ones_like
from tinygrad_de.engine.graph import next_order
from tinygrad_de.engine.modes import current_mode, no_grad, observing
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn.joined import JOINED
from tinygrad_de.nn.module import Module
from tinygrad_de.nn.restoring import restoring
from tinygrad_de.ops import Primitive
from tinygrad_de.programs.trees import flatten, unflatten

_ROWS = 4
_SAME_STEPS, _OTHER_ROWS, _OTHER_SIZE = 4, 64, 4096
"""By how many roundings two runs may differ. Other rows can change inner shapes, and other sizes the order of sums."""
_PASSED: weakref.WeakKeyDictionary[Module, set[Hashable]] = weakref.WeakKeyDictionary()
"""For each module, the kinds of call that need no second trial."""


class NotSplittable(ValueError):
    """A module would not give one process's results."""


def check_splittable(module: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raise unless the rows of `module(*args, **kwargs)` can be computed apart. Every rank reaches the same verdict."""
    leaves, structure = flatten((args, kwargs))
    switches = [value for layer in module.modules() for value in (layer.training, *vars(layer).values())]
    kind = (len(leaves), *kwargs, *[value for value in (*switches, *leaves) if type(value) is bool])
    passed = _PASSED.setdefault(module, set())
    if kind in passed:
        return
    split, trace = len(flatten(args)[0]), current_mode().trace

    def attempt(lowest: int | None) -> bool:
        noise = np.random.default_rng(0)
        samples = [_sample(x, place < split, lowest, noise) for place, x in enumerate(leaves)]
        trial = _Trial(module, structure, samples, split)
        # Hooks that record must not see the samples, so hooks run only if the module does not pass without them.
        with contextlib.suppress(Exception), restoring(module.modules()):
            for layer in module.modules():
                layer._hooks = ()
            return trial.run(noise)
        return trial.run(noise)

    # A new context leaves any trace, and the state of any gradient, behind.
    if contextvars.Context().run(attempt, None) if trace is None else _without_data(attempt, trace.purpose):
        passed.add(kind)


def _without_data(attempt: Callable[[int], bool], purpose: str) -> bool:
    for lowest in (0, 1):  # Ids and masks may be 0, but lengths start from 1.
        try:
            return contextvars.Context().run(attempt, lowest)
        except NotSplittable:
            raise
        except (ValueError, IndexError, RuntimeError) as error:
            failure = error
    raise ValueError(
        f"DataParallel: inside {purpose} it tries the module on made-up rows, to see that they can be split, and the "
        "module failed on them. First call the wrapper once outside, on a real batch and in the same mode"
    ) from failure


def _sample(x: Any, batched: bool, lowest: int | None, noise: np.random.Generator) -> Any:
    """An argument with `_ROWS` rows if it is `batched`. Given `lowest`, it is made up, with integers from there."""
    if not isinstance(x, Tensor | np.ndarray):
        return x
    shape = (_ROWS, *x.shape[1:]) if batched else x.shape
    if lowest is not None and isinstance(x, Tensor):
        data = noise.standard_normal(shape) if x.dtype.kind == "f" else noise.integers(lowest, lowest + 2, shape)
    else:
        rows = x[np.linspace(0, len(x) - 1, _ROWS).astype(int)] if batched else x
        data = rows.numpy() if isinstance(rows, Tensor) else rows
        if batched and x.dtype.kind == "f":  # Equal rows would hide any mixing. This keeps values inside 0..1.
            data = data * noise.uniform(0.5, 0.9, shape) + noise.uniform(0, 0.1, shape)
    return Tensor(np.asarray(data, x.dtype), device=x.device)


class _Outcome(NamedTuple):
    outputs: list[Any]
    state: dict[str, Any]
    drew: bool


class _Trial:
    """Calls of the module on some of the sample rows, each from the same state."""

    def __init__(self, module: Module, structure: Any, samples: list[Any], split: int) -> None:
        self.module, self.structure, self.samples = module, structure, samples
        self.batched = [place for place in range(split) if isinstance(samples[place], Tensor)]

    def run(self, noise: np.random.Generator) -> bool:
        """Raise `NotSplittable`, or return whether the rows differed enough to have shown it."""
        with restoring(self.module.modules()), no_grad():
            for parameter in self.module.parameters():
                if parameter.size and not parameter.any():  # A gate that starts at 0 would hide what lies behind it.
                    fan_in = parameter.size / len(parameter) if parameter.ndim else 1
                    parameter.assign(noise.standard_normal(parameter.shape) / fan_in**0.5)
            random.manual_seed(0)
            pair = self._call([0, 3])
            self._compare(pair, self._call([0, 2]), slice(0, 1), slice(0, 1))
            self._compare(pair, self._call([1, 3]), slice(1, 2), slice(1, 2))
            random.manual_seed(1)
            moved = self._call([2, 1, 0, 3])
            if pair.drew:  # Other places get other random numbers, so only evaluation mode can compare the outputs.
                self._compare(pair, moved, slice(0), slice(0))
                self.module.eval()
                pair, moved = self._call([0, 3]), self._call([2, 1, 0, 3])
            if not pair.drew:
                self._compare(pair, moved, slice(0, 2), slice(2, 4))
        self._check_trained_tensors()
        return any((self.samples[place][0] != self.samples[place][1:]).any() for place in self.batched)

    def _forward(self, rows: list[int]) -> list[Any]:
        leaves = [x[rows] if place in self.batched else x for place, x in enumerate(self.samples)]
        args, kwargs = unflatten(self.structure, leaves)
        JOINED.set((ones_like, _ROWS / len(rows)))  # Batch normalisation mixes rows, but joins its statistics itself.
        outputs: list[Any] = flatten(self.module(*args, **kwargs))[0]
        for y in outputs:
            check_rows(y, len(rows))
        return outputs

    def _call(self, rows: list[int]) -> _Outcome:
        with restoring(self.module.modules()):
            before = random.STATE.item()
            outputs = [y.numpy() if isinstance(y, Tensor) else y for y in self._forward(rows)]
            tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
            state: dict[str, Any] = {name: tensor.copy() for name, tensor in tensors}
            for path, layer in self.module.named_modules():
                numbers = {name: x for name, x in vars(layer).items() if isinstance(x, float | np.number | np.ndarray)}
                state |= {f"{path}.{name}".lstrip("."): np.array(x) for name, x in numbers.items()}
            return _Outcome(outputs, state, random.STATE.item() != before)

    def _compare(self, first: _Outcome, second: _Outcome, rows: slice, same_rows: slice) -> None:
        for name in first.state | second.state:
            if not _close(first.state.get(name), second.state.get(name), _SAME_STEPS):
                raise NotSplittable(
                    f"DataParallel: the module sets {name!r} from its rows or from random numbers, so each rank would "
                    "keep another value. Return what it needs for each row, and update it outside the wrapper"
                )
        roundings = _OTHER_ROWS if rows == same_rows else _OTHER_SIZE
        for a, b in zip(first.outputs, second.outputs):
            by_row = isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.ndim > 0
            if not (_close(a[rows], b[same_rows], roundings) if by_row else _close(a, b, roundings)):
                raise NotSplittable(
                    "DataParallel: a row's output depends on the other rows, on their number or on a generator other "
                    "than td's, so the ranks would not give one process's result. Move that step outside the wrapper. "
                    "Recurrent and attention layers need batch_first=True"
                )

    def _check_trained_tensors(self) -> None:
        """The gradient of a tensor that the wrapper does not know would not be summed over the ranks."""
        known, start = {x._node for x in (*self.module.parameters(), *self.module.buffers())}, next_order()

        def watch(op: Primitive, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Any) -> Any:
            for x in inputs if current_mode().recording else ():
                if x._node is not None and x.requires_grad and x._node.order < start and x._node not in known:
                    raise NotSplittable(
                        f"DataParallel: the module uses a tensor of shape {x.shape} that requires a gradient, but is "
                        "neither its parameter nor an argument. Make it one of those"
                    )
            return proceed(*inputs)

        with restoring(self.module.modules()), observing(watch):
            self._forward([0, 3])


def check_rows(output: Any, rows: int) -> None:
    if isinstance(output, Tensor) and output.shape[:1] != (rows,):
        raise NotSplittable(
            f"DataParallel: for {rows} rows the module returned shape {output.shape}. Each output needs the batch on "
            "its first axis: return a loss for each row, and reduce it outside"
        )


def _close(a: Any, b: Any, roundings: int) -> bool:
    """Equal up to so many roundings of the largest value. Objects other than numbers and arrays pass."""
    a, b = (x.numpy() if isinstance(x, Tensor) else np.asarray(x) for x in (a, b))
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype.kind != "f":
        return a.dtype.kind == "O" or np.array_equal(a, b)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.array_equal(a, b) or np.allclose(a, b, 0, roundings * np.finfo(a.dtype).eps * scale, equal_nan=True)
