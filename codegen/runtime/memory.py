"""Where a back end's arrays live, and the scratch memory that programs keep between calls."""

import ctypes
import sys
import threading
import weakref
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import numpy as np


class Memory(Protocol):
    """Kernels work on buffers: NumPy's arrays, or a device library's. Storage holds them wrapped."""

    is_host: bool
    alignment: int  # of each slot in a workspace

    def empty(self, shape: Any, dtype: Any) -> Any:
        """A new buffer."""

    def accepts(self, array: Any) -> bool:
        """Whether a call may pass this object as it is."""

    def upload(self, array: Any) -> Any:
        """An accepted array, in this memory and wrapped. One that is already there is not copied."""

    def download(self, buffer: Any, /) -> Any:
        """The buffer as a NumPy array."""

    def wrap(self, buffer: Any, /) -> Any: ...

    def unwrap(self, array: Any) -> Any: ...

    def current(self) -> AbstractContextManager[Any]:
        """Makes the device current."""

    def synchronise(self) -> None:
        """Wait for the kernels that have been launched."""


class HostMemory(Memory):
    is_host, alignment = True, 64

    def empty(self, shape: Any, dtype: Any) -> Any:
        return np.empty(shape, dtype)

    def accepts(self, array: Any) -> bool:
        return type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned

    def _same(self, array: Any) -> Any:
        return array

    upload = download = wrap = unwrap = _same

    def current(self) -> AbstractContextManager[Any]:
        return self

    def __enter__(self) -> None:
        """There is no device to make current. With `nullcontext`, pdb would stop in the standard library."""

    def __exit__(self, *error: object) -> None:
        pass

    def synchronise(self) -> None:
        pass


HOST_MEMORY = HostMemory()


@cache
def keep_freed_pages() -> None:
    """Let a call's results reuse the pages of dropped ones. Fresh pages can take ten times as long to fill.

    glibc returns free memory to the system once there is twice as much as the largest block that was ever
    freed, counting blocks of up to 32 MB. Two large results that are dropped together are enough. So this
    frees one large block, without touching it. That has no effect if the user has set malloc's thresholds.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(31 << 20))))


class Workspace:
    """The scratch of one running call. Block 0 holds the slots, and each other block one reserved buffer."""

    __slots__ = ("blocks", "memory")

    def __init__(self, memory: Memory, blocks: int) -> None:
        self.memory = memory
        self.blocks: list[Any] = [None] * blocks

    def reserve(self, number: int, size: int, keep: bool = False) -> Any:
        """The block, as at least `size` bytes. With `keep`, it keeps its contents and grows by doubling."""
        old = self.blocks[number]
        if old is not None and len(old) >= size:
            return old
        if keep and old is not None:
            size = max(size, 2 * len(old))
        else:
            old = self.blocks[number] = None  # freed before the new one is allocated
        block = self.memory.empty(size + self.memory.alignment, np.uint8)
        start = -block.ctypes.data % self.memory.alignment if self.memory.is_host else 0
        block = block[start : start + size]
        if old is not None:
            block[: len(old)] = old
        self.blocks[number] = block
        return block

    @property
    def nbytes(self) -> int:
        return sum(len(block) for block in self.blocks if block is not None)


class Spare:
    """Holds a program's workspace between calls. A call takes it out, so a concurrent one makes its own."""

    __slots__ = ("_taking", "workspace")

    def __init__(self, owner: object) -> None:
        self.workspace: Workspace | None = None
        self._taking = threading.Lock()
        SPARES.watch(owner, self)

    def take(self) -> Workspace | None:
        """With no GIL, two threads could both read the workspace before either had removed it."""
        if not self._taking.acquire(blocking=False):
            return None
        try:
            workspace, self.workspace = self.workspace, None
        finally:
            self._taking.release()
        return workspace

    @property
    def nbytes(self) -> int:
        return 0 if (workspace := self.workspace) is None else workspace.nbytes


class Spares:
    """A workspace only grows until it is freed, so measuring before each freeing finds the peak."""

    def __init__(self) -> None:
        self.live: set[Spare] = set()
        self.peak = 0

    def watch(self, owner: object, spare: Spare) -> None:
        self.live.add(spare)
        weakref.finalize(owner, self._forget, spare).atexit = False

    def _forget(self, spare: Spare) -> None:
        self.sizes()
        self.live.remove(spare)

    def sizes(self) -> list[int]:
        sizes = [size for spare in self.live.copy() if (size := spare.nbytes)]
        self.peak = max(self.peak, sum(sizes))
        return sizes

    def free(self) -> None:
        """A running call has taken its workspace, so this is safe at any time."""
        self.sizes()
        for spare in self.live.copy():
            spare.workspace = None


SPARES = Spares()
