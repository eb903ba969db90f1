"""Each point's nearest neighbours under any metric, a block of points at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.neighbors import NearestNeighbors

from symgraph.cores import thread_count
from symgraph.manifold.arrays import Array, exponent, rescaled, row_blocks, shifted, smallest
from symgraph.manifold.euclidean import GROUP, ApproximateSearch, ExactSearch

Search = Callable[[Any, int], tuple[Array, Array]]  # (queries, count) -> (rows, squared distances)

_NATIVE_METRICS = ("euclidean", "l2", "cosine")
_MAX_DENSIFIED = 1 << 22  # elements


class Neighbors(NamedTuple):
    queries: slice
    rows: Array  # (queries, count), in no order
    squares: Array  # squared distances, each query's in a unit of its own; inf where none is known


def exact_search_dominates(queries: int, features: int) -> bool:
    """Whether it would take longer than the descent. Ranking a pair costs as much as 16 more features."""
    return queries > 20_000 and queries * (features + 16) > 12_000_000


@dataclass(frozen=True)
class Space:
    """The rows of `data` and the distances between them. The other fields are `TSNE`'s parameters."""

    data: Any
    metric: Any
    metric_params: dict[str, Any] | None
    neighbors: str
    mode: str

    def nearest(self, queries: Any, count: int) -> Iterator[Neighbors]:
        search: Search
        if self.metric == "precomputed":
            is_sparse = sparse.issparse(queries)
            search = _search_graph if is_sparse else _search_distances
            width = np.diff(queries.indptr).max() if is_sparse else queries.shape[1]
        else:
            size, features = self.data.shape
            search = self._search(queries.shape[0])
            width = max(min(count * GROUP, size), size // (4 * GROUP), min(features, 1 << 16))
        for block in row_blocks(queries.shape[0], max(width, count)):
            rows, squares = search(queries[block], count)
            _check_connected(block, squares)
            yield Neighbors(block, rows, squares)

    def nearest_others(self, count: int) -> Iterator[Neighbors]:
        """For each of the data's own rows, the nearest rows but itself."""
        for block, rows, squares in self.nearest(self.data, count + 1):
            is_itself = rows == np.arange(block.start, block.stop)[:, None]
            squares[is_itself] = np.inf
            # Among many duplicates, a row may not find itself. It then drops the farthest.
            kept = np.arange(count + 1) != squares.argmax(axis=1)[:, None]
            _check_connected(block, squares)
            yield Neighbors(block, rows[kept].reshape(-1, count), squares[kept].reshape(-1, count))

    def twins(self, queries: Any, found: Neighbors) -> Array:
        """For each query, the first row of the data that it coincides with, or -1."""
        is_nearest = found.squares == found.squares.min(axis=1, keepdims=True)
        nearest = np.where(is_nearest, found.rows, np.iinfo(found.rows.dtype).max).min(axis=1)
        coincides = found.squares.min(axis=1) == 0
        if self.metric != "precomputed":  # rounding can leave a row some way from itself
            differences = sparse.csr_array(queries[found.queries]) != sparse.csr_array(self.data[nearest])
            coincides |= np.diff(differences.indptr) == 0
        return np.where(coincides, nearest, -1)

    def _search(self, queries: int) -> Search:
        data = self.data
        is_native = self.metric in _NATIVE_METRICS
        if sparse.issparse(data) and data.shape[0] * data.shape[1] <= _MAX_DENSIFIED:
            data = data.toarray()
        if sparse.issparse(data):
            shift = exponent(data.data) if is_native else 0  # these square the values, but ignore their unit
            search = self._through_scikit_learn(shifted(data, shift))
            return lambda rows, count: search(shifted(rows, shift), count)
        if is_native:
            is_large = exact_search_dominates(queries, data.shape[1])
            is_exact = not is_large if self.neighbors == "auto" else self.neighbors == "exact"
            engine = ExactSearch if is_exact else ApproximateSearch
            is_angular = self.metric == "cosine"
            search = (
                _by_angle(engine(_directions(data), self.mode)) if is_angular else engine(data, self.mode)
            )
        else:
            search = self._through_scikit_learn(data)
        return lambda rows, count: search(rows.toarray() if sparse.issparse(rows) else rows, count)

    def _through_scikit_learn(self, data: Any) -> Search:
        options = dict(self.metric_params or {})
        # These two metrics take their scales from the data, which a block of queries must not change.
        if self.metric == "seuclidean" and "V" not in options:
            options["V"] = np.var(data, axis=0, ddof=1, dtype="float64")
        if self.metric == "mahalanobis" and not options:
            options["VI"] = np.linalg.pinv(np.atleast_2d(np.cov(data.T)))
        power = {"p": options.pop("p")} if self.metric == "minkowski" and "p" in options else {}
        # scikit-learn's Mahalanobis distance has one buffer, which its threads would share.
        threads = 1 if self.metric == "mahalanobis" else thread_count()
        index = NearestNeighbors(metric=self.metric, metric_params=options, n_jobs=threads, **power)
        index.fit(data)

        def search(queries: Any, count: int) -> tuple[Array, Array]:
            # Its threaded reduction breaks ties in an order that depends on the number of threads.
            with config_context(enable_cython_pairwise_dist=False, working_memory=64):
                distances, rows = index.kneighbors(queries, count)
            if not (np.isfinite(distances) & (distances >= 0)).all():
                raise ValueError(f"the metric {self.metric!r} gave a distance that is negative, NaN or inf")
            return rows, _squared(distances)

        return search


def _check_connected(block: slice, squares: Array) -> None:
    if (is_alone := np.isinf(squares).all(axis=1)).any():
        raise ValueError(f"row {block.start + is_alone.argmax()} of X stores no distance to another point")


def _squared(distances: Array) -> Array:
    unit = exponent(np.where(np.isinf(distances), 0, distances), axis=1)
    return np.asarray(np.square(np.ldexp(distances, -unit, dtype="float64")))


def _search_distances(distances: Array, count: int) -> tuple[Array, Array]:
    rows = smallest(distances, count)
    return rows, _squared(np.take_along_axis(distances, rows, axis=1))


def _search_graph(graph: Any, count: int) -> tuple[Array, Array]:
    lengths = np.diff(graph.indptr)
    is_stored = np.arange(max(lengths.max(), count)) < lengths[:, None]
    distances, columns = np.full(is_stored.shape, np.inf), np.zeros(is_stored.shape, "int64")
    distances[is_stored], columns[is_stored] = graph.data, graph.indices
    picks, squares = _search_distances(distances, count)
    return np.take_along_axis(columns, picks, axis=1), squares


def _by_angle(search: Search) -> Search:
    def search_directions(queries: Array, count: int) -> tuple[Array, Array]:
        rows, squares = search(_directions(queries), count)
        return rows, np.square(squares)  # 1 - cos is half the squared distance between unit vectors

    return search_directions


def _directions(rows: Array) -> Array:
    """Unit vectors. A zero row points along an axis of its own, at a right angle to all the others."""
    result = np.empty((len(rows), rows.shape[1] + 1), rows.dtype)
    for block in row_blocks(*rows.shape):
        scaled = rescaled(rows[block].astype("float64"), axis=1)
        scaled = np.column_stack([scaled, ~scaled.any(axis=1)])
        result[block] = scaled / np.linalg.norm(scaled, axis=1, keepdims=True)
    return result
