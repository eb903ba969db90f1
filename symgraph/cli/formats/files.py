"""Telling a file's format from its first bytes, and reading a table or labels from it."""

import io
import re
from pathlib import Path
from typing import TextIO

import numpy as np
from scipy import sparse

from symgraph.cli.formats import matrices, sheets
from symgraph.cli.formats.guards import archive, contents
from symgraph.cli.tables.columns import Matrix, Sheet, matrix_table, sheet_table
from symgraph.cli.tables.labels import labels_from
from symgraph.cli.tables.table import Flags, InputError, Table, as_text, note, unique
from symgraph.cli.tables.text import as_tsv, read_text

_HDF5 = b"\x89HDF"
_SIGNATURES = {
    "zip": rb"PK\x03\x04",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "parquet": rb"PAR1[\x00-\x08\x15]",  # PAR1 is a gene too
    "feather": rb"ARROW1\0|FEA1\0",
    "npy": rb"\x93NUMPY",
    "mtx": rb"(?i)%%MatrixMarket",
    "idx": rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x08]",
    "json": rb'\s*(\{\s*"|\[\s*[\[{])',
    "pickle": rb"\x80[\x02-\x05]",
    "packed": rb"\x1f\x8b|BZh9|\xfd7zXZ|\x28\xb5\x2f\xfd|\x89HDF",  # gzip, bzip2, xz, Zstandard, .h5ad.gz
}


def read(path: Path, flags: Flags) -> Table:
    found = _load(path, flags)
    if isinstance(found, Matrix):
        return matrix_table(found, flags)
    return sheet_table(found if isinstance(found, Sheet) else read_text(*found), flags)


def add_labels(table: Table, path: Path, flags: Flags) -> None:
    """Colour `table` by a vector, or by a file of labels or the column of it that `flags` names."""
    found, heading, size = _load(path, flags), None, table.features.shape[0]
    if isinstance(found, Sheet):
        cells = zip(*(as_text(column) for _, column in found.frame.items()), strict=True)
        found = as_tsv([list(found.frame), *cells]), flags
    if not isinstance(found, Matrix):
        heading, labels = labels_from(found[0], table, flags.labels)
    elif sparse.issparse(array := found.values) or array.shape[:1] != (size,) or array.size != size:
        raise InputError(f"{size:,} rows need a dense vector of labels, but it has the shape {array.shape}")
    elif flags.labels is not None:
        raise InputError("it is a vector, and has no columns for --labels to choose from")
    else:
        labels = as_text(array.ravel())
    table.labels = unique([*table.descriptions, *table.names, heading or "label"])[-1]
    table.descriptions[table.labels] = labels


def digits() -> Table:
    from sklearn.datasets import load_digits

    note("no file given: scikit-learn's handwritten digits")
    data = load_digits()
    return matrix_table(
        Matrix(data.data, {"digit": data.target}, {"pixel": data.feature_names}), Flags("digit")
    )


def _load(path: Path, flags: Flags) -> Matrix | Sheet | tuple[TextIO, Flags]:
    content, members = b"", None
    if path.is_dir():
        kind = "10x"
    elif path.is_file() and np.fromfile(path, "u1", len(_HDF5)).tobytes() == _HDF5:
        kind = "hdf5"  # which is read in place, and may be larger than the memory
    else:
        content = contents(path)
        kind = next((kind for kind, start in _SIGNATURES.items() if re.match(start, content)), "text")
    if kind == "zip":
        names = (members := archive(content)).namelist()
        if all(name.endswith(".npy") for name in names):
            kind = "npz"
        elif any(name.startswith(("xl/", "content.xml")) for name in names):
            kind = "workbook"
    if flags.sheet is not None and kind != "workbook":
        raise InputError("--sheet chooses a sheet of a workbook, and this is not one")
    if flags.use is not None and kind not in ("hdf5", "npz"):
        raise InputError("--use chooses an array of an .h5ad or .npz file, and this is neither")
    match kind:
        case "text":
            return io.TextIOWrapper(io.BytesIO(content), flags.encoding), flags
        case "workbook":
            return sheets.read_workbook(content, members, flags)
        case "parquet":
            return sheets.read_parquet(content, flags)
        case "feather":
            return sheets.read_feather(content, flags)
        case "hdf5":
            return matrices.read_h5ad(path, flags.use)
        case "10x" if flags.transpose:
            raise InputError("a 10x folder is always read with a row for each cell: leave out --transpose")
        case "10x":
            return matrices.read_10x(path)
        case "mtx":
            if not flags.transpose:
                note("mapping the matrix's rows; for genes by cells, as Cell Ranger writes, pass --transpose")
            return matrices.read_matrix_market(content)
        case "npz":
            return matrices.read_npz(content, flags.use)
        case "npy":
            return matrices.read_npy(content)
        case "idx":
            return matrices.read_idx(content)
        case "json":
            raise InputError("it is JSON: save it as CSV or Parquet")
        case "pickle":
            raise InputError(
                "it is a pickle, and loading one can run any code: save it as CSV, Parquet or .npy"
            )
    raise InputError("it is compressed, or a zip archive: unpack it first. From R, save a table as CSV")
