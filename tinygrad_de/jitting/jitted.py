"""A jitted module. This file's code is watched when another function is traced, as the module's own would be."""

from typing import Any


class Forwarding:
    """In all but calls, the object is its `__wrapped__`. So a jitted module can be a layer."""

    __slots__ = ()
    __wrapped__: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]
