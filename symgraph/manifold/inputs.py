"""Checking the rows given to `fit` and `transform`."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array, validate_data

from symgraph.manifold.arrays import row_blocks


def is_graph(data: Any, metric: Any) -> bool:
    return bool(metric == "precomputed" and sparse.issparse(data))


def checked_rows(estimator: Any, X: Any, is_fit: bool) -> Any:
    """`X` as a float array or a CSR matrix."""
    check_unmasked(X, "X")
    options = {"accept_sparse": "csr", "dtype": ["float64", "float32"], "ensure_all_finite": False}
    if estimator.metric == "precomputed" and not is_fit:
        _check_finite(check_array(X, **options), X)  # scikit-learn's checks want NaN named before a shape
    data = validate_data(estimator, X, reset=is_fit, ensure_min_samples=2 if is_fit else 1, **options)
    if sparse.issparse(data) and not data.has_canonical_format:
        data = data.copy()
        data.sum_duplicates()
    _check_finite(data, X)
    if estimator.metric == "precomputed":
        if is_fit and data.shape[0] != data.shape[1]:
            raise ValueError(f'with metric="precomputed", X must be a square matrix, not {data.shape}')
        if found := _first(data, lambda values: values < 0):
            raise ValueError(
                f"Negative values in data: X has the distance {data[found]:g} in {_place(X, *found)}"
            )
    return data


def _check_finite(data: Any, X: Any) -> None:
    if found := _first(data, lambda values: ~np.isfinite(values)):
        what = "NaN" if np.isnan(data[found]) else "infinity"
        raise ValueError(f"X has {what} in {_place(X, *found)}: drop that row, or fill in the value")


def check_unmasked(rows: Any, name: str) -> None:
    """Converting a masked array, or a list of masked rows, would expose the values that are hidden."""
    if isinstance(rows, list | tuple) and any(map(np.ma.isMaskedArray, rows)):
        rows = np.ma.array(rows)
    if np.ma.isMaskedArray(rows) and np.ma.is_masked(rows):
        row, column = np.argwhere(np.atleast_2d(rows.mask))[0, :2]
        raise ValueError(
            f"{name} has a masked value in row {row}, column {column}: drop that row, or fill in the value"
        )


def _first(data: Any, is_bad: Any) -> tuple[int, int] | None:
    """The row and column of the first bad value."""
    if sparse.issparse(data):
        for entry in np.flatnonzero(is_bad(data.data))[:1]:
            return int(np.searchsorted(data.indptr, entry, "right")) - 1, int(data.indices[entry])
        return None
    for block in row_blocks(*data.shape):
        if (bad := is_bad(data[block])).any():
            row, column = np.argwhere(bad)[0]
            return block.start + int(row), int(column)
    return None


def _place(X: Any, row: int, column: int) -> str:
    if hasattr(X, "iloc"):
        return f"row {row} (index {X.index[row]}), column {X.columns[column]!r}"
    return f"row {row}, column {column}"
