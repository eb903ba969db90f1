"""Excel and OpenDocument workbooks, through calamine. A sheet becomes text, and is then read as a CSV is."""

import io
import re
from datetime import date
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from symgraph.cli.formats.guards import check_size, reading
from symgraph.cli.formats.text import as_csv
from symgraph.cli.tables.table import InputError, find_column, listed

_BYTES_PER_CELL = 16
_UNCALCULATED = re.compile(rb"(?:</f>|<f [^<>]*/>)(?:<v ?/>|<v></v>)?</c>")


def sheet_text(
    content: bytes, members: ZipFile | None, chosen: str | None, decimal: str | None, notes: list[str]
) -> tuple[str, str | None]:
    """The sheet's cells between tabs, and their decimal mark if that is known. An .xls has no `members`."""
    with reading("a workbook", "python_calamine"):
        import python_calamine as calamine

        book = calamine.load_workbook(io.BytesIO(content))
        has_merges = members is None or "content.xml" not in members.namelist()  # none are read from .ods
        visible = [
            x.name
            for x in book.sheets_metadata
            if (x.typ, x.visible) == (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible)
        ]
        names = visible if chosen is None else [_find_sheet(chosen, book.sheet_names)]
        sheets = (book.get_sheet_by_name(name, load_merged_cells=has_merges) for name in names)
        if not (filled := [sheet for sheet in sheets if sheet.end]):
            raise InputError(f"there are no cells in {listed(names)}")
        sheet = max(filled, key=lambda x: x.height * x.width)
        if len(filled) > 1:
            among = listed([x.name for x in filled])
            notes.append(f"read the sheet {sheet.name!r}, the largest of {among}; --sheet chooses another")
        check_size(_BYTES_PER_CELL * (sheet.total_height + 1) * (sheet.total_width + 1), len(content))
        if members and "xl/workbook.xml" in members.namelist():
            _refuse_uncalculated(members, sheet.name)
        rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        # A cell that is merged downwards, such as a group's label, belongs to each of its rows.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else []:
            for row in rows[top + 1 : bottom + 1]:
                row[left : left + 1] = rows[top][left : left + 1]
    if any(isinstance(cell, float) and not cell.is_integer() for row in rows for cell in row):
        decimal = decimal or "."

    def text(cell: Any) -> str:
        if isinstance(cell, float):
            return repr(cell).removesuffix(".0").replace(".", decimal or ".")
        if isinstance(cell, calamine.CellError):
            return cell.value
        return cell.isoformat() if isinstance(cell, date) else str(cell)

    margin = sheet.start[1] if sheet.start else 0
    return as_csv([text(cell) for cell in row[margin:]] for row in rows), decimal


def _find_sheet(chosen: str, names: list[str]) -> str:
    try:
        return find_column(chosen, names)
    except InputError:
        raise InputError(f"it has no sheet {chosen!r}, only {listed(names)}") from None


def _refuse_uncalculated(members: ZipFile, name: str) -> None:
    """A program that writes a formula may store no result. calamine would give an empty cell."""
    sheets = ElementTree.fromstring(members.read("xl/workbook.xml")).iterfind("{*}sheets/*")
    (link,) = [v for x in sheets if x.get("name") == name for k, v in x.items() if k.endswith("}id")]
    links = ElementTree.fromstring(members.read("xl/_rels/workbook.xml.rels"))
    (target,) = [x.attrib["Target"] for x in links if x.get("Id") == link]
    cells = members.read(target[1:] if target.startswith("/") else f"xl/{target}")
    for formula in _UNCALCULATED.finditer(cells):
        tag = cells[cells.rfind(b"<c ", 0, formula.start()) : formula.start()].decode().partition(">")[0]
        if 't="str"' not in tag and (cell := re.search(r'r="(\w+)"', tag)):  # "str": the result is ""
            raise InputError(
                f"cell {cell[1]} has a formula that was never calculated: open the workbook in a "
                "spreadsheet program, and save it"
            )
