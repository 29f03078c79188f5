"""The batch sizes at which a model's own Python code could decide otherwise, as `if len(x) == 7` does.

A trace shows only the branch that was taken. So the model's code is followed on a model of the interpreter's stack, and
the numbers that meet in each decision are noted. Across traces each is a line in the batch size, and a decision can
change only where two of its lines cross.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
import math
import operator
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import BuiltinFunctionType, FrameType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_de.cpython import actions_of, stop_reporting, tracing_frames, variables_of
from tinygrad_de.files.exporting.errors import FIX_THE_BATCH, ExportError

_NUMBER = int | float | np.integer | np.floating
_NOT_THE_MODELS = {"tinygrad_de", "numpy", "scipy", *sys.stdlib_module_names}
_ARITHMETIC = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "**": operator.pow, "&": operator.and_, ">>": operator.rshift, "<<": operator.lshift,
}  # fmt: skip
_PURE = (len, int, float, abs, min, max, round, sum, tuple, list, range, isinstance, hasattr, type, math.prod)
_BUILDERS: dict[str, Any] = {
    "BUILD_TUPLE": lambda *items: items,
    "BUILD_LIST": lambda *items: items,
    "BUILD_SET": lambda *items: items,
    "BUILD_MAP": lambda *items: dict(zip(items[::2], items[1::2])),
    "BUILD_CONST_KEY_MAP": lambda *items: dict(zip(items[-1], items)),
    "BUILD_SLICE": slice,
    "BINARY_SLICE": lambda sequence, start, stop: sequence[start:stop],
    "UNARY_NEGATIVE": operator.neg,
}
_NULL = object()


@dataclass(frozen=True)
class _Unknown:
    """A value that was computed from these numbers, in a way that is not followed."""

    sources: tuple[float, ...] = ()


class _Decision(NamedTuple):
    """One execution of an instruction. `kind` is "meeting", "division" or "unknown"."""

    kind: str
    place: str
    offset: int
    repetition: int


def _numbers(value: Any, depth: int = 2) -> list[float]:
    if isinstance(value, _NUMBER):
        return [float(value)] if -(2**63) < value < 2**63 and not isinstance(value, bool) else []
    if isinstance(value, range):
        return [value.start, value.stop]
    if isinstance(value, _Unknown):
        return list(value.sources)
    if isinstance(value, np.ndarray) and value.size <= 8:  # Such as np.array(x.shape).
        return _numbers(value.tolist())
    if depth and isinstance(value, tuple | list | set | frozenset | dict):
        return [number for item in value for number in _numbers(item, depth - 1)]
    return []


class Decisions:
    """What the model's code compared, in each trace."""

    def __init__(self) -> None:
        self.found: defaultdict[_Decision, dict[int, list[float]]] = defaultdict(dict)

    def noting(self, batch: int) -> AbstractContextManager[None]:
        """Follow the code that runs in a block, at one batch size."""
        counts: Counter[object] = Counter()

        def note(kind: str, frame: FrameType, numbers: list[float]) -> None:
            where = (kind, f"{frame.f_code.co_filename}:{frame.f_lineno}", frame.f_lasti)
            counts[where] += 1
            self.found[_Decision(*where, counts[where])][batch] = numbers

        def on_call(frame: FrameType, event: str, _: Any) -> Any:
            caller = getattr(frame.f_back, "f_trace", None)
            followed = str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_MODELS
            frame.f_trace_lines = False
            if not followed and not (isinstance(caller, _Follower) and caller.awaits):
                return None
            frame.f_trace = follower = _Follower(note, caller)
            frame.f_trace_opcodes = followed
            return follower

        return tracing_frames(on_call)

    def turning_points(self) -> set[int]:
        """The batch sizes at and beside which some decision may change. Refuses those that no list would cover."""
        points: set[int] = set()
        for decision, by_batch in self.found.items():
            batches, rows = np.array(sorted(by_batch)), [by_batch[batch] for batch in sorted(by_batch)]
            if all(row == rows[0] for row in rows) or any(len(row) != len(rows[0]) for row in rows):
                continue
            table = np.array(rows).T
            if decision.kind == "division":  # Its remainder goes round and round, unless it is always the same.
                followed = len(table) != 2 or len(set(table[0] % table[1])) == 1 or not np.ptp(table[0])
            else:
                slopes = (table[:, -1] - table[:, 0]) / (batches[-1] - batches[0])
                offsets = table[:, 0] - slopes * batches[0]
                on_lines = np.allclose(np.outer(slopes, batches) + offsets[:, None], table, 1e-12, 1e-9)
                followed = on_lines and decision.kind == "meeting"
                points.update(_crossings({(0.0, 0.0), *zip(slopes, offsets)}))
            if not followed:
                raise ExportError(
                    f"export_onnx: {decision.place} works with a number that depends on the batch size, but not as "
                    f"a * batch + b, so the model may take other steps at other batch sizes. {FIX_THE_BATCH}"
                )
        return points


def _crossings(lines: set[tuple[float, float]]) -> Iterator[int]:
    for (slope, offset), (other_slope, other_offset) in itertools.combinations(lines, 2):
        if slope != other_slope:
            nearest = round((other_offset - offset) / (slope - other_slope))
            yield from (batch for batch in (nearest - 1, nearest, nearest + 1) if 1 < batch < 2**31)


def _instruction(frame: FrameType) -> tuple[str, int]:
    """The name and the offset of the instruction that a frame is at, past its prefixes."""
    code, offset = frame.f_code.co_code, frame.f_lasti
    while code[offset] == dis.EXTENDED_ARG:
        offset += 2
    return dis.opname[code[offset]], offset


class _Follower:
    """The trace function of one frame. It runs each of `actions_of` just ahead of the interpreter."""

    def __init__(self, note: Any, caller: Any) -> None:
        self.note, self.caller = note, caller
        self.stack: list[Any] = []
        self.below = _Unknown()
        """What stands for the values under `stack`, which an instruction that is not modelled has left."""
        self.popped_at = -1
        """Where the frame goes on if it has not jumped, and so has dropped the condition."""
        self.awaits = ""
        """How the present instruction takes what Python code returns to it: as its "result", as a "source", or not."""

    def __call__(self, frame: FrameType, event: str, result: Any) -> _Follower:
        if event == "opcode":
            if frame.f_lasti == self.popped_at:
                self._pop(1)
            self.awaits, self.popped_at = "", -1
            for action, argument in actions_of(frame.f_code).get(frame.f_lasti, ()):
                self._act(frame, action, argument)
        elif event == "exception":
            self.stack.clear()
        elif event == "return":
            stop_reporting(frame)
            if isinstance(self.caller, _Follower):
                self.caller.receive(result, bool(frame.f_code.co_flags & inspect.CO_GENERATOR))
        return self

    def receive(self, result: Any, yielded: bool) -> None:
        """A function that the present instruction called has returned, either to it or to a built-in in between."""
        if self.awaits == "result" and not yielded:
            self.stack[-1:] = [result]
        elif self.awaits:
            self.stack[-1:] = [_Unknown((*_numbers(self.stack[-1:]), *_numbers(result)))]

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() if self.stack else self.below for _ in range(count)][::-1]

    def _push_result(self, function: Any, values: list[Any]) -> None:
        """The result of a pure function, if it and its arguments are known."""
        result = _Unknown(tuple(_numbers(values, 3)))
        if function is not None and not any(isinstance(x, _Unknown | Iterator) for x in values):
            with contextlib.suppress(Exception):  # The real instruction is about to raise it.
                result = function(*values)
        self.stack.append(result)

    def _meet(self, frame: FrameType, values: list[Any]) -> None:
        is_known = not any(isinstance(x, _Unknown) for x in values)
        self.note("meeting" if is_known else "unknown", frame, _numbers(values, 3))

    def _act(self, frame: FrameType, action: str, argument: Any) -> None:
        if action in ("push", "push_null"):
            self.stack.append(argument if action == "push" else _NULL)
        elif action in ("load_local", "load_cell", "load_global", "load_name"):
            places = [] if action == "load_global" else [variables_of(frame)]
            known = [place[argument] for place in (*places, frame.f_globals, frame.f_builtins) if argument in place]
            self.stack.append(known[0] if known else _Unknown())
        elif action == "load_attribute":
            self._push_result(getattr, [*self._pop(1), argument])
        elif action in ("copy", "swap"):
            first, *others = self._pop(argument)
            self.stack += [first, *others, first] if action == "copy" else [others[-1], *others[:-1], first]
        elif action == "drop":
            self._pop(argument)
        elif action == "load_item":
            self._load_item(frame, *self._pop(2))
        elif action == "operate":
            self._operate(frame, argument.removesuffix("="), self._pop(2))
        elif action == "call":
            self._call(frame, *[x for x in self._pop(argument + 2) if x is not _NULL])
        elif action in ("compare", "compute"):
            self._compute(frame, self._pop(2 if action == "compare" else argument))
        elif action == "join":
            self._push_result(None, self._pop(argument))
        elif _instruction(frame)[0].endswith("_OR_POP"):  # Python 3.11's `and` and `or`.
            self._meet(frame, self.stack[-1:])
            self.popped_at = _instruction(frame)[1] + 2
        else:
            self.stack, self.below = [], _Unknown(tuple(_numbers(self.stack, 3)))

    def _load_item(self, frame: FrameType, container: Any, key: Any) -> None:
        if isinstance(container, dict):
            self._meet(frame, [container, key])
        plain = isinstance(container, tuple | list | dict | np.ndarray)
        self.awaits = "" if plain else "result"
        self._push_result(operator.getitem if plain else None, [container, key])

    def _operate(self, frame: FrameType, symbol: str, values: list[Any]) -> None:
        if not all(isinstance(x, _NUMBER | tuple | _Unknown) for x in values):
            self.awaits = "result"
            return self._push_result(None, values)
        left, right = values
        if isinstance(right, int | np.integer) and right > 0 and symbol in ("//", "%", "&", ">>"):
            divisor = {"&": 1 << int(right).bit_length(), ">>": 1 << min(right, 62)}.get(symbol, right)
            self.note("division", frame, _numbers([left, divisor]))
        self._push_result(_ARITHMETIC.get(symbol), values)

    def _call(self, frame: FrameType, function: Any = None, *arguments: Any) -> None:
        owner = getattr(function, "__self__", None)
        if function is min or function is max or isinstance(owner, dict | set | frozenset | tuple):
            self._meet(frame, [owner, *arguments])
        if function is divmod:
            self.note("division", frame, _numbers(arguments))
        self._push_result(function if any(function is pure for pure in _PURE) else None, list(arguments))
        if isinstance(self.stack[-1], _Unknown):
            self.awaits = "source" if isinstance(function, BuiltinFunctionType | type) else "result"

    def _compute(self, frame: FrameType, values: list[Any]) -> None:
        name = _instruction(frame)[0]
        if name in ("COMPARE_OP", "CONTAINS_OP", "TO_BOOL", "UNARY_NOT") or name.startswith("POP_JUMP"):
            self._meet(frame, values)
            self.stack.append(_Unknown())
        else:
            self._push_result(_BUILDERS.get(name), values)
