"""Each thing has one spelling, so PyTorch's others raise an error that gives it.

`add_hints` does this for a whole namespace. A correct call pays for one `try`, and only in functions that PyTorch's
callers could get wrong. Everything else happens after the call has failed.
"""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tinygrad_de.arrays.pytorch_names import (
    ADVICE,
    CALL_ADVICE,
    DROPPED_KEYWORDS,
    IN_PLACE,
    RENAMED_KEYWORDS,
    REPLACEMENTS,
    TAKE_INPLACE,
)

_PACKAGE = "tinygrad_de"
_OWNERS = {"Tensor": "x", "Module": "model"}
"""What the tables call an instance of each class."""
_COUNTERPARTS = {"x": "torch", "torch": "x"}
_TELLING_PARAMETERS = {"axis", "axes", "axis1", "start_axis", "in_axes", "k", "loc", "retain_graph"}
"""A function with one of these has other keywords in PyTorch, as has an array function with `**options`."""


def _name_in(code: str) -> str:
    """The dotted name that a row's code starts with."""
    return code.partition("(")[0]


_ROWS: dict[str, list[tuple[str, str]]] = {}
for _theirs, _ours in REPLACEMENTS.items():
    _ROWS.setdefault(_name_in(_theirs), []).append((_theirs, _ours))
_IN_PLACE_NAMES = {f"{name}_" for name in IN_PLACE}
_ADVICE = {name: advice for names, advice in ADVICE.items() for name in names.split()}


def _rows(owner: str, name: str) -> list[tuple[str, str]]:
    return _ROWS.get(f"{owner}.{name}", []) + _ROWS.get(f"{_COUNTERPARTS.get(owner)}.{name}", [])


def _worded(rows: list[tuple[str, str]]) -> str:
    return ", and ".join(re.sub(r"  # (.*)", r" (\1)", ours) + f" for PyTorch's {theirs}" for theirs, ours in rows)


def in_place_rows(name: str) -> list[tuple[str, str]]:
    """PyTorch's `x.name_(...)`, with an expression for the values that it writes."""
    rows = [row for row in _rows("x", name) if row[0].startswith("x.")] or [(f"x.{name}()", f"x.{name}()")]
    return [(theirs.replace("(", "_(", 1), ours) for theirs, ours in rows]


def replacement(owner: str, name: str) -> str | None:
    """What to use in place of an attribute, such as "view" of "x"."""
    if f"{owner}.{name}" in _ADVICE:
        return _ADVICE[f"{owner}.{name}"]
    if owner != "x" or name not in _IN_PLACE_NAMES:
        return _worded(_rows(owner, name)) or None
    rows = in_place_rows(name[:-1])
    assigned = _worded([(theirs, f"x.assign({ours})") for theirs, ours in rows])
    return f"{assigned}. No gradient flows through assign: inside a graph write x[...] = {rows[0][1]}"


class Missing(NamedTuple):
    """An attribute that raises. A `__getattr__` would do, but it slows down every other attribute of its class."""

    message: str

    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError(self.message)


class Size(int):
    """The number of a tensor's elements. It explains itself when it is called, as PyTorch's `size` is."""

    __slots__ = ()

    def __call__(self, dim: int | None = None) -> NoReturn:
        fix = "x.shape for PyTorch's x.size()" if dim is None else f"x.shape[{dim}] for PyTorch's x.size({dim})"
        raise TypeError(f"x.size is the number of elements, as in NumPy. Use {fix}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """NumPy would take a subclass of int as an int64, and widen a float32 array that it meets."""
        return getattr(ufunc, method)(*[int(x) if type(x) is Size else x for x in inputs], **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _fits(code: str, count: int, unknown: list[str]) -> bool:
    """Whether a call with `count` positional arguments and these unknown keywords has the form of PyTorch's code."""
    call = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    own = [node for node in call if ast.unparse(node.func) == _name_in(code)]
    if not own or unknown:
        return any(keyword.arg in unknown for node in own for keyword in node.keywords)
    return not own[0].keywords and len(own[0].args) + code.startswith("x.") == count


def _keyword_fixes(unknown: Mapping[str, Any], parameters: list[str]) -> Iterator[str]:
    for keyword, value in unknown.items():
        shown = repr(value) if isinstance(value, int | float | str | tuple | list | None) else "..."
        ours = next((name for name in RENAMED_KEYWORDS.get(keyword, ()) if name in parameters), None)
        if ours is not None:
            yield f"Write {ours}={int(value) if keyword == 'unbiased' else shown} in place of {keyword}={shown}"
        elif keyword in DROPPED_KEYWORDS:
            yield f"Leave out {keyword}=, {DROPPED_KEYWORDS[keyword]}"
        elif keyword in ("input", "other", "tensor"):
            yield f"Pass {keyword} by position"


def _fixes(
    function: Callable[..., Any], owner: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
) -> list[str]:
    """What to change in a call that failed, if it looks like one of PyTorch's."""
    if function.__name__ == "__init__":  # Layers may share a constructor, and each declare its own signature.
        function = next(kind for kind in type(args[0]).__mro__ if kind.__module__.startswith(_PACKAGE))
        name, args = function.__name__, args[1:]
    parameters = inspect.signature(function).parameters
    unknown = {key: value for key, value in kwargs.items() if key not in parameters}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):  # It may take them after all.
        unknown = {key: value for key, value in unknown.items() if key in RENAMED_KEYWORDS or key in str(error)}
    fixes = list(_keyword_fixes(unknown, list(parameters)))
    rows = [row for row in _rows(owner, name) if _fits(row[0], len(args), list(unknown))]
    if rows and (isinstance(error, TypeError) or name == "repeat"):  # Ours takes PyTorch's second count as an axis.
        fixes.append(f"Use {_worded(rows)}")
    if args and type(args[-1]) is bool and isinstance(error, TypeError) and not unknown:
        if "keepdims" in parameters and "ddof" not in parameters:
            fixes.append(f"Write keepdims={args[-1]} in place of the last argument")
        elif _takes_inplace(name):
            fixes.append("Leave out the last argument, PyTorch's inplace, and use the result")
    if f"{owner}.{name}" in CALL_ADVICE and isinstance(error, TypeError):
        fixes.append(f"Use {CALL_ADVICE[f'{owner}.{name}']}")
    return fixes


def _takes_inplace(name: str) -> bool:
    return name.lower().replace("leakyrelu", "leaky_relu") in TAKE_INPLACE


def hinted(function: Any, owner: str, name: str) -> Any:
    """The function, with the fix added to its error when it is called as PyTorch's `owner.name` is."""

    @functools.wraps(function)
    def with_hints(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (TypeError, np.exceptions.AxisError) as error:
            fixes = [fix for fix in _fixes(function, owner, name, args, kwargs, error) if fix not in str(error)]
            if not fixes:
                raise
            raise type(error)(". ".join([str(error).rstrip("."), *fixes])) from None

    return with_hints


def _invites_mistakes(function: object, owner: str, name: str) -> bool:
    if not isinstance(function, FunctionType) or function.__code__.co_name == "with_hints":
        return False
    if f"{owner}.{name}" in _ROWS or f"{owner}.{name}" in CALL_ADVICE or (owner == "F" and name in TAKE_INPLACE):
        return True
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    if name == "__init__" or (owner == "torch" and code.co_flags & inspect.CO_VARKEYWORDS):
        return True
    return not _TELLING_PARAMETERS.isdisjoint(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _add_to_class(kind: type, prefix: str) -> None:
    for base in kind.__mro__:
        if not base.__module__.startswith(_PACKAGE):
            continue
        owner = _OWNERS.get(base.__name__, prefix)
        for name, member in list(vars(base).items()):
            public = name == "__init__" or (base.__name__ in _OWNERS and not name.startswith("_"))
            if public and _invites_mistakes(member, owner, name):
                setattr(base, name, hinted(member, owner, name))
    if kind.__name__ in _OWNERS:
        owner = _OWNERS[kind.__name__]
        for name in _known_names(owner):
            if not any(name in vars(base) for base in kind.__mro__):
                advice = replacement(owner, name)
                setattr(kind, name, Missing(f"a {kind.__name__} has no attribute {name!r}. Use {advice}"))


def _known_names(owner: str) -> set[str]:
    names = {name.split(".")[1] for name in (*_ROWS, *_ADVICE) if name.startswith(f"{owner}.")}
    if owner == "x":
        names |= {name.removeprefix("torch.") for name in _ROWS if re.fullmatch(r"torch\.[a-z]\w+", name)}
        names |= _IN_PLACE_NAMES
    return names


def _add_to_member(namespace: dict[str, Any], prefix: str, name: str) -> None:
    member = namespace[name]
    if isinstance(member, type):
        _add_to_class(member, prefix)
    elif _invites_mistakes(member, prefix, name):
        wrapper = hinted(member, prefix, member.__name__)
        namespace.update({alias: wrapper for alias, other in namespace.items() if other is member})
        # Pickle finds a function by its module and name, and must find this one.
        if prefix != "F" or member.__module__.startswith(namespace["__name__"]):
            setattr(sys.modules[member.__module__], member.__name__, wrapper)
        else:  # `F.relu` is also an array function, which need not pay for the keyword that only `F` has.
            wrapper.__module__ = namespace["__name__"]


def add_hints(namespace: dict[str, Any], prefix: str) -> None:
    """Give a module's functions, classes and missing names their hints. The tables call the module `prefix`."""
    for name in [name for name in namespace if not name.startswith("_") and name in namespace.get("__all__", [name])]:
        _add_to_member(namespace, prefix, name)
    load = namespace.get("__getattr__")

    def find(name: str) -> Any:
        message = f"module {namespace['__name__']!r} has no attribute {name!r}"
        if load is not None:
            try:
                namespace[name] = found = load(name)
            except AttributeError as error:
                if not str(error).startswith(message):
                    raise
            else:
                if not isinstance(found, ModuleType):
                    _add_to_member(namespace, prefix, name)
                elif name in ("linalg", "special"):
                    add_hints(vars(found), f"{prefix}.{name}")
                return namespace[name]
        advice = replacement(prefix, name)
        raise AttributeError(f"{message}. Use {advice}" if advice else message)

    namespace["__getattr__"] = find
