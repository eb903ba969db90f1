"""Keeping count of the scratch memory that compiled programs hold between calls."""

import weakref
from typing import Any


class Arenas:
    """An arena only grows until it is freed, so a look before each freeing is enough to find the peak."""

    def __init__(self) -> None:
        self.holders: dict[int, list[Any]] = {}  # item 0 of each is its arena, or None
        self.peak = 0

    def watch(self, owner: object, holder: list[Any]) -> None:
        self.holders[id(holder)] = holder
        weakref.finalize(owner, self._forget, id(holder)).atexit = False

    def _forget(self, key: int) -> None:
        self.sizes()
        del self.holders[key]

    def sizes(self) -> list[int]:
        arenas = [holder[0] for holder in self.holders.copy().values()]
        sizes = [arena.nbytes for arena in arenas if arena is not None]
        self.peak = max(self.peak, sum(sizes))
        return sizes

    def free(self) -> None:
        """A running call has taken its arena out of the holder, so this is safe at any time."""
        self.sizes()
        for holder in self.holders.copy().values():
            holder[0] = None


ARENAS = Arenas()
