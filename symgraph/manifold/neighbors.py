"""Each point's nearest neighbours under any metric, a block of points at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from symgraph.manifold.arrays import Array, row_blocks, smallest
from symgraph.manifold.euclidean import TILE
from symgraph.manifold.metrics import Search, search_for, squared

_MAX_DENSIFIED = 1 << 22  # elements
_MOST_FOR_EXACT = 20_000  # rows; beyond these, an index repays its making


class Neighbors(NamedTuple):
    queries: Array  # their row numbers
    rows: Array  # (queries, count), in no order
    squares: Array  # squared distances, each query's in a unit of its own; inf where none is known


@dataclass(frozen=True)
class Space:
    """The rows of `data` and the distances between them. The other fields are `TSNE`'s parameters."""

    data: Any
    metric: Any
    metric_params: dict[str, Any] | None
    neighbors: str
    mode: str

    def nearest(self, queries: Any, count: int, order: Array | None = None) -> Iterator[Neighbors]:
        """The blocks follow `order`, unless the search has its own, which keeps similar rows together."""
        if self.metric == "precomputed":
            is_sparse = sparse.issparse(queries)
            search = Search(partial(_search_graph if is_sparse else _search_distances, count=count))
            width = np.diff(queries.indptr).max() if is_sparse else queries.shape[1]
        else:
            size, features = self.data.shape
            search = self._search(queries, count)
            width = max(min(-(-size // TILE), 32) * count, min(features, 1 << 16))
        most = 1024
        if (own_order := search.order(queries)) is not None:
            order, most = own_order, 4096  # an index divides a block among its cells
        for block in row_blocks(queries.shape[0], max(width, count), most):
            numbers = np.arange(block.start, block.stop) if order is None else order[block]
            rows, squares = search.nearest(queries[block if order is None else numbers])
            _check_connected(numbers, squares)
            yield Neighbors(numbers, rows, squares)

    def nearest_others(self, count: int, order: Array | None = None) -> Iterator[Neighbors]:
        """For each of the data's own rows, the nearest rows but itself."""
        for numbers, rows, squares in self.nearest(self.data, count + 1, order):
            is_itself = rows == numbers[:, None]
            squares[is_itself] = np.inf
            # Among many duplicates, a row may not find itself. It then drops the farthest.
            kept = np.arange(count + 1) != squares.argmax(axis=1)[:, None]
            _check_connected(numbers, squares)
            yield Neighbors(numbers, rows[kept].reshape(-1, count), squares[kept].reshape(-1, count))

    def twins(self, queries: Any, found: Neighbors) -> Array:
        """For each query, the first row of the data that it coincides with, or -1."""
        is_nearest = found.squares == found.squares.min(axis=1, keepdims=True)
        nearest = np.where(is_nearest, found.rows, np.iinfo(found.rows.dtype).max).min(axis=1)
        coincides = found.squares.min(axis=1) == 0
        if self.metric != "precomputed":  # rounding can leave a row some way from itself
            differences = sparse.csr_array(queries[found.queries]) != sparse.csr_array(self.data[nearest])
            coincides |= np.diff(differences.indptr) == 0
        return np.where(coincides, nearest, -1)

    def _search(self, queries: Any, count: int) -> Search:
        data = self.data
        if sparse.issparse(data) and data.shape[0] * data.shape[1] <= _MAX_DENSIFIED:
            data = data.toarray()
        is_large = min(queries.shape[0], data.shape[0]) > _MOST_FOR_EXACT
        is_exact = not is_large if self.neighbors == "auto" else self.neighbors == "exact"
        search = search_for(data, count, self.metric, self.metric_params or {}, self.mode, is_exact)

        def like_data(rows: Any) -> Any:
            if sparse.issparse(data):
                return sparse.csr_array(rows)
            return rows.toarray() if sparse.issparse(rows) else rows

        def order(rows: Any) -> Array | None:
            return None if is_exact or sparse.issparse(data) else search.order(like_data(rows))

        return Search(lambda rows: search.nearest(like_data(rows)), order)


def _check_connected(numbers: Array, squares: Array) -> None:
    if (is_alone := np.isinf(squares).all(axis=1)).any():
        raise ValueError(f"row {numbers[is_alone.argmax()]} of X stores no distance to another point")


def _search_distances(distances: Array, count: int) -> tuple[Array, Array]:
    rows = smallest(distances, count)
    return rows, squared(np.take_along_axis(distances, rows, axis=1))


def _search_graph(graph: Any, count: int) -> tuple[Array, Array]:
    lengths = np.diff(graph.indptr)
    is_stored = np.arange(max(lengths.max(), count)) < lengths[:, None]
    distances, columns = np.full(is_stored.shape, np.inf), np.zeros(is_stored.shape, "int64")
    distances[is_stored], columns[is_stored] = graph.data, graph.indices
    picks, squares = _search_distances(distances, count)
    return np.take_along_axis(columns, picks, axis=1), squares
