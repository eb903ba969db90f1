"""Plain-text tables."""

from collections.abc import Sequence
from typing import Any


class Text(str):
    """A string that a prompt or a notebook shows without quotes and escapes."""

    __repr__ = str.__str__


def shape_text(shape: Sequence[int | None]) -> str:
    return f"({', '.join('?' if size is None else str(size) for size in shape)})"


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Text goes to the left of its column, and numbers to the right."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    columns = range(len(header))
    widths = [max(len(row[n]) for row in cells) for n in columns]
    sides = ["<" if all(isinstance(row[n], str) for row in rows) else ">" for n in columns]
    return "\n".join("  ".join(f"{row[n]:{sides[n]}{widths[n]}}" for n in columns).rstrip() for row in cells)


def _cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"
