import numpy as np
import pytest
from sklearn.datasets import load_digits

from symgraph.manifold import methods


@pytest.fixture
def tree_for_any_size(monkeypatch):
    monkeypatch.setattr(methods, "_MOST_FOR_SPARSE", 0)
    monkeypatch.setattr(methods, "list_length", lambda *_: 0)


@pytest.fixture(scope="session")
def digits():
    return load_digits(return_X_y=True)


@pytest.fixture(scope="session")
def blobs():
    """60 rows in three clusters, and their labels."""
    labels = np.arange(60) % 3
    return np.random.default_rng(0).normal(size=(60, 5)) + 8 * np.eye(5)[labels], labels
