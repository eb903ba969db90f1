"""Equal expressions are one object, so comparing and merging them is free."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

TABLE: dict[Any, Any] = {}


@contextmanager
def compilation() -> Iterator[None]:
    """Forget the interned expressions afterwards. The caller holds the compile lock."""
    try:
        yield
    finally:
        TABLE.clear()
