"""All that depends on how CPython works inside: reference counts, frames and bytecode.

Each has a self-test: counts on import, bytecode in `watching.session.can_watch`, and the layout of objects before the
first compilation. Where one fails, arrays are copied before each write, or code runs on NumPy.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import dis
import functools
import gc
import itertools
import opcode
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeAlias, TypeVar

import numpy as np

R = TypeVar("R")
_value_of = operator.attrgetter("_value")


class _Cell:
    __slots__ = ("_value",)
    _value: object


def _count_references(cell: Any) -> int:
    # The value is never put in a variable: a debugger that reads `f_locals` would then hold it once more.
    return sys.getrefcount(cell._value)


def _count_of_unshared() -> int:
    """The count of a value that only its cell holds. If counts cannot be trusted, one that no value has."""
    cell = _Cell()
    cell._value = []
    alone = _count_references(cell)
    (mapped,) = map(sys.getrefcount, map(_value_of, [cell]))
    holders: list[object] = [cell._value]
    return alone if mapped == alone == _count_references(cell) - len(holders) else -sys.maxsize


UNSHARED = _count_of_unshared()
count_references = sys.getrefcount
"""Of `cell._value`, it gives `UNSHARED + 1` if only one variable holds it too, or more under a debugger."""


def extra_references(cell: Any) -> int:
    """How many references to `cell._value` there are besides the cell's own."""
    return _count_references(cell) - UNSHARED


def sharing_values(cells: Iterable[Any]) -> list[int]:
    """The positions of the cells that have `extra_references`. For many cells it is several times as quick."""
    counts = map(sys.getrefcount, map(_value_of, cells))
    return list(itertools.compress(itertools.count(), map(UNSHARED.__ne__, counts)))


_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> Any:
    """A reentrant lock that is free in a forked child, where the thread that held it does not exist."""
    _LOCKS.add(lock := threading.RLock())
    return lock


def _free_locks() -> None:
    for lock in _LOCKS:
        lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)


def holders_of(objects: Iterable[Any]) -> list[Any]:
    """All objects that refer to one of these. It searches the whole heap."""
    if not gc.get_freeze_count():
        return gc.get_referrers(*objects)
    # The collector passes over what `gc.freeze` has set aside, so that must be reached from the rest.
    wanted, seen, waiting, holders = set(map(id, objects)), dict[int, Any](), gc.get_objects(), []
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            parts = gc.get_referents(value)
            if not wanted.isdisjoint(map(id, parts)):
                holders.append(value)
            waiting += filter(gc.is_tracked, parts)
    return holders


def reachable(objects: Iterable[Any], stop: Callable[[Any], bool]) -> Iterator[Any]:
    """The objects and all that they hold, but for classes, modules and globals, and for what a `stop` object holds."""
    seen, waiting = set(), list(objects)
    while waiting:
        value = waiting.pop()
        if id(value) in seen or issubclass(type(value), type | ModuleType):
            continue
        seen.add(id(value))
        yield value
        if type(value) is FunctionType and not stop(value):
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif not stop(value):
            waiting += gc.get_referents(value)


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """For a block that makes many objects which live until its end. Searching them for cycles would be in vain."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def cached_results(function: Any) -> list[Any]:
    """What a function under `functools.cache` or `lru_cache` may return without running. Some keys come along."""
    held = [x for x in gc.get_referents(function) if x is not vars(function) and x is not function.__wrapped__]
    if function.cache_parameters()["maxsize"] is None:
        return [result for table in held if type(table) is dict for result in table.values()]
    return held[1 : 1 + 3 * function.cache_info().currsize][1::3]  # After its type: each entry's key, result and type.


class Uninterrupted:
    """`native[arrays]` is `call(arrays)`. Ctrl-C arrives after a call but not after a subscript, so this way the
    stores that follow native code cannot be skipped."""

    __slots__ = ("__getitem__",)
    __getitem__: Callable[[Any], int]


def native_layout() -> dict[str, int]:
    """Where a tuple's `items` and an array's `data` pointer lie, and some C functions' addresses."""
    names = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_AsVoidPtr", "PyLong_FromLongLong")
    addresses = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names}
    return {"items": tuple.__basicsize__, "data": object.__basicsize__, **addresses}


def knows_native_layout() -> bool:
    layout, array = native_layout(), np.zeros(1)
    holder = (array,)
    first, data = (
        ctypes.c_size_t.from_address(x).value for x in (id(holder) + layout["items"], id(array) + layout["data"])
    )
    return (first, data) == (id(array), array.ctypes.data)


def built_in_functions(address: int) -> Callable[[Any], Any]:
    """Given `self`, the result makes a function of one argument from native code. It is quicker than ctypes."""
    name, takes_one_argument = ctypes.create_string_buffer(b"native"), 8
    definition = (ctypes.c_size_t * 4)(ctypes.addressof(name), address, takes_one_argument, 0)  # A PyMethodDef.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, definition)))  # Functions read it even as the interpreter exits.
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda self: new_function(definition, self, None)


def is_immutable_class(kind: type) -> bool:
    """Whether a class is written in C, so that its attributes cannot change."""
    is_heap_type, is_immutable = kind.__flags__ & 1 << 9, kind.__flags__ & 1 << 8
    return bool(is_immutable or not is_heap_type)


def variables_of(frame: FrameType) -> Any:
    """A frame's variables, for a trace function."""
    variables = frame.f_locals
    if sys.version_info < (3, 13) and frame.f_code.co_freevars:
        # Or they would be written back when the trace function returns, undoing other threads' changes to closures.
        _locals_to_fast()(frame, 0)
    return variables


@functools.cache
def _locals_to_fast() -> Callable[[FrameType, int], None]:
    return ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(("PyFrame_LocalsToFast", ctypes.pythonapi))


def stop_reporting(frame: FrameType | None, *, callers_too: bool = False) -> None:
    """Python 3.12 crashes if a frame asks for instructions with no trace function while another thread has one."""
    while frame is not None:
        frame.f_trace_opcodes = False
        frame = frame.f_back if callers_too else None


@contextlib.contextmanager
def tracing_frames(function: Callable[..., Any] | None) -> Iterator[None]:
    """Make `function` this thread's trace function for a block."""
    previous, frame = sys.gettrace(), sys._getframe()
    sys.settrace(function)
    # Python 3.12 reports no instructions unless some frame has asked before the trace function was set.
    frame.f_trace_opcodes = True
    frame.f_trace_opcodes = False
    del frame
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


@contextlib.contextmanager
def signal_handlers_in(surrounding: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """For a block, wrap each signal handler that is written in Python. Those run in the midst of the main thread."""
    in_main = threading.current_thread() is threading.main_thread()
    handlers = map(_signal.getsignal, range(1, _signal.NSIG if in_main else 0))  # `signal`'s takes 30 times as long.
    wrapped = {
        number: (handler, surrounding(handler))
        for number, handler in enumerate(handlers, 1)
        if callable(handler) and handler is not _signal.default_int_handler
    }
    try:
        for number, (_, wrapper) in wrapped.items():
            _signal.signal(number, wrapper)
        yield
    finally:
        for number, (handler, wrapper) in wrapped.items():
            if _signal.getsignal(number) is wrapper:
                _signal.signal(number, handler)


class Pausable:
    """Base of the objects whose trace functions `paused` may switch off."""


_PAUSED: ContextVar[Any] = ContextVar("paused", default=None)


def paused(function: Callable[..., R], *args: Any) -> R:
    """Call a function at full speed, where only `resumed` code needs watching. From Python 3.12 that saves nothing."""
    active = sys.gettrace()
    if sys.version_info >= (3, 12) or not isinstance(getattr(active, "__self__", None), Pausable):
        return function(*args)
    token = _PAUSED.set(active)
    sys.settrace(None)
    try:
        return function(*args)
    finally:
        sys.settrace(active)
        _PAUSED.reset(token)


def resumed(function: Callable[..., R], *args: Any) -> R:
    """Call users' code from inside `paused`."""
    waiting = _PAUSED.get()
    if waiting is None:
        return function(*args)
    previous, token = sys.gettrace(), _PAUSED.set(None)
    sys.settrace(waiting)
    try:
        return function(*args)
    finally:
        sys.settrace(previous)
        _PAUSED.reset(token)


Action: TypeAlias = tuple[str, Any]
"""The name of a method of `watching.frames.Follower`, and its argument."""

_NO_EFFECT = {
    "CACHE", "COPY_FREE_VARS", "DELETE_FAST", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_FORWARD",
    "KW_NAMES", "MAKE_CELL", "NOP", "NOT_TAKEN", "PRECALL", "RESUME", "RETURN_CONST",
}  # fmt: skip
_WITH_NAME = {
    "LOAD_DEREF": "load_cell", "LOAD_NAME": "load_name", "LOAD_CONST": "push", "LOAD_SMALL_INT": "push",
    "STORE_ATTR": "store_attribute", "DELETE_ATTR": "delete_attribute", "STORE_GLOBAL": "store_global",
    "DELETE_GLOBAL": "delete_global", "STORE_DEREF": "store_cell", "STORE_NAME": "store_name", "COPY": "copy",
    "SWAP": "swap", "BINARY_SUBSCR": "load_item", "STORE_SUBSCR": "store_item", "DELETE_SUBSCR": "delete_item",
    "IMPORT_NAME": "import_module", "BUILD_STRING": "join", "PUSH_NULL": "push_null", "MATCH_CLASS": "reflect",
    "LOAD_CLASSDEREF": "load_cell", "COMPARE_OP": "compare",
}  # fmt: skip
_WITH_ONE_RESULT = (
    "BINARY_SLICE", "BUILD_", "CALL_INTRINSIC_1", "CONTAINS_OP", "CONVERT_VALUE", "FORMAT_", "GET_ITER",
    "LIST_TO_TUPLE", "LOAD_CLOSURE", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "TO_BOOL", "UNARY_",
)  # fmt: skip


def actions_of(code: CodeType) -> dict[int, list[Action]]:
    """By offset, what each instruction does to the stack. Those that are not known here count as using all of it."""
    actions, start = {}, None
    for instruction in dis.get_instructions(code):
        start = instruction.offset if start is None else start  # A long instruction is reported at its first prefix.
        if instruction.opname != "EXTENDED_ARG":
            actions[start], start = _actions(instruction, code.co_cellvars + code.co_freevars), None
    return actions


def starts_loop(code: CodeType, offset: int) -> bool:
    """Whether an instruction only makes an iterator over the top of the stack."""
    return dis.opname[code.co_code[offset]] == "GET_ITER"


@functools.lru_cache(maxsize=4096)
def has_try(code: CodeType) -> bool:
    """Whether code has an `except` or a `finally`. The handler of a `with` block is neither."""
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    return names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")


def _actions(instruction: dis.Instruction, cells: tuple[str, ...]) -> list[Action]:
    name, value, number = instruction.opname, instruction.argval, instruction.arg or 0
    null: list[Action] = [("push_null", None)]
    if name in _NO_EFFECT:
        return []
    if name in _WITH_NAME:
        return [(_WITH_NAME[name], value)]
    if name.startswith(("LOAD_FAST", "STORE_FAST")):  # From Python 3.13, one instruction may do two of these.
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
        variables = value if type(value) is tuple else (value,)
        loads = [("compute", 0) if x in cells else ("load_local", x) for x in variables]
        return [load if verb == "LOAD" else ("drop", 1) for verb, load in zip(verbs, loads)]
    if name == "LOAD_GLOBAL":
        actions = [("load_global", value), *(null if number & 1 else [])]
        return actions if sys.version_info >= (3, 13) else actions[::-1]  # The empty slot has changed sides.
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        for_call = dis.stack_effect(instruction.opcode, number) == 1
        return [("load_attribute", value), *(null if for_call else [])]
    if name == "LOAD_SUPER_ATTR":
        return [("call_super", None), ("load_attribute", value), *(null if number & 1 else [])]
    if name == "LOAD_COMMON_CONSTANT":
        return [("push", getattr(opcode, "_common_constants")[number])]  # noqa: B009 (older Pythons lack it)
    if name == "IMPORT_FROM":
        return [("copy", 1), ("load_attribute", value)]
    if name in ("CALL", "CALL_KW"):
        return [("drop", 1), ("call", number)] if name == "CALL_KW" else [("call", number)]
    if name == "BINARY_OP":
        return [("load_item", None) if instruction.argrepr == "[]" else ("operate", instruction.argrepr)]
    if name == "FORMAT_SIMPLE" or (name == "FORMAT_VALUE" and not number):
        return [("join", 1)]
    if name in ("POP_TOP", "RETURN_VALUE") or (name.startswith("POP_JUMP") and name.endswith("NONE")):
        return [("drop", 1)]
    if name == "IS_OP":
        return [("drop", 2), ("compute", 0)]
    if name.startswith(("POP_JUMP", "LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "DICT_")):
        return [("compute", 1), ("drop", 1)]
    if name.startswith(_WITH_ONE_RESULT):
        return [("compute", 1 - dis.stack_effect(instruction.opcode, instruction.arg))]
    return [("use_all", None)]
