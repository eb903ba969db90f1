"""One compilation at a time."""

import gc
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from symgraph_codegen.ir import interning

COMPILE_LOCK = threading.RLock()  # guards the table of interned expressions, and llvmlite

if hasattr(os, "register_at_fork"):
    # A child that was forked while another thread held the lock would hang, so fork waits for it.
    os.register_at_fork(
        before=COMPILE_LOCK.acquire, after_in_parent=COMPILE_LOCK.release, after_in_child=COMPILE_LOCK.release
    )


@contextmanager
def compiling(interned: Mapping[Any, Any] | None = None) -> Iterator[None]:
    """Stages must be built and compiled inside this block. `interned` resumes an earlier compilation."""
    with COMPILE_LOCK, collector_paused(), interning.compilation(interned or {}):
        yield


@contextmanager
def collector_paused() -> Iterator[None]:
    """Nearly all that a compilation makes lives until its end, so collecting meanwhile frees little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
