"""Tables in text. Their first rows show the layout, and pandas reads the data."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise, zip_longest
from statistics import mode
from typing import Any, TextIO

import pandas as pd

from symgraph.cli.tables.columns import Sheet
from symgraph.cli.tables.identifiers import may_name_records
from symgraph.cli.tables.numerals import MISSING, decimal_mark, is_number, is_word
from symgraph.cli.tables.table import Flags, InputError, find_column, note, unique

Row = list[str]

SEPARATORS = "\t;|, "
_SAMPLE_ROWS, _SAMPLE_CELLS = 300, 200_000
_MARKDOWN = re.compile(r"^ *(?:(?:```|~~~).*|(?=.*\|)(?=.*--)[-:| ]+)$", re.MULTILINE)  # a fence or a rule
_GENES = re.compile(r"(?i)genes?(\b|_|id|name|symbol)")
# Before version 3.1, the default parser of pandas may get the last bits of a number wrong.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.startswith(("2.", "3.0")) else {}


def read_text(text: TextIO, flags: Flags) -> Sheet:
    """Rows are numbered as a spreadsheet shows them."""
    text = without_markdown(text)
    separator = flags.sep or _separator(text, flags.skip_rows)
    if not (sample := _sample(text, separator, flags.skip_rows)):
        raise InputError("it has no rows")
    numbers, rows = list(sample), list(sample.values())
    width = usual_width(rows)
    while len(rows) > 1 and _is_title(rows[0], rows[1:], width):
        note(f"skipped a line above the table: {' '.join(filter(None, rows[0]))!r}")
        del numbers[0], rows[0]
    first = full_header(rows, width)
    has_header = flags.transpose or flags.header
    if has_header is None:
        has_header = _is_header(numbers[0], first, rows[1:], flags)
    if has_header:
        headings, rows, above = first, rows[1:], numbers[0]
    else:
        headings, above = [""] * width, numbers[0] - 1
        note(f"no header: row {numbers[0]} is data")
        if (
            not flags.sep
            and separator == ","
            and all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(x)) for x in rows)
            and width == 2
        ):
            raise InputError(
                f"row {numbers[0]}, {','.join(first)!r}, may be two numbers or one: pass --sep , or --sep ';'"
            )
    decimal = flags.decimal or decimal_mark((cell for row in rows for cell in row), separator)
    for number, row in enumerate(islice(read_rows(text, separator), above, None), above + 1):
        if len(row) > len(headings):  # pandas may cut such a row short without a word
            raise InputError(
                f"row {number} has {len(row)} cells, but the table has {len(headings)} columns: "
                "quote any cell that holds the separator, or pass --sep or --skip-rows"
            )

    corner = headings[0]
    if flags.transpose:
        is_genes = bool(_GENES.match(corner))
        body = filter(any, islice(read_rows(text, separator), above, None))
        columns = zip_longest(["cell" if is_genes else corner, *headings[1:]], *body)
        has_names = not corner or is_genes or may_name_records(corner)  # even if they are numbers
        header = True if flags.header is None and has_names else flags.header
        return read_text(
            as_tsv(columns),
            replace(flags, transpose=False, sep="\t", decimal=decimal, header=header, skip_rows=0),
        )
    if _GENES.match(corner) or re.search("[ACGT]{12}", headings[-1]):
        note("the rows look like genes: to map the cells, pass --transpose")
    names = unique(headings)
    chosen = [find_column(x, names) for x in [flags.labels, *flags.ignore] if x is not None]
    index = names[:1] if has_header and not corner else []  # as pandas and R write theirs
    texts = [x for x, *cells in zip_longest(names, *rows, fillvalue="") if not _are_numbers(cells)]
    as_written = {*chosen, *index, *texts, *filter(may_name_records, names)}  # 007 and 1.50 stay so
    frame = _parse(
        text, above, names, as_written, sep=r"\s+" if separator == " " else separator, decimal=decimal or "."
    )
    return Sheet(frame, decimal, index)


def read_rows(text: TextIO, separator: str) -> Iterator[Row]:
    text.seek(0)
    lines = (line.rstrip() + "\n" for line in text) if separator == " " else text
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def as_tsv(rows: Iterable[Sequence[Any]]) -> TextIO:
    text = io.TextIOWrapper(io.BytesIO(), "utf-8")  # a StringIO takes four bytes for each character
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
    return text


def without_markdown(text: TextIO) -> TextIO:
    """Fences, rules and the bars at the edges are blanked, so that rows keep their numbers."""
    text.seek(0)
    if not _MARKDOWN.search(start := text.read(100_000)):
        return text
    return io.StringIO(re.sub(r"(?m)^ *\|(.*)\| *$", r"\1", _MARKDOWN.sub("", start + text.read())))


def usual_width(rows: list[Row]) -> int:
    return mode(map(len, reversed(rows))) if rows else 0  # the last wins a tie, as titles come first


def full_header(rows: list[Row], width: int) -> Row:
    """The first row, with the blank heading that R omits above row names, or that a final separator needs."""
    first, body = rows[0], [row for row in rows[1:] if len(row) == width]
    if len(first) != width - 1:
        return first
    if not any(row[-1] for row in body):
        return [*first, ""]
    return ["", *first] if _start_with_names(body) else first


def _parse(text: TextIO, above: int, names: list[str], as_written: set[str], **options: Any) -> Any:
    """The rows below the first `above`. Each column is of plain numbers, or of text as it was written."""
    text.seek(0)
    missing = [spell(x) for x in MISSING for spell in (str.lower, str.upper)]
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                text,
                skiprows=above,
                names=names,
                dtype=dict.fromkeys(as_written, str),
                na_values={name: [""] if name in as_written else missing for name in names},
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                **_EXACT_FLOATS,
                **options,
            )
    except pd.errors.ParserError as error:
        raise csv.Error(str(error).strip()) from None
    if mixed := set(frame.select_dtypes(exclude="number")) - as_written:  # partly taken as numbers
        del frame
        return _parse(text, above, names, as_written | mixed, **options)
    return frame.set_axis(frame.index + above + 1)


def _sample(text: TextIO, separator: str, skipped: int) -> dict[int, Row]:
    """The first rows that are not blank, by their numbers."""
    sample: dict[int, Row] = {}
    for number, row in islice(enumerate(read_rows(text, separator), 1), skipped, None):
        if any(cells := [cell.strip() for cell in row]):
            sample[number] = cells
        if len(sample) >= min(_SAMPLE_ROWS, 20 + _SAMPLE_CELLS // (len(row) + 1)):
            break
    return sample


def _separator(text: TextIO, skipped: int) -> str:
    """The first separator that cuts most rows into the same number of cells, with numbers among them."""
    for separator in SEPARATORS:
        try:
            rows = list(_sample(text, separator, skipped).values())
        except csv.Error:  # the wrong separator can leave a quotation open
            continue
        width = usual_width(rows)
        usual = [row for row in rows if len(row) == width]
        if width > 1 and 2 * len(usual) >= len(rows) and any(any(map(is_number, row)) for row in usual):
            return separator
    return ","


def _is_title(row: Row, rest: list[Row], width: int) -> bool:
    filled = [cell for cell in row if cell]
    if is_number(filled[0]) or sum(map(is_number, filled)) > 1:
        return False
    if len(filled) == 1 and row[0]:
        return width > 1 or not is_number(rest[0][0])
    is_header_next = any(len(x) == width and not any(map(is_number, x)) for x in rest[:10])
    return 2 * len(filled) <= width or (is_header_next and (len(filled) < width - 1 or len(row) != width))


def _is_header(number: int, first: Row, rest: list[Row], flags: Flags) -> bool:
    mentioned = [name for name in [flags.labels, *flags.ignore, *flags.keep] if name and not name.isdigit()]
    if set(map(str.casefold, mentioned)) & set(map(str.casefold, first)):
        return True
    columns = zip_longest(first, *rest, fillvalue="")
    above_numbers = [x for x, *cells in columns if _are_numbers(cells)]
    words, numbers = list(filter(is_word, above_numbers)), list(filter(is_number, above_numbers))
    if not numbers:
        return bool(words) or not any(map(is_number, first))
    is_integral = all(cell.isdigit() for row in rest for cell in row if is_number(cell))
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))) and not (first[0] and is_integral):
        return True  # as pandas names columns
    has_corner = not first[0] and _start_with_names(rest)
    if not (words or has_corner or (_counts_up(numbers) and not any(map(_counts_up, rest)))):
        return False
    raise InputError(
        f"row {number} ({', '.join(first[:6])}) may be the header or data: pass --header or --no-header"
    )


def _are_numbers(cells: Row) -> bool:
    """Whether most of them are, missing ones aside."""
    return sum(map(is_number, cells)) > sum(map(is_word, cells))


def _start_with_names(rows: list[Row]) -> bool:
    """Whether the first cells are distinct words or whole numbers."""
    return len({row[0] for row in rows if row[0].isdigit() or is_word(row[0])}) == len(rows)


def _counts_up(row: Row) -> bool:
    """Whether the row's numbers rise in even steps, as years and wavelengths do."""
    values = [float(cell) for cell in row if re.fullmatch(r"\d+(\.\d+)?", cell)]
    steps = {round(b - a, 6) for a, b in pairwise(values)}
    return len(values) > 2 and len(steps) == 1 and steps.pop() > 0
