"""`TSNE`: scikit-learn's interface over the search, the affinities and the descent."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

import symgraph as sg
from symgraph.compile.backends import backend_for
from symgraph.configuration import MAX_THREADS, MODES
from symgraph.manifold import placing
from symgraph.manifold.affinities import Joint, conditional, dense_joint, neighbor_count, sparse_joint
from symgraph.manifold.arrays import Array
from symgraph.manifold.descent import Descent, Schedule
from symgraph.manifold.grid import MAX_NODES, Grid
from symgraph.manifold.inputs import checked_rows, is_graph
from symgraph.manifold.methods import check_memory, choose_method, step_seconds
from symgraph.manifold.neighbors import Space
from symgraph.manifold.progress import Progress
from symgraph.manifold.starts import starting_map
from symgraph.manifold.tree import Tree, kd_order

_PICKLE_FORMAT = 2
_LARGE = 4000  # rows, from which it pays to order the points and to set the weak affinities apart


class TSNE(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """t-distributed stochastic neighbour embedding, with the parameters of scikit-learn's TSNE.

    Parameters
    ----------
    n_components : int
        The map's dimensions.
    perplexity : float
        About how many neighbours each point has. One too high for the data is lowered, with a warning.
    early_exaggeration : float
        The factor on the attraction during the first 250 steps.
    learning_rate : float or "auto"
        "auto" is max(n / exaggeration / 4, 50), for the exaggeration in force.
    max_iter, n_iter_without_progress, min_grad_norm
        When to stop. The last two are checked every 50 steps, once the exaggeration has ended.
    metric, metric_params
        "euclidean", "cosine", "precomputed", or any metric of scikit-learn's NearestNeighbors.
    init : "pca", "random" or an array of shape (n, n_components)
    verbose : int
        Whether to show a progress bar.
    random_state : int, RandomState or None
    method : "auto", "exact", "sparse", "fft" or "barnes_hut"
        "exact" stores all n * n affinities. "sparse" keeps those of neighbours, and repels exactly.
        "barnes_hut" also lets far groups of points repel as one, where that is faster. "fft" interpolates the
        repulsion on a grid. "auto" is "exact" for few rows, and otherwise "barnes_hut".
    angle : float
        For "barnes_hut": a group counts as one point if its width is at most this share of its distance.
    n_jobs : int or None
        Threads. None leaves `symgraph.config.num_threads` in force, which starts as every core.
    neighbors : "auto", "exact" or "approx"
        The search for dense rows under the Euclidean and cosine metrics.
    callbacks : a callable, a list of them, or None
        Each is called as `callback(iteration, kl_divergence, embedding)`. A true result ends the fit.
    callbacks_every_iters : int
    mode : str or None
        Passed to `symgraph.function`. "cuda" has no tree and no grid, so "auto" stays with "sparse".

    Attributes
    ----------
    embedding_, kl_divergence_, n_iter_, n_features_in_, feature_names_in_
        As in scikit-learn.
    learning_rate_, method_, perplexity_
        The values used; the learning rate is that of the first 250 steps.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_components": [Interval(Integral, 1, None, closed="left")],
        "perplexity": [Interval(Real, 0, None, closed="neither")],
        "early_exaggeration": [Interval(Real, 1, 1e9, closed="both")],
        "learning_rate": [StrOptions({"auto"}), Interval(Real, 0, 1e12, closed="right")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "n_iter_without_progress": [Interval(Integral, -1, None, closed="left")],
        "min_grad_norm": [Interval(Real, 0, None, closed="left")],
        "metric": [str, callable],
        "metric_params": [dict, None],
        "init": [StrOptions({"pca", "random"}), "array-like"],
        "verbose": ["verbose"],
        "random_state": ["random_state"],
        "method": [StrOptions({"auto", "exact", "sparse", "fft", "barnes_hut"})],
        "angle": [Interval(Real, 0, 1, closed="both")],
        "n_jobs": [None, Integral],
        "neighbors": [StrOptions({"auto", "exact", "approx"})],
        "callbacks": [callable, list, tuple, None],
        "callbacks_every_iters": [Interval(Integral, 1, None, closed="left")],
        "mode": [StrOptions(set(MODES)), None],
    }

    def __init__(
        self,
        n_components: int = 2,
        *,
        perplexity: float = 30.0,
        early_exaggeration: float = 12.0,
        learning_rate: float | str = "auto",
        max_iter: int = 1000,
        n_iter_without_progress: int = 300,
        min_grad_norm: float = 1e-7,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        init: Any = "pca",
        verbose: int = 0,
        random_state: Any = None,
        method: str = "auto",
        angle: float = 0.5,
        n_jobs: int | None = None,
        neighbors: str = "auto",
        callbacks: Any = None,
        callbacks_every_iters: int = 50,
        mode: str | None = None,
    ) -> None:
        self.n_components = n_components
        self.perplexity = perplexity
        self.early_exaggeration = early_exaggeration
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.n_iter_without_progress = n_iter_without_progress
        self.min_grad_norm = min_grad_norm
        self.metric = metric
        self.metric_params = metric_params
        self.init = init
        self.verbose = verbose
        self.random_state = random_state
        self.method = method
        self.angle = angle
        self.n_jobs = n_jobs
        self.neighbors = neighbors
        self.callbacks = callbacks
        self.callbacks_every_iters = callbacks_every_iters
        self.mode = mode

    def fit(self, X: Any, y: Any = None) -> Self:
        """Make the map of the rows of `X`, as `embedding_`. `y` is ignored."""
        self._validate_params()
        if self.metric == "precomputed" and isinstance(self.init, str) and self.init == "pca":
            raise ValueError('init="pca" cannot be used with metric="precomputed": pass init="random"')
        data = checked_rows(self, X, is_fit=True)
        size, mode = data.shape[0], self.mode or sg.config.mode
        dimensions, is_on_host = self.n_components, backend_for(mode).memory.is_host
        method = choose_method(
            self.method, size, dimensions, is_graph(data, self.metric), self.angle, is_on_host
        )
        perplexity, schedule = self._feasible_perplexity(data), self._schedule(size)
        check_memory(method, data, dimensions, perplexity, self.angle)
        space = Space(data, self.metric, self.metric_params, self.neighbors, mode)

        with self._threads(), self._progress(method, size, perplexity) as progress:
            start = starting_map(self.init, data, dimensions, check_random_state(self.random_state))
            joint = _joint(space, method, perplexity, start, progress)
            descent = Descent(joint, start, self._approximation(method, size), mode)
            # As in scikit-learn, this is the last step's index.
            self.n_iter_ = descent.run(schedule, progress.watching(descent)) - 1
            self.kl_divergence_ = descent.divergence()
        self.embedding_ = descent.embedding()
        self.learning_rate_, self.method_, self.perplexity_ = schedule.early_rate, method, perplexity
        del descent, joint  # make room for the copy
        # The caller may edit their arrays before `transform` reads them.
        self._data = None if self.metric == "precomputed" else data.copy()
        self._metric_params = _with_own_arrays(self.metric_params)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Make the map of the rows of `X`, and return a copy of it. `y` is ignored."""
        return self.fit(X).embedding_.copy()

    def transform(self, X: Any) -> Array:
        """Place new rows on the map, which stays as it is. A row of the fitted data gets its own place.

        With metric="precomputed", `X` holds each new point's distances to the fitted ones.
        """
        check_is_fitted(self, "embedding_")
        queries, mode = checked_rows(self, X, is_fit=False), self.mode or sg.config.mode
        space = Space(self._data, self.metric, self._metric_params, self.neighbors, mode)
        perplexity = min(self.perplexity_, placing.PERPLEXITY)
        count = neighbor_count(len(self.embedding_) + 1, perplexity)
        with self._threads():
            blocks = [
                (x.queries, x.rows, conditional(x.squares, perplexity), space.twins(queries, x))
                for x in space.nearest(queries, count)
            ]
            numbers, neighbors, affinities, twins = map(np.concatenate, zip(*blocks, strict=True))
            result: Array = self.embedding_[twins]
            if (is_new := twins < 0).any():
                # A tree would group the new points, so that each would depend on the others.
                uses_grid = self.method_ in ("fft", "barnes_hut") and result.shape[1] in MAX_NODES
                result[is_new] = placing.place(
                    self.embedding_, neighbors[is_new], affinities[is_new], uses_grid, mode
                )
        return np.asarray(result[np.argsort(numbers)])

    def _approximation(self, method: str, size: int) -> Grid | Tree | None:
        if method == "barnes_hut":
            return Tree(size, self.n_components, self.angle)
        return Grid(self.n_components) if method == "fft" else None

    def _progress(self, method: str, size: int, perplexity: float) -> Progress:
        guess = step_seconds(method, size, self.n_components, perplexity, self.angle)
        return Progress(self.verbose, self.callbacks, self.callbacks_every_iters, self.max_iter, guess)

    def _feasible_perplexity(self, data: Any) -> float:
        others, what = data.shape[0] - 1, f"{data.shape[0]} rows"
        if is_graph(data, self.metric) and (stored := int(np.median(np.diff(data.indptr)))) < others:
            others, what = stored, f"a graph of {stored} distances a row"
        lowered = max(others / 3, 1.0)
        if self.perplexity < others or self.perplexity <= lowered:
            return float(self.perplexity)
        warnings.warn(
            f"perplexity {self.perplexity:g} is too high for {what}; using {lowered:.3g}", stacklevel=3
        )
        return lowered

    def _schedule(self, size: int) -> Schedule:
        early, late = (
            max(size / exaggeration / 4, 50.0) if self.learning_rate == "auto" else float(self.learning_rate)
            for exaggeration in (self.early_exaggeration, 1)
        )
        return Schedule(
            self.max_iter,
            self.early_exaggeration,
            early,
            late,
            self.n_iter_without_progress,
            self.min_grad_norm,
        )

    @contextmanager
    def _threads(self) -> Iterator[None]:
        if self.n_jobs is None:
            yield
            return
        with sg.config.change_flags(num_threads=min(effective_n_jobs(self.n_jobs), MAX_THREADS)):
            yield

    @property
    def _n_features_out(self) -> int:
        return int(self.embedding_.shape[1])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Stored pickles name this class and its attributes: keep them, or convert in `__setstate__`."""
        return {**super().__getstate__(), "_format": _PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["_format"]) > _PICKLE_FORMAT:
            raise ValueError(
                f"this TSNE was saved in format {version}, by a later symgraph: upgrade to load it"
            )
        super().__setstate__({name: value for name, value in state.items() if name != "_format"})
        if version == 1 and hasattr(self, "embedding_"):
            # Format 1 holds the caller's own arrays, which the same pickle may hand back to them.
            self._data, self.embedding_ = deepcopy(self._data), self.embedding_.copy()
            self._metric_params = _with_own_arrays(self.metric_params)


def _joint(space: Space, method: str, perplexity: float, start: Array, progress: Progress) -> Joint:
    size = len(start)
    if method == "exact":
        return dense_joint(progress.searching(space.nearest_others(size - 1), size), size, perplexity)
    is_large = method != "sparse" and size >= _LARGE
    order = kd_order(start, 64)[0] if is_large else None  # points that start together are often neighbours
    blocks = space.nearest_others(neighbor_count(size, perplexity), order)
    return sparse_joint(progress.searching(blocks, size), size, perplexity, is_large)


def _with_own_arrays(options: dict[str, Any] | None) -> dict[str, Any]:
    """Other objects are not copied, since a user's metric may take any, such as an open file."""
    return {
        name: deepcopy(value) if isinstance(value, list) or hasattr(value, "__array__") else value
        for name, value in (options or {}).items()
    }
