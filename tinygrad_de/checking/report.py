"""What a gradient check says: a report if it passes, and an error if it does not."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.checking.blame import Blame, Culprit
from tinygrad_de.checking.comparison import Mismatch
from tinygrad_de.checking.places import definition_of, paragraph, place_of
from tinygrad_de.checking.probing import Lines
from tinygrad_de.checking.provenance import Origin
from tinygrad_de.checking.subject import Run
from tinygrad_de.engine.graph import Node, ancestors
from tinygrad_de.engine.modes import Scope, Site
from tinygrad_de.engine.tensor import Tensor, wrap
from tinygrad_de.ops.elementwise import IDENTITY

Index = tuple[int, ...]
_SHOWN = 3
_GRAPH = ("node", "outputs", "inputs", "_marked")


def index_of(position: int, shape: Index) -> Index:
    return tuple(map(int, np.unravel_index(position, shape)))


def line_index(lines: Lines, row: int) -> Index | None:
    return None if lines.elements is None else index_of(lines.elements[row], lines.variable.point.shape)


def spelled(name: str, index: Index | None) -> str:
    return f"{name} (in a random direction)" if index is None else f"{name}{list(index) if index else ''}"


class Kink(NamedTuple):
    """A place with no derivative to compare with. The slopes are those of a random weighted sum of the outputs."""

    name: str
    element: Index | None
    left: float
    right: float
    backward: float

    def __str__(self) -> str:
        slopes = f"weighted slopes {self.left + 0:.4g} and {self.right + 0:.4g}, backward gives {self.backward + 0:.4g}"
        return f"{spelled(self.name, self.element)}: {slopes}"


class Row(NamedTuple):
    """How one input or parameter fared: `checked` elements or directions, and their largest relative difference."""

    name: str
    shape: Index
    method: str
    checked: int
    difference: float


@dataclass(repr=False)
class Report:
    """The result of a check that passed. Print it to see what was covered.

    Attributes:
        rows: One for each input and parameter.
        kinks: Where the left and right slopes differ. The gradient was checked on both sides instead.
        unresolved: The names and elements where differences cannot tell: at a jump, at the edge of the domain, or
            under rounding noise. These too were checked nearby.
        nearby: How many comparisons were made at those points nearby.
        extras: The further checks that passed.
        explored: How many other inputs passed, with `explore=True`.
    """

    rows: list[Row] = field(default_factory=list)
    kinks: list[Kink] = field(default_factory=list)
    unresolved: list[tuple[str, Index | None]] = field(default_factory=list)
    nearby: int = 0
    extras: list[str] = field(default_factory=list)
    explored: int = 0

    @property
    def checked(self) -> int:
        """The number of comparisons that were sharp enough to count."""
        return self.nearby + sum(row.checked for row in self.rows)

    @property
    def skipped(self) -> int:
        """The number of places that could be checked only nearby."""
        return len(self.kinks) + len(self.unresolved)

    def __repr__(self) -> str:
        width = max((len(f"{row.name} {row.shape}") for row in self.rows), default=0)
        lines = [
            f"{f'{row.name} {row.shape}':{width}}  "
            + (
                f"{row.checked} {row.method[: -1 if row.checked == 1 else None]}, off by {row.difference:.0e}"
                if row.checked
                else row.method
            )
            for row in self.rows
        ]
        skipped = {"kink(s)": list(map(str, self.kinks)), "unresolved": [spelled(*where) for where in self.unresolved]}
        for title, items in skipped.items():
            if items:
                lines += [f"{len(items)} {title}, tried nearby instead:", *[f"  {item}" for item in items[:_SHOWN]]]
        if self.extras:
            lines.append(f"also right: {', '.join(self.extras)}")
        return paragraph(f"gradcheck passed: {self.checked} comparison{'' if self.checked == 1 else 's'}", lines)


class GradcheckError(AssertionError):
    """A gradient is wrong, or nothing could be checked. Attributes that do not apply are None.

    Attributes:
        name: The input or parameter, and `element` the index in it.
        analytic: The derivative by the rules, and `numerical` by finite differences.
        op: The name of the operation at fault, and `site` the user's file and line.
        node: Its node, in the graph of the tensors in `outputs`.
        inputs: With `explore=True`, the smallest arguments found to fail, and `test` a pytest test of them as text.
        at_tie: Whether the fault is in how equal elements share a gradient.
    """

    __module__ = "tinygrad_de"
    name: str | None = None
    element: Index | None = None
    analytic: float | None = None
    numerical: float | None = None
    op: str | None = None
    site: Site | None = None
    node: Node | None = None
    outputs: list[Tensor] | None = None
    inputs: tuple[Any, ...] | None = None
    test: str | None = None
    at_tie: bool = False
    _marked: Any = ()

    def draw(self, **options: Any) -> Any:
        """The graph, with the operation at fault marked. The options are those of `td.draw`."""
        if self.outputs is None:
            raise ValueError(
                "GradcheckError.draw: this failure has no graph. Draw the function with td.draw(f, *inputs)"
            )
        from tinygrad_de.drawing import draw  # It loads the compiler, which a plain check does not need.

        return draw(self.outputs, highlight=self._marked, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """The graph stays behind when a worker process sends the error."""
        return type(self), self.args, {key: x for key, x in vars(self).items() if key not in _GRAPH}


def _output_name(run: Run, weights: np.ndarray) -> str:
    if np.count_nonzero(weights) > 1 or weights.sum() != 1:
        return f"({weights[0]:.3g} * output)" if len(weights) == 1 else "(randomly weighted outputs)"
    position = int(weights.argmax())
    for name, output in run.outputs.items():
        if position < output.size:
            return spelled(name, index_of(position, output.shape))
        position -= output.size
    raise AssertionError("the weights are longer than the outputs")


def _rule_site(node: Node | None) -> Site | None:
    """Where the user wrote the rule of a custom operation."""
    return definition_of(node.attributes["rule"].rule) if node is not None and node.op.family == "attach" else None


def _rule_lines(node: Node | None) -> list[str]:
    site = _rule_site(node)
    return [] if site is None else [f"whose rule is at {site}"]


def _located(head: str, scope: Scope | None, site: Site | None, rule_of: Node | None = None) -> list[str]:
    place = place_of(scope)
    lines = [f"inside the derivative rule of {place.rule_of.op.name}"] if place.rule_of else []
    lines += place.lines(site) + _rule_lines(place.rule_of or rule_of)
    return [head, *[f"  {line}" for line in lines]]


def _cut_lines(cut: Origin) -> list[str]:
    if cut.op is None:
        head = "The gradient is lost where data, as from .numpy() or .item(), becomes a tensor again"
    elif cut.op is IDENTITY:
        head = "The gradient is dropped by .detach() or .data"
    else:
        head = f"The gradient is dropped by {cut.op.name}, which runs under td.no_grad()"
    return _located(head, cut.scope, cut.site)


def _cause(blame: Blame, foreign: bool) -> list[str]:
    culprit, cut, _ = blame
    if culprit is None:
        if cut is not None:
            return [*_cut_lines(cut), "So the output is outside the graph."]
        if foreign:
            return []
        return [
            "No derivative rule accounts for it. The output depends on it outside the graph: look for .detach(),",
            "td.no_grad(), .numpy(), .item(), or an `if` that holds at this point alone.",
        ]
    node, inputs = culprit.node, f"input {' or '.join(map(str, culprit.inputs))}"
    factor = f": it gives {culprit.ratio:.6g} times the true value" if np.isfinite(culprit.ratio) else ""
    if foreign:
        return [f"The gradient given for {node.op.name} is wrong{factor}", *[f"  {x}" for x in _rule_lines(node)]]
    if culprit.fault == "rule":
        head = f"The derivative rule of {node.op.name} is wrong for its {inputs}{factor}"
        return _located(head, node.scope, node.site, node)
    if culprit.fault == "branch":
        head = f"The condition of {node.op.name} holds at this point alone, and that side has another slope"
        return _located(head, node.scope, node.site)
    if cut is None:
        head = f"The graph is cut before {inputs} of {node.op.name}, as by .detach(), td.no_grad() or .numpy()"
        return _located(head, node.scope, node.site)
    head = f"So the graph is cut before {inputs} of {node.op.name}"
    # Gradients are added up between the rules, at no line of the user's.
    between_rules = place_of(cut.scope).rule_of is not None or node.site == cut.site
    return _cut_lines(cut) + ([head] if between_rules else _located(head, node.scope, node.site))


def _also_affected(culprit: Culprit | None, mismatch: Mismatch, run: Run) -> list[str]:
    before = set(ancestors([culprit.node])) if culprit is not None and culprit.fault == "rule" else set()
    names = [str(x.name) for x in run.tensors if x._node in before and x.name != mismatch.line.variable.name]
    more = f" and {len(names) - 2 * _SHOWN} more" if len(names) > 2 * _SHOWN else ""
    return [f"Also passing through it: the gradients of {', '.join(names[: 2 * _SHOWN])}{more}"] if names else []


def _name_the_fault(error: GradcheckError, blame: Blame, foreign: bool) -> None:
    culprit, cut, _ = blame
    scopes = [] if cut is None else [cut.scope]
    if culprit is not None:
        node = culprit.node
        error.node, error.op, error.site = node, node.op.name, _rule_site(node) if foreign else node.site
        # A drawing calls a node a wrong rule, and only highlights a tensor.
        error._marked = node if culprit.fault == "rule" else wrap(node.output, node)
        if culprit.fault != "rule":
            scopes.append(node.scope)
    if cut is not None:
        error.site = cut.site
    # A fault among the operations of a derivative rule, which shows at higher orders, is that rule's.
    if rule_of := next(filter(None, (place_of(scope).rule_of for scope in scopes)), None):
        error.op = rule_of.op.name
        if error.site == rule_of.site:
            error.site = _rule_site(rule_of) or error.site


def mismatch_error(mismatch: Mismatch, blame: Blame, what: str, note: str, foreign: bool) -> GradcheckError:
    line, comparison, variable = mismatch.line, mismatch.comparison, mismatch.line.variable
    analytic, numerical, index = float(comparison.analytic[0]), float(comparison.numerical[0]), line_index(line, 0)
    element = spelled(variable.name, index)
    lines = [
        f"d {_output_name(mismatch.analytic.run, mismatch.analytic.weights)} / d {element}"
        + ("" if index is None else f", where {element} = {variable.point[index]:.6g}"),
        f"  backward:           {analytic: .9g}",
        f"  finite differences: {numerical: .9g} ± {comparison.error[0]:.0e}",
        *filter(None, [note]),
        *_cause(blame, foreign),
    ]
    if not foreign:
        lines += _also_affected(blame.culprit, mismatch, blame.run)
    elif lines[0].startswith("d ("):
        lines.append("Only a weighted sum of the outputs shows it. Does the gradient multiply by its first argument?")
    if blame.cut is not None and variable.kind == "parameter" and what == "gradient":
        lines.append("If that is meant, freeze the parameter with .requires_grad_(False).")
    error = GradcheckError(paragraph(f"gradcheck: the {what} of {variable.kind} {variable.name} is wrong", lines))
    error.name, error.element, error.analytic, error.numerical = variable.name, index, analytic, numerical
    error.outputs = list(blame.run.outputs.values())
    _name_the_fault(error, blame, foreign)
    return error
