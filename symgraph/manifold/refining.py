"""Euclidean neighbours that are right however small their distances are beside the extent of the data.

A search works in one frame for all rows. There, rounding blurs the distances within a tight cluster far from
the centre, and an outlier makes all other squares underflow. So a distance that is too small for the frame is
measured again from the rows themselves. If all of a query's are, the search may have picked the wrong rows,
and is repeated among the rows near the query, in a frame of their own.
"""

from typing import Any

import numpy as np
from scipy import sparse

from symgraph.manifold.arrays import Array, row_blocks, shifted, squared_norms
from symgraph.manifold.euclidean import ApproximateSearch, search_of

# Each bound on a squared distance is a share of the query's squared norm, plus a guard against underflow.
_TOO_SMALL_TO_MEASURE = (1e-8, 1e-25)  # in float32
_TOO_SMALL_TO_RANK = (1e-10, 1e-280)  # by a matrix product in float64
_UNIT = 900  # a length of 1 in the frame is reported as 2**_UNIT, which leaves room for far smaller ones


class RefinedSearch:
    def __init__(self, data: Any, count: int, mode: str, is_exact: bool = True) -> None:
        self.data, self.count, self.mode = data, count, mode
        self.search = search_of(data, count, mode, is_exact)
        self._clusters: list[Array] = []
        self._cluster_of = np.full(data.shape[0], -1)

    def order(self, queries: Any) -> Array | None:
        """The order in which these queries are searched fastest, if that matters."""
        return self.search.order(queries) if isinstance(self.search, ApproximateSearch) else None

    def __call__(self, queries: Any) -> tuple[Array, Array]:
        """The rows of the `count` nearest points to each query, and their distances, in a unit of its own."""
        rows, squares = self.search(queries)
        distances = np.sqrt(squares) * 2.0**_UNIT
        norms = squared_norms(self.search.frame(queries, "float64"))
        is_blurred = squares <= _bound(_TOO_SMALL_TO_MEASURE, norms)[:, None]
        distances[is_blurred] = self._measure(queries, np.nonzero(is_blurred)[0], rows[is_blurred])

        is_doubtful = (squares.max(axis=1) <= _bound(_TOO_SMALL_TO_RANK, norms)) & distances.any(axis=1)
        doubtful = np.flatnonzero(is_doubtful)
        clusters = np.array([self._cluster_around(row) for row in rows[doubtful, 0]])
        for cluster in np.unique(clusters):
            members, asking = self._clusters[cluster], doubtful[clusters == cluster]
            if len(members) < self.data.shape[0]:  # otherwise all rows are equal, and any will do
                search = RefinedSearch(self.data[members], self.count, self.mode)
                found, distances[asking] = search(queries[asking])
                rows[asking] = members[found]
        return rows, distances

    def _cluster_around(self, row: int) -> int:
        """The number of a cluster that holds all neighbours of any doubtful query that found this row."""
        if self._cluster_of[row] < 0:
            centre, everything = self.data[[row]], np.arange(self.data.shape[0])
            norm = squared_norms(self.search.frame(centre, "float64"))
            reach = np.ldexp(np.sqrt(_bound(_TOO_SMALL_TO_RANK, norm)), _UNIT)
            distances = self._measure(centre, np.zeros_like(everything), everything)
            # Two neighbours of such a query are at most twice the reach apart.
            self._cluster_of[distances <= 2 * reach] = len(self._clusters)
            self._clusters.append(np.flatnonzero(distances <= 5 * reach))
        return int(self._cluster_of[row])

    def _measure(self, queries: Any, which: Array, rows: Array) -> Array:
        """The distance from each of `queries[which]` to its row of `data[rows]`. Nothing is squared."""
        is_sparse = sparse.issparse(queries)
        width = sum(np.diff(x.indptr).max() for x in (queries, self.data)) if is_sparse else queries.shape[1]
        result = np.zeros(len(rows))
        for block in row_blocks(len(rows), max(width, 1)):
            with np.errstate(over="ignore"):  # inf is rightly outside any cluster
                gaps = np.abs(shifted(queries[which[block]], 0) - self.data[rows[block]])
                gaps = shifted(gaps, self.search.frame.exponent - _UNIT)
            if is_sparse:
                differs = np.diff(gaps.indptr) > 0
                result[block][differs] = np.hypot.reduceat(gaps.data, gaps.indptr[:-1][differs])
            else:
                result[block] = np.hypot.reduce(gaps, axis=1)
        return result


def _bound(terms: tuple[float, float], norms: Array) -> Array:
    share, least = terms
    return share * norms + least
