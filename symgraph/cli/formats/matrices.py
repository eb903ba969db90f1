"""Matrices of numbers: NumPy's files, IDX, Matrix Market, 10x Genomics folders and AnnData."""

import io
import re
import warnings
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from symgraph.cli.formats.guards import check_size, contents, reading
from symgraph.cli.tables.columns import Matrix
from symgraph.cli.tables.table import InputError, find_column, listed, note, unique

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IN_NUMBERS = b"0123456789+-.eE \t\r\n" + b"nan NaN NAN infinity Infinity INF"
_BYTES_PER_LINE = 32  # a sparse file need not store its empty rows and columns, but each takes memory here


def read_npy(content: bytes) -> Matrix:
    with reading("an array of numbers or strings"):
        return Matrix(np.load(io.BytesIO(content), allow_pickle=False))


def read_idx(content: bytes) -> Matrix:
    dtype, start = np.dtype(_IDX_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if len(content) != (expected := start + prod(shape) * dtype.itemsize):
        raise InputError(f"an IDX file of shape {tuple(shape)} has {expected:,} bytes, not {len(content):,}")
    return Matrix(np.frombuffer(content, dtype, offset=start).reshape(shape))


def read_npz(content: bytes, use: str | None) -> Matrix:
    """One of SciPy's sparse matrices, or an array together with the vectors that are as long as it."""
    arrays = {}
    with reading("an .npz archive"), np.load(io.BytesIO(content), allow_pickle=False) as file:
        if {"format", "shape", "data"} <= set(file):
            return Matrix(_checked(sparse.load_npz(io.BytesIO(content)), len(content)))
        for name in file:
            try:
                arrays[name] = file[name]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                note(f"left out {name!r}: it holds Python objects, and loading them could run code")
    matrices = [name for name in arrays if np.ndim(arrays[name]) > 1] or list(arrays)
    if not matrices:
        raise InputError("it has no array of numbers, and Python objects are never loaded")
    if use is None and len(matrices) > 1:
        raise InputError(f"it has several arrays, {listed(matrices)}: choose one with --use NAME")
    values = arrays.pop(find_column(use or matrices[0], list(arrays), "array"))
    shapes = [values.shape[:1], (*values.shape[:1], 1)]
    return Matrix(values, {name: x.ravel() for name, x in arrays.items() if np.shape(x) in shapes})


def read_matrix_market(content: bytes) -> Matrix:
    from scipy.io import mminfo, mmread

    with reading("a Matrix Market file"):
        if (entries := mminfo(io.BytesIO(content))[2]) > len(content):
            raise InputError(f"its header claims {entries:,} entries, but it has only {len(content):,} bytes")
        # SciPy ignores what follows a number: it takes 2,5 as 2, and 1e3 as 1 in a matrix of integers.
        banner, _, rest = content.partition(b"\n")
        body = re.sub(rb"\A(\s*%.*\n)+", b"", rest)
        if odd := body.translate(None, _IN_NUMBERS)[:1]:
            line = content.count(b"\n", 0, len(content) - len(body) + body.index(odd)) + 1
            raise InputError(f"line {line} has {odd.decode('latin-1')!r}, which is no part of a plain number")
        text = b"\n".join([re.sub(rb"(?i)\S*integer", b"real", banner), body, b""])
        return Matrix(_checked(mmread(io.BytesIO(text), spmatrix=False), len(content)))


def read_10x(folder: Path) -> Matrix:
    """Cell Ranger's counts, which it stores as genes by cells, with a row for each cell."""

    def part(*endings: str) -> Any:
        found = [x for x in sorted(folder.iterdir()) if x.name.lower().removesuffix(".gz").endswith(endings)]
        if len({x.name.removesuffix(".gz") for x in found}) != 1:
            raise InputError(
                f"a folder is read as 10x Genomics counts, which have one {' or '.join(endings)} (or .gz), "
                f"but it has {listed([x.name for x in found]) or 'none'}"
            )
        try:
            if endings == ("matrix.mtx",):
                return read_matrix_market(contents(found[0])).values
            with reading("a list of names"):
                text = io.BytesIO(contents(found[0]))
                return pd.read_csv(text, sep="\t", header=None, dtype=str, keep_default_na=False).to_numpy()
        except InputError as error:
            raise InputError(f"{found[0].name}: {error}") from None

    counts, cells, genes = part("matrix.mtx").T, part("barcodes.tsv"), part("features.tsv", "genes.tsv")
    if counts.shape != (len(cells), len(genes)):
        raise InputError(
            f"it lists {len(genes):,} genes and {len(cells):,} barcodes, but its matrix is "
            f"{counts.shape[1]:,} by {counts.shape[0]:,}"
        )
    if genes.shape[1] > 2 and 0 < (is_gene := genes[:, 2] == "Gene Expression").sum() < len(genes):
        note(f"left out the features that are not genes: {listed(sorted(set(genes[~is_gene, 2])))}")
        counts, genes = counts[:, is_gene], genes[is_gene]
    symbols = genes[:, 1 if genes.shape[1] > 1 else 0]
    return Matrix(counts, {"barcode": cells[:, 0]}, {"gene": symbols})


def read_h5ad(path: Path, use: str | None) -> Matrix:
    """`X`, or the entry of `obsm` or `layers` that `use` names, with `obs` and `var`."""
    stored = path.stat().st_size
    with reading("AnnData", "anndata"), warnings.catch_warnings(action="ignore"):
        import anndata
        import h5py

        with h5py.File(path) as file:
            if "obs" not in file:
                raise InputError(
                    "it is HDF5, but not AnnData. Of Cell Ranger's results, pass the matrix's folder"
                )
            sizes: dict[str, int] = {}
            file.visititems(lambda name, item: sizes.update({name: getattr(item, "nbytes", 0)}))
        on_disk = {"X", "raw"} - {
            "raw" if (use or "").lower() == "raw" else "X"
        }  # a backed file leaves these unread
        check_size(sum(size for name, size in sizes.items() if name.split("/")[0] not in on_disk), stored)
        data = anndata.read_h5ad(path, backed="r")
        try:
            others = [*data.obsm, *filter(None, data.layers), *(["raw"] if data.raw else [])]
            has_x = any(name.split("/")[0] == "X" for name in sizes)
            name = find_column(use or "X", ["X", *others] if has_x else others, "array for --use named")
            if others and use is None:
                note(f"took X; --use takes one of {listed(others)} instead")
            columns = _annotations(data.raw.var if name == "raw" else data.var, "gene")
            if name in data.obsm:
                values = data.obsm[name]
                columns = {"component": np.array([f"{name} {k + 1}" for k in range(values.shape[1])])}
            else:
                values = data.X if name == "X" else data.raw.X if name == "raw" else data.layers[name]
            values = values.to_memory() if hasattr(values, "to_memory") else values
            return Matrix(_checked(values, stored), _annotations(data.obs, "cell"), columns)
        finally:
            data.file.close()


def _annotations(frame: Any, index_name: str) -> dict[str, Any]:
    names = unique([*map(str, frame), frame.index.name or index_name])
    return {names[-1]: frame.index, **{x: frame.iloc[:, k].array for k, x in enumerate(names[:-1])}}


def _checked(values: Any, stored: int) -> Any:
    """An array, or a CSR array. SciPy trusts a file's indices, and a wrong one would crash it."""
    if not sparse.issparse(values):
        return np.asarray(values)
    check_size(_BYTES_PER_LINE * sum(values.shape), stored)
    if hasattr(values, "check_format"):
        values.check_format(full_check=True)
    rows = sparse.csr_array(values)
    rows.sum_duplicates()
    return rows
