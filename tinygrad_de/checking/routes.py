"""Other routes to the same derivatives, compared with the backward pass once that is known to be right."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinygrad_de import jitting
from tinygrad_de.checking.analytic import Analytic
from tinygrad_de.checking.places import paragraph
from tinygrad_de.checking.probing import Lines, as_program
from tinygrad_de.checking.report import GradcheckError, index_of, spelled
from tinygrad_de.checking.sandbox import apply_widened, on_host
from tinygrad_de.checking.subject import Run, Subject
from tinygrad_de.engine.autodiff import gradients
from tinygrad_de.engine.modes import using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.programs.program import Program
from tinygrad_de.programs.replay import apply_step, replay
from tinygrad_de.transforms import jvp


def _disagreement(head: str, name: str, values: dict[str, float]) -> GradcheckError:
    error = GradcheckError(paragraph(f"gradcheck: {head}", [f"{key + ':':10}{x: .9g}" for key, x in values.items()]))
    error.name = name
    return error


def check_forward_mode(
    subject: Subject, analytic: Analytic, generator: np.random.Generator, rtol: float
) -> GradcheckError | None:
    """For each variable and a random v, weights · (J v) from `jvp` must equal (weights J) · v from backward."""
    for position, variable in enumerate(subject.variables):
        if variable not in analytic.grads or not variable.point.size:
            continue
        tensors = [x.tensor() for x in subject.variables]

        def function(x: Tensor, position: int = position, tensors: list[Tensor] = tensors) -> list[Tensor]:
            with subject.running([*tensors[:position], x, *tensors[position + 1 :]]) as run:
                return list(run.outputs.values())

        grad = analytic.grads[variable]
        lines = Lines.random(variable, 1, generator)
        for direction in lines.vectors(np.arange(len(lines.sizes))) * np.isfinite(grad):
            tangent = Tensor(direction.reshape(variable.point.shape), device=variable.device)
            with using(recording=False):
                pushed = jvp(function, (tensors[position],), (tangent,))[1]
            ahead = (analytic.weights * np.concatenate([y.numpy().ravel() for y in pushed]))[analytic.weights != 0]
            back = (direction * grad)[direction != 0]
            allowed = rtol * abs(back.sum()) + 1e-11 * (np.abs(back).sum() + analytic.steepest)
            if not abs(ahead.sum() - back.sum()) <= allowed:
                head = f"forward mode differs from backward for {spelled(variable.name, None)}"
                return _disagreement(head, variable.name, {"td.jvp": ahead.sum(), "backward": back.sum()})
    return None


def _widened_where_possible(step: Symbol, inputs: Sequence[Tensor]) -> Tensor:
    """A step that holds a program is compiled for the dtypes that it was traced with."""
    if any(isinstance(x, Program) for x in step.attributes.values()):
        return apply_step(step, [x.astype(traced.dtype) for x, traced in zip(inputs, step.inputs)])
    return apply_widened(step, inputs)


def check_compiled(subject: Subject, analytic: Analytic, rtol: float) -> None:
    """Compile the function with its backward pass, in float64, and compare every element with the eager one."""

    def results(run: Run) -> list[Tensor]:
        outputs = list(run.outputs.values())
        connected = [x for variable, x in zip(subject.variables, run.tensors) if variable in analytic.grads]
        found = gradients(outputs, run.split(analytic.weights), connected, create_graph=False)
        return outputs + [0 * x if grad is None else grad for x, grad in zip(connected, found)]

    program, inputs = as_program(subject, results)
    with using(recording=False):
        found = jitting.jit(lambda *tensors: replay(program, tensors, _widened_where_possible))(*inputs)
    expected = [(name, on_host(y._value), 1e3 * analytic.noise) for name, y in analytic.run.outputs.items()]
    expected += [
        (f"grad({x.name})", grad.reshape(x.point.shape), 1e-11 * analytic.steepest)
        for x, grad in analytic.grads.items()
    ]
    for (name, eager, slack), tensor in zip(expected, found):
        compiled = tensor.numpy()
        for position in np.flatnonzero(~np.isclose(compiled, eager, rtol, slack, equal_nan=True))[:1]:
            index = index_of(position, eager.shape)
            head = f"the compiled program differs from eager at {spelled(name, index)}"
            raise _disagreement(head, name, {"compiled": compiled[index], "eager": eager[index]})
