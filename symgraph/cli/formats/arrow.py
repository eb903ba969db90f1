"""Parquet and Feather, through pyarrow."""

from typing import Any

import numpy as np
import pandas as pd

from symgraph.cli.formats.guards import check_size, reading
from symgraph.cli.tables.columns import Sheet
from symgraph.cli.tables.table import InputError, unique


def read_parquet(content: bytes) -> Sheet:
    with reading("Parquet", "pyarrow"):
        from pyarrow import BufferReader, parquet

        file = parquet.ParquetFile(BufferReader(content), page_checksum_verification=True)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = (group.column(k) for group in groups for k in range(group.num_columns))
        check_size(sum(max(4 * x.num_values, x.total_uncompressed_size) for x in chunks), len(content))
        return _sheet(file.read().to_pandas())


def read_feather(content: bytes) -> Sheet:
    with reading("Feather", "pyarrow"):
        from pyarrow import BufferReader, dataset, py_buffer

        file = dataset.IpcFileFormat().make_fragment(BufferReader(py_buffer(content)))
        check_size(4 * file.count_rows() * len(file.physical_schema), len(content))
        table = file.to_table()
        table.validate(full=True)
        return _sheet(table.to_pandas())


def _sheet(frame: Any) -> Sheet:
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
            is_nested = len(column) and isinstance(column.iloc[0], np.ndarray | dict | list)
            columns.append((name, (column.map(str) if is_nested else column).array))
    headings = [str(name).strip() for name, _ in columns]
    names = unique(headings)
    cells = dict(zip(names, (values for _, values in columns), strict=True))
    flat = pd.DataFrame(cells, pd.RangeIndex(1, len(frame) + 1), copy=False)
    return Sheet(flat, headings, index=names[: len(levels)])
