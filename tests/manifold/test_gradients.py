"""The exact loss against scikit-learn's, and each approximation against the exact one."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist, squareform
from sklearn.manifold._t_sne import _kl_divergence

import symgraph as sg
import symgraph.tensor as T
from symgraph.manifold import affinities, grid, objective, tree
from symgraph.manifold.affinities import Joint, segmented, sparse_joint
from symgraph.manifold.descent import Descent, Schedule
from symgraph.manifold.neighbors import Space
from symgraph.manifold.starts import starting_map


def random_joint(rng, size):
    P = rng.random((size, size)) * (rng.random((size, size)) < 0.1)
    P[0] = rng.random(size)  # a hub, which takes several segments
    P = np.triu(P, 1) + np.triu(P, 1).T
    return P / P.sum()


def descent_of(P, Y, approximation=None, mode="llvm"):
    matrix = segmented([P]) if sparse.issparse(P) else P.astype("float32")
    return Descent(Joint(matrix, np.arange(len(Y))), Y, approximation, mode)


def clusters(rng, size, dimensions):
    """Within a box about 1 wide."""
    return rng.random((20, dimensions))[np.arange(size) % 20] + rng.normal(0, 0.04, (size, dimensions)) - 0.5


def exact_repulsion(Y):
    """Z and its gradient, in float64."""
    Y, freedom = Y.astype("float64"), max(Y.shape[1] - 1, 1)
    base = 1 / (1 + cdist(Y, Y, "sqeuclidean") / freedom)
    pairs = base * np.sqrt(base) if freedom == 2 else base
    slopes = -2 * (freedom + 1) / freedom * pairs * base
    return pairs.sum() - len(Y), slopes.sum(axis=1)[:, None] * Y - slopes @ Y


def their_loss(Y, P):
    size, dimensions = Y.shape
    loss, gradient = _kl_divergence(Y.ravel(), squareform(P), max(dimensions - 1, 1), size, dimensions)
    return loss, gradient.reshape(Y.shape)


def error(ours, right):
    return np.linalg.norm(ours - right) / np.linalg.norm(right)


@pytest.mark.parametrize(("form", "size"), [(np.asarray, 150), (sparse.csr_array, 1100)])
@pytest.mark.parametrize("dimensions", [1, 2])
def test_the_exact_gradient_is_scikit_learns(rng, mode, form, size, dimensions):
    P, Y = random_joint(rng, size), rng.normal(0, 3, (size, dimensions)).astype("float32")
    descent = descent_of(form(P), Y, mode=mode)
    loss, gradient = their_loss(Y.astype("float64"), P)
    assert descent.divergence() == pytest.approx(loss, rel=1e-5)
    assert error(descent.gradient.eval(), gradient) < 1e-5


@pytest.mark.parametrize("dimensions", [3, 4])
def test_in_more_dimensions_it_is_the_gradient_of_scikit_learns_loss(rng, dimensions):
    P, Y = random_joint(rng, 20), rng.normal(0, 2, (20, dimensions)).astype("float32").astype("float64")
    descent = descent_of(P, Y)
    nudges = np.eye(Y.size).reshape(-1, *Y.shape) * 1e-5
    slopes = [(their_loss(Y + nudge, P)[0] - their_loss(Y - nudge, P)[0]) / 2e-5 for nudge in nudges]
    assert descent.divergence() == pytest.approx(their_loss(Y, P)[0], rel=1e-5)
    assert error(descent.gradient.eval().ravel(), slopes) < 1e-5


@pytest.mark.parametrize("dimensions", [1, 2])
def test_the_grid_follows_the_exact_repulsion_as_a_map_grows(rng, dimensions):
    shape = clusters(rng, 3000, dimensions)
    points, mesh = T.fmatrix(shape=shape.shape), grid.Grid(dimensions)
    exact, rough = objective.exact_normaliser(points, *shape.shape), mesh.normaliser(points)
    outputs = [exact, T.grad(exact, points), rough, T.grad(rough, points)]
    f = sg.function([points, *mesh.inputs], outputs)
    for width, tolerance in [(1e-5, 1e-3), (1e-2, 1e-3), (1, 1e-3), (10, 0.01), (80, 0.04), (1e-3, 1e-3)]:
        Y = (shape * width).astype("float32")
        Z, slope, rough_Z, rough_slope = f(Y, *mesh.covering(Y))
        assert rough_Z == pytest.approx(Z, rel=2e-3)
        assert error(rough_slope, slope) < (tolerance if dimensions == 2 else 2e-3)
    assert f.stats.variants == 1


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_the_tree_follows_the_exact_repulsion(rng, dimensions):
    shape = clusters(rng, 1501, dimensions)
    points, cells = T.fmatrix(shape=shape.shape), tree.Tree(*shape.shape, 0.5)
    normaliser = cells.normaliser(points)
    f = sg.function([points, *cells.inputs], [normaliser, T.grad(normaliser, points)])
    repeated = shape[np.arange(1501) // 100]  # only far cells repel these, and their errors are the largest
    maps = [
        (shape * 1e-5, 0.5, 1e-4),
        (shape * 10, 0.5, 0.02),
        (shape * 80, 0.5, 0.02),
        (shape * 80, 1e-3, 1e-4),
    ]
    for Y, angle, tolerance in [*maps, (repeated * 80, 0.5, 0.05)]:
        Y = Y.astype("float32")
        Z, slope = exact_repulsion(Y)
        rough_Z, rough_slope = f(Y, *tree.Tree(*shape.shape, angle).covering(Y))
        assert rough_Z == pytest.approx(Z, rel=tolerance / 2)
        assert error(rough_slope, slope) < tolerance
    assert f.stats.variants == 1 and f.stats.scratch_bytes < 2 * 1501**2


@pytest.mark.parametrize("dimensions", [2, 3])
def test_the_tree_has_about_as_many_pairs_as_the_memory_estimate_says(rng, dimensions):
    Y = clusters(rng, 30_000, dimensions).astype("float32")
    _, _, partners = tree.Tree(*Y.shape, 0.5).covering(Y)
    pairs = partners.size * tree._LEAF / len(Y)
    assert pairs < 1500 and 0.5 < pairs / tree.list_length(*Y.shape, 0.5) < 1.5


@pytest.mark.parametrize("dimensions", [2, 3])
def test_reused_lists_and_results_stay_near_the_exact_forces(digits, monkeypatch, dimensions):
    X, errors, weak_errors, builds = digits[0][:1200], [], [], []
    build = tree.Tree._build
    monkeypatch.setattr(tree.Tree, "_build", lambda *arguments: builds.append(build(*arguments)))
    joint = sparse_joint(Space(X, "euclidean", None, "exact", "llvm").nearest_others(91), len(X), 30, True)
    start = starting_map("pca", X, dimensions, np.random.RandomState(0))
    descent = Descent(joint, start, tree.Tree(*start.shape, 0.5), "llvm")

    def watch(done):
        drift = descent.weak.gradient.get_value() - descent.weak.function()[0]
        weak_errors.append(np.linalg.norm(drift) / np.linalg.norm(descent.repulsion.gradient.get_value()))
        # The map changes fastest as it first unfolds, and once the exaggeration ends.
        if 20 < done < 60 or 250 < done < 340 or done % 37 == 0:
            Z, slope = exact_repulsion(descent.points.get_value())
            errors.append(error(descent.repulsion.gradient.get_value(), slope / Z))

    descent.run(Schedule(700, 12, 50, 300, 300, 0), watch)
    assert np.median(errors) < 0.02 and max(errors) < 0.05
    assert len(builds) < 40
    assert np.median(weak_errors) > 0  # most steps reused a result
    assert np.quantile(weak_errors, 0.95) < 0.025 and max(weak_errors) < 0.1


@pytest.mark.parametrize("band", [500, 100_000])
def test_setting_the_weak_affinities_apart_changes_no_gradient(rng, digits, monkeypatch, band):
    monkeypatch.setattr(affinities, "_NARROWEST_BAND", band)
    X, Y = digits[0][:1200], rng.normal(0, 3, (1200, 2)).astype("float32")
    blocks = list(Space(X, "euclidean", None, "exact", "llvm").nearest_others(91, rng.permutation(len(X))))
    joint = sparse_joint(blocks, len(X), 30, is_large=True)
    assert np.count_nonzero(joint.weak.values) > 2 * np.count_nonzero(joint.matrix.values)
    assert joint.weak.values.sum() < 0.2
    descent = Descent(joint, Y, tree.Tree(*Y.shape, 1e-3), "llvm")
    P = affinities.dense_joint(blocks, len(X), 30).matrix
    loss, gradient = their_loss(Y.astype("float64"), P.astype("float64"))
    assert descent.divergence() == pytest.approx(loss, rel=1e-5)
    assert error(descent.gradient.eval()[joint.places], gradient) < 1e-4


def test_a_very_wide_map_gets_a_bounded_grid(monkeypatch):
    monkeypatch.setitem(grid.MAX_NODES, 2, 128)
    Y = np.array([[0, 0], [1e6, 0], [3e5, 1e6]], "float32")
    mesh = grid.Grid(2)
    descent = descent_of(np.full((3, 3), 1 / 9), Y, mesh, "numpy")
    assert max(mesh.covering(Y)[-2:]) <= 2 * 128
    assert np.isfinite([descent.step(), descent.divergence()]).all()


def test_a_sparse_step_needs_linear_memory(rng):
    size = 6000
    P = sparse.diags_array(
        [1 / (2 * size)] * 2, offsets=[-1, 1], shape=(size, size), format="csr", dtype="float32"
    )
    descent = descent_of(P, rng.normal(size=(size, 2)))
    descent.step()
    assert 0 < descent.step_function.stats.scratch_bytes < 400 * size
