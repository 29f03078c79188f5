"""One check at one point: which comparisons to make, and what to do about kinks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinygrad_de.checking.analytic import Analytic, differentiate, output_weights
from tinygrad_de.checking.blame import Blame, blame
from tinygrad_de.checking.comparison import Comparison, Mismatch, Verdict, compare, is_corner, narrow, scrutinise
from tinygrad_de.checking.probing import Lines, Prober, scales
from tinygrad_de.checking.report import GradcheckError, Kink, Report, Row, line_index, mismatch_error
from tinygrad_de.checking.routes import check_compiled, check_forward_mode
from tinygrad_de.checking.subject import Subject, Variable, node_subject, program_subject
from tinygrad_de.checking.ties import tied_subjects
from tinygrad_de.engine.graph import Node

ELEMENT_BUDGET = 1.5e8
"""`method="auto"` goes element by element while their number times the cost of a call (see `Prober`) is below this."""
_DIRECTIONS = 2
_NUDGE = 1e-3
_CLOSED_FAMILIES = ("attach", "call", "loop", "host")
_SHARING = "These elements move together here. They may share the gradient in any way, but the shares must add up."


class _Wrong(Exception):
    """Ends a check, with the arguments of `Checker._explain`."""


def _nothing_checked(reason: str) -> GradcheckError:
    return GradcheckError(f"gradcheck: nothing could be checked, because {reason}")


def _row(lines: Lines, found: Comparison, connected: bool) -> Row:
    name, shape, right = lines.variable.name, lines.variable.point.shape, found.verdict == Verdict.RIGHT
    if not (connected and right.any()):
        return Row(name, shape, "not checked at this point" if connected else "no effect on the outputs", 0, 0.0)
    clear = right & (np.abs(found.analytic) > found.error)  # The others are zero, as far as anyone can tell.
    difference = np.abs(found.analytic - found.numerical)[clear].max(initial=0)
    relative = float(difference and difference / np.abs(found.analytic[clear]).max())
    return Row(name, shape, "directions" if lines.elements is None else "elements", int(right.sum()), relative)


@dataclass
class Checker:
    method: str
    rtol: float
    generator: np.random.Generator
    budget: float = ELEMENT_BUDGET
    what: str = "gradient"
    alone: bool = False

    def run(self, subject: Subject, order: int, forward: bool = False, compiled: bool = False) -> Report:
        """Return the report, or raise GradcheckError."""
        try:
            return self._check_all(subject, order, forward, compiled)
        except _Wrong as wrong:
            raise self._explain(*wrong.args) from None

    def run_on_ties(self, subject: Subject) -> None:
        """Raise GradcheckError if the gradients of equal elements do not add up."""
        for variable, tied in tied_subjects(subject):
            try:
                self.run(tied, order=1)
            except GradcheckError as error:
                if error.name is not None:
                    error.args = (f"{error}\n  {_SHARING}",)
                    error.name, error.element, error.at_tie = variable.name, None, True
                    raise

    def _check_all(self, subject: Subject, order: int, forward: bool, compiled: bool) -> Report:
        report, analytic = self.check(subject)
        try:
            self._check_rules_own_derivatives(subject, analytic, report, order, forward)
        except NotImplementedError as error:  # A rule in plain NumPy has none.
            raise GradcheckError(f"gradcheck: the gradient is right, but cannot be differentiated. {error}") from None
        if compiled:
            check_compiled(subject, analytic, self.rtol)
            report.extras.append("compiled program")
        return report

    def _check_rules_own_derivatives(
        self, subject: Subject, analytic: Analytic, report: Report, order: int, forward: bool
    ) -> None:
        derived, weights = subject, analytic.weights
        for level in range(2, order + 1):
            derived = derived.gradient(weights)
            weights = replace(self, what=f"order {level} derivative").check(derived, report)[1].weights
            report.extras.append(f"order {level}")
        if forward:
            error = check_forward_mode(subject, analytic, self.generator, self.rtol)
            if error is not None:
                # Forward mode is the backward pass's own derivative, so checking that one names the operation.
                replace(self, what="forward-mode derivative").check(subject.gradient(analytic.weights))
                raise error
            report.extras.append("forward mode")

    def check(self, subject: Subject, earlier: Report | None = None) -> tuple[Report, Analytic]:
        """Check one order of derivative. What had to be skipped is also added to an `earlier` order's report."""
        analytic, report = self._start(subject), Report()
        prober, skipped = Prober(subject, analytic), []
        mirrored = differentiate(subject, -analytic.weights)
        for lines in self._plan(subject.variables, prober.cost):
            found, variable = self._compare(subject, prober, analytic, lines), lines.variable
            # A rule that is not linear in its gradient can be right for one sign of it.
            if not np.array_equal(mirrored.of(variable), -analytic.of(variable), equal_nan=True):
                self._compare(subject, prober, mirrored, lines)
            right = found.verdict == Verdict.RIGHT
            report.rows.append(_row(lines, found, connected=variable in analytic.grads))
            for row in np.flatnonzero(~right).tolist():
                where, slope, half = (variable.name, line_index(lines, row)), found.numerical[row], found.bend[row] / 2
                if found.verdict[row] == Verdict.KINK:
                    report.kinks.append(Kink(*where, *map(float, (slope - half, slope + half, found.analytic[row]))))
                else:
                    report.unresolved.append(where)
            if not right.all():
                skipped.append(lines.select(np.flatnonzero(~right)))
        report.nearby = self._check_nearby(subject, analytic.weights, skipped) if skipped else 0
        if not report.checked:
            raise _nothing_checked(
                "finite differences cannot resolve the slope here or nearby. Try other inputs"
                if analytic.grads
                else "no output depends on an input or parameter through operations that have a derivative"
            )
        if earlier is not None:
            earlier.kinks += report.kinks
            earlier.unresolved += report.unresolved
        return report, analytic

    def _explain(self, mismatch: Mismatch, found: Blame, what: str, note: str, foreign: bool) -> GradcheckError:
        """The error, after a look inside a culprit that is a whole program."""
        while found.culprit is not None and found.culprit.fault == "rule" and found.culprit.node.op.family == "call":
            try:
                self.check(program_subject(found.culprit.node))
            except _Wrong as inner:
                found = inner.args[1]
            except GradcheckError:  # Nothing in there could be checked.
                break
            else:
                break
        return mismatch_error(mismatch, found, what, note, foreign)

    def _start(self, subject: Subject) -> Analytic:
        if not any(variable.point.size for variable in subject.variables):
            raise _nothing_checked(
                "no input holds a float and gets a gradient other than None. Pass floats, as in x.astype(float)"
                if subject.foreign
                else "no input or trainable parameter holds a float. Pass floats, as in x.astype('float32')"
            )
        run = subject.run()
        if not any(y.size for y in run.outputs.values()):
            raise _nothing_checked("the function returns no floats. Return a tensor, or a list, tuple or dict of them")
        values, again = run.values(), subject.run().values()
        if np.isnan(values).any() or not np.isfinite(values).any():
            raise _nothing_checked("the output is NaN or infinite. Call the function under td.detect_anomaly()")
        tolerance = 1e-12 * np.abs(values[np.isfinite(values)]).max()  # A GPU adds in no fixed order.
        if values.shape != again.shape or not np.allclose(values, again, rtol=0, atol=tolerance):
            raise _nothing_checked(
                "two calls gave different results. Draw random numbers from td or np.random, not from a generator "
                "object, and keep changing state in tensors"
            )
        return differentiate(subject, output_weights(subject, run, self.generator))

    def _plan(self, variables: Sequence[Variable], cost: int) -> list[Lines]:
        budget, chosen = {"auto": self.budget / cost, "elements": np.inf, "directions": 0}[self.method], set()
        for variable in sorted(variables, key=lambda x: (x.kind != "parameter", x.point.size)):
            if variable.point.size <= max(budget, _DIRECTIONS):
                budget -= variable.point.size
                chosen.add(variable)
        return [
            Lines.of_elements(x) if x in chosen else Lines.random(x, _DIRECTIONS, self.generator)
            for x in variables
            if x.point.size
        ]

    def _compare(
        self, subject: Subject, prober: Prober, analytic: Analytic, lines: Lines, note: str = ""
    ) -> Comparison:
        """Compare along the lines, and raise if the gradient is wrong along one."""
        found = compare(prober, analytic, lines, self.rtol)
        for row in np.flatnonzero(found.verdict >= Verdict.WRONG).tolist():
            # Only calls of the function itself can convict it.
            line, batches, prober.batches = lines.select([row]), prober.batches, False
            mismatch = Mismatch(analytic, line, scrutinise(prober, analytic, line, self.rtol))
            for column, values in zip(found, mismatch.comparison):
                column[row] = values[0]
            if found.verdict[row] == Verdict.WRONG:
                mismatch = narrow(subject, prober, mismatch, self.rtol)
                found.verdict[row] = self._convict(subject, prober, mismatch, note)
            prober.batches = batches
        return found

    def _convict(self, subject: Subject, prober: Prober, mismatch: Mismatch, note: str) -> Verdict:
        """Raise, unless the mismatch turns out to be a kink or beyond what differences can tell."""
        found = blame(subject, mismatch)
        culprit = found.culprit
        if culprit is not None and culprit.fault in ("kink", "blur"):
            return Verdict.KINK if culprit.fault == "kink" else Verdict.UNRESOLVED
        # The graph does not show the kinks inside a custom operation, a program or a factorisation.
        closed = subject.foreign or (culprit is not None and culprit.node.op.family in _CLOSED_FAMILIES)
        if closed and is_corner(prober, mismatch, self.generator):
            return Verdict.KINK
        if culprit is not None and culprit.fault == "rule" and self._is_right_alone(culprit.node):
            return Verdict.UNRESOLVED
        raise _Wrong(mismatch, found, self.what, note, subject.foreign)

    def _is_right_alone(self, node: Node) -> bool:
        """Whether a built-in rule passes on its own, where the steps suit the scale of its own inputs."""
        if self.alone or node.op.family == "attach" or type(node.output) is tuple:
            return False
        try:
            replace(self, alone=True).check(node_subject(node))
        except _Wrong:
            return False
        except GradcheckError:  # Nothing can be told there either.
            pass
        return True

    def _check_nearby(self, subject: Subject, weights: np.ndarray, skipped: list[Lines]) -> int:
        """Check the skipped lines on both sides of the point, and count those that could be checked."""
        note = "(This is just beside the given point, where the function has a kink or a jump.)"
        nudges = [_NUDGE * scales(x.point) * self.generator.uniform(0.5, 1.5, x.point.size) for x in subject.variables]
        count = 0
        for side in (1, -1):
            moved = {x: x.moved(side * nudge) for x, nudge in zip(subject.variables, nudges)}
            nearby = replace(subject, variables=tuple(moved.values()))
            try:
                values = nearby.run().values()
            except Exception:  # This side is outside the domain.
                continue
            if values.shape != weights.shape or not np.isfinite(values[weights != 0]).all():
                continue
            analytic = differentiate(nearby, weights)
            prober = Prober(nearby, analytic)
            for lines in skipped:
                variable = moved[lines.variable]
                found = self._compare(nearby, prober, analytic, lines._replace(variable=variable), note)
                if variable in analytic.grads:
                    count += int((found.verdict == Verdict.RIGHT).sum())
        return count
