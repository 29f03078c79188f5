"""Writing a flat Python function. Of all that a user wrote, only attributes' plain names enter its text."""

import functools
import itertools
import keyword
from collections.abc import Callable
from types import CodeType
from typing import Any


class Miss(str):
    """What a generated function returns when a guard fails: the name of the thing that has changed."""


@functools.lru_cache(maxsize=16)
def _compiled(text: str, subjects: tuple[str, ...]) -> tuple[CodeType, list[Miss]]:
    """Other shapes give the same text, with other constants."""
    return compile(text, "<tinygrad_de.jit>", "exec"), list(map(Miss, subjects))


class Source:
    """The body of `run(args, kwargs, recording)`: guards first, then, after `end_guards`, the work."""

    def __init__(self) -> None:
        self._lines = ["def run(args, kwargs, recording):", " try:"]
        self._subjects = ["", "", ""]  # By line number.
        self._indent = "  "
        self._numbers = itertools.count()
        self._namespace: dict[str, Any] = {}
        self._constants: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        """An expression for an object, which the function keeps alive."""
        if value is None or type(value) is bool:
            return repr(value)
        if id(value) not in self._constants:
            self._constants[id(value)] = name = f"c{next(self._numbers)}"
            self._namespace[name] = value
        return self._constants[id(value)]

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def attribute(self, owner: str, name: str) -> str:
        """An expression for an attribute. A name that is more than a plain word goes in as a constant."""
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{owner}.{name}"
        return self.call(getattr, owner, self.constant(name))

    def memory(self, value: Any) -> str:
        """A variable that keeps its value from one call to the next."""
        name = f"m{next(self._numbers)}"
        self._namespace[name] = value
        self.add(f"global {name}")
        return name

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def add(self, statement: str, subject: str = "") -> None:
        """Add a line. Among the guards, an exception from it is a miss that names `subject`."""
        self._lines.append(self._indent + statement)
        self._subjects.append(subject)

    def let(self, expression: str, subject: str = "") -> str:
        """Evaluate an expression here, and return the variable that holds it."""
        name = self.variable()
        self.add(f"{name} = {expression}", subject)
        return name

    def miss_if(self, condition: str, subject: str, indent: str = "") -> None:
        self.add(f"{indent}if {condition}: return misses[{len(self._subjects)}]", subject)

    def end_guards(self) -> None:
        self._indent = " "
        self.add("except Exception as error: return misses[error.__traceback__.tb_lineno]")

    def build(self) -> Callable[..., Any]:
        code, self._namespace["misses"] = _compiled("\n".join(self._lines), tuple(self._subjects))
        exec(code, self._namespace)
        run: Callable[..., Any] = self._namespace.pop("run")  # Left there, it would be a reference cycle.
        run.__code__ = run.__code__.replace()  # The interpreter tunes code to one set of globals.
        return run
