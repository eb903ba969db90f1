"""How a text table is laid out, judged from its first rows: separator, decimal mark, title and header."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import mode

from symgraph.cli.tables.numerals import MISSING, decimal_mark, is_number, is_word
from symgraph.cli.tables.table import InputError

Row = list[str]

_SEPARATORS = ["\t", ";", "|", ",", " "]
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 300, 300_000


@dataclass(frozen=True)
class Hints:
    """The layout that the user has specified. Each field is the command's flag of that name."""

    sep: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int = 0


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str
    titles: list[str]  # the text above the table
    names: list[str]  # "" for a column without one
    has_header: bool
    rows_above: int  # above the first row of data, blank ones too
    lines_above: int  # the same, unless a cell holds a line break


def find_layout(text: str, hints: Hints, mentioned: list[str]) -> Layout:
    """`mentioned` holds the column names that the user has given: a row with one of them is the header."""
    separator = hints.sep or _separator(text, hints.skip_rows)
    sample = _sample(text, separator, hints.skip_rows)
    if not sample:
        raise InputError("it has no rows")
    width = _usual_width([row for _, _, row in sample])
    titles = []
    while len(sample) > 1 and _is_title(sample[0][2], [row for _, _, row in sample[1:]], width):
        titles.append(" ".join(cell for cell in sample.pop(0)[2] if cell))
    (number, line, first), rest = sample[0], [row for _, _, row in sample[1:]]
    if len(first) == width - 1 and not any(map(is_number, first)):
        first = ["", *first]  # R writes no heading above the row names
    has_header = _is_header(number, first, rest, mentioned) if hints.header is None else hints.header
    body = rest if has_header else [first, *rest]
    if not body:
        raise InputError("it has a header, but no rows of data")
    if not (hints.sep or has_header) and separator == "," and width == 2 and _may_be_one_column(body):
        raise InputError(
            f"row {number + 1}, {','.join(first)!r}, may be two numbers or one: pass --sep , or --sep ';'"
        )
    names = first if has_header else [""] * width
    above = (number + 1, line) if has_header else (number, line - 1 - "".join(first).count("\n"))
    decimal = hints.decimal or decimal_mark((cell for row in body for cell in row), separator)
    return Layout(separator, decimal, titles, names, has_header, *above)


def lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _sample(text: str, separator: str, skipped: int) -> list[tuple[int, int, Row]]:
    """The first rows that are not blank, each with its index and the number of its last line."""
    reader = csv.reader(lines(text), delimiter=separator, skipinitialspace=True)
    rows = ((number, reader.line_num, [cell.strip() for cell in row]) for number, row in enumerate(reader))
    count = min(20 + _SAMPLE_CHARACTERS * text.count("\n") // (len(text) + 1), _SAMPLE_ROWS)  # fewer if long
    found = list(islice((x for x in islice(rows, skipped, None) if any(x[2])), count))
    for _, _, row in found:
        if separator == " " and not row[-1]:
            row.pop()
    return found


def _separator(text: str, skipped: int) -> str:
    """The first separator that cuts most rows into the same number of cells, with numbers among them."""
    for separator in _SEPARATORS:
        try:
            rows = [row for _, _, row in _sample(text, separator, skipped)]
        except csv.Error:  # the wrong separator can leave a quotation open
            continue
        width = _usual_width(rows)
        usual = [row for row in rows if len(row) == width]
        if width > 1 and 2 * len(usual) >= len(rows) and any(any(map(is_number, row)) for row in usual):
            return separator
    return ","


def _usual_width(rows: list[Row]) -> int:
    return mode(map(len, reversed(rows))) if rows else 0  # the last wins a tie, as titles come first


def _is_title(row: Row, rest: list[Row], width: int) -> bool:
    filled = [cell for cell in row if cell]
    if is_number(filled[0]) or sum(map(is_number, filled)) > 1:
        return False
    if len(filled) == 1 and row[0]:
        return width > 1 or not is_number(rest[0][0])
    is_header_next = any(len(x) == width and not any(map(is_number, x)) for x in rest[:10])
    return (
        2 * len(filled) <= width
        or (len(filled) < width - 1 and is_header_next)
        or (len(row) != width and is_header_next)
    )


def _is_header(number: int, first: Row, rest: list[Row], mentioned: list[str]) -> bool:
    if {name.casefold() for name in mentioned if not name.isdigit()} & {cell.casefold() for cell in first}:
        return True
    columns = [
        [row[k] for row in rest if k < len(row) and row[k].lower() not in MISSING] for k in range(len(first))
    ]
    above_numbers = [
        x for x, cells in zip(first, columns, strict=True) if 2 * sum(map(is_number, cells)) > len(cells)
    ]
    words = [cell for cell in above_numbers if is_word(cell)]
    numbers = [cell for cell in above_numbers if is_number(cell)]
    if not numbers:
        return bool(words) or not any(map(is_number, first))
    is_integral = all(cell.isdigit() for row in rest for cell in row if is_number(cell))
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))) and not (first[0] and is_integral):
        return True  # as pandas names columns
    if not words and not (_counts_up(numbers) and not any(map(_counts_up, rest))):
        return False
    raise InputError(
        f"row {number + 1} ({', '.join(first[:6])}) may be the header or data: pass --header or --no-header"
    )


def _counts_up(row: Row) -> bool:
    """Whether the row's numbers rise in even steps, as years and wavelengths do."""
    values = [float(cell) for cell in row if re.fullmatch(r"\d+(\.\d+)?", cell)]
    steps = {round(b - a, 6) for a, b in pairwise(values)}
    return len(values) > 2 and len(steps) == 1 and steps.pop() > 0


def _may_be_one_column(rows: list[Row]) -> bool:
    return all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(row)) for row in rows)
