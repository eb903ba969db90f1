"""The map as a CSV, with the columns that describe its rows."""

import csv
from pathlib import Path

from symgraph.cli.tables.numerals import is_number
from symgraph.cli.tables.table import Table, unique
from symgraph.manifold.arrays import Array


def write_coordinates(path: Path, points: Array, table: Table) -> None:
    axes = [f"tsne{axis}" for axis in range(points.shape[1])]
    header = unique([*axes, *table.descriptions])
    # A spreadsheet needs a byte-order mark to read the file as UTF-8.
    is_ascii = all("".join(cells).isascii() for cells in (header, *table.descriptions.values()))
    with path.open("w", newline="", encoding="utf-8" if is_ascii else "utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, header))
        texts = (map(_escape_formula, cells) for cells in table.descriptions.values())
        writer.writerows(zip(*(map(str, axis) for axis in points.T), *texts, strict=True))


def _escape_formula(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. After an apostrophe, it is text."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and len(cell) > 1 and not is_number(cell)
    return f"'{cell}" if is_formula else cell
