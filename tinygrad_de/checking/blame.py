"""Finding the operation that a wrong gradient comes from.

Move the variable a little, and compare the graphs. At each node, the output's change times its gradient should equal
the inputs' changes times the gradients that the rule gave them. These residuals add up to exactly the error of the
whole gradient, so the node with the large residual is the cause.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.checking.analytic import graph_of, node_gradients
from tinygrad_de.checking.comparison import Mismatch
from tinygrad_de.checking.places import place_of
from tinygrad_de.checking.provenance import Origin, Provenance, dependent_on
from tinygrad_de.checking.sandbox import on_host
from tinygrad_de.checking.subject import EPSILON, Run, Subject
from tinygrad_de.engine.graph import Node
from tinygrad_de.engine.modes import observing, using
from tinygrad_de.engine.sweep import input_gradients
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.ops import PRIMITIVES, Primitive
from tinygrad_de.ops.elementwise import CAST, COS, FLOOR, FLOOR_DIVIDE, RINT, SIN
from tinygrad_de.ops.movement import PICK

# Steps, and the weights that take from the values there the odd and the even part that is linear in the step.
# The short steps only tell what holds at the point itself from what happens further out.
_STEPS = np.array([1, -1, 2, -2, 1e-3, -1e-3, 1e-6, -1e-6])
_ODD, _EVEN = np.array([8, -8, -1, 1, 0, 0, 0, 0]) / 12, np.array([4, 4, -1, -1, 0, 0, 0, 0]) / 4


class Culprit(NamedTuple):
    """A node and what is wrong there.

    Attributes:
        fault: "rule"; "cut", for an input that changes but has no gradient; "branch", for a condition that holds at
            this point alone; "kink", where no rule can be right; or "blur", where the steps are too long to tell.
        inputs: The positions of the inputs that changed.
        ratio: What the rule passes back, over what it should.
    """

    node: Node
    fault: str
    size: float
    inputs: tuple[int, ...] = ()
    ratio: float = np.nan


class Blame(NamedTuple):
    """The culprit, or None if no node accounts for a mismatch; where a gradient was dropped; and the run of both."""

    culprit: Culprit | None
    cut: Origin | None
    run: Run


class _Audit:
    """One node's gradients, and for each step the changes of its output and inputs that they weigh."""

    def __init__(self, node: Node, grad: Any, connected: set[Node | None], provenance: Provenance) -> None:
        # A custom operation's node gets its own results as the first inputs.
        self.first = node.attributes["count"] if node.op.family == "attach" else 0
        self.node, self.grad, self.provenance = node, grad, provenance
        self.connected = np.array([parent in connected for parent in node.parents])
        needed = [i >= self.first and (type(x) is tuple or x.dtype.kind == "f") for i, x in enumerate(node.values)]
        self.pieces = input_gradients(node, grad, needed)
        self.actual: list[float] = []
        self.passed: list[list[float]] = []
        self.changes: list[set[int]] = []
        self.bends: Any = 0.0  # For each element of the output, since the kinks of several may cancel.
        self.skips_waves = False

    def add(self, moved: Node) -> None:
        terms = _weighed(self.grad, self.node.output, moved.output)
        self.bends = self.bends + _EVEN[len(self.actual)] * terms
        self.actual.append(terms.sum())
        self.passed.append([_weighed(*each).sum() for each in zip(self.pieces, self.node.values, moved.values)])
        if self.node.op in (SIN, COS):
            turns = np.abs(on_host(moved.values[0]) - on_host(self.node.values[0])) / np.pi
            self.skips_waves |= bool((np.abs(on_host(self.grad._value)) * (turns - (turns > 0))).sum() > 0)
        pairs = list(enumerate(zip(self.node.values, moved.values)))[self.first :]
        self.changes.append(
            {i for i, (old, new) in pairs if type(old) is not tuple and not np.array_equal(on_host(old), on_host(new))}
        )

    def culprits(self) -> Iterator[Culprit]:
        node, actual, passed = self.node, np.array(self.actual), np.array(self.passed)
        changed = sorted(set().union(*self.changes))
        cut = [position for position in changed if not self.connected[position]]
        kinds = {node.values[position].dtype.kind for position in cut}
        residuals = actual - passed.sum(axis=1)
        odd, jumps = float(_ODD @ residuals), bool(cut) and self.changes[4].isdisjoint(cut)
        bend = max(abs(_EVEN @ residuals), np.abs(self.bends).sum())
        bent = bend > abs(odd) / 3 or "i" in kinds  # Indices change at a tie, as in a sort.
        if self.skips_waves:
            fault = "blur"
        elif bent:
            fault = "kink"
        elif "b" in kinds:  # An inequality on its boundary is a kink, even if no step reaches its other side.
            fault = "branch" if self.provenance.tests_equality(node.values[position] for position in cut) else "kink"
        else:
            fault = "blur" if self._fades(residuals, odd) else "rule"
        ratio = float((_ODD @ passed.sum(axis=1)) / (_ODD @ actual))
        yield Culprit(node, fault, odd, tuple(position - self.first for position in changed), ratio)
        if "f" in kinds:
            size = float(_ODD @ passed[:, cut].sum(axis=1))
            # The outputs' weights are near 1, so a gradient below their rounding may be all that a cancellation left.
            pieces = [piece for position in cut if (piece := self.pieces[position]) is not None]
            faint = all(np.abs(on_host(piece._value)).max(initial=0) < EPSILON for piece in pieces)
            fault = "blur" if jumps or faint else "cut"
            yield Culprit(node, fault, size, tuple(position - self.first for position in cut))

    def _fades(self, residuals: np.ndarray, odd: float) -> bool:
        """Whether short steps deny the residual. One node has far less noise than the function, so they can tell."""
        if self.node.op.name not in PRIMITIVES or self.first or type(self.grad) is dict:
            return False  # The noise inside the user's own code is unknown.
        terms = zip([self.grad, *self.pieces], [self.node.output, *self.node.values])
        size = sum(np.nansum(np.abs(on_host(grad._value) * on_host(x))) for grad, x in terms if grad is not None)
        if abs(self.actual[-1]) > abs(self.actual[0]) / 10 + 100 * EPSILON * size:
            return True  # Even the shortest step crosses all of the node's slope.
        found, expected = (residuals[4::2] - residuals[5::2]) / 2, odd * _STEPS[4::2]
        return bool((np.abs(found - expected) > np.abs(expected) / 2 + 100 * EPSILON * size).any())


def _weighed(grad: Any, old: Any, new: Any) -> np.ndarray:
    """The change of each element of a value, or of several, times its gradient."""
    if grad is None:
        return np.zeros(0)
    if type(grad) is dict:
        return np.concatenate([_weighed(part, old[index], new[index]) for index, part in grad.items()])
    before, after = on_host(old), on_host(new)
    terms = on_host(grad._value) * (after - before)
    return np.where((after != before) & np.isfinite(before) & (on_host(grad._value) != 0), terms, 0).ravel()


class _Stairs:
    """An observer that holds rounding operations at the results of the first run.

    Their derivative is zero, but a step that crosses many stairs sees a slope. That must not pass for a cut.
    """

    def __init__(self) -> None:
        self.results: list[Any] = []
        self.earlier: Iterator[Any] = iter(())
        self.crossed = False

    def again(self) -> _Stairs:
        self.earlier = iter(self.results.copy())
        return self

    def __call__(self, op: Primitive, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Any) -> Any:
        result = proceed(*inputs)
        if op not in (FLOOR, RINT, FLOOR_DIVIDE) and not (op is CAST and result.dtype.kind in "iu"):
            return result
        held = next(self.earlier, None)
        if held is None or (held.shape, held.dtype) != (result.shape, result.dtype):
            self.results.append(result._value)
            return result
        self.crossed |= not np.array_equal(on_host(held), on_host(result._value))
        return wrap(held)


def _outline(nodes: list[Node]) -> list[Any]:
    return [(node.op, [getattr(x, "shape", None) for x in (*node.values, node.output)]) for node in nodes]


def blame(subject: Subject, mismatch: Mismatch) -> Blame:
    """Steps that lead a Python `if` the other way give graphs that cannot be compared. Then shorter ones are tried."""
    for factor in (1, 1e-3, 1e-6):
        comparison = mismatch.comparison._replace(step=mismatch.comparison.step * factor)
        if (found := _blame(subject, mismatch._replace(comparison=comparison))) is not None:
            return found
    # Either the `if` holds at this point alone, or it turns too often for any step.
    run, offset = subject.run(), comparison.step[0] * mismatch.line.vectors([0])
    nodes, nearby = graph_of(run), (subject.moved(mismatch.line.variable, step * offset).run() for step in _STEPS)
    turns = nodes and any(_outline(graph_of(other)) == _outline(nodes) for other in nearby)
    return Blame(Culprit(nodes[-1], "blur", np.nan) if turns else None, None, run)


def _blame(subject: Subject, mismatch: Mismatch) -> Blame | None:
    variable, comparison = mismatch.line.variable, mismatch.comparison
    stairs, provenance = _Stairs(), Provenance()
    with observing(stairs), observing(provenance), subject.running() as run, using(observers=(), recording=False):
        grads: dict[Node | None, Any] = {x._node: grad for x, grad in node_gradients(run, mismatch.analytic.weights)}
        nodes, source = graph_of(run), run.tensors[subject.variables.index(variable)]._node
        assert source is not None
        connected = dependent_on(source, nodes)
        for node in nodes:
            if node.op is PICK and node in grads:
                parts, index = grads.setdefault(node.parents[0], {}), node.attributes["index"]
                parts[index] = parts[index] + grads[node] if index in parts else grads[node]
        audits = {
            node: _Audit(node, grads[node], connected, provenance)
            for node in nodes
            if node in grads and node.op is not PICK
        }
    elsewhere = Provenance()
    for step in _STEPS:
        with observing(stairs.again()), observing(elsewhere) if step == _STEPS[0] else nullcontext():
            moved = graph_of(subject.moved(variable, step * comparison.step[0] * mismatch.line.vectors([0])).run())
        if _outline(moved) != _outline(nodes):
            return None
        for node, twin in zip(nodes, moved):
            if node in audits:
                audits[node].add(twin)
    culprit = _choose(audits, mismatch, subject, stairs.crossed)
    if culprit is None:
        weighted = zip(run.outputs.values(), run.split(mismatch.analytic.weights))
        outside = [y._value for y, weights in weighted if weights.numpy().any()]
    else:
        first = audits[culprit.node].first if culprit.node in audits else 0
        outside = [culprit.node.values[first + position] for position in culprit.inputs if culprit.fault == "cut"]
    return Blame(culprit, provenance.cut_before(outside, source, elsewhere), run)


def _choose(audits: dict[Node, _Audit], mismatch: Mismatch, subject: Subject, crossed_stairs: bool) -> Culprit | None:
    comparison = mismatch.comparison
    culprits = [culprit for audit in audits.values() for culprit in audit.culprits()]
    gap = float((comparison.numerical - comparison.analytic)[0] * comparison.step[0])
    if not np.isfinite(gap):  # The sweep goes from new to old, so the newest node with a NaN made it.
        spoiled = [culprit for culprit in culprits if not np.isfinite(culprit.size)]
        return spoiled[-1]._replace(fault="rule") if spoiled else None
    culprit = _largest([culprit for culprit in culprits if np.isfinite(culprit.size)], gap)
    if culprit is not None and culprit.fault == "cut":
        # A wrong rule keeps harmless cuts from cancelling. Right rules leave no more than the differences' error.
        rules = [each for each in culprits if each.fault == "rule" and np.isfinite(each.size)]
        if abs(sum(each.size for each in rules)) > 3 * comparison.error[0] * comparison.step[0] + abs(gap) / 1000:
            culprit = max(rules, key=lambda each: abs(each.size))
    if culprit is None and any(each.fault in ("kink", "blur") and abs(each.size) > abs(gap) for each in culprits):
        return max(culprits, key=lambda each: abs(each.size))._replace(fault="blur")  # Their sum is lost to rounding.
    # The backward pass rounds too, which shows where huge gradients cancel.
    rounding = 16 * EPSILON * mismatch.analytic.steepest
    if subject.foreign:  # Its inner gradients are unknown, and may be far larger than those that it returns.
        rounding += max(16 * subject.precision, 1e-11) * mismatch.analytic.steepest_inside
    if audits and (culprit is None or subject.foreign) and (crossed_stairs or abs(gap) < rounding * comparison.step[0]):
        return Culprit(next(reversed(audits)), "blur", gap)
    return culprit


def _largest(culprits: list[Culprit], gap: float) -> Culprit | None:
    """Harmless cuts, such as the shift in a softmax, cancel. So choose by sums: a fault, a composite, then a node."""
    for key in (
        lambda culprit: culprit.fault,
        lambda culprit: id(place_of(culprit.node.scope).composite or culprit.node),
    ):
        totals: dict[Any, float] = {}
        for culprit in culprits:
            totals[key(culprit)] = totals.get(key(culprit), 0) + culprit.size / gap
        best = max(totals, key=totals.__getitem__, default=None)
        if best is None or (isinstance(best, str) and totals[best] < 0.2):
            return None
        culprits = [culprit for culprit in culprits if key(culprit) == best]
    return max(culprits, key=lambda culprit: culprit.size / gap)
