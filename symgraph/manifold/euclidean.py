"""Nearest neighbours by Euclidean distance: an exact search, an approximate one, and one in NumPy.

The first two share one compiled function. A matrix product scores the candidates, a top-k picks the best, and
only those are measured. The compiler fuses the three, so the scores are never stored.
"""

from functools import cache, partial
from math import isqrt
from typing import Any

import numpy as np
from scipy import sparse

import symgraph as sg
import symgraph.tensor as T
from symgraph.manifold.arrays import Array, on_threads, row_blocks, serial_blas, smallest, squared_norms
from symgraph.manifold.frames import Frame

TILE = 1 << 14  # candidates in one call
_SPARE = 4  # more are measured than are wanted, since rounding may have swapped the scores of the last few
_FLOAT32_RESOLUTION = 2e-4  # a squared distance below this share of a squared norm has under three digits
_UNCOMPILED_WORK = 3 * 10**9  # up to this, ranking in NumPy takes less time than compiling


def search_of(data: Any, count: int, mode: str, is_exact: bool) -> "ProductSearch | ExactSearch":
    """The search that suits. It maps queries to their `count` nearest rows and squared distances."""
    size, features = data.shape
    if sparse.issparse(data) or 8 * (count + _SPARE) > size:
        return ProductSearch(data, count)
    if not is_exact:
        return ApproximateSearch(data, count, mode)
    is_small = size * size * (features + 64) <= _UNCOMPILED_WORK
    return ProductSearch(data, count) if is_small else ExactSearch(data, count, mode)


class ExactSearch:
    def __init__(self, data: Array, count: int, mode: str) -> None:
        self.data, self.count, self.frame = data, count, Frame(data)
        self.points = self.frame(data, "float32")
        # One function for each dtype, which ends with the search, and so gives its scratch memory back.
        self._ranking = cache(partial(_ranking, data.shape[1], count + _SPARE, mode))

    def __call__(self, queries: Array) -> tuple[Array, Array]:
        return self.among(None, queries)

    def among(self, candidates: Array | None, queries: Array) -> tuple[Array, Array]:
        """The search of these rows of the data, or of all."""

        def chosen(rows: Array) -> Array:
            return rows if candidates is None else rows.take(candidates, axis=0)

        points = self.frame(queries, "float32")
        rows, squares = self._nearest(points, chosen(self.points))
        # Tight clusters far from the centre, and data dwarfed by an outlier, are beyond float32.
        doubtful = squares.max(axis=1) <= _FLOAT32_RESOLUTION * squared_norms(points) + 1e-25
        if doubtful.any():
            points, others = (self.frame(x, "float64") for x in (queries[doubtful], chosen(self.data)))
            rows[doubtful], squares[doubtful] = self._nearest(points, others)
        return rows if candidates is None else candidates[rows], squares

    def _nearest(self, queries: Array, points: Array) -> tuple[Array, Array]:
        first, found = 0, []
        for tile in np.array_split(points, -(-len(points) // max(TILE, 16 * self.count))):
            rows, squares = self._ranking(points.dtype.name)(queries, tile)
            found.append((rows + first, squares))
            first += len(tile)
        rows, squares = map(np.hstack, zip(*found, strict=True))
        picks = smallest(squares, self.count)
        return np.take_along_axis(rows, picks, 1), np.take_along_axis(squares, picks, 1).astype("float64")


def _scores(queries: sg.Variable, points: sg.Variable) -> sg.Variable:
    """|q - p|^2 / 2, less the |q|^2 / 2 that a whole row shares."""
    return T.sub(T.sum(points**2, axis=1) / 2, queries @ points.T)


def _ranking(features: int, count: int, mode: str, dtype: str) -> sg.Function:
    queries, points = (T.matrix(name, dtype, shape=(None, features)) for name in ("queries", "points"))
    rows = T.argtopk(_scores(queries, points), -count)
    squares = T.sum((queries[:, None] - points[rows]) ** 2, axis=2)  # keeps digits that the product cancels
    # Symbolic from the start, so that no result depends on what was searched before.
    return sg.function([sg.In(x, symbolic_axes=[0]) for x in (queries, points)], [rows, squares], mode)


def _closest(features: int, mode: str) -> sg.Function:
    queries, points = (T.fmatrix(name, shape=(None, features)) for name in ("queries", "points"))
    inputs = [sg.In(x, symbolic_axes=[0]) for x in (queries, points)]
    return sg.function(inputs, T.argmin(_scores(queries, points), axis=1), mode)


class ApproximateSearch(ExactSearch):
    """An inverted file: k-means cuts the data into cells, and a query searches the cells nearest to its own.

    How many points it searches is measured on a sample of the data, so rows with little structure get more.
    """

    _RECALL = 0.995  # the share of the sample's neighbours that must be found
    _SAMPLE = 256
    _MOST_CANDIDATES = 1 << 16  # whatever the recall is, so that the time stays linear in the rows
    _SMALLEST_CELL = 128  # on average
    _TRAINING_ROWS_PER_CELL = 32
    _ROUNDS = 5

    def __init__(self, data: Array, count: int, mode: str) -> None:
        super().__init__(data, count, mode)
        self._closest = _closest(data.shape[1], mode)
        cells = max(min(4 * isqrt(len(data)), len(data) // self._SMALLEST_CELL), 1)
        shuffled = np.random.default_rng(0).permutation(len(data))
        self._train(self.points[shuffled[: cells * self._TRAINING_ROWS_PER_CELL]], cells)
        self._homes = self._cells_of(self.points)
        self._sizes = np.bincount(self._homes, minlength=cells)
        self._members = np.split(np.argsort(self._homes, kind="stable"), np.cumsum(self._sizes)[:-1])
        needed = min(self._needed_candidates(shuffled[-self._SAMPLE :]), self._MOST_CANDIDATES)
        self._reach = max(needed, 8 * (count + _SPARE))

    def __call__(self, queries: Array) -> tuple[Array, Array]:
        """The queries of one cell are searched together, so it is fastest once `order` has sorted them."""
        homes = self._cells_of(self.frame(queries, "float32"))
        rows, squares = np.empty((len(queries), self.count), "int64"), np.empty((len(queries), self.count))

        def search(home: int) -> None:
            cells, before = self._around(home)
            candidates = np.concatenate([self._members[cell] for cell in cells[before < self._reach]])
            rows[homes == home], squares[homes == home] = self.among(candidates, queries[homes == home])

        on_threads(search, np.unique(homes).tolist())  # one cell has too few queries for all the threads
        return rows, squares

    def order(self, queries: Array) -> Array:
        homes = self._homes if queries is self.data else self._cells_of(self.frame(queries, "float32"))
        return np.argsort(homes, kind="stable")

    def _cells_of(self, points: Array) -> Array:
        return np.concatenate([self._closest(points[x], self._centres) for x in row_blocks(*points.shape)])

    def _train(self, sample: Array, cells: int) -> None:
        self._centres = sample[:cells]
        for _ in range(self._ROUNDS):
            homes, each = self._cells_of(sample), np.arange(len(sample))
            shares = 1 / np.bincount(homes)[homes].astype("float32")
            self._centres = sparse.csr_array((shares, (homes, each)), (cells, len(sample))) @ sample

    def _around(self, home: int) -> tuple[Array, Array]:
        """All cells, the nearest first, and for each the number of points in those before it."""
        cells = np.argsort(squared_norms(self._centres - self._centres[home]), kind="stable")
        return cells, np.cumsum(self._sizes[cells]) - self._sizes[cells]

    def _needed_candidates(self, sample: Array) -> int:
        passed = []  # for each true neighbour, the points that a search goes through before its cell
        for row, neighbors in zip(sample, self.among(None, self.data[sample])[0], strict=True):
            cells, before = self._around(self._homes[row])
            passed.append(before[np.argsort(cells)[self._homes[neighbors]]])
        return int(np.quantile(passed, self._RECALL)) + 1


class ProductSearch:
    """Ranks all pairs by a matrix product in float64, for sparse rows and for few."""

    _TASK_PAIRS = 1 << 18

    def __init__(self, data: Any, count: int) -> None:
        self.count, self.frame = count, Frame(data)
        points = self.frame(data, "float64")
        self._norms, self._columns = squared_norms(points), -2 * points.T
        if sparse.issparse(data):
            self._columns = self._columns.tocsr()

    def __call__(self, queries: Any) -> tuple[Array, Array]:
        framed, step = self.frame(queries, "float64"), max(self._TASK_PAIRS // len(self._norms), 16)

        def nearest(start: int) -> tuple[Array, Array]:
            points = framed[start : start + step]
            scores = points @ self._columns
            scores = scores.toarray() if sparse.issparse(scores) else scores
            scores += self._norms
            rows = smallest(scores, self.count)
            squares = np.take_along_axis(scores, rows, axis=1) + squared_norms(points)[:, None]
            return rows, np.maximum(squares, 0)

        with serial_blas():
            rows, squares = zip(*on_threads(nearest, range(0, framed.shape[0], step)), strict=True)
        return np.concatenate(rows), np.concatenate(squares)
