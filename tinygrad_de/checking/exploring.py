"""`explore=True`: checking on other inputs too, and shrinking one that fails."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_de.checking import variants
from tinygrad_de.checking.analytic import random_signed
from tinygrad_de.checking.calls import leaf_names
from tinygrad_de.checking.foreign import ShapeError
from tinygrad_de.checking.probing import scales
from tinygrad_de.checking.report import GradcheckError
from tinygrad_de.checking.subject import Subject
from tinygrad_de.checking.variants import Case
from tinygrad_de.engine.dtypes import FLOAT64
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.programs.trees import flatten, unflatten

_MOST_SHRINKING_CHECKS = 300
_ROUNDING = 1e-7


class Explorer:
    """Makes cases into arguments, and tells a wrong gradient from inputs that the function was not made for.

    Args:
        evaluate: Gives the outputs for some arguments, as one vector.
        check: Checks the gradient for some arguments, and raises if it is wrong.
    """

    def __init__(
        self,
        subject: Subject,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        evaluate: Callable[[Sequence[Any]], np.ndarray],
        check: Callable[[Sequence[Any]], None],
    ) -> None:
        self.evaluate, self.check, self.names = evaluate, check, leaf_names(function, inputs)
        self.leaves, self.structure = flatten(tuple(inputs))
        self.given: Case = [_as_array(x) for x in self.leaves]
        self.varied: dict[int, str] = {}
        self.checked = 0
        self.gives_infinities = True  # As a masked output does. Else an infinity is an overflow, or a pole.
        # Only inputs that have a gradient get other values. Labels and masks keep theirs.
        for x in subject.variables:
            if x.position is not None and x.point.size:
                self.varied[x.position], self.given[x.position] = x.name, x.point
        values = self._values(self.given)
        self.gives_infinities = values is not None and bool(np.isinf(values).any())

    def arguments(self, case: Case) -> tuple[Any, ...]:
        return tuple(unflatten(self.structure, map(_like, case, self.leaves)))

    def _values(self, case: Case) -> np.ndarray | None:
        """The outputs, or None outside the function's domain."""
        try:
            values = self.evaluate(self.arguments(case))
        except Exception:
            return None
        in_range = ~np.isnan(values) if self.gives_infinities else np.isfinite(values)
        return values if in_range.all() and np.isfinite(values).any() else None

    def _agree(self, case: Case, other: Case, order: Any = ...) -> bool:
        first, second = self._values(case), self._values(other)
        if first is None or second is None or first.shape != second.shape:
            return False
        return bool(np.allclose(first[order], second, rtol=1e-5, atol=0))

    def failure(self, case: Case, resized: bool) -> GradcheckError | None:
        """The error if the gradient is wrong. `resized` says that the case has smaller axes, and is no broadcast."""
        if self._values(case) is None:
            return None
        try:
            self.check(self.arguments(case))
        except GradcheckError as error:
            return None if error.name is None or (resized and self._needs_given_shapes(case, error)) else error
        except Exception as error:
            failure = GradcheckError(
                f"gradcheck: the function runs, but its gradient raises {type(error).__name__}: {error}"
            )
            failure.__cause__ = error
            excused = not self._is_smooth(case) or (resized and self._needs_given_shapes(case, failure))
            return None if excused else failure
        self.checked += 1
        return None

    def _is_smooth(self, case: Case) -> bool:
        """Whether the slopes on both sides draw together. If not there is no gradient, and raising is right."""
        generator = np.random.default_rng(0)
        line = {
            i: (scales(case[i]) * random_signed(generator, case[i].size)).reshape(case[i].shape) for i in self.varied
        }
        here, bends = self._values(case), []
        for step in (1e-2, 1e-2 / 16):
            right, left = (
                self._values([x + side * line[i] if i in line else x for i, x in enumerate(case)])
                for side in (step, -step)
            )
            if here is None or right is None or left is None or not here.shape == right.shape == left.shape:
                return False
            bend = np.abs(right + left - 2 * here) - _ROUNDING * (np.abs(right) + np.abs(left))
            bends.append(np.fmax(bend, 0).max() / step)
        return bool(bends[1] <= bends[0] / 4)

    def _needs_given_shapes(self, case: Case, error: GradcheckError) -> bool:
        """Whether the function took smaller inputs only by accident, so that its gradient need not."""
        arrays = [position for position, x in enumerate(case) if isinstance(x, np.ndarray)]
        if error.analytic is not None:
            return False
        if isinstance(error, ShapeError) and error.shape == self.given[error.position].shape:
            return True  # It was broadcast against a constant.
        # The function may have no terms left, as a sum over pairs of neighbours has none for one element.
        moved = [x * 1.25 + 0.125 if position in self.varied else x for position, x in enumerate(case)]
        spread = [np.resize(x, self.given[i].shape) if i in arrays else x for i, x in enumerate(case)]
        return not isinstance(error, ShapeError) and (self._agree(case, moved) or self._agree(case, spread))

    def _broadcastable(self) -> list[int]:
        """The inputs that the function takes element by element or, failing that, the largest of equal shape.

        A bias or a scale of fewer axes broadcasts too, but nobody means it to have another shape.
        """
        positions, shapes = list(self.varied), [self.given[position].shape for position in self.varied]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            shape = None
        values = self._values(self.given)
        if shape is not None and values is not None and values.size == np.prod(shape):
            order = np.random.default_rng(0).permutation(values.size)
            shuffled = list(self.given)
            for position in positions:
                shuffled[position] = np.broadcast_to(shuffled[position], shape).ravel()[order].reshape(shape)
            if self._agree(self.given, shuffled, order):
                return positions
        largest = max(shapes, key=lambda shape: (len(shape), np.prod(shape)))
        return [position for position, shape in zip(positions, shapes) if shape == largest]

    def cases(self, generator: np.random.Generator) -> Iterator[tuple[str, Case, bool]]:
        """Each with its description, and whether it is resized."""
        if not self.varied:
            return
        for description, case in variants.other_values(self.given, self.varied, generator):
            yield description, case, False
        for description, case in variants.sizes_of_one(self.given, self.names):
            yield description, case, True
        positions = [i for i in self._broadcastable() if isinstance(self.leaves[i], Tensor | np.ndarray)]
        if len(positions) > 1 and any(self.given[position].ndim for position in positions):
            for description, small, spread in variants.broadcasts(self.given, positions, self.names):
                if self._agree(small, spread):
                    yield description, small, False

    def first_failure(self, generator: np.random.Generator) -> tuple[str, Case, GradcheckError] | None:
        seen = {_key(self.given)}
        with warnings.catch_warnings(action="ignore"):  # They would be about inputs that the user never gave.
            for description, case, resized in self.cases(generator):
                if _key(case) not in seen:
                    seen.add(_key(case))
                    if (error := self.failure(case, resized)) is not None:
                        return description, case, error
        return None

    def shrink(self, case: Case, error: GradcheckError) -> tuple[Case, GradcheckError]:
        """A case with as few elements and digits as will fail in the same way."""
        tried = {_key(case)}

        def improved(candidates: Iterator[Case]) -> bool:
            nonlocal case, error
            for candidate in candidates:
                if _key(candidate) == _key(case) or len(tried) > _MOST_SHRINKING_CHECKS:
                    return False
                if _key(candidate) not in tried:
                    tried.add(_key(candidate))
                    found = self.failure(candidate, resized=True)
                    if found is not None and _kind(found) == _kind(error):
                        case, error = candidate, found
                        return True
            return False

        with warnings.catch_warnings(action="ignore"):
            while improved(variants.smaller(case)):
                pass
            for position in self.varied:
                improved(variants.plainer(case, position))
        return case, error


def _as_array(leaf: Any) -> Any:
    return leaf.numpy() if isinstance(leaf, Tensor) else leaf


def _like(value: Any, leaf: Any) -> Any:
    """A case's leaf as the kind of thing that the user gave. Floats stay in float64, so that a failure repeats."""
    if isinstance(leaf, Tensor):
        dtype = FLOAT64 if leaf.dtype.kind == "f" else leaf.dtype
        return Tensor(value, dtype=dtype, device=leaf.device, requires_grad=leaf.requires_grad, name=leaf.name)
    if isinstance(leaf, float | np.floating):
        return float(value) if type(leaf) is float else np.float64(value)
    return value


def _key(case: Case) -> tuple[Any, ...]:
    return tuple([(x.shape, x.tobytes()) for x in case if isinstance(x, np.ndarray)])


def _kind(error: GradcheckError) -> tuple[Any, ...]:
    return (
        type(error),
        type(error.__cause__),
        error.op,
        error.at_tie,
        error.analytic is not None and np.isnan(error.analytic),
    )
