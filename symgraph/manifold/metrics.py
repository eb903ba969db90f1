"""The search for each metric.

A metric that is a Euclidean distance between rows, after some change to each row, takes our own search. The
others go to scikit-learn.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.neighbors import NearestNeighbors

from symgraph.cores import thread_count
from symgraph.manifold.arrays import Array, exponent, rescaled, row_blocks, sample, shifted, squared_norms
from symgraph.manifold.openmp import on_a_new_thread
from symgraph.manifold.refining import RefinedSearch


class Search(NamedTuple):
    nearest: Callable[[Any], tuple[Array, Array]]  # queries -> (rows, squared distances)
    order: Callable[[Any], Array | None] = lambda queries: None  # in which to ask, if that matters


# Scaling all rows alike changes no ratio of these distances.
_SCALE_FREE = (
    "braycurtis", "canberra", "chebyshev", "cityblock", "infinity", "l1", "mahalanobis", "manhattan",
    "minkowski", "p", "seuclidean",
)  # fmt: skip


def squared(distances: Array) -> Array:
    """Each row's squares, in a unit that keeps its smallest ones apart. inf stays inf."""
    is_known = np.isfinite(distances)
    largest = distances.max(axis=1, keepdims=True, where=is_known, initial=0)
    least = np.where(distances > 0, distances, largest).min(axis=1, keepdims=True)
    unit = np.minimum(np.frexp(largest)[1], np.frexp(least)[1] + 450)
    with np.errstate(over="ignore"):
        scaled = np.minimum(np.ldexp(distances, -unit, dtype="float64"), 2.0**500)
    return np.where(is_known, np.square(scaled), np.inf)


def _directions(rows: Any) -> Any:
    """Unit vectors. A zero row points along an axis of its own, at a right angle to all the others."""
    if sparse.issparse(rows):
        lengths = np.diff(rows.indptr)
        largest = abs(rows).max(axis=1).toarray().reshape(-1, 1)
        result = shifted(rows, np.repeat(exponent(largest, axis=1), lengths))
        result.data /= np.repeat(np.sqrt(squared_norms(result)) + (largest[:, 0] == 0), lengths)
        return sparse.hstack([result, sparse.csr_array(largest == 0)], "csr")
    result = np.empty((len(rows), rows.shape[1] + 1), rows.dtype)
    for block in row_blocks(*rows.shape):
        scaled = rescaled(rows[block].astype("float64"), axis=1)
        scaled = np.column_stack([scaled, ~scaled.any(axis=1)])
        result[block] = scaled / np.linalg.norm(scaled, axis=1, keepdims=True)
    return result


def _centred_directions(rows: Array) -> Any:
    """Taking away the first column first leaves a constant row exactly zero."""
    scaled = rescaled(rows.astype("float64"), axis=1)
    scaled = scaled - scaled[:, :1]
    return _directions(scaled - scaled.mean(axis=1, keepdims=True))


@dataclass(frozen=True)
class _Euclidean:
    """A multiple of the Euclidean distance between `prepare`d rows, or of its square."""

    prepare: Callable[[Any], Any] = lambda rows: rows
    is_squared: bool = False

    def search(self, data: Any, count: int, mode: str, is_exact: bool) -> Search:
        refined = RefinedSearch(self.prepare(data), count, mode, is_exact)

        def nearest(queries: Any) -> tuple[Array, Array]:
            rows, distances = refined(self.prepare(queries))
            return rows, squared(squared(distances) if self.is_squared else distances)

        def order(queries: Any) -> Array | None:
            return refined.order(refined.data if queries is data else self.prepare(queries))

        return Search(nearest, order)


def search_for(
    data: Any, count: int, metric: Any, options: dict[str, Any], mode: str, is_exact: bool
) -> Search:
    """`options` is `metric_params`. Queries must be sparse if the data are, and dense if not."""
    if metric in ("euclidean", "l2") or (metric == "nan_euclidean" and not options):
        return _Euclidean().search(data, count, mode, is_exact)
    if metric in ("minkowski", "p") and options.keys() <= {"p"} and options.get("p", 2) == 2:
        return _Euclidean().search(data, count, mode, is_exact)
    if metric == "sqeuclidean" and not options:
        return _Euclidean(is_squared=True).search(data, count, mode, is_exact)
    if metric == "cosine":  # 1 - cos is half the squared distance between unit vectors
        return _Euclidean(_directions, is_squared=True).search(data, count, mode, is_exact)
    if metric == "correlation" and not options and not sparse.issparse(data):
        return _Euclidean(_centred_directions, is_squared=True).search(data, count, mode, is_exact)
    return _through_scikit_learn(data, count, metric, dict(options))


def _through_scikit_learn(data: Any, count: int, metric: Any, options: dict[str, Any]) -> Search:
    # These two metrics take their scales from the data, which a block of queries must not change.
    needs_variances = metric == "seuclidean" and "V" not in options
    needs_covariance = metric == "mahalanobis" and not options
    shift: Any = None
    if (needs_variances or needs_covariance) and not sparse.issparse(data):
        shift = exponent(data, axis=0)
        shift = shift + exponent(np.ptp(shifted(data, shift), axis=0, keepdims=True), axis=0)
    elif metric in _SCALE_FREE:
        shift = _usual_exponent(data)

    def scaled(rows: Any) -> Any:
        return rows if shift is None else shifted(rows, shift)

    data = scaled(data)
    if needs_variances:
        options["V"] = np.var(data, axis=0, ddof=1)
    if needs_covariance:
        options["VI"] = np.linalg.pinv(np.atleast_2d(np.cov(data.T)))
    power = {"p": options.pop("p")} if metric == "minkowski" and "p" in options else {}
    # scikit-learn's Mahalanobis distance has one buffer, which its threads would share.
    threads = 1 if metric == "mahalanobis" else thread_count()
    index = NearestNeighbors(metric=metric, metric_params=options, n_jobs=threads, **power).fit(data)

    @on_a_new_thread
    def nearest(queries: Any) -> tuple[Array, Array]:
        # Its threaded reduction breaks ties in an order that depends on the number of threads.
        with config_context(enable_cython_pairwise_dist=False, working_memory=64):
            distances, rows = index.kneighbors(scaled(queries), count)
        if not (np.isfinite(distances) & (distances >= 0)).all():
            raise ValueError(f"the metric {metric!r} gave a distance that is negative, NaN or inf")
        return rows, squared(distances)

    return Search(nearest)


def _usual_exponent(data: Any) -> int:
    """The binary exponent of the difference between two typical rows, whatever the outliers are."""
    halves = shifted(sample(data), 1)
    gaps = abs(halves[1:] - halves[:-1]).max(axis=1)
    gaps = gaps.toarray() if sparse.issparse(gaps) else gaps
    usual = int(np.median(np.frexp(gaps[gaps > 0])[1])) if gaps.any() else 0
    largest: int = exponent(data.data if sparse.issparse(data) else data).item()
    return max(usual, largest - 1000)  # no value may overflow
