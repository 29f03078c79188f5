"""The ways in which one Python object holds another. Each can be read without running users' code, and put back."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from types import CellType
from typing import Any

import numpy as np

from tinygrad_de.cpython import cached_results
from tinygrad_de.watching.values import (
    ABSENT,
    MAPPINGS,
    PLAIN,
    arrays_of,
    built_in_base,
    is_record,
    parts_of,
    refill,
    same,
    same_contents,
)

MAX_COPIED_BYTES = 1 << 28
_LONGEST_PATH = 400


class Place(ABC):
    """What `owner` holds under `key`.

    Attributes:
        value: What it held before the watched code touched it.
        path: How the user would write it, such as "config.scale".
        above: The place at which the owner was found.
        read: Whether the code depended on `value`, and `written` whether it may have changed it.
    """

    def __init__(self, owner: Any, key: Any, above: Place | None) -> None:
        self.owner, self.key, self.above = owner, key, above
        self.value, self.read, self.written = self.get(owner, key), False, False
        self.path: str = ((above.path if above else "") + self.word()).lstrip(".")[-_LONGEST_PATH:]

    @staticmethod
    @abstractmethod
    def get(owner: Any, key: Any) -> Any:
        """The present value, or ABSENT."""

    @staticmethod
    def put(owner: Any, key: Any, value: Any) -> None:
        raise TypeError("this place can only be read")

    def now(self) -> Any:
        return self.get(self.owner, self.key)

    def has_changed(self) -> bool:
        return self.written and not same(self.now(), self.value)

    def restore(self) -> None:
        self.put(self.owner, self.key, self.value)

    def word(self) -> str:
        return ""

    @property
    def is_passed(self) -> bool:
        """Whether it is an argument, or inside one with only plain containers between."""
        place = self
        while place.above is not None:
            if not is_record(place.owner):
                return False
            place = place.above
        return type(place) is Argument


class Root(Place):
    """An object that the code reaches by no variable, such as its globals. `key` is its name."""

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        return owner

    def word(self) -> str:
        return str(self.key)


class Argument(Root):
    """`args` or `kwargs`. `key` is that word, and the names of the positional parameters."""

    def word(self) -> str:
        return "argument "


class Item(Place):
    """An entry of a dict or a sequence, and so also an attribute or a global."""

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        if type(owner) is dict:
            return owner.get(key, ABSENT)
        base = built_in_base(owner)
        if base in MAPPINGS:
            return base.get(owner, key, ABSENT)
        return base.__getitem__(owner, key) if key < base.__len__(owner) else ABSENT

    @staticmethod
    def put(owner: Any, key: Any, value: Any) -> None:
        if value is not ABSENT:
            built_in_base(owner).__setitem__(owner, key, value)
        elif Item.get(owner, key) is not ABSENT:
            built_in_base(owner).__delitem__(owner, key)

    def word(self) -> str:
        above = self.above
        if type(above) is Argument:
            names = above.key[1:]
            return str(names[self.key] if type(self.key) is int and self.key < len(names) else self.key)
        is_namespace = type(above) is Attributes or (type(above) is Root and not above.key)
        return f".{self.key}" if is_namespace else f"[{self.key!r:.40}]"


@functools.lru_cache(maxsize=512)
def _getter_in_c(kind: type) -> Any:
    getters = (vars(base).get("__getattribute__") for base in kind.__mro__)
    return next(getter for getter in getters if hasattr(getter, "__objclass__"))


class Attributes(Place):
    """An object's `__dict__`."""

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        return Field.get(owner, "__dict__")


class Field(Place):
    """An attribute that lives outside any `__dict__`: a slot, or a part of a function, a cell or a C object."""

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        kind: Any = type(owner)
        try:
            return _getter_in_c(kind)(owner, key)
        except (AttributeError, ValueError):  # An empty cell raises the second.
            return ABSENT

    @staticmethod
    def put(owner: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            object.__delattr__(owner, key)
        else:
            object.__setattr__(owner, key, value)

    def word(self) -> str:
        return "" if type(self.owner) is CellType else f".{self.key}"


class Closure(Place):
    """One cell of a function, by position."""

    def __init__(self, owner: Any, key: Any, above: Place | None) -> None:
        super().__init__(owner, key, above)
        self.path = owner.__code__.co_freevars[key]

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        return owner.__closure__[key]


class Member(Place):
    """An attribute of a class, its own or inherited."""

    def __init__(self, owner: Any, key: Any, above: Place | None) -> None:
        super().__init__(owner, key, above)
        self.inherited = key not in vars(owner)

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        for base in owner.__mro__:
            if key in (members := base.__dict__):
                return members[key]
        return ABSENT

    @staticmethod
    def put(owner: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            delattr(owner, key)
        else:
            setattr(owner, key, value)

    def restore(self) -> None:
        self.put(self.owner, self.key, ABSENT if self.inherited else self.value)

    def word(self) -> str:
        return f".{self.key}"


class Whole(Place):
    """All the parts of a container. One that is written but not read has only been appended to."""

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        return parts_of(owner)

    @staticmethod
    def put(owner: Any, key: Any, value: Any) -> None:
        refill(owner, value)


class Part(Place):
    """One of the parts of a container, by position, where no plain key leads to it."""

    def __init__(self, whole: Whole, position: int) -> None:
        self.owner, self.key, self.above = whole.owner, position, whole.above
        self.value, self.read, self.written = whole.value[position], False, False
        self.path = f"{whole.path}[...]"

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        parts = parts_of(owner)
        return parts[key] if key < len(parts) else ABSENT


class Contents(Place):
    """Copies of the `arrays_of` an object, or None if it is too large."""

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        arrays = arrays_of(owner)
        return None if arrays[0].nbytes > MAX_COPIED_BYTES else [array.copy() for array in arrays]

    @staticmethod
    def put(owner: Any, key: Any, value: Any) -> None:
        np.copyto(arrays_of(owner)[0], value[0])

    def has_changed(self) -> bool:
        return self.value is not None and not same_contents(self.owner, self.value)


class Query(Place):
    """What only a call gives, such as a length or the object behind a weak reference. `key` is the function."""

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        return key(owner)


class Sifted(Place):
    """The names of the attributes that pass a test, which is `key`."""

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        return tuple([name for name, value in owner.items() if type(value) not in PLAIN and key(value)])


class Cached(Place):
    """The results that a function under `functools.cache` holds. More may come later, but none may go."""

    @staticmethod
    def get(owner: Any, key: Any) -> Any:
        return tuple(cached_results(owner))

    def added(self) -> list[Any]:
        earlier = set(map(id, self.value))
        return [result for result in self.now() if id(result) not in earlier]
