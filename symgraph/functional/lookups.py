"""Refusing `x in {1, 2}` and `table.get(x)` in a traced function.

A variable is hashed by identity, so they would find nothing, whatever its value. A hash in Python would slow
every pass over a graph. So variables have one only during a trace whose code has such a lookup.
"""

import sys
from collections.abc import Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock

from symgraph.graph.origin import Origin
from symgraph.graph.shared import SharedVariable
from symgraph.graph.tracing import symbolic_error
from symgraph.graph.variable import Variable

_lines: ContextVar[Set[Origin]] = ContextVar("lookups", default=frozenset())
_lock, _traces = Lock(), 0  # how many traces, on all threads, need the hash


def _checked_hash(x: Variable) -> int:
    frame = sys._getframe(1)
    is_lookup = Origin(frame.f_code.co_filename, frame.f_lineno) in _lines.get()
    if is_lookup and x.ndim == 0 and not isinstance(x, SharedVariable):
        raise symbolic_error(
            f"{x} is symbolic, and has no value to look up in a set or a dict",
            "Use np.isin or np.select. Under sg.jit, an argument that is a Python int keeps its value.",
        )
    return object.__hash__(x)


def _count_trace(change: int) -> None:
    global _traces
    with _lock:
        _traces += change
        Variable.__hash__ = _checked_hash if _traces else object.__hash__  # type: ignore[assignment]


@contextmanager
def refusing_lookups(lines: Set[Origin]) -> Iterator[None]:
    """Inside this block, it is an error for one of `lines` to hash a scalar variable."""
    if not lines:
        yield
        return
    token = _lines.set(lines)
    _count_trace(1)
    try:
        yield
    finally:
        _count_trace(-1)
        _lines.reset(token)
