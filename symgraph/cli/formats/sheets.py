"""Workbooks through calamine, and Parquet and Feather through pyarrow."""

import io
import re
from dataclasses import replace
from typing import Any, TextIO
from zipfile import ZipFile

import numpy as np
import pandas as pd

from symgraph.cli.formats.guards import check_size, reading
from symgraph.cli.tables.columns import Sheet
from symgraph.cli.tables.table import Flags, InputError, as_text, find_column, listed, note, unique
from symgraph.cli.tables.text import as_tsv

_BYTES_PER_CELL = 16
_FILLED_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*(?<!/)>')
_FORMULA = rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)'  # with "str", "" is a result


def read_workbook(content: bytes, members: ZipFile | None, flags: Flags) -> tuple[TextIO, Flags]:
    """A sheet as text, and the flags that read it. An .xls has no `members`."""
    with reading("a workbook", "python_calamine"):
        import python_calamine as calamine

        book, parts = calamine.load_workbook(io.BytesIO(content)), members.namelist() if members else []

        def part(name: str) -> bytes:
            return members.read(name) if members and name in parts else b""

        xml = {name: f"xl/worksheets/sheet{k}.xml" for k, name in enumerate(book.sheet_names, 1)}
        shown = (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible)
        names = [x.name for x in book.sheets_metadata if (x.typ, x.visible) == shown]
        if flags.sheet is not None:
            names = [find_column(flags.sheet, book.sheet_names, "sheet")]
        for name in names:
            _refuse_stray_cell(name, part(xml[name]), len(content))
        has_merges = "content.xml" not in parts  # none are read from .ods
        sheets = [
            x for name in names if (x := book.get_sheet_by_name(name, load_merged_cells=has_merges)).end
        ]
        if not sheets:
            raise InputError(f"there are no cells in {listed(names)}")
        sheet = max(sheets, key=lambda x: x.height * x.width)
        if len(sheets) > 1:
            note(f"read the sheet {sheet.name!r}, the largest of {listed(names)}; --sheet chooses another")
        check_size(_BYTES_PER_CELL * (sheet.total_height + 1) * (sheet.total_width + 1), len(content))
        _refuse_uncalculated(part(xml[sheet.name]), part("xl/workbook.xml"))
        rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        # A cell that is merged downwards, such as a group's label, belongs to each of its rows.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else []:
            for row in rows[top + 1 : bottom + 1]:
                row[left : left + 1] = rows[top][left : left + 1]
    has_fractions = any(isinstance(cell, float) and not cell.is_integer() for row in rows for cell in row)
    decimal = flags.decimal or ("." if has_fractions else None)

    def text(cell: Any) -> str:
        if isinstance(cell, float):
            return repr(cell).removesuffix(".0").replace(".", decimal or ".")
        return cell.value if isinstance(cell, calamine.CellError) else str(cell)

    margin = sheet.start[1] if sheet.start else 0
    return as_tsv(list(map(text, row[margin:])) for row in rows), replace(flags, sep="\t", decimal=decimal)


def _refuse_stray_cell(name: str, xml: bytes, stored: int) -> None:
    """calamine would take seconds to fill in all the blank cells before it."""
    if cells := _FILLED_CELL.findall(xml):
        column, row = max({x for x, _ in cells}, key=lambda x: (len(x), x)), int(cells[-1][1])
        width = sum(26**k * (letter - ord("@")) for k, letter in enumerate(reversed(column)))
        cause = f"The sheet {name!r} reaches column {column.decode()} and row {row}: delete any stray cell"
        check_size(_BYTES_PER_CELL * width * row, stored, cause)


def _refuse_uncalculated(xml: bytes, settings: bytes) -> None:
    """A program that writes a formula stores no result, or stores 0 and asks for a recalculation."""
    placeholder = b"0?" if re.search(rb'fullCalcOnLoad="(1|true)"', settings) else b""
    if found := re.search(_FORMULA + rb"(<v ?/>|<v>%b</v>)?</c>" % placeholder, xml):
        raise InputError(
            f"cell {found[1].decode()} has a formula that was never calculated: open the workbook in a "
            "spreadsheet program, recalculate it, and save it"
        )


def read_parquet(content: bytes, flags: Flags) -> Sheet:
    with reading("Parquet", "pyarrow"):
        from pyarrow import BufferReader, parquet

        file = parquet.ParquetFile(BufferReader(content), page_checksum_verification=True)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = (group.column(k) for group in groups for k in range(group.num_columns))
        check_size(sum(max(4 * x.num_values, x.total_uncompressed_size) for x in chunks), len(content))
        return _sheet(file.read().to_pandas(), flags)


def read_feather(content: bytes, flags: Flags) -> Sheet:
    with reading("Feather", "pyarrow"):
        from pyarrow import BufferReader, dataset, py_buffer

        file = dataset.IpcFileFormat().make_fragment(BufferReader(py_buffer(content)))
        check_size(4 * file.count_rows() * len(file.physical_schema), len(content))
        table = file.to_table()
        table.validate(full=True)
        return _sheet(table.to_pandas(), flags)


def _sheet(frame: Any, flags: Flags) -> Sheet:
    """An index comes first, unless it only counts the rows. A column of vectors becomes several columns."""
    is_counter = frame.index.name is None and frame.index.equals(pd.RangeIndex(len(frame)))
    levels = [] if is_counter else [frame.index.get_level_values(k) for k in range(frame.index.nlevels)]
    columns = [(x.name or "index", x.array) for x in levels]
    for name, column in frame.items():
        if len(column) and isinstance(first := column.iloc[0], np.ndarray) and first.dtype.kind in "iuf":
            if odd := [k + 1 for k, vector in enumerate(column) if np.shape(vector) != first.shape]:
                raise InputError(f"row {odd[0]}, column {name!r} has no vector of {len(first)}, as row 1 has")
            columns += [(f"{name} {k + 1}", x) for k, x in enumerate(np.stack(column.to_numpy()).T)]
        else:
            columns.append(
                (name, (column.map(str, na_action="ignore") if column.dtype == object else column).array)
            )
    names, index = unique([str(name).strip() for name, _ in columns]), len(levels)
    frame = pd.DataFrame(dict(zip(names, (x for _, x in columns), strict=True)), copy=False)
    if flags.transpose:
        has_names = levels or frame.dtypes.iloc[0].kind not in "iuf"
        names, index = (
            unique(["name", *(as_text(frame.pop(names[0])) if has_names else [""] * len(frame))]),
            1,
        )
        frame = frame.T.reset_index().set_axis(names, axis=1)
    return Sheet(frame.set_axis(frame.index + 1), flags.decimal, names[:index])
