"""The native code that every program shares: it walks a table of steps, and hands parts of kernels to other threads.

A table is 64-bit words. Each step is [function, parts, length of the step, arguments...], and a 0 ends it.
The caller works on its own job too and never waits for a helper to turn up, so a sleeping, busy or (after `fork`)
missing helper costs only speed.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_de.cpython import built_in_functions, native_layout
from tinygrad_de.machine.target import YIELD, host, load
from tinygrad_de.machine.threads import get_num_threads

_IDLE_SPINS = 20_000  # Some hundreds of microseconds: enough for the Python between two steps.

_SOURCE = """
@owner = global i64 0, align 128      ; 1 while some thread has a job out
@running = global i64 0, align 128    ; threaded programs in progress
@unclaimed = global [4 x i64] zeroinitializer, align 128   ; parts left to claim, then the job's step and bases
@finished = global i64 0, align 128
declare i32 @{YIELD}()
declare void @llvm.x86.sse2.pause()

define internal void @relax(i64 %spins) {{
  {pause}
  %low = and i64 %spins, 511
  %long = icmp eq i64 %low, 511
  br i1 %long, label %give_way, label %done
give_way:
  call i32 @{YIELD}()
  ret void
done:
  ret void
}}

define internal i64 @run_part(ptr %step, ptr %bases, i64 %part) {{
  %function = load ptr, ptr %step
  %arguments = getelementptr i64, ptr %step, i64 3
  %status = tail call i64 %function(ptr %bases, ptr %arguments, i64 %part)
  ret i64 %status
}}

; Run one unclaimed part, if there is one. The job is read after the claim, when it cannot change.
define internal i1 @help() {{
  %left = load atomic i64, ptr @unclaimed monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %none
claim:
  %fewer = sub i64 %left, 1
  %outcome = cmpxchg ptr @unclaimed, i64 %left, i64 %fewer acquire monotonic
  %won = extractvalue {{i64, i1}} %outcome, 1
  br i1 %won, label %work, label %none
work:
  %step = load ptr, ptr getelementptr (i64, ptr @unclaimed, i64 1)
  %bases = load ptr, ptr getelementptr (i64, ptr @unclaimed, i64 2)
  call i64 @run_part(ptr %step, ptr %bases, i64 %left)
  atomicrmw add ptr @finished, i64 1 release
  ret i1 true
none:
  ret i1 false
}}

define void @serve() {{
entry:
  br label %look
look:
  %idle = phi i64 [0, %entry], [0, %look], [%waited, %wait]
  %helped = call i1 @help()
  br i1 %helped, label %look, label %wait
wait:
  call void @relax(i64 %idle)
  %waited = add i64 %idle, 1
  %running = load atomic i64, ptr @running monotonic, align 8
  %busy = icmp ne i64 %running, 0
  %limit = select i1 %busy, i64 {patience}, i64 {idle}
  %again = icmp slt i64 %waited, %limit
  br i1 %again, label %look, label %sleep
sleep:
  ret void
}}

define internal void @share(ptr %step, ptr %bases, i64 %parts) {{
entry:
  %outcome = cmpxchg ptr @owner, i64 0, i64 1 acquire monotonic
  %won = extractvalue {{i64, i1}} %outcome, 1
  br i1 %won, label %offer, label %alone
offer:
  %others = sub i64 %parts, 1
  store ptr %step, ptr getelementptr (i64, ptr @unclaimed, i64 1)
  store ptr %bases, ptr getelementptr (i64, ptr @unclaimed, i64 2)
  store atomic i64 0, ptr @finished monotonic, align 8
  store atomic i64 %others, ptr @unclaimed release, align 8
  call i64 @run_part(ptr %step, ptr %bases, i64 0)
  br label %look
look:
  %spins = phi i64 [0, %offer], [%spun, %wait]
  %finished = load atomic i64, ptr @finished acquire, align 8
  %complete = icmp eq i64 %finished, %others
  br i1 %complete, label %done, label %wait
wait:
  call i1 @help()
  call void @relax(i64 %spins)
  %spun = add i64 %spins, 1
  br label %look
done:
  store atomic i64 0, ptr @owner release, align 8
  ret void
alone:
  %part = phi i64 [0, %entry], [%next, %alone]
  call i64 @run_part(ptr %step, ptr %bases, i64 %part)
  %next = add i64 %part, 1
  %more = icmp slt i64 %next, %parts
  br i1 %more, label %alone, label %return
return:
  ret void
}}

define internal i64 @run(ptr %table, ptr %bases) {{
entry:
  br label %fetch
fetch:
  %step = phi ptr [%table, %entry], [%following, %advance]
  %function = load i64, ptr %step
  %end = icmp eq i64 %function, 0
  br i1 %end, label %return, label %decode
decode:
  %parts.at = getelementptr i64, ptr %step, i64 1
  %parts = load i64, ptr %parts.at
  %single = icmp eq i64 %parts, 1
  br i1 %single, label %direct, label %shared
direct:
  %status = call i64 @run_part(ptr %step, ptr %bases, i64 0)
  %fine = icmp eq i64 %status, 0
  br i1 %fine, label %advance, label %return
shared:
  call void @share(ptr %step, ptr %bases, i64 %parts)
  br label %advance
advance:
  %length.at = getelementptr i64, ptr %step, i64 2
  %length = load i64, ptr %length.at
  %following = getelementptr i64, ptr %step, i64 %length
  br label %fetch
return:
  %result = phi i64 [0, %fetch], [%status, %direct]
  ret i64 %result
}}

; Each part has the arguments [table, its bases, rounds, count, count times (slot, offset, stride)]; no count is 0.
define i64 @loop(ptr %bases, ptr %all, i64 %part) {{
entry:
  %each.at = getelementptr i64, ptr %all, i64 3
  %each = load i64, ptr %each.at
  %earlier = mul i64 %each, %part
  %skipped = getelementptr [3 x i64], ptr %all, i64 %earlier
  %arguments = getelementptr [4 x i64], ptr %skipped, i64 %part
  %header = load {{ptr, ptr, i64, i64}}, ptr %arguments
  %table = extractvalue {{ptr, ptr, i64, i64}} %header, 0
  %inner = extractvalue {{ptr, ptr, i64, i64}} %header, 1
  %rounds = extractvalue {{ptr, ptr, i64, i64}} %header, 2
  %count = extractvalue {{ptr, ptr, i64, i64}} %header, 3
  %bindings = getelementptr i64, ptr %arguments, i64 4
  br label %start
start:
  %round = phi i64 [0, %entry], [%next.round, %continue]
  br label %bind
bind:
  %i = phi i64 [0, %start], [%next, %bind]
  %binding.at = getelementptr [3 x i64], ptr %bindings, i64 %i
  %binding = load [3 x i64], ptr %binding.at
  %slot = extractvalue [3 x i64] %binding, 0
  %offset = extractvalue [3 x i64] %binding, 1
  %stride = extractvalue [3 x i64] %binding, 2
  %base.at = getelementptr i64, ptr %bases, i64 %slot
  %base = load i64, ptr %base.at
  %moved = mul i64 %round, %stride
  %first = add i64 %base, %offset
  %address = add i64 %first, %moved
  %next = add i64 %i, 1
  %address.at = getelementptr i64, ptr %inner, i64 %next
  store i64 %address, ptr %address.at
  %more = icmp slt i64 %next, %count
  br i1 %more, label %bind, label %body
body:
  %status = call i64 @run(ptr %table, ptr %inner)
  %fine = icmp eq i64 %status, 0
  br i1 %fine, label %continue, label %return
continue:
  %next.round = add i64 %round, 1
  %again = icmp slt i64 %next.round, %rounds
  br i1 %again, label %start, label %return
return:
  ret i64 %status
}}

; `program` is [table, bases, count]. Slot 0 is the arena; the others get the data pointers of a tuple of NumPy arrays.
define i64 @enter(ptr %program, ptr %tuple) "probe-stack"="inline-asm" {{
entry:
  %header = load {{ptr, ptr, i64}}, ptr %program
  %table = extractvalue {{ptr, ptr, i64}} %header, 0
  %own = extractvalue {{ptr, ptr, i64}} %header, 1
  %count = extractvalue {{ptr, ptr, i64}} %header, 2
  %slots = add i64 %count, 1
  %bases = alloca ptr, i64 %slots
  %arena = load ptr, ptr %own
  store ptr %arena, ptr %bases
  %items = getelementptr i8, ptr %tuple, i64 {items}
  br label %test
test:
  %i = phi i64 [0, %entry], [%next, %bind]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %bind, label %go
bind:
  %array.at = getelementptr ptr, ptr %items, i64 %i
  %array = load ptr, ptr %array.at
  %data.at = getelementptr i8, ptr %array, i64 {data}
  %data = load ptr, ptr %data.at
  %next = add i64 %i, 1
  %base.at = getelementptr ptr, ptr %bases, i64 %next
  store ptr %data, ptr %base.at
  br label %test
go:
  %status = call i64 @run(ptr %table, ptr %bases)
  ret i64 %status
}}

; The same as a built-in function of Python. `self` is an int: the address of `program`, whose fourth word says which
; of `enter` and the two below to use.
define ptr @enter_from_python(ptr %self, ptr %tuple) {{
  %program = call ptr inttoptr (i64 {PyLong_AsVoidPtr} to ptr)(ptr %self)
  %way.at = getelementptr ptr, ptr %program, i64 3
  %way = load ptr, ptr %way.at
  %thread = call ptr inttoptr (i64 {PyEval_SaveThread} to ptr)()
  %status = call i64 %way(ptr %program, ptr %tuple)
  call void inttoptr (i64 {PyEval_RestoreThread} to ptr)(ptr %thread)
  %result = call ptr inttoptr (i64 {PyLong_FromLongLong} to ptr)(i64 %status)
  ret ptr %result
}}

; While it owns the job slot, every part runs on this thread.
define i64 @enter_alone(ptr %program, ptr %tuple) {{
  %outcome = cmpxchg ptr @owner, i64 0, i64 1 acquire monotonic
  %won = extractvalue {{i64, i1}} %outcome, 1
  %status = call i64 @enter(ptr %program, ptr %tuple)
  br i1 %won, label %release, label %return
release:
  store atomic i64 0, ptr @owner release, align 8
  br label %return
return:
  ret i64 %status
}}

define i64 @enter_threaded(ptr %program, ptr %tuple) {{
  atomicrmw add ptr @running, i64 1 monotonic
  %status = call i64 @enter(ptr %program, ptr %tuple)
  atomicrmw sub ptr @running, i64 1 monotonic
  ret i64 %status
}}
"""


class Address(int):
    """Of a program. It keeps alive the `memory` that the program refers to."""

    memory: Any


class Runtime:
    def __init__(self) -> None:
        source = _SOURCE.format(
            YIELD=YIELD,
            pause="call void @llvm.x86.sse2.pause()" if host().is_x86 else "",
            idle=_IDLE_SPINS,
            patience=50 * _IDLE_SPINS,
            **native_layout(),
        )
        engine, _ = load(source, host())
        address = engine.get_function_address
        self._built_in = built_in_functions(address("enter_from_python"))
        self.plain, self.alone, self.threaded = map(address, ("enter", "enter_alone", "enter_threaded"))
        self.loop: int = address("loop")
        self._serve = ctypes.CFUNCTYPE(None)(address("serve"))
        names = ("owner", "running", "unclaimed")
        self._shared = [ctypes.c_int64.from_address(engine.get_global_value_address(name)) for name in names]
        engine.detach()  # Helpers may still be in this code while the interpreter exits.
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def entry(self, header: Sequence[int], way: int, memory: Any) -> Callable[[tuple[Any, ...]], int]:
        """The function that runs a program in one of the ways. It keeps alive the `memory` that the program uses."""
        words = (ctypes.c_int64 * 4)(*header, way)
        address = Address(ctypes.addressof(words))
        address.memory = words, memory
        return self._built_in(address)  # type: ignore[no-any-return]

    def _reset(self) -> None:
        for word in self._shared:
            word.value = 0
        self._helpers, self._requests = 0, 0
        self._asleep: list[threading.Lock] = []
        self._waking = threading.Lock()

    def _help(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            requests = self._requests
            self._serve()
            # A helper that waits here for the interpreter's lock counts as awake, so it must serve whoever asked since.
            if requests == self._requests:
                self._asleep.append(alarm)
                alarm.acquire()

    def wake_helpers(self, parts: int) -> None:
        """Have enough of them awake for kernels of up to `parts` parts."""
        self._requests += 1
        if self._helpers - len(self._asleep) < parts - 1:
            with self._waking:
                for _ in range(min(parts, get_num_threads()) - 1 - self._helpers + len(self._asleep)):
                    if self._asleep:
                        self._asleep.pop().release()
                    else:
                        threading.Thread(target=self._help, name="tinygrad_de helper", daemon=True).start()
                        self._helpers += 1


runtime = functools.cache(Runtime)
