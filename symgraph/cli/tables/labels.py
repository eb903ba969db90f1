"""Reading a text file of labels: one on each line, or a column of a table, perhaps under a header."""

import re
from collections import Counter
from itertools import zip_longest
from typing import TextIO

from symgraph.cli.tables.identifiers import is_id_name
from symgraph.cli.tables.numerals import is_number
from symgraph.cli.tables.table import (
    LABEL_NAME,
    InputError,
    Table,
    find_column,
    listed,
    mention,
    note,
    unique,
)
from symgraph.cli.tables.text import SEPARATORS, Row, full_header, read_rows, usual_width, without_markdown

Columns = dict[str, list[str]]

_HEADING = re.compile(rf"(?i)({LABEL_NAME.pattern})(e?s)?|(.*[ _.])?(label|name|type)s?|group|species")


def labels_from(text: TextIO, table: Table, chosen: str | None) -> tuple[str | None, list[str]]:
    """The labels' heading, if any, and a label for each row of `table`. `chosen` is their column."""
    size, rows = table.features.shape[0], _rows(without_markdown(text), table)
    if not (filled := list(filter(any, rows))):
        raise InputError("it has no labels")
    # In a single column, a blank line is a missing label if the count needs it.
    if not (len(rows[0]) == 1 and any(rows[0]) and len(rows) == size + int(_has_header(rows, table, chosen))):
        rows = filled
    if has_header := _has_header(rows, table, chosen):
        note(f"the labels file has a header: {listed(rows[0])}")
    headings = rows.pop(0) if has_header else [""] * len(rows[0])
    names = unique(headings)
    columns = {name: [row[k] for row in rows] for k, name in enumerate(names)}
    index = names[0] if has_header and not headings[0] else None  # pandas and R leave theirs unnamed

    name = _likely_labels(columns, index, table) if chosen is None else find_column(chosen, names)
    labels, heading = columns.pop(name), headings[names.index(name)] or None
    if (matched := _matched(labels, columns, table)) is not None:
        return heading, matched
    if len(labels) != size:
        start = f"below the header {listed(headings)}" if has_header else f"from {labels[0]!r} on"
        raise InputError(f"it has {len(labels):,} labels for {size:,} rows, {start}")
    has_ids = any(map(_are_text_ids, table.descriptions.values()))
    for key, cells in columns.items() if chosen is None else []:
        is_shuffled = not _is_count(cells) and _is_count(sorted(cells, key=lambda x: (len(x), x)))
        if is_shuffled or (has_ids and _are_text_ids(cells)):
            raise InputError(
                f"the table lacks the ids of {mention(key)}, such as {cells[0]!r}, so the labels may be out "
                f"of order: pass --labels {names.index(name) + 1} to take them in the order that they have"
            )
    if columns:
        note(f"took the labels from {name!r} in their order, as the two files have no ids in common")
    return heading, labels


def _rows(text: TextIO, table: Table) -> list[Row]:
    """The cells, in rows of one length. A space or ", " separates only after ids, not in "Oslo, Norway"."""
    text.seek(0)
    has_prose_commas = not re.search(",(?! )", text.read())
    for separator in SEPARATORS:
        rows = _stripped(list(read_rows(text, separator)))
        if separator == " ":
            rows = [[row[0], " ".join(row[1:])] if len(row) > 2 else row for row in rows]
        width = usual_width(filled := list(filter(any, rows)))
        if width < 2 or sum(len(row) == width for row in filled) < 0.8 * len(filled):
            continue
        if (separator == " " or (separator == "," and has_prose_commas)) and not _start_with_ids(rows, table):
            break
        rows[0] = full_header(rows, width)
        for number, row in enumerate(rows, 1):
            if any(row[width:]):
                raise InputError(f"row {number} has {len(row)} cells, but the others have {width}")
        return list(map(list, zip(*filter(any, zip_longest(*rows, fillvalue="")), strict=True)))
    return [[" ".join(row)] for row in _stripped(list(read_rows(text, "\t")))]


def _stripped(rows: list[Row]) -> list[Row]:
    """Without the spaces around cells, and without blank rows at the end."""
    rows = [[cell.strip() for cell in row] for row in rows]
    while rows and not any(rows[-1]):
        rows.pop()
    return rows


def _start_with_ids(rows: list[Row], table: Table) -> bool:
    """Whether the rows are distinct ids followed by labels that repeat."""
    body = [row for row in rows if len(row) > 1][1:]
    ids, rest = [row[0] for row in body], {row[1] for row in body}
    is_known = any(set(ids) <= set(cells) for cells in table.descriptions.values())
    has_digits = all(re.search(r"\d", cell) for cell in ids)
    return _are_distinct(ids) and 1 < len(rest) < len(body) and (is_known or has_digits)


def _has_header(rows: list[Row], table: Table, chosen: str | None) -> bool:
    """A heading differs from every cell below it, and either looks like one or is the one extra row."""
    is_wide, is_one_too_many = len(rows[0]) > 1, len(rows) == table.features.shape[0] + 1
    known = table.descriptions.values() if is_wide else []
    holds_data = any(is_number(x) or any(x in cells for cells in known) for x in filter(None, rows[0]))
    for heading, *cells in zip(*rows, strict=True):
        if heading in cells or not cells or is_number(heading):
            continue
        is_chosen = chosen is not None and heading.casefold() == chosen.casefold()
        if is_chosen or _HEADING.fullmatch(heading) or is_id_name(heading):
            return True
        if is_wide and not heading and (is_one_too_many or _is_count(cells)):
            return True  # pandas leaves its index unnamed
        is_above_numbers = all(map(is_number, filter(None, cells)))
        if not holds_data and (
            is_wide or is_one_too_many if is_above_numbers else is_one_too_many and not _are_distinct(cells)
        ):
            return True
    return False


def _likely_labels(columns: Columns, index: str | None, table: Table) -> str:
    """The only column that is not an id; else the only one named like labels, or with repeated values."""

    def is_id(name: str, cells: list[str]) -> bool:
        is_known = any(set(ids) <= set(cells) for ids in table.descriptions.values())
        return name == index or is_id_name(name) or _is_count(cells) or (is_known and _are_distinct(cells))

    others = [name for name, cells in columns.items() if not is_id(name, cells)]
    repeating = [name for name in others if not _are_distinct(columns[name])]
    for names in (list(columns), others, list(filter(LABEL_NAME.fullmatch, others)), repeating):
        if len(names) == 1:
            return names[0]
    raise InputError(
        f"it has {len(columns)} columns ({listed(list(columns))}): choose one with --labels COLUMN, or quote "
        "labels that hold the separator"
    )


def _matched(labels: list[str], keys: Columns, table: Table) -> list[str] | None:
    """The labels in the table's order, if both files have a column of the same ids."""
    named = {key: key.casefold() for key in keys if not re.fullmatch(r"column \d+", key)}
    pairs = [(key, name, named.get(key) == name.casefold()) for key in keys for name in table.descriptions]
    for key, name, is_same_name in sorted(pairs, key=lambda x: (not x[2], _is_count(keys[x[0]]))):
        ids, cells = [x.strip() for x in table.descriptions[name]], keys[key]
        label_of = dict(zip(cells, labels, strict=True))
        absent = [cell for cell in ids if cell not in label_of]
        if key not in named and _is_count(cells) and ids != cells:  # it may only count the file's own rows
            if not absent and _are_distinct(ids):
                raise InputError(
                    f"{key} may count its rows, or match the table's {mention(name)}: delete it to take the "
                    "labels in order, or give the two columns one heading"
                )
        elif len(label_of) < len(cells):
            if is_same_name and _are_distinct(ids):
                twice = Counter(cells).most_common(1)[0][0]
                raise InputError(f"it has more than one row for {twice!r} of the column {name!r}")
        elif not absent:
            note(f"matched the labels to the rows by {name!r}")
            return [label_of[cell] for cell in ids]
        elif is_same_name or (2 * len(absent) < len(ids) and not _is_count(cells)):
            raise InputError(f"it has no label for {listed(absent)} of the column {name!r}")
    return None


def _are_distinct(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells)


def _are_text_ids(cells: list[str]) -> bool:
    return not is_number(cells[0]) and _are_distinct(cells)


def _is_count(cells: list[str]) -> bool:
    """Whether the cells number the rows, from 0 or from 1."""
    return any(all(cell == str(k) for k, cell in enumerate(cells, first)) for first in (0, 1))
