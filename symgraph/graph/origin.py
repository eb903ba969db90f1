"""Where in the user's program a node was built."""

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Origin(NamedTuple):
    file: str
    line: int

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


@contextmanager
def inheriting(origin: Origin) -> Iterator[None]:
    """Give `origin` to the nodes built inside the block, so that rules need not pass it on."""
    token = _inherited.set(origin)
    try:
        yield
    finally:
        _inherited.reset(token)
