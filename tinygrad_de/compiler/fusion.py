"""The list of work in the order it will run. New work joins an earlier kernel where it can."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from tinygrad_de.compiler.drafts import Draft, Store
from tinygrad_de.compiler.expressions import Buffer, Expression, Value, View, dense_strides, extent, rewrite
from tinygrad_de.compiler.plan import REDUCTIONS, HostCall, Loop, Plan, Step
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
        self.written_at: dict[Buffer, int] = {}
        self.first_written_at: dict[Buffer, int] = {}
        self.read_at: defaultdict[Buffer, int] = defaultdict(lambda: -1)
        self.fallible_at = -1
        self._results: dict[HostCall | Loop, Sequence[Buffer]] = {}
        self._required: set[Draft | HostCall | Loop] = set()

    def add(self, draft: Draft) -> None:
        if 0 not in draft.shape:
            self.work.append(draft)
            self._note(len(self.work) - 1, draft.stores)
            if draft.check is not None:
                self.fallible_at = len(self.work) - 1
                self._required.add(draft)

    def add_reduction(self, new: Draft) -> None:
        """On the CPU, it joins a recent reduction over the same memory, so that both take one pass."""
        (store,), sizes = new.stores, new.shape + new.reduced
        views = [view for view in new.views() if view.buffer is not None]
        earliest = max([self.written_at.get(view.buffer, -1) for view in views if view.buffer], default=-1)
        large = {view for view in views if extent(sizes, view.strides) == math.prod(sizes)}
        may_join = new.device == "cpu" and new.vector is None and math.prod(sizes) >= _WORTH_SHARING
        for position in range(max(earliest + 1, len(self.work) - _LOOK_BACK), len(self.work)) if may_join else ():
            old = self.work[position]
            if not isinstance(old, Draft) or not old.open or old.vector is not None or large.isdisjoint(old.views()):
                continue
            alike = (old.shape, old.reduced, old.stores[0].view.strides) == (new.shape, new.reduced, store.view.strides)
            if alike and sum(x.op in REDUCTIONS for x in old.expressions()) < _MOST_REDUCTIONS:
                old.stores.append(store)
                self._note(position, [store])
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

    def _note(self, position: int, stores: Sequence[Store]) -> None:
        for store in stores:
            assert store.view.buffer is not None
            self.written_at[store.view.buffer] = position
            self.first_written_at.setdefault(store.view.buffer, position)
            for view in [view for root in store.roots() for view in root.views]:
                if view.buffer is not None:
                    self.read_at[view.buffer] = max(position, self.read_at[view.buffer])

    def store(self, value: Value, device: str, order: Sequence[int], overwrites: Buffer | None = None) -> Value:
        """Compute a value into a new buffer, whose axes lie in `order`.

        If that buffer is meant to take the place of `overwrites`, the work comes after all that reads the old one.
        """
        view = new_view(value, device, order)
        kept = [axis for axis, size in enumerate(value.shape) if size != 1]
        shape = tuple(value.shape[axis] for axis in kept)
        expression = value.arranged(shape, kept).expression if len(kept) < len(value.shape) else value.expression
        store = Store(View(view.buffer, 0, tuple(view.strides[axis] for axis in kept)), expression)
        views = expression.views
        earliest = max([self.written_at.get(v.buffer, -1) for v in views if v.buffer is not None], default=-1)
        if overwrites is not None:
            earliest = max(earliest, self.read_at[overwrites], self.fallible_at)
        recent = range(len(self.work) - 1, max(earliest, len(self.work) - 1 - _LOOK_BACK, -1), -1)
        for position in [earliest] * (earliest >= 0) + list(recent):
            draft = self.work[position]
            suits = isinstance(draft, Draft) and draft.open and draft.shape == shape and draft.device == device
            # State is read and written row by row, which suits the caches better than tile by tile.
            suits = suits and not (overwrites is not None and getattr(draft, "contraction", False))
            if suits and self._join(position, store, views, neighbour=position != earliest):
                break
        else:
            # A plain copy is usually a transposition, which is fast only on its own.
            self.add(Draft(shape, [store], device, open=value.view is None or not shape, weight=expression.weight))
        return Value.of(view, value.shape)

    def _join(self, position: int, store: Store, views: Sequence[View], neighbour: bool) -> bool:
        """Compute `store` in the kernel at `position`, from registers where it reads that kernel's results."""
        draft = self.work[position]
        assert isinstance(draft, Draft)
        limit = _HEAVIEST_EPILOGUE if draft.contraction else _HEAVIEST_KERNEL
        if draft.weight + store.value.weight > limit or len(draft.stores) >= _MOST_STORES:
            return False
        produced = {earlier.view: earlier.value for earlier in draft.stores}
        own = {view.buffer for view in produced}
        if any(view.buffer in own and view not in produced for view in views):
            return False
        if store.view.strides != draft.stores[0].view.strides:
            return False
        if neighbour and draft.shape:  # Side by side, two computations gain only if they read the same memory.
            large = {view.buffer for view in views if extent(draft.shape, view.strides) == math.prod(draft.shape)}
            if draft.reduced or large.isdisjoint(view.buffer for view in draft.views()):
                return False
        shifted: list[Expression] = []

        def forward(load: Expression) -> Expression:
            shifted.extend(load.inputs if load.detail.buffer in own else ())
            return produced.get(load.detail, load)

        joined = (
            store if own.isdisjoint(view.buffer for view in views) else Store(store.view, rewrite(store.value, forward))
        )
        if shifted:
            return False
        self._note(position, [store])
        draft.stores.append(joined)
        draft.weight += store.value.weight
        return True

    def prune(self, needed: set[Buffer]) -> None:
        """Drop the stores and steps whose results nothing reads."""
        for position in reversed(range(len(self.work))):
            item = self.work[position]
            if not isinstance(item, Draft):
                if item in self._required or not needed.isdisjoint(self._results[item]):
                    needed.update(item.buffers())
                else:
                    self.work[position] = Draft((), [], "cpu")
            elif item in self._required or (stores := [s for s in item.stores if s.view.buffer in needed]):
                item.stores = item.stores if item in self._required else stores
                needed.update(view.buffer for view in item.views() if view.buffer)
            else:
                item.stores = []

    def overwrite(self, old: View, new: View, homes: dict[Buffer, Buffer]) -> None:
        """Make the buffer of `new` end up in that of `old`: by living there if it can, else by a copy at the end."""
        assert old.buffer is not None and new.buffer is not None
        if new.buffer in self.first_written_at and self._may_share(old.buffer, new.buffer):
            homes[new.buffer] = old.buffer
        else:
            source = Expression("load", new.buffer.dtype, (), View(new.buffer, 0, (1,)))
            self.add(Draft((old.buffer.size,), [Store(View(old.buffer, 0, (1,)), source)], old.buffer.device))

    def _may_share(self, old: Buffer, new: Buffer) -> bool:
        """Whether all that can fail, or reads `old`, is done by the time each element of `new` is written."""
        position = self.first_written_at[new]
        if position <= self.fallible_at or position != self.read_at[old]:
            return position > max(self.fallible_at, self.read_at[old])
        draft = self.work[position]
        if not isinstance(draft, Draft) or not draft.open:
            return False
        places = [store.view._replace(buffer=old) for store in draft.stores if store.view.buffer is new]
        return all(x.detail in places and not x.inputs for x in draft.loads() if x.detail.buffer is old)

    def plan(self, arguments: list[Buffer], homes: dict[Buffer, Buffer]) -> Plan:
        steps: list[Step] = []
        for item in self.work:
            if isinstance(item, Draft):
                steps.extend([item.launch(homes)] if item.stores else [])
            else:
                steps.append(item.rehoused(homes))
        return Plan(steps, arguments, self.fallible_at >= 0)


def new_view(value: Value, device: str, order: Sequence[int] | None) -> View:
    shape: Shape = value.shape
    return View(Buffer(value.expression.dtype, math.prod(shape), device), 0, dense_strides(shape, order))
