"""A model shares nothing with its caller's arrays, or with the process that it was forked from."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from symgraph.manifold import TSNE

FIXTURES = Path(__file__).parents[1] / "fixtures"


def quick(**options):
    return TSNE(perplexity=5, max_iter=20, random_state=0, mode="numpy", **options)


@pytest.mark.parametrize("form", ["array", "float32", "frame", "sparse"])
def test_editing_what_went_in_or_came_out_changes_no_later_result(blobs, form):
    values = blobs[0].astype("float32" if form == "float32" else "float64")
    X = {"frame": pd.DataFrame(values, copy=False), "sparse": sparse.csr_array(values)}.get(form, values)
    init, variances, queries = blobs[0][:, :2] * 1e-4, np.ones(5), np.vstack([values, values + 0.1])
    model = quick(init=init, metric="seuclidean", metric_params={"V": variances})
    result = model.fit_transform(X)
    placed = model.transform(queries)
    expected = placed.copy()
    for array in (X.data if form == "sparse" else values, init, variances[:2], result, placed):
        array += 100
    np.testing.assert_array_equal(model.transform(queries), expected)
    np.testing.assert_array_equal(model.embedding_, expected[:60])


def test_a_model_of_format_1_lets_go_of_the_arrays_pickled_beside_it():
    model, X, Y = pickle.loads((FIXTURES / "tsne_with_its_arrays_v1.pickle").read_bytes())
    rows, expected = X.copy(), Y.copy()
    X += 100
    Y += 100
    np.testing.assert_array_equal(model.transform(rows), expected)


def test_a_pickle_of_format_2_places_its_own_rows(blobs):
    model = pickle.loads((FIXTURES / "tsne_v2.pickle").read_bytes())
    np.testing.assert_array_equal(model.transform(blobs[0][:12]), model.embedding_)


@pytest.mark.parametrize("form", [lambda rows: rows, list])
def test_hidden_values_are_refused(blobs, form):
    X = np.ma.array(blobs[0], mask=False)
    model = quick().fit(form(X))
    X[7, 1] = np.ma.masked
    for use in (quick().fit, model.transform):
        with pytest.raises(ValueError, match="X has a masked value in row 7, column 1"):
            use(form(X))
    with pytest.raises(ValueError, match="init has a masked value in row 7, column 1"):
        quick(init=form(X[:, :2])).fit(blobs[0])


FORKING = """
import multiprocessing, numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import manhattan_distances
from symgraph.manifold import TSNE, neighbors

neighbors._MAX_DENSIFIED = 0
X = np.random.default_rng(0).random((600, 20), "float32")

def maps():
    options = {"method": "sparse", "max_iter": 1, "perplexity": 5, "mode": "numpy", "random_state": 0}
    approximate = TSNE(neighbors="approx", **options).fit(X)
    manhattan = TSNE(metric="manhattan", n_jobs=1, **options).fit_transform(sparse.csr_array(X))
    return np.vstack([approximate.embedding_, approximate.transform(X[:40] + 0.01), manhattan])

expected = maps()
# The program's own use of scikit-learn starts a team of OpenMP threads.
manhattan_distances(sparse.csr_array(X))
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert np.array_equal(pool.apply_async(maps).get(120), expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_child_searches_after_its_parent_used_openmp():
    environment = os.environ | {"OMP_NUM_THREADS": "2", "SYMGRAPH_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
