import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.manifold
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph
from sklearn.utils.estimator_checks import check_estimator

from symgraph.manifold import TSNE, methods, neighbors, progress
from symgraph.manifold.neighbors import Neighbors

METHODS = ["exact", "sparse", "barnes_hut", "fft"]


def quick(**options):
    """On NumPy, a small fit is done before a compiled one would start."""
    return TSNE(**{"perplexity": 5, "max_iter": 300, "random_state": 0, "mode": "numpy", **options})


def agreement(Y, labels):
    distances = cdist(Y, Y) + np.diag(np.full(len(Y), np.inf))
    return np.mean(labels[distances.argmin(axis=1)] == labels)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"metric": "precomputed", "init": "random"}])
def test_it_passes_scikit_learns_checks(options):
    check_estimator(quick(max_iter=5, **options))


def test_it_takes_scikit_learns_parameters_and_defaults():
    ours, theirs = (inspect.signature(kind).parameters for kind in (TSNE, sklearn.manifold.TSNE))
    assert [name for name in theirs if ours[name].default != theirs[name].default] == ["method"]
    model = quick(**sklearn.manifold.TSNE(max_iter=250, perplexity=3).get_params()).fit(np.eye(10))
    assert (model.method_, model.n_iter_, model.learning_rate_) == ("sparse", 249, 50)


@pytest.mark.parametrize("method", METHODS)
def test_half_of_the_digits_place_the_other_half(digits, tree_for_any_size, method):
    X, labels = digits
    model = TSNE(method=method, max_iter=400, random_state=0).fit(X[::2])
    before = model.embedding_.copy()
    placed = model.transform(X[1::2])
    assert sklearn.manifold.trustworthiness(X[::2], before, n_neighbors=10) > 0.98
    assert KNeighborsClassifier(1).fit(before, labels[::2]).score(placed, labels[1::2]) >= 0.95
    assert np.array_equal(model.embedding_, before)
    assert cdist(placed, before).min() > 0  # they moved from the neighbours that they started on


@pytest.mark.parametrize(
    ("method", "search"), [("exact", "auto"), ("barnes_hut", "approx"), ("fft", "exact")]
)
def test_the_thread_count_changes_no_bit(digits, tree_for_any_size, method, search):
    options = {"method": method, "neighbors": search, "max_iter": 10, "perplexity": 10, "random_state": 0}
    one, three = (TSNE(n_jobs=threads, **options).fit_transform(digits[0]) for threads in (1, 3))
    assert np.array_equal(one, three)


@pytest.mark.parametrize(("dimensions", "method"), [(1, "fft"), (3, "barnes_hut"), (7, "exact")])
def test_any_dimension(blobs, tree_for_any_size, dimensions, method):
    X, labels = blobs
    model = quick(n_components=dimensions, method=method, mode="llvm").fit(X)
    assert model.embedding_.shape == (60, dimensions) and model.embedding_.std(axis=0).min() > 0.01
    assert agreement(model.embedding_, labels) >= 0.95
    assert (
        np.mean(labels[cdist(model.transform(X + 0.01), model.embedding_).argmin(axis=1)] == labels) >= 0.95
    )


def test_starts(blobs):
    X = blobs[0]
    first, again, other = (
        quick(init="random", random_state=s, max_iter=3).fit_transform(X) for s in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.allclose(first, other)
    given = X[:, :2] - X[:, :2].mean(axis=0)
    still = {"max_iter": 1, "learning_rate": 1e-12}
    np.testing.assert_allclose(quick(init=given, **still).fit_transform(X), given, atol=1e-5)
    leading = np.linalg.svd(X - X.mean(axis=0))[0][:, 0]
    np.testing.assert_allclose(
        abs(quick(**still).fit_transform(X)[:, 0]), abs(leading) / leading.std() * 1e-4, atol=1e-8
    )


def test_frames_and_sparse_matrices(blobs):
    X, labels = blobs
    frame = pd.DataFrame(X, columns=list("abcde"), index=np.arange(60) * 10)
    result = quick().set_output(transform="pandas").fit_transform(frame)
    assert list(result.columns) == ["tsne0", "tsne1"] and result.index.equals(frame.index)
    np.testing.assert_array_equal(result, quick().fit_transform(X))
    model = quick(metric="cosine").fit(sparse.coo_matrix(X))
    assert agreement(model.embedding_, labels) == 1
    np.testing.assert_array_equal(model.transform(X[::-1]), model.embedding_[::-1])


def test_precomputed_distances_fit_and_transform(blobs):
    X, labels = blobs
    for distances in (cdist(X[:45], X[:45]), kneighbors_graph(X[:45], 10, mode="distance")):
        model = quick(metric="precomputed", init="random").fit(distances)
        placed = model.transform(cdist(X[45:], X[:45]))
        assert agreement(np.concatenate([model.embedding_, placed]), labels) == 1


def test_a_new_point_ignores_the_others(blobs):
    model, new = quick().fit(blobs[0][:45]), blobs[0][45:]
    np.testing.assert_allclose(model.transform(new)[3:5], model.transform(new[3:5]), atol=1e-4)


def test_callbacks_see_the_map_and_may_stop(blobs):
    seen = []
    callbacks = [lambda step, kl, Y: step == 40, lambda *arguments: seen.append(arguments)]
    model = quick(callbacks=callbacks, callbacks_every_iters=20).fit(blobs[0])
    assert [step for step, _, _ in seen] == [20, 40] and model.n_iter_ == 39
    assert seen[-1][1] == model.kl_divergence_ and np.array_equal(seen[-1][2], model.embedding_)
    assert not np.array_equal(seen[0][2], seen[1][2])


def test_it_stops_when_nothing_improves(blobs):
    assert quick(max_iter=1000, min_grad_norm=10).fit(blobs[0]).n_iter_ == 299
    stuck = {"init": [[1, 0], [-1, 0]], "learning_rate": 1e-12, "min_grad_norm": 0, "perplexity": 1}
    assert quick(max_iter=1000, n_iter_without_progress=60, **stuck).fit([[0], [1]]).n_iter_ <= 399


def test_the_progress_bar_appears_on_request(blobs, capsys):
    quick(max_iter=50).fit(blobs[0])
    assert capsys.readouterr() == ("", "")
    quick(max_iter=50, verbose=1).fit(blobs[0])
    assert "50/50" in capsys.readouterr().err


def test_watching_changes_no_bit(blobs, tree_for_any_size):
    watched = quick(method="barnes_hut", max_iter=150, callbacks=lambda *_: False, callbacks_every_iters=7)
    assert np.array_equal(
        watched.fit_transform(blobs[0]), quick(method="barnes_hut", max_iter=150).fit_transform(blobs[0])
    )


def test_the_bar_estimates_the_whole_fit(monkeypatch):
    """On a clock of the test's own, an index takes 20 s, each of ten blocks 5 s, and each of 40 steps 2 s."""
    now, totals = [0.0], []
    monkeypatch.setattr(progress, "perf_counter", lambda: now[0])

    def blocks():
        for number in range(10):
            now[0] += 5 if number else 25
            yield Neighbors(None, np.zeros((100, 1)), None)

    with progress.Progress(1, None, 50, 40, step_seconds=2.5) as shown:
        totals += [shown._bar.total for _ in shown.searching(blocks(), 1000)][1:]
        watch = shown.watching(None)
        for step in range(1, 41):
            now[0] += 2
            watch(step)
            totals.append(shown._bar.total)
    assert totals[:9] == [20 + 50 + 100] * 9 and totals[9:] == [20 + 50 + 80] * 40


def test_rows_keep_their_order_through_the_index(digits, monkeypatch):
    monkeypatch.setattr(neighbors, "_MOST_FOR_EXACT", 100)
    X, seen = digits[0][:600], []
    model = quick(method="sparse", max_iter=50, mode="llvm", callbacks=lambda _, __, Y: seen.append(Y)).fit(X)
    assert np.array_equal(seen[0], model.embedding_) and agreement(model.embedding_, digits[1][:600]) > 0.9
    placed = model.transform(np.vstack([X[:300:-1], X[:300] + 0.01]))
    assert np.array_equal(placed[:299], model.embedding_[:300:-1])
    assert (
        np.median(np.linalg.norm(placed[299:] - model.embedding_[:300], axis=1))
        < 0.2 * model.embedding_.std()
    )


NOISE = np.random.default_rng(0).normal(size=(60, 4))
AWKWARD = {
    "constant": np.ones((60, 4)),
    "zeros": np.zeros((60, 4)),
    "duplicates": np.repeat(NOISE[:3], 20, axis=0),
    "one feature": NOISE[:, :1],
    "two rows": NOISE[:2],
    "huge": (NOISE * 1e30).astype("float32"),
    "largest": NOISE * 4e307,
    "tiny": NOISE * 1e-310,
    "sparse zeros": sparse.csr_array((60, 4)),
}


@pytest.mark.filterwarnings("ignore:perplexity", "error::RuntimeWarning")
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize(
    ("method", "metric"), [("exact", "euclidean"), ("barnes_hut", "cosine"), ("fft", "euclidean")]
)
def test_awkward_data_give_finite_maps(tree_for_any_size, name, method, metric):
    model = quick(method=method, metric=metric, max_iter=12).fit(AWKWARD[name])
    assert np.isfinite(model.embedding_).all() and np.isfinite(model.kl_divergence_)


def test_a_map_with_no_clusters_survives_the_exaggeration(rng):
    X = rng.normal(size=(600, 30))
    Y = TSNE(max_iter=400, perplexity=100, random_state=0).fit_transform(X)
    assert len(np.unique(Y, axis=0)) == 600 and Y.std() > 1


def test_too_high_a_perplexity_is_lowered():
    with pytest.warns(UserWarning, match="perplexity 30 is too high for 4 rows; using 1"):
        model = quick(perplexity=30, max_iter=1).fit(NOISE[:4])
    assert (model.perplexity, model.perplexity_) == (30, 1)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (np.asarray, "NaN in row 7, column 2"),
        (sparse.csr_array, "NaN in row 7, column 2"),
        (lambda X: pd.DataFrame(X, np.arange(60) + 100, list("abcd")), r"row 7 \(index 107\), column 'c'"),
    ],
)
def test_nan_names_its_row(form, message):
    X = NOISE.copy()
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match=message):
        quick().fit(form(X))


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({"method": "fft", "n_components": 3}, NOISE, 'use method="auto"'),
        ({"init": np.zeros((3, 2))}, NOISE, r"init has the shape \(3, 2\)"),
        ({"init": NOISE[:, :2] * 1e20}, NOISE, "scale it"),
        ({"metric": "precomputed"}, np.eye(9), 'pass init="random"'),
        ({"metric": "precomputed", "init": "random"}, abs(NOISE), "square"),
        ({"metric": "precomputed", "init": "random"}, -np.eye(9), "-1 in row 0"),
        (
            {"metric": "precomputed", "init": "random", "perplexity": 1},
            sparse.eye_array(9),
            "row 0 of X stores no",
        ),
        ({"metric": "nearby"}, NOISE, "'nearby'"),
        ({"mode": "fast"}, NOISE, "'mode' parameter"),
    ],
)
def test_bad_requests_say_what_is_wrong(options, X, message):
    with pytest.raises(ValueError, match=message):
        quick(**options).fit(X)


def test_the_method_goes_by_size():
    jobs = [(500, 2), (1200, 2), (2500, 2), (70_000, 1), (70_000, 3), (70_000, 4)]
    expected = ["exact", "sparse", "barnes_hut", "barnes_hut", "barnes_hut", "sparse"]
    assert [methods.choose_method("auto", *job, False) for job in jobs] == expected
    assert {methods.choose_method("barnes_hut", 70_000, 2, False, angle) for angle in (0, 1e-200)} == {
        "sparse"
    }


def test_a_job_beyond_memory_is_refused_at_once():
    with pytest.raises(
        MemoryError, match=r'about 16,00\d\.\d GB with method="exact".*use method="barnes_hut", which needs'
    ):
        TSNE(method="exact").fit(np.zeros((2_000_000, 1), "float32"))


def test_it_pickles(blobs):
    model = quick().fit(blobs[0][:45])
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.transform(blobs[0]), model.transform(blobs[0]))
    with pytest.raises(ValueError, match="by a later symgraph"):
        copy.__setstate__({"_format": 3})


def test_a_pickle_of_format_1_still_places_points(blobs):
    X, labels = blobs
    model = pickle.loads((Path(__file__).parents[1] / "fixtures/tsne_v1.pickle").read_bytes())
    assert agreement(np.concatenate([model.embedding_, model.transform(X[45:])]), labels) == 1


def test_without_the_extra_the_import_says_how_to_install_it():
    code = "import sys; sys.modules['sklearn'] = None; from symgraph.manifold import TSNE"
    message = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "needs scikit-learn" in message and 'pip install ".[tsne]"' in message
