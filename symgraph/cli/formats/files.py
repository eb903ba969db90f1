"""Telling a file's format from its first bytes, and reading a table or labels from it."""

import io
from dataclasses import dataclass, field, replace
from pathlib import Path

from scipy import sparse

from symgraph.cli.formats import arrow, matrices, text, workbooks
from symgraph.cli.formats.guards import archive
from symgraph.cli.tables.columns import Matrix, Sheet, matrix_table, sheet_table
from symgraph.cli.tables.labels import labels_from
from symgraph.cli.tables.layout import Hints
from symgraph.cli.tables.table import InputError, Roles, Table, as_text, tidy_labels, unique

_HDF5, _ZIP, _XLS = b"\x89HDF", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz and Zstandard


@dataclass(frozen=True)
class Source:
    """A file, and the flags that say how to read it."""

    path: Path
    hints: Hints = field(default_factory=Hints)
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    use: str | None = None
    transpose: bool = False


@dataclass(frozen=True)
class Text:
    text: str
    hints: Hints


def read(source: Source, roles: Roles) -> Table:
    notes: list[str] = []
    found = _load(source, notes)
    if isinstance(found, Matrix):
        return matrix_table(_as_rows(found, source.transpose), roles, notes)
    if isinstance(found, Sheet) and not source.transpose:
        return sheet_table(found, roles, notes)
    if isinstance(found, Sheet):
        has_names = bool(found.index) or found.frame.dtypes.iloc[0].kind not in "iuf"
        found = Text(_sheet_text(found), Hints("\t", ".", has_names or None))
    if source.transpose:
        found = Text(*text.transposed(found.text, found.hints))
    table = text.read_table(found.text, found.hints, roles)
    table.notes[:0] = notes
    return table


def add_labels(table: Table, source: Source, column: str | None) -> None:
    """Colour `table` by a vector, or by a file of labels or the given column of one."""
    found, heading, size = _load(source, table.notes), None, table.features.shape[0]
    if not isinstance(found, Matrix):
        cells = _sheet_text(found) if isinstance(found, Sheet) else text.without_markdown(found.text)
        heading, labels = labels_from(cells, table, column)
    elif sparse.issparse(array := found.values) or array.ndim == 0 or array.size != len(array):
        raise InputError(f"labels must be a dense vector, but these have the shape {array.shape}")
    elif column is not None:
        raise InputError("it is a vector, and has no columns for --labels to choose from")
    elif len(array) != size:
        raise InputError(f"it has {len(array):,} labels for {size:,} rows")
    else:
        labels = as_text(array.ravel())
    table.labels = unique([*table.descriptions, heading or "label"])[-1]
    table.descriptions[table.labels] = labels
    tidy_labels(table)


def digits() -> Table:
    from sklearn.datasets import load_digits

    data = load_digits()
    matrix = Matrix(data.data, {"digit": data.target}, {"pixel": data.feature_names})
    return matrix_table(matrix, Roles("digit"), ["no file given: scikit-learn's handwritten digits"])


def _load(source: Source, notes: list[str]) -> Text | Sheet | Matrix:
    path = source.path
    is_hdf5 = path.is_file() and _starts_with(path, _HDF5)
    content = b"" if is_hdf5 or path.is_dir() else matrices.contents(path)
    members = archive(content) if content.startswith(_ZIP) else None
    is_npz = members is not None and all(name.endswith(".npy") for name in members.namelist())
    is_workbook = content.startswith((_ZIP, _XLS)) and not is_npz
    if source.sheet is not None and not is_workbook:
        raise InputError("--sheet chooses a sheet of a workbook, and this is not one")
    if source.use is not None and not (is_hdf5 or is_npz):
        raise InputError("--use chooses an array of an .h5ad or .npz file, and this is neither")

    if path.is_dir():
        if source.transpose:
            raise InputError("a 10x folder is always read with a row for each cell: leave out --transpose")
        return matrices.read_10x(path, notes)
    if is_hdf5:
        return matrices.read_h5ad(path, source.use, notes)
    if is_npz:
        return matrices.read_npz(content, source.use, notes)
    if is_workbook:
        if members and not any(name.startswith(("xl/", "content.xml")) for name in members.namelist()):
            raise InputError("it is a zip archive, but not a workbook or an .npz: unpack it first")
        cells, decimal = workbooks.sheet_text(content, members, source.sheet, source.hints.decimal, notes)
        return Text(cells, replace(source.hints, sep="\t", decimal=decimal))
    if content.startswith(b"PAR1") and (content.endswith(b"PAR1") or b"\0" in content):  # PAR1 is a gene too
        return arrow.read_parquet(content)
    if content.startswith((b"ARROW1\0", b"FEA1\0")):
        return arrow.read_feather(content)
    if content.startswith(b"\x93NUMPY"):
        return matrices.read_npy(content)
    if content[:14].lower() == b"%%matrixmarket":
        return matrices.read_matrix_market(content)
    if len(content) > 3 and content[:2] == b"\0\0" and content[2] in matrices.IDX_TYPES:
        return matrices.read_idx(content)
    if content.startswith(_PICKLES):
        raise InputError("it is a pickle, and loading one can run any code: save it as CSV, Parquet or .npy")
    if content.startswith(_COMPRESSED):
        raise InputError("it is compressed, and its name does not end in .gz: unpack it first")
    if content.startswith(_HDF5):
        raise InputError("an .h5ad file is read in place: unpack it first")
    return Text(_decoded(content, source.encoding), source.hints)


def _starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _decoded(content: bytes, encoding: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{error}. If it is text, name its encoding, such as --encoding cp1252 or --encoding utf-16"
        ) from None


def _sheet_text(sheet: Sheet) -> str:
    exact = sheet.frame.astype(dict.fromkeys(sheet.frame.select_dtypes("float32"), "float64"))
    return str(exact.to_csv(sep="\t", index=False, lineterminator="\n"))


def _as_rows(matrix: Matrix, transpose: bool) -> Matrix:
    """The matrix with two axes, and a row for each point."""
    values = matrix.values
    if values.dtype.kind not in "biuf" or values.ndim == 0 or 0 in values.shape:
        raise InputError(f"it holds {values.dtype} of shape {values.shape}, and no rows of real numbers")
    values = values.reshape(values.shape[0], -1)
    if transpose:
        values, matrix = values.T, Matrix(values, matrix.columns, matrix.rows)
    return replace(matrix, values=sparse.csr_array(values) if sparse.issparse(values) else values)
