"""Reading a text file of labels: one on each line, or a column of a table, perhaps under a header."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from symgraph.cli.tables.identifiers import is_id_name
from symgraph.cli.tables.layout import Row
from symgraph.cli.tables.numerals import is_number
from symgraph.cli.tables.table import LABEL_NAME, InputError, Table, find_column, listed, unique

_HEADING = re.compile(rf"(?i)({LABEL_NAME.pattern})(e?s)?|(.*[ _.])?(label|name|type)s?|group|species")


@dataclass(frozen=True)
class _Column:
    name: str
    cells: list[str]
    is_index: bool  # the header leaves it unnamed, as pandas and R do their row names


def labels_from(text: str, table: Table, chosen: str | None) -> tuple[str | None, list[str]]:
    """The labels' heading, if any, and a label for each row of `table`, whose notes get each decision.

    `chosen` is the name or number of the file's column that holds them.
    """
    size, rows = table.features.shape[0], _rows(text.rstrip().split("\n"), table)
    # In a single column, a blank line is a missing label if the count needs it.
    filled = [row for row in rows if any(row)]
    if not filled:
        raise InputError("it has no labels")
    needs_blanks = len(rows[0]) == 1 and (
        len(rows) == size + (1 if _has_header(rows, table, chosen) else 0) and any(rows[0])
    )
    rows = rows if needs_blanks else filled
    has_header = _has_header(rows, table, chosen)
    headings = rows[0] if has_header else [""] * len(rows[0])
    names = unique(headings)
    body = rows[1:] if has_header else rows
    columns = [
        _Column(name, [row[k] for row in body], has_header and not headings[k])
        for k, name in enumerate(names)
    ]
    if has_header:
        table.notes.append(f"the labels file has a header: {listed(headings)}")

    if chosen is not None:
        labels = columns[names.index(find_column(chosen, names))]
    elif (likely := _likely_labels(columns, table)) is not None:
        labels = likely
    else:
        raise InputError(
            f"it has {len(columns)} columns ({listed(rows[0])}) of {len(rows):,} labels for {size:,} rows, "
            "counting any header: choose one with --labels COLUMN, or quote labels that hold the separator"
        )
    keys = [column for column in columns if column is not labels]
    if keys:
        table.notes.append(f"took the labels from {labels.name!r} of the labels file")
    heading = labels.name if has_header and not labels.is_index else None
    if (matched := _matched(labels, keys, table)) is not None:
        return heading, matched
    if len(labels.cells) != size:
        start = f"below the header {listed(headings)}" if has_header else f"from {labels.cells[0]!r} on"
        raise InputError(f"it has {len(labels.cells):,} labels for {size:,} rows, {start}")
    if chosen is None and (shuffled := [key for key in keys if _is_shuffled_count(key.cells)]):
        raise InputError(
            f"{shuffled[0].name!r} numbers its rows out of order, and the table has no such ids: sort it, or "
            f"pass --labels {columns.index(labels) + 1} to take the labels in the order that they have"
        )
    return heading, labels.cells


def _rows(lines: list[str], table: Table) -> list[Row]:
    """The cells, in rows of one length."""
    filled = [line for line in lines if line.strip()]
    for separator in "\t;|,":
        widths = Counter(len(_cells(line, separator)) for line in filled)
        width, count = widths.most_common(1)[0] if filled else (0, 0)
        if width < 2 or count < 0.8 * len(filled):
            continue
        rows = [_cells(line, separator) for line in lines]
        is_spaced = separator == "," and all(", " in line for line in filled if "," in line)
        if is_spaced and not _start_with_ids(rows, table):
            break  # prose, as in "Paris, France"
        if len(rows[0]) == width - 1:
            rows[0].insert(0, "")  # R writes no heading above the row names
        for number, row in enumerate(rows, 1):
            if any(row[width:]):
                raise InputError(f"row {number} has {len(row)} cells, but the others have {width}")
        columns = [[row[k] if k < len(row) else "" for row in rows] for k in range(width)]
        return list(map(list, zip(*filter(any, columns), strict=True)))
    pairs = [line.split(maxsplit=1) for line in filled]
    if all(len(pair) == 2 for pair in pairs) and _start_with_ids(pairs, table):
        return [[_unquoted(cell) for cell in pair] for pair in pairs]
    return [[_unquoted(line)] for line in lines]


def _cells(line: str, separator: str) -> Row:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def _start_with_ids(rows: list[Row], table: Table) -> bool:
    """Whether the rows are distinct ids followed by labels that repeat. If so, they are two columns."""
    body = [row for row in rows if len(row) > 1][1:]
    ids, rest = [row[0] for row in body], {row[1] for row in body}
    is_known = any(set(ids) <= set(cells) for cells in table.descriptions.values())
    has_digits = all(re.search(r"\d", cell) for cell in ids)
    return _are_distinct(ids) and 1 < len(rest) < len(body) and (is_known or has_digits)


def _has_header(rows: list[Row], table: Table, chosen: str | None) -> bool:
    """A heading differs from every cell below it, and either looks like one or is the one extra row."""
    holds_data = any(
        is_number(cell) or any(cell in cells for cells in table.descriptions.values() if len(rows[0]) > 1)
        for cell in filter(None, rows[0])
    )
    for heading, *cells in zip(*rows, strict=True):
        if heading in cells or not cells or is_number(heading):
            continue
        is_chosen = chosen is not None and heading.casefold() == chosen.casefold()
        if is_chosen or _HEADING.fullmatch(heading) or is_id_name(heading):
            return True
        is_above_numbers = all(is_number(cell) for cell in cells if cell)
        is_one_too_many = len(cells) == table.features.shape[0]
        if len(rows[0]) > 1 and not heading and (is_one_too_many or _is_count(cells)):
            return True  # pandas leaves its index unnamed
        if not holds_data and is_above_numbers and len(rows[0]) > 1:
            return True
        if not holds_data and is_one_too_many and (is_above_numbers or not _are_distinct(cells)):
            return True
    return False


def _likely_labels(columns: list[_Column], table: Table) -> _Column | None:
    """The only column that is not an id; else the only one named like labels, or with repeated values."""
    if len(columns) == 1:
        return columns[0]
    others = [column for column in columns if not _is_id(column, table)]
    named = [column for column in others if LABEL_NAME.fullmatch(column.name)]
    repeating = [column for column in others if not _are_distinct(column.cells)]
    return next((found[0] for found in (others, named, repeating) if len(found) == 1), None)


def _is_id(column: _Column, table: Table) -> bool:
    is_known = any(set(cells) <= set(column.cells) for cells in table.descriptions.values())
    is_evident = column.is_index or is_id_name(column.name) or _is_count(column.cells)
    return is_evident or (is_known and _are_distinct(column.cells))


def _matched(labels: _Column, keys: list[_Column], table: Table) -> list[str] | None:
    """The labels in the table's order, if both files have a column of the same ids."""
    pairs = [(key, name) for key in keys for name in table.descriptions]
    pairs.sort(key=lambda pair: (pair[0].name.casefold() != pair[1].casefold(), _is_count(pair[0].cells)))
    for key, name in pairs:
        ids, is_same_name = table.descriptions[name], key.name.casefold() == name.casefold()
        if ids == key.cells and _are_distinct(ids):
            return labels.cells
        if key.is_index and not is_same_name and _is_count(key.cells):
            continue  # it only counts the file's own rows
        label_of = dict(zip(key.cells, labels.cells, strict=True))
        absent = [cell for cell in ids if cell not in label_of]
        if not _are_distinct(key.cells):
            if is_same_name and _are_distinct(ids):
                twice = Counter(key.cells).most_common(1)[0][0]
                raise InputError(f"it has more than one row for {twice!r} of the column {name!r}")
        elif not absent:
            table.notes.append(f"matched the labels to the rows by {name!r}")
            return [label_of[cell] for cell in ids]
        elif (is_same_name and not name.startswith("column ")) or (
            2 * len(absent) < len(ids) and not _is_count(key.cells)
        ):
            raise InputError(f"it has no label for {listed(absent)} of the column {name!r}")
    return None


def _are_distinct(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells)


def _is_count(cells: list[str]) -> bool:
    """Whether the cells number the rows, from 0 or from 1."""
    return any(cells == [str(first + k) for k in range(len(cells))] for first in (0, 1))


def _is_shuffled_count(cells: list[str]) -> bool:
    return not _is_count(cells) and _is_count(sorted(cells, key=lambda cell: (len(cell), cell)))
