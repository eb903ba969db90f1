"""Neither the origin, the unit, an outlier nor the storage of the rows changes who is whose neighbour."""

from collections import Counter

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from symgraph.graph.evaluation import observing
from symgraph.manifold import TSNE, euclidean, neighbors
from symgraph.manifold.affinities import conditional
from symgraph.manifold.neighbors import Space
from symgraph.manifold.starts import starting_map

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SIZE, COUNT = 240, 10
RNG = np.random.default_rng(0)
# Multiples of 2**-20, so that adding 1e9 rounds nothing.
ROWS = np.round(RNG.normal(size=(SIZE, 20)) * (RNG.random((SIZE, 20)) < 0.4) * 2**20) / 2**20
ROWS[:, 19] = np.round(RNG.normal(size=SIZE) * 2**20) / 2**20
CLUSTERS = np.eye(20)[np.arange(SIZE) % 3]


def with_outlier(value):
    return np.vstack([np.full(20, value), ROWS[1:]])


# The rows to search, and harmless rows with the same neighbours at the same relative distances.
AWKWARD = {
    "all columns far from 0": (ROWS + 1e9, ROWS),
    "a column far from 0": (ROWS + 1e9 * np.eye(20)[0], ROWS),
    "clusters far apart": (ROWS + 1e9 * CLUSTERS, ROWS + 1e3 * CLUSTERS),
    "a huge constant column": (np.column_stack([ROWS * 1e-200, np.full(SIZE, 1e200)]), ROWS),
    "the largest float as an outlier": (with_outlier(np.finfo(float).max), with_outlier(1e3)),
    "huge": (ROWS * 2.0**1021, ROWS),
    "subnormal": (ROWS * 2.0**-1050, ROWS),
}


@pytest.fixture(autouse=True)
def as_for_large_data(monkeypatch):
    monkeypatch.setattr(neighbors, "_MAX_DENSIFIED", 0)
    monkeypatch.setattr(euclidean.ApproximateSearch, "_SMALLEST_CELL", 16)
    monkeypatch.setattr(euclidean.ApproximateSearch, "_RECALL", 1)
    monkeypatch.setattr(euclidean, "_UNCOMPILED_WORK", 0)


def assert_finds(space, distances):
    """The first row is left out, as it may be the outlier."""
    numbers, rows, squares = map(np.concatenate, zip(*space.nearest_others(COUNT), strict=True))
    rows, squares = rows[np.argsort(numbers)], np.sort(squares[np.argsort(numbers)])[1:]
    expected = np.sort(distances + np.diag(np.full(SIZE, np.inf)))[1:, :COUNT]
    np.testing.assert_allclose(np.sort(np.take_along_axis(distances, rows, 1))[1:], expected, rtol=1e-5)
    np.testing.assert_allclose(squares / squares[:, -1:], (expected / expected[:, -1:]) ** 2, rtol=1e-3)


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("search", ["exact", "approx", "sparse"])
def test_euclidean_neighbours(name, search):
    X, plain = AWKWARD[name]
    X = sparse.csr_matrix(X) if search == "sparse" else X
    assert_finds(Space(X, "euclidean", None, search, "numpy"), cdist(plain, plain))


@pytest.mark.parametrize("name", ["all columns far from 0", "a huge constant column", "huge", "subnormal"])
@pytest.mark.parametrize(
    ("metric", "options", "same"),
    [
        ("minkowski", {}, "euclidean"),
        ("minkowski", {"p": 7}, "minkowski"),
        ("nan_euclidean", {}, "euclidean"),
        ("sqeuclidean", {}, "sqeuclidean"),
        ("manhattan", {}, "cityblock"),
    ],
)
def test_other_distances(name, metric, options, same):
    X, plain = AWKWARD[name]
    X = np.column_stack([ROWS * 1e-100, X[:, -1]]) if options and "constant" in name else X
    assert_finds(Space(X, metric, options, "exact", "numpy"), cdist(plain, plain, same, **options))


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_metrics_that_scale_each_column(metric):
    X = (ROWS + 1e9 * np.eye(20)[0]) * np.logspace(-250, 250, 20, base=8)
    assert_finds(Space(X, metric, None, "exact", "numpy"), cdist(ROWS, ROWS, metric))


@pytest.mark.parametrize(
    ("metric", "form"), [("cosine", np.asarray), ("cosine", sparse.csr_array), ("correlation", np.asarray)]
)
def test_angles_between_rows_far_from_the_origin(metric, form):
    """Seen from afar, an angle is the distance across the line of sight."""
    sight = np.resize([1.0, -1.0], 20)
    across = ROWS - np.outer(ROWS @ sight, sight) / 20
    across -= across.mean(axis=1, keepdims=True) if metric == "correlation" else 0
    X = (ROWS + 1e9 * sight) * 2.0 ** RNG.integers(-900, 900, (SIZE, 1))
    assert_finds(Space(form(X), metric, None, "exact", "numpy"), cdist(across, across, "sqeuclidean"))


def test_an_empty_sparse_row_is_at_a_right_angle_to_all_others():
    X = sparse.csr_array([[0, 0], [3.0, 0], [0, 1e-300], [-1e300, 0]])
    (found,) = Space(X, "cosine", None, "exact", "numpy").nearest(X, 4)
    squares = np.take_along_axis(found.squares, np.argsort(found.rows), 1)
    np.testing.assert_allclose(squares[:2] / squares[:2, [2]], [[0, 1, 1, 1], [1, 0, 1, 4]])


def test_the_largest_float_may_stand_for_no_connection():
    distances = cdist(ROWS, ROWS)
    is_apart = CLUSTERS @ CLUSTERS.T == 0
    results = []
    for far in (1e3, np.finfo(float).max):
        space = Space(np.where(is_apart, far, distances), "precomputed", None, "exact", "numpy")
        (found,) = space.nearest_others(SIZE - 1)
        results.append(np.take_along_axis(conditional(found.squares, 10), np.argsort(found.rows), 1))
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize("name", ["all columns far from 0", "a huge constant column", "subnormal"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_start_is_the_principal_component(name, form):
    start = starting_map("pca", form(AWKWARD[name][0]), 1, np.random.RandomState(0))[:, 0]
    assert abs(np.corrcoef(start, np.linalg.svd(ROWS - ROWS.mean(axis=0))[0][:, 0])[0, 1]) > 0.9999


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 1e5), (1e-60, 0)])
def test_a_given_start_keeps_its_detail(scale, offset):
    start = starting_map(ROWS[:, -2:] * scale + offset, ROWS, 2, np.random.RandomState(0))
    assert np.corrcoef(start[:, 1], ROWS[:, -1])[0, 1] > 0.9999 and start.std() > 1e-6


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_each_of_three_distant_lines_is_drawn_in_order(form):
    along = np.arange(90) // 3
    X = 1e9 * np.eye(4)[np.arange(90) % 3] + np.outer(along, [0, 0, 0, 1])
    model = TSNE(perplexity=8, max_iter=400, random_state=0, mode="numpy").fit(form(X))
    for points, itself in [(model.embedding_, 1), (model.transform(form(X + 0.25)), 0)]:
        nearest = np.argsort(cdist(points, model.embedding_))[:, itself]
        assert np.mean((nearest % 3 == np.arange(90) % 3) & (abs(along[nearest] - along) <= 1)) > 0.9


@pytest.mark.parametrize(("method", "dimensions"), [("exact", 2), ("barnes_hut", 3), ("fft", 2)])
def test_the_steps_compute_next_to_no_subnormal_numbers(blobs, tree_for_any_size, method, dimensions):
    """Intel's processors are many times slower on them."""
    counts = Counter()

    def count(node, inputs, value):
        if value.dtype.kind == "f":
            counts["all"] += value.size
            counts["subnormal"] += np.count_nonzero((value != 0) & (abs(value) < np.finfo(value.dtype).tiny))

    with observing(count):
        model = TSNE(dimensions, perplexity=10, method=method, max_iter=280, random_state=0, mode="numpy")
        model.fit(blobs[0]).transform(blobs[0] + 0.1)
    assert counts["all"] > 1e6 and counts["subnormal"] < 1e-6 * counts["all"]
