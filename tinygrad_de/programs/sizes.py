"""Export and `DataParallel` compare traces at several batch sizes, so for them no size may choose between methods."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ANY_SIZE = ContextVar("any size", default=False)


@contextmanager
def for_any_size() -> Iterator[None]:
    token = _ANY_SIZE.set(True)
    try:
        yield
    finally:
        _ANY_SIZE.reset(token)


def is_for_any_size() -> bool:
    return _ANY_SIZE.get()
