"""Running totals along rows, with the total in a register. NumPy stores and loads it for each term."""

import ctypes
import functools
from typing import Any

import numpy as np

from tinygrad_de.machine.target import COMPILING, host, load, refusal

# Each row starts at `first`, and goes on by `step`, which is 1 or -1. Adding to -0.0 changes no number.
_SOURCE = """
define void @totals(ptr %x, ptr %result, i64 %size, i64 %length, i64 %first, i64 %step) {{
entry:
  br label %row
row:
  %start = phi i64 [0, %entry], [%next_start, %ended]
  %begin = add i64 %start, %first
  br label %term
term:
  %place = phi i64 [%begin, %row], [%next_place, %term]
  %left = phi i64 [%length, %row], [%next_left, %term]
  %before = phi {total} [-0.0, %row], [%after, %term]
  %from = getelementptr {item}, ptr %x, i64 %place
  %value = load {item}, ptr %from
  %wide = {widen} {item} %value to {total}
  %after = fadd {total} %before, %wide
  %narrow = {narrow} {total} %after to {item}
  %to = getelementptr {item}, ptr %result, i64 %place
  store {item} %narrow, ptr %to
  %next_place = add i64 %place, %step
  %next_left = sub i64 %left, 1
  %more = icmp ne i64 %next_left, 0
  br i1 %more, label %term, label %ended
ended:
  %next_start = add i64 %start, %length
  %again = icmp ne i64 %next_start, %size
  br i1 %again, label %row, label %return
return:
  ret void
}}
"""
_NAMES = {4: "float", 8: "double"}


@functools.cache
def _function(item_bytes: int, total_bytes: int) -> Any:
    widen, narrow = ("bitcast", "bitcast") if item_bytes == total_bytes else ("fpext", "fptrunc")
    source = _SOURCE.format(item=_NAMES[item_bytes], total=_NAMES[total_bytes], widen=widen, narrow=narrow)
    with COMPILING:
        engine, _ = load(source, host())
        address = engine.get_function_address("totals")
        engine.detach()
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 4)(address)


def running_totals(x: np.ndarray, dtype: np.dtype[Any], reverse: bool) -> np.ndarray | None:
    """Along the last axis of floats, not empty, added in `dtype`. None if this process may not run compiled code."""
    if refusal():
        return None
    x, result, length = np.ascontiguousarray(x), np.empty(x.shape, x.dtype), x.shape[-1]
    walk = (length - 1, -1) if reverse else (0, 1)
    _function(x.itemsize, dtype.itemsize)(x.ctypes.data, result.ctypes.data, x.size, length, *walk)
    return result
