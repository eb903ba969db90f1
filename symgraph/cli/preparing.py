"""What `symgraph tsne` does to a table before the fit, and what it says about one that will map badly."""

import argparse
import shlex
from math import prod
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from symgraph.cli.tables.identifiers import suspects
from symgraph.cli.tables.table import InputError, Table, listed, mention, note
from symgraph.manifold.arrays import Array, exponent, rescaled, shifted
from symgraph.manifold.methods import available_bytes
from symgraph.manifold.starts import principal_components

_IGNORE_THE_ORIGIN = {"euclidean", "sqeuclidean", "l2", "manhattan", "cityblock", "l1"}
_DOMINANT_SHARE = 0.9
_SMALL_MATRIX = 1 << 25  # values
_SPARSE_SHARE, _DENSE_SHARE = 0.1, 0.5  # of values that are not 0
_SAMPLE_VALUES = 1 << 22


def prepared(table: Table, arguments: argparse.Namespace) -> Any:
    """The rows to fit. --log1p changes `table` too, since counts are also best coloured on that scale."""
    _tidy_labels(table)
    if arguments.metric == "precomputed":
        return table.features
    table.features = _stored_by_contents(table.features, bool(arguments.pca))
    _check_possible_ids(table, arguments.standardize or arguments.log1p)
    if arguments.log1p:
        _take_logarithms(table)
    features = table.features
    if arguments.standardize:
        features = _standardized(features, bool(arguments.pca) or arguments.metric in _IGNORE_THE_ORIGIN)
    else:
        _note_dominant_column(table)
    if arguments.pca:
        random = np.random.RandomState(arguments.seed)
        features = principal_components(features, arguments.pca, random, features.dtype.name)
    return features


def column_variances(features: Any) -> Array:
    """From a sample of the rows, in a unit in which they do not overflow."""
    rows = features[:: features.size // _SAMPLE_VALUES + 1]
    return _variances(shifted(rows, exponent(rows.data if sparse.issparse(rows) else rows).item()))


def _tidy_labels(table: Table) -> None:
    """Strip the spaces around each description, and say which labels may be meant as one."""
    spellings: dict[str, list[str]] = {}
    for label in dict.fromkeys(table.descriptions[table.labels]) if table.labels else []:
        spellings.setdefault("".join(label.casefold().split()), []).append(label)
    if alike := [labels for labels in spellings.values() if len(labels) > 1]:
        more = f", and {len(alike) - 5} more" if len(alike) > 5 else ""
        note(
            f"some labels differ only by case or spaces: {'; '.join(map(listed, alike[:5]))}{more}. "
            "Spaces around a label are ignored, but other spellings get a colour each"
        )
    table.descriptions = {name: [x.strip() for x in cells] for name, cells in table.descriptions.items()}


def _stored_by_contents(features: Any, is_reduced: bool) -> Any:
    """Dense and sparse arithmetic round differently, so the numbers choose between them, and not the format.

    A large matrix that is partly filled stays as it is: it would be far larger if dense, or slower if sparse.
    """
    size, is_sparse = prod(features.shape), sparse.issparse(features)
    filled = np.count_nonzero(features.data if is_sparse else features)
    if size <= _SMALL_MATRIX or filled >= _DENSE_SHARE * size:
        return features.toarray() if is_sparse else features
    if is_sparse or (is_reduced and filled <= _SPARSE_SHARE * size):
        features = sparse.csr_array(features)
        features.eliminate_zeros()
    return features


def _take_logarithms(table: Table) -> None:
    features = table.features
    if (least := features.min()) <= -1:
        name = table.names[features.argmin() % features.shape[1]]
        raise InputError(f"--log1p needs numbers above -1, such as counts, but {mention(name)} has {least:g}")
    table.features = features.log1p() if sparse.issparse(features) else np.log1p(features)


def _check_possible_ids(table: Table, is_rescaled: bool) -> None:
    found = [] if sparse.issparse(table.features) else suspects(table.features, table.names)
    for name in (x for x in found if x not in table.kept):
        doubt, column = f"{mention(name)} holds distinct whole numbers", shlex.quote(name)
        if not is_rescaled:
            raise InputError(
                f"{doubt} that would decide the map alone. If they are record numbers, pass --ignore "
                f"{column}; if they are measurements, pass --standardize or --keep {column}"
            )
        note(f"{doubt}; if they are record numbers, pass --ignore {column}")


def _note_dominant_column(table: Table) -> None:
    variances = column_variances(table.features)
    if len(variances) > 1 and variances.max() > _DOMINANT_SHARE * variances.sum():
        note(
            f"{mention(table.names[variances.argmax()])} has {variances.max() / variances.sum():.0%} of the "
            "variance, and will decide the map: try --standardize"
        )


def _standardized(features: Any, may_keep_origin: bool) -> Any:
    """Columns of variance 1. Sparse ones are not centred where that would change no distance."""
    if sparse.issparse(features) and may_keep_origin:
        result = features.astype("float64")
        largest = abs(result).max(axis=0).toarray().ravel()
        result.data = np.ldexp(result.data, -np.frexp(largest)[1][result.indices])
        varies = (result.max(axis=0) - result.min(axis=0)).toarray().ravel() > 0
        result.data /= np.where(varies, np.sqrt(_variances(result)), 1)[result.indices]
        return result.astype(features.dtype)
    if sparse.issparse(features):
        if 24 * features.shape[0] * features.shape[1] > available_bytes():
            raise InputError("--standardize with this metric would fill in the sparse matrix: add --pca 50")
        features = features.toarray()
    result = rescaled(features, axis=0)
    result -= result.mean(axis=0, dtype="float64")
    result /= np.where(np.ptp(result, axis=0) > 0, np.sqrt(_variances(result)), 1)
    return result


def _variances(rows: Any) -> Array:
    """Of each column."""
    if sparse.issparse(rows):
        return np.asarray(mean_variance_axis(rows, axis=0)[1])
    return np.asarray(rows.var(axis=0, dtype="float64"))
