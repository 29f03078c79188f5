"""Where an operation ran, in the user's terms: module, composite and line."""

from __future__ import annotations

import inspect
import linecache
from typing import Any, NamedTuple

from tinygrad_de.engine.modes import Scope, Site


class Place(NamedTuple):
    """What a scope says. Inside a derivative rule it describes the forward operation.

    Attributes:
        modules: The modules that were running, outermost first.
        composite: The outermost call of a composite, if any.
        rule_of: The forward node whose derivative rule was running, if any.
    """

    modules: tuple[Any, ...]
    composite: Scope | None
    rule_of: Any

    def module_name(self, paths: dict[int, dict[int, str]] | None = None) -> str:
        """Such as "encoder.0 (Linear)", or "" outside modules. `paths` keeps the walks of earlier calls."""
        if not self.modules:
            return ""
        root, last, paths = self.modules[0], self.modules[-1], {} if paths is None else paths
        if id(root) not in paths:
            paths[id(root)] = {id(module): path for path, module in root.named_modules()}
        path = paths[id(root)].get(id(last))
        return f"{path} ({type(last).__name__})" if path else type(last).__name__

    def lines(self, site: Site | None) -> list[str]:
        """The place as lines of a message."""
        found = [f"as part of {self.composite[2]}"] if self.composite else []
        if self.modules:
            found.append(f"in module {self.module_name()}")
        if site is not None:
            found.append(f"at {site}")
            if source := linecache.getline(*site).strip():
                found.append(f"    {source}")
        return found


def place_of(scope: Scope | None) -> Place:
    modules: list[Any] = []
    composite = rule_of = None
    while scope is not None:
        outer, kind, subject = scope
        if kind == "backward":
            modules, composite, rule_of, outer = [], None, subject, subject.scope
        elif kind == "module":
            modules.append(subject)
        elif kind == "composite":
            composite = scope
        scope = outer
    return Place(tuple(reversed(modules)), composite, rule_of)


def definition_of(rule: Any) -> Site | None:
    """Where the user wrote a function, or the rule that a custom operation holds."""
    found = inspect.unwrap(rule)
    code = getattr(getattr(getattr(found, "owner", None), "rule", found), "__code__", None)
    return None if code is None else Site(code.co_filename, code.co_firstlineno)


def paragraph(head: str, lines: list[str]) -> str:
    return "\n  ".join([head, *lines])
