"""The neighbour searches against brute force, and P against scikit-learn's."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist, squareform
from sklearn.manifold import _t_sne as reference
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import NearestNeighbors, kneighbors_graph

import symgraph as sg
from symgraph.manifold import affinities, euclidean, neighbors
from symgraph.manifold.affinities import conditional, dense_joint, neighbor_count, sparse_joint
from symgraph.manifold.neighbors import Space


def space(data, metric="euclidean", params=None, search="exact"):
    return Space(data, metric, params, search, "llvm")


def nearest_others(space, count):
    numbers, rows, _ = map(np.concatenate, zip(*space.nearest_others(count), strict=True))
    return np.sort(rows[np.argsort(numbers)])


def brute_force(distances, count):
    return np.sort(np.argsort(distances + np.diag(np.full(len(distances), np.inf)))[:, :count])


def joint(space, perplexity):
    size = space.data.shape[0]
    blocks = space.nearest_others(neighbor_count(size, perplexity))
    (owners, columns, values), places, _ = sparse_joint(blocks, size, perplexity)
    matrix = np.zeros((size, size))
    np.add.at(matrix, (owners[:, None], columns), values)
    return matrix[np.ix_(places, places)]


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("perplexity", [5, 30])
def test_dense_p_is_scikit_learns(digits, perplexity):
    X = digits[0][:400]
    ours = dense_joint(space(X).nearest_others(399), 400, perplexity).matrix
    theirs = squareform(reference._joint_probabilities(cdist(X, X, "sqeuclidean"), perplexity, 0))
    assert error(ours, theirs) < 1e-5
    assert abs(ours - theirs).max() < 1e-5 * theirs.max()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_sparse_p_is_scikit_learns(rng, metric):
    X = rng.normal(size=(1100, 8))
    graph = NearestNeighbors(n_neighbors=31, metric=metric).fit(X).kneighbors_graph(mode="distance")
    graph.data **= 2
    assert (
        error(joint(space(X, metric), 10), reference._joint_probabilities_nn(graph, 10, 0).toarray()) < 1e-5
    )


def test_every_form_of_the_same_distances_gives_the_same_p(rng, monkeypatch):
    X = rng.normal(size=(200, 8)) * (rng.random((200, 8)) < 0.8)
    expected = joint(space(X), 10)
    monkeypatch.setattr(neighbors, "_MAX_DENSIFIED", 0)
    for other in (
        space(sparse.csr_array(X * 1e200)),
        space(cdist(X, X) * 1e-200, "precomputed"),
        space(kneighbors_graph(X, 31, mode="distance"), "precomputed"),
        space(kneighbors_graph(X, 50, mode="distance", include_self=True), "precomputed"),
        space(X, "minkowski", {"p": 2}),
        space(X, "mahalanobis", {"VI": np.eye(8)}),
    ):
        assert error(joint(other, 10), expected) < 1e-5


@pytest.mark.parametrize(
    "metric", ["seuclidean", "mahalanobis", "correlation", lambda a, b: abs(a - b).max()]
)
def test_other_metrics(rng, metric):
    X = rng.normal(size=(40, 4)) * [1, 2, 5, 50]
    assert np.array_equal(
        nearest_others(space(X, metric), 5), brute_force(pairwise_distances(X, metric=metric), 5)
    )


@pytest.mark.parametrize(
    "kind", ["plain", "far from the origin", "an outlier", "tight clusters", "huge", "tiny"]
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_exact_search_is_exact(rng, monkeypatch, kind, is_compiled):
    monkeypatch.setattr(euclidean, "_UNCOMPILED_WORK", 0 if is_compiled else np.inf)
    monkeypatch.setattr(euclidean, "TILE", 300)
    X = rng.normal(size=(700, 8))
    if kind == "far from the origin":
        X += 1e9
    if kind == "an outlier":
        X[0] *= 1e14
    if kind == "tight clusters":
        X += 1e4 * rng.normal(size=(7, 8))[np.arange(700) % 7]
    found = nearest_others(space(X * {"huge": 1e300, "tiny": 1e-300}.get(kind, 1)), 10)
    assert np.array_equal(found[1:], brute_force(cdist(X, X), 10)[1:])


@pytest.mark.parametrize("has_structure", [True, False])
def test_the_approximate_index_finds_nearly_all(digits, rng, monkeypatch, has_structure):
    monkeypatch.setattr(euclidean.ApproximateSearch, "_SMALLEST_CELL", 16)
    X = digits[0] * has_structure + rng.normal(0, 0.01, digits[0].shape)
    found, right = nearest_others(space(X, search="approx"), 10), brute_force(cdist(X, X), 10)
    assert np.mean([len(set(a) & set(b)) for a, b in zip(found, right, strict=True)]) > 0.99 * 10
    assert (euclidean.ApproximateSearch(X, 11, "llvm")._reach < len(X) / 4) == has_structure


def test_p_is_the_same_in_the_order_of_the_index_and_in_bands(rng, monkeypatch):
    X = rng.normal(size=(600, 8)) + 30 * np.eye(8)[np.arange(600) % 2]
    expected = joint(space(X), 3)
    monkeypatch.setattr(affinities, "_NARROWEST_BAND", 70)
    monkeypatch.setattr(euclidean.ApproximateSearch, "_RECALL", 1)
    monkeypatch.setattr(euclidean.ApproximateSearch, "_SAMPLE", 600)
    assert error(joint(space(X, search="approx"), 3), expected) < 1e-5


def test_each_row_gets_its_perplexity_at_any_scale(rng):
    squares = rng.random((50, 31)) * np.logspace(-250, 250, 50)[:, None]
    squares[:, 0] *= 1e30
    rows = conditional(squares, 10).astype("float64")
    np.testing.assert_allclose(np.exp(-np.sum(rows * np.log(rows + 1e-300), axis=1)), 10, rtol=1e-4)


def test_more_duplicates_than_the_perplexity_share_all_the_weight():
    rows = conditional(np.array([[0.0] * 20 + [1e-9] * 11]), 10)
    np.testing.assert_allclose(rows, [[0.05] * 20 + [0] * 11])


def test_mahalanobis_distances_are_right_on_many_threads(rng):
    X = rng.normal(size=(1500, 8))
    with sg.config.change_flags(num_threads=4):
        assert error(joint(space(X, "mahalanobis", {"VI": np.eye(8)}), 10), joint(space(X), 10)) < 1e-5
