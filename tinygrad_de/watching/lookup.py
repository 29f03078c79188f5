"""Finding attributes and items as Python would, noting each place on the way and running none of the user's code."""

from __future__ import annotations

import re
import threading
import weakref
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_de.cpython import is_immutable_class
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.watching import purity
from tinygrad_de.watching.ledger import IGNORED, TENSOR, UNKNOWN, Ledger, referent
from tinygrad_de.watching.places import Attributes, Field, Item, Member, Query, Whole
from tinygrad_de.watching.purity import Trust, trust_of
from tinygrad_de.watching.values import ABSENT, MAPPINGS, SEQUENCES, built_in_base, is_atom, same

_FIELDS = re.compile(r"\{([\w.]*)")
_SHAPE = ("shape", "ndim", "dtype", "size")


class Lookup(Ledger):
    """An attribute of an object that cannot be named is read from all the `_exposed` ones, which have been used."""

    def attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`. If that runs Python code, the result is UNKNOWN and the code is watched in its turn."""
        kind: Any = type(owner)
        self.reads_requires_grad |= name == "requires_grad"
        if owner is UNKNOWN:
            return self.any_attribute("" if name == "__dict__" else name, "read")
        if kind is str and name.startswith("format"):  # A field such as "{0.rate}" reads an attribute.
            self.reads_later([x for field in _FIELDS.findall(owner) for x in field.split(".")[1:]])
        if kind is str:
            return getattr(owner, name, UNKNOWN)
        if kind in IGNORED:
            return TENSOR if owner is TENSOR else UNKNOWN
        if kind in weakref.ProxyTypes:
            return self.attribute(self.read(Query, owner, referent), name)
        if kind is super:
            order = owner.__self_class__.__mro__
            base = next((x for x in order[order.index(owner.__thisclass__) + 1 :] if name in vars(x)), object)
            return self._bound(self.member(base, name), owner.__self__, owner.__self_class__)
        if issubclass(kind, type) and (member := self.member(owner, name)) is not ABSENT and name[:2] != "__":
            return self._bound(member, None, owner)
        if issubclass(kind, np.ndarray) and name in _SHAPE:
            return self.read(Field, owner, name)
        if issubclass(kind, Tensor) and name == "name":
            return self.read(Query, owner, Tensor.name.fget)  # type: ignore[attr-defined]
        if purity.is_foreign_array(kind) or (issubclass(kind, np.ndarray) and not callable(Member.get(kind, name))):
            if name in purity.DRAWING_METHODS:
                self.refuse("random", owner)
            return self.used(owner)
        if issubclass(kind, type):
            return self._class_special(owner, name)
        return self._instance_attribute(owner, name)

    def _class_special(self, kind: type, name: str) -> Any:
        if name == "__dict__":
            self.open(kind)
        if hasattr(type(Member.get(type(kind), name)), "__set__") or Member.get(kind, name) is ABSENT:
            self.know_class(type(kind))
            return self.used(kind)
        return self._bound(Member.get(kind, name), None, kind)

    def _instance_attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if name == "__dict__":
            return self.read(Attributes, owner) if issubclass(type(Attributes.get(owner, None)), dict) else UNKNOWN
        if issubclass(kind, ModuleType):
            self._meet_module(owner, name)
            if kind is ModuleType and name in vars(owner):
                return self.read(Item, self.read(Attributes, owner), name)
        member = Member.get(kind, name)
        self.know_class(kind)
        if hasattr(type(member), "__set__") and hasattr(type(member), "__get__"):
            if issubclass(type(member), property) or not is_immutable_class(type(member)):
                return self._bound(self.member(kind, name), owner, kind)
            if name == "__class__":
                return kind
            # C code may make a new object each time, which then says nothing about when the owner has changed.
            is_kept = same(Field.get(owner, name), Field.get(owner, name))
            return self.read(Field, owner, name) if is_kept else self.used(owner)
        runs_code = type(kind.__getattribute__) is FunctionType
        if runs_code:
            self.use(owner)  # Its code runs, and asks `object` for what it needs.
        has_table = kind.__dictoffset__ or issubclass(kind, threading.local)
        value = self.read(Item, self.read(Attributes, owner), name) if has_table else ABSENT
        if value is ABSENT:
            value = self.member(kind, name)
            if id(owner) in self.found and (place := self.places.get((id(kind), Member, name))):
                self.inherited[id(owner), name] = owner, place
            value = self._bound(value, owner, kind)
        return self.used(value) if runs_code else value

    def _meet_module(self, module: ModuleType, name: str) -> None:
        if id(module) not in self.found:
            self.root(module, module.__name__)
        if name not in vars(module) and trust_of(module.__name__) in (Trust.TRUSTED, Trust.OWN):
            getattr(module, name, None)  # NumPy and this package load some names on first use.

    def _bound(self, member: Any, owner: Any, kind: type) -> Any:
        """An attribute of a class, as an instance or the class itself gives it."""
        descriptor = type(member)
        if member is ABSENT:
            return self.used(kind if owner is None else owner)  # `__getattr__` may know it.
        if not hasattr(descriptor, "__get__"):
            return member
        if issubclass(descriptor, property) and owner is not None:
            return TENSOR if issubclass(kind, Tensor) and not purity.is_watched(member.fget) else self.used(owner)
        if is_immutable_class(descriptor):
            return member.__get__(owner, kind)
        return self.used(member, owner)

    def store_attribute(self, owner: Any, name: str) -> None:
        kind = type(owner)
        if owner is UNKNOWN:
            self.any_attribute(name, "write")
        elif kind in weakref.ProxyTypes:
            self.store_attribute(self.read(Query, owner, referent), name)
        elif issubclass(kind, type):
            self.know_class(owner)
            self.write(Member, owner, name)
        elif id(owner) in self.found and not (issubclass(kind, Tensor) and hasattr(Tensor, name)):
            self.know_class(kind)
            descriptor = type(Member.get(kind, name))
            if not hasattr(descriptor, "__set__"):
                if issubclass(type(table := self.read(Attributes, owner)), dict):
                    self.write(Item, table, name)
            elif is_immutable_class(descriptor) and descriptor is not property:
                self.write(Field, owner, name)
            else:
                self.use(self.member(kind, name))

    def any_attribute(self, name: str, action: str) -> Any:
        """An attribute of an UNKNOWN object, which may be any that has been used.

        `action` is "read", "write", or "probe" for a read that allows the attribute to be missing.
        """
        while (done := self._names.get((name, action), 0)) < len(self._exposed):
            self._names[name, action], owner = done + 1, self._exposed[done]
            kind: Any = type(owner)
            table = Attributes.get(owner, None)
            has_name = table is not ABSENT and name in table
            if action == "write":
                if has_name or not issubclass(kind, type | ModuleType):
                    self.store_attribute(owner, name)
            elif not name:
                self.open(owner)
            elif has_name or action == "probe" or Member.get(owner if kind is type else kind, name) is not ABSENT:
                self.use(self.attribute(owner, name))
            elif purity.is_foreign_array(kind):
                self.attribute(owner, name)
        return UNKNOWN

    def caught(self, error: BaseException) -> None:
        """Note an exception that reaches the code, which may go on without a missing attribute."""
        if isinstance(error, AttributeError) and error.name:
            self.any_attribute(error.name, "probe")

    def reads_later(self, names: list[Any]) -> None:
        """Note the names that `attrgetter` or `getattr` will read, unseen, from whatever is handed to them."""
        for name in names:
            self._later_names += name.split(".") if type(name) is str else [""]

    def open(self, owner: Any) -> None:
        """Use every attribute of an object, for code that reaches them without naming them."""
        if owner is UNKNOWN:
            self.any_attribute("", "read")
        elif issubclass(type(owner), type):
            names = {name for base in owner.__mro__ for name in vars(base) if name[:2] != "__"}
            for name in sorted(names):
                self.use(self.member(owner, name))
        elif id(owner) in self.found:
            self.use(owner)
            self.use(self.read(Attributes, owner))
            for base in type(owner).__mro__:
                for name in vars(base) if "__slots__" in vars(base) else ():
                    if name[:2] != "__" and hasattr(vars(base)[name], "__objclass__"):
                        self.use(self.read(Field, owner, name))
                        self.write(Field, owner, name)

    def item_key(self, container: Any, key: Any, method: str) -> Any:
        """The key under which `method` finds one `Item`, or UNKNOWN if it does anything else."""
        base = built_in_base(container)
        if (
            base is None
            or not (is_atom(key) or type(key) is type)
            or Member.get(type(container), method) is not Member.get(base, method)
        ):
            return UNKNOWN
        if base in MAPPINGS:
            return key
        if base not in SEQUENCES or type(key) is not int or (key < 0 and (id(container), Whole, None) in self.places):
            return UNKNOWN
        position = key if key >= 0 else key + self.read(Query, container, len)
        return position if position >= 0 else UNKNOWN
