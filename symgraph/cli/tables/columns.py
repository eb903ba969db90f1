"""Sorting a file's columns into features and descriptions. Each decision adds a note for the user."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from symgraph.cli.tables.identifiers import is_id_name, is_record_number, numbers_rows
from symgraph.cli.tables.numerals import column_numbers, is_number, is_word
from symgraph.cli.tables.table import (
    InputError,
    Roles,
    Table,
    as_text,
    completed,
    find_column,
    kept_rows,
    likely_labels,
    listed,
    unique,
)

_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|mean|average):? *")
_FOOTER_ROWS = 3


@dataclass
class Sheet:
    """Columns of any type, as in a CSV, a workbook or a Parquet file."""

    frame: Any  # a data frame with distinct names, indexed by the rows' numbers
    headings: list[str] | None  # as the file has them
    decimal: str = "."
    index: list[str] = field(default_factory=list)  # the columns that the file marks as its index
    written: Callable[[list[str]], Any] | None = None  # gives columns of numbers as the file spells them


@dataclass
class Matrix:
    """An array or a sparse array of numbers, with named vectors that describe its rows and its columns."""

    values: Any
    rows: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)  # the first holds their names


def sheet_table(sheet: Sheet, roles: Roles, notes: list[str]) -> Table:
    frame, names = sheet.frame, list(sheet.frame)
    frame = frame[frame.notna().any(axis=1)]
    if frame.empty:
        raise InputError("it has no rows of data")
    frame = frame[kept_rows(frame.index.to_numpy(), roles, notes)]
    _refuse_units_and_totals(frame)
    labels = None if roles.labels is None else find_column(roles.labels, names)
    ignored, kept = ([find_column(x, names) for x in given] for given in (roles.ignore, roles.keep))

    numbers: dict[str, Any] = {}
    texts: list[str] = []
    ids: list[str] = []
    for name, heading in zip(names, sheet.headings or [""] * len(names), strict=True):
        if name == labels or name in ignored:
            continue
        column, is_nameless = frame[name], sheet.headings is not None and not heading
        if column.isna().all():
            notes.append(f"left out {name!r}, which is empty")
        elif is_id_name(heading) and name not in kept:
            ids.append(name)
        elif (values := column_numbers(column, sheet.decimal, name in kept)) is None:
            texts.append(name)
        elif name not in kept and (
            name in sheet.index
            or is_record_number(heading, values.to_numpy())
            or (name == names[0] and numbers_rows(values, is_nameless))
        ):
            ids.append(name)
        else:
            numbers[name] = values
    if not numbers:
        raise InputError(f"it has no column of numbers among {listed(names)}; --sep names a CSV's separator")
    notes += [f"{name!r} is an id, so it is not a feature (--keep makes it one)" for name in ids]
    if texts:
        notes.append(f"text columns, which are not features: {listed(texts)}")
    labels = labels or likely_labels([x for x in texts if not frame[x].is_unique], list(numbers), notes)
    notes.append(f"features: {listed(list(numbers))}")

    copied = frame[[name for name in names if name == labels or name in ignored + texts + ids]]
    if sheet.written and (numeric := list(copied.select_dtypes("number"))):  # 007 and 1.50 stay as written
        copied = sheet.written(numeric).loc[frame.index].join(copied.drop(columns=numeric))[list(copied)]
    descriptions = {name: as_text(column) for name, column in copied.items()}
    table = Table(np.column_stack(list(numbers.values())), descriptions, labels, notes, list(numbers))
    return completed(table, frame.index.to_numpy(), roles, kept)


def matrix_table(matrix: Matrix, roles: Roles, notes: list[str]) -> Table:
    values, described = matrix.values, dict(matrix.rows)
    given_names = as_text(next(iter(matrix.columns.values()))) if matrix.columns else [""] * values.shape[1]
    names = unique([*described, *(x or f"column {k + 1}" for k, x in enumerate(given_names))])[
        len(described) :
    ]

    def find(given: str) -> str:
        """A number counts the matrix's own columns."""
        return find_column(given, names if re.fullmatch(r"-?\d+", given) else [*described, *names])

    labels = None if roles.labels is None else find(roles.labels)
    kept = list(map(find, roles.keep))
    if aside := [x for x in [labels, *map(find, roles.ignore)] if x and x not in described]:
        for name in aside:
            column = values[:, [names.index(name)]]
            described[name] = (column.toarray() if sparse.issparse(column) else column).ravel()
        values, names = values[:, ~np.isin(names, aside)], [x for x in names if x not in aside]
    rows = np.arange(values.shape[0]) + 1
    if not (is_kept := kept_rows(rows, roles, notes)).all():
        values, rows = values[is_kept], rows[is_kept]
    descriptions = {name: as_text(cells[is_kept]) for name, cells in described.items()}
    repeating = [x for x in matrix.rows if matrix.rows[x].dtype.kind != "f"]
    repeating = [x for x in repeating if 1 < len(set(descriptions[x])) < len(rows)]
    labels = labels or likely_labels(repeating, [], notes)
    return completed(Table(values, descriptions, labels, notes, names), rows, roles, kept)


def _refuse_units_and_totals(frame: Any) -> None:
    """A row of sums would be mapped as an outlier. A word that other rows share is just a label."""
    for _, column in frame.select_dtypes(exclude="number").items():
        for row, cell in column.tail(_FOOTER_ROWS).items():
            if _TOTAL.fullmatch(str(cell)) and (column == cell).sum() == 1:
                raise InputError(
                    f"row {row} ({cell!r}) looks like a total: pass --drop-row {row}, or else rename it"
                )
    first, *below = [as_text(row) for row in frame.head(4).to_numpy(object)] or [[]]
    units = [x for x, *cells in zip(first, *below, strict=True) if is_word(x) and any(map(is_number, cells))]
    if units and not any(map(is_number, first)):
        raise InputError(
            f"row {frame.index[0]} ({listed(units)}) has no numbers, so it looks like a row of units or a "
            f"second header: pass --drop-row {frame.index[0]}"
        )
