"""A traced function, as a list of steps."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tinygrad_de.engine.tracing import Symbol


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
