"""The rows to map, the flags that say how to read them, and helpers for names and messages."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

LABEL_NAME = re.compile(r"label|class|target|category|cluster", re.IGNORECASE)


class InputError(ValueError):
    """The file cannot be read. The message names the cause and the remedy."""


@dataclass
class Table:
    features: Any  # an array or a CSR array
    descriptions: dict[str, list[str]] = field(default_factory=dict)  # columns that are copied, as text
    labels: str | None = None  # the name of the description that colours the map
    names: list[str] = field(default_factory=list)  # of the features
    ignored: Sequence[str] = ()  # the descriptions that --ignore names
    kept: Sequence[str] = ()  # the features that --keep names


@dataclass(frozen=True)
class Flags:
    """Each field is the command's flag of that name. A column is given by its name or its number."""

    labels: str | None = None
    ignore: Sequence[str] = ()
    keep: Sequence[str] = ()
    drop_row: Sequence[int] = ()
    drop_incomplete: bool = False
    impute: bool = False
    transpose: bool = False
    sheet: str | None = None
    use: str | None = None
    sep: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    encoding: str = "utf-8-sig"


def note(text: str) -> None:
    """Tell the user of a decision."""
    print(text, file=sys.stderr)


def find_column(given: str, names: list[str], kind: str = "column") -> str:
    """The name that `given` spells in any case, or numbers: from 1, or from -1 for the last."""
    for matches in ([x for x in names if x == given], [x for x in names if x.casefold() == given.casefold()]):
        if len(matches) == 1:
            return matches[0]
    if re.fullmatch(r"-?[1-9]\d*", given) and abs(number := int(given)) <= len(names):
        return names[number - 1 if number > 0 else number]
    raise InputError(f"it has no {kind} {given!r}, only {listed(names)}")


def unique(names: Sequence[str]) -> list[str]:
    """The names, with a number for a blank one and a count after a repeated one."""
    result: dict[str, None] = {}
    for name in (x or f"column {k + 1}" for k, x in enumerate(names)):
        candidates = (name if count == 1 else f"{name} ({count})" for count in range(1, len(names) + 1))
        result[next(x for x in candidates if x not in result)] = None
    return list(result)


def as_text(values: Any) -> list[str]:
    """The cells of an array or a series, as a table would show them."""

    def text(value: Any) -> str:
        if isinstance(value, float | np.floating):
            return str(value).removesuffix(".0")
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

    return ["" if is_missing else text(x) for x, is_missing in zip(values, pd.isna(values), strict=True)]


def mention(name: str) -> str:
    """A column, for a message. One without a heading is already named like `column 3`."""
    return name if re.fullmatch(r"column \d+", name) else f"column {name!r}"


def listed(items: Sequence[Any]) -> str:
    if len(items) <= 12:
        return ", ".join(map(repr, items))
    return f"{listed(items[:9])}, ... {items[-1]!r} ({len(items)} in all)"
