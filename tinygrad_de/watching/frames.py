"""Following one Python frame, instruction by instruction, on a model of its stack.

The model holds the topmost values, as far as they are known. It runs just ahead of the interpreter, so it sees each
place before the real instruction can change it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_de.cpython import actions_of, is_immutable_class, starts_loop, variables_of
from tinygrad_de.engine.modes import MODE, using
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.watching import purity, sift
from tinygrad_de.watching.ledger import TENSOR, UNKNOWN, referent
from tinygrad_de.watching.places import Field, Item, Member, Query
from tinygrad_de.watching.purity import PACKAGE
from tinygrad_de.watching.values import ABSENT, built_in_base
from tinygrad_de.watching.watcher import Watcher

_NULL: Any = type("Null", (), {})()
"""The empty slot that the interpreter keeps beside a function that it is about to call."""
_NAME_ARITHMETIC = {"+": operator.add, "-": operator.sub, "%": operator.mod}
_READERS = {getattr: "read", hasattr: "read", setattr: "write", delattr: "write"}
_METHOD_READERS = {"__getattribute__": "read", "__setattr__": "write", "__delattr__": "write"}
_WORD_METHODS = ("lower", "upper", "strip", "replace", "removeprefix", "removesuffix")
_LOG_LEVELS = ("Logger.isEnabledFor", "Logger.getEffectiveLevel")
_VIEWS, _CONSUMERS = ("keys", "values", "items"), (all, any, enumerate, list, max, min, set, sorted, sum, tuple)
_OPENERS = ("__reduce_ex__", "__reduce__", "__getstate__", "__dir__", "dir")


def _value_of(variable: ContextVar[Any]) -> Any:
    return variable.get(ABSENT)


def _thread_of(_: Any) -> int:
    return threading.get_ident()


class Follower:
    """Its public methods are the actions of `cpython.actions_of`.

    Attributes:
        actions: By offset, the methods to call before each instruction, with their arguments.
        callee: The code that the last instruction calls directly, whose result will be the top of the stack.
    """

    __slots__ = ("actions", "callee", "frame", "is_own", "stack", "watcher")

    def __init__(self, watcher: Watcher, frame: FrameType, is_own: bool) -> None:
        self.watcher, self.frame, self.is_own = watcher, frame, is_own
        self.actions = _methods_for(frame.f_code)
        self.stack: list[Any] = []
        self.callee: CodeType | None = None

    def _pop(self) -> Any:
        return self.stack.pop() if self.stack else UNKNOWN

    def _pop_many(self, count: int) -> list[Any]:
        values = self.stack[-count:] if count else []
        del self.stack[len(self.stack) - len(values) :]
        return [UNKNOWN] * (count - len(values)) + values

    def push(self, value: Any) -> None:
        self.stack.append(UNKNOWN if value is ABSENT else value)

    def push_null(self, _: None) -> None:
        self.stack.append(_NULL)

    def drop(self, count: int) -> None:
        del self.stack[-count:]

    def copy(self, depth: int) -> None:
        self.push(self.stack[-depth] if depth <= len(self.stack) else UNKNOWN)

    def swap(self, depth: int) -> None:
        values = self._pop_many(depth)
        values[0], values[-1] = values[-1], values[0]
        self.stack += values

    def compute(self, count: int) -> None:
        self.push(self.watcher.used(*self._pop_many(count)))

    def iterate(self, _: None) -> None:
        self.push(self.watcher.look_through(self._pop()))

    def compare(self, _: None) -> None:
        for value in self.stack[-2:]:
            if type(value) is SimpleNamespace:  # It compares its attributes in C.
                self.watcher.open(value)
        self.compute(2)

    def use_all(self, _: None) -> None:
        self.watcher.used(*self.stack)
        self.stack.clear()

    def reflect(self, _: None) -> None:
        self.use_all(None)
        self.watcher.open(UNKNOWN)

    def join(self, count: int) -> None:
        """Names and keys are often put together from words and numbers. Knowing them keeps the guards few."""
        parts = self._pop_many(count)
        known = all(type(part) in (str, int) for part in parts)
        self.push("".join(map(str, parts)) if known else self.watcher.used(*parts))

    def operate(self, symbol: str) -> None:
        left, right = self._pop_many(2)
        if {type(left), type(right)} <= {str, int} and symbol in _NAME_ARITHMETIC:
            try:
                return self.push(_NAME_ARITHMETIC[symbol](left, right))
            except (TypeError, ValueError, ArithmeticError):  # The real instruction is about to say so.
                pass
        self.watcher.used(left, right)
        self.push(TENSOR if _is_tensor(left) or _is_tensor(right) else UNKNOWN)

    # Variables

    def load_local(self, name: str) -> None:
        self.stack.append(variables_of(self.frame).get(name, UNKNOWN))

    def _cells(self, name: str) -> tuple[Any, list[Any]]:
        value = variables_of(self.frame).get(name, ABSENT)
        is_free = name in self.frame.f_code.co_freevars and name != "__class__"
        return value, self.watcher.cells_named(name, value) if is_free else []

    def load_cell(self, name: str) -> None:
        value, cells = self._cells(name)
        for cell in cells:
            self.watcher.read(Field, cell, "cell_contents")
        self.push(value)

    def store_cell(self, name: str) -> None:
        self.drop(1)
        for cell in self._cells(name)[1]:
            self.watcher.write(Field, cell, "cell_contents")

    def _globals(self) -> dict[str, Any]:
        table: dict[str, Any] = self.frame.f_globals
        if not self.is_own:
            self.watcher.root(table, "")
        return table

    def load_global(self, name: str) -> None:
        value = self.watcher.read(Item, self._globals(), name)
        self.push(self.frame.f_builtins.get(name, UNKNOWN) if value is ABSENT else value)

    def store_global(self, name: str) -> None:
        self.watcher.use(self._pop())
        self.delete_global(name)

    def delete_global(self, name: str) -> None:
        self.watcher.write(Item, self._globals(), name)

    def load_name(self, name: str) -> None:
        variables = self.frame.f_locals
        if variables is self.frame.f_globals or name not in variables:
            self.load_global(name)
        else:
            self.push(self.watcher.read(Item, variables, name) if type(variables) is dict else variables[name])

    def store_name(self, name: str) -> None:
        if self.frame.f_locals is self.frame.f_globals:
            self.delete_global(name)
        self.watcher.use(self._pop())

    def import_module(self, name: str) -> None:
        level, names = self._pop_many(2)
        try:
            with using(trace=None):
                self.push(__import__(name, self.frame.f_globals, None, names, level))
        except ImportError:
            self.push(UNKNOWN)

    # Attributes and items

    def load_attribute(self, name: str) -> None:
        owner = self._pop()
        if self.is_own and issubclass(type(owner), Tensor):
            return self.push(TENSOR)
        if self.is_own and type(owner) is ModuleType and not owner.__name__.startswith(PACKAGE):
            return self.push(getattr(owner, name, UNKNOWN))
        member = Member.get(type(owner), name)
        value = self.watcher.attribute(owner, name)
        if type(member) is property and purity.is_watched(member.fget):
            self.callee = member.fget.__code__  # type: ignore[union-attr]
        self.push(value)

    def store_attribute(self, name: str) -> None:
        self.delete_attribute(name)
        self.watcher.use(self._pop())

    def delete_attribute(self, name: str) -> None:
        self.watcher.store_attribute(self._pop(), name)

    def load_item(self, _: None) -> None:
        watcher, (container, key) = self.watcher, self._pop_many(2)
        plain = watcher.item_key(container, key, "__getitem__")
        value = ABSENT if plain is UNKNOWN else watcher.read(Item, container, plain)
        if value is not ABSENT or (plain is not UNKNOWN and type(container) is dict):
            return self.push(value)
        method = Member.get(type(container), "__getitem__")
        if purity.is_watched(method):
            watcher.know_class(type(container))
            return self._call_directly(method, [container, key])
        watcher.used(container, key)
        self.push(TENSOR if _is_tensor(container) else UNKNOWN)

    def store_item(self, _: None) -> None:
        self.delete_item(None, "__setitem__")
        self.watcher.use(self._pop())

    def delete_item(self, _: None, method: str = "__delitem__") -> None:
        container, key = self._pop_many(2)
        plain = self.watcher.item_key(container, key, method)
        if plain is UNKNOWN or (method == "__delitem__" and not issubclass(type(container), dict)):
            self.watcher.used(container, key)
        else:
            self.watcher.write(Item, container, plain)

    # Calls

    def call_super(self, _: None) -> None:
        function, kind, owner = self._pop_many(3)
        self.push(self._super([kind, owner]) if function is super else self.watcher.used(function, kind, owner))

    def _super(self, arguments: list[Any]) -> Any:
        if not arguments:
            variables, code = variables_of(self.frame), self.frame.f_code
            arguments = [variables.get("__class__"), variables.get(code.co_varnames[0]) if code.co_argcount else None]
        try:
            return super(*arguments)
        except TypeError:
            return self.watcher.used(*arguments)

    def call(self, count: int) -> None:
        watcher = self.watcher
        function, *arguments = [value for value in self._pop_many(count + 2) if value is not _NULL]
        if function is TENSOR or purity.is_array_function(function):
            watcher.used(*arguments)
            return self.stack.append(TENSOR)
        if type(function) is MethodType:
            owner = watcher.read(Field, function, "__self__")
            if type(function.__func__) is not FunctionType:
                watcher.use(function)
                return self.push(watcher.used(*arguments))
            function, arguments = watcher.read(Field, function, "__func__"), [owner, *arguments]
        elif type(function) is not FunctionType and purity.is_watched(Member.get(type(function), "__call__")):
            function, arguments = watcher.member(type(function), "__call__"), [function, *arguments]
        if purity.is_watched(function):
            return self._call_directly(function, arguments)
        result = self._call_known(function, arguments)
        if result is _NULL:
            if issubclass(type(function), type) and _is_made_in_c(function):
                watcher.check_pure(function, is_seeded=_is_seeded(arguments))
            result = watcher.used(function, *arguments)
        self.push(result)

    def _call_directly(self, function: FunctionType, arguments: list[Any]) -> None:
        """The arguments become the variables of a frame that is followed too, so they are not used here."""
        code = function.__code__
        is_followed = self.watcher.follows_own_code or purity.trust_in(function.__globals__) is not purity.Trust.OWN
        if not (is_followed and purity.names_its_arguments(function)):
            self.watcher.used(*arguments)
        self.callee = None if code.co_flags & inspect.CO_GENERATOR else code
        self.push(UNKNOWN)

    def _call_known(self, function: Any, arguments: list[Any]) -> Any:
        """The result of a function that cannot be watched, if less than all of its arguments matters. Else _NULL."""
        watcher, owner = self.watcher, purity.bound_object(function)
        name = getattr(function, "__name__", None) if is_immutable_class(type(function)) else None
        if owner is not None and not issubclass(type(owner), type):
            arguments = [owner, *arguments]
            if id(function) in watcher.found:  # Kept as `get = settings.get`, it may be the only way to its object.
                watcher.read(Field, function, "__self__")
        first, second = [*arguments, UNKNOWN, UNKNOWN][:2]
        if name in _METHOD_READERS or any(function is reader for reader in _READERS):
            watcher.used(*arguments[2:])
            found = self._by_name(first, second, _METHOD_READERS.get(name) or _READERS[function])  # type: ignore[arg-type]
            return UNKNOWN if function is hasattr else found
        if owner is None and id(first) in watcher.found and hasattr(type(function), "__objclass__"):
            watcher.check_pure(function, first)
        if function is super:
            return self._super(arguments)
        if function is type and len(arguments) == 1:
            return UNKNOWN if first is UNKNOWN or first is TENSOR else type(first)
        if function is isinstance or function is id or function is callable:
            return watcher.used(second) if type(second) is tuple else UNKNOWN
        if function is print:
            watcher.check_pure(function)
            return None
        if function is len and type(first) in (list, dict, tuple, set, np.ndarray):
            return watcher.length(first)
        if len(arguments) == 1 and (name in _VIEWS if type(owner) is dict else any(function is f for f in _CONSUMERS)):
            return watcher.look_through(first)
        if function is str and len(arguments) == 1 and type(first) is int:
            return str(first)
        if type(owner) is str and {str, int}.issuperset(map(type, arguments)) and name in _WORD_METHODS:
            with contextlib.suppress(TypeError):
                return function(*arguments[1:])
        if function is globals:
            return self._globals()
        if function is vars and arguments:
            return watcher.attribute(first, "__dict__")
        if function is locals or function is vars:
            return watcher.used(*variables_of(self.frame).values())
        if type(function) is FunctionType and function.__qualname__ in _LOG_LEVELS:
            watcher.read(Query, first, type(first).getEffectiveLevel)
        if function is threading.get_ident:
            watcher.root(function, "the running thread")
            return watcher.read(Query, function, _thread_of)
        if function is sift:
            watcher.sift(first, second)
            return UNKNOWN if first is UNKNOWN else sift(first, second)
        if name == "get" and built_in_base(first) and (key := watcher.item_key(first, second, name)) is not UNKNOWN:
            value = watcher.read(Item, first, key)
            return [*arguments, None][2] if value is ABSENT else value
        if first is MODE:
            return MODE.get()
        if type(first) is ContextVar and name in ("get", "set", "reset"):
            watcher.root(first, first.name)
            watcher.used(watcher.read(Query, first, _value_of), *arguments[1:])
            return UNKNOWN
        if type(function) is weakref.ref:
            return watcher.read(Query, function, referent)
        if name in _OPENERS:
            watcher.open(first)
        if function is operator.attrgetter or function is operator.methodcaller:
            watcher.reads_later(arguments)
        if (
            _is_seeded(arguments)
            and owner is None
            and purity.impurity(function)
            and not purity.impurity(function, True)
        ):
            return watcher.used(*arguments)
        return _NULL

    def _by_name(self, owner: Any, name: Any, action: str) -> Any:
        if type(name) is not str:
            self.watcher.open(owner)
            self.watcher.open(owner if owner is UNKNOWN else type(owner))
        elif action == "write":
            self.watcher.store_attribute(owner, name)
        elif owner is UNKNOWN:
            self.watcher.any_attribute(name, "probe")
        else:
            return self.watcher.attribute(owner, name)
        return UNKNOWN


@functools.lru_cache(maxsize=4096)
def _methods_for(code: CodeType) -> dict[int, list[tuple[Callable[[Follower, Any], None], Any]]]:
    methods = {at: [(getattr(Follower, name), x) for name, x in actions] for at, actions in actions_of(code).items()}
    return methods | {at: [(Follower.iterate, None)] for at in methods if starts_loop(code, at)}


def _is_tensor(value: Any) -> bool:
    return value is TENSOR or issubclass(type(value), Tensor)


def _is_seeded(arguments: list[Any]) -> bool:
    return bool(arguments) and arguments[0] is not None


def _is_made_in_c(kind: type) -> bool:
    """Whether a class, or the generator that it derives from, is written in C."""
    return is_immutable_class(kind) or "random" in str(kind.__module__).split(".")
