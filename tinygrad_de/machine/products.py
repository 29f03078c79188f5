"""Matrix products by the OpenBLAS inside NumPy's wheels, on our own threads.

OpenBLAS's threads spin for a tenth of a second after each product. Beside ours they would outnumber the cores, and each
pool would wait for threads that the other has displaced. So OpenBLAS is held to one thread while a product is in
progress, and our threads share out blocks of the result. OpenBLAS adds in another order at a block's edges, so the
blocks depend on the shapes and the machine alone, and not on how many threads are allowed.
"""

import ctypes
import functools
import itertools
import math
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tinygrad_de.cpython import built_in_functions, native_layout
from tinygrad_de.machine.openblas import AS_IT_IS, ROW_MAJOR, TRANSPOSED, routine
from tinygrad_de.machine.runtime import Address, runtime
from tinygrad_de.machine.target import COMPILING, host, load, refusal

Sizes: TypeAlias = tuple[int, ...]

_WORK_PER_PART = 1 << 20  # Multiply-adds.
_LEAST_WORK = 1 << 15  # Threads that multiply smaller matrices mostly wait for OpenBLAS's lock on its memory.
_READING_COST = 8  # With fewer rows than this, reading b takes longer than multiplying by it.
_RESULTS_PER_PART = 128 * 128  # A smaller block spends much of its time on copying operands.
_MOST_PARTS = min(os.cpu_count() or 1, 64)  # The wheels' OpenBLAS has working memory for 64 callers at once.
_GRAIN = 16  # A block's sides are multiples of this, to fill OpenBLAS's tiles.

# A part's arguments: [whether a is transposed, whether b is, rows, columns, terms, repeats], and for each of a, b, the
# result and the bias [its offset in bytes, its row stride in elements, the bytes from one repeat to the next].
# Each row of the result starts as a copy of the bias.
_PART = """
define i64 @{name}.{kind}(ptr %bases, ptr %all, i64 %part) {{
entry:
  %own = getelementptr [18 x i64], ptr %all, i64 %part
{words}
  %a.flag = trunc i64 %w0 to i32
  %b.flag = trunc i64 %w1 to i32
  %bytes = mul i64 %w3, {itemsize}
  %pointers = load [5 x ptr], ptr %bases
{firsts}
  br label %repeat
repeat:
  %done = phi i64 [0, %entry], [%next, %multiply]
{matrices}
  br label %start
start:
  %row = phi i64 [0, %repeat], [%next.row, %start]
  %before = mul i64 %row, %w13
  %row.at = getelementptr {kind}, ptr %m3, i64 %before
  call void @llvm.memcpy.p0.p0.i64(ptr %row.at, ptr %m4, i64 %bytes, i1 false)
  %next.row = add i64 %row, 1
  %more.rows = icmp slt i64 %next.row, %w2
  br i1 %more.rows, label %start, label %multiply
multiply:
{call}
  %next = add i64 %done, 1
  %more = icmp slt i64 %next, %w5
  br i1 %more, label %repeat, label %return
return:
  ret i64 0
}}
"""
_CALLS = {
    "gemm": """
  call void inttoptr (i64 {routine} to ptr)(i32 {ROW_MAJOR}, i32 %a.flag, i32 %b.flag, i64 %w2, i64 %w3, i64 %w4,
    {kind} 1.0, ptr %m1, i64 %w7, ptr %m2, i64 %w10, {kind} 1.0, ptr %m3, i64 %w13)""",
    # For one row, which is b transposed times a. The row stride of a is then that of its elements.
    "gemv": """
  %as.it.is = icmp eq i32 %b.flag, {AS_IT_IS}
  %flag = select i1 %as.it.is, i32 {TRANSPOSED}, i32 {AS_IT_IS}
  %height = select i1 %as.it.is, i64 %w4, i64 %w3
  %width = select i1 %as.it.is, i64 %w3, i64 %w4
  call void inttoptr (i64 {routine} to ptr)(i32 {ROW_MAJOR}, i32 %flag, i64 %height, i64 %width,
    {kind} 1.0, ptr %m2, i64 %w10, ptr %m1, i64 %w7, {kind} 1.0, ptr %m3, i64 1)""",
}
_KINDS = {4: ("s", "float"), 8: ("d", "double")}
# A built-in function of Python. The interpreter's lock guards the two globals, and no Ctrl-C can come in between.
_ENTRY = """
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
@callers = internal global i64 0
@usual = internal global i32 1

define ptr @multiply(ptr %self, ptr %tuple) {{
entry:
  %program = call ptr inttoptr (i64 {PyLong_AsVoidPtr} to ptr)(ptr %self)
  %before = atomicrmw add ptr @callers, i64 1 monotonic
  %first = icmp eq i64 %before, 0
  br i1 %first, label %hold, label %run
hold:
  %threads = call i32 inttoptr (i64 {get_threads} to ptr)()
  store i32 %threads, ptr @usual
  call void inttoptr (i64 {set_threads} to ptr)(i32 1)
  br label %run
run:
  %thread = call ptr inttoptr (i64 {PyEval_SaveThread} to ptr)()
  call i64 inttoptr (i64 {enter} to ptr)(ptr %program, ptr %tuple)
  call void inttoptr (i64 {PyEval_RestoreThread} to ptr)(ptr %thread)
  %during = atomicrmw sub ptr @callers, i64 1 monotonic
  %last = icmp eq i64 %during, 1
  br i1 %last, label %release, label %return
release:
  %usual = load i32, ptr @usual
  call void inttoptr (i64 {set_threads} to ptr)(i32 %usual)
  br label %return
return:
  %result = call ptr inttoptr (i64 {PyLong_FromLongLong} to ptr)(i64 0)
  ret ptr %result
}}
"""


def _address_of(name: str) -> int:
    found = routine(name)
    return 0 if found is None else ctypes.cast(found, ctypes.c_void_p).value or 0


def _part_source(name: str, itemsize: int) -> str:
    letter, kind = _KINDS[itemsize]
    words = [f"%at{i} = getelementptr i64, ptr %own, i64 {i}\n%w{i} = load i64, ptr %at{i}" for i in range(18)]
    firsts, matrices = [], []
    for slot in (1, 2, 3, 4):
        firsts.append(f"%base{slot} = extractvalue [5 x ptr] %pointers, {slot}")
        firsts.append(f"%first{slot} = getelementptr i8, ptr %base{slot}, i64 %w{3 + 3 * slot}")
        matrices.append(f"%moved{slot} = mul i64 %done, %w{5 + 3 * slot}")
        matrices.append(f"%m{slot} = getelementptr i8, ptr %first{slot}, i64 %moved{slot}")
    flags = {"ROW_MAJOR": ROW_MAJOR, "AS_IT_IS": AS_IT_IS, "TRANSPOSED": TRANSPOSED}
    call = _CALLS[name].format(routine=_address_of(f"cblas_{letter}{name}"), kind=kind, **flags)
    lines = {"words": "\n".join(words), "firsts": "\n".join(firsts), "matrices": "\n".join(matrices)}
    return _PART.format(name=name, kind=kind, itemsize=itemsize, call=call, **lines)


@functools.cache
def _code() -> tuple[Callable[[Any], Any], dict[tuple[str, int], int]] | None:
    """The maker of entry functions, and by routine and item size the address of a part's code."""
    threads = {f"{verb}_threads": _address_of(f"openblas_{verb}_num_threads") for verb in ("get", "set")}
    if not all(threads.values()) or refusal():
        return None  # This NumPy has another BLAS.
    parts = list(itertools.product(_CALLS, _KINDS))
    source = _ENTRY.format(enter=runtime().threaded, **threads, **native_layout())
    engine, _ = load("".join([source, *itertools.starmap(_part_source, parts)]), host())
    addresses = {(name, size): engine.get_function_address(f"{name}.{_KINDS[size][1]}") for name, size in parts}
    entries = built_in_functions(engine.get_function_address("multiply"))
    engine.detach()
    return entries, addresses


def product(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """a @ b + bias, for two matrices or two equally long stacks of them, and one row. All are floats of one dtype."""
    if bias is None and b.shape[-1] == 1 < a.shape[-2]:
        return product(b.mT, a.mT).mT
    run = _plan(a.shape, b.shape, a.strides, b.strides, a.dtype)
    return run(a, b, bias if bias is None else np.ascontiguousarray(bias))


def _by_numpy(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    result: np.ndarray = a * b if a.shape[-1] == 1 else a @ b
    return result if bias is None else np.add(result, bias, result)


def _orientation(shape: Sizes, strides: Sizes, itemsize: int) -> tuple[int, int] | None:
    """How BLAS reads a matrix: its flag and its row stride. None if it cannot."""
    for flag, along, across in ((AS_IT_IS, -1, -2), (TRANSPOSED, -2, -1)):
        if strides[along] == itemsize and strides[across] >= shape[along] * itemsize:
            return flag, strides[across] // itemsize
    return None


def _cuts(length: int, count: int, grain: int) -> list[range]:
    ends = [round(length * part / count / grain) * grain for part in range(count)]
    return [range(start, end) for start, end in itertools.pairwise([*ends, length])]


def _blocks(repeats: int, rows: int, columns: int, parts: int) -> list[tuple[range, ...]]:
    """At most `parts` blocks, as many as possible. Each copies the operands that it reads, so square ones are best."""
    layers = parts if repeats >= 4 * parts else math.gcd(repeats, parts)
    rest = parts // layers
    most_down, most_across = max(rows // _GRAIN, 1), max(columns // _GRAIN, 1)
    grids = [(down, min(rest // down, most_across)) for down in range(1, min(most_down, rest) + 1)]
    down, across = max(grids, key=lambda grid: (math.prod(grid), -(grid[0] * columns + grid[1] * rows), grid[0]))
    return list(itertools.product(_cuts(repeats, layers, 1), _cuts(rows, down, _GRAIN), _cuts(columns, across, _GRAIN)))


@functools.lru_cache(maxsize=1024)
def _plan(a: Sizes, b: Sizes, a_strides: Sizes, b_strides: Sizes, dtype: np.dtype[Any]) -> Callable[..., np.ndarray]:
    with COMPILING:
        code = _code()
    itemsize, (rows, terms), columns = dtype.itemsize, a[-2:], b[-1]
    if code is None or min(terms, columns) <= 1 or 0 in a or rows * terms * columns < _LEAST_WORK:
        return _by_numpy
    left, right = _orientation(a, a_strides, itemsize), _orientation(b, b_strides, itemsize)
    if rows == 1:
        left = (AS_IT_IS, a_strides[-1] // itemsize) if a_strides[-1] > 0 else None
    if left is None:
        return lambda a, b, bias: product(a.copy(), b, bias)
    if right is None:
        return lambda a, b, bias: product(a, b.copy(), bias)
    repeats, a_step, b_step = (a[0], a_strides[0], b_strides[0]) if len(a) > 2 else (1, 0, 0)
    height = max(rows, _READING_COST)
    results = repeats * height * columns
    most = max(results // _RESULTS_PER_PART, repeats, 2) if rows > 1 else _MOST_PARTS
    blocks = _blocks(repeats, rows, columns, max(1, min(_MOST_PARTS, results * terms // _WORK_PER_PART, most)))
    words, result_step = list[int](), rows * columns * itemsize
    for layer, down, across in blocks:
        words += left[0], right[0], len(down), len(across), terms, len(layer)
        words += layer.start * a_step + down.start * a_strides[-2], left[1], a_step
        words += layer.start * b_step + across.start * b_strides[-1], right[1], b_step
        words += layer.start * result_step + (down.start * columns + across.start) * itemsize, columns, result_step
        words += across.start * itemsize, 0, 0
    # One array holds the program's header, its bases, and its table of one step.
    part = code[1]["gemm" if rows > 1 else "gemv", itemsize]
    memory = np.array([0, 0, 4, 0, part, len(blocks), 3 + len(words), *words, 0], np.int64)
    address = Address(memory.ctypes.data)
    memory[:2], address.memory = (address + 32, address + 24), memory
    call, wake, shape = code[0](address), runtime().wake_helpers, (*a[:-1], columns)

    def run(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        result = np.empty(shape, dtype)
        if len(blocks) > 1:
            wake(len(blocks))
        call((a, b, result, np.zeros(columns, dtype) if bias is None else bias))
        return result

    return run
