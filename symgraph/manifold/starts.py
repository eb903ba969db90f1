"""The map that the descent starts from."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.utils import check_array
from threadpoolctl import threadpool_limits

from symgraph.manifold.arrays import Array, exponent, shifted
from symgraph.manifold.descent import START_SCALE
from symgraph.manifold.euclidean import Frame

_WIDEST_START = 1e6
_FLAT = 1e-5  # a component this much narrower than the first is rounding error


def starting_map(init: Any, data: Any, dimensions: int, random: np.random.RandomState) -> Array:
    shape = (data.shape[0], dimensions)
    if not isinstance(init, str):
        return _given(init, shape)
    start = random.standard_normal(shape)
    if init == "pca":
        components = principal_components(data, dimensions, random)
        spreads = components.std(axis=0)
        # An axis that starts flat would stay so. Where the data have no more directions, noise stands in.
        if found := np.count_nonzero(spreads > _FLAT * spreads.max(initial=0)):
            start[:, :found] = components[:, :found] / spreads[0]
            start[:, found:] /= 100
    return (start * START_SCALE).astype("float32")


def principal_components(data: Any, count: int, random: np.random.RandomState) -> Array:
    """The rows along at most `count` principal axes, in a unit of their own."""
    if sparse.issparse(data) and count >= min(data.shape):
        data = data.toarray()
    rows = shifted(data, exponent(data.data)) if sparse.issparse(data) else Frame(data)(data, "float32")
    if (rows.max(axis=0) - rows.min(axis=0)).max() == 0:
        return np.zeros((data.shape[0], 1))
    pca = PCA(min(count, *rows.shape), copy=False, random_state=random).set_output(transform="default")
    # A BLAS rounds differently on several threads, and the descent would magnify that.
    with threadpool_limits(1), np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(pca.fit_transform(rows), "float64")


def _given(init: Any, shape: tuple[int, int]) -> Array:
    start = check_array(init, dtype="float64", input_name="init")
    if start.shape != shape:
        raise ValueError(f"init has the shape {start.shape}, but the map has {shape}")
    if abs(start).max() > _WIDEST_START:
        raise ValueError(
            f"init reaches {abs(start).max():g}, beyond {_WIDEST_START:g}: scale it to about 1e-4"
        )
    return np.asarray(start, "float32")
