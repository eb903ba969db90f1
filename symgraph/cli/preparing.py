"""What `symgraph tsne` does to a table before the fit, and what it says about one that will map badly."""

import argparse
import shlex
from math import prod
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from symgraph.cli.tables.table import InputError, Table, mention
from symgraph.manifold.arrays import Array, exponent, rescaled, shifted
from symgraph.manifold.methods import available_bytes
from symgraph.manifold.starts import principal_components

_IGNORE_THE_ORIGIN = {"euclidean", "sqeuclidean", "l2", "manhattan", "cityblock", "l1"}
_DOMINANT_SHARE = 0.9
_SMALL_MATRIX = 1 << 24  # values
_SAMPLE_VALUES = 1 << 22


def prepared(table: Table, arguments: argparse.Namespace) -> Any:
    """The rows to fit. --log1p changes `table` too, since counts are also best coloured on that scale."""
    if arguments.metric == "precomputed":
        return table.features
    _check_possible_ids(table, arguments.standardize or arguments.log1p)
    if arguments.log1p:
        _take_logarithms(table)
    features = table.features
    if arguments.pca and sparse.issparse(features) and prod(features.shape) <= _SMALL_MATRIX:
        features = features.toarray()  # the components then round as those of a dense file do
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


def _take_logarithms(table: Table) -> None:
    features = table.features
    if (least := features.min()) <= -1:
        name = table.names[features.argmin() % features.shape[1]]
        raise InputError(f"--log1p needs numbers above -1, such as counts, but {mention(name)} has {least:g}")
    table.features = features.log1p() if sparse.issparse(features) else np.log1p(features)


def _check_possible_ids(table: Table, is_rescaled: bool) -> None:
    for name in table.possible_ids:
        doubt, column = f"{mention(name)} holds distinct whole numbers", shlex.quote(name)
        if not is_rescaled:
            raise InputError(
                f"{doubt} that would decide the map alone. If they are record numbers, pass --ignore "
                f"{column}; if they are measurements, pass --standardize or --keep {column}"
            )
        table.notes.append(f"{doubt}; if they are record numbers, pass --ignore {column}")


def _note_dominant_column(table: Table) -> None:
    variances = column_variances(table.features)
    if len(variances) > 1 and variances.max() > _DOMINANT_SHARE * variances.sum():
        table.notes.append(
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
