"""The exact loss against scikit-learn's, and each approximation against the exact one."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import squareform
from sklearn.manifold._t_sne import _kl_divergence

import symgraph as sg
import symgraph.tensor as T
from symgraph.manifold import grid, objective
from symgraph.manifold.descent import Descent


def random_joint(rng, size):
    P = rng.random((size, size)) * (rng.random((size, size)) < 0.1)
    P[0] = rng.random(size)  # a hub, which takes several segments
    P = np.triu(P, 1) + np.triu(P, 1).T
    return P / P.sum()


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
    descent = Descent(form(P.astype("float32")), Y, False, mode)
    loss, gradient = their_loss(Y.astype("float64"), P)
    assert descent.divergence() == pytest.approx(loss, rel=1e-5)
    assert error(descent.gradient.eval(), gradient) < 1e-5


@pytest.mark.parametrize("dimensions", [3, 4])
def test_in_more_dimensions_it_is_the_gradient_of_scikit_learns_loss(rng, dimensions):
    P, Y = random_joint(rng, 20), rng.normal(0, 2, (20, dimensions)).astype("float32").astype("float64")
    descent = Descent(P.astype("float32"), Y, False, "llvm")
    nudges = np.eye(Y.size).reshape(-1, *Y.shape) * 1e-5
    slopes = [(their_loss(Y + nudge, P)[0] - their_loss(Y - nudge, P)[0]) / 2e-5 for nudge in nudges]
    assert descent.divergence() == pytest.approx(their_loss(Y, P)[0], rel=1e-5)
    assert error(descent.gradient.eval().ravel(), slopes) < 1e-5


@pytest.mark.parametrize("dimensions", [1, 2])
def test_the_grid_follows_the_exact_repulsion_as_a_map_grows(rng, dimensions):
    shape = rng.random((20, dimensions))[np.arange(3000) % 20] + rng.normal(0, 0.04, (3000, dimensions))
    points, mesh = T.fmatrix(shape=shape.shape), grid.Grid(dimensions)
    exact, rough = objective.exact_normaliser(points, *shape.shape), mesh.normaliser(points)
    outputs = [exact, T.grad(exact, points), rough, T.grad(rough, points)]
    f = sg.function([points, *mesh.inputs], outputs)
    for width, tolerance in [(1e-5, 1e-3), (1e-2, 1e-3), (1, 1e-3), (10, 0.01), (80, 0.04), (1e-3, 1e-3)]:
        Y = ((shape - 0.5) * width).astype("float32")
        Z, slope, rough_Z, rough_slope = f(Y, *mesh.covering(Y.min(axis=0), Y.max(axis=0)))
        assert rough_Z == pytest.approx(Z, rel=2e-3)
        assert error(rough_slope, slope) < (tolerance if dimensions == 2 else 2e-3)
    assert f.stats.variants == 1


def test_a_very_wide_map_gets_a_bounded_grid(monkeypatch):
    monkeypatch.setitem(grid.MAX_NODES, 2, 128)
    Y = np.array([[0, 0], [1e6, 0], [3e5, 1e6]], "float32")
    descent = Descent(np.full((3, 3), 1 / 9, "float32"), Y, True, "numpy")
    assert max(descent.arguments()[-2:]) <= 2 * 128
    assert np.isfinite([descent.step(), descent.divergence()]).all()


def test_a_sparse_step_needs_linear_memory(rng):
    size = 6000
    P = sparse.diags_array(
        [1 / (2 * size)] * 2, offsets=[-1, 1], shape=(size, size), format="csr", dtype="float32"
    )
    descent = Descent(P, rng.normal(size=(size, 2)), False, "llvm")
    descent.step()
    assert 0 < descent.step_function.stats.scratch_bytes < 400 * size
