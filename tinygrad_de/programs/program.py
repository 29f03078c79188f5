"""A traced function, as a list of steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops import PRIMITIVES


@dataclass(eq=False)
class Program:
    """A pure function from `inputs` to `outputs`. `steps` are the symbols in between, in the order they were made."""

    inputs: list[Symbol]
    steps: list[Symbol]
    outputs: list[Symbol]

    @staticmethod
    def between(inputs: Iterable[Symbol], outputs: Iterable[Symbol], keep: Iterable[Symbol] = ()) -> Program:
        """The steps that compute `outputs` and `keep` from `inputs`, which may be any symbols of one trace."""
        inputs, outputs = list(inputs), list(outputs)
        given = set(inputs)
        steps: set[Symbol] = set()
        waiting = [*outputs, *keep]
        while waiting:
            symbol = waiting.pop()
            if symbol not in steps and symbol not in given:
                steps.add(symbol)
                waiting.extend(symbol.inputs)
        return Program(inputs, sorted(steps, key=lambda symbol: symbol.order), outputs)

    def all_steps(self) -> Iterator[Symbol]:
        """The steps, and those of the programs that they hold."""
        for step in self.steps:
            yield step
            for value in step.attributes.values():
                if type(value) is Program:
                    yield from value.all_steps()

    def foreign_steps(self) -> list[Symbol]:
        """Those of `all_steps` that hold a function which no built-in primitive has: a kernel, or a derivative rule."""
        holders = [step for step in self.all_steps() if step.op.family in ("attach", "host")]
        return [step for step in holders if PRIMITIVES.get(step.op.name) is not step.op]

    def fingerprint(self, describe: Callable[[Any], Any] | None = None) -> Hashable:
        """Equal for programs that come from the same lines, and compute the same values and gradients the same way.

        `describe` gives what to compare of a primitive or an attribute, in place of the thing itself.
        """
        number = {symbol: position for position, symbol in enumerate(self.inputs + self.steps)}.get
        parts: list[Hashable] = [(x.shape, x.dtype, x.device) for x in self.inputs]
        for step in self.steps:
            parts += describe(step.op) if describe else step.op, step.recorded, step.site, *map(number, step.inputs)
            for name, value in step.attributes.items():
                if type(value) is Program:
                    parts += name, value.fingerprint(describe)
                else:
                    parts += name, describe(value) if describe else value
        return tuple(parts), tuple(map(number, self.outputs))

    def forget_origins(self) -> None:
        """Drop the scopes and the traces' cells. They refer to modules, which a cached program must not keep alive."""
        for symbol in self.inputs + self.steps:
            symbol.scope = None
            for value in symbol.attributes.values():
                if type(value) is Program:
                    value.forget_origins()
        for trace in {symbol.trace for symbol in self.inputs + self.steps}:
            trace.forget()

    def __str__(self) -> str:
        names = {symbol: f"v{number}" for number, symbol in enumerate(self.inputs + self.steps)}
        lines = []
        for symbol, name in names.items():
            arguments = [names[x] for x in symbol.inputs if x in names]
            arguments += [f"{key}={value!r}" for key, value in symbol.attributes.items()]
            lines.append(f"{name}: {symbol.dtype}{list(symbol.shape)} = {symbol.op}({', '.join(arguments)})")
        return "\n".join([*lines, f"return {', '.join(names[symbol] for symbol in self.outputs)}"])

    def __repr__(self) -> str:
        return f"<program of {len(self.steps)} steps>"
