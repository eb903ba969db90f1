"""The loose forms in which users pass arguments: one item or several, a dict or pairs."""

from collections.abc import Mapping
from typing import Any


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def listed(value: Any) -> list[Any]:
    """As `as_list`, but None is no items."""
    return [] if value is None else as_list(value)


def as_pairs(pairs: Any) -> list[tuple[Any, Any]]:
    """A mapping, an iterable of pairs, or None."""
    items = pairs.items() if isinstance(pairs, Mapping) else pairs or ()
    return [(key, value) for key, value in items]


def check_policy(name: str, policy: str) -> None:
    if policy not in ("raise", "warn", "ignore"):
        raise ValueError(f'{name} must be "raise", "warn" or "ignore", not {policy!r}')
