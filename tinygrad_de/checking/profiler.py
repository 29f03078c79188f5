"""Time by operation and by module, forward and backward; and for a jitted function, by kernel."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, overload

from tinygrad_de.backends import LOADED
from tinygrad_de.checking.kernel_times import KernelProfile, profile_kernels
from tinygrad_de.checking.places import place_of
from tinygrad_de.engine.modes import current_mode, observing
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.ops import Primitive

NO_MODULE = "(outside modules)"


@dataclass
class Timing:
    """Seconds in the forward and the backward pass, and the number of forward calls."""

    calls: int = 0
    forward: float = 0.0
    backward: float = 0.0

    @property
    def total(self) -> float:
        return self.forward + self.backward


class Profile:
    """What `td.profile` measured. Print it for both tables.

    Attributes:
        ops: A `Timing` by name. A composite such as `conv2d` counts as one operation.
        modules: A `Timing` by name, for what each module computes itself, without its sub-modules.
    """

    def __init__(self) -> None:
        self.ops: dict[str, Timing] = {}
        self.modules: dict[str, Timing] = {}
        self._paths: dict[int, dict[int, str]] = {}
        self._roots: dict[int, Any] = {}
        self._composite: Any = None

    def __call__(self, op: Primitive, inputs: Sequence[Tensor], attributes: dict[str, Any], proceed: Any) -> Any:
        start = _now()
        result = proceed(*inputs)
        seconds = _now() - start
        place = place_of(current_mode().scope)
        name = place.composite[2] if place.composite else (place.rule_of.op if place.rule_of else op).name
        timing = self.ops.setdefault(name, Timing())
        for each in (timing, self._module_timing(place)):
            if place.rule_of:
                each.backward += seconds
            else:
                each.forward += seconds
        if not place.rule_of:
            timing.calls += place.composite is None or place.composite is not self._composite
            self._composite = place.composite
        return result

    def after_scope(self, result: Any) -> None:
        scope = current_mode().scope
        if scope is not None and scope[1] == "module":
            self._module_timing(place_of(scope)).calls += 1

    def _module_timing(self, place: Any) -> Timing:
        self._roots.update({id(root): root for root in place.modules[:1]})  # Keeps the ids in `_paths` from reuse.
        return self.modules.setdefault(place.module_name(self._paths) or NO_MODULE, Timing())

    def table(self, by: str = "op", rows: int = 15) -> str:
        """The `rows` slowest entries by "op" or by "module", in milliseconds."""
        if by not in ("op", "module"):
            raise ValueError(f"Profile.table: by must be 'op' or 'module', got {by!r}")
        entries = sorted((self.ops if by == "op" else self.modules).items(), key=lambda entry: -entry[1].total)
        whole = sum(timing.total for _, timing in entries) or 1
        width = max(len(name) for name in [by, *dict(entries[:rows])])
        lines = [f"{by:{width}}  {'calls':>7}  {'forward ms':>11}  {'backward ms':>11}  {'share':>6}"]
        lines += [
            f"{name:{width}}  {x.calls:7}  {x.forward * 1e3:11.3f}  {x.backward * 1e3:11.3f}  {x.total / whole:6.1%}"
            for name, x in entries[:rows]
        ]
        return "\n".join(lines + [f"and {len(entries) - rows} more"] * (len(entries) > rows))

    def __repr__(self) -> str:
        return f"{self.table('op')}\n\n{self.table('module')}"


def _now() -> float:
    """The time once every device has finished its work. Fetching a value waits for that."""
    for device, backend in LOADED.items():
        if device != "cpu":
            backend.to_host(backend.run(lambda xp: xp.zeros(())))
    return time.perf_counter()


@overload
def profile() -> AbstractContextManager[Profile]: ...
@overload
def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> KernelProfile: ...
def profile(function: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    """Time every operation in a `with` block, or every kernel of the compiled call `function(*args, **kwargs)`.

    In a block, jitted functions run eagerly, since fused code has no such parts.

    >>> import tinygrad_de as td
    >>> with td.profile() as times:
    ...     td.tanh(td.ones(3, requires_grad=True)).sum().backward()
    >>> times.ops["tanh"].calls, times.ops["tanh"].backward > 0
    (1, True)

    A function is compiled as by `td.jit`, and its kernels run on made-up data, so no parameter or other state changes.

    >>> [kernel.flops for kernel in td.profile(lambda x: td.relu(x @ x), td.ones((50, 50))).kernels]
    [250000]
    """
    return _profiling() if function is None else profile_kernels(function, args, kwargs)


@contextmanager
def _profiling() -> Iterator[Profile]:
    result = Profile()
    with observing(result):
        yield result
