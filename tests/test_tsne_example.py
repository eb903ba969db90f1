import importlib.util
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import squareform
from sklearn.datasets import load_digits
from sklearn.manifold import _t_sne, trustworthiness
from sklearn.metrics import pairwise_distances


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("tsne", Path(__file__).parents[1] / "examples/tsne/tsne.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_digits_against_scikit_learn(example, tmp_path):
    images, digits = load_digits(return_X_y=True)
    P = _t_sne._joint_probabilities(pairwise_distances(images, squared=True), 30, 0)
    np.testing.assert_allclose(example.affinities(images), squareform(P), atol=1e-4 * P.max())
    points, divergence = example.embed(images)
    assert points.dtype == "float32"
    assert divergence == pytest.approx(
        _t_sne._kl_divergence(points.ravel(), P, 1, len(points), 2)[0], abs=1e-3
    )
    assert divergence <= 0.70
    assert trustworthiness(images, points, n_neighbors=10) >= 0.99
    example.draw(points, digits, tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
