"""`gradcheck`: its options, and the order of its work."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from tinygrad_de.checking.calls import subject_of, values_of
from tinygrad_de.checking.check import ELEMENT_BUDGET, Checker
from tinygrad_de.checking.exploring import Explorer
from tinygrad_de.checking.foreign import as_arrays, foreign_subject, foreign_values
from tinygrad_de.checking.report import GradcheckError, Report
from tinygrad_de.checking.reproducing import as_test
from tinygrad_de.checking.subject import Subject
from tinygrad_de.engine.modes import current_mode, using
from tinygrad_de.engine.tracing import TraceError

_EXPLORING_BUDGET = ELEMENT_BUDGET / 10


def gradcheck(
    function: Callable[..., Any],
    /,
    *inputs: Any,
    gradient: Callable[..., Any] | None = None,
    explore: bool = False,
    order: int = 1,
    forward: bool = False,
    compiled: bool = False,
    method: str = "auto",
    rtol: float = 1e-5,
    seed: int = 0,
) -> Report:
    """Compare the gradients of `function(*inputs)` with finite differences. Return a report, or raise GradcheckError.

    It checks every floating input that a gradient can reach, the parameters of a module, and those that a function
    closes over. Inputs and outputs may be nested. Everything runs in float64 with the same random numbers, and
    parameters, gradients, buffers and the random state stay as they are.

    Args:
        gradient: Check this in place of the backward pass. `function` then takes and returns NumPy arrays, and
            `gradient(grad, *inputs)` gets the gradient of the output and returns one, or None, for each input.
        explore: Also try other signs, zeros, ties, scales, sizes of 1 and broadcast shapes. A failure is shrunk, and
            its message ends with a pytest test.
        order: 2 also checks the gradient of the gradient, 3 the next one, and so on up to 4.
        forward: Also compare `td.jvp` with the backward pass.
        compiled: Also compare the values and gradients of the program that `td.jit` compiles.
        method: "elements" moves one element at a time, and "directions" all elements of a tensor at once, at random.
            "auto" takes elements for the smaller tensors, as far as about a second allows.
        rtol: The relative difference that is allowed beyond the finite differences' own error.
        seed: For the random directions, the outputs' weights and the explored inputs.

    >>> import numpy as np, tinygrad_de as td
    >>> report = td.gradcheck(lambda x: abs(x) * 2, td.Tensor([-1.0, 0.0, 3.0]))
    >>> report.rows[0].checked, report.kinks[0].element
    (2, (1,))
    >>> td.gradcheck(np.sin, np.array([0.5, 2.0]), gradient=lambda grad, x: grad * np.cos(x)).checked
    2
    """
    __tracebackhide__ = True
    if not callable(function):
        raise TypeError(f"gradcheck: expected a function or module, got {type(function).__name__}. Pass f, not f(x)")
    options = _Options(gradient, order, forward, compiled, method, rtol, seed)
    if (trace := current_mode().trace) is not None:
        raise TraceError(f"gradcheck reads values, so it cannot run inside {trace.purpose}. Call it outside")
    if gradient is not None:
        inputs = tuple(map(as_arrays, inputs))
    try:
        with using(observers=(), scope=None), np.errstate(all="ignore"):
            if explore:
                caller = sys._getframe(1)
                return _explore(function, inputs, options, {**caller.f_locals, **caller.f_globals})
            return options.checker().run(options.subject(function, inputs), order, forward, compiled)
    except GradcheckError as error:
        # The checker's own frames would only bury the message.
        raise error.with_traceback(None) from error.__cause__


@dataclass(frozen=True)
class _Options:
    gradient: Callable[..., Any] | None = None
    order: int = 1
    forward: bool = False
    compiled: bool = False
    method: str = "auto"
    rtol: float = 1e-5
    seed: int = 0

    def __post_init__(self) -> None:
        if self.order not in (1, 2, 3, 4) or self.method not in ("auto", "elements", "directions"):
            raise ValueError(
                "gradcheck: order is 1 to 4, and method is 'auto', 'elements' or 'directions'; "
                f"got {self.order!r} and {self.method!r}"
            )
        if not 0 < self.rtol < 1:
            raise ValueError(f"gradcheck: rtol is between 0 and 1, got {self.rtol!r}")
        if self.gradient is not None and not callable(self.gradient):
            raise TypeError(
                f"gradcheck: gradient= must be a function (grad, *inputs), got {type(self.gradient).__name__}"
            )
        if self.gradient is not None and (self.order > 1 or self.forward or self.compiled):
            raise ValueError(
                "gradcheck: order, forward and compiled need td operations, so they do not go with gradient=. "
                "To check a second derivative, pass the first as the function"
            )

    def subject(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Subject:
        if self.gradient is None:
            return subject_of(function, inputs)
        return foreign_subject(function, self.gradient, inputs)

    def checker(self, budget: float = ELEMENT_BUDGET) -> Checker:
        return Checker(self.method, self.rtol, np.random.default_rng(self.seed), budget)

    def changed(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in fields(self) if getattr(self, x.name) != x.default}


def _explore(
    function: Callable[..., Any], inputs: Sequence[Any], options: _Options, variables: dict[str, Any]
) -> Report:
    """Check at the given inputs, then at others. `variables` are the caller's, by which the test names things."""
    subject = options.subject(function, inputs)
    evaluate = values_of if options.gradient is None else foreign_values

    def check(arguments: Sequence[Any]) -> None:
        checker, other = options.checker(_EXPLORING_BUDGET), options.subject(function, arguments)
        if checker.run(other, options.order).skipped:
            checker.run_on_ties(other)

    explorer = Explorer(subject, function, inputs, lambda arguments: evaluate(function, arguments), check)
    try:
        report = options.checker().run(subject, options.order, options.forward, options.compiled)
        if report.skipped:
            options.checker().run_on_ties(subject)
    except GradcheckError as error:
        if error.name is None:
            raise
        found = "The given inputs fail.", explorer.given, error
    else:
        failure = explorer.first_failure(np.random.default_rng(options.seed))
        if failure is None:
            report.explored = explorer.checked
            report.extras.append(f"{explorer.checked} other inputs")
            return report
        found = f"The given inputs pass. It fails for {failure[0]}.", *failure[1:]
    case, smallest = explorer.shrink(*found[1:])
    smallest.inputs = explorer.arguments(case)
    keywords = options.changed() | ({"explore": True} if smallest.at_tie else {})
    smallest.test = as_test(function, smallest.inputs, keywords, variables)
    smallest.args = (f"{smallest}\n{found[0]} The smallest failure found, as a test:\n\n{smallest.test}",)
    raise smallest
