"""Sorting a file's columns into features and descriptions, and dealing with missing numbers."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from symgraph.cli.tables.identifiers import is_id_name, is_record_number, numbers_rows
from symgraph.cli.tables.numerals import column_numbers, is_number, is_word
from symgraph.cli.tables.table import (
    LABEL_NAME,
    Flags,
    InputError,
    Table,
    as_text,
    find_column,
    listed,
    mention,
    note,
    unique,
)
from symgraph.manifold.arrays import Array

_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|mean|average):? *")
_FOOTER_ROWS = 3


@dataclass
class Sheet:
    """Columns of numbers or of text, from a CSV, a workbook or a Parquet file."""

    frame: Any  # a data frame with distinct names, indexed by the rows' numbers
    decimal: str | None = None
    index: list[str] = field(default_factory=list)  # the columns that the file marks as row names


@dataclass
class Matrix:
    """An array or a sparse array of numbers, with named vectors that describe its rows and its columns."""

    values: Any
    rows: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)  # the first holds their names


def sheet_table(sheet: Sheet, flags: Flags) -> Table:
    frame, names = sheet.frame.dropna(how="all"), list(sheet.frame)
    frame = frame[_kept_rows(frame.index.to_numpy(), flags)]
    if frame.empty:
        raise InputError("it has no rows of data")
    _refuse_units_and_totals(frame)
    labels = None if flags.labels is None else find_column(flags.labels, names)
    ignored, kept = ([find_column(x, names) for x in given] for given in (flags.ignore, flags.keep))

    numbers, descriptions, texts = {}, {}, []
    for name, column in frame.items():
        is_id = is_id_name(name) and name not in kept
        if name == labels or name in ignored:
            descriptions[name] = as_text(column)
        elif column.isna().all():
            note(f"left out {name!r}, which is empty")
        elif not is_id and (values := column_numbers(column, sheet.decimal, name in kept)) is None:
            descriptions[name] = as_text(column)
            texts.append(name)
        elif is_id or (name not in kept and _identifies_rows(values, sheet)):
            descriptions[name] = as_text(column)
            note(f"{name!r} is an id, so it is not a feature (--keep makes it one)")
        else:
            numbers[name] = values
    if not numbers:
        raise InputError(f"it has no column of numbers among {listed(names)}; --sep names a CSV's separator")
    if texts:
        note(f"text columns, which are not features: {listed(texts)}")
    labels = labels or _likely_labels([x for x in texts if not frame[x].is_unique], list(numbers))
    note(f"features: {listed(list(numbers))}")
    table = Table(np.column_stack(list(numbers.values())), descriptions, labels, list(numbers), ignored, kept)
    return _completed(table, frame.index.to_numpy(), flags)


def matrix_table(matrix: Matrix, flags: Flags) -> Table:
    values, described, columns = matrix.values, dict(matrix.rows), matrix.columns
    if values.dtype.kind not in "biuf" or values.ndim == 0 or 0 in values.shape:
        raise InputError(f"it holds {values.dtype} of shape {values.shape}, and no rows of real numbers")
    values = values.reshape(values.shape[0], -1)
    if flags.transpose:
        values, described, columns = values.T, dict(columns), described
    values = sparse.csr_array(values) if sparse.issparse(values) else values
    headings = unique(as_text(next(iter(columns.values()))) if columns else [""] * values.shape[1])
    names = unique([*described, *headings])[len(described) :]

    def find(given: str) -> str:
        """A number counts the matrix's own columns."""
        return find_column(given, names if re.fullmatch(r"-?\d+", given) else [*described, *names])

    labels = None if flags.labels is None else find(flags.labels)
    ignored, kept = list(map(find, flags.ignore)), list(map(find, flags.keep))
    if aside := [x for x in [labels, *ignored] if x and x not in described]:
        described |= {name: feature(values, names.index(name)) for name in aside}
        values, names = values[:, ~np.isin(names, aside)], [x for x in names if x not in aside]
    rows = np.arange(values.shape[0]) + 1
    if not (is_kept := _kept_rows(rows, flags)).all():
        values, rows = values[is_kept], rows[is_kept]
    descriptions = {name: as_text(cells[is_kept]) for name, cells in described.items()}
    discrete = [x for x in described if described[x].dtype.kind != "f" and x not in ignored]
    labels = labels or _likely_labels([x for x in discrete if 1 < len(set(descriptions[x])) < len(rows)], [])
    return _completed(Table(values, descriptions, labels, names, ignored, kept), rows, flags)


def feature(features: Any, index: int) -> Array:
    column = features[:, [index]]
    return np.asarray(column.toarray() if sparse.issparse(column) else column).ravel()


def _kept_rows(rows: Array, flags: Flags) -> Array:
    """A mask of the row numbers that --drop-row does not name."""
    if absent := [row for row in flags.drop_row if row not in rows]:
        raise InputError(f"--drop-row names row {absent[0]}, which holds no data")
    if flags.drop_row:
        note(f"dropped as asked: row {listed(sorted(set(flags.drop_row)))}")
    return ~np.isin(rows, flags.drop_row)


def _refuse_units_and_totals(frame: Any) -> None:
    """A row of sums would be mapped as an outlier. A word that other rows share is just a label."""
    for _, column in frame.select_dtypes(exclude="number").items():
        for row, cell in column.tail(_FOOTER_ROWS).items():
            if _TOTAL.fullmatch(str(cell)) and (column == cell).sum() == 1:
                raise InputError(
                    f"row {row} ({cell!r}) looks like a total: pass --drop-row {row}, or else rename it"
                )
    first, *below = map(as_text, frame.head(4).to_numpy(object))
    units = [x for x, *cells in zip(first, *below, strict=True) if is_word(x) and any(map(is_number, cells))]
    if units and not any(map(is_number, first)):
        raise InputError(
            f"row {frame.index[0]} ({listed(units)}) has no numbers, so it looks like a row of units or a "
            f"second header: pass --drop-row {frame.index[0]}"
        )


def _identifies_rows(values: Any, sheet: Sheet) -> bool:
    is_first = values.name == sheet.frame.columns[0]
    is_index = values.name in sheet.index
    return is_index or (is_first and numbers_rows(values)) or is_record_number(values.name, values.to_numpy())


def _likely_labels(categories: list[str], features: list[str]) -> str | None:
    if len(categories) == 1:
        note(f"took {categories[0]!r} as the labels")
        return categories[0]
    if categories:
        note(f"to colour the map, pass --labels with one of {listed(categories)}")
    for name in filter(LABEL_NAME.fullmatch, features):
        note(f"{name!r} counts as a feature; if it holds the labels, pass --labels {name}")
    return None


def _completed(table: Table, rows: Array, flags: Flags) -> Table:
    """`table` with a finite number in every cell. `rows` has each row's number."""
    features, size = _narrowed(table.features), len(rows)
    is_sparse = sparse.issparse(features)
    if (is_bad := ~np.isfinite(features.data if is_sparse else features)).any():
        bad = tuple(x[is_bad] for x in features.tocoo().coords) if is_sparse else is_bad.nonzero()
        counts, is_infinite = np.bincount(bad[0], minlength=size), np.isinf(features[bad])
        how_many = f"{np.count_nonzero(counts)} of {size} rows"
        if flags.drop_incomplete:
            note(f"dropped {how_many} as incomplete: {listed(rows[counts > 0].tolist())}")
            whole = np.flatnonzero(counts == 0)
            features, rows = features[whole], rows[whole]
            table.descriptions = {name: [x[k] for k in whole] for name, x in table.descriptions.items()}
        elif counts.max() == features.shape[1] > 1:
            row = rows[counts.argmax()]
            raise InputError(f"row {row} has no numbers: pass --drop-row {row} or --drop-incomplete")
        elif flags.impute and not is_infinite.any():
            from sklearn.impute import SimpleImputer

            features = _narrowed(
                SimpleImputer(strategy="median", keep_empty_features=True).fit_transform(features)
            )
            filled = listed([table.names[k] for k in np.unique(bad[1])])
            note(f"filled {counts.sum():,} cells with their column's median, in {filled}")
        else:
            row, column = (x[is_infinite.argmax()] for x in bad)
            fill = (
                "--impute does not replace infinity" if is_infinite.any() else "Pass --impute to fill it in"
            )
            raise InputError(
                f"row {rows[row]}, {mention(table.names[column])} has no finite number ({how_many} lack "
                f"one). {fill}; --drop-incomplete leaves out such rows, and --ignore the column"
            )
    if flags.drop_row or len(rows) < size:
        table.descriptions = {unique([*table.descriptions, "row"])[-1]: as_text(rows), **table.descriptions}
    table.features = features
    return table


def _narrowed(features: Any) -> Any:
    """In float32 if that is exact, else float64. So a map depends on the numbers, and not on the format."""
    if sparse.issparse(features):
        rows = sparse.csr_array(features)
        return sparse.csr_array((_narrowed(rows.data), rows.indices, rows.indptr), rows.shape)
    with np.errstate(over="ignore"):
        narrow = np.ascontiguousarray(features, "float32")
    is_exact = ((narrow == features) | np.isnan(narrow)).all()
    return narrow if is_exact else np.ascontiguousarray(features, "float64")
