"""Running the user's code to look at it, and putting back whatever the run changed."""

from __future__ import annotations

import random
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_de.engine.modes import Scope, observing
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.nn.module import Module
from tinygrad_de.ops import Primitive
from tinygrad_de.programs.journal import Journal


class Restorer:
    """Notes the attributes of `modules` and, as an observer, each module that runs and each cell that changes."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self.journal = Journal()
        self._attributes: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._keep(modules)

    def _keep(self, modules: Iterable[Module]) -> None:
        for module in modules:
            present = vars(getattr(module, "__wrapped__", module))  # A jitted module's attributes are one level down.
            self._attributes.setdefault(id(present), (present, dict(present)))

    def before_scope(self, scope: Scope) -> None:
        if scope[1] == "module" and id(vars(scope[2])) not in self._attributes:
            self._keep(scope[2].modules())

    def after_new(self, tensor: Tensor) -> None:
        self._made[id(tensor)] = tensor

    def __call__(self, op: Primitive, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Any) -> Tensor:
        result: Tensor = proceed(*inputs)
        self.after_new(result)
        return result

    def before_write(self, cell: Any) -> None:
        # A tensor from this run has no earlier state. It may be a cache that is being filled, and must stay filled.
        if id(cell) not in self._made:
            self.journal.note(cell)

    def restore(self) -> None:
        self.journal.restore()
        for present, earlier in self._attributes.values():
            present.clear()
            present.update(earlier)


@contextmanager
def restoring(modules: Iterable[Module] = ()) -> Iterator[Restorer]:
    """After the block, tensors, gradients, the attributes of modules and the global random generators are as they were.

    Pass the `modules` that the block may change before it calls them. Jitted functions run eagerly in it.
    """
    restorer, numpy_state, python_state = Restorer(modules), np.random.get_state(), random.getstate()
    try:
        with observing(restorer):
            yield restorer
    finally:
        restorer.restore()
        np.random.set_state(numpy_state)
        random.setstate(python_state)
