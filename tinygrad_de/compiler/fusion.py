"""The list of work in the order it will run. New work joins an earlier kernel where it can."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinygrad_de.compiler.drafts import Draft, Store
from tinygrad_de.compiler.expressions import Buffer, Value, View, dense_strides, full_views
from tinygrad_de.compiler.plan import HostCall, Loop, Plan, Step
from tinygrad_de.ops import Shape

_HEAVIEST_KERNEL = 400
_HEAVIEST_EPILOGUE = 8
_LOOK_BACK = 6
_MOST_STORES = 12
_MOST_REDUCTIONS = 3
_WORTH_SHARING = 4096


class Timeline:
    def __init__(self) -> None:
        self.work: list[Draft | HostCall | Loop] = []
        self.written_at: dict[Buffer | None, int] = {}
        self.first_written_at: dict[Buffer | None, int] = {}
        self.read_at: dict[Buffer | None, int] = {}
        self.fallible_at = -1
        self._scalar_copies: Draft | None = None
        self._results: dict[HostCall | Loop, Sequence[Buffer]] = {}
        self._required: set[HostCall | Loop] = set()

    def add(self, draft: Draft) -> None:
        if 0 not in draft.shape:
            self.work.append(draft)
            for store in draft.stores:
                self._note(len(self.work) - 1, store)
            if draft.check is not None:
                self.fallible_at = len(self.work) - 1

    def add_reduction(self, new: Draft) -> None:
        """On the CPU, it joins a recent reduction over the same memory, so that both take one pass."""
        (store,), sizes = new.stores, new.shape + new.reduced
        may_join = new.device == "cpu" and new.vector is None and math.prod(sizes) >= _WORTH_SHARING
        large = set(full_views(sizes, store.views)) if may_join else set()
        first = max(self._ready_at(store.views) + 1, len(self.work) - _LOOK_BACK) if large else len(self.work)
        for position in range(first, len(self.work)):
            old = self.work[position]
            if not isinstance(old, Draft) or not old.open or old.vector is not None or old.reduced != new.reduced:
                continue
            alike = (old.shape, old.stores[0].view.strides) == (new.shape, store.view.strides)
            if alike and old.reductions < _MOST_REDUCTIONS and not large.isdisjoint(old.views()):
                old.stores.append(store)
                old.reductions += 1
                self._note(position, store)
                return
        self.add(new)

    def add_call(self, call: HostCall | Loop, results: Sequence[Buffer]) -> None:
        self.work.append(call)
        self._results[call] = results
        self.read_at.update(dict.fromkeys(call.buffers(), len(self.work) - 1))
        self.written_at.update(dict.fromkeys(results, len(self.work) - 1))
        for buffer in results:
            self.first_written_at.setdefault(buffer, len(self.work) - 1)
        if isinstance(call, HostCall) or call.body.fallible:
            self.fallible_at = len(self.work) - 1
            self._required.add(call)

    def _note(self, position: int, store: Store) -> None:
        self.written_at[store.view.buffer] = position
        self.first_written_at.setdefault(store.view.buffer, position)
        read_at = self.read_at
        for buffer, _, _ in store.views:
            if read_at.get(buffer, -1) < position:
                read_at[buffer] = position

    def _ready_at(self, views: Sequence[View]) -> int:
        """The position of the last work that writes any of them."""
        latest = -1
        for buffer, _, _ in views:
            if (position := self.written_at.get(buffer, -1)) > latest:
                latest = position
        return latest

    def can_join_earlier(self, value: Value) -> bool:
        """Whether the last array that a value reads comes from elementwise work of its shape."""
        position = self._ready_at(value.expression.views)
        draft = self.work[position] if position >= 0 else None
        shape = tuple([size for size in value.shape if size != 1])
        return isinstance(draft, Draft) and draft.open and not draft.reduced and draft.shape == shape

    def store(self, value: Value, device: str, order: Sequence[int], overwrites: Buffer | None = None) -> Value:
        """Compute a value into a new buffer, whose axes lie in `order`.

        If that buffer is meant to take the place of `overwrites`, the work comes after all that reads the old one.
        """
        view = place = new_view(value, device, order)
        shape, expression = value.shape, value.expression
        if 1 in shape:
            kept = [axis for axis, size in enumerate(shape) if size != 1]
            shape = tuple([shape[axis] for axis in kept])
            place = View(view.buffer, 0, tuple([view.strides[axis] for axis in kept]))
            expression = value.arranged(shape, kept).expression
        store, earliest = Store(place, expression), self._ready_at(expression.views)
        if overwrites is not None:
            earliest = max(earliest, self.read_at.get(overwrites, -1), self.fallible_at)
        recent = range(len(self.work) - 1, max(earliest, len(self.work) - 1 - _LOOK_BACK, -1), -1)
        for position in (earliest, *recent) if earliest >= 0 else recent:
            draft = self.work[position]
            if type(draft) is not Draft or draft.shape != shape or not draft.open or draft.device != device:
                continue
            # State is read and written row by row, which suits the caches better than tile by tile.
            if not (draft.contraction and overwrites) and self._join(draft, position, store, position != earliest):
                break
        else:
            # A plain copy is usually a transposition, which is fast only on its own.
            self.add(Draft(shape, [store], device, open=value.view is None or not shape, weight=expression.weight))
        return Value.of(view, value.shape)

    def _join(self, draft: Draft, position: int, store: Store, neighbour: bool) -> bool:
        """Compute `store` in the kernel at `position`, from registers where it reads that kernel's results."""
        limit = _HEAVIEST_EPILOGUE if draft.contraction else _HEAVIEST_KERNEL
        if draft.weight + store.value.weight > limit or len(draft.stores) >= _MOST_STORES:
            return False
        if store.view.strides != draft.stores[0].view.strides:
            return False
        if neighbour and draft.shape:  # Side by side, two computations gain only if they read the same memory.
            large = {view.buffer for view in full_views(draft.shape, store.views)}
            if draft.reduced or large.isdisjoint([view.buffer for view in draft.views()]):
                return False
        own = {earlier.view.buffer: earlier.view for earlier in draft.stores}
        for view in store.views:
            if own.get(view.buffer, view) != view:
                return False
        self._note(position, store)
        draft.stores.append(store)
        draft.weight += store.value.weight
        return True

    def prune(self, needed: set[Buffer | None]) -> None:
        """Drop the steps whose results nothing reads, and the stores that no later step reads."""
        for position in reversed(range(len(self.work))):
            item = self.work[position]
            if isinstance(item, Draft):
                item.prune(needed)
            elif item in self._required or not needed.isdisjoint(self._results[item]):
                needed.update(item.buffers())
            else:
                self.work[position] = Draft((), [], "cpu")

    def overwrite(self, old: View, new: View, homes: dict[Buffer, Buffer]) -> None:
        """Make the buffer of `new` end up in that of `old`: by living there if it can, else by a copy at the end."""
        assert old.buffer is not None and new.buffer is not None
        if new.buffer in self.first_written_at and self._may_share(old.buffer, new.buffer):
            homes[new.buffer] = old.buffer
            return
        size, device, last = old.buffer.size, old.buffer.device, self.work[-1] if self.work else None
        copy = Store(View(old.buffer, 0, (1,)), Value.of(View(new.buffer, 0, (1,)), (size,)).expression)
        if size == 1 and last is not None and last is self._scalar_copies and len(last.stores) < _MOST_STORES:
            last.stores.append(copy)  # Such as an optimizer's counters.
            self._note(len(self.work) - 1, copy)
        else:
            self.add(draft := Draft((size,), [copy], device))
            self._scalar_copies = draft if size == 1 and device == "cpu" else None

    def _may_share(self, old: Buffer, new: Buffer) -> bool:
        """Whether all that can fail, or reads `old`, is done by the time each element of `new` is written."""
        position, last_read = self.first_written_at[new], self.read_at.get(old, -1)
        if position <= self.fallible_at or position != last_read:
            return position > max(self.fallible_at, last_read)
        draft = self.work[position]
        if not isinstance(draft, Draft) or not draft.open:
            return False
        places = [View(old, *store.view[1:]) for store in draft.stores if store.view.buffer is new]
        return all(view in places for view in draft.views() if view.buffer is old)

    def plan(self, arguments: list[Buffer], homes: dict[Buffer, Buffer]) -> Plan:
        steps: list[Step] = []
        for item in self.work:
            if isinstance(item, Draft):
                steps.extend([item.launch(homes)] if item.stores else [])
            else:
                steps.append(item.rehoused(homes))
        return Plan(steps, arguments, self.fallible_at >= 0)


def new_view(value: Value, device: str, order: Sequence[int]) -> View:
    shape: Shape = value.shape
    return View(Buffer(value.expression.dtype, math.prod(shape), device), 0, dense_strides(shape, tuple(order)))
