"""Tables in text, through pandas: CSV, TSV, Markdown, and the cells of a workbook."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

import pandas as pd

from symgraph.cli.tables.columns import Sheet, sheet_table
from symgraph.cli.tables.identifiers import is_id_name
from symgraph.cli.tables.layout import Hints, Layout, find_layout, lines
from symgraph.cli.tables.table import InputError, Roles, Table, unique

_MARKDOWN = re.compile(r"^ *(?:(?:```|~~~).*|(?=.*\|)(?=.*--)[-:| ]+)$", re.MULTILINE)  # a fence or a rule
# Before version 3.1, the default parser of pandas may get the last bits of a number wrong.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.startswith(("2.", "3.0")) else {}
_PIECE = 1 << 24  # characters; pandas takes several times the memory of the text that it parses


def read_table(text: str, hints: Hints, roles: Roles) -> Table:
    text = without_markdown(text)
    layout = find_layout(text, hints, [*filter(None, [roles.labels]), *roles.ignore, *roles.keep])
    names = unique(layout.names)
    notes = [f"skipped a line above the table: {title!r}" for title in layout.titles]
    if not layout.has_header:
        notes.append(f"no header: row {layout.rows_above + 1} is data")

    def written(columns: list[str]) -> Any:
        return _parse(text, layout, names, usecols=columns, dtype=str)

    frame = _parse(text, layout, names)
    if mixed := list(frame.select_dtypes(exclude="number")):  # one piece may have taken them as numbers
        frame[mixed] = written(mixed)
    headings = layout.names if layout.has_header else None
    return sheet_table(Sheet(frame, headings, layout.decimal, written=written), roles, notes)


def transposed(text: str, hints: Hints) -> tuple[str, Hints]:
    """The table with a row for each of its columns, and the hints for reading that."""
    text = without_markdown(text)
    layout = find_layout(text, replace(hints, header=True), [])
    body = islice(lines(text), layout.lines_above, None)
    corner, *names = layout.names
    has_genes = bool(re.match(r"(?i)genes?(\b|_|id|name|symbol)", corner))
    has_names = not corner or is_id_name(corner) or has_genes  # even if they are numbers
    cells = csv.reader(body, delimiter=layout.separator, skipinitialspace=True)
    rows = [["cell" if has_genes else corner, *names], *filter(any, cells)]
    header = True if hints.header is None and has_names else hints.header
    return as_csv(zip_longest(*rows)), Hints("\t", layout.decimal, header)


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
    return text.getvalue()


def without_markdown(text: str) -> str:
    """Fences, rules and the bars at the edges are blanked, so that rows keep their numbers."""
    if not _MARKDOWN.search(text[:100_000]):
        return text
    return re.sub(r"(?m)^ *\|(.*)\| *$", r"\1", _MARKDOWN.sub("", text))


def _parse(text: str, layout: Layout, names: list[str], **options: Any) -> Any:
    """The rows of data, indexed by their numbers in a spreadsheet."""
    # Given a full first row, pandas refuses any longer row, and does not take a column as the index.
    filler = layout.separator.join(["0"] * len(names))
    frames, above = [], layout.rows_above
    for piece in _pieces(text, sum(map(len, islice(lines(text), layout.lines_above)))):
        try:
            frame = pd.read_csv(
                io.BytesIO(f"{filler}\n{piece}".encode()),
                sep=r"\s+" if layout.separator == " " else layout.separator,
                decimal=layout.decimal,
                names=names,
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
                **_EXACT_FLOATS,
                **options,
            ).iloc[1:]
        except pd.errors.ParserError as error:
            if found := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error)):
                width, line, cells = map(int, found.groups())
                raise InputError(
                    f"row {line - 1 + above} has {cells} cells, but the table has {width} columns: "
                    "quote any cell that holds the separator, or pass --sep or --skip-rows"
                ) from None
            raise InputError(f"a quotation mark may not be closed ({str(error).strip()})") from None
        frames.append(frame.set_axis(frame.index + above))
        above += len(frame)
    return pd.concat(frames)


def _pieces(text: str, start: int) -> Iterator[str]:
    """The text from `start` on, cut at ends of lines that are outside quotation marks."""
    end, quotes = start, 0
    while end < len(text):
        previous, end = end, text.find("\n", end + _PIECE) + 1 or len(text)
        quotes += text.count('"', previous, end)
        if quotes % 2 == 0 or end == len(text):
            yield text[start:end]
            start = end
