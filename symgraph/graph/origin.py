"""Where a variable was built: on which line of the user's program, and inside which block."""

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_ours(file: str) -> bool:
    """Whether this source file is part of symgraph."""
    return file.startswith(_PACKAGE)


class Origin(NamedTuple):
    file: str
    line: int
    is_derivative: bool = False  # the node is not the user's own: `grad` made it for one on that line

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def with_source(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self}:  {source}" if source else str(self)


_inherited: ContextVar[Origin | None] = ContextVar("origin", default=None)


def current_origin() -> Origin:
    """The inherited origin if there is one, else the innermost frame outside symgraph."""
    if inherited := _inherited.get():
        return inherited
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno)


class inheriting:
    """Give `origin` to the nodes built inside the block, so that rules need not pass it on.

    Every rule that is tried enters one, and a class is several times faster than `contextmanager`.
    """

    __slots__ = ("origin", "token")

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def __enter__(self) -> None:
        self.token = _inherited.set(self.origin)

    def __exit__(self, *error: object) -> None:
        _inherited.reset(self.token)


_recordings: ContextVar[tuple[set[Any], ...]] = ContextVar("recordings", default=())


def record(variable: object) -> None:
    for built in _recordings.get():
        built.add(variable)


@contextmanager
def recording() -> Iterator[set[Any]]:
    """Collect the variables built inside the block. `scan` tells its step from the outer graph this way."""
    built: set[Any] = set()
    token = _recordings.set((*_recordings.get(), built))
    try:
        yield built
    finally:
        _recordings.reset(token)
