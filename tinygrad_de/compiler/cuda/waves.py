"""Launching independent kernels together, because a launch takes longer than a small kernel's work."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tinygrad_de.compiler.cuda.splitting import Product, split
from tinygrad_de.compiler.expressions import Buffer
from tinygrad_de.compiler.plan import HostCall, Launch, Loop, Plan
from tinygrad_de.engine.dtypes import BYTE
from tinygrad_de.engine.tracing import Symbol

BY_VALUE = "value"
"""The device of a buffer that stands for one number, passed as a kernel's parameter."""
MOST_PARAMETERS = 4096 // 8
"""CUDA allows a kernel 4096 bytes of parameters, and each of ours takes eight."""
_LOOK_BACK = 8
# Work that runs early or late keeps its memory for longer. These bound that, in elements.
_MOST_HELD = 1 << 23
_MOST_HELD_TO_THE_END = 1 << 26

_CONFLICTS = {"read": ("write", "piece"), "write": ("read", "write", "piece"), "piece": ("read", "write")}


@dataclass(eq=False)
class Wave:
    """Launches of which none reads what another writes. `operands` are their distinct arguments, in order."""

    launches: list[Launch] = field(default_factory=list)
    operands: dict[tuple[Buffer, int], None] = field(default_factory=dict)
    held: int = 0

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.operands]

    @property
    def origins(self) -> list[Symbol]:
        return [x for launch in self.launches for x in launch.origins]

    def accept(self, launch: Launch, held: int) -> bool:
        """Take in a launch that fills `held` elements of the arena, if there is room."""
        operands = self.operands | dict.fromkeys(launch.arguments)
        if self.launches and (len(operands) > MOST_PARAMETERS or (held and self.held + held > _MOST_HELD)):
            return False
        self.launches.append(launch)
        self.operands, self.held = operands, self.held + held
        return True


def _accesses(step: Launch | Product | HostCall | Loop) -> set[tuple[Buffer, str]]:
    """How a step uses each buffer. Lowering makes the pieces that are put into one buffer lie apart."""
    if isinstance(step, Product):
        return set(zip(step.buffers(), ("read", "read", "write")))
    if not isinstance(step, Launch):
        return {(buffer, "write") for buffer in step.buffers()}
    kernel, found = step.kernel, set()
    results = math.prod(kernel.sizes[: len(kernel.sizes) - kernel.reduced])
    for x in kernel.instructions:
        if x.op in ("load", "store", "check"):
            buffer = step.arguments[x.operand][0]
            piece = x.op == "store" and x.combine is None and results < buffer.size
            found.add((buffer, "read" if x.op == "load" else "piece" if piece else "write"))
    return found


def in_waves(work: Sequence[Launch | HostCall | Loop], arguments: list[Buffer], device: str) -> Plan:
    """A plan of waves, products, host calls and loops. Its arena is laid out last, so reuse holds no launch back."""
    parts: list[Launch | Product | HostCall | Loop] = []
    for step in work:
        parts += split(step) if isinstance(step, Launch) else [_loop(step, device) if isinstance(step, Loop) else step]
    given, accesses = set(arguments), {step: _accesses(step) for step in parts}
    for buffer in {buffer for step in parts for buffer in step.buffers()} - given:
        buffer.device = device  # A loop's body stays on one device, even where it calls code that would leave it.
    steps: list[Any] = []
    latest: dict[tuple[Buffer, str], int] = {}

    def ready(step: Any) -> int:
        return 1 + max((latest.get((b, x), -1) for b, kind in accesses[step] for x in _CONFLICTS[kind]), default=-1)

    def place(step: Any, earliest: int) -> None:
        if isinstance(step, Launch):
            held = sum(buffer.size for buffer, kind in accesses[step] if kind != "read" and buffer not in given)
            waves = (i for i in range(earliest, len(steps)) if isinstance(steps[i], Wave))
            position = next((i for i in waves if steps[i].accept(step, held)), len(steps))
            if position == len(steps):
                steps.append(Wave())
                steps[-1].accept(step, held)
        else:
            position = len(steps)
            steps.append(step)
        latest.update({access: max(position, latest.get(access, -1)) for access in accesses[step]})

    final = _final(accesses, given)
    for part in parts:
        if part not in final:
            place(part, max(ready(part), len(steps) - _LOOK_BACK))
    last = max([len(steps) - 1, *map(ready, final)])
    for part in reversed(final):
        place(part, last)
    return Plan(steps, arguments, fallible=False)


def _final(accesses: dict[Any, set[tuple[Buffer, str]]], given: set[Buffer]) -> dict[Launch, None]:
    """The launches that nothing waits for, last first. They can all go together: so it is with an optimizer's."""
    final: dict[Launch, None] = {}
    later: set[tuple[Buffer, str]] = set()
    room = _MOST_HELD_TO_THE_END
    for step, own in reversed(accesses.items()):
        if isinstance(step, Launch) and not any((b, x) in later for b, kind in own for x in _CONFLICTS[kind]):
            written = [buffer for buffer, kind in own if kind != "read"]
            excess = sum(b.size for b, _ in own if b not in given) - sum(buffer.size for buffer in written)
            if given.issuperset(written) and excess <= room:
                final[step], room = None, room - max(excess, 0)
        later |= own
    return final


def _loop(loop: Loop, device: str) -> Loop:
    """The loop with its body in waves. One more binding is the body's arena, which so lies within the outer one."""
    body = in_waves(loop.body.steps, loop.body.arguments, device)
    arena = Buffer(BYTE, body.arena_sizes.get(device, 0), device)
    return Loop(loop.step, body, loop.length, [*loop.bindings, (arena, 0, 0)])
