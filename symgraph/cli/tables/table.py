"""The rows to map, whatever file they came from, and the checks that every file gets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from symgraph.cli.tables.identifiers import suspects
from symgraph.manifold.arrays import Array

LABEL_NAME = re.compile(r"label|class|target|category|cluster", re.IGNORECASE)


class InputError(ValueError):
    """The file cannot be read. The message names the cause and the remedy."""


@dataclass
class Table:
    features: Any  # an array or a CSR array
    descriptions: dict[str, list[str]] = field(default_factory=dict)  # columns that are copied, as text
    labels: str | None = None  # the name of the description that colours the map
    notes: list[str] = field(default_factory=list)  # each decision made, for the user to see
    names: list[str] = field(default_factory=list)  # of the features
    possible_ids: list[str] = field(default_factory=list)  # features that may be record numbers


@dataclass(frozen=True)
class Roles:
    """The flags that pick columns and rows. A column is given by its name, or by its number from 1."""

    labels: str | None = None
    ignore: Sequence[str] = ()
    keep: Sequence[str] = ()
    drop_row: Sequence[int] = ()
    drop_incomplete: bool = False
    impute: bool = False


def kept_rows(rows: Array, roles: Roles, notes: list[str]) -> Array:
    """A mask of the row numbers that --drop-row does not name."""
    if absent := [row for row in roles.drop_row if row not in rows]:
        raise InputError(f"--drop-row names row {absent[0]}, which holds no data")
    if roles.drop_row:
        notes.append(f"dropped as asked: row {listed(sorted(set(roles.drop_row)))}")
    return ~np.isin(rows, roles.drop_row)


def completed(table: Table, rows: Array, roles: Roles, kept: Sequence[str]) -> Table:
    """`table` with a finite number in every cell. `rows` has each row's number, and --keep names `kept`."""
    table.features = features = _narrowed(table.features)
    is_sparse, size = sparse.issparse(features), len(rows)
    is_bad = ~np.isfinite(features.data if is_sparse else features)
    if is_bad.any():
        bad_rows, bad_columns = (
            [x[is_bad] for x in features.tocoo().coords] if is_sparse else is_bad.nonzero()
        )
        counts = np.bincount(bad_rows, minlength=size)
        if roles.drop_incomplete:
            table.notes.append(
                f"dropped {np.count_nonzero(counts)} of {size} rows as incomplete: "
                f"{listed(rows[counts > 0].tolist())}"
            )
            whole = np.flatnonzero(counts == 0)
            table.features, rows = features[whole], rows[whole]
            table.descriptions = {name: [x[k] for k in whole] for name, x in table.descriptions.items()}
        elif counts.max() == features.shape[1] > 1:
            row = rows[counts.argmax()]
            raise InputError(f"row {row} has no numbers: pass --drop-row {row} or --drop-incomplete")
        elif roles.impute and not np.isinf(features[bad_rows, bad_columns]).any():
            from sklearn.impute import SimpleImputer

            imputer = SimpleImputer(strategy="median", keep_empty_features=True)
            table.features = _narrowed(imputer.fit_transform(features))
            filled = listed([table.names[k] for k in np.unique(bad_columns)])
            table.notes.append(f"filled {len(bad_rows):,} cells with their column's median, in {filled}")
        else:
            at = np.isinf(features[bad_rows, bad_columns]).argmax() if roles.impute else 0
            fill = "--impute does not replace infinity" if roles.impute else "Pass --impute to fill it in"
            raise InputError(
                f"row {rows[bad_rows[at]]}, {mention(table.names[bad_columns[at]])} has no finite number "
                f"({np.count_nonzero(counts)} of {size} rows lack one). {fill}; --drop-incomplete leaves "
                "out such rows, and --ignore the column"
            )
    if roles.drop_row or len(rows) < size:
        table.descriptions = {unique([*table.descriptions, "row"])[-1]: as_text(rows), **table.descriptions}
    tidy_labels(table)
    if not is_sparse:
        table.possible_ids = [x for x in suspects(table.features, table.names) if x not in kept]
    return table


def tidy_labels(table: Table) -> None:
    """Strip the spaces around each description, and say which labels may be meant as one."""
    spellings: dict[str, list[str]] = {}
    for label in dict.fromkeys(table.descriptions[table.labels]) if table.labels else []:
        spellings.setdefault("".join(label.casefold().split()), []).append(label)
    if alike := [labels for labels in spellings.values() if len(labels) > 1]:
        more = f", and {len(alike) - 5} more" if len(alike) > 5 else ""
        table.notes.append(
            f"some labels differ only by case or spaces: {'; '.join(map(listed, alike[:5]))}{more}. "
            "Spaces around a label are ignored, but other spellings get a colour each"
        )
    table.descriptions = {name: [x.strip() for x in cells] for name, cells in table.descriptions.items()}


def _narrowed(features: Any) -> Any:
    """In float32 if that is exact, else float64. So a map depends on the numbers, and not on the format."""
    if sparse.issparse(features):
        rows = sparse.csr_array(features)
        return sparse.csr_array((_narrowed(rows.data), rows.indices, rows.indptr), rows.shape)
    with np.errstate(over="ignore"):
        narrow = np.ascontiguousarray(features, "float32")
    is_exact = ((narrow == features) | np.isnan(narrow)).all()
    return narrow if is_exact else np.ascontiguousarray(features, "float64")


def likely_labels(categories: list[str], features: list[str], notes: list[str]) -> str | None:
    if len(categories) == 1:
        notes.append(f"took {categories[0]!r} as the labels")
        return categories[0]
    if categories:
        notes.append(f"to colour the map, pass --labels with one of {listed(categories)}")
    for name in filter(LABEL_NAME.fullmatch, features):
        notes.append(f"{name!r} counts as a feature; if it holds the labels, pass --labels {name}")
    return None


def find_column(given: str, names: list[str]) -> str:
    """The name that `given` spells in any case, or numbers: from 1, or from -1 for the last."""
    for matches in ([x for x in names if x == given], [x for x in names if x.casefold() == given.casefold()]):
        if len(matches) == 1:
            return matches[0]
    if re.fullmatch(r"-?[1-9]\d*", given) and abs(number := int(given)) <= len(names):
        return names[number - 1 if number > 0 else number]
    raise InputError(f"it has no column {given!r}, only {listed(names)}")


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
