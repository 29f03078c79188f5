"""The gradient at a tie. No share of it is right or wrong, but the shares must add up.

Each element of a tied maximum sits on a kink. Moving all of them together keeps the tie, and is smooth.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tinygrad_de.arrays.elementwise import where
from tinygrad_de.checking.report import index_of, spelled
from tinygrad_de.checking.subject import Subject, Variable, variable_of
from tinygrad_de.engine.tensor import Tensor

_MOST_TIES = 3
_NAMED = 3
_ASIDE = 1e-3 * np.pi / 3  # Off the given value, which may be a threshold of the function as well.


def tied_subjects(subject: Subject) -> Iterator[tuple[Variable, Subject]]:
    """For each of the largest sets of equal elements, an input that has some, and the function of their one value."""
    inputs = [x for x in subject.variables if x.kind == "input"]
    everything = np.concatenate([np.zeros(0), *[x.point.ravel() for x in inputs]])
    values, counts = np.unique(everything[np.isfinite(everything)], return_counts=True)
    # The largest and the smallest come first, since those are the ties that max and min meet.
    tied = values[counts > 1][np.argsort(-counts[counts > 1], kind="stable")].tolist()
    for value in list(dict.fromkeys([max(tied), min(tied), *tied] if tied else []))[:_MOST_TIES]:
        masks = {x: x.point == value for x in inputs if (x.point == value).any()}
        yield next(iter(masks)), _moving_together(subject, masks, value)


def _moving_together(subject: Subject, masks: dict[Variable, np.ndarray], value: float) -> Subject:
    names = [
        spelled(x.name, index_of(position, x.point.shape))
        for x, mask in masks.items()
        for position in np.flatnonzero(mask)[: _NAMED + 1]
    ]
    name = f"({', '.join(names[:_NAMED])}{', ...' if len(names) > _NAMED else ''})"

    def function(tensors: list[Tensor]) -> dict[str, Tensor]:
        together = [
            where(Tensor(masks[x], device=x.device), tensors[0].to(x.device), x.tensor().detach())
            if x in masks
            else x.tensor().detach()
            for x in subject.variables
        ]
        with subject.running(together) as run:
            return run.outputs

    variable = variable_of("the tied elements", name, value + _ASIDE * (abs(value) or 1e-3))
    return replace(subject, variables=(variable,), function=function)
